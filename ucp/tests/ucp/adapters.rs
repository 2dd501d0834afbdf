//! Hosts with several adapters, some of which lead nowhere.

use std::process::Command;

use rucx_testkit::{Log, Usage, patience, rdma, require_rdma, skip, spawn, until};
use rucx_ucp::{Config, Context, Endpoint, Status, Worker};

use crate::harness::drive;

macro_rules! require_guest {
    () => {{
        require_rdma!();
        if std::env::var_os("SOFTROCE_GUEST").is_none() {
            skip!(
                rdma::NO_DEVICE.to_owned() + " whose cables a test may change",
                "`cargo xtask vm` has one"
            );
        }
    }};
}

fn run(command: &str) {
    let mut words = command.split(' ');
    let status = Command::new(words.next().unwrap()).args(words).status().unwrap();
    assert!(status.success(), "{command}");
}

/// Further Soft-RoCE devices, `rxr0` and so on, until this is dropped. Each is a network of its own,
/// on which workers of this host reach each other.
struct Adapters(usize);

impl Adapters {
    fn new(count: usize) -> Self {
        let mut made = Self(0);
        for index in 0..count {
            run(&format!("ip link add rail{index} mtu 9000 type veth peer liar{index} mtu 9000"));
            made.0 += 1;
            run(&format!("ip address add 10.79.{index}.1/24 dev rail{index}"));
            run(&format!("ip link set liar{index} up"));
            run(&format!("ip link set rail{index} up"));
            run(&format!("rdma link add rxr{index} type rxe netdev rail{index}"));
            until("the port", || {
                let gid = format!("/sys/class/infiniband/rxr{index}/ports/1/gids/1");
                std::fs::read_to_string(gid).is_ok_and(|gid| gid.contains("ffff"))
            });
        }
        made
    }

    fn names(&self) -> String {
        Vec::from_iter((0..self.0).map(|index| format!("rxr{index}"))).join(",")
    }
}

impl Drop for Adapters {
    fn drop(&mut self) {
        for index in 0..self.0 {
            run(&format!("rdma link delete rxr{index}"));
            run(&format!("ip link delete rail{index}"));
        }
    }
}

/// Loses every packet that leaves by one end of the guest's cable, until this is dropped.
struct Blackhole(&'static str);

impl Blackhole {
    fn new(end: &'static str) -> Self {
        run(&format!("tc qdisc replace dev {end} root netem loss 100%"));
        Self(end)
    }
}

impl Drop for Blackhole {
    fn drop(&mut self) {
        run(&format!("tc qdisc del dev {} root", self.0));
    }
}

fn worker(transports: &str, devices: &str) -> Worker {
    let config = Config::default().with("TLS", transports).unwrap();
    Context::new(config.with("NET_DEVICES", devices).unwrap()).unwrap().worker().unwrap()
}

/// Connects, and has a message arrive.
fn talk(from: &Worker, to: &Worker) -> Endpoint {
    let endpoint = from.connect(&to.address()).unwrap();
    let (send, receive) = (endpoint.send(1, b"hello").start(), to.recv(1, vec![0_u8; 5]).start());
    drive(&[from, to], || send.is_done() && receive.is_done());
    send.wait(patience()).0.unwrap();
    assert_eq!(receive.wait(patience()).1, b"hello");
    endpoint
}

fn main_path(endpoint: &Endpoint) -> String {
    endpoint.info().unwrap().paths[0].resource.to_string()
}

#[test]
fn a_fabric_that_drops_packets_gives_way_to_tcp_with_one_warning() {
    require_guest!();
    // Either direction alone is enough.
    for (transports, end) in [("rc,ud,tcp", "veth0"), ("ud,tcp", "veth1")] {
        let _blackhole = Blackhole::new(end);
        let child = spawn(transports.to_owned(), |_, transports| {
            let log = Log::install();
            let (near, far) = (worker(&transports, "rxe0,lo"), worker(&transports, "rxe1,lo"));
            for _ in 0..3 {
                assert!(main_path(&talk(&near, &far)).starts_with("tcp"));
            }
            let warnings = Vec::from_iter(log.take_events().into_iter().filter(|it| it.is_warning));
            let [warning] = &warnings[..] else { panic!("{warnings:?}") };
            assert!(format!("{warning:?}").contains("no RDMA packet"), "{warning:?}");
            until("the unused queues to go", || Usage::pinned_bytes() < 64 << 10);
        });
        child.join_long();
    }
}

#[test]
fn a_failed_pair_of_ports_is_remembered_and_another_takes_over() {
    require_guest!();
    let blackhole = Blackhole::new("veth0");
    let (near, far) = (worker("rc", "rxe0"), worker("rc", "rxe1"));
    let failure = || {
        let endpoint = near.connect(&far.address()).unwrap();
        endpoint.connected().wait(patience()).unwrap_err()
    };
    let error = failure();
    assert!(error.status() == Status::Unreachable && error.cause().contains("fabric"), "{error}");
    // Within one device, packets take no cable.
    assert_eq!(main_path(&talk(&worker("rc", "rxe0,rxe1"), &far)), "rc/rxe1:1");

    drop(blackhole);
    assert!(failure().cause().contains("fabric"));
    talk(&worker("rc", "rxe0"), &far);
}

#[test]
fn an_idle_worker_locks_nothing_and_a_busy_one_only_on_its_adapter() {
    require_guest!();
    let adapters = Adapters::new(8);
    let child = spawn(adapters.names(), |_, names| {
        let (near, far) = (worker("rc,ud", &names), worker("rc,ud", &names));
        assert_eq!(near.context().resources().len(), 16);
        near.progress();
        assert_eq!(Usage::pinned_bytes(), 0);
        let _endpoint = talk(&near, &far);
        assert!((1 << 20..5 << 20).contains(&Usage::pinned_bytes()), "{}", Usage::pinned_bytes());
    });
    child.join_long();
}
