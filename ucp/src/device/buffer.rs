//! Device memory that a program owns.

use std::sync::Arc;

use rucx_ucs::{Config, Error, Result, Status};
use rucx_uct::{BufferLayout, RecvBuffer, SendBuffer, Span, SpanMut};

use super::allocation::Allocation;
use super::{Device, Direction, Placement, StagingBuffer};

/// The most staging memory for filling or reading a buffer.
const CHUNK: usize = 4 << 20;

/// Memory on a device, which can be the buffer of any operation of a context that has its back end.
/// With another back end, the operation fails with [`InvalidParam`](crate::Status::InvalidParam).
#[derive(Debug)]
pub struct DeviceBuffer {
    memory: Allocation,
    ordinal: u16,
}

impl DeviceBuffer {
    /// `len` bytes on an accelerator, with whatever they last held.
    pub fn placed(device: &Arc<dyn Device>, placement: Placement, len: usize) -> Result<Self> {
        let (Placement::Device(ordinal) | Placement::Managed(ordinal)) = placement else {
            return Err(Error::new(Status::InvalidParam, "a device buffer is not staging memory"));
        };
        Ok(Self { memory: Allocation::new(device, len, placement)?, ordinal })
    }

    /// A copy of `bytes` on the accelerator with this ordinal.
    pub fn from_slice(device: &Arc<dyn Device>, ordinal: u16, bytes: &[u8]) -> Result<Self> {
        let memory = Allocation::new(device, bytes.len(), Placement::Device(ordinal))?;
        let mut staging = staging(device, ordinal, bytes.len())?;
        for (index, chunk) in bytes.chunks(CHUNK).enumerate() {
            staging.span()?.copy_from(chunk.into())?;
            let part = memory.span().as_span().slice(index * CHUNK, chunk.len())?;
            // SAFETY: the staging buffer waits, here or when it is dropped before the memory.
            unsafe { staging.start_copy(0, part, Direction::ToDevice) }?;
            staging.wait()?;
        }
        Ok(Self { memory, ordinal })
    }

    /// A copy of the contents in host memory.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let (mut bytes, span) = (vec![0; self.len()], self.span());
        let mut staging = staging(self.memory.device(), self.ordinal, span.len())?;
        for (index, chunk) in bytes.chunks_mut(CHUNK).enumerate() {
            let len = chunk.len();
            // SAFETY: the staging buffer waits before this borrow of the memory ends.
            unsafe { staging.start_copy(0, span.slice(index * CHUNK, len)?, Direction::ToHost) }?;
            staging.wait()?;
            SpanMut::from(chunk).copy_from(staging.span()?.as_span().slice(0, len)?)?;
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

macro_rules! device_buffers {
    ($($type:ty),*; $($writable:ty),*) => {
        // SAFETY: the memory stays put when the value moves, and the value shuts out writers.
        $(unsafe impl SendBuffer for $type {
            type Element = u8;

            fn source(&mut self) -> BufferLayout<'_> {
                BufferLayout::Contiguous(self.span())
            }
        })*
        // SAFETY: as above; the value shuts out readers too.
        $(unsafe impl RecvBuffer for $writable {
            fn destination(&mut self) -> BufferLayout<'_> {
                BufferLayout::Contiguous(self.span_mut().as_span())
            }
        })*
    };
}
device_buffers!(&DeviceBuffer, &mut DeviceBuffer, DeviceBuffer; &mut DeviceBuffer, DeviceBuffer);

/// A buffer belongs to no context, so its own copies have the default timeout.
fn staging(device: &Arc<dyn Device>, ordinal: u16, len: usize) -> Result<StagingBuffer> {
    StagingBuffer::new(device, ordinal, len.min(CHUNK), Config::default().failure_timeout())
}
