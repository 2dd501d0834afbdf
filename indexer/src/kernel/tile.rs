//! Decodes a few vectors of keys, transposed so that each lane holds one key.

use super::{MAX_TILE_KEYS, MAX_VECTORS, SCALE_BLOCKS};
use crate::formats::{
    E2M1_DOUBLED, E4M3_MAGNITUDES, HIFLOAT8_MAGNITUDES, Magnitudes, finite_or_nan, read_f16,
    read_f32,
};
use crate::kernel::PAGE_UNIT;
use crate::simd::{Packing, Simd};
use crate::{HEAD_DIM, QuantMode};

const SIGN: u32 = 1 << 31;

/// Up to a vector of keys in the caller's tensors.
#[derive(Clone, Copy, Default)]
pub(crate) struct RawKeys<'a> {
    /// Exactly these keys' elements.
    pub(crate) elements: &'a [u8],
    /// Starts at the first key's scales.
    pub(crate) scales: &'a [u8],
}

/// Decoded keys. Lanes that have no key hold leftovers, whose scores are not used.
#[repr(C, align(64))]
pub(crate) struct Tile {
    /// By word, then key.
    pub(super) words: [u32; HEAD_DIM * MAX_TILE_KEYS],
    /// The f32 that multiplies each key's score. NaN if the key has an element that is not finite,
    /// but was decoded as a finite word.
    pub(super) factors: [u32; MAX_TILE_KEYS],
    /// In the MX modes, the f32 that multiplies each block of each key.
    pub(super) block_scales: [[u32; MAX_TILE_KEYS]; SCALE_BLOCKS],
}

impl Tile {
    pub(crate) fn new() -> Self {
        Self {
            words: [0; HEAD_DIM * MAX_TILE_KEYS],
            factors: [0; MAX_TILE_KEYS],
            block_scales: [[0; MAX_TILE_KEYS]; SCALE_BLOCKS],
        }
    }
}

/// Fills `tile` from the first `VECTORS` of `raw`.
#[inline(always)]
pub(super) fn decode<S: Simd, const VECTORS: usize>(
    simd: S,
    mode: QuantMode,
    raw: &[RawKeys<'_>; MAX_VECTORS],
    tile: &mut Tile,
) {
    let vector_bytes = S::LANES * mode.head_bytes();
    for (vector, raw) in raw[..VECTORS].iter().enumerate() {
        let (mut padded_elements, mut padded_scales) = (None, None);
        let scales_bytes = (S::LANES * mode.scale_step()).max(size_of::<f32>());
        let elements = padded(raw.elements, vector_bytes, &mut padded_elements);
        let scales = padded(raw.scales, scales_bytes, &mut padded_scales);
        let first = vector * S::LANES;
        let mut flaws = [0; PAGE_UNIT];
        let words = &mut tile.words[first..];
        simd.store(decode_elements(simd, mode, elements, words, VECTORS * S::LANES), &mut flaws);
        decode_scales(simd, mode, scales, &flaws, tile, first);
    }
}

/// The first `len` of `bytes`. If there are fewer, zeros follow them in `room`.
#[inline(always)]
fn padded<'a>(
    bytes: &'a [u8],
    len: usize,
    room: &'a mut Option<[u8; PAGE_UNIT * HEAD_DIM]>,
) -> &'a [u8] {
    if bytes.len() >= len {
        return &bytes[..len];
    }
    let room = room.insert([0; _]);
    room[..bytes.len()].copy_from_slice(bytes);
    &room[..len]
}

