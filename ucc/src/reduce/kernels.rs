//! The inner loops, written once over fixed-size arrays and compiled for each instruction set.
//!
//! A kernel needs no alignment, and reads a vector before it writes one, so its result may be one
//! of its sources. It reaches a buffer only through [`racy`], and nothing depends on the values but
//! other values: whoever writes to a buffer meanwhile can only spoil the result.

use std::arch::asm;
use std::array;

use super::convert::{narrow_bf16, narrow_f16, widen_bf16, widen_f16};
use super::racy::{self, Register, load, store};
use crate::{DataType, ReduceOp};

/// `(result, copy or null, left, right, count)`
type Combine = unsafe fn(*mut u8, *mut u8, *const u8, *const u8, usize);
/// `(result, source, count, ranks)`
type Divide = unsafe fn(*mut u8, *const u8, usize, usize);
/// `(result, source, count)`
type Convert = unsafe fn(*mut u8, *const u8, usize);

/// Each needs its buffers to be valid for `count` numbers.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    pub(super) combine: Combine,
    pub(super) divide: Option<Divide>,
    pub(super) widen: Option<Convert>,
    pub(super) narrow: Option<Convert>,
}

impl Kernels {
    fn only(combine: Combine) -> Self {
        Self { combine, divide: None, widen: None, narrow: None }
    }
}

/// Vector instructions that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InstructionSet {
    pub(crate) name: &'static str,
    kernels: fn(DataType, ReduceOp) -> Kernels,
}

impl InstructionSet {
    /// All that can be used, the best first.
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        let mut sets = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("f16c");
            if avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
                sets.push(Self { name: "AVX-512", kernels: avx512::kernels });
            }
            if avx2 {
                sets.push(Self { name: "AVX2", kernels: avx2::kernels });
            }
        }
        let name = if cfg!(target_arch = "aarch64") { "NEON" } else { "SSE2" };
        sets.push(Self { name, kernels: baseline::kernels });
        sets.into_iter()
    }

    pub(crate) fn best() -> Self {
        Self::available().next().expect("the baseline is always there")
    }

    /// The arguments come from [`ReduceOp::kernel_for`].
    #[inline]
    pub(super) fn kernels(self, data_type: DataType, op: ReduceOp) -> Kernels {
        (self.kernels)(data_type, op)
    }
}

trait Number: Copy {
    fn apply<const OP: u8>(self, other: Self) -> Self;
    fn divide(self, ranks: usize) -> Self;
}

const SUM: u8 = 0;
const PRODUCT: u8 = 1;
const MAX: u8 = 2;
const MIN: u8 = 3;
const MAXIMUM: u8 = 4;
const MINIMUM: u8 = 5;
const AND: u8 = 6;
const OR: u8 = 7;
const XOR: u8 = 8;

macro_rules! integers {
    ($($type:ty => $wide:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn apply<const OP: u8>(self, other: Self) -> Self {
                match OP {
                    SUM => self.wrapping_add(other),
                    PRODUCT => self.wrapping_mul(other),
                    MAX => self.max(other),
                    AND => self & other,
                    OR => self | other,
                    XOR => self ^ other,
                    _ => self.min(other),
                }
            }

            #[inline(always)]
            fn divide(self, ranks: usize) -> Self {
                (self as $wide / ranks as $wide) as Self
            }
        }
    )*};
}

// A float that holds the dividend exactly never rounds a quotient up to the next integer, and
// unlike an integer division it has a vector instruction.
integers!(i8 => f32, u8 => f32, i16 => f32, u16 => f32, i32 => f64, u32 => f64, i64 => i64, u64 => u64);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn apply<const OP: u8>(self, other: Self) -> Self {
                let result = match OP {
                    SUM => self + other,
                    PRODUCT => self * other,
                    // Each is one instruction on x86.
                    MAX | MAXIMUM => if other > self { other } else { self },
                    _ => if other < self { other } else { self },
                };
                if OP == MAX || OP == MIN {
                    return if self.is_nan() { other } else { result };
                }
                let is_nan = result.is_nan() | (matches!(OP, MAXIMUM | MINIMUM) & other.is_nan());
                // Processors differ in which NaN they make, and all ranks must get the same bits.
                Self::from_bits(if is_nan { Self::NAN.to_bits() } else { result.to_bits() })
            }

            #[inline(always)]
            fn divide(self, ranks: usize) -> Self {
                self / ranks as Self
            }
        }
    )*};
}

floats!(f32, f64);

/// How many bytes ahead a reduction asks for its lines. Where they are in the cache of a distant
/// core, the processor's own prefetching keeps too few of them on the way.
const AHEAD: usize = 2048;

/// Marks a loop whose body is a vector already. With AVX-512, the compiler would otherwise vectorise
/// it again across its iterations, with gathers and scatters that are many times slower.
#[inline(always)]
fn keep_loop() {
    // SAFETY: there is no instruction.
    unsafe { asm!("", options(nostack, preserves_flags)) }
}

