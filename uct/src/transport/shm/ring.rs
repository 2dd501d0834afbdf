//! One direction of a connection: a single-producer, single-consumer ring of records.
//!
//! A record fills whole cache lines and starts with a descriptor, which the receiver polls, so a
//! short message costs one line transfer. The descriptor carries its position. The sender remembers
//! which lines held payload, and zeroes such a line before the receiver can come to poll it. So the
//! polled word is zero, or the last lap's descriptor, or a new record; anything else is corruption.
//!
//! A receiver that stops polling asks the sender to set a hint bit on the wake page instead. The
//! sender must read that request after publishing, which needs a store-load fence. A streaming
//! sender omits the fence and sets a flag, and the receiver then issues a heavy fence
//! (`membarrier`) when it stops polling.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::dirty_lines::DirtyLines;
use super::layout::{
    BULK_BYTES, LINE, MAX_INLINE, MAX_MESSAGE, MAX_ONE_LINE, RECORD_HEADER, RingLayout,
};
use super::words::Words;
use crate::memory::Cpu;

// A descriptor holds, from its low end: the stamp, the id, the size and the kind.
const ID_SHIFT: u32 = 32;
const SIZE_SHIFT: u32 = 40;
const KIND_SHIFT: u32 = 62;
/// The difference between the stamps of two neighbouring lines.
pub(super) const STAMP_STEP: u32 = 2;
/// A size is the payload's length and these flags. The first says that it lies in the bulk ring, and
/// the second that it starts that ring's next lap.
const IN_BULK: usize = (MAX_MESSAGE + 1).next_power_of_two();
const NEW_LAP: usize = 2 * IN_BULK;
/// Bulk credits are returned in batches, since each return needs a fence that waits for the
/// preceding copy.
const BULK_CREDIT_BATCH: u64 = 128 << 10;
/// The length of a lap of long payloads on Zen 5, whose level 2 cache the whole ring would fill.
/// While other cores keep the level 3 cache busy, a full lap takes up to twice as long for each byte.
const LAP_BYTES_FROM_ZEN_5: usize = 384 << 10;
// Despite unreturned credits and padding at the lap's end, the largest message fits in a drained
// ring.
const _: () = assert!(BULK_CREDIT_BATCH as usize + 2 * MAX_MESSAGE <= LAP_BYTES_FROM_ZEN_5);

/// How many lines ahead a sender prefetches, while the peer sends nothing back.
pub(super) const LOOKAHEAD: u64 = 12;

/// The peer has written an invalid descriptor or credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Corrupt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Message = 0,
    /// The header is the value of a put with immediate.
    Immediate = 1,
    /// A message whose payload lies in the sender's pool. The record carries only its offset and
    /// length.
    Pooled = 2,
}

impl Kind {
    /// The kind with this code, unless that is a message's.
    #[cold]
    fn of_rare(code: u64) -> Result<Self, Corrupt> {
        [Self::Immediate, Self::Pooled].into_iter().find(|&kind| kind as u64 == code).ok_or(Corrupt)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Record {
    pub(super) kind: Kind,
    pub(super) id: u8,
    pub(super) header: u64,
    pub(super) len: usize,
}

impl Record {
    /// The descriptor of this record, if it starts at `line`.
    #[inline(always)]
    pub(super) fn descriptor(self, line: u64) -> u64 {
        (self.kind as u64) << KIND_SHIFT
            | (self.len as u64) << SIZE_SHIFT
            | u64::from(self.id) << ID_SHIFT
            | u64::from(stamp(line))
    }
}

/// What marks the descriptor of a record that starts at `line`. It is odd, so never zero.
#[inline(always)]
fn stamp(line: u64) -> u32 {
    (line as u32).wrapping_mul(STAMP_STEP) + 1
}

/// A position in both rings, in lines and in bulk bytes. Sender and receiver advance by the same
/// rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Position {
    line: u64,
    bulk: u64,
}

/// The place of one record.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    /// The offset of the payload in the segment.
    pub(super) payload: usize,
    len: usize,
    /// The length as the descriptor has it.
    size: usize,
    next: Position,
}

/// The first two words of a record that the receiver cannot see yet, and their offset.
pub(super) struct Claimed {
    pub(super) offset: usize,
    descriptor: u64,
    header: u64,
}

