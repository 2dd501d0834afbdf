//! More messages than the receiver has room for.

use std::time::{Duration, Instant};

use rucx_testkit::{Child, Usage, heap_bytes, heavy, patience, pattern, rdma, restrict, spawn};
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    a_full_budget_blocks_neither_a_flush_nor_a_rendezvous,
    a_wanted_message_gets_past_unwanted_data
);
crate::on_every_transport!(connections: heavy_a_flood_stays_within_the_budget_and_in_order);

#[test]
fn a_receiver_that_runs_out_of_memory_loses_the_sender_and_lives() {
    let kinds = [("tag", 8), ("tag", 200), ("tag", 30_000), ("active", 8), ("stream", 100)];
    let over_shm = kinds.map(|(kind, len)| ("shm", kind, len));
    for (transport, kind, len) in over_shm.into_iter().chain([("tcp", "tag", 30_000_usize)]) {
        let mut child = spawn(format!("{transport} UNEXPECTED_LIMIT=8G"), |mut parent, case| {
            let worker = context(&case, 1).worker().unwrap();
            let address: String = parent.exchange(&worker.address().to_string());
            let endpoint = worker.connect(&address.parse().unwrap()).unwrap();
            endpoint.connected().wait(patience()).unwrap();
            restrict::further_memory(8 << 20);
            parent.barrier();
            let error = endpoint.disconnected().wait(patience()).unwrap();
            assert_eq!(error.status(), Status::NoMemory, "{error}");
        });
        let worker = context(transport, 0).worker().unwrap();
        let address: String = child.exchange(&worker.address().to_string());
        let endpoint = worker.connect(&address.parse().unwrap()).unwrap();
        endpoint.connected().wait(patience()).unwrap();
        child.barrier();
        let payload = vec![7; len];
        let send = || match kind {
            "tag" => endpoint.send(1, &payload[..]).wait(patience()).map(drop),
            "active" => endpoint.send_message(1, &[], &payload[..]).wait(patience()).map(drop),
            _ => endpoint.write(&payload[..]).wait(patience()).map(drop),
        };
        let error = (0..1_000_000).find_map(|_| send().err()).expect("the receiver kept it all");
        assert_ne!(error.status(), Status::TimedOut, "{transport}, {kind}, {len}");
        child.join();
    }
}

fn heavy_a_flood_stays_within_the_budget_and_in_order(case: &str) {
    // In a child, where no other test's allocations are counted.
    spawn(case.to_owned(), |_, case| receive_a_flood(&case)).join_long();
}

fn receive_a_flood(case: &str) {
    let (limit, count) = rdma::rounds((8 << 20, heavy(1_000_000, 30_000_u64)), (256 << 10, 1500));
    let worker = context(&format!("{case} UNEXPECTED_LIMIT={limit}"), 0).worker().unwrap();
    let start = |sender: u64| {
        let mut child = spawn(
            (case.to_owned(), worker.address().to_string(), sender, count),
            |mut parent, (case, address, sender, count)| {
                let worker = context(&case, 1).worker().unwrap();
                let endpoint = worker.connect(&address.parse().unwrap()).unwrap();
                parent.send(&worker.address().to_string());
                let (mut has_waited, mut number, before) = (false, 0_u64, heap_bytes());
                while number < count {
                    let batch = (number..count.min(number + 64)).map(|n| {
                        endpoint
                            .send(sender << 32 | n, n.to_le_bytes()[..n as usize % 9].to_vec())
                            .start()
                    });
                    for send in batch.collect::<Vec<_>>() {
                        if !has_waited && !send.test_until(Duration::from_millis(100)) {
                            has_waited = true;
                            parent.send(&true);
                        }
                        send.wait(patience()).0.unwrap();
                    }
                    assert!(heap_bytes() < before + (2 << 20), "the sender's queues grow");
                    number += 64;
                }
                if !has_waited {
                    parent.send(&false);
                }
                parent.send(&());
                parent.barrier();
            },
        );
        let endpoint = worker.connect(&child.recv::<String>().parse().unwrap()).unwrap();
        (child, endpoint)
    };
    // The fifth is killed while the budget is full.
    let (before, resident) = (heap_bytes(), Usage::resident_bytes());
    let mut senders: Vec<(Child, Endpoint)> = (0..5).map(start).collect();
    worker.wait_until(patience(), || worker.unexpected_bytes() >= limit).unwrap();
    for (child, _) in &mut senders {
        let has_waited: bool = child.recv_while(|| _ = worker.progress());
        assert!(has_waited || rdma::emulated(), "a sender never had to wait");
    }
    let mut grew = (Instant::now(), 0);
    drive(&[&worker], || {
        if worker.unexpected_bytes() > grew.1 {
            grew = (Instant::now(), worker.unexpected_bytes());
        }
        grew.0.elapsed() > Duration::from_millis(heavy(5000, 500))
    });
    // Each sender's first window comes on top of a budget that is smaller than they are.
    let allowed = (2 * limit).max(4 << 20);
    assert!(
        heap_bytes().saturating_sub(before) < allowed,
        "the heap grew by {}",
        heap_bytes() - before
    );

    // An unoptimised build has megabytes of code to fault in.
    assert!(heavy(Usage::resident_bytes() - resident < allowed, true));

    let (mut victim, to_victim) = senders.pop().unwrap();
    victim.kill();
    assert!(to_victim.disconnected().wait(patience()).unwrap().status().is_peer_failure());

    let (mut next, mut buffer) = ([0; 5], [0_u8; 8]);
    while next[..4] != [count; 4] {
        let TagInfo { tag, len, .. } =
            worker.recv(Selector::ANY, &mut buffer).wait(patience()).unwrap();
        let number = &mut next[(tag >> 32) as usize];
        assert_eq!(
            (tag as u32 as u64, &buffer[..len]),
            (*number, &number.to_le_bytes()[..*number as usize % 9])
        );
        *number += 1;
        assert!(heap_bytes() < before + allowed, "the heap has grown while draining");
    }
    for (mut child, _) in senders {
        child.recv_while::<()>(|| _ = worker.progress());
        child.barrier();
    }
}

