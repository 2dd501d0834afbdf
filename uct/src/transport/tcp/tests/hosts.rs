//! Between network namespaces.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use rucx_testkit::sandbox;
use rucx_ucs::{AsyncContext, AsyncMode};

use super::*;

const SIZES: [usize; 8] = [0, 1, 4095, 65_536, 65_537, 1 << 20, 9, (2 << 20) + 3];

fn pair_on([a, b]: &[Host; 2], config: &Config) -> Pair {
    Pair::connect(Node::on(a, config), Node::on(b, config))
}

fn short_timeouts() -> Config {
    Config::default().with("FAILURE_TIMEOUT", "2s").unwrap().with("CONNECT_TIMEOUT", "3s").unwrap()
}

#[test]
fn tiny_socket_buffers_split_reads_and_writes_anywhere() {
    sandbox((), |()| {
        let hosts = Host::pair();
        for (host, file) in hosts.iter().flat_map(|host| [(host, "tcp_wmem"), (host, "tcp_rmem")]) {
            host.enter(|| std::fs::write(format!("/proc/sys/net/ipv4/{file}"), "4096 20000 20000"))
                .unwrap();
        }
        let (mut pair, mut rng) = (pair_on(&hosts, &Config::default()), rucx_testkit::rng());
        pair.exercise(&SIZES);
        pair.exercise(&[(); 200].map(|()| rng.usize(..1 << 17) >> rng.u32(..16)));
    });
}

#[test]
fn ipv6_alone_is_enough_even_if_only_link_local() {
    for addresses in [["fd00::1/64", "fd00::2/64"], ["fe80::1/64", "fe80::2/64"]] {
        sandbox(addresses.map(String::from), |addresses: [String; 2]| {
            let hosts = Host::pair_at([&addresses[0], &addresses[1]]);
            hosts.iter().for_each(|host| drop(host.ip("address del 127.0.0.1/8 dev lo")));
            let config = Config::default();
            pair_on(&hosts, &config).exercise(&SIZES);
            Pair::connect(Node::on(&hosts[0], &config), Node::on(&hosts[0], &config))
                .exercise(&[8]);
        });
    }
}

#[test]
fn an_ipv4_peer_is_unreachable_from_an_ipv6_host() {
    sandbox((), |()| {
        let hosts = Host::pair_at(["fd00::1/64", "10.77.0.2/24"]);
        hosts[1].ip("-6 address flush dev eth0");
        let [mut near, far] = hosts.each_ref().map(|host| Node::on(host, &Config::default()));
        near.core.connect(near.interface, &far.address(), &ConnectOptions::new()).unwrap();
        let error = near.disconnection();
        assert_eq!(error.status(), Status::Unreachable);
        assert!(error.cause().contains("Network is unreachable"), "{error}");
    });
}

#[test]
fn the_same_bridge_address_on_both_hosts_misleads_nobody() {
    sandbox((), |()| {
        let hosts = Host::pair();
        hosts.iter().for_each(|host| host.bridge("docker0", "172.17.0.1/16"));
        let [near, far] = hosts.each_ref().map(|host| Node::on(host, &short_timeouts()));
        let listening = hosts[1].run("ss", "-Hltn");
        let port = listening
            .split_whitespace()
            .nth(3)
            .unwrap()
            .rsplit(':')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        // If the near side has that very port, its own listener is the decoy.
        let decoy = hosts[0].enter(|| TcpListener::bind(("172.17.0.1", port)));
        let mut pair = Pair::connect(near, far);
        pair.exercise(&[8]);
        if let Ok(decoy) = decoy {
            decoy.set_nonblocking(true).unwrap();
            assert!(decoy.accept().is_err());
        }

        pair.near.core.close(pair.near.endpoint());
        hosts[1].set_link("eth0", false);
        pair.near
            .core
            .connect(pair.near.interface, &pair.far.address(), &ConnectOptions::new())
            .unwrap();
        let error = pair.near.disconnection();
        assert_eq!(error.status(), Status::Unreachable);
        for address in ["10.77.0.2", "172.17.0.1"] {
            assert!(error.cause().contains(&format!("{address}:{port}: ")), "{error}");
        }
    });
}

