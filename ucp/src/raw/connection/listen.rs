//! Meeting at a `host:port`. The socket carries the two workers' addresses and a random pairing,
//! after which both sides connect as they would by address.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rucx_ucs::net::{Credentials, Service};
use rucx_ucs::table::Table;
use rucx_ucs::wire::{Reader, put_block, random};
use rucx_ucs::{Error, Result, Status, Timer};
use rucx_uct::{Signaller, sockaddr};
use rustc_hash::FxHashMap;

use super::connect::{Pairing, Series};
use super::endpoint::Claim;
use super::{Core, EndpointId, Event, ListenerId, Net, State};
use crate::{Address, ConnectOptions, Context};

const MARK: u8 = b'C';
const VERSION: u8 = 1;
const MAX_PRIVATE_DATA: usize = 1024;
/// The most callers that wait for the worker's progress, or to be accepted. Each holds a descriptor.
pub(crate) const BACKLOG: usize = 256;

/// A caller that waits for an answer. Any worker can [accept](Core::accept) it; dropping rejects it.
#[derive(Debug)]
pub struct ConnectionRequest(Box<Caller>);

#[derive(Debug)]
struct Caller {
    listener: ListenerId,
    socket: sockaddr::Request,
    ordinal: u64,
    address: Address,
    private_data: Vec<u8>,
}

impl ConnectionRequest {
    fn parse(listener: ListenerId, socket: sockaddr::Request) -> Option<Self> {
        let read = |bytes| {
            let mut reader = Reader::new(bytes, "connection request");
            reader.expect_format(MARK, VERSION)?;
            Ok::<_, Error>((
                reader.u64()?,
                Address::from_bytes(reader.block()?)?,
                reader.block()?.to_vec(),
            ))
        };
        match read(socket.data()) {
            Ok((ordinal, address, private_data)) => {
                Some(Self(Box::new(Caller { listener, socket, ordinal, address, private_data })))
            }
            Err(error) => {
                socket.reject(error.cause());
                None
            }
        }
    }

    /// The listener that was called.
    pub fn listener(&self) -> ListenerId {
        self.0.listener
    }

    /// Where the call came from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.socket.peer_addr()
    }

    /// The caller's [private data](ConnectOptions::private_data).
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// Fails the caller's endpoint with [`Rejected`](Status::Rejected) and this reason.
    pub fn reject(self, reason: &str) {
        self.0.socket.reject(reason);
    }
}

enum Letter {
    Call(ConnectionRequest),
    Answer(EndpointId, Result<sockaddr::Reply>),
    Expiry(EndpointId),
}

/// What the async context leaves for the worker.
struct Mail {
    letters: Mutex<Vec<Letter>>,
    is_waiting: AtomicBool,
    /// What callers fail with, while they are refused.
    refusal: Mutex<Option<Error>>,
    signaller: Signaller,
}

impl Mail {
    fn letters(&self) -> MutexGuard<'_, Vec<Letter>> {
        self.letters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn refusal(&self) -> MutexGuard<'_, Option<Error>> {
        self.refusal.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, letter: Letter) {
        self.letters().push(letter);
        self.is_waiting.store(true, Ordering::SeqCst);
        self.signaller.signal();
    }
}

pub(super) struct Sockets {
    mail: Arc<Mail>,
    listeners: Table<Option<sockaddr::Listener>>,
    dials: FxHashMap<EndpointId, (sockaddr::PendingDial, Option<Duration>)>,
}

impl Sockets {
    pub(super) fn new(signaller: Signaller) -> Self {
        let mail = Arc::new(Mail {
            letters: Mutex::default(),
            is_waiting: AtomicBool::new(false),
            refusal: Mutex::default(),
            signaller,
        });
        Self { mail, listeners: Table::default(), dials: FxHashMap::default() }
    }

    #[inline(always)]
    pub(super) fn has_mail(&self) -> bool {
        self.mail.is_waiting.load(Ordering::Relaxed)
    }

    /// A timer that tells an endpoint when `timeout`, or else the connect timeout, has passed.
    pub(super) fn expiry(
        &self,
        context: &Context,
        endpoint: EndpointId,
        timeout: Option<Duration>,
    ) -> Timer {
        let mail = self.mail.clone();
        let timer =
            context.uct().async_context().timer(move || mail.post(Letter::Expiry(endpoint)));
        Instant::now()
            .checked_add(timeout.unwrap_or(context.config().connect_timeout()))
            .into_iter()
            .for_each(|due| timer.fire_at(due));
        timer
    }

    pub(super) fn hang_up(&mut self, endpoint: EndpointId) {
        self.dials.remove(&endpoint);
    }
}

