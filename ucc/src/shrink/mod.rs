//! Shrinking a communicator: the ranks agree on who is left, and those form the new one.
//!
//! [`agreement`] is the consensus, and [`links`] carries its messages and finds out who is there.
//! Once members are decided on, each of them gets the new communicator, even if that fails at once.
//! A rank that fell back to the old one would find the others gone, and go on without them.

mod agreement;
mod links;
mod message;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rucx_ucp::Context;
use rucx_ucs::{Deadline, Error, Result, Status};

use self::agreement::{Agreement, Liveness, Outcome};
use self::links::Links;
use self::message::{Absence, Body, Epoch, Members, Message};
use crate::ErrorClass;
use crate::engine::{Resources, Sequencer, Tombstone, WIRE_UP};
use crate::error::{name_ranks, timeout};
use crate::local::Connection;

/// How long a shrinking rank waits for messages before it looks at its links again.
const RECEIVE_INTERVAL: Duration = Duration::from_millis(1);
/// How long it tries to notify the ranks that are left out, which may be stuck.
const SHORT_FLUSH_TIMEOUT: Duration = Duration::from_millis(100);

/// What a rank remembers of the shrinks of one communicator.
#[derive(Default)]
pub(crate) struct History {
    latest: Option<Decision>,
    /// A call that gave up has made promises, so the next one resumes it.
    undecided: Option<Attempt>,
    /// The latest message of each rank that has begun a later round.
    early: BTreeMap<usize, (Epoch, Message)>,
    /// Answers for this rank once it has dropped the communicator, if a successor wants that.
    pub(crate) tombstone: Weak<Tombstone>,
}

struct Attempt {
    resources: Resources,
    agreement: Agreement,
    /// The collectives that had been issued at the latest call.
    collectives: u64,
}

#[derive(Clone)]
struct Decision {
    epoch: Epoch,
    members: Members,
    includes_this_rank: bool,
}

/// This rank's part of the new communicator.
pub(crate) struct Successor {
    pub(crate) sequencer: Arc<Sequencer>,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// To be kept for as long as the new communicator, if it has left out a rank that may be alive.
    pub(crate) tombstone: Option<Arc<Tombstone>>,
}

/// One call of `shrink` on the communicator whose sequencer is `old`.
pub(crate) struct Shrink<'a> {
    old: &'a Sequencer,
    context: &'a Context,
    rank: usize,
    size: usize,
    history: &'a mut History,
    links: Links,
    /// The ranks that have sent something, and wait for an outcome.
    callers: BTreeSet<usize>,
    deadline: Deadline,
}

impl<'a> Shrink<'a> {
    pub(crate) fn new(
        old: &'a Sequencer,
        context: &'a Context,
        (rank, size): (usize, usize),
        history: &'a mut History,
        deadline: Deadline,
    ) -> Result<Self> {
        let (links, callers) = (Links::new(context)?, BTreeSet::new());
        Ok(Self { old, context, rank, size, history, links, callers, deadline })
    }

    pub(crate) fn run(mut self, excluded: &[usize]) -> Result<Successor> {
        let (issued, finished) = self.old.collective_counts();
        self.history.undecided.take_if(|attempt| attempt.collectives < finished);
        // A rank that was left out stays out, until a collective shows that the others still use the
        // old communicator.
        while !self.history.latest.as_ref().is_some_and(|decision| {
            !decision.includes_this_rank && decision.epoch.collectives >= finished
        }) {
            let mut attempt = match self.history.undecided.take() {
                Some(attempt) => Attempt { collectives: issued, ..attempt },
                None => {
                    let resources = Resources::new(&self.old.worker()?)?;
                    let agreement = Agreement::new(self.rank, self.size, resources.address());
                    Attempt { resources, agreement, collectives: issued }
                }
            };
            attempt.agreement.start(excluded);
            match self.agree(&mut attempt) {
                Ok(decision) => {
                    self.history.latest = Some(decision.clone());
                    if decision.includes_this_rank {
                        return self.form(attempt, &decision);
                    }
                }
                Err(error) => {
                    self.history.undecided = Some(attempt);
                    return Err(error);
                }
            }
        }
        // This rank may have decided for the others.
        self.flush(SHORT_FLUSH_TIMEOUT);
        Err(left_out())
    }

