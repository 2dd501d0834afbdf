//! The allocator of the [pool](super::pool)'s pages, and the pages that each connection holds.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Acquire;

use super::layout::{POOL_BYTES, RingLayout, Rings};
use super::words::Words;

/// The unit of allocation, whatever the size of the kernel's pages.
pub(super) const PAGE: usize = 4096;

pub(super) const WORDS: usize = POOL_BYTES / PAGE / 64;

/// A run of pages within one word of a [`FreePages`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Block {
    first: usize,
    pub(super) pages: usize,
}

impl Block {
    pub(super) fn offset(self) -> usize {
        self.first * PAGE
    }

    fn mask(self) -> u64 {
        ((1 << self.pages) - 1) << (self.first % 64)
    }
}

/// A bit for each free page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FreePages([u64; WORDS]);

impl FreePages {
    pub(super) const ALL: Self = Self([u64::MAX; WORDS]);

    /// The first fit in the first of `words` that has one, so that few pages are ever touched.
    pub(super) fn find(
        &self,
        mut words: impl Iterator<Item = usize>,
        pages: usize,
    ) -> Option<Block> {
        words.find_map(|word| {
            let free = self.0[word];
            let starts = (1..pages).fold(free, |starts, shift| starts & free >> shift);
            let first = 64 * word + starts.trailing_zeros() as usize;
            (starts != 0).then_some(Block { first, pages })
        })
    }

    pub(super) fn find_anywhere(&self, pages: usize) -> Option<Block> {
        self.find((0..WORDS).rev(), pages)
    }

    pub(super) fn remove(&mut self, block: Block) {
        self.0[block.first / 64] &= !block.mask();
    }

    pub(super) fn insert(&mut self, block: Block) {
        self.0[block.first / 64] |= block.mask();
    }
}

/// The blocks that one receiver has not freed yet, each with the line number of its record.
pub(super) struct Leases {
    layout: RingLayout,
    pub(super) blocks: VecDeque<(u64, Block)>,
    pub(super) pages: usize,
    /// Whether the connection is among the pool's holders.
    pub(super) is_listed: bool,
}

impl Leases {
    pub(super) fn new(layout: RingLayout) -> Self {
        Self { layout, blocks: VecDeque::new(), pages: 0, is_listed: false }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Frees the blocks that the receiver has credited. One that overstates its credits corrupts
    /// only its own messages.
    pub(super) fn collect(&mut self, rings: &Rings, free: &mut FreePages) {
        if !self.is_empty() {
            self.release_before(rings.load(self.layout.lines_freed(), Acquire), free);
        }
    }

    pub(super) fn release_before(&mut self, end: u64, free: &mut FreePages) {
        while let Some((_, block)) = self.blocks.pop_front_if(|(line, _)| *line < end) {
            self.pages -= block.pages;
            free.insert(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::layout::MAX_MESSAGE;
    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_come_back() {
        rucx_testkit::for_seeds(4, |rng| {
            let (mut free, mut taken) = (FreePages::ALL, Vec::<Block>::new());
            for _ in 0..2000 {
                match free.find_anywhere(rng.usize(1..=MAX_MESSAGE.div_ceil(PAGE))) {
                    Some(block) => {
                        let end = |block: &Block| block.first + block.pages;
                        assert!(end(&block) * PAGE <= POOL_BYTES);
                        assert!(
                            taken
                                .iter()
                                .all(|it| end(it) <= block.first || end(&block) <= it.first)
                        );
                        free.remove(block);
                        taken.push(block);
                    }
                    None => free.insert(taken.swap_remove(rng.usize(..taken.len()))),
                }
            }
            taken.into_iter().for_each(|block| free.insert(block));
            assert_eq!(free, FreePages::ALL);
        });
    }
}
