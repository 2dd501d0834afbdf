//! Memory that a back end has allocated, on a device or for staging, and frees when it is dropped.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::{MemoryKind, SpanMut};

use super::{Device, Placement};

#[derive(Debug)]
pub(super) struct Allocation {
    pub(super) device: Arc<dyn Device>,
    start: NonNull<u8>,
    len: usize,
    placement: Placement,
}

// SAFETY: an allocation owns its memory, and its device is `Send + Sync`.
unsafe impl Send for Allocation {}
// SAFETY: as above; `&self` only gives out the address.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub(super) fn new(device: &Arc<dyn Device>, len: usize, placement: Placement) -> Result<Self> {
        let start = NonZeroUsize::new(len)
            .map_or(Ok(NonNull::dangling()), |len| device.allocate(len, placement))?;
        Ok(Self { device: device.clone(), start, len, placement })
    }

    /// The memory. Whoever writes through the span must be the allocation's only user.
    pub(super) fn span(&self) -> SpanMut<'_> {
        let kind = match self.placement {
            Placement::Device(ordinal) => MemoryKind::Device(ordinal),
            Placement::Staging => MemoryKind::Host,
        };
        // SAFETY: the device allocated this range, and no reference to it is ever made.
        unsafe { SpanMut::from_raw_parts(self.start.as_ptr(), self.len, kind) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(len) = NonZeroUsize::new(self.len) {
            // SAFETY: `new` allocated this, and nothing borrows it any more.
            unsafe { self.device.free(self.start, len, self.placement) };
        }
    }
}
