//! Containers: a tiny `/dev/shm`, refused system calls, namespaces, and missing file systems.

use std::fs;

use nix::mount::{MsFlags, mount};
use rucx_testkit::{Errno, Host, Process, heavy, libc, mount_tmpfs, restrict};
use rucx_ucs::Status;

use crate::layers::{layer, transport};
use crate::peer::*;

crate::run!(by_default:
    heavy_a_full_dev_shm_is_left_alone,
    without_memfds_tcp_takes_over,
    refused_cross_process_copies_change_nothing,
    containers_that_are_each_process_one_share_memory,
    containers_with_networks_of_their_own_use_tcp,
    a_refused_call_is_done_without_or_named,
    a_refused_address_family_is_done_without_or_named,
);
crate::run!([uct_shm ucp_shm ucc_shm xfer_shm]: without_memfds_shm_alone_says_why);
crate::run!(everywhere: nothing_needs_proc_sys_or_dev);
crate::run!([uct_shm ucp_shm]: a_refused_membarrier_loses_no_wake_up);

fn refuse(peer: &mut Peer, calls: &[libc::c_long]) {
    peer.call(calls.to_vec(), |_, calls| restrict::refuse(&calls, Errno::EPERM));
}

fn heavy_a_full_dev_shm_is_left_alone(case: &str) {
    mount_tmpfs("/dev/shm", 64 << 10);
    fs::write("/dev/shm/filler", vec![1; 64 << 10]).unwrap();
    let changed = || fs::metadata("/dev/shm").unwrap().modified().unwrap();
    let (before, [mut server, mut client]) = (changed(), Peer::pair(case));
    exchange(&mut server, &mut client, heavy(64 << 20, 2 << 20));
    assert!(server.shares_memory() && client.shares_memory());
    assert_eq!((fs::read_dir("/dev/shm").unwrap().count(), changed()), (1, before));
}

fn without_memfds_tcp_takes_over(case: &str) {
    in_both_roles(case, |mut ours, mut theirs, we_listen| {
        refuse(&mut ours, &[libc::SYS_memfd_create]);
        open_and_connect(case, &mut ours, &mut theirs, we_listen);
        exchange(&mut ours, &mut theirs, large());
        ours.assert_fell_back("memfd_create failed with EPERM");
        theirs.assert_fell_back("the peer does not have it");
    });
}

fn without_memfds_shm_alone_says_why(case: &str) {
    let (mut ours, mut theirs) = (Peer::spawn(&Process::new()), Peer::start(case, 1));
    refuse(&mut ours, &[libc::SYS_memfd_create]);
    let outcome = ours.open(case, 0, ANY_PORT).and_then(|()| {
        let address = theirs.listen().unwrap();
        begin_connect(&mut theirs, &mut ours, address);
        // The other side may fail first, and knows only that this one has left.
        ours.0.recv()
    });
    let status = if layer(case) == "uct" { Status::ShmemSegment } else { Status::Unreachable };
    assert_fails(outcome, status, "memfd_create failed with EPERM");
}

fn refused_cross_process_copies_change_nothing(case: &str) {
    let calls = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];
    let [mut server, mut client] = [(); 2].map(|()| Peer::spawn(&Process::new()));
    refuse(&mut server, &calls);
    client.open(case, 1, ANY_PORT).unwrap();
    open_and_connect(case, &mut server, &mut client, true);
    refuse(&mut client, &calls);
    transfer(&mut server, &mut client, 0, 16 << 20).unwrap();
    transfer(&mut client, &mut server, 0, 16 << 20).unwrap();
    assert!(server.shares_memory());
}

/// Checks that the first peer hears of the second's death, though each has a process 1 of its own.
fn exchange_and_kill([mut server, mut client]: [Peer; 2]) {
    for peer in [&mut server, &mut client] {
        assert_eq!(peer.call((), |_, ()| std::process::id()), 1);
    }
    exchange(&mut server, &mut client, large());
    server.begin((seed(0), 8), Side::recv);
    client.0.kill();
    assert_peer_failure(server.0.recv());
}