/// Starts to fetch one cache line for writing and two for reading. The addresses may be any.
#[inline(always)]
fn prefetch(result: *const u8, [left, right]: [*const u8; 2]) {
    // SAFETY: a prefetch changes no memory and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "prefetchw [{}]", "prefetcht1 [{}]", "prefetcht1 [{}]",
            in(reg) result, in(reg) left, in(reg) right, options(nostack, preserves_flags, readonly)
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "prfm pstl2keep, [{}]", "prfm pldl2keep, [{}]", "prfm pldl2keep, [{}]",
            in(reg) result, in(reg) left, in(reg) right, options(nostack, preserves_flags, readonly)
        );
    }
}

#[inline(always)]
unsafe fn combine<R: Register, T: Number, const LANES: usize, const OP: u8>(
    result: *mut T,
    copy: *mut T,
    left: *const T,
    right: *const T,
    count: usize,
) {
    #[inline(always)]
    unsafe fn vector<R: Register, T: Number, const LANES: usize, const OP: u8>(
        [result, copy, left, right]: [*mut T; 4],
        at: usize,
    ) {
        // SAFETY: the caller has `LANES` numbers from `at` on in each buffer.
        unsafe {
            let mut both = load::<R, [T; LANES]>(left.add(at).cast());
            let right = load::<R, [T; LANES]>(right.add(at).cast());
            let mut lane = 0;
            // Unlike an iterator, this is bearable in a build without optimisation.
            while lane < LANES {
                both[lane] = both[lane].apply::<OP>(right[lane]);
                lane += 1;
            }
            store::<R, _>(result.add(at).cast(), both);
            if !copy.is_null() {
                store::<R, _>(copy.add(at).cast(), both);
            }
        }
    }
    let (buffers, whole) = ([result, copy, left.cast_mut(), right.cast_mut()], count / LANES);
    let is_long = count * size_of::<T>() >= 2 * AHEAD;
    // SAFETY: the two loops cover the `count` numbers that the caller vouches for.
    unsafe {
        for index in 0..whole {
            keep_loop();
            if is_long {
                let ahead =
                    |buffer: *const T| buffer.add(index * LANES).cast::<u8>().wrapping_add(AHEAD);
                prefetch(ahead(result), [ahead(left), ahead(right)]);
            }
            vector::<R, T, LANES, OP>(buffers, index * LANES);
        }
        for at in whole * LANES..count {
            vector::<R, T, 1, OP>(buffers, at);
        }
    }
}

/// Applies `vector` to whole groups of `LANES` numbers, and `scalar` to the rest.
#[inline(always)]
unsafe fn map<R: Register, T: Copy, U, const LANES: usize>(
    (result, source, count): (*mut u8, *const u8, usize),
    vector: impl Fn([T; LANES]) -> [U; LANES],
    scalar: impl Fn(T) -> U,
) {
    let whole = count / LANES;
    // SAFETY: the two loops cover the `count` numbers that the caller vouches for.
    unsafe {
        for index in 0..whole {
            keep_loop();
            let numbers = load::<R, _>(source.cast::<[T; LANES]>().add(index));
            store::<R, _>(result.cast::<[U; LANES]>().add(index), vector(numbers));
        }
        for at in whole * LANES..count {
            store::<R, _>(
                result.cast::<U>().add(at),
                scalar(load::<R, _>(source.cast::<T>().add(at))),
            );
        }
    }
}

/// [`map`], with the vectors left to the compiler.
#[inline(always)]
unsafe fn map_each<R: Register, T: Copy, U>(
    buffers: (*mut u8, *const u8, usize),
    scalar: impl Fn(T) -> U + Copy,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        map::<R, T, U, 16>(buffers, |numbers| array::from_fn(|lane| scalar(numbers[lane])), scalar)
    }
}

