//! The worker that a process's communicators share, with its connections and its progress thread.
//!
//! A communicator is a [`Client`] of a worker, under an id that is in the tag of all its messages.
//! The ranks of one communicator are always on different workers, so ranks that are threads do not
//! wait for each other's lock.
//!
//! Locks are taken in the order sequencer, worker. Nobody waits for a peer while holding the worker's.

mod client;
mod control;
mod envelope;
mod progress;
mod state;

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crossbeam::queue::SegQueue;
use rucx_ucp::raw::Core;
use rucx_ucp::{Access, Address, Context, Region, WorkerOptions};
use rucx_ucs::Result;
use rucx_ucs::fork::Origin;
use rucx_ucs::progress::{ProgressThread, Urgency};

pub(crate) use self::client::{PeerReports, Tag};
pub(crate) use self::control::{CommunicatorId, Control, Kind, Outbox, Route};
pub(crate) use self::envelope::{Envelope, TaggedEvent};
use self::progress::Scheduler;
pub(crate) use self::progress::{Scheduled, Step};
pub(crate) use self::state::State;
use crate::device::StreamExclusions;
use crate::error::panicked;

/// The control blocks that share one allocation, and so one descriptor and one mapping.
const BLOCKS_PER_SLAB: usize = 16;

/// The workers of this process. Each lives as long as one of its communicators does.
static WORKERS: Mutex<Vec<Weak<Worker>>> = Mutex::new(Vec::new());

pub(crate) struct Worker {
    thread: ProgressThread,
    shared: Arc<Shared>,
    context: Context,
    address: Address,
    has_adapter: bool,
    pub(crate) exclusions: StreamExclusions,
    /// The newest slab of control blocks, and how many it has given out.
    slab: Mutex<(Weak<Region>, usize)>,
    is_reserved: AtomicBool,
    has_warned: AtomicBool,
    origin: Origin,
}

/// What the progress thread holds. It does not keep the worker alive.
struct Shared {
    state: Mutex<State>,
    new_work: SegQueue<Weak<dyn Scheduled>>,
}

/// Keeps a worker from being given to another rank of the communicator that is being joined.
pub(crate) struct Reservation(Arc<Worker>);

/// A communicator's place on a worker. Dropping it tells the other ranks that this one has left.
pub(crate) struct Client {
    worker: Arc<Worker>,
    id: CommunicatorId,
}

/// While this lives, the worker sends a stored reply to shrink messages for a client that has left.
pub(crate) struct KeptAnswer {
    worker: Arc<Worker>,
    id: CommunicatorId,
}

/// The locked worker. Unlocking wakes the threads that sleep on it, if anything has happened.
pub(crate) struct Guard<'a>(MutexGuard<'a, State>);

