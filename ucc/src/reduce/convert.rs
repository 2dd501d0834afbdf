//! Conversions between the 16-bit floats and `f32`, without branches so that they vectorise.
//!
//! Narrowing rounds to nearest, ties to even. A NaN comes out quiet, as it does from hardware.

const INFINITY: u32 = 0x7f80_0000;

#[inline(always)]
pub(super) fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub(super) fn narrow_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() { bits | 0x0040_0000 } else { rounded } >> 16) as u16
}

/// The difference between the two exponents' biases, in `f32`'s exponent field.
const REBIAS: u32 = (127 - 15) << 23;

#[inline(always)]
pub(super) fn widen_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let widened = match magnitude {
        ..0x0400 => (magnitude as i32 as f32 / (1 << 24) as f32).to_bits(),
        0x0400..0x7c00 => (magnitude << 13) + REBIAS,
        0x7c00 => INFINITY,
        _ => magnitude << 13 | 0x7fc0_0000,
    };
    f32::from_bits(sign | widened)
}

#[inline(always)]
pub(super) fn narrow_f16(value: f32) -> u16 {
    const SMALLEST_NORMAL: u32 = (127 - 14) << 23;
    const TOO_LARGE: u32 = (127 + 16) << 23;
    let (sign, magnitude) = (value.to_bits() >> 16 & 0x8000, value.abs().to_bits());
    let narrowed = match magnitude {
        // The last place of 0.5 is that of a subnormal, so the addition does the rounding.
        ..SMALLEST_NORMAL => (value.abs() + 0.5).to_bits() - 0.5_f32.to_bits(),
        SMALLEST_NORMAL..TOO_LARGE => (magnitude - REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13,
        TOO_LARGE..=INFINITY => 0x7c00,
        _ => 0x7e00 | magnitude >> 13 & 0x3ff,
    };
    (sign | narrowed) as u16
}
