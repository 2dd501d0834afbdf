//! Locks that outlive a panic on another thread.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks without regard to poison: clean-up must go on after a handler has panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
