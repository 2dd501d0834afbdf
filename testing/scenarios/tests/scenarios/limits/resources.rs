//! Limits and load: descriptors, locked memory, file sizes, huge messages, few cores, and churn.

use std::time::Duration;

use nix::sys::resource::{Resource, setrlimit};
use rucx_testkit::{Process, Usage, heavy, restrict, skip, until};
use rucx_ucp::{Access, Context};
use rucx_ucs::Status;

use crate::layers::{METHODS, config, layer};
use crate::peer::*;

crate::run!(everywhere:
    heavy_descriptors_threads_and_mappings_come_back,
    service_returns_after_the_descriptor_limit,
    every_descriptor_that_is_lacking_is_named,
    descriptors_below_1024_are_left_to_the_program,
    heavy_locked_memory_is_not_needed,
);
crate::run!(by_default: a_low_limit_on_file_sizes_costs_only_shared_memory);
crate::run!([ucp_rc xfer_rc]: without_locked_memory_rdma_says_why_and_gives_way);
crate::run!([ucp_rc]: a_region_that_cannot_be_pinned_comes_back_or_is_emulated);
crate::run!([ucp_shm ucp_tcp ucc_shm ucc_tcp xfer_shm xfer_tcp]: heavy_huge_transfers_are_exact_and_never_copied_whole);
crate::run!([uct_tcp ucp_shm ucp_tcp ucc_shm ucc_tcp]: heavy_eight_processes_share_one_cpu);
crate::run!([uct_shm uct_tcp ucp_shm ucp_tcp xfer_shm xfer_tcp]: heavy_clients_come_and_go_without_a_trace);

fn usage(_: &mut Side, (): ()) -> [usize; 3] {
    let Usage { descriptors, threads, shared_mappings } = Usage::now();
    [descriptors, threads, shared_mappings]
}

#[track_caller]
fn await_baseline(peer: &mut Peer, baseline: [usize; 3]) {
    until(&format!("the counts to return to {baseline:?}"), || {
        // The peer makes progress only when it is left alone.
        std::thread::sleep(Duration::from_millis(15));
        peer.call((), usage).iter().zip(baseline).all(|(&now, baseline)| now <= baseline)
    });
}

fn cpu_time(_: &mut Side, (): ()) -> Duration {
    nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap().into()
}

fn heavy_descriptors_threads_and_mappings_come_back(case: &str) {
    let mut peers = [(); 2].map(|()| Peer::spawn(&Process::new()));
    let baselines = peers.each_mut().map(|peer| {
        peer.call((), |_, ()| restrict::descriptors(128));
        peer.call((), usage)
    });
    for round in 0..heavy(1000, 12) {
        let [server, client] = &mut peers;
        client.open(case, 1, ANY_PORT).unwrap();
        open_and_connect(case, server, client, round % 2 == 0);
        transfer(server, client, round % METHODS, 100_000).unwrap();
        peers.iter_mut().for_each(|peer| peer.call((), Side::drop_all));
    }
    peers.iter_mut().zip(baselines).for_each(|(peer, baseline)| await_baseline(peer, baseline));
}

fn service_returns_after_the_descriptor_limit(case: &str) {
    let mut ours = Peer::spawn(&Process::new());
    ours.call((), |_, ()| restrict::descriptors(32));
    ours.open(case, 0, ANY_PORT).unwrap();
    let (mut servers, mut outcome) = (Vec::new(), Ok(()));
    while outcome.is_ok() {
        assert!(servers.len() < 32);
        let mut server = Peer::start(case, 1);
        let address = server.listen().unwrap();
        begin_connect(&mut server, &mut ours, address);
        outcome = ours.0.recv();
        // The server may have got the error with the cause first, and closed.
        if outcome.as_ref().is_err_and(|(_, cause): &Failure| !cause.contains("RLIMIT_NOFILE")) {
            outcome = server.0.recv();
        }
        servers.push(server);
    }
    assert_fails(outcome, Status::ExceedsLimit, "RLIMIT_NOFILE is 32");

    drop(servers);
    ours.call((), |side, ()| side.connections.clear());
    until("the service to return", || {
        std::thread::sleep(Duration::from_millis(15));
        let mut server = Peer::start(case, 1);
        let address = server.listen().unwrap();
        begin_connect(&mut server, &mut ours, address);
        ours.0.recv::<Outcome>().is_ok()
            && server.0.recv::<Outcome>().is_ok()
            && transfer(&mut server, &mut ours, 0, 8).is_ok()
    });
}

