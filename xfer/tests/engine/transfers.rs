//! Reads, writes and notifications between two live engines.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};

use rucx_testkit::{patience, pattern, rdma, until};
use rucx_xfer::{Access, Engine, MemoryOptions, Piece, RequestState, Status, Storage};

use crate::harness::{ANY_PORT, Backing, Setup};

crate::on_every_protocol!(
    scattered_pieces_move_between_heap_allocated_and_device_memory,
    neighbours_are_merged_and_a_long_list_works,
    a_large_transfer_crosses_chunks,
    a_wrong_piece_is_named_and_nothing_moves,
    prepared_lists_are_used_by_index,
    a_notification_comes_after_its_data,
    notifications_keep_their_order_and_a_full_queue_is_an_error,
    deregistered_memory_is_beyond_every_peer,
    completions_are_polled_in_bulk_or_awaited,
    threads_share_an_engine,
);

fn scattered_pieces_move_between_heap_allocated_and_device_memory(setup: Setup) {
    const HOMES: [Backing; 3] = [Backing::Heap, Backing::Allocated, Backing::Device];
    let (pair, mut rng, slot, slots) =
        (setup.pair(), rucx_testkit::Rng::with_seed(7), 5000, rdma::rounds(96, 12));
    let remotes =
        HOMES.map(|backing| pair.remote(&format!("{backing:?}"), backing, &vec![0; slot * slots]));
    for backing in HOMES {
        let bytes = pattern::bytes(backing as u64, slot * slots);
        let (source, back) =
            (pair.local(backing, &bytes), pair.local(backing, &vec![0; bytes.len()]));
        let mut expected = remotes.each_ref().map(|remote| remote.0.to_vec().unwrap());
        let mut expected_back = vec![0; bytes.len()];
        let mut places: Vec<_> = (0..slots).collect();
        rng.shuffle(&mut places);
        let (mut out, mut home_again) = (Vec::new(), Vec::new());
        for (index, place) in places.into_iter().enumerate() {
            let (which, len) = (rng.usize(..3), [0, 1, 656, slot][rng.usize(..4)]);
            let (here, there) = (index * slot, place * slot);
            expected[which][there..][..len].copy_from_slice(&bytes[here..][..len]);
            expected_back[here..][..len].copy_from_slice(&bytes[here..][..len]);
            out.push(Piece::new(source.at(here), remotes[which].1.at(there as u64), len));
            home_again.push(Piece::new(back.at(here), remotes[which].1.at(there as u64), len));
        }
        pair.near.write(pair.peer(), out).wait(patience()).unwrap();
        assert!(
            remotes
                .iter()
                .zip(&expected)
                .all(|(remote, expected)| remote.0.to_vec().unwrap() == *expected),
            "from {backing:?}"
        );
        pair.near.read(pair.peer(), home_again).start().unwrap().wait(patience()).unwrap();
        assert!(back.to_vec().unwrap() == expected_back, "to {backing:?}");
    }
}

fn neighbours_are_merged_and_a_long_list_works(setup: Setup) {
    let (pair, count) = (setup.pair(), rdma::rounds(120_000, 600));
    let bytes = pattern::bytes(2, 8 * count);
    let (local, (memory, remote)) =
        (pair.local(Backing::Heap, &bytes), pair.remote("m", Backing::Heap, &vec![0; 16 * count]));
    // Runs of three neighbours, with a gap after each.
    let there = |index: usize| 8 * (index + index / 3);
    let pieces =
        (0..count).map(|index| Piece::new(local.at(8 * index), remote.at(there(index) as u64), 8));
    pair.near.write(pair.peer(), pieces).wait(patience()).unwrap();
    let written = memory.to_vec().unwrap();
    assert!((0..count).all(|index| written[there(index)..][..8] == bytes[8 * index..][..8]));
    let statistics = pair.near.statistics(pair.peer()).unwrap();
    assert_eq!(
        (statistics.transfers, statistics.pieces, statistics.bytes_written),
        (1, count as u64, bytes.len() as u64)
    );
    assert!(statistics.ranges.abs_diff(count as u64 / 3) < 4, "{statistics:?}");
}

