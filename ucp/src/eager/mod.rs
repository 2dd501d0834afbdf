//! The eager protocol, which tagged and active messages share. It also carries a rendezvous's RTS.

pub(crate) mod assembly;
pub(crate) mod mode;
pub(crate) mod protocol;
mod recv;
mod send;
