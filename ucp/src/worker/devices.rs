//! What a worker waits for on its devices: asynchronous copies, and the program's events.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, EndpointId as LaneId, RevocationObserver};
use rustc_hash::FxHashSet;

use super::state::State;
use crate::device::{Batcher, Event, SharedBatcher};
use crate::ids::{EndpointId, RequestId};
use crate::ipc::state::overlap;
use crate::tag::selector::Selector;
use crate::wireup::sockets::{SocketEvent, SocketEvents};

#[derive(Default)]
pub(crate) struct DeviceWork {
    /// Whether there is anything to poll. A device cannot wake the worker, so the worker does not
    /// sleep meanwhile.
    pub(crate) is_active: bool,
    /// Each with the batcher's tickets that it waits for, in the order of their ends.
    waiters: VecDeque<(Range<u64>, CopyWaiter)>,
    /// Receives that are posted once their event has happened.
    pub(crate) receives: Vec<(RequestId, Selector, Arc<dyn Event>)>,
    observer: Option<Arc<Observer>>,
}

/// The work that resumes once a batch of copies has ended.
pub(crate) enum CopyWaiter {
    /// A receive or a get that reads the peer's memory.
    Read(RequestId),
    /// The answer to a `SYNC`, with its word and its count.
    Sync(EndpointId, LaneId, u64, u64),
}

/// Delays a revocation until the copies into its region have ended, and then tells the worker.
pub(crate) struct Observer {
    batcher: Arc<SharedBatcher>,
    /// The addresses that peers have mapped. Other revocations do not wake the worker.
    reported: Mutex<FxHashSet<Range<u64>>>,
    inbox: Arc<SocketEvents>,
}

impl Observer {
    /// Tells the worker of the next revocation within `addresses`.
    pub(crate) fn report(&self, addresses: Range<u64>) {
        self.reported.lock().unwrap_or_else(PoisonError::into_inner).insert(addresses);
    }
}

impl RevocationObserver for Observer {
    fn on_revoked(&self, addresses: Range<u64>) {
        self.batcher.lock().settle_for_peers();
        let mut reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        if reported.extract_if(|it| overlap(it, &addresses)).count() > 0 {
            self.inbox.post(SocketEvent::Revoked(addresses));
        }
    }
}

impl State {
    /// Call this before a peer first maps a region, or a region is written
    /// [behind](Self::write_behind).
    pub(crate) fn watch_revocations(&mut self) -> &Observer {
        self.devices.observer.get_or_insert_with(|| {
            let (batcher, inbox) =
                (self.scratch.stagers.batcher().clone(), self.sockets.inbox.clone());
            let observer = Arc::new(Observer { batcher, reported: Mutex::default(), inbox });
            self.context.uct().observe_revocations(Arc::downgrade(&observer) as _);
            observer
        })
    }

    /// Has `write` gather the copies of a peer's put. The next `SYNC` on `lane` waits for them.
    pub(crate) fn write_behind(
        &mut self,
        lane: LaneId,
        write: impl FnOnce(&mut Batcher) -> Result<()>,
    ) -> Result<()> {
        let mut batcher = self.scratch.stagers.batcher().lock();
        let first = batcher.next_ticket();
        let written = write(&mut batcher);
        batcher.note_peers_writes();
        if let Some(lane) = self.lanes.get_mut(lane) {
            let start =
                if lane.device_writes.is_empty() { first } else { lane.device_writes.start };
            lane.device_writes = start..batcher.next_ticket();
        }
        drop(batcher);
        self.activate_devices();
        written
    }

    pub(crate) fn await_copies(&mut self, tickets: Range<u64>, waiter: CopyWaiter) {
        self.devices.waiters.push_back((tickets, waiter));
        self.activate_devices();
    }

    pub(crate) fn activate_devices(&mut self) {
        (self.devices.is_active, self.has_deferred_work, self.activity) = (true, true, true);
    }

    /// Starts the copies that this round has gathered, and goes on with whatever has ended.
    #[cold]
    pub(super) fn progress_devices(&mut self, uct: &mut Uct) {
        let batcher = self.scratch.stagers.batcher().clone();
        self.devices.is_active = batcher.lock().progress();
        self.spread_device_failure();
        while let Some((tickets, _)) = self.devices.waiters.front() {
            let Some(result) = batcher.lock().outcome(tickets) else { break };
            match self.devices.waiters.pop_front() {
                Some((_, CopyWaiter::Read(id))) => self.on_read(uct, id, result),
                Some((tickets, CopyWaiter::Sync(endpoint, lane, word, written))) => {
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
