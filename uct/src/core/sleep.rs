//! Sleeping: the worker's descriptor, arming it, and sharing it between threads.
//!
//! Arming drains the descriptors, so only one thread at a time may sleep on them. Others sleep on a
//! condition variable, which the first signals when it wakes.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use rucx_ucs::{Deadline, Error, Result, sleep_until_readable};

use super::Core;
use crate::transport::Phase;
use crate::{Directions, Signaller};

/// How many rounds other threads skip before they disarm a worker that a thread sleeps on. That
/// thread wakes for any event anyway. Without this, idle threads would keep waking each other with
/// their last polls.
const ROUNDS_LEFT_TO_SLEEPER: u32 = 4096;

pub(super) struct Sleepers {
    epoll: Epoll,
    turn: Mutex<Turn>,
    woken: Condvar,
}

#[derive(Default)]
struct Turn {
    has_leader: bool,
    skipped_rounds: u32,
    followers: usize,
    number: u64,
}

/// Permission to sleep until the worker may have work. It does not borrow the core, so a lock
/// around the core can be released first.
#[must_use]
pub struct Sleep {
    sleepers: Arc<Sleepers>,
    /// For a follower, the number of the leader's sleep whose end it waits for.
    follows: Option<u64>,
}

impl Sleepers {
    pub(super) fn new(epoll: Epoll) -> Self {
        Self { epoll, turn: Mutex::default(), woken: Condvar::new() }
    }

    pub(super) fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        self.epoll
            .add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))
            .map_err(|errno| Error::os("watch a descriptor", errno))
    }

    pub(super) fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        if let Err(errno) = self.epoll.delete(descriptor) {
            rucx_ucs::log!(debug, %errno, "a descriptor was not being watched");
        }
    }

    /// Whether a round of progress on an armed worker should be left to the thread that sleeps on it.
    pub(super) fn skip_round(&self) -> bool {
        let mut turn = self.lock();
        let skip = turn.has_leader && turn.skipped_rounds < ROUNDS_LEFT_TO_SLEEPER;
        turn.skipped_rounds += u32::from(skip);
        skip
    }

    fn lock(&self) -> MutexGuard<'_, Turn> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Core {
    /// Prepares the worker's [descriptor](AsFd) to become readable at the next event. Returns false
    /// if there is work already: call `progress`, and try again. The next `progress` disarms.
    /// After posting anything, arm again or call [`wake_sleepers`](Self::wake_sleepers).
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
        let sleepers = self.sleepers.clone();
        let mut turn = sleepers.lock();
        let follows = turn.has_leader.then_some(turn.number);
        if follows.is_some() {
            turn.followers += 1;
        } else if self.arm()? {
            (turn.has_leader, turn.skipped_rounds) = (true, 0);
        } else {
            return Ok(None);
        }
        drop(turn);
        Ok(Some(Sleep { sleepers, follows }))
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

    /// A handle with which any thread wakes this worker.
    pub fn signaller(&self) -> Signaller {
        Signaller(self.mailbox.clone())
    }

    /// Disarms for a round of progress. The doorbell is not rung if this is the thread that slept.
    pub(super) fn resume(&mut self) {
        if self.armed {
            let is_awaited = self.armed_by != Some(std::thread::current().id())
                || self.sleepers.lock().has_leader;
            self.disarm(is_awaited);
        }
    }

    #[cold]
    fn disarm(&mut self, ring: bool) {
        self.armed = false;
        self.mailbox.disarm(ring);
        self.interfaces.iter().for_each(|(id, _)| self.backends.at(id.index()).disarm());
    }

    pub(crate) fn descriptor(&self) -> Descriptor {
        Descriptor(self.sleepers.clone())
    }
}

/// A handle to the worker's descriptor that does not borrow its state.
#[derive(Clone)]
pub(crate) struct Descriptor(Arc<Sleepers>);

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.epoll.0.as_fd()
    }
}

impl AsFd for Core {
    /// Readable, after a successful [`arm`](Core::arm), once `progress` has something to do.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sleepers.epoll.0.as_fd()
    }
}

impl Sleep {
    /// Sleeps until the worker may have work, or the deadline passes.
    pub fn until(self, deadline: impl Into<Deadline>) -> Result<()> {
        let Some(number) = self.follows else {
            return sleep_until_readable(self.sleepers.epoll.0.as_fd(), deadline).map(drop);
        };
        let (turn, same_turn) = (self.sleepers.lock(), |turn: &mut Turn| turn.number == number);
        match deadline.into().remaining() {
            Some(timeout) => drop(self.sleepers.woken.wait_timeout_while(turn, timeout, same_turn)),
            None => drop(self.sleepers.woken.wait_while(turn, same_turn)),
        }
        Ok(())
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let mut turn = self.sleepers.lock();
        if self.follows.is_some() {
            turn.followers -= 1;
            return;
        }
        turn.has_leader = false;
        turn.number += 1;
        if turn.followers > 0 {
            self.sleepers.woken.notify_all();
        }
    }
}

impl std::fmt::Debug for Sleep {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sleep").field("follows", &self.follows).finish_non_exhaustive()
    }
}
