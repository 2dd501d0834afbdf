//! What transfers hold of this engine's registered memory, and places in it.

use std::sync::Arc;

use rucx_ucp::Region;
use rucx_ucp::device::DeviceBuffer;

use crate::EngineId;
use crate::slice::BorrowCount;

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
