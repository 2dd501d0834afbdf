//! Targets that are killed, stopped and replaced.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake};
use std::time::Duration;

use rucx_testkit::{patience, pattern, rdma, until};
use rucx_xfer::{
    ConnectionState, Engine, Memory, MemoryOptions, Piece, Protocol, RequestState, Status,
};

use crate::harness::{ANY_PORT, Setup, restartable};

crate::on_every_protocol!(
    a_killed_target_fails_its_transfers_and_its_replacement_takes_nothing_stale,
    a_stopped_target_times_out_and_never_gets_later_bytes,
);

fn a_killed_target_fails_its_transfers_and_its_replacement_takes_nothing_stale(setup: Setup) {
    let (engine, len) = (setup.engine(0), rdma::rounds(8 << 20, 256 << 10));
    let local = engine.register(vec![0; len], MemoryOptions::private()).unwrap();
    let (mut target, peer) = setup.target(&restartable(), len);
    let mut stale = None;
    for _ in 0..rdma::rounds(5, 2) {
        engine.connect(&peer, patience()).unwrap();
        let remote = engine.find_memory(&peer, "cache", patience()).unwrap();
        if let Some(stale) = stale.replace(remote.clone()) {
            let error = engine
                .write(&peer, [Piece::new(local.at(1), stale.at(0), 64)])
                .wait(patience())
                .unwrap_err();
            assert_eq!(error.status(), Status::InvalidAddr);
        }
        let whole = [Piece::new(local.at(0), remote.at(0), len)];
        engine.read(&peer, whole).wait(patience()).unwrap();
        assert!(local.to_vec().unwrap() == pattern::bytes(1, len));

        // Its notification keeps the transfer open, even where an adapter needs no process.
        target.stop();
        let transfer = engine.write(&peer, whole).notify("done").start().unwrap();
        target.kill();
        let error = transfer.wait(patience()).unwrap_err();
        assert!(error.status().is_peer_failure(), "{error:?}");
        until("the loss shows", || matches!(engine.connection(&peer), ConnectionState::Failed(_)));
        target = setup.target(&peer, len).0;
    }
}

fn a_stopped_target_times_out_and_never_gets_later_bytes(setup: Setup) {
    let (engine, len) = (setup.engine(0), rdma::rounds(24 << 20, 256 << 10));
    let local = engine.register(vec![1; len], MemoryOptions::private()).unwrap();
    let (mut target, peer) = setup.target(ANY_PORT, len);
    engine.connect(&peer, patience()).unwrap();
    let remote = engine.find_memory(&peer, "cache", patience()).unwrap();
    let whole = [Piece::new(local.at(0), remote.at(0), len)];
    target.stop();

    let timed = engine
        .write(&peer, whole)
        .notify("never")
        .timeout(Duration::from_millis(100))
        .start()
        .unwrap();
    assert!(timed.test_until(patience()) && matches!(timed.state(), RequestState::TimedOut));
    assert_eq!(timed.wait(patience()).unwrap_err().status(), Status::TimedOut);
    // An adapter serves a stopped process, and cancelling on one costs the connection.
    if setup.protocol == Protocol::RoceHost {
        return;
    }
    let (soon, started) = (Duration::from_millis(10), engine.read(&peer, whole).start().unwrap());
    assert!(!started.test_until(soon) && !started.test());
    assert_eq!(started.wait(soon).unwrap_err().status(), Status::TimedOut);
    assert_eq!(engine.read(&peer, whole).wait(soon).unwrap_err().status(), Status::TimedOut);

    let cancelled = engine.read(&peer, whole).start().unwrap();
    let (error, local) = local.deregister().unwrap_err().into_parts();
    assert_eq!(
        (error.status(), cancelled.cancel().unwrap_err().status()),
        (Status::Busy, Status::Canceled)
    );
    assert!(matches!(cancelled.state(), RequestState::Canceled));

    local.write(0, &vec![2; len]).unwrap();
    target.resume();
    engine.fence(&peer).notify("fenced").wait(patience()).unwrap();
    let (notifications, late) =
        target.call(len, |(engine, memory): &mut (Engine, Memory), len: usize| {
            let late = memory
                .to_vec()
                .unwrap()
                .iter()
                .zip(pattern::bytes(1, len))
                .filter(|&(&now, was)| now != was && now != 1)
                .count();
            (
                engine
                    .take_notifications()
                    .into_iter()
                    .map(|notification| notification.bytes)
                    .collect::<Vec<_>>(),
                late,
            )
        });
    assert_eq!((notifications, late), (vec![b"fenced".to_vec()], 0));
    assert!(local.to_vec().unwrap() == vec![2; len], "a cancelled read wrote to its buffer");
}

#[test]
fn dropping_an_engine_ends_its_requests_and_frees_its_memory() {
    let setup = Setup::new(Protocol::Tcp, None);
    let (engine, (mut target, peer)) = (setup.engine(0), setup.target(ANY_PORT, 64));
    let local = engine.register(vec![1; 64], MemoryOptions::default()).unwrap();
    engine.connect(&peer, patience()).unwrap();
    let remote = engine.find_memory(&peer, "cache", patience()).unwrap();
    target.stop();
    let request = engine.read(&peer, [Piece::new(local.at(0), remote.at(0), 64)]).start().unwrap();
    drop(engine);
    assert_eq!(request.wait(patience()).unwrap_err().status(), Status::Canceled);
    local.deregister().unwrap();
}

#[test]
fn a_waker_that_panics_does_not_stop_the_engine() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("this waker is meant to panic");
        }
    }
    let setup = Setup::new(Protocol::Tcp, None);
    let (engine, (mut target, peer)) = (setup.engine(0), setup.target(ANY_PORT, 64));
    engine.connect(&peer, patience()).unwrap();
    for _ in 0..2 {
        target.stop();
        let mut request = pin!(engine.notify(&peer, "hello").start().unwrap());
        let waker = Arc::new(Panics).into();
        assert!(request.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        target.resume();
        until("the engine's thread ends it", || matches!(request.state(), RequestState::Completed));
    }
}
