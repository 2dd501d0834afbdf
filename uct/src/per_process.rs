//! Statics that a forked child starts afresh, since a thread that it lacks may hold their locks.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicPtr, Ordering};

use rucx_ucs::fork::Origin;

/// One `T` for each process. It is never dropped.
pub(crate) struct PerProcess<T>(AtomicPtr<(Origin, T)>);

impl<T: Default + Sync + 'static> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value, if it has made one.
    pub(crate) fn get(&self) -> Option<&'static T> {
        self.load().1
    }

    pub(crate) fn get_or_default(&self) -> &'static T {
        loop {
            let old = match self.load() {
                (_, Some(value)) => return value,
                (old, None) => old,
            };
            // The loser of a race leaks its value, and uses the winner's.
            let new = Box::into_raw(Box::default());
            _ = self.0.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    fn load(&self) -> (*mut (Origin, T), Option<&'static T>) {
        let pointer = self.0.load(Ordering::Acquire);
        // SAFETY: the pointer is null, or a box that is never freed.
        let entry = unsafe { pointer.as_ref() };
        (pointer, entry.filter(|entry| !entry.0.is_inherited()).map(|entry| &entry.1))
    }
}
