//! The operations, and the rounds of progress.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::LazyLock;

use rucx_ucs::{Error, Result, Status};
use smallvec::SmallVec;

use super::connection::{Connection, HeldSlot, Reply};
use super::handshake::CloseNotice;
use super::two_sided::WindowRange;
use super::wire::{self, HEADER_BYTES};
use super::{PIECES, RECEIVE_BUFFERS, Rc};
use crate::link::{Link, Opaque};
use crate::transport::ib::{self, MemoryWindow, Piece, Work};
use crate::transport::{Events, Pieces, Remote, Transport, unsupported};
use crate::{
    Access, AtomicOp, Directions, EndpointId, Handoff, MemoryKind, Posted, RemoteKey, Span,
    SpanMut, Width,
};

/// Up to this many peers, there is a receive buffer for every credit. Beyond, buffers follow the
/// load, and a sender whose message finds none is made to try again by its adapter.
const FULLY_BACKED_PEERS: usize = 2;

/// Made once: the layer above tries zcopy first, and copies when it is refused.
static NOT_ATTACHED: LazyLock<Error> = LazyLock::new(|| {
    let cause = "zcopy on rc needs a region that is attached to the interface's memory domain";
    Error::new(Status::InvalidParam, cause)
});

type PieceList = SmallVec<[Piece; PIECES]>;

impl Rc {
    /// Ends the requests that have completed, and says whether there were any.
    pub(super) fn complete_sends(&mut self, events: &mut Events) -> bool {
        let mut any = false;
        loop {
            match self.sent.next() {
                Ok(Some(&completion)) => {
                    let connection = self.connections.at_mut((completion.id() >> 32) as usize);
                    match connection.filter(|it| it.1.number == completion.queue_pair()) {
                        Some((_, it)) => it.complete(&mut self.pools, &completion, events),
                        None => self.complete_lingering(&completion, events),
                    }
                    let signals = self.pools.signals.saturating_sub(1);
                    (self.pools.signals, any) = (signals.min(self.pools.outstanding), true);
                }
                Ok(None) => return any,
                Err(error) => {
                    self.fail_interface(error);
                    return true;
                }
            }
        }
    }

    #[inline]
    pub(super) fn service(&mut self, events: &mut Events) {
        if !self.pools.service_list.is_empty() {
            self.service_listed(events);
        }
    }

    fn service_listed(&mut self, events: &mut Events) {
        if !self.pools.has_room_for_operation() || !self.pools.buffers.has_more() {
            // Idle connections may hold unsignalled requests.
            self.connections
                .iter_mut()
                .for_each(|(_, connection)| connection.reclaim_slots(&mut self.pools));
        }
        // The list may grow meanwhile.
        let (mut next, mut kept) = (0, 0);
        while let Some(&endpoint) = self.pools.service_list.get(next) {
            next += 1;
            let Some(connection) = self.connections.get_mut(endpoint) else { continue };
            if connection.service(&mut self.pools, events) {
                self.pools.service_list[kept] = endpoint;
                kept += 1;
            } else if connection.failing && !connection.is_stopped() {
                self.stop(endpoint, events);
            } else if connection.failing && connection.undelivered == 0 {
                events.down(endpoint, connection.cause_of_failure());
            }
        }
        self.pools.service_list.truncate(kept);
    }

    /// Sends a copy of a message.
    #[inline(always)]
    fn send_copy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        body: (&[Span<'_>], usize),
        token: Option<u64>,
    ) -> Result<Handoff> {
        let connection = self.connections.require(endpoint)?;
        connection.admit(&mut self.pools, true)?;
        // The adapter delivers what is posted, but a batch needs a further call.
        let (reply, handoff) = match token {
            None if connection.is_batching() => (Reply::Sent, Handoff::Queued),
            token => (Reply::of(token), Handoff::Done),
        };
        let head = wire::header(connection.owed_credits, id, header);
        connection.start_copy(&mut self.pools, Work::Send, &head, body, reply)?;
        connection.owed_credits = 0;
        Ok(handoff)
    }

    /// Names the caller's memory as the adapter knows it.
    #[inline]
    fn registered<'a>(&self, spans: impl Iterator<Item = Span<'a>>) -> Result<PieceList> {
        let piece = |span: Span<'_>| {
            let pin = span.pin(self.domain).ok_or_else(|| NOT_ATTACHED.clone())?;
            Ok(Piece::new(span.as_ptr(), span.len() as u32, pin.local_key))
        };
        spans.filter(|span| !span.is_empty()).map(piece).collect()
    }
}

