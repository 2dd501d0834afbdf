//! One direction of a connection: a single-producer, single-consumer ring of records.
//!
//! A record fills whole cache lines and starts with a descriptor, which the receiver polls, so a
//! short message costs one line transfer. The descriptor carries the lap. The sender remembers
//! which lines held payload, and zeroes such a line before the receiver can come to poll it. So the
//! polled word is zero, or the last lap's descriptor, or a new record; anything else is corruption.
//!
//! A receiver that stops polling asks the sender to set a hint instead. The sender must look at that
//! request after publishing, which needs a store-load fence. One that streams drops the fence and
//! says so, and the receiver then pays with a heavy fence when it stops polling.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{BULK_BYTES, LINE, Lane, MAX_INLINE, MAX_MESSAGE, RECORD_HEADER, RING_LINES};
use super::words::Words;

const LEN_SHIFT: u32 = 16;
const LAP_SHIFT: u32 = 40;
const FIELD_MASK: u64 = (1 << 24) - 1;
/// Set in every lap stamp, so that none is zero.
const STAMPED: u64 = 1 << 23;
const BULK_CREDIT_BATCH: u64 = 32 << 10;

/// The peer has written something that no sender or receiver would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Corrupt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Message = 1,
    /// The header is the value of a put with immediate.
    Immediate = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Record {
    pub(super) kind: Kind,
    pub(super) id: u8,
    pub(super) header: u64,
    pub(super) len: usize,
}

/// How far a side has come, in lines and in bulk bytes. Both sides advance by the same rule.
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
    next: Position,
}

impl Position {
    #[inline(always)]
    fn descriptor<W: Words>(self, lane: Lane) -> usize {
        lane.ring + self.line as usize % W::RING_LINES * LINE
    }

    #[inline(always)]
    fn stamp<W: Words>(line: u64) -> u64 {
        (line / W::RING_LINES as u64) & FIELD_MASK | STAMPED
    }

    #[inline(always)]
    fn slot<W: Words>(self, lane: Lane, len: usize) -> Slot {
        if len <= MAX_INLINE {
            let line = self.line + (RECORD_HEADER + len).div_ceil(LINE) as u64;
            return Slot {
                payload: self.descriptor::<W>(lane) + RECORD_HEADER,
                next: Self { line, ..self },
            };
        }
        let fits = self.bulk as usize % BULK_BYTES + len <= BULK_BYTES;
        let start = if fits { self.bulk } else { self.bulk.next_multiple_of(BULK_BYTES as u64) };
        let next = Self { line: self.line + 1, bulk: start + len.next_multiple_of(LINE) as u64 };
        Slot { payload: lane.bulk + start as usize % BULK_BYTES, next }
    }
}

pub(super) struct Sender {
    lane: Lane,
    head: Position,
    freed: Position,
    /// The sends left until the fence is dropped; zero once it is.
    fenced_sends: u32,
    may_drop_fence: bool,
    /// The lines whose first word is not a descriptor of the last lap.
    dirty: [bool; RING_LINES],
}

impl Sender {
    pub(super) fn new<W: Words>(lane: Lane, may_drop_fence: bool) -> Self {
        let start = Position::default();
        Self {
            lane,
            head: start,
            freed: start,
            fenced_sends: W::STREAK,
            may_drop_fence,
            dirty: [false; RING_LINES],
        }
    }

    /// Finds room for a payload of `len` bytes, at most `MAX_MESSAGE`. It changes nothing shared.
    #[inline(always)]
    pub(super) fn reserve<W: Words>(
        &mut self,
        words: &W,
        len: usize,
    ) -> Result<Option<Slot>, Corrupt> {
        let slot = self.head.slot::<W>(self.lane, len);
        if !self.fits::<W>(slot) {
            self.collect_credits(words)?;
            if !self.fits::<W>(slot) {
                return Ok(None);
            }
        }
        Ok(Some(slot))
    }

