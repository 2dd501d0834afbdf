//! The vector operations that the kernels are written in.
//!
//! Each instruction set implements them in a line or two, and [`software`] implements them on
//! arrays. That is both the portable kernel and a model of the others, on which the logic of a
//! kernel is tested where its instructions are missing.
//!
//! Generic code must be inlined into a function that enables the instructions. So it is all
//! `#[inline(always)]`, and passes no vector to a closure, which would not inherit them.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod software;

use crate::formats::Magnitudes;
use crate::{HEAD_DIM, QuantMode};

/// How a 32-bit word holds the elements that one instruction multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only f32 is portable"))]
pub(crate) enum Packing {
    /// One f32. Sums are f32.
    F32,
    /// Two bf16, which hold 8-bit floats exactly: bytes 0 and 2 of a quad, or 1 and 3. Sums are f32.
    Bf16Pair,
    /// Two i16: bytes 0 and 2 of a quad, or 1 and 3. Sums are i32.
    I16Pair,
    /// Four bytes: signed in a query, and unsigned, with 128 added, in a key. Sums are i32.
    ByteQuad,
}

impl Packing {
    /// The words that a head takes.
    #[inline(always)]
    pub(crate) const fn words(self) -> usize {
        match self {
            Self::F32 => HEAD_DIM,
            Self::Bf16Pair | Self::I16Pair => HEAD_DIM / 2,
            Self::ByteQuad => HEAD_DIM / 4,
        }
    }
}

/// Vectors of 32-bit lanes. A value of the implementing type proves that the CPU has them.
pub(crate) trait Simd: Copy {
    /// Each operation takes the lanes as f32 or as integers, as its name says.
    type Vector: Copy;
    /// A multiple of 4, that divides the size of a page.
    const LANES: usize;
    /// What [`Self::dot_floats`] multiplies.
    const FLOATS: Packing;
    /// What [`Self::dot_integers`] multiplies.
    const INTEGERS: Packing;

    fn splat(self, bits: u32) -> Self::Vector;
    /// The first lanes of `words`.
    fn load(self, words: &[u32]) -> Self::Vector;
    fn store(self, vector: Self::Vector, words: &mut [u32]);
    /// Each group of four lanes from its own 16 bytes, `stride` bytes after the last group's.
    fn load_groups(self, bytes: &[u8], stride: usize) -> Self::Vector;
    /// In each group of four lanes, `[a0, b0, a1, b1]` and `[a2, b2, a3, b3]`.
    fn zip_words(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// In each group of four lanes, `[a0, a1, b0, b1]` and `[a2, a3, b2, b3]`.
    fn zip_pairs(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(self, a: Self::Vector, bits: u32) -> Self::Vector;
    fn shift_right(self, a: Self::Vector, bits: u32) -> Self::Vector;
    fn shift_right_signed(self, a: Self::Vector, bits: u32) -> Self::Vector;
    /// Bytes 0 and 2, and bytes 1 and 3, sign-extended to 16 bits.
    fn widen_bytes(self, a: Self::Vector) -> [Self::Vector; 2];
    /// Replaces each byte, which is below 16, by that entry.
    fn lookup_bytes(self, table: [i8; 16], a: Self::Vector) -> Self::Vector;
    /// The entries for the low seven bits of bytes 0 and 2, and for those of bytes 1 and 3.
    fn lookup_halves(self, table: &Magnitudes, a: Self::Vector) -> [Self::Vector; 2];

    fn i32_to_f32(self, a: Self::Vector) -> Self::Vector;
    fn sub_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, fused or not.
    fn mul_add_f32(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The lesser, or `b` if either is NaN.
    fn min_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The greater, or `b` if either is NaN.
    fn max_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Adds to each lane of `sum` the products of the elements in that lane.
    fn dot_floats(self, sum: Self::Vector, keys: Self::Vector, query: Self::Vector)
    -> Self::Vector;
    /// The same, for the integral modes.
    fn dot_integers(
        self,
        sum: Self::Vector,
        keys: Self::Vector,
        query: Self::Vector,
    ) -> Self::Vector;

    /// Asks for the cache line of `byte`.
    fn prefetch(self, byte: &u8);

    #[inline(always)]
    fn splat_f32(self, value: f32) -> Self::Vector {
        self.splat(value.to_bits())
    }

    /// What [`Self::dot`] multiplies in this mode.
    #[inline(always)]
    fn packing(mode: QuantMode) -> Packing {
        if mode.is_integral() { Self::INTEGERS } else { Self::FLOATS }
    }

    #[inline(always)]
    fn dot(
        self,
        mode: QuantMode,
        sum: Self::Vector,
        keys: Self::Vector,
        query: Self::Vector,
    ) -> Self::Vector {
        if mode.is_integral() {
            self.dot_integers(sum, keys, query)
        } else {
            self.dot_floats(sum, keys, query)
        }
    }
}

/// Implements operations of [`Simd`] whose intrinsics need nothing but their instruction set.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty { $($body:tt)* })*) => {
        $(
            #[inline(always)]
            fn $name(self, $($argument: $type),*) -> $result {
                // SAFETY: `self` proves that the CPU has the instructions, and these touch no memory.
                unsafe { $($body)* }
            }
        )*
    };
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
