//! An operation in flight, which owns its buffer.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{self, Poll, Waker};

use maybe_dangling::MaybeDangling;
use rucx_ucs::mode::{Local, Mode, Shared, Storable};
use rucx_ucs::{Callback, Deadline, Error, Result, Status};
use rucx_uct::Operand;

use super::worker::{OnCompletion, Worker};
use crate::raw::{Data, Outcome, Posted, Receipt, RequestId, Requeued};

/// An operation that yields a `T` and has the buffer `B` until then. Test it, wait for it, await
/// it or give it a callback, like [every request](crate::Waitable).
///
/// Dropping a request never blocks. A receive or a read is cancel-safe: until it has given its result,
/// dropping it leaves the message first in line, even if all of it had arrived. Anything else goes
/// on, and the worker frees the buffer afterwards.
#[must_use = "dropping a request cancels a receive, and loses the result of any other operation"]
pub struct Request<T, B = (), M: Mode = Local> {
    /// `None` once the result has been given.
    parts: ManuallyDrop<Option<Parts<T, B, M>>>,
}

/// The fields are written once and nothing takes their address, so they
/// stay in registers; copying them through memory would cost as much as a small message.
struct Parts<T, B, M: Mode> {
    /// `Some` if the core has a request, or if the operation has consumed a message.
    worker: Option<Worker<M>>,
    /// `NONE` if the operation was over at once. The next four fields are then its outcome.
    id: RequestId,
    word: u64,
    len: usize,
    receipt: Receipt,
    error: Option<Box<Error>>,
    /// Moving a bare `Box` or `&mut` would invalidate the core's pointer.
    buffer: MaybeDangling<B>,
    lend: fn(&mut B) -> Data,
    output: fn(u64, usize) -> T,
    /// `None` for a request in a scope, which disposes of it.
    dispose: Option<Dispose<B, M>>,
}

/// An operation whose result nobody will ask for.
pub(super) struct DroppedRequest<B> {
    /// `NONE` if the operation was over at once, with `outcome`.
    pub(super) id: RequestId,
    pub(super) outcome: Outcome,
    pub(super) buffer: MaybeDangling<B>,
    pub(super) lend: fn(&mut B) -> Data,
}

type Dispose<B, M> = fn(Worker<M>, Posted, MaybeDangling<B>, fn(&mut B) -> Data);

impl<T, B: Operand, M: Mode> Request<T, B, M> {
    #[inline(always)]
    pub(super) fn new(
        worker: &Worker<M>,
        posted: Posted,
        buffer: ManuallyDrop<MaybeDangling<B>>,
        lend: fn(&mut B) -> Data,
        output: fn(u64, usize) -> T,
        dispose: Option<Dispose<B, M>>,
    ) -> Self {
        let (id, word, len, receipt, error) = match posted {
            Posted::Pending(id) => (id, 0, 0, Receipt::NONE, None),
            Posted::Done(Outcome { word, len, receipt, error }) => {
                (RequestId::NONE, word, len, receipt, error.map(Box::new))
            }
        };
        let worker = (id != RequestId::NONE || receipt.is_some()).then(|| worker.clone());
        let buffer = ManuallyDrop::into_inner(buffer);
        let parts = Parts { worker, id, word, len, receipt, error, buffer, lend, output, dispose };
        Self { parts: ManuallyDrop::new(Some(parts)) }
    }

    /// The core's request, unless the operation was over at once.
    #[inline(always)]
    pub(super) fn in_core(&self) -> Option<(&Worker<M>, RequestId)> {
        let parts = self.parts.as_ref().filter(|parts| parts.id != RequestId::NONE)?;
        Some((parts.worker.as_ref()?, parts.id))
    }

    /// Drops the request if nothing is left to do for it: it was over at once, with no error and no
    /// message to put back.
    #[inline(always)]
    pub(super) fn unless_settled(self) -> Option<Self> {
        let mut this = ManuallyDrop::new(self);
        let parts = this.parts.as_mut()?;
        if parts.worker.is_some() || parts.error.is_some() {
            return Some(ManuallyDrop::into_inner(this));
        }
        // SAFETY: the request is never dropped, and its other parts own nothing.
        unsafe { std::ptr::drop_in_place(&raw mut parts.buffer) };
        None
    }

