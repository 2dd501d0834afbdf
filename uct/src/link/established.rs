//! An established link: a control connection that carries packets, and reports its end exactly
//! once.

use std::fmt;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, shutdown};
use rucx_ucs::fork::{CloseOnFork, Origin};
use rucx_ucs::net::{Channel, Frame, Kind, Watchdog};
use rucx_ucs::{AsyncContext, Error, Interest, Result, Status, Timer, Watch};

use super::responder::{Answer, LazyResponder, LinkResponder, Responders};
use super::{
    LinkEvent, LinkHandler, MAX_PACKET_BYTES, Medium, Negotiator, Opaque, Packet, Reaction, lock,
};

/// How many packets may wait for a peer that does not read.
const MAX_UNSENT: usize = 1024;
/// How many packets to read before other handlers get a turn.
const BATCH: usize = 64;

/// Where a link's packets and events go.
pub(super) struct Owner {
    pub(super) negotiator: Arc<dyn Negotiator>,
    pub(super) responders: Option<Arc<Responders>>,
    pub(super) post: Box<dyn Fn(LinkEvent) + Send + Sync>,
}

/// One end of a control connection. Dropping it says goodbye and closes it, without waiting
/// for the peer.
pub(crate) struct Link {
    shared: Arc<Shared>,
    data_socket: Option<CloseOnFork<TcpStream>>,
    is_same_user: bool,
    origin: Origin,
}

struct Shared {
    id: u64,
    owner: Arc<Owner>,
    handler: Option<Arc<dyn LinkHandler>>,
    responder: LazyResponder,
    /// Held from the handling of a request until its answer is sent, so that no goodbye is sent in
    /// between.
    answering: Mutex<()>,
    aborted: AtomicBool,
    ended: AtomicBool,
    /// Fires when the watchdog is due or, on a Unix socket, when passing descriptors is to be
    /// retried.
    timer: Timer,
    /// `None` once the link has ended.
    open: Mutex<Option<Open>>,
}

struct Open {
    channel: Channel,
    interest: Interest,
    watch: Watch,
    /// Only a link over TCP has one.
    watchdog: Option<Watchdog>,
    _process_watch: Option<Watch>,
}

/// How the peer's death is detected.
pub(super) struct PeerWatch {
    /// Over a Unix socket, a descriptor for the peer's process.
    process: Option<OwnedFd>,
    failure_timeout: Duration,
}

impl PeerWatch {
    pub(super) fn start(
        medium: &Medium,
        channel: &Channel,
        failure_timeout: Duration,
    ) -> Result<Self> {
        let process = if matches!(medium, Medium::Unix) { channel.peer_process()? } else { None };
        Ok(Self { process, failure_timeout })
    }
}

/// A weak reference that tells whether a link is still up.
pub(crate) struct Liveness(Weak<Shared>);

impl Liveness {
    pub(super) fn is_up(&self) -> bool {
        self.0.upgrade().is_some_and(|shared| !shared.ended.load(Relaxed))
    }

    /// As `is_up`, but also polls the socket, since the async context may not be running.
    pub(crate) fn is_peer_connected(&self) -> bool {
        let socket =
            |shared: Arc<Shared>| Some(lock(&shared.open).as_ref()?.channel.socket().clone());
        self.0.upgrade().and_then(socket).is_some_and(|socket| {
            let hang_up = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
            poll(&mut [PollFd::new(socket.as_fd(), hang_up)], PollTimeout::ZERO) != Ok(1)
        })
    }
}

/// A link as its handler uses it, from any thread. Once the link is dropped, this does nothing.
pub(crate) struct WeakLink(Weak<Shared>);

