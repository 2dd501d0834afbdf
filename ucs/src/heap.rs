//! Fallible allocation for data from peers, which always leaves a reserve of memory.
//!
//! Rust aborts when an ordinary allocation fails, and even reporting an error allocates. So an
//! allocation on behalf of a peer is refused while a reserve is still left.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};

use crate::{Error, Result, Status};

/// The reserve for small infallible allocations, including those of the error itself.
const RESERVE_BYTES: usize = 2 << 20;
/// How many bytes may be allocated between two checks.
const STEP_BYTES: usize = 1 << 20;
/// An allocator that cannot grow its heap maps a page for each allocation, however small.
const LEAST_COST_BYTES: usize = 4096;

/// Counts the bytes allocated for stored messages, and periodically checks that the reserve is
/// left.
#[derive(Debug)]
pub struct MemoryReserve {
    until_check: usize,
    table_bytes: usize,
}

impl Default for MemoryReserve {
    fn default() -> Self {
        Self { until_check: STEP_BYTES, table_bytes: 0 }
    }
}

impl MemoryReserve {
    /// Call this before allocating `bytes`. It fails with [`Status::NoMemory`] if they would not
    /// leave the reserve, and room for the tables to double.
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        let cost = bytes.max(LEAST_COST_BYTES);
        if cost <= self.until_check {
            self.until_check -= cost;
            return Ok(());
        }
        if !has_room_for(cost.saturating_add(STEP_BYTES + 2 * self.table_bytes)) {
            return Err(out_of_memory(bytes));
        }
        self.until_check = STEP_BYTES;
        Ok(())
    }

    /// As [`spend`](Self::spend), for `bytes` more of tables that grow by doubling and never shrink.
    pub fn grow_tables(&mut self, bytes: usize) -> Result<()> {
        self.spend(bytes).map(|()| self.table_bytes += bytes)
    }
}

/// A buffer of `len` zeros, or [`Status::NoMemory`] if it would not leave the reserve.
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let layout = Layout::array::<u8>(len.max(1)).ok().filter(|_| has_room_for(len));
    // SAFETY: the layout is not empty.
    let start = layout.map(|layout| unsafe { alloc::alloc_zeroed(layout) });
    let start = start.filter(|start| !start.is_null()).ok_or_else(|| out_of_memory(len))?;
    // SAFETY: the global allocator has just given and zeroed an array of this capacity.
    Ok(unsafe { Vec::from_raw_parts(start, len, len.max(1)) })
}

/// The error for a failed allocation of `bytes`.
#[cold]
pub fn out_of_memory(bytes: usize) -> Error {
    let cause = format!(
        "cannot allocate {bytes} bytes for a message: this process is out of memory; \
         raise its limit (`ulimit -v`, `ulimit -d`) or receive messages sooner"
    );
    Error::new(Status::NoMemory, cause)
}

/// Tries an allocation. It is never touched, so it takes address space but no pages.
fn has_room_for(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let fits = trial.try_reserve_exact(bytes.saturating_add(RESERVE_BYTES)).is_ok();
    // The compiler would otherwise drop the allocation, and assume that it succeeds.
    std::hint::black_box(&mut trial);
    fits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_length_is_an_error_and_spoils_nothing() {
        let mut reserve = MemoryReserve::default();
        for len in [1 << 60, usize::MAX] {
            assert_eq!(zeroed(len).unwrap_err().status(), Status::NoMemory);
            assert_eq!(reserve.spend(len).unwrap_err().status(), Status::NoMemory);
        }
        reserve.spend(2 * STEP_BYTES).unwrap();
        assert_eq!((zeroed(0).unwrap(), zeroed(3).unwrap()), (vec![], vec![0; 3]));
    }
}