    /// Publishes a record whose payload is in place. Returns the hint bit to set, if one is asked for.
    #[inline(always)]
    pub(super) fn publish<W: Words>(
        &mut self,
        words: &W,
        slot: Slot,
        record: Record,
    ) -> Option<u64> {
        let index = |line: u64| line as usize % W::RING_LINES;
        for line in self.head.line + 1..slot.next.line {
            self.dirty[index(line)] = true;
        }
        if self.dirty[index(slot.next.line)] {
            self.dirty[index(slot.next.line)] = false;
            words.store(slot.next.descriptor::<W>(self.lane), 0, Relaxed);
        }
        let at = self.head.descriptor::<W>(self.lane);
        let descriptor = Position::stamp::<W>(self.head.line) << LAP_SHIFT
            | (record.len as u64) << LEN_SHIFT
            | u64::from(record.id) << 8
            | record.kind as u64;
        words.store(at + 8, record.header, Relaxed);
        words.store(at, descriptor, Release);
        self.head = slot.next;

        words.light_fence();
        if self.fenced_sends == 0 && words.load(self.lane.hint_request(), Relaxed) == 0 {
            return None;
        }
        self.after_fence(words)
    }

    fn after_fence<W: Words>(&mut self, words: &W) -> Option<u64> {
        words.fence();
        let request = words.load(self.lane.hint_request(), Relaxed).checked_sub(1);
        if request.is_some() {
            if self.fenced_sends == 0 {
                words.store(self.lane.unfenced(), 0, Release);
            }
            self.fenced_sends = W::STREAK;
        } else if self.may_drop_fence && self.fenced_sends > 0 {
            self.fenced_sends -= 1;
            if self.fenced_sends == 0 {
                words.store(self.lane.unfenced(), 1, Release);
                words.fence();
            }
        }
        request
    }

    /// Says whether the receiver should ring when it frees space. Fence, then try `reserve` again.
    pub(super) fn want_space(&self, words: &impl Words, wanted: bool) {
        words.store(self.lane.wants_space(), wanted.into(), Relaxed);
    }

    /// The bulk bytes sent so far.
    pub(super) fn bulk_sent(&self) -> u64 {
        self.head.bulk
    }

    /// The offset of the bulk ring, if the receiver is done with all of it.
    pub(super) fn drained_bulk(&mut self, words: &impl Words) -> Option<usize> {
        (self.collect_credits(words).is_ok() && self.freed.bulk == self.head.bulk)
            .then_some(self.lane.bulk)
    }

    /// The line after the record must be free too, since `publish` may zero it.
    #[inline(always)]
    fn fits<W: Words>(&self, slot: Slot) -> bool {
        slot.next.line - self.freed.line < W::RING_LINES as u64
            && slot.next.bulk - self.freed.bulk <= BULK_BYTES as u64
    }

