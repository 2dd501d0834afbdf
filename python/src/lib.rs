//! `rucx._native`, the extension module of the Python package.
//!
//! rucx's threads never take the GIL, and no Python code runs under one of rucx's locks. So a call
//! may lock with the GIL held, and neither a fork nor the interpreter's exit can deadlock with one.
#![cfg(feature = "extension")]
#![allow(dead_code)]

mod buffer;
mod error;
mod fork;
mod wait;

use pyo3::prelude::*;

/// The compiled part of rucx. Use it through the package `rucx`.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    error::import_classes(module.py());
    buffer::import_helper(module.py())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    Ok(())
}
