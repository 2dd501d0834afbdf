//! Wire-up: making connections, by address or through a listener.

pub(crate) mod connect;
pub(crate) mod connection_request;
mod dial_limit;
pub(crate) mod dial_queue;
pub(crate) mod lazy;
pub(crate) mod listen;
pub(crate) mod pairing;
pub(crate) mod sockets;
