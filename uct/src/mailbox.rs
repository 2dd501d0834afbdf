//! How other threads reach a worker: a queue, a flag that `progress` reads, and a doorbell.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam::queue::SegQueue;
use nix::unistd::{read, write};
use rucx_ucs::{Error, Result, descriptors};
use rustc_hash::FxHashMap;

use crate::link::LinkEvent;

/// The most unread notices of one link; later ones are dropped. ud's status requests to a worker
/// that makes no progress reach this limit, and are repeated. Answers to out-of-band requests are
/// notices too and are not repeated, so a requester must keep fewer than this outstanding.
const MAX_NOTICES: usize = 1024;

pub(crate) struct Mailbox {
    has_mail: AtomicBool,
    doorbell: OwnedFd,
    /// Pushed to under `state`'s lock, so that arming cannot miss an event, and popped without it.
    mail: SegQueue<(u64, LinkEvent)>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How many queued events are notices, by link.
    notices: FxHashMap<u64, usize>,
    armed: bool,
    rung: bool,
    signalled: bool,
    notified: bool,
    is_closed: bool,
}

/// Wakes a sleeping worker from any thread.
#[derive(Clone)]
pub struct Signaller(pub(crate) Arc<Mailbox>);

impl Signaller {
    /// Ends the worker's sleep, if any, and makes its next `arm` refuse.
    pub fn signal(&self) {
        let mut state = self.0.lock();
        state.signalled = true;
        self.0.ring_if_armed(&mut state);
    }

    /// Ends the worker's sleep, if any, and has its core report
    /// [`Event::Notified`](crate::Event::Notified). So a layer need not poll a queue of its own.
    pub fn notify(&self) {
        let mut state = self.0.lock();
        state.notified = true;
        self.0.has_mail.store(true, Ordering::Relaxed);
        self.0.ring_if_armed(&mut state);
    }
}

impl std::fmt::Debug for Signaller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Signaller")
    }
}

impl Mailbox {
    pub(crate) fn new() -> Result<Self> {
        let doorbell =
            descriptors::eventfd().map_err(|errno| Error::os("make a worker's doorbell", errno))?;
        Ok(Self {
            has_mail: AtomicBool::new(false),
            doorbell,
            mail: SegQueue::new(),
            state: Mutex::default(),
        })
    }

    /// A closure that queues events for the interface with this id.
    pub(crate) fn slot(self: &Arc<Self>, interface: u64) -> impl Fn(LinkEvent) + use<> {
        let mailbox = self.clone();
        move |event| mailbox.post(interface, event)
    }

    fn post(&self, interface: u64, event: LinkEvent) {
        let mut state = self.lock();
        if state.is_closed {
            return;
        }
        if let LinkEvent::Notice { link, .. } = &event {
            let unread = state.notices.entry(*link).or_default();
            if *unread == MAX_NOTICES {
                return;
            }
            *unread += 1;
        }
        self.mail.push((interface, event));
        self.has_mail.store(true, Ordering::Relaxed);
        self.ring_if_armed(&mut state);
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    /// The events that are queued now. Later ones wait for the next call, so that this one ends.
    pub(crate) fn take(&self) -> impl Iterator<Item = (u64, LinkEvent)> {
        let mut state = self.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        state.notices.clear();
        std::iter::from_fn(|| self.mail.pop()).take(self.mail.len())
    }

    /// Whether there has been a notification since this was last asked. Ask after [`take`](Self::take).
    pub(crate) fn take_notification(&self) -> bool {
        std::mem::take(&mut self.lock().notified)
    }

    /// Drops the unread events, and all later ones. A link keeps its mailbox alive, so a link that
    /// stayed queued would never close, and its peer would wait for ever.
    pub(crate) fn close(&self) {
        self.lock().is_closed = true;
        self.take().for_each(drop);
    }

    /// Arms the doorbell for the next event. Returns false if an event or a signal is already
    /// waiting.
    pub(crate) fn arm(&self) -> bool {
        let mut state = self.lock();
        if std::mem::take(&mut state.rung) {
            // It cannot fail: the counter is not zero.
            let _ = read(&self.doorbell, &mut [0; 8]);
        }
        state.armed =
            !std::mem::take(&mut state.signalled) && !state.notified && self.mail.is_empty();
        state.armed
    }

    /// Ends the armed state. With `wake`, it rings the doorbell for a thread that still sleeps.
    pub(crate) fn disarm(&self, wake: bool) {
        let mut state = self.lock();
        if wake {
            self.ring_if_armed(&mut state);
        }
        state.armed = false;
    }

    fn ring_if_armed(&self, state: &mut State) {
        if std::mem::take(&mut state.armed) {
            // It cannot fail: the counter is at most one.
            let _ = write(&self.doorbell, &1_u64.to_ne_bytes());
            state.rung = true;
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}
