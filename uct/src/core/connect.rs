//! An endpoint's lifecycle: connecting, accepting, losing the peer, and closing.

use rucx_ucs::wire::random;
use rucx_ucs::{Error, Result, Status};

use super::backends::SendPath;
use super::on_demand::Wrapped;
use super::{Core, Endpoint, State, closed};
use crate::link::responder::Answer;
use crate::link::{Link, LinkEvent, Opaque, Peer};
use crate::options::MAX_PRIVATE_DATA;
use crate::{Address, ConnectOptions, Directions, EndpointAddress, EndpointId, Event, InterfaceId};

/// Who is at the other end of an endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerInfo {
    /// The id of its worker.
    pub worker_id: u64,
    /// The connection's [pairing key](ConnectOptions::pairing_key).
    pub pairing_key: u128,
    /// The [private data](ConnectOptions::private_data) of the side that dialled.
    pub private_data: Vec<u8>,
    /// Whether the kernel says that the peer is this process's user, on this host. It is false
    /// until the endpoint is connected, and on every transport but `self` and `shm`.
    pub is_same_user: bool,
}

/// The key that identifies a connection: the local interface, the peer and the pairing key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pairing {
    interface: InterfaceId,
    peer: Peer,
    key: u128,
}

impl Core {
    /// Says, with no I/O, whether the interface can reach `address`; if not, why.
    pub fn check_reachable(&self, interface: InterfaceId, address: &Address) -> Result<()> {
        let local = self.interface(interface)?;
        let unreachable = |cause: String| Err(Error::new(Status::Unreachable, cause));
        if address.transport != local.address.transport {
            return unreachable(format!(
                "the address is for {}, not for {}",
                address.transport, local.address.transport
            ));
        }
        match &local.manager {
            Some(manager) => manager.check_route(&address.route),
            None if address.identity == local.address.identity => Ok(()),
            None => unreachable(format!("{} reaches only its own interface", address.transport)),
        }
    }

    /// How many pairs of devices lead to `address`. Each can carry a connection of its own.
    pub fn paths(&self, interface: InterfaceId, address: &Address) -> Result<usize> {
        self.check_reachable(interface, address)?;
        Ok(self
            .interface(interface)?
            .manager
            .as_ref()
            .map_or(1, |manager| manager.paths(&address.route)))
    }

