//! Memory that a back end has allocated, on a device or for staging, and frees when it is dropped.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::{MemoryKind, SpanMut};

use super::block::Block;
use super::{Device, Placement, quarantine};

#[derive(Debug)]
pub(super) struct Allocation(Block);

impl Allocation {
    pub(super) fn new(device: &Arc<dyn Device>, len: usize, placement: Placement) -> Result<Self> {
        let start = NonZeroUsize::new(len)
            .map_or(Ok(NonNull::dangling()), |len| device.allocate(len, placement))?;
        Ok(Self(Block { device: device.clone(), start, len, placement }))
    }

    pub(super) fn device(&self) -> &Arc<dyn Device> {
        &self.0.device
    }

    /// The memory. Whoever writes through the span must be the allocation's only user.
    pub(super) fn span(&self) -> SpanMut<'_> {
        let Block { device, start, len, placement } = &self.0;
        let kind = match *placement {
            Placement::Device(ordinal) | Placement::Managed(ordinal) => MemoryKind::Device(ordinal),
            Placement::Staging => MemoryKind::Host,
        };
        // SAFETY: the device allocated this range, and no reference to it is ever made.
        unsafe { SpanMut::from_raw_parts(start.as_ptr(), *len, kind) }
            .in_address_space(device.address_space())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        quarantine::free(self.0.clone());
    }
}
