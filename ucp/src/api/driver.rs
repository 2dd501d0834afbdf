//! Driving a worker in the background: from a thread of its own, or as a task of tokio.

use rucx_ucs::mode::Shared;
use rucx_ucs::progress::{self, PollOutcome, ProgressSource, Sleep};
use rucx_ucs::{Deadline, Result};

use super::worker::Worker;

/// A thread that drives a worker, and sleeps when there is nothing to do. Dropping it stops it.
#[derive(Debug)]
#[must_use = "the thread stops when this is dropped"]
pub struct ProgressThread {
    _thread: progress::ProgressThread,
}

impl Worker<Shared> {
    /// Starts a thread that serves peers' puts and gets, completes requests and runs handlers.
    pub fn spawn_progress_thread(&self) -> Result<ProgressThread> {
        let signaller = self.signaller();
        let thread = progress::ProgressThread::new(move || signaller.signal());
        thread.start("rucx-progress", || Driven(self.clone()))?;
        Ok(ProgressThread { _thread: thread })
    }
}

/// Every thread locks a worker for one poll at a time, so the progress thread need not park while
/// other threads poll.
struct Driven(Worker<Shared>);

impl ProgressSource for Driven {
    fn poll(&mut self) -> PollOutcome {
        PollOutcome::Polled(self.0.progress() > 0)
    }

    fn prepare_sleep(&mut self) -> Result<Option<(Sleep, Deadline)>> {
        Ok(self.0.prepare_sleep()?.map(|sleep| (sleep, Deadline::NEVER)))
    }
}

#[cfg(feature = "tokio")]
impl<M: rucx_ucs::mode::Mode> Worker<M> {
    /// Drives the worker from its descriptor, with no busy loop, until this future is dropped.
    ///
    /// Spawn it on a runtime that has I/O enabled. It ends only on an error.
    pub async fn drive(self) -> Result<std::convert::Infallible> {
        use std::os::fd::{AsFd, AsRawFd};
        use std::task::{Poll, ready};

        use tokio::io::Interest;
        use tokio::io::unix::AsyncFd;

        let failed =
            |error: std::io::Error| rucx_ucs::Error::os("watch a worker from tokio", error);
        // SAFETY: `self` keeps the descriptor open, and is dropped after `fd`.
        #[allow(unsafe_code)]
        let fd = unsafe {
            AsyncFd::register_with_interest(self.as_fd().as_raw_fd(), Interest::READABLE)
        };
        let fd = fd.map_err(|error| failed(error.into()))?;
        let mut has_worked = false;
        loop {
            if self.progress() > 0 {
                has_worked = true;
            } else if std::mem::take(&mut has_worked) {
                // Arming may spin for a reply, so the tasks that were just woken go first.
                tokio::task::yield_now().await;
            } else {
                let mut is_armed = false;
                // Any wake-up ends the sleep: another user of the worker may have disarmed it.
                std::future::poll_fn(|context| {
                    if !std::mem::replace(&mut is_armed, true) && self.arm_task(context.waker())? {
                        ready!(fd.poll_read_ready(context)).map_err(failed)?.clear_ready();
                    }
                    Poll::Ready(Ok::<_, rucx_ucs::Error>(()))
                })
                .await?;
                self.lock().driver = None;
            }
            tokio::task::coop::consume_budget().await;
        }
    }
}
