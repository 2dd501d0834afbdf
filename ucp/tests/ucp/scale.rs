//! Thousands of endpoints and allocations, under the usual limit on descriptors.

use std::time::Duration;

use rucx_testkit::{Usage, heap_bytes, patience, restrict, spawn, until};
use rucx_ucp::raw::{Core, Data, Fill, Outcome, Posted, SendMode};
use rucx_ucp::*;

use crate::harness::{Far, context, drive};

fn core(case: &str) -> Core {
    Core::new(&context(case, 0), &WorkerOptions::new()).unwrap()
}

fn connect_lazily(from: &mut Core, to: &Core) -> EndpointId {
    from.connect_lazily(to.address(), &ConnectOptions::new()).unwrap()
}

fn finish([own, other]: [&mut Core; 2], posted: Posted) -> Outcome {
    let request = match posted {
        Posted::Done(outcome) => return outcome,
        Posted::Pending(request) => request,
    };
    let mut outcome = None;
    until("the operation to complete", || {
        _ = (own.progress(), other.progress());
        outcome = own.take(request);
        outcome.is_some()
    });
    outcome.unwrap()
}

fn write(cores: [&mut Core; 2], endpoint: EndpointId, byte: &'static u8) {
    // SAFETY: the byte is static.
    let posted = unsafe { cores[0].stream_send(endpoint, Data::host(byte, 1)) }.unwrap();
    finish(cores, posted).into_result().unwrap();
}

fn read(cores: [&mut Core; 2], endpoint: EndpointId) -> Result<u8> {
    let mut byte = 0;
    // SAFETY: the read is over before the byte is used.
    let posted = unsafe { cores[0].stream_recv(endpoint, Data::host(&raw mut byte, 1), Fill::All) };
    finish(cores, posted?).into_result().map(|_| byte)
}

/// The address of a worker like that of `model`, with another id. Nothing may dial it.
fn renamed(model: &Address, worker: u64) -> Address {
    // The list of interfaces follows a header and its length, and has a checksum of its own.
    let (mut bytes, old) = (model.to_bytes(), model.worker_id().to_le_bytes());
    let list = 12..12 + usize::from(u16::from_le_bytes([bytes[10], bytes[11]]));
    let mut interfaces = rucx_uct::Address::list_from_bytes(&bytes[list.clone()]).unwrap();
    for interface in &mut interfaces {
        let mut bytes = interface.to_bytes();
        let at = bytes.windows(8).position(|window| window == old).unwrap();
        bytes[at..][..8].copy_from_slice(&worker.to_le_bytes());
        *interface = rucx_uct::Address::from_bytes(&bytes).unwrap();
    }
    bytes[list].copy_from_slice(&rucx_uct::Address::list_to_bytes(&interfaces));
    Address::from_bytes(&bytes).unwrap()
}

#[test]
fn idle_endpoints_take_no_descriptor_and_little_memory() {
    const COUNT: usize = 10_000;
    /// What is left of 1 KiB besides libucp's handle.
    const MAX_BYTES: usize = 1024 - 112;
    spawn((), |_, ()| {
        let (mut own, peer) =
            (core("self,shm,tcp NET_DEVICES=lo"), core("self,shm,tcp NET_DEVICES=lo"));
        let mut ids = Vec::with_capacity(COUNT);
        let (level, heap) = (Usage::now().descriptors, heap_bytes());
        for worker in 1..=COUNT as u64 {
            let address = renamed(peer.address(), worker);
            ids.push(own.connect_lazily(&address, &ConnectOptions::new()).unwrap());
        }
        let each = (heap_bytes() - heap) / COUNT;
        println!("{each} bytes each, with {} of address", peer.address().to_bytes().len());
        assert!(each <= MAX_BYTES, "{each} bytes each");
        assert_eq!(own.endpoint_info(ids[0]).unwrap().transport, Some("shm"));
        own.fence(ids[0]).unwrap();
        assert!(matches!(own.flush_all(), Ok(Posted::Done(Outcome { error: None, .. }))));
        assert_eq!((own.progress(), Usage::now().descriptors), (0, level));
        for id in ids {
            assert!(matches!(own.close(id), Ok(Posted::Done(Outcome { error: None, .. }))));
        }
        assert!(!own.has_events());
    })
    .join_long();
}

