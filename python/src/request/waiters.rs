//! The threads and tasks that wait for one thing.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::lock;

/// A list of wakers. It is a waker itself, which wakes and forgets them all.
#[derive(Default)]
pub(crate) struct Waiters(Mutex<Vec<Waker>>);

impl Waiters {
    pub(crate) fn add(&self, waker: &Waker) {
        let mut wakers = lock(&self.0);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    pub(crate) fn remove(&self, waker: &Waker) {
        lock(&self.0).retain(|known| !known.will_wake(waker));
    }

    pub(crate) fn wake_all(&self) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}