impl Worker {
    /// The oldest worker of `context` that is not reserved, or else a new one.
    pub(crate) fn reserve(context: &Context) -> Result<Reservation> {
        let workers = Vec::from_iter(lock(&WORKERS).iter().filter_map(Weak::upgrade));
        let free = workers.into_iter().find(|worker| {
            std::ptr::eq(worker.context.uct(), context.uct())
                && !worker.origin.is_inherited()
                && !worker.is_reserved.swap(true, Acquire)
        });
        if let Some(worker) = free {
            return Ok(Reservation(worker));
        }
        // A worker at its limit of unexpected bytes would stall all communicators, so each has credits instead.
        let core = Core::new(context, &WorkerOptions::new().unbounded(true))?;
        let signaller = core.signaller();
        let worker = Arc::new(Self {
            context: context.clone(),
            address: core.address().clone(),
            has_adapter: context.resources().iter().any(|resource| resource.transport == "rc"),
            shared: Arc::new(Shared {
                state: Mutex::new(State::new(core)),
                new_work: SegQueue::new(),
            }),
            exclusions: StreamExclusions::default(),
            thread: ProgressThread::new(move || signaller.signal()),
            slab: Mutex::default(),
            is_reserved: AtomicBool::new(true),
            has_warned: AtomicBool::new(false),
            origin: Origin::here(),
        });
        let mut workers = lock(&WORKERS);
        workers.retain(|worker| worker.strong_count() > 0);
        workers.push(Arc::downgrade(&worker));
        Ok(Reservation(worker))
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    /// Whether an adapter may be reading or writing the buffers of its messages.
    pub(crate) fn has_adapter(&self) -> bool {
        self.has_adapter
    }

    /// True the first time, so that 500 communicators do not log the same warning.
    pub(crate) fn is_first_warning(&self) -> bool {
        !self.has_warned.swap(true, Relaxed)
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_> {
        let mut state = self.shared.lock();
        state.uses = state.uses.wrapping_add(1);
        state
    }

    /// Makes a place for a communicator.
    pub(crate) fn add_client(self: &Arc<Self>) -> Client {
        let id = self.lock().add_client();
        self.request_progress();
        Client { worker: self.clone(), id }
    }

    /// Shared memory, and the offset of `len` zeros in it. All calls must pass the same length.
    ///
    /// A block is never given out twice, since a slow neighbour may still be reading it.
    pub(crate) fn allocate_block(&self, len: usize) -> Result<(Arc<Region>, usize)> {
        let (newest, used) = &mut *lock(&self.slab);
        let slab = match newest.upgrade().filter(|_| *used < BLOCKS_PER_SLAB) {
            Some(slab) => slab,
            None => {
                let slab = Arc::new(allocate(&self.context, BLOCKS_PER_SLAB * len)?);
                (*newest, *used) = (Arc::downgrade(&slab), 0);
                slab
            }
        };
        *used += 1;
        Ok((slab, (*used - 1) * len))
    }

    /// Starts the progress thread, unless it is running.
    pub(crate) fn start_thread(&self) -> Result<()> {
        self.thread.start("rucx-ucc", || Scheduler::new(self.shared.clone()))
    }

    /// Wakes the progress thread, which must have been started, and hands it any new `work`.
    pub(crate) fn schedule(&self, work: Option<Weak<dyn Scheduled>>, urgency: Urgency) {
        work.into_iter().for_each(|work| self.shared.new_work.push(work));
        self.thread.wake(urgency);
    }

    /// Has the progress thread drive the worker, if peers may need an answer while no thread calls.
    pub(crate) fn request_progress(&self) {
        if !self.lock().needs_background_progress() {
            return;
        }
        match self.start_thread() {
            Ok(()) => self.thread.wake(Urgency::Now),
            Err(error) => {
                rucx_ucs::log!(warn, %error, "other ranks may be late to learn that this one has left");
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            std::mem::forget(self.shared.clone());
        }
    }
}

impl Shared {
    #[inline]
    fn lock(&self) -> Guard<'_> {
        Guard(self.state.lock().unwrap_or_else(|poisoned| {
            self.state.clear_poison();
            let mut state = poisoned.into_inner();
            state.fail_clients(&panicked());
            state
        }))
    }
}

impl Deref for Reservation {
    type Target = Arc<Worker>;

    fn deref(&self) -> &Arc<Worker> {
        &self.0
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.is_reserved.store(false, Release);
    }
}

impl Client {
    #[inline]
    pub(crate) fn worker(&self) -> &Arc<Worker> {
        &self.worker
    }

    #[inline]
    pub(crate) fn id(&self) -> CommunicatorId {
        self.id
    }

    /// Sets what shrinks are told once this client has left.
    pub(crate) fn keep_answer(&self, answer: Vec<u8>) -> KeptAnswer {
        self.worker.lock().answers.insert(self.id, answer.into());
        KeptAnswer { worker: self.worker.clone(), id: self.id }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if !self.worker.origin.is_inherited() {
            self.worker.lock().leave(self.id);
            self.worker.request_progress();
        }
    }
}

impl Drop for KeptAnswer {
    fn drop(&mut self) {
        if !self.worker.origin.is_inherited() {
            self.worker.lock().answers.remove(&self.id);
        }
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.core.take_activity() {
            self.core.wake_sleepers();
        }
    }
}

/// Memory that the ranks of this host can map. It is not pinned, since no adapter touches it.
pub(crate) fn allocate(context: &Context, len: usize) -> Result<Region> {
    Ok(context.uct().expose(context.uct().allocate(len)?, Access::ALL)?)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
