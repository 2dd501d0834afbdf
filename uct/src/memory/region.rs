//! Memory that peers can reach, from its exposure to its revocation.

use std::ops::Deref;
use std::sync::Arc;

use rucx_ucs::wire::random;
use rucx_ucs::{Error, Result, Status};

use super::buffer::{Allocation, Storage};
use super::slice::Owner;
use super::{Access, Buffer, KeyKind, Pin, RegionId, RegionSlice, Registry, RemoteKey, SpanMut};
use crate::Failed;

/// Memory that peers with its [key](Self::key) can reach. It derefs to a slice of all of it.
///
/// Dropping it revokes the key. The memory, and an adapter's access to it, last until its last
/// [`RegionSlice`] is gone.
#[derive(Debug)]
pub struct Region {
    registry: Arc<Registry>,
    key: Box<RemoteKey>,
    memory: RegionSlice,
}

impl Buffer {
    pub(crate) fn allocate(len: usize) -> Result<Self> {
        Ok(Self(Storage::Pages(Allocation::new(len)?)))
    }
}

impl Region {
    pub(crate) fn expose(
        registry: &Arc<Registry>,
        buffer: Buffer,
        access: Access,
    ) -> Result<Self, Failed<Buffer>> {
        match random() {
            Ok(bytes) => {
                let memory = RegionSlice::owning(buffer.0);
                Ok(Self::new(registry, memory, access, RegionId::from_bytes(bytes)))
            }
            Err(error) => Err(Failed::new(error, buffer)),
        }
    }

    pub(crate) fn foreign(
        registry: &Arc<Registry>,
        memory: SpanMut<'static>,
        access: Access,
        key: KeyKind,
    ) -> Result<Self> {
        let id = match key {
            KeyKind::Unique => RegionId::from_bytes(random()?),
            KeyKind::Stable { allocation } => {
                registry.stable_id(memory.as_span(), access, allocation)?
            }
        };
        Ok(Self::new(registry, RegionSlice::foreign(memory), access, id))
    }

    fn new(registry: &Arc<Registry>, memory: RegionSlice, access: Access, id: RegionId) -> Self {
        let key = Box::new(registry.insert(&memory, access, id));
        Self { key, registry: registry.clone(), memory }
    }

    /// The key to give to peers. It covers the adapters that have registered the region so far.
    pub fn key(&self) -> RemoteKey {
        let adapters =
            self.memory.owner.pins.iter().map(|pin| (pin.domain, pin.remote_key)).collect();
        RemoteKey { adapters, ..RemoteKey::clone(&self.key) }
    }

    /// What peers may do.
    pub fn access(&self) -> Access {
        self.key.access
    }

    /// Ends all access by peers and hands the memory back; for foreign memory, an empty buffer.
    ///
    /// An allocation that a peer has mapped moves to new pages. Fails with [`Status::Busy`],
    /// changing nothing, while a [`RegionSlice`] of the region exists, and likewise with
    /// [`Status::NoMemory`] if there are no addresses for the new pages.
    pub fn revoke(self) -> Result<Buffer, Failed<Self>> {
        let prepared = match &self.memory.owner.storage {
            Some(Storage::Pages(allocation)) => allocation.prepare_move(),
            _ => Ok(None),
        };
        let prepared = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Err(Failed::new(error.context("cannot revoke the region"), self)),
        };
        if !self.registry.remove(self.key.id, &self.memory, true) {
            let cause = "the region is in use: finish its operations and drop its slices before revoking it";
            return Err(Failed::new(Error::new(Status::Busy, cause), self));
        }
        let owner = self.memory.owner.clone();
        drop(self);
        let Owner { pins, storage } = Arc::into_inner(owner).expect("`remove` saw no other slice");
        drop(pins);
        Ok(match storage {
            Some(Storage::Pages(allocation)) => allocation.into_private(prepared),
            Some(heap) => Buffer(heap),
            None => Vec::new().into(),
        })
    }

    pub(crate) fn add_pin(&self, pin: Pin) {
        self.memory.owner.pins.push(pin);
    }
}

impl Deref for Region {
    type Target = RegionSlice;

