//! What a worker waits for on its devices: copies that run behind it, and the program's events.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, EndpointId as LaneId, RevocationObserver};

use super::state::State;
use crate::device::{Event, SharedWriters, Writers};
use crate::ids::{EndpointId, RequestId};
use crate::tag::selector::Selector;
use crate::wireup::sockets::{SocketEvent, SocketEvents};

#[derive(Default)]
pub(crate) struct DeviceWork {
    /// Whether there is anything to poll. A device cannot wake the worker, which so stays awake.
    pub(crate) is_active: bool,
    /// Each with the writers' tickets that it waits for, in the order of their ends.
    waiters: VecDeque<(Range<u64>, Waiter)>,
    /// Receives that are posted once their event has happened.
    pub(crate) receives: Vec<(RequestId, Selector, Arc<dyn Event>)>,
    observer: Option<Arc<Observer>>,
}

/// What goes on once copies have ended.
pub(crate) enum Waiter {
    /// A receive or a get that reads the peer's memory.
    Read(RequestId),
    /// The answer to a `SYNC`, with its word and its count.
    Sync(EndpointId, LaneId, u64, u64),
}

/// Holds a revocation up until the copies into its region have ended, and then tells the worker.
struct Observer {
    writers: Arc<SharedWriters>,
    inbox: Arc<SocketEvents>,
}

impl RevocationObserver for Observer {
    fn on_revoked(&self, addresses: Range<u64>) {
        self.writers.lock().settle_for_peers();
        self.inbox.post(SocketEvent::Revoked(addresses));
    }
}

impl State {
    /// Must come before a region is first lent to a peer, or written [behind](Self::write_behind).
    pub(crate) fn watch_revocations(&mut self) {
        if self.devices.observer.is_none() {
            let (writers, inbox) =
                (self.scratch.stagers.writers().clone(), self.sockets.inbox.clone());
            let observer = self.devices.observer.insert(Arc::new(Observer { writers, inbox }));
            self.context.uct().observe_revocations(Arc::downgrade(observer) as _);
        }
    }

    /// Has `write` gather the copies of a peer's put. The next `SYNC` on `lane` waits for them.
    pub(crate) fn write_behind(
        &mut self,
        lane: LaneId,
        write: impl FnOnce(&mut Writers) -> Result<()>,
    ) -> Result<()> {
        let mut writers = self.scratch.stagers.writers().lock();
        let first = writers.next_ticket();
        let written = write(&mut writers);
        writers.note_peers_writes();
        if let Some(lane) = self.lanes.get_mut(lane) {
            let start =
                if lane.device_writes.is_empty() { first } else { lane.device_writes.start };
            lane.device_writes = start..writers.next_ticket();
        }
        drop(writers);
        self.activate_devices();
        written
    }

    pub(crate) fn await_copies(&mut self, tickets: Range<u64>, waiter: Waiter) {
        self.devices.waiters.push_back((tickets, waiter));
        self.activate_devices();
    }

    pub(crate) fn activate_devices(&mut self) {
        (self.devices.is_active, self.has_deferred_work, self.activity) = (true, true, true);
    }

    /// Starts the copies that this round has gathered, and goes on with whatever has ended.
    #[cold]
    pub(super) fn progress_devices(&mut self, uct: &mut Uct) {
        let writers = self.scratch.stagers.writers().clone();
        self.devices.is_active = writers.lock().progress();
        self.spread_device_failure();
        while let Some((tickets, _)) = self.devices.waiters.front() {
            let Some(result) = writers.lock().outcome(tickets) else { break };
            match self.devices.waiters.pop_front() {
                Some((_, Waiter::Read(id))) => self.on_read(uct, id, result),
                Some((tickets, Waiter::Sync(endpoint, lane, word, written))) => {
                    self.on_writes_ended(
                        uct,
                        (endpoint, lane),
                        tickets.end,
                        (word, written),
                        result,
                    );
                }
                None => {}
            }
        }
        self.post_receives_that_are_due(uct);
        self.devices.is_active |= !self.devices.receives.is_empty();
    }
}
