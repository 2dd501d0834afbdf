//! An interface's listener and its dials.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use rucx_ucs::descriptors::duplicate;
use rucx_ucs::net::{
    Acceptor, Authenticated, Channel, Client, Credentials, DialTimeout, Failures, Io, Kind,
    MAX_BODY_BYTES, race_with_fallbacks,
};
use rucx_ucs::wire::{Reader, put_block};
use rucx_ucs::{AsyncContext, Config, Error, Result, Status};

use super::established::{Owner, PeerWatch};
use super::pairing::{Pair, PairingState, Pairings, pause_after_crossing};
use super::probe;
use super::responder::Responders;
use super::router::{DialPlan, Router};
use super::{Connector, Identity, Link, LinkEvent, Medium, Negotiator, Opaque, Packet, Peer, lock};
use crate::options::{ConnectOptions, MAX_PRIVATE_DATA};

/// Makes the links of one interface. Dropping it stops listening and abandons dials, but leaves
/// links that are up alone.
pub(crate) struct ConnectionManager {
    acceptor: Acceptor,
    router: Router,
    shared: Arc<Shared>,
}

/// What the tasks of a connection manager share.
struct Shared {
    own: Peer,
    medium: Medium,
    config: Config,
    owner: Arc<Owner>,
    pairings: Mutex<Pairings>,
    refusal: Mutex<Option<Error>>,
}

impl ConnectionManager {
    pub(crate) fn open(
        events: &AsyncContext,
        config: &Config,
        medium: Medium,
        identity: Identity,
        negotiator: Arc<dyn Negotiator>,
        responders: Option<Arc<Responders>>,
        post: impl Fn(LinkEvent) + Send + Sync + 'static,
    ) -> Result<Self> {
        let post = Box::new(post);
        Self::open_for(events, config, medium, identity, Owner { negotiator, responders, post })
    }

    pub(super) fn open_for(
        events: &AsyncContext,
        config: &Config,
        medium: Medium,
        identity: Identity,
        owner: Owner,
    ) -> Result<Self> {
        let credentials = identity.credentials();
        let (router, listener) = match &medium {
            Medium::Unix => Router::listen_unix()?,
            Medium::Tcp { device, data_socket } => {
                Router::listen_tcp(config, device.as_deref(), *data_socket, &credentials)?
            }
        };
        let shared = Arc::new(Shared {
            own: identity.peer(),
            medium,
            config: config.clone(),
            owner: Arc::new(owner),
            pairings: Mutex::default(),
            refusal: Mutex::default(),
        });
        let answering = Arc::clone(&shared);
        let acceptor = Acceptor::builder(credentials, config)
            .data_socket(shared.has_data_socket())
            .start(events, listener, move |io, client| {
                io.prepare(|io| Arc::clone(&answering).answer(io, client)).run();
            })?;
        Ok(Self { acceptor, router, shared })
    }
}

impl Connector for ConnectionManager {
    fn set_refusal(&self, refusal: Option<Error>) {
        *lock(&self.shared.refusal) = refusal;
    }

    fn route(&self) -> &[u8] {
        self.router.route()
    }

    fn check_route(&self, route: &[u8]) -> Result<()> {
        self.router.plan(route).map(drop)
    }

    fn paths(&self, route: &[u8]) -> usize {
        self.router.plan(route).map_or(1, |plan| plan.paths.len().max(1))
    }

    fn dial(
        &self,
        peer: Identity,
        route: &[u8],
        key: u128,
        options: &ConnectOptions,
    ) -> Result<()> {
        let plan = select_path(self.router.plan(route)?, options.path)?;
        let (state, offer) = self.shared.owner.negotiator.offer(options)?;
        let (private_data, outlasts_outages) =
            (options.private_data.clone(), options.outlasts_outages);
        let request = Request { from: self.shared.own, key, outlasts_outages, private_data };
        let failure_timeout = self.shared.failure_timeout(&request);
        let dial = Dial {
            shared: Arc::clone(&self.shared),
            pair: (peer.peer(), key),
            credentials: peer.credentials(),
            plan,
            request: request.pack(offer)?,
            timeout: DialTimeout::new(options.timeout, &self.shared.config, failure_timeout),
            failure_timeout,
        };
        let (pair, mut pairings) = (dial.pair, lock(&self.shared.pairings));
        match pairings.get(&pair) {
            Some(PairingState::Answered { .. }) => {
                pairings.replace(pair, PairingState::Answered { dialled: true });
                return Ok(());
            }
            Some(PairingState::Linked(_)) => return Ok(()),
            Some(_) => {
                let cause = "a connection to this peer with this key is being made already";
                return Err(Error::new(Status::AlreadyExists, cause));
            }
            None => {}
        }
        let task = self.acceptor.tasks().prepare(|io| dial.run(io, state));
        if pair.0 != self.shared.own {
            pairings.replace(pair, PairingState::Dialling(task.clone()));
        }
        drop(pairings);
        task.wake();
        Ok(())
    }
}

