//! Points in a program's CUDA streams, for which an operation can wait.

use std::ffi::c_void;
use std::ptr;

use rucx_sys::cuda as sys;
use rucx_ucs::Result;

use super::error;
use crate::device::Event;

/// A CUDA event, which has happened once the work before it in its stream is done.
#[derive(Debug)]
pub struct CudaEvent {
    context: sys::CUcontext,
    event: sys::CUevent,
    is_owned: bool,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for CudaEvent {}
// SAFETY: as above.
unsafe impl Sync for CudaEvent {}

impl CudaEvent {
    /// Stands for all the work that `stream` has now.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` or a `cudaStream_t`, whose context outlives the event. Null is
    /// the default stream of the calling thread's context.
    pub unsafe fn record(stream: *mut c_void) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and so for its context.
        unsafe {
            sys::cuStreamGetCtx(stream, &mut context).map_err(error)?;
            Self::record_in(context, stream)
        }
    }

    /// Stands for an event that the program has recorded in the calling thread's context.
    ///
    /// # Safety
    ///
    /// `event` must be a `CUevent` or a `cudaEvent_t` that outlives the result, as must that context.
    pub unsafe fn from_raw(event: *mut c_void) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the result goes to a writable variable.
        unsafe { sys::cuCtxGetCurrent(&mut context) }.map_err(error)?;
        Ok(Self { context, event, is_owned: false })
    }

    /// # Safety
    ///
    /// `stream` must belong to `context`, which must outlive the event.
    pub(super) unsafe fn record_in(context: sys::CUcontext, stream: sys::CUstream) -> Result<Self> {
        let record = || {
            let mut event = ptr::null_mut();
            // SAFETY: the result goes to a writable variable.
            unsafe { sys::cuEventCreate(&mut event, sys::CU_EVENT_DISABLE_TIMING) }?;
            let this = Self { context, event, is_owned: true };
            // SAFETY: the event and the stream belong to the current context.
            unsafe { sys::cuEventRecord(event, stream) }.map(|()| this)
        };
        // SAFETY: passed on to the caller.
        unsafe { sys::enter(context, record) }.map_err(error)
    }
}

impl Event for CudaEvent {
    fn is_done(&self) -> Result<bool> {
        // SAFETY: the event and its context live as long as this value.
        unsafe { sys::enter(self.context, || sys::is_done(sys::cuEventQuery(self.event))) }
            .map_err(error)
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the event is this value's own. The driver frees it once it has happened.
            let _ = unsafe { sys::enter(self.context, || sys::cuEventDestroy_v2(self.event)) };
        }
    }
}