#[test]
fn a_dead_address_delays_the_next_only_briefly_and_each_cable_is_a_path() {
    sandbox((), |()| {
        let hosts = Host::pair();
        hosts[0].cable("eth1", &hosts[1], "eth1");
        hosts[0].assign("eth1", "10.78.0.1/24");
        hosts[1].assign("eth1", "10.78.0.2/24");
        until("the carriers are up", || {
            hosts.iter().all(|host| host.ip("link").matches("state UP").count() == 2)
        });
        let [near, far] = hosts.each_ref().map(|host| Node::on(host, &Config::default()));
        let mut pair = Pair { near, far };
        assert_eq!(pair.near.core.paths(pair.near.interface, &pair.far.address()).unwrap(), 2);
        // A dial that names no path races both cables, and either may win.
        for (path, address) in ["10.77.0.2", "10.78.0.2"].into_iter().enumerate() {
            pair.dial(&ConnectOptions::new().path(path));
            assert_eq!(hosts[0].run("ss", &format!("-Htn dst {address}")).lines().count(), 2);
        }
        // Nobody answers for this address now, and finding that out takes three seconds.
        hosts[1].ip("address flush dev eth0");
        hosts[0].ip("neighbour flush all");
        pair.dial(&ConnectOptions::new().timeout(Duration::from_millis(2500)));
        pair.exercise(&[8]);
    });
}

#[test]
fn only_the_chosen_device_is_advertised() {
    sandbox((), |()| {
        let hosts = Host::pair();
        let near = Node::on(&hosts[0], &Config::default());
        let devices = near.core.domain(near.interface).unwrap().resources();
        assert_eq!(Vec::from_iter(devices.iter().map(|it| &*it.device)), ["all", "eth0", "lo"]);
        let by_name = hosts[1]
            .enter(|| Node::with(&Config::default(), InterfaceOptions::new("tcp").device("lo")));
        let by_setting = Node::on(&hosts[1], &Config::default().with("NET_DEVICES", "lo").unwrap());
        for far in [by_name, by_setting] {
            let error = near.core.check_reachable(near.interface, &far.address()).unwrap_err();
            assert_eq!(error.status(), Status::Unreachable);
        }
    });
}

fn everything_pending_fails_after(cut: fn(&Host), statuses: &[Status]) {
    let hosts = Host::pair();
    let mut pair = pair_on(&hosts, &short_timeouts());
    let (memory, target) = (
        pair.near.region(vec![0; 32 << 20], Access::READ),
        pair.far.region(vec![0; 32 << 20], Access::ALL),
    );
    let last_words = pair.far.endpoint();
    pair.far.core.am_short(last_words, 0, 77, &[]).unwrap();
    let near = &mut pair.near;
    let tokens = [
        near.send(0, &memory),
        near.put(&memory, &target.key(), 0),
        near.get(&memory, &target.key()),
        Ok(near.flush()),
    ];
    cut(&hosts[1]);
    let start = Instant::now();
    let error = near.disconnection();
    assert!(statuses.contains(&error.status()), "{error}");
    assert!(start.elapsed() < Duration::from_secs(8), "the default timeout was used");
    for token in tokens {
        assert_eq!(
            near.log.results[&token.unwrap()].as_ref().unwrap_err().status(),
            error.status()
        );
    }
    assert_eq!(near.log.messages.pop_front().unwrap().0, 77);
    assert_eq!(near.send(0, &memory).unwrap_err().status(), error.status());
    assert!(pair.far.disconnection().status().is_peer_failure());
}

#[test]
fn a_closed_socket_waits_for_a_slow_reader_but_not_for_a_lost_host() {
    rucx_testkit::require_nft!();
    sandbox((), |()| {
        let hosts = Host::pair();
        // In poll mode, nothing drains the socket while the worker makes no call.
        let polled = || {
            let events = AsyncContext::new(AsyncMode::Poll).unwrap();
            Node::in_context(&Context::with_async_context(short_timeouts(), events), "tcp".into())
        };
        let mut pairs = [(); 2].map(|()| {
            Pair::connect(Node::on(&hosts[0], &short_timeouts()), hosts[1].enter(polled))
        });

        let mut close = |index: usize| {
            let near = &mut pairs[index].near;
            let (endpoint, memory) =
                (near.endpoint(), near.region(vec![0; 32 << 20], Access::READ));
            near.send(0, &memory).unwrap();
            near.core.close(endpoint);
        };
        // A socket whose descriptor has been closed has the inode zero.
        let holding = || {
            let table = hosts[0].enter(|| {
                std::fs::read_to_string("/proc/thread-self/net/tcp").unwrap()
                    + &std::fs::read_to_string("/proc/thread-self/net/tcp6").unwrap_or_default()
            });
            let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
            rows.filter(|row| {
                row[1] != "local_address" && !row[4].starts_with("00000000:") && row[9] != "0"
            })
            .count()
        };
        close(0);
        std::thread::sleep(Duration::from_secs(5));
        assert_eq!(holding(), 1, "its peer is only slow");
        hosts[1].silence();
        close(1);
        rucx_testkit::until("both sockets to be given up", || holding() == 0);
    });
}

