//! The table of a context's regions, against which every access by a peer is checked.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use rucx_ucs::fork::Origin;
use rucx_ucs::table::{Id, Table};
use rucx_ucs::{Error, Result, Status};

use super::slice::Owner;
use super::{Access, RegionId, RegionSlice, RemoteKey, Span, SpanMut};

#[derive(Debug, Default)]
pub(crate) struct Registry(RwLock<Entries>, Origin, RwLock<Vec<Weak<dyn RevocationObserver>>>);

/// A layer above that goes on using regions after [`Target::write`] has returned, as a device's
/// copies do.
pub trait RevocationObserver: Send + Sync {
    /// Called by the thread that revokes the region at these addresses, once no new access can
    /// start. The memory is handed back when this returns.
    fn on_revoked(&self, addresses: Range<u64>);
}

#[derive(Debug, Default)]
struct Entries {
    regions: Table<Entry>,
    /// The mappable regions, by their first address.
    allocations: BTreeMap<u64, Id>,
}

#[derive(Debug)]
struct Entry {
    key: RemoteKey,
    lock: Arc<RevocationLock>,
    owner: Weak<Owner>,
}

/// The region's memory until it is revoked. Each copy for a peer holds the read lock.
type RevocationLock = RwLock<Option<Span<'static>>>;

/// A range of a local region that a peer has been allowed to access.
///
/// It does not keep the region alive or delay its revocation by more than one copy.
#[derive(Clone, Debug)]
pub struct Target {
    lock: Arc<RevocationLock>,
    offset: usize,
    len: usize,
    is_writable: bool,
}

