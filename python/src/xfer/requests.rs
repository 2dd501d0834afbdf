//! The engine's requests as operations of a Python `Request`.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use rucx_xfer::{Lookup, Result, Status};

use super::memory::{Registered, RemoteMemory};
use crate::lock;
use crate::request::{Operation, Progress, Request, Value, Waiters};

/// The engine until it is closed. Its requests keep it running.
pub(super) type Slot = Mutex<Option<rucx_xfer::Engine>>;

/// The waker that the engine keeps until a transfer ends. It holds the transfer's local memory, so
/// that lasts even if Python drops the request.
struct OnEnd {
    waiters: Arc<Waiters>,
    registered: Mutex<Vec<Arc<Registered>>>,
}

impl OnEnd {
    fn release(&self) {
        let registered = std::mem::take(&mut *lock(&self.registered));
        drop(registered);
    }
}

impl Wake for OnEnd {
    fn wake(self: Arc<Self>) {
        self.release();
        self.waiters.wake_all();
    }
}

struct Started {
    request: Arc<rucx_xfer::Request>,
    _engine: Arc<Slot>,
}

impl Operation for Started {
    /// `OnEnd` wakes the request's waiters.
    fn poll(&mut self, _: &Waker) -> bool {
        self.request.test()
    }

    fn end(&mut self, reason: Status) -> Result<Value> {
        let is_timeout = reason == Status::TimedOut;
        let result = if is_timeout { self.request.time_out() } else { self.request.cancel() };
        result.map(|()| Value::NONE)
    }
}

/// The Python request for one that `engine` has started on the memory in `registered`.
pub(super) fn wrap(
    engine: &Arc<Slot>,
    mut request: rucx_xfer::Request,
    registered: Vec<Arc<Registered>>,
) -> Request {
    let waiters = Arc::<Waiters>::default();
    let on_end = Arc::new(OnEnd { waiters: waiters.clone(), registered: registered.into() });
    let waker = on_end.clone().into();
    if Pin::new(&mut request).poll(&mut Context::from_waker(&waker)).is_ready() {
        on_end.release();
    }
    let request = Arc::new(request);
    let started = Started { request: request.clone(), _engine: engine.clone() };
    Request::with_waiters(Progress::Transfer(request), started, waiters)
}

struct Finding {
    lookup: Option<Lookup>,
    found: Option<Result<rucx_xfer::RemoteMemory>>,
    peer: String,
    _engine: Arc<Slot>,
}

impl Operation for Finding {
    fn poll(&mut self, waker: &Waker) -> bool {
        if let Some(lookup) = &mut self.lookup
            && let Poll::Ready(found) = Pin::new(lookup).poll(&mut Context::from_waker(waker))
        {
            (self.lookup, self.found) = (None, Some(found));
        }
        self.found.is_some()
    }

    fn end(&mut self, reason: Status) -> Result<Value> {
        let lookup =
            self.lookup.take().filter(|lookup| lookup.test() || reason == Status::TimedOut);
        let found = self.found.take().or_else(|| Some(lookup?.wait(Duration::ZERO)));
        let remote = RemoteMemory { memory: found.ok_or(reason)??, peer: self.peer.clone() };
        Ok(Value::new(move || remote.clone()))
    }
}

/// The Python request for a search of `peer`'s memory.
pub(super) fn wrap_lookup(engine: &Arc<Slot>, lookup: Lookup, peer: String) -> Request {
    let finding = Finding { lookup: Some(lookup), found: None, peer, _engine: engine.clone() };
    Request::new(Progress::Elsewhere, finding)
}