#[test]
fn a_lost_link_fails_everything_pending() {
    sandbox((), |()| {
        everything_pending_fails_after(
            |host| host.set_link("eth0", false),
            &[Status::EndpointTimeout],
        )
    });
}

#[test]
fn a_silent_link_fails_everything_pending() {
    rucx_testkit::require_nft!();
    // The side that drops input may time out first, and its reset gets through.
    const STATUSES: [Status; 2] = [Status::EndpointTimeout, Status::ConnectionReset];
    sandbox((), |()| everything_pending_fails_after(Host::silence, &STATUSES));
}

/// Waits until no socket has anything unacknowledged, such as the end of its handshake.
fn await_acknowledgements(hosts: &[Host; 2]) {
    let is_settled = |line: &str| line.split_whitespace().nth(2) == Some("0");
    until("all is acknowledged", || {
        hosts.iter().all(|host| host.run("ss", "-Htn").lines().all(is_settled))
    });
}

#[test]
fn loss_in_one_direction_takes_one_failure_timeout_though_the_goodbye_arrives() {
    const TIMEOUT: Duration = Duration::from_secs(4);
    rucx_testkit::require_nft!();
    sandbox((), |()| {
        let hosts = Host::pair();
        let config = Config::default().with("FAILURE_TIMEOUT", "4s").unwrap();
        let mut pair = pair_on(&hosts, &config);
        await_acknowledgements(&hosts);
        hosts[1].silence();
        let cut = Instant::now();
        // With no acknowledgement, most of it stays in the far side's kernel.
        let memory = pair.far.region(vec![0; 1 << 20], Access::READ);
        pair.far.send(0, &memory).unwrap();
        // The connection lasts a probe interval longer than this.
        std::thread::sleep(TIMEOUT);
        pair.far.core.close(pair.far.endpoint());
        let second_timeout = Instant::now() + TIMEOUT;

        let error = pair.near.disconnection();
        assert!(error.status().is_peer_failure() && error.status() != Status::NotConnected);
        assert!(Instant::now() < second_timeout, "{error} after {:?}", cut.elapsed());
    });
}

#[test]
fn a_flush_does_not_restart_the_failure_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(4);
    rucx_testkit::require_nft!();
    sandbox((), |()| {
        let hosts = Host::pair();
        let config = Config::default().with("FAILURE_TIMEOUT", "4s").unwrap();
        // The far side's own timeout, which is longer, plays no part.
        let far = Node::on(&hosts[1], &Config::default().with("FAILURE_TIMEOUT", "20m").unwrap());
        let Pair { mut near, far: _far } = Pair::connect(Node::on(&hosts[0], &config), far);
        await_acknowledgements(&hosts);
        hosts[1].silence();
        near.core.am_short(near.endpoint(), 0, 0, b"lost").unwrap();
        // The connection lasts a probe interval longer than this.
        std::thread::sleep(TIMEOUT);
        let (second_timeout, flush) = (Instant::now() + TIMEOUT, near.flush());
        assert!(near.disconnection().status().is_peer_failure());
        assert!(Instant::now() < second_timeout && near.log.results[&flush].is_err());
        assert!(near.core.has_undelivered(near.endpoint()));
    });
}

#[test]
fn data_counts_as_life_while_the_control_connection_hears_nothing() {
    rucx_testkit::require_nft!();
    sandbox((), |()| {
        let hosts = Host::pair();
        let config = Config::default().with("FAILURE_TIMEOUT", "1s").unwrap();
        let mut pair = pair_on(&hosts, &config);
        await_acknowledgements(&hosts);
        // Only the control connection has keepalive's timer.
        let sockets = hosts[0].run("ss", "-Htno");
        let control = sockets.lines().find(|line| line.contains("keepalive")).unwrap();
        let port = control.split_whitespace().nth(3).unwrap().rsplit(':').next().unwrap();
        hosts[0].drop_input(&format!("tcp dport {port}"));
        let end = Instant::now() + Duration::from_secs(4);
        while Instant::now() < end {
            pair.near.core.am_short(pair.near.endpoint(), 0, 0, b"alive").unwrap();
            pair.near.progress();
            pair.far.progress();
            std::thread::sleep(Duration::from_millis(20));
        }
        pair.near.core.check_connected(pair.near.endpoint()).unwrap();
        pair.far.core.check_connected(pair.far.endpoint()).unwrap();
    });
}
