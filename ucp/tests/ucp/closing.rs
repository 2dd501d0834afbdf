//! What becomes of messages that nobody has received when an endpoint is closed.

use rucx_testkit::{patience, pattern, until};
use rucx_ucp::raw::{ActiveHeader, Core, Data, Posted, RequestId, SendMode};
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(connections:
    ending_an_accepted_connection_discards_what_it_had_not_read,
    two_sides_that_drop_unmatched_offers_both_end,
    a_sender_that_hands_over_closes_before_any_receive,
    a_handover_ends_when_the_peer_has_closed_and_stopped,
);

/// A client `a` that has dialled a server `b`.
fn dialled(case: &str) -> Pair {
    let [a, b] = [0, 1].map(|side| context(case, side).worker().unwrap());
    let listener = b.listen("127.0.0.1:0").unwrap();
    let (to_b, mut to_a) = (a.dial(listener.local_addr()).unwrap(), None);
    drive(&[&a, &b], || {
        to_a = listener.accept().now().unwrap();
        to_a.is_some()
    });
    Pair { a, b, to_b, to_a: to_a.unwrap() }
}

fn ending_an_accepted_connection_discards_what_it_had_not_read(case: &str) {
    for (ending, client_leaves_first) in
        ["close", "abort", "drop"].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let pair = dialled(case);
        let unobserved = pair.b.recv(0, vec![0_u8; 100]).start();
        for tag in 0..3 {
            pair.ok(pair.to_b.send(tag, vec![0_u8; 100]).start());
        }
        pair.ok(pair.to_b.send_message(1, b"header", b"data").start());
        pair.ok(pair.to_b.write(b"stream").start());
        let offers = [
            pair.to_b.send(7, vec![0_u8; large()]).start(),
            pair.to_b.send_message(1, b"", vec![0_u8; large()]).start(),
        ];
        pair.settle();
        assert!(pair.b.unexpected_bytes() > 0 && unobserved.is_done());
        if client_leaves_first {
            pair.to_b.abort();
            pair.get(pair.to_a.disconnected());
        }

        let Pair { a, b, to_b: _client, to_a } = pair;
        match ending {
            "close" => drop(to_a.close().start()),
            "abort" => to_a.abort(),
            _ => drop(to_a),
        }
        drop(unobserved);
        assert_eq!(b.unexpected_bytes(), 0, "{ending}");
        drive(&[&a, &b], || offers.iter().all(Request::is_done));
        assert!(offers.into_iter().all(|offer| offer.wait(patience()).0.is_err()));
        assert!(b.probe(Selector::ANY).now().unwrap().is_none());
        assert!(b.next_message(1).now().unwrap().is_none());
    }
}

fn two_sides_that_drop_unmatched_offers_both_end(case: &str) {
    let Pair { a, b, to_b, to_a } = dialled(case);
    let sends = [to_b, to_a].map(|endpoint| endpoint.send(1, vec![0_u8; large()]).start());
    drive(&[&a, &b], || sends.iter().all(Request::is_done));
    assert_eq!(sends.map(|send| status(send.wait(patience()).0)), [Status::NotConnected; 2]);
    assert_eq!([a, b].map(|worker| worker.unexpected_bytes()), [0; 2]);
}

#[test]
fn messages_by_address_outlive_both_endpoints() {
    let Pair { a, b, to_b, to_a } = Pair::connected("shm");
    to_b.send(1, b"late").wait(patience()).unwrap();
    b.probe(1).wait(patience()).unwrap();
    drop((to_a, to_b, a));
    assert_eq!(b.recv_vec(1, 8).wait(patience()).unwrap().1, b"late");
}

#[test]
fn no_peer_is_admitted_while_departed_ones_fill_the_budget() {
    for case in ["shm UNEXPECTED_LIMIT=1M", "tcp UNEXPECTED_LIMIT=1M"] {
        let server = context(case, 0).worker().unwrap();
        let (listener, clients) = (server.listen("127.0.0.1:0").unwrap(), context(case, 1));
        let visit = || {
            let client = clients.worker().unwrap();
            let endpoint = client.connect(&server.address()).unwrap();
            let send = endpoint.send(7, vec![0_u8; 60_000]).start();
            let close = endpoint.close().start();
            drive(&[&server, &client], || close.is_done());
            drop(client);
            while server.progress() > 0 {}
            send.wait(patience()).0
        };
        let admitted = (0..200).take_while(|_| visit().is_ok()).count();
        assert!((16..40).contains(&admitted), "{admitted}");
        let error = visit().unwrap_err();
        assert_eq!(error.status(), Status::ExceedsLimit, "{error}");
        assert!(error.cause().contains("RUCX_UNEXPECTED_LIMIT"), "{error}");
        let caller = clients.worker().unwrap().dial(listener.local_addr()).unwrap();
        assert_eq!(status(caller.connected().wait(patience())), Status::ExceedsLimit);

        for _ in 0..admitted {
            server.recv(7, &mut vec![0_u8; 60_000]).wait(patience()).unwrap();
        }
        server.progress();
        visit().unwrap();
    }
}

