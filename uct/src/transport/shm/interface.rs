//! An shm interface: the operations of the transport contract, over its connections.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rucx_ucs::{Error, Result, Status};

use super::bulk::BulkRings;
use super::connection::Connection;
use super::mappings::revoked;
use super::polling::Poller;
use super::ring::{Corrupt, Kind, Record};
use super::stores::CHOOSE_FROM;
use super::vigil::Vigil;
use super::wireup::Wireup;
use super::words::Words;
use crate::link::{Link, Opaque};
use crate::memory::Segment;
use crate::transport::{Arrival, Events, Next, PerEndpoint, Pieces, Quick, Remote, Transport};
use crate::{
    AtomicOp, Directions, EndpointId, Event, Handoff, Posted, RegionSlice, RemoteKey, Signaller,
    Span, SpanMut, Width,
};

/// The fewest rounds between two sweeps. A sweep misses the cache, so one in every round would double its cost.
const SWEEP_PERIOD: u64 = 32;
/// The rounds that a ring may idle before it is no longer polled.
const IDLE_PERIOD: u64 = 4096;

pub(crate) struct Shm {
    connections: PerEndpoint<Connection>,
    poller: Poller,
    vigil: Vigil,
    /// The endpoints that wait for room in their ring.
    blocked: Vec<EndpointId>,
    /// Since idle rings were last looked for.
    rounds: u64,
    next_sweep: u64,
    bulk_rings: BulkRings,
    bells: Epoll,
    wireup: Arc<Wireup>,
    worker: Signaller,
}

