//! Arguments that workers and engines have in common.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyMapping};
use rucx_ucp::{Access, Config};

use crate::error::{OrRaise, invalid};

/// The environment's settings, changed by `settings`. The first call starts the log.
pub(crate) fn config(settings: Option<&Bound<'_, PyMapping>>) -> PyResult<Config> {
    let mut config = Config::from_env().or_raise()?;
    for item in settings.map(|settings| settings.items()).transpose()?.iter().flatten() {
        let (name, value): (String, Bound<'_, PyAny>) = item.extract()?;
        match value.cast::<PyBool>() {
            Ok(switch) => config.set(&name, if switch.is_true() { "yes" } else { "no" }),
            Err(_) => config.set(&name, value.str()?.to_cow()?),
        }
        .or_raise()?;
    }
    rucx_ucs::log_to_stderr(config.log_level());
    config.log_warnings();
    Ok(config)
}

/// Reads an `access` argument. Whoever may read and write may also use atomics.
pub(crate) fn access(letters: &str) -> PyResult<Access> {
    match letters {
        "rw" => Ok(Access::ALL),
        "r" => Ok(Access::READ),
        "w" => Ok(Access::WRITE),
        "" => Ok(Access::empty()),
        _ => Err(invalid(format!(r#"access is {letters:?}, expected "rw", "r", "w" or """#))),
    }
}

/// `host:port`, given as that text or as a pair, as the module `socket` has it.
pub(crate) struct HostPort(pub(crate) String);

impl FromPyObject<'_, '_> for HostPort {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if !object.is_instance_of::<pyo3::types::PyTuple>() {
            return object.extract().map(Self);
        }
        let (host, port): (String, u16) = object.extract()?;
        let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
        Ok(Self(if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") }))
    }
}
