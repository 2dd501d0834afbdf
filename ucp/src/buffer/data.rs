//! The buffer of an operation: contiguous, vectored or packed, in host or device memory.
//!
//! The protocols see only a run of bytes. This is the one place that knows how to get at them.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::{ManuallyDrop, transmute};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{BufferLayout, MemoryKind, Packer, Span, SpanMut};

use super::pieces::{Piece, Pieces};
use crate::context::Context;
use crate::device::{ContainedEvent, Event, Stagers};

/// A destination this large does not stay in the cache beside its source, and would only push
/// everything else out.
pub(crate) static STREAMING_STORES_FROM: LazyLock<usize> = LazyLock::new(|| {
    let cache = rucx_ucs::cpus::level_3_cache_bytes().unwrap_or(usize::MAX);
    (cache / 2).clamp(NEVER_STREAMED_BELOW, 8 << 20)
});
const NEVER_STREAMED_BELOW: usize = 2 << 20;

/// Describes the buffer of an operation. It borrows nothing: the call that takes it is `unsafe`.
pub struct Data(Layout);

/// The discriminant is a whole word, so that moves of this enum copy whole words.
#[repr(usize)]
enum Layout {
    Contiguous(Span<'static>),
    Vectored(Box<Pieces<Span<'static>>>, usize, MemoryKind),
    Packed(Box<dyn Packer>, usize),
    /// Data that waits for a device event, and its length.
    After(Waiting, usize),
}

/// Data with its event. Its destructor is out of line; otherwise that of `Data` would be recursive,
/// and never inlined.
struct Waiting(ManuallyDrop<Box<(Data, ContainedEvent)>>);

impl Drop for Waiting {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

/// The bounce buffer and staging pipelines with which a worker copies any [`Data`].
pub(crate) struct CopyScratch {
    /// The pieces of the fragment that is being put together.
    pub(crate) spans: Vec<Span<'static>>,
    pub(crate) stagers: Stagers,
    bounce: Vec<u8>,
}

impl CopyScratch {
    pub(crate) fn new(context: &Context) -> Self {
        // It reads a file, which a transfer should not.
        LazyLock::force(&STREAMING_STORES_FROM);
        let stagers = Stagers::new(context.device_slot(), context.config().failure_timeout());
        Self { spans: Vec::new(), stagers, bounce: Vec::new() }
    }
}

/// Erases a span's lifetime.
///
/// # Safety
///
/// The result must not be read or written once the memory is gone.
#[inline(always)]
pub(crate) unsafe fn unbound(span: Span<'_>) -> Span<'static> {
    // SAFETY: only the lifetime changes, which the caller answers for.
    unsafe { transmute(span) }
}

/// # Safety
///
/// The memory must be writable, with no reference to it.
#[inline(always)]
pub(crate) unsafe fn writable(span: Span<'_>) -> SpanMut<'_> {
    // SAFETY: `SpanMut` is a transparent wrapper. Unlike `from_raw_parts`, this keeps the registration.
    unsafe { transmute(span) }
}

/// Where `len` bytes go at `offset` of a buffer, if they fit and take ordinary stores.
#[inline(always)]
pub(crate) fn room_in(buffer: Span<'_>, offset: usize, len: usize) -> Option<Span<'_>> {
    buffer.get(offset, len).filter(|_| len < 4096 || buffer.len() < NEVER_STREAMED_BELOW)
}

fn room(bounce: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if bounce.len() < len {
        bounce.resize(len, 0);
    }
    &mut bounce[..len]
}

impl Data {
    /// No bytes.
    #[inline]
    pub fn empty() -> Self {
        Self::contiguous(Span::from(&[]))
    }

    /// `len` bytes of host memory at `start`.
    ///
    /// # Safety
    ///
    /// The range must be valid, as for [`Span::from_raw_parts`], if the result is ever posted.
    #[inline(always)]
    pub unsafe fn host(start: *const u8, len: usize) -> Self {
        // SAFETY: passed on to the caller.
        Self::contiguous(unsafe { Span::from_raw_parts(start, len, MemoryKind::Host) })
    }

    /// One range of any kind of memory. An adapter uses that of a region without a copy.
    /// For a destination, take [`SpanMut::as_span`].
    #[inline(always)]
    pub fn contiguous(span: Span<'_>) -> Self {
        // SAFETY: the memory is reached only through the `unsafe` calls that take a `Data`.
        Self(Layout::Contiguous(unsafe { unbound(span) }))
    }

    /// Several ranges, one after the other.
    pub fn vectored<'a>(spans: impl IntoIterator<Item = Span<'a>>) -> Self {
        // SAFETY: as in `contiguous`.
        let list: Vec<_> = spans.into_iter().map(|span| unsafe { unbound(span) }).collect();
        if let [only] = list[..] {
            return Self::contiguous(only);
        }
        let len = list.iter().fold(0, |sum: usize, span| sum.saturating_add(span.len()));
        let kind =
            list.iter().map(Span::kind).find(|&kind| kind != MemoryKind::Host).unwrap_or_default();
        Self(Layout::Vectored(Box::new(list.into()), len, kind))
    }

    /// Several buffers, one after the other.
    ///
    /// # Panics
    ///
    /// If one of them is packed, or waits for an event.
    pub fn concat(parts: impl IntoIterator<Item = Self>) -> Self {
        let parts = parts.into_iter();
        let mut spans = Vec::with_capacity(parts.size_hint().0);
        for part in parts {
            match part.0 {
                Layout::Contiguous(span) => spans.push(span),
                Layout::Vectored(pieces, ..) => spans.extend(pieces.list),
                _ => panic!(
                    "data that is packed or waits for an event cannot be a piece of a vector"
                ),
            }
        }
        Self::vectored(spans)
    }

    /// What `packer` makes or takes. It is dropped when the operation completes.
    pub fn packed(packer: Box<dyn Packer>) -> Self {
        let len = packer.packed_len();
        Self(Layout::Packed(packer, len))
    }

    /// The same data, which a send, a put or a get leaves alone until `event` has happened. A
    /// receive refuses it; see [`Core::tag_recv_after`](crate::raw::Core::tag_recv_after).
    #[must_use]
    pub fn after(self, event: Arc<dyn Event>) -> Self {
        let len = self.len();
        Self(Layout::After(
            Waiting(ManuallyDrop::new(Box::new((self, ContainedEvent::new(event))))),
            len,
        ))
    }

    /// Whether the data's event, if any, has happened.
    #[inline(always)]
    pub(crate) fn is_ready(&mut self) -> Result<bool> {
        if matches!(self.0, Layout::After(..)) { self.poll_event() } else { Ok(true) }
    }

    #[cold]
    fn poll_event(&mut self) -> Result<bool> {
        while let Layout::After(Waiting(waiting), _) = &mut self.0 {
            if !waiting.1.is_done()? {
                return Ok(false);
            }
            *self = std::mem::replace(&mut waiting.0, Self::empty());
        }
        Ok(true)
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        match &self.0 {
            Layout::Contiguous(span) => span.len(),
            Layout::Vectored(_, len, _) | Layout::Packed(_, len) | Layout::After(_, len) => *len,
        }
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the memory is. If any piece is on a device, that device.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        match &self.0 {
            Layout::Contiguous(span) => span.kind(),
            Layout::Vectored(_, _, kind) => *kind,
            Layout::Packed(..) | Layout::After(..) => MemoryKind::Host,
        }
    }

    /// The data as one range of host memory, if it is that.
    #[inline(always)]
    pub(crate) fn as_host(&self) -> Option<Span<'static>> {
        match self.0 {
            Layout::Contiguous(span) if span.kind() == MemoryKind::Host => Some(span),
            _ => None,
        }
    }

    /// The data as one range of any memory, if it is that.
    #[inline]
    pub(crate) fn as_contiguous(&self) -> Option<Span<'static>> {
        if let Layout::Contiguous(span) = self.0 { Some(span) } else { None }
    }

    /// Its ranges. Packed data has none.
    pub(crate) fn pieces(&self) -> &[Span<'static>] {
        match &self.0 {
            Layout::Contiguous(span) => std::slice::from_ref(span),
            Layout::Vectored(pieces, ..) => &pieces.list,
            Layout::Packed(..) | Layout::After(..) => &[],
        }
    }

    /// What is left of the range that holds the byte at `position`.
    pub(crate) fn piece_at(&mut self, position: usize) -> Option<Span<'static>> {
        let mut found = None;
        self.walk(position..self.len(), |piece| Ok(found.replace(piece).is_some())).ok()?;
        found
    }

    /// As [`as_host`](Self::as_host). A hot path that takes data apart with this, and rebuilds it
    /// only for an out-of-line call, keeps it in registers.
    #[inline(always)]
    pub(crate) fn into_host(self) -> Result<Span<'static>, Self> {
        match self.as_host() {
            Some(span) => {
                std::mem::forget(self);
                Ok(span)
            }
            None => Err(self),
        }
    }

    pub(crate) fn is_packed(&self) -> bool {
        matches!(self.0, Layout::Packed(..))
    }

    /// Whether a transport can use the memory where it lies.
    pub(crate) fn is_in_place(&self) -> bool {
        !self.is_packed() && self.kind() == MemoryKind::Host
    }

    /// Whether an adapter has registered all of it, so that it needs no staging even on a device.
    pub(crate) fn is_attached(&self) -> bool {
        !self.is_packed() && self.pieces().iter().all(Span::is_attached)
    }

    /// Visits the pieces of `range` until `visit` returns false. Packed data has none.
    #[inline]
    pub(crate) fn walk(
        &mut self,
        range: Range<usize>,
        mut visit: impl FnMut(Span<'static>) -> Result<bool>,
    ) -> Result<()> {
        match &mut self.0 {
            Layout::Contiguous(span) => visit(span.slice(range.start, range.len())?).map(drop),
            Layout::Vectored(pieces, ..) => {
                for piece in pieces.walk(range) {
                    if !visit(piece)? {
                        break;
                    }
                }
                Ok(())
            }
            Layout::Packed(..) => Ok(()),
            Layout::After(..) => {
                Err(Error::new(Status::InvalidParam, "this receive cannot wait for an event"))
            }
        }
    }

    /// Appends to `scratch.spans` host memory that has up to `most` bytes from the start of `rest`,
    /// and returns how many. It lasts until `scratch` is used again. `owner` names this buffer.
    #[inline]
    pub(crate) fn read(
        &mut self,
        scratch: &mut CopyScratch,
        owner: u64,
        rest: Range<usize>,
        most: usize,
    ) -> Result<usize> {
        let (kind, len) = (self.kind(), rest.len().min(most));
        let span = match &mut self.0 {
            _ if len == 0 => return Ok(0),
            Layout::Packed(packer, _) => {
                let fragment = room(&mut scratch.bounce, len);
                match packer.pack(rest.start, fragment)? {
                    packed if (1..=len).contains(&packed) => Span::from(&fragment[..packed]),
                    packed => {
                        let cause = format!(
                            "a packer made {packed} bytes when it was asked for 1 to {len}"
                        );
                        return Err(Error::new(Status::InvalidParam, cause));
                    }
                }
            }
            Layout::Vectored(pieces, _, MemoryKind::Host) => {
                pieces.append(
                    rest.start..rest.start + len,
                    usize::MAX,
                    &mut scratch.spans,
                    |piece| piece,
                );
                return Ok(len);
            }
            _ if kind == MemoryKind::Host => {
                self.walk(rest.start..rest.start + len, |piece| {
                    scratch.spans.push(piece);
                    Ok(true)
                })?;
                return Ok(len);
            }
            _ => {
                if rest.start == 0 {
                    scratch.stagers.prepare(self.pieces())?;
                }
                // SAFETY: the stagers are settled before an operation on device memory completes.
                let staged = unsafe {
                    scratch.stagers.read(kind, owner, rest, true, &mut |offset, len, visit| {
                        self.walk(offset..offset + len, |piece| visit(piece).map(|()| true))
                    })
                }?;
                staged.part(0, len.min(staged.len()))
            }
        };
        // SAFETY: the bounce buffer and the stagers keep the bytes until `scratch` is used again.
        scratch.spans.push(unsafe { unbound(span) });
        Ok(span.len())
    }

    /// Stores the host bytes of `source` at `offset`. What does not fit is left out. Device memory
    /// has them once the staged copies have finished.
    ///
    /// # Safety
    ///
    /// This must be the destination of an operation that has not completed.
    #[inline(always)]
    pub(crate) unsafe fn write(
        &mut self,
        scratch: &mut CopyScratch,
        offset: usize,
        source: Span<'_>,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        if unsafe { self.try_write(offset, source) } {
            return Ok(());
        }
        // SAFETY: passed on to the caller.
        unsafe { self.write_any(scratch, offset, source) }
    }

    /// As [`write`](Self::write), if this is one range of host memory with room for all of `source`.
    ///
    /// # Safety
    ///
    /// As for `write`.
    #[inline(always)]
    pub(crate) unsafe fn try_write(&mut self, offset: usize, source: Span<'_>) -> bool {
        let room = self.room_for(offset, source.len());
        // SAFETY: the poster of the operation lent the memory for writing.
        room.is_some_and(|room| unsafe { writable(room) }.try_copy_from(source))
    }

    /// Where `len` bytes go at `offset`, if they take just one ordinary copy to host memory.
    #[inline(always)]
    pub(crate) fn room_for(&self, offset: usize, len: usize) -> Option<Span<'static>> {
        room_in(self.as_host()?, offset, len)
    }

