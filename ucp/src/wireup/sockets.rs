//! A worker's listeners and dials, and the events that the async context queues for them.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rucx_ucs::table::Table;
use rucx_ucs::{Error, Result, Timer};
use rucx_uct::{Signaller, sockaddr};
use rustc_hash::FxHashMap;

use super::connection_request::ConnectionRequest;
use crate::context::Context;
use crate::ids::EndpointId;

pub(crate) enum SocketEvent {
    Call(ConnectionRequest),
    Answer(EndpointId, Result<sockaddr::Reply>),
    /// With `NONE`, it is the dial queue's timer.
    Expiry(EndpointId),
    /// A region at these addresses, which peers may hold open, has been revoked.
    Revoked(Range<u64>),
    /// It is time to look for atomics that a target has left waiting.
    AtomicsDue,
}

/// The queue of events from the async context to the worker.
pub(crate) struct SocketEvents {
    queue: Mutex<Vec<SocketEvent>>,
    /// The error for connection requests, while the worker admits no new peers.
    refusal: Mutex<Option<Error>>,
    signaller: Signaller,
}

impl SocketEvents {
    pub(super) fn queue(&self) -> MutexGuard<'_, Vec<SocketEvent>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn refusal(&self) -> MutexGuard<'_, Option<Error>> {
        self.refusal.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn post(&self, event: SocketEvent) {
        self.queue().push(event);
        self.signaller.notify();
    }
}

pub(crate) struct Sockets {
    pub(crate) inbox: Arc<SocketEvents>,
    pub(super) listeners: Table<Option<sockaddr::Listener>>,
    pub(super) dials: FxHashMap<EndpointId, (sockaddr::PendingDial, Option<Duration>)>,
}

impl Sockets {
    pub(crate) fn new(signaller: Signaller) -> Self {
        let inbox = Arc::new(SocketEvents {
            queue: Mutex::default(),
            refusal: Mutex::default(),
            signaller,
        });
        Self { inbox, listeners: Table::default(), dials: FxHashMap::default() }
    }

    /// A timer that tells an endpoint when `timeout`, or else the connect timeout, has passed.
    pub(crate) fn expiry(
        &self,
        context: &Context,
        endpoint: EndpointId,
        timeout: Option<Duration>,
    ) -> Timer {
        let timer = self.timer(context, endpoint);
        Instant::now()
            .checked_add(timeout.unwrap_or(context.config().connect_timeout()))
            .into_iter()
            .for_each(|due| timer.fire_at(due));
        timer
    }

    /// As [`expiry`](Self::expiry), but not set yet.
    pub(super) fn timer(&self, context: &Context, endpoint: EndpointId) -> Timer {
        let inbox = self.inbox.clone();
        context.uct().async_context().timer(move || inbox.post(SocketEvent::Expiry(endpoint)))
    }

    pub(crate) fn cancel_dial(&mut self, endpoint: EndpointId) {
        self.dials.remove(&endpoint);
    }
}
