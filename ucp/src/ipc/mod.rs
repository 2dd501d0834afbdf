//! Device memory between processes of one user on one host, with no copy through the host.
//!
//! Only the owner of a buffer ever writes to it: a receive, a get and the target of a put each read
//! the other side's memory. A copy cannot be recalled, so a peer that wrote could do so after the
//! memory was handed back. One that reads only has to check that the source has not been taken back.

mod mappings;
pub(crate) mod pinned;
pub(crate) mod protocol;
pub(crate) mod put;
pub(crate) mod query;
pub(crate) mod read;
pub(crate) mod state;
mod warning;
mod withdrawals;