/// Stores the factors and any block scales of a vector of keys. The compiler vectorises the first loop.
#[inline(always)]
fn decode_scales<S: Simd>(
    simd: S,
    mode: QuantMode,
    scales: &[u8],
    flaws: &[u32; PAGE_UNIT],
    tile: &mut Tile,
    first: usize,
) {
    for (lane, factor) in tile.factors[first..][..S::LANES].iter_mut().enumerate() {
        let scale = &scales[lane * mode.scale_step()..];
        let scale = match mode {
            QuantMode::Fp8 | QuantMode::HiFloat8 => finite_or_nan(read_f32(scale)),
            QuantMode::Int8 => read_f16(scale),
            // A NaN among the block scales reaches the score by itself.
            QuantMode::MxFp8 | QuantMode::MxFp4 => 1.0,
        };
        *factor = if flaws[lane] == 0 { scale } else { f32::NAN }.to_bits();
    }
    if mode.has_block_scales() {
        let quad = simd.load_groups(scales, 16);
        for (block, decoded) in (0..).zip(&mut tile.block_scales) {
            simd.store(e8m0(simd, simd.shift_right(quad, 8 * block)), &mut decoded[first..]);
        }
    }
}

/// The E8M0 scale in the low byte of each lane.
#[inline(always)]
fn e8m0<S: Simd>(simd: S, low: S::Vector) -> S::Vector {
    let power = simd.and(simd.shift_left(low, 23), simd.splat(0xFF << 23));
    // The shift has turned the scales 255 and 0 into infinity and zero, but they mean NaN and
    // 2^-127.
    let nan_if_infinite = simd.mul_add_f32(power, simd.splat(0), power);
    simd.max_f32(simd.splat_f32(f32::MIN_POSITIVE / 2.0), nan_if_infinite)
}

/// Writes a vector for each word of the keys, `stride` apart. An element that is not finite
/// is written as NaN, or else its key's lane in the result is not zero.
#[inline(always)]
fn decode_elements<S: Simd>(
    simd: S,
    mode: QuantMode,
    elements: &[u8],
    words: &mut [u32],
    stride: usize,
) -> S::Vector {
    let key_bytes = mode.head_bytes();
    let span = S::packing(mode).words() * 4 / key_bytes * stride;
    let mut flaws = simd.splat(0);
    for piece in 0..key_bytes / 16 {
        let quads = transpose(simd, &elements[16 * piece..], key_bytes);
        for (index, quad) in quads.into_iter().enumerate() {
            let words = &mut words[(4 * piece + index) * span..][..span - stride + S::LANES];
            flaws = simd.or(flaws, decode_quad(simd, mode, quad, words, stride));
        }
    }
    simd.and(flaws, simd.splat(0x8080_8080))
}

/// The first 16 bytes of each key, as four vectors that hold four bytes of a key in each lane.
#[inline(always)]
fn transpose<S: Simd>(simd: S, keys: &[u8], key_bytes: usize) -> [S::Vector; 4] {
    let keys = &keys[..(S::LANES - 1) * key_bytes + 16];
    let mut rows = [simd.splat(0); 4];
    for (key, row) in rows.iter_mut().enumerate() {
        *row = simd.load_groups(&keys[key * key_bytes..], 4 * key_bytes);
    }
    let [low_01, high_01] = simd.zip_words(rows[0], rows[1]);
    let [low_23, high_23] = simd.zip_words(rows[2], rows[3]);
    let [first, second] = simd.zip_pairs(low_01, low_23);
    let [third, fourth] = simd.zip_pairs(high_01, high_23);
    [first, second, third, fourth]
}

