//! The class `Request`: one way to test, wait for, cancel and await the operations of every layer.

mod backlog;
mod bell;
mod doorbell;
mod host;
mod operation;
mod waiters;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;
use rucx_ucs::{Deadline, Result, Status};

pub(crate) use self::backlog::Backlog;
pub(crate) use self::host::Host;
pub(crate) use self::operation::{Awaited, Deferred, Operation, Value};
pub(crate) use self::waiters::Waiters;
use crate::error::OrRaise;
use crate::fork::ProcessLocal;
use crate::lock;
use crate::wait::{Timeout, block};

/// How many awaits in a row may find their result there before the event loop gets a turn.
const AWAITS_PER_TURN: u32 = 64;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Request>()?;
    module.add_class::<doorbell::Doorbell>()
}

/// What a thread does while it waits for a request.
pub(crate) enum Progress {
    /// It drives this worker.
    Worker(Arc<Host>),
    /// It does the engine's work for this transfer.
    Transfer(Arc<rucx_xfer::Request>),
    /// It sleeps, since another thread does the work.
    Elsewhere,
}

enum State {
    Running(Box<dyn Operation>),
    Ended(Result<Value>),
}

struct Inner {
    state: Mutex<State>,
    progress: Progress,
    waiters: Arc<Waiters>,
    /// Wakes `waiters`.
    waker: Waker,
}

/// An operation that has started. Call `wait()` for its result, or `await` it under asyncio.
///
/// It keeps its buffer alive until it has ended. Dropping it, or cancelling the task that awaits
/// it, loses no message: that stays first in line for the next receive. A send or a transfer that
/// is dropped goes on.
#[pyclass(frozen, generic, module = "rucx")]
pub(crate) struct Request(ProcessLocal<Inner>);

impl Request {
    pub(crate) fn new(progress: Progress, operation: impl Operation + 'static) -> Self {
        Self::with_waiters(progress, operation, Arc::default())
    }

    /// For an operation that wakes `waiters` by itself.
    pub(crate) fn with_waiters(
        progress: Progress,
        operation: impl Operation + 'static,
        waiters: Arc<Waiters>,
    ) -> Self {
        let (state, waker) =
            (Mutex::new(State::Running(Box::new(operation))), waiters.clone().into());
        Self(ProcessLocal::new(Inner { state, progress, waiters, waker }))
    }

    /// A request that has succeeded already.
    pub(crate) fn ready(value: Value) -> Self {
        Self::new(Progress::Elsewhere, Awaited::new("", std::future::ready(Ok(value))))
    }

    /// Waits with no limit.
    pub(crate) fn finish(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.wait(py, Timeout::NEVER)
    }
}

impl Inner {
    fn is_done(&self) -> bool {
        match &mut *lock(&self.state) {
            State::Running(operation) => operation.is_done(&self.waker),
            State::Ended(_) => true,
        }
    }

    /// Whether it has ended. If not, it has `waker` woken when it may have.
    fn poll(&self, waker: &Waker) -> bool {
        self.waiters.add(waker);
        match &mut *lock(&self.state) {
            State::Running(operation) => operation.poll(&self.waker),
            State::Ended(_) => true,
        }
    }

    /// Whether it has ended by the deadline. The GIL is not held.
    fn test_until(&self, deadline: Deadline) -> bool {
        match &self.progress {
            Progress::Worker(host) => host.worker.wait_until(deadline, || self.is_done()).is_ok(),
            Progress::Transfer(request) => request.test_until(deadline),
            Progress::Elsewhere => {
                let (waker, deadline) =
                    (Arc::new(Unpark(thread::current())).into(), deadline.start());
                while !self.poll(&waker) && !deadline.has_passed() {
                    thread::park_timeout(deadline.remaining().unwrap_or(Duration::MAX));
                }
                self.waiters.remove(&waker);
                self.is_done()
            }
        }
    }

    fn block(&self, py: Python<'_>, deadline: Deadline) -> PyResult<bool> {
        let attempt = |slice| self.test_until(slice).then_some(());
        Ok(self.is_done() || block(py, deadline, attempt)?.is_some())
    }