impl Shm {
    pub(super) fn new(board: Segment, wireup: Arc<Wireup>, worker: Signaller) -> Result<Self> {
        Ok(Self {
            connections: PerEndpoint::default(),
            poller: Poller::new(board),
            vigil: Vigil::default(),
            blocked: Vec::new(),
            rounds: 0,
            next_sweep: SWEEP_PERIOD,
            bulk_rings: BulkRings::default(),
            bells: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
                .map_err(|errno| Error::os("open an shm interface", errno))?,
            wireup,
            worker,
        })
    }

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
        let mut room = connection.segment.bytes().slice(slot.payload, record.len)?;
        if record.len < CHOOSE_FROM {
            room.gather(payload)?;
        } else {
            connection.stores.copy(room, payload)?;
        }
        connection.publish(slot, record);
        if slot.is_in_bulk() && !std::mem::replace(&mut connection.holds_bulk, true) {
            self.bulk_rings.add(endpoint, &mut self.connections);
        }
        Ok(Handoff::Done)
    }

    /// Remembers a send that found no room. If corrupt credits are why, `unblock` finds them again.
    fn block(&mut self, endpoint: EndpointId, len: usize) -> Error {
        if self
            .connections
            .get_mut(endpoint)
            .is_some_and(|connection| connection.blocked_len.replace(len).is_none())
        {
            self.blocked.push(endpoint);
            // Only arming asks the peer to ring for space, so whoever sleeps must arm again.
            if self.poller.is_asleep() {
                self.worker.signal();
            }
        }
        Status::NoResource.into()
    }

    fn unblock(&mut self, events: &mut Events) {
        self.blocked.retain(|&endpoint| {
            let Some(connection) = self.connections.get_mut(endpoint) else { return false };
            match connection.reserve(connection.blocked_len.unwrap_or(0)) {
                Ok(None) => return true,
                Ok(Some(_)) => events.push(Event::Writable { endpoint }),
                Err(Corrupt) => events.down(endpoint, corrupt()),
            }
            connection.sender.want_space(&connection.segment, false);
            connection.blocked_len = None;
            false
        });
    }

    #[cold]
    fn do_chores(&mut self) {
        self.next_sweep = self.rounds + SWEEP_PERIOD;
        self.poller.sweep(&mut self.connections);
        if self.rounds >= IDLE_PERIOD {
            (self.rounds, self.next_sweep) = (0, SWEEP_PERIOD);
            self.poller.drop_idle(&mut self.connections);
            self.bulk_rings.reclaim(&mut self.connections);
        }
    }

    fn silence_bells(&mut self) {
        let mut rung = [EpollEvent::empty(); 64];
        // Any that are left keep the descriptor readable, and the next `arm` gets them.
        let count = self.bells.wait(&mut rung, EpollTimeout::ZERO).unwrap_or(0);
        for event in &rung[..count] {
            if let Some((_, connection)) = self.connections.at_mut(event.data() as usize)
                && !connection.silence_bell()
            {
                let _ = self.bells.delete(&connection.bell);
            }
        }
    }

    /// Runs `access` on the peer's allocation.
    #[inline(always)]
    fn mapped<T>(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        access: impl FnOnce(&RegionSlice) -> Result<T>,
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
fn range<'a>(mapping: &'a RegionSlice, remote: Remote<'_>) -> Result<SpanMut<'a>> {
    mapping.span_mut().slice(remote.offset as usize, remote.len)
}

#[cold]
fn corrupt() -> Error {
    Error::new(
        Status::IoError,
        "the shared ring is corrupt: the peer has written something that rucx never would",
    )
}

impl Transport for Shm {
    fn attach(&mut self, endpoint: EndpointId, link: Link, session: Opaque) -> Result<()> {
        let mut connection =
            Connection::new(*session.downcast().expect("shm's negotiator made it"), link);
        let interest = EpollEvent::new(EpollFlags::EPOLLIN, endpoint.index() as u64);
        self.bells
            .add(&connection.bell, interest)
            .map_err(|errno| Error::os("watch a peer's doorbell", errno))?;
        self.poller.add(endpoint, &mut connection);
        self.connections.insert(endpoint, connection);
        Ok(())
    }

    fn notice(&mut self, endpoint: EndpointId, notice: Opaque, events: &mut Events) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.mappings.answered(*notice.downcast().expect("shm's negotiator made it"));
            events.push(Event::Writable { endpoint });
        }
    }

    fn peer_gone(&mut self, endpoint: EndpointId, error: Error, _: &mut Events) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.ending = Some(error);
            self.poller.add(endpoint, connection);
        }
    }

    fn close(&mut self, endpoint: EndpointId, cause: &Error, _: &mut Events) {
        let Some(mut connection) = self.connections.remove(endpoint) else { return };
        if cause.status() != Status::Canceled {
            connection.link.abort();
        }
        // It is off the list already if the peer closed it first.
        let _ = self.bells.delete(&connection.bell);
        connection.mappings.abandon(&self.wireup);
        if connection.is_polled {
            self.poller.remove(endpoint);
        }
        if connection.holds_bulk {
            self.bulk_rings.remove(endpoint);
        }
    }

    fn has_shortcuts(&self) -> bool {
        true
    }

    #[inline(always)]
    fn quick_progress(&mut self) -> Quick {
        self.rounds += 1;
        if !self.blocked.is_empty() || self.poller.has_hints() {
            return Quick::Busy;
        }
        self.poller.find_news(&mut self.connections)
    }

    #[inline(always)]
    fn take_next(
        &mut self,
        endpoint: EndpointId,
        accept: impl FnOnce(Arrival<'_>) -> bool,
    ) -> Next<'_> {
        self.connections.get_mut(endpoint)?.take_next(endpoint, accept)
    }

    #[inline(always)]
    fn mapping(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Option<&RegionSlice> {
        let connection = self.connections.get_mut(endpoint)?;
        if connection.ending.is_some() { None } else { connection.mappings.get(key.id()) }
    }

    fn progress(&mut self, directions: Directions, events: &mut Events) -> bool {
        if !self.blocked.is_empty() && directions.contains(Directions::SEND) {
            self.unblock(events);
        }
        self.rounds += 1;
        if self.rounds >= self.next_sweep {
            self.do_chores();
        }
        self.poller.begin_round(&mut self.connections)
    }

    fn next_message(&mut self, events: &mut Events) -> Option<Arrival<'_>> {
        let (endpoint, record, payload) = loop {
            let (endpoint, connection) = self.connections.at_mut(self.poller.current()?)?;
            connection.settle_credits();
            match connection.receiver.take(&connection.segment) {
                Ok(Some((record, payload))) => {
                    connection.was_used = true;
                    if record.kind == Kind::Message {
                        break (endpoint, record, payload);
                    }
                    events.push(Event::Immediate { endpoint, value: record.header as u32 });
                }
                Ok(None) => {
                    connection.ending.iter().for_each(|error| events.down(endpoint, error.clone()))
                }
                Err(Corrupt) => events.down(endpoint, corrupt()),
            }
            if !self.poller.pass_turn() {
                return None;
            }
        };
        let resident = self
            .connections
            .get_mut(endpoint)?
            .segment
            .bytes()
            .as_span()
            .slice(payload, record.len)
            .ok()?;
        Some(Arrival { endpoint, id: record.id, header: record.header, len: record.len, resident })
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.bells.0.as_fd())
    }

    fn arm(&mut self, events: &mut Events) -> Result<bool> {
        if self.connections.index_bound() > 0
            && self.vigil.keep(Instant::now, || self.poller.begin_round(&mut self.connections))
        {
            return Ok(false);
        }
        self.silence_bells();
        self.bulk_rings.reclaim(&mut self.connections);
        for &endpoint in &self.blocked {
            if let Some(connection) = self.connections.get_mut(endpoint) {
                connection.sender.want_space(&connection.segment, true);
            }
        }
        let asleep = self.poller.fall_asleep(&mut self.connections);
        self.unblock(events);
        Ok(asleep)
    }

    fn disarm(&mut self) {
        self.poller.wake_up();
    }

    #[inline(always)]
    fn try_am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: Span<'_>,
    ) -> bool {
        let Some(connection) = self.connections.get_mut(endpoint) else { return false };
        connection.try_send(id, header, payload)
    }

    fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff> {
        self.send(endpoint, Record { kind: Kind::Message, id, header, len }, payload)
    }

    #[inline(always)]
    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'_>],
        remote: Remote<'_>,
    ) -> Result<()> {
        self.mapped(endpoint, remote.key, |mapping| range(mapping, remote)?.gather(source))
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
        self.mapped(endpoint, remote.key, |mapping| {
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
        let old =
            self.mapped(endpoint, remote.key, |mapping| range(mapping, remote)?.apply(op, width))?;
        self.wake_peer(endpoint);
        Ok(Posted::Done(old))
    }

    fn reaches(&mut self, _: EndpointId, key: &RemoteKey) -> bool {
        key.is_mappable()
    }

    fn map(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Result<RegionSlice> {
        self.mapped(endpoint, key, |mapping| Ok(mapping.clone()))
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