    /// Connects to an interface. [`Event::Connected`] or [`Event::Disconnected`] follows, and until
    /// then operations fail with `NoResource`. The peer need not make progress.
    ///
    /// If the peer's connection with the same pairing key has been [accepted](Event::Accepted)
    /// already, that endpoint is returned, and no further event announces it.
    pub fn connect(
        &mut self,
        interface: InterfaceId,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<EndpointId> {
        let key = options.key.map_or_else(|| random().map(u128::from_ne_bytes), Ok)?;
        let pairing = self.check_connect(interface, address, key, options)?;
        if let Some(&endpoint) = self.pairings.get(&pairing) {
            return Ok(endpoint);
        }
        let endpoint = self.insert_endpoint(interface, None);
        self.dial(endpoint, pairing, address, options).inspect_err(|_| self.close(endpoint))?;
        Ok(endpoint)
    }

    /// Makes new connections from other workers fail with the status and cause of `refusal`, on
    /// every interface, until this is called with `None`.
    ///
    /// Connections that are up go on, and so do this worker's own dials.
    pub fn refuse_connections(&mut self, refusal: Option<Error>) {
        let managers = self.interfaces.iter().filter_map(|(_, entry)| entry.manager.as_ref());
        managers.for_each(|manager| manager.set_refusal(refusal.clone()));
        self.refusal = refusal;
    }

    /// Makes an endpoint that is to be [connected to another](Self::connect_to_endpoint).
    pub fn create_endpoint(&mut self, interface: InterfaceId) -> Result<EndpointId> {
        if self.interface(interface)?.manager.is_none() {
            return crate::transport::unsupported("endpoint addresses; connect to the interface");
        }
        let nonce = u64::from_ne_bytes(random()?);
        let endpoint = self.insert_endpoint(interface, Some(nonce));
        self.unbound.insert(nonce, endpoint);
        Ok(endpoint)
    }

    /// The address of an endpoint that [`create_endpoint`](Self::create_endpoint) made.
    pub fn endpoint_address(&self, endpoint: EndpointId) -> Result<EndpointAddress> {
        let entry = self.endpoint(endpoint)?;
        let nonce = entry.nonce.ok_or_else(|| {
            Error::new(
                Status::InvalidParam,
                "only an endpoint that was created unconnected has an address",
            )
        })?;
        Ok(EndpointAddress { interface: self.interface(entry.interface)?.address.clone(), nonce })
    }

    /// Connects an unconnected endpoint to the one at `address`, whose owner does the same.
    pub fn connect_to_endpoint(
        &mut self,
        endpoint: EndpointId,
        address: &EndpointAddress,
        options: &ConnectOptions,
    ) -> Result<()> {
        let own = self.endpoint_address(endpoint)?.nonce;
        if own == address.nonce {
            return Err(Error::new(
                Status::InvalidParam,
                "an endpoint cannot be connected to itself",
            ));
        }
        let key = u128::from(own.max(address.nonce)) << 64 | u128::from(own.min(address.nonce));
        let entry = self.endpoint(endpoint)?;
        let pairing = self.check_connect(entry.interface, &address.interface, key, options)?;
        match (&entry.state, &entry.peer) {
            // Both endpoints are on one interface, and the other has dialled already. This one will
            // accept that dial.
            (State::Unbound, _) if self.pairings.contains_key(&pairing) => Ok(()),
            (State::Unbound, _) => self.dial(endpoint, pairing, &address.interface, options),
            (_, Some(peer)) if peer.pairing_key == key => Ok(()),
            _ => Err(Error::new(
                Status::AlreadyExists,
                "the endpoint is connected to another already",
            )),
        }
    }

    /// `Ok` if the endpoint can send, [`Status::NoResource`] while it connects, and otherwise why not.
    pub fn check_connected(&self, endpoint: EndpointId) -> Result<()> {
        self.endpoint(endpoint)?.state.check()
    }

    /// Whether any sent message has not yet reached the peer's host, so that a [flush](Self::flush)
    /// would wait. Once the connection has [ended](Event::Disconnected), whether any was lost.
    pub fn has_undelivered(&mut self, endpoint: EndpointId) -> bool {
        let Some(entry) = self.endpoints.get(endpoint.0) else { return false };
        match entry.attached {
            true => self.backends.of(entry.interface).has_undelivered(endpoint),
            false => entry.has_lost_messages,
        }
    }

    /// Whether the endpoint connects, or is connecting, to the interface at `address`.
    pub fn leads_to(&self, endpoint: EndpointId, address: &Address) -> bool {
        let pairing = self.endpoints.get(endpoint.0).and_then(|entry| entry.pairing);
        pairing.is_some_and(|pairing| pairing.peer == address.identity.peer())
    }

    /// Who is at the other end, once that is known.
    pub fn peer(&self, endpoint: EndpointId) -> Option<&PeerInfo> {
        self.endpoints.get(endpoint.0)?.peer.as_ref()
    }

    /// Closes both directions at once, without waiting for the peer, which sees an orderly close.
    ///
    /// Operations in progress release their buffers now, and complete with [`Status::Canceled`].
    /// Flush first to be sure that they arrive.
    pub fn close(&mut self, endpoint: EndpointId) {
        self.abort(
            endpoint,
            &Error::new(Status::Canceled, "the endpoint was closed; delivery is unknown"),
        );
    }

    /// Like [`close`](Self::close), but operations complete with `cause`. Unless that is
    /// [`Status::Canceled`], the peer sees a failure and not an orderly close.
    pub fn abort(&mut self, endpoint: EndpointId, cause: &Error) {
        self.detach(endpoint, cause);
        if let Some(nonce) = self.endpoints.remove(endpoint.0).and_then(|entry| entry.nonce) {
            self.unbound.remove(&nonce);
        }
    }

    fn check_connect(
        &self,
        interface: InterfaceId,
        address: &Address,
        key: u128,
        options: &ConnectOptions,
    ) -> Result<Pairing> {
        self.check_reachable(interface, address)?;
        let len = options.private_data.len();
        if len > MAX_PRIVATE_DATA {
            let cause = format!(
                "{len} bytes of private data are too many: the limit is {MAX_PRIVATE_DATA}"
            );
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let peer = Peer { worker: address.identity.worker, interface: address.identity.interface };
        Ok(Pairing { interface, peer, key })
    }

    fn insert_endpoint(&mut self, interface: InterfaceId, nonce: Option<u64>) -> EndpointId {
        let entry = Endpoint {
            interface,
            state: State::Unbound,
            attached: false,
            has_lost_messages: false,
            nonce,
            pairing: None,
            link: None,
            control: None,
            peer: None,
        };
        let id = self.endpoints.insert(entry);
        self.round.note_use(interface);
        EndpointId(id)
    }

    fn dial(
        &mut self,
        endpoint: EndpointId,
        pairing: Pairing,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<()> {
        let state = match &self.interface(pairing.interface)?.manager {
            Some(manager) => {
                manager.dial(address.identity, &address.route, pairing.key, options)?;
                State::Connecting
            }
            None => {
                self.events.push(Event::Connected { endpoint });
                self.wake_sleepers();
                State::Up
            }
        };
        self.bind(endpoint, pairing, options.private_data.clone(), state);
        Ok(())
    }

    fn bind(
        &mut self,
        endpoint: EndpointId,
        pairing: Pairing,
        private_data: Vec<u8>,
        state: State,
    ) {
        let Some(entry) = self.endpoints.get_mut(endpoint.0) else { return };
        entry.peer = Some(PeerInfo {
            worker_id: pairing.peer.worker,
            pairing_key: pairing.key,
            private_data,
            // A connection with no link, which is up at once, is within this process.
            is_same_user: matches!(state, State::Up),
        });
        entry.attached = matches!(state, State::Up);
        entry.state = state;
        if let Some(nonce) = entry.nonce {
            self.unbound.remove(&nonce);
        }
        // Both ends of an interface's connection to itself have one pairing; the dialler keeps it.
        if *self.pairings.entry(pairing).or_insert(endpoint) == endpoint {
            entry.pairing = Some(pairing);
        }
        self.update_route(endpoint);
    }

    /// Handles the events that the async context has queued.
    #[cold]
    pub(super) fn drain_mailbox(&mut self) {
        let mut failures = Vec::new();
        let mailbox = self.mailbox.clone();
        for (identity, event) in mailbox.take() {
            let found = self
                .interfaces
                .iter()
                .find(|(_, entry)| entry.address.identity.interface == identity);
            let Some(interface) = found.map(|(id, _)| InterfaceId(id)) else { continue };
            match event {
                LinkEvent::Up { peer, key, dialled, private_data, link, session } => {
                    let answers_itself =
                        !dialled && peer == Peer { worker: self.id, interface: identity };
                    let pairing = Pairing { interface, peer, key };
                    if let Some((endpoint, event)) =
                        self.endpoint_for(pairing, dialled, answers_itself)
                    {
                        self.link_up(endpoint, pairing, private_data, link, session, event);
                    }
                }
                #[cfg(feature = "simulation")]
                LinkEvent::Simulated { peer, key, dialled, private_data, link, session } => {
                    let pairing = Pairing { interface, peer, key };
                    if let Some((endpoint, event)) = self.endpoint_for(pairing, dialled, false) {
                        self.bind(endpoint, pairing, private_data, State::Up);
                        self.events.push(event);
                        self.note_link(endpoint, link);
                        self.backends.of(interface).notice(endpoint, session, &mut self.events);
                    }
                }
                LinkEvent::DialFailed { peer, key, error } => {
                    failures.push((Pairing { interface, peer, key }, error))
                }
                LinkEvent::Notice { link, notice } => {
                    let Some(&endpoint) = self.links.get(&link) else { continue };
                    match notice.downcast::<Answer>() {
                        Ok(it) => self.events.push(Event::Answered { endpoint, answer: it.0 }),
                        Err(notice) => {
                            self.backends.of(interface).notice(endpoint, notice, &mut self.events)
                        }
                    }
                }
                LinkEvent::Down { link, error } => self.link_down(interface, link, error),
            }
        }
        // Last, since the peer's own dial may have made the connection meanwhile.
        for (pairing, error) in failures {
            if let Some(endpoint) = self.connecting(pairing) {
                self.events.down(endpoint, error);
            }
        }
    }

    fn connecting(&self, pairing: Pairing) -> Option<EndpointId> {
        let endpoint = *self.pairings.get(&pairing)?;
        matches!(self.endpoints.get(endpoint.0)?.state, State::Connecting).then_some(endpoint)
    }

    /// The endpoint that a new link belongs to, and the event that announces it.
    fn endpoint_for(
        &mut self,
        pairing: Pairing,
        dialled: bool,
        answers_itself: bool,
    ) -> Option<(EndpointId, Event)> {
        if let Some(endpoint) = self.connecting(pairing).filter(|_| !answers_itself) {
            return Some((endpoint, Event::Connected { endpoint }));
        }
        if dialled {
            // It was closed while it connected.
            return None;
        }
        let mut named = [pairing.key as u64, (pairing.key >> 64) as u64]
            .into_iter()
            .filter_map(|nonce| self.unbound.get(&nonce));
        if let Some(&endpoint) =
            named.find(|&&endpoint| self.interface_of(endpoint).ok() == Some(pairing.interface))
        {
            return Some((endpoint, Event::Connected { endpoint }));
        }
        let endpoint = self.insert_endpoint(pairing.interface, None);
        Some((endpoint, Event::Accepted { endpoint }))
    }

    fn link_up(
        &mut self,
        endpoint: EndpointId,
        pairing: Pairing,
        private_data: Vec<u8>,
        link: Link,
        session: Opaque,
        event: Event,
    ) {
        self.bind(endpoint, pairing, private_data, State::Up);
        self.events.push(event);
        let session = self.install_transport(pairing.interface, session);
        let Some(entry) = self.endpoints.get_mut(endpoint.0) else { return };
        let link_id = link.id();
        entry.control = Some(link.downgrade());
        entry.peer.iter_mut().for_each(|peer| peer.is_same_user = link.is_same_user());
        let backend = self.backends.of(pairing.interface);
        let session = session.inspect_err(|_| link.abort());
        match session.and_then(|session| backend.attach(endpoint, link, session)) {
            Ok(()) => self.note_link(endpoint, link_id),
            Err(error) => {
                entry.attached = false;
                entry.state = State::Draining(error.clone());
                self.update_route(endpoint);
                self.events.down(endpoint, error);
            }
        }
    }

    /// Gives the interface the transport that was opened on demand for `session`, if it lacks it.
    fn install_transport(&mut self, interface: InterfaceId, session: Opaque) -> Result<Opaque> {
        let wrapped = match session.downcast::<Wrapped>() {
            Ok(wrapped) => wrapped,
            Err(session) => return Ok(session),
        };
        let entry = self.interfaces.get_mut(interface.0).ok_or_else(|| closed("interface"))?;
        let receives = entry.directions.contains(Directions::RECEIVE);
        let backend = wrapped.instance.take_backend(|descriptor| {
            if receives { self.wait_set.watch(descriptor) } else { Ok(()) }
        })?;
        backend.into_iter().for_each(|backend| self.backends.set(interface, backend));
        entry.instance = Some(wrapped.instance);
        Ok(wrapped.inner)
    }

    fn note_link(&mut self, endpoint: EndpointId, link: u64) {
        self.endpoints.get_mut(endpoint.0).into_iter().for_each(|entry| entry.link = Some(link));
        self.links.insert(link, endpoint);
    }

    fn link_down(&mut self, interface: InterfaceId, link: u64, error: Option<Error>) {
        let Some(&endpoint) = self.links.get(&link) else { return };
        let Some(entry) = self.endpoints.get_mut(endpoint.0) else { return };
        let error = error
            .unwrap_or_else(|| Error::new(Status::NotConnected, "the peer closed the connection"));
        entry.state = State::Draining(error.clone());
        self.update_route(endpoint);
        self.backends.of(interface).peer_gone(endpoint, error, &mut self.events);
    }

    /// Ends a connection on which nothing more will arrive.
    #[cold]
    pub(super) fn disconnect(&mut self, endpoint: EndpointId, error: Error) {
        match self.endpoints.get_mut(endpoint.0) {
            Some(entry) if !matches!(entry.state, State::Down(_)) => {
                entry.state = State::Down(error.clone());
                entry.has_lost_messages =
                    self.backends.of(entry.interface).has_undelivered(endpoint);
            }
            _ => return,
        }
        rucx_ucs::log!(debug, ?endpoint, %error, "disconnected");
        self.detach(endpoint, &error);
        self.events.push(Event::Disconnected { endpoint, error });
    }

    /// Removes the endpoint from its transport.
    fn detach(&mut self, endpoint: EndpointId, cause: &Error) {
        self.wake_sleepers();
        self.forget_message_of(endpoint);
        let Some(entry) = self.endpoints.get_mut(endpoint.0) else { return };
        if let Some(pairing) = entry.pairing.take() {
            self.pairings.remove(&pairing);
        }
        if let Some(link) = entry.link.take() {
            self.links.remove(&link);
        }
        if std::mem::take(&mut entry.attached) {
            self.backends.of(entry.interface).close(endpoint, cause, &mut self.events);
        }
        self.update_route(endpoint);
    }

    /// Updates the endpoint's send path after a change of its state.
    fn update_route(&mut self, endpoint: EndpointId) {
        let Some(entry) = self.endpoints.get(endpoint.0) else { return };
        let is_up = entry.attached && matches!(entry.state, State::Up);
        let attributes = self.attributes(entry.interface).ok().filter(|_| is_up);
        let below = attributes.map_or(0, |it| it.am.max_bcopy.saturating_add(1));
        let bcopy_below = u32::try_from(below).unwrap_or(u32::MAX);
        let route = SendPath { endpoint, bcopy_below, interface: entry.interface.0.index() as u8 };
        self.routes.resize(
            self.routes.len().max(endpoint.index() + 1),
            SendPath { bcopy_below: 0, ..route },
        );
        self.routes[endpoint.index()] = route;
    }
}

impl State {
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Up => Ok(()),
            Self::Connecting => Err(Status::NoResource.into()),
            Self::Unbound => Err(Error::new(
                Status::NotConnected,
                "the endpoint has not been connected to another yet",
            )),
            Self::Draining(error) | Self::Down(error) => Err(error.clone()),
        }
    }
}

/// Why an endpoint that is not up refuses an operation.
#[cold]
pub(super) fn refusal(entry: Option<&Endpoint>) -> Error {
    entry.and_then(|entry| entry.state.check().err()).unwrap_or_else(|| closed("endpoint"))
}
