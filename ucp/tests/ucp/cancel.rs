//! Cancel safety: a receive that is dropped or times out leaves its message first in line.

use std::collections::VecDeque;
use std::time::Duration;

use rucx_testkit::{for_seeds, patience, pattern, rdma};
use rucx_ucp::device::DeviceBuffer;
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    a_receive_that_is_given_up_at_any_step_leaves_its_message,
    every_kind_of_buffer_gives_its_message_back,
    receives_that_never_get_enough_time_still_make_headway,
    messages_keep_their_order_whichever_receive_is_dropped_first,
    a_message_that_is_put_back_goes_to_a_receive_that_waits,
    a_truncated_message_that_is_put_back_is_still_an_error,
    a_claim_does_not_discard_the_message_that_its_receive_put_back,
    an_active_message_can_be_received_again,
    cancelled_reads_leave_the_stream_whole,
);

/// Whole, in fragments, and by a rendezvous of several rounds.
fn lengths() -> [usize; 3] {
    [8, 100_000, rdma::rounds(2_300_000, 270_000)]
}

/// Drives the pair through `steps` rounds in which something happens, or until `done`.
fn step(pair: &Pair, steps: usize, done: impl Fn() -> bool) {
    for step in 0..steps {
        let workers = if step % 2 == 0 { [&pair.b, &pair.a] } else { [&pair.a, &pair.b] };
        rucx_testkit::until("a step", || workers.iter().any(|it| it.progress() > 0) || done());
    }
}

/// Calls `trial` with ever more steps, until it says that its receive had completed.
fn at_every_step(mut trial: impl FnMut(usize) -> bool) {
    let mut steps = 0;
    while !trial(steps) {
        // An emulated adapter takes a step for each packet.
        steps += rdma::rounds(1 + steps / 8, steps + 1);
    }
}

/// Receives the next message with any tag, which must be `expected`.
#[track_caller]
fn expect(pair: &Pair, tag: u64, expected: &[u8]) {
    let (info, bytes) = pair.ok(pair.b.recv(Selector::ANY, vec![0_u8; expected.len()]).start());
    assert_eq!((info.tag, info.len), (tag, expected.len()));
    assert!(bytes == expected);
}

fn a_receive_that_is_given_up_at_any_step_leaves_its_message(case: &str) {
    let pair = Pair::connected(case);
    for len in lengths() {
        let bytes = pattern::bytes(1, len);
        // A receiver on this host reads an allocation itself.
        let allocation = pair.a.context().allocate(len, Access::ALL).unwrap();
        allocation.write(0, &bytes).unwrap();
        for (times_out, is_allocated) in [(false, false), (true, false), (false, true)] {
            at_every_step(|steps| {
                let receive = pair.b.recv(1, vec![0_u8; len]).start();
                match is_allocated {
                    true => drop(pair.to_b.send(1, allocation.slice(0, len).unwrap()).start()),
                    false => drop(pair.to_b.send(1, bytes.clone()).start()),
                }
                let next = pair.to_b.send(2, b"next").start();
                step(&pair, steps, || receive.is_done());
                let was_done = receive.is_done();
                if times_out {
                    let (result, mut buffer) = receive.wait(Duration::ZERO);
                    if result.is_ok() {
                        assert!(buffer == bytes);
                    } else {
                        assert_eq!(status(result), Status::TimedOut);
                        buffer.fill(0xdd);
                        expect(&pair, 1, &bytes);
                        assert!(buffer.iter().all(|&byte| byte == 0xdd));
                    }
                } else {
                    drop(receive);
                    expect(&pair, 1, &bytes);
                }
                expect(&pair, 2, b"next");
                pair.ok(next);
                was_done
            });
        }
    }
    pair.settle();
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn every_kind_of_buffer_gives_its_message_back(case: &str) {
    fn check<B: RecvBuffer + 'static>(pair: &Pair, buffer: impl Fn(usize) -> B) {
        for len in [8, rdma::rounds(700_000, 270_000)] {
            let bytes = pattern::bytes(len as u64, len);
            at_every_step(|steps| {
                let receive = pair.b.recv(1, buffer(len)).start();
                let send = pair.to_b.send(1, bytes.clone()).start();
                step(pair, steps, || receive.is_done());
                let was_done = receive.is_done();
                drop(receive);
                expect(pair, 1, &bytes);
                pair.ok(send);
                was_done
            });
        }
    }

    /// Its `pack` does not give back what `unpack` took.
    struct Counter(usize);

    impl Packer for Counter {
        fn packed_len(&self) -> usize {
            self.0
        }

        fn pack(&mut self, _: usize, _: &mut [u8]) -> Result<usize> {
            Err(Status::Unsupported.into())
        }

        fn unpack(&mut self, _: usize, _: &[u8]) -> Result<()> {
            Ok(())
        }
    }

    let (pair, device) = Pair::with_device(case);
    pair.settle();
    check(&pair, |len| scattered(&vec![0; len]));
    check(&pair, |len| Packed::new(Counter(len)));
    check(&pair, |len| DeviceBuffer::from_slice(&device, 0, &vec![0_u8; len]).unwrap());
}

