//! The worker's interfaces, what each is good for, and which of them reach a peer.
//!
//! Every choice here follows from capabilities and costs, and none from a transport's name.

use std::ops::Index;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{
    Capabilities, Core as Uct, DomainAttributes, DomainFlags, EndpointId as LaneId,
    InterfaceAttributes, InterfaceId, InterfaceOptions, MemoryDomain, Resource, Span,
};
use rustc_hash::FxHashMap;

use super::rails::{self, Rail};
use crate::address::{Address, Entry};
use crate::context::{Context, EVERY_DEVICE};
use crate::endpoint::route::Route;
use crate::rma::state::Method;

/// Longer messages go by rendezvous, so that they are never copied a third time.
const MAX_EAGER: usize = 256 << 10;
/// From here on, reading the sender's memory beats two copies through the transport.
const MAPPED_DIRECT_FROM: usize = 32 << 10;
/// From here on, an adapter moves memory that is registered faster than the CPU copies it.
pub(crate) const REGION_ZCOPY_FROM: usize = 16 << 10;
/// Through a ring, fragments of this size keep both cores copying out of their caches. With a
/// whole number of pages, a message of 256 KiB takes a third longer between far cores of Zen 5.
const RING_FRAGMENT: usize = 33 << 10;
/// From this length on, a transfer gains more from fewer fragments than it loses while the first
/// is written.
const LONG_TRANSFER: usize = 256 << 10;
/// A ring's longest message, less the prefixes, then sets the size.
const LONG_RING_FRAGMENT: usize = 65 << 10;
/// A stream costs a system call for each fragment.
const STREAM_FRAGMENT: usize = 256 << 10;
/// The most data in one fragment of a long access: two of the kernel's largest TCP segments, with
/// room for headers. A write that just overflows a segment costs nearly a whole one more.
const ACCESS_FRAGMENT: usize = 126 << 10;
/// What a fragment may carry besides its data.
const PREFIX_ROOM: usize = 64;
/// A rail's queues and buffers pin a quarter of this at first. The rest is left for registrations.
const LOCK_LIMIT_PER_RAIL: u64 = 16 << 20;

pub(crate) struct Transport {
    pub(crate) id: InterfaceId,
    pub(crate) resource: Resource,
    pub(crate) domain: MemoryDomain,
    pub(crate) attributes: InterfaceAttributes,
    /// The most data in one copied fragment.
    pub(crate) fragment: usize,
    /// The same in a long transfer.
    long_fragment: usize,
    pub(crate) rendezvous_from: usize,
    /// The receiver does not read shorter messages from the sender's memory.
    pub(crate) direct_from: usize,
    /// Whether it has puts and gets that need nothing from the target.
    pub(crate) has_rma: bool,
    pub(crate) has_adapter: bool,
    /// Whether it is close to a CPU that the worker's thread could run on when it made the worker.
    is_near: bool,
    device_path: Option<PathBuf>,
    rail: Rail,
}

impl Transport {
    fn open(uct: &mut Uct, context: &Context, resource: Resource) -> Result<Self> {
        let id = uct.open_interface(InterfaceOptions::from(&resource).on_demand())?;
        let (attributes, domain) = (uct.attributes(id)?.clone(), uct.domain(id)?.clone());
        let has = |wanted| attributes.capabilities.contains(wanted);
        let has_rma = has(Capabilities::PUT_BCOPY | Capabilities::GET_BCOPY)
            && !has(Capabilities::RMA_NEEDS_PROGRESS);
        let DomainAttributes { flags, device_path, .. } = domain.attributes();
        let has_adapter = flags.contains(DomainFlags::NEED_MEMH);
        let [fragment, long_fragment] = [RING_FRAGMENT, LONG_RING_FRAGMENT].map(|of_ring| {
            let wanted = if has(Capabilities::AM_STREAMED) { STREAM_FRAGMENT } else { of_ring };
            wanted.min(attributes.am.max_bcopy.saturating_sub(PREFIX_ROOM) & !63)
        });

        let chosen = context.config().rndv_thresh().bytes(!has(Capabilities::INTER_NODE));
        // A sender assumes that the receiver's budget is like its own.
        let affordable = (context.config().unexpected_limit() / 16).max(4096);
        let rendezvous_from = chosen.unwrap_or(MAX_EAGER + 1).min(affordable);
        let direct_from = match (has_rma, has_adapter) {
            (false, _) => usize::MAX,
            (true, true) => REGION_ZCOPY_FROM,
            (true, false) => MAPPED_DIRECT_FROM,
        };
        let direct_from = direct_from.max(chosen.map_or(0, |_| rendezvous_from));
        Ok(Self {
            id,
            resource,
            domain,
            attributes,
            fragment,
            long_fragment,
            rendezvous_from,
            direct_from,
            has_rma,
            has_adapter,
            is_near: true,
            device_path,
            rail: Rail::default(),
        })
    }

