//! One allocation of a back end, with all that is needed to free it.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Device, Placement};

/// An allocation's memory, which the quarantine can keep after the allocation is gone.
#[derive(Clone, Debug)]
pub(super) struct Block {
    pub(super) device: Arc<dyn Device>,
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    pub(super) placement: Placement,
}

// SAFETY: a block names memory that any thread may free, and its device is `Send + Sync`.
unsafe impl Send for Block {}
// SAFETY: as above; `&self` only gives out the address.
unsafe impl Sync for Block {}

impl Block {
    pub(super) fn free(self) {
        if let Some(len) = NonZeroUsize::new(self.len) {
            // SAFETY: only a dropped allocation gives its block away, to the quarantine, which calls
            // this once, when no copy can touch it.
            unsafe { self.device.free(self.start, len, self.placement) };
        }
    }
}
