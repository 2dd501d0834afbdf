//! Jobs of threads over loopback, and of processes on two hosts.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::thread;

use rucx_testkit::{Child, Host, Process, restrict, sandbox, spawn, until};

use super::*;
use crate::net::{Channel, DialTarget};

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(50);

fn join_all(id: &UniqueId, size: usize, config: &Config) -> Vec<Bootstrap> {
    let id = UniqueId::from_bytes(&id.to_bytes()).unwrap();
    each((0..size).collect(), |rank| Bootstrap::join(&id, rank, size, config, LONG).unwrap())
}

fn job(size: usize) -> Vec<Bootstrap> {
    join_all(&UniqueId::create(&Config::default()).unwrap(), size, &Config::default())
}

fn each<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn address(id: &UniqueId) -> SocketAddr {
    let [DialTarget::Tcp { remote, .. }] = id.targets(&Config::default()).unwrap()[..] else {
        panic!("not on loopback alone")
    };
    remote
}

#[track_caller]
fn assert_fails<T: fmt::Debug>(outcome: Result<T>, status: Status, text: &str) {
    let error = outcome.unwrap_err();
    assert!(error.status() == status && error.cause().contains(text), "{error:?}");
}

#[test]
fn collectives_deliver_parts_of_any_size_in_order() {
    let part = |rank: usize| vec![rank as u8; rank * 700_001];
    for size in [1, 5] {
        each(job(size), |mut job| {
            let all = job.all_gather(&part(job.rank()), LONG).unwrap();
            assert!(all.into_iter().eq((0..size).map(part)));
            for from in 0..size {
                assert_eq!(job.broadcast(from, &[job.rank() as u8], LONG).unwrap(), [from as u8]);
            }
            job.barrier(LONG).unwrap();
        });
    }
}

#[test]
fn messages_match_by_sender_and_tag_and_outlive_their_sender() {
    let mut ranks = job(3);
    let mut sender = ranks.pop().unwrap();
    for (tag, text) in [(7, "first"), (8, "other"), (7, "second")] {
        sender.send(1, tag, text.as_bytes(), LONG).unwrap();
    }
    drop(sender);
    assert_fails(ranks[1].recv(0, 7, SHORT), Status::TimedOut, "waiting for rank 0");
    for (tag, text) in [(8, "other"), (7, "first"), (7, "second")] {
        assert_eq!(ranks[1].recv(2, tag, LONG).unwrap(), text.as_bytes());
    }
    assert_fails(ranks[1].recv(2, 7, LONG), Status::NotConnected, "rank 2 has left");
    assert_fails(ranks[0].send(2, 7, &[], LONG), Status::NotConnected, "rank 2 has left");
    assert_fails(ranks[0].send(3, 7, &[], LONG), Status::InvalidParam, "no rank 3");
}

#[test]
fn a_deadline_names_the_missing_ranks() {
    let config = Config::default();
    let id = UniqueId::create(&config).unwrap();
    let alone = Bootstrap::join(&id, 1, 5, &config, Duration::from_secs(2));
    assert_fails(alone, Status::TimedOut, "waiting for ranks 0, 2-4");

    let mut ranks = job(2);
    let late = ranks[0].barrier(Duration::from_secs(2));
    assert_fails(late, Status::TimedOut, "barrier: timed out waiting for rank 1");
    assert_fails(ranks[0].barrier(LONG), Status::TimedOut, "out of step");
}

#[test]
fn a_rank_that_dies_is_named_at_once() {
    let mut ranks = job(3);
    // Closes its socket with no goodbye, as SIGKILL would.
    let nowhere = OwnedFd::from(File::open("/dev/null").unwrap());
    ranks[1].connection = Connection::new(Channel::new(nowhere.into()), None);
    assert_fails(ranks[0].barrier(LONG), Status::ConnectionReset, "rank 1 has died");
    assert_fails(ranks[2].recv(1, 0, LONG), Status::ConnectionReset, "rank 1 has died");
}

