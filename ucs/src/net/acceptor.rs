//! The listening side: accepts connections, and passes on only clients that complete the handshake.
//!
//! Unauthenticated clients cost a bounded number of file descriptors, seconds and log lines.
//! Running out of descriptors never causes a busy loop.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{Shutdown, shutdown};

use super::frame::protocol_error;
use super::handshake::{self, MAX_GREETING_BYTES, Ticket};
use super::task::{Io, TaskRef, Tasks, after, first};
use super::{Channel, Credentials, Kind, ListenSocket, MAX_BODY_BYTES, Packet, lock, sys};
use crate::fork::{CloseOnFork, Origin};
use crate::{AsyncContext, Config, Error, Interest, Result, Status, sleep_until_readable};

/// How many clients of one acceptor may be in their handshake at once.
pub const MAX_UNAUTHENTICATED: usize = 64;
/// How long a new connection is safe from eviction. Further ones wait in the listen backlog
/// meanwhile, so that real peers in a burst do not evict each other.
const GRACE: Duration = Duration::from_millis(100);
/// How long to wait when `accept` fails for want of a resource.
const FAILURE_PAUSE: Duration = Duration::from_millis(50);
/// How many connections to take before other handlers get a turn.
const BATCH: usize = 32;

/// An authenticated dialler that waits for the answer to its request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Client {
    /// The connection, on which to send an answer or a refusal.
    pub channel: Channel,
    /// What the dialler asks.
    pub request: Packet,
    /// The second connection, if the acceptor requires one.
    pub data_socket: Option<OwnedFd>,
}

/// Serves a listening socket until it is dropped, which frees the port at once.
pub struct Acceptor {
    tasks: Tasks,
    sockets: Vec<Arc<OwnedFd>>,
    origin: Origin,
}

/// How to make an [`Acceptor`].
#[must_use = "nothing happens until `start`"]
pub struct AcceptorBuilder {
    credentials: Credentials,
    timeout: Duration,
    data_socket: bool,
    on_exhaustion: Box<dyn Fn(&Error) + Send + Sync>,
}

type Admit = Box<dyn Fn(&Io, Client) + Send + Sync>;

/// What the tasks of an acceptor share.
struct Shared {
    rules: AcceptorBuilder,
    admit: Admit,
    arrivals: AtomicU64,
    /// By order of arrival.
    unauthenticated: Mutex<BTreeMap<u64, (Instant, TaskRef)>>,
    awaited: Mutex<HashMap<Ticket, (TaskRef, Option<Channel>)>>,
    refusals: AtomicU64,
    spare: Arc<ReservedFds>,
}

impl Acceptor {
    /// An acceptor for clients that authenticate with `credentials` within the connect timeout.
    pub fn builder(credentials: Credentials, config: &Config) -> AcceptorBuilder {
        let (timeout, on_exhaustion) = (config.connect_timeout(), Box::new(|_: &_| ()));
        AcceptorBuilder { credentials, timeout, data_socket: false, on_exhaustion }
    }

    /// The acceptor's task group. Tasks that are added to it end with the acceptor.
    pub fn tasks(&self) -> &Tasks {
        &self.tasks
    }
}

impl AcceptorBuilder {
    /// Whether each client must [open a second connection](super::Authenticated::open_data_socket).
    pub fn data_socket(self, data_socket: bool) -> Self {
        Self { data_socket, ..self }
    }

    /// Calls `report` whenever a client is refused because no descriptor is left.
    pub(crate) fn on_exhaustion(self, report: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { on_exhaustion: Box::new(report), ..self }
    }

    /// Starts to serve `socket`. `admit` gets each authenticated client, on the async context.
    pub fn start(
        self,
        events: &AsyncContext,
        socket: ListenSocket,
        admit: impl Fn(&Io, Client) + Send + Sync + 'static,
    ) -> Result<Acceptor> {
        let (arrivals, unauthenticated, awaited, refusals) = Default::default();
        let (rules, admit, spare) = (self, Box::new(admit), ReservedFds::shared()?);
        let shared =
            Arc::new(Shared { rules, admit, arrivals, unauthenticated, awaited, refusals, spare });
        let tasks = Tasks::new(events);
        let sockets: Vec<_> = socket.sockets.into_iter().map(Arc::new).collect();
        for socket in &sockets {
            let socket = CloseOnFork::new(Arc::clone(socket));
            tasks.prepare(|io| Arc::clone(&shared).listen(io, socket)).wake();
        }
        Ok(Acceptor { tasks, sockets, origin: Origin::here() })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        // Shut down explicitly: the async thread, or a child between fork and exec, may still hold
        // the socket.
        if !self.origin.is_inherited() {
            self.sockets.iter().for_each(|it| _ = shutdown(it.as_raw_fd(), Shutdown::Both));
        }
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acceptor").finish_non_exhaustive()
    }
}

