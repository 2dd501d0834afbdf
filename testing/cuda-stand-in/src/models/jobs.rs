//! `rucx_run` and `rucx_serve` of `ucc/src/device/cuda/jobs.cu`: copies and reductions.
//!
//! `rucx_serve` keeps the driver's lock until its session is closed. So every other call blocks
//! meanwhile, which is the worst that a real driver can do. Only pointer queries are answered.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

use super::{Fault, Gpu, Launch};
use crate::snapshot;

const THREADS: u32 = 512;
const MAX_PARTS: usize = 32;
const JOB_BYTES: usize = 16 + 24 * MAX_PARTS;

// The fields of the job buffer.
const MAX_BLOCKS: u64 = 32;
const POSTED: u64 = 0;
const CLOSED: u64 = 8;
const ARRIVED: u64 = 128;
const FINISHED: u64 = ARRIVED + 8 * MAX_BLOCKS;
const JOB: u64 = FINISHED + 8 * MAX_BLOCKS;

const PRODUCT: u32 = 1;
const MAX: u32 = 2;
const MIN: u32 = 3;
const AVERAGE: u32 = 4;
const MAXIMUM: u32 = 5;
const MINIMUM: u32 = 6;
const AND: u32 = 7;
const OR: u32 = 8;
const XOR: u32 = 9;

pub(super) fn run(launch: &Launch, gpu: &Gpu<'_>) -> Result<(), Fault> {
    check_shape(launch, u64::MAX)?;
    run_job(&launch.argument::<JOB_BYTES>(0)?, gpu)
}

pub(super) fn serve(launch: &Launch, gpu: &Gpu<'_>) -> Result<(), Fault> {
    snapshot::during(gpu.memory, || serve_until_closed(launch, gpu))
}

