//! The buffers that a non-blocking operation can own.

use smallvec::SmallVec;

use crate::{Buffer, RegionSlice, Span, SpanMut};

/// A buffer that an operation owns while it runs, and hands back: `Vec<u8>`, `Box<[u8]>`,
/// [`Buffer`], [`RegionSlice`], or a `Vec` of one of those. Its bytes stay in place when it moves.
pub trait Operand: sealed::Pieces + Send + Unpin + 'static {}

mod sealed {
    pub trait Pieces {
        fn pieces(&mut self) -> impl Iterator<Item = crate::SpanMut<'_>>;
    }
}

impl sealed::Pieces for RegionSlice {
    #[inline]
    fn pieces(&mut self) -> impl Iterator<Item = SpanMut<'_>> {
        std::iter::once(self.span_mut())
    }
}

macro_rules! plain_bytes {
    ($($buffer:ty),*) => {$(
        impl sealed::Pieces for $buffer {
            #[inline]
            fn pieces(&mut self) -> impl Iterator<Item = SpanMut<'_>> {
                std::iter::once(SpanMut::from(&mut self[..]))
            }
        }
    )*};
}
plain_bytes!(Vec<u8>, Box<[u8]>, Buffer);

impl<T: Operand> sealed::Pieces for Vec<T> {
    fn pieces(&mut self) -> impl Iterator<Item = SpanMut<'_>> {
        self.iter_mut().flat_map(T::pieces)
    }
}

impl Operand for Vec<u8> {}
impl Operand for Box<[u8]> {}
impl Operand for Buffer {}
impl Operand for RegionSlice {}
impl<T: Operand> Operand for Vec<T> {}

#[inline]
pub(super) fn sources(operand: &mut impl Operand) -> SmallVec<[Span<'_>; 16]> {
    operand.pieces().map(|piece| piece.as_span()).collect()
}

#[inline]
pub(super) fn destinations(operand: &mut impl Operand) -> SmallVec<[SpanMut<'_>; 16]> {
    operand.pieces().collect()
}
