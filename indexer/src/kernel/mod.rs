//! The kernels: decoding keys and scoring them, on each instruction set.
//!
//! A lane holds a key. A few vectors of keys are decoded into a [`Tile`] in the first-level cache,
//! and multiplied by a few heads of a [`Query`] at a time, with the sums in registers. Nothing is
//! added across lanes, so every key goes through the same operations wherever it lies, and equal
//! keys tie.

mod dispatch;
mod query;
mod score;
mod tile;

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

pub(crate) use self::dispatch::Routines;
#[cfg(test)]
pub(crate) use self::dispatch::models;
pub(crate) use self::query::{Query, RawQuery};
pub(crate) use self::tile::{RawKeys, Tile};
use crate::error::fault;
use crate::{Error, HEAD_DIM, QuantMode, Result};

/// Page sizes are multiples of this, so a vector of keys never straddles two pages.
pub(crate) const PAGE_UNIT: usize = 16;

/// The most vectors in a tile.
pub(crate) const MAX_VECTORS: usize = 4;

/// The most keys in a tile, and a multiple of the keys in any.
pub(crate) const MAX_TILE_KEYS: usize = 48;

/// The most heads that are multiplied at once.
const MAX_GROUP: usize = 8;

/// In the MX modes, how many runs of a head's elements have a scale of their own.
const SCALE_BLOCKS: usize = 4;

/// The instructions that do the arithmetic. Scores may differ between kernels by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// AVX-512 with the dot products of BF16 and VNNI.
    Avx512Bf16,
    /// AVX-512 F and BW.
    Avx512,
    /// AVX2 with FMA.
    Avx2,
    /// Plain Rust, which the compiler vectorises; on aarch64, with NEON.
    Portable,
}

impl Kernel {
    /// Every kernel, the most preferred first.
    pub const ALL: &[Self] = &[Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Portable];

    /// The most preferred kernel that this CPU can run.
    pub fn best() -> Self {
        Self::ALL.iter().copied().find(|kernel| kernel.is_available()).unwrap_or(Self::Portable)
    }

    /// Whether this CPU can run it.
    pub fn is_available(self) -> bool {
        dispatch::routines(self, QuantMode::Fp8).is_some()
    }

    /// Its name, which [`str::parse`] accepts.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        }
    }

    /// Measures this core's limit for the instruction that the kernel multiplies with in `mode`, in
    /// operations a second, by running nothing else for `duration`. A multiply-add counts as two.
    pub fn measure_peak(self, mode: QuantMode, duration: Duration) -> Result<f64> {
        let routines = self.routines(mode)?;
        let per_instruction = 2 * routines.lanes * HEAD_DIM / routines.packing.words();
        let (start, mut instructions) = (Instant::now(), 0);
        loop {
            instructions += (routines.spin)();
            let elapsed = start.elapsed();
            if elapsed >= duration {
                return Ok((instructions * per_instruction) as f64 / elapsed.as_secs_f64());
            }
        }
    }

    pub(crate) fn routines(self, mode: QuantMode) -> Result<Routines> {
        dispatch::routines(self, mode).ok_or_else(|| {
            fault!(Attribute, "kernel", "is {self}, which this CPU lacks; it has {}", Self::best())
        })
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Kernel {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|kernel| kernel.name() == name).ok_or_else(|| {
            let known = Vec::from_iter(Self::ALL.iter().map(|kernel| kernel.name())).join(", ");
            fault!(Attribute, "kernel", "is {name:?}, expected one of {known}")
        })
    }
}
