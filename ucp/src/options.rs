//! The options of workers, connections and receives.

use std::net::SocketAddr;
use std::time::Duration;

use crate::EndpointId;
use crate::matcher::Pattern;

/// How to make a worker.
#[derive(Clone, Debug, Default)]
pub struct WorkerOptions {
    pub(crate) headroom: usize,
    pub(crate) alignment: usize,
    pub(crate) unbounded: bool,
}

impl WorkerOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Aligns the data of active messages to this power of two. It is never less than 16.
    #[must_use]
    pub fn alignment(self, bytes: usize) -> Self {
        Self { alignment: bytes, ..self }
    }

    /// Leaves this many bytes, for the receiver's own use, in front of the data of active messages
    /// and of pieces of a stream. See [`MessageInfo`](crate::raw::MessageInfo).
    #[must_use]
    pub fn headroom(self, bytes: usize) -> Self {
        Self { headroom: bytes, ..self }
    }

    /// Only logs a warning when unexpected messages pass `RUCX_UNEXPECTED_LIMIT`, instead of making
    /// senders wait, and lets any number of operations queue on an endpoint. MPI programs count on that.
    #[must_use]
    pub fn unbounded(self, unbounded: bool) -> Self {
        Self { unbounded, ..self }
    }
}

/// How to connect.
#[derive(Clone, Debug, Default)]
pub struct ConnectOptions {
    pub(crate) timeout: Option<Duration>,
    pub(crate) retry: bool,
    pub(crate) private_data: Vec<u8>,
    pub(crate) no_loopback: bool,
    pub(crate) local_addr: Option<SocketAddr>,
}

impl ConnectOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long the listener, and then each transport, may take. The default is `RUCX_CONNECT_TIMEOUT`.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// When dialling, keeps trying until the timeout while nobody listens.
    #[must_use]
    pub fn retry(self, retry: bool) -> Self {
        Self { retry, ..self }
    }

    /// When dialling, up to 1 KiB for the listener to see before it accepts.
    #[must_use]
    pub fn private_data(self, data: impl Into<Vec<u8>>) -> Self {
        Self { private_data: data.into(), ..self }
    }

    /// When dialling, the address that the listener is called from.
    #[must_use]
    pub fn local_addr(self, address: SocketAddr) -> Self {
        Self { local_addr: Some(address), ..self }
    }

    /// When a worker connects to itself, pairs this endpoint with the next or previous one that has
    /// this option. Otherwise such an endpoint is its own peer.
    #[must_use]
    pub fn no_loopback(self, no_loopback: bool) -> Self {
        Self { no_loopback, ..self }
    }
}

/// Which tagged messages a receive takes. A plain `u64` selects exactly that tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    tag: u64,
    mask: u64,
    pub(crate) source: EndpointId,
}

impl Selector {
    /// Every message.
    pub const ANY: Self = Self::masked(0, 0);

    /// The messages whose tag equals `tag` in the bits that are set in `mask`.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag, mask, source: EndpointId::NONE }
    }

    /// Only those that arrive on `endpoint`. The receive then fails if that peer closes or dies.
    #[inline]
    #[must_use]
    pub const fn tied_to(self, endpoint: EndpointId) -> Self {
        Self { source: endpoint, ..self }
    }

    #[inline]
    pub(crate) fn pattern(self) -> Pattern {
        Pattern { tag: self.tag, mask: self.mask, source: self.source.to_bits() }
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}