    /// Gives up the result. The caller must keep the buffer until the core's request has ended.
    #[inline(always)]
    pub(super) fn take_dropped(&mut self) -> Option<DroppedRequest<B>> {
        let Parts { id, word, len, receipt, error, buffer, lend, .. } = self.parts.take()?;
        let outcome = Outcome { word, len, receipt, error: error.map(|error| *error) };
        Some(DroppedRequest { id, outcome, buffer, lend })
    }

    /// Whether the operation has ended. This does not drive the worker.
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.in_core().is_none_or(|(worker, id)| worker.lock().core.is_done(id))
    }

    /// Whether the operation has ended, after driving the worker once if it had not.
    #[inline]
    pub fn test(&self) -> bool {
        if self.is_done() {
            return true;
        }
        if let Some((worker, _)) = self.in_core() {
            worker.progress();
        }
        self.is_done()
    }

    /// Drives the worker until the operation ends, and says whether it has. It goes on if not.
    pub fn test_until(&self, deadline: impl Into<Deadline>) -> bool {
        self.in_core().is_none_or(|(worker, id)| {
            worker.wait_until(deadline, || worker.lock().core.is_done(id)).is_ok()
        })
    }

    /// Waits for the result, and hands the buffer back with it.
    ///
    /// At the deadline the operation is given up, as in [`Operation::wait`](crate::Operation::wait).
    #[inline(always)]
    pub fn wait(self, deadline: impl Into<Deadline>) -> B::With<T> {
        let deadline = deadline.into();
        ManuallyDrop::new(self).wait_in_place(deadline)
    }

    #[inline(always)]
    pub(super) fn wait_in_place(&mut self, deadline: Deadline) -> B::With<T> {
        let Some(Parts { worker, id, word, len, error, buffer, lend, output, .. }) =
            self.parts.take()
        else {
            panic!("a request gives its result once");
        };
        // `lock` panics if this runs inside a packer or a subscriber. The core then still has the
        // buffer, so it must leak. The other two leak so that they can stay in registers.
        let (buffer, worker, error) =
            (ManuallyDrop::new(buffer), ManuallyDrop::new(worker), ManuallyDrop::new(error));
        let result = match worker.as_ref().filter(|_| id != RequestId::NONE) {
            None => ManuallyDrop::into_inner(error).map_or(Ok((word, len)), |error| Err(*error)),
            Some(in_core) => {
                let taken = in_core.lock().core.take(id);
                let Some(outcome) = taken else {
                    let in_core = in_core.clone();
                    drop(ManuallyDrop::into_inner(worker));
                    let mut buffer = ManuallyDrop::into_inner(buffer);
                    let lent = ((&raw mut buffer).cast::<B>(), lend);
                    // SAFETY: this is the request's buffer, in a transparent wrapper.
                    let outcome =
                        unsafe { finish_with(&in_core, id, deadline, lent) }.into_result();
                    let buffer = MaybeDangling::into_inner(buffer);
                    return buffer.with(outcome.map(|(word, len)| output(word, len)));
                };
                outcome.into_result()
            }
        };
        drop(ManuallyDrop::into_inner(worker));
        let buffer = MaybeDangling::into_inner(ManuallyDrop::into_inner(buffer));
        match result {
            Ok((word, len)) => buffer.with(Ok(output(word, len))),
            Err(error) => buffer.with(Err(error)),
        }
    }

    /// Calls `callback` [once](crate::Waitable::then) with the result and the buffer: now, or else
    /// inside the call on the worker that completes the operation.
    pub fn then(mut self, callback: impl FnOnce(B::With<T>) + Storable<M>)
    where
        T: 'static,
        B: Storable<M>,
    {
        if let Some((worker, id)) = self.in_core().map(|(worker, id)| (worker.clone(), id))
            && let mut state = worker.lock()
            && !state.core.is_done(id)
            && let Some(Parts { buffer, output, .. }) = self.parts.take()
        {
            let call = move |result: Result<(u64, usize)>| {
                let result = result.map(|(word, len)| output(word, len));
                callback(MaybeDangling::into_inner(buffer).with(result));
            };
            // SAFETY: the callback and the buffer are `Storable<M>`.
            let _waker = state.notify(id, OnCompletion::Call(unsafe { Callback::new(call) }));
            return drop(state);
        }
        callback(self.wait(Deadline::NEVER));
    }

    /// Asks for the operation to be cancelled. It then either fails with
    /// [`Canceled`](crate::Status::Canceled) and has had no effect, or takes its normal course.
    pub fn cancel(&self) {
        if let Some((worker, id)) = self.in_core() {
            worker.change(|state| state.core.cancel(id));
        }
    }
}