#[test]
fn a_lazy_endpoint_that_no_transport_reaches_fails_at_once() {
    let (mut own, peer) = (core("shm"), core("tcp"));
    let error = own.connect_lazily(peer.address(), &ConnectOptions::new()).unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
}

#[test]
fn lazy_endpoints_pair_in_the_order_of_their_making_and_not_of_their_use() {
    for case in ["shm", "tcp"] {
        let (a, b) = (&mut core(case), &mut core(case));
        let to_b = [(); 3].map(|()| connect_lazily(a, b));
        let to_a = [(); 2].map(|()| connect_lazily(b, a));
        write([a, b], to_b[2], &2);
        write([b, a], to_a[1], &1);
        write([a, b], to_b[0], &0);
        let last = connect_lazily(b, a);
        assert_eq!(read([b, a], last).unwrap(), 2);
        assert_eq!(read([a, b], to_b[1]).unwrap(), 1);
        assert_eq!(read([b, a], to_a[0]).unwrap(), 0);
    }
}

#[test]
fn an_endpoint_that_was_closed_while_idle_keeps_its_place_and_its_peer_hears_of_it() {
    let (a, b) = (&mut core("shm"), &mut core("shm"));
    let (closed, orphan) = (connect_lazily(a, b), connect_lazily(b, a));
    assert!(matches!(a.close(closed), Ok(Posted::Done(_))));
    assert_eq!(read([b, a], orphan).unwrap_err().status(), Status::NotConnected);
    // The other direction still works.
    // SAFETY: there are no bytes.
    let posted = unsafe { b.tag_send(orphan, 7, Data::empty(), SendMode::Auto) }.unwrap();
    finish([b, a], posted).into_result().unwrap();
    // SAFETY: as above.
    let posted = unsafe { a.tag_recv(7.into(), Data::empty()) }.unwrap();
    finish([a, b], posted).into_result().unwrap();

    let (to_b, to_a) = (connect_lazily(a, b), connect_lazily(b, a));
    write([a, b], to_b, &5);
    assert_eq!(read([b, a], to_a).unwrap(), 5);
}

#[test]
fn the_first_use_of_an_endpoint_whose_peer_has_gone_fails() {
    let (a, other) = (&mut core("shm"), &mut core("shm"));
    let endpoint = connect_lazily(a, &core("shm"));
    let posted = a.flush(endpoint).unwrap();
    assert_eq!(finish([a, other], posted).into_result().unwrap_err().status(), Status::Unreachable);

    let endpoint = connect_lazily(a, &core("shm"));
    // SAFETY: there are no bytes.
    let posted = unsafe { a.tag_send(endpoint, 7, Data::empty(), SendMode::Auto) };
    let sent = posted.and_then(|posted| finish([a, other], posted).into_result());
    assert_eq!(sent.unwrap_err().status(), Status::Unreachable);
}

#[test]
fn the_first_send_on_an_idle_endpoint_leaves_with_no_further_call() {
    for case in ["shm", "tcp"] {
        let (a, b, bystander) = (&mut core(case), &mut core(case), &mut core(case));
        // On a loaded machine a handshake may outlast the send's wait, so there are several tries.
        until("a first send to leave within its call", || {
            let endpoint = connect_lazily(a, b);
            // SAFETY: there are no bytes.
            let posted = unsafe { a.tag_send(endpoint, 7, Data::empty(), SendMode::Auto) }.unwrap();
            let has_left = a.endpoint_info(endpoint).unwrap().counters.messages_sent == 1;
            if !has_left {
                finish([a, b], posted).into_result().unwrap();
            }
            // SAFETY: as above.
            let posted = unsafe { b.tag_recv(7.into(), Data::empty()) }.unwrap();
            finish([b, bystander], posted).into_result().unwrap();
            has_left
        });
    }
}

