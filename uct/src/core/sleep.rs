//! Sleeping: arming the worker's descriptor, and disarming it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_ucs::progress::{Sleep, WaitSet};

use super::Core;
use crate::transport::Phase;
use crate::{Directions, Signaller};

/// How many rounds other threads skip before they disarm a worker that a thread sleeps on. That
/// thread wakes for any event anyway. Without this, idle threads would keep waking each other with
/// their last polls.
const ROUNDS_LEFT_TO_SLEEPER: u32 = 4096;

impl Core {
    /// Prepares the worker's [descriptor](AsFd) to become readable at the next event. Returns false
    /// if there is work already: call `progress`, and try again. The next `progress` disarms.
    /// After posting anything, arm again or call [`wake_sleepers`](Self::wake_sleepers).
    ///
    /// While replies have been prompt, it first spins for one on `shm` and `tcp`, for up to 100 µs.
    pub fn arm(&mut self) -> Result<bool> {
        if self.events.current.phase != Phase::None || !self.events.reports.is_empty() {
            return Ok(false);
        }
        (self.armed, self.armed_by) = (true, Some(std::thread::current().id()));
        self.round.make_next_full();
        let mut idle = self.mailbox.arm();
        for (id, _) in self
            .interfaces
            .iter_mut()
            .filter(|(_, entry)| entry.directions.contains(Directions::RECEIVE))
        {
            idle = idle && self.backends.at(id.index()).arm(&mut self.events)?;
        }
        Ok(idle && self.events.reports.is_empty())
    }

    /// Arms the worker for a sleep of this thread, or returns `None` if there is work already.
    ///
    /// Any number of threads may sleep at once. Look at the awaited condition once more between
    /// this call and [`Sleep::until`].
    pub fn prepare_sleep(&mut self) -> Result<Option<Sleep>> {
        self.wait_set.clone().prepare_sleep(|| {
            self.skipped_rounds = 0;
            self.arm()
        })
    }

    /// Whether a round of progress on an armed worker should be left to the thread that sleeps on it.
    pub(super) fn skip_round(&mut self) -> bool {
        let skip = self.wait_set.has_leader() && self.skipped_rounds < ROUNDS_LEFT_TO_SLEEPER;
        self.skipped_rounds += u32::from(skip);
        skip
    }

    /// Disarms the worker and wakes whoever sleeps on it or on its descriptor. It costs one branch
    /// if the worker is not armed. `close`, and before long `progress`, do this too; call it after
    /// posting something that a sleeping thread must progress.
    #[inline]
    pub fn wake_sleepers(&mut self) {
        if self.armed {
            self.disarm(true);
        }
    }

    /// Whether a thread may be asleep on the worker.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.armed
    }

    /// A handle with which any thread wakes this worker.
    pub fn signaller(&self) -> Signaller {
        Signaller(self.mailbox.clone())
    }

    /// Disarms for a round of progress. The doorbell is not rung if this is the thread that slept.
    pub(super) fn resume(&mut self) {
        if self.armed {
            let is_awaited =
                self.armed_by != Some(std::thread::current().id()) || self.wait_set.has_leader();
            self.disarm(is_awaited);
        }
    }

    #[cold]
    fn disarm(&mut self, ring: bool) {
        self.armed = false;
        self.mailbox.disarm(ring);
        self.interfaces.iter().for_each(|(id, _)| self.backends.at(id.index()).disarm());
    }

    /// The worker's descriptor, for a handle that must not borrow the core.
    pub(crate) fn wait_set(&self) -> Arc<WaitSet> {
        self.wait_set.clone()
    }
}

impl AsFd for Core {
    /// Readable, after a successful [`arm`](Core::arm), once `progress` has something to do.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wait_set.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Context, Delivery, Event};

    #[test]
    fn notifications_forbid_sleep_until_one_event_has_reported_them() {
        let mut core = Core::new(&Context::from_env().unwrap()).unwrap();
        assert!(!core.poll());
        (0..2).for_each(|_| core.signaller().notify());
        assert!(!core.arm().unwrap() && !core.arm().unwrap() && core.poll());
        assert!(matches!(core.next_delivery(), Some(Delivery::Event(Event::Notified))));
        assert!(core.next_delivery().is_none() && core.arm().unwrap());
    }
}