fn pending(posted: Result<Posted>) -> RequestId {
    let Ok(Posted::Pending(request)) = posted else {
        panic!("{posted:?} should wait for the peer")
    };
    request
}

/// A sender that closes as `libucp` does, with a large, a synchronous and an active message unmatched.
fn hand_over(sender: &mut Core, receiver: &Worker, bytes: &[u8]) -> [RequestId; 4] {
    let endpoint = sender.connect(&receiver.address(), &ConnectOptions::new()).unwrap();
    let data = |len| Data::contiguous(bytes[..len].into());
    // SAFETY: the callers keep `bytes` until the core has been dropped.
    let [large, synchronous, active] = unsafe {
        [
            sender.tag_send(endpoint, 1, data(bytes.len()), SendMode::Auto),
            sender.tag_send(endpoint, 2, data(8), SendMode::Synchronous),
            sender.am_send(
                endpoint,
                ActiveHeader::new(3, 0, b"h"),
                data(bytes.len()),
                SendMode::Auto,
            ),
        ]
    }
    .map(pending);
    drive(&[receiver], || {
        sender.progress();
        sender.endpoint_info(endpoint).unwrap().counters.messages_sent == 3
    });
    sender.hand_over_unmatched(endpoint);
    [large, synchronous, active, pending(sender.close(endpoint))]
}

fn a_sender_that_hands_over_closes_before_any_receive(case: &str) {
    let (bytes, receiver) = (pattern::bytes(1, large()), context(case, 1).worker().unwrap());
    let mut sender = Core::new(&context(case, 0), &WorkerOptions::default()).unwrap();
    let requests = hand_over(&mut sender, &receiver, &bytes);
    drive(&[&receiver], || {
        sender.progress();
        sender.is_done(requests[3])
    });
    let statuses = requests.map(|request| status(sender.take(request).unwrap().into_result()));
    assert_eq!(statuses, [Status::Ok, Status::Canceled, Status::Ok, Status::Ok]);
    drop(sender);

    assert!(receiver.recv_vec(1, large()).wait(patience()).unwrap().1 == bytes);
    assert!(receiver.recv_vec(2, 8).wait(patience()).unwrap().1 == bytes[..8]);
    let message = receiver.next_message(3).wait(patience()).unwrap();
    let (result, data) = message.recv(vec![0_u8; large()]).start().wait(patience());
    assert!(result.unwrap() == large() && data == bytes);
    drop(message);
    assert_eq!(receiver.unexpected_bytes(), 0);
}

/// As an MPI rank that waits in its launcher's barrier, after `MPI_Finalize` has closed its endpoints.
fn a_handover_ends_when_the_peer_has_closed_and_stopped(case: &str) {
    let (bytes, receiver) = (pattern::bytes(1, large()), context(case, 1).worker().unwrap());
    let mut sender = Core::new(&context(case, 0), &WorkerOptions::default()).unwrap();
    let endpoint = sender.connect(&receiver.address(), &ConnectOptions::new()).unwrap();
    let back = receiver.connect(sender.address()).unwrap();
    // SAFETY: `bytes` outlives the core.
    let send = pending(unsafe {
        sender.tag_send(endpoint, 1, Data::contiguous(bytes[..].into()), SendMode::Auto)
    });
    drive(&[&receiver], || {
        sender.progress();
        receiver.probe(1).now().unwrap().is_some()
    });
    let closing = back.close().start();
    drive(&[&receiver], || {
        sender.progress();
        closing.is_done()
    });
    sender.hand_over_unmatched(endpoint);
    let close = pending(sender.close(endpoint));
    until("the send is cancelled", || {
        sender.progress();
        sender.is_done(send)
    });
    assert_eq!(status(sender.take(send).unwrap().into_result()), Status::Canceled);
    // An adapter's transport confirms the close only when the peer makes progress.
    drive(&[&receiver][..needs_rdma(case).into()], || {
        sender.progress();
        sender.is_done(close)
    });
    sender.take(close).unwrap().into_result().unwrap();
}
