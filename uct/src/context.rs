//! What the workers of a process share: settings, the async context, domains and regions.
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock, Weak};

use rucx_ucs::config::canonical_transport;
use rucx_ucs::fork::LeakOnFork;
use rucx_ucs::{AsyncContext, AsyncMode, Config, Error, Result, Status, log};

use crate::link::network_devices;
use crate::link::responder::AnyContext;
use crate::memory::{Cache, PageWatch};
use crate::services::Services;
use crate::transport::COMPONENTS;
use crate::{
    Access, Buffer, Failed, KeyKind, MemoryDomain, MemoryKind, Region, RegionId, RegionSlice,
    RemoteKey, Resource, RevocationObserver, Span, SpanMut, Target,
};

/// The root of everything in uct. Clones are cheap, and any thread may use them.
#[derive(Clone, Debug)]
pub struct Context(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    services: Services,
    /// What each of `COMPONENTS` found, looked up on first use.
    domains: Vec<OnceLock<Result<Vec<MemoryDomain>>>>,
    /// Whether `progress` does the async context's work.
    is_polled: bool,
    /// Opened on first use, if it can be.
    cache: LeakOnFork<OnceLock<Option<Cache>>>,
}

impl Context {
    /// A context with the environment's settings and an async thread of its own.
    pub fn from_env() -> Result<Self> {
        Self::new(Config::from_env()?)
    }

    /// A context with these settings and an async thread of its own.
    pub fn new(config: Config) -> Result<Self> {
        Ok(Self::with_async_context(config, AsyncContext::new(AsyncMode::Thread)?))
    }

    /// A context on the given async context. In poll mode, `progress` does that context's work,
    /// so peers connect only while some worker calls it.
    pub fn with_async_context(config: Config, events: AsyncContext) -> Self {
        let domains = COMPONENTS.iter().map(|_| OnceLock::new()).collect();
        let is_polled = events.mode() == AsyncMode::Poll;
        let services = Services {
            config,
            async_context: events,
            regions: Arc::default(),
            unusable_devices: Default::default(),
        };
        let cache = LeakOnFork::new(OnceLock::new());
        let context = Self(Arc::new(Inner { services, domains, is_polled, cache }));
        for name in context.absent_devices() {
            log!(warn, "NET_DEVICES names {name:?}, but no such device is up; see `rucx info -d`");
        }
        context
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        &self.0.services.config
    }

    /// The async context.
    pub fn async_context(&self) -> &AsyncContext {
        &self.0.services.async_context
    }

    /// Every memory domain of this machine, whatever the settings allow.
    pub fn domains(&self) -> Vec<MemoryDomain> {
        (0..COMPONENTS.len())
            .filter_map(|index| self.component(index).as_ref().ok())
            .flatten()
            .cloned()
            .collect()
    }

    /// The memory domain with this name.
    pub fn domain(&self, name: &str) -> Result<MemoryDomain> {
        let domains = self.domains();
        domains.iter().find(|domain| domain.name() == name).cloned().ok_or_else(|| {
            let names: Vec<_> = domains.iter().map(MemoryDomain::name).collect();
            Error::new(
                Status::NoDevice,
                format!("there is no memory domain {name:?}; there are: {}", names.join(", ")),
            )
        })
    }

    /// The transports that this machine lacks, each with the reason.
    pub fn missing_transports(&self) -> Vec<(&'static str, Error)> {
        let mut missing = Vec::new();
        for (index, component) in COMPONENTS.iter().enumerate() {
            if let Err(error) = self.component(index) {
                missing.extend(component.transports.iter().map(|&name| (name, error.clone())));
            }
        }
        missing
    }

    /// The devices that no transport can use, each with its name and the reason.
    pub fn unusable_devices(&self) -> Vec<(String, Error)> {
        // Discovery fills the list.
        self.domains();
        crate::sync::lock(&self.0.services.unusable_devices).clone()
    }