/// Decodes four bytes of each key. In the result, the top bit of some byte is set in the lanes
/// where one of them is not finite, and was not written as NaN.
#[inline(always)]
fn decode_quad<S: Simd>(
    simd: S,
    mode: QuantMode,
    quad: S::Vector,
    words: &mut [u32],
    stride: usize,
) -> S::Vector {
    let mut flaws = simd.splat(0);
    let magnitudes = simd.and(quad, simd.splat(0x7F7F_7F7F));
    match mode {
        QuantMode::Fp8 | QuantMode::MxFp8 if S::FLOATS == Packing::Bf16Pair => {
            store_looked_up(simd, &E4M3_MAGNITUDES, quad, words, stride);
        }
        QuantMode::Fp8 | QuantMode::MxFp8 => {
            for byte in 0..4 {
                let float = e4m3(simd, simd.shift_left(quad, 24 - 8 * byte));
                simd.store(float, &mut words[byte as usize * stride..]);
            }
            // Only a NaN, whose seven low bits are all set, carries into the eighth.
            flaws = simd.add_i32(magnitudes, simd.splat(0x0101_0101));
        }
        QuantMode::HiFloat8 => {
            store_looked_up(simd, &HIFLOAT8_MAGNITUDES, quad, words, stride);
            // HiFloat8's NaN has only the sign bit set. Every other magnitude carries into the
            // eighth bit.
            let carries = simd.add_i32(magnitudes, simd.splat(0x7F7F_7F7F));
            flaws = simd.and(quad, simd.xor(carries, simd.splat(u32::MAX)));
        }
        QuantMode::Int8 => store_integers(simd, quad, words, stride),
        QuantMode::MxFp4 => {
            let half = S::INTEGERS.words() * 4 / HEAD_DIM * stride;
            for nibble in 0..2 {
                let nibbles = simd.and(simd.shift_right(quad, 4 * nibble), simd.splat(0x0F0F_0F0F));
                let doubled = simd.lookup_bytes(E2M1_DOUBLED, nibbles);
                store_integers(simd, doubled, &mut words[nibble as usize * half..], stride);
            }
        }
    }
    flaws
}

/// The E4M3 number in the top byte of each lane; NaN gives 480. No subnormal f32 comes up on the
/// way, because some CPUs are very slow with those.
#[inline(always)]
fn e4m3<S: Simd>(simd: S, top: S::Vector) -> S::Vector {
    let fields = simd.and(simd.shift_right(top, 4), simd.splat(0x7F << 20));
    let if_normal = simd.add_i32(fields, simd.splat((127 - 7) << 23));
    // This subtracts the implicit bit. The result is smaller than the normal value exactly when the
    // exponent field is 0.
    let if_subnormal =
        simd.mul_add_f32(if_normal, simd.splat_f32(2.0), simd.splat_f32(-1.0 / 64.0));
    simd.or(simd.min_f32(if_normal, if_subnormal), simd.and(top, simd.splat(SIGN)))
}

/// Stores the four 8-bit floats in each lane.
#[inline(always)]
fn store_looked_up<S: Simd>(
    simd: S,
    table: &Magnitudes,
    quad: S::Vector,
    words: &mut [u32],
    stride: usize,
) {
    let signs = [simd.shift_left(quad, 8), quad];
    for (word, magnitudes) in simd.lookup_halves(table, quad).into_iter().enumerate() {
        let pair = simd.or(magnitudes, simd.and(signs[word], simd.splat(SIGN | SIGN >> 16)));
        if S::FLOATS == Packing::Bf16Pair {
            simd.store(pair, &mut words[word * stride..]);
        } else {
            simd.store(simd.shift_left(pair, 16), &mut words[word * stride..]);
            simd.store(simd.and(pair, simd.splat(0xFFFF_0000)), &mut words[(word + 2) * stride..]);
        }
    }
}

/// Stores the four signed bytes in each lane.
#[inline(always)]
fn store_integers<S: Simd>(simd: S, quad: S::Vector, words: &mut [u32], stride: usize) {
    match S::INTEGERS {
        Packing::ByteQuad => simd.store(simd.xor(quad, simd.splat(0x8080_8080)), words),
        Packing::I16Pair => {
            let [even, odd] = simd.widen_bytes(quad);
            simd.store(even, words);
            simd.store(odd, &mut words[stride..]);
        }
        Packing::F32 => {
            for byte in 0..4 {
                let top = simd.shift_left(quad, 24 - 8 * byte);
                let float = simd.i32_to_f32(simd.shift_right_signed(top, 24));
                simd.store(float, &mut words[byte as usize * stride..]);
            }
        }
        Packing::Bf16Pair => unreachable!("no kernel multiplies integers so"),
    }
}
