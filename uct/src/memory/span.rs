//! Buffer descriptors: a borrowed range of memory, its kind, and its registration if it has one.
//!
//! A span never turns into a Rust slice, so it may cover memory that a peer is changing.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicU64;

use rucx_ucs::{Error, Result, Status};

use super::pins::Pins;
use super::{AtomicOp, Pin, Width, copy};

/// Where memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Memory that the CPU can load and store.
    #[default]
    Host,
    /// Memory of the accelerator with this ordinal. rucx never dereferences it.
    Device(u16),
}

/// The bits of [`Span::device`] that hold one more than the ordinal.
const ORDINAL_BITS: u32 = 17;

/// An address space as [`Span::device`] holds it. The address is aligned, and has at most 50 bits.
fn address_space_bits(address_space: usize) -> usize {
    address_space >> 3 << ORDINAL_BITS
}

/// Memory that an operation reads.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    /// Zero for host memory, or one more than the ordinal, with any address space in the bits above.
    /// A whole word, since copying a span with padding in it defeats store forwarding.
    device: usize,
    pins: *const Pins,
    borrow: PhantomData<&'a [u8]>,
}

/// Memory that an operation writes.
#[derive(Debug)]
#[repr(transparent)]
pub struct SpanMut<'a>(Span<'a>);

// SAFETY: a span is a shared borrow of bytes that are only accessed through the racy copy or
// atomics, and of `Pins`, which are `Sync`.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

/// A [`Span`] of host memory as two words, which a call passes in registers.
#[derive(Clone, Copy, Debug)]
pub struct HostSpan<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<Span<'a>>,
}

// SAFETY: as for a `Span`.
unsafe impl Send for HostSpan<'_> {}
// SAFETY: as above.
unsafe impl Sync for HostSpan<'_> {}

impl Default for HostSpan<'_> {
    /// No bytes.
    fn default() -> Self {
        Self { start: ptr::dangling(), len: 0, borrow: PhantomData }
    }
}

impl<'a> HostSpan<'a> {
    /// The same memory. It does not remember a registration.
    #[inline(always)]
    pub fn span(self) -> Span<'a> {
        Span { start: self.start, len: self.len, device: 0, pins: ptr::null(), borrow: PhantomData }
    }
}

impl<'a> Span<'a> {
    /// The same memory, if it is the host's.
    #[inline(always)]
    pub fn as_host(self) -> Option<HostSpan<'a>> {
        (self.device == 0).then_some(HostSpan {
            start: self.start,
            len: self.len,
            borrow: PhantomData,
        })
    }

    /// Describes `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// For `'a`, the range must be readable, initialised memory of that kind.
    #[inline]
    pub unsafe fn from_raw_parts(start: *const u8, len: usize, kind: MemoryKind) -> Self {
        let device = match kind {
            MemoryKind::Host => 0,
            MemoryKind::Device(ordinal) => usize::from(ordinal) + 1,
        };
        Self { start, len, device, pins: ptr::null(), borrow: PhantomData }
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the memory lives.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.device.checked_sub(1).map_or(MemoryKind::Host, |it| MemoryKind::Device(it as u16))
    }

    /// False if it is [known to be](SpanMut::in_address_space) in another address space.
    pub fn may_be_in_address_space(&self, address_space: usize) -> bool {
        [0, address_space_bits(address_space)]
            .contains(&(self.device >> ORDINAL_BITS << ORDINAL_BITS))
    }

    /// The `len` bytes at `offset`, or [`Status::OutOfRange`].
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Result<Self> {
        match self.get(offset, len) {
            Some(part) => Ok(part),
            None => Err(out_of_range(offset as u64, len, self.len as u64)),
        }
    }

    /// As [`slice`](Self::slice) for hot paths, with no error to make.
    #[inline(always)]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        if offset > self.len || len > self.len - offset {
            return None;
        }
        Some(Self { start: self.start.wrapping_add(offset), len, ..self })
    }

    /// Fills a short `front` from the start of this host memory, and returns the rest. Unlike
    /// [`SpanMut::copy_from`], it lets a structure of fixed size stay in registers.
    #[inline(always)]
    pub fn split_into(self, front: &mut [u8]) -> Option<Self> {
        let rest = self.as_host()?.span().get(front.len(), self.len.checked_sub(front.len())?)?;
        let (words, bytes) = front.as_chunks_mut::<8>();
        // SAFETY: this is host memory, and no shorter than `front`, which is borrowed exclusively.
        unsafe {
            for (index, word) in words.iter_mut().enumerate() {
                *word = copy::load_word(self.start.add(8 * index));
            }
            copy::short(self.start.add(8 * words.len()), bytes.as_mut_ptr(), bytes.len());
        }
        Some(rest)
    }

    /// How many pieces of a scattered list to [prefetch](Self::prefetch) ahead of the one being copied.
    pub const PREFETCH_AHEAD: usize = 8;

    /// Starts to load its first kilobyte into the cache; the hardware prefetcher loads the rest. It
    /// halves the time to gather short pieces from all over a large buffer.
    #[inline]
    pub fn prefetch(&self) {
        if self.device == 0 {
            let (mut line, end) =
                (self.start.map_addr(|it| it & !63), self.start.wrapping_add(self.len.min(1024)));
            while line < end {
                copy::prefetch(line);
                line = line.wrapping_add(64);
            }
        }
    }

    /// Whether it was taken from a region.
    pub fn is_in_region(&self) -> bool {
        !self.pins.is_null()
    }

    /// Whether it lies in a region that an adapter has [registered](crate::MemoryDomain::attach).
    pub fn is_attached(&self) -> bool {
        // SAFETY: `pins` is null or came from a reference that lives for `'a`.
        unsafe { self.pins.as_ref() }.is_some_and(|pins| pins.iter().next().is_some())
    }

    /// The registration of this memory with the adapter `domain`, if it has one.
    pub(crate) fn pin(&self, domain: u64) -> Option<&'a Pin> {
        // SAFETY: `pins` is null or came from a reference that lives for `'a`.
        unsafe { self.pins.as_ref() }?.find(domain)
    }

    /// Lets a transport keep these spans.
    ///
    /// # Safety
    ///
    /// The memory must stay valid for as long as the result, or a copy of it, is used.
    pub(crate) unsafe fn detach_all(spans: &[Self]) -> &[Span<'static>] {
        // SAFETY: only a lifetime changes, and the caller answers for it.
        unsafe { std::mem::transmute(spans) }
    }

    #[inline]
    pub(crate) fn require_host(&self) -> Result<()> {
        if self.device == 0 { Ok(()) } else { Err(not_host(self.kind())) }
    }
}