#[test]
fn the_first_send_to_a_stopped_peer_returns_and_arrives_later() {
    spawn((), |_, ()| {
        let mut far = Far::new("shm");
        let address: Address =
            far.call((), |side, ()| side.worker.address().to_string()).parse().unwrap();
        let (own, bystander) = (&mut core("shm"), &mut core("shm"));
        let endpoint = own.connect_lazily(&address, &ConnectOptions::new()).unwrap();
        far.child.stop();
        // SAFETY: there are no bytes.
        let posted = unsafe { own.tag_send(endpoint, 7, Data::empty(), SendMode::Auto) }.unwrap();
        assert!(matches!(posted, Posted::Pending(_)));
        far.child.resume();
        finish([own, bystander], posted).into_result().unwrap();
        far.call((), |side, ()| _ = side.worker.recv(7, vec![0_u8; 1]).wait(patience()).unwrap());
    })
    .join_long();
}

#[test]
fn dials_to_a_stopped_peer_take_turns_and_hold_up_no_other() {
    spawn((), |_, ()| {
        let mut far = Far::new("shm");
        let address: Address =
            far.call((), |side, ()| side.worker.address().to_string()).parse().unwrap();
        let other = context("shm", 1).worker().unwrap();
        far.child.stop();
        let (level, start) = (Usage::now().descriptors, std::time::Instant::now());
        let stuck = Vec::from_iter((0..80).map(|_| far.worker.connect(&address).unwrap()));
        // Each second lets another 32 start, and a dial holds at most six descriptors.
        let held = Usage::now().descriptors - level;
        assert!(held <= 32 * 6 * (1 + start.elapsed().as_secs() as usize), "{held} descriptors");
        // Its turn comes after two seconds, and only the timer wakes the worker for it.
        let last = far.worker.connect(&other.address()).unwrap();
        last.connected().wait(patience()).unwrap();
        assert!(start.elapsed() >= Duration::from_secs(2));
        far.child.resume();
        stuck.iter().for_each(|endpoint| endpoint.connected().wait(patience()).unwrap());
    })
    .join_long();
}

#[test]
fn a_thousand_dials_at_once_all_connect_under_the_usual_limit() {
    for case in ["shm", "tcp"] {
        spawn(case.to_owned(), |_, case| {
            if restrict::usual_descriptors() < 8192 {
                rucx_testkit::skip!("the hard limit on descriptors is under 8,192", "raise it");
            }
            let [own, peer] = [0, 1].map(|side| context(&case, side).worker().unwrap());
            let address = peer.address();
            let mut endpoints = Vec::from_iter((0..1000).map(|_| own.connect(&address).unwrap()));
            for endpoint in endpoints.iter_mut() {
                drive(&[&own, &peer], || endpoint.connected().now().unwrap().is_some());
            }
            assert!(std::os::fd::AsRawFd::as_raw_fd(&std::fs::File::open("/").unwrap()) < 32);
        })
        .join_long();
    }
}

#[test]
fn five_thousand_allocations_work_whatever_the_hard_limit() {
    for hard_limit in [None, Some(1024)] {
        spawn(hard_limit, |_, hard_limit: Option<u64>| {
            let limit = hard_limit.inspect(|&limit| restrict::descriptors(limit));
            let limit = limit.unwrap_or_else(restrict::usual_descriptors);
            let [own, peer] = [0, 1].map(|side| context("shm", side).worker().unwrap());
            let allocate = |_| peer.context().allocate(8, Access::ALL).unwrap();
            let regions = Vec::from_iter((0..5000).map(allocate));
            let mappable = regions.iter().filter(|region| region.key().is_mappable()).count();
            match limit {
                1024 => assert_eq!(mappable, 768),
                // Three quarters of the numbers above 1,023.
                4096 => assert_eq!(mappable, 2304),
                8192.. => assert_eq!(mappable, 5000),
                _ => assert!(mappable > 0),
            }
            let endpoint = own.connect(&peer.address()).unwrap();
            for (index, region) in regions.iter().enumerate() {
                let put = endpoint.put(index.to_ne_bytes().to_vec(), &region.key(), 0).start();
                drive(&[&own, &peer], || put.is_done());
            }
            let flush = endpoint.flush().start();
            drive(&[&own, &peer], || flush.is_done());
            for (index, region) in regions.iter().enumerate() {
                assert_eq!(crate::harness::contents(region), index.to_ne_bytes());
            }
        })
        .join_long();
    }
}
