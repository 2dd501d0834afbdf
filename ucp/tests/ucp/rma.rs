//! Puts, gets and atomics, on the heap and on memory that rucx allocated.

use std::sync::atomic::Ordering::SeqCst;

use rucx_testkit::{for_seeds, patience, pattern, rdma};
use rucx_ucp::device::DeviceBuffer;
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    short_accesses_beyond_every_window_are_all_answered,
    many_short_gets_each_have_their_own_bytes_and_end,
    every_size_is_put_and_got,
    regions_are_operands,
    thousands_of_pieces_move_in_one_call,
    packed_data_is_put_and_got,
    a_bad_range_is_refused_before_a_byte_moves,
    every_atomic_gives_the_old_value,
    a_fence_orders_accesses_on_different_paths,
    a_fence_keeps_messages_behind_accesses,
    a_fence_leaves_a_refusal_to_the_next_flush,
    a_flush_does_not_wait_for_offers_to_be_received,
    a_signal_follows_its_data,
    flushing_the_worker_covers_its_endpoints,
    device_memory_is_source_destination_and_target,
    a_revoked_key_fails_and_its_signal_stays_silent,
);

/// A zeroed region of `b`'s heap, and one that it allocated.
fn regions(pair: &Pair, len: usize) -> [Region; 2] {
    let context = pair.b.context();
    [
        context.expose(vec![0; len], Access::ALL).unwrap(),
        context.allocate(len, Access::ALL).unwrap(),
    ]
}

fn every_size_is_put_and_got(case: &str) {
    let pair = Pair::new(case);
    for len in sizes() {
        for region in regions(&pair, len + 4) {
            let key = region.key();
            pair.ok(pair.to_b.put(pattern::bytes(1, len), &key, 3).start());
            pair.wait(pair.to_b.flush().start()).unwrap();
            let bytes = contents(&region);
            pattern::check(&bytes[3..len + 3], 1);
            assert_eq!((&bytes[..3], bytes[len + 3]), (&[0; 3][..], 0));
            pattern::check(&pair.ok(pair.to_b.get(vec![0_u8; len], &key, 3).start()).1, 1);
        }
    }
}

fn regions_are_operands(case: &str) {
    let pair = Pair::new(case);
    let local = pair
        .a
        .context()
        .expose([pattern::bytes(1, large()), vec![0; large()]].concat(), Access::empty())
        .unwrap();
    for region in regions(&pair, large()) {
        pair.ok(pair
            .to_b
            .put(local.slice(0, large()).unwrap(), &region.key(), 0)
            .acknowledged()
            .start());
        pattern::check(&contents(&region), 1);
        pattern::check(
            &contents(
                &pair
                    .ok(pair
                        .to_b
                        .get(local.slice(large(), large()).unwrap(), &region.key(), 0)
                        .start())
                    .1,
            ),
            1,
        );
    }
}

fn thousands_of_pieces_move_in_one_call(case: &str) {
    let pair = Pair::new(case);
    for_seeds(1, |rng| {
        let count = rdma::rounds(70_000, 300);
        let mut extents: Vec<_> =
            (0..count).map(|slot| Extent { offset: slot * 64, len: rng.usize(..=64) }).collect();
        rng.shuffle(&mut extents);
        let bytes = pattern::bytes(2, extents.iter().map(|extent| extent.len).sum());
        for region in regions(&pair, count as usize * 64) {
            pair.ok(pair
                .to_b
                .put_vectored(scattered(&bytes), &region.key(), &extents)
                .acknowledged()
                .start());
            let (mut expected, mut rest) = (vec![0; region.len()], &bytes[..]);
            for extent in &extents {
                expected[extent.offset as usize..][..extent.len]
                    .copy_from_slice(rest.split_off(..extent.len).unwrap());
            }
            assert!(contents(&region) == expected);
            let get = pair
                .to_b
                .get_vectored(scattered(&vec![0; bytes.len()]), &region.key(), &extents)
                .start();
            assert!(pair.ok(get).1.0.concat() == bytes);
        }
    });
}

