//! New communicators from an old one: by splitting it, or by shrinking it to those that are left.

use std::collections::BTreeMap;
use std::time::Duration;

use rucx_ucp::{Endpoint, Worker};
use rucx_ucs::wire::{Reader, put_block};
use rucx_ucs::{Deadline, Error, Result, Status};

use super::Communicator;
use crate::ErrorClass;
use crate::desk::{LETTER, MAX_RECORD};
use crate::engine::Seat;
use crate::error::{invalid_argument, timeout};

/// How long a shrinking rank attends to its letters before it looks at its connections again.
const TURN: Duration = Duration::from_millis(1);
/// How long it tries to tell the excluded ranks, which may be stuck.
const COURTESY: Duration = Duration::from_millis(100);
/// The first byte of a letter: what its sender knows so far, or the final roll.
const REPORT: u8 = 0;
const ANSWER: u8 = 1;

impl Communicator {
    /// Makes one communicator for each `color`, in which ranks are ordered by `key`, and then by
    /// their rank here. All ranks call it; those with no colour get none.
    pub fn split(
        &self,
        color: Option<u32>,
        key: i64,
        deadline: impl Into<Deadline>,
    ) -> Result<Option<Self>> {
        let deadline = deadline.into().start();
        // The other ranks are waiting for this one's record.
        let seat = color
            .map(|_| Seat::new(self.context()))
            .transpose()
            .map_err(|error| self.stream.fail(error))?;
        let record = |(color, seat): (u32, &Seat)| {
            [&color.to_le_bytes()[..], &key.to_le_bytes(), &seat.card()].concat()
        };
        let records = self.all_gather_bytes(
            &color.zip(seat.as_ref()).map(record).unwrap_or_default(),
            deadline,
        )?;
        let Some(seat) = seat else { return Ok(None) };

        let mut cards = BTreeMap::from([((key, self.rank()), seat.card())]);
        for (rank, record) in records.iter().enumerate().filter(|(_, record)| !record.is_empty()) {
            let mut reader = Reader::new(record, "colour of a rank");
            if Some(reader.u32()?) == color && rank != self.rank() {
                cards.insert((reader.u64()? as i64, rank), reader.rest().to_vec());
            }
        }
        let rank = cards.range(..(key, self.rank())).count();
        self.descend(seat, rank, cards, deadline).map(Some)
    }

    /// Makes a communicator of the ranks that are left, in their old order. It works whether or not
    /// this one has failed, and needs nothing from those that it leaves out.
    ///
    /// It leaves out the ranks that any caller names in `excluded`, and those that are found to be
    /// dead or gone. All others must call it. Name a rank that is only stuck, such as one that a
    /// timeout [blames](crate::ranks_to_blame), on every caller.
    pub fn shrink(&self, excluded: &[usize], deadline: impl Into<Deadline>) -> Result<Self> {
        let shrink = || {
            excluded.iter().try_for_each(|&rank| self.check_rank("excluded rank", rank))?;
            if excluded.contains(&self.rank()) {
                return Err(invalid_argument("an excluded rank does not call shrink".into()));
            }
            let (deadline, seat) = (deadline.into().start(), Seat::new(self.context())?);
            let courier = self.context().worker()?;
            let mut call = RollCall { old: self, courier, endpoints: BTreeMap::new(), deadline };
            let mut cards = call.hold(Roll::of(self.rank(), seat.card(), excluded))?.survivors();
            if cards.insert(self.rank(), seat.card()).is_none() {
                let error = Error::new(Status::Rejected, "another rank has excluded this one");
                return Err(ErrorClass::InvalidUsage.blame(&[], error));
            }
            let rank = cards.range(..self.rank()).count();
            self.descend(seat, rank, cards, deadline)
        };
        self.note(shrink())
    }

