//! The pipeline between device memory and the transports.
//!
//! Reading fetches a chunk ahead while the one before it is being sent. Writing returns as soon as
//! a copy has started. The only waits are for the device, never for a peer, and each has a timeout.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{MemoryKind, Span, SpanMut};

use super::{Device, DeviceSlot, Direction, StagingBuffer, check_owner};

const READ_CHUNK: usize = 512 << 10;
const READ_SLOTS: usize = 4;
const WRITE_AREA: usize = 2 << 20;

/// Calls its visitor with each piece of the `len` bytes at `offset` of a buffer.
pub(crate) type Walk<'a> =
    &'a mut dyn FnMut(usize, usize, &mut dyn FnMut(Span<'_>) -> Result<()>) -> Result<()>;

struct Slot {
    buffer: StagingBuffer,
    /// Which bytes of whose buffer it has, or is getting.
    owner: u64,
    range: Range<usize>,
}

impl Slot {
    fn new(buffer: StagingBuffer) -> Self {
        Self { buffer, owner: 0, range: 0..0 }
    }

    fn wait(&mut self) -> Result<()> {
        self.buffer.wait().inspect_err(|_| self.range = 0..0)
    }
}

/// The pipeline of one accelerator.
pub(super) struct Stager {
    device: Arc<dyn Device>,
    ordinal: u16,
    timeout: Duration,
    /// The least recently used comes first.
    reads: Vec<Slot>,
    /// Its range is the part of its memory that copies may still be reading.
    writes: Slot,
}

impl Stager {
    pub(super) fn new(device: &Arc<dyn Device>, ordinal: u16, timeout: Duration) -> Result<Self> {
        let writes = Slot::new(StagingBuffer::new(device, ordinal, WRITE_AREA, timeout)?);
        Ok(Self { device: device.clone(), ordinal, timeout, reads: Vec::new(), writes })
    }

    /// A host copy of the start of `wanted`, in the buffer that `walk` describes. Reads with the
    /// same `owner`, unless it is zero, share what has been fetched.
    ///
    /// # Safety
    ///
    /// With `ahead`, the buffer must stay valid until the next [`settle`](Self::settle).
    pub(super) unsafe fn read(
        &mut self,
        owner: u64,
        wanted: Range<usize>,
        ahead: bool,
        walk: Walk<'_>,
    ) -> Result<Span<'_>> {
        let mut position = self.fetch(owner, wanted.clone(), walk)?;
        let end = self.reads[position].range.end;
        if ahead && end < wanted.end {
            position = self.fetch(owner, end..wanted.end, walk)? - 1;
        }
        let slot = &mut self.reads[position];
        slot.wait()?;
        slot.buffer
            .span()?
            .as_span()
            .slice(wanted.start - slot.range.start, end.min(wanted.end) - wanted.start)
    }

    /// Makes the last slot one that has, or is getting, the start of `wanted`, and returns its position.
    fn fetch(&mut self, owner: u64, wanted: Range<usize>, walk: Walk<'_>) -> Result<usize> {
        let found = self.reads.iter().position(|slot| {
            owner != 0 && slot.owner == owner && slot.range.contains(&wanted.start)
        });
        if found.is_none() && self.reads.len() < READ_SLOTS {
            let buffer = StagingBuffer::new(&self.device, self.ordinal, READ_CHUNK, self.timeout)?;
            self.reads.insert(0, Slot::new(buffer));
        }
        self.reads[found.unwrap_or(0)..].rotate_left(1);
        let last = self.reads.len() - 1;
        if found.is_some() {
            return Ok(last);
        }
        let (slot, len, mut filled) = (&mut self.reads[last], wanted.len().min(READ_CHUNK), 0);
        slot.wait()?;
        slot.range = 0..0;
        let started = walk(wanted.start, len, &mut |piece| {
            let offset = filled;
            filled += piece.len();
            if piece.kind() == MemoryKind::Host {
                return slot.buffer.span()?.slice(offset, piece.len())?.copy_from(piece);
            }
            // SAFETY: the slot waits before its memory is used again, and `read` waits for the copy
            // unless its caller keeps the piece valid.
            unsafe { slot.buffer.start_copy(offset, piece, Direction::ToHost) }
        });
        if started.is_err() {
            slot.wait()?;
        }
        started?;
        (slot.owner, slot.range) = (owner, wanted.start..wanted.start + len);
        Ok(last)
    }

    /// Starts to copy the host bytes of `source`, which is free on return, to `destination`.
    ///
    /// # Safety
    ///
    /// `destination` must stay valid until the next [`settle`](Self::settle).
    pub(super) unsafe fn write(
        &mut self,
        destination: SpanMut<'_>,
        source: Span<'_>,
    ) -> Result<()> {
        let (slot, mut done) = (&mut self.writes, 0);
        while done < source.len() {
            if slot.range.end == WRITE_AREA {
                slot.wait()?;
                slot.range = 0..0;
            }
            let len = (source.len() - done).min(WRITE_AREA - slot.range.end);
            let (offset, device) = (slot.range.end, destination.as_span().slice(done, len)?);
            slot.buffer.span()?.slice(offset, len)?.copy_from(source.slice(done, len)?)?;
            slot.range.end += len;
            done += len;
            // SAFETY: the slot waits before this part of its memory is used again, and the caller
            // keeps the destination valid.
            unsafe { slot.buffer.start_copy(offset, device, Direction::ToDevice) }?;
        }
        Ok(())
    }

    /// Waits for every copy.
    pub(super) fn settle(&mut self) -> Result<()> {
        // A read that failed is fetched again by its owner, who then gets the error.
        self.reads.iter_mut().for_each(|slot| drop(slot.wait()));
        self.writes.wait().inspect(|()| self.writes.range = 0..0)
    }
}

