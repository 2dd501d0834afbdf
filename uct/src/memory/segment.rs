//! Mappings of sealed memfds, and the anonymous mappings that replace them where memfds are
//! refused.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::fstat;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::unistd::ftruncate;
use rucx_ucs::{Error, Result, Status};

use super::{MemoryKind, Span, SpanMut};

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// A mapping that starts zeroed and that no peer can shrink, so touching it never raises SIGBUS.
#[derive(Debug)]
pub(crate) struct Segment {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and is only handed out as spans and atomics.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// Makes a segment, and the descriptor with which a peer attaches it.
    pub(crate) fn create(name: &CStr, len: usize) -> Result<(Self, OwnedFd)> {
        check_file_size_limit(len)?;
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let fd = memfd_create(name, flags).map_err(|errno| failure("memfd_create", errno))?;
        let fd = rucx_ucs::descriptors::move_high(fd);
        ftruncate(&fd, len as i64).map_err(|errno| failure("ftruncate", errno))?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&fd, FcntlArg::F_ADD_SEALS(seals)).map_err(|errno| failure("F_ADD_SEALS", errno))?;
        Ok((Self::map(fd.as_fd(), len)?, fd))
    }

    /// Maps the first `len` bytes of a peer's segment, which must have them.
    pub(crate) fn attach(fd: BorrowedFd<'_>, len: usize) -> Result<Self> {
        Self::attach_between(fd, len, len)
    }

    /// Maps a peer's segment, which must hold `least` bytes, up to `most`. A sparse file of any
    /// length costs the peer nothing, and mapping all of it could exhaust this process's address
    /// space.
    pub(crate) fn attach_between(fd: BorrowedFd<'_>, least: usize, most: usize) -> Result<Self> {
        let sealed = fcntl(fd, FcntlArg::F_GET_SEALS)
            .is_ok_and(|seals| SealFlag::from_bits_retain(seals).contains(SealFlag::F_SEAL_SHRINK));
        // Huge pages can run out at a fault, which would be a SIGBUS.
        let system = fstatfs(fd).map_err(|errno| failure("fstatfs", errno))?;
        let ordinary = system.filesystem_type() == TMPFS_MAGIC;
        let len = fstat(fd).map_err(|errno| failure("fstat", errno))?.st_size as usize;
        if !sealed || !ordinary || len < least {
            let cause = format!(
                "the peer passed something other than a sealed memfd of {least} bytes or more"
            );
            return Err(Error::new(Status::ShmemSegment, cause));
        }
        Self::map(fd, len.min(most))
    }

    /// Makes a segment that no peer can attach. Like the others it is a shared mapping, which a
    /// forked child keeps and which can be mapped a second time.
    pub(crate) fn private(len: usize) -> Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { mmap_anonymous(None, non_zero(len), READ_WRITE, MapFlags::MAP_SHARED) };
        Ok(Self { start: start.map_err(|errno| failure("mmap", errno))?, len })
    }

    fn map(fd: BorrowedFd<'_>, len: usize) -> Result<Self> {
        // SAFETY: as in `private`. The callers made sure that the file is, and stays, this long.
        let start = unsafe { mmap(None, non_zero(len), READ_WRITE, MapFlags::MAP_SHARED, fd, 0) };
        Ok(Self { start: start.map_err(|errno| failure("mmap", errno))?, len })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// All of the segment.
    #[inline]
    pub(crate) fn bytes(&self) -> SpanMut<'_> {
        // SAFETY: `self` keeps the range mapped. The only references into it are atomics, or the
        // slices of a `Buffer`, which owns its segment and does not call this while they live.
        unsafe { SpanMut::from_raw_parts(self.start.as_ptr().cast(), self.len, MemoryKind::Host) }
    }

    /// The word at byte `offset`. A peer may store anything in it.
    ///
    /// # Panics
    ///
    /// If the word is misaligned or outside the segment.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset / 8 < self.len / 8);
        // SAFETY: the mapping is page-aligned, the word lies in it, and `self` keeps it mapped.
        unsafe { AtomicU64::from_ptr(self.start.as_ptr().byte_add(offset).cast()) }
    }

    /// Gives the pages of a range back to the kernel, for every process that maps them. They read
    /// as zero afterwards. The range must start and end on pages, or end with the segment.
    pub(crate) fn discard(&self, offset: usize, len: usize) {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range lies in the mapping, which stays valid; to its users this is a racy write.
        let advised = unsafe { madvise(self.start.byte_add(offset), len, MmapAdvise::MADV_REMOVE) };
        if let Err(errno) = advised {
            rucx_ucs::log!(debug, %errno, "shared pages stay resident");
        }
    }
}

