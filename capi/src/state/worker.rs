//! A worker's lock and state.
//!
//! As in UCX, callbacks run with the lock held, and may call back in. So the lock is reentrant,
//! and the state is only borrowed between callbacks.

use std::cell::{RefCell, RefMut};
use std::sync::atomic::AtomicBool;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use rucx_ucp::Signaller;
use rucx_ucp::raw::{Core, ListenerId};
use rustc_hash::FxHashMap;

use super::am_handler::Handler;
use super::endpoint::Handles;
use super::event_fd::EventFdRegistration;
use super::request::Pool;
use crate::bindings::*;

pub(crate) struct Worker {
    pub(crate) lock: Option<ReentrantMutex<()>>,
    // Declared before the state, so that it is dropped while the worker's descriptor is still open.
    pub(crate) event_fd: Option<EventFdRegistration>,
    pub(crate) state: RefCell<State>,
    pub(crate) signaller: Signaller,
    /// A signal that came while nobody slept still ends the next sleep.
    pub(crate) is_signalled: AtomicBool,
    pub(crate) client_id: u64,
    /// The program wants the data of active messages aligned.
    pub(crate) aligns_messages: bool,
    pub(crate) yields_when_idle: bool,
    pub(crate) thread_mode: ucs_thread_mode_t,
    pub(crate) name: String,
}

pub(crate) struct State {
    // Declared before the requests, so that it is dropped first and no operation outlives them.
    pub(crate) core: Core,
    pub(crate) requests: Pool,
    pub(crate) handlers: Vec<Option<Handler>>,
    pub(crate) endpoints: Handles,
    pub(crate) listeners: FxHashMap<ListenerId, ucp_listener_h>,
    /// The program has armed the descriptor, and may be asleep on it.
    pub(crate) is_armed: bool,
    pub(crate) idle_polls: u64,
}

/// A thread's exclusive access to a worker. It holds the lock, if the worker has one.
pub(crate) struct Entered<'a> {
    pub(crate) worker: &'a Worker,
    _guard: Option<ReentrantMutexGuard<'a, ()>>,
}

impl Worker {
    #[inline(always)]
    pub(crate) fn enter(&self) -> Entered<'_> {
        Entered { worker: self, _guard: self.lock.as_ref().map(ReentrantMutex::lock) }
    }

    /// As [`enter`](Self::enter), if that takes no lock.
    #[inline(always)]
    pub(crate) fn enter_unshared(&self) -> Option<Entered<'_>> {
        if self.lock.is_some() { None } else { Some(Entered { worker: self, _guard: None }) }
    }

    /// As [`enter`](Self::enter), for a thread that has entered already or a worker with no lock.
    #[inline(always)]
    pub(crate) unsafe fn assume_entered(&self) -> Entered<'_> {
        Entered { worker: self, _guard: None }
    }

    /// Runs `body` within the worker. It is compiled once with the lock and once without.
    #[inline(always)]
    pub(crate) fn with_entered<T>(&self, body: impl FnOnce(Entered<'_>) -> T) -> T {
        #[inline(never)]
        fn locked<T>(worker: &Worker, body: impl FnOnce(Entered<'_>) -> T) -> T {
            body(worker.enter())
        }

        match self.enter_unshared() {
            Some(entered) => body(entered),
            None => locked(self, body),
        }
    }

    pub(crate) fn handle(&self) -> ucp_worker_h {
        std::ptr::from_ref(self).cast_mut()
    }
}

impl Entered<'_> {
    #[inline(always)]
    pub(crate) fn state(&self) -> RefMut<'_, State> {
        self.worker.state.borrow_mut()
    }
}

impl State {
    /// Wakes the threads that sleep on the worker, so that they progress the new work and arm it again.
    #[inline(always)]
    pub(crate) fn wake_sleepers(&mut self) {
        self.core.wake_sleepers();
        if self.is_armed {
            self.disarm();
        }
    }

    /// Whether [`wake_sleepers`](Self::wake_sleepers) has anything to do.
    #[inline(always)]
    pub(crate) fn has_sleepers(&self) -> bool {
        self.core.is_armed() || self.is_armed
    }

    #[cold]
    #[inline(never)]
    fn disarm(&mut self) {
        self.is_armed = false;
        self.core.signaller().signal();
    }
}
