//! Crossing to and from C: statuses, masked fields, strings and packed bytes.
//!
//! A function that returns a status turns a panic into an error. In one that cannot say so, a panic
//! aborts the process, as it does in any `extern "C"` function, rather than leave it to hang.

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use rucx_ucp::{Address, Error, Result, Status};

use crate::bindings::*;

/// `Some` of a field of the caller's structure, if its mask has the bit.
macro_rules! given {
    ($params:ident.$field:ident if $bit:expr) => {
        ((*$params).field_mask & u64::from($bit) != 0)
            .then(|| (&raw const (*$params).$field).read())
    };
}

/// Computes and stores a field of the caller's structure, if its mask has the bit.
macro_rules! answer {
    ($attr:ident.$field:ident if $bit:expr => $value:expr) => {
        if (*$attr).field_mask & u64::from($bit) != 0 {
            (&raw mut (*$attr).$field).write($value);
        }
    };
}

/// Runs the body of a function that returns a status.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result<()>) -> ucs_status_t {
    status_ptr(|| body().map(|()| ptr::null_mut())).addr() as ucs_status_t
}

/// Runs the body of a function that returns a pointer or a status.
#[inline(always)]
pub(crate) fn status_ptr(body: impl FnOnce() -> Result<*mut c_void>) -> ucs_status_ptr_t {
    let body = AssertUnwindSafe(|| returned(body()));
    catch_unwind(body).unwrap_or_else(|_| {
        error_ptr(Error::new(Status::IoError, "rucx has panicked; this is a bug"))
    })
}

/// What a function that returns a pointer or a status returns.
#[inline(always)]
pub(crate) fn returned(result: Result<*mut c_void>) -> ucs_status_ptr_t {
    result.unwrap_or_else(error_ptr)
}

#[cold]
fn error_ptr(error: Error) -> ucs_status_ptr_t {
    ptr::without_provenance_mut(report(&error) as usize)
}

/// The code of an error. C sees nothing else, so the cause goes to the log.
#[cold]
pub(crate) fn report(error: &Error) -> ucs_status_t {
    match error.status() {
        Status::NoResource => {}
        // These are routine, or are logged once when the connection ends.
        Status::Canceled | Status::MessageTruncated | Status::NotConnected => {
            tracing::debug!("{error}");
        }
        status if status.is_peer_failure() => tracing::debug!("{error}"),
        _ => tracing::error!("{error}"),
    }
    code(error)
}

/// UCX does not tell a peer that has closed from one that has died.
pub(crate) fn code(error: &Error) -> ucs_status_t {
    match error.status() {
        Status::NotConnected => UCS_ERR_CONNECTION_RESET,
        status => status.code(),
    }
}

/// `UCS_PTR_STATUS`.
pub(crate) fn status_of(pointer: ucs_status_ptr_t) -> ucs_status_t {
    let code = pointer.addr() as isize;
    if (UCS_ERR_LAST.into()..=0).contains(&code) { code as ucs_status_t } else { UCS_INPROGRESS }
}

#[cold]
pub(crate) fn invalid(cause: &'static str) -> Error {
    Error::new(Status::InvalidParam, cause)
}

#[cold]
pub(crate) fn unsupported(what: &str) -> Error {
    Error::new(Status::Unsupported, format!("rucx's libucp does not support {what}"))
}

/// Makes a handle of `value`, until [`Box::from_raw`] takes it back.
pub(crate) fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// An array whose pointer may be null if it is empty.
#[inline]
pub(crate) unsafe fn array<'a, T>(start: *const T, len: usize) -> &'a [T] {
    if len == 0 { &[] } else { slice::from_raw_parts(start, len) }
}

pub(crate) unsafe fn text(string: *const c_char) -> Option<String> {
    (!string.is_null()).then(|| CStr::from_ptr(string).to_string_lossy().into_owned())
}

/// Stores as much of `text` as fits in `room` bytes with its terminator.
pub(crate) unsafe fn copy_text(text: &str, destination: *mut c_char, room: usize) {
    if let Some(most) = room.checked_sub(1) {
        let len = text.len().min(most);
        destination.copy_from_nonoverlapping(text.as_ptr().cast(), len);
        destination.add(len).write(0);
    }
}

pub(crate) fn entity_name(name: &str) -> [c_char; UCP_ENTITY_NAME_MAX as usize] {
    let mut field = [0; _];
    // SAFETY: the array has that much room.
    unsafe { copy_text(name, field.as_mut_ptr(), field.len()) };
    field
}

/// Prints one of UCX's reports: a title and lines, each behind a `#`.
pub(crate) unsafe fn print_report(stream: *mut libc::FILE, title: &str, body: &str) {
    let lines: String = body.lines().map(|line| format!("#      {line}\n")).collect();
    print(stream, &format!("#\n# {title}\n#\n{lines}#\n"));
}

pub(crate) unsafe fn print(stream: *mut libc::FILE, text: &str) {
    libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream);
}

/// Hands `bytes` to the caller, in memory that `free` releases.
pub(crate) unsafe fn give_bytes<T>(
    bytes: &[u8],
    start: *mut *mut T,
    len: *mut usize,
) -> Result<()> {
    let copy = libc::malloc(bytes.len());
    if copy.is_null() {
        return Err(Status::NoMemory.into());
    }
    copy.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len());
    start.write(copy.cast());
    len.write(bytes.len());
    Ok(())
}

/// A packed address or key. C passes no length, but ours start with theirs.
pub(crate) unsafe fn packed<'a>(
    start: *const u8,
    packed_len: fn([u8; 4]) -> Result<usize>,
) -> Result<&'a [u8]> {
    let first = start.cast::<[u8; 4]>().as_ref().ok_or_else(|| invalid("a null address or key"))?;
    let len = packed_len(*first).map_err(|error| {
        let remedy = "rucx cannot talk to UCX itself, so preload its libucp.so.0 in every process";
        Error::new(error.status(), format!("{error}; {remedy}"))
    })?;
    Ok(array(start, len))
}

pub(crate) unsafe fn read_address(address: *const ucp_address_t) -> Result<Address> {
    Address::from_bytes(packed(address.cast(), Address::packed_len)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(status(|| panic!("on purpose")), UCS_ERR_IO_ERROR);
    }

    #[test]
    fn a_status_pointer_is_a_request_only_outside_the_codes() {
        assert_eq!(status_of(status_ptr(|| Err(Status::Busy.into()))), UCS_ERR_BUSY);
        assert_eq!(status_of(ptr::null_mut()), UCS_OK);
        assert_eq!(status_of(ptr::dangling_mut()), UCS_INPROGRESS);
    }
}
