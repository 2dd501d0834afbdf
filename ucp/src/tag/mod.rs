//! Tagged messages.

pub(crate) mod after;
pub(crate) mod matcher;
mod recv;
pub(crate) mod selector;
mod send;
