//! A slab whose ids carry a generation, so that a stale id never names a newer entry.

/// The name of an entry in a [`Table`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(u64);

impl Id {
    /// A small number that no other live entry has, for side tables.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as u32 as usize
    }

    /// The id as a number. It is never zero.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The id with this number. Any number is harmless: a table checks it.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// Entries with generation-checked ids. Freed slots are reused, so a steady load allocates nothing.
#[derive(Debug)]
pub struct Table<T> {
    slots: slab::Slab<(Id, T)>,
    generation: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: slab::Slab::new(), generation: 0 }
    }
}

impl<T> Table<T> {
    /// Adds an entry.
    #[inline]
    pub fn insert(&mut self, value: T) -> Id {
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        let slot = self.slots.vacant_entry();
        let id = Id(u64::from(self.generation) << 32 | slot.key() as u64);
        slot.insert((id, value));
        id
    }

    /// As [`insert`](Self::insert), for large entries: a full table grows by a sixteenth, where it
    /// would double.
    pub fn insert_large(&mut self, value: T) -> Id {
        if self.slots.len() == self.slots.capacity() {
            self.slots.reserve_exact(self.slots.len() / 16 + 4);
        }
        self.insert(value)
    }

    /// The entry, unless it has been removed.
    #[inline(always)]
    pub fn get(&self, id: Id) -> Option<&T> {
        match self.slots.get(id.index()) {
            Some((own, value)) if *own == id => Some(value),
            _ => None,
        }
    }

    /// The entry, unless it has been removed.
    #[inline(always)]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        match self.slots.get_mut(id.index()) {
            Some((own, value)) if *own == id => Some(value),
            _ => None,
        }
    }

    /// The entry whose id has this [index](Id::index).
    #[inline]
    pub fn at_mut(&mut self, index: usize) -> Option<&mut T> {
        self.slots.get_mut(index).map(|slot| &mut slot.1)
    }

    /// The entry whose id has this [index](Id::index), with that id.
    #[inline]
    pub fn at(&self, index: usize) -> Option<(Id, &T)> {
        self.slots.get(index).map(|(id, value)| (*id, value))
    }

    /// Takes the entry out.
    #[inline]
    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.get(id)?;
        Some(self.slots.remove(id.index()).1)
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether there is no entry.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Every entry with its id.
    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.slots.iter().map(|(_, (id, value))| (*id, value))
    }

    /// Every entry with its id.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Id, &mut T)> {
        self.slots.iter_mut().map(|(_, (id, value))| (*id, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_id_misses_the_entry_that_took_its_slot() {
        let mut table = Table::default();
        let old = table.insert("old");
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new");
        assert_eq!(old.index(), new.index());
        assert_eq!((table.get(old), table.get(new)), (None, Some(&"new")));
        assert_eq!(table.remove(old), None);
    }
}
