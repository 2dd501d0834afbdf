//! AVX-512: sixteen lanes, with or without the dot products of BF16 and VNNI.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use zerocopy::IntoBytes;

use super::avx2::{load_group, prefetch};
use super::{Packing, Simd, intrinsics};
use crate::formats::Magnitudes;

/// Proof that the CPU has AVX-512 F and BW and, if `DOT`, BF16 and VNNI.
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const DOT: bool>(());

impl<const DOT: bool> Avx512<DOT> {
    pub(crate) fn is_available() -> bool {
        let has_dot =
            is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vnni");
        let has_base = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        has_base && (has_dot || !DOT)
    }
}

impl Avx512<false> {
    #[target_feature(enable = "avx512f,avx512bw")]
    pub(crate) fn new() -> Self {
        Self(())
    }
}

impl Avx512<true> {
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16,avx512vnni")]
    pub(crate) fn new() -> Self {
        Self(())
    }
}

type V = __m512i;

#[inline(always)]
fn floats(bits: V) -> __m512 {
    // SAFETY: the types have one size, and any bits are valid in both.
    unsafe { transmute(bits) }
}

#[inline(always)]
fn pairs(bits: V) -> __m512bh {
    // SAFETY: the types have one size, and any bits are valid in both.
    unsafe { transmute(bits) }
}

#[inline(always)]
fn bits(floats: __m512) -> V {
    // SAFETY: the types have one size, and any bits are valid in both.
    unsafe { transmute(floats) }
}

impl<const DOT: bool> Simd for Avx512<DOT> {
    type Vector = V;
    const LANES: usize = 16;
    const FLOATS: Packing = if DOT { Packing::Bf16Pair } else { Packing::F32 };
    const INTEGERS: Packing = if DOT { Packing::ByteQuad } else { Packing::I16Pair };

    intrinsics! {
        fn splat(bits: u32) -> V { _mm512_set1_epi32(bits as i32) }
        fn load_groups(bytes: &[u8], stride: usize) -> V {
            let groups = _mm512_zextsi128_si512(load_group(bytes, 0));
            let groups = _mm512_inserti32x4::<1>(groups, load_group(bytes, stride));
            let groups = _mm512_inserti32x4::<2>(groups, load_group(bytes, 2 * stride));
            _mm512_inserti32x4::<3>(groups, load_group(bytes, 3 * stride))
        }
        fn zip_words(a: V, b: V) -> [V; 2] {
            [_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)]
        }
        fn zip_pairs(a: V, b: V) -> [V; 2] {
            [_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b)]
        }
        fn and(a: V, b: V) -> V { _mm512_and_si512(a, b) }
        fn or(a: V, b: V) -> V { _mm512_or_si512(a, b) }
        fn xor(a: V, b: V) -> V { _mm512_xor_si512(a, b) }
        fn add_i32(a: V, b: V) -> V { _mm512_add_epi32(a, b) }
        fn shift_left(a: V, bits: u32) -> V { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: V, bits: u32) -> V { _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right_signed(a: V, bits: u32) -> V {
            _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn widen_bytes(a: V) -> [V; 2] {
            [_mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(a)), _mm512_srai_epi16::<8>(a)]
        }
        fn lookup_bytes(table: [i8; 16], a: V) -> V {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_group(table.as_bytes(), 0)), a)
        }
        fn i32_to_f32(a: V) -> V { bits(_mm512_cvtepi32_ps(a)) }
        fn sub_f32(a: V, b: V) -> V { bits(_mm512_sub_ps(floats(a), floats(b))) }
        fn mul_f32(a: V, b: V) -> V { bits(_mm512_mul_ps(floats(a), floats(b))) }
        fn mul_add_f32(a: V, b: V, c: V) -> V {
            bits(_mm512_fmadd_ps(floats(a), floats(b), floats(c)))
        }
        fn min_f32(a: V, b: V) -> V { bits(_mm512_min_ps(floats(a), floats(b))) }
        fn max_f32(a: V, b: V) -> V { bits(_mm512_max_ps(floats(a), floats(b))) }
        fn dot_floats(sum: V, keys: V, query: V) -> V {
            bits(if DOT {
                _mm512_dpbf16_ps(floats(sum), pairs(keys), pairs(query))
            } else {
                _mm512_fmadd_ps(floats(keys), floats(query), floats(sum))
            })
        }
        fn dot_integers(sum: V, keys: V, query: V) -> V {
            if DOT {
                _mm512_dpbusd_epi32(sum, keys, query)
            } else {
                _mm512_add_epi32(sum, _mm512_madd_epi16(keys, query))
            }
        }
    }

    #[inline(always)]
    fn load(self, words: &[u32]) -> V {
        // SAFETY: `self` proves AVX-512 F, and the slice has a word for each lane.
        unsafe { _mm512_loadu_si512(words[..Self::LANES].as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, vector: V, words: &mut [u32]) {
        // SAFETY: `self` proves AVX-512 F, and the slice has a word for each lane.
        unsafe { _mm512_storeu_si512(words[..Self::LANES].as_mut_ptr().cast(), vector) }
    }

    #[inline(always)]
    fn lookup_halves(self, table: &Magnitudes, a: V) -> [V; 2] {
        let mut halves = [a, self.shift_right(a, 8)];
        // SAFETY: `self` proves AVX-512 BW. The table is as long as four vectors, which take any bits.
        unsafe {
            let rows = transmute::<[u16; 128], [V; 4]>(table.halves);
            for half in &mut halves {
                let is_upper = _mm512_test_epi16_mask(*half, _mm512_set1_epi16(64));
                let lower = _mm512_permutex2var_epi16(rows[0], *half, rows[1]);
                let upper = _mm512_permutex2var_epi16(rows[2], *half, rows[3]);
                *half = _mm512_mask_blend_epi16(is_upper, lower, upper);
            }
        }
        halves
    }

    #[inline(always)]
    fn prefetch(self, byte: &u8) {
        prefetch(byte);
    }
}
