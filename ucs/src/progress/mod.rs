//! How threads share the progress of one worker or engine.
//!
//! Only one thread at a time can do the work, or sleep on the descriptors. That thread is the
//! *leader*. The others are *followers*: they sleep on a condition variable until the leader has
//! news or resigns, and then one of them takes its place.
//!
//! | Part | Use |
//! |---|---|
//! | [`WaitSet`] | A worker's descriptors. The leader sleeps on them, and the followers behind it |
//! | [`SharedProgress`] | State that one thread polls for a whole wait, without unlocking it between polls |
//! | [`ProgressThread`] | Polls while no caller does, and steps back when one comes |
//!
//! Every one of them waits by the policy of [`Waiter`](crate::Waiter). No wake-up is lost, since a
//! thread first announces its sleep and then looks once more. None of them wakes while nothing happens.

mod leadership;
mod shared;
#[cfg(test)]
mod tests;
mod thread;
mod wait_set;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::shared::{Idle, ProgressLock, SharedProgress};
pub use self::thread::{PollOutcome, ProgressSource, ProgressThread, Urgency};
pub use self::wait_set::{Sleep, WaitSet};

/// Poison is ignored, since these locks guard only flags and counters.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
