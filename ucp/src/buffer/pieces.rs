//! A list of pieces that is addressed as one run of bytes.
#![allow(unsafe_code)]

use std::ops::Range;

use rucx_uct::Span;

/// A range of a peer's region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Extent {
    /// From the start of the region.
    pub offset: u64,
    /// In bytes.
    pub len: usize,
}

// By hand, because derived traits of `zerocopy` would be part of the public API.
impl Extent {
    #[inline]
    pub(crate) fn bytes(list: &[Self]) -> &[u8] {
        const { assert!(size_of::<Self>() == size_of::<u64>() + size_of::<usize>()) };
        // SAFETY: an extent is two integers with no padding.
        unsafe { std::slice::from_raw_parts(list.as_ptr().cast(), size_of_val(list)) }
    }

    #[inline]
    pub(crate) fn bytes_mut(list: &mut [Self]) -> &mut [u8] {
        // SAFETY: as above, and any bytes are two integers.
        unsafe { std::slice::from_raw_parts_mut(list.as_mut_ptr().cast(), size_of_val(list)) }
    }
}

/// A range that can be cut.
pub(crate) trait Piece: Copy {
    fn size(&self) -> usize;
    /// `skip + len` is at most `size`.
    fn part(self, skip: usize, len: usize) -> Self;
}

impl Piece for Extent {
    #[inline]
    fn size(&self) -> usize {
        self.len
    }

    #[inline]
    fn part(self, skip: usize, len: usize) -> Self {
        Self { offset: self.offset + skip as u64, len }
    }
}

impl Piece for Span<'_> {
    #[inline]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline]
    fn part(self, skip: usize, len: usize) -> Self {
        self.slice(skip, len).expect("a part lies within its piece")
    }
}

/// Pieces, and where the last look-up was, so that going through them in order is linear.
#[derive(Debug)]
pub(crate) struct Pieces<P> {
    pub(crate) list: Vec<P>,
    index: usize,
    start: usize,
}

impl<P> Default for Pieces<P> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<P> From<Vec<P>> for Pieces<P> {
    fn from(list: Vec<P>) -> Self {
        Self { list, index: 0, start: 0 }
    }
}

impl<P: Piece> Pieces<P> {
    pub(crate) fn clear(&mut self) {
        self.list.clear();
        (self.index, self.start) = (0, 0);
    }

    /// The parts of the pieces that make up `range`. None is empty.
    #[inline]
    pub(crate) fn walk(&mut self, range: Range<usize>) -> impl Iterator<Item = P> {
        while self.start > range.start {
            self.index -= 1;
            self.start -= self.list[self.index].size();
        }
        while let Some(piece) =
            self.list.get(self.index).filter(|piece| self.start + piece.size() <= range.start)
        {
            self.start += piece.size();
            self.index += 1;
        }
        let (mut skip, mut left) = (range.start - self.start, range.len());
        self.list[self.index..].iter().filter(|piece| piece.size() > 0).map_while(move |piece| {
            let len = left.min(piece.size() - skip);
            left -= len;
            (len > 0).then(|| piece.part(std::mem::take(&mut skip), len))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_is_walked_whatever_came_before() {
        let list = [(100, 3), (0, 0), (50, 1), (10, 4), (7, 0)]
            .map(|(offset, len)| Extent { offset, len });
        let bytes = |extent: Extent| extent.offset..extent.offset + extent.len as u64;
        let flat: Vec<u64> = list.into_iter().flat_map(bytes).collect();
        let mut pieces = Pieces::from(list.to_vec());
        for start in [0, 5, 3, 8, 1, 4, 7, 2, 6] {
            for end in start..=flat.len() {
                assert_eq!(
                    pieces.walk(start..end).flat_map(bytes).collect::<Vec<_>>(),
                    flat[start..end]
                );
            }
        }
    }
}
