//! The progress thread: one for all communicators of a worker.
//!
//! It advances the requests that no thread is waiting for. With none, it answers on behalf of the
//! clients that have left, unless other threads are using the worker.
//!
//! A program that waits for each request right after starting it would wake the thread each time, for
//! nothing. So after such a wake-up the thread sleeps on a short timer, during which new work is only
//! queued.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use rucx_ucs::{Deadline, Result, WaitStep, Waiter};

use super::{Shared, lock};

/// The thread sleeps on a worker only once no other has used it for this long. Before that, each
/// message would wake it needlessly.
const STANDBY: Duration = Duration::from_millis(20);

/// A wake-up was needless if the thread had nothing to do, and other threads took over within this time.
const QUICK_TAKEOVER: Duration = Duration::from_micros(100);
/// How long the thread sleeps after that, and so the longest that new work can be delayed.
const BACKOFF: Duration = Duration::from_micros(500);

/// Work that goes on while its owner does something else.
pub(crate) trait Background: Send + Sync {
    /// Does what can be done without waiting. The worker has just been progressed.
    fn advance(&self) -> Step;

    /// Arranges for any event of this work to wake the worker, which is armed. False if one has
    /// happened already. It runs none of the user's code.
    fn prepare_sleep(&self) -> bool;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Active,
    Waiting,
    /// This call has ended the work.
    Done,
    /// Another thread is doing the work, or has done it.
    TakenOver,
}

/// When the progress thread must look at new work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    /// After its back-off, if it is in one.
    Soon,
}

#[derive(Default)]
pub(super) struct Queue {
    commands: Mutex<Commands>,
    changed: Condvar,
}

/// What other threads tell the progress thread.
#[derive(Default)]
pub(super) struct Commands {
    pub(super) work: Vec<Weak<dyn Background>>,
    pub(super) is_stopping: bool,
    is_unread: bool,
    is_urgent: bool,
    is_backing_off: bool,
    sleeps_on_worker: bool,
}

impl Shared {
    /// Changes the commands, and wakes the thread wherever it sleeps.
    pub(super) fn notify(&self, urgency: Urgency, change: impl FnOnce(&mut Commands)) {
        let mut commands = lock(&self.queue.commands);
        change(&mut commands);
        commands.is_unread = true;
        commands.is_urgent |= urgency == Urgency::Now;
        if commands.sleeps_on_worker {
            drop(commands);
            self.lock().core.wake_sleepers();
        } else if commands.is_urgent || !commands.is_backing_off {
            drop(commands);
            self.queue.changed.notify_one();
        }
    }

    pub(super) fn run(&self) {
        let (mut work, mut waiter, mut uses) = (Vec::new(), Waiter::new(Deadline::NEVER), 0);
        // When the thread was given its work, unless it has since advanced any.
        let mut idle_since = None;
        loop {
            let mut commands = lock(&self.queue.commands);
            if commands.is_stopping {
                return;
            }
            if std::mem::take(&mut commands.is_unread) {
                commands.is_urgent = false;
                if work.is_empty() {
                    idle_since = Some(Instant::now());
                }
                work.append(&mut commands.work);
                waiter = Waiter::new(Deadline::NEVER);
            }
            drop(commands);
            // A panic fails the communicators that it concerns. The others still need this thread.
            let round = catch_unwind(AssertUnwindSafe(|| match work.is_empty() {
                true => self.stand_by(&mut uses),
                false => self.drive(&mut work, &mut waiter, &mut idle_since),
            }));
            if let Ok(Err(error)) = round {
                self.lock().fail_clients(&error);
                self.wait_for_commands(Some(STANDBY));
            }
        }
    }

    fn drive(
        &self,
        work: &mut Vec<Weak<dyn Background>>,
        waiter: &mut Waiter,
        idle_since: &mut Option<Instant>,
    ) -> Result<()> {
        let mut active = self.lock().progress();
        work.retain(|work| {
            let step = work.upgrade().map_or(Step::Done, |work| work.advance());
            active |= step != Step::Waiting;
            idle_since.take_if(|_| matches!(step, Step::Active | Step::Done));
            matches!(step, Step::Active | Step::Waiting)
        });
        if work.is_empty() && idle_since.is_some_and(|since| since.elapsed() < QUICK_TAKEOVER) {
            self.back_off();
        }
        if waiter.step(active) != WaitStep::Sleep {
            return Ok(());
        }
        self.sleep(|| work.iter().all(|work| work.upgrade().is_some_and(|it| it.prepare_sleep())))
    }

    fn back_off(&self) {
        let mut commands = lock(&self.queue.commands);
        commands.is_backing_off = true;
        let slept = self.queue.changed.wait_timeout_while(commands, BACKOFF, |it| !it.is_urgent);
        slept.unwrap_or_else(PoisonError::into_inner).0.is_backing_off = false;
    }

    /// `uses` is the worker's count at the last call.
    fn stand_by(&self, uses: &mut u64) -> Result<()> {
        let mut state = self.lock();
        let active = state.needs_background_progress() && state.progress();
        let (is_needed, is_in_use) =
            (state.needs_background_progress(), std::mem::replace(uses, state.uses) != state.uses);
        drop(state);
        if !is_needed || is_in_use {
            self.wait_for_commands(is_needed.then_some(STANDBY));
        } else if !active {
            self.sleep(|| true)?;
        }
        Ok(())
    }

    /// Arms the worker, and sleeps on it if `is_idle` still holds then.
    fn sleep(&self, is_idle: impl FnOnce() -> bool) -> Result<()> {
        let Some(sleep) = self.lock().core.prepare_sleep()? else { return Ok(()) };
        if !is_idle() {
            return Ok(());
        }
        let mut commands = lock(&self.queue.commands);
        if commands.is_unread {
            return Ok(());
        }
        commands.sleeps_on_worker = true;
        drop(commands);
        let slept = sleep.until(Deadline::NEVER);
        lock(&self.queue.commands).sleeps_on_worker = false;
        slept
    }

    fn wait_for_commands(&self, timeout: Option<Duration>) {
        let (commands, is_empty) =
            (lock(&self.queue.commands), |commands: &mut Commands| !commands.is_unread);
        match timeout {
            Some(timeout) => {
                drop(self.queue.changed.wait_timeout_while(commands, timeout, is_empty))
            }
            None => drop(self.queue.changed.wait_while(commands, is_empty)),
        }
    }
}
