//! The one way to copy memory that a peer may be reading or writing at the same moment.
//!
//! The compiler sees only opaque assembly or an opaque call, which behave like a relaxed atomic
//! access to each byte: a race yields mixed bytes, never undefined behaviour.
#![allow(unsafe_code)]

use std::arch::asm;

use nix::libc::{c_void, memmove};

/// The longest copy that is made in line, with no call.
pub(crate) const SHORT: usize = 48;

/// Copies `len` bytes. Eight aligned bytes move as one access. Overlapping ranges get unspecified bytes.
///
/// # Safety
///
/// `source` must be readable and `destination` writable for `len` bytes, and no Rust reference
/// may cover the destination, other than a `&mut` from which the pointer came.
#[inline(always)]
pub(crate) unsafe fn racy(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: each branch stays within the `len` bytes that the caller vouches for.
    unsafe {
        if len > SHORT {
            let mut function =
                memmove as unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
            // Hides which function this is, so that the compiler assumes nothing about the copy.
            asm!("/* {0} */", inout(reg) function, options(nostack, preserves_flags));
            function(destination.cast(), source.cast(), len);
        } else if let Some(last) = len.checked_sub(8) {
            let mut at = 0;
            while at < last {
                copy_word(source.add(at), destination.add(at));
                at += 8;
            }
            copy_word(source.add(last), destination.add(last));
        } else {
            (0..len).for_each(|at| copy_byte(source.add(at), destination.add(at)));
        }
    }
}

/// Like [`racy`], with stores that bypass the cache.
///
/// # Safety
///
/// As for [`racy`].
pub(crate) unsafe fn streaming(source: *const u8, destination: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= 1024 && is_x86_feature_detected!("avx") {
        let head = destination.align_offset(64);
        let body = (len - head) & !63;
        // SAFETY: head, body and tail split the caller's range; the body is a non-zero number of
        // whole aligned lines; AVX was detected above.
        unsafe {
            racy(source, destination, head);
            stream_lines(source.add(head), destination.add(head), body);
            racy(source.add(head + body), destination.add(head + body), len - head - body);
        }
        return;
    }
    // SAFETY: the caller's conditions are those of `racy`.
    unsafe { racy(source, destination, len) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_lines(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: the caller passes valid ranges of whole lines, the destination aligned. The closing
    // `sfence` orders the streamed stores before whatever announces them.
    unsafe {
        asm!(
            "2:",
            "vmovdqu ymm0, [rsi + rax]",
            "vmovdqu ymm1, [rsi + rax + 32]",
            "vmovntdq [rdi + rax], ymm0",
            "vmovntdq [rdi + rax + 32], ymm1",
            "add rax, 64",
            "cmp rax, rdx",
            "jb 2b",
            "sfence",
            "vzeroupper",
            in("rsi") source, in("rdi") destination, in("rdx") len, inout("rax") 0usize => _,
            clobber_abi("C"), options(nostack),
        );
    }
}

/// Defines a function that moves one unit through a register, with these two instructions.
macro_rules! mover {
    ($name:ident, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        #[inline(always)]
        unsafe fn $name(source: *const u8, destination: *mut u8) {
            // SAFETY: the caller vouches for one unit at each address; no instruction needs alignment.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, out(reg) _, in(reg) source, in(reg) destination, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, out(reg) _, in(reg) source, in(reg) destination, options(nostack, preserves_flags));
            }
        }
    };
}

mover!(copy_word, x86_64: "mov {0}, [{1}]; mov [{2}], {0}", aarch64: "ldr {0}, [{1}]; str {0}, [{2}]");
mover!(copy_byte, x86_64: "movzx {0:e}, byte ptr [{1}]; mov [{2}], {0:l}", aarch64: "ldrb {0:w}, [{1}]; strb {0:w}, [{2}]");

#[cfg(test)]
mod tests {
    #[test]
    fn both_copies_move_exactly_their_range() {
        let source: Vec<u8> = (0..5000u32).map(|i| (i % 251) as u8 + 1).collect();
        for copy in [super::racy, super::streaming] {
            for len in (0..70).chain([1023, 1024, 1025, 1087, 4097]) {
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
