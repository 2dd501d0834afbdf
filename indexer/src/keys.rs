//! Where a sequence's keys are, in any layout.

use crate::error::require;
use crate::kernel::{PAGE_UNIT, RawKeys};
use crate::lengths::Lengths;
use crate::tensor::Integers;
use crate::{Result, Tensor};

const MAX_PAGE_SIZE: usize = 1024;

/// The bytes of `k` or `k_descale`. Keys that are not paged are all in page 0.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) page_stride: usize,
    pub(crate) key_step: usize,
}

impl<'a> Strided<'a> {
    #[inline]
    fn starting_at(&self, page: usize, key: usize) -> &'a [u8] {
        &self.bytes[page * self.page_stride + key * self.key_step..]
    }
}

/// A block table and the pages that it refers to.
#[derive(Clone, Copy)]
pub(crate) struct Paging<'a> {
    table: Integers<'a>,
    entries_per_sequence: usize,
    pub(crate) pages: usize,
    pub(crate) page_size: usize,
}

impl<'a> Paging<'a> {
    pub(crate) fn check(
        table: Tensor<'a>,
        batch: usize,
        pages: usize,
        page_size: usize,
    ) -> Result<Self> {
        require!(
            page_size.is_multiple_of(PAGE_UNIT) && page_size <= MAX_PAGE_SIZE,
            Shape,
            "k",
            "has pages of {page_size} keys, expected a multiple of {PAGE_UNIT} \
             up to {MAX_PAGE_SIZE}"
        );
        let entries_per_sequence = table.sizes("block_table", &["batch", "pages"])?[1];
        let table = table.integers("block_table", &[batch, entries_per_sequence])?;
        Ok(Self { table, entries_per_sequence, pages, page_size })
    }

    /// The keys that a sequence has room for.
    pub(crate) fn room(&self) -> usize {
        self.entries_per_sequence * self.page_size
    }

    /// The table's entries for the first `keys` keys of a sequence.
    pub(crate) fn used_pages(self, sequence: usize, keys: usize) -> impl Iterator<Item = i32> {
        let first = sequence * self.entries_per_sequence;
        (0..keys.div_ceil(self.page_size)).map(move |entry| self.table.get(first + entry))
    }

    pub(crate) fn check_used_pages(&self, lengths: &Lengths<'_>) -> Result<()> {
        for (number, sequence) in lengths.sequences().enumerate() {
            for (entry, page) in self.used_pages(number, sequence.keys).enumerate() {
                require!(
                    usize::try_from(page).is_ok_and(|page| page < self.pages),
                    Value,
                    "block_table",
                    "is {page} at [{number}, {entry}], expected a page from 0 to {}",
                    self.pages - 1
                );
            }
        }
        Ok(())
    }
}

/// The checked keys of a batch.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub(crate) elements: Strided<'a>,
    pub(crate) scales: Strided<'a>,
    pub(crate) paging: Option<Paging<'a>>,
}

impl<'a> Keys<'a> {
    /// The `count` keys of a sequence from `position` on, which must be in one page.
    #[inline]
    pub(crate) fn locate(
        &self,
        lengths: &Lengths<'_>,
        sequence: usize,
        position: usize,
        count: usize,
    ) -> RawKeys<'a> {
        let (page, key) = match self.paging {
            None => (0, lengths.keys.start(sequence) + position),
            Some(Paging { table, entries_per_sequence, page_size, .. }) => {
                let entry = sequence * entries_per_sequence + position / page_size;
                (table.size(entry), position % page_size)
            }
        };
        RawKeys {
            elements: &self.elements.starting_at(page, key)[..count * self.elements.key_step],
            scales: self.scales.starting_at(page, key),
        }
    }
}
