//! Remote memory access: puts, gets, atomics, fences and flushes.

pub(crate) mod arguments;
pub(crate) mod bound_keys;
mod coalescing;
mod fence;
mod flush;
mod inline;
pub(crate) mod passive;
mod pinned;
mod post;
pub(crate) mod protocol;
pub(crate) mod registration;
pub(crate) mod state;
mod striping;
mod target;
mod transfer;
