//! Keeping a forked child, such as a data loader, away from its parent's connections and locks.

use pyo3::PyResult;
use rucx_ucs::fork::LeakOnFork;

/// A value that only the process which made it can use. A forked child never drops its copy.
pub(crate) struct ProcessLocal<T>(LeakOnFork<T>);

impl<T> ProcessLocal<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(LeakOnFork::new(value))
    }

    /// The value, or `ForkError` in a forked child.
    #[inline]
    pub(crate) fn get(&self) -> PyResult<&T> {
        if self.0.is_inherited() { Err(crate::error::inherited()) } else { Ok(&self.0) }
    }
}
