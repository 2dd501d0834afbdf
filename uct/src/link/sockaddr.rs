//! Client-server wire-up at a `host:port`: one request and one reply, such as two workers'
//! addresses.
//!
//! A listener accepts anyone who can reach it, unless `RUCX_SECRET` is set on both sides. A client
//! can run an offline dictionary attack on the secret, so make it long and random. For another
//! rule, give both sides [`Credentials`]. Nothing here blocks, and callbacks run on the async
//! context, so they should not block either.
//!
//! ```
//! use std::sync::mpsc;
//!
//! use rucx_ucs::{AsyncContext, AsyncMode, Config};
//! use rucx_uct::sockaddr::{Dial, Listener};
//!
//! let (events, config) = (AsyncContext::new(AsyncMode::Thread)?, Config::default());
//! let listener = Listener::bind(&events, &config, ([127, 0, 0, 1], 0).into(), |request| {
//!     let reply = request.data().to_ascii_uppercase();
//!     request.accept(&reply).unwrap();
//! })?;
//!
//! let (sender, outcome) = mpsc::channel();
//! let _pending = Dial::new(listener.local_addr())
//!     .data(b"hello")
//!     .start(&events, &config, move |reply| sender.send(reply).unwrap())?;
//! assert_eq!(outcome.recv().unwrap()?.data(), b"HELLO");
//! # Ok::<(), rucx_ucs::Error>(())
//! ```

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rucx_ucs::config::{clean, parse_host_and_port};
use rucx_ucs::net::{
    Acceptor, Authenticated, Call, Channel, Client, Credentials, DeviceChoice, DialTarget,
    DialTimeout, Io, Kind, ListenSocket, Service, Tasks,
};
use rucx_ucs::{AsyncContext, Config, Error, Result, Status, spawn_without_signals};

use super::{MAX_PACKET_BYTES, lock};

/// The most bytes in a request or a reply.
pub const MAX_DATA: usize = MAX_PACKET_BYTES;

/// How long to wait before looking a name up again.
const RESOLVE_PAUSE: Duration = Duration::from_millis(250);

fn default_credentials(config: &Config) -> Credentials {
    Credentials::anyone(Service::Listener).and_secret(config)
}

fn check_size(data: &[u8]) -> Result<()> {
    match data.len() {
        0..=MAX_DATA => Ok(()),
        len => Err(Error::new(
            Status::InvalidParam,
            format!("{len} bytes of connection data are over the limit of {MAX_DATA}"),
        )),
    }
}

/// Listens until it is dropped, which frees its port at once.
pub struct Listener {
    address: SocketAddr,
    _acceptor: Acceptor,
}

impl Listener {
    /// Listens on `address` and hands each request to `on_request`.
    ///
    /// Port 0 picks a free one from `RUCX_TCP_PORT_RANGE`, and `[::]` takes IPv4 too. A port in use
    /// gives `Busy`.
    pub fn bind(
        events: &AsyncContext,
        config: &Config,
        address: SocketAddr,
        on_request: impl Fn(Request) + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::bind_with(events, config, default_credentials(config), address, on_request)
    }

    /// Like [`bind`](Self::bind), for clients that prove [these credentials](Dial::credentials).
    pub fn bind_with(
        events: &AsyncContext,
        config: &Config,
        credentials: Credentials,
        address: SocketAddr,
        on_request: impl Fn(Request) + Send + Sync + 'static,
    ) -> Result<Self> {
        let socket = ListenSocket::tcp(address, &credentials, config)?;
        let address = socket.local_addr().unwrap_or(address);
        let _acceptor =
            Acceptor::builder(credentials, config).start(events, socket, move |_, client| {
                Request::new(client, address).into_iter().for_each(&on_request);
            })?;
        Ok(Self { address, _acceptor })
    }

