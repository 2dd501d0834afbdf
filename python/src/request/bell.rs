//! What makes an event loop's [doorbell](super::doorbell) readable.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::eventfd::EventFd;

/// The side of a doorbell that any thread may ring.
pub(super) struct Bell {
    pub(super) event: EventFd,
    /// A poll is running or due, so ringing needs no system call.
    pub(super) is_due: AtomicBool,
    pub(super) is_event_set: AtomicBool,
    pub(super) tokens: Mutex<Vec<u64>>,
}

impl Bell {
    pub(super) fn ring(&self) {
        if !self.is_due.swap(true, SeqCst) {
            // It fails only if the counter is full, and is then readable anyway.
            let _ = self.event.write(1);
            self.is_event_set.store(true, SeqCst);
        }
    }
}
