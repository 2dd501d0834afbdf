//! The vector operations on arrays, for the compiler to vectorise.

use std::array::from_fn;

use super::{Packing, Simd};
use crate::formats::Magnitudes;

/// `LANES` lanes, whose dot products take `FLOATS` floats or `INTEGERS` integers from each.
#[derive(Clone, Copy)]
pub(crate) struct Software<const LANES: usize, const FLOATS: usize, const INTEGERS: usize>;

/// One NEON register.
pub(crate) type Portable = Software<4, 1, 1>;

/// Fused only where that is an instruction, and not a slow function.
#[inline(always)]
fn mul_add(a: f32, b: f32, c: f32) -> f32 {
    if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
        a.mul_add(b, c)
    } else {
        a * b + c
    }
}

/// One lane of `vdpbf16ps`: the upper pair first, and with subnormals taken as zero.
fn dot_bf16(sum: f32, a: u32, b: u32) -> f32 {
    let flush = |value: f32| if value.is_subnormal() { 0.0 } else { value };
    [16, 0].into_iter().fold(sum, |sum, shift| {
        let element = |pair: u32| flush(f32::from_bits(pair >> shift << 16));
        flush(element(a) * element(b) + flush(sum))
    })
}

/// One lane of `vpmaddwd`.
fn dot_i16(a: u32, b: u32) -> i32 {
    let product = |shift| i32::from((a >> shift) as i16) * i32::from((b >> shift) as i16);
    product(0u32).wrapping_add(product(16))
}

/// One lane of `vpdpbusd`.
fn dot_bytes(unsigned: u32, signed: u32) -> i32 {
    let pairs = unsigned.to_le_bytes().into_iter().zip(signed.to_le_bytes());
    pairs.map(|(a, b)| i32::from(a) * i32::from(b as i8)).sum()
}

/// Implements operations that work out each lane's bits from that lane's bits in the operands.
macro_rules! on_bits {
    ($(fn $name:ident($($vector:ident),* $(; $other:ident: $type:ty)?) { $body:expr })*) => {
        $(
            #[inline(always)]
            fn $name(self, $($vector: [f32; LANES]),* $(, $other: $type)?) -> [f32; LANES] {
                from_fn(|lane| {
                    $(let $vector = $vector[lane].to_bits();)*
                    f32::from_bits($body)
                })
            }
        )*
    };
}

impl<const LANES: usize, const FLOATS: usize, const INTEGERS: usize> Simd
    for Software<LANES, FLOATS, INTEGERS>
{
    type Vector = [f32; LANES];
    const LANES: usize = LANES;
    const FLOATS: Packing = if FLOATS == 1 { Packing::F32 } else { Packing::Bf16Pair };
    const INTEGERS: Packing = match INTEGERS {
        1 => Packing::F32,
        2 => Packing::I16Pair,
        _ => Packing::ByteQuad,
    };

    on_bits! {
        fn and(a, b) { a & b }
        fn or(a, b) { a | b }
        fn xor(a, b) { a ^ b }
        fn add_i32(a, b) { a.wrapping_add(b) }
        fn shift_left(a; bits: u32) { a << bits }
        fn shift_right(a; bits: u32) { a >> bits }
        fn shift_right_signed(a; bits: u32) { (a as i32 >> bits) as u32 }
        fn i32_to_f32(a) { (a as i32 as f32).to_bits() }
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Self::Vector {
        [f32::from_bits(bits); LANES]
    }

    #[inline(always)]
    fn load(self, words: &[u32]) -> Self::Vector {
        let words = &words[..LANES];
        from_fn(|lane| f32::from_bits(words[lane]))
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector, words: &mut [u32]) {
        words[..LANES].copy_from_slice(&vector.map(f32::to_bits));
    }

    #[inline(always)]
    fn load_groups(self, bytes: &[u8], stride: usize) -> Self::Vector {
        from_fn(|lane| f32::from_le_bytes(bytes[lane / 4 * stride..][..16].as_chunks().0[lane % 4]))
    }

    #[inline(always)]
    fn zip_words(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        let half = |first| from_fn(|lane| [&a, &b][lane % 2][lane / 4 * 4 + first + lane % 4 / 2]);
        [half(0), half(2)]
    }

    #[inline(always)]
    fn zip_pairs(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        let half = |first| from_fn(|lane| [&a, &b][lane % 4 / 2][lane / 4 * 4 + first + lane % 2]);
        [half(0), half(2)]
    }

    #[inline(always)]
    fn widen_bytes(self, a: Self::Vector) -> [Self::Vector; 2] {
        let widen = |byte: u32| u32::from(byte as i8 as u16);
        let pair = |quad: u32| f32::from_bits(widen(quad) | widen(quad >> 16) << 16);
        [a.map(|quad| pair(quad.to_bits())), a.map(|quad| pair(quad.to_bits() >> 8))]
    }

    #[inline(always)]
    fn lookup_bytes(self, table: [i8; 16], a: Self::Vector) -> Self::Vector {
        let entry = |byte: u8| table[usize::from(byte % 16)] as u8;
        a.map(|quad| f32::from_le_bytes(quad.to_le_bytes().map(entry)))
    }

    #[inline(always)]
    fn lookup_halves(self, table: &Magnitudes, a: Self::Vector) -> [Self::Vector; 2] {
        let entry = |byte: u32| u32::from(table.halves[byte as usize % 128]);
        let pair = |quad: u32| f32::from_bits(entry(quad) | entry(quad >> 16) << 16);
        [a.map(|quad| pair(quad.to_bits())), a.map(|quad| pair(quad.to_bits() >> 8))]
    }

    #[inline(always)]
    fn sub_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane] - b[lane])
    }

    #[inline(always)]
    fn mul_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn mul_add_f32(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        from_fn(|lane| mul_add(a[lane], b[lane], c[lane]))
    }

    #[inline(always)]
    fn min_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    fn max_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    fn dot_floats(
        self,
        sum: Self::Vector,
        keys: Self::Vector,
        query: Self::Vector,
    ) -> Self::Vector {
        match Self::FLOATS {
            Packing::F32 => self.mul_add_f32(keys, query, sum),
            _ => from_fn(|lane| dot_bf16(sum[lane], keys[lane].to_bits(), query[lane].to_bits())),
        }
    }

    #[inline(always)]
    fn dot_integers(
        self,
        sum: Self::Vector,
        keys: Self::Vector,
        query: Self::Vector,
    ) -> Self::Vector {
        let dot = match Self::INTEGERS {
            Packing::I16Pair => dot_i16,
            Packing::ByteQuad => dot_bytes,
            // Sums stay below 2^24, so these are exact too.
            _ => return self.mul_add_f32(keys, query, sum),
        };
        let products = |lane: usize| dot(keys[lane].to_bits(), query[lane].to_bits()) as u32;
        self.add_i32(sum, from_fn(|lane| f32::from_bits(products(lane))))
    }

    #[inline(always)]
    fn prefetch(self, _byte: &u8) {}
}
