//! The engine behind its lock, as any thread may use it: issuing, waiting, failing and ending.

mod driving;
mod on_stream;

use std::any::Any;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use rucx_ucs::fork::Origin;
use rucx_ucs::progress::{ProgressLock, SharedProgress, Urgency};
use rucx_ucs::{Deadline, Error, Result, Status, WaitStep, Waiter};

pub(crate) use self::driving::failing_on_panic;
use super::{
    Engine, Handle, Resources, TaggedMessage, TaggedState, Task, Tombstone, Watchers, Withdrawal,
};
use crate::call::Collective;
use crate::device::{Launcher, StreamExclusion};
use crate::error::{aborted, invalid_usage, timeout};
use crate::local::PointToPoint;
use crate::memory::is_on_host;
use crate::worker::Worker;

/// The sleep between polls of a condition that has no doorbell and is not urgent.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// With this many operations unfinished, no request is started.
const MAX_UNFINISHED: u64 = 1 << 16;

/// The tasks of one ticket, or else one tagged message.
pub(crate) trait Tasks: AsRef<[Task]> + IntoIterator<Item = Task> {}

impl<T: AsRef<[Task]> + IntoIterator<Item = Task>> Tasks for T {}

pub(crate) struct Sequencer {
    state: ProgressLock<State>,
    // The engine's two results, for threads that do not hold the lock.
    succeeded: AtomicU64,
    failure: OnceLock<Error>,
    rank: usize,
    origin: Origin,
    /// For the progress thread.
    this: Weak<Self>,
    /// It comes before `state` in the lock order.
    launcher: Mutex<Launcher>,
}

pub(crate) struct State {
    /// `None` once the communicator has been destroyed.
    engine: Option<Engine>,
    phase: Phase,
    /// A request has been started, so the worker has a progress thread.
    has_requests: bool,
    /// The progress thread has the sequencer on its list.
    is_scheduled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Active,
    Suspended,
    Finalized,
}

impl Phase {
    /// The phase after a ticket that begins with `first`, if it may be issued.
    #[inline]
    fn after(self, first: Option<Collective>) -> Result<Self> {
        match (self, first) {
            (Self::Active, Some(Collective::Resume)) => {
                Err(invalid_usage("the communicator is not suspended"))
            }
            (Self::Active, Some(Collective::Suspend)) => Ok(Self::Suspended),
            (Self::Active, _) | (Self::Suspended, Some(Collective::Resume)) => Ok(Self::Active),
            (Self::Suspended, _) => {
                Err(invalid_usage("the communicator is suspended; resume it first"))
            }
            (Self::Finalized, _) => Err(ended()),
        }
    }
}

type Guard<'a> = MutexGuard<'a, State>;

impl Sequencer {
    /// Issues the [`WIRE_UP`] of the ranks with these addresses.
    pub(crate) fn new(
        resources: Resources,
        rank: usize,
        addresses: &[Vec<u8>],
    ) -> Result<Arc<Self>> {
        let state = State {
            engine: Some(Engine::new(resources, rank, addresses)?),
            phase: Phase::Active,
            has_requests: false,
            is_scheduled: false,
        };
        Ok(Arc::new_cyclic(|this| Self {
            state: ProgressLock::new(state),
            succeeded: AtomicU64::new(0),
            failure: OnceLock::new(),
            rank,
            origin: Origin::here(),
            this: this.clone(),
            launcher: Mutex::default(),
        }))
    }

    /// Issues `tasks` as one group and waits for it. Their memory is free on return.
    #[inline]
    pub(crate) fn run(&self, tasks: impl Tasks, deadline: Deadline) -> Result<()> {
        failing_on_panic([self], || {
            let mut state = self.lock();
            let handle = self.submit(&mut state, tasks)?;
            self.finish(state, &handle, deadline)
        })
    }