impl fmt::Debug for AcceptorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AcceptorBuilder").field(&self.credentials).finish()
    }
}

/// Runs a closure when dropped, which is how a cancelled task cleans up.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Shared {
    async fn listen(self: Arc<Self>, io: Io, listener: CloseOnFork<Arc<OwnedFd>>) {
        loop {
            if let Err(error) = io.ready(&listener, Interest::Read).await {
                self.log(&error);
                io.sleep(FAILURE_PAUSE).await;
            }
            for _ in 0..BATCH {
                self.wait_for_room(&io).await;
                match sys::accept(&listener) {
                    Ok(socket) => {
                        self.spare.replenish();
                        self.start(&io, Channel::new(Arc::new(socket)));
                    }
                    Err(Errno::EAGAIN) => break,
                    // Its owner has shut it down.
                    Err(Errno::EINVAL) => return,
                    Err(Errno::ECONNABORTED | Errno::EINTR) => {}
                    Err(errno) => {
                        if !self.handle_accept_error(&listener, errno) {
                            io.sleep(FAILURE_PAUSE).await;
                        }
                        // At the descriptor limit, `accept` fails even when no connection is
                        // pending.
                        break;
                    }
                }
            }
        }
    }

    async fn wait_for_room(&self, io: &Io) {
        while lock(&self.unauthenticated).len() >= MAX_UNAUTHENTICATED
            && self.oldest_evictable().is_none()
        {
            io.sleep(GRACE / 50).await;
        }
    }

    fn oldest_evictable(&self) -> Option<TaskRef> {
        let unauthenticated = lock(&self.unauthenticated);
        let (arrived, task) = unauthenticated.values().next()?;
        (arrived.elapsed() >= GRACE).then(|| task.clone())
    }

    fn evict(&self) -> bool {
        let Some(task) = self.oldest_evictable() else { return false };
        self.log(&Error::new(Status::Busy, "it was the oldest of too many unfinished handshakes"));
        task.cancel();
        true
    }

    /// Deals with a failed `accept`, and says whether trying again at once makes sense.
    fn handle_accept_error(&self, listener: &OwnedFd, errno: Errno) -> bool {
        let error = Error::os("accept a connection", errno);
        if error.status() != Status::ExceedsLimit {
            self.log(&error);
            return false;
        }
        if !sleep_until_readable(listener.as_fd(), Duration::ZERO).unwrap_or(true) {
            return true;
        }
        // A handshake in progress will end, or grow old enough to be evicted.
        if !lock(&self.unauthenticated).is_empty() {
            return self.evict();
        }
        self.log(&error);
        (self.rules.on_exhaustion)(&error);
        self.spare.with_one_free(|| {
            sys::accept(listener).map(|it| Channel::new(Arc::new(it)).refuse(&error)).is_ok()
        })
    }

    fn start(self: &Arc<Self>, io: &Io, channel: Channel) {
        let arrival = self.arrivals.fetch_add(1, Relaxed);
        if lock(&self.unauthenticated).len() >= MAX_UNAUTHENTICATED {
            self.evict();
        }
        let task = io.prepare(|io| Arc::clone(self).serve(io, arrival, channel));
        lock(&self.unauthenticated).insert(arrival, (Instant::now(), task.clone()));
        task.run();
    }

    async fn serve(self: Arc<Self>, io: Io, arrival: u64, mut channel: Channel) {
        let timeout = self.rules.timeout;
        let outcome =
            io.within(after(timeout), self.authenticate(&io, arrival, &mut channel)).await;
        let expired = || Error::new(Status::TimedOut, format!("no handshake within {timeout:?}"));
        match outcome.unwrap_or_else(|| Err(expired())) {
            Ok(Accepted::Request(request, data_socket)) => {
                (self.admit)(&io, Client { channel, request, data_socket });
            }
            Ok(Accepted::Attach(ticket)) => self.attach(&ticket, channel),
            // A dialler drops its other attempts like this once one address has answered.
            Err(error)
                if matches!(error.status(), Status::ConnectionReset | Status::NotConnected) => {}
            // Ranks probe several ports, so this is routine. The client has been sent the error.
            Err(error) if error.status() == handshake::OTHER_SERVICE => {}
            Err(error) => {
                self.log(&error);
                // These errors come only from a rucx peer, so send it the reason.
                if matches!(error.status(), Status::Unsupported | Status::ExceedsLimit) {
                    channel.refuse(&error);
                }
            }
        }
    }

    async fn authenticate(&self, io: &Io, arrival: u64, channel: &mut Channel) -> Result<Accepted> {
        let unauthenticated = Finally(|| drop(lock(&self.unauthenticated).remove(&arrival)));
        let greeting = channel.receive(io, MAX_GREETING_BYTES).await?;
        let kind = if greeting.kind == Kind::Attach { Kind::Attach } else { Kind::Hello };
        let malformed = || protocol_error("sent a malformed greeting");
        let greeting = greeting.expect(kind).map_err(|_| malformed())?.bytes;
        if kind == Kind::Attach {
            return greeting.try_into().map(Accepted::Attach).map_err(|_| malformed());
        }
        let transcript = handshake::challenge(channel, &self.rules.credentials, &greeting)?;
        if !self.rules.data_socket {
            return Ok(Accepted::Request(transcript.receive_request(io, channel).await?, None));
        }

        let ticket = transcript.ticket();
        lock(&self.awaited).insert(ticket, (io.task(), None));
        let _awaited = Finally(|| drop(lock(&self.awaited).remove(&ticket)));
        let request = transcript.receive_request(io, channel).await?;
        drop(unauthenticated);
        let hang_up = async { Err(channel.receive(io, MAX_BODY_BYTES).await?.into_error()) };
        let data_socket = first(hang_up, self.data_socket(io, &ticket)).await?;
        Ok(Accepted::Request(request, Some(data_socket)))
    }

    async fn data_socket(&self, io: &Io, ticket: &Ticket) -> Result<OwnedFd> {
        let mut channel = io.until(|| lock(&self.awaited).get_mut(ticket)?.1.take()).await;
        channel.send(Kind::Attached, &[], &[])?;
        channel.into_socket()
    }

    fn attach(&self, ticket: &Ticket, channel: Channel) {
        let mut awaited = lock(&self.awaited);
        let Some((task, slot @ None)) = awaited.get_mut(ticket) else {
            return self.log(&protocol_error("has a ticket that belongs to no handshake"));
        };
        *slot = Some(channel);
        let task = task.clone();
        drop(awaited);
        task.run();
    }

    /// Logs the 1st, 2nd, 4th, 8th… refusal.
    fn log(&self, error: &Error) {
        let count = self.refusals.fetch_add(1, Relaxed) + 1;
        if count.is_power_of_two() {
            crate::log!(warn, "refused a connection ({count} so far): {error}");
        }
    }
}

