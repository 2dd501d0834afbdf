//! Shares the engine between threads: one drives it, and the others wait or take its lock in between.
//!
//! A thread that waits drives the engine itself, or sleeps as a follower if another already does.
//! Once a request has been left running, the worker's progress thread drives whenever nobody else
//! does, so that it progresses as on a device's stream.

use std::mem::take;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Condvar, Mutex, PoisonError, TryLockError};
use std::thread;

use rucx_ucs::{Deadline, WaitStep, Waiter};

use super::{Guard, Handle, Sequencer, State};
use crate::engine::{Engine, Watchers};
use crate::error::panicked;
use crate::worker::{Background, Step, Urgency};

#[derive(Default)]
pub(super) struct WaitingThreads {
    /// A thread is driving the engine, or asleep on its worker.
    has_driver: AtomicBool,
    /// The threads that are waiting for the sequencer's lock.
    contenders: AtomicUsize,
    /// The threads that are waiting for the driver to finish their tickets, or to leave.
    followers: AtomicUsize,
    /// Followers have a lock of their own, since the driver holds the sequencer's.
    changed: (Mutex<()>, Condvar),
}

impl WaitingThreads {
    pub(super) fn has_driver(&self) -> bool {
        self.has_driver.load(Relaxed)
    }

    #[inline]
    fn has_followers(&self) -> bool {
        self.followers.load(Relaxed) != 0
    }

    #[inline]
    fn wake_followers(&self) {
        if self.has_followers() {
            self.notify();
        }
    }

    #[cold]
    fn notify(&self) {
        drop(self.changed.0.lock());
        self.changed.1.notify_all();
    }
}

/// Ends a thread's role as the driver, also in a panic.
struct Driver<'a>(&'a WaitingThreads);

impl Drop for Driver<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.has_driver.store(false, Relaxed);
        self.0.wake_followers();
    }
}

/// Runs `action`. If it panics, `sequencers` fail before the unwinding frees their tasks' memory.
#[inline]
pub(crate) fn failing_on_panic<'a, T>(
    sequencers: impl IntoIterator<Item = &'a Sequencer>,
    action: impl FnOnce() -> T,
) -> T {
    struct Armed<'a, I: Iterator<Item = &'a Sequencer>>(Option<I>);

    impl<'a, I: Iterator<Item = &'a Sequencer>> Drop for Armed<'a, I> {
        #[inline]
        fn drop(&mut self) {
            if let Some(sequencers) = self.0.take() {
                sequencers.for_each(|sequencer| drop(sequencer.fail(panicked())));
            }
        }
    }

    let mut armed = Armed(Some(sequencers.into_iter()));
    let output = action();
    armed.0 = None;
    output
}

