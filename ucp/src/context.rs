//! What the workers of a process share: settings, regions, and the back end for device memory.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rucx_ucs::{Config, Error, Result, Status};
use rucx_uct::{
    Access, Buffer, DomainFlags, Failed, KeyKind, MemoryDomain, MemoryKind, Region, Resource, Span,
};

use crate::device::{Device, DeviceSlot, prepare};

/// The device of a resource that stands for all the others of its transport.
pub(crate) const EVERY_DEVICE: &str = "all";

/// The settings, transports and regions that workers share. Clones are cheap, and any thread may use them.
///
/// A region of a context can be reached through each of its workers.
#[derive(Clone, Debug)]
pub struct Context(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    uct: rucx_uct::Context,
    device: DeviceSlot,
    /// An atomic on device memory is a read and a write under this lock.
    device_atomics: Mutex<()>,
}

fn left_out_by(setting: &str) -> Error {
    Error::new(Status::NoDevice, format!("RUCX_{setting} or UCX_{setting} leaves it out"))
}

impl Context {
    /// A context with the settings of the environment, such as `RUCX_TLS`.
    pub fn from_env() -> Result<Self> {
        Self::new(Config::from_env()?)
    }

    /// A context with these settings.
    pub fn new(config: Config) -> Result<Self> {
        Ok(rucx_uct::Context::new(config)?.into())
    }

    /// Names the back end that copies [device memory](MemoryKind::Device). A context has one,
    /// which is CUDA unless this is called before device memory is first used.
    pub fn set_device(&self, device: Arc<dyn Device>) -> Result<()> {
        self.0.device.set(device)
    }

    /// The back end for device memory.
    pub fn device(&self) -> Result<&Arc<dyn Device>> {
        self.0.device.get()
    }

    pub(crate) fn device_slot(&self) -> &DeviceSlot {
        &self.0.device
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        self.0.uct.config()
    }

    /// The uct context that this one is built on.
    pub fn uct(&self) -> &rucx_uct::Context {
        &self.0.uct
    }

    /// The transports and devices that this machine has and the settings allow.
    pub fn resources(&self) -> Vec<Resource> {
        let all = self.0.uct.domains().into_iter().flat_map(|domain| domain.resources());
        all.filter(|resource| self.allows(resource).is_ok()).collect()
    }

    /// Allocates zeroed memory and opens it to the peers that are given its key.
    ///
    /// With [`Access::ALL`], a peer on this host maps it: its puts, gets and atomics need nothing
    /// from this process, and a large message from it to a process of the same user is copied once.
    /// An allocation holds one descriptor.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        Ok(self.expose(self.0.uct.allocate(len)?, access)?)
    }

    /// Opens a buffer, such as a `Vec<u8>` or [another vector](Buffer::from_vec), to the peers that
    /// are given its key. [`Region::revoke`] hands it back, and so does a failure.
    pub fn expose(
        &self,
        buffer: impl Into<Buffer>,
        access: Access,
    ) -> Result<Region, Failed<Buffer>> {
        let region = self.0.uct.expose(buffer, access)?;
        match self.attach(&region) {
            Ok(()) => Ok(region),
            Err(error) => {
                Err(Failed::new(error, region.revoke().expect("nothing has used the region")))
            }
        }
    }

    /// Opens foreign memory to the peers that are given its key.
    ///
    /// # Safety
    ///
    /// The range must be memory of that kind, and writable unless it is only ever read. It must
    /// stay so, with no Rust reference to it, until the region and all its slices are gone.
    pub unsafe fn expose_raw(
        &self,
        start: *mut u8,
        len: usize,
        kind: MemoryKind,
        access: Access,
    ) -> Result<Region> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.expose_raw_with(start, len, kind, access, KeyKind::Unique) }
    }

    /// As [`expose_raw`](Self::expose_raw), with a key of the given kind.
    ///
    /// # Safety
    ///
    /// As for `expose_raw`.
    pub unsafe fn expose_raw_with(
        &self,
        start: *mut u8,
        len: usize,
        kind: MemoryKind,
        access: Access,
        key: KeyKind,
    ) -> Result<Region> {
        // SAFETY: the caller's promise is the same.
        let region = unsafe { self.0.uct.expose_raw_with(start, len, kind, access, key) }?;
        self.prepare(region.span())?;
        self.attach(&region).map(|()| region)
    }

    /// Registers a region with each adapter. One that refuses is an error only if peers have no
    /// other way here; otherwise their accesses through that adapter are emulated.
    fn attach(&self, region: &Region) -> Result<()> {
        let in_use = |domain: &MemoryDomain| {
            domain.resources().iter().any(|resource| self.allows(resource).is_ok())
        };
        let (adapters, others): (Vec<_>, Vec<_>) =
            (self.0.uct.domains().into_iter().filter(in_use))
                .partition(|domain| domain.attributes().flags.contains(DomainFlags::NEED_MEMH));
        for adapter in adapters {
            match self.attach_to(&adapter, region) {
                Ok(()) => {}
                Err(error) if others.is_empty() && region.span().kind() == MemoryKind::Host => {
                    return Err(error);
                }
                Err(error) => {
                    let adapter = adapter.name();
                    rucx_ucs::log!(info, adapter, %error, "access to a region will be emulated");
                }
            }
        }
        Ok(())
    }

    /// Makes memory of any kind fit for peers and adapters to use.
    pub(crate) fn prepare(&self, memory: Span<'_>) -> Result<()> {
        if memory.kind() == MemoryKind::Host { Ok(()) } else { prepare(&**self.device()?, memory) }
    }

    /// Registers a region with one adapter: device memory by dma-buf, or else by its address, which
    /// needs a module such as `nvidia-peermem`.
    pub(crate) fn attach_to(&self, adapter: &MemoryDomain, region: &Region) -> Result<()> {
        if region.span().kind() != MemoryKind::Host
            && let Some(dma_buf) = self.device()?.dma_buf(region.span())?
            && adapter.attach_dma_buf(region, &dma_buf).is_ok()
        {
            return Ok(());
        }
        adapter.attach(region)
    }

    /// Whether the settings allow a resource; if not, which one rules it out.
    pub(crate) fn allows(&self, resource: &Resource) -> Result<()> {
        self.allows_transport(resource.transport)?;
        let is_allowed = ["memory", EVERY_DEVICE].contains(&&*resource.device)
            || self.config().allows_device(&resource.device);
        if is_allowed { Ok(()) } else { Err(left_out_by("NET_DEVICES")) }
    }

    pub(crate) fn allows_transport(&self, name: &str) -> Result<()> {
        if self.config().allows_transport(name) { Ok(()) } else { Err(left_out_by("TLS")) }
    }

    pub(crate) fn lock_device_atomics(&self) -> MutexGuard<'_, ()> {
        self.0.device_atomics.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl From<rucx_uct::Context> for Context {
    fn from(uct: rucx_uct::Context) -> Self {
        Self(Arc::new(Inner { uct, device: DeviceSlot::default(), device_atomics: Mutex::new(()) }))
    }
}