    /// Where it listens, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A client that waits for a reply. It holds a descriptor, and dropping it rejects the client.
///
/// It can be answered from any thread, and outlives its listener.
pub struct Request {
    /// `None` once answered.
    channel: Option<Channel>,
    data: Vec<u8>,
    client: SocketAddr,
    server: SocketAddr,
}

impl Request {
    /// `None` if the client has gone already, or sent too much.
    fn new(Client { channel, request, .. }: Client, listener: SocketAddr) -> Option<Self> {
        check_size(&request.bytes).ok()?;
        let local = channel.peer_is_same_user().then_some((listener, listener));
        let (server, client) = channel.addresses().or(local)?;
        Some(Self { channel: Some(channel), data: request.bytes, client, server })
    }

    /// What the client sent.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// The client's address. For a client that moved to the listener's Unix socket, this is the
    /// listener's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.client
    }

    /// The address of this host that the client connected to.
    pub fn local_addr(&self) -> SocketAddr {
        self.server
    }

    /// Sends the client `reply`. It gives `NotConnected` if the client is known to have given up.
    pub fn accept(mut self, reply: &[u8]) -> Result<()> {
        check_size(reply)?;
        let mut channel = self.channel.take().expect("only answering takes the channel");
        if !matches!(channel.try_receive(0), Ok(None)) {
            let cause = format!("the client at {} has stopped waiting", self.client);
            return Err(Error::new(Status::NotConnected, cause));
        }
        channel.send(Kind::Answer, &[reply], &[])?;
        if channel.unsent_frames() > 0 {
            return Err(Error::new(Status::NoMemory, "the kernel has no room for the reply"));
        }
        Ok(())
    }

    /// Makes the client fail with `Rejected` and `reason`.
    pub fn reject(self, reason: &str) {
        self.fail(&Error::new(Status::Rejected, reason.to_owned()));
    }

    /// Makes the client fail with the status and the cause of `error`.
    pub fn fail(mut self, error: &Error) {
        if let Some(mut channel) = self.channel.take() {
            channel.refuse(error);
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(channel) = &mut self.channel {
            channel
                .refuse(&Error::new(Status::Rejected, "the listener did not accept the request"));
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("client", &self.client).finish_non_exhaustive()
    }
}

/// A listener's acceptance.
#[derive(Clone, Debug)]
pub struct Reply {
    data: Vec<u8>,
    server: SocketAddr,
    client: SocketAddr,
}

impl Reply {
    /// What the listener's side passed to [`Request::accept`].
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// The address that answered.
    pub fn peer_addr(&self) -> SocketAddr {
        self.server
    }

    /// The local address of the connection.
    pub fn local_addr(&self) -> SocketAddr {
        self.client
    }
}

/// A request to be sent to a [`Listener`].
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `start`"]
pub struct Dial {
    destination: String,
    data: Vec<u8>,
    timeout: Option<Duration>,
    retry: bool,
    source: Option<SocketAddr>,
    credentials: Option<Credentials>,
}

/// A dial in progress. Dropping it abandons the dial, whose callback is then not started.
#[must_use = "dropping it abandons the dial"]
pub struct PendingDial {
    ends: Arc<Ends>,
    _tasks: Tasks,
}

/// The local and the peer address of the socket on which a request was last sent.
type Ends = Mutex<Option<(SocketAddr, SocketAddr)>>;

impl PendingDial {
    /// The local and the peer address, from before the listener gets the request.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        *lock(&self.ends)
    }
}

impl fmt::Debug for PendingDial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PendingDial")
    }
}

impl Dial {
    /// A dial to `destination`, such as `node7:13337`, `10.0.0.7:13337` or `[fd00::7]:13337`.
    pub fn new(destination: impl fmt::Display) -> Self {
        let destination = clean(&destination.to_string()).to_owned();
        Self {
            destination,
            data: Vec::new(),
            timeout: None,
            retry: false,
            source: None,
            credentials: None,
        }
    }

    /// What the request carries, at most [`MAX_DATA`] bytes.
    pub fn data(self, data: impl Into<Vec<u8>>) -> Self {
        Self { data: data.into(), ..self }
    }