/// The id, in a remote key, of a window that was opened on this queue pair.
fn window_id(domain: u64, queue_pair: u32) -> u64 {
    domain ^ u64::from(queue_pair)
}

/// The rkey that the peer's adapter accepts for `key` on this connection.
#[inline]
fn adapter_key(connection: &Connection, key: &RemoteKey) -> Option<u32> {
    let (domain, queue_pair) = (connection.peer.domain, connection.peer.queue_pair);
    key.adapter_key(domain).or_else(|| key.adapter_key(window_id(domain, queue_pair)))
}

/// As [`window_id`], for a window that is read by two-sided transfers.
fn two_sided_id(domain: u64, queue_pair: u32) -> u64 {
    !window_id(domain, queue_pair)
}

/// The number of the key's window on this connection, if it is such a one.
#[inline]
fn two_sided_window(connection: &Connection, key: &RemoteKey) -> Option<u32> {
    key.adapter_key(two_sided_id(connection.peer.domain, connection.peer.queue_pair))
}

/// Names a range of a peer's region as its adapter knows it.
#[inline]
fn target(connection: &Connection, remote: Remote<'_>) -> Result<ib::Remote> {
    match adapter_key(connection, remote.key) {
        Some(key) => Ok(ib::Remote { address: remote.key.address() + remote.offset, key }),
        None if remote.len == 0 => Ok(ib::Remote::default()),
        None => Err(Error::new(
            Status::InvalidAddr,
            "the key is another process's, or was taken before its region was attached to the peer's adapter",
        )),
    }
}

#[inline]
fn is_readable_gpu_range(Remote { key, len, .. }: Remote<'_>) -> bool {
    key.kind() != MemoryKind::Host && len > 0 && key.access().contains(Access::READ)
}

