//! A worker's state: its interfaces and endpoints, driven through `&mut self` and ids.

mod backends;
mod connect;
mod on_demand;
mod out_of_band;
mod post;
mod progress;
mod sleep;

use std::os::fd::AsFd;
use std::sync::Arc;

use rucx_ucs::fork::Origin;
use rucx_ucs::progress::WaitSet;
use rucx_ucs::table::Table;
use rucx_ucs::wire::random;
use rucx_ucs::{Error, Result, Status};
use rustc_hash::FxHashMap;

use self::backends::{Backends, Closed, MAX_INTERFACES, SendPath};
use self::connect::Pairing;
pub use self::connect::PeerInfo;
use self::on_demand::{Instance, OnDemand};
pub use self::out_of_band::Responder;
use self::progress::Round;
pub use self::progress::{Delivery, EventSink};
use crate::link::responder::Responders;
use crate::link::{ConnectionManager, Connector, Identity, WeakLink};
use crate::mailbox::Mailbox;
use crate::options::MAX_PRIVATE_DATA;
use crate::transport::{Events, Opened, Setup};
use crate::{
    Address, Capabilities, Context, Directions, DomainFlags, EndpointAddress, EndpointId,
    InterfaceAttributes, InterfaceId, InterfaceOptions, MemoryDomain, Resource,
};

/// The state of one worker, for a layer that embeds it. Programs use [`Worker`](crate::Worker).
///
/// Nothing here blocks. An operation that cannot start now fails with
/// [`NoResource`](Status::NoResource), and all that happens later is handed to the [`EventSink`] of
/// [`progress`](Self::progress). Dropping the core closes every endpoint, and waits while its
/// peers take in what they have been sent.
pub struct Core {
    id: u64,
    /// Shared by all interfaces, which differ only by a number. That keeps the worker's address
    /// short.
    token: [u8; 16],
    interfaces_opened: u64,
    // Declared first, so that no handshake starts on a transport that is gone.
    interfaces: Table<Interface>,
    /// Each interface's transport, by the interface's index.
    backends: Backends,
    /// By the endpoint's index.
    routes: Vec<SendPath>,
    endpoints: Table<Endpoint>,
    pairings: FxHashMap<Pairing, EndpointId>,
    links: FxHashMap<u64, EndpointId>,
    /// The endpoints that wait for another endpoint, by their nonce.
    unbound: FxHashMap<u64, EndpointId>,
    events: Events,
    round: Round,
    mailbox: Arc<Mailbox>,
    wait_set: Arc<WaitSet>,
    /// The rounds that other threads have left to the one that sleeps.
    skipped_rounds: u32,
    armed: bool,
    armed_by: Option<std::thread::ThreadId>,
    polls_async_context: bool,
    /// The error for other workers' dials, while connections are refused.
    refusal: Option<Error>,
    responders: Option<Arc<Responders>>,
    context: Context,
    origin: Origin,
}

struct Interface {
    manager: Option<Box<dyn Connector>>,
    attributes: InterfaceAttributes,
    directions: Directions,
    /// Whether zcopy operands are read by an adapter, and so need not be host memory.
    has_adapter: bool,
    address: Address,
    resource: Resource,
    domain: MemoryDomain,
    /// The transport that was opened on demand, once it has a connection.
    instance: Option<Arc<Instance>>,
}

struct Endpoint {
    interface: InterfaceId,
    state: State,
    /// Whether the transport holds state for it.
    attached: bool,
    has_lost_messages: bool,
    nonce: Option<u64>,
    pairing: Option<Pairing>,
    link: Option<u64>,
    control: Option<WeakLink>,
    peer: Option<PeerInfo>,
}

enum State {
    Unbound,
    Connecting,
    Up,
    /// The peer has gone; what it had sent is still being delivered.
    Draining(Error),
    Down(Error),
}

