//! Scores a tile of keys against a query: the loop in which nearly all time goes.

#![allow(clippy::needless_range_loop, reason = "the indices name registers, in several arrays")]

use std::hint::black_box;

use super::query::Head;
use super::{MAX_TILE_KEYS, Query, RawKeys, SCALE_BLOCKS, Tile};
use crate::QuantMode;
use crate::simd::{Packing, Simd};

const CACHE_LINE: usize = 64;
const F32_MANTISSA_BITS: u32 = 23;
const F16_MANTISSA_BITS: u32 = 10;
const BF16_MANTISSA_BITS: u32 = 7;

/// A vector of sums for each head of a group and each vector of a tile.
type Sums<S, const VECTORS: usize, const GROUP: usize> = [[<S as Simd>::Vector; VECTORS]; GROUP];

/// Writes the f32 score of each key in `tile`, and meanwhile prefetches `upcoming`.
#[inline(always)]
pub(super) fn score<S: Simd, const VECTORS: usize, const GROUP: usize>(
    simd: S,
    mode: QuantMode,
    query: &Query,
    tile: &Tile,
    upcoming: &[RawKeys<'_>],
    scores: &mut [u32; MAX_TILE_KEYS],
) {
    let group_words = query.words.chunks_exact(GROUP * S::packing(mode).words());
    let groups = query.heads().as_chunks::<GROUP>().0;
    let mut totals = [simd.splat(0); VECTORS];
    for (number, (heads, words)) in groups.iter().zip(group_words).enumerate() {
        prefetch_part(simd, upcoming, number, groups.len());
        let dots = if mode.has_block_scales() {
            scaled_dots::<S, VECTORS, GROUP>(simd, mode, heads, words, tile)
        } else {
            dots::<S, VECTORS, GROUP>(simd, mode, heads, 0, words, &tile.words)
        };
        for head in 0..GROUP {
            let weight = simd.splat_f32(heads[head].weight);
            for vector in 0..VECTORS {
                totals[vector] = add_head(simd, mode, totals[vector], weight, dots[head][vector]);
            }
        }
    }
    for vector in 0..VECTORS {
        let factors = simd.load(&tile.factors[vector * S::LANES..]);
        simd.store(simd.mul_f32(totals[vector], factors), &mut scores[vector * S::LANES..]);
    }
}

/// Prefetches one of `parts` parts of the keys. Prefetching them all at once would stall the
/// multiplications.
#[inline(always)]
fn prefetch_part<S: Simd>(simd: S, keys: &[RawKeys<'_>], part: usize, parts: usize) {
    for keys in keys {
        let mut offset = part * CACHE_LINE;
        while let Some(byte) = keys.elements.get(offset) {
            simd.prefetch(byte);
            offset += parts * CACHE_LINE;
        }
    }
    if let Some(byte) = keys.get(part).and_then(|keys| keys.scales.first()) {
        simd.prefetch(byte);
    }
}

/// The f32 dot products over all of `query_words`, which are those of block number `block`.
#[inline(always)]
fn dots<S: Simd, const VECTORS: usize, const GROUP: usize>(
    simd: S,
    mode: QuantMode,
    heads: &[Head; GROUP],
    block: usize,
    query_words: &[u32],
    key_words: &[u32],
) -> Sums<S, VECTORS, GROUP> {
    let mut sums = [[simd.splat(0); VECTORS]; GROUP];
    if S::packing(mode) == Packing::ByteQuad {
        for head in 0..GROUP {
            sums[head] = [simd.splat(heads[head].starts[block] as u32); VECTORS];
        }
    }
    // Unrolling saves loop overhead, which matters when two hardware threads share a core. But the
    // compiler reorders unrolled integer additions until their operands spill from the registers.
    let unroll = if S::packing(mode) == Packing::I16Pair { 1 } else { 4 };
    let query_words = query_words.as_chunks::<GROUP>().0.chunks_exact(unroll);
    let step = unroll * VECTORS * S::LANES;
    let key_words = key_words[..query_words.len() * step].chunks_exact(step);
    for (query_words, key_words) in query_words.zip(key_words) {
        for word in 0..unroll {
            let mut keys = [simd.splat(0); VECTORS];
            for vector in 0..VECTORS {
                keys[vector] = simd.load(&key_words[(word * VECTORS + vector) * S::LANES..]);
            }
            for head in 0..GROUP {
                let query = simd.splat(query_words[word][head]);
                for vector in 0..VECTORS {
                    sums[head][vector] = simd.dot(mode, sums[head][vector], keys[vector], query);
                }
            }
        }
    }
    if matches!(S::packing(mode), Packing::I16Pair | Packing::ByteQuad) {
        for head in 0..GROUP {
            for vector in 0..VECTORS {
                sums[head][vector] = simd.i32_to_f32(sums[head][vector]);
            }
        }
    }
    sums
}

/// The dot products in the MX modes. The two scales are multiplied together before they are applied
/// to the dot product, so a huge one on one side and a tiny one on the other lose nothing.
#[inline(always)]
fn scaled_dots<S: Simd, const VECTORS: usize, const GROUP: usize>(
    simd: S,
    mode: QuantMode,
    heads: &[Head; GROUP],
    query_words: &[u32],
    tile: &Tile,
) -> Sums<S, VECTORS, GROUP> {
    let block_words = S::packing(mode).words() / SCALE_BLOCKS;
    let mut sums = [[simd.splat(0); VECTORS]; GROUP];
    for block in 0..SCALE_BLOCKS {
        let query_words = &query_words[block * block_words * GROUP..][..block_words * GROUP];
        let key_words = &tile.words[block * block_words * VECTORS * S::LANES..];
        let dots = dots::<S, VECTORS, GROUP>(simd, mode, heads, block, query_words, key_words);
        for head in 0..GROUP {
            let head_scale = simd.splat_f32(heads[head].block_scales[block]);
            for vector in 0..VECTORS {
                let key_scales = simd.load(&tile.block_scales[block][vector * S::LANES..]);
                let scales = simd.mul_f32(head_scale, key_scales);
                sums[head][vector] =
                    simd.mul_add_f32(dots[head][vector], scales, sums[head][vector]);
            }
        }
    }
    sums
}

/// Adds a head's rectified and weighted dot product to `total`, rounding as the mode says.
#[inline(always)]
fn add_head<S: Simd>(
    simd: S,
    mode: QuantMode,
    total: S::Vector,
    weight: S::Vector,
    dot: S::Vector,
) -> S::Vector {
    // With the operands in this order, the maximum keeps a NaN.
    let rectified = simd.max_f32(simd.splat(0), dot);
    match mode {
        // A 1024th of the dot product is 0 or from 2^-10 to 2^11, where f16 is normal.
        QuantMode::Int8 => simd.mul_add_f32(weight, round_like_f16(simd, rectified), total),
        QuantMode::MxFp4 => {
            let total = simd.mul_add_f32(weight, round_to_bf16(simd, rectified), total);
            round_to_bf16(simd, total)
        }
        _ => simd.mul_add_f32(weight, rectified, total),
    }
}

/// Rounds to the precision of f16, ties to even, by Veltkamp's splitting. The value must be far from
/// both ends of the range of f32.
#[inline(always)]
fn round_like_f16<S: Simd>(simd: S, value: S::Vector) -> S::Vector {
    let splitter = (1 << (F32_MANTISSA_BITS - F16_MANTISSA_BITS)) as f32 + 1.0;
    let scaled = simd.mul_f32(value, simd.splat_f32(splitter));
    simd.sub_f32(scaled, simd.sub_f32(scaled, value))
}

/// Ties go to even. A NaN stays one, since those here have no payload.
#[inline(always)]
fn round_to_bf16<S: Simd>(simd: S, value: S::Vector) -> S::Vector {
    let dropped = F32_MANTISSA_BITS - BF16_MANTISSA_BITS;
    let is_odd = simd.and(simd.shift_right(value, dropped), simd.splat(1));
    let nudge = simd.add_i32(is_odd, simd.splat((1 << (dropped - 1)) - 1));
    simd.and(simd.add_i32(value, nudge), simd.splat(u32::MAX << dropped))
}

/// Runs the mode's multiplying instruction on registers alone, and returns how many times.
#[inline(always)]
pub(super) fn spin<S: Simd, const VECTORS: usize, const GROUP: usize>(
    simd: S,
    mode: QuantMode,
) -> usize {
    const ROUNDS: usize = 1 << 16;
    let zero = black_box(simd.splat(0));
    // One by one, since an array that went through `black_box` would have to stay in memory.
    let mut sums = [[zero; VECTORS]; GROUP];
    for sum in sums.as_flattened_mut() {
        *sum = black_box(zero);
    }
    for _ in 0..ROUNDS {
        for head in 0..GROUP {
            for vector in 0..VECTORS {
                // Each sum is also a factor, so that the compiler cannot hoist a product out of the
                // loop.
                let sum = sums[head][vector];
                sums[head][vector] = simd.dot(mode, sum, sum, zero);
            }
        }
    }
    for sum in sums.as_flattened() {
        black_box(*sum);
    }
    ROUNDS * GROUP * VECTORS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::software::Portable;

    #[test]
    fn every_dot_product_of_int8_is_rounded_as_f16_rounds_it() {
        for dot in (0..=128 * 128 * 128).map(|dot| dot as f32) {
            let rounded = round_like_f16(Portable {}, [dot; 4])[0];
            assert_eq!(rounded / 1024.0, half::f16::from_f32(dot / 1024.0).to_f32(), "{dot}");
        }
    }
}
