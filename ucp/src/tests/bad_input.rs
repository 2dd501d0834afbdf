//! What a worker does with a peer that skips its checks or sends malformed messages.
#![allow(unsafe_code)]

use rucx_testkit::{Rng, for_seeds, until};
use rucx_ucs::{Config, Status};
use rucx_uct::{Access, AtomicOp, RemoteKey, Width};
use zerocopy::IntoBytes;

use crate::raw::*;
use crate::{Context, Result, wire};

struct Pair {
    rogue: Core,
    victim: Core,
    to_victim: EndpointId,
    to_rogue: EndpointId,
}

impl Pair {
    fn new(transport: &str) -> Self {
        let context = Context::new(Config::default().with("TLS", transport).unwrap()).unwrap();
        let [rogue, victim] = [(); 2].map(|()| Core::new(&context, &Default::default()).unwrap());
        let mut pair =
            Self { rogue, victim, to_victim: EndpointId::NONE, to_rogue: EndpointId::NONE };
        pair.reconnect();
        pair
    }

    fn reconnect(&mut self) {
        self.rogue.abort(self.to_victim);
        self.victim.abort(self.to_rogue);
        self.to_victim = self.rogue.connect(self.victim.address(), &Default::default()).unwrap();
        self.to_rogue = self.victim.connect(self.rogue.address(), &Default::default()).unwrap();
        self.until(|pair| {
            pair.rogue.is_connected(pair.to_victim).unwrap()
                && pair.victim.is_connected(pair.to_rogue).unwrap()
        });
    }

    fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        until("the workers", || {
            self.rogue.progress();
            self.victim.progress();
            done(self)
        });
    }

    fn status(&mut self, posted: Result<Posted>) -> Status {
        let Posted::Pending(id) = posted.unwrap() else { panic!("the target was not asked") };
        let mut outcome = None;
        self.until(|pair| {
            outcome = pair.rogue.take(id);
            outcome.is_some()
        });
        outcome.unwrap().error.map_or(Status::Ok, |error| error.status())
    }

    fn inject(&mut self, kind: u8, word: u64, payload: &[u8]) {
        if let Some(route) = self.rogue.state.endpoint(self.to_victim).unwrap().route {
            let _ = self.rogue.uct.am_bcopy(route.lane, kind, word, &[payload.into()]);
        }
    }
}

#[test]
fn the_target_refuses_what_a_forged_key_allows() {
    for transport in ["shm", "tcp"] {
        let mut pair = Pair::new(transport);
        let mut memory = [7_u64; 6];
        let middle = memory[2..].as_mut_ptr().cast();
        for (access, offset, expected) in [
            (Access::ALL, 16, Status::OutOfRange),
            (Access::ALL, 1 << 61, Status::OutOfRange),
            (Access::empty(), 0, Status::Rejected),
        ] {
            // SAFETY: `memory` outlives the region, and is read only afterwards.
            let region =
                unsafe { pair.victim.context().expose_raw(middle, 16, Default::default(), access) }
                    .unwrap();
            let mut forged = region.key().to_bytes();
            forged[28..36].copy_from_slice(&(1_u64 << 62).to_le_bytes());
            forged[36] = Access::ALL.bits();
            let (key, mut bytes, to) =
                (&RemoteKey::from_bytes(&forged).unwrap(), [0_u8; 8], pair.to_victim);
            let (start, place) = (bytes.as_mut_ptr(), Place::At(offset));
            // SAFETY: `bytes` outlives each operation.
            let posted = unsafe {
                [
                    pair.rogue.put(
                        to,
                        Data::host(start, 8),
                        key,
                        place,
                        PutOptions { acknowledged: true, signal: None },
                    ),
                    pair.rogue.get(to, Data::host(start, 8), key, place),
                    pair.rogue.atomic(
                        to,
                        Atomic { key, offset, op: AtomicOp::Swap(0), width: Width::U64 },
                        true,
                    ),
                ]
            };
            assert_eq!(posted.map(|posted| pair.status(posted)), [expected; 3]);
            assert_eq!(bytes, [0; 8]);
        }
        assert_eq!(memory, [7; 6]);
    }
}

