//! The kit's checks can fail, and its isolation is real.

use std::hint::black_box;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::memfd::{MFdFlags, memfd_create};
use rucx_testkit::*;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Keeps an expected panic out of the log.
fn fail_quietly() {
    std::panic::resume_unwind(Box::new(()));
}

#[test]
fn a_child_is_another_process_and_talks_both_ways() {
    let mut child = Process::new().env("GREETING", "hello").spawn(7, |mut parent, number: u8| {
        parent.send(&(std::process::id(), number, std::env::var("GREETING").unwrap()));
        pattern::check(&parent.recv::<Vec<u8>>(), 1);
        parent.barrier();
    });
    assert_eq!(child.recv::<(u32, u8, String)>(), (child.pid(), 7, "hello".to_owned()));
    child.send(&pattern::bytes(1, 1000));
    child.barrier_while(|| ());
    child.join();
}

#[test]
#[should_panic(expected = "the child failed")]
fn a_panic_in_a_child_fails_the_test() {
    spawn((), |_, ()| fail_quietly()).join();
}

#[test]
fn a_stopped_child_answers_only_once_resumed() {
    let mut child = spawn((), |mut parent, ()| {
        let number: u8 = parent.recv();
        parent.send(&number);
        thread::park();
    });
    child.stop();
    child.send(&5);
    thread::sleep(Duration::from_millis(50));
    assert!(!child.is_ready());
    child.resume();
    assert_eq!(child.recv::<u8>(), 5);
    child.kill();
    assert_eq!(child.try_wait(), Some(Exit::Signal(libc::SIGKILL)));
}

#[test]
fn grandchildren_die_with_their_parent() {
    let mut child = spawn((), |mut parent, ()| {
        let mut grandchild = spawn((), |mut parent, ()| {
            parent.barrier();
            thread::park();
        });
        grandchild.barrier();
        parent.send(&grandchild.pid());
        thread::park();
    });
    let status = format!("/proc/{}/status", child.recv::<u32>());
    child.kill();
    until("the grandchild to die", || {
        fs::read_to_string(&status).map_or(true, |status| status.contains("(zombie)"))
    });
}

#[test]
fn a_group_gathers_by_rank() {
    group(3, 10, |mut member, base: usize| {
        assert_eq!(member.all_gather(&(base + member.rank)), [10, 11, 12]);
        member.barrier_while(|| ());
    });
}

#[test]
#[should_panic(expected = "rank 1 failed")]
fn one_failed_rank_fails_the_group() {
    group(2, (), |member, ()| if member.rank == 1 { fail_quietly() } else { thread::park() });
}

#[test]
fn a_container_is_process_one_and_mounts_stay_inside() {
    sandbox((), |()| {
        mount_tmpfs("/dev/shm", 4096);
        let error = fs::write("/dev/shm/too-large", [0; 8192]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        let mut child = Process::new().private_pids().spawn((), |mut parent, ()| {
            parent.send(&(std::process::id(), fs::read_link("/proc/self").unwrap()));
            thread::park();
        });
        assert_eq!(child.recv::<(u32, String)>(), (1, "1".to_owned()));
        child.kill();
    });
    assert!(fs::metadata("/dev/shm/too-large").is_err());
}

#[test]
fn hosts_talk_until_one_is_silenced() {
    rucx_testkit::require_nft!();
    sandbox((), |()| {
        let mut switch = Switch::new();
        let switched = [switch.add_host(), switch.add_host()];
        let cabled = Host::pair_at(["fd00::1/64", "fd00::2/64"]);
        cabled[0].bridge("docker0", "172.17.0.1/16");
        for ([near, far], address) in [(switched, "10.77.0.2:7000"), (cabled, "[fd00::2]:7000")] {
            let mut server = Process::new().on(&far).spawn(address.to_owned(), |mut parent, at| {
                assert!(fs::exists("/sys/class/net/eth0").unwrap());
                let listener = TcpListener::bind::<String>(at).unwrap();
                parent.barrier();
                listener.accept().unwrap().0.write_all(b"hello").unwrap();
                thread::park();
            });
            server.barrier();
            let dial =
                |limit| near.enter(|| TcpStream::connect_timeout(&address.parse().unwrap(), limit));
            far.silence();
            assert_eq!(dial(Duration::from_millis(200)).unwrap_err().kind(), ErrorKind::TimedOut);
            far.unsilence();
            // A neighbour look-up that began in the silence may be about to fail.
            near.ip("neighbour flush all");
            let mut greeting = String::new();
            dial(patience()).unwrap().read_to_string(&mut greeting).unwrap();
            assert_eq!(greeting, "hello");
        }
    });
}

#[test]
fn restrictions_bite() {
    spawn((), |_, ()| {
        restrict::one_cpu();
        assert_eq!(thread::available_parallelism().unwrap().get(), 1);
        restrict::locked_memory(4096);
        assert!(nix::sys::mman::mlockall(nix::sys::mman::MlockAllFlags::MCL_CURRENT).is_err());
        restrict::refuse(&[libc::SYS_memfd_create], Errno::EPERM);
        assert_eq!(memfd_create("refused", MFdFlags::empty()).unwrap_err(), Errno::EPERM);
        let before = Usage::now().descriptors;
        restrict::descriptors(32);
        let mut files: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
        assert!(files.len() < 32);
        files.truncate(3);
        assert_eq!(Usage::now().descriptors, before + 3);
    })
    .join();
}

#[test]
fn costs_are_counted_exactly() {
    spawn((), |_, ()| {
        assert_eq!(system_calls(|| ()), []);
        assert_eq!(system_calls(thread::yield_now), [libc::SYS_sched_yield]);
        assert_eq!(allocations(|| ()), 0);
        let before = heap_bytes();
        let mut kept = Vec::new();
        assert_eq!(allocations(|| kept = black_box(vec![0_u8; 1 << 20])), 1);
        assert!(heap_bytes() >= before + kept.len());
    })
    .join();
}

#[test]
fn any_part_of_a_pattern_agrees_with_the_whole() {
    let whole = pattern::bytes(3, 3000);
    for_seeds(200, |rng| {
        let start = rng.usize(..whole.len());
        pattern::check_at(&whole[start..rng.usize(start..=whole.len())], 3, start);
    });
}

#[test]
#[should_panic(expected = "byte 1500 of 2000")]
fn a_wrong_byte_is_named() {
    let mut bytes = pattern::bytes(3, 2000);
    bytes[1500] ^= 1;
    pattern::check(&bytes, 3);
}

#[test]
fn children_run_where_the_rdma_ports_are() {
    let ports = require_rdma!().map(str::to_owned);
    spawn(ports, |_, ports| assert_eq!(rdma::ports().unwrap(), ports)).join();
}
