//! Which rings `progress` polls: the recently used ones, and those whose sender has set a hint bit
//! on the wake page.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use nix::sched::sched_getcpu;
use rucx_ucs::Waiter;

use super::connection::{Connection, corrupt};
use super::layout::{LINE, RECORD_HEADER, Rings};
use super::placement::Placement;
use super::ring::STAMP_STEP;
use super::wake_page::{HINT_BITS, OwnerSide, WakePage};
use super::words::Words;
use crate::memory::Segment;
use crate::memory::copy::prefetch;
use crate::transport::{Arrival, Events, PerEndpoint};
use crate::{EndpointId, MemoryKind, Span};

/// What is polled in place of a ring. An entry that expects its stamp, `u32::MAX`, always seems to
/// have data, and any other never does. It is no message of one line.
static PLACEHOLDER: [AtomicU64; 2] = [const { AtomicU64::new(u64::MAX) }; 2];

pub(super) struct Poller {
    wake_page: WakePage,
    owner: OwnerSide,
    /// The ring that is being served. It is `Polled::NONE` only if no ring is polled.
    pub(super) selected: Polled,
    others: Vec<Polled>,
    /// Where in `others` the next search starts, so that every ring gets its turn.
    turn: usize,
    /// The index of the connection that the next sweep checks.
    next_swept: usize,
    placement: Placement,
}

/// All that polling a ring reads. It is kept outside the connections, so that several entries fit
/// in a cache line.
#[derive(Clone, Copy)]
pub(super) struct Polled {
    /// The line of the next record. The entry is removed before its connection unmaps the ring.
    line: NonNull<[AtomicU64; 2]>,
    stamp: u32,
    /// The index of the endpoint.
    index: u32,
}

// SAFETY: the pointer leads to atomics, in a mapping that belongs to no thread.
unsafe impl Send for Polled {}

impl Polled {
    const NONE: Self = Self { line: NonNull::from_ref(&PLACEHOLDER), stamp: 0, index: u32::MAX };

    #[inline(always)]
    fn of(index: usize, connection: &Connection) -> Self {
        let (offset, stamp) = connection.receiver.next_descriptor::<Rings>();
        let (line, stamp) = match connection.ending {
            None => (connection.segment.line_start(offset), stamp),
            // A connection whose peer has gone always looks as if it had a record.
            Some(_) => (Self::NONE.line, u32::MAX),
        };
        Self { line, stamp, index: index as u32 }
    }

    #[inline(always)]
    pub(super) fn index(&self) -> usize {
        self.index as usize
    }

    /// Moves on to the connection's next descriptor, after a record has been taken.
    #[inline(always)]
    pub(super) fn advance(&mut self, connection: &Connection) {
        *self = Self::of(self.index(), connection);
    }

    /// Starts to fetch the next two lines of the ring.
    #[inline(always)]
    pub(super) fn prefetch(&self) {
        let line = self.line.as_ptr().cast::<u8>();
        prefetch(line);
        prefetch(line.wrapping_add(LINE));
    }

    #[inline(always)]
    fn words(&self) -> &[AtomicU64; 2] {
        // SAFETY: `Poller::remove` drops the entry before the connection's segment is unmapped.
        unsafe { self.line.as_ref() }
    }

    /// The next descriptor, once its record has been published.
    #[inline(always)]
    pub(super) fn descriptor(&self) -> Option<u64> {
        Some(self.words()[0].load(Acquire)).filter(|&descriptor| descriptor as u32 == self.stamp)
    }

    #[inline(always)]
    fn has_data(&self) -> bool {
        self.descriptor().is_some()
    }

