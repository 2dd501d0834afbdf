//! Polling a worker's devices, and resuming the work that waited for them.

use std::ops::Range;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, EndpointId as LaneId};

use super::device_work::{CopyWaiter, Observer};
use super::state::State;
use crate::device::Batcher;

impl State {
    /// Call this before a peer first maps a region, or a region is written
    /// [behind](Self::write_behind).
    pub(crate) fn watch_revocations(&mut self) -> &Observer {
        self.devices.observer.get_or_insert_with(|| {
            let (batcher, inbox) =
                (self.scratch.stagers.batcher().clone(), self.sockets.inbox.clone());
            let observer = Arc::new(Observer::new(batcher, inbox));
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