    #[inline]
    pub(crate) fn has(&self, wanted: Capabilities) -> bool {
        self.attributes.capabilities.contains(wanted)
    }

    /// The most data in one copied fragment of a transfer of `len` bytes.
    #[inline]
    pub(crate) fn fragment_of(&self, len: usize) -> usize {
        if len < LONG_TRANSFER { self.fragment } else { self.long_fragment }
    }

    /// The same for an emulated put, or for the answer to a get.
    #[inline]
    pub(crate) fn access_fragment_of(&self, len: usize) -> usize {
        self.fragment_of(len).min(ACCESS_FRAGMENT)
    }

    /// The route of an endpoint whose main connection is `lane`, on this transport at `index`.
    pub(crate) fn route(&self, index: usize, lane: LaneId) -> Route {
        Route {
            lane,
            transport: index,
            whole_below: (self.fragment + 1).min(self.rendezvous_from).min(self.direct_from),
            inline_below: 0,
            fragment: self.fragment.min(ACCESS_FRAGMENT) as u32,
            best_method: match (self.has_rma, self.has(Capabilities::RMA_NEEDS_MAPPING)) {
                (true, true) => Method::Mapped,
                (true, false) => Method::Native,
                (false, _) => Method::Emulated,
            },
        }
    }

    /// Starts to load a fragment of many pieces into the cache, if the kernel is to copy it. That copy
    /// would wait for one piece after the other.
    pub(crate) fn fetch_ahead(&self, fragment: &[Span<'_>]) {
        if fragment.len() > Span::PREFETCH_AHEAD && self.has(Capabilities::AM_STREAMED) {
            fragment.iter().for_each(Span::prefetch);
        }
    }

    /// Greater is nearer to a buffer: on the GPU with this folder in sysfs, or else the thread's own.
    pub(crate) fn closeness(&self, gpu: Option<&Path>) -> (usize, bool) {
        let both = gpu.zip(self.device_path.as_deref());
        (both.map_or(0, |(gpu, adapter)| rails::shared_bridges(gpu, adapter)), self.is_near)
    }

    /// The time that a medium-sized message takes, in nanoseconds.
    fn cost(&self) -> f64 {
        let InterfaceAttributes { latency_ns, overhead_ns, bandwidth, priority, .. } =
            self.attributes;
        latency_ns + overhead_ns + 4096e9 / bandwidth.max(1.0) - f64::from(priority) * 1e-3
    }
}

/// A local interface, and a peer's interface that it can reach.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub(crate) transport: usize,
    pub(crate) address: rucx_uct::Address,
}

pub(crate) struct Transports {
    /// The cheapest comes first.
    open: Vec<Transport>,
    unavailable: Vec<(String, Error)>,
    /// The transports whose failed dials have been warned of, each with the status.
    warned: Vec<(&'static str, Status)>,
    /// The folders in sysfs of the GPUs that have been asked about, by ordinal.
    gpu_paths: FxHashMap<u16, Option<Arc<Path>>>,
}

impl Transports {
    pub(crate) fn open(uct: &mut Uct, context: &Context) -> Result<Self> {
        let (mut open, mut unavailable) = (Vec::new(), Vec::new());
        let covering = |domain: &MemoryDomain| {
            let all = domain.resources();
            all.iter()
                .find(|resource| resource.device == EVERY_DEVICE)
                .cloned()
                .map_or(all, |one| vec![one])
        };
        for resource in context.uct().domains().iter().flat_map(covering) {
            let name = resource.to_string();
            match context.allows(&resource).and_then(|()| Transport::open(uct, context, resource)) {
                Ok(transport) => open.push(transport),
                Err(error) => unavailable.push((name, error)),
            }
        }
        let failed = unavailable.iter().filter(|(_, why)| why.status() != Status::NoDevice);
        let failed = Vec::from_iter(failed.cloned());
        let missing = context.uct().missing_transports().into_iter();
        let missing = missing.map(|(name, error)| {
            (name.to_owned(), context.allows_transport(name).err().unwrap_or(error))
        });
        unavailable.extend(missing);
        let has_met_limit = unavailable.iter().any(|(_, why)| why.status() == Status::ExceedsLimit);
        let reaches_others = open.iter().any(|it| it.has(Capabilities::CONNECT_TO_ENDPOINT));
        // Peers could not tell why a worker has only `self`, so making it fails here, with the causes.
        if open.is_empty() || has_met_limit && !reaches_others {
            let status = if has_met_limit { Status::ExceedsLimit } else { Status::Unreachable };
            return Err(explain(status, "no transport can be used", &unavailable));
        }
        open.sort_by(|a, b| a.cost().total_cmp(&b.cost()));
        if !failed.is_empty() {
            static WARNED: Once = Once::new();
            let warning = explain(Status::NoDevice, "some transports could not be opened", &failed);
            WARNED.call_once(|| rucx_ucs::log!(warn, "{}; the others take over", warning.cause()));
        }
        let mut transports =
            Self { open, unavailable, warned: Vec::new(), gpu_paths: FxHashMap::default() };
        transports.rank_adapters(uct.id());
        Ok(transports)
    }

