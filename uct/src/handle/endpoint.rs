//! The endpoint handle: every operation, in safe form.
#![allow(unsafe_code)]

use std::fmt;

use rucx_ucs::mode::{Mode, Storable, Stored};
use rucx_ucs::{Deadline, Error, Result, Status};

use super::Request;
use super::state::{Endpoint, Retry, State, Worker};
use crate::memory::{destinations, sources};
use crate::{
    AtomicOp, ConnectOptions, Core, EndpointAddress, EndpointId, Failed, InterfaceId, PeerInfo,
    Posted, RecvBuffer, RegionSlice, RemoteKey, SendBuffer, Span, SpanMut, Width,
};

/// The most operations that may wait on one endpoint.
const MAX_PENDING: usize = 1 << 16;

impl<M: Mode> Endpoint<M> {
    /// A new handle on an endpoint of the core.
    pub(super) fn counted(
        worker: &Worker<M>,
        state: &mut State<M>,
        interface: InterfaceId,
        id: EndpointId,
    ) -> Self {
        state.hold_interface(interface);
        if state.core.interface_of(id).is_ok() {
            state.endpoints.entry(id).or_default().handles += 1;
        }
        Self { worker: worker.clone(), interface, id }
    }

    /// The worker that it belongs to.
    pub fn worker(&self) -> &Worker<M> {
        &self.worker
    }

    /// The address of an endpoint that was [created unconnected](crate::Interface::create_endpoint).
    pub fn address(&self) -> Result<EndpointAddress> {
        self.worker.lock().core.endpoint_address(self.id)
    }

