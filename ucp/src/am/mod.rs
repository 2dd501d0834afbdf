//! Active messages.

pub(crate) mod header;
mod recv;
mod send;
