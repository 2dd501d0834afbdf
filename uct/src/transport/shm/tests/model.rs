//! Loom's check of the ring and of the sleep and wake protocol, under every interleaving.
//!
//! A missed wake-up leaves a thread parked for ever, which loom reports as a deadlock.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst};

use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Condvar, Mutex};
use loom::thread;

use crate::transport::shm::layout::{LINE, RingLayout};
use crate::transport::shm::ring::{Kind, Receiver, Record, Sender};
use crate::transport::shm::wake_page::{OwnerSide, PeerSide};
use crate::transport::shm::words::Words;

const LAYOUT: RingLayout = RingLayout::new(false);

struct Model {
    words: HashMap<usize, AtomicU64>,
    /// Light and heavy fences order each other through this word, and order nothing else.
    asymmetric: AtomicU64,
}

impl Model {
    fn new(offsets: impl IntoIterator<Item = usize>) -> Self {
        Self {
            words: offsets.into_iter().map(|offset| (offset, AtomicU64::new(0))).collect(),
            asymmetric: AtomicU64::new(0),
        }
    }
}

impl Words for Model {
    const RING_LINES: usize = 4;
    const STREAK: u32 = 1;

    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.words[&offset].load(order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.words[&offset].store(value, order);
    }

    fn swap(&self, offset: usize, value: u64) -> u64 {
        self.words[&offset].swap(value, AcqRel)
    }

    fn set_bits(&self, offset: usize, bits: u64) {
        self.words[&offset].fetch_or(bits, AcqRel);
    }

    fn fence(&self) {
        fence(SeqCst);
    }

    fn light_fence(&self) {
        self.asymmetric.fetch_add(1, AcqRel);
    }

    fn heavy_fence(&self) {
        self.light_fence();
    }
}

/// One worker's wake page and doorbell.
struct Side {
    wake_page: Model,
    doorbell: (Mutex<bool>, Condvar),
}

impl Side {
    fn new() -> Self {
        Self { wake_page: Model::new([0, 128, 256]), doorbell: Default::default() }
    }

    fn wake(&self, peer_side: &mut PeerSide) {
        if peer_side.must_ring(&self.wake_page) {
            *self.doorbell.0.lock().unwrap() = true;
            self.doorbell.1.notify_one();
        }
    }

    fn sleep(&self) {
        let mut rung = self.doorbell.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.doorbell.1.wait(rung).unwrap();
        }
    }
}

struct World {
    segment: Model,
    sending: Side,
    receiving: Side,
}

fn world() -> Arc<World> {
    let control = [
        LAYOUT.hint_request(),
        LAYOUT.lines_freed(),
        LAYOUT.bulk_freed(),
        LAYOUT.unfenced(),
        LAYOUT.wants_space(),
    ];
    let ring = (0..=Model::RING_LINES)
        .flat_map(|line| [0, 8].map(|word| LAYOUT.ring + line * LINE + word));
    Arc::new(World {
        segment: Model::new(control.into_iter().chain(ring)),
        sending: Side::new(),
        receiving: Side::new(),
    })
}

/// The last word of a payload of `LINE - 8` bytes is the first of the record's second line.
const TWO_LINES: usize = LINE - 8;

fn send_all(world: &World, lens: &[usize], may_drop_fence: bool) {
    let World { segment, sending, receiving } = world;
    let (mut sender, mut owner, mut peer_side) =
        (Sender::new::<Model>(LAYOUT, may_drop_fence), OwnerSide::default(), PeerSide::default());
    for (number, &len) in (1..).zip(lens) {
        let slot = loop {
            if let Some(slot) = sender.reserve(segment, len, false).unwrap() {
                break slot;
            }
            sender.want_space(segment, true);
            owner.fall_asleep(&sending.wake_page);
            if sender.reserve(segment, len, false).unwrap().is_none() {
                sending.sleep();
            }
        };
        if len == TWO_LINES {
            segment.store(slot.payload + len - 8, !number, Relaxed);
        }
        let record = Record { kind: Kind::Message, id: 0, header: number, len };
        if sender.publish(segment, slot, record)
            && let Some(bit) = sender.hint_request(segment)
        {
            peer_side.hint(&receiving.wake_page, bit);
            receiving.wake(&mut peer_side);
        }
    }
}

fn receive_all(world: &World, lens: &[usize], wipes: bool) {
    let World { segment, sending, receiving } = world;
    let (mut receiver, mut owner, mut peer_side) =
        (Receiver::new::<Model>(LAYOUT), OwnerSide::default(), PeerSide::default());
    for (number, &len) in (1..).zip(lens) {
        let (record, payload) = loop {
            if receiver.owes_credits() {
                if wipes {
                    receiver.taken_lines::<Model>().for_each(|at| segment.store(at, 0, Relaxed));
                }
                if receiver.return_credits(segment) {
                    sending.wake(&mut peer_side);
                }
            }
            if let Some(taken) = receiver.take(segment).unwrap() {
                break taken;
            }
            if receiver.stop_polling(segment, 0) {
                segment.heavy_fence();
            }
            let mut polled = receiver.has_data(segment);
            while !polled {
                owner.fall_asleep(&receiving.wake_page);
                if !owner.has_hints(&receiving.wake_page) {
                    receiving.sleep();
                }
                owner.take_hints(&receiving.wake_page, |_| polled = true);
            }
            receiver.resume_polling(segment);
        };
        assert_eq!((record.header, record.len), (number, len));
        if len == TWO_LINES {
            assert_eq!(segment.load(payload + len - 8, Relaxed), !number);
        }
    }
}

fn check(lens: &'static [usize], may_drop_fence: bool, wipes: bool, preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let world = world();
        let theirs = world.clone();
        let sender = thread::spawn(move || send_all(&theirs, lens, may_drop_fence));
        receive_all(&world, lens, wipes);
        sender.join().unwrap();
    });
}

#[test]
fn loom_a_sleeping_receiver_is_woken() {
    check(&[0, 0], false, false, 3);
}

#[test]
fn loom_a_sleeping_receiver_is_woken_by_a_sender_with_no_fence() {
    check(&[0, 0], true, false, 3);
}

#[test]
fn loom_a_full_ring_wraps_over_old_payload_and_wakes_its_sender() {
    check(&[TWO_LINES, TWO_LINES, 0], false, false, 2);
}

#[test]
fn loom_clearing_lines_spares_the_next_lap() {
    check(&[TWO_LINES, TWO_LINES, 0], false, true, 2);
}

#[test]
fn loom_a_worker_that_waits_on_a_word_is_woken() {
    loom::model(|| {
        let world = world();
        let theirs = world.clone();
        let writer = thread::spawn(move || {
            theirs.segment.store(LAYOUT.ring, 1, Relaxed);
            theirs.receiving.wake(&mut PeerSide::default());
        });
        OwnerSide::default().fall_asleep(&world.receiving.wake_page);
        if world.segment.load(LAYOUT.ring, Relaxed) == 0 {
            world.receiving.sleep();
        }
        assert_eq!(world.segment.load(LAYOUT.ring, Relaxed), 1);
        writer.join().unwrap();
    });
}
