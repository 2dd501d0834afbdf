//! An operation in flight, which owns its buffer.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{self, Poll, Waker};

use rucx_ucs::mode::{Local, Mode, Storable, Stored};
use rucx_ucs::{Deadline, Error, Status};

use super::buffer::Operand;
use super::worker::{Heir, Worker};
use crate::raw::{Outcome, Posted, RequestId};

/// An operation that yields a `T` and has the buffer `B` until then. Test it, wait for it or await it.
///
/// Dropping a request never blocks. A receive that has not matched is cancelled; anything else goes
/// on, and the worker frees the buffer afterwards.
#[must_use = "dropping a request cancels a receive, and loses the result of any operation"]
pub struct Request<T, B = (), M: Mode = Local> {
    /// `None` once the result has been given.
    parts: ManuallyDrop<Option<Parts<T, B, M>>>,
}

/// Plain words that are written once, and whose address nothing takes. So they
/// stay in registers; copying them through memory would cost as much as a small message.
struct Parts<T, B, M: Mode> {
    /// There if the core has a request, whose id is then `word`.
    worker: Option<Worker<M>>,
    word: u64,
    len: usize,
    error: Option<Box<Error>>,
    buffer: B,
    output: fn(u64, usize) -> T,
    /// Wraps the buffer for the worker to keep. A request in a scope has none.
    bequeath: Option<fn(B) -> Heir<M>>,
}

/// How an owned buffer outlives its request.
pub(super) fn orphan<B: Storable<M>, M: Mode>(buffer: B) -> Heir<M> {
    // SAFETY: `B` is `Storable<M>`, and the box is only ever dropped.
    Heir::Orphan(unsafe { Stored::new(Box::new(buffer) as Box<dyn Any>) })
}

impl<T, B: Operand, M: Mode> Request<T, B, M> {
    #[inline(always)]
    pub(super) fn new(
        worker: &Worker<M>,
        posted: Posted,
        buffer: ManuallyDrop<B>,
        output: fn(u64, usize) -> T,
        bequeath: Option<fn(B) -> Heir<M>>,
    ) -> Self {
        let (worker, word, len, error) = match posted {
            Posted::Pending(id) => (Some(worker.clone()), id.to_bits(), 0, None),
            Posted::Done(Outcome { word, len, error }) => (None, word, len, error.map(Box::new)),
        };
        let buffer = ManuallyDrop::into_inner(buffer);
        Self {
            parts: ManuallyDrop::new(Some(Parts {
                worker,
                word,
                len,
                error,
                buffer,
                output,
                bequeath,
            })),
        }
    }

    /// The core's request, unless the operation was over at once.
    #[inline(always)]
    pub(super) fn in_core(&self) -> Option<(&Worker<M>, RequestId)> {
        let parts = self.parts.as_ref()?;
        Some((parts.worker.as_ref()?, RequestId::from_bits(parts.word)))
    }

    /// Gives up the result. The buffer comes too if the core may still have it, and the caller must
    /// then keep it until the core's request has ended.
    #[inline]
    pub(super) fn surrender(&mut self) -> (Option<Box<Error>>, Option<B>) {
        let Some(Parts { worker, error, buffer, .. }) = self.parts.take() else {
            return (None, None);
        };
        (error, worker.map(|_| buffer))
    }

