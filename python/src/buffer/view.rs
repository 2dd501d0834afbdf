//! rucx's own memory, lent to Python.

use pyo3::prelude::*;
use rucx_ucp::RegionSlice;

use crate::fork::ProcessLocal;

/// Keeps the pages of an allocation mapped for as long as Python has a view of them.
#[pyclass(frozen, module = "rucx._native")]
struct Pages {
    _slice: ProcessLocal<RegionSlice>,
}

/// A writable `memoryview` of host memory.
pub(crate) fn view(py: Python<'_>, slice: RegionSlice) -> PyResult<Bound<'_, PyAny>> {
    let (address, len) = (slice.as_ptr().expose_provenance(), slice.len());
    crate::imports::view(py)?.call1((Pages { _slice: ProcessLocal::new(slice) }, address, len))
}
