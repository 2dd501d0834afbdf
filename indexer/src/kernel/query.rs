//! A query, decoded into the words that a kernel broadcasts.

use std::array::from_fn;

use half::{bf16, f16};

use super::{MAX_GROUP, SCALE_BLOCKS};
use crate::formats::{E2M1_DOUBLED, E4M3, HIFLOAT8, e8m0, read_f16, read_f32};
use crate::simd::Packing;
use crate::{HEAD_DIM, MAX_HEADS, QuantMode};

/// A query in the caller's tensors. Each slice starts at its first head.
#[derive(Clone, Copy)]
pub(crate) struct RawQuery<'a> {
    pub(crate) heads: usize,
    pub(crate) elements: &'a [u8],
    pub(crate) weights: &'a [u8],
    pub(crate) scales: &'a [u8],
}

/// What a head has besides its elements. The default adds nothing to a score.
#[derive(Clone, Copy, Default)]
pub(super) struct Head {
    /// Multiplies its rectified dot product. NaN if anything in the head is not finite.
    pub(super) weight: f32,
    /// In the MX modes, multiplies the dot product of each block.
    pub(super) block_scales: [f32; SCALE_BLOCKS],
    /// What each block's sum starts from, to cancel the 128 that [`Packing::ByteQuad`] adds to
    /// keys. In modes without blocks, the first is for the whole head.
    pub(super) starts: [i32; SCALE_BLOCKS],
}

/// A decoded query, padded to whole groups of heads.
pub(crate) struct Query {
    /// By group, then word, then head: the order in which a kernel reads them.
    pub(super) words: Box<[u32]>,
    heads: [Head; MAX_HEADS + MAX_GROUP],
    padded_heads: usize,
}

impl Query {
    pub(crate) fn bytes(words: usize) -> usize {
        size_of::<Self>() + words * size_of::<u32>()
    }

    pub(crate) fn new(words: usize) -> Self {
        Self { words: vec![0; words].into(), heads: [Head::default(); _], padded_heads: 0 }
    }

    #[inline(always)]
    pub(super) fn heads(&self) -> &[Head] {
        &self.heads[..self.padded_heads]
    }

    pub(super) fn decode(
        &mut self,
        mode: QuantMode,
        packing: Packing,
        group: usize,
        raw: RawQuery<'_>,
    ) {
        self.padded_heads = raw.heads.next_multiple_of(group);
        for number in 0..self.padded_heads {
            let mut words = [0; HEAD_DIM];
            self.heads[number] = if number < raw.heads {
                decode_head(mode, packing, raw, number, &mut words)
            } else {
                Head::default()
            };
            let group_words = &mut self.words[number / group * group * packing.words()..];
            for (index, word) in words[..packing.words()].iter().enumerate() {
                group_words[index * group + number % group] = *word;
            }
        }
    }
}

fn decode_head(
    mode: QuantMode,
    packing: Packing,
    raw: RawQuery<'_>,
    number: usize,
    words: &mut [u32; HEAD_DIM],
) -> Head {
    let bytes = &raw.elements[number * mode.head_bytes()..][..mode.head_bytes()];
    let weight = &raw.weights[number * mode.weight_dtype().bytes()..];
    let scales = &raw.scales[number * mode.scale_step()..];

    let mut head = Head::default();
    let mut is_finite = true;
    if mode.is_integral() {
        let elements = integers(mode, bytes);
        pack_integers(packing, &elements, words);
        if packing == Packing::ByteQuad {
            let block_len =
                if mode.has_block_scales() { HEAD_DIM / SCALE_BLOCKS } else { HEAD_DIM };
            for (start, block) in head.starts.iter_mut().zip(elements.chunks(block_len)) {
                *start = -128 * block.iter().copied().map(i32::from).sum::<i32>();
            }
        }
    } else {
        let table = if mode == QuantMode::HiFloat8 { &HIFLOAT8 } else { &E4M3 };
        let elements: [f32; HEAD_DIM] = from_fn(|index| table[usize::from(bytes[index])]);
        is_finite = elements.iter().fold(true, |all, element| all & element.is_finite());
        pack_floats(packing, &elements, words);
    }
    if mode.has_block_scales() {
        // The elements of both sides are doubled in MXFP4.
        let undouble = if mode == QuantMode::MxFp4 { 0.25 } else { 1.0 };
        head.block_scales = from_fn(|block| e8m0(scales[block]) * undouble);
        is_finite &= head.block_scales.iter().all(|scale| scale.is_finite());
    }
    let (weight, scale) = match mode {
        QuantMode::Fp8 | QuantMode::HiFloat8 => (read_f32(weight), read_f32(scales)),
        QuantMode::Int8 => (read_f16(weight), read_f16(scales)),
        QuantMode::MxFp8 | QuantMode::MxFp4 => (read_f32(weight), 1.0),
    };
    head.weight = match mode {
        _ if !(is_finite && weight.is_finite() && scale.is_finite()) => f32::NAN,
        // The contract divides the dot product by 1024. A power of two can as well go here.
        QuantMode::Int8 => f16::from_f32(weight * scale).to_f32() / 1024.0,
        QuantMode::MxFp4 => bf16::from_f32(weight).to_f32(),
        _ => weight * scale,
    };
    head
}

/// A head's elements, in the order in which keys are decoded: of four bytes of E2M1, first the low
/// nibbles and then the high ones.
fn integers(mode: QuantMode, bytes: &[u8]) -> [i8; HEAD_DIM] {
    if mode == QuantMode::Int8 {
        return from_fn(|index| bytes[index] as i8);
    }
    from_fn(|index| {
        let byte = bytes[index / 8 * 4 + index % 4];
        E2M1_DOUBLED[usize::from(if index % 8 < 4 { byte % 16 } else { byte / 16 })]
    })
}

fn pack_floats(packing: Packing, elements: &[f32; HEAD_DIM], words: &mut [u32; HEAD_DIM]) {
    if packing == Packing::F32 {
        *words = elements.map(f32::to_bits);
        return;
    }
    let pair = |low: &f32, high: &f32| low.to_bits() >> 16 | high.to_bits();
    for (pairs, [a, b, c, d]) in words.as_chunks_mut().0.iter_mut().zip(elements.as_chunks().0) {
        *pairs = [pair(a, c), pair(b, d)];
    }
}

fn pack_integers(packing: Packing, elements: &[i8; HEAD_DIM], words: &mut [u32; HEAD_DIM]) {
    let quads = elements.as_chunks::<4>().0;
    match packing {
        Packing::ByteQuad => {
            for (word, quad) in words.iter_mut().zip(quads) {
                *word = u32::from_le_bytes(quad.map(i8::cast_unsigned));
            }
        }
        Packing::I16Pair => {
            let pair = |low: i8, high: i8| u32::from(low as u16) | u32::from(high as u16) << 16;
            for (pairs, [a, b, c, d]) in words.as_chunks_mut().0.iter_mut().zip(quads) {
                *pairs = [pair(*a, *c), pair(*b, *d)];
            }
        }
        Packing::F32 | Packing::Bf16Pair => pack_floats(packing, &elements.map(f32::from), words),
    }
}
