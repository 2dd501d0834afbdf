//! The events and completions that the program has not taken yet, and the futures that wait for them.
//!
//! They have a lock of their own, so a task that polls never waits for the engine to finish a copy.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use rucx_ucp::{Error, Result, Status};
use rucx_ucs::fork::Origin;
use rustc_hash::FxHashMap;

use crate::outcome::lock;
use crate::{Caller, Completion, Event, Notification};

/// The most ended connections that are kept for a program which has taken none of their events.
/// Many programs never take events, and must not grow.
const MAX_UNSEEN_ENDS: usize = 4096;

#[derive(Default)]
pub(crate) struct Inbox {
    queues: Mutex<Queues>,
    /// The requests in progress, and the completions that have not been taken.
    pub(crate) outstanding: AtomicUsize,
}

/// Notifications can be taken alone, so they are kept apart. Sequence numbers give the common order.
#[derive(Default)]
pub(crate) struct Queues {
    last_sequence: u64,
    notifications: VecDeque<(u64, Notification)>,
    notification_bytes: usize,
    connection_events: BTreeMap<u64, Event>,
    /// The connected callers whose `CallerConnected` has not been taken.
    unseen_callers: FxHashMap<Caller, Unseen>,
    /// The same for connections that have ended, by their first event. These may be discarded.
    unseen_ends: BTreeMap<u64, Unseen>,
    completions: Vec<Completion>,
    last_waiter: u64,
    wakers: FxHashMap<u64, Waker>,
    is_closed: bool,
}

/// The sequence numbers of a connection's events.
#[derive(Clone, Copy)]
struct Unseen {
    first: u64,
    last: u64,
    last_notification: u64,
}

impl Inbox {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Queues> {
        lock(&self.queues)
    }

    pub(crate) fn take_completions(&self, queues: &mut Queues) -> Option<Vec<Completion>> {
        let count = Some(queues.completions.len()).filter(|&count| count > 0)?;
        self.outstanding.fetch_sub(count, Relaxed);
        Some(std::mem::take(&mut queues.completions))
    }
}

impl Queues {
    /// The number of unread notifications, and their bytes.
    pub(crate) fn unread(&self) -> (usize, usize) {
        (self.notifications.len(), self.notification_bytes)
    }

    pub(crate) fn push_completion(&mut self, completion: Completion) {
        self.completions.push(completion);
    }

    pub(crate) fn push_event(&mut self, event: Event) {
        self.last_sequence += 1;
        let sequence = self.last_sequence;
        let alone = Unseen { first: sequence, last: sequence, last_notification: 0 };
        let ended = match event {
            Event::Notification(notification) => {
                let caller = notification.caller.as_ref();
                if let Some(unseen) = caller.and_then(|it| self.unseen_callers.get_mut(it)) {
                    unseen.last_notification = sequence;
                }
                self.notification_bytes += notification.bytes.len();
                return self.notifications.push_back((sequence, notification));
            }
            Event::CallerConnected(ref caller) => {
                self.unseen_callers.insert(caller.clone(), alone);
                None
            }
            Event::CallerDisconnected { ref caller, .. } => {
                self.unseen_callers.remove(caller).map(|it| Unseen { last: sequence, ..it })
            }
            Event::ConnectionLost { .. } => Some(alone),
        };
        self.connection_events.insert(sequence, event);
        self.unseen_ends.extend(ended.map(|unseen| (unseen.first, unseen)));
        self.discard_unseen_ends();
    }

    /// Spares a caller with an unread notification, since the program will still hear of that one.
    fn discard_unseen_ends(&mut self) {
        let oldest_unread = self.notifications.front().map_or(u64::MAX, |unread| unread.0);
        while self.unseen_ends.len() > MAX_UNSEEN_ENDS
            && let Some(&Unseen { first, last, .. }) =
                self.unseen_ends.values().find(|it| it.last_notification < oldest_unread)
        {
            self.unseen_ends.remove(&first);
            self.connection_events.remove(&first);
            self.connection_events.remove(&last);
        }
    }

    pub(crate) fn pop_notification(&mut self) -> Option<Notification> {
        let (_, notification) = self.notifications.pop_front()?;
        self.notification_bytes -= notification.bytes.len();
        Some(notification)
    }

    pub(crate) fn pop_event(&mut self) -> Option<Event> {
        let oldest_unread = self.notifications.front().map_or(u64::MAX, |unread| unread.0);
        let earlier = self.connection_events.first_entry().filter(|it| *it.key() < oldest_unread);
        let Some((sequence, event)) = earlier.map(|entry| entry.remove_entry()) else {
            return self.pop_notification().map(Event::Notification);
        };
        self.unseen_ends.remove(&sequence);
        if let Event::CallerConnected(caller) = &event {
            self.unseen_callers.remove(caller);
        }
        Some(event)
    }

    /// Nothing more will be pushed.
    pub(crate) fn close(&mut self) {
        self.is_closed = true;
    }

