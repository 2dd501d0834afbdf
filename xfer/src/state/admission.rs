//! A connection's transfers in the order of their starting, and which of them may issue.
//!
//! The rest wait here, so that they cannot overflow the ucp endpoint's pending queue of 2^18
//! operations, however long the peer is stopped.

use std::collections::BTreeMap;

use rucx_ucs::table::Id;

/// The slots of a connection. One holds a transfer's full window, or `FRAGMENTS_PER_SLOT`.
const SLOTS: usize = 1024;
/// Fewer than a window, since a caller's connection must also have room for the list of memory.
const FRAGMENTS_PER_SLOT: usize = 32;

#[derive(Default)]
pub(super) struct Admission {
    /// The transfers in progress by their numbers, each with the slots that it needs.
    transfers: BTreeMap<u64, (Id, usize)>,
    started: u64,
    /// The number of the last transfer that has been allowed to issue.
    admitted: u64,
    slots_in_use: usize,
}

impl Admission {
    /// Queues a transfer whose notification has this many fragments, and returns its number.
    pub(super) fn push(&mut self, id: Id, fragments: usize) -> u64 {
        self.started += 1;
        self.transfers.insert(self.started, (id, fragments.div_ceil(FRAGMENTS_PER_SLOT).max(1)));
        self.started
    }

    /// Lets the oldest waiting transfers issue, as far as there are slots for them.
    pub(super) fn admit(&mut self) -> impl Iterator<Item = Id> {
        std::iter::from_fn(|| {
            let (&number, &(id, slots)) = self.transfers.range(self.admitted + 1..).next()?;
            (self.slots_in_use + slots <= SLOTS).then(|| {
                (self.admitted, self.slots_in_use) = (number, self.slots_in_use + slots);
                id
            })
        })
    }

    /// Frees a transfer's slots, and says whether it was here.
    pub(super) fn remove(&mut self, number: u64) -> bool {
        let Some((_, slots)) = self.transfers.remove(&number) else { return false };
        if number <= self.admitted {
            self.slots_in_use -= slots;
        }
        true
    }

    pub(super) fn oldest(&self) -> Option<Id> {
        self.transfers.values().next().map(|&(id, _)| id)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Removes all transfers, and returns them, oldest first.
    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Id> + use<> {
        self.slots_in_use = 0;
        std::mem::take(&mut self.transfers).into_values().map(|(id, _)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Fragment, MAX_NOTIFICATION};

    #[test]
    fn long_notifications_are_admitted_by_their_fragments_and_in_order() {
        let (mut admission, fragments) = (Admission::default(), Fragment::count(MAX_NOTIFICATION));
        let id = |number: u64| Id::from_bits(1 << 32 | number);
        (1..=600).for_each(|number| assert_eq!(admission.push(id(number), fragments), number));
        admission.push(id(601), 1);
        let first = admission.admit().count();
        assert!(first > 1 && first * fragments <= SLOTS * FRAGMENTS_PER_SLOT, "{first}");

        assert!(admission.remove(600) && admission.admit().next().is_none());
        let mut later = Vec::new();
        for number in 1..600 {
            assert!(admission.remove(number));
            later.extend(admission.admit());
        }
        assert_eq!(later, Vec::from_iter((first as u64 + 1..600).chain([601]).map(id)));
    }
}
