//! What waits for an operation to end: the buffers of dropped requests, and completion callbacks.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) type Callback = Box<dyn FnOnce() + Send>;

/// Destructors and callbacks are the user's code, so they run only with no lock held.
#[derive(Default)]
pub(crate) struct Watchers {
    pub(super) buffers: Vec<Box<dyn Any + Send>>,
    pub(super) callbacks: Vec<Callback>,
}

impl Watchers {
    pub(crate) fn of_buffers(buffers: Box<dyn Any + Send>) -> Self {
        Self { buffers: vec![buffers], callbacks: Vec::new() }
    }

    pub(crate) fn of_callback(callback: Callback) -> Self {
        Self { buffers: Vec::new(), callbacks: vec![callback] }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.buffers.is_empty() && self.callbacks.is_empty()
    }

    pub(super) fn append(&mut self, mut other: Self) {
        self.buffers.append(&mut other.buffers);
        self.callbacks.append(&mut other.callbacks);
    }

    /// Frees the buffers and runs the callbacks.
    pub(super) fn release(self) {
        drop(self.buffers);
        for callback in self.callbacks {
            // The panic hook has reported it. This thread may be waiting for an unrelated operation.
            let _ = catch_unwind(AssertUnwindSafe(callback));
        }
    }
}
