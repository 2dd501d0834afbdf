//! A worker's descriptors, on which any number of threads can sleep.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::leadership::Leadership;
use crate::{Deadline, Error, Result, sleep_until_readable};

/// An epoll set. Arming drains its descriptors, so only the leader arms them and sleeps on them.
#[derive(Debug)]
pub struct WaitSet {
    epoll: Epoll,
    leadership: Leadership,
}

/// Permission to sleep until the worker may have work. It does not borrow the worker, so a lock
/// around that can be released first.
#[derive(Debug)]
#[must_use]
pub struct Sleep {
    set: Arc<WaitSet>,
    /// A follower's epoch.
    follows: Option<u64>,
}

impl WaitSet {
    /// An empty set. The program may `select` on its descriptor, so that keeps its low number.
    pub fn new() -> Result<Arc<Self>> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(|errno| Error::os("make a worker", errno))?;
        Ok(Arc::new(Self { epoll, leadership: Leadership::default() }))
    }

    /// Makes the set readable whenever `descriptor` is.
    pub fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        self.epoll
            .add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))
            .map_err(|errno| Error::os("watch a descriptor", errno))
    }

    /// Undoes [`watch`](Self::watch).
    pub fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        if let Err(errno) = self.epoll.delete(descriptor) {
            crate::log!(debug, %errno, "a descriptor was not being watched");
        }
    }

    /// Whether a thread sleeps on the descriptors, or is about to.
    #[inline]
    pub fn has_leader(&self) -> bool {
        self.leadership.has_leader()
    }

    /// Makes this thread a follower, or else the leader if `arm` finds no work. Call it under the
    /// worker's lock.
    pub fn prepare_sleep(
        self: Arc<Self>,
        arm: impl FnOnce() -> Result<bool>,
    ) -> Result<Option<Sleep>> {
        // A leader resigns without the worker's lock, so it may have gone before this one enlisted.
        let follows =
            self.has_leader().then(|| self.leadership.enlist()).filter(|_| self.has_leader());
        if follows.is_none() {
            if !arm()? {
                return Ok(None);
            }
            self.leadership.set_leader(true);
        }
        Ok(Some(Sleep { set: self, follows }))
    }
}

impl AsFd for WaitSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl Sleep {
    /// Sleeps until the worker may have work, or the deadline passes.
    pub fn until(self, deadline: impl Into<Deadline>) -> Result<()> {
        match self.follows {
            Some(epoch) => self.set.leadership.follow(epoch, deadline.into()),
            None => _ = sleep_until_readable(self.set.as_fd(), deadline)?,
        }
        Ok(())
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if self.follows.is_none() {
            self.set.leadership.set_leader(false);
            self.set.leadership.wake_followers();
        }
    }
}
