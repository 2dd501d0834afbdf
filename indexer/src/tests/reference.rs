//! The contract, plainly and in f64. It shares no code with the kernels.

use std::sync::LazyLock;

use half::{bf16, f16};

use super::case::{Case, Head, Row, Sequence};
use crate::{Mask, QuantMode};

pub(super) const NAN: u16 = 0x7FC0;

fn signed(is_negative: bool, magnitude: f64) -> f64 {
    if is_negative { -magnitude } else { magnitude }
}

fn e4m3(byte: u8) -> f64 {
    let magnitude = match (i32::from(byte >> 3 & 15), f64::from(byte & 7)) {
        (15, 7.0) => f64::NAN,
        (0, mantissa) => mantissa / 512.0,
        (exponent, mantissa) => (1.0 + mantissa / 8.0) * 2f64.powi(exponent - 7),
    };
    signed(byte >= 0x80, magnitude)
}

fn hifloat8(byte: u8) -> f64 {
    let patterns = [
        ("0000xxx", -23),
        ("0001mmm", 0),
        ("001smmm", 1),
        ("01sxmmm", 2),
        ("10sxxmm", 4),
        ("11sxxxm", 8),
    ];
    let bits = format!("{:07b}", byte & 0x7F);
    let is_match = |pattern: &str| bits.starts_with(pattern.trim_end_matches(['s', 'x', 'm']));
    let (pattern, base) = patterns.into_iter().find(|(pattern, _)| is_match(pattern)).unwrap();
    let field = |letter| {
        let digits = pattern.chars().zip(bits.chars()).filter(|(found, _)| *found == letter);
        digits.fold((0, 1), |(value, unit), (_, bit)| (2 * value + i32::from(bit == '1'), 2 * unit))
    };
    let exponent = (base + field('x').0) * (1 - 2 * field('s').0);
    let magnitude = match byte {
        0x00 => 0.0,
        0x80 => f64::NAN,
        0x6F | 0xEF => f64::INFINITY,
        _ => (1.0 + f64::from(field('m').0) / f64::from(field('m').1)) * 2f64.powi(exponent),
    };
    signed(byte >= 0x80, magnitude)
}

fn e2m1(nibble: u8) -> f64 {
    signed(nibble >= 8, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(nibble % 8)])
}

pub(super) fn elements(mode: QuantMode, bytes: &[u8]) -> Vec<f64> {
    static HIFLOAT8: LazyLock<Vec<f64>> = LazyLock::new(|| (0..=255).map(hifloat8).collect());
    let bytes = bytes.iter().copied();
    match mode {
        QuantMode::Fp8 | QuantMode::MxFp8 => bytes.map(e4m3).collect(),
        QuantMode::Int8 => bytes.map(|byte| f64::from(byte as i8)).collect(),
        QuantMode::HiFloat8 => bytes.map(|byte| HIFLOAT8[usize::from(byte)]).collect(),
        QuantMode::MxFp4 => bytes.flat_map(|byte| [e2m1(byte % 16), e2m1(byte / 16)]).collect(),
    }
}

/// A head's numbers, with block scales applied.
struct Decoded {
    elements: Vec<f64>,
    scale: f64,
    weight: f64,
}

fn decode(mode: QuantMode, head: &Head, shared_scale: f32) -> Decoded {
    let number = |bytes: &[u8]| match *bytes {
        [low, high] => f16::from_le_bytes([low, high]).to_f64(),
        _ => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
    };
    let mut elements = elements(mode, &head.elements);
    let scale = match mode {
        QuantMode::Fp8 | QuantMode::Int8 => number(&head.scales),
        QuantMode::HiFloat8 => shared_scale.into(),
        QuantMode::MxFp8 | QuantMode::MxFp4 => {
            for (index, element) in elements.iter_mut().enumerate() {
                let byte = i32::from(head.scales[index / 32]);
                *element *= if byte == 0xFF { f64::NAN } else { 2f64.powi(byte - 127) };
            }
            1.0
        }
    };
    Decoded { elements, scale, weight: number(&head.weight) }
}

fn to_f16(value: f64) -> f64 {
    f16::from_f32(value as f32).to_f64()
}

fn to_bf16(value: f64) -> f64 {
    bf16::from_f32(value as f32).to_f64()
}

