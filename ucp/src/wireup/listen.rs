//! Client-server wire-up at a `host:port`. The socket carries the two workers' addresses and a
//! random pairing, after which both sides connect as they would by address.

use std::net::SocketAddr;

use rucx_ucs::net::{Credentials, Service};
use rucx_ucs::wire::{put_block, random};
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Core as Uct, sockaddr};

use super::connection_request::{Caller, ConnectionRequest, MARK, VERSION};
use super::pairing::{Pairing, Series};
use super::sockets::SocketEvent;
use crate::address::Address;
use crate::endpoint::state::Claim;
use crate::ids::{EndpointId, ListenerId};
use crate::options::ConnectOptions;
use crate::worker::event::Event;
use crate::worker::state::{Core, State};

const MAX_PRIVATE_DATA: usize = 1024;
/// The most connection requests that wait for the worker's progress, or to be accepted. Each holds
/// a descriptor.
pub(crate) const BACKLOG: usize = 256;
impl Core {
    /// Listens on `address`, and says where: port 0 picks a free one. Clients are reported as
    /// [`Event::ConnectionRequest`].
    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let config = self.state.context.config();
        self.listen_with(address, Credentials::anyone(Service::Listener).and_secret(config))
    }

    /// Like [`listen`](Self::listen), for clients that prove
    /// [these credentials](ConnectOptions::credentials).
    pub fn listen_with(
        &mut self,
        address: SocketAddr,
        credentials: Credentials,
    ) -> Result<(ListenerId, SocketAddr)> {
        let (sockets, context) = (&mut self.state.sockets, self.state.context.uct());
        let (id, inbox) = (ListenerId(sockets.listeners.insert(None)), sockets.inbox.clone());
        let on_call = move |socket: sockaddr::Request| {
            let refusal = inbox.refusal().clone();
            if let Some(refusal) = refusal {
                return socket.fail(&refusal);
            }
            if inbox.queue().len() >= BACKLOG {
                return socket.reject("too many connection requests are waiting to be accepted");
            }
            ConnectionRequest::parse(id, socket)
                .into_iter()
                .for_each(|request| inbox.post(SocketEvent::Call(request)));
        };
        let (events, config) = (context.async_context(), context.config());
        let listener = sockaddr::Listener::bind_with(events, config, credentials, address, on_call)
            .inspect_err(|_| drop(sockets.listeners.remove(id.0)))?;
        let address = listener.local_addr();
        *sockets.listeners.get_mut(id.0).ok_or(Status::NoElem)? = Some(listener);
        Ok((id, address))
    }

    /// Closes a listener's port, and rejects the clients that have not been reported yet.
    pub fn stop_listening(&mut self, listener: ListenerId) {
        self.state.sockets.listeners.remove(listener.0);
        let is_its = |request: &ConnectionRequest| request.listener() == listener;
        self.state
            .sockets
            .inbox
            .queue()
            .retain(|event| !matches!(event, SocketEvent::Call(request) if is_its(request)));
        self.state
            .events
            .retain(|event| !matches!(event, Event::ConnectionRequest(request) if is_its(request)));
    }

    /// Starts to connect to the listener at `destination`, such as `node7:13337`, and claims the
    /// endpoint until it is closed or aborted.
    pub fn dial(&mut self, destination: &str, options: &ConnectOptions) -> Result<EndpointId> {
        let len = options.private_data.len();
        if len > MAX_PRIVATE_DATA {
            let cause = format!(
                "{len} bytes of private data are too many: the limit is {MAX_PRIVATE_DATA}"
            );
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let (state, ordinal) = (&mut self.state, u64::from_ne_bytes(random()?) & !1);
        let mut call = [&[MARK, VERSION][..], &ordinal.to_le_bytes()].concat();
        put_block(&mut call, &state.address.to_bytes());
        put_block(&mut call, &options.private_data);
        let mut dial = sockaddr::Dial::new(destination).data(call).retry(options.retry);
        if let Some(timeout) = options.timeout {
            dial = dial.timeout(timeout);
        }
        if let Some(address) = options.local_addr {
            dial = dial.local_addr(address);
        }
        if let Some(credentials) = &options.credentials {
            dial = dial.credentials(credentials.clone());
        }
        let id = state.add_endpoint(Pairing { series: Series::Socket, ordinal }, Claim::Claimed);
        state.open_endpoint(id)?.outlasts_outages = options.outlasts_outages;
        let (inbox, context) = (state.sockets.inbox.clone(), state.context.uct());
        match dial.start(context.async_context(), context.config(), move |reply| {
            inbox.post(SocketEvent::Answer(id, reply))
        }) {
            Ok(pending) => drop(state.sockets.dials.insert(id, (pending, options.timeout))),
            Err(error) => {
                self.abort(id);
                return Err(error);
            }
        }
        Ok(id)
    }

    /// Connects a client to this worker, and claims the endpoint until it is closed or aborted.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        let Caller { socket, ordinal, address, outlasts_outages, .. } = *request.0;
        let pairing = Pairing { series: Series::Socket, ordinal: ordinal ^ 1 };
        if self.state.has_pairing(pairing) {
            return Err(Error::new(
                Status::AlreadyExists,
                "the connection request has been accepted already",
            ));
        }
        let id = self.state.add_endpoint(pairing, Claim::Claimed);
        let endpoint = self.state.endpoints.get_mut(id.0).ok_or(Status::NotConnected)?;
        endpoint.sockets = Some(Box::new((socket.local_addr(), socket.peer_addr())));
        endpoint.outlasts_outages = outlasts_outages;
        let can_dial = self.state.plan_dials(&mut self.uct, id, &address, None);
        let answered = match self.state.endpoint(id)?.error.clone() {
            Some(error) => {
                socket.reject(error.cause());
                Err(error)
            }
            None => socket.accept(&self.state.address.to_bytes()),
        };
        answered.inspect_err(|_| self.release_silently(id))?;
        // This comes after the answer, from which the client learns why each transport was ruled
        // out.
        if can_dial {
            self.state.dial_next(&mut self.uct, id);
        }
        Ok(id)
    }
}

