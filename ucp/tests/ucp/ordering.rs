//! Operations that are over within the call, and what they must not overtake or starve.

use std::time::Duration;

use rucx_ucp::*;

use crate::harness::*;

/// Two workers over shm, of which `b` has just received a message from `a`.
fn acquainted() -> Pair {
    let pair = Pair::connected("shm");
    acquaint(&pair);
    pair
}

fn acquaint(pair: &Pair) {
    pair.settle();
    let receive = pair.b.recv(0, vec![0_u8; 0]).start();
    send(&pair.to_b, 0, b"");
    pair.ok(receive);
}

#[track_caller]
fn send(endpoint: &Endpoint, tag: u64, bytes: &[u8]) {
    endpoint.send(tag, bytes).wait(Duration::ZERO).unwrap();
}

#[test]
fn a_message_goes_to_an_older_receive_and_behind_an_older_message() {
    let pair = acquainted();
    let older = pair.b.recv(7, vec![0_u8; 1]).start();
    send(&pair.to_b, 7, b"a");
    let newer = pair.b.recv(7, vec![0_u8; 1]).start();
    send(&pair.to_b, 7, b"b");
    assert_eq!([pair.ok(older).1, pair.ok(newer).1], [b"a", b"b"]);

    send(&pair.to_b, 7, b"c");
    pair.get(pair.b.probe(7));
    send(&pair.to_b, 7, b"d");
    assert_eq!([(); 2].map(|()| pair.ok(pair.b.recv(7, vec![0_u8; 1]).start()).1), [b"c", b"d"]);
}

#[test]
fn a_message_that_is_in_the_ring_is_matched_and_truncated() {
    let pair = acquainted();
    send(&pair.to_b, 8, b"long");
    let other_tag = pair.b.recv(7, vec![0_u8; 4]).start();
    assert!(!other_tag.is_done());
    drop(other_tag);
    let own = pair.b.connect(&pair.b.address()).unwrap();
    let other_peer = own.recv(8, vec![0_u8; 4]).start();
    assert!(!other_peer.is_done());
    drop(other_peer);
    let (result, buffer) = pair.wait(pair.b.recv(8, vec![0_u8; 2]).start());
    assert_eq!((status(result), &buffer[..]), (Status::MessageTruncated, &b"lo"[..]));
}

#[test]
fn a_peer_that_never_pauses_does_not_starve_another() {
    let pair = acquainted();
    let third = context("shm", 0).worker().unwrap();
    let endpoint = third.connect(&pair.b.address()).unwrap();
    // Only a message shows that `b` has its end of the connection too.
    let (hello, heard) = (endpoint.send(3, b"").start(), pair.b.recv(3, vec![0_u8; 0]).start());
    drive(&[&third, &pair.b], || hello.is_done() && heard.is_done());
    pair.ok(heard);
    acquaint(&pair);
    send(&endpoint, 2, b"");
    let is_heard = (0..2000).any(|_| {
        pair.ok(pair.to_b.send(1, b"").start());
        pair.ok(pair.b.recv(Selector::ANY, vec![0_u8; 0]).start()).0.tag == 2
    });
    assert!(is_heard);
}

#[test]
fn a_put_does_not_overtake_a_flush_that_found_the_ring_full() {
    // Some count of puts, of two lines each, leaves no line for the flush.
    for (puts, padding) in (115..135).flat_map(|puts| [(puts, 0), (puts, 1)]) {
        let pair = Pair::connected("shm");
        let [live, revoked] =
            [(); 2].map(|()| pair.b.context().expose(vec![0; 8], Access::ALL).unwrap());
        let key = revoked.key();
        drop(revoked);
        (0..padding).for_each(|_| send(&pair.to_b, 7, b""));
        (0..puts).for_each(|_| drop(pair.to_b.put(b"in time!", &live.key(), 0).start()));
        let earlier = pair.to_b.flush().start();
        (0..10).for_each(|_| _ = pair.b.progress());
        drop(pair.to_b.put(b"too late", &key, 0).start());
        let later = pair.to_b.flush().start();
        let outcomes = [earlier, later].map(|flush| status(pair.wait(flush)));
        assert_eq!(outcomes, [Status::Ok, Status::InvalidAddr], "{puts} puts");
    }
}
