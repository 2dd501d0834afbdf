//! The choice between eager and rendezvous that a sender may make.

/// How a message travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendMode {
    /// As suits its size and the receiver's budget.
    #[default]
    Auto,
    /// At once, without waiting for a receive.
    Eager,
    /// Only once the receiver has a buffer for it.
    Rendezvous,
    /// As `Auto`, but the send completes only after a receive has matched it.
    Synchronous,
}