    fn agree(&mut self, attempt: &mut Attempt) -> Result<Decision> {
        let epoch = Epoch { round: self.round(), collectives: attempt.collectives };
        let (address, agreement) = (attempt.resources.address(), &mut attempt.agreement);
        let rank = self.rank;
        let decision = |epoch, members: Members| Decision {
            epoch,
            includes_this_rank: members.get(&rank) == Some(&address),
            members,
        };
        let mut early = Vec::from_iter(std::mem::take(&mut self.history.early).into_values());
        loop {
            for (ranks, message) in agreement.poll_transmit() {
                self.send(ranks, message.to_bytes(epoch));
            }
            match agreement.outcome().cloned() {
                None if self.deadline.has_passed() => return Err(timeout(&agreement.awaited())),
                None => {}
                Some(Outcome::Decided(members)) => {
                    let decision = decision(epoch, members);
                    self.send(0..self.size, decision.to_bytes(rank, Body::Decide));
                    return Ok(decision);
                }
                Some(Outcome::NoMajority(unreachable)) => {
                    self.flush(self.context.config().failure_timeout());
                    return Err(no_majority(unreachable));
                }
                Some(Outcome::Excluded) => return Err(left_out()),
            }
            let mut decided = None;
            for (theirs, message) in
                self.receive(RECEIVE_INTERVAL)?.into_iter().chain(early.drain(..))
            {
                let (_, finished) = self.old.collective_counts();
                match message.body {
                    Body::Decide(members) | Body::Departed(members)
                        if theirs.round >= epoch.round =>
                    {
                        decided = decided.or(Some(decision(theirs, members)));
                    }
                    Body::Departed(_) => agreement.handle_liveness(message.from, Liveness::Gone),
                    Body::Decide(_) => {}
                    _ if theirs.round == epoch.round && theirs.collectives >= finished => {
                        self.callers.insert(message.from);
                        agreement.handle_message(message);
                    }
                    _ if theirs.round > epoch.round => self.keep_for_later(theirs, message),
                    _ => {}
                }
            }
            if let Some(decision) = decided {
                // The coordinator may be unable to reach them, or dead.
                let callers = std::mem::take(&mut self.callers);
                self.send(callers, decision.to_bytes(rank, Body::Decide));
                return Ok(decision);
            }
            for rank in agreement.watched() {
                agreement.handle_liveness(rank, self.links.liveness(rank));
            }
        }
    }

    /// Connects to the other members, while still answering the ranks that lack the decision.
    fn form(mut self, attempt: Attempt, decision: &Decision) -> Result<Successor> {
        let (Attempt { resources, agreement, .. }, members) = (attempt, &decision.members);
        let new_rank = |rank| members.range(..rank).count();
        let outsiders = Vec::from_iter((0..self.size).filter(|rank| {
            !members.contains_key(rank) && agreement.absent().get(rank) != Some(&Absence::Gone)
        }));
        // Dialling those that have disconnected shows which of them are dead, and need no tombstone.
        self.old.poll_for(Duration::ZERO.into(), |p2p| {
            let has_hung_up = |rank: &&usize| p2p.connection(**rank) == Connection::ClosedByPeer;
            outsiders.iter().filter(has_hung_up).for_each(|&rank| _ = self.links.liveness(rank));
            Ok(Some(()))
        })?;
        let addresses = Vec::from_iter(members.values().cloned());
        let sequencer = Sequencer::new(resources, new_rank(self.rank), &addresses)?;
        let is_excluded = |rank: &&usize| agreement.absent().get(rank) == Some(&Absence::Excluded);
        if let Some(&rank) = members.keys().find(is_excluded) {
            sequencer.fail(excluded_too_late(new_rank(rank)));
        }
        while let Ok(messages) = self.receive(Duration::ZERO) {
            messages.into_iter().for_each(|(epoch, message)| self.keep_for_later(epoch, message));
            if sequencer.test_until(WIRE_UP, RECEIVE_INTERVAL.into()) || self.deadline.has_passed()
            {
                break;
            }
        }
        // If wire-up has succeeded, every member has the decision.
        let is_wired_up = sequencer.wait(WIRE_UP, self.deadline).is_ok();
        if !is_wired_up {
            self.send(members.keys().copied(), decision.to_bytes(self.rank, Body::Decide));
        }
        self.flush(if is_wired_up {
            SHORT_FLUSH_TIMEOUT
        } else {
            self.context.config().failure_timeout()
        });

        let has_outsider =
            outsiders.iter().any(|&rank| self.links.liveness(rank) != Liveness::Gone);
        let tombstone = (has_outsider || !is_wired_up).then(|| {
            let tombstone = self.history.tombstone.upgrade().unwrap_or_default();
            tombstone.set(decision.to_bytes(self.rank, Body::Departed), has_outsider);
            self.history.tombstone = Arc::downgrade(&tombstone);
            tombstone
        });
        Ok(Successor { sequencer, rank: new_rank(self.rank), size: members.len(), tombstone })
    }

