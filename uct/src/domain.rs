//! Memory domains: a transport's view of memory, and the devices that it has.

use std::fmt;
use std::sync::Arc;

use rucx_ucs::Result;

use crate::memory::{Adapter, Pin};
use crate::transport::Domain;
use crate::{DmaBuf, DomainAttributes, Region, Resource, Span};

/// A set of resources that share registrations, such as the ports of one adapter.
#[derive(Clone)]
pub struct MemoryDomain(pub(crate) Arc<dyn Domain>);

impl MemoryDomain {
    /// Its name: the component's, or for an adapter the device's.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// What it can do.
    pub fn attributes(&self) -> DomainAttributes {
        self.0.attributes()
    }

    /// The transports and devices on which an interface can be opened.
    pub fn resources(&self) -> Vec<Resource> {
        self.0.resources()
    }

    /// Lets this domain's transports use `region`, until it is revoked. Take its key afterwards.
    ///
    /// An adapter pins the memory; other domains have nothing to do. A second call changes nothing.
    pub fn attach(&self, region: &Region) -> Result<()> {
        self.pin(region, None)
    }

    /// As [`attach`](Self::attach), for device memory that `dma_buf` holds. The adapter keeps a
    /// reference of its own to the buffer.
    pub fn attach_dma_buf(&self, region: &Region, dma_buf: &DmaBuf) -> Result<()> {
        self.pin(region, Some(dma_buf))
    }

    /// Whether `memory` is part of a region that this adapter has registered.
    pub fn is_attached(&self, memory: Span<'_>) -> bool {
        self.0.has_pinned(memory)
    }

    fn pin(&self, region: &Region, dma_buf: Option<&DmaBuf>) -> Result<()> {
        if let Some(pin) = self.0.pin(region, dma_buf)? {
            region.add_pin(pin);
        }
        Ok(())
    }
}

#[allow(unsafe_code)]
impl Adapter for MemoryDomain {
    fn has_pinned(&self, memory: Span<'_>) -> bool {
        self.0.has_pinned(memory)
    }

    unsafe fn pin_locally(&self, memory: Span<'_>) -> Result<Option<Pin>> {
        // SAFETY: both functions have the same contract.
        unsafe { self.0.pin_locally(memory) }
    }
}

impl fmt::Debug for MemoryDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryDomain").field(&self.name()).finish()
    }
}
