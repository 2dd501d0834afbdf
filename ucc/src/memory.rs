//! Views of memory for the protocols. Buffers may alias and peers may write to them, so none of
//! these is ever a Rust slice.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

use rucx_ucp::{MemoryKind, RegionSlice, Span, SpanMut};
use rucx_ucs::Result;

use crate::Element;

/// A destination this large would only push everything else out of the cache.
const STREAMING_FROM: usize = 16 << 20;

/// Sub-ranges that the protocols have already checked.
pub(crate) trait Part: Sized {
    /// Panics if `range` is out of bounds.
    fn part(self, range: Range<usize>) -> Self;

    /// The `index`-th run of `len` bytes.
    #[inline(always)]
    fn block(self, index: usize, len: usize) -> Self {
        self.part(index * len..(index + 1) * len)
    }

    /// The elements in `range`, of `size` bytes each.
    #[inline]
    fn elements(self, range: &Range<usize>, size: usize) -> Self {
        self.part(range.start * size..range.end * size)
    }
}

impl Part for Span<'_> {
    #[inline(always)]
    fn part(self, range: Range<usize>) -> Self {
        self.get(range.start, range.end.wrapping_sub(range.start))
            .expect("the range was checked against the buffer")
    }
}

/// Writable memory that can be copied around, as a `&[Cell<u8>]` can.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WritableSpan<'a>(Span<'a>);

impl<'a> WritableSpan<'a> {
    #[inline]
    pub(crate) fn empty() -> Self {
        Self(Span::from(&[]))
    }

    /// # Safety
    ///
    /// `span` must be writable, as any part of a `WritableSpan` is.
    #[inline]
    pub(crate) unsafe fn from_span(span: Span<'a>) -> Self {
        Self(span)
    }

    #[inline]
    pub(crate) fn span(self) -> Span<'a> {
        self.0
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(crate) fn as_ptr(self) -> *mut u8 {
        self.0.as_ptr().cast_mut()
    }

    /// Copies host memory to the start, unless it is there already.
    #[inline(always)]
    pub(crate) fn write(self, source: Span<'_>) {
        if source.as_ptr() != self.0.as_ptr() {
            self.span_mut().copy_from(source).expect("host memory with room for the source");
        }
    }

    /// [`write`](Self::write), for one piece of a result of `total` bytes.
    #[inline]
    pub(crate) fn write_piece(self, source: Span<'_>, total: usize) {
        if total < STREAMING_FROM || source.as_ptr() == self.0.as_ptr() {
            return self.write(source);
        }
        self.write_past_cache(source);
    }

    /// Copies host memory to the start, with non-temporal stores.
    #[inline]
    pub(crate) fn write_past_cache(self, source: Span<'_>) {
        self.span_mut().stream_from(source).expect("host memory with room for the source");
    }

    #[inline]
    fn span_mut(self) -> SpanMut<'a> {
        // SAFETY: the span is writable: it came from a `SpanMut`, or the caller of `from_span` said so.
        unsafe { SpanMut::from_raw_parts(self.as_ptr(), self.len(), self.0.kind()) }
    }

    /// # Safety
    ///
    /// As for [`unbind`].
    #[inline]
    pub(crate) unsafe fn unbind(self) -> WritableSpan<'static> {
        // SAFETY: passed on to the caller.
        WritableSpan(unsafe { unbind(self.0) })
    }
}

impl Part for WritableSpan<'_> {
    #[inline(always)]
    fn part(self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }
}

impl<'a> From<SpanMut<'a>> for WritableSpan<'a> {
    #[inline]
    fn from(span: SpanMut<'a>) -> Self {
        Self(span.as_span())
    }
}

impl<'a> From<&'a mut [u8]> for WritableSpan<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        SpanMut::from(bytes).into()
    }
}

impl<'a> From<&'a RegionSlice> for WritableSpan<'a> {
    #[inline]
    fn from(slice: &'a RegionSlice) -> Self {
        slice.span_mut().into()
    }
}