    /// Presents the record that has this [`descriptor`](Self::descriptor), and lends its connection,
    /// if [`take_line`](super::ring::Receiver::take_line) takes it.
    #[inline(always)]
    pub(super) fn take_line<'a>(
        &mut self,
        descriptor: u64,
        connections: &'a mut PerEndpoint<Connection>,
        events: &mut Events,
    ) -> Option<&'a mut Connection> {
        let (endpoint, connection) = connections.at_mut(self.index())?;
        let (id, len) = connection.receiver.take_line::<Rings>(descriptor)?;
        // SAFETY: the receiver has refused the placeholder, a payload that leaves its line, and the
        // ring's last line. So both addresses are in the ring, which stays mapped until `close`.
        let (resident, next) = unsafe {
            let payload = self.line.cast::<u8>().add(RECORD_HEADER).as_ptr();
            (Span::from_raw_parts(payload, len, MemoryKind::Host), self.line.byte_add(LINE))
        };
        events.present(Arrival { endpoint, id, header: 0, len, resident });
        // It is loaded last, so that all of this fits in the registers that need no saving.
        events.current.envelope.header = self.words()[1].load(Relaxed);
        (self.line, self.stamp) = (next, self.stamp.wrapping_add(STAMP_STEP));
        Some(connection)
    }
}

impl Poller {
    pub(super) fn new(wake_page: Segment) -> Self {
        Self {
            wake_page: WakePage::new(wake_page),
            owner: OwnerSide::default(),
            selected: Polled::NONE,
            others: Vec::new(),
            turn: 0,
            next_swept: 0,
            placement: Placement::default(),
        }
    }

    /// Polls a connection from now on, or notes that its peer has gone.
    ///
    /// # Safety
    ///
    /// Every connection that is passed to a poller, here or in a table, must be
    /// [removed](Self::remove) before it is dropped, unless the poller is not used again.
    pub(super) unsafe fn add(&mut self, endpoint: EndpointId, connection: &mut Connection) {
        self.remove(endpoint, connection);
        self.resume(endpoint, connection);
    }

    pub(super) fn remove(&mut self, endpoint: EndpointId, connection: &mut Connection) {
        if std::mem::take(&mut connection.is_polled) {
            self.retain(|ring| ring.index() != endpoint.index());
        }
    }

    #[inline(always)]
    pub(super) fn has_hints(&self) -> bool {
        self.owner.has_hints(&self.wake_page)
    }

    /// Whether more rings are polled than the selected one.
    #[inline(always)]
    pub(super) fn has_others(&self) -> bool {
        !self.others.is_empty()
    }

    /// Selects the next in turn of the other rings that has data, and says whether there is one.
    #[inline(always)]
    pub(super) fn select_other(&mut self) -> bool {
        // Most searches find nothing, and one pass is cheaper than the two in `select_next`.
        self.others.iter().any(Polled::has_data) && self.select_next()
    }

    #[inline(always)]
    fn select_next(&mut self) -> bool {
        let (passed, ahead) = self.others.split_at(self.turn.min(self.others.len()));
        let found = ahead.iter().position(Polled::has_data).map(|place| passed.len() + place);
        let Some(place) = found.or_else(|| passed.iter().position(Polled::has_data)) else {
            return false;
        };
        std::mem::swap(&mut self.selected, &mut self.others[place]);
        self.turn = place + 1;
        true
    }

    /// Selects a ring that has data, the present one last, and says whether there is one.
    pub(super) fn select_ready(&mut self) -> bool {
        self.select_other() || self.selected.has_data()
    }

    pub(super) fn take_hints(&mut self, connections: &mut PerEndpoint<Connection>) {
        let Self { owner, wake_page, selected, others, .. } = self;
        owner.take_hints(wake_page, |bit| {
            for index in (bit..connections.index_bound()).step_by(HINT_BITS) {
                if let Some((endpoint, connection)) = connections.at_mut(index) {
                    resume((selected, others), endpoint, connection);
                }
            }
        });
    }

    /// Takes the hint bits, and returns whether any ring has data.
    pub(super) fn has_data(&mut self, connections: &mut PerEndpoint<Connection>) -> bool {
        if self.has_hints() {
            self.take_hints(connections);
        }
        self.selected.has_data() || self.others.iter().any(Polled::has_data)
    }

