//! The end of a ring that writes records.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::record::{
    BULK_CREDIT_BATCH, Claimed, Corrupt, IN_BULK, NEW_LAP, Position, Record, Slot,
};
use crate::transport::shm::dirty_lines::DirtyLines;
use crate::transport::shm::layout::{BULK_BYTES, LINE, MAX_INLINE, MAX_MESSAGE, RingLayout};
use crate::transport::shm::words::Words;

// Despite unreturned credits and padding at the lap's end, the largest message fits in a drained
// ring.
const _: () = assert!(BULK_CREDIT_BATCH as usize + 2 * MAX_MESSAGE <= BULK_BYTES);

/// How many lines ahead a sender prefetches, while the peer sends nothing back.
pub(crate) const LOOKAHEAD: u64 = 12;

pub(crate) struct Sender {
    layout: RingLayout,
    head: Position,
    freed: Position,
    /// The sends left until the fence is dropped; zero once it is.
    fenced_sends: u32,
    may_drop_fence: bool,
    /// Up to this line, a record of one line is followed by lines that are free and clean.
    clean_until: u64,
    dirty: DirtyLines,
}

impl Sender {
    pub(crate) fn new<W: Words>(layout: RingLayout, may_drop_fence: bool) -> Self {
        let start = Position::default();
        Self {
            layout,
            head: start,
            freed: start,
            fenced_sends: W::STREAK,
            may_drop_fence,
            clean_until: 0,
            dirty: DirtyLines::default(),
        }
    }

    /// Finds room for a payload of `len` bytes, at most `MAX_MESSAGE`. It changes nothing shared.
    /// With `prefers_bulk`, the room is in the bulk ring however short the payload is.
    #[inline(always)]
    pub(crate) fn reserve<W: Words>(
        &mut self,
        words: &W,
        len: usize,
        prefers_bulk: bool,
    ) -> Result<Option<Slot>, Corrupt> {
        let size = if len <= MAX_INLINE && !prefers_bulk {
            len
        } else {
            let fits = self.head.bulk as usize % BULK_BYTES + len <= BULK_BYTES;
            len | IN_BULK | if fits { 0 } else { NEW_LAP }
        };
        let slot = self.head.slot::<W>(self.layout, size);
        if !self.fits::<W>(slot) {
            self.collect_credits(words)?;
            if !self.fits::<W>(slot) {
                return Ok(None);
            }
        }
        Ok(Some(slot))
    }

    /// Publishes a record whose payload is in place. Returns whether `hint_request` must be called.
    #[inline(always)]
    pub(crate) fn publish<W: Words>(&mut self, words: &W, slot: Slot, record: Record) -> bool {
        if self.lines_of(slot) > 1 {
            self.dirty.mark::<W>(self.head.line + 1, self.lines_of(slot) - 1);
        }
        if self.dirty.take::<W>(slot.next.line) {
            words.store(slot.next.descriptor::<W>(self.layout), 0, Relaxed);
        }
        let head = std::mem::replace(&mut self.head, slot.next);
        self.clean_until = 0;
        self.announce(words, head.claim::<W>(self.layout, Record { len: slot.size, ..record }))
    }

    /// The lines that a reserved record fills.
    #[inline(always)]
    pub(crate) fn lines_of(&self, slot: Slot) -> u64 {
        slot.next.line - self.head.line
    }

    /// The offset of the next record.
    #[inline(always)]
    pub(crate) fn next_line<W: Words>(&self) -> usize {
        self.head.descriptor::<W>(self.layout)
    }

    /// The offset of the line that lies `LOOKAHEAD` after the next record's start.
    #[inline(always)]
    pub(crate) fn line_ahead<W: Words>(&self) -> usize {
        Position { line: self.head.line + LOOKAHEAD, ..self.head }.descriptor::<W>(self.layout)
    }

    /// The offset of the line `ahead` lines after the next record's start, if it is free.
    #[cfg(fuzzing)]
    pub(crate) fn free_line<W: Words>(&self, ahead: u64) -> Option<usize> {
        let position = Position { line: self.head.line + ahead, ..self.head };
        (position.line - self.freed.line < W::RING_LINES as u64)
            .then(|| position.descriptor::<W>(self.layout))
    }

    /// The offsets of the free lines in a range that counts from the next record's start.
    #[inline(always)]
    pub(crate) fn free_lines<W: Words>(&self, ahead: Range<u64>) -> impl Iterator<Item = usize> {
        let end = (self.head.line + ahead.end).min(self.freed.line + W::RING_LINES as u64);
        (self.head.line + ahead.start..end)
            .map(|line| Position { line, ..self.head }.descriptor::<W>(self.layout))
    }

