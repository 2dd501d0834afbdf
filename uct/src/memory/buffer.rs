//! Owned memory that no peer can reach, and that is therefore a plain slice.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, compiler_fence, fence};
use std::{fmt, slice};

use nix::sys::mman::{MmapAdvise, madvise};
use rucx_ucs::descriptors::duplicate;
use rucx_ucs::fork::Origin;
use rucx_ucs::{Error, Result, Status, heap};

use super::fence::{has_heavy_fence, heavy_fence};
use super::memfd::Memfd;
use super::plain::{Plain, bytes_of, bytes_of_mut};
use super::{Segment, SpanMut};

/// The offset of an allocation's data, aligned for any page size. The state word, which says
/// whether it is live or revoked, comes before it.
const DATA_OFFSET: usize = 64 << 10;
/// A revoked allocation is copied in steps of this many bytes, which bounds the extra memory.
const MOVE_STEP: usize = 8 << 20;
const LIVE: u64 = 1;
/// Live, and the owner issues a heavy fence when it revokes the allocation.
const LIVE_WITH_HEAVY_FENCE: u64 = 3;

/// Memory that can be exposed to peers: a [vector](Self::from_vec), or what
/// [`Context::allocate`](crate::Context::allocate) returns.
pub struct Buffer(pub(super) Storage);

#[derive(Debug)]
pub(super) enum Storage {
    Heap(Box<dyn Vector>),
    Pages(Allocation),
}

/// A `Vec` of some plain type.
pub(super) trait Vector: Any + Send + Sync {
    fn bytes(&self) -> &[u8];
    fn bytes_mut(&mut self) -> &mut [u8];
}

impl<T: Plain> Vector for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytes_of(self)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        bytes_of_mut(self)
    }
}

impl fmt::Debug for dyn Vector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.bytes().len())
    }
}

/// Pages that a peer on this host can map, or a peer's pages that this process has mapped.
#[derive(Debug)]
pub(super) struct Allocation {
    segment: Segment,
    /// Absent in a peer's mapping, where the kernel refuses memfds, and when descriptors are scarce.
    fd: Option<Memfd>,
    handed_out: AtomicBool,
    /// The value of the state word with which this process needs no fence between an access and its
    /// check.
    pub(super) needs_no_fence: u64,
    origin: Origin,
}

/// The size of this machine's memory. A memfd may be larger, but touching all of it would be fatal.
pub(crate) fn max_allocation() -> usize {
    nix::sys::sysinfo::sysinfo()
        .map_or(isize::MAX as usize / 2, |info| (info.ram_total() + info.swap_total()) as usize)
}

/// Whether the accesses before this call preceded any revocation of the allocation.
///
/// A peer's store and a revocation each write one word and then read the other's, so both need a
/// store-load fence. Where it can, the owner issues a `membarrier` on behalf of both.
#[inline(always)]
pub(super) fn is_live(state: &AtomicU64, needs_no_fence: u64) -> bool {
    fence(Acquire);
    compiler_fence(SeqCst);
    state.load(Acquire) == needs_no_fence || {
        std::hint::cold_path();
        fence(SeqCst);
        state.load(Acquire) & LIVE != 0
    }
}

impl Allocation {
    pub(super) fn new(len: usize) -> Result<Self> {
        let most = max_allocation();
        if len > most {
            return Err(Error::new(
                Status::NoMemory,
                format!("cannot allocate {len} bytes: this machine has {most}"),
            ));
        }
        let (segment, fd) = match Memfd::create(DATA_OFFSET + len) {
            Ok((segment, fd)) => (segment, Some(fd)),
            Err(error) if error.status() == Status::ShmemSegment => {
                rucx_ucs::log!(debug, %error, "peers cannot map this allocation");
                (Segment::private(DATA_OFFSET + len)?, None)
            }
            Err(error) => return Err(error),
        };
        let allocation = Self::of(segment, fd);
        allocation
            .state()
            .store(if has_heavy_fence() { LIVE_WITH_HEAVY_FENCE } else { LIVE }, SeqCst);
        Ok(allocation)
    }

    pub(super) fn attach(fd: BorrowedFd<'_>) -> Result<Self> {
        let segment = Segment::attach_between(fd, DATA_OFFSET, DATA_OFFSET + max_allocation())?;
        Ok(Self::of(segment, None))
    }

    fn of(segment: Segment, fd: Option<Memfd>) -> Self {
        let needs_no_fence = if has_heavy_fence() { LIVE_WITH_HEAVY_FENCE } else { u64::MAX };
        Self { segment, fd, handed_out: false.into(), needs_no_fence, origin: Origin::here() }
    }

