//! Active messages.

pub(crate) mod header;
pub(crate) mod in_place;
mod recv;
mod send;
