//! The table of a context's regions, against which every access by a peer is checked.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::hash_map::Entry::Occupied;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use rucx_ucs::fork::Origin;
use rucx_ucs::wire::random;
use rucx_ucs::{Error, Result, Status};
use rustc_hash::FxHashMap;
use sha2::{Digest, Sha256};

use super::fence::heavy_fence;
use super::slice::Owner;
use super::{Access, MemoryKind, RegionId, RegionSlice, RemoteKey, Span, SpanMut};

/// A `membarrier` costs about as much as this many fences.
pub(super) const FENCED_ACCESSES: u32 = 1024;

#[derive(Debug, Default)]
pub(crate) struct Registry {
    entries: RwLock<Entries>,
    origin: Origin,
    observers: RwLock<Vec<Weak<dyn RevocationObserver>>>,
    /// The hazard pointer of each [`Accessor`](super::Accessor).
    hazards: RwLock<Vec<Weak<AtomicUsize>>>,
    /// The secret from which stable ids are derived.
    seed: OnceLock<[u8; 16]>,
}

/// A layer above that goes on using regions after [`Target::write`] has returned, as a device's
/// copies do.
pub trait RevocationObserver: Send + Sync {
    /// Called by the thread that revokes the region at these addresses, once no new access can
    /// start. The memory is handed back when this returns.
    fn on_revoked(&self, addresses: Range<u64>);
}

#[derive(Debug, Default)]
struct Entries {
    /// By the slot of their ids.
    regions: FxHashMap<u64, Entry>,
    /// The slots of the mappable regions, by their first address.
    allocations: BTreeMap<u64, u64>,
}

#[derive(Debug)]
struct Entry {
    key: RemoteKey,
    lock: Arc<RevocationLock>,
    owner: Weak<Owner>,
}

#[derive(Debug)]
pub(super) struct RevocationLock {
    /// The region's memory until it is revoked. Each copy through a [`Target`] holds the read lock.
    memory: RwLock<Option<Span<'static>>>,
    /// Set before the region's id is free for another.
    pub(super) is_revoked: AtomicBool,
    /// How many more of the accessors' copies need a fence. From zero on, revocation needs a heavy one.
    pub(super) fenced_accesses: AtomicU32,
}

/// All of a region, for an accessor. Its memory is valid only while it is not revoked.
#[derive(Debug)]
pub(super) struct Resolved {
    pub(super) id: RegionId,
    pub(super) access: Access,
    pub(super) memory: Span<'static>,
    pub(super) lock: Arc<RevocationLock>,
}

impl Resolved {
    /// Whether this is the region `id` still, and has `end` bytes and the `rights`.
    #[inline(always)]
    pub(super) fn allows(&self, id: RegionId, end: u64, rights: Access) -> bool {
        (self.id == id && self.access.contains(rights) && end <= self.memory.len() as u64)
            && !self.lock.is_revoked.load(Ordering::Relaxed)
    }
}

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
        let memory = read(&self.lock.memory);
        let range = memory.ok_or_else(unknown_key)?.slice(self.offset, self.len)?;
        // SAFETY: the range is a region's, hence writable and free of references. Before the region
        // lets go of the memory, it takes this value out under the write lock, which the guard prevents.
        copy(unsafe {
            SpanMut::from_raw_parts(range.as_ptr().cast_mut(), range.len(), range.kind())
        })
    }
}

impl Registry {
    /// The id that this context always gives to `memory` with these rights. Without the seed, it is as
    /// hard to guess as a random one.
    pub(super) fn stable_id(
        &self,
        memory: Span<'_>,
        access: Access,
        allocation: u64,
    ) -> Result<RegionId> {
        let seed = match self.seed.get() {
            Some(seed) => seed,
            None => random().map(|seed| self.seed.get_or_init(|| seed))?,
        };
        let kind = match memory.kind() {
            MemoryKind::Host => u64::MAX,
            MemoryKind::Device(ordinal) => ordinal.into(),
        };
        let (start, len) = (memory.as_ptr().addr() as u64, memory.len() as u64);
        let words = [start, len, kind, access.bits().into(), allocation].map(u64::to_le_bytes);
        let digest = Sha256::new_with_prefix(seed).chain_update(words.as_flattened()).finalize();
        Ok(RegionId::from_bytes(*digest.first_chunk().expect("a digest has 32 bytes")))
    }