#[test]
fn ranks_that_disagree_are_told_how() {
    let mut ranks = job(2);
    ranks[0].broadcast(0, b"x", LONG).unwrap();
    assert_fails(ranks[1].barrier(LONG), Status::InvalidParam, "rank 0 called broadcast instead");

    let config = Config::default();
    let id = UniqueId::create(&config).unwrap();
    let credentials = id.credentials(&config);
    let first = Member::new(0, 2).unwrap();
    let _seated = join::once(
        &id.targets(&Config::default()).unwrap(),
        first,
        &credentials,
        &config,
        LONG.into(),
    );
    let join = |rank, size| Bootstrap::join(&id, rank, size, &config, LONG);
    assert_fails(join(1, 3), Status::InvalidParam, "counts 3 ranks, but the others count 2");
    assert_fails(join(0, 2), Status::AlreadyExists, "rank 0 has joined already");
}

#[test]
fn only_ranks_with_the_secret_get_in() {
    let with_secret = |secret| Config::default().with("SECRET", secret).unwrap();
    let id = UniqueId::create(&with_secret("right")).unwrap();
    for wrong in ["wrong", ""] {
        let joined = Bootstrap::join(&id, 0, 2, &with_secret(wrong), LONG);
        assert_fails(joined, Status::Rejected, "RUCX_SECRET");
    }
    // Several records of the cipher, and more than a socket holds.
    let part = |rank: usize| rucx_testkit::pattern::bytes(rank as u64, rank * 300_001);
    each(join_all(&id, 2, &with_secret("right")), |mut job| {
        assert_eq!(job.all_gather(&part(job.rank()), LONG).unwrap(), [part(0), part(1)]);
    });
}