    fn collect_credits(&mut self, words: &impl Words) -> Result<(), Corrupt> {
        let (line, bulk) = (
            words.load(self.lane.lines_freed(), Acquire),
            words.load(self.lane.bulk_freed(), Acquire),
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
    lane: Lane,
    tail: Position,
    credited: Position,
}

impl Receiver {
    pub(super) fn new(lane: Lane) -> Self {
        Self { lane, tail: Position::default(), credited: Position::default() }
    }

    /// Whether `take` would find a record, or corruption.
    #[inline(always)]
    pub(super) fn has_news(&self, words: &impl Words) -> bool {
        self.poll(words).is_some()
    }

    #[inline(always)]
    fn poll<W: Words>(&self, words: &W) -> Option<u64> {
        let descriptor = words.load(self.tail.descriptor::<W>(self.lane), Acquire);
        let last_lap = Position::stamp::<W>(self.tail.line.wrapping_sub(W::RING_LINES as u64));
        (descriptor != 0 && descriptor >> LAP_SHIFT != last_lap).then_some(descriptor)
    }

    /// The next record and the offset of its payload, which stays valid until credits are returned.
    #[inline(always)]
    pub(super) fn take<W: Words>(&mut self, words: &W) -> Result<Option<(Record, usize)>, Corrupt> {
        let Some(descriptor) = self.poll(words) else { return Ok(None) };
        let len = (descriptor >> LEN_SHIFT & FIELD_MASK) as usize;
        let kind = match descriptor as u8 {
            1 => Kind::Message,
            2 => Kind::Immediate,
            _ => return Err(Corrupt),
        };
        if descriptor >> LAP_SHIFT != Position::stamp::<W>(self.tail.line) || len > MAX_MESSAGE {
            return Err(Corrupt);
        }
        let header = words.load(self.tail.descriptor::<W>(self.lane) + 8, Relaxed);
        let slot = self.tail.slot::<W>(self.lane, len);
        self.tail = slot.next;
        Ok(Some((Record { kind, id: (descriptor >> 8) as u8, header, len }, slot.payload)))
    }

    /// Whether enough has been taken to make returning it worth a cache-line transfer.
    #[inline(always)]
    pub(super) fn owes_credits<W: Words>(&self) -> bool {
        self.tail.line - self.credited.line >= W::RING_LINES as u64 / 4
            || self.tail.bulk - self.credited.bulk >= BULK_CREDIT_BATCH
    }

    /// Frees all that has been taken. Returns whether the sender waits for that.
    pub(super) fn return_credits(&mut self, words: &impl Words) -> bool {
        if self.credited == self.tail {
            return false;
        }
        self.credited = self.tail;
        words.store(self.lane.bulk_freed(), self.tail.bulk, Release);
        words.store(self.lane.lines_freed(), self.tail.line, Release);
        words.fence();
        words.load(self.lane.wants_space(), Relaxed) != 0
    }

    /// Asks the sender to set `hint_bit` from now on. Returns whether a heavy fence must follow.
    /// After that, a record that `has_news` does not see will be hinted.
    pub(super) fn stop_polling(&self, words: &impl Words, hint_bit: usize) -> bool {
        words.store(self.lane.hint_request(), hint_bit as u64 + 1, Relaxed);
        words.fence();
        words.load(self.lane.unfenced(), Acquire) != 0
    }

    pub(super) fn resume_polling(&self, words: &impl Words) {
        words.store(self.lane.hint_request(), 0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use rucx_testkit::pattern;

    use super::super::layout::SEGMENT_BYTES;
    use super::*;
    use crate::SpanMut;
    use crate::memory::Segment;

    const LANE: Lane = Lane::new(true);

    fn ring() -> (Segment, Sender, Receiver) {
        (
            Segment::private(SEGMENT_BYTES).unwrap(),
            Sender::new::<Segment>(LANE, true),
            Receiver::new(LANE),
        )
    }

    fn send(segment: &Segment, sender: &mut Sender, payload: &[u8]) -> bool {
        let Some(slot) = sender.reserve(segment, payload.len()).unwrap() else { return false };
        segment
            .bytes()
            .slice(slot.payload, payload.len())
            .unwrap()
            .copy_from(payload.into())
            .unwrap();
        sender.publish(
            segment,
            slot,
            Record { kind: Kind::Message, id: 1, header: 2, len: payload.len() },
        );
        true
    }

    fn receive(segment: &Segment, receiver: &mut Receiver) -> Option<Vec<u8>> {
        if receiver.owes_credits::<Segment>() {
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
        let (segment, mut sender, mut receiver) = ring();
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
            assert_eq!(receiver.has_news(&segment), !expected.is_empty());
        }
    }

    #[test]
    fn payload_that_looks_like_the_next_laps_descriptor_is_not_taken_for_one() {
        let (segment, mut sender, mut receiver) = ring();
        let forged = (Position::stamp::<Segment>(RING_LINES as u64) << LAP_SHIFT
            | Kind::Message as u64)
            .to_ne_bytes();
        assert!(send(&segment, &mut sender, &forged.repeat(MAX_INLINE / 8)));
        assert!(receive(&segment, &mut receiver).is_some());
        for _ in 0..2 * RING_LINES {
            assert!(send(&segment, &mut sender, b"real"));
            assert_eq!(receive(&segment, &mut receiver).unwrap(), b"real");
            assert_eq!(receive(&segment, &mut receiver), None);
        }
    }

    #[test]
    fn a_descriptor_or_a_credit_that_no_peer_would_write_is_corruption() {
        let stamp = STAMPED << LAP_SHIFT;
        for descriptor in
            [1, u64::MAX >> 1, stamp, stamp | 3, stamp | 1 | (MAX_MESSAGE as u64 + 1) << LEN_SHIFT]
        {
            let (segment, _, mut receiver) = ring();
            segment.store(LANE.ring, descriptor, Relaxed);
            assert_eq!(receiver.take(&segment), Err(Corrupt), "{descriptor:#x}");
        }
        let (segment, mut sender, _) = ring();
        while send(&segment, &mut sender, b"") {}
        segment.store(LANE.lines_freed(), RING_LINES as u64, Relaxed);
        assert_eq!(sender.reserve(&segment, 0).unwrap_err(), Corrupt);
    }
}
