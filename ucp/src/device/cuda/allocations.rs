//! Remembers rucx's allocations by buffer id. `cudaDeviceReset` frees them, and their addresses may
//! then be the program's.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, PoisonError};

use super::pointer::Pointer;

/// By address: the id of the latest allocation there, and how many have not been freed.
static OWN: Mutex<BTreeMap<u64, (u64, usize)>> = Mutex::new(BTreeMap::new());

pub(super) fn note(address: u64) {
    let id = Pointer::at(address).map_or(0, |pointer| pointer.id);
    let mut own = OWN.lock().unwrap_or_else(PoisonError::into_inner);
    let (latest, count) = own.entry(address).or_default();
    (*latest, *count) = (id, *count + 1);
}

/// The allocation to free for a block at `address`, if it still exists and no other block has it.
pub(super) fn take(address: u64) -> Option<Pointer> {
    let mut own = OWN.lock().unwrap_or_else(PoisonError::into_inner);
    let Entry::Occupied(mut entry) = own.entry(address) else { return None };
    entry.get_mut().1 -= 1;
    let (id, _) = (entry.get().1 == 0).then(|| entry.remove())?;
    Pointer::at(address).filter(|pointer| pointer.id == id)
}