    /// Logs that a peer is on the transport `used` because the dial on `failed` was not successful,
    /// if `used` is a slower kind or another adapter. All peers with the same trouble share one warning.
    pub(crate) fn warn_of_fallback(&mut self, failed: usize, error: &Error, used: usize) {
        let (better, slower) = (&self.open[failed].resource, &self.open[used].resource);
        let key = (better.transport, error.status());
        let is_fallback = failed < used || self.open[failed].has_adapter;
        if is_fallback && !self.warned.contains(&key) {
            self.warned.push(key);
            rucx_ucs::log!(warn, "a peer is reached over {slower}, since {better} failed: {error}");
        }
    }

    /// Logs that a stripe on `failed` could not be connected: for an adapter, as a warning, once.
    pub(crate) fn warn_of_lost_rail(&mut self, failed: usize, error: &Error) {
        let Transport { resource, has_adapter, .. } = &self.open[failed];
        let key = (resource.transport, error.status());
        if *has_adapter && !self.warned.contains(&key) {
            self.warned.push(key);
            rucx_ucs::log!(warn, "{resource} is not used for large transfers to a peer: {error}");
        } else {
            rucx_ucs::log!(debug, %error, "cannot stripe");
        }
    }

    pub(crate) fn address(&self, uct: &Uct) -> Result<Address> {
        let entry = |transport: &Transport| {
            Ok(Entry {
                address: uct.address(transport.id)?.clone(),
                inter_node: transport.has(Capabilities::INTER_NODE),
                rail: transport.rail,
            })
        };
        Ok(Address::new(uct.id(), self.open.iter().map(entry).collect::<Result<Vec<_>>>()?))
    }

    pub(crate) fn unavailable(&self) -> &[(String, Error)] {
        &self.unavailable
    }

    /// Whether `peer` has one of these transports that lead to other hosts.
    pub(crate) fn shares_a_network(&self, peer: &Address) -> bool {
        let mut networks =
            self.open.iter().filter(|transport| transport.has(Capabilities::INTER_NODE));
        networks.any(|transport| peer.on(transport.resource.transport).next().is_some())
    }

    /// Adds to a listener's refusal what it cannot know: why transports failed to open here.
    pub(crate) fn add_failures(&self, error: Error) -> Error {
        let has_failed = |(_, why): &&(String, Error)| why.status() != Status::NoDevice;
        let mut failures = self.unavailable.iter().filter(has_failed).peekable();
        if error.status() != Status::Rejected || failures.peek().is_none() {
            return error;
        }
        explain(error.status(), &format!("{error}; this side lacks transports"), failures)
    }

    pub(crate) fn gpu_path(&mut self, context: &Context, ordinal: u16) -> Option<Arc<Path>> {
        let look_up = || Some(context.device().ok()?.device_path(ordinal)?.into());
        self.gpu_paths.entry(ordinal).or_insert_with(look_up).clone()
    }

    pub(crate) fn position(&self, interface: InterfaceId) -> Option<usize> {
        self.open.iter().position(|transport| transport.id == interface)
    }

    /// The candidate connections to `peer`, best first, and why each other transport has none. A
    /// transport that returns a message to the endpoint that sent it serves only if `allows_echo`.
    pub(crate) fn candidates(
        &self,
        uct: &Uct,
        peer: &Address,
        allows_echo: bool,
    ) -> (Vec<Candidate>, Vec<(String, Error)>) {
        let (mut found, mut ruled_out) = (Vec::new(), Vec::new());
        for (first, transport) in self.open.iter().enumerate() {
            let (local, own_rails) = self.like(first);
            if local[0] != first {
                continue;
            }
            let unreachable = |cause| Error::new(Status::Unreachable, cause);
            let (mut addresses, mut peer_rails) = interfaces_of(peer, transport);
            let mut problem = unreachable("the peer does not have it");
            if !allows_echo && !transport.has(Capabilities::CONNECT_TO_ENDPOINT) {
                problem = unreachable("it reaches only the endpoint that sends");
                (addresses, peer_rails) = Default::default();
            }
            let (before, leads) = (found.len(), uct.id() <= peer.worker_id());
            for (ours, theirs) in rails::ranked_pairs(&own_rails, &peer_rails, leads) {
                let (transport, address) = (local[ours], addresses[theirs]);
                match uct.check_reachable(self.open[transport].id, address) {
                    Ok(()) => found.push(Candidate { transport, address: address.clone() }),
                    Err(error) => problem = error,
                }
            }
            if found.len() == before {
                let name = |&index: &usize| self.open[index].resource.to_string();
                ruled_out.extend(local.iter().map(|index| (name(index), problem.clone())));
            }
        }
        (found, ruled_out)
    }