fn receives_that_never_get_enough_time_still_make_headway(case: &str) {
    let (pair, bytes) = (Pair::connected(case), pattern::bytes(1, large()));
    let (send, mut buffer) = (pair.to_b.send(1, bytes.clone()).start(), vec![0_u8; large()]);
    pair.until(|| {
        let result = status(pair.b.recv(1, &mut buffer).wait(Duration::ZERO));
        assert!(matches!(result, Status::Ok | Status::TimedOut), "{result:?}");
        result == Status::Ok
    });
    assert!(buffer == bytes);
    pair.ok(send);
}

fn messages_keep_their_order_whichever_receive_is_dropped_first(case: &str) {
    let pair = Pair::connected(case);
    for_seeds(rdma::rounds(30, 2), |rng| {
        let messages: Vec<_> = (0..12)
            .map(|seed| {
                (rng.u64(..3), pattern::bytes(seed, [8, 500, 40_000, 270_000][rng.usize(..4)]))
            })
            .collect();
        let mut receives = VecDeque::new();
        for (tag, bytes) in &messages {
            drop(pair.to_b.send(*tag, bytes.clone()).start());
            if rng.bool() {
                receives.push_back(pair.b.recv(rng.u64(..3), vec![0_u8; 270_000]).start());
            }
            for _ in 0..rng.usize(..4) {
                [&pair.a, &pair.b][rng.usize(..2)].progress();
            }
        }
        rng.shuffle(receives.make_contiguous());
        drop(receives);
        messages.iter().for_each(|(tag, bytes)| expect(&pair, *tag, bytes));
    });
}

fn a_message_that_is_put_back_goes_to_a_receive_that_waits(case: &str) {
    let pair = Pair::connected(case);
    for len in lengths() {
        at_every_step(|steps| {
            let [first, second] = [(); 2].map(|()| pair.to_a.recv(1, vec![0_u8; len]).start());
            let send = pair.to_b.send(1, pattern::bytes(3, len)).start();
            step(&pair, steps, || first.is_done());
            let was_done = first.is_done();
            drop(first);
            pattern::check(&pair.ok(second).1, 3);
            pair.ok(send);
            was_done
        });
    }
}

fn a_truncated_message_that_is_put_back_is_still_an_error(case: &str) {
    let pair = Pair::connected(case);
    for len in lengths() {
        let (bytes, capacity) = (pattern::bytes(1, len), len - 3);
        at_every_step(|steps| {
            let receive = pair.b.recv(1, vec![0_u8; capacity]).start();
            let send = pair.to_b.send(1, bytes.clone()).start();
            step(&pair, steps, || receive.is_done());
            let was_done = receive.is_done();
            drop(receive);
            assert_eq!(pair.get(pair.b.probe(1)).len, len);
            let (result, buffer) = pair.wait(pair.b.recv(1, vec![0_u8; capacity]).start());
            let truncated = Truncated::of(&result.unwrap_err()).unwrap();
            assert_eq!((truncated.len, truncated.capacity), (len, capacity));
            assert!(buffer == bytes[..capacity]);
            pair.ok(send);
            was_done
        });
    }
}

fn a_claim_does_not_discard_the_message_that_its_receive_put_back(case: &str) {
    let pair = Pair::connected(case);
    for len in lengths() {
        let send = pair.to_b.send(1, pattern::bytes(1, len)).start();
        let mut stale = Vec::new();
        for _ in 0..3 {
            let message = pair.get(pair.b.claim(1));
            stale.clear();
            drop(message.recv(vec![0_u8; len]).start());
            stale.push(message);
        }
        drop(stale);
        expect(&pair, 1, &pattern::bytes(1, len));
        pair.ok(send);
    }
}

