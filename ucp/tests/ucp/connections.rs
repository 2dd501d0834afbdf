//! Making, pairing and closing endpoints.

use std::time::Duration;

use rucx_testkit::{patience, pattern};
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(closing_finishes_what_was_sent, aborting_fails_everything_at_once);
crate::on_every_transport!(
    connections: the_nth_endpoints_are_a_pair,
    a_late_endpoint_finds_what_was_sent_to_it,
    each_direction_closes_by_itself,
    a_tied_receive_hears_only_its_peer,
    a_listener_accepts_and_rejects,
    closing_a_dialled_endpoint_ends_both_sides,
    a_worker_can_pair_two_endpoints_with_itself,
    a_close_that_times_out_aborts,
    closes_that_wait_for_each_other_take_back_what_is_unmatched,
    closes_that_both_find_the_budget_full_end,
    a_close_takes_nothing_back_while_a_receive_can_still_come,
    a_dialled_endpoint_ends_though_its_send_was_never_matched,
    a_worker_flush_covers_an_endpoint_that_is_closing,
);

fn workers(case: &str) -> [Worker; 2] {
    [0, 1].map(|side| context(case, side).worker().unwrap())
}

fn closing_finishes_what_was_sent(case: &str) {
    let pair = Pair::new(case);
    let region = pair.b.context().expose(vec![0; large()], Access::ALL).unwrap();
    drop(pair.to_b.put(pattern::bytes(1, large()), &region.key(), 0).start());
    drop(pair.to_b.send(7, pattern::bytes(2, large())).start());
    let tied = pair.to_b.recv(9, vec![0_u8; 1]).start();
    let close = pair.to_b.close().start();
    assert_eq!(status(pair.wait(tied).0), Status::Canceled);
    assert_eq!(status(pair.wait(pair.to_b.send(7, b"").start()).0), Status::NotConnected);
    let receive = pair.b.recv(7, vec![0_u8; large()]).start();
    pair.wait(close).unwrap();
    pattern::check(&contents(&region), 1);
    pattern::check(&pair.ok(receive).1, 2);
}

fn aborting_fails_everything_at_once(case: &str) {
    let pair = Pair::connected(case);
    let send = pair.to_b.send(7, vec![0_u8; large()]).start();
    let theirs = pair.to_a.recv(8, vec![0_u8; 1]).start();
    pair.to_b.abort();
    assert!(send.is_done());
    assert_eq!(status(pair.wait(send).0), Status::Canceled);
    assert!(pair.wait(theirs).0.is_err());
    assert!(pair.b.probe(7).now().unwrap().is_none());
    pair.wait(pair.to_a.close().start()).unwrap();
}

fn the_nth_endpoints_are_a_pair(case: &str) {
    let Pair { a, b, to_b, to_a } = Pair::new(case);
    let from_a: Vec<_> =
        [to_b].into_iter().chain((0..3).map(|_| a.connect(&b.address()).unwrap())).collect();
    let from_b: Vec<_> =
        [to_a].into_iter().chain((0..3).map(|_| b.connect(&a.address()).unwrap())).collect();
    (0..4).for_each(|n| drop(from_a[n].write(vec![n as u8]).start()));
    for (n, endpoint) in from_b.iter().enumerate().rev() {
        let read = endpoint.read(vec![0_u8; 2]).start();
        drive(&[&a, &b], || read.is_done());
        assert_eq!(read.wait(patience()).1, [n as u8, 0]);
    }
}

fn a_late_endpoint_finds_what_was_sent_to_it(case: &str) {
    let [a, b] = workers(case);
    let early = a.connect(&b.address()).unwrap();
    drop(early.write(b"stream").start());
    drop(early.send(7, b"tag").start());
    let close = early.close().start();
    drive(&[&a, &b], || close.is_done() && b.probe(7).now().unwrap().is_some());

    let late = b.connect(&a.address()).unwrap();
    late.read_exact(&mut [0_u8; 6]).wait(patience()).unwrap();
    assert_eq!(late.recv(7, &mut [0_u8; 3]).wait(patience()).unwrap().len, 3);
    drop(late.send(8, b"").start());
    drive(&[&a, &b], || a.probe(8).now().unwrap().is_some());
}

