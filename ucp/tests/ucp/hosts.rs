//! Hosts with cables between them, and processes that are denied something.

use rucx_testkit::{
    Errno, Host, Process, libc, patience, pattern, restrict, sandbox, spawn, until,
};
use rucx_ucp::*;

use crate::failure::lose_the_peer;
use crate::harness::*;

/// The bytes that a device of `host` has sent.
fn sent_by(host: &Host, device: &str) -> u64 {
    let table = host.enter(|| std::fs::read_to_string("/proc/thread-self/net/dev").unwrap());
    let row =
        table.lines().find_map(|line| line.trim().strip_prefix(device)?.strip_prefix(':')).unwrap();
    row.split_whitespace().nth(8).unwrap().parse().unwrap()
}

/// Cables this process's host to a new one, once for each device, and starts a peer there.
fn far_host(case: &str, devices: &[&str]) -> ([Host; 2], Far) {
    let hosts = [Host::current(), Host::new()];
    for (network, device) in devices.iter().enumerate() {
        hosts[0].cable(device, &hosts[1], device);
        for (number, host) in hosts.iter().enumerate() {
            host.assign(device, &format!("10.77.{network}.{}/24", number + 1));
        }
    }
    let far = Far::start(case, &Process::new().on(&hosts[1]));
    (hosts, far)
}

#[test]
fn large_transfers_are_striped_over_two_devices() {
    const LEN: usize = 32 << 20;
    sandbox((), |()| {
        let devices = ["left", "right"];
        let (hosts, mut far) = far_host("tcp", &devices);
        let key = far.expose(LEN);
        far.endpoint.put(vec![0_u8; 1 << 20], &key, 0).wait(patience()).unwrap();
        far.worker
            .wait_until(patience(), || far.endpoint.info().unwrap().paths.len() == 3)
            .unwrap();
        // A lane that stalls is passed over and catches up later, so only a series of transfers
        // has predictable shares.
        let both_carry = |host: &Host, transfer: &mut dyn FnMut()| {
            let before = devices.map(|device| sent_by(host, device));
            until("each device to carry a quarter of the bytes", || {
                transfer();
                let [left, right] = [0, 1].map(|it| sent_by(host, devices[it]) - before[it]);
                left.min(right) > (left + right) / 4
            });
        };

        both_carry(&hosts[0], &mut || {
            let send = far.endpoint.send(7, pattern::bytes(1, LEN)).start();
            far.call((), |side, ()| {
                let (result, buffer) =
                    side.worker.recv(7, vec![0_u8; LEN]).start().wait(patience());
                result.unwrap();
                pattern::check(&buffer, 1);
            });
            send.wait(patience()).0.unwrap();
        });
        both_carry(&hosts[0], &mut || {
            far.endpoint
                .put(pattern::bytes(2, LEN), &key, 0)
                .acknowledged()
                .wait(patience())
                .unwrap();
            far.call((), |side, ()| pattern::check(&contents(&side.regions[0]), 2));
        });
        both_carry(&hosts[1], &mut || {
            pattern::check(
                &far.endpoint.get(vec![0_u8; LEN], &key, 0).start().wait(patience()).1,
                2,
            )
        });
        lose_the_peer(far, |far| far.child.kill());
    });
}

#[test]
fn a_peer_whose_link_is_cut_fails_all_that_is_pending() {
    rucx_testkit::require_nft!();
    sandbox((), |()| {
        let (hosts, far) = far_host("tcp FAILURE_TIMEOUT=1s", &["wire"]);
        lose_the_peer(far, |_| hosts[1].silence());
    });
}

#[test]
fn a_transport_that_fails_to_connect_gives_way_to_the_next() {
    let child = spawn((), |_, ()| {
        restrict::refuse(&[libc::SYS_memfd_create], Errno::EPERM);
        let pair = Pair::new("shm,tcp");
        pair.ok(pair.to_b.write(b"paired").start());
        assert_eq!(pair.ok(pair.to_a.read_exact(vec![0_u8; 6]).start()).1, b"paired");
        let info = pair.to_b.info().unwrap();
        assert!(
            info.transport == Some("tcp") && info.to_string().contains("memfd_create"),
            "{info}"
        );

        let only_shm = || {
            let [a, b] = [context("shm", 0).worker()?, context("shm", 1).worker()?];
            a.connect(&b.address())?.connected().wait(patience())
        };
        let error = only_shm().unwrap_err();
        assert!(
            error.status() == Status::Unreachable && error.cause().contains("memfd_create"),
            "{error}"
        );
    });
    child.join();
}
