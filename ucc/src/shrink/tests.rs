//! The agreement on a simulated network: late ranks, retries, deaths and cuts at any moment.

use std::collections::BTreeSet;

use rucx_testkit::{Rng, for_seeds};

use super::agreement::{Agreement, Liveness, Outcome};
use super::message::{Body, Epoch, Members, Message};

const EPOCH: Epoch = Epoch { round: 1, collectives: 2 };

struct Rank {
    agreement: Agreement,
    is_calling: bool,
    is_dead: bool,
    side: bool,
    decision: Option<Members>,
}

struct Job {
    ranks: Vec<Rank>,
    in_flight: Vec<(usize, Message)>,
}

impl Job {
    fn new(size: usize) -> Self {
        let rank = |rank| Rank {
            agreement: Agreement::new(rank, size, vec![rank as u8]),
            is_calling: false,
            is_dead: false,
            side: false,
            decision: None,
        };
        Self { ranks: (0..size).map(rank).collect(), in_flight: Vec::new() }
    }

    fn is_undecided(&self, rank: usize) -> bool {
        !self.ranks[rank].is_dead && self.ranks[rank].decision.is_none()
    }

    fn call(&mut self, rank: usize) {
        if self.is_undecided(rank) {
            self.ranks[rank].is_calling = true;
            self.ranks[rank].agreement.start(&[]);
            self.collect(rank);
        }
    }

    fn collect(&mut self, rank: usize) {
        for (ranks, message) in self.ranks[rank].agreement.poll_transmit() {
            let bytes = message.to_bytes(EPOCH);
            assert_eq!(Message::parse(&bytes, self.ranks.len()).unwrap(), (EPOCH, message.clone()));
            self.in_flight.extend(ranks.into_iter().map(|to| (to, message.clone())));
        }
        match self.ranks[rank].agreement.outcome().cloned() {
            Some(Outcome::Decided(members)) => {
                self.ranks[rank].decision = Some(members);
                (0..self.ranks.len()).for_each(|to| self.tell_decision(rank, to));
            }
            Some(Outcome::NoMajority(_)) => self.ranks[rank].is_calling = false,
            other => assert_eq!(other, None),
        }
    }

    fn tell_decision(&mut self, from: usize, to: usize) {
        let body = Body::Decide(self.ranks[from].decision.clone().unwrap());
        self.in_flight.push((to, Message { from, ballot: 0, absent: Default::default(), body }));
    }

    /// Delivers any message, or lets any rank look at another.
    fn step(&mut self, rng: &mut Rng) {
        if self.in_flight.is_empty() || rng.u8(..4) == 0 {
            let rank = rng.usize(..self.ranks.len());
            let watched = rng.choice(self.ranks[rank].agreement.watched());
            let is_looking = self.is_undecided(rank) && self.ranks[rank].is_calling;
            let Some(other) = watched.filter(|_| is_looking) else { return };
            let liveness = match &self.ranks[other] {
                other if other.side != self.ranks[rank].side => Liveness::Unreachable,
                other if other.is_dead => Liveness::Gone,
                _ => Liveness::Alive,
            };
            self.ranks[rank].agreement.handle_liveness(other, liveness);
            return self.collect(rank);
        }
        let (to, message) = self.in_flight.swap_remove(rng.usize(..self.in_flight.len()));
        let (sender, receiver) = (&self.ranks[message.from], &self.ranks[to]);
        match &message.body {
            _ if receiver.is_dead || sender.is_dead && rng.bool() => {}
            _ if sender.side != receiver.side || !receiver.is_calling => {
                self.in_flight.push((to, message));
            }
            Body::Decide(members) => drop(self.ranks[to].decision.get_or_insert(members.clone())),
            _ if receiver.decision.is_some() => self.tell_decision(to, message.from),
            _ => {
                self.ranks[to].agreement.handle_message(message);
                self.collect(to);
            }
        }
    }

    /// Runs until no live rank is in a call.
    fn finish(&mut self, rng: &mut Rng) {
        let is_busy = |job: &Self| {
            (0..job.ranks.len()).any(|rank| job.is_undecided(rank) && job.ranks[rank].is_calling)
        };
        for _ in 0..100_000 {
            if !is_busy(self) {
                return;
            }
            self.step(rng);
        }
        panic!("the agreement hangs");
    }

    /// The old ranks of each communicator that any rank has decided on.
    fn decisions(&self) -> BTreeSet<Vec<usize>> {
        let decisions = self.ranks.iter().filter_map(|rank| rank.decision.as_ref());
        decisions.map(|members| members.keys().copied().collect()).collect()
    }
}

#[test]
fn late_ranks_retries_and_deaths_end_in_one_communicator_with_every_live_rank() {
    for_seeds(1000, |rng| {
        let size = rng.usize(1..8);
        let (mut job, survivor) = (Job::new(size), rng.usize(..size));
        for _ in 0..rng.usize(..200) {
            match (rng.u8(..30), rng.usize(..size)) {
                (0, rank) => job.ranks[rank].is_dead = rank != survivor,
                (1..5, rank) => job.call(rank),
                _ => job.step(rng),
            }
        }
        (0..size).for_each(|rank| job.call(rank));
        job.finish(rng);
        let [members] = &Vec::from_iter(job.decisions())[..] else {
            panic!("{:?}", job.decisions())
        };
        for (rank, state) in job.ranks.iter().enumerate().filter(|(_, state)| !state.is_dead) {
            assert!(state.decision.is_some() && members.contains(&rank));
        }
    });
}

#[test]
fn cuts_that_come_and_go_never_make_two_communicators() {
    for_seeds(1000, |rng| {
        let size = rng.usize(2..8);
        let mut job = Job::new(size);
        for _ in 0..rng.usize(..1000) {
            match rng.u8(..40) {
                0 => job.ranks.iter_mut().for_each(|rank| rank.side = rng.bool()),
                1..5 => job.call(rng.usize(..size)),
                _ => job.step(rng),
            }
        }
        job.ranks.iter_mut().for_each(|rank| rank.side = false);
        for step in 0.. {
            assert!(step < 100_000, "the agreement hangs");
            let undecided = Vec::from_iter((0..size).filter(|&rank| job.is_undecided(rank)));
            let Some(rank) = rng.choice(undecided) else { break };
            if job.ranks[rank].is_calling { job.step(rng) } else { job.call(rank) }
        }
        let [members] = &Vec::from_iter(job.decisions())[..] else {
            panic!("{:?}", job.decisions())
        };
        assert!(2 * members.len() > size);
    });
}

#[test]
fn only_the_larger_side_of_a_cut_goes_on() {
    for_seeds(300, |rng| {
        let size = rng.usize(2..8);
        let mut job = Job::new(size);
        job.ranks.iter_mut().for_each(|rank| rank.side = rng.bool());
        (0..size).for_each(|rank| job.call(rank));
        job.finish(rng);
        let sides = [false, true]
            .map(|side| Vec::from_iter((0..size).filter(|&rank| job.ranks[rank].side == side)));
        assert_eq!(job.decisions(), sides.into_iter().filter(|it| 2 * it.len() > size).collect());
    });
}

#[test]
fn a_message_that_is_cut_short_or_names_no_rank_is_refused() {
    let body = Body::Decide(Members::from([(0, vec![1]), (4, vec![2])]));
    let bytes = Message { from: 0, ballot: 3, absent: Default::default(), body }.to_bytes(EPOCH);
    assert!(Message::parse(&bytes, 5).is_ok() && Message::parse(&bytes, 4).is_err());
    assert!((0..bytes.len()).all(|len| Message::parse(&bytes[..len], 5).is_err()));
}
