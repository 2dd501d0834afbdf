//! How threads share an engine's state.
//!
//! The engine's own thread does the work, except while a caller waits: then that caller does, which
//! saves two wake-ups per transfer and leaves a core to the peer. A caller that has waited long
//! enough to sleep hands the work back.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use rucx_ucp::{Context, Deadline, Error, Result, Signaller, Status};
use rucx_ucs::fork::Origin;
use rucx_ucs::{WaitStep, Waiter};

use crate::outcome::lock;
use crate::state::{Order, State};

/// The most requests that may be outstanding.
const MAX_REQUESTS: usize = 1 << 20;
/// How long the engine's thread stands by after it has seen a caller at work. Waking it after each
/// blocking call would cost more than a short transfer does.
const STANDBY: Duration = Duration::from_millis(1);

pub(crate) struct Hub {
    pub(crate) id: u64,
    pub(crate) name: String,
    pub(crate) context: Context,
    pub(crate) timeout: Duration,
    /// `None` once the engine has shut down.
    state: Mutex<Option<State>>,
    /// Orders wait here, so that starting a transfer never waits for a copy.
    inbox: Mutex<Vec<Order>>,
    has_orders: AtomicBool,
    outstanding: Arc<AtomicUsize>,
    /// The threads that wait for the lock, to which the working thread gives way.
    knocking: AtomicUsize,
    /// The callers that are doing the work.
    workers: AtomicUsize,
    /// Counts the rounds in which something happened that a caller may be sleeping for.
    news: (Mutex<u64>, Condvar),
    sleepers: AtomicUsize,
    signaller: Signaller,
    thread: OnceLock<Thread>,
    is_stopping: AtomicBool,
    origin: Origin,
}

