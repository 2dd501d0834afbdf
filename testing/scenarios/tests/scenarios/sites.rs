//! Networks as sites set them up: firewalls, several adapters, routed fabrics, and host names.

use std::net::TcpListener;
use std::process::Command;

use rucx_testkit::{Child, Host, Process, TempDir, patience, require_nft, sandbox};
use rucx_ucs::bootstrap::Bootstrap;
use rucx_ucs::{Config, Status};

use crate::networks::{IPV4, start_on};
use crate::peer::*;

crate::run!(over_tcp:
    every_port_is_in_the_range,
    traffic_leaves_by_the_named_adapter,
    a_routed_fabric_and_many_bridges_are_no_obstacle,
);
crate::run!([ucp_tcp]: a_spent_range_of_ports_is_named);

fn every_port_is_in_the_range(case: &str) {
    require_nft!();
    let hosts = Host::pair();
    hosts.iter().for_each(|host| host.drop_input("tcp flags == syn tcp dport != 7000-7009"));
    let [mut server, mut client] =
        start_on(&hosts, &format!("{case} TCP_PORT_RANGE=7000-7009"), IPV4);
    connect(&mut server, &mut client).unwrap();
    exchange(&mut server, &mut client, large());
    let mut ports = hosts.iter().flat_map(Host::listening_ports);
    assert!(ports.all(|port| (7000..=7009).contains(&port)));
}

fn a_spent_range_of_ports_is_named(case: &str) {
    let _other = TcpListener::bind("0.0.0.0:7000").unwrap();
    let opened =
        Peer::spawn(&Process::new()).open(&format!("{case} TCP_PORT_RANGE=7000"), 0, ANY_PORT);
    assert_fails(opened, Status::ExceedsLimit, "widen UCX_TCP_PORT_RANGE");
}

/// Both adapters are in one subnet, with a routing table for each source address.
fn traffic_leaves_by_the_named_adapter(case: &str) {
    let hosts = Host::pair();
    hosts[0].cable("eth1", &hosts[1], "eth1");
    for (host, address) in hosts.iter().zip(["10.77.0.11", "10.77.0.12"]) {
        host.assign("eth1", &format!("{address}/24"));
        host.ip("route add 10.77.0.0/24 dev eth1 table 101");
        host.ip(&format!("rule add from {address} table 101"));
        host.enter(|| std::fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "2")).unwrap();
    }
    let case = &format!("{case} NET_DEVICES=eth[1-3]");
    let [mut server, mut client] = start_on(&hosts, case, ["10.77.0.11:0", "10.77.0.12:0"]);
    connect(&mut server, &mut client).unwrap();
    exchange(&mut server, &mut client, large());
    let [other, named] = ["eth0", "eth1"].map(|device| hosts[0].bytes_carried(device));
    assert!(named > large() as u64 && other < 10_000, "eth1 carried {named}, and eth0 {other}");
}

/// Each host's address is on loopback, behind a link that has only link-local addresses.
fn a_routed_fabric_and_many_bridges_are_no_obstacle(case: &str) {
    let hosts = Host::pair_at(["fe80::1/64", "fe80::2/64"]);
    for (host, (own, other)) in hosts.iter().zip([(1, 2), (2, 1)]) {
        host.assign("lo", &format!("10.77.0.{own}/32"));
        host.ip(&format!("route add 10.77.0.{other} via inet6 fe80::{other} dev eth0"));
    }
    for number in 0..36 {
        hosts[0].ip(&format!("link add br-{number} up type bridge"));
        hosts[0].assign(&format!("br-{number}"), &format!("172.18.{number}.1/24"));
    }
    let [mut server, mut client] = start_on(&hosts, case, IPV4);
    connect(&mut server, &mut client).unwrap();
    exchange(&mut server, &mut client, large());
}

/// Has this process, whose mounts are private, see `file` as `/etc/hosts`.
fn use_hosts_file(file: &std::path::Path) {
    let mounted = Command::new("mount").arg("--bind").arg(file).arg("/etc/hosts").status();
    assert!(mounted.unwrap().success());
}