impl Position {
    #[inline(always)]
    fn claim<W: Words>(self, layout: RingLayout, record: Record) -> Claimed {
        let (offset, descriptor) = (self.descriptor::<W>(layout), record.descriptor(self.line));
        Claimed { offset, descriptor, header: record.header }
    }

    #[inline(always)]
    fn descriptor<W: Words>(self, layout: RingLayout) -> usize {
        layout.ring + self.line as usize % W::RING_LINES * LINE
    }

    #[inline(always)]
    fn slot<W: Words>(self, layout: RingLayout, size: usize) -> Slot {
        if size <= MAX_INLINE {
            let payload = self.descriptor::<W>(layout) + RECORD_HEADER;
            let line = self.line + (RECORD_HEADER + size).div_ceil(LINE) as u64;
            return Slot { payload, len: size, size, next: Self { line, ..self } };
        }
        let (len, lap_end) = (size % IN_BULK, self.bulk | (BULK_BYTES as u64 - 1));
        let start = if size & NEW_LAP == 0 { self.bulk } else { lap_end + 1 };
        let next = Self { line: self.line + 1, bulk: start + len.next_multiple_of(LINE) as u64 };
        Slot { payload: layout.bulk + start as usize % BULK_BYTES, len, size, next }
    }
}

impl Slot {
    #[inline(always)]
    pub(super) fn is_in_bulk(self) -> bool {
        self.size > MAX_INLINE
    }
}

pub(super) struct Sender {
    layout: RingLayout,
    head: Position,
    freed: Position,
    /// The sends left until the fence is dropped; zero once it is.
    fenced_sends: u32,
    may_drop_fence: bool,
    /// Up to this line, a record of one line is followed by lines that are free and clean.
    clean_until: u64,
    dirty: DirtyLines,
    /// How much of the bulk ring long payloads use.
    lap_bytes: usize,
}

impl Sender {
    pub(super) fn new<W: Words>(layout: RingLayout, may_drop_fence: bool) -> Self {
        let start = Position::default();
        Self {
            layout,
            head: start,
            freed: start,
            fenced_sends: W::STREAK,
            may_drop_fence,
            clean_until: 0,
            dirty: DirtyLines::default(),
            lap_bytes: BULK_BYTES,
        }
    }

    /// Uses only as much of the bulk ring as is best on `cpu`.
    pub(super) fn tuned_for(self, cpu: Cpu) -> Self {
        Self {
            lap_bytes: if cpu == Cpu::AmdFromZen5 { LAP_BYTES_FROM_ZEN_5 } else { BULK_BYTES },
            ..self
        }
    }

