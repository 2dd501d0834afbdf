//! An operation in flight, which owns its buffer.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll};

use rucx_ucs::mode::{Local, Mode, Storable, Stored};
use rucx_ucs::{Deadline, Error, Result};

use super::buffer::Operand;
use super::operation::finish;
use super::worker::{Heir, Worker};
use crate::raw::{Outcome, Posted, RequestId};

/// An operation that yields a `T` and has the buffer `B` until then. Test it, wait for it or await it.
///
/// Dropping a request never blocks. A receive that has not matched is cancelled; anything else goes
/// on, and the worker frees the buffer afterwards.
#[must_use = "dropping a request cancels a receive, and loses the result of any operation"]
pub struct Request<T, B = (), M: Mode = Local> {
    stage: Stage<M>,
    buffer: Option<B>,
    output: fn(Outcome) -> Result<T>,
    /// Wraps the buffer for the worker to keep. A request in a scope has none.
    bequeath: Option<fn(B) -> Heir<M>>,
}

enum Stage<M: Mode> {
    Pending(Worker<M>, RequestId),
    Done(Outcome),
    Taken,
}

impl<T, B: Operand, M: Mode> Request<T, B, M> {
    #[inline(always)]
    pub(super) fn borrowing(
        worker: &Worker<M>,
        posted: Result<Posted>,
        buffer: B,
        output: fn(Outcome) -> Result<T>,
    ) -> Self {
        let stage = match posted {
            Ok(Posted::Done(outcome)) => Stage::Done(outcome),
            Ok(Posted::Pending(id)) => Stage::Pending(worker.clone(), id),
            Err(error) => Stage::Done(error.into()),
        };
        Self { stage, buffer: Some(buffer), output, bequeath: None }
    }

    #[inline(always)]
    pub(super) fn owning(
        worker: &Worker<M>,
        posted: Result<Posted>,
        buffer: B,
        output: fn(Outcome) -> Result<T>,
    ) -> Self
    where
        B: Storable<M>,
    {
        let mut request = Self::borrowing(worker, posted, buffer, output);
        request.bequeath = Some(|buffer| {
            // SAFETY: `B` is `Storable<M>`, and the box is only ever dropped.
            Heir::Orphan(unsafe { Stored::new(Box::new(buffer) as Box<dyn Any>) })
        });
        request
    }

    pub(super) fn pending_id(&self) -> Option<RequestId> {
        match self.stage {
            Stage::Pending(_, id) => Some(id),
            _ => None,
        }
    }

    /// The buffer of a request that is still pending, which the caller must keep until it is not.
    pub(super) fn surrender(&mut self) -> Option<B> {
        self.pending_id().and_then(|_| self.buffer.take())
    }

    pub(super) fn unseen_error(&self) -> Option<&Error> {
        match &self.stage {
            Stage::Done(outcome) => outcome.error.as_ref(),
            _ => None,
        }
    }

    /// Whether the operation has ended. This does not drive the worker.
    #[inline]
    pub fn is_done(&mut self) -> bool {
        let Stage::Pending(worker, id) = &self.stage else { return true };
        let Some(outcome) = worker.lock().core.take(*id) else { return false };
        self.stage = Stage::Done(outcome);
        true
    }

    /// Whether the operation has ended, after driving the worker once if it had not.
    #[inline]
    pub fn test(&mut self) -> bool {
        if !self.is_done()
            && let Stage::Pending(worker, _) = &self.stage
        {
            worker.progress();
        }
        self.is_done()
    }

    /// Drives the worker until the operation ends, and says whether it has. It goes on if not.
    pub fn test_until(&mut self, deadline: impl Into<Deadline>) -> bool {
        let Stage::Pending(worker, _) = &self.stage else { return true };
        worker.clone().wait_until(deadline, || self.is_done()).is_ok()
    }

    /// Waits for the result, and hands the buffer back with it.
    ///
    /// At the deadline the operation is given up, as in [`Operation::wait`](crate::Operation::wait).
    #[inline]
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> B::With<T> {
        self.wait_in_place(deadline.into())
    }

    #[inline]
    pub(super) fn wait_in_place(&mut self, deadline: Deadline) -> B::With<T> {
        if !self.is_done()
            && let Stage::Pending(worker, id) = std::mem::replace(&mut self.stage, Stage::Taken)
        {
            self.stage = Stage::Done(finish(&worker, id, deadline));
        }
        self.hand_back()
    }

    /// Asks for the operation to be cancelled. It then either fails with
    /// [`Canceled`](crate::Status::Canceled) and has had no effect, or takes its normal course.
    pub fn cancel(&self) {
        if let Stage::Pending(worker, id) = &self.stage {
            worker.change(|state| state.core.cancel(*id));
        }
    }

    #[inline]
    fn hand_back(&mut self) -> B::With<T> {
        match (std::mem::replace(&mut self.stage, Stage::Taken), self.buffer.take()) {
            (Stage::Done(outcome), Some(buffer)) => buffer.with((self.output)(outcome)),
            _ => panic!("a request was used after it gave its result"),
        }
    }
}

impl<T, B: Operand, M: Mode> Future for Request<T, B, M> {
    type Output = B::With<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if let Stage::Pending(worker, id) = &self.stage {
            let waker = context.waker().clone();
            let mut state = worker.lock();
            let Some(outcome) = state.core.take(*id) else {
                state.core.watch(*id, 0);
                let _previous = state.heirs.insert(*id, Heir::Task(waker));
                drop(state);
                return Poll::Pending;
            };
            drop(state);
            self.stage = Stage::Done(outcome);
        }
        Poll::Ready(self.hand_back())
    }
}

// The memory that a buffer lends does not move with the buffer.
impl<T, B, M: Mode> Unpin for Request<T, B, M> {}

impl<T, B, M: Mode> Request<T, B, M> {
    #[cold]
    fn leave(&mut self) {
        let Stage::Pending(worker, id) = &self.stage else { return };
        // A request in a scope has left its buffer to that.
        let Some(heir) = self.bequeath.and_then(|wrap| self.buffer.take().map(wrap)) else {
            return;
        };
        let _unneeded = worker.change(|state| {
            state.core.cancel_receive(*id);
            if state.core.take(*id).is_some() {
                return Some(heir);
            }
            state.core.watch(*id, 0);
            state.heirs.insert(*id, heir)
        });
    }
}

impl<T, B, M: Mode> Drop for Request<T, B, M> {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Pending(..) = self.stage {
            self.leave();
        }
    }
}

impl<T, B, M: Mode> fmt::Debug for Request<T, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pending = matches!(self.stage, Stage::Pending(..));
        f.debug_struct("Request").field("pending", &pending).finish_non_exhaustive()
    }
}
