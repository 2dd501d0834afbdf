//! An shm interface: the operations of the transport contract, over its connections.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rucx_ucs::{Error, Result, Status};

use super::connection::{BulkPath, Closed, Connection, corrupt, drain_doorbell};
use super::layout::MAX_ONE_LINE;
use super::mappings::revoked;
use super::polling::{Polled, Poller};
use super::ring::{Corrupt, Kind, Record};
use super::sending::SendSpace;
use super::wireup::Wireup;
use super::words::Words;
use crate::adaptive_spin::AdaptiveSpin;
use crate::link::{Link, Opaque};
use crate::memory::Segment;
use crate::transport::{Arrival, Events, PerEndpoint, Pieces, Remote, Transport};
use crate::{
    AtomicOp, Directions, EndpointId, Event, Handoff, HostSpan, Mapping, Posted, RemoteKey,
    Signaller, Span, SpanMut, Width,
};

/// The rounds between two sweeps. A sweep misses the cache, so one in every round would double its cost.
const SWEEP_PERIOD: u32 = 64;
/// The sweeps that a ring may idle for before it is no longer polled.
const IDLE_SWEEPS: u32 = 64;

pub(super) struct Shm {
    connections: PerEndpoint<Connection>,
    poller: Poller,
    spin: AdaptiveSpin,
    space: SendSpace,
    /// The connections whose credits are due. The next round returns them, so that a reply to the
    /// last message leaves first.
    credits_pending: Vec<EndpointId>,
    /// The connection that last wrote to its bulk ring. Idle rounds prefetch for its next payload.
    prefetching: Option<EndpointId>,
    /// The rounds until the next one with housekeeping.
    rounds_left: u32,
    /// While an endpoint is blocked, has credits to return or prefetches, every round does
    /// housekeeping. This counts those rounds towards the next sweep.
    busy_rounds: u32,
    sweeps: u32,
    /// The connection whose credits were kept back for a payload that is held.
    withheld: Option<EndpointId>,
    /// A closed connection, while a payload of it is held.
    retired: Option<Closed>,
    doorbells: Epoll,
    wireup: Arc<Wireup>,
    worker: Signaller,
}

impl Shm {
    pub(super) fn new(
        wake_page: Segment,
        space: SendSpace,
        wireup: Arc<Wireup>,
        worker: Signaller,
    ) -> Result<Self> {
        Ok(Self {
            connections: PerEndpoint::default(),
            poller: Poller::new(wake_page),
            spin: AdaptiveSpin::default(),
            space,
            credits_pending: Vec::new(),
            prefetching: None,
            rounds_left: SWEEP_PERIOD,
            busy_rounds: 0,
            sweeps: 0,
            withheld: None,
            retired: None,
            doorbells: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
                .map(|epoll| Epoll(rucx_ucs::descriptors::move_high(epoll.0)))
                .map_err(|errno| Error::os("open an shm interface", errno))?,
            wireup,
            worker,
        })
    }

    #[inline(never)]
    fn send_one(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: HostSpan<'_>,
    ) -> Option<Handoff> {
        let record = Record { kind: Kind::Message, id, header, len: payload.span().len() };
        self.send(endpoint, record, &[payload.span()]).ok()
    }

