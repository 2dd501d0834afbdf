//! Blocking without the GIL, until a result, a timeout or Ctrl-C.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use rucx_ucs::Deadline;

use crate::error::invalid;

/// How long a wait goes without running Python's signal handlers.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

/// A `timeout` argument: seconds, a `timedelta`, or `None` for no limit. Its clock has started.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeout(pub(crate) Deadline);

impl Timeout {
    pub(crate) const NEVER: Self = Self(Deadline::NEVER);
}

impl FromPyObject<'_, '_> for Timeout {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_none() {
            return Ok(Self::NEVER);
        }
        Ok(Self(Deadline::from(object.extract::<Seconds>()?.0).start()))
    }
}

/// A length of time, given as seconds or as a `timedelta`. A negative one is zero, as in `asyncio`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seconds(pub(crate) Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let seconds = object
            .extract::<f64>()
            .or_else(|_| object.call_method0(intern!(object.py(), "total_seconds"))?.extract())
            .map_err(|_: PyErr| {
                PyTypeError::new_err(format!("a timeout is seconds or a timedelta, not {object:?}"))
            })?;
        if seconds.is_nan() {
            return Err(invalid("a timeout cannot be NaN"));
        }
        Ok(Self(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)))
    }
}

/// Calls `attempt` without the GIL until it gives a value. `None` means that `deadline` has passed.
///
/// Each attempt must return by the deadline that it is given. Python's signal handlers run between
/// attempts, and an exception from one, such as `KeyboardInterrupt`, ends the wait.
pub(crate) fn block<T: Send>(
    py: Python<'_>,
    deadline: Deadline,
    mut attempt: impl FnMut(Deadline) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let deadline = deadline.start();
    loop {
        let slice = deadline.remaining().map_or(SIGNAL_PERIOD, |left| left.min(SIGNAL_PERIOD));
        if let Some(value) = py.detach(|| attempt(slice.into())) {
            return Ok(Some(value));
        }
        py.check_signals()?;
        if deadline.has_passed() {
            return Ok(None);
        }
    }
}
