//! What the progress thread does. There is one for all communicators of a worker.
//!
//! It advances the requests that no thread is waiting for. With none, it answers on behalf of the
//! clients that have left, unless other threads are using the worker.
//!
//! A program that waits for each request right after starting it would wake the thread each time, for
//! nothing. So after such a wake-up the thread sleeps on a short timer, during which new work is only
//! queued.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rucx_ucs::progress::{PollOutcome, ProgressSource, Sleep, Urgency};
use rucx_ucs::{Deadline, Error, Result};

use super::Shared;

/// The thread sleeps on a worker only once no other has used it for this long. Before that, each
/// message would wake it needlessly.
const STANDBY: Duration = Duration::from_millis(20);

/// A wake-up was needless if the thread had nothing to do, and other threads took over within this time.
const QUICK_TAKEOVER: Duration = Duration::from_micros(100);
/// How long the thread sleeps after that, and so the longest that new work can be delayed.
const BACKOFF: Duration = Duration::from_micros(500);

/// Work that goes on while its owner does something else.
pub(crate) trait Scheduled: Send + Sync {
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

pub(super) struct Scheduler {
    shared: Arc<Shared>,
    work: Vec<Weak<dyn Scheduled>>,
    /// When the thread was given its work, unless it has since advanced any.
    idle_since: Option<Instant>,
    /// The worker's count of uses at the last round that had no work.
    uses: u64,
}

impl Scheduler {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, work: Vec::new(), idle_since: None, uses: 0 }
    }

    fn drive(&mut self) -> PollOutcome {
        let mut active = self.shared.lock().progress();
        self.work.retain(|work| {
            let step = work.upgrade().map_or(Step::Done, |work| work.advance());
            active |= step != Step::Waiting;
            self.idle_since.take_if(|_| matches!(step, Step::Active | Step::Done));
            matches!(step, Step::Active | Step::Waiting)
        });
        let was_needless = self.work.is_empty()
            && self.idle_since.is_some_and(|since| since.elapsed() < QUICK_TAKEOVER);
        if was_needless {
            PollOutcome::Park(BACKOFF.into(), Urgency::Now)
        } else {
            PollOutcome::Polled(active)
        }
    }

    fn stand_by(&mut self) -> PollOutcome {
        let mut state = self.shared.lock();
        let active = state.needs_background_progress() && state.progress();
        let is_in_use = std::mem::replace(&mut self.uses, state.uses) != state.uses;
        match state.needs_background_progress() {
            false => PollOutcome::Park(Deadline::NEVER, Urgency::Soon),
            true if is_in_use => PollOutcome::Park(STANDBY.into(), Urgency::Soon),
            true => PollOutcome::Polled(active),
        }
    }
}

impl ProgressSource for Scheduler {
    fn poll(&mut self) -> PollOutcome {
        while let Some(work) = self.shared.new_work.pop() {
            if self.work.is_empty() {
                self.idle_since = Some(Instant::now());
            }
            self.work.push(work);
        }
        if self.work.is_empty() { self.stand_by() } else { self.drive() }
    }

    fn prepare_sleep(&mut self) -> Result<Option<(Sleep, Deadline)>> {
        let sleep = self.shared.lock().core.prepare_sleep()?;
        let is_idle =
            |work: &Weak<dyn Scheduled>| work.upgrade().is_some_and(|it| it.prepare_sleep());
        Ok(sleep.filter(|_| self.work.iter().all(is_idle)).map(|sleep| (sleep, Deadline::NEVER)))
    }

    fn fail(&mut self, error: Error) {
        self.shared.lock().fail_clients(&error);
    }
}
