//! Who is at the other end: an engine's id, and a connection that another engine has made to this one.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use rucx_ucp::{EndpointId, Result};

/// A random number that an engine picks when it starts. A restarted engine keeps its name, and has another id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EngineId(pub(crate) u64);

impl EngineId {
    pub(crate) fn random() -> Result<Self> {
        Ok(Self(u64::from_ne_bytes(rucx_ucs::wire::random()?)))
    }

    /// The id as a number.
    pub fn to_bits(self) -> u64 {
        self.0
    }
}

impl fmt::Display for EngineId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One connection of a local engine, in either direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConnectionId {
    pub(crate) owner: EngineId,
    pub(crate) endpoint: EndpointId,
}

/// A connection that another engine has made to this one. Clones are cheap.
///
/// Use it as the key of what you hold for that engine. One that restarts or connects again is a
/// new `Caller`, which equals no earlier one, whatever its name.
#[derive(Clone, Debug)]
pub struct Caller(Arc<CallerInfo>);

#[derive(Debug)]
struct CallerInfo {
    connection: ConnectionId,
    name: Arc<str>,
    engine_id: EngineId,
    address: SocketAddr,
    is_connected: AtomicBool,
}

impl Caller {
    pub(crate) fn new(
        connection: ConnectionId,
        name: Arc<str>,
        engine_id: EngineId,
        address: SocketAddr,
    ) -> Self {
        let is_connected = true.into();
        Self(Arc::new(CallerInfo { connection, name, engine_id, address, is_connected }))
    }

    /// The name that the calling engine gives itself. Several engines may give the same.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The calling engine's id: the same if it has only reconnected, and another if it has restarted.
    pub fn engine_id(&self) -> EngineId {
        self.0.engine_id
    }

    /// Where the call came from.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Whether the connection is still up. Once false, it stays so.
    pub fn is_connected(&self) -> bool {
        self.0.is_connected.load(Acquire)
    }

    pub(crate) fn connection(&self) -> ConnectionId {
        self.0.connection
    }

    pub(crate) fn mark_disconnected(&self) {
        self.0.is_connected.store(false, Release);
    }
}

impl PartialEq for Caller {
    fn eq(&self, other: &Self) -> bool {
        self.connection() == other.connection()
    }
}

impl Eq for Caller {}

impl Hash for Caller {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.connection().hash(state);
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (engine {})", self.name(), self.engine_id())
    }
}
