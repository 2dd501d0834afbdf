//! Keeps operations on CUDA streams apart from other operations on device memory.
//!
//! The second kind calls the driver, which may wait for the kernel of the first. That kernel waits
//! for the worker's progress thread, which may be the one in the driver.

use std::sync::Arc;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::SeqCst;

use rucx_ucs::Result;

use crate::error::invalid_usage;

/// The exclusions on one worker: positive for operations on CUDA streams, and negative for the others.
#[derive(Default)]
pub(crate) struct StreamExclusions(Arc<AtomicIsize>);

/// While this lives, the worker refuses the other kind of operation.
pub(crate) struct StreamExclusion {
    count: Arc<AtomicIsize>,
    step: isize,
}

impl StreamExclusions {
    pub(crate) fn on_stream(&self) -> Result<StreamExclusion> {
        self.add(1).ok_or_else(|| {
            invalid_usage(
                "an operation on device memory that is on no stream is still running; wait for it \
                 first, or put it on a stream too",
            )
        })
    }

    pub(crate) fn off_stream(&self) -> Result<StreamExclusion> {
        self.add(-1).ok_or_else(|| {
            invalid_usage(
                "an operation on a stream is still running; wait for it first, or put this one on \
                 a stream too",
            )
        })
    }

    fn add(&self, step: isize) -> Option<StreamExclusion> {
        let mut count = self.0.load(SeqCst);
        while count.signum() != -step {
            match self.0.compare_exchange(count, count + step, SeqCst, SeqCst) {
                Ok(_) => return Some(StreamExclusion { count: self.0.clone(), step }),
                Err(current) => count = current,
            }
        }
        None
    }
}

impl Drop for StreamExclusion {
    fn drop(&mut self) {
        self.count.fetch_sub(self.step, SeqCst);
    }
}
