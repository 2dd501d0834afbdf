//! Tagged messages.

use std::time::Duration;

use rucx_testkit::pattern;
use rucx_ucp::device::DeviceBuffer;
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    every_size_arrives_whether_the_receive_is_early_or_late,
    the_threshold_can_be_set_to_either_extreme,
    order_holds_across_protocols,
    a_mask_selects_and_the_oldest_receive_wins,
    truncation_fills_the_buffer_and_gives_the_true_length,
    a_synchronous_send_waits_for_its_match,
    a_probe_leaves_the_message_and_a_claim_takes_it,
    dropping_a_claimed_message_lets_its_send_finish,
    a_vector_takes_any_length_up_to_its_limit,
    a_cancelled_receive_takes_nothing,
    a_cancelled_send_is_never_delivered,
    a_receive_that_times_out_loses_nothing,
    a_receive_can_match_a_message_that_is_half_here,
    vectored_packed_and_contiguous_data_mix,
    a_packer_that_panics_fails_only_its_message,
    device_memory_is_never_touched,
    a_message_from_allocated_memory_is_read_directly,
    zero_bytes_keep_their_place,
);

fn exchange(pair: &Pair, len: usize, is_early: bool) {
    let early = is_early.then(|| pair.b.recv(7, vec![0_u8; len + 1]).start());
    let send = pair.to_b.send(7, pattern::bytes(len as u64, len)).start();
    let receive = early.unwrap_or_else(|| {
        assert_eq!(pair.get(pair.b.probe(7)).len, len);
        pair.b.recv(7, vec![0_u8; len + 1]).start()
    });
    let (info, buffer) = pair.ok(receive);
    assert_eq!((info.tag, info.len, buffer[len]), (7, len, 0));
    pattern::check(&buffer[..len], len as u64);
    pair.ok(send);
}

