//! Consensus on the members of a shrunken communicator: Paxos, with a rotating coordinator.
//!
//! Ballot `b` is coordinated by rank `b % size`. The coordinator waits for a promise from every rank
//! that is neither absent nor unreachable, and goes on only if those are a majority of the ranks that
//! are not absent. It decides once all of them have accepted its proposal. So two coordinators that
//! both decide share a rank, which makes the later one adopt the earlier one's members.
//!
//! No I/O happens here: the caller passes in messages and what it learns of other ranks, and
//! collects what to send. Messages may be repeated, delayed and reordered.

use std::collections::{BTreeMap, BTreeSet};

use super::message::{Absence, Body, Members, Message, Proposal};

/// What dialling a rank has shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Liveness {
    /// Also while nothing is known.
    #[default]
    Alive,
    /// It may be dead, or beyond a partition.
    Unreachable,
    /// It is certain to have died, or to have dropped the communicator.
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// This rank, as the coordinator, has decided. The caller tells the others.
    Decided(Members),
    /// These ranks are unreachable, and too many. The agreement can be [started](Agreement::start) again.
    NoMajority(BTreeSet<usize>),
    /// This rank is excluded, and there is nobody left to decide.
    Excluded,
}

enum Phase {
    /// Nothing has been sent in this ballot.
    Idle,
    Following,
    Preparing {
        promises: Members,
        latest: Option<Proposal>,
    },
    Proposing {
        participants: BTreeSet<usize>,
        awaited: BTreeSet<usize>,
    },
}

pub(super) struct Agreement {
    rank: usize,
    size: usize,
    address: Vec<u8>,
    /// What any rank knows of this, all learn.
    absent: BTreeMap<usize, Absence>,
    /// This rank's own suspicions, which can be wrong.
    unreachable: BTreeSet<usize>,
    ballot: u64,
    accepted: Option<Proposal>,
    phase: Phase,
    outbox: Vec<(Vec<usize>, Message)>,
    outcome: Option<Outcome>,
}

impl Agreement {
    pub(super) fn new(rank: usize, size: usize, address: Vec<u8>) -> Self {
        Self {
            rank,
            size,
            address,
            absent: BTreeMap::new(),
            unreachable: BTreeSet::new(),
            ballot: 0,
            accepted: None,
            phase: Phase::Idle,
            outbox: Vec::new(),
            outcome: None,
        }
    }

    /// Begins, or resumes after a call that gave up, whose last messages may have been lost.
    pub(super) fn start(&mut self, excluded: &[usize]) {
        excluded.iter().for_each(|&rank| self.note_absent(rank, Absence::Excluded));
        self.unreachable.clear();
        self.outcome = None;
        match self.phase {
            Phase::Idle | Phase::Following => self.phase = Phase::Idle,
            _ => self.move_to(self.ballot + self.size as u64),
        }
        self.advance();
    }

    pub(super) fn handle_message(&mut self, message: Message) {
        let Message { from, ballot, absent, body } = message;
        absent.into_iter().for_each(|(rank, absence)| self.note_absent(rank, absence));
        if ballot > self.ballot {
            self.move_to(ballot);
        }
        if !matches!(body, Body::NoMajority(_)) {
            self.advance();
        }
        if ballot == self.ballot && self.outcome.is_none() {
            self.handle_body(from, body);
        }
        self.advance();
    }

    pub(super) fn handle_liveness(&mut self, rank: usize, liveness: Liveness) {
        let has_changed = match liveness {
            Liveness::Alive => self.unreachable.remove(&rank),
            Liveness::Unreachable => self.unreachable.insert(rank),
            Liveness::Gone => self.absent.insert(rank, Absence::Gone).is_none(),
        };
        if has_changed {
            self.advance();
        }
    }

    /// Messages, each with the ranks that it is for.
    pub(super) fn poll_transmit(&mut self) -> Vec<(Vec<usize>, Message)> {
        std::mem::take(&mut self.outbox)
    }

    pub(super) fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    pub(super) fn absent(&self) -> &BTreeMap<usize, Absence> {
        &self.absent
    }

    /// The ranks whose liveness matters now.
    pub(super) fn watched(&self) -> Vec<usize> {
        match self.phase {
            Phase::Idle => Vec::new(),
            Phase::Following => vec![self.coordinator()],
            _ => self.voters().filter(|&rank| rank != self.rank).collect(),
        }
    }

    /// The ranks whose answer is missing.
    pub(super) fn awaited(&self) -> Vec<usize> {
        match &self.phase {
            Phase::Preparing { promises, .. } => {
                self.available().filter(|rank| !promises.contains_key(rank)).collect()
            }
            Phase::Proposing { awaited, .. } => awaited.iter().copied().collect(),
            _ => self.watched(),
        }
    }