    #[inline(never)]
    fn send_pieces(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff> {
        self.send(endpoint, Record { kind: Kind::Message, id, header, len }, payload)
    }

    /// Sends a record of any length.
    #[inline(always)]
    fn send(
        &mut self,
        endpoint: EndpointId,
        record: Record,
        payload: &[Span<'_>],
    ) -> Result<Handoff> {
        let connection = self.connections.require(endpoint)?;
        let Ok(Some(slot)) = connection.reserve(record.len) else {
            return Err(self.block(endpoint, record.len));
        };
        if !slot.is_in_bulk() || connection.bulk_path == BulkPath::Ring {
            connection.write(slot, record, payload)?;
            if slot.is_in_bulk() && connection.bulk_prefetch.is_useful_after(record.len) {
                (self.prefetching, self.rounds_left) = (Some(endpoint), 1);
            }
        } else if !self.space.send_long(endpoint, &mut self.connections, record, payload)? {
            return Err(self.block(endpoint, record.len));
        }
        Ok(Handoff::Done)
    }

    /// Remembers a send that found no room.
    fn block(&mut self, endpoint: EndpointId, len: usize) -> Error {
        let connection = self.connections.get_mut(endpoint);
        if connection.is_some_and(|connection| self.space.block(endpoint, connection, len)) {
            self.rounds_left = 1;
            // The peer is asked to signal free space only during `arm`, so a sleeping worker must
            // arm again.
            if self.poller.is_asleep() {
                self.worker.signal();
            }
        }
        Status::NoResource.into()
    }

    /// A round of `progress` that also takes hints, unblocks senders, returns credits or sweeps.
    #[cold]
    #[inline(never)]
    fn progress_with_housekeeping(&mut self, directions: Directions, events: &mut Events) -> bool {
        if self.poller.has_hints() {
            self.poller.take_hints(&mut self.connections);
        }
        if self.rounds_left == 0 {
            if directions.contains(Directions::SEND) {
                self.space.unblock(&mut self.connections, events);
            }
            let is_early = !self.credits_pending.is_empty()
                || self.space.has_blocked()
                || self.prefetching.is_some();
            self.return_credits(events);
            self.prefetch_if_idle();
            self.busy_rounds += 1;
            if !is_early || self.busy_rounds >= SWEEP_PERIOD {
                self.sweep(events);
            }
            let has_more = self.space.has_blocked() || self.prefetching.is_some();
            self.rounds_left = if has_more { 1 } else { SWEEP_PERIOD };
        }
        self.poller.select_ready()
    }

    fn sweep(&mut self, events: &mut Events) {
        (self.busy_rounds, self.sweeps) = (0, (self.sweeps + 1) % IDLE_SWEEPS);
        self.end_holding(events);
        self.poller.sweep(&mut self.connections, events);
        if self.sweeps == 0 {
            self.note_held(events);
            self.poller.drop_idle(&mut self.connections, events.held);
        }
        if self.sweeps == 0 || self.space.has_overflow() {
            self.space.reclaim(&mut self.connections);
        }
    }

    /// Takes one step of prefetching. A message that is waiting ends it.
    fn prefetch_if_idle(&mut self) {
        let Self { prefetching, connections, poller, .. } = self;
        prefetching.take_if(|endpoint| {
            poller.has_data(connections)
                || !connections.get_mut(*endpoint).is_some_and(Connection::prefetch_bulk)
        });
    }

    fn return_credits(&mut self, events: &Events) {
        for endpoint in
            self.credits_pending.extract_if(.., |endpoint| events.held != Some(*endpoint))
        {
            self.connections.get_mut(endpoint).into_iter().for_each(Connection::return_credits);
        }
    }

    /// Remembers that the connection with a held payload, if any, owes credits.
    fn note_held(&mut self, events: &Events) {
        self.end_holding(events);
        self.withheld = events.held;
    }

    /// Frees what was kept for a payload that is no longer held.
    fn end_holding(&mut self, events: &Events) {
        if let Some(endpoint) = self.withheld.take_if(|endpoint| events.held != Some(*endpoint)) {
            self.retired.take().into_iter().for_each(|closed| self.space.linger(closed));
            self.connections.get_mut(endpoint).into_iter().for_each(Connection::return_credits);
        }
    }

    /// Presents the record of the selected ring that has this descriptor. It returns true, so that
    /// `progress` can tail-call it.
    #[inline(always)]
    fn take(&mut self, descriptor: u64, events: &mut Events) -> bool {
        let ring = &mut self.poller.selected;
        let Some(connection) = ring.take_line(descriptor, &mut self.connections, events) else {
            return self.take_any(events);
        };
        finish_arrival(ring, connection, events)
    }

    /// Presents a record of the selected ring, and says whether it has one.
    #[inline(always)]
    fn take_selected(&mut self, events: &mut Events) -> bool {
        self.poller.selected.descriptor().is_some_and(
            #[inline(always)]
            |descriptor| self.take(descriptor, events),
        )
    }

    /// As [`take_selected`](Self::take_selected), after every other ring has had its turn.
    #[inline(never)]
    fn take_in_turn(&mut self, events: &mut Events) -> bool {
        self.poller.select_other();
        self.take_selected(events)
    }

    /// As [`take`](Self::take), for a record of any length and kind.
    #[inline(never)]
    fn take_any(&mut self, events: &mut Events) -> bool {
        let ring = &mut self.poller.selected;
        let Some((endpoint, connection)) = self.connections.at_mut(ring.index()) else {
            return false;
        };
        if connection.receiver.owes_credits() && events.held != Some(endpoint) {
            connection.return_credits();
        }
        match connection.receiver.take(&connection.segment) {
            Ok(Some(taken @ (Record { kind: Kind::Message, .. }, _))) => {
                connection.prefetch_payload(taken);
                present(endpoint, connection, taken, events);
            }
            Ok(Some((record @ Record { kind: Kind::Pooled, .. }, at))) => {
                present_pooled(endpoint, connection, (record, at), events)
            }
            Ok(Some((record, _))) => {
                events.push(Event::Immediate { endpoint, value: record.header as u32 });
            }
            Ok(None) => connection.ending.iter().for_each(|it| events.down(endpoint, it.clone())),
            Err(Corrupt) => events.down(endpoint, corrupt()),
        }
        ring.advance(connection);
        finish_arrival(ring, connection, events);
        if connection.receiver.owes_credits() {
            if !self.credits_pending.contains(&endpoint) {
                self.credits_pending.push(endpoint);
            }
            self.rounds_left = 1;
        }
        true
    }

    fn drain_doorbells(&mut self) {
        let mut rung = [EpollEvent::empty(); 64];
        // Any that are left keep the descriptor readable, and the next `arm` gets them.
        let count = self.doorbells.wait(&mut rung, EpollTimeout::ZERO).unwrap_or(0);
        for event in &rung[..count] {
            if let Some((_, connection)) = self.connections.at_mut(event.data() as usize)
                && !drain_doorbell(&connection.doorbell)
            {
                let _ = self.doorbells.delete(&connection.doorbell);
            }
        }
    }

    /// Runs `access` on the peer's allocation.
    #[inline(always)]
    fn with_mapping<T>(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        access: impl FnOnce(&Mapping) -> Result<T>,
    ) -> Result<T> {
        let Connection { mappings, link, .. } = self.connections.require(endpoint)?;
        let Some(mapping) = mappings.get(key.id()) else {
            return Err(mappings.miss(key, link, &self.wireup));
        };
        let outcome = access(mapping)?;
        // A revocation meanwhile may have moved the owner off these pages.
        if mapping.is_revoked() { Err(revoked()) } else { Ok(outcome) }
    }
}

#[inline(always)]
fn present(
    endpoint: EndpointId,
    connection: &mut Connection,
    (record, offset): (Record, usize),
    events: &mut Events,
) {
    let Record { id, header, len, .. } = record;
    // SAFETY: a receiver gives only ranges within the segment, which stays mapped until `close`.
    let resident = unsafe { connection.segment.range_unchecked(offset, len) };
    events.present(Arrival { endpoint, id, header, len, resident });
}

/// Prepares for what follows a record: a reply, or in a stream the next records, which are fetched
/// while the handler runs.
#[inline(always)]
fn finish_arrival(ring: &Polled, connection: &mut Connection, events: &mut Events) -> bool {
    if connection.has_sent {
        return connection.expect_reply(events);
    }
    ring.prefetch();
    true
}

#[inline(never)]
fn present_pooled(
    endpoint: EndpointId,
    connection: &mut Connection,
    (record, at): (Record, usize),
    events: &mut Events,
) {
    let Some(payload) = connection.pooled_payload(record, at) else {
        return events.down(endpoint, corrupt());
    };
    let (Record { id, header, .. }, len) = (record, payload.len());
    events.present(Arrival { endpoint, id, header, len, resident: payload });
    // The sender's other peers may be waiting for this room.
    connection.receiver.make_credits_due();
}

#[inline(always)]
fn range<'a>(mapping: &'a Mapping, remote: Remote<'_>) -> Result<SpanMut<'a>> {
    mapping.span().slice(remote.offset as usize, remote.len)
}

impl Transport for Shm {
    fn attach(&mut self, endpoint: EndpointId, link: Link, session: Opaque) -> Result<()> {
        let mut connection =
            Connection::new(*session.downcast().expect("shm's negotiator made it"), link);
        let interest = EpollEvent::new(EpollFlags::EPOLLIN, endpoint.index() as u64);
        self.doorbells
            .add(&connection.doorbell, interest)
            .map_err(|errno| Error::os("watch a peer's doorbell", errno))?;
        // SAFETY: only `close` drops a connection, and it removes it from the poller.
        unsafe { self.poller.add(endpoint, &mut connection) };
        self.connections.insert(endpoint, connection);
        Ok(())
    }

    fn notice(&mut self, endpoint: EndpointId, notice: Opaque, events: &mut Events) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            let mapped = *notice.downcast().expect("shm's negotiator made it");
            connection.mappings.answered(mapped, &connection.peer_wake_page);
            events.push(Event::Writable { endpoint });
        }
    }

