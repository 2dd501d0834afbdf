//! How other threads reach a worker: a queue, a flag that `progress` reads, and a doorbell.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::unistd::{read, write};
use rucx_ucs::{Error, Result, descriptors};
use rustc_hash::FxHashMap;

use crate::link::LinkEvent;

/// The most unread notices of one link; later ones are dropped. ud's questions to a worker that makes
/// no progress get this far, and are asked again. Answers to out-of-band requests are notices too,
/// and come only once, so a requester must keep fewer than this unanswered.
const MAX_NOTICES: usize = 1024;

pub(crate) struct Mailbox {
    has_mail: AtomicBool,
    bell: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    mail: VecDeque<(u64, LinkEvent)>,
    /// How many of those events are notices, by link.
    notices: FxHashMap<u64, usize>,
    armed: bool,
    rung: bool,
    signalled: bool,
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
}

impl std::fmt::Debug for Signaller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Signaller")
    }
}

impl Mailbox {
    pub(crate) fn new() -> Result<Self> {
        let bell =
            descriptors::eventfd().map_err(|errno| Error::os("make a worker's doorbell", errno))?;
        Ok(Self { has_mail: AtomicBool::new(false), bell, state: Mutex::default() })
    }

    /// What queues events for the interface with this random id.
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
        state.mail.push_back((interface, event));
        self.has_mail.store(true, Ordering::Relaxed);
        self.ring_if_armed(&mut state);
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    pub(crate) fn take(&self) -> VecDeque<(u64, LinkEvent)> {
        let mut state = self.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        state.notices.clear();
        std::mem::take(&mut state.mail)
    }

    /// Drops the unread events, and all later ones. A link keeps its mailbox alive, so one that
    /// stayed in here would never end, and its peer would wait for good.
    pub(crate) fn close(&self) {
        self.lock().is_closed = true;
        drop(self.take());
    }

    /// Asks for the bell to be rung by the next event, unless one is waiting already.
    pub(crate) fn arm(&self) -> bool {
        let mut state = self.lock();
        if std::mem::take(&mut state.rung) {
            // It cannot fail: the counter is not zero.
            let _ = read(&self.bell, &mut [0; 8]);
        }
        state.armed = !std::mem::take(&mut state.signalled) && state.mail.is_empty();
        state.armed
    }

    /// Ends the armed state, with `wake` by ringing for a thread that still sleeps.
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
            let _ = write(&self.bell, &1_u64.to_ne_bytes());
            state.rung = true;
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
