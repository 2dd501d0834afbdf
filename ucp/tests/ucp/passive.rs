//! Atomics at a target that makes no progress.

use std::time::Duration;

use rucx_testkit::{Usage, patience, require_rdma, spawn, until};
use rucx_ucp::*;

use crate::harness::{contents, context, drive, status};

struct Sides {
    initiator: Worker,
    /// Nothing calls its `progress` unless a test does.
    target: Worker,
    endpoint: Endpoint,
    region: Region,
}

impl Sides {
    fn new(case: &str) -> Self {
        let options = WorkerOptions::new().passive_targets(true);
        let initiator = Worker::new(&context(case, 0), &options).unwrap();
        let target = context(case, 1).worker().unwrap();
        let region = target.context().expose(vec![0_u8; 16], Access::ALL).unwrap();
        let endpoint = initiator.connect(&target.address()).unwrap();
        Self { initiator, target, endpoint, region }
    }

    fn word(&self, index: usize) -> u64 {
        u64::from_ne_bytes(contents(&self.region)[8 * index..][..8].try_into().unwrap())
    }

    fn fetch_add(&self, addend: u64) -> u64 {
        self.endpoint.fetch(AtomicOp::Add(addend), &self.region.key(), 0).wait(patience()).unwrap()
    }

    /// Lets the target's worker take in all that has been sent.
    fn catch_up(&self) {
        let marker = self.target.recv(1, vec![0_u8; 0]).start();
        let _send = self.endpoint.send(1, b"").start();
        drive(&[&self.initiator, &self.target], || marker.is_done());
    }
}

/// More than a connection's queue holds, and each takes effect once though the worker sees some too.
fn atomics_complete_at_a_target_that_sleeps(case: &str) {
    let sides = Sides::new(case);
    let (endpoint, key) = (&sides.endpoint, sides.region.key());
    assert_eq!(sides.fetch_add(5), 0);
    for round in 0..40 {
        assert_eq!(sides.fetch_add(2), 5 + round);
        endpoint.update(AtomicOp::Add(u64::MAX), &key, 0).wait(patience()).unwrap();
        endpoint.flush().wait(patience()).unwrap();
        assert_eq!(sides.word(0), 6 + round);
    }
    sides.catch_up();
    assert_eq!([sides.fetch_add(1), sides.fetch_add(1)], [45, 46]);

    sides.catch_up();
    sides.fetch_add(0);
    sides.catch_up();
    let updates =
        Vec::from_iter((0..300).map(|_| endpoint.update(AtomicOp::Add(1), &key, 8).start()));
    endpoint.fence().unwrap();
    let swap = endpoint.fetch(AtomicOp::Swap(7), &key, 8).width(Width::U32);
    assert_eq!(swap.wait(patience()).unwrap(), 300);
    endpoint.flush().wait(patience()).unwrap();
    assert!(updates.iter().all(Request::is_done));
    sides.catch_up();
    assert_eq!([sides.word(0), sides.word(1)], [47, 7]);
}

fn a_flush_reports_what_a_sleeping_target_refuses(case: &str) {
    let sides = Sides::new(case);
    let revoked = sides.target.context().expose(vec![0_u8; 8], Access::ALL).unwrap().key();
    // The first is repeated out of band, and the second goes only there.
    for _ in 0..2 {
        sides.endpoint.update(AtomicOp::Add(1), &revoked, 0).wait(patience()).unwrap();
        assert_eq!(status(sides.endpoint.flush().wait(patience())), Status::InvalidAddr);
    }
    let fetch = sides.endpoint.fetch(AtomicOp::Add(1), &revoked, 0);
    assert_eq!(status(fetch.wait(patience())), Status::InvalidAddr);
    sides.catch_up();
    assert_eq!(sides.fetch_add(1), 0);
    sides.endpoint.flush().wait(patience()).unwrap();
}

