//! The hosts and the processes on them.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rucx_testkit::{Child, Exit, Host, Process, Switch};

use crate::node;
use crate::protocol::{Command, Incarnation, Report, Resources};

pub(super) const HOSTS: usize = 3;
pub(super) const SLOTS: usize = 2 * HOSTS;
/// The slots whose nodes are never killed, so that what they leak adds up.
pub(super) const NEVER_KILLED: [usize; 2] = [0, 2];

pub(super) struct Node {
    pub(super) incarnation: Incarnation,
    /// Its worker's address and what it held at first, once it is ready.
    pub(super) ready: Option<(Vec<u8>, Resources)>,
    pub(super) child: Child,
}

pub(super) struct Cluster {
    pub(super) nodes: Vec<Node>,
    pub(super) hosts: Vec<Host>,
    incarnations: u64,
    /// The nodes' failure timeout and connect timeout.
    timeouts: [Duration; 2],
    _switch: Switch,
}

impl Cluster {
    pub(super) fn start(timeouts: [Duration; 2]) -> Self {
        let mut switch = Switch::new();
        let hosts = (0..HOSTS).map(|_| switch.add_host()).collect();
        let mut cluster =
            Self { nodes: Vec::new(), hosts, incarnations: 0, timeouts, _switch: switch };
        cluster.nodes = (0..SLOTS).map(|slot| cluster.spawn(slot)).collect();
        cluster
    }

    fn spawn(&mut self, slot: usize) -> Node {
        self.incarnations += 1;
        let incarnation = Incarnation { slot, number: self.incarnations };
        let child = Process::new()
            .on(&self.hosts[incarnation.host()])
            // The free memory at the top of any further arena would stay resident.
            .env("MALLOC_ARENA_MAX", "1")
            .env("RUCX_TLS", "shm,tcp")
            .env("RUCX_FAILURE_TIMEOUT", self.timeouts[0].as_secs().to_string())
            .env("RUCX_CONNECT_TIMEOUT", self.timeouts[1].as_secs().to_string())
            .spawn(incarnation, node::run);
        Node { incarnation, ready: None, child }
    }

    /// Kills a node, or has it exit, and starts its successor. Returns the reports that it had still
    /// sent.
    pub(super) fn replace(&mut self, slot: usize, exits: bool) -> Vec<Report> {
        let child = &mut self.nodes[slot].child;
        if exits {
            child.send(&Command::Exit)
        } else {
            child.kill()
        }
        let final_reports = std::iter::from_fn(|| child.recv_or_end()).collect();
        assert!(!exits || child.wait() == Exit::Code(0), "a node failed as it exited");
        self.nodes[slot] = self.spawn(slot);
        final_reports
    }

    /// Sends a command, unless that incarnation has been replaced.
    pub(super) fn command(&mut self, incarnation: Incarnation, command: &Command) {
        let node = &mut self.nodes[incarnation.slot];
        if node.incarnation == incarnation {
            node.child.send(command);
        }
    }

    pub(super) fn command_all(&mut self, command: &Command) {
        self.nodes.iter_mut().for_each(|node| node.child.send(command));
    }

    /// The reports that are there, or come within `patience`.
    pub(super) fn reports(
        &mut self,
        patience: Duration,
    ) -> Result<Vec<(Incarnation, Report)>, String> {
        let channels = self.nodes.iter().map(|node| node.child.as_fd());
        let mut channels = Vec::from_iter(channels.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let _ = poll(&mut channels, PollTimeout::try_from(patience).expect("it is short"));
        let mut reports = Vec::new();
        for Node { incarnation, child, .. } in &mut self.nodes {
            while child.is_ready() {
                let crashed =
                    |child: &mut Child| format!("{incarnation:?} ended: {:?}", child.wait());
                reports.push((*incarnation, child.recv_or_end().ok_or_else(|| crashed(child))?));
            }
        }
        Ok(reports)
    }
}