    /// The resource with this transport and device, or with no device the transport's first, and
    /// its domain. The error lists those that exist.
    pub fn find_resource(
        &self,
        transport: &str,
        device: Option<&str>,
    ) -> Result<(MemoryDomain, Resource)> {
        let name = canonical_transport(transport).unwrap_or(transport);
        let mut problem = format!("there is no transport {transport:?}");
        if let Some(index) =
            COMPONENTS.iter().position(|component| component.transports.contains(&name))
        {
            let domains = self.component(index).as_ref();
            let wanted = |found: &Resource| {
                found.transport == name && device.is_none_or(|device| device == found.device)
            };
            for domain in domains.into_iter().flatten() {
                if let Some(resource) = domain.resources().into_iter().find(wanted) {
                    return Ok((domain.clone(), resource));
                }
            }
            problem = match (domains, device) {
                (Err(error), _) => format!("{name} is not available: {error}"),
                (_, Some(device)) => format!("{name} has no device {device:?}"),
                (_, None) => format!("{name} has no usable device"),
            };
        }
        let all: Vec<_> = self
            .domains()
            .iter()
            .flat_map(MemoryDomain::resources)
            .map(|found| found.to_string())
            .collect();
        Err(Error::new(Status::NoDevice, format!("{problem}; there are: {}", all.join(", "))))
    }

