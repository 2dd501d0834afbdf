//! The descriptor that an allocation keeps for the peers that will map it.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{Whence, lseek};
use rucx_ucs::{Error, Result, Status};

use super::Segment;

/// How many this process holds.
static COUNT: AtomicU64 = AtomicU64::new(0);

/// An allocation's file. Together they take at most three quarters of the descriptors that the
/// process may have, which leaves the rest to connections and to the program.
#[derive(Debug)]
pub(super) struct Memfd(OwnedFd);

impl Memfd {
    /// Makes a segment that peers can map. [`Status::ShmemSegment`] means that the caller must use
    /// a private one.
    pub(super) fn create(len: usize) -> Result<(Segment, Self)> {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        if COUNT.load(Relaxed) >= quota(limit) {
            static WARNED: Once = Once::new();
            let cause = format!(
                "allocations hold three quarters of the descriptors, so peers on this host reach \
                 further ones by messages, which is slower; RLIMIT_NOFILE is {limit}, raise it \
                 (`ulimit -n`, the hard limit too)"
            );
            WARNED.call_once(|| rucx_ucs::log!(warn, "{cause}"));
            return Err(Error::new(Status::ShmemSegment, cause));
        }
        let (segment, fd) = Segment::create(c"rucx-region", len)?;
        COUNT.fetch_add(1, Relaxed);
        Ok((segment, Self(fd)))
    }

    /// The parts of `range` that have pages. Reading the holes between them would allocate pages.
    pub(super) fn data_extents(
        &self,
        mut range: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let seek = |from: usize, to| lseek(&self.0, from as i64, to).map(|offset| offset as usize);
        std::iter::from_fn(move || {
            let start = match seek(range.start, Whence::SeekData) {
                Err(Errno::ENXIO) => range.end,
                found => found.unwrap_or(range.start),
            };
            // A peer can punch a hole between the two calls.
            let end = seek(start, Whence::SeekHole).ok().filter(|&end| end > start);
            range.start = end.map_or(range.end, |end| end.min(range.end));
            (start < range.start).then_some(start..range.start)
        })
    }
}

/// Where the limit allows it, the numbers that `select` can take are left to the program.
fn quota(limit: u64) -> u64 {
    let usable = if limit >= 2048 { limit - 1024 } else { limit };
    usable / 4 * 3
}

impl AsFd for Memfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Memfd {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
    }
}
