//! The number formats, decoded one element at a time, and the tables made of that.

/// The value of each E4M3 byte.
pub(crate) static E4M3: [f32; 256] = table(false);

/// The value of each HiFloat8 byte.
pub(crate) static HIFLOAT8: [f32; 256] = table(true);

/// Twice the value of each E2M1 nibble.
pub(crate) const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The bf16 for each value of an 8-bit float's low seven bits, which holds it exactly. An infinity
/// is NaN here, since either makes a score NaN.
pub(crate) struct Magnitudes {
    pub(crate) halves: [u16; 128],
    /// The low and the high bytes of those bf16 values, 16 to a row, each row xor the one before. A
    /// byte shuffle gives zero for a negative index, so the xor of `row[index - 16 * number]` over
    /// all rows is the byte.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only AVX2 needs them"))]
    pub(crate) steps: [[[i8; 16]; 8]; 2],
}

pub(crate) static E4M3_MAGNITUDES: Magnitudes = Magnitudes::of(&E4M3);
pub(crate) static HIFLOAT8_MAGNITUDES: Magnitudes = Magnitudes::of(&HIFLOAT8);

impl Magnitudes {
    const fn of(values: &[f32; 256]) -> Self {
        let (mut halves, mut steps) = ([0; 128], [[[0; 16]; 8]; 2]);
        let mut bits = 0;
        while bits < 128 {
            halves[bits] = (finite_or_nan(values[bits]).to_bits() >> 16) as u16;
            let step = halves[bits] ^ if bits < 16 { 0 } else { halves[bits - 16] };
            steps[0][bits / 16][bits % 16] = step as i8;
            steps[1][bits / 16][bits % 16] = (step >> 8) as i8;
            bits += 1;
        }
        Self { halves, steps }
    }
}

const fn table(is_hifloat8: bool) -> [f32; 256] {
    let mut values = [0.0; 256];
    let mut bits = 0;
    while bits < 128 {
        let magnitude = if is_hifloat8 { hifloat8(bits as i32) } else { e4m3(bits as i32) };
        (values[bits], values[bits + 128]) = (magnitude, -magnitude);
        bits += 1;
    }
    if is_hifloat8 {
        values[0x80] = f32::NAN;
    }
    values
}

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

const fn e4m3(bits: i32) -> f32 {
    match bits {
        0..8 => bits as f32 * power_of_two(-9),
        0x7F => f32::NAN,
        _ => (8 + bits % 8) as f32 * power_of_two(bits / 8 - 10),
    }
}

const fn hifloat8(bits: i32) -> f32 {
    // A prefix says how the bits after the exponent's sign divide into exponent and mantissa.
    let (exponent_bits, mantissa_bits) = match bits {
        0 => return 0.0,
        0x01..0x08 => return power_of_two(bits - 23),
        0x08..0x10 => return bits as f32 / 8.0,
        0x10..0x20 => (0, 3),
        0x20..0x40 => (1, 3),
        0x40..0x60 => (2, 2),
        0x6F => return f32::INFINITY,
        _ => (3, 1),
    };
    let (exponent_unit, mantissa_unit) = (1 << exponent_bits, 1 << mantissa_bits);
    let exponent = exponent_unit + (bits / mantissa_unit) % exponent_unit;
    let is_negative = (bits >> (exponent_bits + mantissa_bits)) & 1 == 1;
    let exponent = if is_negative { -exponent } else { exponent };
    (mantissa_unit + bits % mantissa_unit) as f32 * power_of_two(exponent - mantissa_bits)
}

/// The value of an E8M0 scale.
#[inline]
pub(crate) fn e8m0(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        0xFF => f32::NAN,
        _ => power_of_two(i32::from(byte) - 127),
    }
}

/// The f32 that `bytes` start with.
#[inline(always)]
pub(crate) fn read_f32(bytes: &[u8]) -> f32 {
    f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

/// The f16 that `bytes` start with, or NaN if that is not finite. A loop of these is vectorised.
#[inline(always)]
pub(crate) fn read_f16(bytes: &[u8]) -> f32 {
    let bits = u32::from(u16::from_le_bytes([bytes[0], bytes[1]]));
    let (sign, fields) = (bits >> 15 << 31, bits & 0x7FFF);
    let magnitude = match fields {
        ..0x0400 => fields as i32 as f32 * power_of_two(-24),
        0x0400..0x7C00 => f32::from_bits((fields << 13) + ((127 - 15) << 23)),
        _ => f32::NAN,
    };
    f32::from_bits(magnitude.to_bits() | sign)
}

/// Turns an infinity, and a NaN of any payload, into the NaN that survives rounding by bits.
#[inline(always)]
pub(crate) const fn finite_or_nan(value: f32) -> f32 {
    if value.is_finite() { value } else { f32::NAN }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_finite_f16_is_read_exactly_and_the_rest_as_nan() {
        for bits in 0..=u16::MAX {
            let (read, exact) = (super::read_f16(&bits.to_le_bytes()), half::f16::from_bits(bits));
            match exact.is_finite() {
                true => assert_eq!(read.to_bits(), exact.to_f32().to_bits()),
                false => assert!(read.is_nan()),
            }
        }
    }
}