fn packed_data_is_put_and_got(case: &str) {
    let pair = Pair::new(case);
    let extents = [Extent { offset: 30_000, len: 2500 }, Extent { offset: 0, len: 7500 }];
    for region in regions(&pair, 40_000) {
        let packed = |bytes| Packed::new(Inverted(bytes));
        pair.ok(pair
            .to_b
            .put_vectored(packed(pattern::bytes(3, 10_000)), &region.key(), &extents)
            .acknowledged()
            .start());
        assert_eq!(contents(&region)[30_000], !pattern::bytes(3, 1)[0]);
        pattern::check(
            &pair
                .ok(pair
                    .to_b
                    .get_vectored(packed(vec![0; 10_000]), &region.key(), &extents)
                    .start())
                .1
                .into_inner()
                .0,
            3,
        );
    }
}

fn a_bad_range_is_refused_before_a_byte_moves(case: &str) {
    let pair = Pair::new(case);
    let read_only = pair.b.context().expose(vec![0; 8], Access::READ).unwrap();
    assert_eq!(
        status(pair.wait(pair.to_b.put(b"x", &read_only.key(), 0).start()).0),
        Status::Rejected
    );
    assert_eq!(
        status(pair.wait(pair.to_b.fetch(AtomicOp::Add(1), &read_only.key(), 0).start())),
        Status::Rejected
    );
    for region in regions(&pair, 16) {
        let key = region.key();
        assert_eq!(status(pair.wait(pair.to_b.put(b"xy", &key, 15).start()).0), Status::OutOfRange);
        assert_eq!(
            status(pair.wait(pair.to_b.get(vec![0_u8; 2], &key, u64::MAX).start()).0),
            Status::OutOfRange
        );
        assert_eq!(
            status(pair.wait(pair.to_b.update(AtomicOp::Add(1), &key, 4).start())),
            Status::InvalidParam
        );
        let extents = [Extent { offset: 0, len: 1 }, Extent { offset: 16, len: 1 }];
        let error = pair.wait(pair.to_b.put_vectored(b"xy", &key, &extents).start()).0.unwrap_err();
        assert!(
            error.status() == Status::OutOfRange && error.cause().starts_with("extent 1"),
            "{error}"
        );
        assert_eq!(
            status(pair.wait(pair.to_b.put_vectored(b"xy", &key, &extents[..1]).start()).0),
            Status::InvalidParam
        );
        pair.wait(pair.to_b.flush().start()).unwrap();
        assert_eq!(contents(&region), [0; 16]);
    }
}

fn every_atomic_gives_the_old_value(case: &str) {
    let pair = Pair::new(case);
    let steps = [
        (AtomicOp::Add(12), 12),
        (AtomicOp::And(6), 4),
        (AtomicOp::Or(3), 7),
        (AtomicOp::Xor(5), 2),
        (AtomicOp::CompareSwap { expected: 3, new: 9 }, 2),
        (AtomicOp::CompareSwap { expected: 2, new: 9 }, 9),
        (AtomicOp::Swap(u32::MAX.into()), u32::MAX.into()),
    ];
    for region in regions(&pair, 16) {
        let key = region.key();
        for (width, offset) in [(Width::U64, 0), (Width::U32, 8)] {
            let mut value = 0;
            for (op, after) in steps {
                let old =
                    pair.wait(pair.to_b.fetch(op, &key, offset).width(width).start()).unwrap();
                assert_eq!(old, std::mem::replace(&mut value, after), "{op:?}");
            }
            pair.wait(pair.to_b.update(AtomicOp::Add(2), &key, offset).width(width).start())
                .unwrap();
        }
        pair.wait(pair.to_b.flush().start()).unwrap();
        assert_eq!(
            [0, 8].map(|offset| region.atomic_u64(offset).unwrap().load(SeqCst)),
            [(1 << 32) + 1, 1]
        );
    }
}

fn a_fence_orders_accesses_on_different_paths(case: &str) {
    let pair = Pair::new(case);
    for data in regions(&pair, large()) {
        for flag in regions(&pair, 8) {
            data.write(0, &vec![0; large()]).unwrap();
            drop(pair.to_b.put(pattern::bytes(4, large()), &data.key(), 0).start());
            pair.to_b.fence().unwrap();
            drop(pair.to_b.update(AtomicOp::Add(1), &flag.key(), 0).start());
            pair.until(|| flag.atomic_u64(0).unwrap().load(SeqCst) == 1);
            pattern::check(&contents(&data), 4);
        }
        let get = pair.to_b.get(vec![0_u8; large()], &data.key(), 0).start();
        pair.a.fence();
        pair.ok(pair
            .to_b
            .put(b"overwritten", &data.key(), large() as u64 - 11)
            .acknowledged()
            .start());
        pattern::check(&pair.ok(get).1, 4);
    }
}

