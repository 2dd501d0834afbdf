//! Which slots of one table belong to each entry of another, so that ending an endpoint or a
//! request costs what it owns, and not a search of the whole worker.
//!
//! A slot is not unlinked when it is freed. It stays listed until it gets another owner or its list
//! is read, so one that is reused for the same owner costs a comparison.

const NONE: u32 = u32::MAX;
const UNLISTED: Link = Link { owner: NONE, previous: NONE, next: NONE };

#[derive(Clone, Copy)]
struct Link {
    owner: u32,
    previous: u32,
    next: u32,
}

/// Slots and owners are named by the indices of their ids.
#[derive(Default)]
pub(crate) struct OwnerIndex {
    links: Vec<Link>,
    /// The slot that joined last, by owner.
    heads: Vec<u32>,
}

impl OwnerIndex {
    #[inline(always)]
    pub(crate) fn assign(&mut self, slot: usize, owner: usize) {
        if self.links.get(slot).is_none_or(|link| link.owner != owner as u32) {
            self.relink(slot, owner);
        }
    }

    #[inline(never)]
    fn relink(&mut self, slot: usize, owner: usize) {
        if slot >= self.links.len() {
            self.links.resize(slot + 1, UNLISTED);
        }
        if owner >= self.heads.len() {
            self.heads.resize(owner + 1, NONE);
        }
        self.unlink(slot);
        let next = std::mem::replace(&mut self.heads[owner], slot as u32);
        self.links[slot] = Link { owner: owner as u32, previous: NONE, next };
        if next != NONE {
            self.links[next as usize].previous = slot as u32;
        }
    }

    fn unlink(&mut self, slot: usize) {
        let Link { owner, previous, next } = std::mem::replace(&mut self.links[slot], UNLISTED);
        if previous != NONE {
            self.links[previous as usize].next = next;
        } else if owner != NONE {
            self.heads[owner as usize] = next;
        }
        if next != NONE {
            self.links[next as usize].previous = previous;
        }
    }

    /// What `look_up` finds in the owner's slots. It must find nothing in one that has been freed
    /// or is another's by now.
    pub(crate) fn collect<T>(
        &mut self,
        owner: usize,
        mut look_up: impl FnMut(usize) -> Option<T>,
    ) -> Vec<T> {
        let (mut found, mut next) = (Vec::new(), self.heads.get(owner).copied().unwrap_or(NONE));
        while next != NONE {
            let slot = next as usize;
            next = self.links[slot].next;
            match look_up(slot) {
                Some(value) => found.push(value),
                None => self.unlink(slot),
            }
        }
        found.reverse();
        found
    }
}

#[cfg(test)]
mod tests {
    use rucx_testkit::for_seeds;

    use super::*;

    #[test]
    fn it_finds_what_a_search_would() {
        for_seeds(20, |rng| {
            let (mut by_owner, mut owners) = (OwnerIndex::default(), [None; 40]);
            for _ in 0..2000 {
                let (slot, owner) = (rng.usize(..owners.len()), rng.usize(..5));
                match rng.u8(..4) {
                    0 => owners[slot] = None,
                    1 => {
                        let look_up = |slot: usize| (owners[slot] == Some(owner)).then_some(slot);
                        let mut found = by_owner.collect(owner, look_up);
                        found.sort_unstable();
                        assert_eq!(found, Vec::from_iter((0..owners.len()).filter_map(look_up)));
                    }
                    _ => {
                        owners[slot] = Some(owner);
                        by_owner.assign(slot, owner);
                    }
                }
            }
        });
    }
}