    /// The futures to wake after a change.
    pub(crate) fn drain_wakers(&mut self) -> impl Iterator<Item = Waker> {
        self.wakers.drain().map(|(_, waker)| waker)
    }
}

/// An engine's next event, notification or batch of completions. Await it on any executor.
///
/// Any number may wait at once, and each item goes to one of them. It does not keep its engine
/// running: once that has been dropped and nothing is left, it fails with [`Status::Canceled`].
///
/// # Cancel safety
///
/// An item leaves its queue only in the poll that returns it, so dropping this loses nothing.
#[must_use = "nothing is taken until it is awaited"]
pub struct Next<T> {
    inbox: Arc<Inbox>,
    take: fn(&Inbox, &mut Queues) -> Option<T>,
    /// Its key among the wakers, once it has had to wait.
    waiter: Option<u64>,
    origin: Origin,
}

impl<T> Next<T> {
    pub(crate) fn new(inbox: &Arc<Inbox>, take: fn(&Inbox, &mut Queues) -> Option<T>) -> Self {
        Self { inbox: inbox.clone(), take, waiter: None, origin: Origin::here() }
    }
}

impl<T> Future for Next<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        // Cloning or dropping a waker runs the executor's code, so neither happens under the lock.
        let (this, waker) = (self.get_mut(), context.waker().clone());
        let mut queues = this.inbox.lock();
        if let Some(item) = (this.take)(&this.inbox, &mut queues) {
            return Poll::Ready(Ok(item));
        }
        if queues.is_closed {
            return Poll::Ready(Err(Error::new(Status::Canceled, "the engine has been dropped")));
        }
        let waiter = *this.waiter.get_or_insert_with(|| {
            queues.last_waiter += 1;
            queues.last_waiter
        });
        let _previous = queues.wakers.insert(waiter, waker);
        drop(queues);
        Poll::Pending
    }
}

impl<T> Drop for Next<T> {
    fn drop(&mut self) {
        // A forked child may have inherited the lock from a thread that it does not have.
        let waiter = self.waiter.filter(|_| !self.origin.is_inherited());
        let _waker = waiter.and_then(|waiter| self.inbox.lock().wakers.remove(&waiter));
    }
}

impl<T> fmt::Debug for Next<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use rucx_ucp::EndpointId;

    use super::*;
    use crate::EngineId;
    use crate::identity::ConnectionId;

    fn connect(queues: &mut Queues, number: u64) -> Caller {
        let connection = ConnectionId { owner: EngineId(number), endpoint: EndpointId::NONE };
        let address = ([127, 0, 0, 1], 1).into();
        let caller = Caller::new(connection, "caller:1".into(), EngineId(number), address);
        queues.push_event(Event::CallerConnected(caller.clone()));
        caller
    }

    fn disconnect(queues: &mut Queues, caller: Caller) {
        queues.push_event(Event::CallerDisconnected { caller, error: None });
    }

    #[test]
    fn only_callers_that_the_program_never_hears_of_are_forgotten() {
        let queues = &mut Queues::default();
        let seen = connect(queues, 0);
        queues.pop_event().unwrap();
        let notifying = connect(queues, 1);
        queues.push_event(Event::Notification(Notification {
            from: notifying.name().into(),
            bytes: vec![],
            engine_id: notifying.engine_id(),
            connection: notifying.connection(),
            caller: Some(notifying.clone()),
        }));
        [seen, notifying].into_iter().for_each(|caller| disconnect(queues, caller));
        let count = 3 * MAX_UNSEEN_ENDS as u64;
        for number in 2..count {
            let caller = connect(queues, number);
            disconnect(queues, caller);
        }

        let events = std::iter::from_fn(|| queues.pop_event()).map(|event| match event {
            Event::CallerConnected(caller) => ('+', caller.engine_id().0),
            Event::Notification(notification) => ('n', notification.engine_id.0),
            Event::CallerDisconnected { caller, .. } => ('-', caller.engine_id().0),
            Event::ConnectionLost { .. } => unreachable!(),
        });
        let latest = (count + 1 - MAX_UNSEEN_ENDS as u64..count).flat_map(|n| [('+', n), ('-', n)]);
        assert!(events.eq([('+', 1), ('n', 1), ('-', 0), ('-', 1)].into_iter().chain(latest)));
        assert!(queues.unseen_ends.is_empty() && queues.unseen_callers.is_empty());
    }

    #[test]
    fn a_dropped_future_leaves_no_waker() {
        let inbox = Arc::default();
        let mut next = Next::new(&inbox, |_, queues| queues.pop_event());
        for _ in 0..2 {
            assert!(Pin::new(&mut next).poll(&mut Context::from_waker(Waker::noop())).is_pending());
            assert_eq!(inbox.lock().wakers.len(), 1);
        }
        drop(next);
        assert!(inbox.lock().wakers.is_empty());
    }
}
