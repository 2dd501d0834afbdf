//! Staging memory with a queue of its own.

use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::Result;
use rucx_uct::{Span, SpanMut};

use super::allocation::Allocation;
use super::{Copier, CopyRange, Device, Direction, Placement, check_owner};

/// Host memory that is copied to and from one accelerator, for a layer that stages data itself.
///
/// It refuses another back end's memory, and gives up on copies that
/// [time out](super#a-device-that-is-stuck). Dropping it [waits](Self::wait).
#[derive(Debug)]
pub struct StagingBuffer {
    // Before the memory, so that its copies end first.
    pub(super) copier: Copier,
    memory: Allocation,
}

impl StagingBuffer {
    /// `len` bytes for the accelerator with this ordinal, whose copies may take `timeout`.
    pub fn new(
        device: &Arc<dyn Device>,
        ordinal: u16,
        len: usize,
        timeout: Duration,
    ) -> Result<Self> {
        // The queue first, so that staging memory need not wake an accelerator that is not in use.
        let copier = Copier::new(device, ordinal, timeout)?;
        Ok(Self { copier, memory: Allocation::new(device, len, Placement::Staging)? })
    }

    /// The memory. It fails while a copy that timed out may still be using it.
    pub fn span(&self) -> Result<SpanMut<'_>> {
        self.copier.check_usable().map(|()| self.memory.span())
    }

    /// Starts a copy between all of `device` and as many bytes at `offset` in this buffer.
    ///
    /// # Safety
    ///
    /// `device` must be device memory, and writable for [`Direction::ToDevice`]. It must stay valid,
    /// and both ranges be left alone, until [`poll`](Self::poll) returns `true` or an error.
    pub unsafe fn start_copy(
        &mut self,
        offset: usize,
        device: Span<'_>,
        direction: Direction,
    ) -> Result<()> {
        let range = self.range(offset, device, direction)?;
        // SAFETY: the memory is this back end's, and the caller lends it.
        unsafe { self.copier.start(&[range], direction) }
    }

    /// The copy between all of `device` and as many bytes at `offset` in this buffer.
    pub(super) fn range(
        &self,
        offset: usize,
        device: Span<'_>,
        direction: Direction,
    ) -> Result<CopyRange> {
        check_owner(&**self.memory.device(), device)?;
        let host = self.memory.span().as_span().slice(offset, device.len())?;
        Ok(match direction {
            Direction::ToHost => CopyRange::new(host, device),
            _ => CopyRange::new(device, host),
        })
    }

    /// See [`CopyQueue::is_lost`](super::CopyQueue::is_lost). A lost buffer may only be dropped.
    pub fn is_lost(&self) -> bool {
        self.copier.is_lost()
    }

    /// See [`Copier::poll`].
    pub fn poll(&mut self) -> Result<bool> {
        self.copier.poll()
    }

    /// See [`Copier::wait`].
    pub fn wait(&mut self) -> Result<()> {
        self.copier.wait()
    }
}
