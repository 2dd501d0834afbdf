//! A GPU's primary context, which the CUDA runtime and PyTorch use too.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use super::*;

/// A GPU's primary context, retained for as long as this value lives.
#[derive(Debug)]
pub struct Context {
    device: CUdevice,
    raw: CUcontext,
    sentinel: Sentinel,
}

/// An allocation that lasts until its context is reset or destroyed. The driver never reuses its
/// buffer id, so the id shows whether that has happened.
#[derive(Clone, Copy, Debug, Default)]
struct Sentinel {
    address: CUdeviceptr,
    id: Option<u64>,
}

impl Sentinel {
    /// Each GPU has one shared sentinel, since allocating and freeing can wait for running kernels.
    ///
    /// # Safety
    ///
    /// `context` must be the primary context of `device`, and be retained.
    unsafe fn of(device: CUdevice, context: CUcontext) -> Result<Self> {
        static LATEST: Mutex<BTreeMap<CUdevice, Sentinel>> = Mutex::new(BTreeMap::new());
        let latest = || LATEST.lock().unwrap_or_else(PoisonError::into_inner);
        let known = latest().get(&device).copied();
        if let Some(sentinel) = known.filter(Self::exists) {
            return Ok(sentinel);
        }
        let mut start = ptr::null_mut();
        // SAFETY: the caller vouches for the context, and the result goes to a writable variable.
        unsafe { enter(context, || cuMemHostAlloc(&mut start, 1, 0)) }?;
        let address = start.addr() as CUdeviceptr;
        let sentinel = Self { address, id: buffer_id(address) };
        latest().insert(device, sentinel);
        Ok(sentinel)
    }

    fn exists(&self) -> bool {
        buffer_id(self.address).is_some_and(|id| Some(id) == self.id)
    }
}

/// `None` for memory that the driver does not know.
fn buffer_id(address: CUdeviceptr) -> Option<u64> {
    let (mut memory_type, mut id) = (0_u32, 0_u64);
    let attributes = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_BUFFER_ID];
    let answers = [(&raw mut memory_type).cast(), (&raw mut id).cast()];
    // SAFETY: each answer has its attribute's type, and any address may be asked about.
    unsafe { cuPointerGetAttributes(2, attributes.as_ptr(), answers.as_ptr(), address) }.ok()?;
    (memory_type != 0).then_some(id)
}

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Initialises the driver, and creates the context of this GPU if it does not exist yet.
    pub fn retain(ordinal: u16) -> Result<Self> {
        let (mut device, mut raw) = (0, ptr::null_mut());
        // SAFETY: both results go to writable variables.
        unsafe {
            cuInit(0)?;
            cuDeviceGet(&mut device, ordinal.into())?;
            cuDevicePrimaryCtxRetain(&mut raw, device)?;
        }
        // Built before the sentinel, so that an error there releases the context.
        let mut context = Self { device, raw, sentinel: Sentinel::default() };
        // SAFETY: the context has just been retained.
        context.sentinel = unsafe { Sentinel::of(device, raw) }?;
        Ok(context)
    }

    /// False after `cudaDeviceReset`, at the driver's exit, and in a forked child. The driver does
    /// not check handles from before a reset, and may crash on them.
    pub fn is_intact(&self) -> bool {
        self.sentinel.exists()
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUcontext {
        self.raw
    }

    /// One of the GPU's `CU_DEVICE_ATTRIBUTE`s.
    pub fn attribute(&self, attribute: c_int) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: the result goes to a writable variable.
        unsafe { cuDeviceGetAttribute(&mut value, attribute, self.device) }.map(|()| value)
    }

    /// Runs `action` in this context; see [`enter`]. It fails unless the context is
    /// [intact](Self::is_intact), so no stale handle gets to the driver.
    pub fn enter<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.is_intact() {
            return Err(Error::RESET);
        }
        // SAFETY: `self` retains the context.
        unsafe { enter(self.raw, action) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it undoes this value's own retain. At exit the driver may be gone, which is harmless.
        let _ = unsafe { cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Runs `action` with `context` current, and then restores the thread's own. Its calls do not
/// disturb a graph that the program is capturing.
///
/// # Safety
///
/// The context must exist throughout.
pub unsafe fn enter<T>(context: CUcontext, action: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Entered(c_int);

    impl Drop for Entered {
        fn drop(&mut self) {
            // SAFETY: both undo what `enter` did, and write to local variables.
            unsafe {
                let _ = cuThreadExchangeStreamCaptureMode(&mut self.0);
                let _ = cuCtxPopCurrent_v2(&mut ptr::null_mut());
            }
        }
    }

    // SAFETY: the caller vouches for the context.
    unsafe { cuCtxPushCurrent_v2(context) }?;
    let mut entered = Entered(CU_STREAM_CAPTURE_MODE_RELAXED);
    // SAFETY: the mode is a writable variable.
    unsafe { cuThreadExchangeStreamCaptureMode(&mut entered.0) }?;
    action()
}
