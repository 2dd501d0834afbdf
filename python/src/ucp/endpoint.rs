//! The class `Endpoint`.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rucx_ucp::{AtomicOp, RemoteKey, Selector, Shared};

use super::{posted, tag};
use crate::buffer::{Bytes, ReadBuffer, WriteBuffer};
use crate::error::{OrRaise, invalid, raise};
use crate::fork::ProcessLocal;
use crate::request::{Awaited, Host, Progress, Request, Value};

struct Inner {
    endpoint: rucx_ucp::Endpoint<Shared>,
    host: Arc<Host>,
}

/// A two-way connection to another worker.
///
/// Leaving a `with` or `async with` block closes it, or aborts it if an exception is on its way.
#[pyclass(frozen, weakref, module = "rucx")]
pub(super) struct Endpoint(ProcessLocal<Inner>);

/// The key of a region, as `Region.key` gives it.
struct Key(RemoteKey);

impl FromPyObject<'_, '_> for Key {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        RemoteKey::from_bytes(&object.extract::<Bytes>()?.0).map(Self).or_raise()
    }
}

/// A 64-bit word, signed or not.
struct Word(u64);

impl FromPyObject<'_, '_> for Word {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        object.extract().or_else(|_| object.extract().map(i64::cast_unsigned)).map(Self)
    }
}

impl Endpoint {
    pub(super) fn new(host: &Arc<Host>, endpoint: rucx_ucp::Endpoint<Shared>) -> Self {
        Self(ProcessLocal::new(Inner { endpoint, host: host.clone() }))
    }

    fn select(&self, tag: Option<u64>, mask: Option<u64>) -> PyResult<(&Arc<Host>, Selector)> {
        let Inner { endpoint, host } = self.0.get()?;
        Ok((host, tag::selector(tag, mask).tied_to(endpoint.id())))
    }

    fn fetch(&self, op: AtomicOp, key: &Key, offset: u64) -> PyResult<Request> {
        let Inner { endpoint, host } = self.0.get()?;
        Ok(posted::wrap(host, endpoint.fetch(op, &key.0, offset).start()))
    }
}

#[pymethods]
impl Endpoint {
    /// Sends `buffer` under `tag`, a number of 64 bits. Messages on one endpoint keep their order.
    ///
    /// A large message waits for its receive, and so does any message with `synchronous`. Once the
    /// request has succeeded, the buffer may be reused and the message arrives with no further call.
    #[pyo3(signature = (tag, buffer, *, synchronous = false))]
    fn send(
        &self,
        py: Python<'_>,
        tag: u64,
        buffer: ReadBuffer,
        synchronous: bool,
    ) -> PyResult<Request> {
        let Inner { endpoint, host } = self.0.get()?;
        posted::start(py, host, buffer, |buffer| match synchronous {
            true => endpoint.send_sync(tag, buffer),
            false => endpoint.send(tag, buffer),
        })
    }

    /// `Worker.recv` from this peer only. It raises `ConnectionError` if the peer closes or dies.
    #[pyo3(signature = (tag, buffer, *, mask = None))]
    fn recv(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        buffer: WriteBuffer,
        mask: Option<u64>,
    ) -> PyResult<Request> {
        let (host, selector) = self.select(tag, mask)?;
        tag::recv(py, host, selector, buffer)
    }

    /// `Worker.recv_bytes` from this peer only.
    #[pyo3(signature = (tag = None, *, mask = None, limit = tag::DEFAULT_LIMIT))]
    fn recv_bytes(&self, tag: Option<u64>, mask: Option<u64>, limit: usize) -> PyResult<Request> {
        self.select(tag, mask).map(|(host, selector)| tag::recv_bytes(host, selector, limit))
    }

    /// `Worker.probe` for this peer only.
    #[pyo3(signature = (tag = None, *, mask = None))]
    fn probe(&self, tag: Option<u64>, mask: Option<u64>) -> PyResult<Request> {
        self.select(tag, mask).map(|(host, selector)| tag::probe(host, selector))
    }

    /// Writes `buffer` at `offset` bytes into the peer's region that has this `key`.
    ///
    /// The request ends when the bytes are there. Without `acknowledged` it ends as soon as the
    /// buffer may be reused, and `flush` says when they are there.
    #[pyo3(signature = (buffer, key, offset = 0, *, acknowledged = true))]
    fn put(
        &self,
        py: Python<'_>,
        buffer: ReadBuffer,
        key: Key,
        offset: u64,
        acknowledged: bool,
    ) -> PyResult<Request> {
        let Inner { endpoint, host } = self.0.get()?;
        posted::start(py, host, buffer, |buffer| {
            let put = endpoint.put(buffer, &key.0, offset);
            if acknowledged { put.acknowledged() } else { put }
        })
    }

