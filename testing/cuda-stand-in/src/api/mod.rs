//! The exported functions, which have the names and contracts of `cuda.h`.
#![allow(unsafe_code, non_snake_case)]

/// Exports functions whose bodies give a `Result`, and counts their calls.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            static CALLS: crate::calls::Counter = crate::calls::Counter::new(stringify!($name));
            CALLS.count();
            let call = || -> crate::error::Result { $body };
            call().map_or_else(|error| error as std::ffi::c_int, |()| 0)
        }
    )*};
}

mod context;
mod copy;
mod device;
mod ipc;
mod kernel;
mod memory;
mod pointer;
mod stream;

use std::ffi::{CStr, c_char};

use crate::error::{Error, Result};

/// Where a caller wants a result. Only C makes one, and vouches that it is null or writable.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(&self, value: T) -> Result {
        Error::InvalidValue.unless(!self.0.is_null())?;
        // SAFETY: see the type.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    fn set_if_wanted(&self, value: T) {
        let _ = self.set(value);
    }
}

/// How often this process has called the function with this name, or for `"undefined"` how often
/// it has done what NVIDIA leaves undefined. The real driver has no such symbol.
#[unsafe(no_mangle)]
unsafe extern "C" fn rucx_stand_in_calls(name: *const c_char) -> u64 {
    // SAFETY: the caller passes a C string.
    crate::calls::of(unsafe { CStr::from_ptr(name) }.to_bytes())
}
