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

/// An operation that is a cancel-safe future, such as a wait for a caller or a notification.
pub(crate) struct Awaited {
    future: Pin<Box<dyn Future<Output = Result<Value>> + Send>>,
    result: Option<Result<Value>>,
    /// What a timeout says.
    lack: &'static str,
}

impl Awaited {
    pub(crate) fn new(
        lack: &'static str,
        future: impl Future<Output = Result<Value>> + Send + 'static,
    ) -> Self {
        Self { future: Box::pin(future), result: None, lack }
    }
}

impl Operation for Awaited {
    fn poll(&mut self, waker: &Waker) -> bool {
        if self.result.is_none()
            && let Poll::Ready(result) = self.future.as_mut().poll(&mut Context::from_waker(waker))
        {
            self.result = Some(result);
        }
        self.result.is_some()
    }

    fn end(&mut self, reason: Status) -> Result<Value> {
        self.result
            .take()
            .unwrap_or_else(|| Err(Error::new(reason, format!("{reason}; {}", self.lack))))
    }
}
