//! `rucx._native`, the extension module of the Python package.
//!
//! rucx's threads never take the GIL, and no Python code runs under one of rucx's locks. So a call
//! may lock with the GIL held, and neither a fork nor the interpreter's exit can deadlock with one.
#![cfg(feature = "extension")]

mod buffer;
mod error;
mod fork;
mod imports;
mod indexer;
mod options;
mod request;
mod ucc;
mod ucp;
mod wait;
mod xfer;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

/// The compiled part of rucx. Use it through the package `rucx`.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    error::import_classes(module.py());
    imports::load(module.py())?;
    buffer::watch_forks().map_err(error::raise)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(buffer::begin_exit, module)?)?;
    request::add_to(module)?;
    ucp::add_to(module)?;
    ucc::add_to(module)?;
    xfer::add_to(module)?;
    indexer::add_to(module)?;
    // PyO3 keeps this list, but what is public is the package's to say.
    module.delattr("__all__")
}

/// Locks state that stays consistent if a panic, which Python sees as an exception, interrupts it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
