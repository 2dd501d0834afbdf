//! This engine's registered memory, as its owner sees it.

use std::sync::{Arc, Weak};

use rucx_ucp::device::DeviceBuffer;
use rucx_ucp::{Buffer, Error, Failed, MemoryKind, Result, Span, SpanMut, Status};

use crate::driver::Driver;
use crate::registration::{AccessGuard, LocalPlace, Registration, Source};

/// Memory that an engine owns while it is registered.
#[derive(Debug)]
#[non_exhaustive]
pub enum Storage {
    /// A `Vec<u8>`, or an engine's [allocation](crate::Engine::allocate).
    Host(Buffer),
    /// Memory on an accelerator.
    Device(DeviceBuffer),
    /// What deregistering [foreign memory](crate::Engine::register_raw) hands back.
    Foreign,
}

/// Registered memory of this engine. Peers may change it at any time, so it offers copies. Only private
/// memory [lends a slice](Self::as_slice).
///
/// Dropping it deregisters it once its transfers are over.
#[derive(Debug)]
pub struct Memory {
    pub(crate) registration: Arc<Registration>,
    _publication: Publication,
}

/// The memory's entry in its engine's list, which callers have a copy of. Dropping it removes the entry.
#[derive(Debug)]
pub(crate) struct Publication {
    pub(crate) driver: Weak<Driver>,
    pub(crate) id: u64,
}

impl From<Vec<u8>> for Storage {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Host(bytes.into())
    }
}

impl From<Buffer> for Storage {
    fn from(buffer: Buffer) -> Self {
        Self::Host(buffer)
    }
}

impl From<DeviceBuffer> for Storage {
    fn from(buffer: DeviceBuffer) -> Self {
        Self::Device(buffer)
    }
}

impl Memory {
    pub(crate) fn new(registration: Registration, publication: Publication) -> Self {
        Self { registration: Arc::new(registration), _publication: publication }
    }

    /// The place `offset` bytes in. It is checked when a transfer uses it.
    #[inline]
    pub fn at(&self, offset: usize) -> LocalPlace<'_> {
        LocalPlace { memory: &self.registration, offset }
    }

    /// The place that has this address.
    pub fn at_address(&self, address: *const u8) -> Result<LocalPlace<'_>> {
        let (start, len) = (self.as_ptr(), self.len());
        let offset = address.addr().checked_sub(start.addr()).filter(|&offset| offset <= len);
        offset.map(|offset| self.at(offset)).ok_or_else(|| {
            let cause = format!("{address:p} is not in the {len} bytes at {start:p}");
            Error::new(Status::OutOfRange, cause)
        })
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.span().len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.span().is_empty()
    }

    /// Whether it is host or device memory.
    pub fn kind(&self) -> MemoryKind {
        self.span().kind()
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.registration.region.as_ptr()
    }

    /// Fills `destination` from `offset` on. For host memory.
    pub fn read(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        self.registration.region.read(offset, destination)
    }

    /// Stores `source` at `offset`. For host memory.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        let _guard = AccessGuard::new(&self.registration)?;
        self.registration.region.write(offset, source)
    }

    /// A copy of all of it. For host memory, and a registered [`DeviceBuffer`].
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        if let Source::Device(buffer) = &self.registration.source {
            return buffer.to_vec();
        }
        let mut bytes = vec![0; self.len()];
        SpanMut::from(&mut bytes).copy_from(self.span())?;
        Ok(bytes)
    }

    /// Revokes every peer's access, and hands the memory back. Once this returns, no peer touches it.
    ///
    /// Fails with [`Status::Busy`], changing nothing, while one of this engine's own transfers uses it.
    pub fn deregister(self) -> Result<Storage, Failed<Self>> {
        let busy = |memory| {
            Failed::new(
                Error::new(
                    Status::Busy,
                    "a transfer is using the memory: wait for it, or cancel it",
                ),
                memory,
            )
        };
        let Self { registration, _publication } = self;
        match Arc::try_unwrap(registration).map(Registration::revoke) {
            Ok(Ok(storage)) => Ok(storage),
            Ok(Err(registration)) => Err(busy(Self::new(*registration, _publication))),
            Err(registration) => Err(busy(Self { registration, _publication })),
        }
    }

    fn span(&self) -> Span<'_> {
        self.registration.region.span()
    }
}

impl Registration {
    /// Revokes the key and hands the memory back, unless an operation still has a part of it.
    pub(crate) fn revoke(self) -> Result<Storage, Box<Self>> {
        match (self.region.revoke(), self.source) {
            (Ok(buffer), Source::Host) => Ok(Storage::Host(buffer)),
            (Ok(_), Source::Device(buffer)) => Ok(Storage::Device(buffer)),
            (Ok(_), Source::Foreign) => Ok(Storage::Foreign),
            (Err(failed), source) => {
                Err(Box::new(Self { region: failed.into_parts().1, source, ..self }))
            }
        }
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        if let Some(driver) = self.driver.upgrade() {
            driver.update_if_running(|state| state.withdraw(self.id));
        }
    }
}
