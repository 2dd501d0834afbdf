//! The module of one GPU, which the communicators of a process share.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rucx_sys::cuda as sys;
use rucx_ucp::{MemoryKind, Span};
use rucx_ucs::{Error, Result, Status};

use super::error;

/// `THREADS` of `jobs.cu`.
const THREADS: u32 = 512;
/// The bytes that a block moves at a time.
pub(super) const BLOCK_BYTES: u64 = THREADS as u64 * 16;

pub(super) struct Kernels {
    pub(super) ordinal: u16,
    pub(super) context: Arc<sys::Context>,
    pub(super) multiprocessors: u32,
    pub(super) run: sys::Kernel,
    pub(super) serve: sys::Kernel,
}

enum Loaded {
    Kernels(Weak<Kernels>),
    /// Compiling again would only take time.
    Refused(Error),
}

impl Kernels {
    /// The program must be using this GPU. Loading may wait for all that runs on it, but happens
    /// only while no kernel of a session can be there.
    pub(super) fn of(ordinal: u16) -> Result<Arc<Self>> {
        static GPUS: Mutex<Vec<Arc<Mutex<Loaded>>>> = Mutex::new(Vec::new());
        let mut gpus = GPUS.lock().unwrap_or_else(PoisonError::into_inner);
        while gpus.len() <= ordinal.into() {
            gpus.push(Arc::new(Mutex::new(Loaded::Kernels(Weak::new()))));
        }
        let gpu = gpus[usize::from(ordinal)].clone();
        drop(gpus);

        let mut loaded = gpu.lock().unwrap_or_else(PoisonError::into_inner);
        match &*loaded {
            Loaded::Refused(error) => return Err(error.clone()),
            Loaded::Kernels(kernels) => {
                if let Some(kernels) = kernels.upgrade().filter(|it| it.context.is_intact()) {
                    return Ok(kernels);
                }
            }
        }
        let context = Arc::new(sys::Context::retain(ordinal).map_err(error)?);
        match Self::load(ordinal, context) {
            Ok(kernels) => {
                let kernels = Arc::new(kernels);
                *loaded = Loaded::Kernels(Arc::downgrade(&kernels));
                Ok(kernels)
            }
            Err(failure) if failure.code() == sys::CUDA_ERROR_OUT_OF_MEMORY => Err(error(failure)),
            Err(failure) => {
                let cause = format!(
                    "GPU {ordinal} cannot run rucx's kernels, which need compute capability 7.0 and \
                     a driver for CUDA 12.4: {failure}"
                );
                rucx_ucs::log!(warn, "collectives are staged through host memory, since {cause}");
                let refusal = Error::new(Status::Unsupported, cause);
                *loaded = Loaded::Refused(refusal.clone());
                Err(refusal)
            }
        }
    }

    fn load(ordinal: u16, context: Arc<sys::Context>) -> sys::Result<Self> {
        let module = sys::Module::load(&context, include_str!("jobs.ptx"))?;
        Ok(Self {
            ordinal,
            multiprocessors: context.attribute(sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as u32,
            run: module.kernel(c"rucx_run")?,
            serve: module.kernel(c"rucx_serve")?,
            context,
        })
    }

    /// Whether a kernel may touch `memory`. Anything else would break the program's context.
    pub(super) fn can_access(&self, memory: Span<'_>) -> bool {
        let is_here = |address: usize| {
            let (mut context, mut kind, mut ordinal) = (ptr::null_mut::<c_void>(), 0_u32, -1_i32);
            let attributes = [
                sys::CU_POINTER_ATTRIBUTE_CONTEXT,
                sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            ];
            let answers =
                [(&raw mut context).cast(), (&raw mut kind).cast(), (&raw mut ordinal).cast()];
            // SAFETY: each answer has its attribute's type.
            let asked = unsafe {
                sys::cuPointerGetAttributes(
                    3,
                    attributes.as_ptr(),
                    answers.as_ptr(),
                    address as u64,
                )
            };
            // Memory from a pool or from `cuMemMap` has no context.
            let is_pooled = kind == sys::CU_MEMORYTYPE_DEVICE && ordinal == self.ordinal.into();
            asked.is_ok() && (context == self.context.raw() || context.is_null() && is_pooled)
        };
        let start = memory.as_ptr().addr();
        memory.is_empty()
            || memory.kind() == MemoryKind::Device(self.ordinal)
                && is_here(start)
                && is_here(start + memory.len() - 1)
    }

    /// Runs `action` in the GPU's context.
    pub(super) fn enter<T>(&self, action: impl FnOnce() -> sys::Result<T>) -> Result<T> {
        self.context.enter(action).map_err(error)
    }
}

pub(super) fn shape(blocks: u32) -> sys::Launch {
    sys::Launch { grid: [blocks, 1, 1], threads: THREADS, shared_bytes: 0 }
}