impl Target {
    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Runs one copy from the range, or fails with [`Status::InvalidAddr`] once it is revoked.
    ///
    /// Revocation waits for `copy`, which therefore must not block or revoke.
    #[inline]
    pub fn read<T>(&self, copy: impl FnOnce(Span<'_>) -> Result<T>) -> Result<T> {
        self.with(|range| copy(range.as_span()))
    }

    /// As [`read`](Self::read), for a copy to the range or an atomic. Fails with
    /// [`Status::Rejected`] unless it was resolved with one of those rights.
    #[inline]
    pub fn write<T>(&self, copy: impl FnOnce(SpanMut<'_>) -> Result<T>) -> Result<T> {
        if !self.is_writable {
            return Err(Error::new(Status::Rejected, "the range was resolved only for reading"));
        }
        self.with(copy)
    }

    /// For transports, which write only what they have resolved for writing.
    #[inline]
    pub(crate) fn with<T>(&self, copy: impl FnOnce(SpanMut<'_>) -> Result<T>) -> Result<T> {
        let memory = read(&self.lock);
        let range = memory.ok_or_else(unknown_key)?.slice(self.offset, self.len)?;
        // SAFETY: the range is a region's, hence writable and free of references. Before the region
        // lets go of the memory, it takes this value out under the write lock, which the guard prevents.
        copy(unsafe {
            SpanMut::from_raw_parts(range.as_ptr().cast_mut(), range.len(), range.kind())
        })
    }
}

impl Registry {
    /// Lets peers in. The caller must keep `memory` until it has called [`remove`](Self::remove).
    pub(super) fn insert(&self, memory: &RegionSlice, access: Access, secret: u64) -> RemoteKey {
        // SAFETY: `remove` empties the lock while the caller still holds the memory.
        let range = unsafe { memory.span_mut().detach() }.as_span();
        let shareable =
            memory.owner.allocation().is_some_and(|allocation| allocation.is_mappable());
        let key = RemoteKey {
            id: RegionId { slot: 0, secret },
            address: range.as_ptr().addr() as u64,
            len: range.len() as u64,
            access,
            kind: range.kind(),
            mappable: shareable && access.contains(Access::ALL),
            adapters: Default::default(),
        };
        let mut entries = write(&self.0);
        let lock = Arc::new(RwLock::new(Some(range)));
        let slot =
            entries.regions.insert(Entry { key, lock, owner: Arc::downgrade(&memory.owner) });
        let key = &mut entries.regions.get_mut(slot).expect("just inserted").key;
        key.id.slot = slot.to_bits();
        let key = key.clone();
        if key.mappable {
            entries.allocations.insert(key.address, slot);
        }
        key
    }

    /// Whether this is a forked child's copy, whose allocations are still the parent's.
    pub(super) fn is_inherited(&self) -> bool {
        self.1.is_inherited()
    }

    /// Shuts peers out, and waits for the copies that are under way. With `sole`, does so only if
    /// `memory` is the last slice of its region, and says whether it was.
    pub(super) fn remove(&self, id: RegionId, memory: &RegionSlice, sole: bool) -> bool {
        let mut entries = write(&self.0);
        // New slices come only from existing ones or, under this lock, from `find_allocation`.
        if sole && Arc::strong_count(&memory.owner) > 1 {
            return false;
        }
        let Some(entry) = entries.regions.remove(Id::from_bits(id.slot)) else { return true };
        if entry.key.mappable {
            entries.allocations.remove(&entry.key.address);
        }
        drop(entries);
        *write(&entry.lock) = None;
        let observers = Vec::from_iter(read(&self.2).iter().filter_map(Weak::upgrade));
        let RemoteKey { address, len, .. } = entry.key;
        observers.iter().for_each(|observer| observer.on_revoked(address..address + len));
        if let Some(allocation) = memory.owner.allocation() {
            allocation.withdraw();
        }
        true
    }

    pub(crate) fn observe(&self, observer: Weak<dyn RevocationObserver>) {
        let mut observers = write(&self.2);
        observers.retain(|old| old.strong_count() > 0);
        observers.push(observer);
    }

    pub(crate) fn len_of(&self, id: RegionId) -> Result<usize> {
        read(&self.0).find(id).map(|entry| entry.key.len as usize)
    }

    pub(crate) fn resolve(
        &self,
        id: RegionId,
        offset: u64,
        len: usize,
        rights: Access,
    ) -> Result<Target> {
        let entries = read(&self.0);
        let entry = entries.find(id)?;
        entry.key.check(offset, len, rights)?;
        let is_writable = rights.intersects(Access::WRITE | Access::ATOMIC);
        Ok(Target { lock: entry.lock.clone(), offset: offset as usize, len, is_writable })
    }

    /// The descriptor with which a peer maps the region.
    pub(crate) fn share(&self, id: RegionId) -> Result<OwnedFd> {
        let entries = read(&self.0);
        let entry = entries.find(id)?;
        let owner = entry.owner.upgrade().filter(|_| entry.key.mappable);
        owner.and_then(|owner| owner.allocation()?.hand_out()).unwrap_or_else(|| {
            Err(Error::new(
                Status::Rejected,
                "only memory that rucx allocated, exposed with every right, can be mapped",
            ))
        })
    }

    /// The mappable region that holds this range, its key, and the range's offset in it.
    pub(crate) fn find_allocation(
        &self,
        address: usize,
        len: usize,
    ) -> Option<(RegionSlice, RemoteKey, usize)> {
        let entries = read(&self.0);
        let (&start, &slot) = entries.allocations.range(..=address as u64).next_back()?;
        let (entry, offset) = (entries.regions.get(slot)?, address as u64 - start);
        if offset.checked_add(len as u64)? > entry.key.len {
            return None;
        }
        let range =
            RegionSlice::of_allocation(entry.owner.upgrade()?)?.slice(offset as usize, len).ok()?;
        Some((range, entry.key.clone(), offset as usize))
    }
}

impl Entries {
    fn find(&self, id: RegionId) -> Result<&Entry> {
        self.regions
            .get(Id::from_bits(id.slot))
            .filter(|entry| entry.key.id == id)
            .ok_or_else(unknown_key)
    }
}

#[cold]
fn unknown_key() -> Error {
    Error::new(
        Status::InvalidAddr,
        "the key names no region of its target: it was revoked, or is another process's",
    )
}

fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}
