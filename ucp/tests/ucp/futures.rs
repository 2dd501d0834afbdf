//! Futures, scopes, and what becomes of a buffer when its request is dropped or leaked.

use std::future::IntoFuture;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Waker};
use std::time::Duration;

use rucx_testkit::{patience, pattern, rdma, until};
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    a_dropped_or_leaked_future_keeps_its_buffer_until_the_end,
    a_scope_lends_buffers_and_reports_the_first_error,
    a_scope_gives_up_at_its_deadline_and_on_a_panic,
    a_handler_that_panics_does_not_cut_a_scopes_end_short,
    requests_can_outlive_every_handle,
);

/// A buffer that says when it is freed, and poisons itself first.
struct Watched(Vec<u8>, #[allow(dead_code, reason = "only its count matters")] Rc<()>);

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.fill(0xdd);
    }
}

// SAFETY: it is its `Vec`, which it touches only when it is dropped.
unsafe impl SendBuffer for Watched {
    type Element = u8;

    fn source(&mut self) -> BufferLayout<'_> {
        self.0.source()
    }
}

// SAFETY: as above.
unsafe impl RecvBuffer for Watched {
    fn destination(&mut self) -> BufferLayout<'_> {
        self.0.destination()
    }
}

fn a_dropped_or_leaked_future_keeps_its_buffer_until_the_end(case: &str) {
    let pair = Pair::connected(case);
    // Whole, in fragments, and by a rendezvous of several rounds.
    for len in [8, 100_000, rdma::rounds(1_300_000, 270_000)] {
        for is_leaked in [false, true] {
            let mut steps = 0;
            while abandon_futures_after(steps, is_leaked, &pair, len) {
                // An emulated adapter takes a step for each packet.
                steps += rdma::rounds(1, steps + 1);
            }
        }
    }
}

/// Polls a send, a receive and a get after each of `steps` steps of one of the workers, and then
/// lets go of them. Says whether any was still pending.
fn abandon_futures_after(steps: usize, is_leaked: bool, pair: &Pair, len: usize) -> bool {
    let (alive, bytes) = (Rc::new(()), pattern::bytes(1, len));
    let region = pair.b.context().expose(bytes.clone(), Access::ALL).unwrap();
    let buffer = || Watched(bytes.clone(), alive.clone());
    let mut futures = (
        pair.to_b.send(1, buffer()).into_future(),
        pair.b.recv(2, buffer()).into_future(),
        pair.to_b.get(buffer(), &region.key(), 0).into_future(),
    );
    let (receive, send) =
        (pair.b.recv(1, vec![0_u8; len]).start(), pair.to_b.send(2, bytes.clone()).start());
    let mut pending = [true; 3];
    for step in 0..steps {
        let context = &mut task::Context::from_waker(Waker::noop());
        pending[0] = pending[0] && Pin::new(&mut futures.0).poll(context).is_pending();
        pending[1] = pending[1] && Pin::new(&mut futures.1).poll(context).is_pending();
        pending[2] = pending[2] && Pin::new(&mut futures.2).poll(context).is_pending();
        if pending.contains(&true) {
            let workers = if step % 2 == 0 { [&pair.b, &pair.a] } else { [&pair.a, &pair.b] };
            until("a step", || {
                workers.iter().any(|it| it.progress() > 0)
                    || futures.0.is_done() && futures.1.is_done() && futures.2.is_done()
            });
        }
    }
    if is_leaked {
        std::mem::forget(futures)
    } else {
        drop(futures)
    }

    let fresh = [(); 3].map(|()| vec![0x55_u8; len]);
    assert!(pair.ok(receive).1 == bytes);
    if !is_leaked && pending[1] {
        assert!(pair.ok(pair.b.recv(2, vec![0_u8; len]).start()).1 == bytes);
    }
    pair.ok(send);
    pair.wait(pair.to_b.flush().start()).unwrap();
    pair.settle();
    let leaked = if is_leaked { pending.iter().filter(|&&pending| pending).count() } else { 0 };
    pair.until(|| Rc::strong_count(&alive) == 1 + leaked);
    assert!(fresh == [(); 3].map(|()| vec![0x55; len]));
    pending.contains(&true)
}

