//! The transfer engine: the classes over `rucx_xfer`.

mod engine;
mod events;
mod memory;
mod pieces;
mod requests;

use pyo3::prelude::*;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<engine::Engine>()?;
    module.add_class::<memory::Memory>()?;
    module.add_class::<memory::RemoteMemory>()?;
    module.add_class::<events::Notification>()
}
