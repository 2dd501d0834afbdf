//! An operation in progress, and the buffer that it owns.
#![allow(unsafe_code)]

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use maybe_dangling::MaybeDangling;
use rucx_ucs::mode::{Local, Mode, Shared, Storable};
use rucx_ucs::table::Id;
use rucx_ucs::{Callback, Deadline, Error, Result, Status};

use super::Worker;
use super::state::{RequestState, State};
use crate::{Core, EndpointId, Failed, Posted};

/// An operation that hands back a `T`: its buffer, or the value that it fetched.
///
/// Test it, wait for it, await it or give it a callback, like [every request](crate::Waitable). It can
/// also be cancelled. If it is dropped, the operation goes on and its buffer is freed afterwards.
#[must_use = "the outcome of the operation is in the request"]
pub struct Request<T: Send + 'static, M: Mode = Local> {
    /// `None` once it has been handed back. Moving a bare `Box` would invalidate the core's pointer.
    value: Option<MaybeDangling<T>>,
    /// Puts what an atomic fetched into the value.
    fill: fn(&mut T, u64),
    /// `None` if the operation completed at once, or its outcome has been taken.
    running: Option<Running<M>>,
}

struct Running<M: Mode> {
    worker: Worker<M>,
    endpoint: EndpointId,
    slot: Id,
}

impl<T: Send + 'static, M: Mode> Request<T, M> {
    /// Starts an operation on `value`, which stays out of everyone's reach until it completes.
    #[inline]
    pub(super) fn start(
        worker: &Worker<M>,
        endpoint: EndpointId,
        value: T,
        fill: fn(&mut T, u64),
        post: impl FnOnce(&mut State<M>, &mut T, u64) -> Result<Posted>,
    ) -> Result<Self, Failed<T>> {
        let mut value = MaybeDangling::new(value);
        let mut state = worker.lock();
        let slot = state.requests.insert(RequestState::Running(None));
        let running = match post(&mut state, &mut value, slot.to_bits()) {
            Ok(Posted::InProgress) => Some(Running { worker: worker.clone(), endpoint, slot }),
            Ok(Posted::Done(fetched)) => {
                state.requests.remove(slot);
                fill(&mut value, fetched);
                None
            }
            Err(error) => {
                state.requests.remove(slot);
                return Err(Failed::new(error, MaybeDangling::into_inner(value)));
            }
        };
        Ok(Self { value: Some(value), fill, running })
    }

    /// Whether the operation is over, so that [`wait`](Self::wait) returns at once. It makes no progress.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.running.as_ref().is_none_or(|running| {
            matches!(running.worker.lock().requests.get(running.slot), Some(RequestState::Done(_)))
        })
    }

    /// Whether the operation is over, after making progress once if it was not.
    pub fn test(&self) -> bool {
        if let Some(running) = self.running.as_ref().filter(|_| !self.is_done()) {
            running.worker.progress();
        }
        self.is_done()
    }

    /// Makes progress until the operation is over, and says whether it is. It goes on if not.
    pub fn test_until(&self, deadline: impl Into<Deadline>) -> bool {
        let wait = |running: &Running<M>| running.worker.wait_until(deadline, || self.is_done());
        self.running.as_ref().map_or(Ok(()), wait).is_ok()
    }

    /// Calls `callback` [once](crate::Waitable::then) with the outcome: now, or else inside
    /// `progress`, where like a handler it cannot wait.
    pub fn then(mut self, callback: impl FnOnce(Result<T, Failed<T>>) + Storable<M>) {
        if let Some(callback) = self.detach(callback) {
            callback(self.wait(Deadline::NEVER));
        }
    }

    /// Leaves the value and `callback` to the worker, or returns `callback` if the operation is over.
    /// `callback` must be `Storable<M>`.
    #[inline]
    fn detach<F: FnOnce(Result<T, Failed<T>>) + 'static>(&mut self, callback: F) -> Option<F> {
        let Some(Running { worker, slot, .. }) = &self.running else { return Some(callback) };
        let mut state = lock_or_leak(worker, &mut self.value);
        let Some(request @ RequestState::Running(_)) = state.requests.get_mut(*slot) else {
            return Some(callback);
        };
        let (value, fill) = (self.value.take(), self.fill);
        let call = move |result: Result<u64>| callback(outcome(value, fill, result.map(Some)));
        // SAFETY: the value is `Send`, and both callers pass a callback that is `Storable<M>`.
        let detached = RequestState::Detached(unsafe { Callback::new(call) });
        let waker = std::mem::replace(request, detached);
        drop(state);
        drop((waker, self.running.take()));
        None
    }

    /// Makes progress until the operation is over. At the deadline it is [cancelled](Self::cancel).
    #[inline]
    pub fn wait(self, deadline: impl Into<Deadline>) -> Result<T, Failed<T>> {
        let waited = self
            .running
            .as_ref()
            .map_or(Ok(()), |running| running.worker.wait_until(deadline, || self.is_done()));
        self.conclude(|| waited.err().unwrap_or_else(|| Status::Canceled.into()))
    }

    /// Takes the buffer back now, with no help from the peer. If the operation was not over, it
    /// fails with [`Status::Canceled`], and may or may not take effect. On an adapter, that fails
    /// the connection too, so the call first waits until the messages that were sent have left.
    pub fn cancel(self) -> Result<T, Failed<T>> {
        self.conclude(|| Error::new(Status::Canceled, "the operation was cancelled"))
    }

    /// The outcome if there is one, and otherwise, after cancelling, `reason`.
    #[inline]
    fn conclude(mut self, reason: impl FnOnce() -> Error) -> Result<T, Failed<T>> {
        let Some(Running { worker, endpoint, slot }) = self.running.take() else {
            return self.hand_back(Ok(None));
        };
        let mut state = lock_or_leak(&worker, &mut self.value);
        let request = state.requests.remove(slot);
        if let Some(RequestState::Done(result)) = request {
            return self.hand_back(result.map(Some));
        }
        Core::cancel(&mut state.core, endpoint, slot.to_bits());
        drop(state);
        self.hand_back(Err(reason().context("delivery is unknown")))
    }

    #[inline]
    fn hand_back(&mut self, result: Result<Option<u64>>) -> Result<T, Failed<T>> {
        outcome(self.value.take(), self.fill, result)
    }
}

