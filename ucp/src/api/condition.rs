//! Conditions: things to wait for that are not operations, such as a probe, a connection request or
//! a disconnection.

use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll};

use rucx_ucs::mode::Mode;
use rucx_ucs::{Deadline, Result};

use super::worker::{State, Worker};
use crate::raw::{EndpointId, ListenerId};
use crate::{RemoteKey, Selector};

/// The arguments of a condition. Each kind of condition reads the one field that it set.
#[derive(Clone, Copy, Default)]
pub(super) struct ConditionArguments<'a> {
    pub(super) key: Option<&'a RemoteKey>,
    pub(super) selector: Selector,
    pub(super) endpoint: EndpointId,
    pub(super) listener: ListenerId,
    pub(super) message_id: u16,
}

type Check<M, T> = fn(&Worker<M>, &mut State<M>, &ConditionArguments<'_>) -> Option<Result<T>>;

/// A `T` that may not be there yet. Look for it, wait for it or await it.
///
/// It is cancel-safe: it takes a message or a connection request only in the call that returns it.
#[must_use = "a condition does nothing until `now`, `wait` or `.await`"]
pub struct Condition<'a, T, M: Mode> {
    worker: &'a Worker<M>,
    subject: ConditionArguments<'a>,
    check: Check<M, T>,
}

impl<'a, T, M: Mode> Condition<'a, T, M> {
    pub(super) fn new(
        worker: &'a Worker<M>,
        subject: ConditionArguments<'a>,
        check: Check<M, T>,
    ) -> Self {
        Self { worker, subject, check }
    }

    /// The value, if it is there. This does not drive the worker.
    pub fn now(&self) -> Result<Option<T>> {
        self.worker.change(|state| (self.check)(self.worker, state, &self.subject)).transpose()
    }

    /// Drives the worker until the value is there.
    pub fn wait(&self, deadline: impl Into<Deadline>) -> Result<T> {
        let mut found = None;
        self.worker.wait_until(deadline, || {
            found = self.now().transpose();
            found.is_some()
        })?;
        found.expect("the wait ended because something was found")
    }
}

impl<T, M: Mode> Future for Condition<'_, T, M> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        self.worker.change(|state| match (self.check)(self.worker, state, &self.subject) {
            Some(result) => Poll::Ready(result),
            None => {
                state.watch(context.waker());
                Poll::Pending
            }
        })
    }
}

impl<T, M: Mode> fmt::Debug for Condition<'_, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Condition").finish_non_exhaustive()
    }
}