fn a_fence_keeps_messages_behind_accesses(case: &str) {
    let pair = Pair::new(case);
    let notify = || {
        pair.to_b.fence().unwrap();
        drop(pair.to_b.send(1, b"go").start());
        pair.ok(pair.b.recv(1, vec![0_u8; 2]).start());
    };
    for (seed, len) in [(1, 8), (2, 8 * large())] {
        for region in regions(&pair, len) {
            drop(pair.to_b.put(pattern::bytes(seed, len), &region.key(), 0).start());
            notify();
            pattern::check(&contents(&region), seed);

            let get = pair.to_b.get(vec![0_u8; len], &region.key(), 0).start();
            notify();
            region.write(0, &vec![0; len]).unwrap();
            pattern::check(&pair.ok(get).1, seed);
        }
    }
}

fn a_fence_leaves_a_refusal_to_the_next_flush(case: &str) {
    let pair = Pair::new(case);
    let key = pair.b.context().expose(vec![0; 8], Access::ALL).unwrap().key();
    let put = pair.to_b.put(b"too late", &key, 0).start();
    pair.to_b.fence().unwrap();
    // An adapter answers a refused access by failing the connection, so no message gets past it.
    if case != "rc" {
        pair.settle();
    }
    // Within one process, the put itself finds out.
    assert!(pair.wait(put).0.is_err() || pair.wait(pair.to_b.flush().start()).is_err());
}

fn a_flush_does_not_wait_for_offers_to_be_received(case: &str) {
    let a = context(case, 0).worker().unwrap();
    let b = if case == "self" { a.clone() } else { context(case, 1).worker().unwrap() };
    let endpoint = a.connect(&b.address()).unwrap();
    let _offers = [(); 8].map(|()| endpoint.send(7, vec![0_u8; large()]).start());
    let flush = endpoint.flush().start();
    drive(&[&a, &b], || flush.is_done());
    flush.wait(patience()).unwrap();
}

#[test]
fn a_refusal_reaches_the_flush_past_a_fence_and_stalled_messages() {
    let pair = Pair::connected("shm UNEXPECTED_LIMIT=1M");
    let mut send = pair.to_b.send(7, b"").start();
    while (0..1000).any(|_| pair.a.progress() + pair.b.progress() == 0 && send.is_done()) {
        send = pair.to_b.send(7, b"").start();
    }
    let [live, revoked] =
        [(); 2].map(|()| pair.b.context().expose(vec![0; 8], Access::ALL).unwrap());
    let key = revoked.key();
    drop(revoked);
    let _get = pair.to_b.get(vec![0_u8; 8], &live.key(), 0).start();
    let _put = pair.to_b.put(b"too late", &key, 0).start();
    pair.to_b.fence().unwrap();
    assert_eq!(status(pair.wait(pair.to_b.flush().start())), Status::InvalidAddr);
}

fn a_signal_follows_its_data(case: &str) {
    let pair = Pair::new(case);
    for data in regions(&pair, large()) {
        for flag in regions(&pair, 8) {
            for (round, len) in [(1, large()), (2, 8), (3, 0)] {
                let put = pair
                    .to_b
                    .put(pattern::bytes(round, len), &data.key(), 0)
                    .signal(AtomicOp::Swap(round), &flag.key(), 0)
                    .start();
                pair.until(|| flag.atomic_u64(0).unwrap().load(SeqCst) == round);
                pattern::check(&contents(&data)[..len], round);
                pair.ok(put);
            }
        }
    }
}

fn flushing_the_worker_covers_its_endpoints(case: &str) {
    let pair = Pair::new(case);
    let second = pair.a.connect(&pair.b.address()).unwrap();
    let [heap, allocated] = regions(&pair, large());
    drop(pair.to_b.put(pattern::bytes(5, large()), &heap.key(), 0).start());
    drop(second.put(pattern::bytes(6, large()), &allocated.key(), 0).start());
    let get = second.get(vec![0_u8; large()], &heap.key(), 0).start();
    pair.wait(pair.a.flush().start()).unwrap();
    assert!(get.is_done());
    pattern::check(&contents(&heap), 5);
    pattern::check(&contents(&allocated), 6);
}