impl WeakLink {
    /// As [`Link::send`].
    pub(crate) fn send(&self, packet: Packet) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |shared| shared.send(&packet))
    }

    /// Sends a request to the peer's responder, as `send` does a packet to its negotiator.
    pub(crate) fn request(&self, packet: Packet) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |shared| shared.send_as(Kind::Request, &packet))
    }

    /// What answers the peer's requests, if the worker has responders.
    pub(crate) fn responder(&self) -> Option<Arc<dyn LinkResponder>> {
        let shared = self.0.upgrade()?;
        Some(shared.responder.get(shared.owner.responders.as_ref()?).clone())
    }

    /// Posts a notice for this side's worker.
    pub(crate) fn notify(&self, notice: Opaque) {
        if let Some(shared) = self.0.upgrade() {
            (shared.owner.post)(LinkEvent::Notice { link: shared.id, notice });
        }
    }

    /// How long the peer's host has been silent on a link that is up. Otherwise zero.
    pub(crate) fn silence(&self) -> Duration {
        let silence = self.0.upgrade().and_then(|it| lock(&it.open).as_ref().map(Open::silence));
        silence.unwrap_or_default()
    }

    /// Makes the [handler's socket](LinkHandler::silence) count as a sign of life, until the link
    /// has [become idle](LinkHandler::became_idle).
    pub(crate) fn note_traffic(&self) {
        if let Some(shared) = self.0.upgrade()
            && let Some(open) = &mut *lock(&shared.open)
        {
            open.update_watchdog(&shared.timer, Watchdog::note_traffic);
        }
    }
}

impl Link {
    /// Must run on the async thread, so that the caller can post `Up` before any other event.
    pub(super) fn start(
        events: &AsyncContext,
        owner: Arc<Owner>,
        channel: Channel,
        peer: PeerWatch,
        data_socket: Option<OwnedFd>,
    ) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (id, (aborted, ended, open)) = (NEXT_ID.fetch_add(1, Relaxed), Default::default());
        let mut data_socket = data_socket.map(|socket| CloseOnFork::new(socket.into()));
        let shared = Arc::new_cyclic(|link: &Weak<Shared>| {
            let (weak, timeout) = (WeakLink(link.clone()), peer.failure_timeout);
            let handler = owner.negotiator.handler(weak, timeout, &mut data_socket);
            let link = link.clone();
            let timer = events.timer(move || drop(link.upgrade().inspect(|it| it.on_timer())));
            Shared {
                id,
                owner,
                handler,
                responder: LazyResponder::default(),
                answering: Mutex::default(),
                aborted,
                ended,
                timer,
                open,
            }
        });
        let watch = |fd, interest, handler: fn(&Shared)| {
            let shared = Arc::downgrade(&shared);
            events.watch(fd, interest, move || drop(shared.upgrade().inspect(|it| handler(it))))
        };
        let (interest, is_same_user) = (channel.interest(), channel.peer_is_same_user());
        let mut open = Open {
            watch: watch(Arc::clone(channel.socket()), interest, |link| _ = link.serve())?,
            _process_watch: (peer.process.map(Arc::new))
                .map(|process| watch(process, Interest::Read, Shared::peer_exited))
                .transpose()?,
            watchdog: channel.watchdog(peer.failure_timeout)?,
            channel,
            interest,
        };
        // The end of the handshake may not have been acknowledged.
        open.update_watchdog(&shared.timer, Watchdog::note_traffic);
        *lock(&shared.open) = Some(open);
        Ok(Self { shared, data_socket, is_same_user, origin: Origin::here() })
    }

    pub(crate) fn liveness(&self) -> Liveness {
        Liveness(Arc::downgrade(&self.shared))
    }

    pub(crate) fn downgrade(&self) -> WeakLink {
        WeakLink(Arc::downgrade(&self.shared))
    }

    /// Unique in the process.
    pub(crate) fn id(&self) -> u64 {
        self.shared.id
    }

    /// Whether the kernel says that the peer is this process's user, on this host.
    pub(crate) fn is_same_user(&self) -> bool {
        self.is_same_user
    }

    /// Whether this is a forked child's copy, which must not end its parent's connection.
    fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Sends `packet` to the peer's negotiator without blocking.
    ///
    /// A full queue gives `NoResource`. A link that has ended drops the packet: `Down` says why.
    pub(crate) fn send(&self, packet: Packet) -> Result<()> {
        self.shared.send(&packet)
    }

    /// Makes the peer see a failure, not a goodbye, when this is dropped.
    pub(crate) fn abort(&self) {
        self.shared.aborted.store(true, Relaxed);
    }

    /// What the negotiator's `handler` made for this link.
    pub(crate) fn handler<T: LinkHandler>(&self) -> Option<Arc<T>> {
        let handler: Arc<dyn std::any::Any + Send + Sync> = self.shared.handler.clone()?;
        handler.downcast().ok()
    }

    /// The second connection, which is non-blocking and sends without delay, unless a handler took it.
    #[cfg_attr(not(test), expect(dead_code, reason = "tcp's handler always does"))]
    pub(crate) fn take_data_socket(&mut self) -> Option<CloseOnFork<TcpStream>> {
        self.data_socket.take()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let open = {
            let _answering = lock(&self.shared.answering);
            self.shared.close()
        };
        if let Some(mut open) = open {
            if !self.shared.aborted.load(Relaxed) {
                open.channel.send_last(Kind::Goodbye, &[]);
            }
            open.hang_up();
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Link").field(&self.id()).finish()
    }
}

