//! A peer's allocation that is mapped here, with all that an access needs resolved in advance.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::buffer::is_live;
use super::{RegionSlice, Segment, SpanMut};

/// A peer's allocation, [mapped](crate::Core::map) into this process. An access is a load or a store
/// through [`span`](Self::span), and then a look at [`is_revoked`](Self::is_revoked).
#[derive(Clone, Debug)]
pub struct Mapping {
    memory: RegionSlice,
    /// The allocation's state word, which `memory` keeps mapped.
    state: NonNull<AtomicU64>,
    needs_no_fence: u64,
    /// The word that is odd while the peer's worker sleeps, which `_peer_page` keeps mapped.
    sleep: NonNull<AtomicU64>,
    _peer_page: Option<Arc<Segment>>,
}

// SAFETY: the pointers lead to atomics, in memory that the other fields keep.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `peer` is a page of the peer's, and the offset in it of the word that says whether it sleeps.
    ///
    /// # Panics
    ///
    /// If `memory` is not an allocation, or the page has no such word.
    pub(crate) fn new(memory: RegionSlice, peer: Option<(Arc<Segment>, usize)>) -> Self {
        static MAY_SLEEP: AtomicU64 = AtomicU64::new(1);
        let allocation = memory.owner.allocation().expect("only allocations are mapped");
        let (state, needs_no_fence) = (allocation.state().into(), allocation.needs_no_fence);
        let sleep = peer.as_ref().map_or(&MAY_SLEEP, |(page, offset)| page.word(*offset)).into();
        Self { memory, state, needs_no_fence, sleep, _peer_page: peer.map(|(page, _)| page) }
    }

    /// All of the allocation.
    #[inline(always)]
    pub fn span(&self) -> SpanMut<'_> {
        // SAFETY: `memory` keeps the pages mapped for writing, and no reference covers them.
        unsafe {
            SpanMut::from_raw_parts(self.memory.as_ptr(), self.memory.len(), Default::default())
        }
    }

    /// As [`RegionSlice::is_revoked`].
    #[inline(always)]
    pub fn is_revoked(&self) -> bool {
        // SAFETY: `memory` keeps the word mapped.
        !is_live(unsafe { self.state.as_ref() }, self.needs_no_fence)
    }

    /// Whether the peer must be [woken](crate::Core::wake_peer) to see an atomic that was just applied.
    #[inline(always)]
    pub fn is_peer_asleep(&self) -> bool {
        // SAFETY: `_peer_page` keeps the word mapped.
        unsafe { self.sleep.as_ref() }.load(SeqCst) % 2 == 1
    }
}

impl From<Mapping> for RegionSlice {
    fn from(mapping: Mapping) -> Self {
        mapping.memory
    }
}