/// Each step that takes a descriptor fails in turn, such as receiving one that is passed.
fn every_descriptor_that_is_lacking_is_named(case: &str) {
    let mut is_enough = [false; 2];
    for limit in 4..64 {
        in_both_roles(case, |mut ours, theirs, we_listen| {
            ours.call(limit, |_, limit| restrict::descriptors(limit));
            is_enough[usize::from(we_listen)] =
                works_or_names(case, ours, theirs, we_listen, &format!("RLIMIT_NOFILE is {limit}"));
        });
        if is_enough == [true; 2] {
            return;
        }
    }
    panic!("one connection needs over 60 descriptors");
}

fn descriptors_below_1024_are_left_to_the_program(case: &str) {
    fn low_descriptors(_: &mut Side, (): ()) -> Vec<String> {
        let file = |number| std::fs::read_link(format!("/proc/self/fd/{number}")).ok();
        (0..1024).filter_map(file).map(|path| path.display().to_string()).collect()
    }
    let mut ours = Peer::spawn(&Process::new());
    if ours.call((), |_, ()| restrict::usual_descriptors()) < 2048 {
        skip!("the hard limit on descriptors is under 2,048", "raise it");
    }
    let before = ours.call((), low_descriptors);
    let mut theirs = Peer::start(case, 1);
    open_and_connect(case, &mut ours, &mut theirs, true);
    exchange(&mut ours, &mut theirs, large());
    // A background thread has a low descriptor while it reads a file, or until it has moved a socket.
    until("the low descriptors to be given back", || {
        let mut added = ours.call((), low_descriptors);
        added.retain(|file| !before.contains(file));
        // The program may wait on the epoll sets of its async context and its worker.
        added.len() <= 3 && added.iter().all(|it| it.contains("eventpoll"))
    });
}

fn limited_in_locked_memory(bytes: u64) -> Peer {
    let mut peer = Peer::spawn(&Process::new());
    peer.call(bytes, |_, bytes| restrict::locked_memory(bytes));
    peer
}

fn heavy_locked_memory_is_not_needed(case: &str) {
    let [mut server, mut client] = [(); 2].map(|()| limited_in_locked_memory(64 << 10));
    client.open(case, 1, ANY_PORT).unwrap();
    open_and_connect(case, &mut server, &mut client, true);
    exchange(&mut server, &mut client, heavy(16 << 20, large()));
}

fn without_locked_memory_rdma_says_why_and_gives_way(case: &str) {
    let (mut ours, mut theirs) = (limited_in_locked_memory(64 << 10), Peer::start(case, 1));
    let outcome = ours.open(case, 0, ANY_PORT).and_then(|()| connect(&mut theirs, &mut ours));
    for fact in ["bytes must be pinned", "RLIMIT_MEMLOCK is 65536", "ulimit -l"] {
        assert_fails(outcome.clone(), Status::ExceedsLimit, fact);
    }

    let case = format!("{case} TLS=rc,ud,tcp");
    let mut theirs = Peer::start(&case, 1);
    open_and_connect(&case, &mut ours, &mut theirs, false);
    exchange(&mut ours, &mut theirs, large());
    ours.assert_fell_back("RLIMIT_MEMLOCK is 65536");
    assert!(
        ours.call((), |side, ()| side
            .connection()
            .reasons()
            .is_none_or(|it| it.starts_with("tcp")))
    );
}

fn a_region_that_cannot_be_pinned_comes_back_or_is_emulated(case: &str) {
    let mut ours = limited_in_locked_memory(2 << 20);
    ours.call(case.to_owned(), |_, case| {
        let context = Context::new(config(&case, 0)).unwrap();
        let (error, buffer) =
            context.expose(vec![7_u8; 16 << 20], Access::ALL).unwrap_err().into_parts();
        assert!(
            error.status() == Status::ExceedsLimit && buffer.len() == 16 << 20 && buffer[9] == 7,
            "{error}"
        );
    });

    let case = format!("{case} TLS=rc,tcp");
    let mut theirs = Peer::start(&case, 1);
    open_and_connect(&case, &mut ours, &mut theirs, true);
    assert!(ours.call((), |side, ()| side.connection().reasons().unwrap().starts_with("rc")));
    transfer(&mut theirs, &mut ours, 3, (2 << 20) + 1).unwrap();
}

/// A memfd counts as a file, and the signal for one that is too large ends a process.
fn a_low_limit_on_file_sizes_costs_only_shared_memory(case: &str) {
    for limit in [0, 64 << 10, 512 << 10] {
        in_both_roles(case, |mut ours, mut theirs, we_listen| {
            ours.call(limit, |_, limit| setrlimit(Resource::RLIMIT_FSIZE, limit, limit).unwrap());
            open_and_connect(case, &mut ours, &mut theirs, we_listen);
            exchange(&mut ours, &mut theirs, large());
            if limit == 0 {
                ours.assert_fell_back("RLIMIT_FSIZE is 0");
            }
        });
    }
}

