//! Tagged messages.

pub(crate) mod after;
pub(crate) mod matcher;
pub(crate) mod posted;
mod recv;
pub(crate) mod selector;
mod send;
