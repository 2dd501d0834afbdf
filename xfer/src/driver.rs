//! How threads share an engine's state.
//!
//! The progress thread drives the engine, except while a user's thread is in a blocking call. Then that
//! thread does, which saves two wake-ups per transfer and leaves a core to the peer. Once it has
//! polled long enough to sleep, the progress thread takes over again. A blocking call in a callback on
//! the progress thread has nobody to hand over to, so it sleeps on the worker itself.

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use crossbeam::queue::SegQueue;
use rucx_ucp::{Context, Deadline, Error, Result, Signaller, Status};
use rucx_ucs::fork::Origin;
use rucx_ucs::progress::{
    Idle, PollOutcome, ProgressLock, ProgressSource, ProgressThread, SharedProgress, Sleep, Urgency,
};

use crate::EngineId;
use crate::inbox::Inbox;
use crate::names::PeerNames;
use crate::state::{Command, State};

/// The most requests that may be outstanding.
const MAX_REQUESTS: usize = 1 << 20;
/// How long the progress thread parks while a user's thread drives the engine. Waking it after each
/// blocking call would cost more than a short transfer does.
const PARK_TIME: Duration = Duration::from_millis(1);

/// An engine's state behind its lock, and all that threads can use without that lock.
pub(crate) struct Driver {
    pub(crate) id: EngineId,
    pub(crate) name: String,
    pub(crate) local_addr: SocketAddr,
    pub(crate) context: Context,
    pub(crate) timeout: Duration,
    pub(crate) inbox: Arc<Inbox>,
    pub(crate) names: Arc<PeerNames>,
    /// `None` once the engine has shut down.
    state: ProgressLock<Option<State>>,
    /// Commands wait here, so that starting a transfer never waits for a copy.
    commands: SegQueue<Command>,
    thread: ProgressThread,
    /// The progress thread sleeps on the worker inside a callback, where `thread` cannot wake it.
    /// It changes only under the lock.
    sleeps_in_callback: AtomicBool,
    signaller: Signaller,
    origin: Origin,
}

impl Driver {
    pub(crate) fn new(state: State, timeout: Duration) -> Arc<Self> {
        let signaller = state.core.signaller();
        Arc::new(Self {
            id: state.id,
            name: state.name.clone(),
            context: state.core.context().clone(),
            timeout,
            local_addr: state.local_addr,
            inbox: state.inbox.clone(),
            names: state.names.clone(),
            commands: SegQueue::new(),
            thread: ProgressThread::new(move || signaller.signal()),
            sleeps_in_callback: AtomicBool::new(false),
            signaller: state.core.signaller(),
            origin: Origin::here(),
            state: ProgressLock::new(Some(state)),
        })
    }

    /// Queues a command. The user's thread then waits for it, or [wakes](Self::wake) the progress thread.
    pub(crate) fn submit(&self, command: Command) -> Result<()> {
        if self
            .inbox
            .outstanding
            .fetch_update(Relaxed, Relaxed, |count| (count < MAX_REQUESTS).then_some(count + 1))
            .is_err()
        {
            let cause = format!(
                "{MAX_REQUESTS} requests are outstanding: wait for some, or take the completions"
            );
            return Err(Error::new(Status::ExceedsLimit, cause));
        }
        self.commands.push(command);
        Ok(())
    }

    /// Wakes the progress thread, whether it sleeps on its descriptor or is parked.
    pub(crate) fn wake(&self) {
        self.thread.wake(Urgency::Now);
        self.wake_callback();
    }

    fn wake_callback(&self) {
        if self.sleeps_in_callback.load(SeqCst) {
            self.signaller.signal();
        }
    }

