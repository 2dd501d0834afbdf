//! Networks inside a [`sandbox`](crate::sandbox): network namespaces, veth pairs, bridges.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::process::Command;
use std::sync::Arc;
use std::{panic, thread};

use nix::sched::{CloneFlags, setns, unshare};

use crate::entry::assert_in_sandbox;
use crate::skip::find_program;

/// Skips the test unless [`Host::silence`] can work.
#[macro_export]
macro_rules! require_nft {
    () => {
        if !$crate::has_program("nft") {
            $crate::skip!("there is no `nft`", "install nftables");
        }
    };
}

/// A network namespace. [`Process::on`](crate::Process::on) starts a child there.
#[derive(Clone, Debug)]
pub struct Host {
    namespace: Arc<File>,
}

impl Host {
    /// A host with nothing but loopback.
    #[track_caller]
    #[allow(clippy::new_without_default, reason = "it makes a namespace")]
    pub fn new() -> Self {
        assert_in_sandbox();
        let host = on_another_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace");
            Self::current()
        });
        host.ip("link set lo up");
        host
    }

    /// Two hosts joined by a cable, `eth0` on both: 10.77.0.1/24 and 10.77.0.2/24.
    #[track_caller]
    pub fn pair() -> [Self; 2] {
        Self::pair_at(["10.77.0.1/24", "10.77.0.2/24"])
    }

    /// Two hosts joined by a cable, `eth0` on both, with these IPv4 or IPv6 addresses.
    #[track_caller]
    pub fn pair_at(addresses: [&str; 2]) -> [Self; 2] {
        let hosts = [Self::new(), Self::new()];
        hosts[0].cable("eth0", &hosts[1], "eth0");
        hosts.iter().zip(addresses).for_each(|(host, address)| host.assign("eth0", address));
        hosts
    }

    /// The sandbox's own network.
    #[track_caller]
    pub fn current() -> Self {
        assert_in_sandbox();
        Self { namespace: File::open("/proc/thread-self/ns/net").expect("/proc").into() }
    }

    /// Joins a new `device` here to a new `other_device` on `other`, and brings both up.
    pub fn cable(&self, device: &str, other: &Self, other_device: &str) {
        let there = format!("/proc/{}/fd/{}", std::process::id(), other.namespace.as_raw_fd());
        self.ip(&format!("link add {device} type veth peer name {other_device} netns {there}"));
        self.set_link(device, true);
        other.set_link(other_device, true);
        for (host, device) in [(self, device), (other, other_device)] {
            let show = format!("link show {device}");
            crate::until("the link to come up", || host.ip(&show).contains("state UP"));
        }
    }

    /// Adds a bridge that leads nowhere, as a container engine does.
    pub fn bridge(&self, device: &str, address: &str) {
        self.ip(&format!("link add {device} type bridge"));
        // A bridge without a port has no carrier.
        let port = format!("{device}p");
        self.cable(&port, self, &format!("{device}q"));
        self.ip(&format!("link set {port} master {device}"));
        self.set_link(device, true);
        self.assign(device, address);
    }

    /// Gives `device` an address such as `10.77.0.1/24` or `fd00::1/64`, usable at once.
    pub fn assign(&self, device: &str, address: &str) {
        let no_probe = if address.contains(':') { "nodad" } else { "" };
        self.ip(&format!("address add {address} dev {device} {no_probe}"));
    }

    /// Brings `device` up or down. The other end of its cable notices.
    pub fn set_link(&self, device: &str, up: bool) {
        self.ip(&format!("link set {device} {}", if up { "up" } else { "down" }));
    }

    /// Drops every packet that arrives from outside, so that the host falls silent.
    ///
    /// Start the test with [`require_nft!`](crate::require_nft).
    pub fn silence(&self) {
        self.drop_input("");
    }

    /// Undoes [`silence`](Self::silence).
    pub fn unsilence(&self) {
        self.run("nft", "delete table inet silence");
    }

    /// Drops `percent` in a hundred of the packets that arrive from outside, until
    /// [`unsilence`](Self::unsilence).
    pub fn lose(&self, percent: u8) {
        self.drop_input(&format!("numgen random mod 100 < {percent}"));
    }

    /// Drops the packets from outside that match a condition of `nft`'s, until
    /// [`unsilence`](Self::unsilence).
    pub fn drop_input(&self, condition: &str) {
        let table = "add table inet silence ; add chain inet silence input \
                     { type filter hook input priority 0 ; }";
        self.run(
            "nft",
            &format!("{table} ; add rule inet silence input iif != lo {condition} drop"),
        );
    }

    /// The bytes that `device` has sent and received.
    pub fn bytes_carried(&self, device: &str) -> u64 {
        let table =
            self.enter(|| std::fs::read_to_string("/proc/thread-self/net/dev")).expect("/proc");
        let row = table.lines().find_map(|row| row.trim().strip_prefix(device)?.strip_prefix(':'));
        let counts = row.expect("the device exists").split_whitespace().step_by(8);
        counts.map(|count| count.parse::<u64>().expect("a count")).sum()
    }

    /// The TCP ports on which something listens here.
    pub fn listening_ports(&self) -> Vec<u16> {
        const LISTENING: &str = "0A";
        let read = |table| std::fs::read_to_string(format!("/proc/thread-self/net/{table}"));
        let tables =
            self.enter(|| ["tcp", "tcp6"].map(|table| read(table).unwrap_or_default()).concat());
        let port = |row: &str| match Vec::from_iter(row.split_whitespace())[..] {
            [_, local, _, LISTENING, ..] => u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok(),
            _ => None,
        };
        tables.lines().filter_map(port).collect()
    }

    /// Runs `ip` here, and returns what it printed.
    #[track_caller]
    pub fn ip(&self, arguments: &str) -> String {
        self.run("ip", arguments)
    }

    /// Runs a program here, with `arguments` split at spaces, and returns what it printed.
    #[track_caller]
    pub fn run(&self, program: &str, arguments: &str) -> String {
        let path = find_program(program).unwrap_or_else(|| panic!("there is no `{program}`"));
        let output = self.enter(|| Command::new(path).args(arguments.split_whitespace()).output());
        let output = output.expect("the program starts");
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "`{program} {arguments}` failed: {complaint}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Calls `action` on a thread that is on this host. Sockets that it makes stay here.
    pub fn enter<T: Send>(&self, action: impl FnOnce() -> T + Send) -> T {
        on_another_thread(|| {
            setns(self, CloneFlags::CLONE_NEWNET).expect("our own namespace can be entered");
            action()
        })
    }
}

impl AsFd for Host {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}

fn on_another_thread<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(action).join().unwrap_or_else(|e| panic::resume_unwind(e)))
}

/// A bridge that joins any number of hosts.
#[derive(Debug)]
pub struct Switch {
    chassis: Host,
    ports: u8,
}

impl Switch {
    /// A switch with nothing plugged in.
    #[track_caller]
    #[allow(clippy::new_without_default, reason = "it makes a namespace")]
    pub fn new() -> Self {
        let chassis = Host::new();
        chassis.ip("link add switch up type bridge");
        Self { chassis, ports: 0 }
    }

    /// Plugs in a new host by its `eth0`. The n-th, counting from 1, is 10.77.0.n/24.
    pub fn add_host(&mut self) -> Host {
        self.ports += 1;
        let (host, port) = (Host::new(), format!("port{}", self.ports));
        host.cable("eth0", &self.chassis, &port);
        self.chassis.ip(&format!("link set {port} master switch"));
        host.assign("eth0", &format!("10.77.0.{}/24", self.ports));
        host
    }
}