#[test]
fn a_name_that_means_loopback_to_its_own_host_is_reached_from_others() {
    sandbox((), |()| {
        let (hosts, folder) = (Host::pair(), TempDir::new());
        let start = |side: usize, line: &str, name: &str| {
            let file = folder.path().join(side.to_string());
            std::fs::write(&file, line).unwrap();
            let mut peer = Peer::spawn(&Process::new().on(&hosts[side]).private_mounts());
            peer.call(file, |_, file| use_hosts_file(&file));
            peer.open("xfer tcp", side, name).unwrap();
            peer
        };
        let mut server = start(0, "127.0.1.1 node1\n", "node1:0");
        let mut client = start(1, "10.77.0.1 node1\n", IPV4[1]);
        connect(&mut server, &mut client).unwrap();
        exchange(&mut server, &mut client, 8);
    });
}

/// A rank of two, as torchrun starts it, which checks that its partner is of the same job.
fn rank(process: Process, rank: usize, master: &str, port: u16) -> Child {
    let process = process.env("RANK", rank.to_string()).env("WORLD_SIZE", "2");
    let process = process.env("MASTER_ADDR", master).env("MASTER_PORT", port.to_string());
    process.spawn(port, |mut parent, port| {
        std::env::var_os("HOSTS_FILE").iter().for_each(|file| use_hosts_file(file.as_ref()));
        parent.barrier();
        let mut job = Bootstrap::from_env(&Config::from_env().unwrap(), patience()).unwrap();
        let ports = job.all_gather(&port.to_le_bytes(), patience()).unwrap();
        assert_eq!(ports, [port.to_le_bytes(); 2]);
    })
}

#[test]
fn jobs_on_neighbouring_ports_each_find_their_own_root() {
    sandbox((), |()| {
        let hosts = Host::pair();
        // torchrun's stores, which say nothing. Both roots are left with 29502 and those after it.
        let _stores =
            [29500, 29501].map(|port| hosts[0].enter(|| TcpListener::bind(("0.0.0.0", port))));
        let mut ranks = [(1, 29500), (0, 29501), (0, 29500), (1, 29501)]
            .map(|(side, port)| rank(Process::new().on(&hosts[side]), side, "10.77.0.1", port));
        ranks.iter_mut().for_each(|rank| rank.barrier());
        ranks.into_iter().for_each(Child::join);
    });
}

#[test]
fn rank_zeros_name_may_come_late() {
    sandbox((), |()| {
        let (hosts, folder) = (Host::pair(), TempDir::new());
        let file = folder.path().join("hosts");
        std::fs::write(&file, "").unwrap();
        // These hosts have no route to a name server.
        let mut ranks = [0, 1].map(|side| {
            let process = Process::new().on(&hosts[side]).private_mounts().env("HOSTS_FILE", &file);
            rank(process, side, "head", 29500)
        });
        ranks.iter_mut().for_each(|rank| rank.barrier());
        rucx_testkit::until("rank 0 to listen", || hosts[0].listening_ports() == [29501]);
        std::thread::sleep(std::time::Duration::from_millis(300));
        std::fs::write(&file, "10.77.0.1 head\n").unwrap();
        ranks.into_iter().for_each(Child::join);
    });
}

#[test]
fn ucx_conf_is_found_in_the_home_and_in_the_named_folder() {
    let folders = [TempDir::new(), TempDir::new()];
    for (folder, text) in folders.iter().zip(["UCX_TLS=sm\nUCX_TCP_PORT_RANGE=7-9", "UCX_TLS=tcp"])
    {
        std::fs::write(folder.path().join("ucx.conf"), text).unwrap();
    }
    let process =
        Process::new().env("HOME", folders[0].path()).env("UCX_CONFIG_DIR", folders[1].path());
    let child = process.spawn((), |_, ()| {
        let config = Config::from_env().unwrap();
        assert_eq!(
            (config.transports().names(), config.tcp_port_range()),
            (&["tcp"][..], Some(7..=9))
        );
    });
    child.join();
}