    /// Starts to connect an unconnected endpoint to the one at `address`, whose owner does the same.
    pub fn connect(&self, address: &EndpointAddress) -> Result<()> {
        self.connect_with(address, &ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(&self, address: &EndpointAddress, options: &ConnectOptions) -> Result<()> {
        self.worker.lock().core.connect_to_endpoint(self.id, address, options)
    }

    /// `Ok` if it can send, [`Status::NoResource`] while it connects, and otherwise why not.
    pub fn check_connected(&self) -> Result<()> {
        self.worker.lock().core.check_connected(self.id)
    }

    /// Makes progress until it can send.
    pub fn wait_connected(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.worker.retry(deadline, || self.check_connected())
    }

    /// Who is at the other end, once that is known.
    pub fn peer(&self) -> Option<PeerInfo> {
        self.worker.lock().core.peer(self.id).cloned()
    }

    /// Sends a 64-bit header and a short payload to the peer's handler `id`.
    #[inline(always)]
    pub fn am_short(&self, id: u8, header: u64, payload: &[u8]) -> Result<()> {
        self.worker.lock().am_short(self.id, id, header, payload)
    }

    /// Sends a header and a copy of `payload`, its pieces joined.
    pub fn am_bcopy(&self, id: u8, header: u64, payload: &[Span<'_>]) -> Result<()> {
        self.post(|core| core.am_bcopy(self.id, id, header, payload).map(drop))
    }

    /// Sends a header, a copy of `prefix`, and `payload` from where it lies.
    pub fn am_zcopy<B: SendBuffer<Element = u8> + Send + 'static>(
        &self,
        id: u8,
        header: u64,
        prefix: &[u8],
        payload: B,
    ) -> Result<Request<B, M>, Failed<B>> {
        // SAFETY: the request owns the buffer until the token completes or is cancelled.
        self.start(payload, |core, payload, token| unsafe {
            core.am_zcopy(self.id, id, header, prefix, &sources(payload), token)
        })
    }

    /// Writes a few bytes at `offset` of a peer's region. A flush says when they are there.
    #[inline]
    pub fn put_short(&self, source: &[u8], key: &RemoteKey, offset: u64) -> Result<()> {
        self.post(|core| core.put_short(self.id, source, key, offset))
    }

    /// Writes a copy of `source`, its pieces joined. A flush says when the bytes are there.
    pub fn put_bcopy(&self, source: &[Span<'_>], key: &RemoteKey, offset: u64) -> Result<()> {
        self.post(|core| core.put_bcopy(self.id, source, key, offset))
    }

    /// Writes `source` from where it lies. Completion means only that it may be reused; a flush says
    /// when the bytes are there.
    pub fn put_zcopy<B: SendBuffer<Element = u8> + Send + 'static>(
        &self,
        source: B,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Request<B, M>, Failed<B>> {
        self.put_owned(source, key, offset, None)
    }

    /// Like [`put_zcopy`](Self::put_zcopy). Once the bytes, if any, are there, the peer's
    /// [callback](crate::Interface::on_immediate) gets `value`.
    pub fn put_immediate<B: SendBuffer<Element = u8> + Send + 'static>(
        &self,
        source: B,
        key: &RemoteKey,
        offset: u64,
        value: u32,
    ) -> Result<Request<B, M>, Failed<B>> {
        self.put_owned(source, key, offset, Some(value))
    }

    /// Like [`put_zcopy`](Self::put_zcopy), with no completion of its own. The endpoint holds the
    /// slice until its next [`flush`](Self::flush), or until it is closed.
    pub fn put_unsignalled(
        &self,
        source: &RegionSlice,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        let mut state = self.worker.lock();
        // SAFETY: the endpoint's state keeps the memory until a later flush succeeds, or it closes.
        let posted = state.post(self.id, |core| unsafe {
            core.put_zcopy(self.id, &[source.span()], key, offset, None, None)
        })?;
        if let (Posted::InProgress, Some(entry)) = (posted, state.endpoints.get_mut(&self.id)) {
            entry.hold_source(source);
        }
        Ok(())
    }

    /// Reads from `offset` of a peer's region, at once.
    pub fn get_short<'a>(
        &self,
        destination: impl Into<SpanMut<'a>>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        let destination = destination.into();
        self.post(|core| core.get_short(self.id, destination, key, offset))
    }

    /// Fills any host buffer from a peer's region, through the transport's own buffers if need be.
    pub fn get_bcopy<B: RecvBuffer<Element = u8> + Send + 'static>(
        &self,
        destination: B,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Request<B, M>, Failed<B>> {
        // SAFETY: as in `am_zcopy`.
        self.start(destination, |core, buffer, token| unsafe {
            core.get_bcopy(self.id, &mut destinations(buffer), key, offset, token)
        })
    }

    /// Fills `destination` straight from a peer's region.
    pub fn get_zcopy<B: RecvBuffer<Element = u8> + Send + 'static>(
        &self,
        destination: B,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Request<B, M>, Failed<B>> {
        // SAFETY: as in `am_zcopy`.
        self.start(destination, |core, buffer, token| unsafe {
            core.get_zcopy(self.id, &mut destinations(buffer), key, offset, token)
        })
    }

    /// Updates the word at `offset` of a peer's region. A flush says when that is done.
    #[inline]
    pub fn atomic_post(
        &self,
        op: AtomicOp,
        width: Width,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        self.post(|core| core.atomic(self.id, op, width, key, offset, None).map(drop))
    }

    /// Updates the word at `offset` of a peer's region, and fetches what it held.
    #[inline]
    pub fn atomic_fetch(
        &self,
        op: AtomicOp,
        width: Width,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Request<u64, M>> {
        Ok(Request::start(
            &self.worker,
            self.id,
            0,
            |value, old| *value = old,
            |state, _, token| {
                state
                    .post(self.id, |core| core.atomic(self.id, op, width, key, offset, Some(token)))
            },
        )?)
    }

    /// Whether this endpoint's put, get and atomics can use `key`. False until it is connected.
    pub fn reaches(&self, key: &RemoteKey) -> bool {
        self.worker.lock().core.reaches(self.id, key)
    }

    /// Maps a peer's allocation into this process. The first call for a key fails with
    /// `NoResource`.
    pub fn map(&self, key: &RemoteKey) -> Result<RegionSlice> {
        self.worker.lock().core.map(self.id, key).map(Into::into)
    }

    /// Wakes the peer's worker if it sleeps, so that it sees earlier puts, and stores through a mapping.
    pub fn wake_peer(&self) -> Result<()> {
        self.worker.lock().core.wake_peer(self.id)
    }

    /// Stages the operations that `operations` posts here, and starts them with one doorbell.
    pub fn batch<T>(&self, operations: impl FnOnce() -> T) -> Result<T> {
        self.post(|core| core.begin_batch(self.id))?;
        let outcome = operations();
        self.worker.lock().core.end_batch(self.id).map(|()| outcome)
    }

    /// Starts a flush. It completes once earlier puts and atomics are in the target's memory, gets
    /// are done, and the peer's host has the messages.
    pub fn start_flush(&self) -> Result<Request<(), M>> {
        Ok(self.start((), |core, _, token| core.flush(self.id, token))?)
    }

    /// Flushes, after the pending operations, and waits for that.
    pub fn flush(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into().start();
        let unsignalled_puts =
            self.worker.lock().endpoints.get(&self.id).map(|entry| entry.unsignalled_puts);
        self.worker.retry(deadline, || self.start_flush())?.wait(deadline)?;
        // If no unsignalled put was posted meanwhile, none is still reading its source.
        if let Some(entry) = self
            .worker
            .lock()
            .endpoints
            .get_mut(&self.id)
            .filter(|entry| Some(entry.unsignalled_puts) == unsignalled_puts)
        {
            entry.unflushed_sources.clear();
        }
        Ok(())
    }

    /// Makes earlier operations take effect before later ones.
    pub fn fence(&self) -> Result<()> {
        self.post(|core| core.fence(self.id))
    }

    /// Queues an operation. `progress` calls it, in order, whenever the endpoint may have room,
    /// until it returns anything but `NoResource`. Meanwhile other operations fail with that
    /// status.
    pub fn when_ready(
        &self,
        operation: impl FnMut(&Self) -> Result<()> + Storable<M>,
    ) -> Result<()> {
        // SAFETY: the closure is `Storable<M>`.
        let operation: Retry<M> = unsafe { Stored::new(Box::new(operation)) };
        let mut state = self.worker.lock();
        state.core.interface_of(self.id)?;
        state.core.wake_sleepers();
        if !state.pending.contains_key(&self.id) {
            state.retry.push_back(self.id);
        }
        let queue = state.pending.entry(self.id).or_default();
        if queue.len() == MAX_PENDING {
            return Err(Error::new(
                Status::ExceedsLimit,
                format!("{MAX_PENDING} operations wait on the endpoint already"),
            ));
        }
        queue.push_back(operation);
        Ok(())
    }

    /// Closes both directions now, for every clone, and notifies the peer. Operations in progress
    /// are cancelled, and pending ones dropped: flush first to be sure that they arrive.
    pub fn close(self) {
        let pending = self.worker.lock().close_endpoint(self.id);
        drop(pending);
    }

    #[inline(always)]
    fn post<T>(&self, operation: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        self.worker.lock().post(self.id, operation)
    }

    #[inline]
    fn start<B: Send + 'static>(
        &self,
        buffer: B,
        operation: impl FnOnce(&mut Core, &mut B, u64) -> Result<Posted>,
    ) -> Result<Request<B, M>, Failed<B>> {
        Request::start(
            &self.worker,
            self.id,
            buffer,
            |_, _| {},
            |state, buffer, token| state.post(self.id, |core| operation(core, buffer, token)),
        )
    }

    #[inline]
    fn put_owned<B: SendBuffer<Element = u8> + Send + 'static>(
        &self,
        source: B,
        key: &RemoteKey,
        offset: u64,
        immediate: Option<u32>,
    ) -> Result<Request<B, M>, Failed<B>> {
        // SAFETY: as in `am_zcopy`.
        self.start(source, |core, source, token| unsafe {
            core.put_zcopy(self.id, &sources(source), key, offset, immediate, Some(token))
        })
    }
}

impl<M: Mode> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        Self::counted(&self.worker, &mut self.worker.lock(), self.interface, self.id)
    }
}

impl<M: Mode> Drop for Endpoint<M> {
    fn drop(&mut self) {
        if self.worker.is_inherited() {
            return;
        }
        let mut state = self.worker.lock();
        let unused = state.endpoints.get_mut(&self.id).is_some_and(|entry| {
            entry.handles -= 1;
            entry.handles == 0 && !entry.accepted
        });
        let leftovers = (
            unused.then(|| state.close_endpoint(self.id)),
            state.release_interface(self.interface),
        );
        drop(state);
        drop(leftovers);
    }
}

impl<M: Mode> PartialEq for Endpoint<M> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.worker.is(&other.worker)
    }
}

impl<M: Mode> Eq for Endpoint<M> {}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("id", &self.id.index())
            .field("state", &self.check_connected())
            .finish()
    }
}
