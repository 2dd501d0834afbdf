//! Fuzzing an shm connection through all that its peer can write to.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rucx_ucs::fuzzing::Script;

use super::layout::{LINE, MAX_MESSAGE, POOL_BYTES, RING_LINES, RingLayout, Rings};
use super::ring::{Kind, Receiver, Record, Sender};
use super::wake_page::{PeerSide, WAKE_PAGE_BYTES, WakePage};
use super::wireup::Wireup;
use crate::fuzzing::WorkerUnderTest;
use crate::link::fuzzing::{FuzzPeer, descriptors};
use crate::link::{Negotiator, Packet};
use crate::memory::Segment;

/// Sends and receives as a peer should, and in between scribbles on the rings, their control words
/// and the worker's wake page, and answers its requests for allocations with anything.
pub fn ring(input: &[u8]) {
    let script = &mut Script(input);
    let mut tested = WorkerUnderTest::new("shm".into());
    let (_, wake_page) = Segment::create(c"fuzz", WAKE_PAGE_BYTES).unwrap();
    let (_, pool) = Segment::create(c"fuzz", POOL_BYTES).unwrap();
    let wireup =
        Wireup { wake_page, pool, regions: Default::default(), pending: Default::default() };
    let (state, mut offer) = wireup.offer(&Default::default()).unwrap();
    offer.fds.push(wireup.pool);
    let (segment, _bell) = *state.downcast::<(Segment, OwnedFd)>().unwrap();
    let (mut fuzz_peer, answer) = FuzzPeer::join(&mut tested, offer);
    let wake_page = WakePage::new(Segment::attach(answer.fds[0].as_fd(), WAKE_PAGE_BYTES).unwrap());
    let (rings, out, back) = (&Rings::new(segment), RingLayout::new(true), RingLayout::new(false));
    let (mut sender, mut receiver) =
        (Sender::new::<Rings>(out, false), Receiver::new::<Rings>(back));
    // Close to where the worker polls.
    let mut frontier = out.ring;

    while let Some(step) = script.step(16).filter(|_| tested.is_connected()) {
        match step {
            0..3 => {
                let (kind, len) = (script.pick([Kind::Message, Kind::Immediate]), script.size());
                let record = Record { kind, id: script.u8(), header: 0, len: len.min(MAX_MESSAGE) };
                for _ in 0..script.pick([1, 2, 15, 100]) {
                    let Ok(Some(slot)) = sender.reserve(rings, record.len, record.id % 2 == 1)
                    else {
                        break;
                    };
                    sender.publish(rings, slot, record);
                }
                frontier = sender.free_line::<Rings>(0).unwrap_or(frontier);
                sender
                    .hint_request(rings)
                    .inspect(|&bit| PeerSide::default().hint(&wake_page, bit));
            }
            3 => {
                while let Ok(Some(_)) = receiver.take(rings) {}
                receiver.return_credits(rings);
            }
            4..6 => {
                let line = ((frontier - out.ring) / LINE + RING_LINES * script.pick([0, 1])) as u64;
                let record = Record { kind: Kind::Message, id: 0, header: 0, len: 0 };
                let stamp = record.descriptor(script.pick([line, line, line + 1, u64::MAX]));
                let fields = script.word(&[]) << 40 | u64::from(script.u8() % 4) << 62;
                rings.word(frontier).store(stamp | fields, SeqCst);
            }
            6..8 => {
                let layout = script.pick([out, back]);
                let (lines, bulk) = (layout.lines_freed(), layout.bulk_freed());
                let others = [layout.hint_request(), layout.unfenced(), layout.wants_space()];
                let anywhere = script.size() * 8;
                let word = script.pick([lines, bulk, others[0], others[1], others[2], anywhere]);
                let before = rings.word(word).load(Relaxed);
                rings.word(word).store(before.wrapping_add(script.word(&[1, 64])), SeqCst);
            }
            11 => {
                if let Ok(Some(slot)) = sender.reserve(rings, 8, false) {
                    let word = (script.size() as u64) << 32 | script.word(&[0, POOL_BYTES as u64]);
                    rings.word(slot.payload).store(word, SeqCst);
                    let record = Record { kind: Kind::Pooled, id: script.u8(), header: 0, len: 8 };
                    sender.publish(rings, slot, record);
                }
            }
            8 => wake_page.word(script.size() * 8).store(script.word(&[]), SeqCst),
            9 | 10 => {
                // The answer to its mapping request, or else a request for one of its own regions.
                let pending = fuzz_peer.hear().map(|packet| packet.bytes).unwrap_or_else(|| {
                    let region = script.any_of(&tested.keys).unwrap().id();
                    [&[0][..], &region.to_bytes(), &[0; 8]].concat()
                });
                let kind = script.pick([2, 1, 3]);
                let bytes = [&[kind], &pending[1..], script.bytes()].concat();
                fuzz_peer.tell(Packet { bytes: script.damage(bytes), fds: descriptors(script) });
            }
            _ => tested.act(script),
        }
        tested.progress();
    }
    drop(fuzz_peer);
    tested.finish();
}
