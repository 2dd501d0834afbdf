//! AVX2 with FMA: eight lanes.

#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use zerocopy::IntoBytes;

use super::{Packing, Simd, intrinsics};
use crate::formats::Magnitudes;

/// Proof that the CPU has AVX2 and FMA.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
    }

    #[target_feature(enable = "avx2,fma")]
    pub(crate) fn new() -> Self {
        Self(())
    }
}

type V = __m256i;

#[inline(always)]
fn floats(bits: V) -> __m256 {
    // SAFETY: the types have one size, and any bits are valid in both.
    unsafe { transmute(bits) }
}

#[inline(always)]
fn bits(floats: __m256) -> V {
    // SAFETY: the types have one size, and any bits are valid in both.
    unsafe { transmute(floats) }
}

/// The 16 bytes at `offset`.
#[inline(always)]
pub(super) fn load_group(bytes: &[u8], offset: usize) -> __m128i {
    // SAFETY: the slice has the 16 bytes, and every x86-64 CPU has SSE2.
    unsafe { _mm_loadu_si128(bytes[offset..offset + 16].as_ptr().cast()) }
}

#[inline(always)]
pub(super) fn prefetch(byte: &u8) {
    // SAFETY: every x86-64 CPU has SSE, and a prefetch cannot fault.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(byte).cast()) }
}

/// A fused multiply-add that the compiler keeps in its place among the loads.
///
/// The kernel fills all 16 registers. Given the intrinsic, the compiler moves loads ahead, spills
/// a sum to make room, and runs at a third of the speed.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn mul_add_in_order(mut sum: V, a: V, b: V) -> V {
    // SAFETY: the features are enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "vfmadd231ps {}, {}, {}",
            inlateout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b,
            options(nostack, preserves_flags)
        );
    }
    sum
}

impl Simd for Avx2 {
    type Vector = V;
    const LANES: usize = 8;
    const FLOATS: Packing = Packing::F32;
    const INTEGERS: Packing = Packing::I16Pair;

    intrinsics! {
        fn splat(bits: u32) -> V { _mm256_set1_epi32(bits as i32) }
        fn load_groups(bytes: &[u8], stride: usize) -> V {
            _mm256_set_m128i(load_group(bytes, stride), load_group(bytes, 0))
        }
        fn zip_words(a: V, b: V) -> [V; 2] {
            [_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)]
        }
        fn zip_pairs(a: V, b: V) -> [V; 2] {
            [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)]
        }
        fn and(a: V, b: V) -> V { _mm256_and_si256(a, b) }
        fn or(a: V, b: V) -> V { _mm256_or_si256(a, b) }
        fn xor(a: V, b: V) -> V { _mm256_xor_si256(a, b) }
        fn add_i32(a: V, b: V) -> V { _mm256_add_epi32(a, b) }
        fn shift_left(a: V, bits: u32) -> V { _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: V, bits: u32) -> V { _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right_signed(a: V, bits: u32) -> V {
            _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn widen_bytes(a: V) -> [V; 2] {
            [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(a)), _mm256_srai_epi16::<8>(a)]
        }
        fn lookup_bytes(table: [i8; 16], a: V) -> V {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_group(table.as_bytes(), 0)), a)
        }
        fn i32_to_f32(a: V) -> V { bits(_mm256_cvtepi32_ps(a)) }
        fn sub_f32(a: V, b: V) -> V { bits(_mm256_sub_ps(floats(a), floats(b))) }
        fn mul_f32(a: V, b: V) -> V { bits(_mm256_mul_ps(floats(a), floats(b))) }
        fn mul_add_f32(a: V, b: V, c: V) -> V {
            bits(_mm256_fmadd_ps(floats(a), floats(b), floats(c)))
        }
        fn min_f32(a: V, b: V) -> V { bits(_mm256_min_ps(floats(a), floats(b))) }
        fn max_f32(a: V, b: V) -> V { bits(_mm256_max_ps(floats(a), floats(b))) }
        fn dot_integers(sum: V, keys: V, query: V) -> V {
            _mm256_add_epi32(sum, _mm256_madd_epi16(keys, query))
        }
    }

    #[inline(always)]
    fn dot_floats(self, sum: V, keys: V, query: V) -> V {
        // SAFETY: `self` proves AVX2 and FMA.
        unsafe { mul_add_in_order(sum, keys, query) }
    }

    #[inline(always)]
    fn load(self, words: &[u32]) -> V {
        // SAFETY: `self` proves AVX, and the slice has a word for each lane.
        unsafe { _mm256_loadu_si256(words[..Self::LANES].as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, vector: V, words: &mut [u32]) {
        // SAFETY: `self` proves AVX, and the slice has a word for each lane.
        unsafe { _mm256_storeu_si256(words[..Self::LANES].as_mut_ptr().cast(), vector) }
    }

    #[inline(always)]
    fn lookup_halves(self, table: &Magnitudes, a: V) -> [V; 2] {
        let mut indices = self.and(a, self.splat(0x7F7F_7F7F));
        let [mut low, mut high] = [self.splat(0); 2];
        for row in 0..8 {
            low = self.xor(low, self.lookup_bytes(table.steps[0][row], indices));
            high = self.xor(high, self.lookup_bytes(table.steps[1][row], indices));
            // SAFETY: `self` proves AVX2.
            indices = unsafe { _mm256_sub_epi8(indices, _mm256_set1_epi8(16)) };
        }
        // SAFETY: as above.
        let (raised, lowered) =
            unsafe { (_mm256_slli_epi16::<8>(high), _mm256_srli_epi16::<8>(low)) };
        [
            self.or(raised, self.and(low, self.splat(0x00FF_00FF))),
            self.or(lowered, self.and(high, self.splat(0xFF00_FF00))),
        ]
    }

    #[inline(always)]
    fn prefetch(self, byte: &u8) {
        prefetch(byte);
    }
}
