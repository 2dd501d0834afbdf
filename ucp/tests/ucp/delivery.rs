//! What has succeeded arrives, though the receiver is busy and the sender leaves.

use std::time::{Duration, Instant};

use rucx_testkit::{Child, Host, Process, patience, pattern, sandbox, until};
use rucx_ucp::*;

use crate::harness::*;

const LEN: usize = 4096;
/// Within a new peer's credit, and far more than the receiver's kernel takes in these tests.
const COUNT: u64 = 50;

crate::on_every_transport!(connections: posted_sends_leave_with_no_further_call);

fn posted_sends_leave_with_no_further_call(case: &str) {
    let pair = Pair::connected(case);
    for _ in 0..3 {
        pair.settle();
        let sends =
            [0, 1, 2, 3, 4, 5].map(|tag| pair.to_b.send(tag, pattern::bytes(tag, 100)).start());
        for tag in 0..6 {
            let (result, bytes) = pair.b.recv(tag, vec![0_u8; 100]).start().wait(patience());
            result.unwrap();
            pattern::check(&bytes, tag);
        }
        sends.into_iter().for_each(|send| _ = pair.ok(send));
    }
}

/// Cables a host to this one, where the kernel then takes in only a few messages.
fn far_host() -> Host {
    let hosts = [Host::current(), Host::new()];
    hosts[0].cable("wire", &hosts[1], "wire");
    hosts[0].assign("wire", "10.77.0.1/24");
    hosts[1].assign("wire", "10.77.0.2/24");
    let set = |name: &str, sizes| std::fs::write(format!("/proc/sys/net/ipv4/{name}"), sizes);
    set("tcp_rmem", "4096 16384 16384").unwrap();
    hosts[1].enter(|| set("tcp_wmem", "4096 4194304 4194304")).unwrap();
    let [_, far] = hosts;
    far
}

/// A drop waits for the delivery, but leaves it to the background once it has stalled for 200 ms.
fn drop_and_outlast_a_stall(endpoint: Endpoint, worker: Worker) {
    let start = Instant::now();
    drop((endpoint, worker));
    if start.elapsed() >= Duration::from_millis(200) {
        until("the send queues to empty", || {
            let sockets = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
            let mut queues = sockets.lines().skip(1).flat_map(|row| row.split_whitespace().nth(4));
            queues.all(|lengths| lengths.starts_with("00000000:"))
        });
    }
}

/// A process that, once told to, completes its sends and then leaves as `ending` says.
fn sender(case: &str, ending: &str, process: &Process) -> (Endpoint, Child) {
    let (endpoint, mut child) = connect_sender(case, ending, process);
    child.barrier();
    child.barrier();
    (endpoint, child)
}

/// As [`sender`], which is connected, and waits at a barrier before its sends and at one after them.
fn connect_sender(case: &str, ending: &str, process: &Process) -> (Endpoint, Child) {
    let argument = (case.to_owned(), ending.to_owned());
    let mut child = process.spawn(argument, |mut parent, (case, ending)| {
        let worker = context(&case, 1).worker().unwrap();
        let address: String = parent.exchange(&worker.address().to_string());
        let endpoint = worker.connect(&address.parse().unwrap()).unwrap();
        endpoint.connected().wait(patience()).unwrap();
        parent.barrier();
        parent.barrier();
        for seed in 0..COUNT {
            endpoint.send(1, pattern::bytes(seed, LEN)).wait(patience()).unwrap();
        }
        parent.barrier();
        match ending.as_str() {
            "flush" => endpoint.flush().wait(patience()).unwrap(),
            "flush the worker" => worker.flush().wait(patience()).unwrap(),
            "close" => endpoint.close().wait(patience()).unwrap(),
            "abort" => {
                endpoint.abort();
                return drop_and_outlast_a_stall(endpoint, worker);
            }
            "drop" => return drop_and_outlast_a_stall(endpoint, worker),
            "drop the worker alone" => {
                std::mem::forget(worker.context().clone());
                return drop_and_outlast_a_stall(endpoint, worker);
            }
            "exit" => std::process::exit(0),
            "drop and exit" => {
                drop((endpoint, worker));
                std::process::exit(0)
            }
            "wait" => parent.barrier(),
            other => unreachable!("{other}"),
        }
        // The process then ends with no destructor and no exit handler, like one that is killed.
        std::mem::forget((worker, endpoint));
    });
    let worker = context(case, 0).worker().unwrap();
    let address: String = child.exchange(&worker.address().to_string());
    let endpoint = worker.connect(&address.parse().unwrap()).unwrap();
    endpoint.connected().wait(patience()).unwrap();
    child.barrier();
    (endpoint, child)
}