    /// Allocates zeroed, page-aligned memory that peers on this host can map once it is exposed.
    /// Each allocation holds one descriptor.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        Buffer::allocate(len)
    }

    /// Opens a buffer to the peers that are given its key. A failure hands it back.
    pub fn expose(
        &self,
        buffer: impl Into<Buffer>,
        access: Access,
    ) -> Result<Region, Failed<Buffer>> {
        Region::expose(&self.0.services.regions, buffer.into(), access)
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
        if (start.is_null() && len > 0)
            || len > isize::MAX as usize
            || start.addr().checked_add(len).is_none()
        {
            return Err(Error::new(
                Status::InvalidParam,
                format!("{len} bytes at {start:p} are no range of memory"),
            ));
        }
        // SAFETY: the caller vouches for the range for as long as anything made from it exists.
        Region::foreign(
            &self.0.services.regions,
            unsafe { SpanMut::from_raw_parts(start, len, kind) },
            access,
            key,
        )
    }

    /// `memory` as an operand of zcopy on each of `adapters`. Peers get no access by this.
    ///
    /// An allocation that is already attached to them is used directly. Other memory goes through
    /// the process's registration cache, which takes private anonymous host memory, up to half of
    /// `RLIMIT_MEMLOCK`. The result is `None` while another thread is unmapping, and always where
    /// `userfaultfd` is refused.
    ///
    /// # Safety
    ///
    /// `memory` must stay valid until the result and its slices are gone. They may be written
    /// through only if it is writable and has no Rust reference to it.
    pub unsafe fn register_cached(
        &self,
        memory: Span<'_>,
        adapters: &[&MemoryDomain],
    ) -> Option<RegionSlice> {
        (memory.kind() == MemoryKind::Host && !memory.is_empty()).then_some(())?;
        if let Some((slice, ..)) = self.find_allocation(memory.as_ptr(), memory.len()) {
            return adapters.iter().all(|it| it.is_attached(slice.span())).then_some(slice);
        }
        // SAFETY: it is host memory, and the caller keeps it.
        unsafe { self.cache()?.register(memory, adapters) }
    }

    /// Starts to watch the pages of `memory`. An adapter holds on to the pages that it has
    /// registered, so its registration is of no use once the program has put others there.
    ///
    /// The result is `None` for all but private anonymous host memory, and where the registration
    /// cache is off or `userfaultfd` is refused.
    pub fn watch_pages(&self, memory: Span<'_>) -> Option<PageWatch> {
        (memory.kind() == MemoryKind::Host && !memory.is_empty()).then_some(())?;
        self.cache()?.watch(memory)
    }

    /// Whether a range that this context watches is known to have the same pages still.
    pub fn has_same_pages(&self, watch: &PageWatch) -> bool {
        self.cache().is_some_and(|cache| cache.is_unchanged(watch))
    }

    fn cache(&self) -> Option<&Cache> {
        let open = || {
            let opened = self.config().reg_cache().then(Cache::open)?;
            opened.inspect_err(|error| log!(info, %error, "registrations will not be cached")).ok()
        };
        self.0.cache.get_or_init(open).as_ref()
    }

    /// Checks a peer's access to a region of this context: its id, its rights and its bounds.
    pub fn resolve(&self, id: RegionId, offset: u64, len: usize, rights: Access) -> Result<Target> {
        self.0.services.regions.resolve(id, offset, len, rights)
    }

    /// As [`resolve`](Self::resolve), for all of the region.
    pub fn resolve_whole(&self, id: RegionId, rights: Access) -> Result<Target> {
        self.resolve(id, 0, self.0.services.regions.len_of(id)?, rights)
    }

    /// What one thread uses in place of [`resolve`](Self::resolve), for accesses that are one copy each.
    pub fn accessor(&self) -> crate::Accessor {
        crate::Accessor::new(&self.0.services.regions)
    }

    /// Tells `observer` of each region that is revoked, for as long as it lives.
    pub fn observe_revocations(&self, observer: Weak<dyn RevocationObserver>) {
        self.0.services.regions.observe(observer);
    }

    /// If this range lies in a mappable region: the range, the region's key, and the range's offset.
    pub fn find_allocation(
        &self,
        start: *const u8,
        len: usize,
    ) -> Option<(RegionSlice, RemoteKey, usize)> {
        self.0.services.regions.find_allocation(start.addr(), len)
    }

    /// A context whose only domain replaces that of `transport`. Nothing polls its async context.
    #[cfg(feature = "simulation")]
    pub(crate) fn simulated(
        config: Config,
        transport: &str,
        domain: impl FnOnce(&Services) -> Arc<dyn crate::transport::Domain>,
    ) -> Result<Self> {
        let async_context = AsyncContext::new(AsyncMode::Poll)?;
        let services = Services {
            config,
            async_context,
            regions: Arc::default(),
            unusable_devices: Default::default(),
        };
        let domain = MemoryDomain(domain(&services));
        let found = |has_it: bool| Ok(Vec::from_iter(has_it.then(|| domain.clone()))).into();
        let domains =
            COMPONENTS.iter().map(|it| found(it.transports.contains(&transport))).collect();
        let cache = LeakOnFork::new(OnceLock::new());
        Ok(Self(Arc::new(Inner { services, domains, is_polled: false, cache })))
    }

    pub(crate) fn is_polled(&self) -> bool {
        self.0.is_polled
    }

    /// A weak reference for links, which lie below this module and so cannot name its type.
    pub(crate) fn downgrade_erased(&self) -> Weak<AnyContext> {
        Arc::<Inner>::downgrade(&self.0)
    }

    /// The context behind an upgraded [`downgrade_erased`](Self::downgrade_erased).
    pub(crate) fn from_erased(context: &Arc<AnyContext>) -> Self {
        Self(Arc::clone(context).downcast().expect("links get no other context"))
    }

    pub(crate) fn services(&self) -> &Services {
        &self.0.services
    }

    /// The devices that `NET_DEVICES` names and this host lacks. Adapters are opened only if a name
    /// matches no IP device.
    fn absent_devices(&self) -> impl Iterator<Item = &String> {
        self.config().net_devices().requested().iter().filter(|name| {
            let is_it = |device: &str| {
                let adapter = device.split_once(':').map_or(device, |(adapter, _port)| adapter);
                name.eq_ignore_ascii_case(device) || name.eq_ignore_ascii_case(adapter)
            };
            !network_devices().unwrap_or_default().iter().any(|it| is_it(&it.name))
                && !self.domains().iter().flat_map(|it| it.resources()).any(|it| is_it(&it.device))
        })
    }

    fn component(&self, index: usize) -> &Result<Vec<MemoryDomain>> {
        let discover = || {
            Ok((COMPONENTS[index].discover)(self.services())?
                .into_iter()
                .map(MemoryDomain)
                .collect())
        };
        self.0.domains[index].get_or_init(discover)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_device_is_noticed() {
        let config = Config::default().with("NET_DEVICES", "LO, eht0").unwrap();
        assert!(Context::new(config).unwrap().absent_devices().eq(["eht0"]));
    }
}
