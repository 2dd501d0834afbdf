//! Several processes that run one closure, with the test process relaying their barriers and
//! all-gathers.

use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{Channel, Child, Process, Value, patience};

/// Runs `role` on `size` ranks and waits for them all. The first failure ends the rest.
pub fn group<A: Value + Clone>(size: usize, argument: A, role: impl Fn(Member, A) + Copy) {
    Process::group(&vec![Process::new(); size], argument, role);
}

impl Process {
    /// Like [`group`], with each rank started in its own way.
    pub fn group<A: Value + Clone>(ranks: &[Self], argument: A, role: impl Fn(Member, A) + Copy) {
        let size = ranks.len();
        let start = |(rank, process): (usize, &Self)| {
            process.spawn((rank, size, argument.clone()), move |hub, (rank, size, argument)| {
                role(Member { rank, size, hub }, argument);
            })
        };
        let mut children: Vec<Child> = ranks.iter().enumerate().map(start).collect();
        while let Some(parts) = gather(&mut children) {
            for child in &mut children {
                parts.iter().for_each(|part| child.send_frame(part));
            }
        }
    }
}

/// One contribution from each rank, or `None` when all have ended well.
fn gather(children: &mut [Child]) -> Option<Vec<Vec<u8>>> {
    let timeout = PollTimeout::try_from(3 * patience()).expect("minutes fit");
    let mut parts = vec![None; children.len()];
    let mut awaited: Vec<usize> = (0..children.len()).collect();
    while !awaited.is_empty() {
        let readable = |&rank: &usize| PollFd::new(children[rank].as_fd(), PollFlags::POLLIN);
        let ready = poll(&mut awaited.iter().map(readable).collect::<Vec<_>>(), timeout);
        assert_ne!(ready, Ok(0), "gave up waiting for ranks {awaited:?}");
        awaited.retain(|&rank| {
            let child = &mut children[rank];
            if !child.is_ready() {
                return true;
            }
            parts[rank] = child.recv_frame();
            if parts[rank].is_none() {
                assert_eq!(child.wait(), crate::Exit::Code(0), "rank {rank} failed; see above");
            }
            false
        });
    }
    let all_ended = parts.iter().all(Option::is_none);
    let whole = parts.into_iter().collect::<Option<Vec<_>>>();
    assert!(all_ended || whole.is_some(), "some ranks ended while others wait for them");
    whole
}

/// One rank of a [`group`].
#[derive(Debug)]
pub struct Member {
    /// This process's number, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    hub: Channel,
}

impl Member {
    /// Every rank's value, by rank.
    #[track_caller]
    pub fn all_gather<T: Value>(&mut self, value: &T) -> Vec<T> {
        self.hub.send(value);
        (0..self.size).map(|_| self.hub.recv()).collect()
    }

    /// Like [`all_gather`](Self::all_gather), calling `idle` meanwhile.
    #[track_caller]
    pub fn all_gather_while<T: Value>(&mut self, value: &T, mut idle: impl FnMut()) -> Vec<T> {
        self.hub.send(value);
        (0..self.size).map(|_| self.hub.recv_while(&mut idle)).collect()
    }

    /// Sleeps until every rank has got here.
    #[track_caller]
    pub fn barrier(&mut self) {
        self.all_gather(&());
    }

    /// Calls `idle` until every rank has got here.
    #[track_caller]
    pub fn barrier_while(&mut self, idle: impl FnMut()) {
        self.all_gather_while(&(), idle);
    }
}
