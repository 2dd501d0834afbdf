//! What is known by the time a notification arrives, and waits that are given up.

use std::time::Duration;

use rucx_testkit::{patience, rdma, until};
use rucx_xfer::{ConnectionState, Engine, Memory, MemoryOptions, Piece, Status};

use crate::harness::{ANY_PORT, Home, Pair, Wire};

crate::on_every_protocol!(
    a_notification_never_overtakes_the_news_of_memory,
    a_look_up_sees_changes_that_were_announced_outside_the_engine,
    a_notification_during_connecting_overtakes_nothing,
    notifications_do_not_wait_for_a_connection_that_has_ended,
    waits_that_time_out_lose_no_notification,
    departed_callers_leave_no_more_than_the_limit,
);

/// Registers a tensor of `len` bytes in place of the last, behind many other changes of the list.
fn replace_tensor(engine: &Engine, tensor: &mut Option<Memory>, len: usize) {
    for _ in 0..rdma::rounds(300, 3) {
        drop(engine.register(vec![0], MemoryOptions::named("passing")).unwrap());
    }
    drop(tensor.take());
    *tensor = Some(engine.register(vec![0; len], MemoryOptions::named("tensor")).unwrap());
}

/// The length of the tensor as `near` knows it, without asking.
fn known_len(pair: &Pair) -> Option<u64> {
    let memories = pair.near.remote_memories(pair.peer()).unwrap();
    memories.iter().find(|memory| memory.name() == Some("tensor")).map(|memory| memory.len())
}

/// Runs `step` with growing lengths, each time while a large read holds up the news from `far`.
fn while_busy(pair: &Pair, mut step: impl FnMut(usize)) {
    let len = rdma::rounds(16 << 20, 64 << 10);
    let (local, (_cache, remote)) =
        (pair.local(Home::Heap, &vec![0; len]), pair.remote("cache", Home::Heap, &vec![1; len]));
    for tensor_len in 1..rdma::rounds(20, 3) {
        let read = pair.near.read(pair.peer(), [Piece::new(local.at(0), remote.at(0), len)]);
        let read = read.start().unwrap();
        step(tensor_len);
        read.wait(patience()).unwrap();
    }
}

fn a_notification_never_overtakes_the_news_of_memory(wire: Wire) {
    let (pair, mut tensor) = (wire.pair(), None);
    pair.far.connect(pair.near.name(), patience()).unwrap();
    let notify = || {
        let request = pair.far.notify(pair.near.name(), "changed").start().unwrap();
        pair.near.wait_notification(patience()).unwrap();
        request
    };
    while_busy(&pair, |len| {
        replace_tensor(&pair.far, &mut tensor, len);
        let request = notify();
        assert_eq!(known_len(&pair), Some(len as u64));
        request.wait(patience()).unwrap();
        if len % 2 == 0 {
            tensor.take().unwrap().deregister().unwrap();
            let _request = notify();
            assert_eq!(known_len(&pair), None);
        }
    });
}

fn a_look_up_sees_changes_that_were_announced_outside_the_engine(wire: Wire) {
    let (pair, mut tensor) = (wire.pair(), None);
    while_busy(&pair, |len| {
        replace_tensor(&pair.far, &mut tensor, len);
        let found = pair.near.find_memory(pair.peer(), "tensor", patience()).unwrap();
        assert_eq!(found.len(), len as u64);
    });
    assert!(pair.near.find_memory(pair.peer(), "tensor", Duration::ZERO).is_ok());
}

fn a_notification_during_connecting_overtakes_nothing(wire: Wire) {
    let (pair, mut tensor) = (wire.pair(), None);
    pair.far.connect(pair.near.name(), patience()).unwrap();
    for len in 1..rdma::rounds(10, 3) {
        pair.near.disconnect(pair.peer(), patience()).unwrap();
        let connecting = pair.near.start_connect(pair.peer(), patience()).unwrap();
        replace_tensor(&pair.far, &mut tensor, len);
        let _request = pair.far.notify(pair.near.name(), "changed").start().unwrap();
        pair.near.wait_notification(patience()).unwrap();
        connecting.wait(patience()).unwrap();
        assert_eq!(known_len(&pair), Some(len as u64));
    }
}

fn notifications_do_not_wait_for_a_connection_that_has_ended(wire: Wire) {
    let (pair, mut tensor) = (wire.pair(), None);
    pair.far.connect(pair.near.name(), patience()).unwrap();
    for round in 0..rdma::rounds(6_u8, 2) {
        pair.near.connect(pair.peer(), patience()).unwrap();
        replace_tensor(&pair.far, &mut tensor, 1);
        let notify = |index| pair.far.notify(pair.near.name(), [round, index]).start().unwrap();
        let first = notify(0);
        // In good order, and by force.
        let _ = pair.near.disconnect(pair.peer(), patience() * u32::from(round % 2));
        assert!(matches!(pair.near.connection(pair.peer()), ConnectionState::NotConnected));
        for (index, request) in [(0, first), (1, notify(1))] {
            request.wait(patience()).unwrap();
            assert_eq!(pair.near.wait_notification(patience()).unwrap().bytes, [round, index]);
        }
    }
}

fn waits_that_time_out_lose_no_notification(wire: Wire) {
    let (pair, count) = (wire.pair(), rdma::rounds(200_u8, 10));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            runtime.unwrap().block_on(async {
                for number in 0..count {
                    let mut request = pair.near.notify(pair.peer(), [number]).start().unwrap();
                    // Every other request is dropped at its first timeout, and the rest awaited again.
                    loop {
                        match tokio::time::timeout(Duration::ZERO, &mut request).await {
                            Ok(result) => break result.unwrap(),
                            Err(_) if number % 2 == 0 => break,
                            Err(_) => {}
                        }
                    }
                }
            });
        });
        let (mut received, mut rng) = (Vec::new(), rucx_testkit::rng());
        until("every notification", || {
            match pair.far.wait_notification(Duration::from_micros(rng.u64(..400))) {
                Ok(notification) => received.extend(notification.bytes),
                Err(error) => assert_eq!(error.status(), Status::TimedOut),
            }
            received.len() == usize::from(count)
        });
        assert!(received.into_iter().eq(0..count));
    });
}

fn departed_callers_leave_no_more_than_the_limit(wire: Wire) {
    let server = Engine::with_options(ANY_PORT, &wire.options(1).max_notifications(3)).unwrap();
    let outcomes = Vec::from_iter((0..5).map(|number| {
        let caller = wire.engine(0);
        caller.connect(server.name(), patience()).unwrap();
        caller.notify(server.name(), [number]).wait(patience()).map_err(|error| error.status())
    }));
    assert_eq!(outcomes, [&[Ok(()); 3][..], &[Err(Status::ExceedsLimit); 2]].concat());
    assert!(server.take_notifications().into_iter().flat_map(|it| it.bytes).eq(0..3));
}
