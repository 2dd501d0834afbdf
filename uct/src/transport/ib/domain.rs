//! The memory domain of one RDMA device: its registrations, and a transport on each active port.

use std::sync::Arc;

use rucx_ucs::wire::random;
use rucx_ucs::{Config, Error, Result, Status};

use super::device::{Atomics, Device};
use super::error::locked_memory_limit;
use super::events::{Inbox, Monitor};
use super::memory::{MemoryRegion, Permissions};
use super::port::{Port, PortSettings};
use super::probe::PathCache;
use super::queues::Queues;
use super::window::MemoryWindow;
use crate::link::Medium;
use crate::memory::Pin;
use crate::services::Services;
use crate::sync::lock;
use crate::transport::{Domain, Opened, Setup};
use crate::{
    Access, DmaBuf, DomainAttributes, DomainFlags, InterfaceAttributes, Region, RemoteKey,
    Resource, Signaller, Span,
};

/// Below this limit on locked memory, an interface's first queues and buffers may not fit.
const LOW_MEMLOCK_LIMIT: u64 = 4 << 20;

/// A transport's name, what opens it on a port, and what gives its attributes there.
pub(crate) type Opener = (
    &'static str,
    fn(&IbDomain, &Port, Setup<'_>) -> Result<Opened>,
    fn(&Device, &Port, &Config) -> InterfaceAttributes,
);

pub(crate) struct IbDomain {
    /// Random. Keys and spans name the domain by it.
    pub(crate) id: u64,
    pub(crate) device: Arc<Device>,
    pub(crate) paths: Arc<PathCache>,
    has_windows: bool,
    monitor: Monitor,
    transports: &'static [Opener],
}

/// A domain for each device that opens. Without an active port on any, the error says why.
pub(crate) fn discover(
    services: &Services,
    transports: &'static [Opener],
) -> Result<Vec<Arc<dyn Domain>>> {
    let (mut domains, mut problems, mut usable) = (Vec::new(), Vec::new(), false);
    for (name, device) in Device::open_all(&services.config)? {
        match device.and_then(|device| IbDomain::new(device, services, transports)) {
            Ok(domain) => {
                for port in domain.ports() {
                    usable |= port.map_err(|error| problems.push(error.to_string())).is_ok();
                }
                domains.push(Arc::new(domain) as Arc<dyn Domain>);
            }
            Err(error) => {
                problems.push(error.to_string());
                lock(&services.unusable_devices).push((name, error));
            }
        }
    }
    problems.iter().for_each(|problem| rucx_ucs::log!(info, "{problem}"));
    if usable { Ok(domains) } else { Err(Error::new(Status::NoDevice, problems.join("; "))) }
}

impl IbDomain {
    fn new(
        device: Arc<Device>,
        services: &Services,
        transports: &'static [Opener],
    ) -> Result<Self> {
        let monitor = Monitor::start(&device, &services.async_context)?;
        Ok(Self {
            id: u64::from_ne_bytes(random()?),
            has_windows: MemoryWindow::is_supported(&device),
            device,
            paths: Arc::default(),
            monitor,
            transports,
        })
    }

    /// Collects the device's events for an interface, and wakes its worker for each.
    pub(crate) fn subscribe(&self, queues: &Queues, port: u8, worker: Signaller) -> Arc<Inbox> {
        self.monitor.subscribe(queues, port, worker)
    }

    fn ports(&self) -> impl Iterator<Item = Result<Port>> {
        (1..=self.device.limits().phys_port_cnt)
            .map(|port| Port::query(&self.device, port, PortSettings::default()))
    }

    /// The port and the transport that an interface is to be opened on.
    fn find(&self, setup: &Setup<'_>) -> Result<(Port, Opener)> {
        let number = setup.resource.device.rsplit(':').next().and_then(|port| port.parse().ok());
        let settings = PortSettings::from(&setup.services.config);
        let port = Port::query(&self.device, number.ok_or(Status::NoDevice)?, settings)?;
        let wanted = self.transports.iter().find(|(name, ..)| *name == setup.resource.transport);
        Ok((port, *wanted.ok_or(Status::NoDevice)?))
    }

    /// The permissions for this process's own use of writable memory.
    fn own_permissions(&self) -> Permissions {
        if self.has_windows { Permissions::BIND_WINDOWS } else { Permissions::LOCAL_WRITE }
    }

    fn pin_of(&self, region: MemoryRegion) -> Pin {
        let (local_key, remote_key) = (region.local_key(), region.remote_key());
        Pin { domain: self.id, local_key, remote_key, registration: Box::new(region) }
    }

    #[allow(unsafe_code)]
    fn register(&self, region: &Region, dma_buf: Option<&DmaBuf>) -> Result<MemoryRegion> {
        let atomics = self.device.atomics() != Atomics::None;
        let mut for_peers = Permissions::empty();
        for (right, permission) in [
            (Access::READ, Permissions::REMOTE_READ),
            (Access::WRITE, Permissions::REMOTE_WRITE),
            (
                Access::ATOMIC,
                if atomics { Permissions::REMOTE_ATOMIC } else { Permissions::empty() },
            ),
        ] {
            if region.access().contains(right) {
                for_peers |= permission;
            }
        }
        // SAFETY: the pin that will hold the registration is dropped before the region's memory,
        // and peers get only the rights that the region grants.
        let register = |permissions| unsafe {
            let (device, start, len) = (&self.device, region.as_ptr(), region.len());
            match dma_buf {
                Some(it) => MemoryRegion::register_dma_buf(device, it, start, len, permissions),
                None => MemoryRegion::register(device, start, len, permissions),
            }
        };
        if dma_buf.is_some() {
            // The kernel binds no window to a dma-buf, and refuses the permission.
            return register(for_peers | Permissions::LOCAL_WRITE);
        }
        register(for_peers | self.own_permissions()).or_else(|error| {
            // Foreign memory may be mapped read-only.
            if for_peers.contains(Permissions::LOCAL_WRITE) {
                Err(error)
            } else {
                register(for_peers).or(Err(error))
            }
        })
    }
}

impl Domain for IbDomain {
    fn name(&self) -> &str {
        self.device.name()
    }

    fn attributes(&self) -> DomainAttributes {
        let flags =
            DomainFlags::ALLOC | DomainFlags::REG | DomainFlags::NEED_MEMH | DomainFlags::NEED_RKEY;
        let mut attributes = DomainAttributes::of_host("ib", flags);
        let largest = usize::try_from(self.device.limits().max_mr_size).unwrap_or(usize::MAX);
        attributes.max_registration = attributes.max_registration.min(largest);
        attributes.packed_key_len += RemoteKey::ADAPTER_LEN;
        attributes.max_pinned = locked_memory_limit();
        let folder = format!("/sys/class/infiniband/{}/device", self.name());
        attributes.device_path = std::fs::canonicalize(&folder).ok();
        let list = format!("{folder}/local_cpulist");
        if let Some(cpus) =
            std::fs::read_to_string(list).ok().and_then(|list| parse_cpu_list(&list))
        {
            attributes.local_cpus = cpus;
        }
        attributes
    }

    fn resources(&self) -> Vec<Resource> {
        let on = |port: Port| {
            self.transports
                .iter()
                .filter(|opener| opener.0 == "ud" || !self.device.is_efa())
                .map(move |(transport, ..)| Resource { transport, device: port.name.clone() })
        };
        self.ports().flatten().flat_map(on).collect()
    }

    fn pin(&self, region: &Region, dma_buf: Option<&DmaBuf>) -> Result<Option<Pin>> {
        if self.has_pinned(region.span()) {
            return Ok(None);
        }
        // Verbs refuse an empty range, and an empty access needs no key. Nor do EFA's datagrams.
        if region.is_empty() || self.device.is_efa() {
            let registration = Box::new(());
            return Ok(Some(Pin { domain: self.id, local_key: 0, remote_key: 0, registration }));
        }
        Ok(Some(self.pin_of(self.register(region, dma_buf)?)))
    }

    fn has_pinned(&self, memory: Span<'_>) -> bool {
        memory.pin(self.id).is_some()
    }

    #[allow(unsafe_code)]
    unsafe fn pin_locally(&self, memory: Span<'_>) -> Result<Option<Pin>> {
        if self.has_pinned(memory) {
            return Ok(None);
        }
        let (start, permissions) = (memory.as_ptr().cast_mut(), self.own_permissions());
        // SAFETY: peers get no right, and the caller uses the keys only while the pages are the same.
        // Pages that are unmapped meanwhile just stay pinned.
        let region =
            unsafe { MemoryRegion::register(&self.device, start, memory.len(), permissions) }?;
        Ok(Some(self.pin_of(region)))
    }

    fn open(&self, setup: Setup<'_>) -> Result<Opened> {
        let (resource, (port, (_, open, _))) = (setup.resource, self.find(&setup)?);
        let mut opened = open(self, &port, setup).map_err(|error| error.context(resource))?;
        opened.attributes.subnet = port.address.subnet();
        Ok(opened)
    }

    fn describe(&self, setup: Setup<'_>) -> Result<Option<(InterfaceAttributes, Medium)>> {
        let (port, (_, _, attributes)) = self.find(&setup)?;
        let mut attributes = attributes(&self.device, &port, &setup.services.config);
        attributes.subnet = port.address.subnet();
        // With a low limit, try opening now, so that an interface that could never connect fails at
        // once.
        if locked_memory_limit().is_some_and(|limit| limit < LOW_MEMLOCK_LIMIT) {
            self.open(setup)?;
        }
        Ok(Some((attributes, Medium::Tcp { device: None, data_socket: false })))
    }
}

/// Reads the kernel's notation for a set of CPUs, such as `0-3,8`.
fn parse_cpu_list(list: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_have_ranges_and_single_numbers() {
        assert_eq!(parse_cpu_list("0-2,8\n"), Some(vec![0, 1, 2, 8]));
        assert_eq!(parse_cpu_list("\n"), None);
    }
}
