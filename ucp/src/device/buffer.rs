//! Owned allocations of a device.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::{MemoryKind, Span, SpanMut};

use super::stager::Stager;
use super::{Device, Placement};

#[derive(Debug)]
pub(super) struct Allocation {
    device: Arc<dyn Device>,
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

/// Memory on a device, which can be the buffer of any operation.
#[derive(Debug)]
pub struct DeviceBuffer {
    memory: Allocation,
    ordinal: u16,
}

impl DeviceBuffer {
    /// A copy of `bytes` on the accelerator with this ordinal.
    pub fn from_slice(device: &Arc<dyn Device>, ordinal: u16, bytes: &[u8]) -> Result<Self> {
        let memory = Allocation::new(device, bytes.len(), Placement::Device(ordinal))?;
        let mut stager = Stager::new(device, ordinal)?;
        // SAFETY: the stager is settled, or dropped, before the memory.
        unsafe { stager.write(memory.span(), bytes.into()) }?;
        stager.settle()?;
        Ok(Self { memory, ordinal })
    }

    /// A copy of the contents in host memory.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let (mut bytes, span) = (vec![0; self.len()], self.span());
        let mut stager = Stager::new(&self.memory.device, self.ordinal)?;
        let mut done = 0;
        while done < span.len() {
            let walk: super::Walk<'_> = &mut |offset, len, visit| visit(span.slice(offset, len)?);
            // SAFETY: the stager is dropped before this borrow of the memory ends.
            let staged = unsafe { stager.read(1, done..span.len(), true, walk) }?;
            SpanMut::from(&mut bytes[done..]).copy_from(staged)?;
            done += staged.len();
        }
        Ok(bytes)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.span().len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The memory, for reading. It gives the address and the kind too.
    pub fn span(&self) -> Span<'_> {
        self.memory.span().as_span()
    }

    /// The memory, for writing.
    pub fn span_mut(&mut self) -> SpanMut<'_> {
        self.memory.span()
    }
}
