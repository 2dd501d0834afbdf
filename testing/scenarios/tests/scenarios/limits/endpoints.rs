//! Ten thousand endpoints on one worker.

use std::time::Duration;

use rucx_testkit::{heavy, patience, spawn};
use rucx_ucp::{Address, Context, Status};

use super::scaling::{assert_linear, descriptor_limit};
use super::setup::{config, self_endpoint, worker};

const TAG: u64 = 7;
/// The requests on each endpoint, for a million in all.
const PENDING: usize = 100;
/// The connections that are made at once, which fill their listener's backlog. Each holds two
/// descriptors more until it is up.
const BURST: usize = 2000;

fn endpoints() -> usize {
    heavy(10_000, 800)
}

/// As many as the machine's limit on descriptors allows, at three each.
fn real_endpoints() -> usize {
    heavy(10_000, 160).min(descriptor_limit().saturating_sub(2 * BURST + 100) / 3).max(16)
}

#[test]
fn heavy_endpoints_connect_talk_and_fail_together() {
    for transport in ["shm", "tcp"] {
        assert_linear(real_endpoints(), transport.to_owned(), |count, transport| {
            let worker = worker(&transport);
            let address = worker.address().to_bytes();
            let mut peer = spawn((count, transport, address), |mut parent, argument| {
                let (count, transport, address): (usize, String, Vec<u8>) = argument;
                let worker = super::setup::worker(&transport);
                let address = Address::from_bytes(&address).unwrap();
                let mut endpoints = Vec::new();
                for first in (0..count).step_by(BURST) {
                    let burst = first..count.min(first + BURST);
                    endpoints.extend(burst.clone().map(|_| worker.connect(&address).unwrap()));
                    for number in burst {
                        endpoints[number].send(TAG, &[number]).wait(5 * patience()).unwrap();
                    }
                }
                parent.send(&worker.address().to_bytes());
                worker.wait_until(10 * patience(), || false).unwrap();
            });
            while !peer.is_ready() {
                let _ = worker.wait_until(Duration::from_millis(20), || false);
            }
            let address = Address::from_bytes(&peer.recv::<Vec<u8>>()).unwrap();
            let endpoints = Vec::from_iter((0..count).map(|_| worker.connect(&address).unwrap()));
            let mut receives = Vec::new();
            for (number, endpoint) in endpoints.iter().enumerate().rev() {
                let mut word = [usize::MAX];
                endpoint.recv(TAG, &mut word).wait(patience()).unwrap();
                assert_eq!(word, [number]);
                receives.extend((0..PENDING).map(|_| endpoint.recv(TAG, vec![0_u8]).start()));
            }
            peer.kill();
            for receive in receives {
                assert!(receive.wait(patience()).0.unwrap_err().status().is_peer_failure());
            }
        });
    }
}

#[test]
fn heavy_endpoints_share_one_tag() {
    assert_linear(endpoints(), (), |count, ()| {
        const ROUNDS: usize = 20;
        let worker = worker("self");
        let endpoints = Vec::from_iter((0..count).map(|_| self_endpoint(&worker)));
        let send_all = || {
            for (number, endpoint) in endpoints.iter().enumerate().rev() {
                endpoint.send(TAG, &[number]).wait(patience()).unwrap();
            }
            while worker.progress() > 0 {}
        };
        for is_expected in [true, false].repeat(ROUNDS / 2) {
            (!is_expected).then(send_all);
            let receives = endpoints.iter().map(|it| it.recv(TAG, vec![usize::MAX]).start());
            let receives = Vec::from_iter(receives);
            is_expected.then(send_all);
            for (number, receive) in receives.into_iter().enumerate() {
                assert_eq!(receive.wait(patience()).1, [number]);
            }
        }
    });
}

#[test]
fn heavy_endpoints_time_out_closing_with_rendezvous_sends_on_both_sides() {
    assert_linear(endpoints(), (), |count, ()| {
        let config = config("self").with("RNDV_THRESH", "1").unwrap();
        let worker = Context::new(config).unwrap().worker().unwrap();
        let endpoints = Vec::from_iter((0..count).map(|_| self_endpoint(&worker)));
        let mut sends = Vec::new();
        for endpoint in &endpoints {
            sends.extend((0..PENDING / 5).map(|tag| endpoint.send(tag as u64, "offer").start()));
            while worker.progress() > 0 {}
        }
        for endpoint in endpoints.iter().rev() {
            let error = endpoint.close().wait(Duration::ZERO).unwrap_err();
            assert_eq!(error.status(), Status::TimedOut);
        }
        assert!(sends.into_iter().all(|send| send.wait(patience()).0.is_err()));
        assert_eq!(worker.unexpected_bytes(), 0);
    });
}

#[test]
fn heavy_endpoints_that_are_held_back_cost_the_others_nothing() {
    assert_linear(endpoints() / 4, (), |count, ()| {
        let config = config("self").with("UNEXPECTED_LIMIT", "1M").unwrap();
        let worker = Context::new(config).unwrap().worker().unwrap();
        let (quiet, flood) = (self_endpoint(&worker), vec![0_u8; 28 << 10]);
        let flooders = Vec::from_iter((0..count).map(|_| self_endpoint(&worker)));
        for flooder in flooders.iter().flat_map(|flooder| [flooder; 5]) {
            flooder.send(TAG, &flood).wait(patience()).unwrap();
        }
        for number in 0..count * PENDING {
            let mut word = [usize::MAX];
            quiet.send(TAG + 1, &[number]).wait(patience()).unwrap();
            while worker.progress() > 0 {}
            worker.recv(TAG + 1, &mut word).wait(patience()).unwrap();
            assert_eq!(word, [number]);
        }
    });
}