impl Open {
    fn silence(&self) -> Duration {
        self.channel.silence()
    }

    fn update_watchdog(&mut self, timer: &Timer, note: impl FnOnce(&mut Watchdog, &Arc<OwnedFd>)) {
        let Some(watchdog) = &mut self.watchdog else { return };
        let earlier = watchdog.due();
        note(watchdog, self.channel.socket());
        if let Some(due) = watchdog.due().filter(|&due| Some(due) != earlier) {
            timer.fire_at(due);
        }
    }

    fn update_interest(&mut self, timer: &Timer) -> Result<()> {
        self.channel.retry_at().inspect(|&time| timer.fire_at(time));
        let wanted = self.channel.interest();
        if std::mem::replace(&mut self.interest, wanted) == wanted {
            return Ok(());
        }
        self.watch.set_interest(wanted)
    }

    fn next_frame(&mut self, timer: &Timer) -> Result<Option<Frame>> {
        self.channel.flush()?;
        self.update_interest(timer)?;
        self.channel.try_receive(MAX_PACKET_BYTES)
    }

    /// Shuts the socket down. The peer would not notice a plain close while a forked child holds a
    /// copy.
    fn hang_up(self) {
        // It fails only if the connection is gone already.
        _ = shutdown(self.channel.socket().as_raw_fd(), Shutdown::Write);
    }
}

impl Shared {
    fn send(&self, packet: &Packet) -> Result<()> {
        self.send_as(Kind::Control, packet)
    }

    fn send_as(&self, kind: Kind, packet: &Packet) -> Result<()> {
        packet.check_size()?;
        let Some(open) = &mut *lock(&self.open) else { return Ok(()) };
        if open.channel.unsent_frames() >= MAX_UNSENT {
            return Err(Status::NoResource.into());
        }
        open.channel.send(kind, &[&packet.bytes], &packet.fds)?;
        open.update_watchdog(&self.timer, |it, socket| it.note_write(socket, packet.bytes.len()));
        open.update_interest(&self.timer)
    }

    fn on_timer(&self) {
        if lock(&self.open).as_ref().is_some_and(|open| open.channel.retry_at().is_some()) {
            self.serve();
        }
        self.check_host();
    }

    fn check_host(&self) {
        let elsewhere = self.handler.as_ref().map_or(Duration::MAX, |handler| handler.silence());
        let mut locked = lock(&self.open);
        let Some(Open { channel, watchdog: Some(watchdog), .. }) = &mut *locked else { return };
        match watchdog.check(channel.socket(), elsewhere).map(|()| watchdog.due()) {
            Ok(Some(due)) => self.timer.fire_at(due),
            Ok(None) => self.handler.iter().for_each(|handler| handler.became_idle()),
            Err(error) => {
                channel.reset_on_close();
                drop(locked);
                self.end(Some(error));
            }
        }
    }