impl fmt::Debug for ConnectionManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionManager")
            .field("medium", &self.shared.medium)
            .finish_non_exhaustive()
    }
}

/// Keeps only the chosen path. With fewer than two paths, path 0 stands for all targets.
fn select_path(plan: DialPlan, path: Option<usize>) -> Result<DialPlan> {
    match path {
        Some(path) if path >= plan.paths.len().max(1) => {
            let count = plan.paths.len().max(1);
            let cause = format!("path {path} does not exist: there are {count} to this peer");
            Err(Error::new(Status::InvalidParam, cause))
        }
        Some(path) if plan.paths.len() > 1 => {
            Ok(DialPlan { targets: vec![plan.paths[path]], ..DialPlan::default() })
        }
        _ => Ok(plan),
    }
}

/// The header that a dialler sends in front of its transport's offer.
struct Request {
    from: Peer,
    key: u128,
    outlasts_outages: bool,
    private_data: Vec<u8>,
}

impl Request {
    fn pack(&self, offer: Packet) -> Result<Packet> {
        offer.check_size()?;
        self.check_size()?;
        let mut bytes = [self.from.worker, self.from.interface].map(u64::to_le_bytes).concat();
        bytes.extend(self.key.to_le_bytes());
        bytes.push(self.outlasts_outages.into());
        put_block(&mut bytes, &self.private_data);
        bytes.extend(offer.bytes);
        Ok(Packet { bytes, fds: offer.fds })
    }

    fn unpack(packet: Packet) -> Result<(Self, Packet)> {
        let mut reader = Reader::new(&packet.bytes, "connection request");
        let request = Self {
            from: Peer { worker: reader.u64()?, interface: reader.u64()? },
            key: u128::from_le_bytes(reader.array()?),
            outlasts_outages: reader.u8()? != 0,
            private_data: reader.block()?.to_vec(),
        };
        request.check_size()?;
        Ok((request, Packet { bytes: reader.rest().to_vec(), fds: packet.fds }))
    }

    fn check_size(&self) -> Result<()> {
        match self.private_data.len() {
            0..=MAX_PRIVATE_DATA => Ok(()),
            len => Err(Error::new(
                Status::InvalidParam,
                format!("{len} bytes of private data are over the limit of {MAX_PRIVATE_DATA}"),
            )),
        }
    }
}

impl Shared {
    fn has_data_socket(&self) -> bool {
        matches!(self.medium, Medium::Tcp { data_socket: true, .. })
    }

    fn failure_timeout(&self, request: &Request) -> Duration {
        let is_unlimited = request.outlasts_outages && !self.config.is_set("FAILURE_TIMEOUT");
        if is_unlimited { Duration::MAX } else { self.config.failure_timeout() }
    }

    async fn answer(self: Arc<Self>, io: Io, client: Client) {
        let Client { mut channel, request, data_socket, .. } = client;
        let (request, peer, mut session) = match self.negotiate(&mut channel, request) {
            Ok(Some(agreed)) => agreed,
            Ok(None) => return channel.send_last(Kind::Crossed, &[]),
            Err(error) => return channel.refuse(&error),
        };
        let pair = (request.from, request.key);
        if pair.0 != self.own {
            let own_dial = lock(&self.pairings).answered(pair);
            own_dial.inspect(|dial| dial.cancel());
        }
        let confirmed = self.confirmation(&io, &mut channel, &request, &mut session).await;
        let link = confirmed.and_then(|()| {
            Link::start(io.events(), Arc::clone(&self.owner), channel, peer, data_socket)
        });
        match link {
            Ok(link) => self.announce(pair, Some(request.private_data), link, session),
            Err(error) => {
                let progress = lock(&self.pairings).remove(&pair);
                if let Some(PairingState::Answered { dialled: true }) = progress {
                    (self.owner.post)(LinkEvent::DialFailed { peer: pair.0, key: pair.1, error });
                }
            }
        }
    }