impl Core {
    /// A worker with no interface yet.
    pub fn new(context: &Context) -> Result<Self> {
        let (wait_set, mailbox) = (WaitSet::new()?, Mailbox::new()?);
        wait_set.watch(mailbox.as_fd())?;
        let polled = context.is_polled();
        if polled {
            wait_set.watch(context.async_context().as_fd())?;
        }
        Ok(Self {
            id: u64::from_ne_bytes(random()?),
            token: random()?,
            interfaces_opened: 0,
            interfaces: Table::default(),
            backends: Backends::default(),
            routes: Vec::new(),
            endpoints: Table::default(),
            pairings: FxHashMap::default(),
            links: FxHashMap::default(),
            unbound: FxHashMap::default(),
            events: Events::default(),
            round: Round::default(),
            mailbox: Arc::new(mailbox),
            wait_set,
            skipped_rounds: 0,
            armed: false,
            armed_by: None,
            polls_async_context: polled,
            refusal: None,
            responders: None,
            context: context.clone(),
            origin: Origin::here(),
        })
    }

    /// The worker's random id, which its addresses carry.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The context that the worker was made on.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Opens an interface, with progress enabled in both directions.
    pub fn open_interface(&mut self, options: impl Into<InterfaceOptions>) -> Result<InterfaceId> {
        let options = options.into();
        if self.interfaces.len() == MAX_INTERFACES {
            return Err(Error::new(
                Status::ExceedsLimit,
                format!("a worker has at most {MAX_INTERFACES} interfaces"),
            ));
        }
        let (domain, resource) =
            self.context.find_resource(&options.transport, options.device.as_deref())?;
        let Opened { backend, mut attributes, wireup } =
            self.open_transport(&domain, &resource, options)?;
        self.interfaces_opened += 1;
        let identity =
            Identity { worker: self.id, interface: self.interfaces_opened, token: self.token };
        let (events, config) = (self.context.async_context(), self.context.config());
        let post = self.mailbox.slot(identity.interface);
        let manager: Option<Box<dyn Connector>> = match wireup {
            Some((medium, negotiator)) => Some(Box::new(ConnectionManager::open(
                events,
                config,
                medium,
                identity,
                negotiator,
                self.responders.clone(),
                post,
            )?)),
            None => domain.0.connector(identity, Arc::new(post)),
        };
        manager.iter().for_each(|manager| manager.set_refusal(self.refusal.clone()));
        let route = manager.as_ref().map_or_else(Vec::new, |manager| manager.route().to_vec());
        let address = Address { transport: resource.transport.into(), route, identity };

        attributes.capabilities |=
            Capabilities::CONNECT_TO_INTERFACE | Capabilities::PENDING | Capabilities::EVENTS;
        attributes.device_address_len = address.device_bytes().len();
        attributes.interface_address_len = address.interface_bytes().len();
        attributes.max_private_data = MAX_PRIVATE_DATA;
        if manager.is_some() {
            attributes.capabilities |=
                Capabilities::CONNECT_TO_ENDPOINT | Capabilities::PEER_FAILURE;
            attributes.endpoint_address_len =
                EndpointAddress { interface: address.clone(), nonce: 0 }.to_bytes().len();
        }
        if let Some(descriptor) = backend.descriptor() {
            self.wait_set.watch(descriptor)?;
        }
        self.wake_sleepers();
        let has_adapter = domain.attributes().flags.contains(DomainFlags::NEED_MEMH);
        let can_hold = attributes.capabilities.contains(Capabilities::AM_HELD_IN_PLACE);
        let interface = Interface {
            manager,
            attributes,
            directions: Directions::all(),
            has_adapter,
            address,
            resource,
            domain,
            instance: None,
        };
        let id = InterfaceId(self.interfaces.insert(interface));
        self.backends.set(id, backend);
        self.round.add(id, can_hold);
        Ok(id)
    }

    fn open_transport(
        &self,
        domain: &MemoryDomain,
        resource: &Resource,
        options: InterfaceOptions,
    ) -> Result<Opened> {
        let (services, worker) = (self.context.services(), self.signaller());
        let setup = || Setup { services, resource, options: &options, worker: worker.clone() };
        let description = if options.is_on_demand { domain.0.describe(setup())? } else { None };
        let Some((attributes, medium)) = description else { return domain.0.open(setup()) };
        let (domain, services, resource) = (domain.clone(), services.clone(), resource.clone());
        let promised = attributes.am.max_bcopy;
        let negotiator = OnDemand::new(move || {
            let (services, resource, options) = (&services, &resource, &options);
            let opened =
                domain.0.open(Setup { services, resource, options, worker: worker.clone() })?;
            if opened.attributes.am.max_bcopy < promised {
                let cause = format!("the MTU of {resource} has shrunk since the worker was made");
                return Err(Error::new(Status::Unreachable, cause));
            }
            Ok(opened)
        });
        let wireup = Some((medium, Arc::new(negotiator) as _));
        Ok(Opened { backend: Box::new(Closed), attributes, wireup })
    }