fn device_memory_is_source_destination_and_target(case: &str) {
    let (pair, device) = Pair::with_device(case);
    let on_device = |bytes: Vec<u8>| DeviceBuffer::from_slice(&device, 0, &bytes).unwrap();
    let mut target = on_device(vec![0; large() + 16]);
    let span = target.span_mut();
    // SAFETY: `target` outlives the region, and is read only once that is gone.
    let remote = unsafe {
        pair.b.context().expose_raw(span.as_mut_ptr(), span.len(), span.kind(), Access::ALL)
    }
    .unwrap();
    let [heap, allocated] = regions(&pair, large() + 16);
    let extents = [Extent { offset: 1016, len: large() - 1000 }, Extent { offset: 16, len: 1000 }];
    for key in [heap.key(), allocated.key(), remote.key()] {
        let put = pair
            .to_b
            .put_vectored(on_device(pattern::bytes(7, large())), &key, &extents)
            .signal(AtomicOp::Add(5), &key, 0);
        pair.ok(put.acknowledged().start());
        pattern::check(
            &pair
                .ok(pair.to_b.get_vectored(on_device(vec![0; large()]), &key, &extents).start())
                .1
                .to_vec()
                .unwrap(),
            7,
        );
        for old in [5, 6] {
            assert_eq!(pair.wait(pair.to_b.fetch(AtomicOp::Add(1), &key, 0).start()).unwrap(), old);
        }
    }
    drop(remote);
    pattern::check(&target.to_vec().unwrap()[1016..], 7);
}

fn a_revoked_key_fails_and_its_signal_stays_silent(case: &str) {
    for access in 0..8 {
        // An adapter answers a refused access by failing the connection.
        let pair = Pair::new(case);
        let [flag, _] = regions(&pair, 8);
        let region = regions(&pair, 100_000).into_iter().nth(access % 2).unwrap();
        let key = region.key();
        pair.ok(pair.to_b.put(b"x", &key, 0).acknowledged().start());
        let buffer = region.revoke().unwrap();
        let bytes = vec![9_u8; 100_000];
        let result = match access / 2 {
            0 => pair
                .wait(pair.to_b.put(bytes, &key, 0).start())
                .0
                .and(pair.wait(pair.to_b.flush().start())),
            1 => {
                pair.wait(
                    pair.to_b
                        .put(bytes, &key, 0)
                        .signal(AtomicOp::Add(1), &flag.key(), 0)
                        .acknowledged()
                        .start(),
                )
                .0
            }
            2 => pair.wait(pair.to_b.get(bytes, &key, 0).start()).0,
            _ => pair.wait(pair.to_b.fetch(AtomicOp::Add(1), &key, 0).start()).map(drop),
        };
        if case == "rc" {
            assert_ne!(status(result), Status::Ok);
        } else {
            assert_eq!(status(result), Status::InvalidAddr, "access {access}");
            pair.wait(pair.to_b.flush().start()).unwrap();
        }
        assert!(buffer[0] == b'x' && buffer[1..].iter().all(|&byte| byte == 0));
        assert_eq!(contents(&flag), [0; 8]);
    }
}

#[test]
fn a_mapped_signal_stays_silent_when_emulated_data_is_refused() {
    let pair = Pair::new("shm");
    let [data, flag] = regions(&pair, 8);
    let key = data.key();
    drop(data);
    for _ in 0..2 {
        let put = pair.to_b.put(b"x", &key, 0).signal(AtomicOp::Add(1), &flag.key(), 0).start();
        assert_eq!(status(pair.wait(put).0), Status::InvalidAddr);
    }
    assert_eq!(status(pair.wait(pair.to_b.flush().start())), Status::InvalidAddr);
    assert_eq!(contents(&flag), [0; 8]);
}

#[test]
fn an_allocation_needs_nothing_from_its_owner_and_can_be_mapped() {
    let pair = Pair::new("shm");
    let [heap, allocated] = regions(&pair, 16);
    let key = allocated.key();
    pair.to_b
        .put(b"12345678", &key, 8)
        .signal(AtomicOp::Add(3), &key, 0)
        .acknowledged()
        .wait(patience())
        .unwrap();
    assert_eq!(pair.to_b.fetch(AtomicOp::Add(1), &key, 0).wait(patience()).unwrap(), 3);
    pair.to_b.flush().wait(patience()).unwrap();
    let mapping = pair.to_b.map(&key).wait(patience()).unwrap();
    assert_eq!(&contents(&mapping)[8..], b"12345678");
    assert_eq!(pair.to_b.info().unwrap().counters.emulated, 0);
    assert!(pair.to_b.map(&heap.key()).wait(patience()).is_err());
    assert_eq!(status(Pair::new("tcp").to_b.map(&key).wait(patience())), Status::Unsupported);
}

