//! What a contender is asked to do. `bench/peers/contender.h` says the same in C.

use anyhow::{Result, ensure};

/// The most operations in flight, and the most bytes. Each has a slot of its own in every buffer.
pub(crate) const WINDOW: usize = 32;
pub(crate) const IN_FLIGHT_BYTES: usize = 8 << 20;

/// Rank 0 sends or accesses, and rank 1 answers or is accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Test {
    /// Tagged messages back and forth, into receives that are posted first
    TagLat,
    /// A window of tagged messages into posted receives, and then an acknowledgement
    TagBw,
    /// Active messages back and forth
    AmLat,
    /// A window of active messages, and then an acknowledgement
    AmBw,
    /// Active messages for as long as the transport has room
    AmStream,
    /// A window of puts into the target's heap, and then a flush
    PutHeap,
    /// A window of gets
    GetHeap,
    /// One fetch-and-add at a time
    FaddHeap,
    /// The same three, on memory that the library allocated
    PutAllocated,
    GetAllocated,
    FaddAllocated,
}

impl Test {
    pub(crate) fn is_round_trip(self) -> bool {
        matches!(self, Self::TagLat | Self::AmLat)
    }

    pub(crate) fn is_put(self) -> bool {
        matches!(self, Self::PutHeap | Self::PutAllocated)
    }

    pub(crate) fn is_get(self) -> bool {
        matches!(self, Self::GetHeap | Self::GetAllocated)
    }

    pub(crate) fn is_fetch_add(self) -> bool {
        matches!(self, Self::FaddHeap | Self::FaddAllocated)
    }

    pub(crate) fn is_allocated(self) -> bool {
        matches!(self, Self::PutAllocated | Self::GetAllocated | Self::FaddAllocated)
    }
}

/// One run of a test.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Work {
    pub(crate) size: usize,
    /// The distance between two slots.
    pub(crate) stride: usize,
    pub(crate) window: usize,
    /// How many windows make the run.
    pub(crate) windows: u64,
    /// The messages of the first window have this number at both ends, and each later window the
    /// next. No two runs share a number, so stale bytes are never taken for new ones.
    pub(crate) first: u64,
}

impl Work {
    /// A run of one window.
    pub(crate) fn new(test: Test, size: usize) -> Self {
        let stride = size.next_multiple_of(64);
        let is_serial = test.is_round_trip() || test.is_fetch_add();
        let window = if is_serial { 1 } else { (IN_FLIGHT_BYTES / stride).min(WINDOW) };
        Self { size, stride, window, windows: 1, first: 0 }
    }

    #[inline(always)]
    pub(crate) fn numbers(self) -> std::ops::Range<u64> {
        self.first..self.first + self.windows
    }

    /// The offset of each slot of a window.
    #[inline(always)]
    pub(crate) fn offsets(self) -> impl Iterator<Item = usize> {
        (0..self.window).map(move |slot| slot * self.stride)
    }

    #[inline(always)]
    pub(crate) fn slots(self, buffer: &mut [u8]) -> impl Iterator<Item = &mut [u8]> {
        buffer.chunks_mut(self.stride).take(self.window).map(move |slot| &mut slot[..self.size])
    }
}

/// Writes `number` at both ends of `message`.
#[inline(always)]
pub(crate) fn stamp(message: &mut [u8], number: u64) -> &mut [u8] {
    let last = message.len() - 8;
    message[..8].copy_from_slice(&number.to_ne_bytes());
    message[last..].copy_from_slice(&number.to_ne_bytes());
    message
}

#[inline(always)]
pub(crate) fn is_stamped(message: &[u8], number: u64) -> bool {
    [message.first_chunk(), message.last_chunk()] == [Some(&number.to_ne_bytes()); 2]
}

#[inline(always)]
pub(crate) fn check(message: &[u8], number: u64) -> Result<()> {
    ensure!(is_stamped(message, number), "message {number} has the wrong bytes");
    Ok(())
}

/// One rank's end of a library that is connected to the other's.
pub(crate) trait Contender {
    /// Does this rank's part, and checks the messages and sums that it gets. The caller checks what
    /// puts and gets moved. Calls into the library are direct, so that only a run pays for `dyn`.
    fn run(&mut self, work: Work, outbox: &mut [u8], inbox: &mut [u8]) -> Result<()>;

    /// Serves the other rank, which has not finished its run.
    fn progress(&mut self);

    /// The start of the [`IN_FLIGHT_BYTES`] that the other rank accesses, if there are any.
    fn exposed(&self) -> Option<*mut u8>;
}