    async fn confirmation(
        &self,
        io: &Io,
        channel: &mut Channel,
        request: &Request,
        session: &mut Opaque,
    ) -> Result<()> {
        if !self.owner.negotiator.needs_confirmation() {
            return Ok(());
        }
        let timeout = DialTimeout::new(None, &self.config, self.failure_timeout(request));
        timeout.watch(channel.socket());
        let answers = probe::answer_until_confirmed(io, channel, &*self.owner.negotiator, session);
        let late = || Error::new(Status::Unreachable, "the peer did not end the handshake in time");
        let outcome = timeout.run(io, answers).await.ok_or_else(late)?;
        outcome.inspect_err(|error| channel.refuse(error))
    }

    /// Sends the answer to `request`. `None` means that it collided with this side's own dial.
    fn negotiate(
        &self,
        channel: &mut Channel,
        request: Packet,
    ) -> Result<Option<(Request, PeerWatch, Opaque)>> {
        let (request, offer) = Request::unpack(request)?;
        if lock(&self.pairings).is_taken(&(request.from, request.key)) {
            return Ok(None);
        }
        // A refusal does not apply to a connection that this side is dialling too.
        let is_wanted = request.from.worker == self.own.worker
            || lock(&self.pairings).get(&(request.from, request.key)).is_some();
        if let Some(refusal) = lock(&self.refusal).clone().filter(|_| !is_wanted) {
            return Err(refusal);
        }
        let peer = PeerWatch::start(&self.medium, channel, self.failure_timeout(&request))?;
        let (session, answer) = self.owner.negotiator.answer(offer)?;
        let answer = self.for_peer(channel, &answer)?.unwrap_or(answer);
        answer.check_size()?;
        channel.send(Kind::Answer, &[&answer.bytes], &answer.fds)?;
        Ok(Some((request, peer, session)))
    }

    /// A copy of `packet` with the negotiator's descriptor for the same user, if the peer is to have one.
    fn for_peer(&self, channel: &Channel, packet: &Packet) -> Result<Option<Packet>> {
        let extra = self.owner.negotiator.same_user_fd().filter(|_| channel.peer_is_same_user());
        let Some(extra) = extra else { return Ok(None) };
        let fds = packet.fds.iter().chain([extra]).map(duplicate).collect::<Result<_, _>>();
        let fds = fds.map_err(|error| Error::os("pass a descriptor", error))?;
        Ok(Some(Packet { bytes: packet.bytes.clone(), fds }))
    }

    /// Posts `Up`. Only a link that this side accepted has `private_data`.
    fn announce(&self, pair: Pair, private_data: Option<Vec<u8>>, link: Link, session: Opaque) {
        let ((peer, key), dialled) = (pair, private_data.is_none());
        self.record(pair, PairingState::Linked(link.liveness()));
        let private_data = private_data.unwrap_or_default();
        (self.owner.post)(LinkEvent::Up { peer, key, dialled, private_data, link, session });
    }

    fn record(&self, pair: Pair, progress: PairingState) {
        if pair.0 != self.own {
            lock(&self.pairings).replace(pair, progress);
        }
    }
}

struct Dial {
    shared: Arc<Shared>,
    pair: Pair,
    credentials: Credentials,
    plan: DialPlan,
    request: Packet,
    timeout: DialTimeout,
    failure_timeout: Duration,
}

/// A connection whose request has been sent. Dropping it sends the acceptor a goodbye.
struct PendingRequest(Option<Authenticated>);

impl Drop for PendingRequest {
    fn drop(&mut self) {
        if let Some(authenticated) = &mut self.0 {
            authenticated.channel.send_last(Kind::Goodbye, &[]);
        }
    }
}

struct Answered {
    channel: Channel,
    answer: Packet,
    peer: PeerWatch,
    data_socket: Option<OwnedFd>,
}

impl Dial {
    async fn run(self, io: Io, state: Opaque) {
        let outcome = match self.obtain_answer(&io).await {
            Ok(answered) => self.finish(&io, state, answered).await,
            Err(error) => Err(error),
        };
        if let Err(error) = outcome {
            lock(&self.shared.pairings).remove(&self.pair);
            let (peer, key) = self.pair;
            (self.shared.owner.post)(LinkEvent::DialFailed { peer, key, error });
        }
    }

