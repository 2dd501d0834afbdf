//! Raw bindings to libibverbs, and in [`cuda`] to NVIDIA's driver.
//!
//! The library is loaded at run time, so one binary builds and runs with or without RDMA. Call
//! [`load`] first; the functions then have the names and contracts of their man pages. With the
//! feature `link`, the library is linked through `ibverbs-sys` and `load` cannot fail.
//!
//! ```
//! match rucx_sys::load() {
//!     // SAFETY: the library is loaded, and the function takes any status.
//!     Ok(()) => assert!(!unsafe { rucx_sys::ibv_wc_status_str(0) }.is_null()),
//!     Err(reason) => assert!(reason.to_string().contains("libibverbs")),
//! }
//! ```

#![allow(unsafe_code)]

#[allow(missing_docs, missing_debug_implementations, nonstandard_style, unreachable_pub, dead_code)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
pub use bindings::*;

pub mod cuda;

mod data_path;
pub use data_path::{
    ibv_alloc_mw, ibv_dealloc_mw, ibv_poll_cq, ibv_post_recv, ibv_post_send, ibv_post_srq_recv,
    ibv_req_notify_cq,
};

// Declares its functions here, where they take the place of the declarations in `bindings`.
#[macro_use]
mod library;
pub use library::LoadError;

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Calls `ibv_reg_dmabuf_mr`. Before rdma-core 34, which lacks it, this fails with `EOPNOTSUPP`.
///
/// # Safety
///
/// The arguments must be what the function's man page asks for.
pub unsafe fn ibv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    len: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut ibv_mr {
    type Function = unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    // SAFETY: `verbs.h` declares the symbol with this type, and the caller keeps its contract.
    unsafe {
        let Some(address) = library::optional_symbol("ibv_reg_dmabuf_mr") else {
            *libc::__errno_location() = libc::EOPNOTSUPP;
            return std::ptr::null_mut();
        };
        std::mem::transmute::<*const (), Function>(address)(pd, offset, len, iova, fd, access)
    }
}

/// Whether `ibv_is_fork_initialized` says that this kernel needs no `ibv_fork_init`. Before
/// rdma-core 35, which lacks the function, the answer is no.
pub fn fork_init_is_unneeded() -> bool {
    const IBV_FORK_UNNEEDED: c_uint = 2;
    library::optional_symbol("ibv_is_fork_initialized").is_some_and(|address| {
        // SAFETY: `verbs.h` declares the symbol with this type, and it has no preconditions.
        let status =
            unsafe { std::mem::transmute::<*const (), extern "C" fn() -> c_uint>(address) };
        status() == IBV_FORK_UNNEEDED
    })
}

functions! {
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(list: *mut *mut ibv_device) -> ();
    fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(context: *mut ibv_context) -> c_int;
    fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(
        context: *mut ibv_context, port: u8, attr: *mut _compat_ibv_port_attr
    ) -> c_int;
    fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, key: *mut __be16) -> c_int;
    fn _ibv_query_gid_table(
        context: *mut ibv_context, entries: *mut ibv_gid_entry, capacity: usize, flags: u32,
        entry_size: usize
    ) -> isize;
    fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(event: *mut ibv_async_event) -> ();
    fn ibv_event_type_str(event: ibv_event_type) -> *const c_char;
    fn ibv_wc_status_str(status: ibv_wc_status) -> *const c_char;
    fn ibv_port_state_str(state: ibv_port_state) -> *const c_char;
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int;
    fn ibv_reg_mr(pd: *mut ibv_pd, start: *mut c_void, len: usize, access: c_int) -> *mut ibv_mr;
    fn ibv_reg_mr_iova2(
        pd: *mut ibv_pd, start: *mut c_void, len: usize, iova: u64, access: c_uint
    ) -> *mut ibv_mr;
    fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(
        context: *mut ibv_context, entries: c_int, cq_context: *mut c_void,
        channel: *mut ibv_comp_channel, vector: c_int
    ) -> *mut ibv_cq;
    fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut *mut c_void
    ) -> c_int;
    fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) -> ();
    fn ibv_create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int;
    fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int;
    fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int;
}
