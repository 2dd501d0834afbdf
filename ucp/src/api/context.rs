//! The context's constructors of workers.

use rucx_ucs::Result;
use rucx_ucs::mode::{Local, Shared};

use super::Worker;
use crate::{Context, WorkerOptions};

impl Context {
    /// A worker for this thread.
    pub fn worker(&self) -> Result<Worker<Local>> {
        Worker::new(self, &WorkerOptions::default())
    }

    /// A worker that threads can share.
    pub fn shared_worker(&self) -> Result<Worker<Shared>> {
        Worker::new(self, &WorkerOptions::default())
    }
}