impl<'a> SpanMut<'a> {
    /// Describes `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// For `'a`, the range must be readable and writable memory of that kind, and no Rust
    /// reference may cover it, other than a `&mut` from which `start` came.
    #[inline]
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize, kind: MemoryKind) -> Self {
        // SAFETY: the caller's promise includes this one.
        Self(unsafe { Span::from_raw_parts(start, len, kind) })
    }

    /// # Safety
    ///
    /// As for [`from_raw_parts`](Self::from_raw_parts).
    #[inline(always)]
    pub(super) unsafe fn assume_writable(span: Span<'a>) -> Self {
        Self(span)
    }

    /// The first byte.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Where the memory lives.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.0.kind()
    }

    /// Marks device memory as belonging to the back end that the aligned address `address_space`
    /// names. Host memory, and memory that has a mark already, stay as they are.
    #[must_use]
    pub fn in_address_space(mut self, address_space: usize) -> Self {
        if (1..1 << ORDINAL_BITS).contains(&self.0.device) {
            self.0.device |= address_space_bits(address_space);
        }
        self
    }

    /// The same memory, for reading.
    #[inline]
    pub fn as_span(&self) -> Span<'a> {
        self.0
    }

    /// The same memory, borrowed for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> SpanMut<'_> {
        SpanMut(self.0)
    }

    /// The `len` bytes at `offset`, or [`Status::OutOfRange`].
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Result<Self> {
        self.0.slice(offset, len).map(Self)
    }

    /// As [`slice`](Self::slice) for hot paths, with no error to make.
    #[inline(always)]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        self.0.get(offset, len).map(Self)
    }

    /// Copies `source` to the start of this span. Both must be host memory.
    #[inline(always)]
    pub fn copy_from(&mut self, source: Span<'_>) -> Result<()> {
        self.check_copy(source)?;
        // SAFETY: both spans are valid host memory, and the source is no longer than this one.
        unsafe { copy::racy(source.start, self.as_mut_ptr(), source.len) };
        Ok(())
    }

    /// [`copy_from`](Self::copy_from) for hot paths: says whether it could, and makes no error.
    #[inline(always)]
    #[must_use]
    pub fn try_copy_from(&mut self, source: Span<'_>) -> bool {
        let is_possible = self.0.device | source.device == 0 && source.len <= self.0.len;
        if is_possible {
            // SAFETY: as in `copy_from`.
            unsafe { copy::racy(source.start, self.as_mut_ptr(), source.len) };
        }
        is_possible
    }

    /// Like [`copy_from`](Self::copy_from), with non-temporal stores: for parts of a transfer that
    /// is larger than the cache.
    pub fn stream_from(&mut self, source: Span<'_>) -> Result<()> {
        self.check_copy(source)?;
        // SAFETY: as in `copy_from`.
        unsafe { copy::streaming(source.start, self.as_mut_ptr(), source.len) };
        Ok(())
    }

    /// Copies `pieces` one after the other to the start of this span.
    #[inline(always)]
    pub fn gather(&mut self, pieces: &[Span<'_>]) -> Result<()> {
        if pieces.len() > Span::PREFETCH_AHEAD {
            return self.gather_many(pieces);
        }
        let mut offset = 0;
        for piece in pieces {
            self.reborrow().slice(offset, piece.len)?.copy_from(*piece)?;
            offset += piece.len;
        }
        Ok(())
    }

    #[inline(never)]
    fn gather_many(&mut self, pieces: &[Span<'_>]) -> Result<()> {
        let (first, later) = pieces.split_at(Span::PREFETCH_AHEAD);
        first.iter().for_each(Span::prefetch);
        let (mut later, mut room) = (later.iter(), self.reborrow());
        for piece in pieces {
            if let Some(ahead) = later.next() {
                ahead.prefetch();
            }
            if !room.try_copy_from(*piece) {
                return room.check_copy(*piece);
            }
            (room.0.start, room.0.len) =
                (room.0.start.wrapping_add(piece.len), room.0.len - piece.len);
        }
        Ok(())
    }

    /// Fills `pieces` one after the other from the start of `source`.
    pub fn scatter(pieces: &mut [Self], source: Span<'_>) -> Result<()> {
        let mut offset = 0;
        for piece in pieces {
            piece.copy_from(source.slice(offset, piece.len())?)?;
            offset += piece.len();
        }
        Ok(())
    }

    /// Applies `op` to the word at the start of this span, and returns what it held before.
    #[inline(always)]
    pub fn apply(&mut self, op: AtomicOp, width: Width) -> Result<u64> {
        Ok(match width {
            // SAFETY: `word` checked bounds, kind and alignment, and the span is writable.
            Width::U32 => unsafe { op.apply_u32(self.word(width)?.cast()) },
            // SAFETY: as above. Other accesses are atomics of this size, or assembly.
            Width::U64 => op.apply_u64(unsafe { AtomicU64::from_ptr(self.word(width)?.cast()) }),
        })
    }

    /// The start of this span, if an aligned word of host memory is there.
    #[inline(always)]
    pub(super) fn word(&self, width: Width) -> Result<*mut u8> {
        self.0.slice(0, width.bytes())?.require_host()?;
        if !self.0.start.addr().is_multiple_of(width.bytes()) {
            return Err(misaligned(width));
        }
        Ok(self.as_mut_ptr())
    }

    /// Marks the span as lying in memory that has these registrations.
    #[inline]
    pub(super) fn pinned_by(self, pins: &'a Pins) -> Self {
        Self(Span { pins, ..self.0 })
    }

    /// Lets a transport keep this span.
    ///
    /// # Safety
    ///
    /// The memory must stay valid, and free of Rust references, for as long as the result is used.
    #[inline]
    pub(crate) unsafe fn detach(&mut self) -> SpanMut<'static> {
        let Span { start, len, device, pins, .. } = self.0;
        SpanMut(Span { start, len, device, pins, borrow: PhantomData })
    }

    #[inline(always)]
    fn check_copy(&self, source: Span<'_>) -> Result<()> {
        self.0.require_host()?;
        source.require_host()?;
        self.0.slice(0, source.len).map(drop)
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Span<'a> {
    #[inline]
    fn from(bytes: &'a T) -> Self {
        let bytes = bytes.as_ref();
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::from_raw_parts(bytes.as_ptr(), bytes.len(), MemoryKind::Host) }
    }
}

impl<'a, T: AsMut<[u8]> + ?Sized> From<&'a mut T> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a mut T) -> Self {
        let bytes = bytes.as_mut();
        // SAFETY: the slice is borrowed exclusively for `'a`.
        unsafe { Self::from_raw_parts(bytes.as_mut_ptr(), bytes.len(), MemoryKind::Host) }
    }
}

#[cold]
pub(super) fn out_of_range(offset: u64, len: usize, size: u64) -> Error {
    Error::new(
        Status::OutOfRange,
        format!("{len} bytes at offset {offset} do not fit in {size} bytes"),
    )
}

#[cold]
pub(super) fn misaligned(width: Width) -> Error {
    let bytes = width.bytes();
    Error::new(
        Status::InvalidParam,
        format!("an atomic word of {bytes} bytes must be aligned to {bytes} bytes"),
    )
}

#[cold]
fn not_host(kind: MemoryKind) -> Error {
    Error::new(Status::Unsupported, format!("the CPU cannot touch memory of kind {kind:?}"))
}
