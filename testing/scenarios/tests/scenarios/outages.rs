//! No false failures from outages shorter than the failure timeout, lost packets, and stopped
//! peers.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rucx_testkit::{Host, require_nft};

use crate::networks::{IPV4, start_on};
use crate::peer::*;

crate::run!(over_tcp:
    an_outage_shorter_than_the_timeout_fails_nothing,
    connecting_outlasts_an_outage,
    lost_packets_fail_nothing,
);
crate::run!([uct_tcp ucp_tcp bootstrap_tcp]: a_transfer_fails_when_one_direction_is_lost);
crate::run!([uct_shm ucp_all bootstrap_tcp]: heavy_a_peer_that_is_stopped_at_first_contact_is_waited_for);

fn set_outage(hosts: &[Host; 2], is_on: bool) {
    hosts.iter().for_each(if is_on { Host::silence } else { Host::unsilence });
}

fn an_outage_shorter_than_the_timeout_fails_nothing(case: &str) {
    require_nft!();
    let hosts = Host::pair();
    let start = || {
        let [mut server, mut client] =
            start_on(&hosts, &format!("{case} FAILURE_TIMEOUT=6s"), IPV4);
        connect(&mut server, &mut client).unwrap();
        [server, client]
    };
    // Each pair's probes have a phase of their own.
    let ([mut server, mut client], [mut idle_server, mut idle_client]) = (start(), start());
    sleep(Duration::from_millis(rucx_testkit::rng().u64(..1000)));
    set_outage(&hosts, true);
    begin_transfer(&mut server, &mut client, 0, large());
    // Past the last of TCP's own tries within the timeout, which is at 3 s. The rest of the timeout
    // allows for a late end of the outage.
    sleep(Duration::from_millis(3500));
    set_outage(&hosts, false);
    both([&mut server, &mut client], |_| true).unwrap();
    exchange(&mut idle_server, &mut idle_client, 8);
}

fn connecting_outlasts_an_outage(case: &str) {
    require_nft!();
    // With no answer to ARP, the kernel reports the host as unreachable after three seconds. With
    // the caller's device down, it reports the network as unreachable at once.
    for (side, off, on, millis) in [(0, "arp off", "arp on", 3500), (1, "down", "up", 500)] {
        let hosts = Host::pair();
        let [mut server, mut client] =
            start_on(&hosts, &format!("{case} CONNECT_TIMEOUT=auto"), IPV4);
        let address = server.listen().unwrap();
        hosts[side].ip(&format!("link set eth0 {off}"));
        begin_connect(&mut server, &mut client, address);
        sleep(Duration::from_millis(millis));
        hosts[side].ip(&format!("link set eth0 {on}"));
        both([&mut server, &mut client], |_| true).unwrap();
        exchange(&mut server, &mut client, 8);
    }
}

fn lost_packets_fail_nothing(case: &str) {
    require_nft!();
    let hosts = Host::pair();
    let [mut server, mut client] = start_on(&hosts, case, IPV4);
    hosts.iter().for_each(|host| host.lose(20));
    // TCP backs off without bound under such loss, so it ends after a while.
    std::thread::scope(|scope| {
        scope.spawn(|| (sleep(Duration::from_secs(3)), set_outage(&hosts, false)));
        connect(&mut server, &mut client).unwrap();
        exchange(&mut server, &mut client, large());
    });
}

/// More is under way than a window holds, so the kernel's own limit would be a quarter of an hour.
fn a_transfer_fails_when_one_direction_is_lost(case: &str) {
    require_nft!();
    let hosts = Host::pair();
    let [mut server, mut client] = start_on(&hosts, &format!("{case} FAILURE_TIMEOUT=2s"), IPV4);
    connect(&mut server, &mut client).unwrap();
    let cut = Instant::now();
    hosts[0].silence();
    begin_transfer(&mut server, &mut client, 0, 16 << 20);
    assert_peer_failure(client.0.recv());
    assert!(cut.elapsed() > Duration::from_secs(2), "the timeout was cut short");
    assert_peer_failure(server.0.recv());
}

fn heavy_a_peer_that_is_stopped_at_first_contact_is_waited_for(case: &str) {
    let case = &format!("{case} CONNECT_TIMEOUT=auto FAILURE_TIMEOUT=1s");
    let [mut server, mut client] = [0, 1].map(|side| Peer::start(case, side));
    let address = server.listen().unwrap();
    server.0.stop();
    begin_connect(&mut server, &mut client, address);
    // At full size, longer than the 10 s for which a host may be silent.
    sleep(Duration::from_secs(rucx_testkit::heavy(13, 2)));
    server.0.resume();
    both([&mut server, &mut client], |_| true).unwrap();
    assert_eq!(client.shares_memory(), !case.contains("tcp"));
    exchange(&mut server, &mut client, 8);
}
