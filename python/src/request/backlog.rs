//! Requests that take an item from a queue, and put it back if they are dropped before it is read.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use rucx_ucs::{Result, Status};

use super::operation::{Source, gave_up};
use super::{Operation, Value, Waiters};
use crate::lock;

/// The items that dropped requests had taken. They come before those that are still in the queue.
pub(crate) struct Backlog<T> {
    /// By the order in which they left the queue.
    items: Mutex<BTreeMap<u64, T>>,
    taken: AtomicU64,
    waiters: Waiters,
    /// Interrupts a wait that no waker reaches.
    signal: Box<dyn Fn() + Send + Sync>,
}

impl<T: Into<Value> + Send + 'static> Backlog<T> {
    pub(crate) fn new(signal: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        let (items, taken, waiters) = Default::default();
        Arc::new(Self { items, taken, waiters, signal: Box::new(signal) })
    }

    /// Takes the oldest item here that `is_wanted`, or else that of the cancel-safe future `next`.
    /// `lack` is what a timeout says.
    pub(crate) fn take_or(
        self: &Arc<Self>,
        is_wanted: fn(&T) -> bool,
        lack: &'static str,
        next: impl Future<Output = Result<T>> + Send + 'static,
    ) -> impl Operation + 'static {
        let (backlog, next) = (self.clone(), Source::new(next));
        Take { backlog, is_wanted, next, lack, item: None, waker: None }
    }

    /// Takes every item that `is_wanted`, oldest first.
    pub(crate) fn take_all(&self, is_wanted: fn(&T) -> bool) -> Vec<T> {
        let mut items = lock(&self.items);
        items.extract_if(.., |_, item| is_wanted(item)).map(|(_, item)| item).collect()
    }
}

struct Take<T> {
    backlog: Arc<Backlog<T>>,
    is_wanted: fn(&T) -> bool,
    next: Source<T>,
    lack: &'static str,
    item: Option<Result<(u64, T)>>,
    /// The request's waker, once it is among the backlog's.
    waker: Option<Waker>,
}

impl<T: Into<Value> + Send> Operation for Take<T> {
    fn poll(&mut self, waker: &Waker) -> bool {
        let Self { backlog, is_wanted, next, item, .. } = self;
        if item.is_none() {
            backlog.waiters.add(self.waker.get_or_insert_with(|| waker.clone()));
            *item = lock(&backlog.items).extract_if(.., |_, item| is_wanted(item)).next().map(Ok);
        }
        if item.is_none()
            && let Poll::Ready(result) = next.poll(waker)
        {
            *item = Some(result.map(|item| (backlog.taken.fetch_add(1, Relaxed), item)));
        }
        item.is_some()
    }

    fn end(&mut self, reason: Status) -> Result<Value> {
        let (_, item) = self.item.take().unwrap_or_else(|| Err(gave_up(reason, self.lack)))?;
        Ok(item.into())
    }

    fn is_receive(&self) -> bool {
        true
    }
}

impl<T> Drop for Take<T> {
    fn drop(&mut self) {
        let Backlog { items, waiters, signal, .. } = &*self.backlog;
        if let Some(waker) = &self.waker {
            waiters.remove(waker);
        }
        if let Some(Ok((order, item))) = self.item.take() {
            lock(items).insert(order, item);
            waiters.wake_all();
            signal();
        }
    }
}
