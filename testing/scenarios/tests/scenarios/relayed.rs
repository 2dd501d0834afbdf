//! "Done" means "arrived", also through a relay that takes the bytes at once and passes them on late.

use std::time::Duration;

use rucx_testkit::{Child, Host, Process, Relay, Server, heavy, patience, pattern, sandbox, until};
use rucx_ucp::{Access, AtomicOp, Context, Region, RemoteKey};
use rucx_xfer::{Engine, EngineOptions, Memory, MemoryOptions, Piece};

use crate::layers::config;

/// How long to watch for a success that comes too early.
const A_WHILE: Duration = Duration::from_millis(100);

fn len() -> usize {
    heavy(64 << 20, 6 << 20)
}

/// Lets all but the end of a transfer through, and returns once the relay holds that end.
fn hold_back(relay: &Relay, mut is_done: impl FnMut(Duration) -> bool) {
    until("the relay to hold bytes", || {
        assert!(!is_done(Duration::from_millis(1)), "it ended before its last bytes had left");
        relay.held_bytes() > 0
    });
    assert!(!is_done(A_WHILE), "it ended while the relay held {} bytes", relay.held_bytes());
}

/// Stopped, the target can take in nothing more before it looks.
fn stop_and_call<S: 'static>(target: &mut Child, seed: u64, check: impl Fn(&mut S, u64) + Copy) {
    target.stop();
    target.start_call(seed, check);
    target.resume();
    target.recv::<()>();
}

#[test]
fn heavy_ucp_reports_success_only_once_the_bytes_are_there() {
    type Target = [Region; 2];
    sandbox((), |()| {
        let hosts = [Host::current(), Host::new()];
        let mut relay = Relay::between(&hosts);
        let mut target = Process::new().on(&hosts[1]).spawn((), |mut parent, ()| {
            let worker = Context::new(config("ucp tcp", 1)).unwrap().shared_worker().unwrap();
            let mut regions: Target =
                [len(), 8].map(|len| worker.context().allocate(len, Access::ALL).unwrap());
            parent.send(&(
                worker.address().to_string(),
                regions.each_ref().map(|it| it.key().to_bytes()),
            ));
            let (mut server, _thread) =
                (Server::new(parent), worker.spawn_progress_thread().unwrap());
            while server.serve(&mut regions) {}
        });
        let (address, keys): (String, [Vec<u8>; 2]) = target.recv();
        let [key, flag] = keys.map(|key| RemoteKey::from_bytes(&key).unwrap());
        let worker = Context::new(config("ucp tcp", 0)).unwrap().worker().unwrap();
        relay.open_ports();
        let endpoint = worker.connect(&address.parse().unwrap()).unwrap();
        endpoint.connected().wait(patience()).unwrap();
        let flag_at = |target: &mut Child| {
            target.call((), |regions: &mut Target, ()| {
                let mut word = [0; 8];
                regions[1].read(0, &mut word).map(|()| u64::from_ne_bytes(word)).unwrap()
            })
        };

        // A flush of the endpoint, a flush of the worker, and a put that is acknowledged.
        for seed in 0..3 {
            relay.pass_only(len() - 1000);
            let put = endpoint.put(pattern::bytes(seed, len()), &key, 0).signal(
                AtomicOp::Add(1),
                &flag,
                0,
            );
            if seed == 2 {
                let put = put.acknowledged().start();
                hold_back(&relay, |wait| put.test_until(wait));
                assert_eq!(flag_at(&mut target), seed);
                relay.pass_all();
                put.wait(patience()).0.unwrap();
            } else {
                drop(put.start());
                let flush =
                    if seed == 0 { endpoint.flush().start() } else { worker.flush().start() };
                hold_back(&relay, |wait| flush.test_until(wait));
                assert_eq!(flag_at(&mut target), seed);
                relay.pass_all();
                flush.wait(patience()).unwrap();
            }
            stop_and_call(&mut target, seed, |regions: &mut Target, seed| {
                let mut bytes = vec![0; len()];
                regions[0].read(0, &mut bytes).unwrap();
                pattern::check(&bytes, seed);
            });
        }

        relay.pass_only(len() / 2);
        drop(endpoint.put(vec![0_u8; len()], &key, 0).start());
        let flush = endpoint.flush().start();
        hold_back(&relay, |wait| flush.test_until(wait));
        target.kill();
        let error = flush.wait(patience()).unwrap_err();
        assert!(error.status().is_peer_failure(), "{error:?}");
    });
}

#[test]
fn heavy_xfer_reports_success_and_notifies_only_once_the_bytes_are_there() {
    type Target = (Engine, Memory);
    fn engine(name: &str) -> Engine {
        let options = EngineOptions::new().config(config("xfer tcp", 0)).timeout(patience());
        Engine::with_options(name, &options).unwrap()
    }
    sandbox((), |()| {
        let hosts = [Host::current(), Host::new()];
        let mut relay = Relay::between(&hosts);
        let mut target = Process::new().on(&hosts[1]).spawn((), |mut parent, ()| {
            let engine = engine("10.77.0.2:0");
            let cache = engine.register(vec![0_u8; len()], MemoryOptions::named("cache")).unwrap();
            parent.send(engine.name());
            let (mut server, mut state): (_, Target) = (Server::new(parent), (engine, cache));
            while server.serve(&mut state) {}
        });
        let (peer, engine): (String, _) = (target.recv(), engine("10.77.0.1:0"));
        relay.open_ports();
        engine.connect(&peer, patience()).unwrap();
        let remote = engine.find_memory(&peer, "cache", patience()).unwrap();
        let local = engine.register(pattern::bytes(1, len()), MemoryOptions::private()).unwrap();
        let write = || engine.write(&peer, [Piece::new(local.at(0), remote.at(0), len())]);

        for (seed, notifies) in [(1, false), (2, true)] {
            local.write(0, &pattern::bytes(seed, len())).unwrap();
            relay.pass_only(len() - 1000);
            let transfer = if notifies { write().notify("done") } else { write() }.start().unwrap();
            hold_back(&relay, |wait| transfer.test_until(wait));
            assert!(
                target.call((), |(engine, _): &mut Target, ()| engine
                    .take_notifications()
                    .is_empty())
            );
            let check =
                |(_, cache): &mut Target, seed| pattern::check(&cache.to_vec().unwrap(), seed);
            if notifies {
                target.start_call(seed, move |state: &mut Target, seed| {
                    state.0.wait_notification(patience()).unwrap();
                    check(state, seed);
                });
            }
            relay.pass_all();
            transfer.wait(patience()).unwrap();
            if notifies { target.recv() } else { stop_and_call(&mut target, seed, check) }
        }

        relay.pass_only(len() / 2);
        let transfer = write().start().unwrap();
        hold_back(&relay, |wait| transfer.test_until(wait));
        target.kill();
        let error = transfer.wait(patience()).unwrap_err();
        assert!(error.status().is_peer_failure(), "{error:?}");
    });
}