fn containers_that_are_each_process_one_share_memory(case: &str) {
    let container = Process::new().private_pids();
    let [mut server, mut client] =
        [0, 1].map(|side| Peer::start_as(&container, case, side, ANY_PORT));
    connect(&mut server, &mut client).unwrap();
    assert!(server.shares_memory() && client.shares_memory());
    exchange_and_kill([server, client]);
}

fn containers_with_networks_of_their_own_use_tcp(case: &str) {
    let hosts = Host::pair();
    let [mut server, mut client] = [0, 1].map(|side| {
        let container = Process::new().on(&hosts[side]).private_pids();
        Peer::start_as(&container, case, side, &format!("10.77.0.{}:0", side + 1))
    });
    connect(&mut server, &mut client).unwrap();
    client.assert_fell_back("the peer is in another network namespace");
    exchange_and_kill([server, client]);
}

fn a_refused_call_is_done_without_or_named(case: &str) {
    use libc::*;
    let optional = [
        SYS_madvise,
        SYS_sysinfo,
        SYS_sched_yield,
        SYS_pidfd_open,
        SYS_socketpair,
        SYS_ftruncate,
        SYS_fstatfs,
        SYS_getrandom,
    ];
    let needed: [&[c_long]; 7] = [
        &[SYS_clone, SYS_clone3],
        &[SYS_socket],
        &[SYS_bind],
        &[SYS_setsockopt],
        &[SYS_eventfd2],
        &[SYS_timerfd_create],
        &[SYS_epoll_create1],
    ];
    for calls in optional.chunks(1).chain(needed) {
        in_both_roles(case, |mut ours, theirs, we_listen| {
            refuse(&mut ours, calls);
            let works = works_or_names(case, ours, theirs, we_listen, "not permitted");
            assert!(works || !optional.contains(&calls[0]), "system call {calls:?} is needed");
        });
    }
}

/// As under systemd's `RestrictAddressFamilies`, or on a kernel without IPv6.
fn a_refused_address_family_is_done_without_or_named(case: &str) {
    for family in [libc::AF_INET6, libc::AF_UNIX, libc::AF_NETLINK] {
        in_both_roles(case, |mut ours, theirs, we_listen| {
            ours.call(family, |_, family| restrict::refuse_sockets(family));
            let works = works_or_names(case, ours, theirs, we_listen, "not supported");
            assert!(works || family == libc::AF_NETLINK, "the family {family} is needed");
        });
    }
}

fn nothing_needs_proc_sys_or_dev(case: &str) {
    let bare = || {
        let mut peer = Peer::spawn(&Process::new().private_mounts());
        peer.call((), |_, ()| {
            for folder in ["/proc", "/sys", "/dev", "/tmp"] {
                mount(Some("tmpfs"), folder, Some("tmpfs"), MsFlags::MS_RDONLY, None::<&str>)
                    .unwrap();
            }
        });
        peer.open(case, 0, ANY_PORT).unwrap();
        peer
    };
    let [mut first, mut second, mut ordinary] = [bare(), bare(), Peer::start(case, 1)];
    connect(&mut first, &mut second).unwrap();
    exchange(&mut first, &mut second, large());
    assert_eq!(first.shares_memory(), transport(case) == "shm");
    for we_listen in [true, false] {
        let [server, client] = server_and_client(&mut first, &mut ordinary, we_listen);
        connect(server, client).unwrap();
        exchange(server, client, large());
    }
}

fn a_refused_membarrier_loses_no_wake_up(case: &str) {
    let (mut early, mut late) = (Peer::spawn(&Process::new()), Peer::start(case, 1));
    refuse(&mut early, &[libc::SYS_membarrier]);
    open_and_connect(case, &mut early, &mut late, true);
    exchange(&mut early, &mut late, large());

    let [mut sender, mut receiver] = Peer::pair(case);
    refuse(&mut receiver, &[libc::SYS_membarrier]);
    // A long burst makes a sender drop its fence, and the pause lets the receiver fall asleep.
    sender.begin((), |side, ()| {
        (0..600).try_for_each(|count| {
            std::thread::sleep(std::time::Duration::from_millis(if count % 300 == 299 {
                5
            } else {
                0
            }));
            side.send((4 * count, 8))
        })
    });
    receiver.begin((), |side, ()| (0..600).try_for_each(|count| side.recv((4 * count, 8))));
    both([&mut sender, &mut receiver], |_| true).unwrap();
}
