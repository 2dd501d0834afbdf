//! What an engine says about its peers.

use rucx_ucp::Error;

/// The state of the connection to a peer: that of the latest request, which run in order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ConnectionState {
    /// Never connected, or disconnected on request.
    NotConnected,
    /// A request to connect waits behind an earlier one.
    ConnectPending,
    /// Dialling, or fetching the list of the peer's memory.
    Connecting,
    /// Transfers can start.
    Connected,
    /// The connection could not be made, or was lost. `connect` makes a new one.
    Failed(Error),
    /// A request to disconnect waits for earlier requests or transfers.
    DisconnectPending,
    /// The connection is being closed.
    Disconnecting,
}

/// What this engine has done with one peer, over all its connections to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The transport of the latest connection, such as `shm`.
    pub transport: Option<&'static str>,
    /// The connections that came up.
    pub connections: u64,
    /// The transfers that completed.
    pub transfers: u64,
    /// The transfers that failed, timed out or were cancelled.
    pub failed_transfers: u64,
    /// The pieces of the completed transfers.
    pub pieces: u64,
    /// The remote ranges that those became, once neighbours were merged.
    pub ranges: u64,
    /// The bytes of the completed reads.
    pub bytes_read: u64,
    /// The bytes of the completed writes.
    pub bytes_written: u64,
    /// The notifications that the peer has queued.
    pub notifications_sent: u64,
    /// The notifications that came from it.
    pub notifications_received: u64,
}
