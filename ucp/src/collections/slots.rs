//! A table for the records that every message makes and frees.
//!
//! Unlike a slab, it builds a record in its slot and leaves it there when it is freed. Moving a whole
//! record in and out would cost as much as the rest of a small message.

use rucx_ucs::table::Id;

/// The lowest bit of an id's generation. It is set in every id that is issued, so none is zero.
const ISSUED: u64 = 1 << 32;
const NO_SLOT: u32 = u32::MAX;

struct Slot<T> {
    /// In a vacant slot, the index of the next vacant one. That is never its own, so no id matches it.
    id: u64,
    record: T,
}

/// A record must own nothing by the time that it is [freed](Self::free).
pub(crate) struct Slots<T> {
    slots: Vec<Slot<T>>,
    vacant: u32,
    generation: u32,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: NO_SLOT, generation: 1 }
    }
}

impl<T: Default> Slots<T> {
    /// Adds the record that `make` returns.
    #[inline(always)]
    pub(crate) fn insert_with(&mut self, make: impl FnOnce() -> T) -> (Id, &mut T) {
        if self.is_full() {
            self.grow();
        }
        let id = u64::from(self.generation) << 32 | u64::from(self.vacant);
        let slot = &mut self.slots[self.vacant as usize];
        self.generation = self.generation.wrapping_add(2);
        self.vacant = std::mem::replace(&mut slot.id, id) as u32;
        std::mem::forget(std::mem::replace(&mut slot.record, make()));
        (Id::from_bits(id), &mut slot.record)
    }

    /// Adds a vacant slot to a table that is full.
    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        self.vacant = self.slots.len() as u32;
        self.slots.push(Slot { id: NO_SLOT.into(), record: T::default() });
    }
}

impl<T> Slots<T> {
    /// Whether the next record needs a new slot.
    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.vacant as usize >= self.slots.len()
    }

    /// The id that the next record will get.
    #[inline(always)]
    pub(crate) fn next_id(&self) -> Id {
        let index = u64::from(self.vacant).min(self.slots.len() as u64);
        Id::from_bits(u64::from(self.generation) << 32 | index)
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: Id) -> Option<&T> {
        self.slots.get(id.index()).filter(|slot| slot.id == id.to_bits()).map(|slot| &slot.record)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let slot = self.slots.get_mut(id.index()).filter(|slot| slot.id == id.to_bits())?;
        Some(&mut slot.record)
    }

    /// Frees a record, and lends it so that the caller can take what it owns.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: Id) -> Option<&mut T> {
        let slot = self.slots.get_mut(id.index()).filter(|slot| slot.id == id.to_bits())?;
        slot.id = std::mem::replace(&mut self.vacant, id.index() as u32).into();
        Some(&mut slot.record)
    }

    /// The record whose id has this index, and that id.
    pub(crate) fn at(&self, index: usize) -> Option<(Id, &T)> {
        let slot = self.slots.get(index).filter(|slot| slot.id & ISSUED != 0)?;
        Some((Id::from_bits(slot.id), &slot.record))
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter(|slot| slot.id & ISSUED != 0).map(|slot| &mut slot.record)
    }

    /// Counts the records, one by one.
    pub(crate) fn len(&self) -> usize {
        self.slots.iter().filter(|slot| slot.id & ISSUED != 0).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_made_up_id_names_nothing() {
        let mut table = Slots::default();
        let ids = [1, 2, 3].map(|record| table.insert_with(|| record).0);
        assert_eq!(ids.map(|id| table.free(id).copied()), [Some(1), Some(2), Some(3)]);
        assert!((0..4).map(Id::from_bits).chain(ids).all(|id| table.get(id).is_none()));
        let next = table.next_id();
        assert_eq!((table.insert_with(|| 4).0, next.index()), (next, ids[2].index()));
        assert_eq!((table.get(ids[2]), table.get(next), table.len()), (None, Some(&4), 1));
    }
}
