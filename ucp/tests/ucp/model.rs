//! Random mixes of sizes, tags, masks, probes and cancels, against a trivial matcher.

use rucx_testkit::{Rng, for_seeds, pattern, rdma};
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(matching_agrees_with_two_lists);

#[derive(Clone, Copy)]
struct Sent {
    serial: usize,
    tag: u64,
    len: usize,
    /// Whether its send is still pending while it is unmatched, and so can be cancelled.
    waits: bool,
}

struct Receive {
    request: Request<TagInfo, Vec<u8>>,
    tag: u64,
    mask: u64,
}

struct Model<'a> {
    pair: &'a Pair,
    unexpected: Vec<Sent>,
    posted: Vec<Receive>,
    matched: Vec<(Request<TagInfo, Vec<u8>>, Sent)>,
    sends: Vec<Option<Request<(), Vec<u8>>>>,
}

fn random_len(rng: &mut Rng) -> usize {
    let most = [0, 30, 30, 2000, 2000, 70_000, rdma::rounds(400_000, 70_000)][rng.usize(..7)];
    rng.usize(..=most)
}

impl Model<'_> {
    fn send(&mut self, rng: &mut Rng) {
        let (serial, tag, len, is_sync) =
            (self.sends.len(), rng.u64(..8), random_len(rng), rng.u8(..4) == 0);
        let (endpoint, bytes) = (&self.pair.to_b, pattern::bytes(serial as u64, len));
        self.sends.push(Some(
            if is_sync { endpoint.send_sync(tag, bytes) } else { endpoint.send(tag, bytes) }
                .start(),
        ));
        let sent = Sent { serial, tag, len, waits: is_sync || len >= 50_000 };
        match self.posted.iter().position(|receive| (receive.tag ^ tag) & receive.mask == 0) {
            Some(position) => self.matched.push((self.posted.remove(position).request, sent)),
            None => self.unexpected.push(sent),
        }
    }

    /// Posting needs no `settle`: the result is the same whichever of a pair comes first.
    fn receive(&mut self, rng: &mut Rng, tag: u64, mask: u64) {
        let request =
            self.pair.b.recv(Selector::masked(tag, mask), vec![0; random_len(rng)]).start();
        match self.find(tag, mask) {
            Some(position) => self.matched.push((request, self.unexpected.remove(position))),
            None => self.posted.push(Receive { request, tag, mask }),
        }
    }

    fn find(&self, tag: u64, mask: u64) -> Option<usize> {
        self.unexpected.iter().position(|sent| (sent.tag ^ tag) & mask == 0)
    }

    /// Every mask has the top bit, which keeps the marker of `settle` out.
    fn step(&mut self, rng: &mut Rng) {
        let (tag, mask, action) = (
            rng.u64(..8),
            [u64::MAX, u64::MAX, 1 << 63 | 6, 1 << 63 | 1, 1 << 63][rng.usize(..5)],
            rng.u8(..14),
        );
        let selector = Selector::masked(tag, mask);
        if action >= 10 {
            self.pair.settle();
        }
        match action {
            0..4 => self.send(rng),
            4..8 => self.receive(rng, tag, mask),
            8 => _ = self.pair.a.progress(),
            9 => _ = self.pair.b.progress(),
            10 => {
                let expected = self
                    .find(tag, mask)
                    .map(|position| self.unexpected[position])
                    .map(|sent| (sent.tag, sent.len));
                assert_eq!(
                    self.pair.b.probe(selector).now().unwrap().map(|info| (info.tag, info.len)),
                    expected
                );
            }
            11 => {
                let (claimed, position) =
                    (self.pair.b.claim(selector).now().unwrap(), self.find(tag, mask));
                assert_eq!(claimed.is_some(), position.is_some());
                if let Some((claimed, position)) = claimed.zip(position) {
                    self.matched.push((
                        claimed.recv(vec![0; random_len(rng)]).start(),
                        self.unexpected.remove(position),
                    ));
                }
            }
            12 if !self.posted.is_empty() => {
                let request = self.posted.remove(rng.usize(..self.posted.len())).request;
                request.cancel();
                assert_eq!(status(self.pair.wait(request).0), Status::Canceled);
            }
            _ => self.cancel_send(rng),
        }
    }

    fn cancel_send(&mut self, rng: &mut Rng) {
        if let Some((_, sent)) = self.matched.last() {
            self.sends[sent.serial].as_ref().unwrap().cancel();
        }
        let waiting =
            (0..self.unexpected.len()).filter(|&position| self.unexpected[position].waits);
        if let Some(position) = rng.choice(waiting.collect::<Vec<_>>()) {
            let send = self.sends[self.unexpected.remove(position).serial].take().unwrap();
            send.cancel();
            assert_eq!(status(self.pair.wait(send).0), Status::Canceled);
        }
    }

    fn finish(mut self, rng: &mut Rng) {
        while !self.unexpected.is_empty() {
            self.receive(rng, 0, 1 << 63);
        }
        for (request, sent) in self.matched {
            let (result, buffer) = self.pair.wait(request);
            let told = result.map_or_else(
                |error| Truncated::of(&error).map(|it| (it.tag, it.len, true)),
                |it| Some((it.tag, it.len, false)),
            );
            assert_eq!(told, Some((sent.tag, sent.len, sent.len > buffer.len())));
            pattern::check(&buffer[..sent.len.min(buffer.len())], sent.serial as u64);
        }
        self.sends.into_iter().flatten().for_each(|send| _ = self.pair.ok(send));
        self.pair.settle();
        assert!(self.posted.iter_mut().all(|receive| !receive.request.is_done()));
        assert_eq!(self.pair.b.unexpected_bytes(), 0);
    }
}

fn matching_agrees_with_two_lists(case: &str) {
    let pair = Pair::new(&format!("{case} RNDV_THRESH=50000"));
    for_seeds(rdma::rounds(12, 1), |rng| {
        let mut model = Model {
            pair: &pair,
            unexpected: Vec::new(),
            posted: Vec::new(),
            matched: Vec::new(),
            sends: Vec::new(),
        };
        (0..rdma::rounds(400, 150)).for_each(|_| model.step(rng));
        model.finish(rng);
    });
}