rucx_ucs::impl_waitable!([T: 'static, B: Operand + 'static] Request<T, B, Local>);
rucx_ucs::impl_waitable!([T: 'static, B: Operand + Send + 'static] Request<T, B, Shared>);

impl<T, B: Operand, M: Mode> Future for Request<T, B, M> {
    type Output = B::With<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if self.in_core().is_some_and(|(worker, id)| register_waker(worker, id, context.waker())) {
            return Poll::Pending;
        }
        Poll::Ready(self.wait_in_place(Deadline::NEVER))
    }
}

/// Waits for a request, and gives it up at the deadline. If a handler panics, it gives it up and
/// passes the outcome to `on_unwind`, since a receive may have completed by then.
#[inline(never)]
pub(super) fn finish<M: Mode>(
    worker: &Worker<M>,
    id: RequestId,
    deadline: Deadline,
    on_unwind: &mut dyn FnMut(Outcome),
) -> Outcome {
    struct Unfinished<'a, M: Mode>(&'a Worker<M>, RequestId, &'a mut dyn FnMut(Outcome));

    impl<M: Mode> Drop for Unfinished<'_, M> {
        fn drop(&mut self) {
            (self.2)(give_up(self.0, self.1, Status::Canceled.into()));
        }
    }

    let unfinished = Unfinished(worker, id, on_unwind);
    let waited = worker.wait_until(deadline, || worker.lock().core.is_done(id));
    let outcome = worker.lock().core.take(id);
    let outcome = outcome
        .unwrap_or_else(|| give_up(worker, id, waited.err().unwrap_or(Status::TimedOut.into())));
    std::mem::forget(unfinished);
    outcome
}

/// [`finish`], for a request whose buffer the caller has.
///
/// # Safety
///
/// `buffer` must be the request's, and nothing else may use it during the call.
#[inline(always)]
pub(super) unsafe fn finish_with<B, M: Mode>(
    worker: &Worker<M>,
    id: RequestId,
    deadline: Deadline,
    (buffer, lend): (*mut B, fn(&mut B) -> Data),
) -> Outcome {
    // SAFETY: the request has ended when this runs, so the core no longer uses the buffer.
    finish(worker, id, deadline, &mut |outcome| unsafe {
        put_back(worker, &outcome, || lend(&mut *buffer))
    })
}

/// Returns the message of a receive that has completed to the worker. Any other outcome is ignored.
///
/// # Safety
///
/// `lend` must describe the receive's buffer, which must stay until this has returned.
pub(super) unsafe fn put_back<M: Mode>(
    worker: &Worker<M>,
    outcome: &Outcome,
    lend: impl FnOnce() -> Data,
) {
    if outcome.receipt.is_some() {
        let data = lend();
        // SAFETY: passed on to the caller.
        worker.change(|state| unsafe { state.core.put_back(outcome, data) });
    }
}

