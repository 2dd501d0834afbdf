//! Private memory as a Rust slice.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

use rucx_ucp::{Access, Error, RegionSlice, Result, Status};

use crate::Memory;
use crate::registration::{BorrowCount, Registration, Source};

/// The bytes of a [`Memory`], from [`Memory::as_slice`]. It derefs to `[u8]`.
#[derive(Debug)]
pub struct MemoryRef<'a>(&'a Registration);

/// The bytes of a [`Memory`], from [`Memory::as_mut_slice`]. It derefs to a mutable `[u8]`.
#[derive(Debug)]
pub struct MemoryMut<'a>(MemoryRef<'a>);

impl Memory {
    /// Lends the bytes of [private](crate::MemoryOptions::private) host memory that the engine owns, with no copy.
    ///
    /// Fails with [`Status::Busy`] while a transfer has the memory, from its description to its end.
    /// Until the result is dropped, transfers and [`write`](Self::write) fail in the same way.
    pub fn as_slice(&self) -> Result<MemoryRef<'_>> {
        let memory = &*self.registration;
        let (status, cause) = match memory.source {
            Source::Device(_) => (Status::InvalidParam, "it is on a device"),
            Source::Foreign => (Status::InvalidParam, "its owner may change it at any time"),
            Source::Host if memory.region.access().intersects(Access::ALL) => (
                Status::InvalidParam,
                "peers can reach it; register it with `MemoryOptions::private()`",
            ),
            Source::Host if memory.borrows.acquire(BorrowCount::SLICE) => {
                return Ok(MemoryRef(memory));
            }
            Source::Host => (Status::Busy, "a transfer is using it; wait for that, or cancel it"),
        };
        Err(Error::new(status, format!("the memory cannot be lent as a slice: {cause}")))
    }

    /// Like [`as_slice`](Self::as_slice), to change the bytes.
    pub fn as_mut_slice(&mut self) -> Result<MemoryMut<'_>> {
        self.as_slice().map(MemoryMut)
    }

    /// The other host memory that the engine owns: that which peers can reach. `None` for the rest.
    ///
    /// The result keeps the bytes where they are after this is dropped, so a pointer to them can be
    /// lent to another language. While it exists, [`deregister`](Self::deregister) is refused.
    pub fn shared_slice(&self) -> Option<RegionSlice> {
        let Registration { region, source, .. } = &*self.registration;
        let is_shared = matches!(source, Source::Host) && region.access().intersects(Access::ALL);
        is_shared.then(|| RegionSlice::clone(region))
    }
}

impl Deref for MemoryRef<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `as_slice` checked that this is host memory of the engine's, to which no peer has any
        // right. All else that writes to it holds an `AccessGuard`, which the count rules out, or a
        // `MemoryMut`, which has the only borrow of the `Memory`.
        unsafe { self.0.region.as_slice() }
    }
}

impl Drop for MemoryRef<'_> {
    fn drop(&mut self) {
        self.0.borrows.release(BorrowCount::SLICE);
    }
}

impl Deref for MemoryMut<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for MemoryMut<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        let region = &self.0.0.region;
        // SAFETY: as for `MemoryRef`. Nothing reads the bytes either: this has the only borrow of the
        // `Memory`, and the count rules out transfers. The pointer is that of an owned, writable buffer.
        unsafe { std::slice::from_raw_parts_mut(region.as_ptr(), region.len()) }
    }
}