fn serve_until_closed(launch: &Launch, gpu: &Gpu<'_>) -> Result<(), Fault> {
    check_shape(launch, MAX_BLOCKS)?;
    let [job_buffer, session] = [launch.argument(0)?, launch.argument(1)?].map(u64::from_ne_bytes);
    let load = |field| {
        let word = gpu.bytes(job_buffer + field, 8)?.read();
        fence(SeqCst);
        Ok(u64::from_ne_bytes(word.as_chunks().0[0]))
    };
    let store = |field, value: u64| {
        fence(SeqCst);
        let words = value.to_ne_bytes().repeat(launch.grid[0] as usize);
        gpu.bytes(job_buffer + field, words.len() as u64).map(|place| place.write(&words))
    };
    let mut seen = load(POSTED)?;
    store(ARRIVED, session)?;
    loop {
        let (is_closed, posted) = (load(CLOSED)? >= session, load(POSTED)?);
        if posted != seen {
            seen = posted;
            run_job(&gpu.bytes(job_buffer + JOB, JOB_BYTES as u64)?.read(), gpu)?;
            store(FINISHED, seen)?;
        } else if is_closed {
            return Ok(());
        } else {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

fn check_shape(launch: &Launch, max_blocks: u64) -> Result<(), Fault> {
    match (launch.grid, launch.block) {
        ([blocks, 1, 1], [THREADS, 1, 1]) if u64::from(blocks) <= max_blocks => Ok(()),
        shape => Err(Fault(format!("it cannot run in the shape {shape:?}"))),
    }
}

fn run_job(job: &[u8], gpu: &Gpu<'_>) -> Result<(), Fault> {
    let [count, reduces, data_type, op] =
        [0, 1, 2, 3].map(|index| u32::from_ne_bytes(job.as_chunks().0[index]));
    let words = Vec::from_iter(job[16..].as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it)));
    let parts = words.as_chunks::<3>().0.get(..count as usize);
    let parts = parts.ok_or_else(|| Fault(format!("a job has {count} parts")))?;
    let (&[[destination, _, len], ..], 1) = (parts, reduces) else {
        for &[destination, source, len] in parts.iter().rev() {
            gpu.bytes(destination, len)?.copy_from(gpu.bytes(source, len)?);
        }
        return Ok(());
    };
    let read = |&[_, source, _]: &[u64; 3]| Ok(gpu.bytes(source, len)?.read());
    let sources = parts.iter().map(read).collect::<Result<Vec<_>, Fault>>()?;

    macro_rules! integer {
        ($type:ty) => {
            fold(
                &sources,
                <$type>::from_ne_bytes,
                |a, b| match op {
                    PRODUCT => a.wrapping_mul(b),
                    MAX | MAXIMUM => a.max(b),
                    MIN | MINIMUM => a.min(b),
                    AND => a & b,
                    OR => a | b,
                    XOR => a ^ b,
                    _ => a.wrapping_add(b),
                },
                |total| {
                    let divisor = if op == AVERAGE { count } else { 1 };
                    ((i128::from(total) / i128::from(divisor)) as $type).to_ne_bytes()
                },
            )
        };
    }
    macro_rules! float {
        ($type:ty, $widen:expr, $narrow:expr) => {
            fold(
                &sources,
                $widen,
                |a: $type, b| match op {
                    MAX | MIN if a.is_nan() || (op == MAX && b > a) || (op == MIN && b < a) => b,
                    MAXIMUM | MINIMUM if a.is_nan() || b.is_nan() => <$type>::NAN,
                    MAXIMUM if b > a => b,
                    MINIMUM if b < a => b,
                    MAX | MIN | MAXIMUM | MINIMUM => a,
                    _ => Some(if op == PRODUCT { a * b } else { a + b })
                        .filter(|result| !result.is_nan())
                        .unwrap_or(<$type>::NAN),
                },
                |total| $narrow(if op == AVERAGE { total / count as $type } else { total }),
            )
        };
    }
    let result = match data_type {
        _ if op >= AND => integer!(u8),
        0 => integer!(i8),
        1 => integer!(u8),
        2 => integer!(i32),
        3 => integer!(u32),
        4 => integer!(i64),
        5 => integer!(u64),
        6 => float!(f32, widen_f16, narrow_f16),
        7 => float!(f32, widen_bf16, narrow_bf16),
        8 => float!(f32, f32::from_ne_bytes, f32::to_ne_bytes),
        9 => float!(f64, f64::from_ne_bytes, f64::to_ne_bytes),
        10 => integer!(i16),
        11 => integer!(u16),
        _ => return Err(Fault(format!("there is no type {data_type}"))),
    };
    gpu.bytes(destination, len).map(|place| place.write(&result))
}

fn fold<T, const N: usize>(
    sources: &[Vec<u8>],
    widen: impl Fn([u8; N]) -> T,
    apply: impl Fn(T, T) -> T,
    finish: impl Fn(T) -> [u8; N],
) -> Vec<u8> {
    let sources = Vec::from_iter(sources.iter().map(|source| source.as_chunks::<N>().0));
    let mut result = sources[0].to_vec();
    for (index, element) in result.iter_mut().enumerate() {
        let mut total = widen(*element);
        for source in &sources[1..] {
            total = apply(total, widen(source[index]));
        }
        *element = finish(total);
    }
    result.into_flattened()
}

fn widen_bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_ne_bytes(bytes)) << 16)
}

fn narrow_bf16(value: f32) -> [u8; 2] {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) };
    ((rounded >> 16) as u16).to_ne_bytes()
}

/// The value of the last place of an `f16` with this exponent field.
fn f16_unit(exponent: u32) -> f32 {
    f32::from_bits((exponent.max(1) + 127 - 25) << 23)
}

fn widen_f16(bytes: [u8; 2]) -> f32 {
    let bits = u32::from(u16::from_ne_bytes(bytes));
    let magnitude = match (bits >> 10 & 31, bits & 1023) {
        (31, 0) => f32::INFINITY.to_bits(),
        (31, payload) => f32::NAN.to_bits() | payload << 13,
        (0, fraction) => (fraction as f32 * f16_unit(0)).to_bits(),
        (exponent, fraction) => ((1024 + fraction) as f32 * f16_unit(exponent)).to_bits(),
    };
    f32::from_bits(bits >> 15 << 31 | magnitude)
}

fn narrow_f16(value: f32) -> [u8; 2] {
    let bits = value.to_bits();
    let magnitude = match (bits >> 23 & 255).saturating_sub(127 - 15).max(1) {
        _ if value.is_nan() => 0x7e00 | bits >> 13 & 1023,
        31.. => 0x7c00,
        // The leading one, and any carry, add to the exponent.
        exponent => {
            ((exponent - 1) << 10) + (value.abs() / f16_unit(exponent)).round_ties_even() as u32
        }
    };
    ((bits >> 31 << 15 | magnitude) as u16).to_ne_bytes()
}