    /// Closes an interface and all its endpoints.
    pub fn close_interface(&mut self, interface: InterfaceId) {
        for endpoint in self.endpoints_of(interface) {
            self.close(endpoint);
        }
        // Remove the descriptor from epoll explicitly: closing would not, while a forked child
        // holds a copy.
        let _ = self.set_progress(interface, Directions::empty());
        if self.interfaces.remove(interface.0).is_some() {
            self.backends.clear(interface);
        }
    }

    /// What the interface can do.
    pub fn attributes(&self, interface: InterfaceId) -> Result<&InterfaceAttributes> {
        Ok(&self.interface(interface)?.attributes)
    }

    /// The address to give to peers.
    pub fn address(&self, interface: InterfaceId) -> Result<&Address> {
        Ok(&self.interface(interface)?.address)
    }

    /// The interface's transport and device.
    pub fn resource(&self, interface: InterfaceId) -> Result<&Resource> {
        Ok(&self.interface(interface)?.resource)
    }

    /// The interface's memory domain.
    pub fn domain(&self, interface: InterfaceId) -> Result<&MemoryDomain> {
        Ok(&self.interface(interface)?.domain)
    }

    /// The directions in which the interface makes progress.
    pub fn directions(&self, interface: InterfaceId) -> Result<Directions> {
        Ok(self.interface(interface)?.directions)
    }

    /// Chooses the directions in which the interface makes progress. One that does not receive
    /// does not wake the worker either.
    pub fn set_progress(&mut self, interface: InterfaceId, directions: Directions) -> Result<()> {
        self.wake_sleepers();
        let entry = self.interfaces.get_mut(interface.0).ok_or_else(|| closed("interface"))?;
        let toggled = (entry.directions ^ directions).contains(Directions::RECEIVE);
        match self.backends.of(interface).descriptor().filter(|_| toggled) {
            Some(descriptor) if directions.contains(Directions::RECEIVE) => {
                self.wait_set.watch(descriptor)?
            }
            Some(descriptor) => self.wait_set.unwatch(descriptor),
            None => {}
        }
        entry.directions = directions;
        self.round.enable(interface, directions);
        Ok(())
    }

    /// The interface that an endpoint belongs to.
    #[inline]
    pub fn interface_of(&self, endpoint: EndpointId) -> Result<InterfaceId> {
        Ok(self.endpoint(endpoint)?.interface)
    }

    /// Every open endpoint of an interface.
    pub(crate) fn endpoints_of(&self, interface: InterfaceId) -> Vec<EndpointId> {
        self.endpoints
            .iter()
            .filter(|(_, entry)| entry.interface == interface)
            .map(|(id, _)| EndpointId(id))
            .collect()
    }

    fn interface(&self, interface: InterfaceId) -> Result<&Interface> {
        self.interfaces.get(interface.0).ok_or_else(|| closed("interface"))
    }

    #[inline]
    fn endpoint(&self, endpoint: EndpointId) -> Result<&Endpoint> {
        self.endpoints.get(endpoint.0).ok_or_else(|| closed("endpoint"))
    }
}

#[cold]
fn closed(what: &str) -> Error {
    Error::new(Status::NotConnected, format!("the {what} has been closed"))
}

impl Drop for Core {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget((
                std::mem::take(&mut self.interfaces),
                std::mem::take(&mut self.backends),
            ));
        }
        let endpoints: Vec<_> = self.endpoints.iter().map(|(id, _)| EndpointId(id)).collect();
        endpoints.into_iter().for_each(|endpoint| self.close(endpoint));
        self.mailbox.close();
    }
}

impl std::fmt::Debug for Core {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let addresses: Vec<_> =
            self.interfaces.iter().map(|(_, interface)| &interface.address).collect();
        f.debug_struct("Core")
            .field("interfaces", &addresses)
            .field("endpoints", &self.endpoints.len())
            .finish()
    }
}
