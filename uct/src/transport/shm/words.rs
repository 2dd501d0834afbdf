//! A trait for the shared memory under the ring and the wake page, so that loom can replace it.

use std::sync::atomic::{Ordering, compiler_fence, fence};

use crate::memory::MaskedSegment;
use crate::memory::fence::heavy_fence;

/// 64-bit words at byte offsets. A peer may store anything in any of them.
pub(super) trait Words {
    /// The cache lines in a ring; a power of two.
    const RING_LINES: usize = super::layout::RING_LINES;
    /// The messages in a row, with the receiver polling, after which a sender drops its fence.
    const STREAK: u32 = 256;

    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    /// Acquires the first word of the cache line at `offset`, and then loads the second.
    #[inline(always)]
    fn load_pair(&self, offset: usize) -> (u64, u64) {
        (self.load(offset, Ordering::Acquire), self.load(offset + 8, Ordering::Relaxed))
    }

    /// Stores the second word of the cache line at `offset`, and then releases the first.
    #[inline(always)]
    fn store_pair(&self, offset: usize, first: u64, second: u64) {
        self.store(offset + 8, second, Ordering::Relaxed);
        self.store(offset, first, Ordering::Release);
    }

    fn swap(&self, offset: usize, value: u64) -> u64;
    fn set_bits(&self, offset: usize, bits: u64);
    /// A store-load fence.
    fn fence(&self);
    /// Costs nothing, and acts as a store-load fence only together with a peer's
    /// [`heavy_fence`](Self::heavy_fence).
    fn light_fence(&self);
    fn heavy_fence(&self);
}

impl<const BYTES: usize> Words for MaskedSegment<BYTES> {
    #[inline(always)]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.word(offset).load(order)
    }

    #[inline(always)]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).store(value, order);
    }

    #[inline(always)]
    fn load_pair(&self, offset: usize) -> (u64, u64) {
        let [first, second] = self.pair(offset);
        (first.load(Ordering::Acquire), second.load(Ordering::Relaxed))
    }

    #[inline(always)]
    fn store_pair(&self, offset: usize, first: u64, second: u64) {
        let pair = self.pair(offset);
        pair[1].store(second, Ordering::Relaxed);
        pair[0].store(first, Ordering::Release);
    }

    fn swap(&self, offset: usize, value: u64) -> u64 {
        self.word(offset).swap(value, Ordering::AcqRel)
    }

    fn set_bits(&self, offset: usize, bits: u64) {
        self.word(offset).fetch_or(bits, Ordering::AcqRel);
    }

    #[inline(always)]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    #[inline(always)]
    fn light_fence(&self) {
        compiler_fence(Ordering::SeqCst);
    }

    fn heavy_fence(&self) {
        heavy_fence();
    }
}
