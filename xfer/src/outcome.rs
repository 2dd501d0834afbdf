//! How a job ended, as the engine hands it to other threads.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Wake, Waker};

use rucx_ucp::Result;
use rucx_ucs::table::Id;

use crate::RemoteMemory;

#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) result: OnceLock<Result<()>>,
    pub(crate) waker: Mutex<Option<Waker>>,
    /// The job's id, once the engine has accepted its command.
    pub(crate) job: OnceLock<Id>,
    /// What a look-up has found. It is set before the result.
    pub(crate) found: OnceLock<RemoteMemory>,
}

impl Outcome {
    /// Returns the waker to call once the engine is unlocked.
    pub(crate) fn set(&self, result: Result<()>) -> Option<Waker> {
        self.result.get_or_init(|| result);
        lock(&self.waker).take()
    }

    /// Calls `callback` once there is a result.
    pub(crate) fn then(&self, callback: impl FnOnce() + Send + 'static) {
        let mut waker = lock(&self.waker);
        if self.result.get().is_some() {
            drop(waker);
            return callback();
        }
        let _previous = waker.replace(Arc::new(CallOnWake(Mutex::new(Some(callback)))).into());
        drop(waker);
    }
}

struct CallOnWake<F>(Mutex<Option<F>>);

impl<F: FnOnce()> Wake for CallOnWake<F> {
    fn wake(self: Arc<Self>) {
        let callback = lock(&self.0).take();
        callback.into_iter().for_each(|callback| callback());
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
