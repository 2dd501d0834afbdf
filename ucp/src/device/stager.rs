//! The pipeline between device memory and the transports.
//!
//! Reading fetches a chunk ahead while the one before it is being sent. Writing is left to the
//! [batcher](super::batcher). The only waits are for the device, never for a peer, and each has a timeout.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{MemoryKind, Span, SpanMut};

use super::{Device, DeviceSlot, Direction, SharedBatcher, StagingBuffer};

const READ_CHUNK: usize = 512 << 10;
const READ_SLOTS: usize = 4;

/// Calls its visitor with each piece of the `len` bytes at `offset` of a buffer.
pub(crate) type Walk<'a> =
    &'a mut dyn FnMut(usize, usize, &mut dyn FnMut(Span<'_>) -> Result<()>) -> Result<()>;

struct Slot {
    buffer: StagingBuffer,
    /// The buffer, and then the range of it, that this slot holds or is fetching.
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

/// The reads from one accelerator.
struct Reader {
    device: Arc<dyn Device>,
    ordinal: u16,
    timeout: Duration,
    /// The least recently used comes first.
    reads: Vec<Slot>,
}

impl Reader {
    /// A host copy of the start of `wanted`, in the buffer that `walk` describes. Reads with the
    /// same `owner`, unless it is zero, share what has been fetched.
    ///
    /// # Safety
    ///
    /// With `ahead`, the buffer must stay valid until the reads are next [settled](Stagers::settle_reads).
    unsafe fn read(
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
        if wanted.start == 0 {
            self.reads.retain(|slot| !slot.buffer.is_lost());
        }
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
        let mut copies = Vec::new();
        walk(wanted.start, len, &mut |piece| {
            let offset = filled;
            filled += piece.len();
            if piece.kind() == MemoryKind::Host {
                return slot.buffer.span()?.slice(offset, piece.len())?.copy_from(piece);
            }
            slot.buffer.range(offset, piece, Direction::ToHost).map(|range| copies.push(range))
        })?;
        // SAFETY: the slot waits before its memory is used again, and `read` waits for the copies
        // unless its caller keeps the pieces valid.
        let started = unsafe { slot.buffer.copier.start(&copies, Direction::ToHost) };
        if started.is_err() {
            slot.wait()?;
        }
        started?;
        (slot.owner, slot.range) = (owner, wanted.start..wanted.start + len);
        Ok(last)
    }
}

/// A worker's pipelines, made on first use.
pub(crate) struct Stagers {
    device: DeviceSlot,
    timeout: Duration,
    readers: Vec<Reader>,
    /// `None` until a device is used, so that other workers never take its lock.
    batcher: Option<Arc<SharedBatcher>>,
}

impl Stagers {
    pub(crate) fn new(device: &DeviceSlot, timeout: Duration) -> Self {
        let device = device.clone();
        Self { device, timeout, readers: Vec::new(), batcher: None }
    }

    pub(crate) fn batcher(&mut self) -> &Arc<SharedBatcher> {
        self.batcher.get_or_insert_with(|| Arc::new(SharedBatcher::new(&self.device, self.timeout)))
    }

    /// [Prepares](Device::prepare) an operation's buffer. A region's was prepared when it was exposed.
    pub(crate) fn prepare(&self, pieces: &[Span<'_>]) -> Result<()> {
        let is_new = |it: &&Span<'_>| it.kind() != MemoryKind::Host && !it.is_in_region();
        pieces
            .iter()
            .filter(is_new)
            .try_for_each(|&piece| super::prepare(&**self.device.get()?, piece))
    }

    /// See [`Reader::read`], whose safety condition applies.
    pub(crate) unsafe fn read(
        &mut self,
        kind: MemoryKind,
        owner: u64,
        wanted: Range<usize>,
        ahead: bool,
        walk: Walk<'_>,
    ) -> Result<Span<'_>> {
        let (ordinal, readers) = (ordinal_of(kind)?, &mut self.readers);
        let position = readers.iter().position(|it| it.ordinal == ordinal).unwrap_or(readers.len());
        if position == readers.len() {
            let (device, timeout) = (self.device.get()?.clone(), self.timeout);
            readers.push(Reader { device, ordinal, timeout, reads: Vec::new() });
        }
        // SAFETY: passed on to the caller.
        unsafe { readers[position].read(owner, wanted, ahead, walk) }
    }

    /// Copies the host bytes of `source`, which is free on return, to a device.
    ///
    /// # Safety
    ///
    /// `destination` must stay valid until the batcher has finished, as after [`settle`](Self::settle).
    pub(crate) unsafe fn write(
        &mut self,
        destination: SpanMut<'_>,
        source: Span<'_>,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.batcher().lock().write(ordinal_of(destination.kind())?, destination, source) }
    }

    /// Waits for what is being read ahead. A read that failed is fetched again by its owner, which
    /// then gets the error.
    pub(crate) fn settle_reads(&mut self) {
        self.readers.iter_mut().flat_map(|it| &mut it.reads).for_each(|slot| drop(slot.wait()));
    }

    /// Waits for every copy. Fails if a write has failed since the last `take_failure`.
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.settle_reads();
        self.batcher.as_ref().map_or(Ok(()), |batcher| {
            let mut batcher = batcher.lock();
            batcher.settle();
            batcher.check()
        })
    }

    /// The caller must fail every operation whose writes may have shared the queue.
    pub(crate) fn take_failure(&mut self) -> Option<Error> {
        self.batcher.as_ref()?.lock().take_failure()
    }
}

impl Drop for Stagers {
    /// A thread that is revoking a region may keep the batcher beyond this.
    fn drop(&mut self) {
        let _ = self.settle();
    }
}

fn ordinal_of(kind: MemoryKind) -> Result<u16> {
    let MemoryKind::Device(ordinal) = kind else {
        let cause = format!("there is no way to copy memory of kind {kind:?}");
        return Err(Error::new(Status::Unsupported, cause));
    };
    Ok(ordinal)
}
