//! The warning that device memory is staged.

use std::sync::Once;

use rucx_ucs::{Error, Status};

/// All causes share one warning, since they tend to hold for every buffer.
#[cold]
pub(crate) fn warn_of_staging(error: &Error) {
    static WARNED: Once = Once::new();
    // A back end with no IPC at all gives the bare status.
    if error.cause() != Status::Unsupported.as_str() {
        WARNED.call_once(|| rucx_ucs::log!(warn, "some GPU memory is staged on the host: {error}"));
    }
}
