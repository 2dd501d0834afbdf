//! The shared memory in which a rank publishes its signatures and its progress to its neighbours.
//!
//! Only its owner writes to a control block. What a neighbour reads there may be anything, so it is only
//! ever compared, copied, or parsed from a copy.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rucx_ucp::{RegionSlice, Span};
use rucx_ucs::{Error, Result, Status};

use crate::call::Header;
use crate::memory::{Words, WritableSpan};

/// The most bytes that travel with a signature exchange.
pub(crate) const MAX_PAYLOAD: usize = 4 << 10;

// Words that change at different times are 128 bytes apart, since prefetchers fetch lines in pairs.
/// The steps of large collectives that the owner has taken.
const STEPS: usize = 0;
/// The collectives that the owner has finished.
const FINISHED: usize = 128;
/// Not zero once the owner has failed, and its buffers mean nothing.
const ABANDONED: usize = 256;
/// Not zero while the owner sleeps, or is about to.
const SLEEPING: usize = ABANDONED + 8;
const KEY_SLOTS: usize = 1024;
const KEY_SLOT_LEN: usize = 1024;
/// Two cells, used in turn: the number of a signature exchange, its header, and its payload.
const CELLS: usize = 4096;
const CELL_LEN: usize = 128 + MAX_PAYLOAD;
/// A payload that fits behind the header shares its cache line.
const INLINE: usize = 24;

/// The remote keys that a rank publishes for its neighbours.
#[derive(Clone, Copy)]
pub(crate) enum KeySlot {
    Staging,
    Input,
    Output,
}

#[derive(Clone)]
pub(crate) struct ControlBlock(Words<{ ControlBlock::LEN }>);

/// A rank of this host, this one included.
#[derive(Clone)]
pub(crate) struct Neighbour {
    pub(crate) rank: usize,
    pub(crate) control: ControlBlock,
    pub(crate) is_same_user: bool,
}

impl ControlBlock {
    pub(crate) const LEN: usize = (CELLS + 2 * CELL_LEN).next_multiple_of(4096);

    pub(crate) fn new(memory: RegionSlice) -> Result<Self> {
        Words::new(&memory).map(Self)
    }

    /// Publishes exchange `number`. Every neighbour must have published the one before.
    #[inline(always)]
    pub(crate) fn publish(&self, number: u64, header: Header, payload: Span<'_>) {
        let cell = Self::cell(number);
        self.payload_sink(number, payload.len()).write(payload);
        self.word(cell + 8).store(header[0], Relaxed);
        self.word(cell + 16).store(header[1], Relaxed);
        self.word(cell).store(number, Release);
    }

    /// Takes the cache line of exchange `number` back from the neighbours ahead of time, which halves
    /// the transfers between cores that it waits for. They must all have published the one before.
    #[inline]
    pub(crate) fn prepare(&self, number: u64) {
        self.0.prefetch_for_write(Self::cell(number));
    }

    #[inline]
    pub(crate) fn has_published(&self, number: u64) -> bool {
        self.word(Self::cell(number)).load(Acquire) == number
    }

    #[inline]
    pub(crate) fn header(&self, number: u64) -> Header {
        let cell = Self::cell(number);
        [self.word(cell + 8).load(Relaxed), self.word(cell + 16).load(Relaxed)]
    }

    /// The payload of exchange `number`, which is `len` bytes long.
    #[inline(always)]
    pub(crate) fn payload(&self, number: u64, len: usize) -> Span<'_> {
        self.payload_sink(number, len).span()
    }

    #[inline]
    pub(crate) fn set_steps(&self, steps: u64) {
        self.word(STEPS).store(steps, Release);
    }

    #[inline]
    pub(crate) fn steps(&self) -> u64 {
        self.word(STEPS).load(Acquire)
    }

    #[inline]
    pub(crate) fn set_finished(&self, collectives: u64) {
        self.word(FINISHED).store(collectives, Release);
    }

    pub(crate) fn finished(&self) -> u64 {
        self.word(FINISHED).load(Acquire)
    }

    /// Call this before the last poll of the neighbours' control blocks that precedes a sleep.
    pub(crate) fn announce_sleep(&self) {
        self.word(SLEEPING).store(1, Relaxed);
        fence(SeqCst);
    }

    pub(crate) fn end_sleep(&self) {
        self.word(SLEEPING).store(0, Relaxed);
    }

    /// Whether the owner must be woken. Ask after a store that it waits for, and a full fence.
    #[inline]
    pub(crate) fn is_sleeping(&self) -> bool {
        self.word(SLEEPING).load(Acquire) != 0
    }

    /// Call this before handing buffers back that a neighbour may be reading.
    pub(crate) fn abandon(&self) {
        self.word(ABANDONED).store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the owner has freed the control block. Ask after reading from it.
    #[inline]
    pub(crate) fn is_gone(&self) -> bool {
        self.0.memory().is_revoked()
    }

    /// Whether the owner has taken its buffers back. Ask after reading from them.
    pub(crate) fn is_abandoned(&self) -> bool {
        fence(Acquire);
        self.word(ABANDONED).load(Acquire) != 0 || self.is_gone()
    }

    /// Neighbours see the key with the next signature exchange.
    pub(crate) fn write_key(&self, slot: KeySlot, bytes: &[u8]) -> Result<()> {
        let start = KEY_SLOTS + slot as usize * KEY_SLOT_LEN;
        self.0.memory().slice(start, KEY_SLOT_LEN)?.write(8, bytes)?;
        self.word(start).store(bytes.len() as u64, Relaxed);
        Ok(())
    }

    pub(crate) fn read_key(&self, slot: KeySlot) -> Result<Vec<u8>> {
        let start = KEY_SLOTS + slot as usize * KEY_SLOT_LEN;
        let len = self.word(start).load(Relaxed);
        if len > KEY_SLOT_LEN as u64 - 8 {
            return Err(Error::new(Status::InvalidAddr, "its shared memory is corrupt"));
        }
        let mut bytes = vec![0; len as usize];
        self.0.memory().read(start + 8, &mut bytes)?;
        Ok(bytes)
    }

    #[inline]
    fn cell(number: u64) -> usize {
        CELLS + number as usize % 2 * CELL_LEN
    }

    #[inline(always)]
    fn payload_sink(&self, number: u64, len: usize) -> WritableSpan<'_> {
        let start = Self::cell(number) + if len <= 64 - INLINE { INLINE } else { 64 };
        self.0.bytes(start, len)
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        self.0.at(offset)
    }
}
