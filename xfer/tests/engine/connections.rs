//! Connecting and disconnecting.

use std::time::Duration;

use rucx_testkit::{Usage, patience, sandbox, until};
use rucx_xfer::{ConnectionState, Engine, MemoryOptions, Piece, Protocol, Status, Storage};

use crate::harness::{ANY_PORT, Backing, Setup};

crate::on_every_protocol!(
    both_sides_connect_at_once_and_leave_independently,
    a_disconnect_lets_transfers_finish
);

fn both_sides_connect_at_once_and_leave_independently(setup: Setup) {
    let (a, b) = (setup.engine(0), setup.engine(1));
    let requests = [
        a.start_connect(b.name(), patience()).unwrap(),
        b.start_connect(a.name(), patience()).unwrap(),
    ];
    requests.into_iter().for_each(|request| request.wait(patience()).unwrap());
    let expected =
        if setup.protocol == Protocol::RoceHost { "rc".into() } else { setup.protocol.to_string() };
    assert_eq!(a.statistics(b.name()).unwrap().transport, Some(&*expected));
    a.disconnect(b.name(), patience()).unwrap();
    assert!(matches!(a.connections()[..], [(_, ConnectionState::NotConnected)]));
    assert_eq!(
        a.notify(b.name(), "late").wait(patience()).unwrap_err().status(),
        Status::NotConnected
    );
    b.notify(a.name(), "still here").wait(patience()).unwrap();
    assert_eq!(a.wait_notification(patience()).unwrap().bytes, b"still here");
}

fn a_disconnect_lets_transfers_finish(setup: Setup) {
    let (pair, len) = (setup.pair(), 1 << 20);
    let (local, (memory, remote)) =
        (pair.local(Backing::Heap, &vec![5; len]), pair.remote("m", Backing::Heap, &vec![0; len]));
    let write = || pair.near.write(pair.peer(), [Piece::new(local.at(0), remote.at(0), len)]);
    let transfer = write().start().unwrap();
    pair.near.disconnect(pair.peer(), patience()).unwrap();
    transfer.wait(patience()).unwrap();
    assert!(memory.to_vec().unwrap() == vec![5; len]);
    pair.near.connect(pair.peer(), patience()).unwrap();
    assert_eq!(write().wait(patience()).unwrap_err().status(), Status::InvalidAddr);
}

#[test]
fn requests_wait_in_order_for_an_engine_that_is_not_up_yet() {
    sandbox((), |()| {
        let (engine, peer) = (Engine::new(ANY_PORT).unwrap(), "localhost:16000");
        let error = engine.connect(peer, Duration::from_millis(100)).unwrap_err();
        assert!(
            error.cause().contains(peer)
                && matches!(engine.connection(peer), ConnectionState::Failed(_)),
            "{error}"
        );

        let first = engine.start_connect(peer, patience()).unwrap();
        assert!(matches!(engine.connection(peer), ConnectionState::Connecting));
        let second = engine.start_disconnect(peer, patience()).unwrap();
        assert!(matches!(engine.connection(peer), ConnectionState::DisconnectPending));
        let third = engine.start_connect(peer, patience()).unwrap();
        assert!(matches!(engine.connection(peer), ConnectionState::ConnectPending));

        let early = engine.find_memory(peer, "cache", Duration::from_millis(5)).unwrap_err();
        assert_eq!(early.status(), Status::TimedOut, "{early}");

        let late = Engine::new(peer).unwrap();
        let _cache = late.register(vec![0; 8], MemoryOptions::named("cache")).unwrap();
        assert_eq!(engine.find_memory(peer, "cache", patience()).unwrap().len(), 8);
        [first, second, third].into_iter().for_each(|request| request.wait(patience()).unwrap());
        assert!(matches!(engine.connection(peer), ConnectionState::Connected));
        assert_eq!(engine.statistics(peer).unwrap().connections, 2);
    });
}