fn each_direction_closes_by_itself(case: &str) {
    let pair = Pair::new(case);
    let tied = pair.to_a.recv(1, vec![0_u8; 1]).start();
    pair.wait(pair.to_b.close().start()).unwrap();
    assert_eq!(status(pair.wait(tied).0), Status::NotConnected);
    let receive = pair.a.recv(7, vec![0_u8; large()]).start();
    pair.ok(pair.to_a.send(7, pattern::bytes(1, large())).start());
    pattern::check(&pair.ok(receive).1, 1);
    pair.wait(pair.to_a.close().start()).unwrap();
    pair.until(|| pair.to_a.info().is_err() && pair.to_b.info().is_err());
}

fn a_tied_receive_hears_only_its_peer(case: &str) {
    let pair = Pair::new(case);
    let other = pair.a.connect(&pair.b.address()).unwrap();
    let tied = pair.to_a.recv(7, vec![0_u8; 5]).start();
    pair.ok(other.send(7, b"other").start());
    pair.get(pair.b.probe(7));
    assert!(!tied.is_done() && pair.to_a.probe(7).now().unwrap().is_none());
    pair.ok(pair.to_b.send(7, b"right").start());
    assert_eq!(pair.ok(tied).1, b"right");
}

/// A client's endpoint to a server's listener, and the server's to it.
fn dialled([client, server]: [Worker; 2]) -> Pair {
    let listener = server.listen("127.0.0.1:0").unwrap();
    let to_b = client.dial(listener.local_addr()).unwrap();
    drop(to_b.send(1, b"before the connection").start());
    let to_a = listener.accept().wait(patience()).unwrap();
    Pair { a: client, b: server, to_b, to_a }
}

fn a_listener_accepts_and_rejects(case: &str) {
    let pair = dialled(workers(case));
    assert_eq!(pair.ok(pair.to_a.recv(1, vec![0_u8; 21]).start()).1, b"before the connection");
    let (near, far) = (pair.to_b.info().unwrap(), pair.to_a.info().unwrap());
    assert_eq!((near.transport, far.peer_worker), (Some(case), pair.a.address().worker_id()));
    assert_eq!(near.sockets.unwrap().0, far.sockets.unwrap().1);

    let listener = pair.b.listen("127.0.0.1:0").unwrap();
    let address = listener.local_addr();
    assert_eq!(status(pair.a.listen(address)), Status::Busy);
    let unwanted =
        pair.a.dial_with(address, &ConnectOptions::new().private_data("it is me")).unwrap();
    let send = unwanted.send(1, b"").start();
    let request = pair.get(listener.request());
    assert_eq!(request.private_data(), b"it is me");
    request.reject("not you");
    let error = pair.wait(send).0.unwrap_err();
    assert!(error.status() == Status::Rejected && error.cause().contains("not you"), "{error}");
}

fn closing_a_dialled_endpoint_ends_both_sides(case: &str) {
    let pair = dialled(workers(case));
    pair.wait(pair.to_b.close().start()).unwrap();
    assert_eq!(pair.get(pair.to_a.disconnected()).status(), Status::NotConnected);
    assert_eq!(pair.ok(pair.to_a.recv(1, vec![0_u8; 21]).start()).0.len, 21);
    assert_eq!(status(pair.wait(pair.to_a.send(1, b"").start()).0), Status::NotConnected);
    pair.wait(pair.to_a.flush().start()).unwrap();
    pair.wait(pair.to_a.close().start()).unwrap();
}

fn a_worker_can_pair_two_endpoints_with_itself(case: &str) {
    let worker = context(&format!("{case} TLS=self,{case}"), 0).worker().unwrap();
    let twin = || {
        worker.connect_with(&worker.address(), &ConnectOptions::new().no_loopback(true)).unwrap()
    };
    let twins = Pair { a: worker.clone(), b: worker.clone(), to_b: twin(), to_a: twin() };
    for pair in [twins, dialled([worker.clone(), worker.clone()])] {
        pair.ok(pair.to_b.write(b"there").start());
        pair.ok(pair.to_a.write(b"back!").start());
        assert_eq!(pair.ok(pair.to_b.read_exact(vec![0_u8; 5]).start()).1, b"back!");
        assert_eq!(pair.ok(pair.to_a.read_exact(vec![0_u8; 5]).start()).1, b"there");
    }
}

fn a_close_that_times_out_aborts(case: &str) {
    let pair = Pair::connected(case);
    let unmatched = pair.to_b.send(7, vec![0_u8; large()]).start();
    assert_eq!(status(pair.to_b.close().wait(Duration::from_millis(10))), Status::TimedOut);
    assert_eq!(status(pair.wait(unmatched).0), Status::Canceled);
    pair.get(pair.to_a.disconnected());
}