    /// Issues `tasks` as one group. Their memory must stay valid until the handle has an outcome.
    ///
    /// This thread drives them until `test_until`, if given. The progress thread does the rest.
    #[inline]
    pub(crate) fn start(&self, tasks: impl Tasks, test_until: Option<Deadline>) -> Result<Handle> {
        failing_on_panic([self], || {
            let mut state = self.lock();
            let engine = state.engine.as_ref().ok_or_else(ended)?;
            if engine.has_work() && engine.unfinished() >= MAX_UNFINISHED {
                let cause = format!("{MAX_UNFINISHED} requests are unfinished; wait for one first");
                return Err(Error::new(Status::NoResource, cause));
            }
            if !state.has_requests {
                engine.worker().start_thread()?;
                state.has_requests = true;
            }
            let handle = self.submit(&mut state, tasks)?;
            if let Some(deadline) = test_until {
                self.unlock_and_call_back(self.drive(state, &handle, deadline));
            } else {
                state.engine.as_mut().map(Engine::poll);
                self.unlock(state);
            }
            Ok(handle)
        })
    }

    #[inline]
    pub(crate) fn outcome(&self, handle: &Handle) -> Option<Result<()>> {
        // In this order, because the last success is published before the failure.
        let failure = self.failure.get();
        let own = match handle {
            Handle::Ticket(ticket) => (self.succeeded.load(Acquire) >= *ticket).then_some(Ok(())),
            Handle::Tagged(state) => state.outcome().cloned(),
        };
        own.or_else(|| failure.cloned().map(Err))
    }

    /// Waits for an operation. At the deadline the sequencer fails.
    pub(crate) fn wait(&self, handle: &Handle, deadline: Deadline) -> Result<()> {
        self.outcome(handle).unwrap_or_else(|| {
            failing_on_panic([self], || self.finish(self.lock(), handle, deadline))
        })
    }

    /// Waits for an operation, and says whether it has ended. It goes on if not.
    pub(crate) fn test_until(&self, handle: &Handle, deadline: Deadline) -> bool {
        if self.outcome(handle).is_none() {
            failing_on_panic([self], || {
                self.unlock_and_call_back(self.drive(self.lock(), handle, deadline))
            });
        }
        self.outcome(handle).is_some()
    }

    /// Progresses the worker once. An error is the sequencer's failure, or else [`Status::InProgress`].
    pub(crate) fn check(&self) -> Result<()> {
        let mut state = self.lock();
        let has_work = state.engine.as_mut().is_some_and(|engine| {
            engine.progress();
            engine.has_work()
        });
        self.unlock(state);
        match self.failure.get() {
            Some(failure) => Err(failure.clone()),
            None if has_work => Err(Status::InProgress.into()),
            None => Ok(()),
        }
    }

    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Keeps `watchers` until the operation has ended.
    pub(crate) fn watch(&self, handle: &Handle, watchers: Watchers) {
        if self.origin.is_inherited() {
            return;
        }
        let mut state = self.lock();
        let Some(engine) = state.engine.as_mut().filter(|engine| engine.is_running(handle)) else {
            self.unlock(state);
            return watchers.release();
        };
        let has_callback = !watchers.callbacks.is_empty();
        engine.watch(handle, watchers);
        if has_callback && !self.state.has_leader() {
            self.schedule(&mut state, Urgency::Now);
        }
        self.unlock(state);
    }