    #[inline]
    fn deref(&self) -> &RegionSlice {
        &self.memory
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.registry.is_inherited() {
            // In a forked child the registry still points to the memory, so leak it.
            return std::mem::forget(self.memory.clone());
        }
        self.registry.remove(self.key.id, &self.memory, false);
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    fn allocated(registry: &Arc<Registry>, access: Access) -> Region {
        Region::expose(registry, Buffer::allocate(100).unwrap(), access).unwrap()
    }

    #[test]
    fn a_vector_of_numbers_is_exposed_and_handed_back_where_it_lies() {
        let numbers = vec![1.0_f32, 2.0, 3.0];
        let start = numbers.as_ptr();
        let region =
            Region::expose(&Arc::default(), Buffer::from_vec(numbers), Access::ALL).unwrap();
        let mut read = [0.0_f32; 2];
        region.write_as(4, &[5.0_f32]).unwrap();
        region.read_as(4, &mut read).unwrap();
        assert_eq!(read, [5.0, 3.0]);
        assert_eq!(region.read_as(8, &mut read).unwrap_err().status(), Status::OutOfRange);
        let buffer = region.revoke().unwrap().into_vec::<u32>().unwrap_err();
        let numbers = buffer.into_vec::<f32>().unwrap();
        assert_eq!((numbers.as_ptr(), &numbers[..]), (start, &[1.0, 5.0, 3.0][..]));
    }

    #[test]
    fn revocation_shuts_out_an_access_that_was_already_allowed() {
        let registry = Arc::default();
        let region = Region::expose(&registry, vec![1; 8].into(), Access::ALL).unwrap();
        let id = region.key().id();
        let for_reading = registry.resolve(id, 0, 8, Access::READ).unwrap();
        assert_eq!(for_reading.write(|_| Ok(())).unwrap_err().status(), Status::Rejected);
        let target = registry.resolve(id, 2, 2, Access::WRITE).unwrap();
        target.write(|mut range| range.copy_from((&[7, 7]).into())).unwrap();
        assert_eq!(*region.revoke().unwrap(), [1, 1, 7, 7, 1, 1, 1, 1]);
        assert_eq!(target.with(|_| Ok(())).unwrap_err().status(), Status::InvalidAddr);
        assert_eq!(
            registry.resolve(id, 0, 0, Access::WRITE).unwrap_err().status(),
            Status::InvalidAddr
        );
    }

    #[test]
    #[allow(unsafe_code)]
    fn a_stable_key_works_only_while_its_memory_is_exposed_in_the_same_way() {
        let (registry, start) = (Arc::<Registry>::default(), vec![0_u8; 8].leak().as_mut_ptr());
        let expose = |registry: &Arc<Registry>, len, access, allocation| {
            // SAFETY: the memory is leaked, and has no reference to it.
            let memory = unsafe { SpanMut::from_raw_parts(start, len, crate::MemoryKind::Host) };
            Region::foreign(registry, memory, access, KeyKind::Stable { allocation }).unwrap()
        };
        let key = expose(&registry, 8, Access::ALL, 0).key();
        let works = || registry.resolve(key.id(), 0, 1, Access::READ).is_ok();
        let _others = [(7, Access::ALL, 0), (8, Access::READ, 0), (8, Access::ALL, 1)]
            .map(|(len, access, allocation)| expose(&registry, len, access, allocation));
        assert!(!works());
        assert_ne!(expose(&Arc::default(), 8, Access::ALL, 0).key().id(), key.id());

        let [again, twice] = [(); 2].map(|()| expose(&registry, 8, Access::ALL, 0));
        assert!(again.key() == key && twice.key() != key && works());
        again.revoke().unwrap();
        assert!(!works() && registry.resolve(twice.key().id(), 0, 1, Access::READ).is_ok());
    }

    #[test]
    fn a_live_slice_holds_revocation_off() {
        let region = allocated(&Arc::default(), Access::ALL);
        let slice = region.slice(0, 1).unwrap();
        let (error, region) = region.revoke().unwrap_err().into_parts();
        assert_eq!(error.status(), Status::Busy);
        drop(slice);
        assert_eq!(region.revoke().unwrap().len(), 100);
    }

    #[test]
    fn a_revoked_buffer_is_beyond_a_peers_mapping() {
        let registry = Arc::default();
        let region = allocated(&registry, Access::ALL);
        let mapped =
            RegionSlice::attach(registry.share(region.key().id()).unwrap().as_fd()).unwrap();
        mapped.write(99, &[5]).unwrap();
        assert!(!mapped.is_revoked());
        let buffer = region.revoke().unwrap();
        mapped.write(99, &[6]).unwrap();
        assert!(mapped.is_revoked());
        assert_eq!(buffer[99], 5);
    }

    #[test]
    fn a_store_that_found_its_region_live_is_in_the_revoked_buffer() {
        let registry = Arc::default();
        for _ in 0..100 {
            let region = allocated(&registry, Access::ALL);
            let mapped =
                RegionSlice::attach(registry.share(region.key().id()).unwrap().as_fd()).unwrap();
            let writer = std::thread::spawn(move || {
                let arrives = |value: &u64| {
                    mapped.write(0, &value.to_ne_bytes()).unwrap();
                    !mapped.is_revoked()
                };
                (1..).take_while(arrives).last().unwrap_or(0)
            });
            let word = region.atomic_u64(0).unwrap();
            rucx_testkit::until("a store", || word.load(std::sync::atomic::Ordering::Relaxed) > 0);
            let buffer = region.revoke().unwrap();
            assert!(u64::from_ne_bytes(buffer[..8].try_into().unwrap()) >= writer.join().unwrap());
        }
    }

    #[test]
    fn revoking_with_no_room_for_the_new_pages_fails_and_changes_nothing() {
        rucx_testkit::spawn((), |_, ()| {
            let (registry, buffer) = (Arc::default(), Buffer::allocate(256 << 20).unwrap());
            let region = Region::expose(&registry, buffer, Access::ALL).unwrap();
            let _shared = registry.share(region.key().id()).unwrap();
            rucx_testkit::restrict::further_addresses(32 << 20);
            let (error, region) = region.revoke().unwrap_err().into_parts();
            assert_eq!(error.status(), Status::NoMemory);
            registry.share(region.key().id()).unwrap();
        })
        .join();
    }

    #[test]
    fn revoking_a_mapped_allocation_makes_no_second_copy_and_fills_no_hole() {
        const LEN: usize = (96 << 20) + 5;
        let all = vec![(0, LEN)];
        let scattered = vec![(4095, 2), (20 << 20, 9 << 20), (LEN - 1, 1)];
        for used in [all, scattered, Vec::new()] {
            rucx_testkit::spawn(used, |_, used: Vec<(usize, usize)>| {
                use rucx_testkit::Usage;
                let (registry, mut buffer) = (Arc::default(), Buffer::allocate(LEN).unwrap());
                used.iter().for_each(|&(start, len)| buffer[start..][..len].fill(7));
                let region = Region::expose(&registry, buffer, Access::ALL).unwrap();
                let _shared = registry.share(region.key().id()).unwrap();
                let before = Usage::peak_resident_bytes();
                let buffer = region.revoke().unwrap();
                let grown = Usage::peak_resident_bytes().saturating_sub(before);
                assert!(grown < 32 << 20, "revocation took {grown} bytes more");
                let mut expected = vec![0; LEN];
                used.iter().for_each(|&(start, len)| expected[start..][..len].fill(7));
                assert!(*buffer == expected);
            })
            .join();
        }
    }

    #[test]
    fn restricted_rights_are_never_mapped() {
        let registry = Arc::default();
        let region = allocated(&registry, Access::READ);
        assert!(!region.key().is_mappable());
        assert_eq!(registry.share(region.key().id()).unwrap_err().status(), Status::Rejected);
    }

    #[test]
    fn an_allocation_is_found_by_any_range_inside_it() {
        let registry = Arc::default();
        let region = allocated(&registry, Access::ALL);
        let start = region.as_ptr().addr();
        let (slice, key, offset) = registry.find_allocation(start + 40, 60).unwrap();
        assert_eq!((slice.len(), key.id(), offset), (60, region.key().id(), 40));
        assert!(registry.find_allocation(start + 40, 61).is_none());
        assert!(registry.find_allocation(start - 1, 2).is_none());
    }
}
