//! NVIDIA GPUs, through the driver API, which is loaded at run time.
//!
//! It works in each GPU's primary context, the one that the CUDA runtime and PyTorch use, and leaves
//! the calling thread's current context as it was. It touches a GPU only for memory that is on it.

mod allocations;
mod event;
mod gpu;
mod ipc;
mod ordering;
mod pointer;
mod queue;

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::num::NonZeroUsize;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rucx_sys::cuda as sys;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{DmaBuf, MemoryKind, Span};

pub use self::event::CudaEvent;
use self::gpu::Gpu;
use self::pointer::Pointer;
use super::{CopyQueue, Device, Export, Import, Placement};

/// The back end for the GPUs of this machine, which a context has unless it is given another.
///
/// What `cudaMemcpy` and `cudaMemset` have written is never read stale, since rucx makes them wait
/// for their end, as UCX does. Kernels and asynchronous copies must have finished before their
/// buffer is used, or the operation be run [after](crate::Operation::after) a [`CudaEvent`].
#[derive(Debug)]
pub struct Cuda(());

fn error(error: sys::Error) -> Error {
    let status = match error.code() {
        sys::CUDA_ERROR_OUT_OF_MEMORY => Status::NoMemory,
        sys::CUDA_ERROR_NO_DEVICE | sys::CUDA_ERROR_INVALID_DEVICE => Status::NoDevice,
        sys::CUDA_ERROR_NOT_SUPPORTED => Status::Unsupported,
        _ => Status::IoError,
    };
    Error::new(status, error.to_string())
}

fn page_size() -> u64 {
    let size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
    size.ok().flatten().map_or(4096, |size| size as u64)
}

/// An address as the driver takes it.
fn address_of<T>(pointer: *const T) -> sys::CUdeviceptr {
    pointer.expose_provenance() as u64
}

impl Cuda {
    /// The back end, with nothing loaded yet. Asking it where an address lives loads the driver but
    /// does not initialise it, so a process that has not used CUDA can still fork.
    pub const ON_DEMAND: Self = Self(());

    /// Initialises the driver. Fails with [`Status::NoDevice`] where there is none, or no GPU.
    pub fn new() -> Result<Self> {
        gpu::count().map(|_| Self(()))
    }

    /// Loads the driver without initialising it, and says whether this host has one.
    pub fn has_driver() -> bool {
        sys::load()
    }

    /// The number of GPUs.
    pub fn count(&self) -> usize {
        gpu::count().unwrap_or(0)
    }

    /// The driver's id of the allocation around `address`, which the process never uses again.
    pub fn allocation_id(&self, address: *const u8) -> Option<u64> {
        Pointer::at(address.addr() as u64).map(|pointer| pointer.id)
    }

    /// The GPU of the calling thread's context, if it has one.
    pub fn current(&self) -> Option<u16> {
        let mut device = 0;
        // SAFETY: the result goes to a writable variable.
        unsafe { sys::cuCtxGetDevice(&mut device) }.ok().map(|()| device as u16)
    }
}

// SAFETY: allocations come fresh from the driver; staging memory is page-aligned, and zeroed here.
// Imports are checked against the driver's own record of their length.
unsafe impl Device for Cuda {
    fn name(&self) -> &str {
        "cuda"
    }

    /// All instances work in the same primary contexts.
    fn address_space(&self) -> usize {
        static DRIVER: u64 = 0;
        (&raw const DRIVER).addr()
    }

    #[inline]
    fn kind_of(&self, address: *const u8) -> MemoryKind {
        pointer::kind_of(address_of(address))
    }

    fn is_managed(&self, address: *const u8) -> bool {
        Pointer::at(address_of(address)).is_some_and(|pointer| pointer.is_managed())
    }

    fn allocate(&self, len: NonZeroUsize, placement: Placement) -> Result<NonNull<u8>> {
        let (mut on_device, mut on_host) = (0, ptr::null_mut());
        // SAFETY: the results go to writable variables, and only what was just allocated is zeroed.
        let start = Gpu::serving(placement)?.enter(|| unsafe {
            match placement {
                Placement::Device(_) => sys::cuMemAlloc_v2(&mut on_device, len.get())?,
                Placement::Managed(_) => {
                    sys::cuMemAllocManaged(&mut on_device, len.get(), sys::CU_MEM_ATTACH_GLOBAL)?;
                }
                Placement::Staging => {
                    sys::cuMemHostAlloc(&mut on_host, len.get(), sys::CU_MEMHOSTALLOC_PORTABLE)?;
                    on_host.cast::<u8>().write_bytes(0, len.get());
                    return Ok(on_host.cast());
                }
            }
            Ok(ptr::with_exposed_provenance_mut(on_device as usize))
        })?;
        let start = NonNull::new(start).ok_or_else(|| {
            Error::new(Status::NoMemory, "the CUDA driver returned a null pointer")
        })?;
        allocations::note(address_of(start.as_ptr()));
        self.prepare(start.as_ptr()).inspect_err(|_| {
            // SAFETY: it has just been allocated so.
            unsafe { self.free(start, len, placement) }
        })?;
        Ok(start)
    }

