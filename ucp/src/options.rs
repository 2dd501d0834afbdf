//! The options of workers and connections.

use std::net::SocketAddr;
use std::time::Duration;

use rucx_ucs::net::Credentials;

/// How to make a worker.
#[derive(Clone, Debug, Default)]
pub struct WorkerOptions {
    pub(crate) headroom: usize,
    pub(crate) alignment: usize,
    pub(crate) unbounded: bool,
    pub(crate) passive_targets: bool,
    pub(crate) logs_traffic: bool,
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

    /// Has this worker's emulated atomics on host memory complete at a target that makes no progress:
    /// after about 10 ms, they are sent to its async thread. A timer wakes this worker meanwhile.
    /// They still wait behind emulated puts, and on `ud`.
    #[must_use]
    pub fn passive_targets(self, passive_targets: bool) -> Self {
        Self { passive_targets, ..self }
    }

    /// Logs each endpoint's [counters](crate::Counters) at the level `info`, when it or the worker
    /// ends. That includes the endpoints that only a peer has made.
    #[must_use]
    pub fn log_traffic(self, logs_traffic: bool) -> Self {
        Self { logs_traffic, ..self }
    }
}

/// How to connect.
#[derive(Clone, Debug, Default)]
pub struct ConnectOptions {
    pub(crate) timeout: Option<Duration>,
    pub(crate) retry: bool,
    pub(crate) private_data: Vec<u8>,
    pub(crate) no_loopback: bool,
    pub(crate) outlasts_outages: bool,
    pub(crate) local_addr: Option<SocketAddr>,
    pub(crate) credentials: Option<Credentials>,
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

    /// When dialling, what to prove to, and demand of, a listener that
    /// [has credentials](crate::raw::Core::listen_with).
    #[must_use]
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(credentials), ..self }
    }

    /// Has both ends wait for a silent host as long as TCP does, except an
    /// end whose `RUCX_FAILURE_TIMEOUT` is set. It suits a program that cannot recover from a failed peer.
    #[must_use]
    pub fn outlast_outages(self, outlasts_outages: bool) -> Self {
        Self { outlasts_outages, ..self }
    }

    /// When a worker connects to itself, pairs this endpoint with the next or previous one that has
    /// this option. Otherwise such an endpoint is its own peer.
    #[must_use]
    pub fn no_loopback(self, no_loopback: bool) -> Self {
        Self { no_loopback, ..self }
    }
}
