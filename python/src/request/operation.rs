//! What a `Request` needs of an operation, whichever layer runs it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rucx_ucs::{Error, Result, Status};

type Convert = dyn Fn(Python<'_>) -> PyResult<Py<PyAny>> + Send + Sync;

/// A result that is still a Rust value, so that it can be made under a lock and without the GIL.
#[derive(Clone)]
pub(crate) struct Value(Option<Arc<Convert>>);

impl Value {
    pub(crate) const NONE: Self = Self(None);

    pub(crate) fn new<T: for<'py> IntoPyObject<'py>>(
        make: impl Fn() -> T + Send + Sync + 'static,
    ) -> Self {
        Self::with(move |py| make().into_py_any(py))
    }

    pub(crate) fn with(
        convert: impl Fn(Python<'_>) -> PyResult<Py<PyAny>> + Send + Sync + 'static,
    ) -> Self {
        Self(Some(Arc::new(convert)))
    }

    pub(super) fn to_python(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.0.as_ref().map_or_else(|| Ok(py.None()), |convert| convert(py))
    }
}

/// An operation in flight. Its methods run under the request's lock, so they must not drop a Python
/// object: the operation keeps its buffer until it is dropped itself.
pub(crate) trait Operation: Send {
    /// Whether it has ended. If not, it has `waker` woken when it may have.
    fn poll(&mut self, waker: &Waker) -> bool;

    /// Whether it has ended, for a caller that needs no wake-up.
    fn is_done(&mut self, waker: &Waker) -> bool {
        self.poll(waker)
    }

    /// Its result. One that is still in flight fails with `reason`, and lets go of its buffer.
    fn end(&mut self, reason: Status) -> Result<Value>;

    /// Whether it is a receive, which puts its message back when it is dropped.
    fn is_receive(&self) -> bool {
        false
    }
}

/// A cancel-safe future that an operation polls.
pub(super) struct Source<T>(Pin<Box<dyn Future<Output = Result<T>> + Send>>);

impl<T> Source<T> {
    pub(super) fn new(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(Box::pin(future))
    }

    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<Result<T>> {
        self.0.as_mut().poll(&mut Context::from_waker(waker))
    }
}

/// The error of an operation that was ended for `reason` while it still had this `lack`.
pub(super) fn gave_up(reason: Status, lack: &str) -> Error {
    Error::new(reason, format!("{reason}; {lack}"))
}

/// An operation that is a future which consumes nothing, such as a probe or a wait for a connection.
pub(crate) struct Awaited<T = Value> {
    future: Source<T>,
    result: Option<Result<T>>,
    /// What a timeout says.
    lack: &'static str,
}

impl<T> Awaited<T> {
    pub(crate) fn new(
        lack: &'static str,
        future: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        Self { future: Source::new(future), result: None, lack }
    }

    fn output(&mut self, waker: &Waker) -> Option<&mut Result<T>> {
        if self.result.is_none()
            && let Poll::Ready(result) = self.future.poll(waker)
        {
            self.result = Some(result);
        }
        self.result.as_mut()
    }

    fn take(&mut self, reason: Status) -> Result<T> {
        self.result.take().unwrap_or_else(|| Err(gave_up(reason, self.lack)))
    }
}

impl Operation for Awaited {
    fn poll(&mut self, waker: &Waker) -> bool {
        self.output(waker).is_some()
    }

    fn end(&mut self, reason: Status) -> Result<Value> {
        self.take(reason)
    }
}

/// A receive that a future starts, once it knows the message. Its buffer is no Python object.
pub(crate) struct Deferred<O>(pub(crate) Awaited<O>);

impl<O: Operation> Operation for Deferred<O> {
    fn poll(&mut self, waker: &Waker) -> bool {
        let started = self.0.output(waker);
        started.is_some_and(|started| started.as_mut().map_or(true, |it| it.poll(waker)))
    }

    fn is_done(&mut self, waker: &Waker) -> bool {
        let started = self.0.output(waker);
        started.is_some_and(|started| started.as_mut().map_or(true, |it| it.is_done(waker)))
    }

    fn end(&mut self, reason: Status) -> Result<Value> {
        self.0.take(reason)?.end(reason)
    }

    fn is_receive(&self) -> bool {
        true
    }
}
