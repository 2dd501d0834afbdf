//! What ranks send each other while they shrink a communicator.

use std::collections::{BTreeMap, BTreeSet};

use rucx_ucs::Result;
use rucx_ucs::wire::{Reader, put_block};

/// The ranks of a new communicator: each one's address, by its old rank.
pub(super) type Members = BTreeMap<usize, Vec<u8>>;

/// Why a rank has no vote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Absence {
    /// A caller has named it.
    Excluded,
    /// It has died, or dropped the communicator.
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Proposal {
    pub(super) ballot: u64,
    pub(super) members: Members,
    /// The coordinators that have proposed these members. Only they can have decided on them.
    pub(super) proposers: BTreeSet<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Body {
    /// The coordinator asks for promises.
    Prepare,
    /// The sender takes part in no earlier ballot.
    Promise {
        address: Vec<u8>,
        accepted: Option<Proposal>,
    },
    Propose(Proposal),
    Accept,
    Decide(Members),
    /// As `Decide`, from a rank that has dropped the old communicator since.
    Departed(Members),
    /// The ballot has failed, because these ranks cannot be reached.
    NoMajority(BTreeSet<usize>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub(super) from: usize,
    pub(super) ballot: u64,
    pub(super) absent: BTreeMap<usize, Absence>,
    pub(super) body: Body,
}

/// Which of a communicator's shrinks a message belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Epoch {
    /// The shrinks that were decided before it.
    pub(super) round: u64,
    /// The collectives that had been issued. A rank that has finished more has seen the sender move on.
    pub(super) collectives: u64,
}

impl Message {
    pub(super) fn to_bytes(&self, epoch: Epoch) -> Vec<u8> {
        let mut out = [epoch.round, epoch.collectives, self.ballot].map(u64::to_le_bytes).concat();
        put_rank(&mut out, self.from);
        put_rank(&mut out, self.absent.len());
        for (&rank, &absence) in &self.absent {
            put_rank(&mut out, rank);
            out.push((absence == Absence::Gone).into());
        }
        match &self.body {
            Body::Prepare => out.push(0),
            Body::Promise { address, accepted } => {
                out.push(1);
                put_block(&mut out, address);
                accepted.iter().for_each(|proposal| put_proposal(&mut out, proposal));
            }
            Body::Propose(proposal) => {
                out.push(2);
                put_proposal(&mut out, proposal);
            }
            Body::Accept => out.push(3),
            Body::Decide(members) | Body::Departed(members) => {
                out.push(4 + u8::from(matches!(self.body, Body::Departed(_))));
                put_members(&mut out, members);
            }
            Body::NoMajority(ranks) => {
                out.push(6);
                put_ranks(&mut out, ranks);
            }
        }
        out
    }

    /// Every rank in the result is below `size`, and no counter is near overflow.
    pub(super) fn parse(bytes: &[u8], size: usize) -> Result<(Epoch, Self)> {
        let mut parser = Parser { reader: Reader::new(bytes, "message of a shrink"), size };
        let epoch = Epoch { round: parser.counter()?, collectives: parser.counter()? };
        let (ballot, from) = (parser.counter()?, parser.rank()?);
        let absent = parser.list(|parser| {
            let (rank, is_gone) = (parser.rank()?, parser.reader.u8()? != 0);
            Ok((rank, if is_gone { Absence::Gone } else { Absence::Excluded }))
        })?;
        let body = match parser.reader.u8()? {
            0 => Body::Prepare,
            1 => {
                let address = parser.reader.block()?.to_vec();
                let has_accepted = !parser.reader.rest().is_empty();
                Body::Promise {
                    address,
                    accepted: has_accepted.then(|| parser.proposal()).transpose()?,
                }
            }
            2 => Body::Propose(parser.proposal()?),
            3 => Body::Accept,
            4 => Body::Decide(parser.members()?),
            5 => Body::Departed(parser.members()?),
            6 => Body::NoMajority(parser.list(Parser::rank)?),
            _ => return Err(parser.reader.malformed("is of no known kind")),
        };
        Ok((epoch, Self { from, ballot, absent, body }))
    }
}

fn put_rank(out: &mut Vec<u8>, rank: usize) {
    out.extend((rank as u32).to_le_bytes());
}

fn put_ranks(out: &mut Vec<u8>, ranks: &BTreeSet<usize>) {
    put_rank(out, ranks.len());
    ranks.iter().for_each(|&rank| put_rank(out, rank));
}

fn put_members(out: &mut Vec<u8>, members: &Members) {
    put_rank(out, members.len());
    for (&rank, address) in members {
        put_rank(out, rank);
        put_block(out, address);
    }
}

fn put_proposal(out: &mut Vec<u8>, proposal: &Proposal) {
    out.extend(proposal.ballot.to_le_bytes());
    put_members(out, &proposal.members);
    put_ranks(out, &proposal.proposers);
}

struct Parser<'a> {
    reader: Reader<'a>,
    size: usize,
}

impl Parser<'_> {
    fn counter(&mut self) -> Result<u64> {
        let counter = Some(self.reader.u64()?).filter(|&counter| counter < 1 << 62);
        counter.ok_or_else(|| self.reader.malformed("holds an impossible count"))
    }

    fn rank(&mut self) -> Result<usize> {
        let rank = Some(self.reader.u32()? as usize).filter(|&rank| rank < self.size);
        rank.ok_or_else(|| self.reader.malformed("names a rank that does not exist"))
    }

    fn list<T, C: FromIterator<T>>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<C> {
        (0..self.reader.u32()?).map(|_| item(self)).collect()
    }

    fn members(&mut self) -> Result<Members> {
        self.list(|parser| Ok((parser.rank()?, parser.reader.block()?.to_vec())))
    }

    fn proposal(&mut self) -> Result<Proposal> {
        let (ballot, members) = (self.counter()?, self.members()?);
        Ok(Proposal { ballot, members, proposers: self.list(Self::rank)? })
    }
}
