//! Receive descriptors: messages that have arrived and have not been received.

mod lifecycle;
mod receive;
pub(crate) mod record;
pub(crate) mod requeue;
pub(crate) mod store;