/// The result of a handshake: a request, or a data socket for an earlier one.
enum Accepted {
    Request(Packet, Option<OwnedFd>),
    Attach(Ticket),
}

/// File descriptors that all acceptors hold in reserve, so that at the limit they can still accept
/// a connection and send it the error.
struct ReservedFds(Mutex<Vec<OwnedFd>>, Origin);

impl ReservedFds {
    /// More than one, because another thread may take a descriptor while it is released. With none
    /// left, diallers wait until one is free or they time out.
    const COUNT: usize = 4;

    fn shared() -> Result<Arc<Self>> {
        static SHARED: Mutex<Weak<ReservedFds>> = Mutex::new(Weak::new());
        let mut shared = lock(&SHARED);
        // A forked child's copy may be locked for ever.
        let ours = shared.upgrade().filter(|spare| !spare.1.is_inherited());
        let spare = ours.unwrap_or_else(|| Arc::new(Self(Mutex::default(), Origin::here())));
        *shared = Arc::downgrade(&spare);
        Self::refill(&mut lock(&spare.0)).map_err(|errno| Error::os("listen", errno))?;
        Ok(spare)
    }

    fn refill(held: &mut Vec<OwnedFd>) -> std::io::Result<()> {
        while held.len() < Self::COUNT {
            held.push(crate::descriptors::eventfd()?);
        }
        Ok(())
    }

    fn replenish(&self) {
        _ = Self::refill(&mut lock(&self.0));
    }

    fn with_one_free<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut held = lock(&self.0);
        held.pop();
        let outcome = work();
        // A descriptor that cannot be reopened now is retried at the next release or accept.
        _ = Self::refill(&mut held);
        outcome
    }
}
