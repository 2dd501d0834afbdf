//! The buffers of operations, and the memory of kept messages.

pub(crate) mod data;
pub(crate) mod pieces;
pub(crate) mod pool;
