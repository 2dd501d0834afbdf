//! The one way to copy memory that a peer may be reading or writing at the same moment.
//!
//! The compiler sees only opaque assembly or an opaque call, which behave like a relaxed atomic
//! access to each byte: a race yields mixed bytes, never undefined behaviour.
#![allow(unsafe_code)]

use std::arch::asm;

use nix::libc::{c_void, memmove};

/// The longest copy that is made in line, with no call.
pub(crate) const SHORT: usize = 48;
/// Below this length, glibc's own copy uses vectors, and nothing is faster.
const LONG: usize = 2048;
/// The smallest page of any processor.
const PAGE: usize = 4096;

/// Copies `len` bytes. Eight aligned bytes move as one access. Overlapping ranges get unspecified bytes.
///
/// # Safety
///
/// `source` must be readable and `destination` writable for `len` bytes, and no Rust reference
/// may cover the destination, other than a `&mut` from which the pointer came.
#[inline(always)]
pub(crate) unsafe fn racy(source: *const u8, destination: *mut u8, len: usize) {
    #[cfg(fuzzing)]
    crate::fuzzing::show_to_sanitizer([source, destination], len);
    // SAFETY: the ranges are the caller's.
    unsafe {
        match len {
            ..=SHORT => short(source, destination, len),
            _ if len < LONG => library(source, destination, len),
            _ => long(source, destination, len),
        }
    }
}

/// [`racy`] with no call, for a few words.
///
/// # Safety
///
/// As for [`racy`].
#[inline(always)]
pub(crate) unsafe fn short(source: *const u8, destination: *mut u8, len: usize) {
    #[cfg(fuzzing)]
    crate::fuzzing::show_to_sanitizer([source, destination], len);
    // SAFETY: each branch stays within the `len` bytes that the caller vouches for.
    unsafe {
        let Some(last) = len.checked_sub(8) else {
            return (0..len).for_each(|at| copy_byte(source, destination, at));
        };
        let mut at = 0;
        while at < last {
            copy_word(source, destination, at);
            at += 8;
        }
        copy_word(source, destination, last);
    }
}

/// Loads the eight bytes at `source`, which need not be aligned.
///
/// # Safety
///
/// They must be readable.
#[inline(always)]
pub(crate) unsafe fn load_word(source: *const u8) -> [u8; 8] {
    #[cfg(fuzzing)]
    crate::fuzzing::show_to_sanitizer([source; 2], 8);
    let word: u64;
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, [{}]", lateout(reg) word, in(reg) source, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("ldr {}, [{}]", lateout(reg) word, in(reg) source, options(nostack, preserves_flags, readonly));
    }
    word.to_ne_bytes()
}

/// # Safety
///
/// As for [`racy`]. The length must be at least `LONG`.
#[inline(never)]
unsafe fn long(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: the ranges are the caller's and long enough, and `Method` found AVX where it is used.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        match x86::Method::of_this_cpu() {
            x86::Method::Library => {}
            x86::Method::Mixed if !x86::FRAGMENTS.contains(&len) => {}
            x86::Method::String if len < x86::STREAM_FROM => {
                return x86::copy_string(source, destination, len);
            }
            _ => return x86::copy(source, destination, len, len >= x86::STREAM_FROM),
        }
        library(source, destination, len);
    }
}

/// # Safety
///
/// As for [`racy`].
#[inline(always)]
unsafe fn library(source: *const u8, destination: *mut u8, len: usize) {
    let mut function =
        memmove as unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    // SAFETY: the assembly only hides which function this is, so that the compiler assumes nothing
    // about the copy. The ranges are the caller's.
    unsafe {
        asm!("/* {0} */", inout(reg) function, options(nostack, preserves_flags));
        function(destination.cast(), source.cast(), len);
    }
}

