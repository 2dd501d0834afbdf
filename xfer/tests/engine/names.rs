//! The name that an engine advertises, and several names for one peer.

use std::time::Duration;

use rucx_testkit::{Channel, Host, Process, patience, sandbox, until};
use rucx_xfer::{
    Config, ConnectionState, Engine, EngineOptions, Event, MemoryOptions, Piece, Status,
};

use crate::harness::ANY_PORT;

fn advertising(listen: &str, name: &str) -> rucx_xfer::Result<Engine> {
    Engine::with_options(listen, &EngineOptions::new().advertise(name))
}

#[test]
fn an_engine_on_every_address_has_a_name_that_another_host_reaches() {
    fn engine(listen: &str) -> Engine {
        let config = Config::default().with("SECRET", "known to both hosts").unwrap();
        Engine::with_options(listen, &EngineOptions::new().config(config)).unwrap()
    }
    let server = |mut parent: Channel, ()| {
        let engine = engine("0.0.0.0:7000");
        assert_eq!(engine.local_addr().to_string(), "0.0.0.0:7000");
        parent.send(engine.name());
        let hello = engine.wait_notification(patience()).unwrap();
        assert_eq!(hello.from, "10.77.0.1:7001");
        engine.connect(&hello.from, patience()).unwrap();
        assert_eq!(engine.peer_id(&hello.from).unwrap(), hello.engine_id);
        parent.barrier();
    };
    let client = |mut parent: Channel, server: String| {
        let engine = engine("0.0.0.0:7001");
        engine.connect(&server, patience()).unwrap();
        engine.notify(&server, "call me").wait(patience()).unwrap();
        parent.barrier();
    };
    sandbox((), move |()| {
        assert_eq!(Engine::new("0.0.0.0:7000").unwrap().name(), "127.0.0.1:7000");
        let hosts = Host::pair();
        let mut server = Process::new().on(&hosts[1]).spawn((), server);
        let name: String = server.recv();
        assert_eq!(name, "10.77.0.2:7000");
        let mut client = Process::new().on(&hosts[0]).spawn(name, client);
        server.barrier();
        client.barrier();
        server.join();
        client.join();
    });
}

#[test]
fn an_advertised_name_takes_the_engines_port_unless_it_has_its_own() {
    for (typed, host) in [("node7", "node7"), (" 'node7:0' ", "node7"), ("fd00::7", "[fd00::7]")] {
        let engine = advertising(ANY_PORT, typed).unwrap();
        assert_eq!(engine.name(), format!("{host}:{}", engine.local_addr().port()));
    }
    let (client, server) =
        (advertising(ANY_PORT, "node7:9").unwrap(), Engine::new(ANY_PORT).unwrap());
    client.connect(server.name(), patience()).unwrap();
    assert_eq!([client.name(), server.callers()[0].name()], ["node7:9"; 2]);
    for typed in ["", "0.0.0.0", "[::]:9", "http://node7", "node7:65536"] {
        let error = advertising(ANY_PORT, typed).unwrap_err();
        assert!(error.status() == Status::InvalidParam && error.cause().contains(typed), "{error}");
    }
}

#[test]
fn localhost_and_its_address_are_one_peer() {
    let (client, server) = (Engine::new(ANY_PORT).unwrap(), Engine::new(ANY_PORT).unwrap());
    let (address, name) = (server.name(), &format!("localhost:{}", server.local_addr().port()));
    let _cache = server.register(vec![7; 4], MemoryOptions::named("cache")).unwrap();
    let local = client.register(vec![0; 4], MemoryOptions::private()).unwrap();
    for (first, second) in [(&**name, address), (address, name)] {
        let _connecting = client.start_connect(first, patience()).unwrap();
        let cache = client.find_memory(second, "cache", patience()).unwrap();
        for peer in [first, second] {
            client.read(peer, [Piece::new(local.at(0), cache.at(0), 4)]).wait(patience()).unwrap();
        }
        client.disconnect(second, patience()).unwrap();
        assert!(matches!(client.connections()[..], [(_, ConnectionState::NotConnected)]));
    }
    assert_eq!(client.statistics(address).unwrap().transfers, 4);
}

#[test]
fn names_share_a_connection_for_as_long_as_they_lead_to_one_engine() {
    sandbox((), |()| {
        let (client, server) =
            (Engine::new(ANY_PORT).unwrap(), Engine::new("0.0.0.0:7000").unwrap());
        let names = ["127.0.0.1:7000", "127.0.0.2:7000", "127.0.0.3:7000"];
        let _cache = server.register(vec![7; 4], MemoryOptions::named("cache")).unwrap();
        let local = client.register(vec![0; 4], MemoryOptions::private()).unwrap();
        client.connect(names[0], patience()).unwrap();
        client.disconnect(names[0], patience()).unwrap();
        let connecting = names.map(|name| client.start_connect(name, patience()).unwrap());
        let caches = names.map(|name| client.find_memory(name, "cache", patience()).unwrap());
        connecting.into_iter().for_each(|request| request.wait(patience()).unwrap());
        for (name, cache) in names.iter().rev().zip(&caches) {
            client.read(name, [Piece::new(local.at(0), cache.at(0), 4)]).wait(patience()).unwrap();
        }
        assert_eq!(client.connections().len(), 1);
        assert_eq!(client.statistics(names[2]).unwrap().transfers, 3);
        let is_arrival = |event: &Event| matches!(event, Event::CallerConnected(_));
        assert_eq!(server.take_events().into_iter().filter(is_arrival).count(), 2);

        drop(server);
        let has_failed = |name| matches!(client.connection(name), ConnectionState::Failed(_));
        until("the loss shows under every name", || names.into_iter().all(has_failed));
        let successors = names.map(|name| Engine::new(name).unwrap());
        let connecting = names.map(|name| client.start_connect(name, patience()).unwrap());
        for ((name, request), engine) in names.iter().zip(connecting).zip(&successors) {
            request.wait(patience()).unwrap();
            assert_eq!(client.peer_id(name).unwrap(), engine.id());
            let error = client.find_memory(name, "cache", Duration::ZERO).unwrap_err();
            assert_eq!(error.status(), Status::TimedOut);
        }
    });
}
