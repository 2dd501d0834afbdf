//! The class `Worker`.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMapping};
use rucx_ucp::{Address, ConnectOptions, Context};

use super::endpoint::Endpoint;
use super::listener::Listener;
use super::region::Region;
use super::{posted, tag};
use crate::buffer::{Array, Bytes, WriteBuffer};
use crate::error::OrRaise;
use crate::fork::ProcessLocal;
use crate::options::{self, HostPort};
use crate::request::{Host, Request};
use crate::wait::Seconds;

/// A place where communication happens. It has an address, and matches messages to receives.
///
/// `settings` are those of the environment by name, such as `{"TLS": "tcp"}`, and override it.
///
/// Data moves while a thread waits for one of its requests, and while an event loop runs that has
/// awaited one. With `progress_thread`, it also moves while the program does something else, as a
/// peer's puts and gets need. Any thread may use a worker. It closes once it and its endpoints,
/// listeners, regions and requests are all gone.
#[pyclass(frozen, weakref, module = "rucx")]
pub(super) struct Worker(ProcessLocal<Arc<Host>>);

#[pymethods]
impl Worker {
    #[new]
    #[pyo3(signature = (*, settings = None, progress_thread = false))]
    fn new(
        py: Python<'_>,
        settings: Option<&Bound<'_, PyMapping>>,
        progress_thread: bool,
    ) -> PyResult<Self> {
        let config = options::config(settings)?;
        let open = || {
            let host = Host::new(Context::new(config)?.shared_worker()?);
            if progress_thread { host.start_thread().map(|()| host) } else { Ok(host) }
        };
        Ok(Self(ProcessLocal::new(Arc::new(py.detach(open).or_raise()?))))
    }

    /// What another worker needs to `connect` to this one. Whoever has it can.
    #[getter]
    fn address<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.0.get()?.worker.address().to_bytes()))
    }

    /// Starts to connect to the worker with this `address`. Operations wait for the connection.
    ///
    /// If the peer also connects to this worker, the two endpoints are a pair.
    fn connect(&self, address: Bytes) -> PyResult<Endpoint> {
        let host = self.0.get()?;
        let endpoint =
            host.worker.connect(&Address::from_bytes(&address.0).or_raise()?).or_raise()?;
        Ok(Endpoint::new(host, endpoint))
    }

    /// Listens on "host:port", or on a pair of the two. Port 0 picks a free one.
    ///
    /// Anyone who can reach the port can call, unless RUCX_SECRET is set on both sides.
    fn listen(&self, py: Python<'_>, address: HostPort) -> PyResult<Listener> {
        let host = self.0.get()?;
        Ok(Listener::new(host, py.detach(|| host.worker.listen(&address.0)).or_raise()?))
    }

    /// Starts to connect to a listener. The data takes the best transport, shared memory included.
    ///
    /// With `retry`, it keeps trying while nobody listens, for `timeout` seconds or else for
    /// RUCX_CONNECT_TIMEOUT.
    #[pyo3(signature = (address, *, retry = false, timeout = None))]
    fn dial(
        &self,
        py: Python<'_>,
        address: HostPort,
        retry: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<Endpoint> {
        let (host, options) = (self.0.get()?, ConnectOptions::new().retry(retry));
        let options = timeout.into_iter().fold(options, |options, limit| options.timeout(limit.0));
        let endpoint = py.detach(|| host.worker.dial_with(&address.0, &options)).or_raise()?;
        Ok(Endpoint::new(host, endpoint))
    }

    /// Receives a message from any peer into `buffer`. The result is its `Envelope`.
    ///
    /// It takes the oldest message whose tag equals `tag` in the bits of `mask`; a tag of None takes
    /// any. A longer message fills the buffer, and raises `TruncatedError`.
    #[pyo3(signature = (tag, buffer, *, mask = None))]
    fn recv(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        buffer: WriteBuffer,
        mask: Option<u64>,
    ) -> PyResult<Request> {
        tag::recv(py, self.0.get()?, tag::selector(tag, mask), buffer)
    }

    /// Receives a message of unknown length from any peer. The result is a `Message`.
    ///
    /// It takes the message only while it is waited for, tested or awaited, and copies it once more
    /// than `recv`. One of over `limit` bytes is discarded, and raises `TruncatedError`.
    #[pyo3(signature = (tag = None, *, mask = None, limit = tag::DEFAULT_LIMIT))]
    fn recv_bytes(&self, tag: Option<u64>, mask: Option<u64>, limit: usize) -> PyResult<Request> {
        Ok(tag::recv_bytes(self.0.get()?, tag::selector(tag, mask), limit))
    }

    /// The `Envelope` of the message that a receive would get, once there is one. It stays in line.
    #[pyo3(signature = (tag = None, *, mask = None))]
    fn probe(&self, tag: Option<u64>, mask: Option<u64>) -> PyResult<Request> {
        Ok(tag::probe(self.0.get()?, tag::selector(tag, mask)))
    }

    /// Opens `buffer` to the peers that are given the region's key.
    ///
    /// `access` is "rw", which includes atomics, "r" or "w". A read-only buffer needs "r".
    #[pyo3(signature = (buffer, *, access = "rw"))]
    fn expose(&self, buffer: &Bound<'_, PyAny>, access: &str) -> PyResult<Region> {
        Region::expose(buffer.py(), self.0.get()?, Array::of(buffer)?, options::access(access)?)
    }

    /// Allocates `nbytes` of zeroed memory, and opens it to the peers that are given its key.
    ///
    /// With the access "rw", a peer on this host maps it, and then needs nothing of this process.
    #[pyo3(signature = (nbytes, *, access = "rw"))]
    fn allocate(&self, py: Python<'_>, nbytes: usize, access: &str) -> PyResult<Region> {
        Region::allocate(py, self.0.get()?, nbytes, options::access(access)?)
    }

    /// `Endpoint.flush` for every endpoint.
    fn flush(&self) -> PyResult<Request> {
        let host = self.0.get()?;
        Ok(posted::wrap(host, host.worker.flush().start()))
    }

    /// Moves what data it can without blocking, and says whether anything happened.
    fn progress(&self) -> PyResult<bool> {
        Ok(self.0.get()?.worker.progress() > 0)
    }
}
