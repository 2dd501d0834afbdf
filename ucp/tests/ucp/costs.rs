//! What ucp allocates and keeps. Each test runs in a child, where nothing else is counted.

use rucx_testkit::{Usage, heap_bytes, rdma, spawn, until_no_allocation};
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(the_steady_state_allocates_nothing);
crate::on_every_transport!(connections: endpoints_come_and_go_without_a_trace);

fn the_steady_state_allocates_nothing(case: &str) {
    let pair = Pair::new(case);
    let region = pair.b.context().expose(vec![0; 300_000], Access::ALL).unwrap();
    let key = region.key();
    // Reading the sender's heap takes a registration.
    // Over emulated `ud`, long runs seldom pass without a stall, and asking after a peer allocates.
    let is_short = matches!(case, "self" | "rc") || rdma::emulated();
    let lens = if is_short { [8, 3000, 20_000] } else { [8, 100_000, 300_000] };
    let mut buffers = Some(lens.map(|len| (vec![0_u8; len], vec![0_u8; len])));
    let mut round = || {
        buffers = buffers.take().map(|buffers| {
            buffers.map(|(outgoing, incoming)| {
                let (receive, send) =
                    (pair.b.recv(1, incoming).start(), pair.to_b.send(1, outgoing).start());
                let (incoming, outgoing) = (pair.ok(receive).1, pair.ok(send).1);
                let send = pair.to_b.send(2, outgoing).start();
                pair.get(pair.b.probe(2));
                let (incoming, outgoing) =
                    (pair.ok(pair.b.recv(2, incoming).start()).1, pair.ok(send).1);
                let send = pair.to_b.send_message(3, b"header", outgoing).start();
                let incoming = pair.ok(pair.get(pair.b.next_message(3)).recv(incoming).start()).1;
                let outgoing = pair.ok(pair.to_b.put(pair.ok(send).1, &key, 0).start()).1;
                pair.wait(pair.to_b.flush().start()).unwrap();
                (outgoing, pair.ok(pair.to_b.get(incoming, &key, 0).start()).1)
            })
        });
    };
    until_no_allocation(|| (0..rdma::rounds(3, 1)).for_each(|_| round()));
}

fn endpoints_come_and_go_without_a_trace(case: &str) {
    let child = spawn(case.to_owned(), |_, case| {
        let pair = Pair::connected(&case);
        let churn = |rounds: usize| {
            for round in 0..rounds {
                let to_b = pair.a.connect(&pair.b.address()).unwrap();
                let to_a = (round % 2 == 0).then(|| pair.b.connect(&pair.a.address()).unwrap());
                pair.ok(to_b.send(7, b"x").start());
                pair.ok(pair.b.recv(7, vec![0_u8; 1]).start());
                drop(to_a);
                pair.wait(to_b.close().start()).unwrap();
                pair.until(|| to_b.info().is_err());
            }
        };
        churn(rdma::rounds(20, 2));
        let (usage, heap) = (Usage::now(), heap_bytes());
        churn(rdma::rounds(200, 6));
        pair.until(|| {
            Usage::now().descriptors <= usage.descriptors && heap_bytes() < heap + 16_000
        });
    });
    child.join_long();
}
