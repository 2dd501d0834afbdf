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

    /// Moves to the piece that holds the byte at `position`, or else to the end.
    #[inline]
    fn seek(&mut self, position: usize) {
        while self.start > position {
            self.index -= 1;
            self.start -= self.list[self.index].size();
        }
        let (mut index, mut start) = (self.index, self.start);
        while let Some(piece) =
            self.list.get(index).filter(|piece| start + piece.size() <= position)
        {
            (index, start) = (index + 1, start + piece.size());
        }
        (self.index, self.start) = (index, start);
    }

    /// Appends to `to` what `map` makes of the parts that make up `range`, or of the first `most`.
    /// That must be at least one. It is quicker than [`walk`](Self::walk), and keeps empty pieces.
    #[inline]
    pub(crate) fn append<T>(
        &mut self,
        range: Range<usize>,
        most: usize,
        to: &mut Vec<T>,
        map: impl Fn(P) -> T,
    ) {
        self.seek(range.start);
        let (first, skip) = (self.index, range.start - self.start);
        let Some(&head) = self.list.get(first).filter(|_| !range.is_empty()) else { return };
        to.push(map(head.part(skip, range.len().min(head.size() - skip))));
        let (mut whole, mut end) = (0, self.start + head.size());
        let later = &self.list[first + 1..self.list.len().min(first.saturating_add(most))];
        while let Some(piece) = later.get(whole).filter(|piece| end + piece.size() <= range.end) {
            (whole, end) = (whole + 1, end + piece.size());
        }
        to.extend(later[..whole].iter().map(|&piece| map(piece)));
        if let Some(tail) = later.get(whole).filter(|_| end < range.end) {
            to.push(map(tail.part(0, range.end - end)));
        }
        (self.index, self.start) = (first + 1 + whole, end);
    }

    /// The parts of the pieces that make up `range`. None is empty.
    #[inline]
    pub(crate) fn walk(&mut self, range: Range<usize>) -> impl Iterator<Item = P> {
        self.seek(range.start);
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
                for most in [1, 3, usize::MAX] {
                    let mut parts = Vec::new();
                    pieces.append(start..end, most, &mut parts, bytes);
                    let (count, found) = (parts.len(), Vec::from_iter(parts.into_iter().flatten()));
                    assert!(count <= most && (count == most || found.len() == end - start));
                    assert!(
                        flat[start..end].starts_with(&found) && found.is_empty() == (start == end)
                    );
                }
            }
        }
    }
}