/// A segment of `BYTES` or more, whose first `BYTES` are reached with no bounds check: offsets wrap
/// instead. `BYTES` is a power of two, and at least a cache line.
#[derive(Debug)]
pub(crate) struct MaskedSegment<const BYTES: usize> {
    /// A copy of the segment's start, which saves one load.
    start: NonNull<c_void>,
    segment: Arc<Segment>,
}

// SAFETY: as for the segment, which `start` points into.
unsafe impl<const BYTES: usize> Send for MaskedSegment<BYTES> {}

impl<const BYTES: usize> MaskedSegment<BYTES> {
    /// # Panics
    ///
    /// If the segment is too short.
    pub(crate) fn new(segment: Segment) -> Self {
        assert!(BYTES.is_power_of_two() && BYTES >= 64 && segment.len >= BYTES);
        Self { start: segment.start, segment: Arc::new(segment) }
    }

    /// A handle that keeps the segment mapped.
    pub(crate) fn share(&self) -> Arc<Segment> {
        self.segment.clone()
    }

    /// The word at byte `offset`. A peer may store anything in it.
    #[inline(always)]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the mask leaves an aligned offset below `BYTES`, which `new` found mapped.
        unsafe { AtomicU64::from_ptr(self.start.as_ptr().byte_add(offset & (BYTES - 8)).cast()) }
    }

    /// The first two words of the cache line at byte `offset`.
    #[inline(always)]
    pub(crate) fn pair(&self, offset: usize) -> &[AtomicU64; 2] {
        // SAFETY: as in `word`.
        unsafe { self.line_start(offset).as_ref() }
    }

    /// The address of the cache line at byte `offset`. It may be used for all of the segment.
    #[inline(always)]
    pub(crate) fn line_start<T>(&self, offset: usize) -> NonNull<T> {
        // SAFETY: the mask leaves the start of a whole line below `BYTES`, which `new` found mapped.
        unsafe { self.start.byte_add(offset & (BYTES - 64)).cast() }
    }

    /// The cache line at byte `offset`.
    #[inline(always)]
    pub(crate) fn line(&self, offset: usize) -> SpanMut<'_> {
        // SAFETY: as in `word` and `Segment::bytes`.
        unsafe {
            SpanMut::from_raw_parts(
                self.start.as_ptr().byte_add(offset & (BYTES - 64)).cast(),
                64,
                MemoryKind::Host,
            )
        }
    }

    /// `len` bytes at `offset` of the whole segment.
    ///
    /// # Safety
    ///
    /// The range must lie within the segment, and must not be used once that is unmapped.
    #[inline(always)]
    pub(crate) unsafe fn range_unchecked<'a>(&self, offset: usize, len: usize) -> Span<'a> {
        debug_assert!(offset + len <= self.segment.len);
        // SAFETY: the caller vouches for the range.
        unsafe {
            Span::from_raw_parts(self.start.as_ptr().byte_add(offset).cast(), len, MemoryKind::Host)
        }
    }

    /// Copies `pieces` of host memory one after the other into the cache line at byte `offset`, from
    /// its byte `start` on.
    ///
    /// # Panics
    ///
    /// If they do not fit, or are not host memory.
    #[inline(always)]
    pub(crate) fn fill_line(&self, offset: usize, start: usize, pieces: &[Span<'_>]) {
        let (line, mut end) = (self.line(offset).as_mut_ptr(), start);
        let mut append = |piece: &Span<'_>| {
            let fits = piece.len() <= 64_usize.saturating_sub(end);
            assert!(
                fits && piece.as_host().is_some(),
                "the pieces are host memory, and fit in a line"
            );
            // SAFETY: as just checked. No reference covers the line.
            unsafe { super::copy::short(piece.as_ptr(), line.wrapping_add(end), piece.len()) };
            end += piece.len();
        };
        match pieces {
            [only] => append(only),
            _ => pieces.iter().for_each(append),
        }
    }

    /// Starts to fetch the cache line at byte `offset`, for writing.
    #[inline(always)]
    pub(crate) fn prefetch_for_write(&self, offset: usize) {
        super::copy::prefetch_for_write(self.line(offset).as_mut_ptr());
    }
}

