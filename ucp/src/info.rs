//! Information about messages and endpoints, for users.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use rucx_ucs::{Error, Status};
use rucx_uct::Resource;

/// A tagged message's envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagInfo {
    /// The tag that it was sent with.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// The source of a [`MessageTruncated`](Status::MessageTruncated) error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Truncated {
    /// The message's tag; zero for an active message.
    pub tag: u64,
    /// Its true length.
    pub len: usize,
    /// The length of the buffer, which holds the start of the message.
    pub capacity: usize,
}

impl Truncated {
    /// What was truncated, if that is what `error` is about.
    pub fn of(error: &Error) -> Option<Self> {
        std::error::Error::source(error)?.downcast_ref().copied()
    }
}

impl fmt::Display for Truncated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a message of {} bytes does not fit in a buffer of {}", self.len, self.capacity)
    }
}

impl std::error::Error for Truncated {}

impl From<Truncated> for Error {
    #[cold]
    fn from(truncated: Truncated) -> Self {
        Error::new(Status::MessageTruncated, truncated.to_string()).with_source(truncated)
    }
}

/// What has gone through an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Tagged messages, active messages and pieces of the stream that have left.
    pub messages_sent: u64,
    /// Those that have arrived, in full or as an RTS.
    pub messages_received: u64,
    /// The bytes of data in the messages that have left.
    pub bytes_sent: u64,
    /// The bytes of data in those that have arrived.
    pub bytes_received: u64,
    /// The messages that were sent by rendezvous.
    pub rendezvous_sent: u64,
    /// The messages that were read straight from the sender's memory.
    pub direct_received: u64,
    /// The bytes that were put.
    pub bytes_put: u64,
    /// The bytes that gets asked for.
    pub bytes_got: u64,
    /// Atomic operations, signals included.
    pub atomics: u64,
    /// The puts, gets and atomics that needed the target's progress.
    pub emulated: u64,
    /// The receives, puts and gets whose data a device copied from one process to the other.
    pub by_device_ipc: u64,
    /// The bytes of the peer's puts that this side has stored. An access that an adapter or the
    /// peer's own mapping carries out is counted by the peer alone.
    pub peer_bytes_put: u64,
    /// The bytes of the peer's gets that this side has served.
    pub peer_bytes_got: u64,
    /// The peer's atomic operations that this side has applied.
    pub peer_atomics: u64,
}

/// One of the connections that an endpoint sends on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PathInfo {
    /// Its transport and device.
    pub resource: Resource,
    /// The bytes of large transfers that were sent on it.
    pub bulk_bytes: u64,
}

/// An endpoint's transport, paths and counters. `Display` prints a summary.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointInfo {
    /// The transport in use, or being tried. `None` until a listener has answered.
    pub transport: Option<&'static str>,
    /// The main connection, and then those that large transfers are striped over.
    pub paths: Vec<PathInfo>,
    /// Each transport that was passed over, and why.
    pub ruled_out: Vec<(String, Error)>,
    /// The id of the peer's worker; zero until it is known.
    pub peer_worker: u64,
    /// Whether the kernel has vouched that the peer is this user on this host.
    pub is_same_user: bool,
    /// This side's and the peer's socket address, for a connection that was dialled or accepted.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    /// Messages of at least this length go by rendezvous.
    pub rendezvous_threshold: usize,
    /// What has gone through.
    pub counters: Counters,
    pub(crate) latency_ns: f64,
    pub(crate) bandwidth: f64,
}

impl EndpointInfo {
    /// Roughly how long a message of `len` bytes takes to arrive, by the transport's attributes.
    pub fn estimate(&self, len: usize) -> Duration {
        let trips = if len < self.rendezvous_threshold { 1.0 } else { 3.0 };
        let seconds = trips * self.latency_ns * 1e-9 + len as f64 / self.bandwidth;
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }
}

impl fmt::Display for EndpointInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.paths.as_slice() {
            [] => f.write_str("no transport")?,
            [main] => write!(f, "{}", main.resource)?,
            [main, stripes @ ..] => {
                write!(f, "{}, striped over {} paths", main.resource, stripes.len())?
            }
        }
        self.ruled_out.iter().try_for_each(|(name, why)| write!(f, "\n  not {name}: {why}"))
    }
}
