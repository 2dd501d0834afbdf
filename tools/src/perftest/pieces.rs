//! The pieces of a message: side by side in its memory or, with `-i`, spread over a region of their own.

use anyhow::Result;
use rucx_uct::{Region, RegionSlice};

use super::gpu;
use super::options::Size;

/// Payloads are filled and checked in the message's memory, so spread pieces are copied from and to
/// that, outside the timed part.
#[derive(Default)]
pub(super) struct Pieces {
    packed: Vec<RegionSlice>,
    spread: Option<(Region, Vec<RegionSlice>)>,
}

impl Pieces {
    /// `memory` holds the message without its first `skip` bytes.
    pub(super) fn new(size: &Size, memory: &RegionSlice, skip: usize) -> Result<Self> {
        let ends =
            size.0.iter().scan(0, |end, &len| Some((std::mem::replace(end, *end + len), *end)));
        let kept = ends.map(|(start, end)| start.max(skip)..end).filter(|range| !range.is_empty());
        let packed = kept.map(|range| memory.slice(range.start - skip, range.len()));
        Ok(Self { packed: packed.collect::<Result<_, _>>()?, spread: None })
    }

    /// Makes the pieces start `stride` bytes apart, unless that is zero.
    pub(super) fn with_stride(
        mut self,
        stride: usize,
        allocate: impl FnOnce(usize) -> Result<Region>,
    ) -> Result<Self> {
        if stride == 0 {
            return Ok(self);
        }
        if let Some(piece) = self.packed.iter().find(|piece| piece.len() > stride) {
            misuse!("-i {stride} is less than a piece of {} bytes", piece.len());
        }
        let region = allocate(stride * self.packed.len())?;
        let place =
            |(piece, index): (&RegionSlice, usize)| region.slice(index * stride, piece.len());
        let spread = self.packed.iter().zip(0..).map(place).collect::<Result<_, _>>()?;
        self.spread = Some((region, spread));
        Ok(self)
    }

    /// The pieces to pass to an operation.
    pub(super) fn slices(&self) -> Vec<RegionSlice> {
        self.spread.as_ref().map_or(&self.packed, |(_, spread)| spread).clone()
    }

    /// Brings the pieces up to date with the message's memory, from `offset` of it on.
    #[inline]
    pub(super) fn scatter(&self, mut offset: usize) -> Result<()> {
        for (packed, spread) in self.pairs() {
            let start = offset.min(packed.len());
            let len = packed.len() - start;
            gpu::copy(spread.span_mut().slice(start, len)?, packed.span().slice(start, len)?)?;
            offset -= start;
        }
        Ok(())
    }

    /// Brings the message's memory up to date with the pieces.
    pub(super) fn gather(&self) -> Result<()> {
        self.pairs().try_for_each(|(packed, spread)| gpu::copy(packed.span_mut(), spread.span()))
    }

    fn pairs(&self) -> impl Iterator<Item = (&RegionSlice, &RegionSlice)> {
        self.spread.iter().flat_map(|(_, spread)| self.packed.iter().zip(spread))
    }
}

#[cfg(test)]
mod tests {
    use rucx_uct::{Access, Context};

    use super::*;

    #[test]
    fn pieces_start_a_stride_apart() {
        let context = Context::from_env().unwrap();
        let allocate = |len| Ok(context.expose(vec![0; len], Access::ALL)?);
        let pieces = Pieces::new(&Size(vec![3, 5, 1]), &allocate(9).unwrap(), 0).unwrap();
        let slices = pieces.with_stride(64, allocate).unwrap().slices();
        let place = |it: &RegionSlice| (it.as_ptr().addr() - slices[0].as_ptr().addr(), it.len());
        assert!(slices.iter().map(place).eq([(0, 3), (64, 5), (128, 1)]));
    }
}
