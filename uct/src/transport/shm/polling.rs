//! Which rings `progress` polls: the recently used ones, and those whose sender has set a hint bit
//! on the wake page.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::sched::sched_getcpu;
use rucx_ucs::Waiter;

use super::connection::Connection;
use super::layout::{LINE, Rings};
use super::placement::Placement;
use super::ring::is_new_descriptor;
use super::wake_page::{HINT_BITS, OwnerSide, WakePage};
use super::words::Words;
use crate::EndpointId;
use crate::memory::Segment;
use crate::memory::copy::prefetch;
use crate::transport::PerEndpoint;

/// The word that is polled for a connection whose peer has gone. It always looks like a new record.
static ENDED: AtomicU64 = AtomicU64::new(1);

pub(super) struct Poller {
    wake_page: WakePage,
    owner: OwnerSide,
    /// In the order in which they were served. The last one is selected.
    polled: Vec<Polled>,
    swept: usize,
    placement: Placement,
}

/// All that polling a ring reads. It is kept outside the connections, so that several entries fit
/// in a cache line.
pub(super) struct Polled {
    /// The next descriptor. The entry is removed before its connection unmaps the ring.
    descriptor: NonNull<AtomicU64>,
    last_lap: u32,
    /// The index of the endpoint.
    pub(super) index: u32,
}

// SAFETY: the pointer leads to an atomic, in a mapping that belongs to no thread.
unsafe impl Send for Polled {}

impl Polled {
    #[inline(always)]
    fn of(index: usize, connection: &Connection) -> Self {
        let (offset, last_lap) = connection.receiver.next_descriptor::<Rings>();
        let (descriptor, last_lap) = match connection.ending {
            None => (&connection.segment.pair(offset)[0], last_lap),
            Some(_) => (&ENDED, 1),
        };
        Self { descriptor: descriptor.into(), last_lap, index: index as u32 }
    }

    /// Moves on to the connection's next descriptor, after a record has been taken.
    #[inline(always)]
    pub(super) fn advance(&mut self, connection: &Connection) {
        *self = Self::of(self.index as usize, connection);
    }

    /// Starts to fetch the next two lines of the ring.
    #[inline(always)]
    pub(super) fn prefetch(&self) {
        let line = self.descriptor.as_ptr().cast::<u8>();
        prefetch(line);
        prefetch(line.wrapping_add(LINE));
    }

    #[inline(always)]
    fn has_data(&self) -> bool {
        // SAFETY: `Poller::remove` drops the entry before the connection's segment is unmapped.
        is_new_descriptor(unsafe { self.descriptor.as_ref() }.load(Relaxed), self.last_lap)
    }
}

impl Poller {
    pub(super) fn new(wake_page: Segment) -> Self {
        Self {
            wake_page: WakePage::new(wake_page),
            owner: OwnerSide::default(),
            polled: Vec::new(),
            swept: 0,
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
        resume(&mut self.polled, endpoint, connection);
    }

    pub(super) fn remove(&mut self, endpoint: EndpointId, connection: &mut Connection) {
        if std::mem::take(&mut connection.is_polled) {
            self.polled.retain(|other| other.index as usize != endpoint.index());
        }
    }

    #[inline(always)]
    pub(super) fn has_hints(&self) -> bool {
        self.owner.has_hints(&self.wake_page)
    }

    /// Selects the ring with data that has waited longest for its turn, and says whether there is one.
    #[inline(always)]
    pub(super) fn find_ready(&mut self) -> bool {
        let Some((last, others)) = self.polled.split_last_mut() else { return false };
        match others.iter().position(Polled::has_data) {
            Some(place) => self.select(place),
            None => last.has_data(),
        }
    }

    #[inline(never)]
    fn select(&mut self, place: usize) -> bool {
        let ring = self.polled.remove(place);
        self.polled.push(ring);
        true
    }

    /// As [`find_ready`](Self::find_ready), but the selected ring stays selected until it is empty.
    #[inline(always)]
    pub(super) fn has_more(&mut self) -> bool {
        self.polled.last().is_some_and(Polled::has_data)
            || self.polled.len() > 1 && self.find_ready()
    }

    #[inline(always)]
    pub(super) fn selected(&mut self) -> Option<&mut Polled> {
        self.polled.last_mut()
    }

    pub(super) fn take_hints(&mut self, connections: &mut PerEndpoint<Connection>) {
        self.owner.take_hints(&self.wake_page, |bit| {
            for index in (bit..connections.index_bound()).step_by(HINT_BITS) {
                if let Some((endpoint, connection)) = connections.at_mut(index) {
                    resume(&mut self.polled, endpoint, connection);
                }
            }
        });
    }

    /// Takes the hint bits, and returns whether any ring has data.
    pub(super) fn has_data(&mut self, connections: &mut PerEndpoint<Connection>) -> bool {
        if self.has_hints() {
            self.take_hints(connections);
        }
        self.polled.iter().any(Polled::has_data)
    }

    /// Checks one ring that is not polled, in case another peer has overwritten its hint bit, and
    /// reads that peer's CPU.
    pub(super) fn sweep(&mut self, connections: &mut PerEndpoint<Connection>) {
        self.swept = if self.swept + 1 < connections.index_bound() { self.swept + 1 } else { 0 };
        if self.swept == 0 {
            self.placement.begin_pass();
        }
        let peer = connections.at_mut(self.swept).map(|(_, connection)| &connection.peer_wake_page);
        let cpu = sched_getcpu().unwrap_or(0);
        Waiter::set_peers_share_cpu(self.placement.review(cpu, &self.wake_page, peer));
        if let Some((endpoint, connection)) =
            connections.at_mut(self.swept).filter(|found| found.1.has_data())
        {
            resume(&mut self.polled, endpoint, connection);
        }
    }

    /// Stops polling the rings that were not used since the last call. A single ring stays polled,
    /// which is cheaper than hints.
    pub(super) fn drop_idle(
        &mut self,
        connections: &mut PerEndpoint<Connection>,
        held: Option<EndpointId>,
    ) {
        if self.polled.len() > 1 {
            self.stop_polling(connections, held, |it| !std::mem::take(&mut it.was_used));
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
        self.polled.is_empty() && !self.has_hints()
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
        for index in self.polled.iter().map(|ring| ring.index as usize) {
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
        self.polled.retain(|ring| {
            connections.at_mut(ring.index as usize).is_some_and(|(_, connection)| {
                if !connection.is_polled && connection.has_data() {
                    connection.is_polled = true;
                    connection.receiver.resume_polling(&connection.segment);
                }
                connection.is_polled
            })
        });
    }
}

fn resume(polled: &mut Vec<Polled>, endpoint: EndpointId, connection: &mut Connection) {
    if !std::mem::replace(&mut connection.is_polled, true) {
        connection.receiver.resume_polling(&connection.segment);
        polled.push(Polled::of(endpoint.index(), connection));
    }
}