    async fn obtain_answer(&self, io: &Io) -> Result<Answered> {
        let (DialPlan { targets, fallbacks, .. }, mut crossings, mut redials) = (&self.plan, 0, 0);
        loop {
            let authenticated =
                race_with_fallbacks(io, targets, fallbacks, &self.credentials, &self.timeout).await;
            let authenticated = authenticated.map_err(|failures| self.unreachable(failures))?;
            let target = authenticated.target();
            if let Some((local, _)) =
                authenticated.addresses().filter(|_| fallbacks.contains(&target))
            {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    rucx_ucs::log!(
                        warn,
                        "no device that NET_DEVICES allows leads to {target}, so that traffic \
                         leaves from {}",
                        local.ip()
                    );
                });
            }
            self.shared.record(self.pair, PairingState::Requested);
            let outcome = self.timeout.run(io, self.ask(io, authenticated)).await;
            self.shared.record(self.pair, PairingState::Dialling(io.task()));
            let error = match outcome {
                Some(Ok(Some(answered))) => return Ok(answered),
                Some(Ok(None)) => {
                    let pause = pause_after_crossing(self.shared.own, self.pair.0, crossings);
                    crossings += 1;
                    if self.timeout.pause(io, pause).await {
                        continue;
                    }
                    Error::new(Status::Busy, "the peer still has a connection with this key")
                }
                Some(Err(error)) if error.status() != Status::ConnectionReset => return Err(error),
                // The peer has authenticated, so it was only overloaded. If it has died, the next
                // try fails.
                Some(Err(error)) => {
                    let pause = Duration::from_millis(1 << redials.min(7));
                    redials += 1;
                    if self.timeout.pause(io, pause).await {
                        continue;
                    }
                    error
                }
                None => Error::new(Status::TimedOut, "the handshake did not end in time"),
            };
            return Err(self.unreachable(Failures(vec![(target, error)])));
        }
    }

    /// Sends the request. `None` means that it collided with the peer's dial.
    async fn ask(&self, io: &Io, authenticated: Authenticated) -> Result<Option<Answered>> {
        let peer =
            PeerWatch::start(&self.shared.medium, &authenticated.channel, self.failure_timeout)?;
        let mut pending = PendingRequest(None);
        let authenticated = pending.0.insert(authenticated);
        authenticated.send_request(
            self.shared
                .for_peer(&authenticated.channel, &self.request)?
                .as_ref()
                .unwrap_or(&self.request),
        )?;
        let data_socket = if self.shared.has_data_socket() {
            Some(authenticated.open_data_socket(io).await?)
        } else {
            None
        };
        let channel = &mut authenticated.channel;
        let frame = channel.receive(io, MAX_BODY_BYTES).await?;
        if frame.kind == Kind::Crossed {
            return Ok(None);
        }
        let answer = frame.expect(Kind::Answer).inspect_err(|error| channel.refuse(error))?;
        Ok(pending.0.take().map(|Authenticated { channel, .. }| Answered {
            channel,
            answer,
            peer,
            data_socket,
        }))
    }

    async fn finish(&self, io: &Io, state: Opaque, answered: Answered) -> Result<()> {
        let Answered { mut channel, answer, peer, data_socket } = answered;
        let owner = Arc::clone(&self.shared.owner);
        let session =
            owner.negotiator.finish(state, answer).inspect_err(|it| channel.refuse(it))?;
        let probe = owner.negotiator.probe(&session, false).inspect_err(|it| channel.refuse(it))?;
        if let Some(probe) = probe {
            // The peer has answered this dial, so no dial of its own may replace it meanwhile.
            self.shared.record(self.pair, PairingState::Requested);
            let late = || Error::new(Status::Unreachable, "the handshake did not end in time");
            let outcome = self.timeout.run(io, probe::run(io, &mut channel, probe)).await;
            outcome.unwrap_or_else(|| Err(late())).inspect_err(|error| channel.refuse(error))?;
        }
        if owner.negotiator.needs_confirmation() {
            channel.send(Kind::Confirm, &[], &[])?;
        }
        let link = Link::start(io.events(), owner, channel, peer, data_socket)?;
        self.shared.announce(self.pair, None, link, session);
        Ok(())
    }

    fn unreachable(&self, mut failures: Failures) -> Error {
        let shadowed =
            Error::new(Status::Unreachable, "not tried, as this side has that address too");
        failures.0.extend(self.plan.shadowed.iter().map(|&target| (target, shadowed.clone())));
        failures.into_error().context("cannot reach the peer")
    }
}
