//! The verbs that the header defines inline: they call the provider through the context.

use std::ffi::c_int;

use crate::{
    ibv_cq, ibv_mw, ibv_mw_type, ibv_pd, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_srq, ibv_wc,
};

macro_rules! through_the_context {
    ($($name:ident = $op:ident($object:ident: $kind:ty $(, $argument:ident: $type:ty)*) or $absent:expr;)*) => {$(
        #[doc = concat!("Does what the header's `", stringify!($name), "` does.")]
        ///
        /// # Safety
        ///
        /// The arguments must be what the function's man page asks for.
        #[inline]
        pub unsafe fn $name($object: *mut $kind, $($argument: $type),*) -> c_int {
            // SAFETY: the caller passes a live object, whose context outlives it.
            unsafe {
                match (*(*$object).context).ops.$op {
                    Some(op) => op($object, $($argument),*),
                    None => $absent,
                }
            }
        }
    )*};
}

through_the_context! {
    ibv_dealloc_mw = dealloc_mw(mw: ibv_mw) or libc::EOPNOTSUPP;
    ibv_poll_cq = poll_cq(cq: ibv_cq, capacity: c_int, entries: *mut ibv_wc) or -libc::EOPNOTSUPP;
    ibv_req_notify_cq = req_notify_cq(cq: ibv_cq, solicited_only: c_int) or libc::EOPNOTSUPP;
    ibv_post_send = post_send(qp: ibv_qp, first: *mut ibv_send_wr, refused: *mut *mut ibv_send_wr)
        or libc::EOPNOTSUPP;
    ibv_post_recv = post_recv(qp: ibv_qp, first: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr)
        or libc::EOPNOTSUPP;
    ibv_post_srq_recv =
        post_srq_recv(srq: ibv_srq, first: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr)
        or libc::EOPNOTSUPP;
}

/// Does what the header's `ibv_alloc_mw` does.
///
/// # Safety
///
/// The arguments must be what the function's man page asks for.
pub unsafe fn ibv_alloc_mw(pd: *mut ibv_pd, kind: ibv_mw_type) -> *mut ibv_mw {
    // SAFETY: the caller passes a live domain, whose context outlives it.
    unsafe {
        match (*(*pd).context).ops.alloc_mw {
            Some(op) => op(pd, kind),
            None => {
                *libc::__errno_location() = libc::EOPNOTSUPP;
                std::ptr::null_mut()
            }
        }
    }
}
