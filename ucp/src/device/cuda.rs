//! NVIDIA GPUs, through the driver API, which is loaded at run time.
//!
//! It works in each GPU's primary context, the one that the CUDA runtime and PyTorch use, and leaves
//! the calling thread's current context as it was.

use std::ffi::{CStr, c_void};
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUresult, CUstream};
use rucx_ucs::{Error, Result, Status};
use rucx_uct::MemoryKind;

use super::{CopyQueue, Device, Direction, Placement};

/// The back end for the GPUs of this machine.
///
/// Its copies run on streams of their own, which wait for no other. So finish the kernels that
/// write a buffer before handing it to rucx.
#[derive(Debug)]
pub struct Cuda {
    /// The primary context of each GPU, retained on first use.
    contexts: Mutex<Vec<Option<Arc<Primary>>>>,
}

#[derive(Debug)]
struct Primary {
    device: CUdevice,
    context: CUcontext,
}

struct Stream {
    primary: Arc<Primary>,
    stream: CUstream,
    is_busy: bool,
}

// SAFETY: the driver API lets any thread use a context.
unsafe impl Send for Primary {}
// SAFETY: as above.
unsafe impl Sync for Primary {}
// SAFETY: likewise a stream.
unsafe impl Send for Stream {}

/// Calls a function of the driver, and turns its failure into an error that names both.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

fn check(function: &str, result: CUresult) -> Result<()> {
    let status = match result {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Status::NoMemory,
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_INVALID_DEVICE => Status::NoDevice,
        _ => Status::IoError,
    };
    let mut text = ptr::null();
    // SAFETY: the driver stores a static string, or null for a code that it does not know.
    let text = unsafe {
        let _ = sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(Error::new(status, format!("{function} failed: {}", text.to_string_lossy())))
}

impl Cuda {
    /// Loads the driver. Fails with [`Status::NoDevice`] where there is none, or no GPU.
    pub fn new() -> Result<Self> {
        // SAFETY: it loads NVIDIA's driver library, whose initialisers have no conditions.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::new(
                Status::NoDevice,
                "there is no CUDA driver: libcuda.so cannot be loaded",
            ));
        }
        let mut count = 0;
        // SAFETY: the driver is there, and `count` is writable.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }
            .map_err(|error| error.with_status(Status::NoDevice))?;
        Ok(Self { contexts: Mutex::new(vec![None; count as usize]) })
    }

    /// The number of GPUs.
    pub fn count(&self) -> usize {
        self.contexts.lock().unwrap_or_else(PoisonError::into_inner).len()
    }

    /// The context that serves a placement. Staging memory is portable, so any in use will do.
    fn primary(&self, placement: Placement) -> Result<Arc<Primary>> {
        let mut contexts = self.contexts.lock().unwrap_or_else(PoisonError::into_inner);
        let (count, ordinal) = match placement {
            Placement::Device(ordinal) => (contexts.len(), usize::from(ordinal)),
            Placement::Staging => {
                (contexts.len(), contexts.iter().position(Option::is_some).unwrap_or(0))
            }
        };
        let slot = contexts.get_mut(ordinal).ok_or_else(|| {
            Error::new(
                Status::NoDevice,
                format!("there is no GPU {ordinal}: this machine has {count}"),
            )
        })?;
        if let Some(primary) = slot {
            return Ok(primary.clone());
        }
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: both results go to writable variables.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(slot.insert(Arc::new(Primary { device, context })).clone())
    }
}

impl Primary {
    /// Runs `action` with this context current.
    fn enter<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: `self` retains the context.
        unsafe { call!(cuCtxPushCurrent_v2(self.context)) }?;
        let outcome = action();
        // SAFETY: it pops what was pushed above, into a writable variable.
        unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) }.and(outcome)
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: it undoes this value's own retain. At exit the driver may be gone, which is harmless.
        let _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

// SAFETY: allocations come fresh from the driver; staging memory is page-aligned, and zeroed here.
unsafe impl Device for Cuda {
    fn name(&self) -> &str {
        "cuda"
    }

    /// All instances work in the same primary contexts.
    fn address_space(&self) -> usize {
        static DRIVER: u64 = 0;
        (&raw const DRIVER).addr()
    }

