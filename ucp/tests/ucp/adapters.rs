//! Hosts with several adapters, some of which lead nowhere.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::Duration;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use rucx_testkit::{
    Log, TempDir, Usage, heavy, patience, pattern, rdma, require_rdma, skip, spawn, until,
};
use rucx_ucp::{Access, AtomicOp, Config, Context, Endpoint, Status, Worker};

use crate::harness::{Pair, contents, drive};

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
fn a_receive_that_times_out_during_an_outage_keeps_its_message() {
    require_guest!();
    let (pair, len) = (Pair::connected("rc FAILURE_TIMEOUT=8s"), 300 << 10);
    let send = pair.to_b.send(1, pattern::bytes(1, len)).start();
    pair.get(pair.b.probe(1));
    let (outage, mut buffer) = (Blackhole::new("veth1"), vec![0_u8; len]);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            std::thread::sleep(Duration::from_secs(1));
            drop(outage);
        });
        pair.until(|| match pair.b.recv(1, &mut buffer).wait(Duration::ZERO) {
            Err(error) if error.status() == Status::TimedOut => false,
            received => received.unwrap().len == len,
        });
    });
    pattern::check(&buffer, 1);
    pair.ok(send);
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

/// Has this process see adapter n as near to the CPUs in `cpus[n]`. It must have one thread.
fn make_up_topology(cpus: &[&str]) -> TempDir {
    const CLASS: &str = "/sys/class/infiniband";
    let class = TempDir::new();
    for (index, list) in cpus.iter().enumerate() {
        let (name, folder) = (format!("rxr{index}"), class.path().join(format!("rxr{index}")));
        fs::create_dir_all(folder.join("device")).unwrap();
        fs::write(folder.join("device/local_cpulist"), list).unwrap();
        let real = fs::read_dir(fs::canonicalize(format!("{CLASS}/{name}")).unwrap()).unwrap();
        for entry in real.flatten().filter(|entry| entry.file_name() != "device") {
            symlink(entry.path(), folder.join(entry.file_name())).unwrap();
        }
    }
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount(Some(class.path()), CLASS, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    class
}

/// Each of four adapters' percentage of the packets that `transfer` sends.
fn shares(transfer: impl FnOnce()) -> [u64; 4] {
    let sent = || {
        // The kernel answers with the same counts for 10 ms.
        std::thread::sleep(Duration::from_millis(30));
        [0, 1, 2, 3].map(|index| {
            let file = format!("/sys/class/infiniband/rxr{index}/ports/1/hw_counters/sent_pkts");
            fs::read_to_string(file).unwrap().trim().parse::<u64>().unwrap()
        })
    };
    let before = sent();
    transfer();
    let after = sent();
    let packets: [u64; 4] = std::array::from_fn(|index| after[index] - before[index]);
    packets.map(|count| 100 * count / packets.iter().sum::<u64>())
}

/// Has a first large transfer dial the other rails, and waits until both sides have four.
fn connect_rails(near: &Worker, far: &Worker) -> Endpoint {
    let (endpoint, back) = (talk(near, far), far.connect(&near.address()).unwrap());
    let region = far.context().expose(vec![0_u8; 1 << 20], Access::ALL).unwrap();
    endpoint.put(&vec![0_u8; 1 << 20], &region.key(), 0).acknowledged().wait(patience()).unwrap();
    drive(&[near, far], || [&endpoint, &back].iter().all(|it| it.info().unwrap().paths.len() == 4));
    endpoint
}

#[test]
fn heavy_four_rails_share_reads_writes_and_rendezvous() {
    require_guest!();
    let (adapters, len) = (Adapters::new(4), heavy(64 << 20, 2 << 20));
    let (near, far) = (worker("rc", &adapters.names()), worker("rc", &adapters.names()));
    let endpoint = connect_rails(&near, &far);
    let region = far.context().expose(vec![0_u8; len], Access::ALL).unwrap();
    let flag = far.context().expose(vec![0_u8; 8], Access::ALL).unwrap();
    let (key, flag_key) = (region.key(), flag.key());
    let (first, second) = (pattern::bytes(1, len), pattern::bytes(2, len));
    let assert_even = |what: &str, shares: [u64; 4]| {
        println!("{what} of {len} bytes: {shares:?}%");
        assert!(shares.iter().all(|share| (20..30).contains(share)), "{what}: {shares:?}");
    };
    assert_even(
        "put",
        shares(|| {
            endpoint.put(&first, &key, 0).wait(patience()).unwrap();
            endpoint.flush().wait(patience()).unwrap();
            assert!(contents(&region) == first);
        }),
    );
    assert_even(
        "signalled put",
        shares(|| {
            let put = endpoint
                .put(second.clone(), &key, 0)
                .signal(AtomicOp::Add(1), &flag_key, 0)
                .start();
            drive(&[&near, &far], || contents(&flag)[0] == 1);
            assert!(contents(&region) == second);
            // The signal is emulated, so the target's worker confirms it.
            let flush = endpoint.flush().start();
            drive(&[&near, &far], || flush.is_done());
            put.wait(patience()).0.unwrap();
        }),
    );
    assert_even(
        "get",
        shares(|| {
            let mut copy = vec![0_u8; len];
            endpoint.get(&mut copy, &key, 0).wait(patience()).unwrap();
            assert!(copy == second);
        }),
    );
    assert_even(
        "rendezvous",
        shares(|| {
            let (send, receive) =
                (endpoint.send(2, first.clone()).start(), far.recv(2, vec![0_u8; len]).start());
            drive(&[&near, &far], || send.is_done() && receive.is_done());
            assert!(receive.wait(patience()).1 == first);
        }),
    );

    // The short put takes the main connection, and the end of the long one another.
    let long = endpoint.put(first, &key, 0).start();
    endpoint.fence().unwrap();
    endpoint.put(&[7_u8; 8], &key, len as u64 - 8).wait(patience()).unwrap();
    endpoint.flush().wait(patience()).unwrap();
    assert!(long.is_done() && contents(&region)[len - 8..] == [7; 8]);
}

#[test]
fn workers_share_the_adapters_near_their_cpus() {
    require_guest!();
    let adapters = Adapters::new(4);
    let child = spawn(adapters.names(), |_, names| {
        let _topology = make_up_topology(&["1", "0", "1", "0"]);
        rucx_ucs::cpus::pin(&[0]).unwrap();
        let workers = [(); 2].map(|()| worker("rc", &names));
        // Connected to itself, a worker has no peer's preference to weigh.
        let used = workers.each_ref().map(|it| {
            let options = rucx_ucp::ConnectOptions::new().no_loopback(true);
            main_path(&it.connect_with(&it.address(), &options).unwrap())
        });
        assert_eq!(BTreeSet::from(used), ["rc/rxr1:1", "rc/rxr3:1"].map(String::from).into());

        let [near, far] = &workers;
        let endpoint = connect_rails(near, far);
        let region = far.context().expose(vec![0_u8; 1 << 20], Access::ALL).unwrap();
        let put = || {
            let (bytes, key) = (vec![1_u8; 1 << 20], region.key());
            endpoint.put(&bytes, &key, 0).acknowledged().wait(patience()).unwrap();
        };
        assert!(matches!(shares(put), [0, 45..=55, 0, 45..=55]));
    });
    child.join_long();
}
