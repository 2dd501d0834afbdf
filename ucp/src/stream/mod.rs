//! Byte streams.

pub(crate) mod protocol;
mod recv;
mod send;
pub(crate) mod state;
mod unread;
