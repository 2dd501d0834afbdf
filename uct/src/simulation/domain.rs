//! A simulated host's memory domain, and how its interface dials.

use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};

use super::interface::SimInterface;
use super::state::{Dial, Listener};
use super::{Network, Style};
use crate::link::{Connector, Identity, LinkEvent};
use crate::sync::lock;
use crate::transport::{Domain, Opened, Setup};
use crate::{
    Capabilities, ConnectOptions, DomainAttributes, DomainFlags, InterfaceAttributes, Limits,
    MemoryKinds, Resource,
};

const MAX_STREAMED: usize = 256 << 10;

pub(super) struct SimDomain {
    pub(super) network: Network,
    pub(super) host: usize,
    pub(super) transport: &'static str,
}

impl Domain for SimDomain {
    fn name(&self) -> &str {
        "simulation"
    }

    fn attributes(&self) -> DomainAttributes {
        DomainAttributes {
            component: "simulation",
            flags: DomainFlags::REG | DomainFlags::NEED_RKEY,
            memory_kinds: MemoryKinds::HOST,
            ..DomainAttributes::default()
        }
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource { transport: self.transport, device: "memory".into() }]
    }

    fn open(&self, _: Setup<'_>) -> Result<Opened> {
        if lock(&self.network.0).hosts[self.host].worker.is_some() {
            return Err(Error::new(Status::AlreadyExists, "a simulated host has one interface"));
        }
        let options = self.network.options();
        let limits = Limits::of_copy(options.max_bcopy, options.max_bcopy);
        let capabilities = match options.style {
            Style::Ring => Capabilities::empty(),
            Style::Socket => Capabilities::AM_ZCOPY | Capabilities::AM_STREAMED,
            Style::Adapter => Capabilities::PUT_BCOPY | Capabilities::GET_BCOPY,
        };
        let attributes = InterfaceAttributes {
            capabilities: capabilities | Capabilities::AM_SHORT | Capabilities::AM_BCOPY,
            am: Limits { max_zcopy: MAX_STREAMED, ..limits },
            put: limits,
            get: limits,
            ..InterfaceAttributes::default()
        };
        let backend = Box::new(SimInterface::new(self.network.clone()));
        Ok(Opened { backend, attributes, wireup: None })
    }

    fn connector(
        &self,
        identity: Identity,
        post: Arc<dyn Fn(LinkEvent) + Send + Sync>,
    ) -> Option<Box<dyn Connector>> {
        let (network, host) = (self.network.clone(), self.host);
        let listener = Listener { network: network.clone(), post, refusal: None };
        let entry = &mut lock(&self.network.0).hosts[host];
        (entry.worker, entry.listener) = (Some(identity.peer()), Some(listener));
        Some(Box::new(SimConnector { network, host, route: host.to_le_bytes() }))
    }
}

struct SimConnector {
    network: Network,
    host: usize,
    route: [u8; size_of::<usize>()],
}

impl SimConnector {
    fn host_at(&self, route: &[u8]) -> Result<usize> {
        let hosts = lock(&self.network.0).hosts.len();
        (route.try_into().ok().map(usize::from_le_bytes).filter(|&host| host < hosts))
            .ok_or_else(|| Error::new(Status::Unreachable, "the peer is not in the simulation"))
    }
}

impl Connector for SimConnector {
    fn set_refusal(&self, refusal: Option<Error>) {
        if let Some(listener) = &mut lock(&self.network.0).hosts[self.host].listener {
            listener.refusal = refusal;
        }
    }

    fn route(&self) -> &[u8] {
        &self.route
    }

    fn check_route(&self, route: &[u8]) -> Result<()> {
        self.host_at(route).map(drop)
    }

    fn paths(&self, _: &[u8]) -> usize {
        self.network.options().paths
    }

    fn dial(
        &self,
        peer: Identity,
        route: &[u8],
        key: u128,
        options: &ConnectOptions,
    ) -> Result<()> {
        let (from, to) = (self.host, self.host_at(route)?);
        let mut state = lock(&self.network.0);
        let is_linked = state.ends.iter().enumerate().any(|(index, end)| {
            (end.host, state.ends[index ^ 1].host, end.key) == (from, to, key)
                && !(end.is_closed || end.is_down)
        });
        if !is_linked {
            let (peer, private_data) = (peer.peer(), options.private_data.clone());
            state.dials.push(Dial { from, to, peer, key, private_data, is_broken: false });
        }
        Ok(())
    }
}

impl Drop for SimConnector {
    fn drop(&mut self) {
        let mut state = lock(&self.network.0);
        state.dials.retain(|dial| dial.from != self.host);
        let listener = state.hosts[self.host].listener.take();
        // Unlock first: dropping the listener may drop the mailbox, and a link in it takes the
        // lock.
        drop(state);
        drop(listener);
    }
}