    #[inline(never)]
    unsafe fn write_any(
        &mut self,
        scratch: &mut CopyScratch,
        offset: usize,
        source: Span<'_>,
    ) -> Result<()> {
        let len = source.len().min(self.len().saturating_sub(offset));
        let streaming = self.len() >= *STREAMING_STORES_FROM;
        if len == 0 {
            return Ok(());
        }
        if let Layout::Packed(packer, _) = &mut self.0 {
            let fragment = room(&mut scratch.bounce, len);
            SpanMut::from(&mut *fragment).copy_from(source.part(0, len))?;
            return packer.unpack(offset, fragment);
        }
        if offset == 0 && self.kind() != MemoryKind::Host {
            scratch.stagers.prepare(self.pieces())?;
        }
        let mut done = 0;
        self.walk(offset..offset + len, |piece| {
            let part = source.part(done, piece.len());
            done += piece.len();
            // SAFETY: the poster lent the memory for writing until the operation completes, and the
            // stagers are settled before that.
            unsafe { store(scratch, writable(piece), part, streaming) }.map(|()| true)
        })
    }
}

/// Copies host bytes to memory of any kind.
///
/// # Safety
///
/// Device memory must stay valid until the staged copies have finished.
#[inline]
pub(crate) unsafe fn store(
    scratch: &mut CopyScratch,
    mut destination: SpanMut<'_>,
    source: Span<'_>,
    streaming: bool,
) -> Result<()> {
    match destination.kind() {
        MemoryKind::Host if streaming && source.len() >= 4096 => destination.stream_from(source),
        MemoryKind::Host => destination.copy_from(source),
        // SAFETY: passed on to the caller.
        _ => unsafe { scratch.stagers.write(destination, source) },
    }
}

impl From<BufferLayout<'_>> for Data {
    #[inline(always)]
    fn from(layout: BufferLayout<'_>) -> Self {
        match layout {
            BufferLayout::Contiguous(span) => Self::contiguous(span),
            BufferLayout::Vectored(spans) => Self::vectored(spans),
            // SAFETY: only the `unsafe` calls that take a `Data` pack or unpack it.
            BufferLayout::Packed(packer) => Self::packed(unsafe { packer.unbound() }),
        }
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Data")
            .field("len", &self.len())
            .field("kind", &self.kind())
            .finish_non_exhaustive()
    }
}
