//! The process's unified address space: every allocation, registration and opened handle.

use std::collections::BTreeMap;
use std::io;

use crate::backing::{Bytes, Export, Mapping, Store};
use crate::error::{Error, Result};
use crate::handle::Handle;

/// The memory of each GPU.
pub(crate) const CAPACITY: u64 = 8 << 30;
const ADDRESS_SPACE: u64 = 32 << 30;
const LARGE_PAGE: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// From `cuMemAlloc`, at this offset of the store.
    Device {
        offset: u64,
    },
    /// From `cuMemAllocAsync`. It belongs to its GPU, and to no context.
    Pool {
        offset: u64,
    },
    Imported {
        export: Export,
        references: u32,
    },
    Managed,
    Pinned,
    Registered {
        portable: bool,
    },
}

#[derive(Debug)]
pub(crate) struct Allocation {
    pub(crate) start: u64,
    pub(crate) len: u64,
    pub(crate) id: u64,
    pub(crate) kind: Kind,
    pub(crate) owner: Owner,
    pub(crate) sync_memops: bool,
    /// Registered memory is the program's own, and has no mapping here.
    contents: Option<Mapping>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    pub(crate) context: Handle,
    pub(crate) device: usize,
}

impl Allocation {
    /// A copy of the allocation's description, without its contents.
    pub(crate) fn description(&self) -> Self {
        Self { contents: None, ..*self }
    }

    pub(crate) fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Registered { .. })
    }

    /// Whether a kernel or a wait of this context can use it.
    pub(crate) fn is_reachable_from(&self, user: Owner) -> bool {
        match self.kind {
            Kind::Managed | Kind::Pinned | Kind::Registered { portable: true } => true,
            Kind::Pool { .. } => self.owner.device == user.device,
            _ => self.owner.context == user.context,
        }
    }

    pub(crate) fn holds(&self, address: u64, len: u64) -> bool {
        address >= self.start && len <= (self.start + self.len).saturating_sub(address)
    }

    /// # Safety
    ///
    /// The result must not be used once the allocation is removed.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn bytes(&self, address: u64, len: u64) -> Option<Bytes> {
        let base = self.contents.as_ref().map_or(self.start, |contents| contents.address);
        // SAFETY: the range is in the allocation. A program keeps what it has registered mapped.
        self.holds(address, len).then(|| unsafe { Bytes::new(base + (address - self.start), len) })
    }
}

/// Device memory that was freed while another process had it open.
#[derive(Debug)]
struct StillImported {
    offset: u64,
    len: u64,
    device: usize,
}

#[derive(Debug)]
pub(crate) struct Memory {
    allocations: BTreeMap<u64, Allocation>,
    device_addresses: Mapping,
    pub(crate) store: Store,
    still_imported: Vec<StillImported>,
    last_id: u64,
}

impl Memory {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            allocations: BTreeMap::new(),
            device_addresses: Mapping::inaccessible(ADDRESS_SPACE)?,
            store: Store::new()?,
            still_imported: Vec::new(),
            last_id: 0,
        })
    }

    pub(crate) fn find(&self, address: u64) -> Option<&Allocation> {
        let (_, last) = self.allocations.range(..=address).next_back()?;
        last.holds(address, 1).then_some(last)
    }

    pub(crate) fn find_mut(&mut self, address: u64) -> Option<&mut Allocation> {
        let (_, last) = self.allocations.range_mut(..=address).next_back()?;
        last.holds(address, 1).then_some(last)
    }

    pub(crate) fn starting_at(&self, start: u64) -> Option<&Allocation> {
        self.allocations.get(&start)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.values()
    }

    pub(crate) fn overlaps(&self, address: u64, len: u64) -> bool {
        let last = self.allocations.range(..address.saturating_add(len)).next_back();
        last.is_some_and(|(start, last)| start + last.len > address)
    }

    pub(crate) fn is_device_address(&self, address: u64) -> bool {
        address.wrapping_sub(self.device_addresses.address) < ADDRESS_SPACE
    }

    /// The free memory of a GPU, as far as this process knows.
    pub(crate) fn available(&mut self, device: usize) -> u64 {
        self.still_imported.retain(|range| !self.store.try_free(range.offset, range.len));
        let live = self.iter().filter(|live| self.is_device_address(live.start));
        let freed = self.still_imported.iter().map(|range| (range.device, range.len));
        let used = live.map(|live| (live.owner.device, live.len)).chain(freed);
        CAPACITY.saturating_sub(used.filter(|used| used.0 == device).map(|used| used.1).sum())
    }

    /// Allocates device memory, whose kind `at` makes from its offset in the store.
    pub(crate) fn allocate(&mut self, len: u64, owner: Owner, at: fn(u64) -> Kind) -> Result<u64> {
        Error::InvalidValue.unless(len > 0)?;
        Error::OutOfMemory.unless(len <= self.available(owner.device))?;
        let start = self.lowest_gap(len)?;
        let (offset, contents) = self.store.allocate(len).map_err(|_| Error::OutOfMemory)?;
        Ok(self.insert(start, len, at(offset), owner, Some(contents)))
    }

    /// Allocates memory that the CPU can use.
    pub(crate) fn allocate_mapped(&mut self, len: u64, owner: Owner, kind: Kind) -> Result<u64> {
        Error::InvalidValue.unless(len > 0)?;
        let contents = Mapping::anonymous(len).map_err(|_| Error::OutOfMemory)?;
        if self.overlaps(contents.address, len) {
            return Err(Error::IllegalState.undefined("memory was unmapped while registered"));
        }
        Ok(self.insert(contents.address, len, kind, owner, Some(contents)))
    }

    pub(crate) fn register(&mut self, start: u64, len: u64, owner: Owner, portable: bool) {
        self.insert(start, len, Kind::Registered { portable }, owner, None);
    }

    pub(crate) fn import(&mut self, export: Export, owner: Owner) -> Result<u64> {
        let contents = export.open().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::InvalidHandle,
            _ => Error::MapFailed,
        })?;
        let (start, kind) =
            (self.lowest_gap(export.len)?, Kind::Imported { export, references: 1 });
        Ok(self.insert(start, export.len, kind, owner, Some(contents)))
    }

    pub(crate) fn remove(&mut self, start: u64) {
        let Some(Allocation { kind, len, owner, .. }) = self.allocations.remove(&start) else {
            return;
        };
        if let Kind::Device { offset } | Kind::Pool { offset } = kind
            && !self.store.try_free(offset, len)
        {
            self.still_imported.push(StillImported { offset, len, device: owner.device });
        }
    }

    /// Take the lowest free address, so that a freed one is reused at once and small allocations
    /// are adjacent.
    fn lowest_gap(&self, len: u64) -> Result<u64> {
        let alignment = if len > LARGE_PAGE / 2 { LARGE_PAGE } else { 512 };
        let (first, end) =
            (self.device_addresses.address, self.device_addresses.address + ADDRESS_SPACE);
        let mut start = first.next_multiple_of(LARGE_PAGE);
        for (&next, allocation) in self.allocations.range(first..end) {
            if start + len <= next {
                break;
            }
            start = (next + allocation.len).next_multiple_of(alignment);
        }
        Error::OutOfMemory.unless(start + len <= end).map(|()| start)
    }

    fn insert(
        &mut self,
        start: u64,
        len: u64,
        kind: Kind,
        owner: Owner,
        contents: Option<Mapping>,
    ) -> u64 {
        self.last_id += 1;
        let (id, sync_memops) = (self.last_id, false);
        let allocation = Allocation { start, len, id, kind, owner, sync_memops, contents };
        self.allocations.insert(start, allocation);
        start
    }
}
