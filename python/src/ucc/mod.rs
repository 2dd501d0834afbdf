//! The collectives, on torch's tensors. These classes are private to `rucx.torch`.

mod communicator;
mod completions;
mod join;
mod request;
mod tensor;

use pyo3::prelude::*;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<completions::CompletionQueue>()?;
    module.add_class::<join::Join>()?;
    module.add_class::<request::GroupRequest>()
}