    /// How long everything may take, up to the reply. The default is `RUCX_CONNECT_TIMEOUT`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Whether to keep trying until the timeout while nobody listens, or the name does not
    /// resolve. The default is not to.
    pub fn retry(self, retry: bool) -> Self {
        Self { retry, ..self }
    }

    /// The address to connect from. With port 0, or by default, the kernel chooses.
    pub fn local_addr(self, address: SocketAddr) -> Self {
        Self { source: Some(address), ..self }
    }

    /// What to prove to, and require of, a listener that was [bound with
    /// them](Listener::bind_with).
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(credentials), ..self }
    }

    /// Starts the dial. `on_outcome` runs once, on the async context.
    ///
    /// The outcome is `Unreachable` if no listener was found, `Rejected` if it refused or has
    /// another secret, and `TimedOut` if it took the request and did not reply.
    pub fn start(
        self,
        events: &AsyncContext,
        config: &Config,
        on_outcome: impl FnOnce(Result<Reply>) + Send + 'static,
    ) -> Result<PendingDial> {
        check_size(&self.data)?;
        parse_host_and_port(&self.destination)?;
        let timeout = DialTimeout::new(self.timeout, config, config.failure_timeout());
        let devices = DeviceChoice::for_control(config).unwrap_or_default();
        let credentials = self.credentials.clone().unwrap_or_else(|| default_credentials(config));
        let tasks = Tasks::new(events);
        let ends = Arc::<Ends>::default();
        let shared = Arc::clone(&ends);
        let run = |io| async move {
            on_outcome(self.run(&io, &credentials, &devices, &shared, timeout).await)
        };
        tasks.prepare(run).wake();
        Ok(PendingDial { ends, _tasks: tasks })
    }

    async fn run(
        &self,
        io: &Io,
        credentials: &Credentials,
        devices: &DeviceChoice,
        ends: &Ends,
        timeout: DialTimeout,
    ) -> Result<Reply> {
        let late = || format!("{} was not resolved in time", self.destination);
        let addresses = loop {
            let outcome = timeout.run(io, self.resolve(io)).await;
            match outcome.ok_or_else(|| Error::new(Status::Unreachable, late()))? {
                Err(_) if self.retry && timeout.pause(io, RESOLVE_PAUSE).await => {}
                outcome => break outcome?,
            }
        };
        let target = |remote| match self.source {
            None => devices.target(remote),
            source => DialTarget::Tcp { remote, source },
        };
        let targets = Vec::from_iter(addresses.into_iter().map(target));
        let call = Call::new(&targets, credentials, timeout).retry(self.retry);
        let note_ends = |authenticated: &Authenticated| *lock(ends) = authenticated.addresses();
        // The error names each address that was tried, but not the name that they came from.
        let is_name = self.destination.parse::<SocketAddr>().is_err();
        let explain = |error: Error| if is_name { error.context(&self.destination) } else { error };
        let (_, data) = call.send(io, &self.data, note_ends).await.map_err(explain)?;
        let (client, server) = lock(ends).ok_or(Status::ConnectionReset)?;
        Ok(Reply { data, server, client })
    }

    /// Looks a name up on a thread of its own, since that may block for seconds.
    async fn resolve(&self, io: &Io) -> Result<Vec<SocketAddr>> {
        let (host, port) = parse_host_and_port(&self.destination)?;
        if let Ok(address) = host.parse::<IpAddr>() {
            return Ok(vec![(address, port).into()]);
        }
        let ((sender, receiver), task, name) =
            (crossbeam::channel::bounded(1), io.task(), (host.to_owned(), port));
        spawn_without_signals("rucx-resolve", move || {
            if sender.send(name.to_socket_addrs()).is_ok() {
                task.wake();
            }
        })?;
        match io.until(move || receiver.try_recv().ok()).await {
            Ok(addresses) => Ok(addresses.collect()),
            Err(error) => {
                let error = Error::os(format_args!("resolve {}", self.destination), error);
                Err(error.with_status(Status::Unreachable))
            }
        }
    }
}
