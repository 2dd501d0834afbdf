//! Frees the driver's objects only while the process has no open session.
//!
//! Freeing pinned memory waits for running kernels, and a session's kernel may be waiting for the
//! thread that frees.

use std::sync::{Mutex, MutexGuard, PoisonError};

struct Deferred {
    sessions: usize,
    objects: Vec<Box<dyn Send>>,
}

fn lock() -> MutexGuard<'static, Deferred> {
    static DEFERRED: Mutex<Deferred> = Mutex::new(Deferred { sessions: 0, objects: Vec::new() });
    DEFERRED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Nothing is freed while this lives.
pub(super) struct Deferral(());

impl Deferral {
    /// Waits for a thread that is freeing.
    pub(super) fn new() -> Self {
        lock().sessions += 1;
        Self(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        lock().sessions -= 1;
    }
}

/// Drops `object`, now or in a later call.
pub(super) fn free(object: impl Send + 'static) {
    lock().objects.push(Box::new(object));
    collect();
}

/// Drops what has been deferred, unless a session is open.
pub(super) fn collect() {
    // The lock is held throughout, so that no session opens meanwhile.
    let mut deferred = lock();
    if deferred.sessions == 0 {
        deferred.objects.clear();
    }
}