/// Sends unwanted messages of `len` bytes until one cannot leave.
fn fill(pair: &Pair, len: usize) -> Vec<Request<(), Vec<u8>>> {
    let (mut sends, left) =
        (Vec::new(), || pair.to_b.info().unwrap().counters.messages_sent as usize);
    loop {
        sends.extend((0..500).map(|_| pair.to_b.send(1, vec![0_u8; len]).start()));
        pair.wait(pair.to_b.flush().start()).unwrap();
        if left() < sends.len() {
            return sends;
        }
    }
}

fn a_full_budget_blocks_neither_a_flush_nor_a_rendezvous(case: &str) {
    let pair = Pair::new(&format!("{case} UNEXPECTED_LIMIT=256K"));
    let offer = pair.to_b.send(7, pattern::bytes(1, large())).start();
    let sends = fill(&pair, 8);
    let region = pair.b.context().expose(vec![0; 1], Access::ALL).unwrap();
    pair.ok(pair.to_b.put(b"x", &region.key(), 0).acknowledged().start());
    pattern::check(&pair.ok(pair.b.recv(7, vec![0_u8; large()]).start()).1, 1);
    pair.ok(offer);

    let last = pair.to_b.send(1, b"cancelled").start();
    last.cancel();
    assert_eq!(status(pair.wait(last).0), Status::Canceled);
    for send in sends {
        pair.ok(pair.b.recv(1, vec![0_u8; 8]).start());
        pair.ok(send);
    }
    pair.settle();
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn a_wanted_message_gets_past_unwanted_data(case: &str) {
    let limit = 2 << 20;
    let pair = Pair::new(&format!("{case} UNEXPECTED_LIMIT={limit}"));
    let _unwanted: Vec<_> =
        (0..500).map(|_| pair.to_b.send(1, vec![0_u8; 20_000]).start()).collect();
    pair.settle();
    assert!(
        (limit / 2..limit).contains(&pair.b.unexpected_bytes()),
        "{}",
        pair.b.unexpected_bytes()
    );
}

#[test]
fn an_unbounded_worker_keeps_all_that_comes() {
    let worker: Worker = Worker::new(
        &context("self UNEXPECTED_LIMIT=256K", 0),
        &WorkerOptions::new().unbounded(true),
    )
    .unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    (0..2000).for_each(|_| endpoint.send(1, &[0_u8; 1000]).wait(patience()).unwrap());
    worker.wait_until(patience(), || worker.unexpected_bytes() > 2_000_000).unwrap();
}

#[test]
fn an_endpoint_refuses_to_queue_without_end() {
    let pair = Pair::connected("self");
    let refused = |send: Request<(), &'static [u8; 0]>| {
        send.is_done() && status(send.wait(Duration::ZERO).0) == Status::NoResource
    };
    assert!((0..300_000).any(|_| refused(pair.to_b.send(1, b"").start())));
}