    /// Every independent path to `peer` on the transport of `main`: device to device, and path by path.
    /// A pair of adapters is one path, whichever route its control connection takes, and `main` is
    /// one already.
    pub(crate) fn stripes(
        &self,
        uct: &Uct,
        Route { lane, transport: main, .. }: Route,
        peer: &Address,
    ) -> Vec<(Candidate, Option<usize>)> {
        let ((local, own_rails), mut stripes) = (self.like(main), Vec::new());
        let (addresses, peer_rails) = interfaces_of(peer, &self.open[main]);
        let taken = (local.iter().position(|&index| index == main))
            .zip(addresses.iter().position(|address| uct.leads_to(lane, address)))
            .filter(|_| self.open[main].has_adapter);
        for (ours, theirs) in rails::disjoint_pairs(&own_rails, &peer_rails, taken) {
            let (transport, address) = (&self.open[local[ours]], addresses[theirs]);
            let candidate = Candidate { transport: local[ours], address: address.clone() };
            match uct.paths(transport.id, address) {
                Ok(_) if transport.has_adapter => stripes.push((candidate, None)),
                Ok(paths) => stripes.extend((0..paths).map(|path| (candidate.clone(), Some(path)))),
                Err(_) => {}
            }
        }
        if let Some(limit) = self.open[main].domain.attributes().max_pinned {
            stripes.truncate((limit / LOCK_LIMIT_PER_RAIL).saturating_sub(1) as usize);
        }
        stripes
    }

    /// The interfaces of the same transport as this one, and their rails.
    fn like(&self, index: usize) -> (Vec<usize>, Vec<Rail>) {
        let name = self.open[index].resource.transport;
        let all = self.open.iter().enumerate().filter(|(_, it)| it.resource.transport == name);
        all.map(|(index, transport)| (index, transport.rail)).unzip()
    }

    /// Decides which adapters this worker prefers, by the CPUs that its thread may run on.
    fn rank_adapters(&mut self, worker_id: u64) {
        // The workers of a process take turns. Where they start is random, which spreads processes.
        static NEXT_TURN: OnceLock<AtomicUsize> = OnceLock::new();
        let next_turn = NEXT_TURN.get_or_init(|| usize::from(worker_id as u16).into());
        let turn = next_turn.fetch_add(1, Relaxed);
        let cpus = rucx_ucs::cpus::allowed().unwrap_or_default();
        for transport in &mut self.open {
            let near = transport.has_adapter.then(|| transport.domain.attributes().local_cpus);
            transport.is_near = near.is_none_or(|near| near.iter().any(|cpu| cpus.contains(cpu)));
        }
        for first in 0..self.open.len() {
            let (local, _) = self.like(first);
            if local[0] != first || !self.open[first].has_adapter {
                continue;
            }
            let devices = local.iter().map(|&it| (self.open[it].cost(), self.open[it].is_near));
            let preferences = rails::preferences(&Vec::from_iter(devices), turn);
            let fastest = self.open[first].attributes.bandwidth;
            for (index, preference) in local.into_iter().zip(preferences) {
                let InterfaceAttributes { bandwidth, subnet, .. } = self.open[index].attributes;
                let is_slow = bandwidth < 0.75 * fastest;
                self.open[index].rail = Rail { preference, is_slow, subnet };
            }
        }
    }
}

/// The peer's interfaces of the same transport as ours, and their rails.
fn interfaces_of<'a>(
    peer: &'a Address,
    ours: &Transport,
) -> (Vec<&'a rucx_uct::Address>, Vec<Rail>) {
    peer.on(ours.resource.transport).map(|entry| (&entry.address, entry.rail)).unzip()
}

impl Index<usize> for Transports {
    type Output = Transport;

    #[inline(always)]
    fn index(&self, index: usize) -> &Transport {
        &self.open[index]
    }
}

/// An error that lists why each transport could not be used.
pub(crate) fn explain<'a>(
    status: Status,
    summary: &str,
    reasons: impl IntoIterator<Item = &'a (String, Error)>,
) -> Error {
    let reasons = Vec::from_iter(reasons);
    let texts: Vec<_> = reasons.iter().map(|(name, why)| format!("{name}: {why}")).collect();
    Error::new(status, format!("{summary} ({})", texts.join("; ")))
        .refused_if_any(reasons.iter().map(|(_, why)| why))
}
