//! Symmetric windows: an array of the same type and length on every rank, mapped ahead of use.

use std::ops::Deref;

use rucx_ucp::RemoteKey;
use rucx_ucs::wire::Reader;
use rucx_ucs::{Deadline, Result};

use super::{Array, Communicator};
use crate::Element;
use crate::call::{Collective, Signature, agree};
use crate::error::{lost, timeout};

/// This rank's part of a [window](Communicator::register_window). It derefs to an [`Array`].
#[derive(Debug)]
pub struct Window<T: Element> {
    own: Array<T>,
    /// By rank.
    parts: Vec<Option<Array<T>>>,
}

impl Communicator {
    /// Makes a window of `array`, which has the same type and length on every rank. All ranks call it.
    ///
    /// The ranks of each host map each other's parts now, so that no collective on the window waits
    /// for that, or makes a staging copy. An array that was not [allocated](Self::allocate) is
    /// copied into one that is, and the window is that copy. It must be host memory.
    pub fn register_window<T: Element>(
        &self,
        array: &Array<T>,
        deadline: impl Into<Deadline>,
    ) -> Result<Window<T>> {
        let deadline = deadline.into().start();
        let find = |array: &Array<T>| {
            self.context().uct().find_allocation(array.bytes().as_ptr(), array.bytes().len())
        };
        // The other ranks are waiting for this one, so they must hear of any failure.
        let fail = |error| self.sequencer.fail(error);
        let is_copy = find(array).is_none();
        let own = if is_copy { self.allocate(array.len()).map_err(fail)? } else { array.clone() };

        let signature = Signature {
            data_type: T::DATA_TYPE,
            count: own.len(),
            ..Signature::of(Collective::Barrier)
        };
        let mut record = signature.header().map(u64::to_le_bytes).concat();
        if let Some((_, key, offset)) = find(&own) {
            record.extend((offset as u64).to_le_bytes().into_iter().chain(key.to_bytes()));
        }
        let records = self.all_gather_bytes(&record, deadline)?;
        let mut places = Vec::new();
        for (rank, record) in records.iter().enumerate() {
            let mut reader = Reader::new(record, "description of a window");
            self.note(agree(
                rank,
                [reader.u64()?, reader.u64()?],
                self.rank(),
                signature.header(),
            ))?;
            places.push(reader);
        }

        // Only now have the operations that were issued earlier finished with the array.
        if is_copy {
            own.bytes().span_mut().copy_from(array.bytes().span()).map_err(fail)?;
        }
        let mut parts = vec![None; self.size()];
        parts[self.rank()] = Some(own.clone());
        for rank in self.sequencer.neighbours().into_iter().filter(|&rank| rank != self.rank()) {
            let Ok(offset) = places[rank].u64() else { continue };
            let mapped = self.map(rank, places[rank].rest(), deadline);
            let part = mapped.and_then(|whole| whole.slice(offset as usize, own.bytes().len()));
            parts[rank] = Some(Array::mapped(part.map_err(fail)?));
        }
        self.barrier().wait(deadline)?;
        Ok(Window { own, parts })
    }

    /// Ends a window once every rank has called this, and returns this rank's part.
    pub fn deregister_window<T: Element>(
        &self,
        window: Window<T>,
        deadline: impl Into<Deadline>,
    ) -> Result<Array<T>> {
        self.barrier().wait(deadline).map(|()| window.own)
    }

    fn map(&self, rank: usize, key: &[u8], deadline: Deadline) -> Result<rucx_ucp::RegionSlice> {
        let key = RemoteKey::from_bytes(key)?;
        let mapped = self
            .sequencer
            .poll_for(deadline, |p2p| p2p.map(rank, &key).map_err(|error| lost(rank, error)))?;
        mapped.ok_or_else(|| timeout(&[rank]))
    }
}

impl<T: Element> Window<T> {
    /// The part of `rank`, to read and write directly, if that rank shares memory with this one.
    /// A [barrier](Communicator::barrier) orders such accesses.
    pub fn part_of(&self, rank: usize) -> Option<&Array<T>> {
        self.parts.get(rank)?.as_ref()
    }
}

impl<T: Element> Deref for Window<T> {
    type Target = Array<T>;

    fn deref(&self) -> &Array<T> {
        &self.own
    }
}
