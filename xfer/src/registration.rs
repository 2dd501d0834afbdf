//! What transfers hold of this engine's registered memory, the count that keeps them and slices
//! apart, and places in that memory.

use std::sync::Arc;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rucx_ucp::device::DeviceBuffer;
use rucx_ucp::{Error, Region, Result, Status};

use crate::EngineId;

#[derive(Debug)]
pub(crate) struct Registration {
    // Declared first: the key is revoked before the device's memory is freed.
    pub(crate) region: Region,
    pub(crate) source: Source,
    pub(crate) engine: EngineId,
    pub(crate) borrows: BorrowCount,
}

/// Where a region's memory came from.
#[derive(Debug)]
pub(crate) enum Source {
    Host,
    Device(DeviceBuffer),
    Foreign,
}

/// Above zero, the transfers and writes that use a registration. Below zero, its slices.
#[derive(Debug, Default)]
pub(crate) struct BorrowCount(AtomicIsize);

impl BorrowCount {
    const ACCESS: isize = 1;
    pub(crate) const SLICE: isize = -1;

    /// Counts one more of a kind, unless there is one of the other.
    pub(crate) fn acquire(&self, kind: isize) -> bool {
        let add = |count: isize| count.checked_add(kind).filter(|_| count.signum() != -kind);
        self.0.fetch_update(Acquire, Relaxed, add).is_ok()
    }

    pub(crate) fn release(&self, kind: isize) {
        self.0.fetch_sub(kind, Release);
    }
}

/// Keeps a registration alive, and free of slices, for a transfer or a write.
#[derive(Debug)]
pub(crate) struct AccessGuard(Arc<Registration>);

impl AccessGuard {
    pub(crate) fn new(memory: &Arc<Registration>) -> Result<Self> {
        if !memory.borrows.acquire(BorrowCount::ACCESS) {
            let cause = "the local memory is lent as a slice: drop that first";
            return Err(Error::new(Status::Busy, cause));
        }
        Ok(Self(memory.clone()))
    }
}

impl Drop for AccessGuard {
    fn drop(&mut self) {
        self.0.borrows.release(BorrowCount::ACCESS);
    }
}

/// A place in [`Memory`](crate::Memory).
#[derive(Clone, Copy, Debug)]
pub struct LocalPlace<'a> {
    pub(crate) memory: &'a Arc<Registration>,
    pub(crate) offset: usize,
}

impl<'a> LocalPlace<'a> {
    /// `count` blocks of `len` bytes from here on, `stride` apart: a list to [prepare](crate::Engine::prepare).
    pub fn blocks(
        self,
        len: usize,
        stride: usize,
        count: usize,
    ) -> impl Iterator<Item = (Self, usize)> + use<'a> {
        (0..count).map(move |index| {
            (Self { offset: self.offset.saturating_add(index.saturating_mul(stride)), ..self }, len)
        })
    }
}
