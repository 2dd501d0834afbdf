//! Compiles the generic kernel for each instruction set and mode, and picks one at run time.
//!
//! Only these few functions are compiled many times. All else calls them through [`Routines`].

#![allow(unsafe_code)]

use super::{
    Kernel, MAX_GROUP, MAX_TILE_KEYS, MAX_VECTORS, Query, RawKeys, RawQuery, Tile, score, tile,
};
use crate::QuantMode;
use crate::kernel::PAGE_UNIT;
use crate::simd::software::Portable;
use crate::simd::{Packing, Simd};
#[cfg(target_arch = "x86_64")]
use crate::simd::{avx2::Avx2, avx512::Avx512};

/// The heads in a group where blocks have scales. Each head then needs a second accumulator, for
/// the earlier blocks.
const SCALED_GROUP: usize = 4;

/// One kernel in one mode. It exists only if the CPU can run it.
#[derive(Clone, Copy)]
pub(crate) struct Routines {
    pub(crate) mode: QuantMode,
    pub(crate) packing: Packing,
    pub(crate) lanes: usize,
    /// The vectors of keys in a tile.
    vectors: usize,
    /// The heads that are multiplied at once.
    pub(crate) group: usize,
    /// See [`tile::decode`].
    pub(crate) decode: fn(&[RawKeys<'_>; MAX_VECTORS], &mut Tile),
    /// See [`score::score`].
    pub(crate) score: fn(&Query, &Tile, &[RawKeys<'_>], &mut [u32; MAX_TILE_KEYS]),
    /// See [`score::spin`].
    pub(crate) spin: fn() -> usize,
}

impl Routines {
    pub(crate) fn tile_keys(&self) -> usize {
        self.lanes * self.vectors
    }

    /// The words that a decoded query of so many heads takes.
    pub(crate) fn query_words(&self, heads: usize) -> usize {
        heads.next_multiple_of(self.group) * self.packing.words()
    }

    /// Fills `query` in the order in which [`score`](Self::score) reads it.
    pub(crate) fn decode_query(&self, raw: RawQuery<'_>, query: &mut Query) {
        query.decode(self.mode, self.packing, self.group, raw);
    }
}

/// The [`Routines`] for `$mode` on `$simd`, whose sums take `vectors x heads` registers.
///
/// The caller must have found that the CPU has the features that `$attribute` enables.
macro_rules! compile {
    (
        $mode:expr, $(#[$attribute:meta])? $simd:ty = $proof:expr,
        floats: $float_vectors:literal x $float_group:literal,
        integers: $integer_vectors:literal x $integer_group:literal
    ) => {{
        $(#[$attribute])?
        fn decode<const MODE: u8, const VECTORS: usize>(
            raw: &[RawKeys<'_>; MAX_VECTORS],
            tile: &mut Tile,
        ) {
            tile::decode::<$simd, VECTORS>($proof, const { numbered(MODE) }, raw, tile);
        }

        $(#[$attribute])?
        fn score<const MODE: u8, const VECTORS: usize, const GROUP: usize>(
            query: &Query,
            tile: &Tile,
            upcoming: &[RawKeys<'_>],
            scores: &mut [u32; MAX_TILE_KEYS],
        ) {
            let mode = const { numbered(MODE) };
            score::score::<$simd, VECTORS, GROUP>($proof, mode, query, tile, upcoming, scores);
        }

        $(#[$attribute])?
        fn spin<const MODE: u8>() -> usize {
            score::spin::<$simd, $float_vectors, $float_group>($proof, const { numbered(MODE) })
        }

        #[allow(unused_unsafe, reason = "software needs no features")]
        fn routines<const MODE: u8, const VECTORS: usize, const GROUP: usize>() -> Routines {
            const {
                assert!(VECTORS <= MAX_VECTORS && GROUP <= MAX_GROUP);
                assert!(PAGE_UNIT.is_multiple_of(<$simd>::LANES));
                assert!(MAX_TILE_KEYS.is_multiple_of(VECTORS * <$simd>::LANES));
            }
            Routines {
                mode: numbered(MODE),
                packing: <$simd>::packing(numbered(MODE)),
                lanes: <$simd>::LANES,
                vectors: VECTORS,
                group: GROUP,
                // SAFETY: the macro's caller found that the CPU has the features.
                decode: |raw, tile| unsafe { decode::<MODE, VECTORS>(raw, tile) },
                // SAFETY: as above.
                score: |query, tile, upcoming, scores| unsafe {
                    score::<MODE, VECTORS, GROUP>(query, tile, upcoming, scores)
                },
                // SAFETY: as above.
                spin: || unsafe { spin::<MODE>() },
            }
        }

        match $mode {
            QuantMode::Fp8 => routines::<1, $float_vectors, $float_group>(),
            QuantMode::Int8 => routines::<2, $integer_vectors, $integer_group>(),
            QuantMode::MxFp8 => routines::<3, $float_vectors, SCALED_GROUP>(),
            QuantMode::HiFloat8 => routines::<4, $float_vectors, $float_group>(),
            QuantMode::MxFp4 => routines::<5, $integer_vectors, SCALED_GROUP>(),
        }
    }};
}

/// An enum cannot be a const parameter, so the mode is passed as its number.
const fn numbered(mode: u8) -> QuantMode {
    QuantMode::from_number(mode).expect("a mode's number")
}

/// The routines of `kernel`, if this CPU can run it.
pub(super) fn routines(kernel: Kernel, mode: QuantMode) -> Option<Routines> {
    Some(match kernel {
        #[cfg(target_arch = "x86_64")]
        Kernel::Avx512Bf16 if Avx512::<true>::is_available() => compile!(
            mode,
            #[target_feature(enable = "avx512f,avx512bw,avx512bf16,avx512vnni")]
            Avx512<true> = Avx512::<true>::new(),
            floats: 3 x 8,
            integers: 3 x 8
        ),
        #[cfg(target_arch = "x86_64")]
        Kernel::Avx512 if Avx512::<false>::is_available() => compile!(
            mode,
            #[target_feature(enable = "avx512f,avx512bw")]
            Avx512<false> = Avx512::<false>::new(),
            floats: 3 x 8,
            integers: 3 x 8
        ),
        #[cfg(target_arch = "x86_64")]
        Kernel::Avx2 if Avx2::is_available() => compile!(
            mode,
            #[target_feature(enable = "avx2,fma")]
            Avx2 = Avx2::new(),
            floats: 3 x 4,
            // Each product needs a temporary register before it is added.
            integers: 2 x 4
        ),
        Kernel::Portable => compile!(mode, Portable = Portable {}, floats: 4 x 4, integers: 4 x 4),
        _ => return None,
    })
}

/// The AVX-512 kernels on the software model of their instructions.
#[cfg(test)]
pub(crate) fn models(mode: QuantMode) -> [(Kernel, Routines); 2] {
    use crate::simd::software::Software;
    [
        (
            Kernel::Avx512Bf16,
            compile!(mode, Software<16, 2, 4> = Software, floats: 3 x 8, integers: 3 x 8),
        ),
        (
            Kernel::Avx512,
            compile!(mode, Software<16, 1, 2> = Software, floats: 3 x 8, integers: 3 x 8),
        ),
    ]
}
