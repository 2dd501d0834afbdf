//! Links: the control connections over which two interfaces wire up, and detect each other's end.
//!
//! Every transport but `self` uses this. A [`ConnectionManager`] listens and dials on the async
//! thread, through [`rucx_ucs::net`]. A [`Negotiator`] adds the transport's own part of the
//! handshake, and the worker learns the outcome through its mailbox, as a [`LinkEvent`].

mod established;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod manager;
mod pairing;
pub(crate) mod probe;
pub(crate) mod responder;
pub(crate) mod route;
mod router;
pub mod sockaddr;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::fork::CloseOnFork;
use rucx_ucs::net::{Credentials, Service};
pub(crate) use rucx_ucs::net::{Device, MAX_PACKET_BYTES, Packet, network_devices};
use rucx_ucs::{Error, Result, Status};

pub(crate) use self::established::{Link, Liveness, WeakLink};
pub(crate) use self::manager::ConnectionManager;
use crate::options::ConnectOptions;
use crate::sync::lock;

/// What an interface's address says about it. Whoever knows the token may connect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) worker: u64,
    pub(crate) interface: u64,
    pub(crate) token: [u8; 16],
}

impl Identity {
    pub(crate) fn peer(&self) -> Peer {
        Peer { worker: self.worker, interface: self.interface }
    }

    /// A worker's interfaces share a token, so the proof names the interface too.
    pub(crate) fn credentials(&self) -> Credentials {
        Credentials::token(Service::Interface, self.token).for_job(&self.interface.to_string())
    }
}

/// Leaves out the token, which must stay out of logs.
impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.peer().fmt(f)
    }
}

/// The public part of an [`Identity`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Peer {
    pub(crate) worker: u64,
    pub(crate) interface: u64,
}

/// Makes the connections of one interface.
pub(crate) trait Connector: Send {
    /// Makes other workers' dials fail with `refusal`. `None` accepts them again.
    fn set_refusal(&self, refusal: Option<Error>);

    /// What a peer needs, besides the identity, to dial this interface.
    fn route(&self) -> &[u8];

    /// Says without I/O why `route` cannot be dialled: `Unreachable`, or `InvalidAddr` if malformed.
    fn check_route(&self, route: &[u8]) -> Result<()>;

    /// How many pairs of devices are worth striping over. It is at least one.
    fn paths(&self, route: &[u8]) -> usize;

    /// Starts to connect, without blocking.
    ///
    /// One `Up` or `DialFailed` for the peer and key follows. If the peer's own dial with that key
    /// wins, or has already made a link that is up, that link's `Up` is the only event. An
    /// interface that dials itself gets two, one for each end.
    fn dial(&self, peer: Identity, route: &[u8], key: u128, options: &ConnectOptions)
    -> Result<()>;
}

/// A transport's own state, which the link only carries.
pub(crate) type Opaque = Box<dyn Any + Send>;

/// A transport's part of the handshake. `offer` runs on the thread that dials, the rest on the async
/// thread.
pub(crate) trait Negotiator: Send + Sync {
    /// The dialler's state and what it proposes. The packet may be sent more than once, but is
    /// answered at most once unless that connection is lost.
    fn offer(&self, options: &ConnectOptions) -> Result<(Opaque, Packet)>;

    /// The acceptor's session and its reply. An error travels back with its status and cause.
    fn answer(&self, offer: Packet) -> Result<(Opaque, Packet)>;

    /// Makes the dialler's session from the acceptor's reply.
    fn finish(&self, state: Opaque, answer: Packet) -> Result<Opaque>;

    /// A descriptor to add at the end of the offer or the answer, only if the peer is this user.
    fn same_user_fd(&self) -> Option<&OwnedFd> {
        None
    }

    /// Whether the acceptor's `Up` must wait until the dialler has run `finish`.
    fn needs_confirmation(&self) -> bool {
        false
    }

    /// A test of the data path that `session` will use, run before the dialler confirms. The
    /// dialler needs none for a path that is known to work. On the acceptor, `is_asked` says that
    /// the dialler has started one.
    fn probe(&self, _session: &Opaque, _is_asked: bool) -> Result<Option<Box<dyn probe::Probe>>> {
        Ok(None)
    }

    /// A handler for one link, which takes the place of `control` there. It may take the link's data
    /// socket, and so serve it before the worker has heard of the link.
    fn handler(
        &self,
        _link: WeakLink,
        _failure_timeout: Duration,
        _data_socket: &mut Option<CloseOnFork<TcpStream>>,
    ) -> Option<Arc<dyn LinkHandler>> {
        None
    }

    /// Handles a packet on an established link. An error fails the link.
    fn control(&self, _packet: Packet) -> Result<Reaction> {
        Err(Error::new(Status::IoError, "the peer sent an unexpected control packet"))
    }

    /// As `control`, for a packet whose descriptors could not be received because of `error`.
    fn control_without_fds(&self, _bytes: Vec<u8>, error: Error) -> Result<Reaction> {
        Err(error)
    }
}

/// A transport's state for one link. Its methods run on the async thread.
pub(crate) trait LinkHandler: Any + Send + Sync {
    /// As [`Negotiator::control`].
    fn control(&self, packet: Packet) -> Result<Reaction>;

    /// The link has ended, with no error if the peer said goodbye, and `Down` follows. The peer's
    /// host had been silent on it for `silence`.
    fn ended(&self, error: Option<&Error>, silence: Duration);

    /// How long the peer's host has been silent on the handler's own socket.
    fn silence(&self) -> Duration;

    /// TCP keepalive monitors the link again, until the next [traffic](WeakLink::note_traffic).
    fn became_idle(&self);
}

/// The result of handling a control packet.
#[derive(Default)]
pub(crate) struct Reaction {
    /// For the peer's `control`.
    pub(crate) reply: Option<Packet>,
    /// For this side's worker.
    pub(crate) notice: Option<Opaque>,
}

/// What links run over.
#[derive(Clone, Debug)]
pub(crate) enum Medium {
    /// An abstract Unix socket. The peer's process is watched too.
    Unix,
    /// TCP with keepalive.
    Tcp {
        /// `None` stands for every device that the settings allow.
        device: Option<String>,
        /// Whether each link comes with a second connection, which has no timeout.
        data_socket: bool,
    },
}

/// What a worker is told. A link's `Up` comes first, and only its handler's notices follow its `Down`.
#[derive(Debug)]
pub(crate) enum LinkEvent {
    Up {
        peer: Peer,
        key: u128,
        /// Whether this side's dial made the link.
        dialled: bool,
        /// The peer's, so empty if `dialled`.
        private_data: Vec<u8>,
        link: Link,
        session: Opaque,
    },
    /// As `Up`, in a simulated network.
    #[cfg(feature = "simulation")]
    Simulated {
        peer: Peer,
        key: u128,
        dialled: bool,
        private_data: Vec<u8>,
        link: u64,
        session: Opaque,
    },
    DialFailed {
        peer: Peer,
        key: u128,
        error: Error,
    },
    Notice {
        link: u64,
        notice: Opaque,
    },
    Down {
        link: u64,
        /// `None` if the peer said goodbye.
        error: Option<Error>,
    },
}
