//! The engine behind its lock, as any thread may use it: issuing, waiting, failing and ending.

mod driving;
mod ordering;

use std::any::Any;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use rucx_ucs::fork::Origin;
use rucx_ucs::{Deadline, Error, Result, Status, WaitStep, Waiter};

use self::driving::Turns;
pub(crate) use self::driving::failing_on_panic;
use super::{Engine, Resources, Tombstone};
use crate::call::{Collective, Message, Task};
use crate::device::Launcher;
use crate::error::{aborted, invalid_usage, timeout};
use crate::local::Fabric;
use crate::worker::Worker;

/// The place of a task, or of a group, in the order of issue. The first is 1.
pub(crate) type Ticket = u64;

/// The first ticket, in which the ranks meet.
pub(crate) const MEETING: Ticket = 1;

/// How often to look again at something that rings no doorbell, and is never urgent.
const NAP: Duration = Duration::from_micros(200);

/// With this many tickets unfinished, no request is started.
const MAX_UNFINISHED: u64 = 1 << 16;

/// The tasks of one ticket.
pub(crate) trait Tasks: AsRef<[Task]> + IntoIterator<Item = Task> {}

impl<T: AsRef<[Task]> + IntoIterator<Item = Task>> Tasks for T {}

pub(crate) struct Sequencer {
    state: Mutex<State>,
    turns: Turns,
    // The engine's two results, for threads that do not hold the lock.
    succeeded: AtomicU64,
    failure: OnceLock<Error>,
    rank: usize,
    origin: Origin,
    /// For the progress thread.
    this: Weak<Self>,
    /// It is locked before the state.
    launcher: Mutex<Launcher>,
}

struct State {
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

type Guard<'a> = MutexGuard<'a, State>;

impl Sequencer {
    /// Issues the [`MEETING`] of the ranks with these addresses.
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
            state: Mutex::new(state),
            turns: Turns::default(),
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
            let ticket = self.submit(&mut state, tasks)?;
            self.finish(state, ticket, deadline)
        })
    }

    /// Issues `tasks` as one group. Their memory must stay valid until the ticket has an outcome.
    pub(crate) fn start(&self, tasks: impl Tasks) -> Result<Ticket> {
        failing_on_panic([self], || {
            let mut state = self.lock();
            let engine = state.engine.as_ref().ok_or_else(ended)?;
            if engine.has_work() && engine.issued - engine.succeeded >= MAX_UNFINISHED {
                let cause = format!("{MAX_UNFINISHED} requests are unfinished; wait for one first");
                return Err(Error::new(Status::NoResource, cause));
            }
            if !state.has_requests {
                engine.worker().start_thread()?;
                state.has_requests = true;
            }
            let ticket = self.submit(&mut state, tasks)?;
            state.engine.as_mut().map(Engine::poll);
            self.unlock(state);
            Ok(ticket)
        })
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

    /// Waits for `ticket`. At the deadline the sequencer fails.
    pub(crate) fn wait(&self, ticket: Ticket, deadline: Deadline) -> Result<()> {
        self.outcome(ticket).unwrap_or_else(|| {
            failing_on_panic([self], || self.finish(self.lock(), ticket, deadline))
        })
    }

    /// Waits for `ticket`, and says whether it has ended. It goes on if not.
    pub(crate) fn test_until(&self, ticket: Ticket, deadline: Deadline) -> bool {
        if self.outcome(ticket).is_none() {
            failing_on_panic([self], || {
                self.unlock(self.see_through(self.lock(), ticket, deadline))
            });
        }
        self.outcome(ticket).is_some()
    }

    /// Looks for news. An error is the sequencer's failure, or else [`Status::InProgress`].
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
        if self.origin.is_inherited() {
            return;
        }
        let mut state = self.lock();
        if let Some(engine) = &mut state.engine {
            engine.orphans.insert(ticket, buffers);
        }
        self.unlock(state);
    }

    /// Takes back a ticket whose only task is `receive`, so that its message stays first in line.
    pub(crate) fn requeue(
        &self,
        ticket: Ticket,
        receive: Message<'static>,
        owner: Box<dyn Any + Send>,
    ) {
        if self.origin.is_inherited() {
            return;
        }
        let mut state = self.lock();
        if let Some(engine) = &mut state.engine {
            engine.requeue(ticket, receive, owner);
        }
        self.unlock(state);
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
    pub(crate) fn ask<T>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Fabric) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.nap_until(deadline, |engine| {
            engine.progress();
            attempt(&mut engine.local.fabric()).transpose()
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

    /// Aborts what is still running, says goodbye, and frees all that `tombstone` does not keep.
    pub(crate) fn close(self: &Arc<Self>, linger: Deadline, tombstone: Option<Arc<Tombstone>>) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.clone());
        }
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
            rucx_ucs::log!(debug, %error, "leaving a communicator");
        }
        let mut state = self.lock();
        // A driver that has been woken must get out of its sleep while the worker still exists.
        while self.turns.has_driver() {
            drop(state);
            thread::yield_now();
            state = self.lock();
        }
        let engine = state.engine.take();
        drop(state);
        if let Some((engine, tombstone)) = engine.as_ref().zip(tombstone.as_ref()) {
            tombstone.take_over(engine.local.fabric().member());
        }
        // A request may keep `self` for long, and the mailbox can serve another communicator.
        drop(engine);
        drop(self.launcher.lock().map(|mut launcher| std::mem::take(&mut *launcher)));
    }

    #[inline]
    fn submit(&self, state: &mut State, tasks: impl Tasks) -> Result<Ticket> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let first = match tasks.as_ref().first() {
            Some(Task::Collective(call, _)) => Some(call.signature.collective),
            _ => None,
        };
        let phase = match (state.phase, first) {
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
        let engine = state.engine.as_mut().ok_or_else(ended)?;
        if tasks.as_ref().iter().any(|task| task.device_buffers().next().is_some()) {
            engine.off_stream = Some((engine.issued + 1, engine.worker().claims.off_stream()?));
        }
        state.phase = phase;
        Ok(engine.submit(tasks))
    }

    #[inline]
    fn finish(&self, state: Guard<'_>, ticket: Ticket, deadline: Deadline) -> Result<()> {
        let mut state = self.see_through(state, ticket, deadline);
        if let Some(engine) =
            state.engine.as_mut().filter(|engine| engine.has_work() && engine.succeeded < ticket)
        {
            engine.time_out(ticket);
        }
        self.unlock(state);
        self.outcome(ticket).expect("the ticket has succeeded, or the sequencer has failed")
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
}

fn ended() -> Error {
    invalid_usage("the communicator has been finalized")
}
