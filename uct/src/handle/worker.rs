//! The worker handle: progress, and the ways of waiting for it.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};

use rucx_ucs::mode::{Local, Mode, Shared};
use rucx_ucs::{Deadline, Error, Result, Status, WaitStep, Waiter};

use super::state::{State, Worker, thread_mark};
use crate::{Context, Core, Signaller};

impl Context {
    /// A worker for this thread.
    pub fn worker(&self) -> Result<Worker<Local>> {
        Worker::new(self)
    }

    /// A worker that threads can share.
    pub fn shared_worker(&self) -> Result<Worker<Shared>> {
        Worker::new(self)
    }
}

impl<M: Mode> Worker<M> {
    /// A worker in the thread mode `M`.
    pub fn new(context: &Context) -> Result<Self> {
        let core = Core::new(context)?;
        let wait_set = core.wait_set();
        let state = State {
            core,
            interfaces: Vec::new(),
            endpoints: Default::default(),
            requests: Default::default(),
            pending: Default::default(),
            retry: Default::default(),
            retrying: None,
            dispatcher: 0,
        };
        Ok(Self { state: M::share(state), wait_set })
    }

    /// The context that the worker was made on.
    pub fn context(&self) -> Context {
        self.lock().core.context().clone()
    }

    /// Makes progress until `condition` holds: spins briefly, yields, then sleeps until an event.
    ///
    /// The condition may read shared memory. A peer that writes to it must then
    /// [wake](crate::Endpoint::wake_peer) this worker, except after an atomic over shm.
    pub fn wait_until(
        &self,
        deadline: impl Into<Deadline>,
        mut condition: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut waiter = Waiter::new(deadline);
        while !condition() {
            let Some(count) = self.try_progress() else {
                return Err(Error::new(
                    Status::Busy,
                    "a handler cannot wait: it runs inside the progress that it would need",
                ));
            };
            match waiter.step(count > 0) {
                WaitStep::Poll => {}
                WaitStep::TimedOut if condition() => break,
                WaitStep::TimedOut => {
                    return Err(Error::new(
                        Status::TimedOut,
                        "the deadline passed while waiting on a worker",
                    ));
                }
                WaitStep::Sleep => {
                    let mut state = self.lock();
                    let sleep = if state.is_idle() { state.core.prepare_sleep()? } else { None };
                    drop(state);
                    match sleep {
                        Some(_) if condition() => break,
                        Some(sleep) => sleep.until(waiter.deadline())?,
                        None => std::thread::yield_now(),
                    }
                }
            }
        }
        Ok(())
    }

    /// Calls `operation`, and waits between calls, for as long as it fails with `NoResource`.
    #[inline(always)]
    pub fn retry<T>(
        &self,
        deadline: impl Into<Deadline>,
        mut operation: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        match operation() {
            Err(error) if error.is_no_resource() => self.retry_later(deadline.into(), operation),
            outcome => outcome,
        }
    }

    #[inline(never)]
    fn retry_later<T>(
        &self,
        deadline: Deadline,
        mut operation: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut outcome = Err(Status::NoResource.into());
        self.wait_until(deadline, || {
            outcome = operation();
            !outcome.as_ref().is_err_and(Error::is_no_resource)
        })?;
        outcome
    }

    /// Prepares the worker's [descriptor](AsFd) to become readable at the next event. Returns false
    /// if there is work already: call [`progress`](Self::progress), and try again.
    pub fn arm(&self) -> Result<bool> {
        let mut state = self.lock();
        Ok(state.is_idle() && state.core.arm()?)
    }

    /// A handle with which any thread wakes this worker.
    pub fn signaller(&self) -> Signaller {
        self.lock().core.signaller()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        M::same(&self.state, &other.state)
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> M::Guard<'_, State<M>> {
        M::lock(&self.state)
    }

    /// Whether this is a forked child's copy, whose handles leave the state alone when dropped.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        M::is_inherited(&self.state)
    }
}

impl<M: Mode> State<M> {
    fn is_idle(&self) -> bool {
        self.dispatcher == 0 && self.retry.is_empty()
    }

    #[inline]
    pub(super) fn is_dispatching_here(&self) -> bool {
        self.dispatcher == thread_mark::<M>()
    }
}

impl<M: Mode> AsFd for Worker<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wait_set.as_fd()
    }
}

impl<M: Mode> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let core = format!("{:?}", self.lock().core);
        write!(f, "Worker({core})")
    }
}