/// `LEN` bytes of shared memory as atomic words. Its kind, length and alignment are checked once,
/// and not at each access.
#[derive(Clone)]
pub(crate) struct Words<const LEN: usize>(RegionSlice);

impl<const LEN: usize> Words<LEN> {
    /// Fails unless `memory` has at least `LEN` bytes.
    pub(crate) fn new(memory: &RegionSlice) -> Result<Self> {
        memory.atomic_u64(0)?;
        memory.slice(0, LEN).map(Self)
    }

    #[inline(always)]
    pub(crate) fn memory(&self) -> &RegionSlice {
        &self.0
    }

    /// The `len` bytes at `offset`. Panics if they are out of bounds.
    #[inline(always)]
    pub(crate) fn bytes(&self, offset: usize, len: usize) -> WritableSpan<'_> {
        assert!(offset <= LEN && len <= LEN - offset);
        // SAFETY: `new` found `LEN` bytes of writable host memory, which the slice keeps.
        unsafe { SpanMut::from_raw_parts(self.0.as_ptr().add(offset), len, MemoryKind::Host) }
            .into()
    }

    /// Starts to fetch the cache line of byte `offset` for writing.
    #[inline(always)]
    pub(crate) fn prefetch_for_write(&self, offset: usize) {
        let address = self.0.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch changes no memory and never faults.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
        }
    }

    /// The word that holds byte `offset`. Panics if that is out of bounds.
    #[inline(always)]
    pub(crate) fn at(&self, offset: usize) -> &AtomicU64 {
        assert!(offset / 8 < LEN / 8);
        // SAFETY: `new` found aligned host memory, which the slice keeps, and the word lies in it.
        // All else that touches a region is atomic or a racy copy.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().cast::<u64>().add(offset / 8)) }
    }
}

/// Forgets how long `span` is valid.
///
/// # Safety
///
/// The memory must stay valid for as long as the result, or a copy of it, is used.
#[inline]
pub(crate) unsafe fn unbind(span: Span<'_>) -> Span<'static> {
    // SAFETY: only a lifetime changes, and the caller answers for it.
    unsafe { std::mem::transmute(span) }
}

#[inline]
pub(crate) fn is_on_host(span: Span<'_>) -> bool {
    span.kind() == MemoryKind::Host
}

/// Host memory that is kept from one operation to the next.
#[derive(Default)]
pub(crate) struct Scratch(Vec<u8>);

impl Scratch {
    /// `len` bytes at the start of a cache line, with whatever they last held.
    pub(crate) fn take(&mut self, len: usize) -> rucx_ucs::Result<WritableSpan<'_>> {
        if self.0.len() < len + 64 {
            self.0 = rucx_ucs::heap::zeroed(len + 64)?;
        }
        let start = self.0.as_ptr().align_offset(64);
        Ok(WritableSpan::from(&mut self.0[start..start + len]))
    }
}

#[inline]
pub(crate) fn span_of<T: Element>(elements: &[T]) -> Span<'_> {
    // SAFETY: elements have no padding, and the span borrows them.
    unsafe {
        Span::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements), MemoryKind::Host)
    }
}

#[inline]
pub(crate) fn span_of_mut<T: Element>(elements: &mut [T]) -> SpanMut<'_> {
    let len = size_of_val(elements);
    // SAFETY: any bytes are valid elements, and the span borrows them exclusively.
    unsafe { SpanMut::from_raw_parts(elements.as_mut_ptr().cast(), len, MemoryKind::Host) }
}

/// `0..len`, cut into ranges of `step`.
#[inline]
pub(crate) fn pieces(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

/// The `index`-th of `parts` nearly equal shares of `whole`. Shares start at multiples of 64 from
/// its start, so that two ranks never work on one cache line.
#[inline]
pub(crate) fn share(whole: &Range<usize>, index: usize, parts: usize) -> Range<usize> {
    let each = whole.len().div_ceil(parts).next_multiple_of(64);
    let edge = |index: usize| whole.end.min(whole.start + index * each);
    edge(index)..edge(index + 1)
}