    /// Fills `buffer` from `offset` bytes into the peer's region that has this `key`.
    #[pyo3(signature = (buffer, key, offset = 0))]
    fn get(&self, py: Python<'_>, buffer: WriteBuffer, key: Key, offset: u64) -> PyResult<Request> {
        let Inner { endpoint, host } = self.0.get()?;
        posted::start(py, host, buffer, |buffer| endpoint.get(buffer, &key.0, offset))
    }

    /// Applies "add", "and", "or", "xor" or "swap" with `value` to the aligned 64-bit word at
    /// `offset` of the peer's region. The result is the word's old value, unsigned.
    #[pyo3(signature = (operation, value, key, offset = 0))]
    fn atomic(&self, operation: &str, value: Word, key: Key, offset: u64) -> PyResult<Request> {
        let op = match operation {
            "add" => AtomicOp::Add,
            "and" => AtomicOp::And,
            "or" => AtomicOp::Or,
            "xor" => AtomicOp::Xor,
            "swap" => AtomicOp::Swap,
            _ => {
                let expected = r#""add", "and", "or", "xor" or "swap""#;
                return Err(invalid(format!("operation is {operation:?}, expected {expected}")));
            }
        };
        self.fetch(op(value.0), &key, offset)
    }

    /// As `atomic`: stores `new` in the word if it holds `expected`.
    #[pyo3(signature = (expected, new, key, offset = 0))]
    fn compare_swap(&self, expected: Word, new: Word, key: Key, offset: u64) -> PyResult<Request> {
        self.fetch(AtomicOp::CompareSwap { expected: expected.0, new: new.0 }, &key, offset)
    }

    /// Makes the earlier puts, gets and atomics take effect before later ones, and before later
    /// messages arrive. It does not wait.
    fn fence(&self) -> PyResult<()> {
        self.0.get()?.endpoint.fence().or_raise()
    }

    /// Ends once the earlier puts and atomics are in the peer's memory and the earlier gets are done.
    fn flush(&self) -> PyResult<Request> {
        let Inner { endpoint, host } = self.0.get()?;
        Ok(posted::wrap(host, endpoint.flush().start()))
    }

    /// Ends once the connection is up, or raises the reason why it cannot be made.
    fn connected(&self) -> PyResult<Request> {
        let Inner { endpoint, host } = self.0.get()?;
        let endpoint = endpoint.clone();
        let up = async move { endpoint.connected().await.map(|()| Value::NONE) };
        Ok(Request::new(
            Progress::Worker(host.clone()),
            Awaited::new("the connection is not up", up),
        ))
    }

    /// Ends once the connection has. The result is the reason, as `error` gives it.
    fn disconnected(&self) -> PyResult<Request> {
        let Inner { endpoint, host } = self.0.get()?;
        let endpoint = endpoint.clone();
        let down = async move {
            let reason = endpoint.disconnected().await?;
            Ok(Value::new(move || raise(reason.clone())))
        };
        Ok(Request::new(
            Progress::Worker(host.clone()),
            Awaited::new("the connection is still up", down),
        ))
    }

    /// Why the connection has ended, or None. The status "NotConnected" means that one side closed it.
    #[getter]
    fn error(&self) -> PyResult<Option<PyErr>> {
        Ok(self.0.get()?.endpoint.error().map(raise))
    }

    /// The transport in use or being tried, such as "shm". None until a listener has answered.
    #[getter]
    fn transport(&self) -> PyResult<Option<&'static str>> {
        Ok(self.0.get()?.endpoint.info().or_raise()?.transport)
    }

    /// The transport in use, and why each better one is not, in words.
    fn describe(&self) -> PyResult<String> {
        Ok(self.0.get()?.endpoint.info().or_raise()?.to_string())
    }

    /// Finishes the sends, waits until the peer's host has them, and says goodbye. If the request
    /// times out or is cancelled, the endpoint is aborted.
    fn close(&self) -> PyResult<Request> {
        let Inner { endpoint, host } = self.0.get()?;
        Ok(posted::wrap(host, endpoint.close().start()))
    }

    /// Ends the connection at once. All its operations fail, at both ends.
    fn abort(&self) -> PyResult<()> {
        self.0.get().map(|inner| inner.endpoint.abort())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.__aexit__(exception)?.finish(exception.py()).map(drop)
    }

    fn __aenter__(this: Py<Self>) -> Request {
        Request::ready(Value::with(move |py| Ok(this.clone_ref(py).into_any())))
    }

    #[pyo3(signature = (*exception))]
    fn __aexit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<Request> {
        match self.0.get() {
            Ok(_) if exception.iter().all(|part| part.is_none()) => return self.close(),
            Ok(inner) => inner.endpoint.abort(),
            // A forked child that leaves its parent's block has nothing to close.
            Err(_) => {}
        }
        Ok(Request::ready(Value::NONE))
    }
}
