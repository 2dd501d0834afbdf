//! One thread's accesses to a context's regions on behalf of peers, with no lock.
//!
//! A lock's atomic instructions would wait for the stores of each copy. An accessor instead publishes
//! the region that it is in, as a hazard pointer, and revocation waits until none is in that region.
//! Each side stores one word and then loads the other's, so each needs a store-load fence. Once a
//! region has had many accesses, revocation issues a `membarrier` on behalf of both.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence, fence};

use rucx_ucs::{Error, Result, Status};

use super::fence::is_heavy_fence_ready;
use super::registry::{Resolved, RevocationLock, unknown_key};
use super::{Access, RegionId, Registry, Span, SpanMut};

/// Checks peers' accesses against the regions of a [`Context`](crate::Context), and runs their
/// copies. It is quickest for many accesses to one region.
#[derive(Debug)]
pub struct Accessor {
    registry: Arc<Registry>,
    /// The address of the lock of the region that is being accessed, or zero.
    hazard: Arc<AtomicUsize>,
    last: Option<Resolved>,
}

/// How far into which region an access goes.
#[derive(Clone, Copy, Debug)]
pub struct RegionBound {
    /// The region.
    pub region: RegionId,
    /// The offset behind the last byte that is accessed.
    pub end: u64,
}

/// Clears a hazard pointer, also if the copy panics.
struct Published<'a>(&'a AtomicUsize);

impl Drop for Published<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

impl Accessor {
    pub(crate) fn new(registry: &Arc<Registry>) -> Self {
        Self { hazard: registry.add_hazard(), registry: registry.clone(), last: None }
    }

    /// Runs one copy from a region that may be read and has at least `end` bytes.
    ///
    /// Revocation waits for `copy`, which therefore must not block or revoke.
    #[inline(always)]
    pub fn read<T>(
        &mut self,
        RegionBound { region, end }: RegionBound,
        copy: impl FnOnce(Span<'_>) -> Result<T>,
    ) -> Result<T> {
        let (memory, _published) = self.enter(region, end, Access::READ)?;
        copy(memory)
    }

    /// As [`read`](Self::read), for a copy to the region or an atomic. `right` says which.
    #[inline(always)]
    pub fn write<T>(
        &mut self,
        RegionBound { region, end }: RegionBound,
        right: Access,
        copy: impl FnOnce(SpanMut<'_>) -> Result<T>,
    ) -> Result<T> {
        if !right.intersects(Access::WRITE | Access::ATOMIC) {
            return Err(Error::new(
                Status::Rejected,
                "a write needs the right to write or to update",
            ));
        }
        let (memory, _published) = self.enter(region, end, right)?;
        // SAFETY: a region's memory is writable and free of references. The region keeps it until
        // the hazard pointer is cleared.
        copy(unsafe {
            SpanMut::from_raw_parts(memory.as_ptr().cast_mut(), memory.len(), memory.kind())
        })
    }

    /// The region's memory, which stays valid until the second value is dropped.
    #[inline(always)]
    fn enter(
        &mut self,
        id: RegionId,
        end: u64,
        rights: Access,
    ) -> Result<(Span<'_>, Published<'_>)> {
        if !matches!(&self.last, Some(last) if last.allows(id, end, rights)) {
            self.resolve(id, end, rights)?;
        }
        let Resolved { memory, lock, .. } = self.last.as_ref().ok_or_else(unknown_key)?;
        self.hazard.store(Arc::as_ptr(lock).addr(), Relaxed);
        let published = Published(&self.hazard);
        compiler_fence(SeqCst);
        if lock.fenced_accesses.load(SeqCst) > 0 {
            fence_and_count(lock);
        }
        if lock.is_revoked.load(SeqCst) { Err(unknown_key()) } else { Ok((*memory, published)) }
    }

    #[inline(never)]
    fn resolve(&mut self, id: RegionId, end: u64, rights: Access) -> Result<()> {
        self.last = Some(self.registry.resolve_region(id, end, rights)?);
        Ok(())
    }
}

#[inline(never)]
fn fence_and_count(lock: &RevocationLock) {
    if is_heavy_fence_ready() {
        let _ = lock.fenced_accesses.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
    }
    fence(SeqCst);
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::super::Region;
    use super::super::fence::has_heavy_fence;
    use super::super::registry::FENCED_ACCESSES;
    use super::*;

    fn expose(registry: &Arc<Registry>, access: Access) -> (Region, RegionId) {
        let region = Region::expose(registry, vec![0; 8].into(), access).unwrap();
        let id = region.key().id();
        (region, id)
    }

    #[test]
    fn the_last_region_is_checked_like_any_other() {
        let registry = Arc::default();
        let (mut accessor, (region, id)) =
            (Accessor::new(&registry), expose(&registry, Access::READ));
        assert_eq!(
            accessor.read(RegionBound { region: id, end: 1 }, |memory| Ok(memory.len())).unwrap(),
            8
        );
        let status = |result: Result<()>| result.unwrap_err().status();
        assert_eq!(
            status(accessor.read(RegionBound { region: id, end: 9 }, |_| Ok(()))),
            Status::OutOfRange
        );
        for right in [Access::WRITE, Access::ATOMIC, Access::READ] {
            assert_eq!(
                status(accessor.write(RegionBound { region: id, end: 1 }, right, |_| Ok(()))),
                Status::Rejected
            );
        }
        drop(region);
        assert_eq!(
            status(accessor.read(RegionBound { region: id, end: 1 }, |_| Ok(()))),
            Status::InvalidAddr
        );
    }

    #[test]
    fn revocation_waits_for_the_copy_that_is_under_way() {
        has_heavy_fence();
        for earlier in [0, 2 * FENCED_ACCESSES] {
            let registry = Arc::default();
            let (mut accessor, (region, id)) =
                (Accessor::new(&registry), expose(&registry, Access::ALL));
            (0..earlier).for_each(|_| {
                accessor.read(RegionBound { region: id, end: 8 }, |_| Ok(())).unwrap()
            });
            let ((say_begun, begun), theirs) = (channel(), registry.clone());
            let writer = std::thread::spawn(move || {
                accessor.write(RegionBound { region: id, end: 8 }, Access::WRITE, |mut memory| {
                    say_begun.send(()).unwrap();
                    rucx_testkit::until("the revocation", || theirs.len_of(id).is_err());
                    // A revocation that did not wait would return meanwhile.
                    std::thread::sleep(std::time::Duration::from_millis(20));
                    memory.copy_from((&[7; 8]).into())
                })
            });
            begun.recv().unwrap();
            assert_eq!(*region.revoke().unwrap(), [7; 8]);
            writer.join().unwrap().unwrap();
        }
    }
}
