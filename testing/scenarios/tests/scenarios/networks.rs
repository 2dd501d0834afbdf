//! Networks: misleading addresses, IPv6 alone, lost links, and strangers on a port.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rucx_testkit::{Host, Process, patience, pattern};
use rucx_ucs::Status;

use crate::layers::layer;
use crate::peer::*;

crate::run!(over_tcp:
    the_same_bridge_address_on_both_hosts_misleads_nobody,
    ipv6_alone_is_enough,
    a_lost_link_fails_what_is_pending,
);
crate::run!([ucp_tcp ucp_all]: it_is_enough_if_one_side_can_call_the_other);
crate::run!([ucp_tcp xfer_tcp]: an_ipv4_destination_is_unreachable_without_ipv4);
crate::run!([uct_tcp ucp_all ucc_all xfer_all bootstrap_tcp]: strangers_keep_no_peer_out);

/// A peer on each host, listening at its address there.
pub(crate) fn start_on(hosts: &[Host; 2], case: &str, addresses: [&str; 2]) -> [Peer; 2] {
    [0, 1].map(|side| Peer::start_as(&Process::new().on(&hosts[side]), case, side, addresses[side]))
}

pub(crate) const IPV4: [&str; 2] = ["10.77.0.1:0", "10.77.0.2:0"];

fn the_same_bridge_address_on_both_hosts_misleads_nobody(case: &str) {
    let hosts = [Host::new(), Host::new()];
    // First, so that it is advertised first.
    hosts.iter().for_each(|host| host.bridge("docker0", "172.17.0.1/16"));
    hosts[0].cable("eth0", &hosts[1], "eth0");
    hosts[0].assign("eth0", "10.77.0.1/24");
    hosts[1].assign("eth0", "10.77.0.2/24");
    let start =
        |side: usize| Peer::start_as(&Process::new().on(&hosts[side]), case, side, IPV4[side]);
    let mut server = start(0);
    let address = server.listen().unwrap();
    let decoy = |port| hosts[1].enter(|| TcpListener::bind(("172.17.0.1", port)).ok());
    let decoys = Vec::from_iter(hosts[0].listening_ports().into_iter().filter_map(decoy));
    assert!(!decoys.is_empty());
    // After the decoys, since it might otherwise take their port.
    let mut client = start(1);
    connect_to(&mut server, &mut client, address).unwrap();
    exchange(&mut server, &mut client, large());

    drop((decoys, client));
    let mut client = start(1);
    hosts[1].ip("address flush dev eth0");
    assert_unreachable(case, &mut client, server.listen().unwrap(), "10.77.0.1");
}

#[track_caller]
fn assert_unreachable(case: &str, client: &mut Peer, address: Vec<u8>, ip: &str) {
    // An engine waits for a peer that is not up yet.
    let wait = if layer(case) == "xfer" { Duration::from_millis(300) } else { patience() };
    let (code, cause) = client
        .call((address, wait), |side, (address, wait)| {
            report(side.node().connect(&address, wait.into()).map(drop))
        })
        .unwrap_err();
    let is_expected =
        code == Status::Unreachable.code() || wait < patience() && code == Status::TimedOut.code();
    assert!(is_expected && cause.contains(ip), "status {code}: {cause}");
}

/// As from behind NAT, a side knows itself only by addresses that mean nothing to the other.
fn it_is_enough_if_one_side_can_call_the_other(case: &str) {
    let hosts = Host::pair();
    hosts[1].bridge("inside", "192.168.7.2/24");
    let start = |side: usize, setting: &str| {
        Peer::start_as(
            &Process::new().on(&hosts[side]),
            &format!("{case} {setting}"),
            side,
            IPV4[side],
        )
    };
    let mut open = start(0, "");
    for devices in ["NET_DEVICES=inside", "NET_DEVICES=lo"] {
        let mut hidden = start(1, devices);
        for hidden_listens in [false, true] {
            let [server, client] = server_and_client(&mut hidden, &mut open, hidden_listens);
            connect(server, client).unwrap();
            exchange(server, client, large());
        }
    }

    // If neither side can call the other, neither waits for ever.
    let (mut server, mut client) = (
        start(0, "NET_DEVICES=lo CONNECT_TIMEOUT=5s"),
        start(1, "NET_DEVICES=inside CONNECT_TIMEOUT=5s"),
    );
    let address = server.listen().unwrap();
    begin_connect(&mut server, &mut client, address);
    assert_fails(client.0.recv(), Status::Unreachable, "another network namespace");
    assert_fails(server.0.recv(), Status::Unreachable, "192.168.7.2");
}

fn hosts_without_ipv4() -> [Host; 2] {
    let hosts = Host::pair_at(["fd00:77::1/64", "fd00:77::2/64"]);
    hosts.iter().for_each(|host| drop(host.ip("address del 127.0.0.1/8 dev lo")));
    hosts
}

fn ipv6_alone_is_enough(case: &str) {
    let hosts = hosts_without_ipv4();
    let [mut server, mut client] = start_on(&hosts, case, ["[fd00:77::1]:0", "[fd00:77::2]:0"]);
    let mut neighbour = Peer::start_as(&Process::new().on(&hosts[0]), case, 1, "[::1]:0");
    for client in [&mut client, &mut neighbour] {
        connect(&mut server, client).unwrap();
        exchange(&mut server, client, large());
    }
}

fn an_ipv4_destination_is_unreachable_without_ipv4(case: &str) {
    let mut client =
        Peer::start_as(&Process::new().on(&hosts_without_ipv4()[0]), case, 0, "[::1]:0");
    assert_unreachable(case, &mut client, "10.77.0.2:7".into(), "10.77.0.2");
}

fn a_lost_link_fails_what_is_pending(case: &str) {
    rucx_testkit::require_nft!();
    let hosts = Host::pair();
    let [mut server, mut client] = start_on(&hosts, &format!("{case} FAILURE_TIMEOUT=2s"), IPV4);
    connect(&mut server, &mut client).unwrap();
    exchange(&mut server, &mut client, 8);
    hosts[1].silence();
    // One side has data under way and the other none, which the kernel times differently.
    begin_transfer(&mut server, &mut client, 0, 16 << 20);
    assert_peer_failure(server.0.recv());
    assert_peer_failure(client.0.recv());
}

fn strangers_keep_no_peer_out(case: &str) {
    let mut server = Peer::start(case, 0);
    let (address, ports) = (server.listen().unwrap(), Host::current().listening_ports());
    assert!(!ports.is_empty());
    let greetings = [
        b"GET / HTTP/1.1\r\nHost: a\r\n\r\n".to_vec(),
        pattern::bytes(1, 300),
        b"ruc".to_vec(),
        Vec::new(),
    ];
    let mut strangers = Vec::new();
    for (port, number) in ports.iter().flat_map(|&port| (0..100).map(move |number| (port, number)))
    {
        let mut stranger = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stranger.write_all(&greetings[number % 4]).unwrap();
        strangers.push((stranger, number % 4 < 2));
    }
    // Long before the deadline for a handshake, which is the test's patience.
    for (stranger, _) in strangers.iter_mut().filter(|(_, is_garbage)| *is_garbage) {
        stranger.set_read_timeout(Some(patience() * 3 / 4)).unwrap();
        let end = stranger.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    let mut client = Peer::start(case, 1);
    connect_to(&mut server, &mut client, address).unwrap();
    exchange(&mut server, &mut client, 8);
}
