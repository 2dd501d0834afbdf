//! A GPU's primary context, which the CUDA runtime and PyTorch use too.

use std::ffi::c_int;
use std::ptr;

use super::*;

/// A GPU's primary context, retained for as long as this value lives.
#[derive(Debug)]
pub struct Context {
    device: CUdevice,
    raw: CUcontext,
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
        Ok(Self { device, raw })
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

    /// Runs `action` in this context; see [`enter`].
    pub fn enter<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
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
