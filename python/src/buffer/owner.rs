//! The Python object that keeps a buffer's memory, which any thread may drop.
//!
//! A thread without the GIL leaves the object in a list of PyO3's, for the next call into this module
//! to release. That list has a lock, which a forked child must not inherit while it is held. So drops
//! and forks take turns.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pyo3::prelude::*;
use rucx_ucs::{Deadline, Error, Result};

/// How long a fork waits for drops. One that takes this long is running a finalizer with the GIL,
/// and holds no lock.
const DROP_LIMIT: Duration = Duration::from_secs(1);

static DROPPING: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Owner(Option<Py<PyAny>>);

impl<T> From<Py<T>> for Owner {
    fn from(object: Py<T>) -> Self {
        Self(Some(object.into_any()))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let leave = || DROPPING.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        DROPPING.fetch_add(1, SeqCst);
        while FORKING.load(SeqCst) > 0 {
            let _ = leave();
            std::thread::yield_now();
            DROPPING.fetch_add(1, SeqCst);
        }
        self.0 = None;
        // The count is zero already if a finalizer has forked, and this is the child.
        let _ = leave();
    }
}

/// Has every later fork take turns with the drops.
pub(crate) fn watch_forks() -> Result<()> {
    extern "C" fn before() {
        FORKING.fetch_add(1, SeqCst);
        let deadline = Deadline::from(DROP_LIMIT).start();
        while DROPPING.load(SeqCst) > 0 && !deadline.has_passed() {
            std::thread::yield_now();
        }
    }
    extern "C" fn in_parent() {
        FORKING.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        FORKING.store(0, SeqCst);
        DROPPING.store(0, SeqCst);
        super::exit::forget_calls();
    }
    // SAFETY: the handlers use only atomics and system calls, and Python never unloads a module.
    match unsafe { nix::libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) } {
        0 => Ok(()),
        code => Err(Error::os("watch for forks", std::io::Error::from_raw_os_error(code))),
    }
}
