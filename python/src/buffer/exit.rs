//! Keeps daemon threads out of array libraries while the interpreter exits.
//!
//! Before 3.14, CPython ends a thread that asks for the GIL during the exit by unwinding its stack.
//! torch releases the GIL to export or free a tensor, and that unwinding aborts the process there.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use rucx_ucs::Deadline;

/// How long the exit waits for a call that may never return.
const CALL_LIMIT: Duration = Duration::from_secs(10);

static CALLS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RUNS_THE_EXIT: Cell<bool> = const { Cell::new(false) };
}

/// Runs `call`, which enters an array's library, unless another thread is ending the interpreter.
/// The GIL must be held.
pub(super) fn unless_exiting<T>(call: impl FnOnce() -> T) -> Option<T> {
    if IS_EXITING.load(SeqCst) && !RUNS_THE_EXIT.get() {
        return None;
    }
    CALLS.fetch_add(1, SeqCst);
    let result = call();
    // The count is zero already if the call has forked, and this is the child.
    let _ = CALLS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    Some(result)
}

/// Stops this thread for good, as the interpreter is about to.
pub(super) fn park(py: Python<'_>) -> ! {
    loop {
        py.detach(thread::park);
    }
}

/// For a forked child, which does not have its parent's threads.
pub(super) fn forget_calls() {
    CALLS.store(0, SeqCst);
}

/// Waits for other threads to leave the libraries of arrays, and lets none in again.
#[pyfunction]
pub(crate) fn begin_exit(py: Python<'_>) {
    RUNS_THE_EXIT.set(true);
    IS_EXITING.store(true, SeqCst);
    let deadline = Deadline::from(CALL_LIMIT).start();
    while CALLS.load(SeqCst) > 0 && !deadline.has_passed() {
        py.detach(|| thread::sleep(Duration::from_millis(1)));
    }
}
