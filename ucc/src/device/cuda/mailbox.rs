//! The pinned memory through which the host drives the kernel `rucx_serve`.

use std::cell::UnsafeCell;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rucx_sys::cuda as sys;
use rucx_ucp::{MemoryKind, Span, SpanMut};
use rucx_ucs::{Result, Status};

use super::error;
use super::kernels::{Kernels, shape};
use crate::device::accelerator::SLOT;
use crate::device::job::{Executor, Job};
use crate::device::session::Resident;
use crate::memory::Sink;

const MAX_BLOCKS: usize = 32;
/// Where the staging memory begins.
const STAGING: usize = size_of::<Words>().next_multiple_of(4096);
const LEN: usize = STAGING + 4 * SLOT;

/// `Mailbox` of `jobs.cu`. The host writes the first two words and the job, and each block its own two.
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

pub(super) struct Mailbox {
    pub(super) kernels: Arc<Kernels>,
    memory: NonNull<Words>,
    blocks: usize,
}

// SAFETY: the words are atomic, and only the caller of `start` writes the job.
unsafe impl Send for Mailbox {}
// SAFETY: as above.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    pub(super) fn new(kernels: Arc<Kernels>) -> Result<Self> {
        let mut start = ptr::null_mut();
        // SAFETY: the result goes to a writable variable.
        kernels.enter(|| unsafe { sys::cuMemHostAlloc(&mut start, LEN, 0) })?;
        let memory = NonNull::new(start.cast::<Words>()).ok_or(Status::NoMemory)?;
        // SAFETY: it has just been allocated with this length.
        unsafe { memory.cast::<u8>().write_bytes(0, LEN) };
        // All blocks must run at once, beside the program's kernels and other communicators'.
        let blocks = (kernels.multiprocessors as usize / 4).clamp(1, MAX_BLOCKS);
        Ok(Self { kernels, memory, blocks })
    }

    /// Enqueues the kernel of `session`.
    ///
    /// # Safety
    ///
    /// `stream` must belong to the kernels' context, and wait for the kernel of the session before.
    /// The mailbox must be kept until the kernel has ended.
    pub(super) unsafe fn launch(&self, session: u64, stream: sys::CUstream) -> Result<()> {
        let address = self.memory.as_ptr().expose_provenance() as u64;
        let arguments = [(&raw const address).cast(), (&raw const session).cast()];
        // SAFETY: these are the parameters of `rucx_serve`; the rest is passed on to the caller.
        unsafe { self.kernels.serve.launch(shape(self.blocks as u32), stream, &arguments) }
            .map_err(error)
    }

    fn words(&self) -> &Words {
        // SAFETY: the memory is page-aligned and initialised, and all that changes is in a cell.
        unsafe { self.memory.as_ref() }
    }

    fn all_reached(&self, words: &[AtomicU64], number: u64) -> bool {
        words[..self.blocks].iter().all(|word| word.load(Acquire) >= number)
    }
}

impl Executor for Mailbox {
    fn ordinal(&self) -> u16 {
        self.kernels.ordinal
    }

    fn reaches(&self, memory: Span<'_>) -> bool {
        self.kernels.reach(memory)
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
}

impl Resident for Mailbox {
    fn has_arrived(&self, session: u64) -> bool {
        self.all_reached(&self.words().arrived, session)
    }

    fn close(&self, session: u64) {
        self.words().closed.fetch_max(session, Release);
    }

    fn staging(&self) -> Sink<'_> {
        // SAFETY: this part of the allocation is host memory to which no reference is made.
        unsafe {
            let start = self.memory.cast::<u8>().add(STAGING).as_ptr();
            SpanMut::from_raw_parts(start, LEN - STAGING, MemoryKind::Host).into()
        }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: the launcher has kept the mailbox until its last kernel ended.
        let _ = self.kernels.enter(|| unsafe { sys::cuMemFreeHost(self.memory.as_ptr().cast()) });
    }
}
