//! Recycled byte buffers, so that keeping a message allocates nothing in the steady state.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use rucx_ucs::Result;
use rucx_ucs::heap::{MemoryReserve, out_of_memory};

/// Every block starts on this boundary.
pub(crate) const ALIGNMENT: usize = 16;
const SMALLEST: usize = 64;
/// Larger blocks go back to the allocator.
const LARGEST: usize = 4 << 20;
const MAX_IDLE_BYTES: usize = 4 << 20;

/// Uninitialised memory that stays where it is, however the `Block` is moved.
#[derive(Debug)]
pub(crate) struct Block {
    start: NonNull<u8>,
    capacity: usize,
}

// SAFETY: a block owns its memory and has no other state.
unsafe impl Send for Block {}

impl Block {
    #[inline(never)]
    fn allocate(capacity: usize, reserve: &mut MemoryReserve) -> Result<Self> {
        reserve.spend(capacity)?;
        let layout = Layout::from_size_align(capacity, ALIGNMENT).ok();
        // SAFETY: `Pool::take` never asks for less than `SMALLEST` bytes.
        let start = layout.and_then(|layout| NonNull::new(unsafe { alloc::alloc(layout) }));
        start.map(|start| Self { start, capacity }).ok_or_else(|| out_of_memory(capacity))
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `allocate` got the memory with this layout, which it checked.
        unsafe {
            alloc::dealloc(
                self.as_ptr(),
                Layout::from_size_align_unchecked(self.capacity, ALIGNMENT),
            );
        }
    }
}

/// Idle blocks, in four size classes for each power of two.
#[derive(Debug, Default)]
pub(crate) struct Pool {
    classes: Vec<Vec<Block>>,
    idle_bytes: usize,
    pub(crate) reserve: MemoryReserve,
}

/// The class that serves `len` bytes, and the capacity of its blocks.
#[inline]
fn class_of(len: usize) -> (usize, usize) {
    let last = len.max(SMALLEST) - 1;
    let shift = last.ilog2() as usize - 2;
    (4 * shift + (last >> shift) - 19, ((last >> shift) + 1) << shift)
}

impl Pool {
    /// A block of at least `len` bytes.
    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> Result<Block> {
        if len > LARGEST {
            return Block::allocate(len, &mut self.reserve);
        }
        let (class, capacity) = class_of(len);
        match self.classes.get_mut(class).and_then(Vec::pop) {
            Some(block) => {
                self.idle_bytes -= capacity;
                Ok(block)
            }
            None => Block::allocate(capacity, &mut self.reserve),
        }
    }

    #[inline]
    pub(crate) fn give(&mut self, block: Block) {
        // A sanitizer notices the use of a message that is gone only if its block is freed.
        if self.idle_bytes + block.capacity > MAX_IDLE_BYTES || cfg!(fuzzing) {
            return;
        }
        let (class, _) = class_of(block.capacity);
        if class >= self.classes.len() {
            self.classes.resize_with(class + 1, Vec::new);
        }
        self.idle_bytes += block.capacity;
        self.classes[class].push(block);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_fits_its_lengths_and_wastes_under_a_quarter() {
        assert_eq!(class_of(0), (0, SMALLEST));
        for len in (SMALLEST..5000).chain([LARGEST - 1, LARGEST]) {
            let (class, capacity) = class_of(len);
            assert!(len <= capacity && capacity < len + len / 4, "{len} gets {capacity}");
            assert_eq!(class_of(capacity), (class, capacity));
            assert_eq!(class_of(capacity + 1).0, class + 1);
        }
    }

    #[test]
    fn blocks_are_reused_and_an_absurd_length_is_an_error() {
        let mut pool = Pool::default();
        let block = pool.take(1000).unwrap();
        let start = block.as_ptr();
        pool.give(block);
        assert_eq!(pool.take(999).unwrap().as_ptr(), start);
        assert_eq!(pool.take(usize::MAX).unwrap_err().status(), rucx_ucs::Status::NoMemory);
    }
}
