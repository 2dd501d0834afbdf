//! The jobs of one executor, in order, with the timeout and the quarantine of a device's copies.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, thread};

use rucx_ucp::device::{Copier, CopyQueue, Device, Direction, Import, Placement};
use rucx_ucp::{Context, MemoryKind, Span};
use rucx_ucs::{Deadline, Result, Status};

use super::job::{Executor, Job};
use crate::memory::WritableSpan;

pub(super) struct Queue {
    pub(super) executor: Arc<dyn Executor>,
    /// It copies nothing, but times the running job.
    watchdog: Copier,
    has_given_up: Arc<AtomicBool>,
    pending: VecDeque<Job>,
    /// The running job is listed in [`local_readers`].
    reads_locally: bool,
    /// The other ranks' memory, which jobs may be reading.
    pub(super) imports: Vec<Import>,
}

/// The executors that are reading the memory of another rank of this process. No mapping keeps that
/// memory, and a kernel that finds it freed breaks the GPU's context.
fn local_readers() -> MutexGuard<'static, Vec<Arc<dyn Executor>>> {
    static READERS: Mutex<Vec<Arc<dyn Executor>>> = Mutex::new(Vec::new());
    READERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for the jobs that may be reading the buffers of a rank that has just abandoned them.
pub(super) fn await_local_readers(timeout: Duration) {
    let (mut readers, deadline) = (local_readers().clone(), Deadline::from(timeout).start());
    while !readers.is_empty() && !deadline.has_passed() {
        readers.retain(|reader| matches!(reader.is_idle(), Ok(false)));
        thread::yield_now();
    }
}

impl Queue {
    pub(super) fn new(context: &Context, executor: Arc<dyn Executor>) -> Result<Self> {
        let has_given_up = Arc::<AtomicBool>::default();
        let device = ExecutorAsDevice {
            device: context.device()?.clone(),
            executor: executor.clone(),
            has_given_up: has_given_up.clone(),
        };
        let (device, timeout) = (Arc::new(device) as _, context.config().failure_timeout());
        let watchdog = Copier::new(&device, executor.ordinal(), timeout)?;
        Ok(Self {
            executor,
            watchdog,
            has_given_up,
            pending: VecDeque::new(),
            reads_locally: false,
            imports: Vec::new(),
        })
    }

    /// Adds a copy, which a later [`poll`](Self::poll) starts.
    ///
    /// # Safety
    ///
    /// Both must be within the executor's reach, and stay valid until the queue is empty or cancelled.
    pub(super) unsafe fn copy(&mut self, destination: WritableSpan<'_>, source: Span<'_>) {
        if self.pending.back().is_none_or(Job::is_full) {
            self.pending.push_back(Job::default());
        }
        self.pending.back_mut().expect("there is one now").push(destination, source);
    }

    /// Starts a job on the imports if their owners still export them, and says whether they do.
    ///
    /// # Safety
    ///
    /// The queue must be empty. The job's other memory must be as for [`copy`](Self::copy).
    pub(super) unsafe fn start_on_imports(
        &mut self,
        job: &Job,
        is_exported: impl Fn() -> bool,
    ) -> Result<bool> {
        // An owner abandons its buffers before it takes this lock, so it misses no reader.
        let readers = self.imports.iter().any(Import::is_local).then(local_readers);
        if !is_exported() {
            return Ok(false);
        }
        // SAFETY: passed on to the caller. A mapping, or else its owner's wait, keeps each import.
        unsafe { self.start(job) }?;
        if let Some(mut readers) = readers {
            readers.push(self.executor.clone());
            self.reads_locally = true;
        }
        Ok(true)
    }

    /// Whether every job has finished.
    pub(super) fn poll(&mut self) -> Result<bool> {
        while self.watchdog.poll().inspect_err(|_| self.give_up())? {
            self.unlist();
            let Some(job) = self.pending.pop_front() else { return Ok(true) };
            // SAFETY: the executor is idle, and the caller of `copy` vouched for the memory.
            unsafe { self.start(&job) }?;
        }
        Ok(false)
    }

    /// Drops the jobs that have not begun, and waits for the running one, or for its timeout.
    pub(super) fn cancel_and_wait(&mut self) {
        self.pending.clear();
        if let Err(error) = self.watchdog.wait() {
            rucx_ucs::log!(debug, %error, "a kernel failed");
            self.give_up();
        }
        self.unlist();
    }

    /// # Safety
    ///
    /// As for [`Executor::start`].
    unsafe fn start(&mut self, job: &Job) -> Result<()> {
        if job.longest() == 0 {
            return Ok(());
        }
        // SAFETY: there is no copy; the rest is passed on to the caller.
        unsafe {
            self.watchdog.start(&[], Direction::OnDevice).and_then(|()| self.executor.start(job))
        }
    }

    /// Leaks the imports, since a job that has timed out may still read them.
    fn give_up(&mut self) {
        self.has_given_up.store(true, Relaxed);
        std::mem::forget(std::mem::take(&mut self.imports));
    }

    fn unlist(&mut self) {
        if std::mem::take(&mut self.reads_locally) {
            local_readers().retain(|reader| !Arc::ptr_eq(reader, &self.executor));
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.cancel_and_wait();
    }
}

/// Shows an executor to a [`Copier`] as a queue of its back end. A job that is overdue then keeps
/// that back end's memory from being freed, as a copy does.
#[derive(Clone)]
struct ExecutorAsDevice {
    device: Arc<dyn Device>,
    executor: Arc<dyn Executor>,
    /// Only then may a poll call the driver, to learn of the reset that ends the quarantine.
    has_given_up: Arc<AtomicBool>,
}

// SAFETY: it allocates nothing and copies nothing.
unsafe impl Device for ExecutorAsDevice {
    fn name(&self) -> &str {
        self.device.name()
    }

    fn address_space(&self) -> usize {
        self.device.address_space()
    }

    fn kind_of(&self, address: *const u8) -> MemoryKind {
        self.device.kind_of(address)
    }

    fn allocate(&self, _: NonZeroUsize, _: Placement) -> Result<NonNull<u8>> {
        Err(Status::Unsupported.into())
    }

    unsafe fn free(&self, _: NonNull<u8>, _: NonZeroUsize, _: Placement) {}

    fn open_queue(&self, _: u16) -> Result<Box<dyn CopyQueue>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: as above.
unsafe impl CopyQueue for ExecutorAsDevice {
    unsafe fn start_copy(&mut self, _: *mut u8, _: *mut u8, _: usize, _: Direction) -> Result<()> {
        Err(Status::Unsupported.into())
    }

    fn poll(&mut self) -> Result<bool> {
        Ok(self.executor.is_idle()? || self.has_given_up.load(Relaxed) && self.executor.is_lost())
    }
}

impl fmt::Debug for ExecutorAsDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.device.fmt(f)
    }
}
