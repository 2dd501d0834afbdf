//! What operations cost, counted and not timed.

use std::cell::Cell;
use std::rc::Rc;

use rucx_testkit::{patience, rdma, require_rdma, skip, spawn, system_calls, until_no_allocation};
use rucx_uct::{AtomicOp, Width};

use crate::TRANSPORTS;
use crate::side::{RECORDED, contents, drive, pair};

#[test]
fn messages_allocate_nothing() {
    let ports = require_rdma!();
    for &transport in TRANSPORTS {
        let [here, there] = pair(transport, ports);
        let endpoint = here.connect(there.interface.address());
        let arrived = Rc::new(Cell::new(0));
        let counter = arrived.clone();
        there.interface.set_handler(RECORDED, move |_| counter.set(counter.get() + 1));
        let payload = [7; 1000];
        let burst = |count: usize| {
            let goal = arrived.get() + count;
            for index in 0..count {
                let send = || match index % 2 {
                    0 => endpoint.am_short(RECORDED, 0, &payload[..8]),
                    _ => endpoint.am_bcopy(RECORDED, 0, &[(&payload).into()]),
                };
                drive(&[&here, &there], "room", || send().is_ok());
            }
            drive(&[&here, &there], "the messages", || arrived.get() == goal);
        };
        until_no_allocation(|| (0..20).for_each(|_| burst(16)));
    }
}

#[test]
fn puts_gets_and_atomics_allocate_nothing() {
    let [here, there] = pair("rc", require_rdma!());
    let endpoint = here.connect(there.interface.address());
    let (local, remote) = (here.region(vec![1; 1024]), there.region(vec![0; 2048]));
    let key = remote.key();
    let round = |_| {
        let requests = endpoint.batch(|| {
            endpoint.put_short(&[1], &key, 8).unwrap();
            [
                endpoint.put_zcopy(local.clone(), &key, 1024).unwrap(),
                endpoint.get_zcopy(local.clone(), &key, 1024).unwrap(),
                endpoint.get_bcopy(local.clone(), &key, 1024).unwrap(),
            ]
        });
        let fetch = endpoint.atomic_fetch(AtomicOp::Add(1), Width::U64, &key, 0).unwrap();
        requests.unwrap().into_iter().for_each(|request| drop(request.wait(patience()).unwrap()));
        fetch.wait(patience()).unwrap();
        endpoint.flush(patience()).unwrap();
    };
    let mut rounds = 0_u64;
    until_no_allocation(|| {
        (0..30).for_each(round);
        rounds += 30;
    });
    assert_eq!(contents(&remote)[..8], rounds.to_ne_bytes());
}

/// Soft-RoCE's doorbell is a system call, so it can be counted from outside.
#[test]
fn a_batch_rings_one_doorbell() {
    let ports = require_rdma!().map(str::to_owned);
    if !rdma::emulated() {
        skip!(
            rdma::NO_DEVICE.to_owned() + " whose doorbell is a system call",
            "`cargo xtask vm` has one"
        );
    }
    let child = spawn(ports, |_, ports: [String; 2]| {
        let [here, there] = pair("rc", [&ports[0], &ports[1]]);
        let endpoint = here.connect(there.interface.address());
        let (source, target) = (here.region(vec![3; 1024]), there.region(vec![0; 2048]));
        let key = target.key();
        let operations = || {
            for offset in 0..4 {
                endpoint.put_unsignalled(&source, &key, 1024).unwrap();
                endpoint.put_short(&[2], &key, 8 + offset).unwrap();
                endpoint.atomic_post(AtomicOp::Add(1), Width::U64, &key, 0).unwrap();
                endpoint.am_short(RECORDED, offset, &[]).unwrap();
            }
        };
        let doorbells = |action: &dyn Fn()| {
            let calls = system_calls(action);
            endpoint.flush(patience()).unwrap();
            calls.iter().filter(|&&call| call == rucx_testkit::libc::SYS_write).count()
        };
        assert_eq!(doorbells(&operations), 16);
        assert_eq!(doorbells(&|| endpoint.batch(operations).unwrap()), 1);

        drive(&[&there], "the messages", || there.messages() == 8);
        let bytes = contents(&target);
        assert_eq!(
            (&bytes[..8], &bytes[8..12], &bytes[1024..]),
            (&8u64.to_ne_bytes()[..], &[2; 4][..], &[3; 1024][..])
        );
    });
    child.join_long();
}
