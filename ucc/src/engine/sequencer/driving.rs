//! Drives the engine: from the threads that wait, and from the progress thread.
//!
//! Once a request has been left running, the worker's progress thread drives whenever no thread
//! waits, so that it progresses as on a device's stream.

use std::mem::take;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rucx_ucs::progress::{Idle, ProgressLock, SharedProgress, Urgency};
use rucx_ucs::{Deadline, Result};

use super::{Guard, Handle, Sequencer, State};
use crate::engine::{Engine, Watchers};
use crate::error::panicked;
use crate::worker::{Scheduled, Step};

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

impl SharedProgress for Sequencer {
    type State = State;

    #[inline]
    fn progress_lock(&self) -> &ProgressLock<State> {
        &self.state
    }

    #[inline]
    fn poll(&self, state: &mut State) -> bool {
        state.engine.as_mut().is_some_and(Engine::poll)
    }

    #[cold]
    fn idle(&self, state: &mut State) -> Idle<'_> {
        let sleep = state.engine.as_mut().and_then(Engine::prepare_sleep);
        sleep.map_or(Idle::Poll, |sleep| Idle::Sleep(sleep, Deadline::NEVER))
    }

    #[cold]
    fn end_sleep(&self, state: &mut State, slept: Result<()>) {
        if let Some(engine) = &mut state.engine {
            engine.end_sleep();
            slept.unwrap_or_else(|error| engine.fail(error));
            engine.progress();
        }
    }

    #[inline]
    fn interrupt_sleep(&self, state: &mut State) {
        if let Some(engine) = state.engine.as_mut().filter(|engine| engine.is_asleep) {
            engine.wake_sleeper();
        }
    }

    /// The engine cannot be trusted to go on.
    fn recover(&self, state: &mut State) {
        if let Some(engine) = &mut state.engine {
            engine.fail(panicked());
        }
    }
}

impl Sequencer {
    /// Returns once the operation has ended, or the deadline has passed.
    #[inline]
    pub(super) fn drive<'a>(
        &'a self,
        state: Guard<'a>,
        handle: &Handle,
        deadline: Deadline,
    ) -> Guard<'a> {
        self.wait_locked(state, deadline, |state| {
            let Some(engine) = state.engine.as_mut().filter(|it| it.is_running(handle)) else {
                return true;
            };
            if self.publish(engine) && !engine.due.is_empty() {
                self.schedule(state, Urgency::Now);
            }
            false
        })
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
        let Some(engine) = &mut state.engine else { return };
        self.publish(engine);
        if engine.has_work() || engine.has_failed() || !engine.due.is_empty() {
            self.unlock_with_work_left(state, select);
        }
    }

    #[inline(never)]
    fn unlock_with_work_left(&self, mut state: Guard<'_>, select: fn(&mut Watchers) -> Watchers) {
        let State { engine: Some(engine), has_requests, is_scheduled, .. } = &mut *state else {
            return;
        };
        if let Some(failure) = engine.failure() {
            engine.fail(failure.clone());
            self.failure.get_or_init(|| failure);
        }
        let released = (!engine.due.is_empty()).then(|| select(&mut engine.due));
        if !engine.due.is_empty() {
            self.schedule(&mut state, Urgency::Now);
        } else if engine.has_work() && !self.state.has_leader() && *has_requests && !*is_scheduled {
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
            self.state.wake_followers();
        }
        has_ended_any
    }
}

/// The progress thread stops driving as soon as a thread waits, since that one drives for itself.
impl Scheduled for Sequencer {
    fn advance(&self) -> Step {
        failing_on_panic([self], || {
            let (mut state, mut step) = (self.lock_quietly(), Step::TakenOver);
            if let Some(engine) = state.engine.as_mut().filter(|_| !self.state.has_leader()) {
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
            !self.state.has_leader() && state.engine.as_mut().is_some_and(Engine::announce_sleep)
        })
    }
}