    fn handle_body(&mut self, from: usize, body: Body) {
        match (body, &mut self.phase) {
            (Body::Prepare, Phase::Following) => self.promise(),
            (Body::Propose(proposal), Phase::Following) => {
                self.accepted = Some(proposal);
                self.send(vec![from], Body::Accept);
            }
            (Body::Promise { address, accepted }, Phase::Preparing { promises, latest }) => {
                promises.insert(from, address);
                let ballot = |proposal: &Option<Proposal>| proposal.as_ref().map(|it| it.ballot);
                if ballot(&accepted) > ballot(latest) {
                    *latest = accepted;
                }
            }
            // It has resumed, and its acceptance may have been lost.
            (Body::Promise { .. }, Phase::Proposing { awaited, .. }) if awaited.contains(&from) => {
                let proposal = self.accepted.clone().expect("a coordinator accepts its proposal");
                self.send(vec![from], Body::Propose(proposal));
            }
            (Body::Accept, Phase::Proposing { awaited, .. }) => drop(awaited.remove(&from)),
            (Body::NoMajority(unreachable), _) => self.give_up(unreachable),
            _ => {}
        }
    }

    /// Takes every step that needs no further message.
    fn advance(&mut self) {
        while self.outcome.is_none() {
            if self.available().next().is_none() {
                self.outcome = Some(Outcome::Excluded);
                return;
            }
            match &self.phase {
                _ if !self.is_available(self.coordinator()) => self.move_to(self.ballot + 1),
                Phase::Idle if self.coordinator() == self.rank => self.prepare(),
                Phase::Idle => self.promise(),
                Phase::Preparing { promises, .. }
                    if promises.len() + self.absent.len() + self.unreachable.len() >= self.size
                        && self.awaited().is_empty() =>
                {
                    self.propose();
                }
                Phase::Proposing { participants, .. } if self.has_lost_any(participants) => {
                    self.move_to(self.ballot + self.size as u64);
                }
                Phase::Proposing { awaited, .. } if awaited.is_empty() => {
                    self.outcome = self.accepted.take().map(|it| Outcome::Decided(it.members));
                }
                _ => return,
            }
        }
    }

    fn prepare(&mut self) {
        let promises = Members::from([(self.rank, self.address.clone())]);
        self.phase = Phase::Preparing { promises, latest: self.accepted.clone() };
        self.send(self.watched(), Body::Prepare);
    }

    fn promise(&mut self) {
        self.phase = Phase::Following;
        let body = Body::Promise { address: self.address.clone(), accepted: self.accepted.clone() };
        self.send(vec![self.coordinator()], body);
    }

    fn propose(&mut self) {
        let Phase::Preparing { mut promises, latest } =
            std::mem::replace(&mut self.phase, Phase::Idle)
        else {
            return;
        };
        // A rank that has promised has not decided. So if all that proposed the latest members have
        // promised, those members bind nobody.
        let binding = latest.filter(|it| !it.proposers.iter().all(|it| promises.contains_key(it)));
        promises.retain(|&rank, _| self.is_available(rank));
        let participants = BTreeSet::from_iter(promises.keys().copied());
        let others = Vec::from_iter(participants.iter().copied().filter(|&it| it != self.rank));
        if 2 * participants.len() <= self.voters().count() {
            let unreachable =
                BTreeSet::from_iter(self.voters().filter(|&it| !self.is_available(it)));
            self.send(others, Body::NoMajority(unreachable.clone()));
            return self.give_up(unreachable);
        }
        let (members, mut proposers) =
            binding.map_or((promises, BTreeSet::new()), |it| (it.members, it.proposers));
        proposers.insert(self.rank);
        let proposal = Proposal { ballot: self.ballot, members, proposers };
        self.phase = Phase::Proposing { participants, awaited: others.iter().copied().collect() };
        self.accepted = Some(proposal.clone());
        self.send(others, Body::Propose(proposal));
    }

    /// The next try has another coordinator, which may reach more ranks.
    fn give_up(&mut self, unreachable: BTreeSet<usize>) {
        self.move_to(self.ballot + 1);
        self.outcome = Some(Outcome::NoMajority(unreachable));
    }

    fn move_to(&mut self, ballot: u64) {
        (self.ballot, self.phase) = (ballot, Phase::Idle);
    }

    fn send(&mut self, to: Vec<usize>, body: Body) {
        let (from, ballot, absent) = (self.rank, self.ballot, self.absent.clone());
        self.outbox.push((to, Message { from, ballot, absent, body }));
    }

    fn note_absent(&mut self, rank: usize, absence: Absence) {
        let known = self.absent.entry(rank).or_insert(absence);
        *known = absence.max(*known);
    }

    fn coordinator(&self) -> usize {
        (self.ballot % self.size as u64) as usize
    }

    fn voters(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|rank| !self.absent.contains_key(rank))
    }

    fn available(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| self.is_available(rank))
    }

    fn is_available(&self, rank: usize) -> bool {
        !self.absent.contains_key(&rank) && !self.unreachable.contains(&rank)
    }

    fn has_lost_any(&self, ranks: &BTreeSet<usize>) -> bool {
        self.absent.keys().chain(&self.unreachable).any(|rank| ranks.contains(rank))
    }
}