    fn descend<K>(
        &self,
        seat: Seat,
        rank: usize,
        cards: BTreeMap<K, Vec<u8>>,
        deadline: Deadline,
    ) -> Result<Self> {
        Self::assemble(
            self.context(),
            seat,
            (rank, self.device()),
            &Vec::from_iter(cards.into_values()),
            deadline,
        )
    }

    /// Every rank's `record`. Their lengths may differ.
    pub(super) fn all_gather_bytes(
        &self,
        record: &[u8],
        deadline: Deadline,
    ) -> Result<Vec<Vec<u8>>> {
        let mut lens = vec![0; self.size()];
        self.all_gather(&[record.len() as u32], &mut lens).wait(deadline)?;
        let longest =
            lens.iter().fold(1, |longest, &len| longest.max(len as usize)).min(MAX_RECORD);
        let (mut padded, mut all) = (record.to_vec(), vec![0; longest * self.size()]);
        padded.resize(longest, 0);
        self.all_gather(&padded, &mut all).wait(deadline)?;
        Ok(all
            .chunks(longest)
            .zip(lens)
            .map(|(record, len)| record[..longest.min(len as usize)].to_vec())
            .collect())
    }
}

/// What is known of the old ranks: the card of a new seat, or nothing for one that is left out.
struct Roll(BTreeMap<usize, Vec<u8>>);

impl Roll {
    fn of(rank: usize, card: Vec<u8>, excluded: &[usize]) -> Self {
        Self(excluded.iter().map(|&rank| (rank, Vec::new())).chain([(rank, card)]).collect())
    }

    fn is_out(&self, rank: usize) -> bool {
        self.0.get(&rank).is_some_and(Vec::is_empty)
    }

    fn leave_out(&mut self, rank: usize) {
        self.0.insert(rank, Vec::new());
    }

    fn survivors(mut self) -> BTreeMap<usize, Vec<u8>> {
        self.0.retain(|_, card| !card.is_empty());
        self.0
    }

    fn to_letter(&self, kind: u8) -> Vec<u8> {
        let mut bytes = vec![kind];
        for (&rank, card) in &self.0 {
            bytes.extend((rank as u32).to_le_bytes());
            put_block(&mut bytes, card);
        }
        bytes
    }

    /// Adds another rank's roll. Being left out by anybody is final.
    fn merge(&mut self, bytes: &[u8], size: usize) -> Result<()> {
        let mut reader = Reader::new(bytes, "list of survivors");
        while !reader.rest().is_empty() {
            let (rank, card) = (reader.u32()? as usize, reader.block()?);
            if rank < size && !self.is_out(rank) {
                self.0.insert(rank, card.to_vec());
            }
        }
        Ok(())
    }
}

/// Merges any letter into a roll, which must stay within its communicator.
#[cfg(fuzzing)]
pub(crate) fn fuzz_roll(letter: &[u8]) {
    let mut roll = Roll::of(0, vec![1], &[2]);
    let _ = roll.merge(letter, 3);
    assert!(roll.is_out(2) && roll.0.keys().all(|&rank| rank < 3));
    roll.merge(&roll.to_letter(REPORT)[1..], 3).unwrap();
}

/// Each rank sends its roll to the lowest one that it has not left out, which sends back the sum.
/// That one also sends its own to all, so that those who wait for a rank that it has left out turn to it.
///
/// Letters go from a fresh worker to the other rank's old one. So they need none of the old
/// connections, and a connection that fails shows a rank that is dead or gone. A letter counts only
/// while its courier lives. Since that news may lag, it also says how many collectives its sender
/// had issued: a rank that has finished more has seen the sender move on.
struct RollCall<'a> {
    old: &'a Communicator,
    courier: Worker,
    endpoints: BTreeMap<usize, Result<Endpoint>>,
    deadline: Deadline,
}