#[test]
fn strangers_on_the_port_are_dropped_and_delay_nobody() {
    let id = UniqueId::create(&Config::default()).unwrap();
    let connect = |greeting: &[u8]| {
        let mut stranger = TcpStream::connect(address(&id)).unwrap();
        stranger.set_read_timeout(Some(LONG)).unwrap();
        stranger.write_all(greeting).unwrap();
        stranger
    };
    let half = &Message::encode(Kind::Message, 0, 0, &[])[..8];
    let _silent: Vec<_> = (0..50).flat_map(|_| [connect(b""), connect(half)]).collect();
    let forged = Message::encode(Kind::Message, 0, 0, b"hello");
    for greeting in [b"GET / HTTP/1.1\r\n\r\n", &[0xb1; 64][..], &forged] {
        let end = connect(greeting).read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    assert_eq!(join_all(&id, 3, &Config::default()).len(), 3);
}

#[test]
fn ranks_wait_for_a_late_root_and_can_meet_there_again() {
    sandbox((), |()| {
        let root = ["127.0.0.1:7000".parse().unwrap()];
        let join =
            |rank, deadline| Bootstrap::join_at(&root, rank, 2, &Config::default(), deadline);
        // The error names the address only if the deadline left time to try it.
        until("a join that has tried the address", || {
            let error = join(1, SHORT).unwrap_err();
            let has_tried = error.cause().contains("waiting for rank 0: 127.0.0.1");
            assert_fails(Err::<(), _>(error), Status::TimedOut, "waiting for rank 0");
            has_tried
        });
        each(vec![0, 1], |rank| {
            thread::sleep(SHORT * (1 - rank as u32));
            let mut jobs = [join(rank, LONG).unwrap(), join(rank, LONG).unwrap()];
            assert_eq!(jobs[1].broadcast(1, b"again", LONG).unwrap(), b"again");
        });
    });
}

/// A root in a child that has descriptors for `room` connections.
fn cramped_root(room: usize) -> (Child, UniqueId) {
    let mut child = spawn(room, |mut parent, room| {
        // First, since the root's reserve is of use only if its numbers are under the limit.
        restrict::descriptors(64);
        let id = UniqueId::create(&Config::default()).unwrap();
        let all = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
        let _taken = Vec::from_iter(all.into_iter().skip(room));
        parent.send(&id.to_bytes().to_vec());
        parent.barrier();
    });
    let id = UniqueId::from_bytes(&child.recv::<Vec<u8>>()).unwrap();
    (child, id)
}

#[test]
fn every_rank_hears_that_the_root_is_one_descriptor_short() {
    let (mut root, id) = cramped_root(2);
    // Stopped, it finds all three waiting before any has greeted it.
    root.stop();
    thread::scope(|scope| {
        scope.spawn(|| {
            each(vec![0, 1, 2], |rank| {
                let joined = Bootstrap::join(&id, rank, 3, &Config::default(), LONG);
                assert_fails(joined, Status::ExceedsLimit, "RLIMIT_NOFILE");
            })
        });
        until("three callers", || backlog(address(&id)) == 3);
        root.resume();
    });
    root.barrier();
}

/// The connections to a port of IPv4 that have been made, as the clients' side lists them.
fn backlog(listener: SocketAddr) -> usize {
    let (sockets, port) = (std::fs::read_to_string("/proc/net/tcp").unwrap(), listener.port());
    let rows = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    rows.filter(|row| row[2].ends_with(&format!(":{port:04X}")) && row[3] == "01").count()
}

#[test]
fn silent_strangers_yield_the_last_descriptors_to_ranks() {
    let (mut root, id) = cramped_root(3);
    let _strangers = [(); 3].map(|()| TcpStream::connect(address(&id)).unwrap());
    assert_eq!(join_all(&id, 2, &Config::default()).len(), 2);
    root.barrier();
}

#[test]
fn an_id_leads_across_hosts_and_a_lost_rank_is_named() {
    sandbox((), |()| {
        let config = Config::default().with("FAILURE_TIMEOUT", "2s").unwrap();
        let cables = [["10.77.0.1/24", "10.77.0.2/24"], ["fd00::1/64", "fd00::2/64"]];
        for (addresses, is_killed) in cables.into_iter().zip([true, false]) {
            let [near, far] = Host::pair_at(addresses);
            for host in [&near, &far] {
                host.bridge("docker0", "172.17.0.1/16");
            }
            let id = near.enter(|| UniqueId::create(&config)).unwrap();
            let mut other =
                Process::new().on(&far).spawn(id.to_bytes().to_vec(), |mut parent, id| {
                    let id = UniqueId::from_bytes(&id).unwrap();
                    let mut job = Bootstrap::join(&id, 1, 2, &Config::default(), LONG).unwrap();
                    job.send(0, 5, b"from afar", LONG).unwrap();
                    parent.barrier();
                    parent.barrier();
                });
            let mut job = near.enter(|| Bootstrap::join(&id, 0, 2, &config, LONG)).unwrap();
            other.barrier();
            if is_killed {
                other.kill();
            } else {
                far.set_link("eth0", false);
            }
            assert_eq!(job.recv(1, 5, LONG).unwrap(), b"from afar");
            assert_fails(job.recv(1, 5, LONG), Status::ConnectionReset, "rank 1 has died");
        }
    });
}

#[test]
fn a_rank_that_is_slow_to_read_is_alive() {
    let config = Config::default().with("FAILURE_TIMEOUT", "1s").unwrap();
    let mut ranks = join_all(&UniqueId::create(&config).unwrap(), 2, &config);
    ranks[0].send(1, 0, &vec![7; 16 << 20], LONG).unwrap();
    // Longer than the shortest time in which the kernel can give up.
    thread::sleep(Duration::from_secs(5));
    assert_eq!(ranks[1].recv(0, 0, LONG).unwrap().len(), 16 << 20);
}

/// Rank 0 and the root in a child that sends 16 MiB and exits, and rank 1 here.
fn job_whose_root_leaves(gives_up: bool) -> (Child, Bootstrap) {
    let mut root = spawn(gives_up, |mut parent, gives_up| {
        let id = UniqueId::create(&Config::default()).unwrap();
        parent.send(&id.to_bytes().to_vec());
        let mut job = Bootstrap::join(&id, 0, 2, &Config::default(), LONG).unwrap();
        job.linger = job.linger.and(Some(SHORT));
        parent.barrier();
        job.send(1, 0, &vec![7; 16 << 20], LONG).unwrap();
        if gives_up {
            assert_fails(job.recv(1, 0, SHORT), Status::TimedOut, "rank 1");
        }
        parent.barrier();
    });
    let id = UniqueId::from_bytes(&root.recv::<Vec<u8>>()).unwrap();
    let job = Bootstrap::join(&id, 1, 2, &Config::default(), LONG).unwrap();
    root.barrier();
    root.barrier();
    (root, job)
}

#[test]
fn a_root_that_leaves_waits_for_a_busy_rank_unless_it_has_given_up_on_it() {
    let (root, mut job) = job_whose_root_leaves(false);
    thread::sleep(10 * SHORT);
    assert_eq!(job.recv(0, 0, LONG).unwrap().len(), 16 << 20);
    root.join();

    let (root, mut job) = job_whose_root_leaves(true);
    root.join();
    assert_fails(job.recv(0, 0, LONG), Status::ConnectionReset, "lost the job's root");
}

#[test]
fn damaged_ids_are_refused() {
    let bytes = UniqueId::create(&Config::default()).unwrap().to_bytes();
    assert_fails(UniqueId::from_bytes(&bytes[..100]), Status::InvalidAddr, "100 bytes");
    assert_fails(UniqueId::from_bytes(&[0; 128]), Status::InvalidAddr, "not made by rucx");
}

fn root_location(variables: &str) -> Result<(usize, usize, RootLocation)> {
    let variables: HashMap<_, _> = variables.split(' ').filter_map(|v| v.split_once('=')).collect();
    let config = Config::from_vars(&variables)?;
    let lookup = |name: &str| variables.get(name).map(|value| value.to_string());
    let launch = Launch::from_vars(&config, lookup)?.ok_or(Status::NoElem)?;
    Ok((launch.rank(), launch.size(), launch.root_location(&config)?))
}

#[test]
fn each_launcher_gives_rank_size_and_a_place() {
    let place = |variables: &str| {
        let (rank, size, root_location) = root_location(variables).unwrap();
        assert_eq!((rank, size), (1, 4), "{variables}");
        root_location.targets(&Config::default()).unwrap()[0][0]
    };
    let torch = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=127.0.0.2 MASTER_PORT=29500";
    assert_eq!(
        place(&format!("{torch} TORCHELASTIC_RUN_ID=none PMI_RANK=0 PMI_SIZE=2")).to_string(),
        "127.0.0.2:29501"
    );
    assert_eq!(place(&format!("{torch} RUCX_ROOT=[::1]:7")).to_string(), "[::1]:7");

    let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2) \
                 PMI_RANK=1 PMI_SIZE=4 SLURM_STEP_NODELIST=127.0.[0,2].[3-5,9],other";
    assert!(place(slurm).to_string().starts_with("127.0.0.3:2"));
    assert_ne!(place(slurm), place(&format!("{slurm} SLURM_STEP_ID=1")));

    let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4";
    assert_fails(root_location(open_mpi), Status::InvalidParam, "set RUCX_ROOT");
    for one_host in [
        &format!("{open_mpi} OMPI_COMM_WORLD_LOCAL_SIZE=4"),
        "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=4",
        "RUCX_RANK=1 RUCX_SIZE=4 RUCX_JOB=x RANK=0 WORLD_SIZE=9",
    ] {
        assert!(matches!(place(one_host), DialTarget::Unix(_)), "{one_host}");
    }
    let hydra = "PMI_RANK=1 PMI_SIZE=4 RUCX_ROOT=127.0.0.2";
    assert_ne!(place(&format!("{hydra} PBS_JOBID=1")), place(&format!("{hydra} PBS_JOBID=2")));
    assert_eq!(place(hydra), place(&format!("{hydra} RANK=0 WORLD_SIZE=2")));
    assert_eq!(place(torch), place(&format!("{torch} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1")));
    assert_eq!(place(&format!("{torch} UCX_TCP_PORT_RANGE=7-7")).to_string(), "127.0.0.2:7");
    assert_eq!(place(hydra), place("PMI_ID=1 PMI_PORT=a:1 PMI_SIZE=4 RUCX_ROOT=127.0.0.2"));
    assert_fails(root_location("PMI_ID=1 PMI_PORT=a:1"), Status::InvalidParam, "-genv PMI_SIZE");
    let spawned = format!("{torch} LOCAL_RANK=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2");
    assert_eq!(place(torch), place(&spawned));
    assert_fails(root_location("RANK=one WORLD_SIZE=2"), Status::InvalidParam, "RANK=\"one\"");
    assert_fails(root_location("RANK=2 WORLD_SIZE=2"), Status::InvalidParam, "no rank 2");
    assert_eq!(
        root_location("SLURM_PROCID=0 SLURM_NTASKS=4").unwrap_err().status(),
        Status::NoElem
    );
}
