//! New communicators from an old one: by splitting it, or by shrinking it to those that are left.

use std::collections::BTreeMap;
use std::sync::PoisonError;

use rucx_ucs::wire::Reader;
use rucx_ucs::{Deadline, Result};

use super::Communicator;
use crate::engine::Resources;
use crate::error::invalid_argument;
use crate::local::MAX_RECORD;
use crate::shrink::{Shrink, Successor};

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
        let resources = color
            .map(|_| Resources::new(&self.sequencer.worker()?))
            .transpose()
            .map_err(|error| self.sequencer.fail(error))?;
        let record = |(color, resources): (u32, &Resources)| {
            [&color.to_le_bytes()[..], &key.to_le_bytes(), &resources.address()].concat()
        };
        let records = self.all_gather_bytes(
            &color.zip(resources.as_ref()).map(record).unwrap_or_default(),
            deadline,
        )?;
        let Some(resources) = resources else { return Ok(None) };

        let mut addresses = BTreeMap::from([((key, self.rank()), resources.address())]);
        for (rank, record) in records.iter().enumerate().filter(|(_, record)| !record.is_empty()) {
            let mut reader = Reader::new(record, "colour of a rank");
            if Some(reader.u32()?) == color && rank != self.rank() {
                addresses.insert((reader.u64()? as i64, rank), reader.rest().to_vec());
            }
        }
        let rank = addresses.range(..(key, self.rank())).count();
        let addresses = Vec::from_iter(addresses.into_values());
        let mut part =
            Self::assemble(self.context(), resources, (rank, self.device()), &addresses, deadline)?;
        part.tombstones = self.inherited_tombstones();
        Ok(Some(part))
    }

    /// Makes a communicator of the ranks that are left, in their old order. It works whether or not
    /// this one has failed, and needs nothing from those that it leaves out.
    ///
    /// It leaves out the ranks that any caller names in `excluded`, and those that the kernel reports
    /// dead or gone. All others must call it, and they all get the same outcome. A rank that is
    /// stopped or late is waited for, so name one that is stuck, on every caller.
    ///
    /// Ranks that cannot be reached may be alive. They are left out only if the rest are a majority
    /// of the ranks that are neither excluded nor dead, so at most one side of a partition goes on.
    ///
    /// Once the ranks have agreed, each gets the new communicator. If one dies right then, that
    /// communicator has failed, and is the one to shrink next.
    ///
    /// # Errors
    ///
    /// After [`TimedOut`](crate::Status::TimedOut), or [`Unreachable`](crate::Status::Unreachable)
    /// for want of a majority, calling it again resumes the same agreement.
    /// [`Rejected`](crate::Status::Rejected) means that the others have gone on without this rank.
    pub fn shrink(&self, excluded: &[usize], deadline: impl Into<Deadline>) -> Result<Self> {
        let shrink = || {
            excluded.iter().try_for_each(|&rank| self.check_rank("excluded rank", rank))?;
            if excluded.contains(&self.rank()) {
                return Err(invalid_argument("an excluded rank does not call shrink".into()));
            }
            let (deadline, place) = (deadline.into().start(), (self.rank(), self.size()));
            let mut history = self.shrinks.lock().unwrap_or_else(PoisonError::into_inner);
            let Successor { sequencer, rank, size, tombstone } =
                Shrink::new(&self.sequencer, self.context(), place, &mut history, deadline)?
                    .run(excluded)?;
            let mut successor = Self::new(self.context(), sequencer, (rank, self.device()), size);
            successor.tombstones = self.inherited_tombstones();
            successor.tombstones.extend(tombstone);
            Ok(successor)
        };
        self.note(shrink())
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
