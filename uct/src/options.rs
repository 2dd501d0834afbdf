//! The options of interfaces and connections.

use std::time::Duration;

/// The most private data that a connection carries.
pub(crate) const MAX_PRIVATE_DATA: usize = 256;

bitflags::bitflags! {
    /// The halves of an interface's work that `progress` does.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Directions: u8 {
        /// Completing sends and retrying those that found no resource.
        const SEND = 1;
        /// Delivering what arrives.
        const RECEIVE = 1 << 1;
    }
}

/// Which interface to open, and how.
#[derive(Clone, Debug)]
pub struct InterfaceOptions {
    pub(crate) transport: String,
    pub(crate) device: Option<String>,
    pub(crate) headroom: usize,
    pub(crate) retain_limit: usize,
    pub(crate) cpus: Vec<usize>,
    pub(crate) queue_depth: Option<u32>,
    pub(crate) is_on_demand: bool,
}

impl InterfaceOptions {
    /// The first device of this transport. UCX's names for it (`posix`, `rc_verbs`) work too.
    pub fn new(transport: impl Into<String>) -> Self {
        let transport = transport.into();
        Self {
            transport,
            device: None,
            headroom: 0,
            retain_limit: 64 << 20,
            cpus: Vec::new(),
            queue_depth: None,
            is_on_demand: false,
        }
    }

    /// The device, such as `memory` or `mlx5_0:1`.
    #[must_use]
    pub fn device(self, device: impl Into<String>) -> Self {
        Self { device: Some(device.into()), ..self }
    }

    /// Bytes for the receiver's own use in front of each [retained](crate::Message::retain) message.
    #[must_use]
    pub fn headroom(self, bytes: usize) -> Self {
        Self { headroom: bytes, ..self }
    }

    /// The most bytes that retained messages may hold at once. The default is 64 MiB.
    #[must_use]
    pub fn retain_limit(self, bytes: usize) -> Self {
        Self { retain_limit: bytes, ..self }
    }

    /// The CPUs that will use the interface. An adapter's interrupts are steered by it.
    #[must_use]
    pub fn cpus(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self { cpus: cpus.into_iter().collect(), ..self }
    }

    /// The depth of each endpoint's send queue, on transports that have one.
    #[must_use]
    pub fn queue_depth(self, operations: u32) -> Self {
        Self { queue_depth: Some(operations), ..self }
    }

    /// Defers creating an adapter's queues and buffers until the interface's first connection, so
    /// that it locks no memory before. If they cannot be created, that connection fails instead of
    /// the open call.
    #[must_use]
    pub fn on_demand(self) -> Self {
        Self { is_on_demand: true, ..self }
    }
}

impl From<&str> for InterfaceOptions {
    fn from(transport: &str) -> Self {
        Self::new(transport)
    }
}

impl From<&crate::Resource> for InterfaceOptions {
    fn from(resource: &crate::Resource) -> Self {
        Self::new(resource.transport).device(&resource.device)
    }
}

/// How to connect.
#[derive(Clone, Debug, Default)]
pub struct ConnectOptions {
    pub(crate) private_data: Vec<u8>,
    pub(crate) path: Option<usize>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) outlasts_outages: bool,
    pub(crate) queue_depth: Option<u32>,
    pub(crate) key: Option<u128>,
}

impl ConnectOptions {
    /// The defaults: a connection of its own, over the best path, within the configured timeout.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bytes that the other side finds on its endpoint.
    #[must_use]
    pub fn private_data(self, data: impl Into<Vec<u8>>) -> Self {
        Self { private_data: data.into(), ..self }
    }

    /// Uses only this one of the [paths](crate::Core::paths) to the peer.
    #[must_use]
    pub fn path(self, index: usize) -> Self {
        Self { path: Some(index), ..self }
    }

    /// How long the handshake may take.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Makes both ends wait for a silent host as long as TCP does, except an end whose
    /// `RUCX_FAILURE_TIMEOUT` is set. It suits a program that cannot recover from a failed peer.
    #[must_use]
    pub fn outlast_outages(self, outlasts_outages: bool) -> Self {
        Self { outlasts_outages, ..self }
    }

    /// The depth of this endpoint's send queue, on transports that have one.
    #[must_use]
    pub fn queue_depth(self, operations: u32) -> Self {
        Self { queue_depth: Some(operations), ..self }
    }

    /// Two interfaces that connect to each other with the same key share one connection, whichever
    /// is first. A key serves for one connection only.
    #[must_use]
    pub fn pairing_key(self, key: u128) -> Self {
        Self { key: Some(key), ..self }
    }
}