    /// Registers `memory` under `id` or, if that slot is taken, under the next free one. The caller
    /// must keep `memory` until it has called [`remove`](Self::remove).
    pub(super) fn insert(
        &self,
        memory: &RegionSlice,
        access: Access,
        mut id: RegionId,
    ) -> RemoteKey {
        // SAFETY: `remove` empties the lock while the caller still holds the memory.
        let range = unsafe { memory.span_mut().detach() }.as_span();
        let shareable =
            memory.owner.allocation().is_some_and(|allocation| allocation.is_mappable());
        let mut entries = write(&self.entries);
        while entries.regions.contains_key(&id.slot) {
            id.slot = id.slot.wrapping_add(1);
        }
        let key = RemoteKey {
            id,
            address: range.as_ptr().addr() as u64,
            len: range.len() as u64,
            access,
            kind: range.kind(),
            mappable: shareable && access.contains(Access::ALL),
            adapters: Default::default(),
        };
        let lock = RevocationLock {
            memory: RwLock::new(Some(range)),
            is_revoked: false.into(),
            fenced_accesses: FENCED_ACCESSES.into(),
        };
        let (lock, owner) = (Arc::new(lock), Arc::downgrade(&memory.owner));
        entries.regions.insert(id.slot, Entry { key: key.clone(), lock, owner });
        if key.mappable {
            entries.allocations.insert(key.address, id.slot);
        }
        key
    }

    /// Whether this is a forked child's copy, whose allocations are still the parent's.
    pub(super) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Unregisters the region, and waits for the copies that are under way. With `sole`, does so
    /// only if `memory` is the last slice of its region, and says whether it was.
    pub(super) fn remove(&self, id: RegionId, memory: &RegionSlice, sole: bool) -> bool {
        let mut entries = write(&self.entries);
        // New slices come only from existing ones or, under this lock, from `find_allocation`.
        if sole && Arc::strong_count(&memory.owner) > 1 {
            return false;
        }
        // A region that was revoked is removed again as it is dropped, when another may have its id.
        let entry = match entries.regions.entry(id.slot) {
            Occupied(entry) if entry.get().owner.as_ptr() == Arc::as_ptr(&memory.owner) => {
                entry.remove()
            }
            _ => return true,
        };
        if entry.key.mappable {
            entries.allocations.remove(&entry.key.address);
        }
        entry.lock.is_revoked.store(true, Ordering::SeqCst);
        drop(entries);
        *write(&entry.lock.memory) = None;
        self.await_accessors(&entry.lock);
        let observers = Vec::from_iter(read(&self.observers).iter().filter_map(Weak::upgrade));
        let RemoteKey { address, len, .. } = entry.key;
        observers.iter().for_each(|observer| observer.on_revoked(address..address + len));
        if let Some(allocation) = memory.owner.allocation() {
            allocation.withdraw();
        }
        true
    }

    /// Waits until no accessor is in a region that has just been marked as revoked.
    fn await_accessors(&self, lock: &Arc<RevocationLock>) {
        if lock.fenced_accesses.load(Ordering::SeqCst) == 0 {
            heavy_fence();
        }
        for hazard in read(&self.hazards).iter().filter_map(Weak::upgrade) {
            while hazard.load(Ordering::SeqCst) == Arc::as_ptr(lock).addr() {
                std::thread::yield_now();
            }
        }
    }

    pub(super) fn add_hazard(&self) -> Arc<AtomicUsize> {
        let (hazard, mut hazards) = (Arc::default(), write(&self.hazards));
        hazards.retain(|old| old.strong_count() > 0);
        hazards.push(Arc::downgrade(&hazard));
        hazard
    }

    pub(crate) fn observe(&self, observer: Weak<dyn RevocationObserver>) {
        let mut observers = write(&self.observers);
        observers.retain(|old| old.strong_count() > 0);
        observers.push(observer);
    }

    pub(crate) fn len_of(&self, id: RegionId) -> Result<usize> {
        read(&self.entries).find(id).map(|entry| entry.key.len as usize)
    }

    pub(crate) fn resolve(
        &self,
        id: RegionId,
        offset: u64,
        len: usize,
        rights: Access,
    ) -> Result<Target> {
        let entries = read(&self.entries);
        let entry = entries.find(id)?;
        entry.key.check(offset, len, rights)?;
        let is_writable = rights.intersects(Access::WRITE | Access::ATOMIC);
        Ok(Target { lock: entry.lock.clone(), offset: offset as usize, len, is_writable })
    }

    /// Checks an access to the first `end` bytes of a region.
    pub(super) fn resolve_region(
        &self,
        id: RegionId,
        end: u64,
        rights: Access,
    ) -> Result<Resolved> {
        let entries = read(&self.entries);
        let Entry { key, lock, .. } = entries.find(id)?;
        key.check(0, end as usize, rights)?;
        let memory = read(&lock.memory).ok_or_else(unknown_key)?;
        Ok(Resolved { id, access: key.access, memory, lock: lock.clone() })
    }

    /// The descriptor with which a peer maps the region.
    pub(crate) fn share(&self, id: RegionId) -> Result<OwnedFd> {
        let entries = read(&self.entries);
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
        let entries = read(&self.entries);
        let (&start, &slot) = entries.allocations.range(..=address as u64).next_back()?;
        let (entry, offset) = (entries.regions.get(&slot)?, address as u64 - start);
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
        self.regions.get(&id.slot).filter(|entry| entry.key.id == id).ok_or_else(unknown_key)
    }
}

#[cold]
pub(super) fn unknown_key() -> Error {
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
