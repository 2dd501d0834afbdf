//! A million pieces in one operation, of which no two are neighbours.

use rucx_testkit::{heavy, patience, pattern};
use rucx_ucp::Vectored;
use rucx_xfer::{MemoryOptions, Piece};

use super::scaling::assert_linear;
use super::setup::{engine, self_endpoint, worker};

const LEN: usize = 16;

fn pieces() -> usize {
    heavy(1_000_000, 32_000)
}

#[test]
fn heavy_transfers_of_many_pieces() {
    for (transport, is_allocated) in [("shm", true), ("shm", false), ("tcp", false)] {
        let case = (transport.to_owned(), is_allocated);
        assert_linear(pieces(), case, |count, (transport, is_allocated)| {
            let (near, far, len) = (engine(&transport), engine(&transport), count * LEN);
            let options = MemoryOptions::named("all");
            let target = match is_allocated {
                true => far.register(far.allocate(len).unwrap(), options).unwrap(),
                false => far.register(vec![0; len], options).unwrap(),
            };
            near.connect(far.name(), patience()).unwrap();
            let remote = near.find_memory(far.name(), "all", patience()).unwrap();
            let [source, copy] = [pattern::bytes(1, len), vec![0; len]]
                .map(|bytes| near.register(bytes, MemoryOptions::private()).unwrap());
            // Both sides run backwards, so that nothing is merged.
            let offsets = (0..count).rev().map(|index| index * LEN);
            let [to, from] = [&source, &copy].map(|local| {
                offsets.clone().map(|at| Piece::new(local.at(at), remote.at(at as u64), LEN))
            });
            near.write(far.name(), to).wait(patience()).unwrap();
            near.read(far.name(), from).wait(patience()).unwrap();
            pattern::check(&target.to_vec().unwrap(), 1);
            pattern::check(&copy.to_vec().unwrap(), 1);
            assert_eq!(near.statistics(far.name()).unwrap().ranges, 2 * count as u64);
        });
    }
}

#[test]
fn heavy_messages_of_many_pieces() {
    assert_linear(pieces(), (), |count, ()| {
        let worker = worker("self");
        let (endpoint, sent) = (self_endpoint(&worker), pattern::bytes(1, count * LEN));
        let mut received = vec![0; sent.len()];
        let outcome = worker.scope(patience(), |scope| {
            worker.recv(7, Vectored::from_iter(received.chunks_mut(LEN + 1))).start_in(scope);
            endpoint.send(7, Vectored::from_iter(sent.chunks(LEN))).start_in(scope);
            Ok(())
        });
        outcome.unwrap();
        pattern::check(&received, 1);
    });
}