    unsafe fn free(&self, start: NonNull<u8>, _: NonZeroUsize, placement: Placement) {
        let Some(pointer) = allocations::take(address_of(start.as_ptr())) else { return };
        // SAFETY: the caller passes an unused allocation of this placement, which keeps its context.
        let freed = unsafe {
            sys::enter(pointer.context, || match placement {
                Placement::Staging => sys::cuMemFreeHost(start.as_ptr().cast()),
                _ => sys::cuMemFree_v2(address_of(start.as_ptr())),
            })
        };
        if let Err(error) = freed {
            rucx_ucs::log!(warn, %error, "CUDA memory was not freed");
        }
    }

    fn open_queue(&self, ordinal: u16) -> Result<Box<dyn CopyQueue>> {
        Ok(Box::new(queue::Stream::new(Gpu::get(ordinal)?)?))
    }

    fn prepare(&self, address: *const u8) -> Result<()> {
        match Pointer::at(address_of(address)) {
            Some(pointer) if pointer.is_on_gpu() => gpu::prepare(&pointer),
            Some(_) => Ok(()),
            None => {
                gpu::count()?;
                Err(Error::new(Status::InvalidParam, format!("{address:p} is not on a GPU")))
            }
        }
    }

    fn pinned_for(&self, memory: Span<'_>) -> Option<u16> {
        let address = address_of(memory.as_ptr());
        let pointer = Pointer::at(address).filter(|pointer| !pointer.is_on_gpu())?;
        pointer.contains(address, memory.len()).then(|| pointer.ordinal())
    }

    unsafe fn pin(&self, memory: Span<'_>, ordinal: u16) -> Result<Box<dyn Any + Send + Sync>> {
        let (gpu, start) = (Gpu::get(ordinal)?, memory.as_ptr().cast_mut().cast());
        // SAFETY: the caller keeps the memory mapped until the result is dropped.
        gpu.enter(|| unsafe {
            sys::cuMemHostRegister_v2(start, memory.len(), sys::CU_MEMHOSTREGISTER_PORTABLE)
        })?;
        Ok(Box::new(Pinned { gpu, start: start.expose_provenance() }))
    }

    fn export(&self, address: *const u8) -> Result<Export> {
        ipc::export(address_of(address))
    }

    unsafe fn import(&self, export: &Export, ordinal: u16) -> Result<Import> {
        ipc::import(export, ordinal)
    }

    fn device_path(&self, ordinal: u16) -> Option<std::path::PathBuf> {
        let address = Gpu::get(ordinal).ok()?.pci_address()?;
        std::fs::canonicalize(format!("/sys/bus/pci/devices/{address}")).ok()
    }

    fn dma_buf(&self, memory: Span<'_>) -> Result<Option<DmaBuf>> {
        let MemoryKind::Device(ordinal) = memory.kind() else {
            return Err(Status::InvalidParam.into());
        };
        if self.is_managed(memory.as_ptr()) {
            let cause = "managed memory moves, and an adapter would be left with its old pages";
            return Err(Error::new(Status::Unsupported, cause));
        }
        // The driver takes whole pages of the host.
        let (address, page) = (address_of(memory.as_ptr()), page_size());
        let (offset, mut fd): (_, c_int) = (address % page, -1);
        let len = (offset + memory.len() as u64).next_multiple_of(page) as usize;
        let (handle, kind) =
            ((&raw mut fd).cast::<c_void>(), sys::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: a handle of this kind is an `int`, and a new descriptor that nothing else owns.
        Gpu::get(ordinal)?.enter(|| unsafe {
            let made = sys::cuMemGetHandleForAddressRange(handle, address - offset, len, kind, 0);
            Ok(made.ok().map(|()| DmaBuf::new(OwnedFd::from_raw_fd(fd), offset)))
        })
    }
}

/// Host memory that is registered with the driver.
struct Pinned {
    gpu: Arc<Gpu>,
    start: usize,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.start);
        // SAFETY: `pin` registered it, and whoever drops this has no copy left on it.
        self.gpu.release("pinned memory", || unsafe { sys::cuMemHostUnregister(start) });
    }
}