    /// Runs an action that creates no work for the progress thread. Only an `Engine` may call it, since
    /// that keeps the state alive.
    pub(crate) fn inspect<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        self.with_state(action).expect("an engine shuts down when its last handle is dropped")
    }

    /// Like `inspect`, and then wakes the progress thread.
    pub(crate) fn update<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let outcome = self.inspect(action);
        self.wake();
        outcome
    }

    /// Like `update`, for handles that may outlive the engine. It does nothing after shutdown or in a forked child.
    pub(crate) fn update_if_running(&self, action: impl FnOnce(&mut State)) {
        if self.origin.is_inherited() {
            return;
        }
        self.with_state(action);
        self.wake();
    }

    /// Drives progress, and then sleeps, until `found` has something. `None` at the deadline, or at shutdown.
    pub(crate) fn wait<T>(
        &self,
        deadline: Deadline,
        mut found: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let (deadline, mut outcome) = (deadline.start(), None);
        loop {
            // The leader also stops when there are wakers to run, and runs them after unlocking and
            // resigning.
            let state = self.wait_locked(self.lock(), deadline, |state| {
                let Some(state) = state else { return true };
                outcome = found(state);
                outcome.is_some() || state.has_news()
            });
            let is_over = outcome.is_some() || state.is_none() || deadline.has_passed();
            let needs_thread =
                outcome.is_none() || state.as_ref().is_some_and(State::has_work_left);
            self.unlock(state);
            if is_over {
                if needs_thread {
                    self.wake();
                }
                return outcome;
            }
        }
    }

    fn with_state<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.lock();
        let outcome = state.as_mut().map(|state| action(self.accept_commands(state)));
        self.unlock(state);
        outcome
    }

    /// Commands that are queued meanwhile wait for the next call, so that this one ends.
    fn accept_commands<'a>(&self, state: &'a mut State) -> &'a mut State {
        let queued = std::iter::from_fn(|| self.commands.pop()).take(self.commands.len());
        queued.for_each(|command| state.accept(command));
        state
    }

    /// Unlocks the state, and wakes the threads and tasks that wait for what has happened.
    fn unlock(&self, mut state: MutexGuard<'_, Option<State>>) {
        let Some(wakers) = state.as_mut().and_then(State::take_wakers) else { return };
        self.state.wake_followers();
        drop(state);
        // A waker that panics must not skip the other wakers.
        wakers.into_iter().for_each(|waker| _ = rucx_ucs::unwind::contain(|| waker.wake()));
    }
}

impl SharedProgress for Driver {
    type State = Option<State>;

    fn progress_lock(&self) -> &ProgressLock<Option<State>> {
        &self.state
    }

    fn poll(&self, state: &mut Option<State>) -> bool {
        state.as_mut().is_some_and(|state| self.accept_commands(state).work())
    }

    /// A leader that slept would make followers of all other callers, for as long as it waits.
    fn idle(&self, state: &mut Option<State>) -> Idle<'_> {
        let Some(state) = state.as_mut().filter(|_| self.thread.is_current()) else {
            return Idle::HandOver(&self.thread);
        };
        match state.prepare_sleep() {
            Ok(Some((sleep, timer))) => {
                self.sleeps_in_callback.store(true, SeqCst);
                // A command that was queued before the flag was set has sent no signal.
                if self.commands.is_empty() {
                    return Idle::Sleep(sleep, timer);
                }
                self.sleeps_in_callback.store(false, SeqCst);
            }
            Ok(None) => {}
            Err(error) => rucx_ucs::log!(debug, %error, "a callback cannot sleep on the worker"),
        }
        Idle::Poll
    }

    /// After a sleep that has failed, the callback polls again.
    fn end_sleep(&self, _: &mut Option<State>, _: Result<()>) {
        self.sleeps_in_callback.store(false, SeqCst);
    }

    fn interrupt_sleep(&self, _: &mut Option<State>) {
        self.wake_callback();
    }
}

/// What the progress thread drives.
struct Driven(Arc<Driver>);

impl ProgressSource for Driven {
    fn poll(&mut self) -> PollOutcome {
        if self.0.state.has_leader() {
            return PollOutcome::Park(PARK_TIME.into(), Urgency::Now);
        }
        self.0.state.yield_to_contenders();
        let ended = PollOutcome::Park(Deadline::NEVER, Urgency::Now);
        self.0.with_state(State::work).map_or(ended, PollOutcome::Polled)
    }

    fn prepare_sleep(&mut self) -> Result<Option<(Sleep, Deadline)>> {
        self.0.with_state(State::prepare_sleep).unwrap_or(Ok(None))
    }
}

/// Keeps an engine running. Dropping it shuts the engine down.
pub(crate) struct Running(Arc<Driver>);

impl Running {
    pub(crate) fn start(driver: Arc<Driver>) -> Result<Self> {
        driver.thread.start("rucx-xfer", || Driven(driver.clone()))?;
        Ok(Self(driver))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let driver = &self.0;
        if driver.origin.is_inherited() {
            return std::mem::forget(driver.clone());
        }
        driver.with_state(State::shut_down);
        let mut locked = driver.lock();
        // A callback must get out of its sleep while the worker still exists.
        while driver.sleeps_in_callback.load(SeqCst) {
            drop(locked);
            std::thread::yield_now();
            locked = driver.lock();
        }
        let state = locked.take();
        driver.state.wake_followers();
        drop(locked);
        drop(state);
        driver.thread.stop();
    }
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Engine").field(&self.name).finish()
    }
}
