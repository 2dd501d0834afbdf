//! Jobs as launches on a stream that waits for no other.

use std::ptr;
use std::sync::Arc;

use rucx_sys::cuda as sys;
use rucx_ucp::Span;
use rucx_ucs::Result;

use super::error;
use super::kernels::{BLOCK_BYTES, Kernels, shape};
use crate::device::job::{Executor, Job};

pub(in crate::device) struct OwnStream {
    kernels: Arc<Kernels>,
    stream: sys::CUstream,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for OwnStream {}
// SAFETY: as above.
unsafe impl Sync for OwnStream {}

impl OwnStream {
    pub(in crate::device) fn new(ordinal: u16) -> Result<Self> {
        let (kernels, mut stream) = (Kernels::of(ordinal)?, ptr::null_mut());
        // SAFETY: the result goes to a writable variable.
        let create = || unsafe { sys::cuStreamCreate(&mut stream, sys::CU_STREAM_NON_BLOCKING) };
        kernels.enter(create)?;
        Ok(Self { kernels, stream })
    }
}

impl Executor for OwnStream {
    fn ordinal(&self) -> u16 {
        self.kernels.ordinal
    }

    fn can_access(&self, memory: Span<'_>) -> bool {
        self.kernels.can_access(memory)
    }

    unsafe fn start(&self, job: &Job) -> Result<()> {
        // Two blocks fit on a multiprocessor.
        let most = 2 * self.kernels.multiprocessors;
        let blocks = job.longest().div_ceil(BLOCK_BYTES).clamp(1, most.into()) as u32;
        // SAFETY: the parameter of `rucx_run` is a job, for whose memory the caller vouches.
        unsafe { self.kernels.run.launch(shape(blocks), self.stream, &[ptr::from_ref(job).cast()]) }
            .map_err(error)
    }

    fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is this value's own.
        self.kernels.enter(|| sys::is_done(unsafe { sys::cuStreamQuery(self.stream) }))
    }

    fn is_lost(&self) -> bool {
        !self.kernels.context.is_intact()
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: the stream is this value's own. Its queue has waited for it, or quarantined it.
        let _ = self.kernels.enter(|| unsafe { sys::cuStreamDestroy_v2(self.stream) });
    }
}
