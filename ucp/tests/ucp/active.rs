//! Active messages.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use rucx_testkit::pattern;
use rucx_ucp::device::DeviceBuffer;
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    every_size_arrives_with_its_header,
    the_sender_can_choose_the_protocol,
    a_handler_can_reply_and_name_the_buffer,
    messages_wait_for_their_handler_and_keep_their_order,
    a_handler_that_panics_is_called_again,
    an_offer_that_is_dropped_lets_its_send_finish,
    data_can_land_on_a_device,
);

fn every_size_arrives_with_its_header(case: &str) {
    let pair = Pair::new(case);
    for (len, header_len) in sizes().into_iter().zip([0, 1, 100, MAX_HEADER].into_iter().cycle()) {
        let send = pair
            .to_b
            .send_message(3, &pattern::bytes(1, header_len), pattern::bytes(2, len))
            .start();
        let message = pair.get(pair.b.next_message(3));
        assert_eq!((message.header().len(), message.data_len()), (header_len, len));
        pattern::check(&pair.ok(message.recv(vec![0_u8; len]).start()).1, 2);
        pattern::check(message.header(), 1);
        pair.ok(send);
    }
    assert_eq!(pair.b.unexpected_bytes(), 0);
    let too_long = pair.to_b.send_message(3, &[0; MAX_HEADER + 1], b"").start();
    assert_eq!(status(pair.wait(too_long).0), Status::InvalidParam);
}

fn the_sender_can_choose_the_protocol(case: &str) {
    let pair = Pair::new(case);
    pair.ok(pair.to_b.send_message(3, b"odd", pattern::bytes(1, large())).eager().start());
    let message = pair.get(pair.b.next_message(3));
    pattern::check(message.data().unwrap(), 1);
    assert_eq!(message.data().unwrap().as_ptr().addr() % 16, 0);

    let send = pair.to_b.send_message(3, b"", b"tiny").rendezvous().start();
    let message = pair.get(pair.b.next_message(3));
    assert_eq!((message.data(), message.data_len()), (None, 4));
    assert_eq!(pair.ok(message.recv(vec![0_u8; 4]).start()).1, b"tiny");
    assert_eq!(status(pair.wait(message.recv(vec![0_u8; 4]).start()).0), Status::NoElem);
    pair.ok(send);
}

fn a_handler_can_reply_and_name_the_buffer(case: &str) {
    let pair = Pair::new(case);
    let landing = Rc::new(RefCell::new(None));
    let slot = landing.clone();
    pair.b.set_handler(1, move |message| {
        *slot.borrow_mut() = Some(message.recv(vec![0_u8; message.data_len()]).start());
        drop(message.endpoint().send_message(2, message.header(), b"").start());
    });
    pair.ok(pair.to_b.send_message(1, b"ticket", pattern::bytes(1, large())).start());
    assert_eq!(pair.get(pair.a.next_message(2)).header(), b"ticket");
    pattern::check(&pair.ok(landing.take().unwrap()).1, 1);
}

fn messages_wait_for_their_handler_and_keep_their_order(case: &str) {
    let pair = Pair::new(case);
    let send = |number: u8| drop(pair.to_b.send_message(1, &[number], b"").start());
    (0..3).for_each(send);
    pair.settle();
    let seen = Rc::new(RefCell::new(Vec::new()));
    let log = seen.clone();
    pair.b.set_handler(1, move |message| log.borrow_mut().push(message.header()[0]));
    (3..200).for_each(send);
    pair.until(|| seen.borrow().len() == 200);
    assert!(seen.take().into_iter().eq(0..200));
    pair.b.remove_handler(1);
    send(7);
    assert_eq!(pair.get(pair.b.next_message(1)).header(), [7]);
}

fn a_handler_that_panics_is_called_again(case: &str) {
    let pair = Pair::new(case);
    let seen = Rc::new(RefCell::new(Vec::new()));
    let log = seen.clone();
    pair.b.set_handler(1, move |message| {
        assert_ne!(message.header(), b"bad");
        log.borrow_mut().extend_from_slice(message.header());
    });
    for header in [&b"bad"[..], b"good"] {
        drop(pair.to_b.send_message(1, header, b"").start());
    }
    let handle_all = || pair.until(|| *seen.borrow() == b"good");
    assert!(catch_unwind(AssertUnwindSafe(handle_all)).is_err());
    handle_all();
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn an_offer_that_is_dropped_lets_its_send_finish(case: &str) {
    let pair = Pair::new(case);
    pair.b.set_handler(1, drop);
    pair.ok(pair.to_b.send_message(1, b"", vec![0_u8; large()]).start());
    assert_eq!(pair.to_b.info().unwrap().paths[0].bulk_bytes, 0);
}

fn data_can_land_on_a_device(case: &str) {
    let (pair, device) = Pair::with_device(case);
    for len in [8, large()] {
        let on_device = |bytes: Vec<u8>| DeviceBuffer::from_slice(&device, 0, &bytes).unwrap();
        let send = pair.to_b.send_message(1, b"header", on_device(pattern::bytes(1, len))).start();
        let receive = pair.get(pair.b.next_message(1)).recv(on_device(vec![0; len])).start();
        pattern::check(&pair.ok(receive).1.to_vec().unwrap(), 1);
        pair.ok(send);
    }
}