fn available_memory() -> usize {
    let table = std::fs::read_to_string("/proc/meminfo").unwrap();
    let row = table.lines().find_map(|line| line.strip_prefix("MemAvailable:")).unwrap();
    row.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

fn heavy_huge_transfers_are_exact_and_never_copied_whole(case: &str) {
    if available_memory() < heavy(9 << 30, 0) {
        skip!(hardware: "there is too little free memory", "9 GiB");
    }
    // Methods 0 and 2 use the heap, where a process maps none of its peer's memory.
    let every_method = [0, 2, 1, 3].map(|method| (method, (4 << 30) + 1));
    let full = [(0, (2 << 30) + 1), (2, (2 << 30) + 1)].into_iter().chain(every_method).collect();
    let [mut from, mut to] = Peer::pair(case);
    for (method, len) in heavy(full, vec![(0, (24 << 20) + 1)]) {
        let before =
            [&mut from, &mut to].map(|peer| peer.call((), |_, ()| Usage::resident_bytes()));
        transfer(&mut from, &mut to, method, len).unwrap();
        for (peer, before) in
            [&mut from, &mut to].into_iter().zip(before).filter(|_| method % 2 == 0)
        {
            let grown = peer.call((), |_, ()| Usage::peak_resident_bytes()) - before;
            assert!(grown < len * 19 / 10, "moving {len} bytes in method {method} took {grown}");
        }
    }
}

fn heavy_eight_processes_share_one_cpu(case: &str) {
    const RANKS: usize = 8;
    restrict::one_cpu();
    let mut ring = [(); RANKS].map(|()| Peer::start(case, 0));
    for rank in 0..RANKS {
        let [server, client] = ring.get_disjoint_mut([rank, (rank + 1) % RANKS]).unwrap();
        connect(server, client).unwrap();
    }
    let spent =
        |ring: &mut [Peer]| ring.iter_mut().map(|peer| peer.call((), cpu_time)).sum::<Duration>();
    let (laps, before) = (heavy(1000, 100), spent(&mut ring));
    // ucc's send and receive are its method 1.
    let seed = u64::from(layer(case) == "ucc");
    for (rank, peer) in ring.iter_mut().enumerate() {
        // The first rank connected to the next rank before the last rank connected to it, and the
        // others after.
        peer.begin((rank == 0, laps, seed), |side, (is_first, laps, seed)| {
            report((0..laps).try_for_each(|_| {
                match is_first {
                    true => side.connections[0]
                        .send(seed, 8, soon())
                        .and_then(|()| side.connections[1].recv(seed, 8, soon())),
                    false => side.connections[0]
                        .recv(seed, 8, soon())
                        .and_then(|()| side.connections[1].send(seed, 8, soon())),
                }
            }))
        });
    }
    ring.iter_mut().for_each(|peer| peer.0.recv::<Outcome>().unwrap());
    // Processor time, which other load does not inflate. A waiter that spun would cost a time slice
    // of 0.75 ms or more for each of the seven that wait.
    let per_hop = (spent(&mut ring) - before) / (laps * RANKS as u32);
    assert!(per_hop < Duration::from_micros(heavy(625, 3000)), "{per_hop:?} for each hop");
}

fn heavy_clients_come_and_go_without_a_trace(case: &str) {
    let (mut server, mut client) = (Peer::start(case, 0), Peer::spawn(&Process::new()));
    let baseline = server.listen().map(|_| server.call((), usage)).unwrap();
    let mut churn = |server: &mut Peer, rounds: usize| {
        let before = server.call((), cpu_time);
        for round in 0..rounds {
            // Each client is a new worker or engine, of which the server has never heard.
            open_and_connect(case, &mut client, server, false);
            transfer(&mut client, server, 0, 8).unwrap();
            if round % 2 == 0 {
                server.call((), Side::drop_connection);
            }
            client.call((), Side::drop_all);
            if round % 2 == 1 {
                server.call((0, 8), Side::recv).unwrap_err();
                server.call((), Side::drop_connection);
            }
        }
        server.call((), cpu_time) - before
    };
    let tenth = heavy(1000, 4);
    let first = churn(&mut server, tenth);
    let resident = server.call((), |_, ()| Usage::resident_bytes());
    churn(&mut server, 8 * tenth);
    let last = churn(&mut server, tenth);
    await_baseline(&mut server, baseline);
    let grown = server.call((), |_, ()| Usage::resident_bytes()).saturating_sub(resident);
    assert!(grown < 4 << 20, "the server has grown by {grown} bytes");
    assert!(
        last < 2 * first || heavy(false, true),
        "the first tenth took {first:?}, and the last {last:?}"
    );
}