fn a_large_transfer_crosses_chunks(setup: Setup) {
    let (pair, len) = (setup.pair(), rdma::rounds(70 << 20, 17 << 20) + 3);
    let local = pair.local(Backing::Heap, &pattern::bytes(3, len));
    let (memory, remote) = pair.remote("m", Backing::Heap, &vec![0; len + 1]);
    pair.near
        .write(pair.peer(), [Piece::new(local.at(0), remote.at(1), len)])
        .wait(patience())
        .unwrap();
    assert!(memory.to_vec().unwrap()[1..] == local.to_vec().unwrap());
}

fn a_wrong_piece_is_named_and_nothing_moves(setup: Setup) {
    let pair = setup.pair();
    let (local, (memory, remote)) =
        (pair.local(Backing::Heap, &[1; 64]), pair.remote("m", Backing::Heap, &[0; 64]));
    let _read_only =
        pair.far.register(vec![0; 64], MemoryOptions::named("r").access(Access::READ)).unwrap();
    let read_only = pair.near.find_memory(pair.peer(), "r", patience()).unwrap();
    let strangers = pair.far.register(vec![0; 64], MemoryOptions::private()).unwrap();
    let good = Piece::new(local.at(0), remote.at(0), 8);
    for (bad, status) in [
        (Piece::new(local.at(60), remote.at(0), 8), Status::OutOfRange),
        (Piece::new(local.at(0), remote.at(57), 8), Status::OutOfRange),
        (Piece::new(local.at(0), remote.at(u64::MAX), 8), Status::OutOfRange),
        (Piece::new(local.at(0), read_only.at(0), 8), Status::Rejected),
        (Piece::new(strangers.at(0), remote.at(0), 8), Status::InvalidParam),
    ] {
        let error = pair.near.write(pair.peer(), [good, good, bad]).start().unwrap_err();
        assert_eq!(
            (error.status(), error.cause().starts_with("piece 2: ")),
            (status, true),
            "{error}"
        );
    }
    pair.near.fence(pair.peer()).wait(patience()).unwrap();
    assert_eq!(memory.to_vec().unwrap(), [0; 64]);
    let listed = pair.near.remote_memories(pair.peer()).unwrap();
    assert_eq!(
        listed.iter().map(|memory| memory.name()).collect::<Vec<_>>(),
        [Some("m"), Some("r")]
    );
    pair.near.write(pair.peer(), []).wait(patience()).unwrap();
}

fn prepared_lists_are_used_by_index(setup: Setup) {
    let pair = setup.pair();
    let (local, (memory, remote)) = (
        pair.local(Backing::Heap, b"aabbccdd"),
        pair.remote("m", Backing::Allocated, b"0_1_2_3_4_5_"),
    );
    let prepared = pair
        .near
        .prepare(pair.peer(), local.at(0).blocks(2, 2, 4), remote.at(0).blocks(2, 4, 3))
        .unwrap();
    prepared.write(&[3, 1], &[0, 2]).wait(patience()).unwrap();
    prepared.read(&[0], &[1]).wait(patience()).unwrap();
    assert_eq!(
        (memory.to_vec().unwrap(), local.to_vec().unwrap()),
        (b"dd1_2_3_bb5_".to_vec(), b"2_bbccdd".to_vec())
    );
    assert!(
        prepared
            .read(&[0, 4], &[0, 0])
            .wait(patience())
            .unwrap_err()
            .cause()
            .starts_with("piece 1: ")
    );
    local.deregister().unwrap();
    assert!(
        prepared.read(&[0], &[0]).wait(patience()).unwrap_err().cause().contains("deregistered")
    );
}

fn a_notification_comes_after_its_data(setup: Setup) {
    let (pair, len) = (setup.pair(), rdma::rounds(1 << 20, 64 << 10));
    let (local, (memory, remote)) =
        (pair.local(Backing::Heap, &vec![0; len]), pair.remote("m", Backing::Heap, &vec![0; len]));
    for round in 1..=rdma::rounds(40, 4) {
        local.write(0, &vec![round; len]).unwrap();
        let request = pair
            .near
            .write(pair.peer(), [Piece::new(local.at(0), remote.at(0), len)])
            .notify([round])
            .start()
            .unwrap();
        let notification = pair.far.wait_notification(patience()).unwrap();
        assert!(memory.to_vec().unwrap() == vec![round; len]);
        assert_eq!(
            (notification.from.as_str(), notification.bytes),
            (pair.near.name(), vec![round])
        );
        request.wait(patience()).unwrap();
    }
}

