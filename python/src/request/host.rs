//! A worker, and what drives it while no thread waits.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use rucx_ucp::{ProgressThread, Result, Shared, Worker};

use super::bell::Bell;
use crate::lock;

/// What a worker's Python objects share. The worker closes when the last of them has gone.
pub(crate) struct Host {
    pub(crate) worker: Worker<Shared>,
    thread: OnceLock<ProgressThread>,
    /// The bell of the event loop that drives the worker.
    event_loop: Mutex<Weak<Bell>>,
}

impl Host {
    pub(crate) fn new(worker: Worker<Shared>) -> Self {
        Self { worker, thread: OnceLock::new(), event_loop: Mutex::default() }
    }

    pub(crate) fn start_thread(&self) -> Result<()> {
        let thread = self.worker.spawn_progress_thread()?;
        let _ = self.thread.set(thread);
        Ok(())
    }

    pub(crate) fn has_thread(&self) -> bool {
        self.thread.get().is_some()
    }

    /// Makes sure that the worker is driven while the loop with this bell runs. It calls `adopt` if
    /// that loop is to start driving it.
    ///
    /// Only one loop can sleep on the worker's descriptor, and that one may stop at any time. So a
    /// second loop gives the worker a progress thread.
    pub(super) fn hand_to_loop(
        &self,
        bell: &Arc<Bell>,
        adopt: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut current = lock(&self.event_loop);
        if self.has_thread() || current.as_ptr() == Arc::as_ptr(bell) {
            return Ok(());
        }
        match current.upgrade() {
            Some(other) => self.start_thread().map(|()| other.ring()),
            None => adopt().map(|()| *current = Arc::downgrade(bell)),
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // The loop then closes its copy of the descriptor.
        lock(&self.event_loop).upgrade().inspect(|bell| bell.ring());
    }
}
