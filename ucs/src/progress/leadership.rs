//! The leader's role, and the followers that wait for it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex};

use super::lock;
use crate::Deadline;

/// Threads lead and enlist under the lock of the state that they share.
#[derive(Debug, Default)]
pub(super) struct Leadership {
    has_leader: AtomicBool,
    has_followers: AtomicBool,
    /// Counts the wake-ups. Followers sleep under this lock, since the leader may hold the state's.
    epoch: Mutex<u64>,
    changed: Condvar,
}

impl Leadership {
    #[inline]
    pub(super) fn has_leader(&self) -> bool {
        self.has_leader.load(Relaxed)
    }

    #[inline]
    pub(super) fn set_leader(&self, has_leader: bool) {
        self.has_leader.store(has_leader, Relaxed);
    }

    #[inline]
    pub(super) fn has_followers(&self) -> bool {
        self.has_followers.load(Relaxed)
    }

    /// Announces a follower. Any wake-up from now on ends its [`follow`](Self::follow).
    pub(super) fn enlist(&self) -> u64 {
        let epoch = lock(&self.epoch);
        self.has_followers.store(true, Relaxed);
        *epoch
    }

    pub(super) fn follow(&self, enlisted: u64, deadline: Deadline) {
        let (epoch, is_same) = (lock(&self.epoch), |epoch: &mut u64| *epoch == enlisted);
        match deadline.remaining() {
            Some(timeout) => drop(self.changed.wait_timeout_while(epoch, timeout, is_same)),
            None => drop(self.changed.wait_while(epoch, is_same)),
        }
    }

    #[cold]
    pub(super) fn wake_followers(&self) {
        let mut epoch = lock(&self.epoch);
        *epoch += 1;
        if self.has_followers.swap(false, Relaxed) {
            drop(epoch);
            self.changed.notify_all();
        }
    }
}