fn a_scope_lends_buffers_and_reports_the_first_error(case: &str) {
    let worker = context(case, 0).worker().unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    let (outgoing, mut incoming, mut small) =
        (pattern::bytes(1, large()), vec![0_u8; large()], [0_u32; 2]);
    let sum = worker.scope(patience(), |scope| {
        worker.recv(1, &mut incoming).start_in(scope);
        let receive = worker.recv(2, &mut small).start_in(scope);
        endpoint.send(1, outgoing.chunks(100_000).collect::<Vectored<_>>()).start_in(scope);
        endpoint.send(2, vec![20_u32, 22]).start_in(scope);
        let (result, small) = receive.wait(patience());
        result.map(|_| small[0] + small[1])
    });
    assert_eq!(sum.unwrap(), 42);
    pattern::check(&incoming, 1);

    let other = context(case, 0).worker().unwrap();
    let result = worker.scope(patience(), |scope| {
        other.recv(1, &mut small).start_in(scope);
        Ok(())
    });
    assert_eq!(status(result), Status::InvalidParam);
    let result = worker.scope(patience(), |scope| {
        worker.recv(1, &mut small).start_in(scope);
        endpoint.send(1, b"nine bytes").start_in(scope);
        Ok(())
    });
    assert_eq!(status(result), Status::MessageTruncated);
}

fn a_scope_gives_up_at_its_deadline_and_on_a_panic(case: &str) {
    let pair = Pair::new(case);
    let mut buffer = [0_u8; 1];
    for panics in [false, true] {
        let ended = catch_unwind(AssertUnwindSafe(|| {
            pair.b.scope(Duration::from_millis(5), |scope| {
                std::mem::forget(pair.b.recv(7, &mut buffer).start_in(scope));
                assert!(!panics);
                Ok(())
            })
        }));
        assert_eq!(ended.ok().map(status), (!panics).then_some(Status::TimedOut));
    }
    pair.ok(pair.to_b.send(7, b"x").start());
    pair.get(pair.b.probe(7));
    assert_eq!(buffer, [0]);
}

/// Over `rc`, the end of the scope makes progress while the adapter's reads drain.
fn a_handler_that_panics_does_not_cut_a_scopes_end_short(case: &str) {
    let pair = Pair::new(case);
    pair.ok(pair.to_b.send_message(1, &[], b"x").start());
    let _send = pair.to_b.send(7, pattern::bytes(1, large())).start();
    pair.get(pair.b.probe(7));
    let (mut first, mut second) = (vec![0_u8; large()], [0_u8; 1]);
    let ended = pair.b.scope(patience(), |scope| -> Result<()> {
        pair.b.recv(7, &mut first).start_in(scope);
        pair.b.recv(8, &mut second).start_in(scope);
        pair.b.set_handler(1, |_| panic!("a handler's bug"));
        Err(Status::Canceled.into())
    });
    assert_eq!(status(ended), Status::Canceled);
    assert_eq!(second, [0]);
}

fn requests_can_outlive_every_handle(case: &str) {
    let worker = context(case, 0).worker().unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    let receive = worker.recv(7, vec![0_u8; large()]).start();
    drop(endpoint.send(7, pattern::bytes(1, large())).start());
    drop(endpoint.send(8, pattern::bytes(1, large())).start());
    drop((endpoint, worker));
    let (result, buffer) = receive.wait(patience());
    result.unwrap();
    pattern::check(&buffer, 1);
}

#[test]
fn block_on_drives_a_future_until_its_deadline() {
    let worker = context("self", 0).worker().unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    let talk = async {
        endpoint.connected().await?;
        endpoint.send(7, "hello".to_owned()).await.0?;
        let len = worker.probe(7).await?.len;
        let (result, buffer) = worker.recv(7, vec![0_u8; len]).await;
        endpoint.close().await.and(result).map(|_| buffer)
    };
    assert_eq!(worker.block_on(patience(), talk).unwrap().unwrap(), b"hello");
    assert_eq!(
        status(worker.block_on(Duration::from_millis(5), worker.probe(7))),
        Status::TimedOut
    );
}
