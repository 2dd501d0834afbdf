//! The handlers of active messages that a program has set.

use std::ffi::c_void;

use crate::bindings::*;

#[derive(Clone, Copy)]
pub(crate) enum Handler {
    Persistent(ucp_am_recv_callback_t, *mut c_void),
    /// One without `UCP_AM_FLAG_PERSISTENT_DATA`, which can read the data in the transport's buffer.
    Transient(Transient),
    /// Of `ucp_worker_set_am_handler`, which knows neither headers nor rendezvous.
    Legacy(ucp_am_callback_t, *mut c_void),
}

#[derive(Clone, Copy)]
pub(crate) struct Transient(pub(crate) ucp_am_recv_callback_t, pub(crate) *mut c_void);

/// The handler for `id`, if it can handle messages in place.
#[inline(always)]
pub(crate) fn transient(handlers: &[Option<Handler>], id: u16) -> Option<Transient> {
    match handlers.get(usize::from(id)) {
        Some(&Some(Handler::Transient(handler))) => Some(handler),
        _ => None,
    }
}
