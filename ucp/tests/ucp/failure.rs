//! Peers that die, stop or leave, in processes of their own.

use std::time::Duration;

use rucx_testkit::{for_seeds, patience, pattern, rdma, spawn};
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    connections: a_peer_that_goes_away_fails_all_that_is_pending,
    a_send_to_a_stopped_peer_gives_its_buffer_back,
    a_cancel_that_races_a_receive_has_one_outcome,
    a_receive_from_a_stopped_peer_gives_its_buffer_back,
    done_means_arrived,
    a_flush_towards_a_killed_target_fails,
    an_old_key_means_nothing_to_a_new_process,
);

fn huge() -> usize {
    rdma::rounds(64 << 20, 2 << 20)
}

/// Posts one of each kind of operation that needs the peer, and checks how they end after `strike`.
pub(crate) fn lose_the_peer(mut far: Far, strike: impl FnOnce(&mut Far)) {
    far.call((), |side, ()| side.endpoint.send(1, b"last").wait(patience()).unwrap());
    // A message that is still on its way may be lost with its sender.
    far.endpoint.probe(1).wait(patience()).unwrap();
    let sends = [8, large()].map(|len| far.endpoint.send_sync(7, vec![3_u8; len]).start());
    let receive = far.endpoint.recv(2, vec![4_u8; 8]).start();
    let read = far.endpoint.read(vec![0_u8; 8]).start();
    let from_anyone = far.worker.recv(2, vec![0_u8; 8]).start();
    strike(&mut far);

    let failed =
        |result: Result<()>| assert!(status(result.clone()).is_peer_failure(), "{result:?}");
    for (send, len) in sends.into_iter().zip([8, large()]) {
        let (result, buffer) = send.wait(patience());
        failed(result);
        assert_eq!(buffer.len(), len);
    }
    failed(receive.wait(patience()).0.map(drop));
    failed(read.wait(patience()).0.map(drop));
    assert!(!from_anyone.test());
    assert_eq!(far.endpoint.recv(1, &mut [0_u8; 4]).wait(Duration::ZERO).unwrap().len, 4);
    failed(far.endpoint.recv(1, &mut [0_u8; 4]).wait(Duration::ZERO).map(drop));
    failed(far.endpoint.send(1, b"").wait(Duration::ZERO));
    failed(far.endpoint.flush().wait(Duration::ZERO));
    far.endpoint.close().wait(Duration::ZERO).unwrap();
}

fn a_peer_that_goes_away_fails_all_that_is_pending(case: &str) {
    lose_the_peer(Far::new(case), |far| far.child.kill());
    lose_the_peer(Far::new(case), |far| {
        far.child.start_call((), |_: &mut Side, ()| -> () { std::process::exit(0) })
    });
}

#[test]
fn a_dialled_peer_gets_shared_memory_and_its_death_is_seen() {
    let server = Context::new(Config::default()).unwrap().worker().unwrap();
    let listener = server.listen("127.0.0.1:0").unwrap();
    let mut child = spawn(listener.local_addr().to_string(), |mut parent, address| {
        let endpoint =
            Context::new(Config::default()).unwrap().worker().unwrap().dial(address).unwrap();
        endpoint
            .send(
                1,
                endpoint
                    .connected()
                    .wait(patience())
                    .and(endpoint.info())
                    .unwrap()
                    .transport
                    .unwrap(),
            )
            .wait(patience())
            .unwrap();
        parent.barrier();
    });
    let (endpoint, mut transport) = (listener.accept().wait(patience()).unwrap(), [0_u8; 3]);
    endpoint.recv(1, &mut transport).wait(patience()).unwrap();
    assert_eq!((&transport, endpoint.info().unwrap().transport), (b"shm", Some("shm")));
    child.kill();
    assert!(endpoint.disconnected().wait(patience()).unwrap().status().is_peer_failure());
}

/// The result of the child's oldest receive, and the values that its buffer then has.
fn finish_receive(far: &mut Far, is_due: bool) -> (bool, Vec<u8>) {
    far.call(is_due, |side, is_due| {
        let receive = side.receives.remove(0);
        if !is_due && !receive.test_until(Duration::from_millis(300)) {
            receive.cancel();
        }
        let (result, buffer) = receive.wait(patience());
        let has = |value: &u8| buffer.contains(value);
        (result.is_ok(), [0, 1, 2].into_iter().filter(has).collect())
    })
}

fn post_receive(far: &mut Far) {
    far.call(huge(), |side, len| side.receives.push(side.worker.recv(7, vec![0; len]).start()));
}

