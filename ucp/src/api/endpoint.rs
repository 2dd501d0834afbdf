//! The endpoint's handle: connecting, querying its state, and closing.
#![allow(unsafe_code)]

use std::fmt;

use rucx_ucs::mode::{Local, Mode};
use rucx_ucs::{Deadline, Error, Result};

use super::condition::{Condition, ConditionArguments};
use super::operation::{Operation, kind};
use super::worker::Worker;
use crate::raw::EndpointId;
use crate::{Address, Bootstrap, ConnectOptions, EndpointInfo};

/// A two-way connection to another worker. Operations may be posted before it is up.
///
/// Clones are the same endpoint. Dropping the last one closes it in the background, as
/// [`close`](Self::close) does.
pub struct Endpoint<M: Mode = Local> {
    pub(super) worker: Worker<M>,
    pub(super) id: EndpointId,
    /// `None` in the reply endpoint of a received message, which must not keep the connection open.
    claim: Option<M::Handle<Claim<M>>>,
}

struct Claim<M: Mode>(Worker<M>, EndpointId);

impl<M: Mode> Drop for Claim<M> {
    fn drop(&mut self) {
        self.0.change(|state| {
            state.core.discard_unread(self.1);
            state.core.release(self.1);
        });
    }
}

impl<M: Mode> Worker<M> {
    /// Starts to connect to the worker with this address, over the best transport that reaches it.
    ///
    /// The peer need not do anything. If it also connects to this worker, its first endpoint is
    /// paired with the first one made here, its second with the second, and so on.
    pub fn connect(&self, address: &Address) -> Result<Endpoint<M>> {
        self.connect_with(address, &ConnectOptions::default())
    }

    /// [`connect`](Self::connect), with options.
    pub fn connect_with(&self, address: &Address, options: &ConnectOptions) -> Result<Endpoint<M>> {
        let id = self.change(|state| state.core.connect(address, options))?;
        Ok(Endpoint::claiming(self, id))
    }

    /// Swaps addresses with all ranks of a job, which all call this, and starts to connect to each.
    /// The endpoints are in the order of the ranks, and include one to this worker.
    ///
    /// Where a rank needs few of the others, [gather](Bootstrap::all_gather) the addresses instead
    /// and connect to those.
    pub fn connect_all(
        &self,
        job: &mut Bootstrap,
        deadline: impl Into<Deadline>,
    ) -> Result<Vec<Endpoint<M>>> {
        let addresses = job.all_gather(&self.address().to_bytes(), deadline)?;
        addresses.iter().map(|bytes| self.connect(&Address::from_bytes(bytes)?)).collect()
    }

    /// Starts to connect to a [`Listener`](crate::Listener) at `host:port`. The socket only
    /// exchanges the workers' addresses: data takes the best transport, shared memory included.
    pub fn dial(&self, listener: impl fmt::Display) -> Result<Endpoint<M>> {
        self.dial_with(listener, &ConnectOptions::default())
    }

    /// [`dial`](Self::dial), with options.
    pub fn dial_with(
        &self,
        listener: impl fmt::Display,
        options: &ConnectOptions,
    ) -> Result<Endpoint<M>> {
        let destination = listener.to_string();
        let id = self.change(|state| state.core.dial(&destination, options))?;
        Ok(Endpoint::claiming(self, id))
    }
}

kind! {
    /// See [`Endpoint::close`].
    Close<'a> { endpoint: &'a Endpoint<M> } on endpoint.worker;
    post(this, core) => {
        core.discard_unread(this.endpoint.id);
        core.close(this.endpoint.id)
    }
}

impl<M: Mode> Endpoint<M> {
    pub(super) fn claiming(worker: &Worker<M>, id: EndpointId) -> Self {
        Self { worker: worker.clone(), id, claim: Some(M::share(Claim(worker.clone(), id))) }
    }

    pub(super) fn lent(worker: &Worker<M>, id: EndpointId) -> Self {
        Self { worker: worker.clone(), id, claim: None }
    }

    /// The worker that owns this endpoint.
    pub fn worker(&self) -> &Worker<M> {
        &self.worker
    }

    /// A name that no other endpoint of this worker has or will have.
    pub fn id(&self) -> EndpointId {
        self.id
    }

    /// The transport in use, why each better one is not, and the counters.
    pub fn info(&self) -> Result<EndpointInfo> {
        self.worker.lock().core.endpoint_info(self.id)
    }

    /// Why the connection has ended, if it has. [`NotConnected`](crate::Status::NotConnected) means that
    /// one side closed it, and anything else that it failed.
    pub fn error(&self) -> Option<Error> {
        self.worker.lock().core.is_connected(self.id).err()
    }

    /// Is met once the connection is up, and fails if it cannot be made or has ended.
    pub fn connected(&self) -> Condition<'_, (), M> {
        Condition::new(&self.worker, self.subject(), |_, state, subject| {
            state.core.is_connected(subject.endpoint).map(|up| up.then_some(())).transpose()
        })
    }

    /// Is met once the connection has ended, with the [reason](Self::error).
    pub fn disconnected(&self) -> Condition<'_, Error, M> {
        Condition::new(&self.worker, self.subject(), |_, state, subject| {
            state.core.is_connected(subject.endpoint).err().map(Ok)
        })
    }

    /// Finishes what has been sent, waits until the peer's host has it, and tells the peer.
    ///
    /// This succeeds if the peer has left, unless the connection has lost a completed send.
    ///
    /// Receives that are tied to the endpoint and have not matched are cancelled. A peer that made
    /// its own endpoint with [`connect`](Worker::connect) can go on sending to this worker. If the
    /// deadline passes, the endpoint is [aborted](Self::abort).
    ///
    /// On a connection that was [dialled](Worker::dial) or accepted, the messages that have not been
    /// received are discarded, as when a socket is closed.
    ///
    /// A large or synchronous send needs its receive. If both sides close, and each waits for a
    /// receive that the other has not posted, those sends are cancelled and the closes succeed.
    pub fn close(&self) -> Operation<Close<'_, M>> {
        Operation::bare(Close { endpoint: self })
    }

    /// Ends the connection at once, in both directions. All its operations fail, at both ends.
    /// Unread messages are discarded as by [`close`](Self::close).
    pub fn abort(&self) {
        self.worker.change(|state| {
            state.core.discard_unread(self.id);
            state.core.abort(self.id);
        });
    }

    fn subject(&self) -> ConditionArguments<'static> {
        ConditionArguments { endpoint: self.id, ..ConditionArguments::default() }
    }
}

impl<M: Mode> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        Self { worker: self.worker.clone(), id: self.id, claim: self.claim.clone() }
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("id", &self.id).finish_non_exhaustive()
    }
}
