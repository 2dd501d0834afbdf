//! The end of a ring that takes records, and checks them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::record::{
    BULK_CREDIT_BATCH, Corrupt, ID_SHIFT, IN_BULK, KIND_SHIFT, Kind, NEW_LAP, Position, Record,
    SIZE_SHIFT, stamp,
};
use crate::transport::shm::layout::{BULK_BYTES, LINE, MAX_MESSAGE, MAX_ONE_LINE, RingLayout};
use crate::transport::shm::words::Words;

pub(crate) struct Receiver {
    layout: RingLayout,
    pub(super) tail: Position,
    credited: Position,
    /// The line at which enough has been consumed to return credits.
    credits_due: u64,
}

impl Receiver {
    pub(crate) fn new<W: Words>(layout: RingLayout) -> Self {
        Self {
            layout,
            tail: Position::default(),
            credited: Position::default(),
            credits_due: W::RING_LINES as u64 / 4,
        }
    }

    /// The offset of the next descriptor, and the stamp that it will have.
    #[inline(always)]
    pub(crate) fn next_descriptor<W: Words>(&self) -> (usize, u32) {
        (self.tail.descriptor::<W>(self.layout), stamp(self.tail.line))
    }

    /// The lines taken so far.
    pub(crate) fn lines_taken(&self) -> u64 {
        self.tail.line
    }

    /// Whether `take` would find a record, or corruption.
    pub(crate) fn has_data<W: Words>(&self, words: &W) -> bool {
        self.is_new::<W>(words.load(self.next_descriptor::<W>().0, Acquire))
    }

    /// Whether the polled word is new, and yet lacks the stamp for which a poller waits.
    pub(crate) fn is_corrupt<W: Words>(&self, words: &W) -> bool {
        let (at, stamp) = self.next_descriptor::<W>();
        let descriptor = words.load(at, Relaxed);
        descriptor as u32 != stamp && self.is_new::<W>(descriptor)
    }

    /// Whether the polled word is neither zero nor the descriptor of the last lap.
    fn is_new<W: Words>(&self, descriptor: u64) -> bool {
        let last_lap = stamp(self.tail.line.wrapping_sub(W::RING_LINES as u64));
        descriptor as u32 != last_lap && descriptor != 0
    }

    /// As [`take`](Self::take), given a descriptor with the right stamp: the id and the length of a
    /// message of one line. The next record then starts on the following line. It takes nothing at
    /// the ring's end, or while credits are due.
    #[inline(always)]
    pub(crate) fn take_line<W: Words>(&mut self, descriptor: u64) -> Option<(u8, usize)> {
        // Any other kind makes this huge.
        let (len, next) = ((descriptor >> SIZE_SHIFT) as usize, self.tail.line + 1);
        if len > MAX_ONE_LINE
            || next > self.credits_due
            || (next as usize).is_multiple_of(W::RING_LINES)
        {
            return None;
        }
        self.tail.line = next;
        Some(((descriptor >> ID_SHIFT) as u8, len))
    }

    /// The next record and the offset of its payload, which stays valid until credits are returned.
    #[inline(always)]
    pub(crate) fn take<W: Words>(&mut self, words: &W) -> Result<Option<(Record, usize)>, Corrupt> {
        let (at, stamp) = self.next_descriptor::<W>();
        let (descriptor, header) = words.load_pair(at);
        if descriptor as u32 != stamp {
            return if self.is_new::<W>(descriptor) { Err(Corrupt) } else { Ok(None) };
        }
        let size = ((descriptor % (1 << KIND_SHIFT)) >> SIZE_SHIFT) as usize;
        let kind = match descriptor >> KIND_SHIFT {
            0 => Kind::Message,
            other => Kind::of_rare(other)?,
        };
        let slot = self.tail.slot::<W>(self.layout, size);
        let is_within_bulk = size & !NEW_LAP <= IN_BULK + MAX_MESSAGE
            && size & IN_BULK != 0
            && slot.payload + slot.len <= self.layout.bulk + BULK_BYTES;
        if slot.is_in_bulk() && !is_within_bulk {
            return Err(Corrupt);
        }
        self.tail = slot.next;
        if self.tail.bulk - self.credited.bulk >= BULK_CREDIT_BATCH {
            self.credits_due = 0;
        }
        let id = (descriptor >> ID_SHIFT) as u8;
        Ok(Some((Record { kind, id, header, len: slot.len }, slot.payload)))
    }

    /// Makes credits due now, however few records have been consumed.
    pub(crate) fn make_credits_due(&mut self) {
        self.credits_due = 0;
    }

    #[inline(always)]
    pub(crate) fn owes_credits(&self) -> bool {
        self.tail.line >= self.credits_due
    }

    /// The offsets of the ring's lines that are taken and not yet freed. They may be set to zero.
    pub(crate) fn taken_lines<W: Words>(&self) -> impl Iterator<Item = usize> {
        (self.credited.line..self.tail.line)
            .map(|line| Position { line, ..self.tail }.descriptor::<W>(self.layout))
    }

    /// The same for the bulk ring.
    pub(crate) fn taken_bulk_lines(&self) -> impl Iterator<Item = usize> {
        (self.credited.bulk / LINE as u64..self.tail.bulk / LINE as u64)
            .map(|line| self.layout.bulk + line as usize * LINE % BULK_BYTES)
    }

    /// Frees all that has been taken. Returns whether the sender waits for that.
    pub(crate) fn return_credits<W: Words>(&mut self, words: &W) -> bool {
        if self.credited == self.tail {
            return false;
        }
        self.credited = self.tail;
        self.credits_due = self.tail.line + W::RING_LINES as u64 / 4;
        words.store(self.layout.bulk_freed(), self.tail.bulk, Release);
        words.store(self.layout.lines_freed(), self.tail.line, Release);
        words.fence();
        words.load(self.layout.wants_space(), Relaxed) != 0
    }

    /// Asks the sender to set `hint_bit` from now on. Returns whether a heavy fence must follow.
    /// After that, the sender sets the bit for any record that `has_data` does not see.
    pub(crate) fn stop_polling(&self, words: &impl Words, hint_bit: usize) -> bool {
        words.store(self.layout.hint_request(), hint_bit as u64 + 1, Relaxed);
        words.fence();
        words.load(self.layout.unfenced(), Acquire) != 0
    }

    pub(crate) fn resume_polling(&self, words: &impl Words) {
        words.store(self.layout.hint_request(), 0, Relaxed);
    }
}