fn closes_that_wait_for_each_other_take_back_what_is_unmatched(case: &str) {
    for (pair, is_settled) in
        [(Pair::new(case), false), (Pair::new(case), true), (dialled(workers(case)), false)]
    {
        let sides = [&pair.to_b, &pair.to_a];
        let offers = sides.map(|side| side.send(7, vec![0_u8; large()]).start());
        let synchronous = sides.map(|side| side.send_sync(7, b"x").start());
        let receive = pair.b.recv(8, vec![0_u8; large()]).start();
        if is_settled {
            pair.settle();
        }
        let wanted = pair.to_b.send(8, pattern::bytes(1, large())).start();
        for close in sides.map(|side| side.close().start()) {
            pair.wait(close).unwrap();
        }
        let offers = offers.map(|send| status(pair.wait(send).0));
        for status in offers.into_iter().chain(synchronous.map(|send| status(pair.wait(send).0))) {
            // The goodbye of a dialled endpoint may come before its answer.
            assert!(matches!(status, Status::Canceled | Status::NotConnected), "{status}");
        }
        pair.until(|| {
            [&pair.a, &pair.b].iter().all(|worker| worker.probe(7).now().unwrap().is_none())
        });
        pair.ok(wanted);
        pattern::check(&pair.ok(receive).1, 1);
    }
}

fn closes_that_both_find_the_budget_full_end(case: &str) {
    let pair = Pair::new(&format!("{case} UNEXPECTED_LIMIT=256K"));
    let sides = [&pair.to_b, &pair.to_a];
    let sends = sides.map(|side| Vec::from_iter((0..3000).map(|_| side.send(7, b"x").start())));
    for close in sides.map(|side| side.close().start()) {
        pair.wait(close).unwrap();
    }
    for (sends, receiver) in sends.into_iter().zip([&pair.b, &pair.a]) {
        let outcomes = Vec::from_iter(sends.into_iter().map(|send| status(pair.wait(send).0)));
        let sent = outcomes.iter().take_while(|&&status| status == Status::Ok).count();
        assert!(sent < 3000 && outcomes[sent..].iter().all(|&it| it == Status::Canceled));
        (0..sent).for_each(|_| drop(pair.ok(receiver.recv(7, vec![0_u8; 1]).start())));
        assert!(receiver.probe(7).now().unwrap().is_none());
    }
}

fn a_close_takes_nothing_back_while_a_receive_can_still_come(case: &str) {
    // The close of `a` can finish, after which `a` receives.
    let pair = Pair::connected(case);
    let receive = pair.b.recv(7, vec![0_u8; large()]).start();
    let sides = [&pair.to_b, &pair.to_a];
    let sends = sides.map(|side| side.send(7, pattern::bytes(1, large())).start());
    let [first, second] = sides.map(|side| side.close().start());
    pair.wait(first).unwrap();
    pattern::check(&pair.ok(pair.a.recv(7, vec![0_u8; large()]).start()).1, 1);
    pair.wait(second).unwrap();
    drop((pair.ok(receive), sends.map(|send| pair.ok(send))));

    // The offer that `a` held when it began to close has been received when `b` closes.
    let pair = Pair::connected(case);
    let sends =
        [&pair.to_b, &pair.to_a].map(|side| side.send(7, pattern::bytes(1, large())).start());
    pair.get(pair.a.probe(7));
    pair.get(pair.b.probe(7));
    let region = pair.a.context().expose(vec![0_u8; large()], Access::ALL).unwrap();
    let first = pair.to_b.close().start();
    pair.ok(pair.a.recv(7, vec![0_u8; large()]).start());
    // The answer to this follows the news that `a` holds no offer any more.
    let marker = pair.a.recv(8, vec![0_u8; 0]).start();
    pair.ok(pair.to_a.send_sync(8, b"").start());
    pair.ok(marker);
    let get = pair.to_a.get(vec![0_u8; large()], &region.key(), 0).start();
    pair.wait(pair.to_a.close().start()).unwrap();
    let receive = pair.b.recv(7, vec![0_u8; large()]).start();
    drop((pair.ok(get), sends.map(|send| pair.ok(send))));
    pair.wait(first).unwrap();
    pair.until(|| receive.is_done());
    pattern::check(&pair.ok(receive).1, 1);

    // Nobody waits for an endpoint that is dropped.
    let Pair { a, b, to_b, to_a } = Pair::connected(case);
    [to_b, to_a]
        .into_iter()
        .for_each(|side| drop(side.send(7, pattern::bytes(1, large())).start()));
    let mut rounds = 0..100;
    drive(&[&a, &b], || rounds.next().is_none());
    for worker in [&a, &b] {
        let receive = worker.recv(7, vec![0_u8; large()]).start();
        drive(&[&a, &b], || receive.is_done());
        pattern::check(&receive.wait(Duration::ZERO).1, 1);
    }
}