    /// Takes back an operation that is only `receive`, so that its message stays first in line.
    pub(crate) fn requeue(
        &self,
        handle: &Handle,
        mut receive: Withdrawal,
        mut owner: Box<dyn Any + Send>,
    ) {
        if self.origin.is_inherited() {
            return;
        }
        // Declared before the guard, so that it is freed after unlocking.
        let _device_buffer;
        let mut state = self.lock();
        if !is_on_host(receive.buffer())
            && let Some(engine) = state.engine.as_ref().filter(|it| !it.is_running(handle))
            && self.outcome(handle).is_none_or(|outcome| outcome.is_ok())
        {
            // Not under the lock: a CUDA stream may have a ticket by now, and the driver may wait for it.
            let context = engine.local.context.clone();
            self.unlock(state);
            _device_buffer = receive.move_to_host(&context, &mut owner).map_err(|it| self.fail(it));
            state = self.lock();
        }
        match (&mut state.engine, handle, receive) {
            (None, ..) => {}
            (Some(engine), Handle::Ticket(ticket), Withdrawal::Untagged(receive)) => {
                engine.requeue(*ticket, receive, owner)
            }
            (Some(engine), Handle::Tagged(receive), Withdrawal::Tagged(buffer)) => {
                engine.requeue_tagged(receive, buffer, owner);
            }
            _ => unreachable!("the handle is that of the receive"),
        }
        self.unlock(state);
    }

    /// Cancels a tagged receive, and says whether it could: no message had matched.
    pub(crate) fn cancel(&self, receive: &Arc<TaggedState>) -> bool {
        let mut state = self.lock();
        let is_canceled = state.engine.as_mut().is_some_and(|engine| engine.cancel_tagged(receive));
        self.unlock(state);
        is_canceled
    }

