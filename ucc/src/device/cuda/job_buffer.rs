//! The pinned memory through which the host drives the kernel `rucx_serve`.
//!
//! It is registered, not the driver's own, so that it can still be read after a reset of the GPU.

use std::alloc::{self, Layout};
use std::cell::UnsafeCell;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rucx_sys::cuda as sys;
use rucx_ucp::{MemoryKind, Span, SpanMut};
use rucx_ucs::{Error, Result, Status};

use super::kernels::{Kernels, shape};
use crate::device::SLOT;
use crate::device::job::{Executor, Job};
use crate::device::session::SessionKernels;
use crate::memory::WritableSpan;

const MAX_BLOCKS: usize = 32;
/// Where the staging memory begins.
const STAGING: usize = size_of::<Words>().next_multiple_of(4096);
const LEN: usize = STAGING + 4 * SLOT;
/// Whole pages of any size that a host with CUDA has, since the driver pins those.
const LAYOUT: Layout = match Layout::from_size_align(LEN, 64 << 10) {
    Ok(layout) => layout.pad_to_align(),
    Err(_) => unreachable!(),
};

/// `JobBuffer` of `jobs.cu`. The host writes the first two words and the job, and each block its own two.
#[repr(C)]
struct Words {
    /// The number of the latest job.
    posted: AtomicU64,
    /// The latest session whose kernel is to end.
    closed: AtomicU64,
    padding: [u64; 14],
    /// The latest session that each block has begun, and the latest job that it has finished.
    arrived: [AtomicU64; MAX_BLOCKS],
    finished: [AtomicU64; MAX_BLOCKS],
    job: UnsafeCell<Job>,
}

pub(super) struct JobBuffer {
    pub(super) kernels: Arc<Kernels>,
    memory: NonNull<Words>,
    blocks: usize,
    /// Follows the last kernel.
    event: sys::CUevent,
}

// SAFETY: the words are atomic, only the caller of `start` writes the job, and the driver lets any
// thread use an event.
unsafe impl Send for JobBuffer {}
// SAFETY: as above.
unsafe impl Sync for JobBuffer {}

impl JobBuffer {
    pub(super) fn new(kernels: Arc<Kernels>) -> Result<Self> {
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc_zeroed(LAYOUT) };
        let memory = NonNull::new(start.cast::<Words>()).ok_or(Status::NoMemory)?;
        // All blocks must run at once, beside the program's kernels and other communicators'.
        let blocks = (kernels.multiprocessors as usize / 4).clamp(1, MAX_BLOCKS);
        let mut job_buffer = Self { kernels, memory, blocks, event: ptr::null_mut() };
        let (address, mut on_gpu) = (start.expose_provenance() as u64, 0_u64);
        let (attribute, answer) =
            (sys::CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (&raw mut on_gpu).cast());
        // SAFETY: the memory is unregistered before it is freed, and the results go to writable
        // variables of their types.
        job_buffer.kernels.enter(|| unsafe {
            sys::cuMemHostRegister_v2(
                start.cast(),
                LAYOUT.size(),
                sys::CU_MEMHOSTREGISTER_DEVICEMAP,
            )?;
            sys::cuPointerGetAttributes(1, &attribute, &answer, address)?;
            sys::cuEventCreate(&mut job_buffer.event, sys::CU_EVENT_DISABLE_TIMING)
        })?;
        if on_gpu != address {
            let cause = "the GPU cannot reach registered memory at the host's addresses";
            return Err(Error::new(Status::Unsupported, cause));
        }
        Ok(job_buffer)
    }

    /// Enqueues the kernel of `session`, behind that of the session before.
    ///
    /// # Safety
    ///
    /// `stream` must belong to the kernels' context. The job buffer must be kept until the kernel has ended.
    pub(super) unsafe fn launch(&self, session: u64, stream: sys::CUstream) -> Result<()> {
        let address = self.memory.as_ptr().expose_provenance() as u64;
        let arguments = [(&raw const address).cast(), (&raw const session).cast()];
        // SAFETY: these are the parameters of `rucx_serve`; the rest is passed on to the caller.
        self.kernels.enter(|| unsafe {
            if session > 1 {
                sys::cuStreamWaitEvent(stream, self.event, 0)?;
            }
            self.kernels.serve.launch(shape(self.blocks as u32), stream, &arguments)?;
            sys::cuEventRecord(self.event, stream)
        })
    }

    /// Whether every kernel has ended. It asks the driver.
    pub(super) fn has_ended(&self) -> Result<bool> {
        // SAFETY: the event is this value's own.
        self.kernels.enter(|| sys::is_done(unsafe { sys::cuEventQuery(self.event) }))
    }

    fn words(&self) -> &Words {
        // SAFETY: the memory is page-aligned and initialised, and all that changes is in a cell.
        unsafe { self.memory.as_ref() }
    }

    fn all_reached(&self, words: &[AtomicU64], number: u64) -> bool {
        words[..self.blocks].iter().all(|word| word.load(Acquire) >= number)
    }
}

impl Executor for JobBuffer {
    fn ordinal(&self) -> u16 {
        self.kernels.ordinal
    }

    fn can_access(&self, memory: Span<'_>) -> bool {
        self.kernels.can_access(memory)
    }

    unsafe fn start(&self, job: &Job) -> Result<()> {
        // SAFETY: no block reads the job while the executor is idle.
        unsafe { self.words().job.get().write(*job) };
        self.words().posted.fetch_add(1, Release);
        Ok(())
    }

    fn is_idle(&self) -> Result<bool> {
        Ok(self.all_reached(&self.words().finished, self.words().posted.load(Relaxed)))
    }

    fn is_lost(&self) -> bool {
        !self.kernels.context.is_intact()
    }
}

impl SessionKernels for JobBuffer {
    fn has_arrived(&self, session: u64) -> bool {
        self.all_reached(&self.words().arrived, session)
    }

    fn probe(&self) -> Result<()> {
        self.has_ended().map(drop)
    }

    fn close(&self, session: u64) {
        self.words().closed.fetch_max(session, Release);
    }

    fn staging(&self) -> WritableSpan<'_> {
        // SAFETY: this part of the allocation is host memory to which no reference is made.
        unsafe {
            let start = self.memory.cast::<u8>().add(STAGING).as_ptr();
            SpanMut::from_raw_parts(start, LEN - STAGING, MemoryKind::Host).into()
        }
    }
}

impl Drop for JobBuffer {
    fn drop(&mut self) {
        // SAFETY: all are this value's own, and the launcher has kept it while a kernel could run.
        unsafe {
            let _ = self.kernels.enter(|| {
                if !self.event.is_null() {
                    let _ = sys::cuEventDestroy_v2(self.event);
                }
                sys::cuMemHostUnregister(self.memory.as_ptr().cast())
            });
            alloc::dealloc(self.memory.as_ptr().cast(), LAYOUT);
        }
    }
}