/// The news comes by two routes, and may race with the worker's answer to the flush.
fn one_flush_reports_a_refusal_when_the_target_wakes(case: &str) {
    let sides = Sides::new(case);
    let revoked = sides.target.context().expose(vec![0_u8; 8], Access::ALL).unwrap().key();
    sides.catch_up();
    for key in [&revoked, &sides.region.key()] {
        sides.endpoint.update(AtomicOp::Add(1), key, 0).wait(patience()).unwrap();
    }
    let flush = sides.endpoint.flush().start();
    drive(&[&sides.initiator], || sides.word(0) == 1);
    drive(&[&sides.target, &sides.initiator], || flush.is_done());
    assert_eq!(status(flush.wait(patience())), Status::InvalidAddr);
    sides.catch_up();
    assert_eq!(sides.fetch_add(1), 1);
    sides.endpoint.flush().wait(patience()).unwrap();
}

#[test]
fn on_shm_and_tcp() {
    for case in ["shm", "tcp"] {
        atomics_complete_at_a_target_that_sleeps(case);
        a_flush_reports_what_a_sleeping_target_refuses(case);
        one_flush_reports_a_refusal_when_the_target_wakes(case);
    }
}

#[test]
fn on_rc() {
    require_rdma!();
    atomics_complete_at_a_target_that_sleeps("rc");
    a_flush_reports_what_a_sleeping_target_refuses("rc");

    // The adapter carries out the put, so nothing here needs the target.
    let sides = Sides::new("rc");
    for value in 1..4_u64 {
        sides.endpoint.put(&value.to_ne_bytes(), &sides.region.key(), 0).wait(patience()).unwrap();
        sides.endpoint.fence().unwrap();
        assert_eq!(sides.fetch_add(10), value);
        sides.endpoint.fence().unwrap();
    }
}

#[test]
fn an_atomic_does_not_overtake_an_emulated_put_and_wakes_nobody_meanwhile() {
    let child = spawn((), |_, ()| {
        let sides = Sides::new("shm");
        let (endpoint, key) = (&sides.endpoint, sides.region.key());
        endpoint.put(&9_u64.to_ne_bytes(), &key, 0).wait(patience()).unwrap();
        endpoint.fence().unwrap();
        let fetch = endpoint.fetch(AtomicOp::Add(1), &key, 0).start();
        until("the timer to stop", || {
            let before = Usage::sleeps(std::process::id());
            assert!(!fetch.test_until(Duration::from_millis(200)));
            Usage::sleeps(std::process::id()) - before < 5
        });
        assert_eq!(sides.word(0), 0);
        drive(&[&sides.initiator, &sides.target], || fetch.is_done());
        assert_eq!(fetch.wait(patience()).unwrap(), 9);
    });
    child.join();
}

#[test]
fn no_update_is_lost_while_the_target_comes_and_goes() {
    const ROUNDS: u64 = 12;
    let target = context("shm,tcp", 1).worker().unwrap();
    let region = target.context().expose(vec![0_u8; 8], Access::ALL).unwrap();
    let (address, key) = (&target.address(), &region.key());
    std::thread::scope(|scope| {
        let initiators = ["shm", "tcp"].map(|case| {
            scope.spawn(move || {
                let options = WorkerOptions::new().passive_targets(true);
                let worker: Worker = Worker::new(&context(case, 0), &options).unwrap();
                let endpoint = worker.connect(address).unwrap();
                for _ in 0..ROUNDS {
                    for _ in 0..99 {
                        endpoint.update(AtomicOp::Add(1), key, 0).wait(patience()).unwrap();
                    }
                    endpoint.fetch(AtomicOp::Add(1), key, 0).wait(patience()).unwrap();
                    std::thread::sleep(Duration::from_millis(7));
                }
                endpoint.flush().wait(patience()).unwrap();
            })
        });
        while !initiators.iter().all(|it| it.is_finished()) {
            while target.progress() > 0 {}
            std::thread::sleep(Duration::from_millis(13));
        }
    });
    while target.progress() > 0 {}
    assert_eq!(contents(&region), (2 * 100 * ROUNDS).to_ne_bytes());
}
