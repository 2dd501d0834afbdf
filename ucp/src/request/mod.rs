//! Requests: operations in flight. Each completes exactly once, and can be abandoned at any moment.

mod cancel;
pub(crate) mod completion;
mod lifecycle;
pub(crate) mod outcome;
pub(crate) mod receipt;
pub(crate) mod record;
pub(crate) mod table;