/// Ends a request now, and returns its outcome. The message of a receive stays in the worker.
#[cold]
pub(super) fn give_up<M: Mode>(worker: &Worker<M>, id: RequestId, reason: Error) -> Outcome {
    let abandon = |reason| worker.change(|state| state.core.abandon(id, reason));
    match worker.change(|state| state.core.requeue(id)) {
        Requeued::No => abandon(reason),
        Requeued::Draining => {
            // Abandoning the reads that an adapter has begun would cost the connection.
            let has_drained = !std::thread::panicking() && drain(worker, id);
            let outcome = abandon(reason.clone());
            if has_drained { requeued(&reason) } else { outcome }
        }
        _ => requeued(&reason),
    }
}

/// Waits for the reads of a requeued receive, and says whether they have ended. A handler's panic
/// stays here, since unwinding would end the borrows of buffers that the core still has.
fn drain<M: Mode>(worker: &Worker<M>, id: RequestId) -> bool {
    let deadline = Deadline::from(worker.lock().core.drain_limit(id)).start();
    let is_done = || worker.lock().core.is_done(id);
    while !is_done() && !deadline.has_passed() {
        if rucx_ucs::unwind::contain(|| worker.wait_until(deadline, is_done)).is_some() {
            break;
        }
    }
    is_done()
}

fn requeued(reason: &Error) -> Outcome {
    Error::new(reason.status(), format!("{reason}; the message is kept for the next receive"))
        .into()
}

/// Has `waker` woken when the request completes. False if it has already.
fn register_waker<M: Mode>(worker: &Worker<M>, id: RequestId, waker: &Waker) -> bool {
    let waker = waker.clone();
    let mut state = worker.lock();
    let is_pending = !state.core.is_done(id);
    if is_pending {
        let _previous = state.notify(id, OnCompletion::Task(waker));
        drop(state);
    }
    is_pending
}

// The memory that a buffer lends does not move with the buffer.
impl<T, B, M: Mode> Unpin for Request<T, B, M> {}

/// Takes care of an operation whose result nobody will ask for. A receive puts its message back,
/// and the buffer of anything that goes on is left to the worker.
#[inline(never)]
pub(super) fn dispose<B: Storable<M>, M: Mode>(
    worker: Worker<M>,
    posted: Posted,
    buffer: MaybeDangling<B>,
    lend: fn(&mut B) -> Data,
) {
    if worker.is_inherited() {
        return;
    }
    // The buffer leaks if `lock` panics, as it does inside a packer or a subscriber.
    let buffer = ManuallyDrop::new(buffer);
    let (ended, _waker) = match posted {
        Posted::Done(outcome) => (Some((outcome, ManuallyDrop::into_inner(buffer))), None),
        Posted::Pending(id) => worker.change(|state| {
            state.core.cancel_receive(id);
            let is_requeued = state.core.requeue(id) == Requeued::Now;
            let outcome = if is_requeued { Some(Outcome::default()) } else { state.core.take(id) };
            let buffer = ManuallyDrop::into_inner(buffer);
            if let Some(outcome) = outcome {
                return (Some((outcome, buffer)), None);
            }
            // SAFETY: `B` is `Storable<M>`.
            let free = unsafe { Callback::new(move |_| drop(buffer)) };
            (None, state.notify(id, OnCompletion::Call(free)))
        }),
    };
    if let Some((outcome, mut buffer)) = ended {
        // SAFETY: this is the operation's buffer.
        unsafe { put_back(&worker, &outcome, || lend(&mut buffer)) };
    }
}

impl<T, B, M: Mode> Drop for Request<T, B, M> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the parts are not used again.
        let Some(parts) = (unsafe { ManuallyDrop::take(&mut self.parts) }) else { return };
        let Parts { worker, id, word, len, receipt, buffer, lend, dispose, .. } = parts;
        if let (Some(worker), Some(dispose)) = (worker, dispose) {
            let posted = match id {
                RequestId::NONE => Posted::Done(Outcome { word, len, receipt, error: None }),
                id => Posted::Pending(id),
            };
            dispose(worker, posted, buffer, lend);
        }
    }
}

impl<T, B: Operand, M: Mode> fmt::Debug for Request<T, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.in_core().map(|(_, id)| id)).finish()
    }
}