#[inline]
fn outcome<T>(
    value: Option<MaybeDangling<T>>,
    fill: fn(&mut T, u64),
    result: Result<Option<u64>>,
) -> Result<T, Failed<T>> {
    let value = value.expect("a request is not polled after it has completed");
    let mut value = MaybeDangling::into_inner(value);
    match result {
        Ok(fetched) => {
            fetched.into_iter().for_each(|fetched| fill(&mut value, fetched));
            Ok(value)
        }
        Err(error) => Err(Failed::new(error, value)),
    }
}

/// Locks the worker. That panics if called from a `tracing` subscriber inside the worker. The
/// buffer is then leaked, since the core still uses it.
#[inline]
fn lock_or_leak<'a, T, M: Mode>(
    worker: &'a Worker<M>,
    buffer: &mut Option<T>,
) -> M::Guard<'a, State<M>> {
    let kept = std::mem::ManuallyDrop::new(buffer.take());
    let state = worker.lock();
    *buffer = std::mem::ManuallyDrop::into_inner(kept);
    state
}

// The memory that a buffer lends does not move with the buffer.
impl<T: Send + 'static, M: Mode> Unpin for Request<T, M> {}

rucx_ucs::impl_waitable!([T: Send + 'static] Request<T, Local>);
rucx_ucs::impl_waitable!([T: Send + 'static] Request<T, Shared>);

impl<T: Send + 'static, M: Mode> Future for Request<T, M> {
    type Output = Result<T, Failed<T>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let Some(Running { worker, slot, .. }) = &this.running else {
            return Poll::Ready(this.hand_back(Ok(None)));
        };
        // Cloned and dropped with the state unlocked, since a waker is the user's code.
        let mut waker = Some(context.waker().clone());
        let mut state = worker.lock();
        if let Some(RequestState::Running(stored)) = state.requests.get_mut(*slot) {
            std::mem::swap(stored, &mut waker);
            return Poll::Pending;
        }
        let Some(RequestState::Done(result)) = state.requests.remove(*slot) else {
            unreachable!("a request is detached only when it is consumed")
        };
        drop(state);
        this.running = None;
        Poll::Ready(this.hand_back(result.map(Some)))
    }
}

impl<T: Send + 'static, M: Mode> Drop for Request<T, M> {
    #[inline]
    fn drop(&mut self) {
        let is_running = self.running.as_ref().is_some_and(|it| !it.worker.is_inherited());
        if is_running
            && self.detach(drop).is_some()
            && let Some(Running { worker, slot, .. }) = &self.running
        {
            let _done = worker.lock().requests.remove(*slot);
        }
    }
}

impl<T: Send + 'static, M: Mode> fmt::Debug for Request<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
