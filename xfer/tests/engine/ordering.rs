//! What is known by the time a notification arrives, and waits that are given up.

use std::time::Duration;

use rucx_testkit::{Channel, Host, Process, patience, rdma, sandbox, spawn, until};
use rucx_xfer::{
    Config, ConnectionState, Engine, EngineOptions, Memory, MemoryOptions, Piece, Protocol, Status,
};

use crate::harness::{ANY_PORT, Backing, Setup};

crate::on_every_protocol!(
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

/// The length of the tensor as `engine` knows it, without asking.
fn known_len(engine: &Engine, peer: &str) -> Option<u64> {
    let memories = engine.remote_memories(peer).unwrap();
    memories.iter().find(|memory| memory.name() == Some("tensor")).map(|memory| memory.len())
}

/// The consumer is stopped while the changes pile up, so the notification has the shorter way.
#[test]
fn a_notification_never_overtakes_a_change_of_memory() {
    let consume = |mut parent: Channel, (protocol, producer): (String, String)| {
        let engine = Setup::new(protocol.parse().unwrap(), None).engine(0);
        engine.connect(&producer, patience()).unwrap();
        parent.send(engine.name());
        for _ in 0..3 {
            engine.wait_notification(patience()).unwrap();
            parent.send(&known_len(&engine, &producer));
        }
        parent.barrier();
    };
    for protocol in [Protocol::Shm, Protocol::Tcp] {
        let (producer, mut tensor) = (Setup::new(protocol, None).engine(1), None);
        let mut consumer = spawn((protocol.to_string(), producer.name().to_owned()), consume);
        let name: String = consumer.recv();
        producer.connect(&name, patience()).unwrap();
        for len in [Some(1), Some(2), None] {
            consumer.stop();
            (0..4).for_each(|_| replace_tensor(&producer, &mut tensor, 9));
            replace_tensor(&producer, &mut tensor, len.unwrap_or(9) as usize);
            tensor.take_if(|_| len.is_none());
            let request = producer.notify(&name, "changed").start().unwrap();
            assert!(!request.test_until(Duration::from_millis(5)));
            consumer.resume();
            assert_eq!(consumer.recv::<Option<u64>>(), len);
            request.wait(patience()).unwrap();
        }
        consumer.barrier();
        consumer.join();
    }
}

fn a_look_up_sees_changes_that_were_announced_outside_the_engine(setup: Setup) {
    let (pair, mut tensor, busy) = (setup.pair(), None, rdma::rounds(16 << 20, 64 << 10));
    let (local, (_cache, remote)) = (
        pair.local(Backing::Heap, &vec![0; busy]),
        pair.remote("cache", Backing::Heap, &vec![1; busy]),
    );
    for len in 1..rdma::rounds(10, 3) {
        // A large read delays the announcements.
        let read = pair.near.read(pair.peer(), [Piece::new(local.at(0), remote.at(0), busy)]);
        let read = read.start().unwrap();
        replace_tensor(&pair.far, &mut tensor, len);
        let found = pair.near.find_memory(pair.peer(), "tensor", patience()).unwrap();
        assert_eq!(found.len(), len as u64);
        read.wait(patience()).unwrap();
    }
    assert!(pair.near.find_memory(pair.peer(), "tensor", Duration::ZERO).is_ok());
}

fn a_notification_during_connecting_overtakes_nothing(setup: Setup) {
    let (pair, mut tensor) = (setup.pair(), None);
    pair.far.connect(pair.near.name(), patience()).unwrap();
    for len in 1..rdma::rounds(10, 3) {
        pair.near.disconnect(pair.peer(), patience()).unwrap();
        let connecting = pair.near.start_connect(pair.peer(), patience()).unwrap();
        replace_tensor(&pair.far, &mut tensor, len);
        let _request = pair.far.notify(pair.near.name(), "changed").start().unwrap();
        pair.near.wait_notification(patience()).unwrap();
        connecting.wait(patience()).unwrap();
        assert_eq!(known_len(&pair.near, pair.peer()), Some(len as u64));
    }
}

fn notifications_do_not_wait_for_a_connection_that_has_ended(setup: Setup) {
    let (pair, mut tensor) = (setup.pair(), None);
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

fn waits_that_time_out_lose_no_notification(setup: Setup) {
    let (pair, count) = (setup.pair(), rdma::rounds(200_u8, 10));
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

fn departed_callers_leave_no_more_than_the_limit(setup: Setup) {
    let server = Engine::with_options(ANY_PORT, &setup.options(1).max_notifications(3)).unwrap();
    let outcomes = Vec::from_iter((0..5).map(|number| {
        let caller = setup.engine(0);
        caller.connect(server.name(), patience()).unwrap();
        caller.notify(server.name(), [number]).wait(patience()).map_err(|error| error.status())
    }));
    assert_eq!(outcomes, [&[Ok(()); 3][..], &[Err(Status::ExceedsLimit); 2]].concat());
    assert!(server.take_notifications().into_iter().flat_map(|it| it.bytes).eq(0..3));
}

/// Over two cables, what a cancelled write left on one could land after a later write on the other.
#[test]
fn a_cancelled_write_never_lands_on_a_later_one() {
    const LEN: usize = 8 << 20;
    const STRIDE: usize = 64 << 10;
    fn engine(name: &str) -> Engine {
        let config = Config::default().with("SECRET", "known to both hosts").unwrap();
        // An adapter would serve the stopped target, and cancelling on one costs the connection.
        let options =
            EngineOptions::new().config(config).protocols([Protocol::Tcp]).timeout(patience());
        Engine::with_options(name, &options).unwrap()
    }
    let target = |mut parent: Channel, ()| {
        let engine = engine("10.77.0.2:7000");
        let memory = engine.register(vec![0; LEN], MemoryOptions::named("m")).unwrap();
        while engine.wait_notification(patience()).unwrap().bytes == b"check" {
            assert!(memory.to_vec().unwrap().into_iter().step_by(STRIDE).all(|byte| byte == 2));
            parent.send(&());
        }
        parent.barrier();
    };
    let source = |mut parent: Channel, ()| {
        let (engine, peer) = (engine("10.77.0.1:0"), "10.77.0.2:7000");
        let [old, new] = [vec![1; LEN], vec![2]]
            .map(|bytes| engine.register(bytes, MemoryOptions::private()).unwrap());
        engine.connect(peer, patience()).unwrap();
        let remote = engine.find_memory(peer, "m", patience()).unwrap();
        let write_old = || engine.write(peer, [Piece::new(old.at(0), remote.at(0), LEN)]);
        for _ in 0..4 {
            (0..2).for_each(|_| write_old().wait(patience()).unwrap());
            parent.barrier();
            parent.recv::<()>();
            write_old().wait(Duration::from_millis(50)).unwrap_err();
            let places = remote.at(0).blocks(1, STRIDE as u64, LEN / STRIDE);
            let write_new = engine.write(peer, places.map(|(at, _)| Piece::new(new.at(0), at, 1)));
            let request = write_new.start().unwrap();
            assert!(!request.test_until(Duration::from_millis(10)));
            parent.barrier();
            request.wait(patience()).unwrap();
            engine.fence(peer).notify("check").wait(patience()).unwrap();
            parent.barrier();
        }
        engine.notify(peer, "over").wait(patience()).unwrap();
    };
    sandbox((), move |()| {
        let hosts = Host::pair();
        hosts[0].cable("eth1", &hosts[1], "eth1");
        hosts[0].assign("eth1", "10.78.0.1/24");
        hosts[1].assign("eth1", "10.78.0.2/24");
        let mut target = Process::new().on(&hosts[1]).spawn((), target);
        let mut source = Process::new().on(&hosts[0]).spawn((), source);
        for _ in 0..4 {
            source.barrier();
            target.stop();
            source.send(&());
            source.barrier();
            target.resume();
            target.recv::<()>();
            source.barrier();
        }
        source.join();
        target.barrier();
        target.join();
    });
}
