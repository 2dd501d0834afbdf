//! Every wait in a test ends: a hang becomes a failure that says what was awaited.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::{rdma, test_name};

/// The exit code of a Rust program that panicked.
pub(crate) const FAILED: i32 = 101;

/// How long to wait for something that should happen at once, on a machine that may be loaded.
pub fn patience() -> Duration {
    Duration::from_secs(crate::heavy(240, rdma::rounds(40, 120)))
}

/// Calls `done` until it returns true, and panics after [`patience`], naming `what`.
///
/// It yields between calls and soon begins to sleep, so a long wait leaves the processor to others.
#[track_caller]
pub fn until(what: &str, mut done: impl FnMut() -> bool) {
    const EAGER: Duration = Duration::from_millis(5);
    const NAP: Duration = Duration::from_micros(100);

    if done() {
        return;
    }
    let start = Instant::now();
    while !done() {
        let waited = start.elapsed();
        if waited < EAGER {
            thread::yield_now();
        } else {
            assert!(waited < patience(), "gave up after {waited:.0?} waiting for {what}");
            thread::sleep(NAP);
        }
    }
}

/// Ends the whole test process, and with it its children, unless it is dropped in time.
#[derive(Debug)]
#[must_use = "dropping a watchdog disarms it"]
pub struct Watchdog {
    _disarm: mpsc::Sender<()>,
}

/// Guards a test that makes blocking calls, allowing it three times [`patience`].
pub fn watchdog() -> Watchdog {
    watchdog_after(3 * patience())
}

/// Guards a test that makes blocking calls, allowing it `limit`.
pub fn watchdog_after(limit: Duration) -> Watchdog {
    let (disarm, disarmed) = mpsc::channel();
    let complaint = format!("watchdog: {} is still running after {limit:?}\n", test_name());
    thread::spawn(move || {
        if disarmed.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            let _ = io::stderr().write_all(complaint.as_bytes());
            std::process::exit(FAILED);
        }
    });
    Watchdog { _disarm: disarm }
}
