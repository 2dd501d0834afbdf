//! Keeps registered pages in place across a `fork`.
//!
//! Before Linux 5.12, a parent that writes to such a page after a fork gets a copy, while the
//! adapter keeps the original. `ibv_fork_init` has libibverbs leave those pages out of children.

#![allow(unsafe_code)]

use std::sync::Once;

use rucx_sys as sys;

use super::error::check;

/// Must come after libibverbs is loaded, and before the first registration.
pub(super) fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        if !sys::fork_init_is_unneeded()
            // SAFETY: the function has no preconditions.
            && let Err(error) = check(unsafe { sys::ibv_fork_init() }, "call ibv_fork_init")
        {
            rucx_ucs::log!(
                warn,
                "{error}; on this kernel, RDMA may lose data after a fork. If another library \
                 registers memory first, set RDMAV_FORK_SAFE=1"
            );
        }
    });
}