    fn kind_of(&self, address: *const u8) -> MemoryKind {
        use sys::CUpointer_attribute::{
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        };
        let (mut kind, mut ordinal) = (0_u32, 0_i32);
        let mut asked = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let mut answers = [(&raw mut kind).cast::<c_void>(), (&raw mut ordinal).cast()];
        // SAFETY: each attribute is a 32-bit integer and has its variable. Any address may be asked about.
        let known = unsafe {
            call!(cuPointerGetAttributes(
                2,
                asked.as_mut_ptr(),
                answers.as_mut_ptr(),
                address.addr() as u64
            ))
        };
        match known {
            Ok(()) if kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 => {
                MemoryKind::Device(ordinal as u16)
            }
            _ => MemoryKind::Host,
        }
    }

    fn allocate(&self, len: NonZeroUsize, placement: Placement) -> Result<NonNull<u8>> {
        let (mut on_device, mut on_host) = (0, ptr::null_mut());
        // SAFETY: the results go to writable variables, and only what was just allocated is zeroed.
        let start = self.primary(placement)?.enter(|| unsafe {
            if placement != Placement::Staging {
                return call!(cuMemAlloc_v2(&mut on_device, len.get()))
                    .map(|()| ptr::without_provenance_mut(on_device as usize));
            }
            call!(cuMemHostAlloc(&mut on_host, len.get(), sys::CU_MEMHOSTALLOC_PORTABLE))?;
            on_host.cast::<u8>().write_bytes(0, len.get());
            Ok(on_host.cast())
        })?;
        NonNull::new(start)
            .ok_or_else(|| Error::new(Status::NoMemory, "the CUDA driver returned a null pointer"))
    }

    unsafe fn free(&self, start: NonNull<u8>, _: NonZeroUsize, placement: Placement) {
        // SAFETY: the caller passes an unused allocation of this placement.
        let free = || unsafe {
            match placement {
                Placement::Device(_) => call!(cuMemFree_v2(start.addr().get() as u64)),
                Placement::Staging => call!(cuMemFreeHost(start.as_ptr().cast())),
            }
        };
        if let Err(error) = self.primary(placement).and_then(|primary| primary.enter(free)) {
            rucx_ucs::log!(warn, %error, "CUDA memory was not freed");
        }
    }

    fn open_queue(&self, ordinal: u16) -> Result<Box<dyn CopyQueue>> {
        let (primary, mut stream) = (self.primary(Placement::Device(ordinal))?, ptr::null_mut());
        // SAFETY: the result goes to a writable variable.
        primary.enter(|| unsafe {
            call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        })?;
        Ok(Box::new(Stream { primary, stream, is_busy: false }))
    }
}

// SAFETY: a copy touches its two ranges, and a stream that is done or has failed runs none.
unsafe impl CopyQueue for Stream {
    unsafe fn start_copy(
        &mut self,
        host: *mut u8,
        device: *mut u8,
        len: usize,
        direction: Direction,
    ) -> Result<()> {
        let device = device.addr() as u64;
        self.is_busy = true;
        // SAFETY: the caller lends both ranges until `poll` says that the copy is over.
        self.primary.enter(|| unsafe {
            match direction {
                Direction::ToHost => {
                    call!(cuMemcpyDtoHAsync_v2(host.cast(), device, len, self.stream))
                }
                Direction::ToDevice => {
                    call!(cuMemcpyHtoDAsync_v2(device, host.cast(), len, self.stream))
                }
            }
        })
    }

    fn poll(&mut self) -> Result<bool> {
        if self.is_busy {
            // SAFETY: the stream is this value's own.
            self.is_busy =
                self.primary.enter(|| match unsafe { sys::cuStreamQuery(self.stream) } {
                    CUresult::CUDA_ERROR_NOT_READY => Ok(true),
                    result => check("cuStreamQuery", result).map(|()| false),
                })?;
        }
        Ok(!self.is_busy)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is this value's own, and is not used again.
        let closed = self.primary.enter(|| unsafe {
            call!(cuStreamSynchronize(self.stream)).and(call!(cuStreamDestroy_v2(self.stream)))
        });
        if let Err(error) = closed {
            rucx_ucs::log!(debug, %error, "a CUDA stream was not closed");
        }
    }
}
