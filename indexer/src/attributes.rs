//! The attributes that are choices: quantisation, mask and layout.

use std::fmt;

use crate::{DType, HEAD_DIM};

/// How queries and keys are quantised. The discriminants are CANN's `quant_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantMode {
    /// FP8 E4M3, with an f32 scale for each head and each key.
    Fp8 = 1,
    /// INT8, with f16 weights and an f16 scale for each head and each key.
    Int8 = 2,
    /// FP8 E4M3, with an E8M0 scale for each 32 elements.
    MxFp8 = 3,
    /// HiFloat8, with one f32 scale for all queries and one for all keys.
    HiFloat8 = 4,
    /// FP4 E2M1, two to a byte, with an E8M0 scale for each 32 elements.
    MxFp4 = 5,
}

impl QuantMode {
    /// Every mode, in the order of their numbers.
    pub const ALL: &[Self] = &[Self::Fp8, Self::Int8, Self::MxFp8, Self::HiFloat8, Self::MxFp4];

    /// The mode that CANN numbers so.
    pub const fn from_number(number: u8) -> Option<Self> {
        match number {
            1..=5 => Some(Self::ALL[number as usize - 1]),
            _ => None,
        }
    }

    /// The bytes in a head, and so the last axis of `q` and `k`.
    pub const fn head_bytes(self) -> usize {
        if matches!(self, Self::MxFp4) { HEAD_DIM / 2 } else { HEAD_DIM }
    }

    /// The type of `q` and `k`.
    pub const fn element_dtype(self) -> DType {
        match self {
            Self::Fp8 | Self::MxFp8 => DType::E4M3,
            Self::Int8 => DType::I8,
            Self::HiFloat8 | Self::MxFp4 => DType::U8,
        }
    }

    /// The type of `w`.
    pub const fn weight_dtype(self) -> DType {
        if matches!(self, Self::Int8) { DType::F16 } else { DType::F32 }
    }

    /// The type of `q_descale` and `k_descale`.
    pub const fn scale_dtype(self) -> DType {
        if self.has_block_scales() { DType::U8 } else { self.weight_dtype() }
    }

    /// The bytes from one head's scales to the next one's: none if all heads share a scale.
    pub(crate) const fn scale_step(self) -> usize {
        match self {
            Self::Fp8 | Self::MxFp8 | Self::MxFp4 => 4,
            Self::Int8 => 2,
            Self::HiFloat8 => 0,
        }
    }

    pub(crate) const fn has_block_scales(self) -> bool {
        matches!(self, Self::MxFp8 | Self::MxFp4)
    }

    /// Whether the elements are multiplied as integers. Twice an E2M1 number is one.
    pub(crate) const fn is_integral(self) -> bool {
        matches!(self, Self::Int8 | Self::MxFp4)
    }
}

/// Which keys a query may see. The discriminants are CANN's `mask_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mask {
    /// Every key of its sequence.
    None = 0,
    /// Those that do not come after it, the last query being aligned with the last key.
    Causal = 3,
}

/// How the tokens of a batch lie along a tensor's leading axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// `BSND`: `[batch, tokens]`, every sequence padded to one length.
    Padded,
    /// `TND`: `[tokens]`, one sequence after another, divided by `cu_seqlens_*`.
    Packed,
    /// `PA_BBND`, for keys only: `[pages, page size]`, found through `block_table`.
    Paged,
}

impl Layout {
    pub(crate) fn from_name(name: &str) -> Option<Self> {
        match name {
            "BSND" => Some(Self::Padded),
            "TND" => Some(Self::Packed),
            "PA_BBND" | "PA_BSND" => Some(Self::Paged),
            _ => None,
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Padded => "BSND",
            Self::Packed => "TND",
            Self::Paged => "PA_BBND",
        })
    }
}
