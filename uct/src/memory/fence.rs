//! Asymmetric fences: a rare `membarrier` in one process (the heavy fence) replaces a fence on the
//! hot path of the others.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use nix::libc;

static REGISTERED: OnceLock<bool> = OnceLock::new();

/// Whether this process can issue heavy fences, and is reached by those of others.
pub(crate) fn has_heavy_fence() -> bool {
    *REGISTERED.get_or_init(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED))
}

/// As [`has_heavy_fence`], but false before its first call, which takes milliseconds.
pub(crate) fn is_heavy_fence_ready() -> bool {
    REGISTERED.get() == Some(&true)
}

/// Acts as a store-load fence in every thread of every process that [has it](has_heavy_fence).
pub(crate) fn heavy_fence() {
    if !membarrier(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED) {
        // A new seccomp filter refuses the call. Sleep instead: no store stays buffered this long.
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer and changes no memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}