impl Hub {
    pub(crate) fn new(state: State, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            id: state.id,
            name: state.name.clone(),
            context: state.core.context().clone(),
            timeout,
            inbox: Mutex::default(),
            has_orders: AtomicBool::new(false),
            outstanding: state.outstanding.clone(),
            knocking: AtomicUsize::new(0),
            workers: AtomicUsize::new(0),
            news: Default::default(),
            sleepers: AtomicUsize::new(0),
            signaller: state.core.signaller(),
            thread: OnceLock::new(),
            is_stopping: AtomicBool::new(false),
            origin: Origin::here(),
            state: Mutex::new(Some(state)),
        })
    }

    /// Queues an order. The caller then waits for it, or [wakes](Self::wake) the engine's thread.
    pub(crate) fn submit(&self, order: Order) -> Result<()> {
        if self
            .outstanding
            .fetch_update(Relaxed, Relaxed, |count| (count < MAX_REQUESTS).then_some(count + 1))
            .is_err()
        {
            let cause = format!(
                "{MAX_REQUESTS} requests are outstanding: wait for some, or take the completions"
            );
            return Err(Error::new(Status::ExceedsLimit, cause));
        }
        lock(&self.inbox).push(order);
        self.has_orders.store(true, SeqCst);
        Ok(())
    }

    /// Gets the engine's thread going, whether it sleeps or stands by.
    pub(crate) fn wake(&self) {
        self.signaller.signal();
        self.thread.get().into_iter().for_each(Thread::unpark);
    }

    /// Runs something on the state that gives the engine no work. Only an `Engine` may call it.
    pub(crate) fn look<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        self.knock(action).expect("an engine shuts down when its last handle is dropped")
    }

    /// Like `look`, for something that may give it work.
    pub(crate) fn change<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let outcome = self.look(action);
        self.wake();
        outcome
    }

    /// Like `change`, for what may outlive its engine. It does nothing then, nor in a forked child.
    pub(crate) fn change_if_running(&self, action: impl FnOnce(&mut State)) {
        if self.origin.is_inherited() {
            return;
        }
        self.knock(action);
        self.wake();
    }

    /// Works, and then sleeps, until `found` has something. `None` at the deadline, or at shutdown.
    pub(crate) fn wait<T>(
        &self,
        deadline: Deadline,
        mut found: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut waiter = Waiter::new(deadline);
        self.workers.fetch_add(1, SeqCst);
        let (outcome, needs_thread) = loop {
            let round = self.take_turn(|state| {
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
        self.workers.fetch_sub(1, SeqCst);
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
            let seen = *lock(&self.news.0);
            match self.knock(&mut found) {
                Some(None) if !deadline.has_passed() => {}
                outcome => break outcome.flatten(),
            }
            let (count, unchanged) = (lock(&self.news.0), |count: &mut u64| *count == seen);
            match deadline.remaining() {
                Some(timeout) => drop(self.news.1.wait_timeout_while(count, timeout, unchanged)),
                None => drop(self.news.1.wait_while(count, unchanged)),
            }
        };
        self.sleepers.fetch_sub(1, SeqCst);
        outcome
    }

    fn knock<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.knocking.fetch_add(1, Relaxed);
        let state = lock(&self.state);
        self.knocking.fetch_sub(1, Relaxed);
        self.run(state, action)
    }

    /// One turn of a loop that would otherwise take the lock back before a woken thread can.
    fn take_turn<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        (0..64).take_while(|_| self.knocking.load(Relaxed) > 0).for_each(|_| thread::yield_now());
        self.run(lock(&self.state), action)
    }

    fn run<T>(
        &self,
        mut guard: MutexGuard<'_, Option<State>>,
        action: impl FnOnce(&mut State) -> T,
    ) -> Option<T> {
        let state = guard.as_mut()?;
        if self.has_orders.load(Relaxed) && self.has_orders.swap(false, SeqCst) {
            let orders = std::mem::take(&mut *lock(&self.inbox));
            orders.into_iter().for_each(|order| state.accept(order));
        }
        let outcome = action(state);
        let news = state.take_news();
        drop(guard);
        if let Some(wakers) = news {
            self.announce();
            // A panic in one must cost neither the others their wake-up, nor the engine its thread.
            wakers.into_iter().for_each(|waker| _ = rucx_ucs::unwind::contain(|| waker.wake()));
        }
        Some(outcome)
    }

    fn announce(&self) {
        *lock(&self.news.0) += 1;
        if self.sleepers.load(SeqCst) > 0 {
            self.news.1.notify_all();
        }
    }

    fn serve(&self) {
        let mut waiter = Waiter::new(Deadline::NEVER);
        while !self.is_stopping.load(SeqCst) {
            if self.workers.load(SeqCst) > 0 {
                thread::park_timeout(STANDBY);
                waiter = Waiter::new(Deadline::NEVER);
            } else if waiter.step(self.take_turn(State::work) == Some(true)) == WaitStep::Sleep
                && let Some(Some((sleep, deadline))) = self.take_turn(State::prepare_sleep)
                && let Err(error) = sleep.until(deadline)
            {
                rucx_ucs::log!(warn, %error, "the engine's thread cannot sleep on its descriptor");
                thread::park_timeout(STANDBY);
            }
        }
    }

    fn shut_down(&self) {
        self.knock(State::cancel_all);
        let state = lock(&self.state).take();
        drop(state);
        self.announce();
    }
}

/// The engine's own thread. Dropping it shuts the engine down.
pub(crate) struct ProgressThread {
    hub: Arc<Hub>,
    handle: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub(crate) fn start(hub: Arc<Hub>) -> Result<Self> {
        let served = hub.clone();
        let handle = rucx_ucs::spawn_without_signals("rucx-xfer", move || served.serve())?;
        hub.thread.get_or_init(|| handle.thread().clone());
        Ok(Self { hub, handle: Some(handle) })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        if self.hub.origin.is_inherited() {
            return std::mem::forget((self.handle.take(), self.hub.clone()));
        }
        self.hub.is_stopping.store(true, SeqCst);
        self.hub.wake();
        self.hub.shut_down();
        // A waker that ran on that very thread may have held the last handle.
        if let Some(handle) =
            self.handle.take().filter(|handle| handle.thread().id() != thread::current().id())
        {
            let _ = handle.join();
        }
    }
}

impl std::fmt::Debug for Hub {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Engine").field(&self.name).finish()
    }
}