    fn peer_gone(&mut self, endpoint: EndpointId, error: Error, _: &mut Events) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.ending = Some(error);
            // SAFETY: as in `attach`.
            unsafe { self.poller.add(endpoint, connection) };
        }
    }

    fn close(&mut self, endpoint: EndpointId, cause: &Error, events: &mut Events) {
        let Some(mut connection) = self.connections.remove(endpoint) else { return };
        if cause.status() != Status::Canceled {
            connection.link.abort();
        }
        // This fails if the descriptor was removed when the peer closed its end.
        let _ = self.doorbells.delete(&connection.doorbell);
        connection.mappings.abandon(&self.wireup);
        self.poller.remove(endpoint, &mut connection);
        self.space.remove(endpoint, &connection);
        if events.held == Some(endpoint) {
            self.note_held(events);
            self.retired = Some(connection.close());
        } else {
            self.space.linger(connection.close());
        }
    }

    fn progress(&mut self, directions: Directions, events: &mut Events) -> bool {
        self.rounds_left -= 1;
        if self.rounds_left == 0 || directions != Directions::all() || self.poller.has_hints() {
            return self.progress_with_housekeeping(directions, events);
        }
        if self.poller.has_others() {
            self.take_in_turn(events)
        } else {
            self.take_selected(events)
        }
    }

    fn next_message(&mut self, events: &mut Events) {
        // The selected ring stays selected until it is empty.
        if let Some(descriptor) = self.poller.selected.descriptor() {
            self.take(descriptor, events);
        } else if self.poller.has_others() {
            self.take_in_turn(events);
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.doorbells.0.as_fd())
    }

    fn arm(&mut self, events: &mut Events) -> Result<bool> {
        if self.connections.index_bound() > 0
            && self.spin.until(Instant::now, || self.poller.has_data(&mut self.connections))
        {
            return Ok(false);
        }
        self.drain_doorbells();
        self.space.reclaim(&mut self.connections);
        self.space.want_space(&mut self.connections);
        self.note_held(events);
        let asleep = self.poller.fall_asleep(&mut self.connections, events.held);
        self.space.unblock(&mut self.connections, events);
        self.space.set_alarm();
        Ok(asleep)
    }

    fn disarm(&mut self) {
        self.poller.wake_up();
    }

    fn am_send(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: HostSpan<'_>,
    ) -> Option<Handoff> {
        let (len, connection) =
            (payload.span().len(), self.connections.at_mut(endpoint.index())?.1);
        if len > MAX_ONE_LINE || !connection.sender.has_clean_line() {
            return self.send_one(endpoint, id, header, payload);
        }
        connection.send_line(Record { kind: Kind::Message, id, header, len }, &[payload.span()])
    }

    fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff> {
        let (connection, record) =
            (self.connections.require(endpoint)?, Record { kind: Kind::Message, id, header, len });
        if len > MAX_ONE_LINE || !connection.sender.has_clean_line() {
            return self.send_pieces(endpoint, id, header, payload, len);
        }
        connection.send_line(record, payload);
        Ok(Handoff::Done)
    }

    #[inline(always)]
    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'_>],
        remote: Remote<'_>,
    ) -> Result<()> {
        self.with_mapping(endpoint, remote.key, |mapping| range(mapping, remote)?.gather(source))
    }

    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'static>],
        remote: Remote<'_>,
        immediate: Option<u32>,
        _: Option<u64>,
    ) -> Result<Posted> {
        let connection = self.connections.require(endpoint)?;
        if immediate.is_some() && !matches!(connection.reserve(0), Ok(Some(_))) {
            return Err(self.block(endpoint, 0));
        }
        if remote.len > 0 || immediate.is_none() {
            self.put_bcopy(endpoint, source, remote)?;
        }
        if let Some(value) = immediate {
            self.send(
                endpoint,
                Record { kind: Kind::Immediate, id: 0, header: value.into(), len: 0 },
                &[],
            )?;
        }
        Ok(Posted::Done(0))
    }

    fn get(
        &mut self,
        endpoint: EndpointId,
        mut destination: Pieces,
        remote: Remote<'_>,
        _: bool,
        _: u64,
    ) -> Result<Posted> {
        self.with_mapping(endpoint, remote.key, |mapping| {
            SpanMut::scatter(&mut destination, range(mapping, remote)?.as_span())
        })?;
        Ok(Posted::Done(0))
    }

    fn atomic(
        &mut self,
        endpoint: EndpointId,
        op: AtomicOp,
        width: Width,
        remote: Remote<'_>,
        _: Option<u64>,
    ) -> Result<Posted> {
        let old = self.with_mapping(endpoint, remote.key, |mapping| {
            range(mapping, remote)?.apply(op, width)
        })?;
        self.wake_peer(endpoint);
        Ok(Posted::Done(old))
    }

    fn reaches(&mut self, _: EndpointId, key: &RemoteKey) -> bool {
        key.is_mappable()
    }

    fn map(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Result<Mapping> {
        self.with_mapping(endpoint, key, |mapping| Ok(mapping.clone()))
    }

    fn mapped(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Option<&Mapping> {
        self.connections.get_mut(endpoint)?.mappings.get(key.id())
    }

    #[inline]
    fn wake_peer(&mut self, endpoint: EndpointId) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.wake_peer();
        }
    }

    fn flush(&mut self, endpoint: EndpointId, _: u64) -> Result<Posted> {
        self.connections.require(endpoint)?.segment.fence();
        Ok(Posted::Done(0))
    }
}
