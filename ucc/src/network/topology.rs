//! Which ranks share a host.

/// The ranks, by host. Two ranks are on one host if they can map each other's memory.
pub(crate) struct Topology {
    /// In the order of their lowest ranks, each ascending.
    hosts: Vec<Vec<usize>>,
    host_of: Vec<usize>,
    /// All ranks, host after host, so that a ring enters each host once.
    ring: Vec<usize>,
}

/// The ranks that take part in a schedule.
#[derive(Clone, Copy)]
pub(super) enum Team<'a> {
    /// One rank of each host: this root for its own, and the lowest for any other.
    Leaders(&'a Topology, usize),
    /// All ranks.
    Ring(&'a Topology),
}

impl Topology {
    /// `lowest[rank]` is the lowest rank on the host of `rank`.
    pub(crate) fn new(lowest: impl IntoIterator<Item = usize>) -> Self {
        let (mut hosts, mut host_of) = (Vec::<Vec<usize>>::new(), Vec::new());
        for (rank, lowest) in lowest.into_iter().enumerate() {
            let host = host_of.get(lowest).copied().unwrap_or(hosts.len());
            hosts.resize_with(hosts.len().max(host + 1), Vec::new);
            hosts[host].push(rank);
            host_of.push(host);
        }
        Self { ring: hosts.concat(), hosts, host_of }
    }

    #[inline]
    pub(crate) fn hosts(&self) -> usize {
        self.hosts.len()
    }

    /// The ranks on the host of `rank`.
    pub(crate) fn neighbours(&self, rank: usize) -> &[usize] {
        &self.hosts[self.host_of[rank]]
    }

    /// The place among its neighbours of the one that leads the host of `rank`.
    pub(super) fn leader(&self, rank: usize, root: usize) -> usize {
        self.neighbours(rank).binary_search(&root).unwrap_or(0)
    }
}

impl Team<'_> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::Leaders(topology, _) => topology.hosts.len(),
            Self::Ring(topology) => topology.ring.len(),
        }
    }

    pub(super) fn rank_of(self, member: usize) -> usize {
        match self {
            Self::Leaders(_, root) if member == 0 => root,
            Self::Leaders(topology, root) => {
                topology.hosts[(topology.host_of[root] + member) % self.len()][0]
            }
            Self::Ring(topology) => topology.ring[member],
        }
    }

    /// The number that `rank` has in the team, if it is in it.
    pub(super) fn member_of(self, rank: usize) -> Option<usize> {
        let member = match self {
            Self::Leaders(topology, root) => {
                (topology.host_of[rank] + self.len() - topology.host_of[root]) % self.len()
            }
            Self::Ring(topology) => topology.ring.iter().position(|&other| other == rank)?,
        };
        (self.rank_of(member) == rank).then_some(member)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_hosts_have_one_leader_each_and_one_stretch_of_the_ring() {
        let topology = Topology::new([0, 1, 0, 3, 1]);
        assert_eq!(topology.ring, [0, 2, 1, 4, 3]);
        let leaders = Team::Leaders(&topology, 4);
        assert_eq!([0, 1, 2].map(|member| leaders.rank_of(member)), [4, 3, 0]);
        assert_eq!(
            [0, 1, 2, 3, 4].map(|rank| leaders.member_of(rank)),
            [Some(2), None, None, Some(1), Some(0)]
        );
        assert_eq!([0, 1].map(|rank| topology.leader(rank, 4)), [0, 1]);
    }
}