    /// The messages that come within `wait`. Those of a round that is over get its decision instead.
    fn receive(&mut self, wait: Duration) -> Result<Vec<(Epoch, Message)>> {
        let arrived = self.old.poll_for(wait.into(), |p2p| {
            self.links.progress(p2p)?;
            Ok(Some(self.links.take_messages(p2p)).filter(|messages| !messages.is_empty()))
        })?;
        let (mut current, mut behind) = (Vec::new(), BTreeSet::new());
        for bytes in arrived.unwrap_or_default() {
            let (epoch, message) = Message::parse(&bytes, self.size)?;
            let is_decision = matches!(message.body, Body::Decide(_) | Body::Departed(_));
            if epoch.round < self.round() && !is_decision {
                behind.insert(message.from);
            } else {
                current.push((epoch, message));
            }
        }
        if let Some(decision) = self.history.latest.as_ref().filter(|_| !behind.is_empty()) {
            self.send(behind, decision.to_bytes(self.rank, Body::Decide));
        }
        Ok(current)
    }

    fn keep_for_later(&mut self, epoch: Epoch, message: Message) {
        if epoch.round >= self.round() {
            self.history.early.insert(message.from, (epoch, message));
        }
    }

    fn send(&mut self, ranks: impl IntoIterator<Item = usize>, message: Vec<u8>) {
        let message = Arc::<[u8]>::from(message);
        for rank in ranks.into_iter().filter(|&rank| rank != self.rank) {
            self.links.send(rank, message.clone());
        }
    }

    /// Gives the last messages up to `timeout` to leave.
    fn flush(&mut self, timeout: Duration) {
        let left = self.deadline.remaining().unwrap_or(timeout).max(SHORT_FLUSH_TIMEOUT);
        let deadline = Deadline::from(timeout.min(left)).start();
        while !self.links.is_flushed() && !deadline.has_passed() {
            if let Err(error) = self.old.poll_for(RECEIVE_INTERVAL.into(), |p2p| {
                self.links.progress(p2p).map(|()| self.links.is_flushed().then_some(()))
            }) {
                return rucx_ucs::log!(debug, %error, "cannot tell every rank how the shrink ended");
            }
        }
    }

    fn round(&self) -> u64 {
        self.history.latest.as_ref().map_or(0, |decision| decision.epoch.round + 1)
    }
}

impl Decision {
    fn to_bytes(&self, from: usize, body: fn(Members) -> Body) -> Vec<u8> {
        let body = body(self.members.clone());
        Message { from, ballot: 0, absent: Default::default(), body }.to_bytes(self.epoch)
    }
}

fn left_out() -> Error {
    let cause =
        "the other ranks have gone on without this one, which they excluded or could not reach";
    ErrorClass::InvalidUsage.blame(&[], Error::new(Status::Rejected, cause))
}

/// The error blames no rank, since a program that excluded the blamed ranks would split the job.
fn no_majority(unreachable: BTreeSet<usize>) -> Error {
    let cause = format!(
        "cannot reach {}, and the rest are no majority; shrink again when the network is back, or \
         exclude the ranks that are known to have ended",
        name_ranks(&Vec::from_iter(unreachable))
    );
    ErrorClass::Remote.blame(&[], Error::new(Status::Unreachable, cause))
}

fn excluded_too_late(rank: usize) -> Error {
    let cause = format!("rank {rank} was excluded after the ranks had agreed; shrink once more");
    ErrorClass::Remote.blame(&[rank], Error::new(Status::Rejected, cause))
}

/// Feeds any message to an agreement, which must stay within its communicator.
#[cfg(fuzzing)]
pub(crate) fn fuzz_message(bytes: &[u8]) {
    let Ok((epoch, message)) = Message::parse(bytes, 3) else { return };
    assert_eq!(Message::parse(&message.to_bytes(epoch), 3).unwrap(), (epoch, message.clone()));
    let mut agreement = Agreement::new(0, 3, vec![1]);
    agreement.start(&[2]);
    agreement.handle_message(message);
    assert!(agreement.absent().contains_key(&2));
    assert!(agreement.poll_transmit().iter().flat_map(|sent| &sent.0).all(|&rank| rank < 3));
}
