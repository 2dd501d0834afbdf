//! The driver's error codes, and the report of undefined behaviour.

use std::ffi::{CStr, c_int};
use std::fmt::Display;
use std::io::{self, Write};

use crate::calls::Counter;
use crate::settings;

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($name:ident = $code:literal: $text:literal,)*) => {
        /// A `CUresult` other than success.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Error {
            $($name = $code,)*
        }

        pub(crate) fn describe(code: c_int) -> Option<&'static CStr> {
            match code {
                0 => Some(c"no error"),
                $($code => Some($text),)*
                _ => None,
            }
        }
    };
}

errors! {
    InvalidValue = 1: c"invalid argument",
    OutOfMemory = 2: c"out of memory",
    NotInitialized = 3: c"initialization error",
    NoDevice = 100: c"no CUDA-capable device is detected",
    InvalidDevice = 101: c"invalid device ordinal",
    InvalidContext = 201: c"invalid device context",
    MapFailed = 205: c"mapping of buffer object failed",
    AlreadyMapped = 208: c"resource already mapped",
    PeerAccessUnsupported = 217: c"peer access is not supported between these two devices",
    InvalidPtx = 218: c"a PTX JIT compilation failed",
    UnsupportedPtxVersion = 222: c"the provided PTX was compiled with an unsupported toolchain",
    OperatingSystem = 304: c"OS call failed or operation not supported on this OS",
    InvalidHandle = 400: c"invalid resource handle",
    IllegalState = 401: c"the operation cannot be performed in the present state",
    NotFound = 500: c"named symbol not found",
    NotReady = 600: c"device not ready",
    IllegalAddress = 700: c"an illegal memory access was encountered",
    ContextIsDestroyed = 709: c"context is destroyed",
    HostMemoryAlreadyRegistered = 712: c"part or all of the memory range is already mapped",
    HostMemoryNotRegistered = 713: c"pointer does not correspond to a registered memory region",
    NotSupported = 801: c"operation not supported",
}

impl Error {
    /// Reports something whose result is undefined on a real driver.
    pub(crate) fn undefined(self, what: impl Display) -> Self {
        static UNDEFINED: Counter = Counter::new("undefined");
        UNDEFINED.count();
        let _ = writeln!(io::stderr(), "CUDA stand-in: {what}");
        if settings::aborts() {
            std::process::abort();
        }
        self
    }

    /// Fails with this error unless `condition` holds.
    pub(crate) fn unless(self, condition: bool) -> Result {
        if condition { Ok(()) } else { Err(self) }
    }
}