macro_rules! instruction_set {
    ($name:ident, $register:ty, $(#[$features:meta])? f16: $f16:ident, bf16: $widen:expr) => {
        mod $name {
            use super::*;

            $(#[$features])?
            unsafe fn combine<T: Number, const LANES: usize, const OP: u8>(
                result: *mut u8, copy: *mut u8, left: *const u8, right: *const u8, count: usize,
            ) {
                // SAFETY: passed on to the caller.
                unsafe { super::combine::<$register, T, LANES, OP>(result.cast(), copy.cast(), left.cast(), right.cast(), count) }
            }

            $(#[$features])?
            unsafe fn divide<T: Number>(result: *mut u8, source: *const u8, count: usize, ranks: usize) {
                // SAFETY: passed on to the caller.
                unsafe { map_each::<$register, _, _>((result, source, count), |sum: T| sum.divide(ranks)) }
            }

            $(#[$features])?
            unsafe fn narrow(result: *mut u8, source: *const u8, count: usize) {
                // SAFETY: passed on to the caller.
                unsafe { map_each::<$register, _, _>((result, source, count), narrow_bf16) }
            }

            fn of<T: Number, const LANES: usize>(op: ReduceOp) -> Kernels {
                let combine = match op {
                    ReduceOp::Sum | ReduceOp::Average => combine::<T, LANES, SUM>,
                    ReduceOp::Product => combine::<T, LANES, PRODUCT>,
                    ReduceOp::Max => combine::<T, LANES, MAX>,
                    ReduceOp::Min => combine::<T, LANES, MIN>,
                    _ => unreachable!("`kernel_for` gives no {op} for this type"),
                };
                let divide = (op == ReduceOp::Average).then_some(divide::<T> as Divide);
                Kernels { divide, ..Kernels::only(combine) }
            }

            fn of_bytes(op: ReduceOp) -> Kernels {
                match op {
                    ReduceOp::BitAnd => Kernels::only(combine::<u8, 64, AND>),
                    ReduceOp::BitOr => Kernels::only(combine::<u8, 64, OR>),
                    ReduceOp::BitXor => Kernels::only(combine::<u8, 64, XOR>),
                    _ => of::<u8, 64>(op),
                }
            }

            fn of_floats<T: Number, const LANES: usize>(op: ReduceOp) -> Kernels {
                match op {
                    ReduceOp::Maximum => Kernels::only(combine::<T, LANES, MAXIMUM>),
                    ReduceOp::Minimum => Kernels::only(combine::<T, LANES, MINIMUM>),
                    _ => of::<T, LANES>(op),
                }
            }

            pub(super) fn kernels(data_type: DataType, op: ReduceOp) -> Kernels {
                let half = |widen: Convert, narrow: Convert| {
                    Kernels { widen: Some(widen), narrow: Some(narrow), ..of_floats::<f32, 16>(op) }
                };
                match data_type {
                    DataType::I8 => of::<i8, 64>(op),
                    DataType::U8 => of_bytes(op),
                    DataType::I16 => of::<i16, 32>(op),
                    DataType::U16 => of::<u16, 32>(op),
                    DataType::I32 => of::<i32, 16>(op),
                    DataType::U32 => of::<u32, 16>(op),
                    DataType::I64 => of::<i64, 8>(op),
                    DataType::U64 => of::<u64, 8>(op),
                    DataType::F16 => half($f16::widen, $f16::narrow),
                    DataType::Bf16 => half($widen, narrow),
                    DataType::F32 => of_floats::<f32, 16>(op),
                    DataType::F64 => of_floats::<f64, 8>(op),
                    _ => unreachable!("`kernel_for` gives no {data_type}"),
                }
            }
        }
    };
}

instruction_set!(baseline, racy::Baseline, f16: portable_f16, bf16: widen_baseline);
#[cfg(target_arch = "x86_64")]
instruction_set!(avx2, racy::Avx, #[target_feature(enable = "avx2")] f16: f16c, bf16: widen_avx2);
#[cfg(target_arch = "x86_64")]
instruction_set!(avx512, racy::Avx512, #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")] f16: f16c, bf16: widen_avx2);

unsafe fn widen_baseline(result: *mut u8, source: *const u8, count: usize) {
    // SAFETY: passed on to the caller.
    unsafe { map_each::<racy::Baseline, _, _>((result, source, count), widen_bf16) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn widen_avx2(result: *mut u8, source: *const u8, count: usize) {
    let (results, sources) = (result.cast::<[racy::Avx; 2]>(), source.cast::<[u16; 8]>());
    let whole = count / 16;
    // SAFETY: the loop and the call cover the `count` numbers that the caller vouches for.
    unsafe {
        let widen = |at| {
            std::arch::x86_64::_mm256_slli_epi32::<16>(racy::load_zero_extended(sources.add(at)))
        };
        for index in 0..whole {
            store::<racy::Avx, _>(results.add(index), [widen(2 * index), widen(2 * index + 1)]);
        }
        let rest = (results.add(whole).cast(), sources.add(2 * whole).cast(), count % 16);
        map_each::<racy::Avx, _, _>(rest, widen_bf16);
    }
}

mod portable_f16 {
    use super::*;

    pub(super) unsafe fn widen(result: *mut u8, source: *const u8, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe { map_each::<racy::Baseline, _, _>((result, source, count), widen_f16) }
    }

    pub(super) unsafe fn narrow(result: *mut u8, source: *const u8, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe { map_each::<racy::Baseline, _, _>((result, source, count), narrow_f16) }
    }
}

#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{
        __m128i, __m256, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph,
    };
    use std::mem::transmute;

    use super::*;

    #[target_feature(enable = "avx,f16c")]
    pub(super) unsafe fn widen(result: *mut u8, source: *const u8, count: usize) {
        // SAFETY: a vector is the array of its lanes; the rest is passed on to the caller.
        unsafe {
            let vector = |bits| {
                transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(bits)))
            };
            map::<racy::Avx, _, _, 8>((result, source, count), vector, widen_f16);
        }
    }

    #[target_feature(enable = "avx,f16c")]
    pub(super) unsafe fn narrow(result: *mut u8, source: *const u8, count: usize) {
        // SAFETY: as in `widen`.
        unsafe {
            let vector = |values| {
                let bits = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(transmute::<
                    [f32; 8],
                    __m256,
                >(values));
                transmute::<__m128i, [u16; 8]>(bits)
            };
            map::<racy::Avx, _, _, 8>((result, source, count), vector, narrow_f16);
        }
    }
}