fn every_size_arrives_whether_the_receive_is_early_or_late(case: &str) {
    let pair = Pair::new(case);
    for len in sizes() {
        exchange(&pair, len, true);
        exchange(&pair, len, false);
    }
    let info = pair.to_b.info().unwrap();
    assert_eq!(info.transport, Some(case));
    assert_eq!(info.counters.bytes_sent, 2 * sizes().iter().sum::<usize>() as u64);
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn the_threshold_can_be_set_to_either_extreme(case: &str) {
    for (threshold, by_rendezvous) in [("0", 6), ("inf", 0)] {
        let pair = Pair::new(&format!("{case} RNDV_THRESH={threshold}"));
        for len in [0, 8, large()] {
            exchange(&pair, len, true);
            exchange(&pair, len, false);
        }
        assert_eq!(pair.to_b.info().unwrap().counters.rendezvous_sent, by_rendezvous);
    }
}

fn order_holds_across_protocols(case: &str) {
    let pair = Pair::new(case);
    let lens = [large(), 8, 100_000, 0, large() + 1, 1];
    let sends = lens.map(|len| pair.to_b.send(1, vec![1_u8; len]).start());
    for len in lens {
        assert_eq!(pair.ok(pair.b.recv(Selector::ANY, vec![0_u8; large() + 1]).start()).0.len, len);
    }
    sends.into_iter().for_each(|send| _ = pair.ok(send));
}

fn a_mask_selects_and_the_oldest_receive_wins(case: &str) {
    let pair = Pair::new(case);
    let selectors =
        [Selector::masked(0x20, 0xf0), 0x11.into(), Selector::masked(0x10, 0xf0), Selector::ANY];
    let receives = selectors.map(|selector| pair.b.recv(selector, vec![0_u8; 1]).start());
    for (tag, byte) in [(0x11, b"a"), (0x11, b"b"), (0x11, b"c"), (0x2f, b"d")] {
        pair.ok(pair.to_b.send(tag, byte).start());
    }
    let received =
        receives.map(|receive| pair.ok(receive)).map(|(info, buffer)| (info.tag, buffer[0]));
    assert_eq!(received, [(0x2f, b'd'), (0x11, b'a'), (0x11, b'b'), (0x11, b'c')]);
}

fn truncation_fills_the_buffer_and_gives_the_true_length(case: &str) {
    let pair = Pair::new(case);
    for (len, capacity) in [(8, 7), (8, 0), (100_000, 40_000), (large(), 70_000), (large(), 0)] {
        for is_early in [true, false] {
            let early = is_early.then(|| pair.b.recv(7, vec![0_u8; capacity]).start());
            let send = pair.to_b.send(7, pattern::bytes(1, len)).start();
            pair.settle();
            let (result, buffer) =
                pair.wait(early.unwrap_or_else(|| pair.b.recv(7, vec![0; capacity]).start()));
            let error = result.unwrap_err();
            let truncated = Truncated::of(&error).unwrap();
            assert_eq!(error.status(), Status::MessageTruncated);
            assert_eq!((truncated.tag, truncated.len, truncated.capacity), (7, len, capacity));
            pattern::check(&buffer, 1);
            pair.ok(send);
        }
    }
}

fn a_synchronous_send_waits_for_its_match(case: &str) {
    let pair = Pair::new(case);
    for len in [0, 8, 100_000, large()] {
        let send = pair.to_b.send_sync(7, pattern::bytes(2, len)).start();
        pair.settle();
        assert!(!send.is_done());
        pattern::check(&pair.ok(pair.b.recv(7, vec![0_u8; len]).start()).1, 2);
        pair.ok(send);
    }
}

fn a_probe_leaves_the_message_and_a_claim_takes_it(case: &str) {
    let pair = Pair::new(case);
    assert!(pair.b.probe(Selector::ANY).now().unwrap().is_none());
    let sends = [large(), 5].map(|len| pair.to_b.send(7, pattern::bytes(3, len)).start());
    assert_eq!(pair.get(pair.b.probe(7)).len, large());
    let claimed = pair.get(pair.to_a.claim(Selector::ANY));
    assert_eq!((claimed.info().len, claimed.endpoint().unwrap().id()), (large(), pair.to_a.id()));
    assert_eq!(pair.ok(pair.b.recv(7, vec![0_u8; 9]).start()).0.len, 5);
    pattern::check(&pair.ok(claimed.recv(vec![0_u8; large()]).start()).1, 3);
    assert_eq!(status(claimed.recv(&mut [0_u8; 1]).wait(Duration::ZERO)), Status::NoElem);
    sends.into_iter().for_each(|send| _ = pair.ok(send));
}

fn dropping_a_claimed_message_lets_its_send_finish(case: &str) {
    let pair = Pair::new(case);
    for len in [8, large()] {
        let send = pair.to_b.send_sync(7, vec![0_u8; len]).start();
        drop(pair.get(pair.b.claim(7)));
        pair.ok(send);
    }
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn a_vector_takes_any_length_up_to_its_limit(case: &str) {
    let pair = Pair::new(case);
    let workers = [&pair.a, &pair.b];
    for len in [0, 100, large()] {
        let sent = Vec::from_iter((0..len).map(|index| index as u8));
        for limit in [len.saturating_sub(1), len] {
            let send = pair.to_b.send(9, sent.clone()).start();
            let (mut receive, mut outcome) = (pair.to_a.recv_vec(Selector::ANY, limit), None);
            let mut context = std::task::Context::from_waker(std::task::Waker::noop());
            drive(&workers, || {
                if let std::task::Poll::Ready(it) =
                    std::pin::Pin::new(&mut receive).poll(&mut context)
                {
                    outcome = Some(it);
                }
                outcome.is_some()
            });
            match outcome.unwrap() {
                Ok((info, bytes)) => assert!(limit == len && info.tag == 9 && bytes == sent),
                Err(error) => assert!(limit < len && Truncated::of(&error).unwrap().len == len),
            }
            drive(&workers, || send.is_done());
        }
    }
    assert_eq!(status(pair.b.recv_vec(9, 1).wait(Duration::ZERO)), Status::TimedOut);
}

fn a_cancelled_receive_takes_nothing(case: &str) {
    let pair = Pair::new(case);
    let [first, second] = [(); 2].map(|()| pair.b.recv(7, vec![0_u8; 1]).start());
    first.cancel();
    pair.ok(pair.to_b.send(7, b"x").start());
    let (result, buffer) = pair.wait(first);
    assert_eq!((status(result), buffer[0]), (Status::Canceled, 0));
    pair.until(|| pair.to_a.info().unwrap().counters.messages_received == 1);
    second.cancel();
    assert_eq!(pair.ok(second).1, b"x");
}

fn a_cancelled_send_is_never_delivered(case: &str) {
    let pair = Pair::new(case);
    for len in [8, large()] {
        let send = pair.to_b.send_sync(7, vec![1_u8; len]).start();
        pair.get(pair.b.probe(7));
        send.cancel();
        assert_eq!(status(pair.wait(send).0), Status::Canceled);
        assert!(pair.b.probe(7).now().unwrap().is_none());
    }
    exchange(&pair, large(), true);
}

fn a_receive_that_times_out_loses_nothing(case: &str) {
    let pair = Pair::new(case);
    let error = pair.b.recv(7, &mut [0_u8; 8]).wait(Duration::from_millis(5)).unwrap_err();
    assert_eq!(error.status(), Status::TimedOut);
    assert!(error.cause().contains("no message has matched"), "{error}");
    exchange(&pair, 8, false);
}

fn a_receive_can_match_a_message_that_is_half_here(case: &str) {
    let pair = Pair::connected(&format!("{case} RNDV_THRESH=inf"));
    let len = rucx_testkit::rdma::rounds(15 << 20, 2 << 20);
    let send = pair.to_b.send(7, pattern::bytes(4, len)).start();
    pair.get(pair.b.probe(7));
    assert!(!send.is_done());
    pattern::check(&pair.ok(pair.b.recv(7, vec![0_u8; len]).start()).1, 4);
    pair.ok(send);
}

fn vectored_packed_and_contiguous_data_mix(case: &str) {
    let pair = Pair::new(case);
    for len in [0, 10, 100_000, 300_000] {
        let bytes = pattern::bytes(5, len);
        let inverted: Vec<u8> = bytes.iter().map(|byte| !byte).collect();

        let send = pair.to_b.send(1, scattered(&bytes)).start();
        assert!(
            pair.ok(pair.b.recv(1, Packed::new(Inverted(vec![0; len]))).start()).1.into_inner().0
                == inverted
        );
        pair.ok(send);

        let receive = pair.b.recv(2, scattered(&vec![0; len])).start();
        pair.ok(pair.to_b.send(2, Packed::new(Inverted(inverted))).start());
        assert!(pair.ok(receive).1.0.concat() == bytes);

        let receive = pair.b.recv(3, scattered(&vec![0; len])).start();
        pair.ok(pair.to_b.send(3, bytes.clone()).start());
        assert!(pair.ok(receive).1.0.concat() == bytes);
    }
}

fn a_packer_that_panics_fails_only_its_message(case: &str) {
    struct Liar(Inverted, usize);

    impl Packer for Liar {
        fn packed_len(&self) -> usize {
            self.1
        }

        fn pack(&mut self, offset: usize, fragment: &mut [u8]) -> Result<usize> {
            self.0.pack(offset, fragment)
        }

        fn unpack(&mut self, offset: usize, fragment: &[u8]) -> Result<()> {
            self.0.unpack(offset, fragment)
        }
    }

    let pair = Pair::new(case);
    for len in [10_000, large()] {
        let receive = pair.b.recv(7, vec![0_u8; len]).start();
        let send = pair.to_b.send(7, Packed::new(Liar(Inverted(vec![0; 5000]), len))).start();
        assert_eq!(status(pair.wait(send).0), Status::InvalidParam);
        assert_ne!(status(pair.wait(receive).0), Status::Ok);
        exchange(&pair, len, true);
    }
}

fn device_memory_is_never_touched(case: &str) {
    let (pair, device) = Pair::with_device(case);
    let on_device = |bytes: &[u8]| DeviceBuffer::from_slice(&device, 0, bytes).unwrap();
    for len in [0, 8, 100_000, large()] {
        let bytes = pattern::bytes(6, len);
        for is_early in [true, false] {
            let early = is_early.then(|| pair.b.recv(7, on_device(&vec![0; len])).start());
            let send = pair.to_b.send(7, on_device(&bytes)).start();
            pair.settle();
            let receive = early.unwrap_or_else(|| pair.b.recv(7, on_device(&vec![0; len])).start());
            assert!(pair.ok(receive).1.to_vec().unwrap() == bytes);
            pair.ok(send);
        }
        let halves = |bytes: &[u8]| {
            Vectored(vec![on_device(&bytes[..len / 3]), on_device(&bytes[len / 3..])])
        };
        let receive = pair.b.recv(8, halves(&vec![0; len])).start();
        pair.ok(pair.to_b.send(8, halves(&bytes)).start());
        assert!(pair.ok(receive).1.0.iter().flat_map(|half| half.to_vec().unwrap()).eq(bytes));
    }
    let (pair, other) = (Pair::new(case), std::sync::Arc::new(device::FaultingDevice::default()));
    let buffer = DeviceBuffer::from_slice(&(other as _), 0, b"x").unwrap();
    let error = pair.wait(pair.to_b.send(1, buffer).start()).0.unwrap_err();
    assert!(error.cause().contains("set_device"), "{error}");
}

fn a_message_from_allocated_memory_is_read_directly(case: &str) {
    let pair = Pair::new(case);
    let region = pair.a.context().allocate(large() + 100, Access::ALL).unwrap();
    region.write(100, &pattern::bytes(7, large())).unwrap();
    let send = pair.to_b.send(7, region.slice(100, large()).unwrap()).start();
    pattern::check(&pair.ok(pair.b.recv(7, vec![0_u8; large()]).start()).1, 7);
    pair.ok(send);
    let can_read = matches!(case, "self" | "shm" | "rc");
    assert_eq!(pair.to_a.info().unwrap().counters.direct_received, u64::from(can_read));
    region.revoke().unwrap();
}

fn zero_bytes_keep_their_place(case: &str) {
    let pair = Pair::new(case);
    for bytes in [&b"a"[..], b"", b"c"] {
        pair.ok(pair.to_b.send(7, bytes).start());
    }
    assert_eq!([(); 3].map(|()| pair.ok(pair.b.recv(7, vec![0_u8; 1]).start()).0.len), [1, 0, 1]);

    let region = pair.b.context().expose(Vec::new(), Access::ALL).unwrap();
    let key = RemoteKey::from_bytes(&region.key().to_bytes()).unwrap();
    pair.ok(pair.to_b.put(b"", &key, 0).acknowledged().start());
    pair.ok(pair.to_b.get(Vec::<u8>::new(), &key, 0).start());
    assert_eq!(status(pair.wait(pair.to_b.put(b"x", &key, 0).start()).0), Status::OutOfRange);
}
