//! The class `Listener`.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rucx_ucp::{Error, Result, Shared, Status};

use super::endpoint::Endpoint;
use crate::fork::ProcessLocal;
use crate::lock;
use crate::request::{Backlog, Host, Progress, Request, Value, Waiters};

struct Inner {
    /// `None` once it is closed.
    listener: Mutex<Option<rucx_ucp::Listener<Shared>>>,
    /// The requests that wait for a caller, and must hear of the close.
    accepting: Arc<Waiters>,
    backlog: Arc<Backlog<Value>>,
    host: Arc<Host>,
}

/// A port on which other workers can dial this one. Leaving a `with` block closes it.
#[pyclass(frozen, weakref, module = "rucx")]
pub(super) struct Listener {
    inner: ProcessLocal<Arc<Inner>>,
    address: SocketAddr,
}

impl Listener {
    pub(super) fn new(host: &Arc<Host>, listener: rucx_ucp::Listener<Shared>) -> Self {
        let (address, listener) = (listener.local_addr(), Mutex::new(Some(listener)));
        let signaller = host.worker.signaller().clone();
        let backlog = Backlog::new(move || signaller.signal());
        let inner = Inner { listener, accepting: Arc::default(), backlog, host: host.clone() };
        Self { inner: ProcessLocal::new(Arc::new(inner)), address }
    }
}

impl Inner {
    fn poll_accept(&self, context: &Context<'_>) -> Poll<Result<Value>> {
        self.accepting.add(context.waker());
        let accepted = match &*lock(&self.listener) {
            Some(listener) => {
                let all = self.accepting.clone().into();
                pin!(listener.accept()).poll(&mut Context::from_waker(&all))
            }
            None => Poll::Ready(Err(Error::new(Status::Canceled, "the listener is closed"))),
        };
        accepted.map_ok(|endpoint| {
            let host = self.host.clone();
            Value::new(move || Endpoint::new(&host, endpoint.clone()))
        })
    }
}

#[pymethods]
impl Listener {
    /// The address in use, as "host:port".
    #[getter]
    fn address(&self) -> String {
        self.address.to_string()
    }

    /// The port in use.
    #[getter]
    fn port(&self) -> u16 {
        self.address.port()
    }

    /// The result is an `Endpoint` to the next caller. It takes one only while it is waited for,
    /// tested or awaited.
    fn accept(&self) -> PyResult<Request> {
        let inner = self.inner.get()?.clone();
        let (progress, backlog) = (Progress::Worker(inner.host.clone()), inner.backlog.clone());
        let accept = std::future::poll_fn(move |context| inner.poll_accept(context));
        Ok(Request::new(progress, backlog.take_or(|_| true, "nobody has called", accept)))
    }

    /// Closes the port. Accepted endpoints stay, and a waiting `accept` raises `CanceledError`.
    fn close(&self) {
        // In a forked child the port is the parent's.
        let Ok(inner) = self.inner.get() else { return };
        lock(&inner.listener).take();
        inner.backlog.take_all(|_| true);
        inner.accepting.wake_all();
        inner.host.worker.signaller().signal();
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }

    fn __repr__(&self) -> String {
        format!("<rucx.Listener on {}>", self.address)
    }
}