    /// Whether the operation has ended. This does not drive the worker.
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.in_core().is_none_or(|(worker, id)| worker.lock().core.is_done(id))
    }

    /// Whether the operation has ended, after driving the worker once if it had not.
    #[inline]
    pub fn test(&mut self) -> bool {
        if self.is_done() {
            return true;
        }
        if let Some((worker, _)) = self.in_core() {
            worker.progress();
        }
        self.is_done()
    }

    /// Drives the worker until the operation ends, and says whether it has. It goes on if not.
    pub fn test_until(&mut self, deadline: impl Into<Deadline>) -> bool {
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
        let Some(Parts { worker, word, len, error, buffer, output, .. }) = self.parts.take() else {
            panic!("a request gives its result once");
        };
        // Locking panics within a packer or a subscriber, and the core then still has the buffer.
        let buffer = ManuallyDrop::new(buffer);
        let result = match (error, worker) {
            (Some(error), _) => Err(*error),
            (None, None) => Ok((word, len)),
            (None, Some(worker)) => {
                let id = RequestId::from_bits(word);
                let taken = worker.lock().core.take(id);
                match taken {
                    Some(outcome) => outcome.into_result(),
                    None => {
                        let buffer = ManuallyDrop::into_inner(buffer);
                        let outcome = finish(&worker.clone(), id, deadline).into_result();
                        return buffer.with(outcome.map(|(word, len)| output(word, len)));
                    }
                }
            }
        };
        let buffer = ManuallyDrop::into_inner(buffer);
        match result {
            Ok((word, len)) => buffer.with(Ok(output(word, len))),
            Err(error) => buffer.with(Err(error)),
        }
    }

    /// Asks for the operation to be cancelled. It then either fails with
    /// [`Canceled`](crate::Status::Canceled) and has had no effect, or takes its normal course.
    pub fn cancel(&self) {
        if let Some((worker, id)) = self.in_core() {
            worker.change(|state| state.core.cancel(id));
        }
    }
}

impl<T, B: Operand, M: Mode> Future for Request<T, B, M> {
    type Output = B::With<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if self.in_core().is_some_and(|(worker, id)| enlist(worker, id, context.waker())) {
            return Poll::Pending;
        }
        Poll::Ready(self.wait_in_place(Deadline::NEVER))
    }
}

/// Waits for a request, and gives it up at the deadline or if a handler panics.
#[inline(never)]
pub(super) fn finish<M: Mode>(worker: &Worker<M>, id: RequestId, deadline: Deadline) -> Outcome {
    struct Unfinished<'a, M: Mode>(&'a Worker<M>, RequestId);

    impl<M: Mode> Drop for Unfinished<'_, M> {
        fn drop(&mut self) {
            give_up(self.0, self.1, Status::Canceled.into());
        }
    }

    let unfinished = Unfinished(worker, id);
    let waited = worker.wait_until(deadline, || worker.lock().core.is_done(id));
    let outcome = worker.lock().core.take(id);
    std::mem::forget(unfinished);
    outcome.unwrap_or_else(|| give_up(worker, id, waited.err().unwrap_or(Status::TimedOut.into())))
}

#[cold]
pub(super) fn give_up<M: Mode>(worker: &Worker<M>, id: RequestId, reason: Error) -> Outcome {
    worker.change(|state| state.core.abandon(id, reason))
}

/// Has `waker` woken when the request completes. False if it has already.
fn enlist<M: Mode>(worker: &Worker<M>, id: RequestId, waker: &Waker) -> bool {
    let waker = waker.clone();
    let mut state = worker.lock();
    let is_pending = !state.core.is_done(id);
    if is_pending {
        state.core.watch(id, 0);
        let _previous = state.heirs.insert(id, Heir::Task(waker));
        drop(state);
    }
    is_pending
}

// The memory that a buffer lends does not move with the buffer.
impl<T, B, M: Mode> Unpin for Request<T, B, M> {}

/// Frees the buffer of a request that nobody will wait for, or leaves it to the worker.
#[inline(never)]
fn dispose<B, M: Mode>(worker: Worker<M>, id: RequestId, buffer: B, wrap: fn(B) -> Heir<M>) {
    if worker.is_inherited() {
        return;
    }
    // Leaked if locking panics, as it does within a packer or a subscriber.
    let buffer = ManuallyDrop::new(buffer);
    let _unneeded = worker.change(|state| {
        let buffer = ManuallyDrop::into_inner(buffer);
        state.core.cancel_receive(id);
        if state.core.take(id).is_some() {
            return (Some(buffer), None);
        }
        state.core.watch(id, 0);
        (None, state.heirs.insert(id, wrap(buffer)))
    });
}

impl<T, B, M: Mode> Drop for Request<T, B, M> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the parts are not used again.
        let parts = unsafe { ManuallyDrop::take(&mut self.parts) };
        if let Some(Parts { worker: Some(worker), word, buffer, bequeath: Some(wrap), .. }) = parts
        {
            dispose(worker, RequestId::from_bits(word), buffer, wrap);
        }
    }
}

impl<T, B: Operand, M: Mode> fmt::Debug for Request<T, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.in_core().map(|(_, id)| id)).finish()
    }
}
