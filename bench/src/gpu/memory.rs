//! Filling and checking the memory of a row, without rucx's help.

use anyhow::{Result, ensure};
use rucx_ucp::{MemoryKind, SpanMut};
use serde::{Deserialize, Serialize};

use crate::driver;

/// Memory is filled and checked through a buffer of this size.
const CHUNK: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Place {
    /// A `DeviceBuffer`.
    Gpu,
    /// From `cuMemHostAlloc`.
    Pinned,
    /// From `Engine::allocate` or `Context::allocate`.
    Allocated,
    /// A `Vec`.
    Heap,
}

impl Place {
    pub(crate) fn needs_cuda(self) -> bool {
        matches!(self, Self::Gpu | Self::Pinned)
    }
}

/// Bytes `offset..` of a source. None is zero, and a piece from elsewhere differs.
fn pattern(bytes: &mut [u8], offset: usize) {
    for (word, index) in bytes.as_chunks_mut().0.iter_mut().zip(offset as u64 / 8 + 1..) {
        *word = (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 0x0101_0101_0101_0101).to_le_bytes();
    }
}

fn copy(mut to: SpanMut<'_>, from: SpanMut<'_>) -> Result<()> {
    match (to.kind(), from.kind()) {
        (MemoryKind::Host, MemoryKind::Host) => Ok(to.copy_from(from.as_span())?),
        _ => driver::copy(to, from.as_span()),
    }
}

/// Writes the pattern to a source, and zeroes to a destination.
pub(crate) fn fill(mut memory: SpanMut<'_>, is_source: bool) -> Result<()> {
    let mut buffer = vec![0; CHUNK];
    for offset in (0..memory.len()).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min(memory.len() - offset)];
        if is_source {
            pattern(chunk, offset);
        }
        copy(memory.reborrow().slice(offset, chunk.len())?, chunk.into())?;
    }
    Ok(())
}

/// Fails unless `memory` holds pieces of `item` bytes of the pattern, and zeroes in every gap. Each
/// piece is its offset here and its offset in the source.
pub(crate) fn check(mut memory: SpanMut<'_>, item: usize, pieces: &[[usize; 2]]) -> Result<()> {
    let [mut found, mut expected] = [(); 2].map(|()| vec![0; CHUNK]);
    for start in (0..memory.len()).step_by(CHUNK) {
        let len = CHUNK.min(memory.len() - start);
        let (found, expected) = (&mut found[..len], &mut expected[..len]);
        copy((&mut *found).into(), memory.reborrow().slice(start, len)?)?;
        expected.fill(0);
        for &[to, from] in pieces {
            let (first, end) = (to.max(start), (to + item).min(start + len));
            if first < end {
                pattern(&mut expected[first - start..end - start], from + first - to);
            }
        }
        let right = || found.iter().zip(&*expected).take_while(|(a, b)| a == b).count();
        ensure!(found == expected, "byte {} of the destination is wrong", start + right());
    }
    Ok(())
}