#[test]
fn a_bad_or_taken_name_is_refused_with_its_cause() {
    let first = Engine::new(ANY_PORT).unwrap();
    assert_eq!(Engine::new(first.name()).unwrap_err().status(), Status::Busy);
    assert!(Engine::new("127.0.0.1").unwrap_err().cause().contains("has no port"));
    let _memory = first.register(vec![], MemoryOptions::named("kv")).unwrap();
    for (name, status) in [("kv", Status::AlreadyExists), ("", Status::InvalidParam)] {
        let refusal = first.register(vec![1, 2], MemoryOptions::named(name)).unwrap_err();
        assert_eq!(refusal.status(), status);
        assert!(matches!(refusal.into_parts().1, Storage::Host(bytes) if *bytes == [1, 2]));
    }
    first.connect(first.name(), patience()).unwrap();
    assert_eq!(
        first.find_memory(first.name(), "other", Duration::from_millis(5)).unwrap_err().status(),
        Status::TimedOut
    );
}

#[test]
fn idle_engines_never_wake_and_dropped_ones_leave_nothing() {
    let mut child = rucx_testkit::spawn((), |mut parent, ()| {
        let round = |protocol| {
            let pair = Setup::new(protocol, None).pair();
            pair.near.notify(pair.peer(), "hello").wait(patience()).unwrap();
            pair
        };
        let before = Usage::now();
        let pairs = [Protocol::Shm, Protocol::Tcp].map(round);
        parent.barrier();
        parent.barrier();
        drop(pairs);
        until("everything has been given back", || Usage::now() == before);
    });
    child.barrier();
    until("a fifth of a second passes with no wake-up", || {
        let before = Usage::sleeps(child.pid());
        std::thread::sleep(Duration::from_millis(200));
        Usage::sleeps(child.pid()) == before
    });
    child.barrier();
    child.join();
}

#[test]
fn names_work_as_people_type_them() {
    use rucx_xfer::{Engine, MemoryOptions, Piece, Protocol};

    let [near, far] = [" '127.0.0.1 : 0', ", "LocalHost:0"].map(|name| Engine::new(name).unwrap());
    assert!(near.name().starts_with("127.0.0.1:") && far.name().starts_with("LocalHost:"));
    let (plain, typed) = (far.name(), &format!("\"{}\",\n", far.name()));
    let theirs = far.register(vec![7; 4], MemoryOptions::named("cache")).unwrap();
    let ours = near.register(vec![0; 4], MemoryOptions::private()).unwrap();
    near.connect(typed, patience()).unwrap();
    for (finding, reading) in [(plain, &typed[..]), (typed, plain)] {
        let remote = near.find_memory(finding, "cache", patience()).unwrap();
        near.read(reading, [Piece::new(ours.at(0), remote.at(0), 4)]).wait(patience()).unwrap();
    }
    assert_eq!(ours.to_vec().unwrap(), theirs.to_vec().unwrap());
    assert_eq!(near.statistics(typed).unwrap().transfers, 2);
    for name in ["127.0.0.1", "tcp://127.0.0.1:0", "::1:0", "127.0.0.1:0\u{202e}"] {
        assert!(Engine::new(name).unwrap_err().cause().contains(&format!("{name:?}")), "{name}");
    }
    assert_eq!(Protocol::parse_list("'SHM', \"tcp\",").unwrap(), [Protocol::Shm, Protocol::Tcp]);
}

#[test]
fn only_the_latest_peers_without_a_connection_are_remembered() {
    let pair = Setup::new(Protocol::Shm, None).pair();
    let name = |port: u16| format!("127.0.0.1:{port}");
    // Disconnecting from a stranger sends nothing.
    (1..=5000).for_each(|port| pair.near.disconnect(&name(port), patience()).unwrap());
    assert!(pair.near.connections().len() <= 2049);
    assert!(pair.near.statistics(&name(1)).is_none());
    assert!(pair.near.statistics(&name(5000 - 1023)).is_some());
    assert!(matches!(pair.near.connection(pair.peer()), ConnectionState::Connected));
}