    /// Fails the sequencer unless it has failed already, and returns its failure.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let mut state = self.lock();
        if let Some(engine) = &mut state.engine {
            engine.fail(error.clone());
        }
        self.unlock(state);
        self.failure.get().cloned().unwrap_or(error)
    }

    /// The worker, for the communicators that are made from this one.
    pub(crate) fn worker(&self) -> Result<Arc<Worker>> {
        self.lock().engine.as_ref().map(Engine::worker).ok_or_else(ended)
    }

    /// The ranks that share memory with this one, itself included.
    pub(crate) fn neighbours(&self) -> Vec<usize> {
        let ranks = |engine: &Engine| {
            engine.local.members.borrow().iter().map(|member| member.rank).collect()
        };
        self.lock().engine.as_ref().map(ranks).unwrap_or_default()
    }

    /// How many collectives this rank has issued, and how many of them it has finished.
    pub(crate) fn collective_counts(&self) -> (u64, u64) {
        let counts = |engine: &Engine| (engine.collectives_issued, engine.local.control.finished());
        self.lock().engine.as_ref().map(counts).unwrap_or_default()
    }

    /// Calls `attempt` until it has an answer, or `None` at the deadline. It may outlast a failure.
    pub(crate) fn poll_for<T>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut PointToPoint) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.poll_until(deadline, |engine| {
            engine.progress();
            attempt(&mut engine.local.p2p()).transpose()
        })?
        .transpose()
    }

    /// Takes no more tasks, and waits for those issued, and for the ranks that read from this one.
    pub(crate) fn finalize(&self, deadline: Deadline) -> Result<()> {
        let (deadline, mut state) = (deadline.start(), self.lock());
        state.phase = Phase::Finalized;
        let last = state.engine.as_ref().map_or(0, |engine| engine.issued);
        let tagged = state.engine.as_ref().map(Engine::pending_tagged).unwrap_or_default();
        self.finish(state, &Handle::Ticket(last), deadline)?;
        for state in tagged {
            // A message's own error goes to its request. The sequencer's is returned below.
            let _ = self.wait(&Handle::Tagged(state), deadline);
        }
        let mut stragglers = Vec::new();
        let settled = self.poll_until(deadline, |engine| {
            stragglers = engine.stragglers();
            if !stragglers.is_empty() {
                engine.progress();
            }
            (stragglers.is_empty() || engine.protocols.is_none()).then_some(())
        })?;
        settled.ok_or_else(|| timeout(&stragglers))?;
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Aborts what is still running, leaves the communicator, and frees all that `tombstone` does not keep.
    pub(crate) fn close(self: &Arc<Self>, linger: Deadline, tombstone: Option<Arc<Tombstone>>) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.clone());
        }
        let mut state = self.lock();
        if let Some(engine) = &mut state.engine {
            // No other rank knows of a receive that has matched nothing, so that needs no abort.
            if engine.succeeded == engine.issued {
                engine.cancel_all_tagged();
            }
            if engine.has_work() {
                engine.fail(aborted(self.rank));
            }
        }
        let was_finalized = state.phase == Phase::Finalized;
        self.unlock_and_call_back(state);
        if !was_finalized
            && self.failure.get().is_none()
            && let Err(error) = self.finalize(linger)
        {
            rucx_ucs::log!(debug, %error, "leaving a communicator");
        }
        let mut state = self.lock();
        // A leader that has been woken must get out of its sleep while the worker still exists.
        while self.state.has_leader() {
            drop(state);
            thread::yield_now();
            state = self.lock();
        }
        let mut engine = state.engine.take();
        drop(state);
        if let Some(engine) = &mut engine {
            std::mem::take(&mut engine.due).release();
        }
        if let Some((engine, tombstone)) = engine.as_ref().zip(tombstone.as_ref()) {
            tombstone.take_over(engine.local.p2p().client());
        }
        // A request may keep `self` for long, and the job buffer can serve another communicator.
        drop(engine);
        drop(self.launcher.lock().map(|mut launcher| std::mem::take(&mut *launcher)));
    }

    #[inline]
    fn submit(&self, state: &mut State, tasks: impl Tasks) -> Result<Handle> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let first = match tasks.as_ref().first() {
            Some(Task::Collective(call, _)) => Some(call.signature.collective),
            _ => None,
        };
        let phase = state.phase.after(first)?;
        let engine = state.engine.as_mut().ok_or_else(ended)?;
        if let [Task::Tagged(_)] = tasks.as_ref() {
            return submit_tagged(engine, tasks);
        }
        if tasks.as_ref().iter().any(Task::is_on_device) {
            engine.off_stream = Some((engine.issued + 1, exclude_streams(engine)?));
        }
        state.phase = phase;
        Ok(Handle::Ticket(engine.submit(tasks)))
    }

    #[inline]
    fn finish(&self, state: Guard<'_>, handle: &Handle, deadline: Deadline) -> Result<()> {
        let mut state = self.drive(state, handle, deadline);
        if let Some(engine) = state.engine.as_mut().filter(|engine| engine.is_running(handle)) {
            engine.time_out(handle);
        }
        self.unlock_and_call_back(state);
        self.outcome(handle).expect("the operation has ended, or the sequencer has failed")
    }

    fn poll_until<T>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut waiter = Waiter::new(deadline);
        loop {
            let mut state = self.lock();
            let answer = attempt(state.engine.as_mut().ok_or_else(ended)?);
            self.unlock(state);
            if answer.is_some() {
                return Ok(answer);
            }
            match waiter.step(false) {
                WaitStep::Poll => {}
                WaitStep::Sleep => thread::sleep(POLL_INTERVAL),
                WaitStep::TimedOut => return Ok(None),
            }
        }
    }
}

/// Begins the one tagged message in `tasks`, which needs no ticket.
#[inline(never)]
fn submit_tagged(engine: &mut Engine, tasks: impl Tasks) -> Result<Handle> {
    let exclusion =
        tasks.as_ref()[0].is_on_device().then(|| exclude_streams(engine)).transpose()?;
    let Some(Task::Tagged(message)) = tasks.into_iter().next() else { unreachable!() };
    let handle = Handle::Tagged(message.state.clone());
    engine.begin_tagged(TaggedMessage { exclusion, ..*message });
    Ok(handle)
}

#[inline(never)]
fn exclude_streams(engine: &Engine) -> Result<StreamExclusion> {
    engine.worker().exclusions.off_stream()
}

#[cold]
fn ended() -> Error {
    invalid_usage("the communicator has been finalized")
}
