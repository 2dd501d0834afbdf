//! Listeners, which accept connections on a TCP port.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;

use rucx_ucs::Result;
use rucx_ucs::mode::{Local, Mode};

use super::condition::{Condition, ConditionArguments};
use super::endpoint::Endpoint;
use super::worker::Worker;
use crate::raw::{self, ListenerId};

/// A port on which other workers can [`dial`](Worker::dial) this one. Dropping it closes the port.
///
/// Anyone who can reach the port can send a connection request, unless `RUCX_SECRET` is set on both sides.
#[derive(Debug)]
pub struct Listener<M: Mode = Local> {
    worker: Worker<M>,
    id: ListenerId,
    address: SocketAddr,
}

impl<M: Mode> Worker<M> {
    /// Listens on the first address that `host:port` resolves to. Port 0 picks a free port.
    pub fn listen(&self, address: impl fmt::Display) -> Result<Listener<M>> {
        let wanted = rucx_ucs::config::resolve(&address.to_string())?;
        let mut state = self.lock();
        let (id, address) = state.core.listen(wanted)?;
        state.callers.insert(id, VecDeque::new());
        Ok(Listener { worker: self.clone(), id, address })
    }
}

impl<M: Mode> Listener<M> {
    /// The address and port in use.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next connection request, to be accepted or rejected.
    pub fn request(&self) -> Condition<'_, ConnectionRequest<M>, M> {
        Condition::new(&self.worker, self.subject(), |worker, state, subject| {
            let request = state.callers.get_mut(&subject.listener)?.pop_front()?;
            Some(Ok(ConnectionRequest { worker: worker.clone(), request }))
        })
    }

    /// Accepts the next connection request, whoever sent it.
    pub fn accept(&self) -> Condition<'_, Endpoint<M>, M> {
        Condition::new(&self.worker, self.subject(), |worker, state, subject| {
            let callers = state.callers.get_mut(&subject.listener)?;
            // A client that cannot be served has been told why, and must not stop the server.
            let id = std::iter::from_fn(|| callers.pop_front())
                .find_map(|request| state.core.accept(request).ok())?;
            Some(Ok(Endpoint::claiming(worker, id)))
        })
    }

    fn subject(&self) -> ConditionArguments<'static> {
        ConditionArguments { listener: self.id, ..ConditionArguments::default() }
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        if self.worker.is_inherited() {
            return;
        }
        let mut state = self.worker.lock();
        state.core.stop_listening(self.id);
        state.callers.remove(&self.id);
    }
}

/// A client's request to connect. Dropping it rejects it.
#[derive(Debug)]
pub struct ConnectionRequest<M: Mode = Local> {
    worker: Worker<M>,
    request: raw::ConnectionRequest,
}

impl<M: Mode> ConnectionRequest<M> {
    /// The client's socket address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.request.peer_addr()
    }

    /// What the client gave to
    /// [`ConnectOptions::private_data`](crate::ConnectOptions::private_data).
    pub fn private_data(&self) -> &[u8] {
        self.request.private_data()
    }

    /// Connects the client to the listener's worker.
    pub fn accept(self) -> Result<Endpoint<M>> {
        let worker = self.worker.clone();
        self.accept_on(&worker)
    }

    /// Connects the client to another worker.
    pub fn accept_on<N: Mode>(self, worker: &Worker<N>) -> Result<Endpoint<N>> {
        let id = worker.change(|state| state.core.accept(self.request))?;
        Ok(Endpoint::claiming(worker, id))
    }

    /// Fails the client's endpoint with [`Rejected`](crate::Status::Rejected) and this reason.
    pub fn reject(self, reason: &str) {
        self.request.reject(reason);
    }
}
