//! The cached ranges. They may overlap, but none contains another, so sorting by start also sorts
//! by end.
//!
//! Neighbours are not merged: each merge would register all of both again.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::RegionSlice;

/// Each entry uses memory keys of the adapter, and a miss scans all entries.
const MAX_ENTRIES: usize = 1024;

#[derive(Default)]
pub(super) struct Entries {
    by_start: BTreeMap<usize, Entry>,
    uses: u64,
}

struct Entry {
    end: usize,
    memory: RegionSlice,
    last_use: u64,
}

impl Entry {
    /// The kernel charges the pages once for each adapter.
    fn pinned_bytes(&self) -> usize {
        self.memory.len() * self.memory.owner.pins.iter().count()
    }

    fn is_idle(&self) -> bool {
        std::sync::Arc::strong_count(&self.memory.owner) == 1
    }
}

impl Entries {
    /// The entry that contains all of `pages`.
    pub(super) fn find(&mut self, pages: &Range<usize>) -> Option<RegionSlice> {
        let (_, entry) = self.by_start.range_mut(..=pages.start).next_back()?;
        self.uses += 1;
        (entry.end >= pages.end).then(|| {
            entry.last_use = self.uses;
            entry.memory.clone()
        })
    }

    /// Adds a range that no entry contains, and removes the entries that it contains.
    pub(super) fn insert(&mut self, memory: RegionSlice) {
        let (start, end) = (memory.as_ptr().addr(), memory.as_ptr().addr() + memory.len());
        while let Some((&inner, entry)) = self.by_start.range(start..).next()
            && entry.end <= end
        {
            self.by_start.remove(&inner);
        }
        self.by_start.insert(start, Entry { end, memory, last_use: self.uses });
    }

    /// Removes the entries that overlap `pages`. An entry in use stays registered until that use
    /// ends.
    pub(super) fn remove(&mut self, pages: &Range<usize>) {
        while let Some((&start, entry)) = self.by_start.range(..pages.end).next_back()
            && entry.end > pages.start
        {
            self.by_start.remove(&start);
        }
    }

    /// Evicts the idle entries that were used longest ago, until the rest pin at most `bytes` and
    /// there is room for one more. Says whether that is so.
    pub(super) fn shrink_to(&mut self, bytes: usize) -> bool {
        let mut pinned: usize = self.by_start.values().map(Entry::pinned_bytes).sum();
        while pinned > bytes || self.by_start.len() >= MAX_ENTRIES {
            let idle = self.by_start.iter().filter(|(_, entry)| entry.is_idle());
            let Some((&start, entry)) = idle.min_by_key(|(_, entry)| entry.last_use) else {
                return false;
            };
            pinned = pinned.saturating_sub(entry.pinned_bytes());
            self.by_start.remove(&start);
        }
        true
    }

    /// Evicts every idle entry, and says whether there was one.
    pub(super) fn evict_idle(&mut self) -> bool {
        let before = self.by_start.len();
        self.by_start.retain(|_, entry| !entry.is_idle());
        self.by_start.len() < before
    }
}