/// A worker's pipelines, made on first use.
pub(crate) struct Stagers {
    device: DeviceSlot,
    timeout: Duration,
    open: Vec<Stager>,
    /// Writes of several operations share a queue, so a failure concerns all of them.
    failure: Option<Error>,
}

impl Stagers {
    pub(crate) fn new(device: &DeviceSlot, timeout: Duration) -> Self {
        Self { device: device.clone(), timeout, open: Vec::new(), failure: None }
    }

    fn of(&mut self, kind: MemoryKind) -> Result<&mut Stager> {
        let MemoryKind::Device(ordinal) = kind else {
            return Err(Error::new(
                Status::Unsupported,
                format!("there is no way to copy memory of kind {kind:?}"),
            ));
        };
        let position = self
            .open
            .iter()
            .position(|stager| stager.ordinal == ordinal)
            .unwrap_or(self.open.len());
        if position == self.open.len() {
            self.open.push(Stager::new(self.device.get()?, ordinal, self.timeout)?);
        }
        Ok(&mut self.open[position])
    }

    /// See [`Stager::read`], whose safety condition applies.
    pub(crate) unsafe fn read(
        &mut self,
        kind: MemoryKind,
        owner: u64,
        wanted: Range<usize>,
        ahead: bool,
        walk: Walk<'_>,
    ) -> Result<Span<'_>> {
        // SAFETY: passed on to the caller.
        unsafe { self.of(kind)?.read(owner, wanted, ahead, walk) }
    }

    /// See [`Stager::write`], whose safety condition applies.
    pub(crate) unsafe fn write(
        &mut self,
        destination: SpanMut<'_>,
        source: Span<'_>,
    ) -> Result<()> {
        let stager = self.of(destination.kind())?;
        // Checked here too, since a wrong buffer must not be held against other operations.
        check_owner(&*stager.device, destination.as_span())?;
        // SAFETY: passed on to the caller.
        unsafe { stager.write(destination, source) }
            .inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Waits for every copy, and fails if a write has since the last `take_failure`.
    pub(crate) fn settle(&mut self) -> Result<()> {
        for stager in &mut self.open {
            if let Err(error) = stager.settle() {
                self.failure.get_or_insert(error);
            }
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The caller must fail every operation whose writes may have shared the queue.
    pub(crate) fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }
}