    pub(super) fn data(&self) -> SpanMut<'_> {
        let len = self.segment.len() - DATA_OFFSET;
        self.segment
            .bytes()
            .slice(DATA_OFFSET, len)
            .expect("every constructor leaves room for the header")
    }

    pub(super) fn is_mappable(&self) -> bool {
        self.fd.is_some()
    }

    /// A descriptor for a peer, which can write to these pages from then on.
    pub(super) fn hand_out(&self) -> Option<Result<OwnedFd>> {
        let fd = self.fd.as_ref()?;
        self.handed_out.store(true, SeqCst);
        Some(duplicate(fd).map_err(|error| Error::os("share an allocation", error)))
    }

    #[inline]
    pub(super) fn is_live(&self) -> bool {
        is_live(self.state(), self.needs_no_fence)
    }

    /// Clears the state word, so that the peers that have mapped these pages stop using them. On
    /// return, every store that a peer saw succeed is visible here.
    pub(super) fn withdraw(&self) {
        if self.handed_out.load(SeqCst) && self.state().swap(0, SeqCst) == LIVE_WITH_HEAVY_FENCE {
            heavy_fence();
        }
    }

    /// The pages that [`into_private`](Self::into_private) will need, if any.
    pub(super) fn prepare_move(&self) -> Result<Option<Buffer>> {
        self.handed_out.load(SeqCst).then(|| self.blank_copy()).transpose()
    }

    fn blank_copy(&self) -> Result<Buffer> {
        let len = self.data().len();
        Self::new(len)
            .map(|new| Buffer(Storage::Pages(new)))
            .or_else(|error| heap::zeroed(len).map(Buffer::from).map_err(|_| error))
    }

    /// The same bytes in memory that no peer has mapped. Pages that were never touched stay so.
    pub(super) fn into_private(self, prepared: Option<Buffer>) -> Buffer {
        let Some(fd) = self.fd.as_ref().filter(|_| self.handed_out.load(SeqCst)) else {
            return Buffer(Storage::Pages(self));
        };
        let data = self.data().as_span();
        // The first peer may have mapped the pages just after `prepare_move`.
        let mut moved = prepared.unwrap_or_else(|| vec![0; data.len()].into());
        for extent in fd.data_extents(DATA_OFFSET..self.segment.len()) {
            for start in extent.clone().step_by(MOVE_STEP) {
                let (offset, len) = (start - DATA_OFFSET, MOVE_STEP.min(extent.end - start));
                let source = data.slice(offset, len).expect("an extent lies in the allocation");
                SpanMut::from(&mut moved[offset..][..len])
                    .copy_from(source)
                    .expect("both are host memory of one length");
                if !self.origin.is_inherited() {
                    self.segment.discard(start, len);
                }
            }
        }
        moved
    }

    #[inline]
    pub(super) fn state(&self) -> &AtomicU64 {
        self.segment.word(0)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Otherwise a peer's stale mapping would keep the pages resident. A forked child shares them
        // with its parent, which still uses them.
        if *self.handed_out.get_mut() && !self.origin.is_inherited() {
            self.segment.discard(0, self.segment.len());
        }
    }
}

impl Buffer {
    /// The memory of a vector of any plain type, with no copy.
    pub fn from_vec<T: Plain>(vector: Vec<T>) -> Self {
        Self(Storage::Heap(Box::new(vector)))
    }

    /// The vector that this was [made from](Self::from_vec), or the buffer again if it was no `Vec<T>`.
    pub fn into_vec<T: Plain>(mut self) -> Result<Vec<T>, Self> {
        let Storage::Heap(vector) = &mut self.0 else { return Err(self) };
        let vector: &mut dyn Any = &mut **vector;
        vector.downcast_mut().map(std::mem::take).ok_or(self)
    }

    /// Asks the kernel for huge pages, which make scattered accesses to a large buffer much cheaper.
    /// Pages that have been touched already are merged in the background. It is only advice.
    pub fn prefer_huge_pages(&mut self) {
        const HUGE_PAGE: usize = 2 << 20;
        let skipped = self.as_ptr().align_offset(HUGE_PAGE).min(self.len());
        let len = (self.len() - skipped) / HUGE_PAGE * HUGE_PAGE;
        if len == 0 {
            return;
        }
        let start = NonNull::from(&mut self[skipped..]).cast();
        // SAFETY: the range is whole pages of this buffer, and the advice changes no byte.
        if let Err(errno) = unsafe { madvise(start, len, MmapAdvise::MADV_HUGEPAGE) } {
            rucx_ucs::log!(debug, %errno, "a large buffer keeps its small pages");
        }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self::from_vec(bytes)
    }
}

impl From<Buffer> for Vec<u8> {
    /// Copies only if the buffer was not made from a `Vec<u8>`.
    fn from(buffer: Buffer) -> Self {
        buffer.into_vec().unwrap_or_else(|buffer| buffer.to_vec())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Heap(vector) => vector.bytes(),
            // SAFETY: a buffer's pages were never handed out, so only its borrowers reach them.
            Storage::Pages(pages) => unsafe {
                slice::from_raw_parts(pages.data().as_mut_ptr(), pages.data().len())
            },
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Storage::Heap(vector) => vector.bytes_mut(),
            // SAFETY: as in `deref`, and this borrow is exclusive.
            Storage::Pages(pages) => unsafe {
                slice::from_raw_parts_mut(pages.data().as_mut_ptr(), pages.data().len())
            },
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the kernel has noted the advice for the page of `byte`.
    fn is_advised(byte: &u8) -> bool {
        let (address, mut is_inside) = (std::ptr::from_ref(byte).addr(), false);
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        maps.lines().any(|line| {
            let bounds = line.split(' ').next().and_then(|first| first.split_once('-'));
            if let Some((start, end)) = bounds.and_then(|(start, end)| hex(start).zip(hex(end))) {
                is_inside = (start..end).contains(&address);
            }
            is_inside && line.starts_with("VmFlags:") && line.contains(" hg")
        })
    }

    #[test]
    fn a_large_buffer_is_marked_for_huge_pages_and_keeps_its_bytes() {
        if !std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists() {
            rucx_testkit::skip!(hardware: "this kernel has no transparent huge pages", "one that has");
        }
        for len in [0, 5000, 5 << 20] {
            let mut buffer = Buffer::from(vec![7; len]);
            buffer.prefer_huge_pages();
            assert!(*buffer == vec![7; len]);
            assert!(len < 4 << 20 || is_advised(&buffer[len / 2]));
        }
    }
}