#[test]
fn the_best_transport_is_chosen_and_the_rest_explained() {
    let [a, b] = workers("self,shm,tcp");
    assert_eq!(a.connect(&a.address()).unwrap().info().unwrap().transport, Some("self"));
    assert_eq!(a.connect(&b.address()).unwrap().info().unwrap().transport, Some("shm"));
    let info = a.connect(&b.address().network_only()).unwrap().info().unwrap();
    assert_eq!(info.transport, Some("tcp"));
    assert!(info.to_string().contains("not shm/memory: the peer does not have it"), "{info}");

    let error = context("shm", 0)
        .worker()
        .unwrap()
        .connect(&context("tcp", 1).worker().unwrap().address())
        .unwrap_err();
    assert!(error.status() == Status::Unreachable && error.cause().contains("RUCX_TLS"), "{error}");
}

#[test]
fn sending_needs_no_progress_by_the_target() {
    for case in ["shm", "tcp"] {
        let [a, b] = workers(case);
        let endpoint = a.connect(&b.address()).unwrap();
        endpoint.send(7, b"hello").wait(patience()).unwrap();
        endpoint.close().wait(patience()).unwrap();
        drop((endpoint, a));
        assert_eq!(b.recv(7, &mut [0_u8; 5]).wait(patience()).unwrap().len, 5);
    }
}

#[test]
fn a_worker_that_has_gone_is_unreachable_on_every_transport() {
    let [a, b] = workers("shm,tcp");
    let address = b.address();
    drop(b);
    let error = a
        .connect(&address)
        .and_then(|endpoint| endpoint.send(1, b"").wait(patience()))
        .unwrap_err();
    assert!(
        error.status() == Status::Unreachable
            && error.cause().contains("shm/")
            && error.cause().contains("tcp/"),
        "{error}"
    );
}

#[test]
fn an_address_survives_as_bytes_and_as_text_and_no_truncation_does() {
    let address = context("self,shm,tcp", 0).worker().unwrap().address();
    let bytes = address.to_bytes();
    assert_eq!(Address::from_bytes(&bytes).unwrap(), address);
    assert_eq!(Address::packed_len(*bytes.first_chunk().unwrap()).unwrap(), bytes.len());
    assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    assert!(
        (0..bytes.len())
            .all(|len| status(Address::from_bytes(&bytes[..len])) == Status::InvalidAddr)
    );
    assert!(
        ["abc", "zz", "é"]
            .iter()
            .all(|text| status(text.parse::<Address>()) == Status::InvalidAddr)
    );
}

fn a_dialled_endpoint_ends_though_its_send_was_never_matched(case: &str) {
    let pair = dialled(workers(case));
    let unmatched = pair.to_a.send_sync(2, vec![0_u8; large()]).start();
    pair.get(pair.a.probe(2));
    pair.wait(pair.to_b.close().start()).unwrap();
    assert_eq!(status(pair.wait(unmatched).0), Status::NotConnected);
    assert_eq!(pair.get(pair.to_a.disconnected()).status(), Status::NotConnected);
}

fn a_worker_flush_covers_an_endpoint_that_is_closing(case: &str) {
    let (pair, bytes) = (Pair::connected(case), pattern::bytes(1, large()));
    let region = pair.b.context().expose(vec![0_u8; bytes.len()], Access::ALL).unwrap();
    drop(pair.to_b.put(bytes.clone(), &region.key(), 0).start());
    let _closing = pair.to_b.close().start();
    pair.wait(pair.a.flush().start()).unwrap();
    assert!(*region.revoke().unwrap() == *bytes);
}

#[test]
fn stores_through_a_mapping_are_not_lost_when_their_target_leaves() {
    let Pair { a, b, to_b, to_a } = Pair::connected("shm");
    let region = b.context().allocate(8, Access::ALL).unwrap();
    to_b.put(b"12345678", &region.key(), 0).wait(patience()).unwrap();
    to_a.abort();
    to_b.disconnected().wait(patience()).unwrap();
    a.flush().wait(patience()).unwrap();
    assert_eq!(contents(&region), b"12345678");
}
