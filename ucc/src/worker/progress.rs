//! The progress thread: one for all communicators of a worker.
//!
//! It advances the requests that no thread is waiting for. With none, it answers for the members
//! that have left, but keeps off a worker that other threads are using.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, Weak};
use std::time::Duration;

use rucx_ucs::{Deadline, Result, WaitStep, Waiter};

use super::{Shared, lock};

/// The thread sleeps on a worker only once no other has used it for this long. Before that, each
/// message would wake it in vain.
const STANDBY: Duration = Duration::from_millis(20);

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
    /// The work has ended, or another thread has taken it over.
    Done,
}

#[derive(Default)]
pub(super) struct Queue {
    mail: Mutex<Mail>,
    changed: Condvar,
}

/// What other threads tell the progress thread.
#[derive(Default)]
pub(super) struct Mail {
    pub(super) work: Vec<Weak<dyn Background>>,
    pub(super) is_stopping: bool,
    is_unread: bool,
    sleeps_on_worker: bool,
}

impl Shared {
    /// Changes the mail, and wakes the thread wherever it sleeps.
    pub(super) fn notify(&self, change: impl FnOnce(&mut Mail)) {
        let mut mail = lock(&self.queue.mail);
        change(&mut mail);
        mail.is_unread = true;
        if mail.sleeps_on_worker {
            drop(mail);
            self.lock().core.wake_sleepers();
        } else {
            drop(mail);
            self.queue.changed.notify_one();
        }
    }

    pub(super) fn run(&self) {
        let (mut work, mut waiter, mut uses) = (Vec::new(), Waiter::new(Deadline::NEVER), 0);
        loop {
            let mut mail = lock(&self.queue.mail);
            if mail.is_stopping {
                return;
            }
            if std::mem::take(&mut mail.is_unread) {
                work.append(&mut mail.work);
                waiter = Waiter::new(Deadline::NEVER);
            }
            drop(mail);
            // A panic fails the communicators that it concerns. The others still need this thread.
            let round = catch_unwind(AssertUnwindSafe(|| match work.is_empty() {
                true => self.stand_by(&mut uses),
                false => self.drive(&mut work, &mut waiter),
            }));
            if let Ok(Err(error)) = round {
                self.lock().fail_members(&error);
                self.wait_for_mail(Some(STANDBY));
            }
        }
    }

    fn drive(&self, work: &mut Vec<Weak<dyn Background>>, waiter: &mut Waiter) -> Result<()> {
        let mut active = self.lock().progress();
        work.retain(|work| {
            let step = work.upgrade().map_or(Step::Done, |work| work.advance());
            active |= step != Step::Waiting;
            step != Step::Done
        });
        if waiter.step(active) != WaitStep::Sleep {
            return Ok(());
        }
        self.sleep(|| work.iter().all(|work| work.upgrade().is_some_and(|it| it.prepare_sleep())))
    }

    /// `uses` is the worker's count at the last call.
    fn stand_by(&self, uses: &mut u64) -> Result<()> {
        let mut state = self.lock();
        let active = state.needs_attention() && state.progress();
        let (is_needed, is_in_use) =
            (state.needs_attention(), std::mem::replace(uses, state.uses) != state.uses);
        drop(state);
        if !is_needed || is_in_use {
            self.wait_for_mail(is_needed.then_some(STANDBY));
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
        let mut mail = lock(&self.queue.mail);
        if mail.is_unread {
            return Ok(());
        }
        mail.sleeps_on_worker = true;
        drop(mail);
        let slept = sleep.until(Deadline::NEVER);
        lock(&self.queue.mail).sleeps_on_worker = false;
        slept
    }

    fn wait_for_mail(&self, timeout: Option<Duration>) {
        let (mail, is_empty) = (lock(&self.queue.mail), |mail: &mut Mail| !mail.is_unread);
        match timeout {
            Some(timeout) => drop(self.queue.changed.wait_timeout_while(mail, timeout, is_empty)),
            None => drop(self.queue.changed.wait_while(mail, is_empty)),
        }
    }
}