    /// Its result, after `end` has ended it if it was running.
    fn end(&self, end: impl FnOnce(&mut dyn Operation) -> Result<Value>) -> Result<Value> {
        let mut state = lock(&self.state);
        let result = match &mut *state {
            State::Running(operation) => end(&mut **operation),
            State::Ended(result) => return result.clone(),
        };
        let operation = std::mem::replace(&mut *state, State::Ended(result.clone()));
        drop(state);
        // Releasing the buffer may run Python code, which may use this request.
        drop(operation);
        self.waiters.wake_all();
        if let (Err(_), Progress::Worker(host)) = (&result, &self.progress) {
            host.worker.signaller().signal();
        }
        result
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.end(|operation| operation.end(Status::TimedOut)).or_raise()?.to_python(py)
    }

    /// Ends it early. That may wait for an RDMA adapter, so it releases the GIL.
    fn interrupt(&self, py: Python<'_>, reason: Status) -> Result<Value> {
        py.detach(|| self.end(|operation| operation.end(reason)))
    }

    /// Ends it for a task that will never take the result.
    fn abandon(&self) {
        let _ = self.end(|operation| match operation.is_receive() {
            true => Err(Status::Canceled.into()),
            false => operation.end(Status::Canceled),
        });
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[pymethods]
impl Request {
    /// Blocks until the operation ends, and returns its result or raises its error.
    ///
    /// After `timeout` seconds it ends the operation, and raises `rucx.TimeoutError`. Other threads
    /// run meanwhile. Ctrl-C ends the wait, and leaves the operation running.
    #[pyo3(signature = (timeout = Timeout::NEVER), text_signature = "($self, timeout=None)")]
    fn wait(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Py<PyAny>> {
        let inner = self.0.get()?;
        if inner.block(py, timeout.0)? {
            return inner.result(py);
        }
        inner.interrupt(py, Status::TimedOut).or_raise()?.to_python(py)
    }

    /// Makes progress for up to `timeout` seconds, and says whether the operation has ended. It goes
    /// on if not.
    #[pyo3(signature = (timeout = Timeout(Duration::ZERO.into())), text_signature = "($self, timeout=0)")]
    fn test(&self, py: Python<'_>, timeout: Timeout) -> PyResult<bool> {
        self.0.get()?.block(py, timeout.0)
    }

    /// Ends the operation now, with no help from the peer. rucx then no longer touches its buffer.
    ///
    /// Returns False if it had ended in another way; `wait()` then has that result.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let result = self.0.get()?.interrupt(py, Status::Canceled);
        Ok(result.is_err_and(|error| error.status() == Status::Canceled))
    }

    fn __await__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static AWAITS: AtomicU32 = AtomicU32::new(0);
        let (py, inner) = (this.py(), this.get().0.get()?);
        // A turn comes before the look, which may take a message that a cancellation would lose.
        if AWAITS.fetch_add(1, Relaxed) >= AWAITS_PER_TURN {
            AWAITS.store(0, Relaxed);
            return Ok(py.None().into_bound(py));
        }
        if !inner.is_done() {
            let future = crate::imports::suspend(py)?.call1((this,))?;
            if !future.is_none() {
                AWAITS.store(0, Relaxed);
                return Ok(future);
            }
        }
        Err(PyStopIteration::new_err((inner.result(py)?,)))
    }

    /// Part of the coroutine protocol, by which `asyncio.create_task` takes a request.
    #[pyo3(signature = (_value, /))]
    fn send<'py>(
        this: &Bound<'py, Self>,
        _value: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::__next__(this)
    }

    /// Part of the coroutine protocol: cancels the operation, and raises the exception.
    #[pyo3(signature = (exception, value = None, traceback = None, /))]
    fn throw(
        &self,
        exception: Bound<'_, PyAny>,
        value: Option<Bound<'_, PyAny>>,
        traceback: Option<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let _ = traceback;
        self.close();
        Err(PyErr::from_value(value.unwrap_or(exception)))
    }

    /// Part of the coroutine protocol: cancels the operation.
    fn close(&self) {
        // A forked child may collect its parent's coroutines.
        if let Ok(inner) = self.0.get() {
            inner.abandon();
        }
    }

    fn __repr__(&self) -> String {
        match self.0.get().map(|inner| lock(&inner.state)).as_deref() {
            Ok(State::Running(_)) => "<rucx.Request>".into(),
            Ok(State::Ended(Ok(_))) => "<rucx.Request: done>".into(),
            Ok(State::Ended(Err(error))) => format!("<rucx.Request: {error}>"),
            Err(_) => "<rucx.Request of the parent process>".into(),
        }
    }
}
