//! Peers that are killed, exit without closing, call `exec`, or are replaced.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rucx_testkit::{Process, for_seeds, heavy, mount_tmpfs, rdma, until};

use crate::layers::{METHODS, layer};
use crate::peer::*;

crate::run!(everywhere and ucc_rc: a_peer_that_goes_away_fails_only_its_own_connection);
crate::run!(everywhere: what_was_sent_outlives_a_sender_that_exits, heavy_a_crash_loop_leaves_nothing_behind);
crate::run!([ucp_tcp]: exit_waits_for_a_receiver_that_is_stopped);
crate::run!(by_default: a_dialled_peer_gets_shared_memory_and_its_death_is_seen);
crate::run!([ucp_shm ucp_tcp xfer_shm xfer_tcp]: heavy_a_replacement_takes_over_the_address_and_nothing_else);

fn exit(peer: &mut Peer) {
    peer.begin((), |_, ()| std::process::exit(0));
}

fn a_peer_that_goes_away_fails_only_its_own_connection(case: &str) {
    // The process lives on under the same id, so only the closing of its descriptors tells.
    let exec = |peer: &mut Peer| {
        peer.begin((), |_, ()| panic!("{}", Command::new("sleep").arg("600").exec()))
    };
    let departures: [fn(&mut Peer); 3] = [|peer| peer.0.kill(), exit, exec];
    let [mut survivor, mut bystander] = Peer::pair(case);
    for (round, depart) in departures.into_iter().cycle().take(rdma::rounds(6, 2)).enumerate() {
        let mut victim = Peer::start(case, 1);
        let [server, client] = server_and_client(&mut survivor, &mut victim, round % 2 == 0);
        connect(server, client).unwrap();
        transfer(&mut victim, &mut survivor, 1, 100_000).unwrap();
        survivor.begin((seed(round as u64 % METHODS), 100_000), Side::recv);
        depart(&mut victim);
        assert_peer_failure(survivor.0.recv());
        assert_peer_failure(survivor.call((seed(0), 8), Side::send));
        survivor.call((), Side::drop_connection);
        transfer(&mut survivor, &mut bystander, 0, 8).unwrap();
    }
}

fn what_was_sent_outlives_a_sender_that_exits(case: &str) {
    for (round, len) in [8, 100_000, 6 << 20].into_iter().flat_map(|len| [len; 2]).enumerate() {
        let [mut sender, mut receiver] = Peer::pair(case);
        if round % 2 == 1 {
            std::mem::swap(&mut sender, &mut receiver);
        }
        // For an engine, use a method in which the sender writes.
        let seed = seed(if layer(case) == "xfer" { 2 } else { 0 });
        sender.begin((seed, len), |side, message| {
            side.send(message).unwrap();
            std::process::exit(0)
        });
        receiver.call((seed, len), Side::recv).unwrap();
        sender.0.join();
    }
}

/// The messages fit in the sender's kernel and its first credit, but not in the receiver's window.
fn exit_waits_for_a_receiver_that_is_stopped(case: &str) {
    const COUNT: u64 = 25;
    let [mut sender, mut receiver] = Peer::pair(&format!("{case} FAILURE_TIMEOUT=1s"));
    exchange(&mut sender, &mut receiver, 8);
    receiver.0.stop();
    sender.begin((), |side, ()| {
        (0..COUNT).for_each(|number| side.send((number * METHODS, 8000)).unwrap());
        std::process::exit(0)
    });
    std::thread::sleep(Duration::from_secs(3));
    let status = fs::read_to_string(format!("/proc/{}/status", sender.0.pid())).unwrap();
    assert!(!status.contains("zombie"), "the sender has left its messages behind");
    receiver.0.resume();
    (0..COUNT).for_each(|number| receiver.call((number * METHODS, 8000), Side::recv).unwrap());
    sender.0.join();
}

fn heavy_a_crash_loop_leaves_nothing_behind(case: &str) {
    let folders = ["/dev/shm", "/tmp"];
    folders.iter().for_each(|folder| mount_tmpfs(folder, 1 << 20));
    for_seeds(heavy(100, 8), |rng| {
        let mut pair = [0, 1].map(|side| Peer::start(case, side));
        let address = pair[0].listen().unwrap();
        pair[0].begin((), |side, ()| {
            side.accept(())
                .and_then(|()| (0..1 << 20).try_for_each(|seed| side.send((seed, 100_000))))
        });
        pair[1].begin(address, |side, address| {
            side.connect(address)
                .and_then(|()| (0..1 << 20).try_for_each(|seed| side.recv((seed, 100_000))))
        });
        // From before the handshake to well into the traffic.
        std::thread::sleep(Duration::from_micros(1 << rng.u32(4..16)));
        rng.shuffle(&mut pair);
        pair.iter_mut().for_each(|peer| peer.0.kill());
    });
    // A segment lives on only in a process, a file or a socket's queue.
    assert!(folders.iter().all(|folder| fs::read_dir(folder).unwrap().count() == 0));
    until("the sockets to go", || {
        fs::read_to_string("/proc/net/unix").unwrap().lines().count() == 1
    });
    let [mut server, mut client] = Peer::pair(case);
    exchange(&mut server, &mut client, large());
}

fn a_dialled_peer_gets_shared_memory_and_its_death_is_seen(case: &str) {
    let [mut server, mut client] = Peer::pair(case);
    assert!(server.shares_memory() && client.shares_memory());
    client.0.kill();
    assert_peer_failure(server.call((seed(0), 8), Side::recv));
}

fn heavy_a_replacement_takes_over_the_address_and_nothing_else(case: &str) {
    let [mut survivor, mut bystander] = Peer::pair(case);
    let start = || Peer::start_as(&Process::new(), case, 1, "127.0.0.1:16000");
    let mut current = start();
    for _ in 0..heavy(20, 3) {
        connect(&mut current, &mut survivor).unwrap();
        exchange(&mut survivor, &mut current, 100_000);
        current.0.kill();
        current = start();
        current.listen().unwrap();
        // What is sent before the death shows must not reach the replacement.
        assert_peer_failure(
            survivor.call((), |side, ()| (0..1 << 20).try_for_each(|_| side.send((0, 8)))),
        );
        assert_peer_failure(survivor.call((0, 8), Side::recv));
        survivor.call((), Side::drop_connection);
        transfer(&mut bystander, &mut survivor, 0, 8).unwrap();
    }
}