#[test]
fn one_word_stays_atomic_for_peers_on_different_transports() {
    const ROUNDS: u64 = 2000;
    let target = context("shm,tcp", 0).shared_worker().unwrap();
    let _thread = target.spawn_progress_thread().unwrap();
    let region = target.context().allocate(8, Access::ALL).unwrap();
    let (address, key) = (target.address(), region.key());
    std::thread::scope(|threads| {
        for case in ["shm", "tcp"] {
            let (address, key) = (&address, &key);
            threads.spawn(move || {
                let endpoint = context(case, 1).worker().unwrap().connect(address).unwrap();
                for _ in 0..ROUNDS {
                    endpoint.update(AtomicOp::Add(1), key, 0).wait(patience()).unwrap();
                    std::thread::yield_now();
                }
                endpoint.flush().wait(patience()).unwrap();
            });
        }
        (0..ROUNDS).for_each(|_| _ = region.atomic_u64(0).unwrap().fetch_add(1, SeqCst));
    });
    assert_eq!(region.atomic_u64(0).unwrap().load(SeqCst), 3 * ROUNDS);
}

fn short_accesses_beyond_every_window_are_all_answered(case: &str) {
    let (pair, count) = (Pair::connected(case), rdma::rounds(3000_u64, 100));
    let words = Buffer::from_vec(Vec::from_iter(0..=count));
    let region = pair.b.context().expose(words, Access::ALL).unwrap();
    let (key, endpoint) = (region.key(), &pair.to_b);
    // The target is not driven meanwhile, so the later ones find the ring full and have to queue.
    let requests = Vec::from_iter((1..=count).map(|index| {
        let fetch = endpoint.fetch(AtomicOp::Add(1), &key, 0).start();
        (fetch, endpoint.get(vec![0_u64], &key, 8 * index).start())
    }));
    pair.wait(endpoint.flush().start()).unwrap();
    assert!(requests.iter().all(|(fetch, get)| fetch.is_done() && get.is_done()));
    for (index, (fetch, get)) in (1..).zip(requests) {
        assert_eq!((pair.wait(fetch).unwrap(), pair.ok(get).1), (index - 1, vec![index]));
    }

    // The target has just checked an access to this region.
    drop(region);
    assert!(pair.wait(endpoint.get(vec![0_u64], &key, 8).start()).0.is_err());
}

/// All but the first few are coalesced, where they need the target.
fn many_short_gets_each_have_their_own_bytes_and_end(case: &str) {
    let (pair, count) = (Pair::connected(case), rdma::rounds(1000_usize, 100));
    let bytes = [1, 2].map(|seed| pattern::bytes(seed, 4000));
    let [first, second] = bytes.clone().map(|it| pair.b.context().expose(it, Access::ALL).unwrap());
    let (keys, endpoint) = ([first.key(), second.key()], &pair.to_b);
    // Long runs on one region, and then a few gets that alternate.
    let place = |index: usize| {
        let region = if index % 300 < 290 { index / 300 % 2 } else { index % 2 };
        (region, index * 7 % 3000, 1 + index * 13 % 900)
    };
    let get = |index| {
        let (region, start, len) = place(index);
        endpoint.get(vec![0_u8; len], &keys[region], start as u64).start()
    };
    let before = endpoint.info().unwrap().counters.bytes_got;
    let mut requests = Vec::from_iter((0..count).map(|index| (index, get(index))));
    // Giving one up on an adapter may cost the connection.
    if endpoint.info().unwrap().counters.emulated > 0 {
        for (_, request) in requests.extract_if(.., |(index, _)| *index % 50 == 49) {
            drop(request.wait(std::time::Duration::ZERO));
        }
    }
    pair.wait(endpoint.flush().start()).unwrap();
    for (index, request) in requests {
        let (region, start, len) = place(index);
        assert!(request.is_done(), "the flush overtook get {index}");
        assert_eq!(pair.ok(request).1, bytes[region][start..][..len], "get {index}");
    }
    let total: usize = (0..count).map(|index| place(index).2).sum();
    assert_eq!(endpoint.info().unwrap().counters.bytes_got - before, total as u64);

    drop(first);
    for request in Vec::from_iter((0..100).map(get)) {
        assert!(pair.wait(request).0.is_err());
    }
}