impl<const BYTES: usize> std::ops::Deref for MaskedSegment<BYTES> {
    type Target = Segment;

    #[inline(always)]
    fn deref(&self) -> &Segment {
        &self.segment
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `self` made, and every borrow of it has ended.
        if let Err(errno) = unsafe { munmap(self.start, non_zero(self.len).get()) } {
            rucx_ucs::log!(warn, %errno, "cannot unmap a segment");
        }
    }
}

/// A memfd counts as a file, and growing one past the limit would end the process with SIGXFSZ.
fn check_file_size_limit(len: usize) -> Result<()> {
    match getrlimit(Resource::RLIMIT_FSIZE) {
        Ok((limit, _)) if len as u64 > limit => {
            let cause = format!(
                "cannot set up {len} bytes of shared memory: RLIMIT_FSIZE is {limit}; raise it (`ulimit -f`)"
            );
            Err(Error::new(Status::ShmemSegment, cause))
        }
        _ => Ok(()),
    }
}

fn non_zero(len: usize) -> NonZeroUsize {
    NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN)
}

fn failure(call: &str, errno: nix::Error) -> Error {
    let error =
        Error::os(format_args!("set up shared memory: {call} failed with {errno:?}"), errno);
    match error.status() {
        Status::ExceedsLimit | Status::NoMemory => error,
        _ => error.with_status(Status::ShmemSegment),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn an_attached_segment_shares_its_words() {
        let (segment, fd) = Segment::create(c"test", 4096).unwrap();
        segment.word(4088).store(7, Relaxed);
        assert_eq!(Segment::attach(fd.as_fd(), 4096).unwrap().word(4088).load(Relaxed), 7);
        assert!(ftruncate(&fd, 0).is_err());
    }

    #[test]
    fn no_more_of_a_peers_file_is_mapped_than_is_of_use() {
        let fd =
            memfd_create(c"test", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING).unwrap();
        ftruncate(&fd, 1 << 46).unwrap();
        fcntl(&fd, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK)).unwrap();
        assert_eq!(Segment::attach(fd.as_fd(), 4096).unwrap().len(), 4096);
        let allocation = crate::RegionSlice::attach(fd.as_fd()).unwrap();
        assert_eq!(allocation.len(), crate::memory::max_allocation());
    }

    #[test]
    fn a_short_or_unsealed_file_is_refused() {
        let (_, short) = Segment::create(c"test", 4096).unwrap();
        let unsealed = memfd_create(c"test", MFdFlags::MFD_CLOEXEC).unwrap();
        ftruncate(&unsealed, 8192).unwrap();
        for fd in [short, unsealed] {
            assert_eq!(
                Segment::attach(fd.as_fd(), 8192).unwrap_err().status(),
                Status::ShmemSegment
            );
        }
    }
}
