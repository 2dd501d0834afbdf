//! A thread pool that runs a borrowed closure without allocating.

#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::Result;
use crate::error::fault;

/// Work for several threads, each of which is given a number of its own.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Locks state that every run sets up afresh, so that an earlier panic does not matter.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
struct State {
    job: Option<Job<'static>>,
    /// How many more helpers may join the job; also the number that the next one gets.
    vacancies: usize,
    working: usize,
    panic: Option<Box<dyn Any + Send>>,
    is_closing: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    posted: Condvar,
    finished: Condvar,
}

#[derive(Default)]
pub(crate) struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    /// The process that the helpers run in.
    owner: u32,
}

impl Pool {
    /// Starts threads until there are `helpers`.
    pub(crate) fn grow(&mut self, helpers: usize) -> Result<()> {
        while self.helpers.len() < helpers {
            self.owner = std::process::id();
            let shared = Arc::clone(&self.shared);
            let helper = thread::Builder::new().name("rucx-indexer".into());
            let helper = helper.spawn(move || shared.help());
            let helper =
                helper.map_err(|why| fault!(Resource, "threads", "cannot start: {why}"))?;
            self.helpers.push(helper);
        }
        Ok(())
    }

    /// Calls `job(0)`, while up to `helpers` threads call it with the numbers from 1.
    ///
    /// Helpers that have not started when `job(0)` returns are not waited for, so that call must
    /// do whatever work is left.
    pub(crate) fn run(&mut self, helpers: usize, job: Job<'_>) {
        if helpers == 0 {
            return job(0);
        }
        // SAFETY: helpers copy the job only while it is posted, and count themselves as working
        // under the same lock. Below it is withdrawn, even after a panic, and this function does
        // not return until none is working. So no use outlives the borrow.
        let lent = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        let mut state = lock(&self.shared.state);
        (state.job, state.vacancies) = (Some(lent), helpers);
        drop(state);
        self.shared.posted.notify_all();

        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));

        let mut state = lock(&self.shared.state);
        state.job = None;
        while state.working > 0 {
            state = self.shared.finished.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        let helper_panic = state.panic.take();
        drop(state);
        if let Some(panic) = outcome.err().or(helper_panic) {
            resume_unwind(panic);
        }
    }
}

impl Shared {
    fn help(&self) {
        let mut state = lock(&self.state);
        while !state.is_closing {
            let (Some(job), number @ 1..) = (state.job, state.vacancies) else {
                state = self.posted.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.vacancies -= 1;
            state.working += 1;
            drop(state);
            let outcome = catch_unwind(AssertUnwindSafe(|| job(number)));
            state = lock(&self.state);
            state.working -= 1;
            if let Err(panic) = outcome {
                state.panic.get_or_insert(panic);
            }
            if state.working == 0 {
                self.finished.notify_one();
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A forked child has no helpers, and one of them may have held the lock.
        if self.owner != std::process::id() {
            return std::mem::forget(std::mem::take(&mut self.helpers));
        }
        lock(&self.shared.state).is_closing = true;
        self.shared.posted.notify_all();
        for helper in self.helpers.drain(..) {
            // A helper catches its jobs' panics, and has none of its own to report.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_copy_in_another_process_is_dropped_without_its_lock() {
        let mut pool = Pool::default();
        pool.grow(1).unwrap();
        pool.owner += 1;
        let shared = Arc::clone(&pool.shared);
        let mut state = lock(&shared.state);
        drop(pool);
        assert!(!std::mem::replace(&mut state.is_closing, true));
        shared.posted.notify_all();
    }

    #[test]
    fn a_panic_in_any_thread_reaches_the_caller_after_all_have_left_the_job() {
        let mut pool = Pool::default();
        pool.grow(2).unwrap();
        for culprit in 0..3 {
            let (all_inside, finished) = (Barrier::new(3), Mutex::new(Vec::new()));
            let job = |number: usize| {
                all_inside.wait();
                if number == culprit {
                    resume_unwind(Box::new(number));
                }
                thread::sleep(std::time::Duration::from_millis(10));
                lock(&finished).push(number);
            };
            let panic = catch_unwind(AssertUnwindSafe(|| pool.run(2, &job))).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&culprit));
            assert_eq!(lock(&finished).iter().sum::<usize>() + culprit, 3);
            assert_eq!(lock(&finished).len(), 2);
        }
    }
}