impl Sequencer {
    /// Returns once the operation has ended, or the deadline has passed.
    #[inline]
    pub(super) fn wait_locked<'a>(
        &'a self,
        mut state: Guard<'a>,
        handle: &Handle,
        mut deadline: Deadline,
    ) -> Guard<'a> {
        while self.threads.has_driver() {
            deadline = deadline.start();
            if self.outcome(handle).is_some() || deadline.has_passed() {
                return state;
            }
            state = self.follow(state, handle, deadline);
        }
        self.drive(state, handle, deadline)
    }

    #[cold]
    fn follow<'a>(&'a self, state: Guard<'a>, handle: &Handle, deadline: Deadline) -> Guard<'a> {
        self.threads.followers.fetch_add(1, Relaxed);
        drop(state);
        let (lock, changed) = &self.threads.changed;
        let held = lock.lock().unwrap_or_else(PoisonError::into_inner);
        let goes_on = |_: &mut ()| self.threads.has_driver() && self.outcome(handle).is_none();
        match deadline.remaining() {
            Some(timeout) => drop(changed.wait_timeout_while(held, timeout, goes_on)),
            None => drop(changed.wait_while(held, goes_on)),
        }
        let state = self.lock();
        self.threads.followers.fetch_sub(1, Relaxed);
        state
    }

    /// Drives the engine until the operation has ended, or the deadline passes.
    #[inline]
    fn drive<'a>(&'a self, mut state: Guard<'a>, handle: &Handle, deadline: Deadline) -> Guard<'a> {
        let mut waiter = Waiter::new(deadline);
        self.threads.has_driver.store(true, Relaxed);
        let _driver = Driver(&self.threads);
        while let Some(engine) = &mut state.engine {
            let active = engine.poll();
            if !engine.is_running(handle) {
                break;
            }
            if self.publish(engine) && !engine.due.is_empty() {
                self.schedule(&mut state, Urgency::Now);
            }
            match waiter.step(active) {
                WaitStep::Poll if self.threads.contenders.load(Relaxed) == 0 => {}
                WaitStep::Poll => state = self.yield_lock(state),
                WaitStep::Sleep => state = self.sleep(state, waiter.deadline()),
                WaitStep::TimedOut => break,
            }
        }
        state
    }

    #[cold]
    fn yield_lock<'a>(&'a self, state: Guard<'a>) -> Guard<'a> {
        drop(state);
        // The mutex is not fair, so taking it straight back would starve the others.
        while self.threads.contenders.load(Relaxed) != 0 {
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
        let mut state = self.lock_quietly();
        if let Some(engine) = &mut state.engine {
            engine.end_sleep();
            slept.unwrap_or_else(|error| engine.fail(error));
            engine.progress();
        }
        state
    }

    /// Takes the lock from the driver, and wakes it if it sleeps, since anything may change now.
    #[inline]
    pub(super) fn lock(&self) -> Guard<'_> {
        let mut state = self.lock_quietly();
        if let Some(engine) = state.engine.as_mut().filter(|engine| engine.is_asleep) {
            engine.wake_sleeper();
        }
        state
    }

    #[inline]
    fn lock_quietly(&self) -> Guard<'_> {
        match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => recover(poisoned),
            Err(TryLockError::WouldBlock) => {
                self.threads.contenders.fetch_add(1, Relaxed);
                let state = self.state.lock();
                self.threads.contenders.fetch_sub(1, Relaxed);
                state.unwrap_or_else(recover)
            }
        }
    }

    /// Publishes the engine's results, and leaves what remains to the progress thread. That includes
    /// the callbacks, since the caller may hold other locks.
    #[inline]
    pub(super) fn unlock(&self, state: Guard<'_>) {
        self.unlock_and_release(state, |due| Watchers {
            buffers: take(&mut due.buffers),
            callbacks: Vec::new(),
        });
    }

    /// [`unlock`](Self::unlock), for a thread that can run the callbacks itself.
    #[inline]
    pub(super) fn unlock_and_call_back(&self, state: Guard<'_>) {
        self.unlock_and_release(state, take);
    }

    #[inline]
    fn unlock_and_release(&self, mut state: Guard<'_>, select: fn(&mut Watchers) -> Watchers) {
        let State { engine: Some(engine), has_requests, is_scheduled, .. } = &mut *state else {
            return;
        };
        self.publish(engine);
        if let Some(failure) = engine.failure() {
            engine.fail(failure.clone());
            self.failure.get_or_init(|| failure);
        }
        let released = (!engine.due.is_empty()).then(|| select(&mut engine.due));
        if !engine.due.is_empty() {
            self.schedule(&mut state, Urgency::Now);
        } else if engine.has_work() && !self.threads.has_driver() && *has_requests && !*is_scheduled
        {
            self.schedule(&mut state, Urgency::Soon);
        }
        drop(state);
        if let Some(released) = released {
            released.release();
        }
    }

    /// Has the progress thread look at this sequencer.
    pub(super) fn schedule(&self, state: &mut State, urgency: Urgency) {
        let Some(engine) = &state.engine else { return };
        let is_new = !std::mem::replace(&mut state.is_scheduled, true);
        engine.worker().schedule(is_new.then(|| self.this.clone() as _), urgency);
    }

    /// Tells other threads of the operations that have ended since the last call, and says if any has.
    #[inline]
    fn publish(&self, engine: &mut Engine) -> bool {
        let has_ended_any = take(&mut engine.tagged.has_ended_any)
            || self.succeeded.load(Relaxed) != engine.succeeded;
        if has_ended_any {
            self.succeeded.store(engine.succeeded, Release);
            self.threads.wake_followers();
        }
        has_ended_any
    }
}

/// The progress thread stops driving as soon as a thread waits, since that one drives for itself.
impl Background for Sequencer {
    fn advance(&self) -> Step {
        failing_on_panic([self], || {
            let (mut state, mut step) = (self.lock_quietly(), Step::TakenOver);
            if let Some(engine) = state.engine.as_mut().filter(|_| !self.threads.has_driver()) {
                engine.end_sleep();
                let (had_work, active) = (engine.has_work(), engine.catch_up());
                step = match (engine.has_work(), active) {
                    (true, true) => Step::Active,
                    (true, false) => Step::Waiting,
                    (false, _) if had_work => Step::Done,
                    (false, _) => Step::TakenOver,
                };
            }
            state.is_scheduled = matches!(step, Step::Active | Step::Waiting);
            self.unlock_and_call_back(state);
            step
        })
    }

    fn prepare_sleep(&self) -> bool {
        failing_on_panic([self], || {
            let mut state = self.lock_quietly();
            !self.threads.has_driver() && state.engine.as_mut().is_some_and(Engine::announce_sleep)
        })
    }
}

/// A thread has panicked inside the engine, which cannot be trusted to go on.
#[cold]
fn recover(poisoned: PoisonError<Guard<'_>>) -> Guard<'_> {
    let mut state = poisoned.into_inner();
    if let Some(engine) = &mut state.engine {
        engine.fail(panicked());
    }
    state
}