fn notifications_keep_their_order_and_a_full_queue_is_an_error(setup: Setup) {
    let (near, far) = (
        setup.engine(0),
        Engine::with_options(ANY_PORT, &setup.options(1).max_notifications(100)).unwrap(),
    );
    near.connect(far.name(), patience()).unwrap();
    let text = |number: u8| vec![number; usize::from(number) * 160];
    let requests: Vec<_> =
        (0..102).map(|number| near.notify(far.name(), text(number)).start().unwrap()).collect();
    let refused: Vec<_> = requests
        .into_iter()
        .map(|request| request.wait(patience()).err().map(|error| error.status()))
        .collect();
    assert_eq!(refused, [vec![None; 100], vec![Some(Status::ExceedsLimit); 2]].concat());
    assert!(
        far.take_notifications()
            .into_iter()
            .map(|notification| notification.bytes)
            .eq((0..100).map(text))
    );
    near.notify(far.name(), []).wait(patience()).unwrap();
    assert_eq!(
        near.notify(far.name(), vec![0; rucx_xfer::MAX_NOTIFICATION + 1])
            .wait(patience())
            .unwrap_err()
            .status(),
        Status::InvalidParam
    );
}

fn deregistered_memory_is_beyond_every_peer(setup: Setup) {
    let (pair, len) = (setup.pair(), 64 << 10);
    let local = pair.local(Backing::Heap, &vec![1; len]);
    for backing in [Backing::Heap, Backing::Allocated] {
        // An adapter answers an access to revoked memory by failing the connection.
        pair.near.connect(pair.peer(), patience()).unwrap();
        let (memory, remote) = pair.remote(&format!("{backing:?}"), backing, &vec![0; len]);
        let write = || {
            pair.near
                .write(pair.peer(), [Piece::new(local.at(0), remote.at(0), len)])
                .wait(patience())
        };
        write().unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| until("a write fails", || write().is_err()));
            let Storage::Host(mut buffer) = memory.deregister().unwrap() else {
                panic!("it was host memory")
            };
            buffer.fill(2);
            writer.join().unwrap();
            assert!(write().is_err() && buffer.iter().all(|&byte| byte == 2));
        });
        pair.near.disconnect(pair.peer(), patience()).unwrap();
    }
}

fn completions_are_polled_in_bulk_or_awaited(setup: Setup) {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (pair, _watchdog) = (setup.pair(), rucx_testkit::watchdog());
    let (local, (memory, remote)) =
        (pair.local(Backing::Heap, &[9]), pair.remote("m", Backing::Heap, &[0; 51]));
    let write = |tag| pair.near.write(pair.peer(), [Piece::new(local.at(0), remote.at(tag), 1)]);
    (0..50).for_each(|tag| drop(write(tag).tag(tag).start().unwrap()));
    let mut tags = Vec::new();
    while tags.len() < 50 {
        let ended = pair.near.wait_completions(patience()).unwrap();
        tags.extend(ended.into_iter().map(|done| done.result.map(|()| done.tag).unwrap()));
    }
    assert!(pair.near.take_completions().is_empty());
    tags.sort_unstable();
    assert!(tags.into_iter().eq(0..50));

    let (mut request, waker) =
        (pin!(write(50).start().unwrap()), Arc::new(Unpark(std::thread::current())).into());
    while matches!(request.as_mut().poll(&mut Context::from_waker(&waker)), Poll::Pending) {
        std::thread::park();
    }
    assert!(matches!(request.state(), RequestState::Completed));
    assert_eq!(memory.to_vec().unwrap(), [9; 51]);
}

fn threads_share_an_engine(setup: Setup) {
    let pair = &setup.pair();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                let (local, (memory, remote)) = (
                    pair.local(Backing::Heap, &[0; 999]),
                    pair.remote(&thread.to_string(), Backing::Heap, &[0; 999]),
                );
                for round in 0..rdma::rounds(100, 5) {
                    let bytes = pattern::bytes(thread * 1000 + round, 999);
                    local.write(0, &bytes).unwrap();
                    pair.near
                        .write(pair.peer(), [Piece::new(local.at(0), remote.at(0), 999)])
                        .wait(patience())
                        .unwrap();
                    assert_eq!(memory.to_vec().unwrap(), bytes);
                }
            });
        }
    });
}