/// Like [`racy`], with stores that bypass the cache.
///
/// # Safety
///
/// As for [`racy`].
pub(crate) unsafe fn streaming(source: *const u8, destination: *mut u8, len: usize) {
    #[cfg(fuzzing)]
    crate::fuzzing::show_to_sanitizer([source, destination], len);
    // Such a source is rarely in a cache, and a CPU's own prefetching stops at the end of each page.
    for offset in (PAGE - source.addr() % PAGE..len.min(16 * PAGE)).step_by(PAGE) {
        prefetch(source.wrapping_add(offset));
    }
    #[cfg(target_arch = "x86_64")]
    if len >= LONG && is_x86_feature_detected!("avx") {
        // SAFETY: the ranges are the caller's and long enough, and AVX is there.
        return unsafe { x86::copy(source, destination, len, true) };
    }
    // SAFETY: the caller's conditions are those of `racy`.
    unsafe { racy(source, destination, len) }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch changes no memory and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht1 [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// As [`prefetch`], for writing.
#[inline(always)]
pub(crate) fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch changes no memory and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::sync::LazyLock;

    use crate::memory::Cpu;

    /// A copy this long would only push everything else out of the cache.
    pub(super) const STREAM_FROM: usize = 16 << 20;

    /// The lengths of fragments that pass through a shared-memory ring.
    pub(super) const FRAGMENTS: std::ops::Range<usize> = 8 << 10..72 << 10;

    /// The best method for long copies on this CPU.
    #[derive(Clone, Copy)]
    pub(super) enum Method {
        /// By `memmove`.
        Library,
        /// On Intel, vectors that prefetch are a third faster on lines that another core has, and
        /// `memmove` is faster on others.
        Mixed,
        /// On AMD before Zen 5, the `rep movsb` in `memmove` runs at a tenth of its speed when the
        /// destination lies a few bytes further into its page than the source: from a ring into a
        /// large `Vec`, say.
        Vectors,
        /// From Zen 5 on, `rep movsb` has no such case, and is 1.5 times as fast as vectors on
        /// lines that another core has. glibc uses it there for some lengths only.
        String,
    }

    impl Method {
        pub(super) fn of_this_cpu() -> Self {
            static METHOD: LazyLock<Method> = LazyLock::new(|| match Cpu::here() {
                _ if !is_x86_feature_detected!("avx") => Method::Library,
                Cpu::Other => Method::Mixed,
                Cpu::AmdBeforeZen5 => Method::Vectors,
                Cpu::AmdFromZen5 => Method::String,
            });
            *METHOD
        }
    }

    /// # Safety
    ///
    /// As for `racy`.
    pub(super) unsafe fn copy_string(source: *const u8, destination: *mut u8, len: usize) {
        // SAFETY: the ranges are the caller's, and the direction flag is clear outside of assembly.
        unsafe {
            asm!(
                "rep movsb",
                inout("rsi") source => _, inout("rdi") destination => _, inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// Copies `len` bytes, a multiple of 64 and not zero, with this store instruction, and any
    /// others before each line.
    macro_rules! lines {
        ($store:literal, $source:expr, $destination:expr, $len:expr $(, $first:literal)*) => {
            asm!(
                "2:",
                $($first,)*
                "vmovdqu ymm0, [rsi + rax]",
                "vmovdqu ymm1, [rsi + rax + 32]",
                concat!($store, " [rdi + rax], ymm0"),
                concat!($store, " [rdi + rax + 32], ymm1"),
                "add rax, 64",
                "cmp rax, rdx",
                "jb 2b",
                "vzeroupper",
                in("rsi") $source, in("rdi") $destination, in("rdx") $len, inout("rax") 0usize => _,
                clobber_abi("C"), options(nostack),
            )
        };
    }

    /// # Safety
    ///
    /// As for `racy`. The length must be at least `LONG`, and the CPU must have AVX.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn copy(source: *const u8, destination: *mut u8, len: usize, stream: bool) {
        let head = destination.addr().wrapping_neg() % 64;
        let body = (len - head) & !63;
        // SAFETY: the first line, the aligned body and the last line all lie in the caller's ranges.
        unsafe {
            if head > 0 {
                lines!("vmovdqu", source, destination, 64usize);
            }
            if stream {
                lines!("vmovntdq", source.add(head), destination.add(head), body);
                // Orders the streamed stores before whatever announces them.
                asm!("sfence", options(nostack, preserves_flags));
            } else {
                // Prefetching both lines hides the wait for another core's cache. It stops before
                // the end, since other threads may be using the lines beyond.
                let (from, to, most) = (source.add(head), destination.add(head), body - 1024);
                if len < FRAGMENTS.end {
                    lines!(
                        "vmovdqa",
                        from,
                        to,
                        most,
                        "prefetcht1 [rsi + rax + 1024]",
                        "prefetchw [rdi + rax + 1024]"
                    );
                } else {
                    // A longer copy waits for memory, and prefetching its destination slows it.
                    lines!("vmovdqa", from, to, most, "prefetcht1 [rsi + rax + 1024]");
                }
                lines!("vmovdqa", from.add(most), to.add(most), 1024usize);
            }
            if head + body < len {
                lines!("vmovdqu", source.add(len - 64), destination.add(len - 64), 64usize);
            }
        }
    }
}

/// Defines a function that moves the unit at an offset through a register, with these two instructions.
macro_rules! mover {
    ($name:ident, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        #[inline(always)]
        unsafe fn $name(source: *const u8, destination: *mut u8, at: usize) {
            // SAFETY: the caller vouches for one unit at each address; no instruction needs alignment.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, out(reg) _, in(reg) source, in(reg) destination, in(reg) at, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, out(reg) _, in(reg) source, in(reg) destination, in(reg) at, options(nostack, preserves_flags));
            }
        }
    };
}

mover!(copy_word, x86_64: "mov {0}, [{1} + {3}]; mov [{2} + {3}], {0}", aarch64: "ldr {0}, [{1}, {3}]; str {0}, [{2}, {3}]");
mover!(copy_byte, x86_64: "movzx {0:e}, byte ptr [{1} + {3}]; mov [{2} + {3}], {0:l}", aarch64: "ldrb {0:w}, [{1}, {3}]; strb {0:w}, [{2}, {3}]");

#[cfg(test)]
mod tests {
    #[test]
    fn every_copy_moves_exactly_its_range() {
        let source: Vec<u8> = (0..80_000u32).map(|i| (i % 251) as u8 + 1).collect();
        #[allow(unused_mut, reason = "only x86 has more")]
        let mut copies: Vec<unsafe fn(*const u8, *mut u8, usize)> =
            vec![super::racy, super::streaming];
        // Each method of x86, whichever this CPU is given.
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx") {
            use super::x86;
            copies.push(x86::copy_string);
            // SAFETY: AVX is there, the length is checked, and the loop below vouches for the ranges.
            copies.push(|source, destination, len| unsafe {
                match len {
                    super::LONG.. => x86::copy(source, destination, len, false),
                    _ => super::racy(source, destination, len),
                }
            });
        }
        for copy in copies {
            for len in (0..70).chain([2047, 2048, 2049, 2111, 4097, 9000, 80_000]) {
                for offset in [0, 1, 31, 63] {
                    let mut destination = vec![0; len + 128];
                    // SAFETY: both vectors are longer than `offset + len`.
                    unsafe { copy(source.as_ptr(), destination.as_mut_ptr().add(offset), len) };
                    assert_eq!(destination[offset..][..len], source[..len]);
                    assert_eq!(destination.iter().filter(|&&byte| byte != 0).count(), len);
                }
            }
        }
    }
}
