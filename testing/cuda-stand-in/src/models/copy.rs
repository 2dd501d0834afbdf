//! `rucx_copy` of `ucp/src/device/cuda/copy.cu`: each warp copies one range of a list.

use super::{Fault, Gpu, Launch};

const WARP: u64 = 32;
/// A destination, a source and a length.
const RANGE_BYTES: u64 = 24;

pub(super) fn run(launch: &Launch, gpu: &Gpu<'_>) -> Result<(), Fault> {
    let list = u64::from_ne_bytes(launch.argument(0)?);
    let count = u64::from(u32::from_ne_bytes(launch.argument(1)?));
    let threads = u64::from(launch.grid[0]) * u64::from(launch.block[0]);
    if !list.is_multiple_of(8) || (threads < count * WARP && !threads.is_multiple_of(WARP)) {
        return Err(Fault("the list is misaligned, or a range has only part of a warp".into()));
    }
    // Warps run in any order, so the model takes the one that a caller is least likely to expect.
    for index in (0..count.min(threads / WARP)).rev() {
        let range = gpu.bytes(list + index * RANGE_BYTES, RANGE_BYTES)?.read();
        let [destination, source, len] =
            [0, 1, 2].map(|i| u64::from_ne_bytes(range.as_chunks().0[i]));
        // The kernel holds the length in 32 bits.
        let len = u64::from(len as u32);
        if len > 0 {
            gpu.bytes(destination, len)?.copy_from(gpu.bytes(source, len)?);
        }
    }
    Ok(())
}
