//! Driving a worker in the background: from a thread of its own, or as a task of tokio.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use rucx_ucs::fork::Origin;
use rucx_ucs::mode::Shared;
use rucx_ucs::{Deadline, Result, log, spawn_without_signals};

use super::worker::Worker;
use crate::Signaller;

/// A thread that drives a worker, and sleeps when there is nothing to do. Dropping it stops it.
#[derive(Debug)]
#[must_use = "the thread stops when this is dropped"]
pub struct ProgressThread {
    stop: Arc<AtomicBool>,
    signaller: Signaller,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

impl Worker<Shared> {
    /// Starts a thread that serves peers' puts and gets, completes requests and runs handlers.
    pub fn spawn_progress_thread(&self) -> Result<ProgressThread> {
        let stop = Arc::new(AtomicBool::new(false));
        let (worker, stopped) = (self.clone(), stop.clone());
        let thread = spawn_without_signals("rucx-progress", move || {
            let serve = || worker.wait_until(Deadline::NEVER, || stopped.load(Ordering::SeqCst));
            loop {
                // The panic hook has reported a handler's panic. The thread goes on, since peers
                // depend on it.
                match rucx_ucs::unwind::contain(serve) {
                    Some(Ok(())) => return,
                    Some(Err(error)) => return log!(error, "the progress thread stops: {error}"),
                    None => {}
                }
            }
        })?;
        Ok(ProgressThread {
            stop,
            signaller: self.signaller(),
            thread: Some(thread),
            origin: Origin::here(),
        })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        self.stop.store(true, Ordering::SeqCst);
        self.signaller.signal();
        let Some(thread) = self.thread.take() else { return };
        if thread.thread().id() != std::thread::current().id() && thread.join().is_err() {
            rucx_ucs::log!(error, "the progress thread panicked");
        }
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
