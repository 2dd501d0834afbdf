//! What an engine reports to its program.

use rucx_ucp::{Error, Result};

use crate::identity::ConnectionId;
use crate::{Caller, EngineId};

/// Something that a peer did. For each caller the order is fixed: it connects, its notifications
/// follow, and it disconnects, once.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A message has arrived.
    Notification(Notification),
    /// Another engine has connected to this one.
    CallerConnected(Caller),
    /// That connection has ended, and its transfers with it. What was held for the caller can be reclaimed.
    CallerDisconnected {
        /// The caller that has gone.
        caller: Caller,
        /// Why the connection was lost, or `None` if the caller closed it.
        error: Option<Error>,
    },
    /// A connection that this engine made has ended, and not by its own request.
    ConnectionLost {
        /// The peer's name, as [`Engine::connections`](crate::Engine::connections) lists it.
        peer: String,
        /// Why.
        error: Error,
    },
}

/// A message from a peer. [`Engine::reply`](crate::Engine::reply) answers it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The sender's name: the one that a caller gives itself, or the one that this engine connected to.
    pub from: String,
    /// What it sent.
    pub bytes: Vec<u8>,
    /// The sending engine's id.
    pub engine_id: EngineId,
    /// The caller that sent it, or `None` if it came over a connection that this engine made.
    pub caller: Option<Caller>,
    pub(crate) connection: ConnectionId,
}

/// The end of a [tagged](crate::Transfer::tag) transfer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The transfer's tag.
    pub tag: u64,
    /// How it ended.
    pub result: Result<()>,
}
