//! The progress thread: its loop, waking it wherever it sleeps, and stopping it.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Sleep, lock};
use crate::fork::Origin;
use crate::{Deadline, Error, Result, WaitStep, Waiter, spawn_without_signals, unwind};

/// How long the thread pauses when it cannot sleep on its worker.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

/// What a [`ProgressThread`] drives. A panic in it ends only the round, since peers depend on the thread.
pub trait ProgressSource: Send + 'static {
    /// Does what can be done without waiting, and says what comes next.
    fn poll(&mut self) -> PollOutcome;

    /// Arms the worker, and says how long the thread may sleep on it. `None` if there is work after all.
    fn prepare_sleep(&mut self) -> Result<Option<(Sleep, Deadline)>>;

    /// The thread could not sleep on the worker. It goes on after a pause.
    fn fail(&mut self, error: Error) {
        crate::log!(warn, %error, "a progress thread cannot sleep on its worker");
    }
}

/// The outcome of [`ProgressSource::poll`].
#[derive(Clone, Copy, Debug)]
pub enum PollOutcome {
    /// It has polled, and found work or not. An idle thread spins briefly, and then sleeps on the worker.
    Polled(bool),
    /// It leaves the worker to the callers until the deadline, or a wake-up of at least this urgency.
    Park(Deadline, Urgency),
}

/// When the progress thread must look at new work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// It may finish a short back-off first.
    Soon,
    /// At once.
    Now,
}

/// A thread that drives a [`ProgressSource`] once it has been started. Dropping it stops it.
pub struct ProgressThread {
    control: Arc<Control>,
    handle: Mutex<Option<JoinHandle<()>>>,
    origin: Origin,
}

struct Control {
    flags: Mutex<Flags>,
    changed: Condvar,
    signal_worker: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct Flags {
    is_stopping: bool,
    /// The most urgent wake-up since the round began.
    woken: Option<Urgency>,
    /// If the thread is parked, the least urgency that ends that.
    parked: Option<Urgency>,
    sleeps_on_worker: bool,
}

impl ProgressThread {
    /// A thread that has not started. `signal_worker` must end a sleep on its worker.
    pub fn new(signal_worker: impl Fn() + Send + Sync + 'static) -> Self {
        let signal_worker = Box::new(signal_worker);
        let control = Control { flags: Mutex::default(), changed: Condvar::new(), signal_worker };
        Self { control: Arc::new(control), handle: Mutex::default(), origin: Origin::here() }
    }

    /// Starts the thread, unless it is running.
    pub fn start<S: ProgressSource>(&self, name: &str, source: impl FnOnce() -> S) -> Result<()> {
        let mut handle = lock(&self.handle);
        if handle.is_none() {
            let (control, source) = (self.control.clone(), source());
            *handle = Some(spawn_without_signals(name, move || control.run(source))?);
        }
        Ok(())
    }

    /// Makes the thread begin another round, which sees all that this thread has done so far.
    pub fn wake(&self, urgency: Urgency) {
        let mut flags = lock(&self.control.flags);
        flags.woken = flags.woken.max(Some(urgency));
        let is_parked = flags.parked.take_if(|least| urgency >= *least).is_some();
        let sleeps_on_worker = std::mem::take(&mut flags.sleeps_on_worker);
        drop(flags);
        if is_parked {
            self.control.changed.notify_one();
        } else if sleeps_on_worker {
            (self.control.signal_worker)();
        }
    }

    /// Whether the caller is this thread, as a callback may be.
    pub fn is_current(&self) -> bool {
        lock(&self.handle).as_ref().is_some_and(|it| it.thread().id() == thread::current().id())
    }

    /// Ends the thread and waits for that, unless it is the caller. It does nothing in a forked child.
    pub fn stop(&self) {
        if self.origin.is_inherited() {
            return;
        }
        lock(&self.control.flags).is_stopping = true;
        self.wake(Urgency::Now);
        let handle = lock(&self.handle).take();
        // The thread itself gets here if a callback or a buffer owned the last handle.
        if let Some(handle) = handle.filter(|it| it.thread().id() != thread::current().id()) {
            let _ = handle.join();
        }
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.stop();
        // Only a forked child still has the handle, and it does not have the thread.
        std::mem::forget(self.handle.get_mut().unwrap_or_else(PoisonError::into_inner).take());
    }
}

impl fmt::Debug for ProgressThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProgressThread").finish_non_exhaustive()
    }
}

impl Control {
    fn run(&self, mut source: impl ProgressSource) {
        let mut waiter = Waiter::new(Deadline::NEVER);
        loop {
            let mut flags = lock(&self.flags);
            if flags.is_stopping {
                return;
            }
            if flags.woken.take().is_some() {
                waiter = Waiter::new(Deadline::NEVER);
            }
            drop(flags);
            unwind::contain(|| match source.poll() {
                PollOutcome::Polled(active) if waiter.step(active) != WaitStep::Sleep => {}
                PollOutcome::Polled(_) => self.sleep(&mut source).unwrap_or_else(|error| {
                    source.fail(error);
                    self.park(PAUSE_AFTER_ERROR.into(), Urgency::Soon);
                }),
                PollOutcome::Park(deadline, least) => {
                    self.park(deadline, least);
                    waiter = Waiter::new(Deadline::NEVER);
                }
            });
        }
    }

    fn sleep(&self, source: &mut impl ProgressSource) -> Result<()> {
        let Some((sleep, deadline)) = source.prepare_sleep()? else { return Ok(()) };
        let mut flags = lock(&self.flags);
        if flags.woken.is_some() {
            return Ok(());
        }
        flags.sleeps_on_worker = true;
        drop(flags);
        let slept = sleep.until(deadline);
        lock(&self.flags).sleeps_on_worker = false;
        slept
    }

    fn park(&self, deadline: Deadline, least: Urgency) {
        let mut flags = lock(&self.flags);
        flags.parked = Some(least);
        let goes_on = |flags: &mut Flags| flags.woken < Some(least);
        match deadline.remaining() {
            Some(timeout) => drop(self.changed.wait_timeout_while(flags, timeout, goes_on)),
            None => drop(self.changed.wait_while(flags, goes_on)),
        }
        lock(&self.flags).parked = None;
    }
}
