//! Loads and stores of memory that other threads or ranks may be using at the same moment.
//!
//! Safe code can write to an [`Array`](crate::Array) while a reduction works on it. So the kernels
//! reach their buffers only through this assembly, which behaves like a relaxed atomic access to
//! each byte: a race yields mixed bytes, never undefined behaviour.

use std::arch::asm;
use std::mem::MaybeUninit;

/// A register, with the instructions that move it to and from the `INDEX`-th place at any address.
/// A constant index becomes part of the instruction.
pub(super) trait Register: Copy {
    /// The next narrower one, for what does not fill this.
    type Half: Register;

    unsafe fn load<const INDEX: usize>(source: *const u8) -> Self;
    unsafe fn store<const INDEX: usize>(self, destination: *mut u8);
}

macro_rules! registers {
    ($($(#[$features:meta])? $type:ty, $half:ty, $class:ident: $load:literal, $store:literal;)*) => {$(
        impl Register for $type {
            type Half = $half;

            #[inline]
            $(#[$features])?
            unsafe fn load<const INDEX: usize>(source: *const u8) -> Self {
                let value;
                // SAFETY: the caller vouches for the bytes, and the instruction needs no alignment.
                unsafe { asm!($load, lateout($class) value, in(reg) source, const INDEX * size_of::<$type>(), options(nostack, preserves_flags, readonly)) };
                value
            }

            #[inline]
            $(#[$features])?
            unsafe fn store<const INDEX: usize>(self, destination: *mut u8) {
                // SAFETY: as above.
                unsafe { asm!($store, in($class) self, in(reg) destination, const INDEX * size_of::<$type>(), options(nostack, preserves_flags)) };
            }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
pub(super) use self::x86::{Avx, Avx512, Baseline, load_zero_extended};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128, __m128i, __m256i, __m512i};

    use super::*;

    pub(in crate::reduce) type Baseline = __m128;
    pub(in crate::reduce) type Avx = __m256i;
    pub(in crate::reduce) type Avx512 = __m512i;

    /// Loads eight 16-bit numbers as 32-bit ones. On AMD, extending them after the load takes twice as long.
    ///
    /// # Safety
    ///
    /// `source` must be readable, and the processor must have AVX2.
    #[inline]
    #[target_feature(enable = "avx2")]
    pub(in crate::reduce) unsafe fn load_zero_extended(source: *const [u16; 8]) -> __m256i {
        let value;
        // SAFETY: the caller vouches for the bytes, and the instruction needs no alignment.
        unsafe {
            asm!("vpmovzxwd {0}, [{1}]", lateout(ymm_reg) value, in(reg) source, options(nostack, preserves_flags, readonly));
        }
        value
    }

    // There are two of 16 bytes, since SSE's encoding is slow among AVX instructions.
    registers! {
        u8, u8, reg_byte: "mov {0}, [{1} + {2}]", "mov [{1} + {2}], {0}";
        u16, u8, reg: "movzx {0:e}, word ptr [{1} + {2}]", "mov [{1} + {2}], {0:x}";
        u32, u16, reg: "mov {0:e}, [{1} + {2}]", "mov [{1} + {2}], {0:e}";
        u64, u32, reg: "mov {0}, [{1} + {2}]", "mov [{1} + {2}], {0}";
        __m128, u64, xmm_reg: "movups {0}, [{1} + {2}]", "movups [{1} + {2}], {0}";
        #[target_feature(enable = "avx")]
        __m128i, u64, xmm_reg: "vmovups {0}, [{1} + {2}]", "vmovups [{1} + {2}], {0}";
        #[target_feature(enable = "avx")]
        __m256i, __m128i, ymm_reg: "vmovups {0}, [{1} + {2}]", "vmovups [{1} + {2}], {0}";
        #[target_feature(enable = "avx512f")]
        __m512i, __m256i, zmm_reg: "vmovups {0}, [{1} + {2}]", "vmovups [{1} + {2}], {0}";
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) type Baseline = std::arch::aarch64::uint8x16_t;

#[cfg(target_arch = "aarch64")]
registers! {
    u8, u8, reg: "ldrb {0:w}, [{1}, #{2}]", "strb {0:w}, [{1}, #{2}]";
    u16, u8, reg: "ldrh {0:w}, [{1}, #{2}]", "strh {0:w}, [{1}, #{2}]";
    u32, u16, reg: "ldr {0:w}, [{1}, #{2}]", "str {0:w}, [{1}, #{2}]";
    u64, u32, reg: "ldr {0}, [{1}, #{2}]", "str {0}, [{1}, #{2}]";
    Baseline, u64, vreg: "ldr {0:q}, [{1}, #{2}]", "str {0:q}, [{1}, #{2}]";
}

/// Runs `$step` with each constant index of a `$register` in a `$value`. Eight are enough, since no
/// kernel starts with a register of less than 16 bytes.
macro_rules! for_each_register {
    ($index:ident in $value:ty, $register:ty => $step:expr) => {
        const { assert!(size_of::<$value>() <= 128 && size_of::<$value>().is_power_of_two()) };
        for_each_register!($index in $value, $register => $step; 0 1 2 3 4 5 6 7)
    };
    ($index:ident in $value:ty, $register:ty => $step:expr; $($number:literal)*) => {$({
        const $index: usize = $number;
        if const { $index < size_of::<$value>() / size_of::<$register>() } {
            $step;
        }
    })*};
}

/// Loads a number, or an array of them, through registers no wider than `R`.
///
/// # Safety
///
/// `source` must be readable, and the processor must have `R`. Any bytes must be a valid `T`.
#[inline(always)]
pub(super) unsafe fn load<R: Register, T>(source: *const T) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the registers cover `T` exactly; the rest is passed on to the caller.
    unsafe {
        if const { size_of::<T>() < size_of::<R>() } {
            return load::<R::Half, T>(source);
        }
        let registers = value.as_mut_ptr().cast::<R>();
        for_each_register!(INDEX in T, R => registers.add(INDEX).write_unaligned(R::load::<INDEX>(source.cast())));
        value.assume_init()
    }
}

/// The reverse of [`load`].
///
/// # Safety
///
/// As for `load`, and `destination` must be writable.
#[inline(always)]
pub(super) unsafe fn store<R: Register, T>(destination: *mut T, value: T) {
    // SAFETY: as in `load`.
    unsafe {
        if const { size_of::<T>() < size_of::<R>() } {
            return store::<R::Half, T>(destination, value);
        }
        let registers = (&raw const value).cast::<R>();
        for_each_register!(INDEX in T, R => registers.add(INDEX).read_unaligned().store::<INDEX>(destination.cast()));
    }
}
