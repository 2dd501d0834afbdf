//! A million outstanding requests, which end in the least convenient order.

use rucx_testkit::{Rng, heavy, patience, spawn};
use rucx_ucp::{Access, Selector, Status};
use rucx_xfer::{MemoryOptions, Piece};

use super::scaling::assert_linear;
use super::setup::{connect, engine, self_endpoint, worker};

fn requests() -> usize {
    heavy(1_000_000, 16_000)
}

fn shuffled<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    Rng::with_seed(1).shuffle(&mut items);
    items
}

/// Selects the tag `number`, with a full mask or with one that ignores the top byte.
fn selector(number: u64, is_masked: bool) -> Selector {
    Selector::masked(number, if is_masked { u64::MAX >> 8 } else { u64::MAX })
}

#[test]
fn heavy_posted_receives_are_matched_in_any_order() {
    assert_linear(requests(), (), |count, ()| {
        let worker = worker("self");
        let (endpoint, numbers) = (self_endpoint(&worker), 0..count as u64);
        let post = |number| worker.recv(selector(number, number % 2 == 0), vec![0_u64]).start();
        let receives = Vec::from_iter(numbers.clone().map(post));
        for number in shuffled(numbers.clone()) {
            endpoint.send(number, &[number]).wait(patience()).unwrap();
        }
        for (number, receive) in numbers.zip(receives) {
            let (result, buffer) = receive.wait(patience());
            assert_eq!((result.unwrap().tag, buffer[0]), (number, number));
        }
    });
}

#[test]
fn heavy_unexpected_messages_are_received_in_any_order_under_any_mask() {
    for is_masked in [false, true] {
        assert_linear(requests(), is_masked, |count, is_masked| {
            let worker = worker("self");
            let endpoint = self_endpoint(&worker);
            for number in 0..count as u64 {
                endpoint.send(number, &[number]).wait(patience()).unwrap();
            }
            for number in shuffled(0..count as u64) {
                let mut word = [u64::MAX];
                worker.recv(selector(number, is_masked), &mut word).wait(patience()).unwrap();
                assert_eq!(word, [number]);
            }
            assert_eq!(worker.unexpected_bytes(), 0);
        });
    }
}

#[test]
fn heavy_receives_and_reads_are_cancelled_in_any_order() {
    assert_linear(requests(), (), |count, ()| {
        let worker = worker("self");
        let endpoint = self_endpoint(&worker);
        let start = |_| (endpoint.recv(7, vec![0_u8]).start(), endpoint.read(vec![0_u8]).start());
        for (receive, read) in shuffled((0..count / 2).map(start)) {
            receive.cancel();
            read.cancel();
            assert_eq!(receive.wait(patience()).0.unwrap_err().status(), Status::Canceled);
            assert_eq!(read.wait(patience()).0.unwrap_err().status(), Status::Canceled);
        }
    });
}

#[test]
fn heavy_queued_sends_and_puts_are_cancelled_in_any_order() {
    assert_linear(requests(), (), |count, ()| {
        let (worker, idle) = (worker("shm"), worker("shm"));
        let region = idle.context().expose(vec![0_u8; 8], Access::ALL).unwrap();
        let (key, endpoints) = (region.key(), [(); 4].map(|()| connect(&worker, &idle)));
        let start = |index: usize| match (&endpoints[index % 4], index / 4 % 2) {
            (endpoint, 0) => endpoint.send(7, "message").start(),
            (endpoint, _) => endpoint.put("data", &key, 0).start(),
        };
        let mut cancelled = 0;
        for request in shuffled((0..count).map(start)) {
            request.cancel();
            cancelled += usize::from(request.wait(std::time::Duration::ZERO).0.is_err());
        }
        // The rest fitted into the rings.
        assert!(cancelled >= count.saturating_sub(4 * 256), "{cancelled} of {count}");
    });
}

#[test]
fn heavy_transfers_wait_for_a_stopped_peer_and_then_complete() {
    assert_linear(requests(), (), |count, ()| {
        let mut target = spawn(count, |mut parent, count: usize| {
            let engine = engine("shm");
            let _memory = engine.register(vec![0; count], MemoryOptions::named("all")).unwrap();
            parent.send(engine.name());
            loop {
                std::thread::park();
            }
        });
        let (engine, peer) = (engine("shm"), target.recv::<String>());
        engine.connect(&peer, patience()).unwrap();
        let remote = engine.find_memory(&peer, "all", patience()).unwrap();
        let one = engine.register(vec![1], MemoryOptions::private()).unwrap();
        target.stop();
        let write = |index| engine.write(&peer, [Piece::new(one.at(0), remote.at(index), 1)]);
        let requests = Vec::from_iter((0..count as u64).map(|index| write(index).start().unwrap()));
        // The engine handles the fence after the writes, so it has tried all of them when the fence
        // times out.
        assert!(engine.fence(&peer).timeout(patience() / 400).wait(patience()).is_err());
        target.resume();
        requests.into_iter().for_each(|request| request.wait(patience()).unwrap());

        let copy = engine.register(vec![0; count], MemoryOptions::private()).unwrap();
        engine.read(&peer, [Piece::new(copy.at(0), remote.at(0), count)]).wait(patience()).unwrap();
        assert!(copy.to_vec().unwrap() == vec![1; count]);
    });
}
