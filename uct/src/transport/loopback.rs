//! `self`: an interface talking to itself. A message comes back on the endpoint that sent it.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};

use super::{Arrival, Domain, Events, Opened, Pieces, Remote, Setup, Transport};
use crate::memory::Registry;
use crate::services::Services;
use crate::{
    Access, AtomicOp, AtomicOps, Capabilities, Directions, DomainAttributes, DomainFlags,
    EndpointId, Event, Handoff, InterfaceAttributes, Limits, Mapping, MemoryKind, Posted,
    RegionSlice, RemoteKey, Resource, Signaller, Span, SpanMut, Width,
};

const MAX_MESSAGE: usize = 64 << 10;
const MAX_QUEUED_MESSAGES: usize = 1024;
const MAX_QUEUED_BYTES: usize = 256 << 10;

struct LoopbackDomain;

/// Sends fill one batch while the other is delivered, so a handler's sends never move its message.
pub(crate) struct Loopback {
    regions: Arc<Registry>,
    filling: Batch,
    draining: Batch,
    blocked: Vec<EndpointId>,
    /// While armed, a message from another thread or task must end the sleep.
    armed: bool,
    worker: Signaller,
}

#[derive(Default)]
struct Batch {
    items: VecDeque<(EndpointId, Item)>,
    payloads: Vec<u8>,
}

enum Item {
    Message { id: u8, header: u64, start: usize, len: usize },
    Immediate(u32),
}

pub(super) fn discover(_: &Services) -> Result<Vec<Arc<dyn Domain>>> {
    Ok(vec![Arc::new(LoopbackDomain)])
}

impl Domain for LoopbackDomain {
    fn name(&self) -> &str {
        "self"
    }

    fn attributes(&self) -> DomainAttributes {
        let flags =
            DomainFlags::ALLOC | DomainFlags::REG | DomainFlags::NEED_RKEY | DomainFlags::RKEY_PTR;
        DomainAttributes::of_host("self", flags)
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource { transport: "self", device: "memory".into() }]
    }

    fn open(&self, setup: Setup<'_>) -> Result<Opened> {
        let attributes = InterfaceAttributes {
            capabilities: Capabilities::COPYING,
            am: Limits::of_copy(MAX_MESSAGE, MAX_MESSAGE),
            put: Limits::ANY_COPY,
            get: Limits::ANY_COPY,
            atomics32: AtomicOps::all(),
            atomics64: AtomicOps::all(),
            overhead_ns: 10.0,
            bandwidth: 20e9,
            ..InterfaceAttributes::default()
        };
        let regions = setup.services.regions.clone();
        let transport = Loopback {
            regions,
            filling: Batch::default(),
            draining: Batch::default(),
            blocked: Vec::new(),
            armed: false,
            worker: setup.worker.clone(),
        };
        Ok(Opened { backend: Box::new(transport), attributes, wireup: None })
    }
}

impl Loopback {
    #[inline(never)]
    fn start_batch(&mut self, events: &mut Events) {
        self.filling.payloads.clear();
        self.blocked.drain(..).for_each(|endpoint| events.push(Event::Writable { endpoint }));
    }

    fn reserve(&mut self, endpoint: EndpointId, len: usize) -> Result<()> {
        if std::mem::take(&mut self.armed) {
            self.worker.signal();
        }
        if self.filling.items.len() < MAX_QUEUED_MESSAGES
            && self.filling.payloads.len() + len <= MAX_QUEUED_BYTES
        {
            return Ok(());
        }
        if !self.blocked.contains(&endpoint) {
            self.blocked.push(endpoint);
        }
        Err(Status::NoResource.into())
    }

    fn access<T>(
        &self,
        remote: Remote<'_>,
        rights: Access,
        copy: impl FnOnce(SpanMut<'_>) -> Result<T>,
    ) -> Result<T> {
        self.regions.resolve(remote.key.id(), remote.offset, remote.len, rights)?.with(copy)
    }
}

impl Transport for Loopback {
    fn close(&mut self, endpoint: EndpointId, _: &Error, events: &mut Events) {
        for batch in [&mut self.filling, &mut self.draining] {
            batch.items.retain(|item| item.0 != endpoint);
        }
        if self.filling.items.is_empty() {
            self.start_batch(events);
        }
    }

    fn progress(&mut self, directions: Directions, events: &mut Events) -> bool {
        if !self.filling.items.is_empty()
            && self.draining.items.is_empty()
            && directions.contains(Directions::RECEIVE)
        {
            std::mem::swap(&mut self.filling, &mut self.draining);
            self.start_batch(events);
        }
        !self.draining.items.is_empty()
    }

    fn next_message(&mut self, events: &mut Events) {
        while let Some(item) = self.draining.items.pop_front() {
            match item {
                (endpoint, Item::Immediate(value)) => {
                    events.push(Event::Immediate { endpoint, value })
                }
                (endpoint, Item::Message { id, header, start, len }) => {
                    let resident = (&self.draining.payloads[start..][..len]).into();
                    return events.present(Arrival { endpoint, id, header, len, resident });
                }
            }
        }
    }

    fn arm(&mut self, _: &mut Events) -> Result<bool> {
        self.armed = self.filling.items.is_empty() && self.draining.items.is_empty();
        Ok(self.armed)
    }

    fn disarm(&mut self) {
        self.armed = false;
    }

    fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff> {
        self.reserve(endpoint, len)?;
        let start = self.filling.payloads.len();
        self.filling.payloads.resize(start + len, 0);
        SpanMut::from(&mut self.filling.payloads[start..]).gather(payload)?;
        self.filling.items.push_back((endpoint, Item::Message { id, header, start, len }));
        Ok(Handoff::Done)
    }

    fn put_bcopy(&mut self, _: EndpointId, source: &[Span<'_>], remote: Remote<'_>) -> Result<()> {
        self.access(remote, Access::WRITE, |mut range| range.gather(source))
    }

    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'static>],
        remote: Remote<'_>,
        immediate: Option<u32>,
        _: Option<u64>,
    ) -> Result<Posted> {
        if immediate.is_some() {
            self.reserve(endpoint, 0)?;
        }
        self.put_bcopy(endpoint, source, remote)?;
        self.filling.items.extend(immediate.map(|value| (endpoint, Item::Immediate(value))));
        Ok(Posted::Done(0))
    }

    fn get(
        &mut self,
        _: EndpointId,
        mut destination: Pieces,
        remote: Remote<'_>,
        _: bool,
        _: u64,
    ) -> Result<Posted> {
        self.access(remote, Access::READ, |range| {
            SpanMut::scatter(&mut destination, range.as_span())
        })?;
        Ok(Posted::Done(0))
    }

    fn atomic(
        &mut self,
        _: EndpointId,
        op: AtomicOp,
        width: Width,
        remote: Remote<'_>,
        _: Option<u64>,
    ) -> Result<Posted> {
        self.access(remote, Access::ATOMIC, |mut word| word.apply(op, width)).map(Posted::Done)
    }

    fn reaches(&mut self, _: EndpointId, key: &RemoteKey) -> bool {
        key.kind() == MemoryKind::Host
    }

    fn map(&mut self, _: EndpointId, key: &RemoteKey) -> Result<Mapping> {
        Ok(Mapping::new(RegionSlice::attach(self.regions.share(key.id())?.as_fd())?, None))
    }
}