#[test]
fn a_busy_receiver_gets_everything_however_the_sender_leaves() {
    sandbox((), |()| {
        let host = far_host();
        for ending in
            ["flush", "flush the worker", "close", "exit", "drop", "drop the worker alone", "abort"]
        {
            let (endpoint, child) = sender("tcp", ending, &Process::new().on(&host));
            child.join();
            // Nothing that the sender's kernel still held could arrive now.
            host.set_link("wire", false);
            for seed in 0..COUNT {
                let (result, bytes) = endpoint.recv(1, vec![0_u8; LEN]).start().wait(patience());
                result.unwrap_or_else(|error| panic!("message {seed} after {ending}: {error}"));
                pattern::check(&bytes, seed);
            }
            host.set_link("wire", true);
            until("the carrier", || host.ip("link show wire").contains("state UP"));
        }
    });
}

#[test]
fn a_small_send_on_rc_completes_within_the_call() {
    rucx_testkit::require_rdma!();
    let pair = Pair::connected("rc");
    for len in [0, 8, 4096] {
        assert!(pair.to_b.send(1, vec![7_u8; len]).start().is_done());
        assert_eq!(pair.ok(pair.b.recv(1, vec![0_u8; len]).start()).1, vec![7; len]);
    }
}

/// The queue of the guest's second adapter. It is swapped only while nothing is sent, since
/// Soft-RoCE fails a queue pair that sends at that moment.
struct LossyQueue;

impl LossyQueue {
    fn new() -> Self {
        assert!(Self::tc("replace dev veth1 root netem loss 0%"));
        Self
    }

    fn lose(&self, percent: u8) {
        assert!(Self::tc(&format!("change dev veth1 root netem loss {percent}%")));
    }

    fn tc(rule: &str) -> bool {
        let tc = std::process::Command::new("tc").arg("qdisc").args(rule.split(' ')).status();
        tc.is_ok_and(|status| status.success())
    }
}

impl Drop for LossyQueue {
    fn drop(&mut self) {
        Self::tc("del dev veth1 root");
    }
}

#[test]
fn completed_sends_on_rc_outlast_an_outage_however_the_sender_leaves() {
    rucx_testkit::require_rdma!();
    if std::env::var_os("SOFTROCE_GUEST").is_none() {
        rucx_testkit::skip!(
            rucx_testkit::rdma::NO_DEVICE.to_owned() + " on a cable that can be cut",
            "`cargo xtask vm` has one"
        );
    }
    let queue = LossyQueue::new();
    for ending in ["flush", "close", "exit", "drop and exit"] {
        // The tries are two seconds apart, and outlast a slow `tc` on a loaded machine.
        let (endpoint, mut child) =
            connect_sender("rc FAILURE_TIMEOUT=12s", ending, &Process::new());
        queue.lose(100);
        child.barrier();
        child.barrier();
        std::thread::sleep(Duration::from_millis(400));
        queue.lose(0);
        child.join();
        for seed in 0..COUNT {
            let (result, bytes) = endpoint.recv(1, vec![0_u8; LEN]).start().wait(patience());
            result.unwrap_or_else(|error| panic!("message {seed} after {ending}: {error}"));
            pattern::check(&bytes, seed);
        }
    }
}

#[test]
fn a_killed_senders_lost_messages_are_an_error_and_never_a_clean_end() {
    sandbox((), |()| {
        let host = far_host();
        let (endpoint, mut child) =
            sender("tcp FAILURE_TIMEOUT=2s", "wait", &Process::new().on(&host));
        child.barrier();
        host.set_link("wire", false);
        child.kill();
        let receive = |_| endpoint.recv(1, &mut [0_u8; LEN]).wait(patience()).err();
        let error = (0..=COUNT).find_map(receive).unwrap();
        assert!(error.status().is_peer_failure() && error.status() != Status::NotConnected);
    });
}

#[test]
fn a_close_or_flush_fails_if_the_network_has_lost_a_completed_send() {
    rucx_testkit::require_nft!();
    sandbox((), |()| {
        let host = far_host();
        let start = || Far::start("tcp FAILURE_TIMEOUT=2s", &Process::new().on(&host));
        let [flushes, closes, closes_late] = [(); 3].map(|()| start());
        host.silence();
        for far in [&flushes, &closes, &closes_late] {
            far.endpoint.send(1, b"lost").wait(patience()).unwrap();
        }
        let (flush, close) = (flushes.endpoint.flush().start(), closes.endpoint.close().start());
        let outcomes = [flush.wait(patience()), close.wait(patience())];
        let _ = closes_late.endpoint.disconnected().wait(patience());
        let close = closes_late.endpoint.close().wait(Duration::ZERO);
        for outcome in outcomes.into_iter().chain([close]) {
            assert!(matches!(status(outcome), Status::EndpointTimeout | Status::ConnectionReset));
        }
    });
}
