//! Blocking calls on state that threads share: the first to wait polls it, and the others follow.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use super::leadership::Leadership;
use super::{ProgressThread, Sleep, Urgency};
use crate::{Deadline, Result, WaitStep, Waiter};

/// How often a polling thread yields the CPU to those that wait for the lock, before it polls again.
const MAX_YIELDS: u32 = 64;

/// The lock of a [`SharedProgress`], with the threads that wait on it.
#[derive(Debug)]
pub struct ProgressLock<S> {
    state: Mutex<S>,
    leadership: Leadership,
    /// The threads that are waiting for `state`.
    contenders: AtomicUsize,
}

impl<S> ProgressLock<S> {
    /// Puts `state` behind the lock.
    pub fn new(state: S) -> Self {
        Self { state: state.into(), leadership: Leadership::default(), contenders: 0.into() }
    }

    /// Whether a caller is polling the state, or asleep on its worker. It changes only under the lock.
    #[inline]
    pub fn has_leader(&self) -> bool {
        self.leadership.has_leader()
    }

    /// Makes the followers look at the state again. Call it under the lock.
    #[inline]
    pub fn wake_followers(&self) {
        if self.leadership.has_followers() {
            self.leadership.wake_followers();
        }
    }

    /// The mutex is not fair, so a thread that takes it straight back would starve the others.
    pub fn yield_to_contenders(&self) {
        let is_contended = |_: &u32| self.contenders.load(Relaxed) != 0;
        (0..MAX_YIELDS).take_while(is_contended).for_each(|_| std::thread::yield_now());
    }
}

/// Resigns when it is dropped, also in a panic.
struct Leader<'a, S>(&'a ProgressLock<S>);

impl<S> Drop for Leader<'_, S> {
    #[inline]
    fn drop(&mut self) {
        self.0.leadership.set_leader(false);
        self.0.wake_followers();
    }
}

/// What a leader does once it has been idle for long enough to sleep.
#[derive(Debug)]
pub enum Idle<'a> {
    /// There is work after all.
    Poll,
    /// It sleeps on the worker, at most until the state's next timer, and stays the leader.
    Sleep(Sleep, Deadline),
    /// It resigns, and follows this thread for the rest of its wait. That must be another thread.
    HandOver(&'a ProgressThread),
}

/// State that makes progress only when a thread polls it. A wait that meets no other thread costs
/// one lock, however often it polls.
pub trait SharedProgress {
    /// What the lock guards.
    type State;

    /// The lock.
    fn progress_lock(&self) -> &ProgressLock<Self::State>;

    /// Does what can be done without waiting, and says whether anything happened.
    fn poll(&self, state: &mut Self::State) -> bool;

    /// Decides how an idle leader waits.
    fn idle(&self, state: &mut Self::State) -> Idle<'_>;

    /// Follows an [`Idle::Sleep`].
    fn end_sleep(&self, _state: &mut Self::State, _slept: Result<()>) {}

    /// Wakes a thread that sleeps on the worker, since another is about to change the state.
    fn interrupt_sleep(&self, _state: &mut Self::State) {}

    /// A thread has panicked under the lock.
    fn recover(&self, _state: &mut Self::State) {}

    /// Takes the lock, from the leader if there is one.
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Self::State> {
        let mut state = self.lock_quietly();
        self.interrupt_sleep(&mut state);
        state
    }

    /// Like [`lock`](Self::lock), for the threads that poll. It interrupts no sleep.
    #[inline]
    fn lock_quietly(&self) -> MutexGuard<'_, Self::State> {
        match self.progress_lock().state.try_lock() {
            Ok(state) => state,
            Err(error) => lock_slowly(self, error),
        }
    }

    /// Returns once `is_done` holds, or the deadline has passed. The leader asks after each poll,
    /// and a follower whenever it is woken.
    #[inline]
    fn wait_locked<'a>(
        &'a self,
        mut state: MutexGuard<'a, Self::State>,
        mut deadline: Deadline,
        mut is_done: impl FnMut(&mut Self::State) -> bool,
    ) -> MutexGuard<'a, Self::State> {
        let lock = self.progress_lock();
        while lock.has_leader() {
            deadline = deadline.start();
            if is_done(&mut state) || deadline.has_passed() {
                return state;
            }
            state = follow(self, state, deadline);
        }
        lock.leadership.set_leader(true);
        let (leader, mut waiter) = (Leader(lock), Waiter::new(deadline));
        let thread = loop {
            let active = self.poll(&mut state);
            if is_done(&mut state) {
                return state;
            }
            match waiter.step(active) {
                WaitStep::Poll if lock.contenders.load(Relaxed) == 0 => {}
                WaitStep::Poll => state = yield_lock(self, state),
                WaitStep::TimedOut => return state,
                WaitStep::Sleep => match self.idle(&mut state) {
                    Idle::Poll => {}
                    Idle::Sleep(sleep, timer) => {
                        drop(state);
                        let slept = sleep.until(earlier(timer, waiter.deadline()));
                        state = self.lock_quietly();
                        self.end_sleep(&mut state, slept);
                    }
                    Idle::HandOver(thread) => break thread,
                },
            }
        };
        drop(leader);
        thread.wake(Urgency::Now);
        loop {
            state = follow(self, state, waiter.deadline());
            if is_done(&mut state) || waiter.deadline().has_passed() {
                return state;
            }
        }
    }
}

type Guard<'a, P> = MutexGuard<'a, <P as SharedProgress>::State>;

#[cold]
fn earlier(first: Deadline, second: Deadline) -> Deadline {
    let remaining = first.remaining().into_iter().chain(second.remaining());
    remaining.min().map_or(Deadline::NEVER, Deadline::from)
}

#[cold]
fn lock_slowly<'a, P: SharedProgress + ?Sized>(
    shared: &'a P,
    error: TryLockError<Guard<'a, P>>,
) -> Guard<'a, P> {
    // If the lock is poisoned, the error holds it.
    drop(error);
    let lock = shared.progress_lock();
    lock.contenders.fetch_add(1, Relaxed);
    let state = lock.state.lock();
    lock.contenders.fetch_sub(1, Relaxed);
    let is_poisoned = state.is_err();
    let mut state = state.unwrap_or_else(PoisonError::into_inner);
    if is_poisoned {
        shared.recover(&mut state);
    }
    state
}

#[cold]
fn follow<'a, P: SharedProgress + ?Sized>(
    shared: &'a P,
    state: Guard<'a, P>,
    deadline: Deadline,
) -> Guard<'a, P> {
    let leadership = &shared.progress_lock().leadership;
    let epoch = leadership.enlist();
    drop(state);
    leadership.follow(epoch, deadline);
    shared.lock()
}

#[cold]
fn yield_lock<'a, P: SharedProgress + ?Sized>(shared: &'a P, state: Guard<'a, P>) -> Guard<'a, P> {
    drop(state);
    shared.progress_lock().yield_to_contenders();
    shared.lock()
}
