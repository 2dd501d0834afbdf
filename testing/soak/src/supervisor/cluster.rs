//! The hosts and the processes on them.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rucx_testkit::{Child, Exit, Host, Process, Switch};

use crate::node;
use crate::protocol::{Level, Life, Order, Report};

pub(super) const HOSTS: usize = 3;
pub(super) const SLOTS: usize = 2 * HOSTS;
/// The slots whose nodes are never killed, so that what they leak adds up.
pub(super) const ELDERS: [usize; 2] = [0, 2];

pub(super) struct Node {
    pub(super) life: Life,
    /// Its worker's address and what it held at first, once it is ready.
    pub(super) ready: Option<(Vec<u8>, Level)>,
    pub(super) child: Child,
}

pub(super) struct Cluster {
    pub(super) nodes: Vec<Node>,
    pub(super) hosts: Vec<Host>,
    lives: u64,
    /// The nodes' failure timeout and connect timeout.
    timeouts: [Duration; 2],
    _switch: Switch,
}

impl Cluster {
    pub(super) fn start(timeouts: [Duration; 2]) -> Self {
        let mut switch = Switch::new();
        let hosts = (0..HOSTS).map(|_| switch.add_host()).collect();
        let mut cluster = Self { nodes: Vec::new(), hosts, lives: 0, timeouts, _switch: switch };
        cluster.nodes = (0..SLOTS).map(|slot| cluster.spawn(slot)).collect();
        cluster
    }

    fn spawn(&mut self, slot: usize) -> Node {
        self.lives += 1;
        let life = Life { slot, number: self.lives };
        let child = Process::new()
            .on(&self.hosts[life.host()])
            // The free memory at the top of any further arena would stay resident.
            .env("MALLOC_ARENA_MAX", "1")
            .env("RUCX_TLS", "shm,tcp")
            .env("RUCX_FAILURE_TIMEOUT", self.timeouts[0].as_secs().to_string())
            .env("RUCX_CONNECT_TIMEOUT", self.timeouts[1].as_secs().to_string())
            .spawn(life, node::run);
        Node { life, ready: None, child }
    }

    /// Kills a node, or has it exit, and starts its successor. Returns the reports that it had still
    /// sent.
    pub(super) fn replace(&mut self, slot: usize, exits: bool) -> Vec<Report> {
        let child = &mut self.nodes[slot].child;
        if exits {
            child.send(&Order::Exit)
        } else {
            child.kill()
        }
        let last_words = std::iter::from_fn(|| child.recv_or_end()).collect();
        assert!(!exits || child.wait() == Exit::Code(0), "a node failed as it exited");
        self.nodes[slot] = self.spawn(slot);
        last_words
    }

    /// Gives an order, unless that life is over.
    pub(super) fn order(&mut self, life: Life, order: &Order) {
        let node = &mut self.nodes[life.slot];
        if node.life == life {
            node.child.send(order);
        }
    }

    pub(super) fn order_all(&mut self, order: &Order) {
        self.nodes.iter_mut().for_each(|node| node.child.send(order));
    }

    /// The reports that are there, or come within `patience`.
    pub(super) fn reports(&mut self, patience: Duration) -> Result<Vec<(Life, Report)>, String> {
        let channels = self.nodes.iter().map(|node| node.child.as_fd());
        let mut channels = Vec::from_iter(channels.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let _ = poll(&mut channels, PollTimeout::try_from(patience).expect("it is short"));
        let mut reports = Vec::new();
        for Node { life, child, .. } in &mut self.nodes {
            while child.is_ready() {
                let crashed = |child: &mut Child| format!("{life:?} ended: {:?}", child.wait());
                reports.push((*life, child.recv_or_end().ok_or_else(|| crashed(child))?));
            }
        }
        Ok(reports)
    }
}