#[test]
fn a_peer_that_ignores_its_credit_is_cut_off() {
    let context = Context::new(
        Config::default().with("TLS", "shm").unwrap().with("UNEXPECTED_LIMIT", "1M").unwrap(),
    )
    .unwrap();
    let mut pair = Pair::new("shm");
    (pair.victim, pair.to_rogue) =
        (Core::new(&context, &Default::default()).unwrap(), EndpointId::NONE);
    pair.reconnect();
    pair.until(|pair| {
        pair.inject(wire::TAG, 1, &[0; 1000]);
        pair.victim.is_connected(pair.to_rogue).is_err()
    });
    assert!(pair.victim.is_connected(pair.to_rogue).unwrap_err().cause().contains("no credit"));
    assert!(pair.victim.unexpected_bytes() < 2 << 20);
}

#[test]
fn a_peer_cannot_end_a_flush_ahead_of_its_accesses() {
    let mut pair = Pair::new("shm");
    let region = pair.rogue.context().expose(vec![7; 8], Access::ALL).unwrap();
    let (mut bytes, to) = ([0_u8; 8], pair.to_rogue);
    // SAFETY: `bytes` outlives the flush, which covers the get.
    let get = unsafe {
        pair.victim.get(to, Data::host(bytes.as_mut_ptr(), 8), &region.key(), Place::At(0))
    };
    let (Ok(Posted::Pending(get)), Ok(Posted::Pending(flush))) = (get, pair.victim.flush(to))
    else {
        panic!("the target was not asked")
    };
    let refusal = wire::Reply { status: Status::Rejected.code().into(), value: 0 };
    pair.inject(wire::REPLY, flush.to_bits(), refusal.as_bytes());
    pair.inject(wire::TAG, 1, &[]);
    until("the message behind the refusal", || {
        pair.victim.progress();
        pair.victim.probe(1.into()).unwrap().is_some()
    });
    assert!(!pair.victim.is_done(get) && !pair.victim.is_done(flush));
    pair.until(|pair| pair.victim.is_done(flush));
    assert_eq!(bytes, [7; 8]);
}

/// Words that are likely to mean something: ids, small numbers, and the edges of ranges.
fn plausible(rng: &mut Rng, ids: &[u64]) -> u64 {
    match rng.u8(..8) {
        0..3 => ids[rng.usize(..ids.len())],
        3 => 0,
        4 => 1 << 32 | rng.u64(..2),
        5 => u64::MAX >> rng.u8(..64),
        _ => rng.u64(..100),
    }
}

#[test]
fn nonsense_never_panics_or_reaches_other_memory() {
    const GUARD: u8 = 0xee;
    let mut pair = Pair::new("shm");
    let region = pair.victim.context().expose(vec![0; 64], Access::ALL).unwrap();
    for_seeds(300, |rng| {
        let (mut memory, to, source) = ([[GUARD; 64]; 7], pair.to_rogue, [3_u8; 64]);
        let [first, second, third] = [1, 3, 5].map(|row| memory[row].as_mut_ptr());
        let victim = &mut pair.victim;
        // SAFETY: each request is abandoned before the buffers are looked at.
        let posted = unsafe {
            [
                victim.tag_recv(crate::Selector::ANY, Data::host(first, 64)),
                victim.stream_recv(to, Data::host(second, 64), Fill::All),
                victim.get(to, Data::host(third, 64), &region.key(), Place::At(0)),
                victim.tag_send(to, 1, Data::host(source.as_ptr(), 64), SendMode::Rendezvous),
                victim.flush(to),
            ]
        };
        let pending = |posted: Result<Posted>| {
            if let Ok(Posted::Pending(id)) = posted { Some(id.to_bits()) } else { None }
        };
        let ids: Vec<_> = posted.into_iter().filter_map(pending).collect();
        while pair.victim.is_connected(to).is_ok() {
            let kind = rng.u8(..=wire::KINDS);
            let mut payload =
                if kind >= wire::PUT { region.key().id().to_bytes().to_vec() } else { Vec::new() };
            (0..rng.usize(..12)).for_each(|_| payload.extend(plausible(rng, &ids).as_bytes()));
            pair.inject(kind, plausible(rng, &ids), &payload);
            pair.until(|_| true);
            while let Some(event) = pair.victim.next_event() {
                if let Event::Message { message, .. } = event {
                    pair.victim.release_message(message);
                }
            }
        }
        ids.into_iter().for_each(|id| {
            drop(pair.victim.abandon(RequestId::from_bits(id), Status::Canceled.into()))
        });
        while let Some((message, _)) = pair.victim.claim(crate::Selector::ANY).unwrap() {
            pair.victim.release_message(message);
        }
        assert!(memory.iter().step_by(2).all(|row| *row == [GUARD; 64]) && source == [3; 64]);
        pair.reconnect();
        assert_eq!((pair.victim.unexpected_bytes(), pair.victim.state.requests.len()), (0, 0));
    });
}