impl Core {
    /// Listens on `address`, and says where: port 0 picks a free one. Callers come as
    /// [`Event::ConnectionRequest`].
    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let config = self.state.context.config();
        self.listen_with(address, Credentials::anyone(Service::Listener).and_secret(config))
    }

    /// Like [`listen`](Self::listen), for callers that prove
    /// [these credentials](ConnectOptions::credentials).
    pub fn listen_with(
        &mut self,
        address: SocketAddr,
        credentials: Credentials,
    ) -> Result<(ListenerId, SocketAddr)> {
        let (sockets, context) = (&mut self.state.sockets, self.state.context.uct());
        let (id, mail) = (ListenerId(sockets.listeners.insert(None)), sockets.mail.clone());
        let on_call = move |socket: sockaddr::Request| {
            let refusal = mail.refusal().clone();
            if let Some(refusal) = refusal {
                return socket.fail(&refusal);
            }
            if mail.letters().len() >= BACKLOG {
                return socket.reject("too many callers are waiting");
            }
            ConnectionRequest::parse(id, socket)
                .into_iter()
                .for_each(|request| mail.post(Letter::Call(request)));
        };
        let (events, config) = (context.async_context(), context.config());
        let listener = sockaddr::Listener::bind_with(events, config, credentials, address, on_call)
            .inspect_err(|_| drop(sockets.listeners.remove(id.0)))?;
        let address = listener.local_addr();
        *sockets.listeners.get_mut(id.0).ok_or(Status::NoElem)? = Some(listener);
        Ok((id, address))
    }

    /// Has other workers' new connections, by address or through a listener, fail with the status
    /// and cause of `refusal`, until this is called with `None`.
    ///
    /// Connections that are up go on, and so do this worker's own dials.
    pub fn refuse_connections(&mut self, refusal: Option<Error>) {
        self.state.refuse_connections(&mut self.net, refusal);
    }

    /// Closes a listener's port, and rejects the callers that have not been reported yet.
    pub fn stop_listening(&mut self, listener: ListenerId) {
        self.state.sockets.listeners.remove(listener.0);
        let is_its = |request: &ConnectionRequest| request.listener() == listener;
        self.state
            .sockets
            .mail
            .letters()
            .retain(|letter| !matches!(letter, Letter::Call(request) if is_its(request)));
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
        let (mail, context) = (state.sockets.mail.clone(), state.context.uct());
        match dial.start(context.async_context(), context.config(), move |reply| {
            mail.post(Letter::Answer(id, reply))
        }) {
            Ok(pending) => drop(state.sockets.dials.insert(id, (pending, options.timeout))),
            Err(error) => {
                self.abort(id);
                return Err(error);
            }
        }
        Ok(id)
    }

    /// Connects a caller to this worker, and claims the endpoint until it is closed or aborted.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        let Caller { socket, ordinal, address, .. } = *request.0;
        let pairing = Pairing { series: Series::Socket, ordinal: ordinal ^ 1 };
        if self.state.has_pairing(pairing) {
            return Err(Error::new(Status::AlreadyExists, "the caller has been accepted already"));
        }
        let id = self.state.add_endpoint(pairing, Claim::Claimed);
        let endpoint = self.state.endpoints.get_mut(id.0).ok_or(Status::NotConnected)?;
        endpoint.sockets = Some(Box::new((socket.local_addr(), socket.peer_addr())));
        let can_dial = self.state.plan_dials(&mut self.net, id, &address, None);
        let answered = match self.state.endpoint(id)?.error.clone() {
            Some(error) => {
                socket.reject(error.cause());
                Err(error)
            }
            None => socket.accept(&self.state.address.to_bytes()),
        };
        answered.inspect_err(|_| self.release_silently(id))?;
        // After the answer, from which the caller learns why its endpoint uses what it uses.
        if can_dial {
            self.state.dial_next(&mut self.net, id);
        }
        Ok(id)
    }
}

impl State {
    /// As [`Core::refuse_connections`].
    pub(super) fn refuse_connections(&self, net: &mut Net, refusal: Option<Error>) {
        self.sockets.mail.refusal().clone_from(&refusal);
        net.refuse_connections(refusal);
    }

    pub(super) fn read_socket_mail(&mut self, net: &mut Net) {
        if !self.sockets.has_mail() {
            return;
        }
        self.sockets.mail.is_waiting.swap(false, Ordering::SeqCst);
        let letters = std::mem::take(&mut *self.sockets.mail.letters());
        for letter in letters {
            match letter {
                Letter::Call(request)
                    if self.sockets.listeners.get(request.listener().0).is_some() =>
                {
                    self.events.push_back(Event::ConnectionRequest(request));
                }
                Letter::Call(_) => {}
                Letter::Answer(id, reply) => self.on_answer(net, id, reply),
                Letter::Expiry(id) => self.on_expiry(net, id),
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

    fn on_answer(&mut self, net: &mut Net, id: EndpointId, reply: Result<sockaddr::Reply>) {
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
            Ok(address) => self.reach(net, id, &address, timeout),
            Err(error) => self.end(net, id, self.transports.add_failures(error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use rucx_testkit::{patience, until};

    use super::*;
    use crate::Config;

    #[test]
    fn a_refusal_reaches_callers_by_address_and_by_port_until_it_is_lifted() {
        let context = Context::new(Config::default().with("TLS", "shm,tcp").unwrap()).unwrap();
        let (mut server, client) =
            (Core::new(&context, &Default::default()).unwrap(), context.worker().unwrap());
        let (_, port) = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = server.address().clone();
        server.refuse_connections(Some(Error::new(Status::ExceedsLimit, "too much is unread")));
        for endpoint in [client.connect(&address), client.dial(port)] {
            let error = endpoint.unwrap().connected().wait(patience()).unwrap_err();
            assert_eq!(error.status(), Status::ExceedsLimit, "{error}");
            assert!(error.cause().contains("too much is unread"), "{error}");
        }

        server.refuse_connections(None);
        client.connect(&address).unwrap().connected().wait(patience()).unwrap();
        let _dialled = client.dial(port).unwrap();
        until("the caller", || {
            server.progress();
            matches!(server.next_event(), Some(Event::ConnectionRequest(_)))
        });
    }
}