fn is_host(spans: &[Span<'_>]) -> bool {
    spans.iter().all(|span| span.kind() == MemoryKind::Host)
}

impl Transport for Rc {
    fn attach(&mut self, endpoint: EndpointId, link: Link, session: Opaque) -> Result<()> {
        let backed = (self.by_number.len() + 1).min(FULLY_BACKED_PEERS) + 1;
        let usable = self
            .broken
            .clone()
            .map_or_else(|| self.receiver.reserve(backed * RECEIVE_BUFFERS.step), Err);
        usable.inspect_err(|_| link.abort())?;
        let session = session.downcast().expect("the handshake made a session");
        let connection = Connection::new(endpoint, link, *session);
        self.by_number.insert(connection.number, endpoint);
        self.connections.insert(endpoint, connection);
        self.take_early_arrivals();
        Ok(())
    }

    fn notice(&mut self, endpoint: EndpointId, notice: Opaque, _: &mut Events) {
        if let (Some(connection), Ok(farewell)) =
            (self.connections.get_mut(endpoint), notice.downcast::<CloseNotice>())
        {
            connection.confirm(farewell.0);
        }
    }

    fn peer_gone(&mut self, endpoint: EndpointId, error: Error, events: &mut Events) {
        self.lose_peer(endpoint, error, events);
    }

    fn close(&mut self, endpoint: EndpointId, cause: &Error, events: &mut Events) {
        self.close_connection(endpoint, cause, events);
    }

    fn shut_down(self: Box<Self>) {
        self.linger_on_thread();
    }

    fn has_undelivered(&mut self, endpoint: EndpointId) -> bool {
        self.connections.get_mut(endpoint).is_some_and(|it| it.has_undelivered())
    }

    fn cancel(&mut self, endpoint: EndpointId, token: u64, events: &mut Events) {
        self.cancel_operation(endpoint, token, events);
    }

    #[inline]
    fn progress(&mut self, directions: Directions, events: &mut Events) -> bool {
        self.release_current();
        self.completes_sends = directions.contains(Directions::SEND);
        let mut moved = false;
        if self.broken.is_none() {
            if !self.early.is_empty() {
                self.take_early_arrivals();
            }
            // Also when nothing is to be delivered: sending needs the credits.
            moved = self.take_arrivals();
            // Unsignalled requests complete only if they fail, and that can wait for an idle round.
            let awaited = if moved { self.pools.signals } else { self.pools.outstanding };
            moved |= awaited > 0 && self.completes_sends && self.complete_sends(events);
        }
        if self.inbox.has_events() | !self.retired.is_empty() | !self.lingering.is_empty() {
            self.housekeeping(events);
        }
        self.service(events);
        if self.backlog.is_empty() {
            return moved;
        }
        if directions.contains(Directions::RECEIVE) {
            self.present_next(events);
        }
        true
    }

    fn next_message(&mut self, events: &mut Events) {
        self.release_current();
        self.present_next(events);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queues.channel().as_fd())
    }

    fn arm(&mut self, events: &mut Events) -> Result<bool> {
        self.release_current();
        self.queues.channel().clear();
        if self.completes_sends && self.broken.is_none() {
            self.complete_sends(events);
        }
        if !self.lingering.is_empty() {
            self.review_lingering(events);
        }
        self.service(events);
        if !self.backlog.is_empty() || self.inbox.has_events() {
            return Ok(false);
        }
        if self.broken.is_some() {
            return Ok(true);
        }
        for &endpoint in &self.pools.service_list {
            if self.connections.get_mut(endpoint).is_some_and(|it| !it.arm_two_sided()) {
                return Ok(false);
            }
        }
        let sends_idle = if self.completes_sends { self.sent.arm() } else { Ok(true) };
        sends_idle.and_then(|idle| Ok(idle && self.receiver.arm()?)).or_else(|error| {
            self.fail_interface(error);
            Ok(false)
        })
    }

    #[inline(always)]
    fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff> {
        self.send_copy(endpoint, id, header, (payload, len), None)
    }

    fn am_zcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        prefix: &[u8],
        payload: &[Span<'static>],
        token: u64,
    ) -> Result<Posted> {
        let mut pieces = self.registered(payload.iter().copied())?;
        let (connection, pools) = (self.connections.require(endpoint)?, &mut self.pools);
        let len = prefix.len() + payload.iter().map(Span::len).sum::<usize>();
        if connection.fits_inline(HEADER_BYTES + len) && is_host(payload) {
            let body: SmallVec<[Span<'_>; PIECES]> =
                [prefix.into()].into_iter().chain(payload.iter().copied()).collect();
            self.send_copy(endpoint, id, header, (&body, len), Some(token))?;
            return Ok(Posted::InProgress);
        }
        connection.admit(pools, true)?;
        let slot = connection.take_buffer(pools)?;
        let head = wire::header(std::mem::take(&mut connection.owed_credits), id, header);
        let (front, rest) = pools.buffers.bytes_mut(&slot).split_at_mut(HEADER_BYTES);
        front.copy_from_slice(&head);
        rest[..prefix.len()].copy_from_slice(prefix);
        pieces.insert(0, pools.buffers.piece(&slot, HEADER_BYTES + prefix.len()));
        connection.start(
            pools,
            Work::Send,
            &pieces,
            HeldSlot::Buffer(slot),
            true,
            Reply::Token(token),
        );
        Ok(Posted::InProgress)
    }

    #[inline]
    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'_>],
        remote: Remote<'_>,
    ) -> Result<()> {
        let connection = self.connections.require(endpoint)?;
        let at = target(connection, remote)?;
        connection.admit(&mut self.pools, false)?;
        if !is_readable_gpu_range(remote) {
            connection.read_back_before(&mut self.pools, at);
        }
        connection.start_copy(
            &mut self.pools,
            Work::Write(at),
            &[],
            (source, remote.len),
            Reply::None,
        )?;
        if is_readable_gpu_range(remote) {
            connection.wrote_to_gpu(at, remote.len);
        }
        Ok(())
    }

    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'static>],
        remote: Remote<'_>,
        immediate: Option<u32>,
        token: Option<u64>,
    ) -> Result<Posted> {
        let pieces = self.registered(source.iter().copied())?;
        let (connection, pools) = (self.connections.require(endpoint)?, &mut self.pools);
        let at = target(connection, remote)?;
        let work = immediate.map_or(Work::Write(at), |value| Work::WriteWithImmediate(at, value));
        connection.admit(pools, immediate.is_some())?;
        if immediate.is_none() && !is_readable_gpu_range(remote) {
            connection.read_back_before(pools, at);
        }
        if connection.fits_inline(remote.len) && is_host(source) {
            connection.start_copy(pools, work, &[], (source, remote.len), Reply::of(token))?;
        } else {
            connection.start(pools, work, &pieces, HeldSlot::Nothing, true, Reply::of(token));
        }
        if immediate.is_none() && is_readable_gpu_range(remote) {
            connection.wrote_to_gpu(at, remote.len);
        }
        Ok(Posted::InProgress)
    }

    fn get(
        &mut self,
        endpoint: EndpointId,
        destination: Pieces,
        remote: Remote<'_>,
        zcopy: bool,
        token: u64,
    ) -> Result<Posted> {
        let pieces =
            zcopy.then(|| self.registered(destination.iter().map(SpanMut::as_span))).transpose()?;
        let (connection, pools) = (self.connections.require(endpoint)?, &mut self.pools);
        if let Some(window) = two_sided_window(connection, remote.key).filter(|_| remote.len > 0) {
            let (address, len) = (remote.key.address() + remote.offset, remote.len as u32);
            let range = WindowRange { window, address, len };
            // A buffer of the pool would be held for as long as the peer is busy.
            let Some(pieces) = pieces else { return unsupported("get_bcopy from this window") };
            connection.read_two_sided(pools, range, &pieces, token)?;
            return Ok(Posted::InProgress);
        }
        let work = Work::Read(target(connection, remote)?);
        if remote.len == 0 {
            return Ok(Posted::Done(0));
        }
        connection.admit(pools, false)?;
        if let Some(pieces) = pieces {
            connection.start(pools, work, &pieces, HeldSlot::Nothing, true, Reply::Token(token));
        } else {
            let slot = connection.take_buffer(pools)?;
            let piece = pools.buffers.piece(&slot, remote.len);
            connection.start(
                pools,
                work,
                &[piece],
                HeldSlot::Buffer(slot),
                false,
                Reply::Scatter(token, destination),
            );
        }
        Ok(Posted::InProgress)
    }

    fn atomic(
        &mut self,
        endpoint: EndpointId,
        op: AtomicOp,
        width: Width,
        remote: Remote<'_>,
        token: Option<u64>,
    ) -> Result<Posted> {
        let (connection, pools) = (self.connections.require(endpoint)?, &mut self.pools);
        if !connection.peer.has_atomics {
            return Err(Error::new(Status::Unsupported, "the peer's adapter has no atomics"));
        }
        let at = target(connection, remote)?;
        let work = match (op, width) {
            (AtomicOp::Add(addend), Width::U64) => Work::FetchAdd(at, addend),
            (AtomicOp::CompareSwap { expected, new }, Width::U64) => {
                Work::CompareSwap { at, expected, new }
            }
            _ => return unsupported("such atomic"),
        };
        connection.admit(pools, false)?;
        let (piece, held) = match token {
            Some(_) => {
                let slot = connection.take_word(pools)?;
                (pools.words.piece(&slot, width.bytes()), HeldSlot::Word(slot))
            }
            None => (pools.discard, HeldSlot::Nothing),
        };
        connection.read_back_before(pools, at);
        connection.start(pools, work, &[piece], held, false, Reply::of(token));
        Ok(Posted::InProgress)
    }

    fn reaches(&mut self, endpoint: EndpointId, key: &RemoteKey) -> bool {
        self.connections
            .get_mut(endpoint)
            .is_some_and(|it| adapter_key(it, key).or_else(|| two_sided_window(it, key)).is_some())
    }

    fn open_window(
        &mut self,
        endpoint: EndpointId,
        memory: Span<'static>,
        key: &mut RemoteKey,
        token: u64,
    ) -> Result<()> {
        let connection = self.connections.require(endpoint)?;
        if let Some(region) = MemoryWindow::region_for(memory, self.domain) {
            let window = connection.open_window(&mut self.pools, (region, memory), token)?;
            key.add_window(window_id(self.domain, connection.number), window);
        } else {
            let pin = memory.pin(self.domain).ok_or_else(|| NOT_ATTACHED.clone())?;
            let window = connection.open_two_sided_window(memory, pin.local_key, token)?;
            key.add_window(two_sided_id(self.domain, connection.number), window);
        }
        Ok(())
    }

    fn close_window(&mut self, endpoint: EndpointId, token: u64) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.close_window(&mut self.pools, token);
        }
    }

    fn recall(&mut self, endpoint: EndpointId, token: u64, events: &mut Events) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.recall(&mut self.pools, token, events);
        }
    }

    fn flush(&mut self, endpoint: EndpointId, token: u64) -> Result<Posted> {
        let waits = self.connections.require(endpoint)?.flush(&mut self.pools, token)?;
        Ok(if waits { Posted::InProgress } else { Posted::Done(0) })
    }

    fn fence(&mut self, endpoint: EndpointId) -> Result<()> {
        self.connections.require(endpoint).map(Connection::fence)
    }

    fn wake_peer(&mut self, endpoint: EndpointId) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.wake_peer(&mut self.pools);
        }
    }

    fn batch(&mut self, endpoint: EndpointId, open: bool) -> Result<()> {
        self.connections.require(endpoint)?.set_batching(&mut self.pools, open)
    }
}
