//! Active messages.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};

use rucx_testkit::{patience, pattern, rdma};
use rucx_ucp::device::DeviceBuffer;
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    every_size_arrives_with_its_header,
    the_sender_can_choose_the_protocol,
    a_handler_can_reply_and_name_the_buffer,
    a_handler_that_replaces_itself_lives_until_it_returns,
    a_handler_gets_the_same_bytes_in_every_way,
    messages_that_a_handler_keeps_stay_whole,
    a_handler_can_wait_for_more_than_its_transport_holds,
    a_handler_can_read_after_closing_the_connection,
    a_handler_can_reply_to_a_sender_that_has_let_go,
    data_has_the_alignment_that_the_worker_asks_for,
    messages_wait_for_their_handler_and_keep_their_order,
    a_handler_that_panics_is_called_again,
    the_task_that_drives_the_worker_is_woken_before_a_handler_runs,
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
    assert_eq!((message.data(), message.has_data(), message.data_len()), (None, false, 4));
    assert_eq!(status(message.read(0, &mut [0; 4])), Status::Unsupported);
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

/// Lengths of a header and its data, around those at which a handler's message is copied.
const LENGTHS: [(usize, usize); 6] = [(0, 0), (1, 8), (256, 128), (8, 129), (257, 8), (3, 3000)];

/// Has `b` handle one message of each of the `LENGTHS`, which arrive one by one. Its header and
/// data have the seeds 1 and 2.
fn handle_each(pair: &Pair, mut handler: impl FnMut(Message) + 'static) {
    let count = Rc::new(Cell::new(0));
    let handled = count.clone();
    pair.b.set_handler(1, move |message| {
        assert_eq!((message.header().len(), message.data_len()), LENGTHS[handled.get()]);
        handler(message);
        handled.set(handled.get() + 1);
    });
    for (index, (header_len, len)) in LENGTHS.into_iter().enumerate() {
        let header = pattern::bytes(1, header_len);
        drop(pair.to_b.send_message(1, &header, pattern::bytes(2, len)).start());
        pair.until(|| count.get() > index);
    }
}

fn check_every_way(message: &Message) {
    let sent = pattern::bytes(2, message.data_len());
    let (middle, mut received) = (sent.len() / 2, vec![0_u8; sent.len()]);
    pattern::check(message.header(), 1);
    assert!(message.has_data());
    message.read(middle, &mut received[middle..]).unwrap();
    assert_eq!(received[middle..], sent[middle..]);
    assert_eq!(status(message.read(1, &mut received)), Status::OutOfRange);
    assert_eq!(message.recv(&mut received[..]).wait(patience()).unwrap(), sent.len());
    assert_eq!(received, sent);
    assert_eq!(message.data().unwrap(), sent);
}