    /// Handles a batch of frames, and says whether there may be more.
    fn serve(&self) -> bool {
        (0..BATCH).all(|_| {
            let frame =
                lock(&self.open).as_mut().map_or(Ok(None), |open| open.next_frame(&self.timer));
            let outcome = frame.and_then(|it| it.map_or(Ok(false), |frame| self.handle(frame)));
            outcome.map_err(|error| self.end(Some(error))).unwrap_or(false)
        })
    }

    /// Says whether the link goes on.
    fn handle(&self, frame: Frame) -> Result<bool> {
        let negotiator = &self.owner.negotiator;
        let reaction = match frame.kind {
            Kind::Request if let Some(responders) = &self.owner.responders => {
                let Some(context) = responders.context.upgrade() else { return Ok(true) };
                let request = frame.expect(Kind::Request)?;
                let _answering = lock(&self.answering);
                if self.ended.load(Relaxed) {
                    return Ok(false);
                }
                let answer = self.responder.get(responders).respond(&context, &request.bytes)?;
                return self.reply(Kind::Answer, &answer.into()).map(|()| true);
            }
            Kind::Answer if self.owner.responders.is_some() => {
                let answer = Answer(frame.expect(Kind::Answer)?.bytes.into());
                Reaction { reply: None, notice: Some(Box::new(answer)) }
            }
            Kind::Control => match frame.open() {
                Ok(packet) => match &self.handler {
                    Some(handler) => handler.control(packet)?,
                    None => negotiator.control(packet)?,
                },
                Err((bytes, error)) => negotiator.control_without_fds(bytes, error)?,
            },
            Kind::Goodbye => {
                self.end(None);
                return Ok(false);
            }
            Kind::Refusal => return Err(frame.into_error().with_status(Status::ConnectionReset)),
            _ => return Err(frame.into_error()),
        };
        if let Some(notice) = reaction.notice {
            (self.owner.post)(LinkEvent::Notice { link: self.id, notice });
        }
        reaction.reply.map_or(Ok(()), |reply| self.reply(Kind::Control, &reply)).map(|()| true)
    }

    fn reply(&self, kind: Kind, packet: &Packet) -> Result<()> {
        match self.send_as(kind, packet) {
            Err(error) if error.is_no_resource() => Err(Error::new(
                Status::ExceedsLimit,
                "the peer sends control requests but does not read the replies",
            )),
            outcome => outcome,
        }
    }

    fn peer_exited(&self) {
        // Read first, since its goodbye may be queued. This handler runs again while there is more
        // to read.
        if !self.serve() {
            let cause = "the peer's process ended without closing the connection";
            self.end(Some(Error::new(Status::ConnectionReset, cause)));
        }
    }

    fn end(&self, error: Option<Error>) {
        let Some(mut open) = self.close() else { return };
        let error = error.map(|error| match &open.watchdog {
            Some(watchdog) => watchdog.explain(error, open.silence()),
            None => error,
        });
        if let Some(error) = error.as_ref().filter(|error| !error.status().is_peer_failure()) {
            open.channel.refuse(error);
        }
        if let Some(handler) = &self.handler {
            handler.ended(error.as_ref(), open.silence());
        }
        // After a timeout the socket is reset. A FIN would look like a sign of life.
        if error.as_ref().is_none_or(|error| error.status() != Status::EndpointTimeout) {
            open.hang_up();
        }
        (self.owner.post)(LinkEvent::Down { link: self.id, error });
    }

    fn close(&self) -> Option<Open> {
        self.ended.store(true, Relaxed);
        lock(&self.open).take()
    }
}
