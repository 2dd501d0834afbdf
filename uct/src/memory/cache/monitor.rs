//! The thread that reads the kernel's reports of unmapping.
//!
//! A thread that unmaps watched memory waits until its report is read, and may hold the allocator's
//! lock meanwhile. So the reader never allocates or frees, and nor does anyone who holds the log's lock.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Barrier, Mutex};
use std::thread::{JoinHandle, Thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rucx_ucs::{Error, Result, descriptors, spawn_without_signals};

use super::userfault::{Change, Userfault};
use crate::sync::lock;

/// With more changes than this waiting, everything counts as changed.
const LOG_CAPACITY: usize = 1024;

pub(super) struct Monitor {
    // First, so that the reader has the last reference, and closes the descriptor before it frees
    // memory.
    shared: Arc<Shared>,
    _reader: Reader,
}

struct Shared {
    kernel: Userfault,
    log: Mutex<Vec<Change>>,
    started: Barrier,
}

struct Reader {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Monitor {
    /// `listener` is unparked after each change.
    pub(super) fn start(listener: Thread) -> Result<Self> {
        let (kernel, log) = (Userfault::open()?, Mutex::new(Vec::with_capacity(LOG_CAPACITY)));
        let shared = Arc::new(Shared { kernel, log, started: Barrier::new(2) });
        let stop = descriptors::eventfd();
        let stop = Arc::new(stop.map_err(|errno| Error::os("make an eventfd", errno))?);
        let (its_shared, its_stop) = (shared.clone(), stop.clone());
        let thread = spawn_without_signals("rucx-unmap", move || {
            its_shared.started.wait();
            its_shared.read_until(&its_stop, &listener);
            drop(its_shared);
        })?;
        // A thread allocates as it starts, so nothing may be watched until then.
        shared.started.wait();
        Ok(Self { shared, _reader: Reader { stop, thread: Some(thread) } })
    }

    pub(super) fn kernel(&self) -> &Userfault {
        &self.shared.kernel
    }

    /// Takes one of the changes whose reports have been read, in no particular order.
    pub(super) fn next_change(&self) -> Option<Change> {
        lock(&self.shared.log).pop()
    }
}

impl Shared {
    fn read_until(&self, stop: &OwnedFd, listener: &Thread) {
        loop {
            let sources = [self.kernel.as_fd(), stop.as_fd()];
            let mut sources = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            if poll(&mut sources, PollTimeout::NONE).is_ok() && sources[1].any() == Some(true) {
                return;
            }
            // The read resumes the unmapping thread, so take the lock that look-ups need before it.
            let mut log = lock(&self.log);
            self.kernel.read(|change| {
                if log.len() < LOG_CAPACITY {
                    log.push(change);
                } else {
                    log.clear();
                    log.push(Change { pages: 0..usize::MAX, is_unmapped: true });
                }
            });
            drop(log);
            listener.unpark();
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let written = nix::unistd::write(&*self.stop, &1_u64.to_ne_bytes());
        if let (Ok(_), Some(thread)) = (written, self.thread.take()) {
            // The reader does not panic.
            _ = thread.join();
        }
    }
}