fn an_active_message_can_be_received_again(case: &str) {
    let pair = Pair::connected(case);
    for len in lengths() {
        at_every_step(|steps| {
            let send =
                pair.to_b.send_message(5, b"head", pattern::bytes(1, len)).rendezvous().start();
            let message = pair.get(pair.b.next_message(5));
            let receive = message.recv(vec![0_u8; len]).start();
            step(&pair, steps, || receive.is_done());
            let was_done = receive.is_done();
            drop(receive);
            // Every other message is dropped with the data that was put back.
            if steps % 2 == 0 || was_done {
                drop(message.recv(vec![0_u8; len]).start());
                pattern::check(&pair.ok(message.recv(vec![0_u8; len]).start()).1, 1);
                assert_eq!(message.header(), b"head");
            }
            drop(message);
            pair.ok(send);
            was_done
        });
    }
    pair.settle();
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn cancelled_reads_leave_the_stream_whole(case: &str) {
    let pair = Pair::connected(case);
    for_seeds(rdma::rounds(40, 3), |rng| {
        let bytes = pattern::bytes(rng.u64(..), 3000);
        let mut reads = Vec::new();
        for chunk in bytes.chunks(rng.usize(100..900)) {
            pair.ok(pair.to_b.write(chunk.to_vec()).start());
            reads.push(pair.to_a.read_exact(vec![0_u8; rng.usize(1..700)]).start());
            pair.settle();
            if rng.u8(..3) == 0 {
                drop(reads.swap_remove(rng.usize(..reads.len())));
                rng.shuffle(&mut reads);
                reads.clear();
            }
        }
        rng.shuffle(&mut reads);
        reads.clear();
        let too_much = pair.to_a.read_exact(&mut vec![0_u8; 3001]).wait(Duration::from_millis(1));
        assert_eq!(status(too_much), Status::TimedOut);
        assert!(pair.ok(pair.to_a.read_exact(vec![0_u8; 3000]).start()).1 == bytes);
    });
}

#[test]
fn a_read_that_fails_at_the_end_of_the_stream_leaves_its_bytes() {
    let pair = Pair::connected("shm");
    let read = pair.to_a.read_exact(vec![0_u8; 8]).start();
    pair.ok(pair.to_b.write(b"short").start());
    pair.wait(pair.to_b.close().start()).unwrap();
    assert_eq!(status(pair.wait(read).0), Status::NotConnected);
    let (len, buffer) = pair.ok(pair.to_a.read(vec![0_u8; 8]).start());
    assert_eq!(&buffer[..len], b"short");
}

#[test]
fn select_and_timeout_lose_no_message() {
    const COUNT: u64 = 60;
    let message = |tag: u64| pattern::bytes(tag, [8, 100_000, 1 << 20][tag as usize % 3]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for case in ["shm", "tcp"] {
        let worker = context(case, 0).shared_worker().unwrap();
        let listener = worker.listen("127.0.0.1:0").unwrap();
        let address = listener.local_addr();
        let sender = std::thread::spawn(move || {
            let endpoint = context(case, 1).worker()?.dial(address)?;
            (0..COUNT).try_for_each(|tag| endpoint.send(tag, message(tag)).wait(patience()))?;
            endpoint.close().wait(patience())
        });
        let receive_all = async {
            tokio::spawn(worker.clone().drive());
            let client = loop {
                tokio::select! {
                    client = listener.accept() => break client.unwrap(),
                    () = tokio::task::yield_now() => {}
                }
            };
            let (mut next, mut tries) = (0, 0);
            while next < COUNT {
                tries += 1;
                let received = match tries % 3 {
                    // Either branch may win, also when the receive is ready.
                    0 => tokio::select! {
                        received = client.recv_vec(Selector::ANY, 1 << 20) => Some(received),
                        () = tokio::task::yield_now() => None,
                    },
                    1 => tokio::select! {
                        (result, bytes) = client.recv(Selector::ANY, vec![0_u8; 1 << 20]).start() => {
                            Some(result.map(|info| (info, bytes)))
                        }
                        () = std::future::ready(()) => None,
                    },
                    _ => {
                        let receive = client.recv_vec(Selector::ANY, 1 << 20);
                        tokio::time::timeout(Duration::ZERO, receive).await.ok()
                    }
                };
                if let Some((info, bytes)) = received.transpose().unwrap() {
                    assert_eq!(info.tag, next);
                    assert!(bytes[..info.len] == message(next));
                    next += 1;
                }
            }
            // The sender's close may need this worker.
            client.disconnected().await.unwrap();
        };
        runtime.block_on(async { tokio::time::timeout(patience(), receive_all).await }).unwrap();
        sender.join().unwrap().unwrap();
    }
}

#[test]
fn a_scope_that_fails_puts_back_what_its_dropped_receives_got() {
    let pair = Pair::connected("shm");
    pair.ok(pair.to_b.send(1, b"early").start());
    pair.settle();
    let mut buffers = [[0_u8; 5]; 4];
    let failed = pair.b.scope(std::time::Duration::from_millis(50), |scope| {
        // The first is over at once, the third never, and the others are on both sides of that one.
        for (tag, buffer) in (1..).zip(&mut buffers) {
            pair.b.recv(tag, buffer).start_in(scope);
        }
        pair.ok(pair.to_b.send(2, b"first").start());
        pair.ok(pair.to_b.send(4, b"later").start());
        Ok(())
    });
    assert_eq!(status(failed), Status::TimedOut);
    for expected in [b"early", b"first", b"later"] {
        assert_eq!(pair.ok(pair.b.recv(Selector::ANY, vec![0_u8; 5]).start()).1, expected);
    }
    assert_eq!(pair.b.unexpected_bytes(), 0);
}
