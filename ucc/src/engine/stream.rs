//! The engine behind its lock: who drives it, who sleeps, and how another thread gets a word in.
//!
//! A thread that waits for a ticket drives the engine itself. Once a request has been left running,
//! a helper thread drives it whenever nobody else does, so it progresses as on a device's stream.

use std::any::Any;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rucx_ucs::{Deadline, Error, Result, Status, WaitStep, Waiter, spawn_without_signals};

use super::{Engine, Fabric, Seat};
use crate::ErrorClass;
use crate::call::{Collective, Task};
use crate::error::{aborted, invalid_usage, timeout};

/// The place of a task, or of a group, in the order of issue. The first is 1.
pub(crate) type Ticket = u64;

/// How often to look again at something that rings no doorbell, and is never urgent.
const NAP: Duration = Duration::from_micros(200);

pub(crate) struct Stream {
    state: Mutex<State>,
    /// Tells the helper that there may be work for it.
    unattended: Condvar,
    /// The threads that are waiting for the lock.
    contenders: AtomicUsize,
    // The engine's two results, for threads that do not hold the lock.
    succeeded: AtomicU64,
    failure: OnceLock<Error>,
    rank: usize,
}

struct State {
    /// `None` once the communicator has been destroyed.
    engine: Option<Engine>,
    phase: Phase,
    /// The threads that are driving the engine, or asleep on its worker.
    drivers: usize,
    helper: Option<JoinHandle<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Active,
    Suspended,
    Finalized,
}

type Guard<'a> = MutexGuard<'a, State>;

impl Stream {
    /// Meets the ranks with these cards.
    pub(crate) fn open(
        seat: Seat,
        rank: usize,
        cards: &[Vec<u8>],
        deadline: Deadline,
    ) -> Result<Arc<Self>> {
        let state = State {
            engine: Some(Engine::new(seat, rank, cards)?),
            phase: Phase::Active,
            drivers: 0,
            helper: None,
        };
        let stream = Arc::new(Self {
            state: Mutex::new(state),
            unattended: Condvar::new(),
            contenders: AtomicUsize::new(0),
            succeeded: AtomicU64::new(0),
            failure: OnceLock::new(),
            rank,
        });
        stream.wait(1, deadline)?;
        Ok(stream)
    }

    /// Issues `tasks` as one group and waits for it. Their memory is free on return.
    #[inline]
    pub(crate) fn run(
        &self,
        tasks: impl IntoIterator<Item = Task>,
        deadline: Deadline,
    ) -> Result<()> {
        let mut state = self.lock();
        let ticket = self.submit(&mut state, tasks)?;
        self.finish(state, ticket, deadline)
    }

    /// Issues `tasks` as one group. Their memory must stay valid until the ticket has an outcome.
    pub(crate) fn start(self: &Arc<Self>, tasks: impl IntoIterator<Item = Task>) -> Result<Ticket> {
        let mut state = self.lock();
        if state.helper.is_none() && state.engine.is_some() {
            let stream = self.clone();
            state.helper = Some(spawn_without_signals("rucx-ucc", move || stream.help())?);
        }
        let ticket = self.submit(&mut state, tasks)?;
        state.engine.as_mut().map(Engine::poll);
        self.unlock(state);
        Ok(ticket)
    }

    #[inline]
    pub(crate) fn outcome(&self, ticket: Ticket) -> Option<Result<()>> {
        // In this order, because the last success is published before the failure.
        let failure = self.failure.get();
        if self.succeeded.load(Acquire) >= ticket {
            Some(Ok(()))
        } else {
            failure.cloned().map(Err)
        }
    }

    /// Waits for `ticket`. At the deadline the stream fails.
    pub(crate) fn wait(&self, ticket: Ticket, deadline: Deadline) -> Result<()> {
        self.outcome(ticket).unwrap_or_else(|| self.finish(self.lock(), ticket, deadline))
    }

    /// Waits for `ticket`, and says whether it has ended. It goes on if not.
    pub(crate) fn test_until(&self, ticket: Ticket, deadline: Deadline) -> bool {
        if self.outcome(ticket).is_none() {
            self.unlock(self.drive(self.lock(), deadline, |engine, _| engine.succeeded >= ticket));
        }
        self.outcome(ticket).is_some()
    }

    /// Looks for news. An error is the stream's failure, or else [`Status::InProgress`].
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

