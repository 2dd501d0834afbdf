//! No false deaths: outages shorter than the failure timeout, lost packets, and stopped peers.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rucx_testkit::{Host, require_nft};

use crate::networks::{IPV4, start_on};
use crate::peer::*;

crate::run!(over_tcp:
    an_outage_shorter_than_the_timeout_fails_nothing,
    a_meeting_outlasts_an_outage,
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
        let [mut host, mut guest] = start_on(&hosts, &format!("{case} FAILURE_TIMEOUT=5s"), IPV4);
        connect(&mut host, &mut guest).unwrap();
        [host, guest]
    };
    // Each pair's probes have a phase of their own.
    let ([mut host, mut guest], [mut idle_host, mut idle_guest]) = (start(), start());
    sleep(Duration::from_millis(rucx_testkit::rng().u64(..1000)));
    set_outage(&hosts, true);
    begin_transfer(&mut host, &mut guest, 0, large());
    // Past the last of TCP's own tries within the timeout, which is at 3 s.
    sleep(Duration::from_millis(3500));
    set_outage(&hosts, false);
    both([&mut host, &mut guest], |_| true).unwrap();
    exchange(&mut idle_host, &mut idle_guest, 8);
}

fn a_meeting_outlasts_an_outage(case: &str) {
    require_nft!();
    // With no answer to ARP, the kernel reports the host as unreachable after three seconds. With
    // the caller's device down, it reports the network as unreachable at once.
    for (side, off, on, millis) in [(0, "arp off", "arp on", 3500), (1, "down", "up", 500)] {
        let hosts = Host::pair();
        let [mut host, mut guest] = start_on(&hosts, &format!("{case} CONNECT_TIMEOUT=auto"), IPV4);
        let invitation = host.invite().unwrap();
        hosts[side].ip(&format!("link set eth0 {off}"));
        begin_meeting(&mut host, &mut guest, invitation);
        sleep(Duration::from_millis(millis));
        hosts[side].ip(&format!("link set eth0 {on}"));
        both([&mut host, &mut guest], |_| true).unwrap();
        exchange(&mut host, &mut guest, 8);
    }
}

fn lost_packets_fail_nothing(case: &str) {
    require_nft!();
    let hosts = Host::pair();
    let [mut host, mut guest] = start_on(&hosts, case, IPV4);
    hosts.iter().for_each(|host| host.lose(20));
    // TCP backs off without bound under such loss, so it ends after a while.
    std::thread::scope(|scope| {
        scope.spawn(|| (sleep(Duration::from_secs(3)), set_outage(&hosts, false)));
        connect(&mut host, &mut guest).unwrap();
        exchange(&mut host, &mut guest, large());
    });
}

/// More is under way than a window holds, so the kernel's own limit would be a quarter of an hour.
fn a_transfer_fails_when_one_direction_is_lost(case: &str) {
    require_nft!();
    let hosts = Host::pair();
    let [mut host, mut guest] = start_on(&hosts, &format!("{case} FAILURE_TIMEOUT=2s"), IPV4);
    connect(&mut host, &mut guest).unwrap();
    let cut = Instant::now();
    hosts[0].silence();
    begin_transfer(&mut host, &mut guest, 0, 16 << 20);
    assert_peer_failure(guest.0.recv());
    assert!(cut.elapsed() > Duration::from_secs(2), "the timeout was cut short");
    assert_peer_failure(host.0.recv());
}

fn heavy_a_peer_that_is_stopped_at_first_contact_is_waited_for(case: &str) {
    let case = &format!("{case} CONNECT_TIMEOUT=auto FAILURE_TIMEOUT=1s");
    let [mut host, mut guest] = [0, 1].map(|side| Peer::start(case, side));
    let invitation = host.invite().unwrap();
    host.0.stop();
    begin_meeting(&mut host, &mut guest, invitation);
    // At full size, longer than the 10 s for which a host may be silent.
    sleep(Duration::from_secs(rucx_testkit::heavy(13, 2)));
    host.0.resume();
    both([&mut host, &mut guest], |_| true).unwrap();
    assert_eq!(guest.shares_memory(), !case.contains("tcp"));
    exchange(&mut host, &mut guest, 8);
}
