//! From rucx's errors to the exception classes of `rucx.errors`.

use pyo3::prelude::*;
use rucx_ucs::{Error, Status};

macro_rules! classes {
    ($($name:ident),*) => {
        mod class {
            $(pyo3::import_exception!(rucx.errors, $name);)*
        }

        /// Imports the classes now, since nothing can be imported while the interpreter exits.
        pub(crate) fn import_classes(py: Python<'_>) {
            $(py.get_type::<class::$name>();)*
        }
    };
}

classes!(
    CanceledError,
    ConnectionError,
    Error,
    ForkError,
    InvalidArgumentError,
    OutOfMemoryError,
    RejectedError,
    ResourceError,
    TimeoutError,
    TruncatedError,
    UnsupportedError
);

/// The exception for `error`. Making it does not need the GIL.
pub(crate) fn raise(error: Error) -> PyErr {
    use Status::*;
    let new = match error.status() {
        TimedOut => class::TimeoutError::new_err,
        Unreachable | NotConnected | SomeConnectsFailed => class::ConnectionError::new_err,
        status if status.is_peer_failure() => class::ConnectionError::new_err,
        InvalidParam | InvalidAddr | OutOfRange | BufferTooSmall | NoElem | AlreadyExists => {
            class::InvalidArgumentError::new_err
        }
        MessageTruncated => class::TruncatedError::new_err,
        Rejected => class::RejectedError::new_err,
        Canceled => class::CanceledError::new_err,
        Unsupported | NotImplemented => class::UnsupportedError::new_err,
        NoMemory => class::OutOfMemoryError::new_err,
        NoResource | ExceedsLimit | Busy | NoDevice | ShmemSegment | IoError => {
            class::ResourceError::new_err
        }
        _ => class::Error::new_err,
    };
    new((error.to_string(), format!("{:?}", error.status())))
}

/// The exception for a wrong argument.
pub(crate) fn invalid(cause: impl Into<String>) -> PyErr {
    raise(Error::new(Status::InvalidParam, cause.into()))
}

/// The exception for an object that a forked child has inherited.
pub(crate) fn inherited() -> PyErr {
    let cause = "this object was made before the fork, and belongs to the parent process; \
                 make a new one in the child";
    class::ForkError::new_err((cause, "Unsupported"))
}

/// Turns a failure into an exception.
pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| raise(error.into()))
    }
}