    /// Keeps `buffers` until `ticket` has ended.
    pub(crate) fn adopt(&self, ticket: Ticket, buffers: Box<dyn Any + Send>) {
        let mut state = self.lock();
        if let Some(engine) = &mut state.engine {
            engine.orphans.push((ticket, buffers));
        }
        self.unlock(state);
    }

    /// Fails the stream unless it has failed already, and returns its failure.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let mut state = self.lock();
        if let Some(engine) = &mut state.engine {
            engine.fail(error.clone());
        }
        self.unlock(state);
        self.failure.get().cloned().unwrap_or(error)
    }

    /// The ranks that share memory with this one, itself included.
    pub(crate) fn neighbours(&self) -> Vec<usize> {
        let ranks = |engine: &Engine| {
            engine.desk.members.borrow().iter().map(|member| member.rank).collect()
        };
        self.lock().engine.as_ref().map(ranks).unwrap_or_default()
    }

    /// Calls `attempt` until it has an answer, or `None` at the deadline. It may outlast a failure.
    pub(crate) fn ask<T>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Fabric) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.nap_until(deadline, |engine| {
            engine.progress();
            attempt(&mut engine.desk.fabric()).transpose()
        })?
        .transpose()
    }

    /// Takes no more tasks, and waits for those issued, and for the ranks that read from this one.
    pub(crate) fn finalize(&self, deadline: Deadline) -> Result<()> {
        let (deadline, mut state) = (deadline.start(), self.lock());
        state.phase = Phase::Finalized;
        let last = state.engine.as_ref().map_or(0, |engine| engine.issued);
        self.finish(state, last, deadline)?;
        let mut stragglers = Vec::new();
        let settled = self.nap_until(deadline, |engine| {
            stragglers = engine.stragglers();
            if !stragglers.is_empty() {
                engine.progress();
            }
            (stragglers.is_empty() || engine.protocols.is_none()).then_some(())
        })?;
        settled.ok_or_else(|| timeout(&stragglers))?;
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Aborts what is still running, says goodbye, and frees everything.
    pub(crate) fn close(&self, linger: Deadline) {
        let mut state = self.lock();
        if let Some(engine) = state.engine.as_mut().filter(|engine| engine.has_work()) {
            engine.fail(aborted(self.rank));
        }
        let was_finalized = state.phase == Phase::Finalized;
        self.unlock(state);
        if !was_finalized
            && self.failure.get().is_none()
            && let Err(error) = self.finalize(linger)
        {
            tracing::debug!(%error, "leaving a communicator");
        }
        let mut state = self.lock();
        // A helper that has been woken must get out of its sleep while the worker still exists.
        while state.drivers > 0 {
            drop(state);
            thread::yield_now();
            state = self.lock();
        }
        let (engine, helper) = (state.engine.take(), state.helper.take());
        drop(state);
        self.unattended.notify_all();
        drop(engine);
        // The helper itself gets here if an abandoned buffer owned the communicator.
        if let Some(helper) = helper.filter(|helper| helper.thread().id() != thread::current().id())
        {
            let _ = helper.join();
        }
    }

    #[inline]
    fn submit(&self, state: &mut State, tasks: impl IntoIterator<Item = Task>) -> Result<Ticket> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let mut tasks = tasks.into_iter().peekable();
        let first = match tasks.peek() {
            Some(Task::Collective(call, _)) => Some(call.signature.collective),
            _ => None,
        };
        state.phase = match (state.phase, first) {
            (Phase::Finalized, _) => return Err(ended()),
            (Phase::Suspended, Some(Collective::Resume)) => Phase::Active,
            (Phase::Suspended, _) => {
                return Err(invalid_usage("the communicator is suspended; resume it first"));
            }
            (Phase::Active, Some(Collective::Resume)) => {
                return Err(invalid_usage("the communicator is not suspended"));
            }
            (Phase::Active, Some(Collective::Suspend)) => Phase::Suspended,
            (Phase::Active, _) => Phase::Active,
        };
        Ok(state.engine.as_mut().ok_or_else(ended)?.submit(tasks))
    }

    #[inline]
    fn finish(&self, state: Guard<'_>, ticket: Ticket, deadline: Deadline) -> Result<()> {
        let mut state = self.drive(state, deadline, |engine, _| engine.succeeded >= ticket);
        if let Some(engine) =
            state.engine.as_mut().filter(|engine| engine.has_work() && engine.succeeded < ticket)
        {
            engine.time_out(ticket);
        }
        self.unlock(state);
        self.outcome(ticket).expect("the ticket has succeeded, or the stream has failed")
    }

    /// Drives the engine until `is_done`, given it and the number of drivers, says so; or until it
    /// has no work, or the deadline passes.
    #[inline]
    fn drive<'a>(
        &'a self,
        mut state: Guard<'a>,
        deadline: Deadline,
        is_done: impl Fn(&Engine, usize) -> bool,
    ) -> Guard<'a> {
        let mut waiter = Waiter::new(deadline);
        state.drivers += 1;
        while let State { engine: Some(engine), drivers, .. } = &mut *state {
            let active = engine.poll();
            if !engine.has_work() || is_done(engine, *drivers) {
                break;
            }
            // For requests with earlier tickets, which other threads may be testing.
            self.succeeded.store(engine.succeeded, Release);
            match waiter.step(active) {
                WaitStep::Poll if self.contenders.load(Relaxed) == 0 => {}
                WaitStep::Poll => state = self.give_way(state),
                WaitStep::Sleep => state = self.sleep(state, waiter.deadline()),
                WaitStep::TimedOut => break,
            }
        }
        state.drivers -= 1;
        state
    }

    #[cold]
    fn give_way<'a>(&'a self, state: Guard<'a>) -> Guard<'a> {
        self.unlock(state);
        // The mutex is not fair, so taking it straight back would starve the others.
        while self.contenders.load(Relaxed) != 0 {
            thread::yield_now();
        }
        self.lock()
    }

    #[cold]
    fn sleep<'a>(&'a self, mut state: Guard<'a>, deadline: Deadline) -> Guard<'a> {
        let Some(sleep) = state.engine.as_mut().and_then(Engine::prepare_sleep) else {
            return state;
        };
        drop(state);
        let slept = sleep.until(deadline);
        let mut state = self.lock();
        if let Some(engine) = &mut state.engine {
            slept.unwrap_or_else(|error| engine.fail(error));
            engine.progress();
        }
        state
    }

    fn nap_until<T>(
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
                WaitStep::Sleep => thread::sleep(NAP),
                WaitStep::TimedOut => return Ok(None),
            }
        }
    }

    fn help(&self) {
        loop {
            let is_idle = |state: &mut State| {
                state.engine.as_ref().is_some_and(|engine| !engine.has_work() || state.drivers > 0)
            };
            let state = self
                .unattended
                .wait_while(self.lock(), is_idle)
                .unwrap_or_else(PoisonError::into_inner);
            let Some(before) = state.engine.as_ref().map(|engine| engine.succeeded) else { return };
            self.unlock(self.drive(state, Deadline::NEVER, |engine, drivers| {
                drivers > 1 || engine.succeeded > before
            }));
        }
    }

    /// Takes the lock from a driver, and wakes those that sleep, since anything may change now.
    #[inline]
    fn lock(&self) -> Guard<'_> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => Self::recover(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                self.contenders.fetch_add(1, Relaxed);
                let state = self.state.lock();
                self.contenders.fetch_sub(1, Relaxed);
                state.unwrap_or_else(|poisoned| Self::recover(poisoned.into_inner()))
            }
        };
        if let Some(engine) = &state.engine {
            engine.desk.fabric().core().wake_sleepers();
        }
        state
    }

    /// A thread has panicked inside the engine, whose tasks may name memory that is gone.
    #[cold]
    fn recover(mut state: Guard<'_>) -> Guard<'_> {
        if let Some(engine) = &mut state.engine {
            engine.fail(
                ErrorClass::Internal
                    .blame(&[], Error::new(Status::IoError, "a thread panicked inside rucx")),
            );
        }
        state
    }

    /// Publishes the engine's results, and leaves what remains to the helper.
    #[inline]
    fn unlock(&self, mut state: Guard<'_>) {
        let State { engine: Some(engine), drivers, .. } = &mut *state else { return };
        self.succeeded.store(engine.succeeded, Release);
        if let Some(failure) = engine.failure() {
            engine.fail(failure.clone());
            self.failure.get_or_init(|| failure);
        }
        if engine.has_work() && *drivers == 0 {
            self.unattended.notify_one();
        }
        if !engine.orphans.is_empty() {
            // Their destructors are the user's code, and run unlocked.
            let freed = engine.take_freed_orphans();
            drop(state);
            drop(freed);
        }
    }
}

fn ended() -> Error {
    invalid_usage("the communicator has been finalized")
}
