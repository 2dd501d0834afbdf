//! Counts of calls, with which tests assert batching and caching.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The counters that are not zero.
static USED: Mutex<Vec<&Counter>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(crate) struct Counter {
    name: &'static str,
    calls: AtomicU64,
}

impl Counter {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, calls: AtomicU64::new(0) }
    }

    pub(crate) fn count(&'static self) {
        if self.calls.fetch_add(1, Relaxed) == 0 {
            USED.lock().unwrap().push(self);
        }
    }
}

pub(crate) fn of(name: &[u8]) -> u64 {
    let used = USED.lock().unwrap();
    let counter = used.iter().find(|counter| counter.name.as_bytes() == name);
    counter.map_or(0, |counter| counter.calls.load(Relaxed))
}