    /// Checks one ring for what polling misses: corruption, and a record whose hint bit another peer
    /// has overwritten. It also reads that peer's CPU.
    pub(super) fn sweep(&mut self, connections: &mut PerEndpoint<Connection>, events: &mut Events) {
        let swept = if self.next_swept < connections.index_bound() { self.next_swept } else { 0 };
        self.next_swept = swept + 1;
        if swept == 0 {
            self.placement.begin_pass();
        }
        let peer = connections.at_mut(swept).map(|(_, connection)| &connection.peer_wake_page);
        let cpu = sched_getcpu().unwrap_or(0);
        Waiter::set_peers_share_cpu(self.placement.review(cpu, &self.wake_page, peer));
        if let Some((endpoint, connection)) =
            connections.at_mut(swept).filter(|found| found.1.has_data())
        {
            if connection.receiver.is_corrupt(&connection.segment) {
                events.down(endpoint, corrupt());
            }
            self.resume(endpoint, connection);
        }
    }

    /// Stops polling the rings that were not used since the last call. A single ring stays polled,
    /// which is cheaper than hints.
    pub(super) fn drop_idle(
        &mut self,
        connections: &mut PerEndpoint<Connection>,
        held: Option<EndpointId>,
    ) {
        if self.has_others() {
            self.stop_polling(connections, held, Connection::has_idled);
        }
    }

    /// Asks every peer to ring the doorbell for its next record. False if a ring has data already.
    pub(super) fn fall_asleep(
        &mut self,
        connections: &mut PerEndpoint<Connection>,
        held: Option<EndpointId>,
    ) -> bool {
        if self.has_data(connections) {
            return false;
        }
        self.stop_polling(connections, held, |_| true);
        self.owner.fall_asleep(&self.wake_page);
        if self.selected.index != Polled::NONE.index {
            // If corruption is what keeps the ring polled, only a sweep finds it.
            self.next_swept = self.selected.index();
            return false;
        }
        !self.has_hints()
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.owner.is_asleep()
    }

    pub(super) fn wake_up(&mut self) {
        self.owner.wake_up(&self.wake_page);
    }

    /// Stops polling the `chosen` rings. That of `held` has a payload in use, and so returns no
    /// credits.
    fn stop_polling(
        &mut self,
        connections: &mut PerEndpoint<Connection>,
        held: Option<EndpointId>,
        mut chosen: impl FnMut(&mut Connection) -> bool,
    ) {
        let mut needs_heavy_fence = false;
        for index in self.others.iter().chain([&self.selected]).map(Polled::index) {
            let Some((endpoint, connection)) = connections.at_mut(index) else { continue };
            if chosen(connection) {
                if held != Some(endpoint) {
                    connection.return_credits();
                }
                connection.is_polled = false;
                needs_heavy_fence |=
                    connection.receiver.stop_polling(&connection.segment, index % HINT_BITS);
            }
        }
        if needs_heavy_fence {
            self.wake_page.heavy_fence();
        }
        self.retain(|ring| {
            connections.at_mut(ring.index()).is_some_and(|(_, connection)| {
                if !connection.is_polled && connection.has_data() {
                    connection.is_polled = true;
                    connection.receiver.resume_polling(&connection.segment);
                }
                connection.is_polled
            })
        });
    }

    fn resume(&mut self, endpoint: EndpointId, connection: &mut Connection) {
        resume((&mut self.selected, &mut self.others), endpoint, connection);
    }

    fn retain(&mut self, mut stays: impl FnMut(&Polled) -> bool) {
        self.others.retain(&mut stays);
        if !stays(&self.selected) {
            self.selected = self.others.pop().unwrap_or(Polled::NONE);
        }
    }
}

fn resume(
    (selected, others): (&mut Polled, &mut Vec<Polled>),
    endpoint: EndpointId,
    connection: &mut Connection,
) {
    if !std::mem::replace(&mut connection.is_polled, true) {
        connection.receiver.resume_polling(&connection.segment);
        let ring = Polled::of(endpoint.index(), connection);
        if selected.index == Polled::NONE.index { *selected = ring } else { others.push(ring) }
    }
}
