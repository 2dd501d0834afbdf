//! Device memory that a program owns.

use std::sync::Arc;

use rucx_ucs::{Config, Result};
use rucx_uct::{Span, SpanMut};

use super::allocation::Allocation;
use super::stager::Stager;
use super::{Device, Placement};

/// Memory on a device, which can be the buffer of any operation of a context that has its back end.
/// With another back end, the operation fails with [`InvalidParam`](crate::Status::InvalidParam).
#[derive(Debug)]
pub struct DeviceBuffer {
    memory: Allocation,
    ordinal: u16,
}

impl DeviceBuffer {
    /// A copy of `bytes` on the accelerator with this ordinal.
    pub fn from_slice(device: &Arc<dyn Device>, ordinal: u16, bytes: &[u8]) -> Result<Self> {
        let memory = Allocation::new(device, bytes.len(), Placement::Device(ordinal))?;
        let mut stager = stager(device, ordinal)?;
        // SAFETY: the stager is settled, or dropped, before the memory.
        unsafe { stager.write(memory.span(), bytes.into()) }?;
        stager.settle()?;
        Ok(Self { memory, ordinal })
    }

    /// A copy of the contents in host memory.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let (mut bytes, span) = (vec![0; self.len()], self.span());
        let mut stager = stager(self.memory.device(), self.ordinal)?;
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

/// A buffer belongs to no context, so its own copies have the default timeout.
fn stager(device: &Arc<dyn Device>, ordinal: u16) -> Result<Stager> {
    Stager::new(device, ordinal, Config::default().failure_timeout())
}