impl RollCall<'_> {
    fn hold(&mut self, mut roll: Roll) -> Result<Roll> {
        for lowest in 0..self.old.rank() {
            if !roll.is_out(lowest) {
                self.send(lowest, roll.to_letter(REPORT))?;
            }
            while !roll.is_out(lowest) {
                if self.receive(&mut roll, &[lowest])? {
                    return Ok(roll);
                }
                if self.is_gone(lowest)? {
                    roll.leave_out(lowest);
                }
            }
        }
        self.collect(roll)
    }

    fn collect(&mut self, mut roll: Roll) -> Result<Roll> {
        let missing =
            |roll: &Roll, size| Vec::from_iter((0..size).filter(|rank| !roll.0.contains_key(rank)));
        for rank in missing(&roll, self.old.size()) {
            self.send(rank, roll.to_letter(REPORT))?;
        }
        while let awaited @ [_, ..] = &missing(&roll, self.old.size())[..] {
            if self.receive(&mut roll, awaited)? {
                return Ok(roll);
            }
            for rank in missing(&roll, self.old.size()) {
                if self.is_gone(rank)? {
                    roll.leave_out(rank);
                }
            }
        }
        self.answer(&roll).map(|()| roll)
    }

    fn answer(&mut self, roll: &Roll) -> Result<()> {
        let (rank, letter, mut letters) =
            (self.old.rank(), self.dated(roll.to_letter(ANSWER)), Vec::new());
        for other in (0..self.old.size()).filter(|&other| other != rank) {
            if let Ok(endpoint) = self.endpoint(other)? {
                letters.push((other, endpoint.send_sync(LETTER, letter.clone()).start()));
            }
        }
        let courtesy = Deadline::from(COURTESY).start();
        for (other, mut letter) in letters {
            if roll.is_out(other) {
                letter.test_until(courtesy);
            } else if !letter.test_until(self.deadline) {
                return Err(timeout(&[other]));
            }
        }
        Ok(())
    }

    fn dated(&self, letter: Vec<u8>) -> Vec<u8> {
        let (issued, _) = self.old.stream.collective_counts();
        [&issued.to_le_bytes()[..], &letter].concat()
    }

    fn send(&mut self, to: usize, letter: Vec<u8>) -> Result<()> {
        let letter = self.dated(letter);
        if let Ok(endpoint) = self.endpoint(to)? {
            drop(endpoint.send(LETTER, letter).start());
        }
        Ok(())
    }

    /// Merges a letter into `roll`, if one comes within a turn. Says whether `roll` is final.
    fn receive(&mut self, roll: &mut Roll, awaited: &[usize]) -> Result<bool> {
        if self.deadline.has_passed() {
            return Err(timeout(awaited));
        }
        let letter = self.old.stream.ask(TURN.into(), |fabric| {
            self.courier.progress();
            fabric.receive_letter()
        })?;
        let Some((date, [kind, theirs @ ..])) =
            letter.as_deref().and_then(<[u8]>::split_first_chunk)
        else {
            return Ok(false);
        };
        let (_, finished) = self.old.stream.collective_counts();
        if u64::from_le_bytes(*date) < finished {
            return Ok(false);
        }
        if *kind == ANSWER {
            roll.0.clear();
        }
        roll.merge(theirs, self.old.size()).map(|()| *kind == ANSWER)
    }

    /// A failure of this rank's own, such as a spent limit, says nothing about the other.
    fn is_gone(&mut self, rank: usize) -> Result<bool> {
        match self
            .endpoint(rank)?
            .as_ref()
            .map_or_else(|error| Some(error.clone()), Endpoint::error)
        {
            Some(error) if ErrorClass::of(&error) != ErrorClass::Remote => Err(error),
            error => Ok(error.is_some()),
        }
    }

    fn endpoint(&mut self, rank: usize) -> Result<&Result<Endpoint>> {
        if !self.endpoints.contains_key(&rank) {
            let address = self
                .old
                .stream
                .ask(self.deadline, |fabric| Ok(Some(fabric.address(rank).clone())))?;
            self.endpoints
                .insert(rank, self.courier.connect(&address.expect("it is known at once")));
        }
        Ok(&self.endpoints[&rank])
    }
}