impl State {
    /// Refuses new peers while those that have left fill the budget, since each brings new credit.
    pub(crate) fn review_admission(&mut self, uct: &mut Uct) {
        let refuses = !self.store.budget.admits_peers();
        if std::mem::replace(&mut self.refuses_peers, refuses) != refuses {
            let cause = "the worker's RUCX_UNEXPECTED_LIMIT is taken up by messages of departed peers \
                         that it has not received";
            let refusal = refuses.then(|| Error::new(Status::ExceedsLimit, cause));
            self.sockets.inbox.refusal().clone_from(&refusal);
            uct.refuse_connections(refusal);
        }
    }

    pub(crate) fn handle_socket_events(&mut self, uct: &mut Uct) {
        let queue = std::mem::take(&mut *self.sockets.inbox.queue());
        for event in queue {
            match event {
                SocketEvent::Call(request)
                    if self.sockets.listeners.get(request.listener().0).is_some() =>
                {
                    self.events.push_back(Event::ConnectionRequest(request));
                }
                SocketEvent::Call(_) => {}
                SocketEvent::Answer(id, reply) => self.on_answer(uct, id, reply),
                SocketEvent::Expiry(id) => self.on_expiry(uct, id),
                SocketEvent::Revoked(addresses) => self.announce_revocation(uct, &addresses),
                SocketEvent::AtomicsDue => self.on_atomics_due(uct),
            }
        }
    }

    /// Learns a dialled endpoint's sockets early: the listener's connection may overtake a lost answer.
    pub(super) fn note_sockets(&mut self, id: EndpointId) {
        if let Some((dial, _)) = self.sockets.dials.get(&id)
            && let Some(endpoint) = self.endpoints.get_mut(id.0)
        {
            endpoint.sockets = dial.addresses().map(Box::new);
        }
    }

    fn on_answer(&mut self, uct: &mut Uct, id: EndpointId, reply: Result<sockaddr::Reply>) {
        let (Some((_, timeout)), Some(endpoint)) =
            (self.sockets.dials.remove(&id), self.endpoints.get_mut(id.0))
        else {
            return;
        };
        let address = reply.and_then(|reply| {
            endpoint.sockets = Some(Box::new((reply.local_addr(), reply.peer_addr())));
            Address::from_bytes(reply.data())
        });
        match address {
            Ok(address) => self.reach(uct, id, &address, timeout),
            Err(error) => self.end_endpoint(uct, id, self.transports.add_failures(error)),
        }
    }
}