    /// Whether the next record can be one line, and needs nothing but `claim_line`. The `LOOKAHEAD`
    /// lines after it are then free too.
    #[inline(always)]
    pub(crate) fn has_clean_line(&self) -> bool {
        self.head.line < self.clean_until
    }

    /// Computes how many further records `claim_line` can place.
    pub(crate) fn look_ahead<W: Words>(&mut self, words: &W) {
        let head = self.head.line;
        let room =
            |freed: Position| (freed.line + W::RING_LINES as u64).saturating_sub(head + LOOKAHEAD);
        if room(self.freed) == 0 {
            // The next `reserve` that needs credits finds any corruption again.
            let _ = self.collect_credits(words);
        }
        self.clean_until = head + self.dirty.clean_from::<W>(head + 1).min(room(self.freed));
    }

    /// Takes the next line for a record that fills just that. It must be
    /// [clean](Self::has_clean_line). Write the payload, and then [announce](Self::announce) it.
    #[inline(always)]
    pub(crate) fn claim_line<W: Words>(&mut self, record: Record) -> Claimed {
        let claimed = self.head.claim::<W>(self.layout, record);
        self.head.line += 1;
        claimed
    }

    /// Shows a record to the receiver. Returns whether `hint_request` must be called.
    #[inline(always)]
    pub(crate) fn announce(&self, words: &impl Words, record: Claimed) -> bool {
        words.store_pair(record.offset, record.descriptor, record.header);
        words.light_fence();
        u64::from(self.fenced_sends) | words.load(self.layout.hint_request(), Relaxed) != 0
    }

    /// The hint bit to set for the record just published, if the receiver asks for one.
    pub(crate) fn hint_request<W: Words>(&mut self, words: &W) -> Option<u64> {
        words.fence();
        let request = words.load(self.layout.hint_request(), Relaxed).checked_sub(1);
        if request.is_some() {
            if self.fenced_sends == 0 {
                words.store(self.layout.unfenced(), 0, Release);
            }
            self.fenced_sends = W::STREAK;
        } else if self.may_drop_fence && self.fenced_sends > 0 {
            self.fenced_sends -= 1;
            if self.fenced_sends == 0 {
                words.store(self.layout.unfenced(), 1, Release);
                words.fence();
            }
        }
        request
    }

    /// Sets whether the receiver should ring the doorbell when it frees space. The caller must then
    /// fence and retry `reserve`.
    pub(crate) fn want_space(&self, words: &impl Words, wanted: bool) {
        words.store(self.layout.wants_space(), wanted.into(), Relaxed);
    }

    /// The lines sent so far.
    pub(crate) fn lines_sent(&self) -> u64 {
        self.head.line
    }

    /// The bulk bytes sent so far.
    pub(crate) fn bulk_sent(&self) -> u64 {
        self.head.bulk
    }

    /// The offsets of the free lines in a range of positions of the bulk ring.
    pub(crate) fn free_bulk_lines<W: Words>(
        &mut self,
        words: &W,
        range: Range<u64>,
    ) -> impl Iterator<Item = usize> + use<W> {
        if range.end > self.freed.bulk + BULK_BYTES as u64 {
            // The next `reserve` that needs credits finds any corruption again.
            let _ = self.collect_credits(words);
        }
        let (start, end) = (self.layout.bulk, range.end.min(self.freed.bulk + BULK_BYTES as u64));
        (range.start..end).step_by(LINE).map(move |position| start + position as usize % BULK_BYTES)
    }

    /// The offset of the bulk ring, if the receiver is done with all of it.
    pub(crate) fn drained_bulk(&mut self, words: &impl Words) -> Option<usize> {
        (self.collect_credits(words).is_ok() && self.freed.bulk == self.head.bulk)
            .then_some(self.layout.bulk)
    }

    /// The line after the record must be free too, since `publish` may zero it.
    #[inline(always)]
    fn fits<W: Words>(&self, slot: Slot) -> bool {
        slot.next.line - self.freed.line < W::RING_LINES as u64
            && slot.next.bulk - self.freed.bulk <= BULK_BYTES as u64
    }

    fn collect_credits(&mut self, words: &impl Words) -> Result<(), Corrupt> {
        let (line, bulk) = (
            words.load(self.layout.lines_freed(), Acquire),
            words.load(self.layout.bulk_freed(), Acquire),
        );
        if !(self.freed.line..=self.head.line).contains(&line)
            || !(self.freed.bulk..=self.head.bulk).contains(&bulk)
        {
            return Err(Corrupt);
        }
        self.freed = Position { line, bulk };
        Ok(())
    }
}