    /// Finds room for a payload of `len` bytes, at most `MAX_MESSAGE`. It changes nothing shared.
    /// With `prefers_bulk`, the room is in the bulk ring however short the payload is.
    #[inline(always)]
    pub(super) fn reserve<W: Words>(
        &mut self,
        words: &W,
        len: usize,
        prefers_bulk: bool,
    ) -> Result<Option<Slot>, Corrupt> {
        let size = if len <= MAX_INLINE && !prefers_bulk {
            len
        } else {
            // Between cores that share no cache, short payloads are faster in the whole ring.
            let lap_bytes = if len > MAX_INLINE { self.lap_bytes } else { BULK_BYTES };
            let fits = self.head.bulk as usize % BULK_BYTES + len <= lap_bytes;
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
    pub(super) fn publish<W: Words>(&mut self, words: &W, slot: Slot, record: Record) -> bool {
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
    pub(super) fn lines_of(&self, slot: Slot) -> u64 {
        slot.next.line - self.head.line
    }

    /// The offset of the next record.
    #[inline(always)]
    pub(super) fn next_line<W: Words>(&self) -> usize {
        self.head.descriptor::<W>(self.layout)
    }

    /// The offset of the line that lies `LOOKAHEAD` after the next record's start.
    #[inline(always)]
    pub(super) fn line_ahead<W: Words>(&self) -> usize {
        Position { line: self.head.line + LOOKAHEAD, ..self.head }.descriptor::<W>(self.layout)
    }

    /// The offset of the line `ahead` lines after the next record's start, if it is free.
    #[cfg(fuzzing)]
    pub(super) fn free_line<W: Words>(&self, ahead: u64) -> Option<usize> {
        let position = Position { line: self.head.line + ahead, ..self.head };
        (position.line - self.freed.line < W::RING_LINES as u64)
            .then(|| position.descriptor::<W>(self.layout))
    }

    /// The offsets of the free lines in a range that counts from the next record's start.
    #[inline(always)]
    pub(super) fn free_lines<W: Words>(&self, ahead: Range<u64>) -> impl Iterator<Item = usize> {
        let end = (self.head.line + ahead.end).min(self.freed.line + W::RING_LINES as u64);
        (self.head.line + ahead.start..end)
            .map(|line| Position { line, ..self.head }.descriptor::<W>(self.layout))
    }

    /// Whether the next record can be one line, and needs nothing but `claim_line`. The `LOOKAHEAD`
    /// lines after it are then free too.
    #[inline(always)]
    pub(super) fn has_clean_line(&self) -> bool {
        self.head.line < self.clean_until
    }

    /// Computes how many further records `claim_line` can place.
    pub(super) fn look_ahead<W: Words>(&mut self, words: &W) {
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
    pub(super) fn claim_line<W: Words>(&mut self, record: Record) -> Claimed {
        let claimed = self.head.claim::<W>(self.layout, record);
        self.head.line += 1;
        claimed
    }

    /// Shows a record to the receiver. Returns whether `hint_request` must be called.
    #[inline(always)]
    pub(super) fn announce(&self, words: &impl Words, record: Claimed) -> bool {
        words.store_pair(record.offset, record.descriptor, record.header);
        words.light_fence();
        u64::from(self.fenced_sends) | words.load(self.layout.hint_request(), Relaxed) != 0
    }

    /// The hint bit to set for the record just published, if the receiver asks for one.
    pub(super) fn hint_request<W: Words>(&mut self, words: &W) -> Option<u64> {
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
    pub(super) fn want_space(&self, words: &impl Words, wanted: bool) {
        words.store(self.layout.wants_space(), wanted.into(), Relaxed);
    }

    /// The lines sent so far.
    pub(super) fn lines_sent(&self) -> u64 {
        self.head.line
    }

    /// The bulk bytes sent so far.
    pub(super) fn bulk_sent(&self) -> u64 {
        self.head.bulk
    }

    /// The offsets of the free lines in a range of positions of the bulk ring.
    pub(super) fn free_bulk_lines<W: Words>(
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
    pub(super) fn drained_bulk(&mut self, words: &impl Words) -> Option<usize> {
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

pub(super) struct Receiver {
    layout: RingLayout,
    tail: Position,
    credited: Position,
    /// The line at which enough has been consumed to return credits.
    credits_due: u64,
}

impl Receiver {
    pub(super) fn new<W: Words>(layout: RingLayout) -> Self {
        Self {
            layout,
            tail: Position::default(),
            credited: Position::default(),
            credits_due: W::RING_LINES as u64 / 4,
        }
    }

    /// The offset of the next descriptor, and the stamp that it will have.
    #[inline(always)]
    pub(super) fn next_descriptor<W: Words>(&self) -> (usize, u32) {
        (self.tail.descriptor::<W>(self.layout), stamp(self.tail.line))
    }

    /// The lines taken so far.
    pub(super) fn lines_taken(&self) -> u64 {
        self.tail.line
    }

    /// Whether `take` would find a record, or corruption.
    pub(super) fn has_data<W: Words>(&self, words: &W) -> bool {
        self.is_new::<W>(words.load(self.next_descriptor::<W>().0, Acquire))
    }

    /// Whether the polled word is new, and yet lacks the stamp for which a poller waits.
    pub(super) fn is_corrupt<W: Words>(&self, words: &W) -> bool {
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
    pub(super) fn take_line<W: Words>(&mut self, descriptor: u64) -> Option<(u8, usize)> {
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
    pub(super) fn take<W: Words>(&mut self, words: &W) -> Result<Option<(Record, usize)>, Corrupt> {
        let (at, stamp) = self.next_descriptor::<W>();
        let (descriptor, header) = words.load_pair(at);
        if descriptor as u32 != stamp {
            return if self.is_new::<W>(descriptor) { Err(Corrupt) } else { Ok(None) };
        }
        let size = (descriptor % (1 << KIND_SHIFT) >> SIZE_SHIFT) as usize;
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
    pub(super) fn make_credits_due(&mut self) {
        self.credits_due = 0;
    }

    #[inline(always)]
    pub(super) fn owes_credits(&self) -> bool {
        self.tail.line >= self.credits_due
    }

    /// The offsets of the ring's lines that are taken and not yet freed. They may be set to zero.
    pub(super) fn taken_lines<W: Words>(&self) -> impl Iterator<Item = usize> {
        (self.credited.line..self.tail.line)
            .map(|line| Position { line, ..self.tail }.descriptor::<W>(self.layout))
    }

    /// The same for the bulk ring.
    pub(super) fn taken_bulk_lines(&self) -> impl Iterator<Item = usize> {
        (self.credited.bulk / LINE as u64..self.tail.bulk / LINE as u64)
            .map(|line| self.layout.bulk + line as usize * LINE % BULK_BYTES)
    }

    /// Frees all that has been taken. Returns whether the sender waits for that.
    pub(super) fn return_credits<W: Words>(&mut self, words: &W) -> bool {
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
    pub(super) fn stop_polling(&self, words: &impl Words, hint_bit: usize) -> bool {
        words.store(self.layout.hint_request(), hint_bit as u64 + 1, Relaxed);
        words.fence();
        words.load(self.layout.unfenced(), Acquire) != 0
    }

    pub(super) fn resume_polling(&self, words: &impl Words) {
        words.store(self.layout.hint_request(), 0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use rucx_testkit::pattern;

    use super::super::layout::{RING_LINES, Rings, SEGMENT_BYTES};
    use super::super::line_clear::LineClearer;
    use super::*;
    use crate::SpanMut;
    use crate::memory::Segment;

    const LAYOUT: RingLayout = RingLayout::new(true);
    const MESSAGE: Record = Record { kind: Kind::Message, id: 1, header: 2, len: 0 };

    fn ring() -> (Rings, Sender, Receiver) {
        (
            Rings::new(Segment::private(SEGMENT_BYTES).unwrap()),
            Sender::new::<Rings>(LAYOUT, true),
            Receiver::new::<Rings>(LAYOUT),
        )
    }

    fn send(segment: &Rings, sender: &mut Sender, payload: &[u8]) -> bool {
        let prefers_bulk = payload.len() % 7 == 3;
        let reserved = sender.reserve(segment, payload.len(), prefers_bulk).unwrap();
        let Some(slot) = reserved else { return false };
        assert_eq!(slot.is_in_bulk(), prefers_bulk || payload.len() > MAX_INLINE);
        segment
            .bytes()
            .slice(slot.payload, payload.len())
            .unwrap()
            .copy_from(payload.into())
            .unwrap();
        sender.publish(segment, slot, Record { len: payload.len(), ..MESSAGE });
        true
    }

    fn receive(segment: &Rings, receiver: &mut Receiver) -> Option<Vec<u8>> {
        if receiver.owes_credits() {
            // On every other lap, so that both cleared and stale lines are met.
            if (receiver.tail.line / RING_LINES as u64) % 2 == 1 {
                LineClearer::new(Cpu::AmdBeforeZen5).clear(receiver, segment);
            }
            receiver.return_credits(segment);
        }
        let (record, at) = receiver.take(segment).unwrap()?;
        let mut payload = vec![0; record.len];
        SpanMut::from(&mut payload)
            .copy_from(segment.bytes().as_span().slice(at, record.len).unwrap())
            .unwrap();
        Some(payload)
    }

    #[test]
    fn a_mix_of_sizes_arrives_whole_and_an_empty_ring_takes_any_size() {
        [Cpu::Other, Cpu::AmdFromZen5].into_iter().for_each(send_a_mix_of_sizes);
    }

    #[test]
    fn a_short_lap_leaves_the_rest_of_the_bulk_ring_untouched() {
        let (segment, sender, mut receiver) = ring();
        let (mut sender, mut farthest) = (sender.tuned_for(Cpu::AmdFromZen5), 0);
        for len in [MAX_MESSAGE, 3, 5000].repeat(50) {
            assert!(send(&segment, &mut sender, &vec![1; len]));
            let (record, at) = receiver.take(&segment).unwrap().unwrap();
            farthest = farthest.max(at + record.len - LAYOUT.bulk);
            receiver.return_credits(&segment);
        }
        assert!(
            (LAP_BYTES_FROM_ZEN_5 - MAX_MESSAGE..=LAP_BYTES_FROM_ZEN_5 + LINE).contains(&farthest)
        );
    }

    fn send_a_mix_of_sizes(cpu: Cpu) {
        let (segment, sender, mut receiver) = ring();
        let mut sender = sender.tuned_for(cpu);
        let (mut expected, mut state) = (VecDeque::new(), 1u64);
        for step in 0..6000 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let most = [48, 48, 200, MAX_INLINE, MAX_INLINE + 64, 4 * MAX_INLINE]
                [(state >> 60) as usize % 6];
            let len =
                if step % 97 == 0 { MAX_MESSAGE } else { (state >> 20) as usize % (most + 1) };
            let payload = pattern::bytes(step, len);
            while !send(&segment, &mut sender, &payload) {
                assert_eq!(
                    receive(&segment, &mut receiver),
                    Some(expected.pop_front().expect("an empty ring is full"))
                );
            }
            expected.push_back(payload);
            while state >> 33 & 63 == 0 && !expected.is_empty() {
                assert_eq!(receive(&segment, &mut receiver), expected.pop_front());
            }
            assert_eq!(receiver.has_data(&segment), !expected.is_empty());
        }
    }

    #[test]
    fn payload_that_looks_like_the_next_laps_descriptor_is_not_taken_for_one() {
        let (segment, mut sender, mut receiver) = ring();
        let forged = MESSAGE.descriptor(RING_LINES as u64 + 1).to_ne_bytes();
        assert!(send(&segment, &mut sender, &forged.repeat(MAX_INLINE / 8)));
        assert!(receive(&segment, &mut receiver).is_some());
        for _ in 0..2 * RING_LINES {
            assert!(send(&segment, &mut sender, b"real"));
            assert_eq!(receive(&segment, &mut receiver).unwrap(), b"real");
            assert_eq!(receive(&segment, &mut receiver), None);
        }
    }

    #[test]
    fn lines_are_cleared_for_streams_of_short_payloads_only() {
        for (len, is_exchange, is_wiped) in
            [(8, false, true), (8, true, false), (4096, true, true), (64 << 10, false, false)]
        {
            let (segment, mut sender, mut receiver) = ring();
            let (mut line_clearer, mut payload) = (LineClearer::new(Cpu::AmdBeforeZen5), 0);
            for _ in 0..4 {
                assert!(send(&segment, &mut sender, &vec![1; len]));
                payload = receiver.take(&segment).unwrap().unwrap().1;
                if is_exchange {
                    line_clearer.count_reply();
                }
            }
            line_clearer.clear(&receiver, &segment);
            let line = (*segment).word(payload / LINE * LINE).load(Relaxed);
            assert_eq!(line == 0, is_wiped, "{len} bytes");
        }
    }

    #[test]
    fn a_descriptor_or_a_credit_that_no_peer_would_write_is_corruption() {
        let sizes = [MAX_INLINE + 1, IN_BULK + MAX_MESSAGE + 1, NEW_LAP, 2 * NEW_LAP + IN_BULK];
        let wrong_sizes = sizes.map(|len| Record { len, ..MESSAGE }.descriptor(0));
        let unknown_kind = MESSAGE.descriptor(0) | 3 << KIND_SHIFT;
        for descriptor in
            [2, 1 << SIZE_SHIFT, MESSAGE.descriptor(1), unknown_kind].into_iter().chain(wrong_sizes)
        {
            let (segment, _, mut receiver) = ring();
            segment.store(LAYOUT.ring, descriptor, Relaxed);
            assert_eq!(receiver.take(&segment), Err(Corrupt), "{descriptor:#x}");
            assert_eq!(receiver.is_corrupt(&segment), descriptor as u32 != stamp(0));
        }
        let (segment, _, mut receiver) = ring();
        receiver.tail.bulk = (BULK_BYTES - LINE) as u64;
        let past_the_end = Record { len: IN_BULK + LINE + 1, ..MESSAGE };
        segment.store(LAYOUT.ring, past_the_end.descriptor(0), Relaxed);
        assert_eq!(receiver.take(&segment), Err(Corrupt));
        let (segment, mut sender, _) = ring();
        while send(&segment, &mut sender, b"") {}
        segment.store(LAYOUT.lines_freed(), RING_LINES as u64, Relaxed);
        assert_eq!(sender.reserve(&segment, 0, false).unwrap_err(), Corrupt);
    }
}