fn a_send_to_a_stopped_peer_gives_its_buffer_back(case: &str) {
    for (is_allocated, is_under_way) in [(false, false), (false, true), (true, false)] {
        let mut far = Far::new(case);
        let context = far.worker.context();
        let memory = match is_allocated {
            true => context.allocate(huge(), Access::ALL).unwrap(),
            false => context.expose(vec![0; huge()], Access::empty()).unwrap(),
        };
        memory.write(0, &vec![1; huge()]).unwrap();
        post_receive(&mut far);
        let source = memory.slice(0, huge()).unwrap();
        let send = if is_under_way {
            let send = far.endpoint.send(7, source).start();
            far.call((), |side, ()| {
                drive(&[&side.worker], || {
                    side.endpoint.info().unwrap().counters.messages_received == 1
                })
            });
            far.child.stop();
            send
        } else {
            far.child.stop();
            far.endpoint.send(7, source).start()
        };
        send.cancel();
        let result = send.wait(Duration::from_millis(50)).0;
        if let Err(error) = &result {
            assert!(
                error.status() == Status::TimedOut && error.cause().contains("delivery is unknown"),
                "{error}"
            );
        }
        assert!(result.is_err() || is_under_way);
        memory.write(0, &vec![2; huge()]).unwrap();
        far.child.resume();
        let (arrived, values) = finish_receive(&mut far, result.is_ok());
        assert!(!arrived || values == [1], "a later write was delivered");
        assert!(arrived || result.is_err());
    }
}

fn a_cancel_that_races_a_receive_has_one_outcome(case: &str) {
    let mut far = Far::new(case);
    for_seeds(3, |rng| {
        let send = far.endpoint.send(7, vec![1_u8; huge()]).start();
        far.child.start_call(huge(), |side: &mut Side, len| {
            side.receives.push(side.worker.recv(7, vec![0; len]).start())
        });
        std::thread::sleep(Duration::from_micros(rng.u64(..4000)));
        send.cancel();
        far.child.recv::<()>();
        match status(send.wait(patience()).0) {
            Status::Ok => assert_eq!(finish_receive(&mut far, true), (true, vec![1])),
            other => {
                assert_eq!(
                    (other, finish_receive(&mut far, false)),
                    (Status::Canceled, (false, vec![0]))
                )
            }
        }
    });
}

fn a_receive_from_a_stopped_peer_gives_its_buffer_back(case: &str) {
    let mut far = Far::new(case);
    far.call(huge(), |side, len| drop(side.endpoint.send(7, vec![1_u8; len]).start()));
    far.worker.probe(7).wait(patience()).unwrap();
    let receive = far.worker.recv(7, vec![0_u8; huge()]).start();
    std::thread::sleep(Duration::from_millis(20));
    far.child.stop();
    let (result, mut buffer) = receive.wait(Duration::from_millis(50));
    assert!(status(result) == Status::TimedOut || !buffer.contains(&0));
    buffer.fill(0);
    far.child.resume();
    if case != "rc" {
        far.call((), |side, ()| side.endpoint.send(8, b"").wait(patience()).unwrap());
        far.endpoint.recv(8, &mut [0_u8; 0]).wait(patience()).unwrap();
        far.call((), |side, ()| side.endpoint.close().wait(patience()).unwrap());
    }
    assert!(!buffer.contains(&1));
}

fn done_means_arrived(case: &str) {
    let mut far = Far::new(case);
    let key = far.expose(huge());
    for (seed, is_acknowledged) in [(1, false), (2, true)] {
        let put = far.endpoint.put(pattern::bytes(seed, huge()), &key, 0);
        match is_acknowledged {
            true => put.acknowledged().wait(patience()).unwrap(),
            false => {
                put.wait(patience()).and_then(|()| far.endpoint.flush().wait(patience())).unwrap()
            }
        }
        // Stopped, the target can take in nothing more before it looks.
        far.child.stop();
        far.child.start_call(seed, |side: &mut Side, seed| {
            pattern::check(&contents(&side.regions[0]), seed)
        });
        far.child.resume();
        far.child.recv::<()>();
    }
}

fn a_flush_towards_a_killed_target_fails(case: &str) {
    let mut far = Far::new(case);
    let key = far.expose(huge());
    // An adapter serves a stopped process, so there the target is dead already, but unnoticed.
    if case == "rc" {
        far.child.kill()
    } else {
        far.child.stop()
    }
    let put = far.endpoint.put(vec![1_u8; huge()], &key, 0).start();
    let get = far.endpoint.get(vec![0_u8; huge()], &key, 0).start();
    let flush = far.endpoint.flush().start();
    if case != "rc" {
        assert!(!flush.test_until(Duration::from_millis(20)));
        far.child.kill();
    }
    assert!(status(flush.wait(patience())) != Status::Ok && get.wait(patience()).0.is_err());
    assert_eq!(put.wait(patience()).1.len(), huge());
    far.endpoint.disconnected().wait(patience()).unwrap();
    assert!(far.worker.flush().wait(patience()).is_err());
    far.worker.flush().wait(patience()).unwrap();
}

fn an_old_key_means_nothing_to_a_new_process(case: &str) {
    let old_key = Far::new(case).expose(8);
    let mut far = Far::new(case);
    let key = far.expose(8);
    assert_eq!(
        status(far.endpoint.put(b"x", &old_key, 0).acknowledged().wait(patience())),
        Status::InvalidAddr
    );
    assert_eq!(far.endpoint.fetch(AtomicOp::Add(0), &key, 0).wait(patience()).unwrap(), 0);
}
