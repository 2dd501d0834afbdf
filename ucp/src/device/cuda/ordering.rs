//! Makes sure that what a synchronous CUDA call has written is never read stale.
//!
//! `cudaMemcpy` and `cudaMemset` may return before the GPU has the bytes, and rucx's streams, peers
//! and adapters do not wait for them. So rucx has the driver make those calls wait, and then waits
//! once itself, for the ones that came before.

use std::ffi::c_uint;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rucx_sys::cuda as sys;
use rucx_ucs::{Config, Error, Result, Status};

use super::pointer::Pointer;
use super::{CudaEvent, error};
use crate::device::Event;

/// The contexts that have the flag, and have been waited for since.
static PREPARED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Prepares the allocation of `pointer`, if its context could not be prepared as a whole.
///
/// # Safety
///
/// `primary` must be the retained primary context of the pointer's GPU.
pub(super) unsafe fn prepare(pointer: &Pointer, primary: sys::CUcontext) -> Result<()> {
    let context = if pointer.context.is_null() { primary } else { pointer.context };
    // SAFETY: the context is retained, or has a live allocation.
    if unsafe { prepare_context(context) }? || pointer.has_sync_memops() {
        return Ok(());
    }
    let set = |value: c_uint| {
        let (value, attribute) = ((&raw const value).cast(), sys::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        // SAFETY: as above, and the attribute is an integer.
        unsafe {
            sys::enter(context, || sys::cuPointerSetAttribute(value, attribute, pointer.start))
        }
    };
    // Memory that refuses the attribute is waited for at each use.
    let _ = set(1);
    // SAFETY: as above.
    unsafe { await_default_stream(context) }.inspect_err(|_| _ = set(0))
}

/// Prepares a whole context, and says whether it could: that takes CUDA 12.1.
///
/// # Safety
///
/// The context must exist.
pub(super) unsafe fn prepare_context(context: sys::CUcontext) -> Result<bool> {
    let prepared = || PREPARED.lock().unwrap_or_else(PoisonError::into_inner);
    let mut flags = 0;
    // SAFETY: the caller vouches for the context, and the flags go to a writable variable.
    unsafe { sys::enter(context, || sys::cuCtxGetFlags(&mut flags)) }.map_err(error)?;
    // A new context may have the address of an old one, but not its flag.
    if flags & sys::CU_CTX_SYNC_MEMOPS != 0 && prepared().contains(&context.addr()) {
        return Ok(true);
    }
    prepared().retain(|&other| other != context.addr());
    // SAFETY: as above.
    if unsafe { sys::enter(context, || sys::cuCtxSetFlags(flags | sys::CU_CTX_SYNC_MEMOPS)) }
        .is_err()
    {
        return Ok(false);
    }
    // SAFETY: as above.
    unsafe { await_default_stream(context) }?;
    prepared().push(context.addr());
    Ok(true)
}

/// # Safety
///
/// The context must exist.
unsafe fn await_default_stream(context: sys::CUcontext) -> Result<()> {
    let (start, timeout) = (Instant::now(), Config::default().failure_timeout());
    // Using the legacy stream while a blocking one is being captured would break the capture.
    // SAFETY: the result goes to a writable variable.
    let is_capturing = || unsafe {
        let asked = sys::enter(context, || sys::cuStreamIsCapturing(sys::CU_STREAM_LEGACY, &mut 0));
        asked.is_err_and(|error| error.code() == sys::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    };
    let mut event = None;
    loop {
        let waited = start.elapsed();
        if event.is_none() && !is_capturing() {
            // SAFETY: every context has a legacy stream.
            event = Some(unsafe { CudaEvent::record_in(context, sys::CU_STREAM_LEGACY) }?);
        }
        if event.as_ref().map_or(Ok(false), CudaEvent::is_done)? {
            return Ok(());
        }
        if waited > timeout {
            let cause = format!(
                "the GPU's default stream has been busy for {timeout:?}, and may have a copy to this \
                 memory left; let it finish before the first operation on that GPU"
            );
            return Err(Error::new(Status::TimedOut, cause));
        }
        std::thread::sleep((waited / 8).min(Duration::from_millis(1)));
    }
}