fn a_handler_gets_the_same_bytes_in_every_way(case: &str) {
    let pair = Pair::connected(case);
    // The second time, the data has been copied to the worker.
    handle_each(&pair, |message| (0..2).for_each(|_| check_every_way(&message)));
    handle_each(&pair, |message| {
        if message.data_len() > 4 {
            let outcome = message.recv(&mut [0_u8; 4]).wait(patience());
            assert_eq!(status(outcome), Status::MessageTruncated);
        }
    });
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn messages_that_a_handler_keeps_stay_whole(case: &str) {
    let (pair, kept) = (Pair::connected(case), Rc::new(RefCell::new(Vec::new())));
    let store = kept.clone();
    handle_each(&pair, move |message| store.borrow_mut().push(message));
    pair.b.set_handler(1, drop);
    for _ in 0..rdma::rounds(600, 20) {
        pair.ok(pair.to_b.send_message(1, &[0; 8], vec![0_u8; 100]).start());
    }
    pair.settle();
    assert!(pair.b.unexpected_bytes() >= 3000);
    kept.take().iter().for_each(check_every_way);
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn a_handler_can_wait_for_more_than_its_transport_holds(case: &str) {
    let (pair, is_done) = (Rc::new(Pair::connected(case)), Rc::new(Cell::new(false)));
    let (inner, done, count) = (pair.clone(), is_done.clone(), rdma::rounds(700, 20) as u64);
    pair.b.set_handler(1, move |message| {
        for seed in 0..count {
            pattern::check(inner.get(inner.b.next_message(2)).data().unwrap(), seed);
        }
        check_every_way(&message);
        done.set(true);
    });
    drop(pair.to_b.send_message(1, b"", pattern::bytes(2, 3000)).start());
    for seed in 0..count {
        drop(pair.to_b.send_message(2, b"", pattern::bytes(seed, 3000)).start());
    }
    pair.until(|| is_done.get());
    pair.b.remove_handler(1);
}

fn a_handler_can_read_after_closing_the_connection(case: &str) {
    let (pair, is_done) = (Pair::connected(case), Rc::new(Cell::new(false)));
    let done = is_done.clone();
    pair.b.set_handler(1, move |message| {
        message.endpoint().abort();
        check_every_way(&message);
        done.set(true);
    });
    drop(pair.to_b.send_message(1, b"", pattern::bytes(2, 3000)).start());
    pair.until(|| is_done.get());
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn a_handler_can_reply_to_a_sender_that_has_let_go(case: &str) {
    let (client, server) = (context(case, 0).worker().unwrap(), context(case, 1).worker().unwrap());
    let server = if case == "self" { client.clone() } else { server };
    let (driven, replies) = (client.clone(), Rc::new(Cell::new(0)));
    server.set_handler(1, move |message| {
        (0..100).for_each(|_| _ = driven.progress() + message.endpoint().worker().progress());
        drop(message.endpoint().send_message(2, b"", b"").start());
    });
    let count = replies.clone();
    client.set_handler(2, move |_| count.set(count.get() + 1));
    let endpoint = client.connect(&server.address()).unwrap();
    drop(endpoint.send_message(1, b"", b"").start());
    drive(&[&client, &server], || replies.get() == 1);
    // On `self`, the sender's endpoint is the receiver's too.
    if case != "self" {
        drop(endpoint.send_message(1, b"", b"").start());
        drop(endpoint);
        drive(&[&client, &server], || replies.get() == 2);
    }
    server.remove_handler(1);
}

fn data_has_the_alignment_that_the_worker_asks_for(case: &str) {
    for alignment in [16, 64, 1024] {
        let options = WorkerOptions::new().alignment(alignment);
        let worker: Worker = Worker::new(&context(case, 0), &options).unwrap();
        let (endpoint, count) = (worker.connect(&worker.address()).unwrap(), Rc::new(Cell::new(0)));
        let handled = count.clone();
        worker.set_handler(1, move |message| {
            assert_eq!(message.data().unwrap().as_ptr().addr() % alignment, 0);
            handled.set(handled.get() + 1);
        });
        for (header_len, len) in LENGTHS {
            drop(endpoint.send_message(1, &vec![0; header_len], vec![0_u8; len]).start());
        }
        drive(&[&worker], || count.get() == LENGTHS.len());
    }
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

fn a_handler_that_replaces_itself_lives_until_it_returns(case: &str) {
    let (pair, calls) = (Pair::connected(case), Rc::new(Cell::new(0)));
    let [first, second, third] = [(); 3].map(|()| calls.clone());
    let mut later = Some((second, third));
    pair.b.set_handler(1, move |message| {
        let ((second, third), worker) = (later.take().unwrap(), message.endpoint().worker());
        worker.set_handler(1, move |_| second.set(0));
        // This moves every handler.
        worker.set_handler(u16::MAX, drop);
        worker.set_handler(1, move |_| third.set(third.get() + 10));
        assert_eq!(Rc::strong_count(&first), 3, "only the second handler has been dropped");
        first.set(first.get() + 1);
    });
    (0..3).for_each(|_| drop(pair.to_b.send_message(1, b"", b"").start()));
    pair.until(|| calls.get() == 21);
    assert_eq!(Rc::strong_count(&calls), 2);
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

fn the_task_that_drives_the_worker_is_woken_before_a_handler_runs(case: &str) {
    struct Flag(AtomicBool);

    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    let (pair, was_woken) = (Pair::connected(case), Rc::new(Cell::new(None)));
    let flag = Arc::new(Flag(false.into()));
    let (waker, seen) = (Waker::from(flag.clone()), was_woken.clone());
    pair.b.set_handler(1, move |_| seen.set(Some(flag.0.load(SeqCst))));
    pair.until(|| pair.b.arm_task(&waker).unwrap());
    drop(pair.to_b.send_message(1, b"", b"").start());
    pair.until(|| was_woken.get().is_some());
    assert_eq!(was_woken.get(), Some(true));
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
