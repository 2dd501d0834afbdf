//! Both ends of a ring, on one thread.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use rucx_testkit::pattern;

use super::super::layout::*;
use super::super::line_clear::LineClearer;
use super::super::words::Words;
use super::record::*;
use super::{Receiver, Sender};
use crate::SpanMut;
use crate::memory::{Cpu, Segment};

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
    segment.bytes().slice(slot.payload, payload.len()).unwrap().copy_from(payload.into()).unwrap();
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
    let (segment, mut sender, mut receiver) = ring();
    let (mut expected, mut state) = (VecDeque::new(), 1u64);
    for step in 0..6000 {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let most =
            [48, 48, 200, MAX_INLINE, MAX_INLINE + 64, 4 * MAX_INLINE][(state >> 60) as usize % 6];
        let len = if step % 97 == 0 { MAX_MESSAGE } else { (state >> 20) as usize % (most + 1) };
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
