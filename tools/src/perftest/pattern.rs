//! Payloads in which every byte depends on its position and a seed, so that one that is stale,
//! shifted or missing shows.

use anyhow::{Result, bail};
use rucx_uct::{RegionSlice, SpanMut};

use super::gpu;

/// A region is filled and checked through a buffer of this size.
const CHUNK: usize = 64 << 10;

fn word(seed: u64, index: usize) -> [u8; 8] {
    let mixed = (seed.rotate_left(40) ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    // No byte is zero, which is what cleared memory holds.
    ((mixed ^ (mixed >> 29)) | 0x0101_0101_0101_0101).to_le_bytes()
}

/// Writes the pattern of `seed`, from `offset` of it on, which is a multiple of 8.
pub(super) fn fill(bytes: &mut [u8], offset: usize, seed: u64) {
    let (words, rest) = bytes.as_chunks_mut();
    rest.copy_from_slice(&word(seed, offset / 8 + words.len())[..rest.len()]);
    words.iter_mut().zip(offset / 8..).for_each(|(bytes, index)| *bytes = word(seed, index));
}

/// Writes the pattern of `seed` to `memory` or, with no seed, clears it.
pub(super) fn fill_region(memory: &RegionSlice, seed: Option<u64>) -> Result<()> {
    fill_span(memory.span_mut(), seed)
}

/// Likewise for any memory.
pub(super) fn fill_span(mut memory: SpanMut<'_>, seed: Option<u64>) -> Result<()> {
    let len = memory.len();
    let mut buffer = vec![0; CHUNK.min(len)];
    for offset in (0..len).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min(len - offset)];
        seed.into_iter().for_each(|seed| fill(chunk, offset, seed));
        gpu::copy(memory.reborrow().slice(offset, chunk.len())?, (&*chunk).into())?;
    }
    Ok(())
}

/// Fails unless the first `len` bytes of `memory` hold the pattern of `seed`.
pub(super) fn check_region(memory: &RegionSlice, len: usize, seed: u64) -> Result<()> {
    let [mut found, mut expected] = [(); 2].map(|()| vec![0; CHUNK.min(len)]);
    for offset in (0..len).step_by(CHUNK) {
        let size = CHUNK.min(len - offset);
        let (found, expected) = (&mut found[..size], &mut expected[..size]);
        gpu::copy((&mut *found).into(), memory.span().slice(offset, size)?)?;
        fill(expected, offset, seed);
        if found != expected {
            let index = found.iter().zip(&*expected).take_while(|(a, b)| a == b).count();
            let (at, found, expected) = (offset + index, found[index], expected[index]);
            bail!("wrong payload: byte {at} of {len} is {found:#04x}, not {expected:#04x}");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_shows() {
        const LEN: usize = CHUNK + 21;
        let context = rucx_uct::Context::from_env().unwrap();
        let memory = context.expose(vec![0; LEN], rucx_uct::Access::ALL).unwrap();
        fill_region(&memory, Some(1)).unwrap();
        check_region(&memory, LEN, 1).unwrap();
        assert!(check_region(&memory, LEN, 2).is_err());
        assert!(check_region(&memory.slice(CHUNK, 21).unwrap(), 21, 1).is_err());
        for offset in [0, 7, CHUNK - 1, CHUNK, LEN - 1] {
            fill_region(&memory, Some(1)).and_then(|()| Ok(memory.write(offset, &[0])?)).unwrap();
            let error = check_region(&memory, LEN, 1).unwrap_err().to_string();
            assert!(error.contains(&format!("byte {offset} of {LEN}")), "{error}");
        }
    }
}
