//! Tagged messages and remote memory access: the classes over `rucx_ucp`.

mod endpoint;
mod listener;
mod posted;
mod region;
mod tag;
mod worker;

use pyo3::prelude::*;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<worker::Worker>()?;
    module.add_class::<endpoint::Endpoint>()?;
    module.add_class::<listener::Listener>()?;
    module.add_class::<region::Region>()
}
