//! The allocations, for pointer queries while a long kernel keeps the driver's lock.
//!
//! Nothing can change them meanwhile, and a real driver answers without waiting for the GPU.

use std::sync::Mutex;

use crate::memory::{Allocation, Memory};

static ALLOCATIONS: Mutex<Option<Vec<Allocation>>> = Mutex::new(None);

/// Runs `kernel`, during which [`find`] answers.
pub(crate) fn during<T>(memory: &Memory, kernel: impl FnOnce() -> T) -> T {
    *ALLOCATIONS.lock().unwrap() = Some(memory.iter().map(Allocation::description).collect());
    let result = kernel();
    *ALLOCATIONS.lock().unwrap() = None;
    result
}

/// `None` unless such a kernel is running.
pub(crate) fn find(address: u64) -> Option<Option<Allocation>> {
    let allocations = ALLOCATIONS.lock().unwrap();
    Some(allocations.as_ref()?.iter().find(|it| it.holds(address, 1)).map(Allocation::description))
}
