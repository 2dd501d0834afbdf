//! The CPU's own counter, which costs less to read than the system's clock.
#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::time::{Duration, Instant};

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn ticks() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
pub(super) fn ticks() -> u64 {
    let ticks;
    // SAFETY: Linux lets user code read this register, and the read touches no memory.
    unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack)) };
    ticks
}

/// An estimate, used only to time progress reports. Results are scaled by the run's wall time.
pub(super) static TICKS_PER_SECOND: LazyLock<u64> = LazyLock::new(|| {
    let (start, first) = (Instant::now(), ticks());
    std::thread::sleep(Duration::from_millis(1));
    (ticks().wrapping_sub(first) as f64 / start.elapsed().as_secs_f64()) as u64
});
