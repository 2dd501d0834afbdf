//! The package's Python code that this module calls.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

macro_rules! imports {
    ($($function:ident = $module:literal, $name:literal;)*) => {
        $(
            pub(crate) fn $function(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
                static IMPORTED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
                IMPORTED.import(py, $module, $name)
            }
        )*

        /// Imports it all now, since nothing can be imported while the interpreter exits.
        pub(crate) fn load(py: Python<'_>) -> PyResult<()> {
            $($function(py)?;)*
            Ok(())
        }
    };
}

imports! {
    export_dlpack = "rucx._memory", "export_dlpack";
    view = "rucx._memory", "view";
    envelope = "rucx._records", "Envelope";
    message = "rucx._records", "Message";
    peer_event = "rucx._records", "PeerEvent";
}

/// `rucx._asyncio.suspend`. A program that awaits nothing is spared the import of `asyncio`.
pub(crate) fn suspend(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static IMPORTED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    IMPORTED.import(py, "rucx._asyncio", "suspend")
}
