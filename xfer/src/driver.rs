//! How threads share an engine's state.
//!
//! The progress thread drives the engine, except while a user's thread is in a blocking call. Then that
//! thread does, which saves two wake-ups per transfer and leaves a core to the peer. Once it has
//! polled long enough to sleep, the progress thread takes over again.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use rucx_ucp::{Context, Deadline, Error, Result, Signaller, Status};
use rucx_ucs::fork::Origin;
use rucx_ucs::{WaitStep, Waiter};

use crate::EngineId;
use crate::inbox::Inbox;
use crate::names::PeerNames;
use crate::outcome::lock;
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
    state: Mutex<Option<State>>,
    /// Commands wait here, so that starting a transfer never waits for a copy.
    commands: Mutex<Vec<Command>>,
    has_commands: AtomicBool,
    /// The threads that wait for the lock, to which the polling thread yields.
    lock_waiters: AtomicUsize,
    /// The user's threads that are driving progress.
    pollers: AtomicUsize,
    /// Counts the rounds in which something happened that a sleeping thread may be waiting for.
    changes: (Mutex<u64>, Condvar),
    sleepers: AtomicUsize,
    signaller: Signaller,
    thread: OnceLock<Thread>,
    is_stopping: AtomicBool,
    origin: Origin,
}

impl Driver {
    pub(crate) fn new(state: State, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            id: state.id,
            name: state.name.clone(),
            context: state.core.context().clone(),
            timeout,
            local_addr: state.local_addr,
            inbox: state.inbox.clone(),
            names: state.names.clone(),
            commands: Mutex::default(),
            has_commands: AtomicBool::new(false),
            lock_waiters: AtomicUsize::new(0),
            pollers: AtomicUsize::new(0),
            changes: Default::default(),
            sleepers: AtomicUsize::new(0),
            signaller: state.core.signaller(),
            thread: OnceLock::new(),
            is_stopping: AtomicBool::new(false),
            origin: Origin::here(),
            state: Mutex::new(Some(state)),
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
        lock(&self.commands).push(command);
        self.has_commands.store(true, SeqCst);
        Ok(())
    }

    /// Wakes the progress thread, whether it sleeps on its descriptor or is parked.
    pub(crate) fn wake(&self) {
        self.signaller.signal();
        self.thread.get().into_iter().for_each(Thread::unpark);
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
        let mut waiter = Waiter::new(deadline);
        self.pollers.fetch_add(1, SeqCst);
        let (outcome, needs_thread) = loop {
            let round = self.poll_state(|state| {
                let is_active = state.work();
                (found(state), is_active, state.has_work_left())
            });
            match round {
                None => break (Some(None), false),
                Some((Some(value), _, has_work_left)) => break (Some(Some(value)), has_work_left),
                Some((None, is_active, _)) => match waiter.step(is_active) {
                    WaitStep::Poll => {}
                    WaitStep::Sleep => break (None, true),
                    WaitStep::TimedOut => break (Some(None), true),
                },
            }
        };
        self.pollers.fetch_sub(1, SeqCst);
        if needs_thread {
            self.wake();
        }
        outcome.unwrap_or_else(|| self.sleep(waiter.deadline(), found))
    }

    fn sleep<T>(
        &self,
        deadline: Deadline,
        mut found: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        self.sleepers.fetch_add(1, SeqCst);
        let outcome = loop {
            let seen = *lock(&self.changes.0);
            match self.with_state(&mut found) {
                Some(None) if !deadline.has_passed() => {}
                outcome => break outcome.flatten(),
            }
            let (count, unchanged) = (lock(&self.changes.0), |count: &mut u64| *count == seen);
            match deadline.remaining() {
                Some(timeout) => drop(self.changes.1.wait_timeout_while(count, timeout, unchanged)),
                None => drop(self.changes.1.wait_while(count, unchanged)),
            }
        };
        self.sleepers.fetch_sub(1, SeqCst);
        outcome
    }

    fn with_state<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.lock_waiters.fetch_add(1, Relaxed);
        let state = lock(&self.state);
        self.lock_waiters.fetch_sub(1, Relaxed);
        self.run(state, action)
    }

    /// Like `with_state`, for a polling loop. It first yields to the threads that wait for the lock, since
    /// it would otherwise retake the lock before they have woken.
    fn poll_state<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        (0..64)
            .take_while(|_| self.lock_waiters.load(Relaxed) > 0)
            .for_each(|_| thread::yield_now());
        self.run(lock(&self.state), action)
    }

    fn run<T>(
        &self,
        mut guard: MutexGuard<'_, Option<State>>,
        action: impl FnOnce(&mut State) -> T,
    ) -> Option<T> {
        let state = guard.as_mut()?;
        if self.has_commands.load(Relaxed) && self.has_commands.swap(false, SeqCst) {
            let commands = std::mem::take(&mut *lock(&self.commands));
            commands.into_iter().for_each(|command| state.accept(command));
        }
        let outcome = action(state);
        let wakers = state.take_wakers();
        drop(guard);
        if let Some(wakers) = wakers {
            self.wake_sleepers();
            // A waker that panics must not skip the other wakers, or end the progress thread.
            wakers.into_iter().for_each(|waker| _ = rucx_ucs::unwind::contain(|| waker.wake()));
        }
        Some(outcome)
    }

    fn wake_sleepers(&self) {
        *lock(&self.changes.0) += 1;
        if self.sleepers.load(SeqCst) > 0 {
            self.changes.1.notify_all();
        }
    }

    fn progress_loop(&self) {
        let mut waiter = Waiter::new(Deadline::NEVER);
        while !self.is_stopping.load(SeqCst) {
            if self.pollers.load(SeqCst) > 0 {
                thread::park_timeout(PARK_TIME);
                waiter = Waiter::new(Deadline::NEVER);
            } else if waiter.step(self.poll_state(State::work) == Some(true)) == WaitStep::Sleep
                && let Some(Some((sleep, deadline))) = self.poll_state(State::prepare_sleep)
                && let Err(error) = sleep.until(deadline)
            {
                rucx_ucs::log!(warn, %error, "the engine's progress thread cannot sleep on its descriptor");
                thread::park_timeout(PARK_TIME);
            }
        }
    }

    fn shut_down(&self) {
        self.with_state(State::shut_down);
        let state = lock(&self.state).take();
        drop(state);
        self.wake_sleepers();
    }
}

/// The engine's progress thread. Dropping it shuts the engine down.
pub(crate) struct ProgressThread {
    driver: Arc<Driver>,
    handle: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub(crate) fn start(driver: Arc<Driver>) -> Result<Self> {
        let shared = driver.clone();
        let handle = rucx_ucs::spawn_without_signals("rucx-xfer", move || shared.progress_loop())?;
        driver.thread.get_or_init(|| handle.thread().clone());
        Ok(Self { driver, handle: Some(handle) })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        if self.driver.origin.is_inherited() {
            return std::mem::forget((self.handle.take(), self.driver.clone()));
        }
        self.driver.is_stopping.store(true, SeqCst);
        self.driver.wake();
        self.driver.shut_down();
        // The progress thread cannot join itself, and gets here if a waker held the last `Engine`.
        if let Some(handle) =
            self.handle.take().filter(|handle| handle.thread().id() != thread::current().id())
        {
            let _ = handle.join();
        }
    }
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Engine").field(&self.name).finish()
    }
}