/// The exact score, and how far from it a kernel may be before its last rounding.
fn score(mode: QuantMode, query: &[Decoded], key: &Decoded) -> (f64, f64) {
    let is_finite =
        |head: &Decoded| head.elements.iter().chain([&head.scale]).all(|x| x.is_finite());
    if !(is_finite(key) && query.iter().all(|head| is_finite(head) && head.weight.is_finite())) {
        return (f64::NAN, 0.0);
    }
    let (mut sum, mut bound) = (0.0, 0.0);
    for head in query {
        let products = head.elements.iter().zip(&key.elements).map(|(q, k)| q * k);
        let rectified = products.clone().sum::<f64>().max(0.0);
        let absolute = products.map(f64::abs).sum::<f64>();
        let weight = head.weight * head.scale;
        match mode {
            QuantMode::MxFp4 => sum = to_bf16(sum + to_bf16(weight) * to_bf16(rectified)),
            QuantMode::Int8 => {
                let term = to_f16(weight) * to_f16(rectified / 1024.0);
                (sum, bound) = (sum + term, bound + term.abs());
            }
            _ => (sum, bound) = (sum + weight * rectified, bound + weight.abs() * absolute),
        }
    }
    (key.scale * sum, key.scale.abs() * bound / 65536.0)
}

fn visible(case: &Case, sequence: &Sequence, query: usize) -> usize {
    let [keys, queries, ratio, residual, query] = [
        sequence.keys.len(),
        sequence.queries.len(),
        case.indexer.cmp_ratio,
        sequence.residual,
        query,
    ]
    .map(|number| number as i64);
    match case.indexer.mask {
        Mask::None => keys as usize,
        Mask::Causal => {
            (keys * ratio + residual - queries + query + 1).div_euclid(ratio).max(0) as usize
        }
    }
}

/// Asserts that `rows` hold every visible key once, with the right score, in the right order.
#[track_caller]
pub(super) fn check(case: &Case, rows: &[Row]) {
    let (mode, [query_scale, key_scale]) = (case.indexer.quant_mode, case.shared_scales);
    let mut rows = rows.iter();
    for sequence in &case.sequences {
        let keys: Vec<_> = sequence.keys.iter().map(|key| decode(mode, key, key_scale)).collect();
        for (number, heads) in sequence.queries.iter().enumerate() {
            let row = rows.next().unwrap();
            assert_eq!(row.len(), visible(case, sequence, number), "query {number} in {mode:?}");
            let query: Vec<_> = heads.iter().map(|head| decode(mode, head, query_scale)).collect();
            for &(position, bits) in row {
                let (exact, slack) = score(mode, &query, &keys[..row.len()][position as usize]);
                let found = bf16::from_bits(bits).to_f64();
                let is_close = (to_bf16(exact - slack)..=to_bf16(exact + slack)).contains(&found);
                assert!(
                    if exact.is_nan() { bits == NAN } else { is_close && bits != 0x8000 },
                    "query {number} and key {position} in {mode:?}: {found}, not {exact} ± {slack}"
                );
            }
            let order = |&(position, bits): &(i32, u16)| match bits {
                NAN => (true, 0.0, position),
                _ => (false, -bf16::from_bits(bits).to_f64(), position),
            };
            assert!(row.is_sorted_by(|a, b| order(a) < order(b)), "query {number}: {row:?}");
            let mut positions: Vec<_> = row.iter().map(|(position, _)| *position).collect();
            positions.sort_unstable();
            assert!(positions.into_iter().eq(0..row.len() as i32), "query {number}: {row:?}");
        }
    }
}

#[test]
fn the_formats_have_their_published_values() {
    let [e4m3, hifloat8] = [e4m3, hifloat8]
        .map(|format| move |bytes: &[u8]| bytes.iter().copied().map(format).collect::<Vec<_>>());
    assert_eq!(e4m3(&[0x38, 0x7E, 0x01, 0xC0]), [1.0, 448.0, 1.0 / 512.0, -2.0]);
    assert_eq!(
        hifloat8(&[0x01, 0x08, 0x18, 0x4F, 0x6E, 0xEF]),
        [2f64.powi(-22), 1.0, 0.5, 224.0, 32768.0, f64::NEG_INFINITY]
    );
    assert_eq!(elements(QuantMode::MxFp4, &[0xF1]), [0.5, -6.0]);
}
