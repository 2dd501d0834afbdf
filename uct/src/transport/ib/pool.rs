//! Registered buffers of one size, pinned a chunk at a time as they are needed.

#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use rucx_ucs::fork::Origin;
use rucx_ucs::{Error, Result, Status};

use super::chain::Piece;
use super::device::Device;
use super::memory::{MemoryRegion, Permissions};

const CACHE_LINE: usize = 64;

/// The size of a pool's buffers, and how many it has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolShape {
    pub(crate) buffer_bytes: usize,
    /// How many buffers there are at first, and are added at a time.
    pub(crate) step: usize,
    pub(crate) limit: usize,
}

/// An owned index of one buffer in a pool.
#[derive(Debug)]
#[must_use = "a slot that is not given back is lost to its pool"]
pub(crate) struct Slot(pub(super) u32);

#[derive(Debug)]
pub(crate) struct BufferPool {
    chunks: Vec<Chunk>,
    /// Each slot's buffer.
    places: Vec<Piece>,
    free: Vec<Slot>,
    shape: PoolShape,
    stride: usize,
    device: Arc<Device>,
}

impl BufferPool {
    /// Pins the first chunk, so a pool that could never serve fails here.
    pub(crate) fn new(device: &Arc<Device>, shape: PoolShape) -> Result<Self> {
        assert!((1..=shape.limit).contains(&shape.step));
        let stride = shape.buffer_bytes.next_multiple_of(CACHE_LINE);
        let (chunks, places, free) = Default::default();
        let mut pool = Self { chunks, places, free, shape, stride, device: device.clone() };
        pool.add_chunk()?;
        Ok(pool)
    }

    /// A free buffer, after growing if there is none. `None` until one is given back.
    #[inline]
    pub(crate) fn take(&mut self) -> Option<Slot> {
        if self.free.is_empty() {
            self.grow();
        }
        self.free.pop()
    }

    #[inline]
    pub(crate) fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    /// Whether `take` is worth calling.
    pub(crate) fn has_more(&self) -> bool {
        !self.free.is_empty() || self.capacity() + self.shape.step <= self.shape.limit
    }

    /// A free buffer, without growing.
    #[inline]
    pub(super) fn take_free(&mut self) -> Option<Slot> {
        self.free.pop()
    }

    #[inline]
    pub(crate) fn free_count(&self) -> usize {
        self.free.len()
    }

    /// How many buffers exist, free or not.
    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.places.len()
    }

    /// Adds a chunk unless a limit is reached. If registration fails, the pool keeps its size.
    #[cold]
    pub(super) fn grow(&mut self) -> bool {
        if self.capacity() + self.shape.step > self.shape.limit {
            return false;
        }
        let added = self.add_chunk().inspect_err(|error| {
            self.shape.limit = self.capacity();
            rucx_ucs::log!(info, "going on with {} buffers: {error}", self.shape.limit);
        });
        added.is_ok()
    }

    #[inline]
    pub(crate) fn bytes(&self, slot: &Slot) -> &[u8] {
        // SAFETY: the buffer lies in a chunk. Whoever posts it for the device to write promises
        // not to look at it before the completion.
        unsafe { std::slice::from_raw_parts(self.locate(slot).0, self.shape.buffer_bytes) }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self, slot: &Slot) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.locate(slot).0, self.shape.buffer_bytes) }
    }

    /// The whole buffer, for a work request.
    #[inline]
    pub(super) fn whole(&self, slot: &Slot) -> Piece {
        self.places[slot.0 as usize]
    }

    /// The buffer's first `len` bytes, for a work request.
    #[inline]
    pub(crate) fn piece(&self, slot: &Slot, len: usize) -> Piece {
        assert!(len <= self.shape.buffer_bytes);
        let (start, key) = self.locate(slot);
        Piece::new(start, len as u32, key)
    }

    #[inline]
    fn locate(&self, slot: &Slot) -> (*mut u8, u32) {
        let Piece(place) = self.places[slot.0 as usize];
        (std::ptr::with_exposed_provenance_mut(place.addr as usize), place.lkey)
    }

    fn add_chunk(&mut self) -> Result<()> {
        let first = self.capacity();
        let len = self.stride * self.shape.step;
        let chunk = Chunk::new(&self.device, len, Permissions::LOCAL_WRITE)?;
        let (bytes, key) = (self.shape.buffer_bytes as u32, chunk.region().local_key());
        let place = |offset| Piece::new(chunk.start().wrapping_add(offset), bytes, key);
        self.places.extend((0..len).step_by(self.stride).map(place));
        self.chunks.push(chunk);
        self.free.reserve(self.capacity() - self.free.len());
        self.free.extend((first..self.capacity()).rev().map(|index| Slot(index as u32)));
        Ok(())
    }
}

/// Zeroed pages of our own, registered with a device.
#[derive(Debug)]
pub(crate) struct Chunk {
    // Deregistered before the pages go.
    region: MemoryRegion,
    pages: Pages,
}

impl Chunk {
    pub(crate) fn new(device: &Arc<Device>, len: usize, permissions: Permissions) -> Result<Self> {
        let pages = Pages::map(len)?;
        // SAFETY: the chunk owns the pages, and drops them after the region.
        let region =
            unsafe { MemoryRegion::register(device, pages.start.as_ptr(), len, permissions)? };
        Ok(Self { region, pages })
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.pages.start.as_ptr()
    }

    #[inline]
    pub(crate) fn region(&self) -> &MemoryRegion {
        &self.region
    }
}

#[derive(Debug)]
struct Pages {
    start: NonNull<u8>,
    len: usize,
    /// A forked child does not have the pages, and may have put others in their place.
    origin: Origin,
}

// SAFETY: the pages are plain memory that belongs to no thread.
unsafe impl Send for Pages {}
// SAFETY: a shared reference gives out only the address.
unsafe impl Sync for Pages {}

impl Pages {
    fn map(len: usize) -> Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(Status::InvalidParam)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { mmap_anonymous(None, size, protection, MapFlags::MAP_PRIVATE) }
            .map_err(|errno| Error::os(format_args!("map {len} bytes of buffers"), errno))?;
        // Before Linux 5.12, a fork would move us to copies of the pages that the device uses.
        // SAFETY: the advice concerns only the new mapping.
        let _ = unsafe { madvise(start, len, MmapAdvise::MADV_DONTFORK) };
        Ok(Self { start: start.cast(), len, origin: Origin::here() })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: `self` owns the mapping, and no slice of it outlives its pool.
            let _ = unsafe { munmap(self.start.cast(), self.len) };
        }
    }
}
