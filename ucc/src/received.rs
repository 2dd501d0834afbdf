//! The result of a tagged receive.

/// The message that a [tagged receive](crate::Communicator::recv_tagged) has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The rank that sent it.
    pub rank: usize,
    /// Its number of elements. The rest of the buffer is unchanged.
    pub count: usize,
}
