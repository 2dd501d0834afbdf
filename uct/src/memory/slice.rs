//! Counted ranges of memory that peers may change at any time.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rucx_ucs::Result;

use super::buffer::{Allocation, Storage};
use super::pins::Pins;
use super::plain::{Plain, bytes_of, bytes_of_mut};
use super::{Span, SpanMut, Width};

/// Keeps a region's memory, and its registrations, for as long as any slice of it lives.
#[derive(Debug)]
pub(super) struct Owner {
    // Declared first: adapters deregister before the memory is freed.
    pub(super) pins: Pins,
    /// `None` for foreign memory.
    pub(super) storage: Option<Storage>,
}

/// A range of a [`Region`](crate::Region), or of a peer's allocation that is mapped here.
///
/// It keeps the memory alive and can be the operand of any operation. A peer may write to it at
/// any moment, so it offers copies and atomics, and no safe `&[u8]`.
#[derive(Clone, Debug)]
pub struct RegionSlice {
    pub(super) owner: Arc<Owner>,
    /// Writable, and valid while `owner` lives.
    range: Span<'static>,
}

impl Owner {
    #[inline]
    pub(super) fn allocation(&self) -> Option<&Allocation> {
        match &self.storage {
            Some(Storage::Pages(allocation)) => Some(allocation),
            _ => None,
        }
    }
}

impl RegionSlice {
    /// All of `storage`.
    pub(super) fn owning(mut storage: Storage) -> Self {
        let mut range = match &mut storage {
            Storage::Heap(vector) => SpanMut::from(vector.bytes_mut()),
            Storage::Pages(allocation) => allocation.data(),
        };
        // SAFETY: the bytes do not move with `storage`, and the owner below keeps it and lends no slice.
        let range = unsafe { range.detach() }.as_span();
        Self { owner: Arc::new(Owner { pins: Pins::default(), storage: Some(storage) }), range }
    }

    /// Memory that someone else keeps alive.
    pub(super) fn foreign(range: SpanMut<'static>) -> Self {
        Self {
            owner: Arc::new(Owner { pins: Pins::default(), storage: None }),
            range: range.as_span(),
        }
    }

    /// Maps the allocation that a peer handed out.
    pub(crate) fn attach(fd: BorrowedFd<'_>) -> Result<Self> {
        Ok(Self::owning(Storage::Pages(Allocation::attach(fd)?)))
    }

    /// All of `owner`'s allocation, if it has one.
    pub(super) fn of_allocation(owner: Arc<Owner>) -> Option<Self> {
        // SAFETY: the slice holds `owner`, which keeps the pages mapped.
        let range = unsafe { owner.allocation()?.data().detach() }.as_span();
        Some(Self { owner, range })
    }

    /// Other memory with the same registrations, which must cover it.
    ///
    /// # Safety
    ///
    /// `range` must stay valid for as long as the result is used.
    pub(super) unsafe fn with_range(self, range: Span<'_>) -> Self {
        // SAFETY: passed on to the caller.
        let range = unsafe { Span::from_raw_parts(range.as_ptr(), range.len(), range.kind()) };
        Self { range, ..self }
    }

    pub(crate) fn shares_region_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.owner, &other.owner)
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.range.as_ptr().cast_mut()
    }

    /// The `len` bytes at `offset`, or [`OutOfRange`](rucx_ucs::Status::OutOfRange).
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        Ok(Self { range: self.range.slice(offset, len)?, owner: self.owner.clone() })
    }

    /// The range as the source of an operation.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.span_mut().as_span()
    }

    /// The range as the destination of an operation.
    #[inline]
    pub fn span_mut(&self) -> SpanMut<'_> {
        // SAFETY: the range is writable while `owner` lives, and only atomics refer to it.
        unsafe { SpanMut::assume_writable(self.range) }.pinned_by(&self.owner.pins)
    }

    /// Fills `destination` from `offset` on.
    #[inline]
    pub fn read(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        let source = self.span().slice(offset, destination.len())?;
        SpanMut::from(destination).copy_from(source)
    }

    /// Stores `source` at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        self.span_mut().slice(offset, source.len())?.copy_from(source.into())
    }

    /// As [`read`](Self::read), for elements of any plain type. `offset` still counts bytes.
    #[inline]
    pub fn read_as<T: Plain>(&self, offset: usize, destination: &mut [T]) -> Result<()> {
        self.read(offset, bytes_of_mut(destination))
    }

    /// As [`write`](Self::write), for elements of any plain type. `offset` still counts bytes.
    #[inline]
    pub fn write_as<T: Plain>(&self, offset: usize, source: &[T]) -> Result<()> {
        self.write(offset, bytes_of(source))
    }

    /// The aligned 64-bit word at `offset`. Rust's atomics of two sizes must not overlap, so a 32-bit
    /// word is reached with [`SpanMut::apply`].
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        let word = self.span_mut().slice(offset, 8)?.word(Width::U64)?;
        // SAFETY: `word` checked kind and alignment. All else that touches the word is an atomic of
        // this size, or assembly.
        Ok(unsafe { AtomicU64::from_ptr(word.cast()) })
    }

    /// The range as a slice.
    ///
    /// # Safety
    ///
    /// It must be host memory, and nothing, here or in a peer, may write to it while the slice lives.
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: `owner` keeps the range valid, and the caller rules out writes.
        unsafe {
            self.as_ptr()
                .as_ref()
                .map_or(&[], |_| std::slice::from_raw_parts(self.as_ptr(), self.len()))
        }
    }

    /// Whether the owner of a mapped allocation has revoked it. Check after each access to a peer's
    /// memory: if so, what was read means nothing, and what was written may not have arrived.
    #[inline(always)]
    pub fn is_revoked(&self) -> bool {
        self.owner.allocation().is_some_and(|allocation| !allocation.is_live())
    }
}
