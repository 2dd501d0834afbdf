//! The class `Region`.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use rucx_ucp::{Access, RegionSlice};

use crate::buffer::{Array, ReadBuffer, view};
use crate::error::{OrRaise, invalid};
use crate::fork::ProcessLocal;
use crate::lock;
use crate::request::Host;

struct Open {
    // Dropped first, which shuts the peers out before the buffer is released.
    region: rucx_ucp::Region,
    /// `None` for an allocation.
    buffer: Option<ReadBuffer>,
    _host: Arc<Host>,
}

/// Memory that peers with its key can reach, until it is closed or dropped.
///
/// Leaving a `with` block closes it.
#[pyclass(frozen, weakref, module = "rucx")]
pub(super) struct Region {
    open: ProcessLocal<Mutex<Option<Open>>>,
    key: Vec<u8>,
    /// Its length in bytes.
    #[pyo3(get)]
    nbytes: usize,
}

impl Region {
    pub(super) fn expose(
        py: Python<'_>,
        host: &Arc<Host>,
        array: Array,
        access: Access,
    ) -> PyResult<Self> {
        if access.contains(Access::WRITE) && !array.is_writable {
            return Err(invalid(r#"the buffer is read-only; expose it with access="r""#));
        }
        let buffer: ReadBuffer = array.into_buffer()?;
        let region = py.detach(|| {
            let (start, len, kind) = (buffer.as_ptr(), buffer.len(), buffer.kind());
            // SAFETY: the memory is writable if peers may write. `Open` keeps the buffer for longer
            // than the region, and lends no slice of it.
            unsafe { host.worker.context().expose_raw(start, len, kind, access) }
        });
        Ok(Self::new(host, region.or_raise()?, Some(buffer)))
    }

    pub(super) fn allocate(
        py: Python<'_>,
        host: &Arc<Host>,
        len: usize,
        access: Access,
    ) -> PyResult<Self> {
        let region = py.detach(|| host.worker.context().allocate(len, access)).or_raise()?;
        Ok(Self::new(host, region, None))
    }

    fn new(host: &Arc<Host>, region: rucx_ucp::Region, buffer: Option<ReadBuffer>) -> Self {
        let (key, nbytes) = (region.key().to_bytes(), region.len());
        let open = Open { region, buffer, _host: host.clone() };
        Self { open: ProcessLocal::new(Mutex::new(Some(open))), key, nbytes }
    }
}

#[pymethods]
impl Region {
    /// What a peer needs for `Endpoint.put`, `get` and `atomic`. Whoever has it has the access.
    #[getter]
    fn key<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.key)
    }

    /// The bytes of an allocated region, for `numpy.frombuffer` or `torch.frombuffer`. The view
    /// stays valid after the region is closed.
    fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let slice = match &*lock(self.open.get()?) {
            Some(Open { region, buffer: None, .. }) => Ok(RegionSlice::clone(region)),
            Some(_) => Err("only an allocated region has a view; use the buffer that was exposed"),
            None => Err("the region is closed"),
        };
        view(py, slice.map_err(invalid)?)
    }

    /// Revokes the key, and lets go of the memory.
    fn close(&self) {
        // In a forked child the region is the parent's.
        let Ok(open) = self.open.get() else { return };
        let open = lock(open).take();
        drop(open);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }

    fn __repr__(&self) -> String {
        format!("<rucx.Region of {} bytes>", self.nbytes)
    }
}
