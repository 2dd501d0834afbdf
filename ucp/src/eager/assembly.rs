//! The state of a message whose fragments are arriving.

use crate::ids::{MessageId, RequestId};

/// A message whose fragments are arriving. A peer sends them one message at a time.
#[derive(Clone, Copy)]
pub(crate) struct Assembly {
    pub(super) destination: Destination,
    pub(crate) filled: usize,
    pub(crate) len: usize,
}

impl Assembly {
    /// The kept message that it goes to, if no receive has matched it.
    pub(crate) fn held(&self) -> Option<MessageId> {
        match self.destination {
            Destination::RecvDescriptor(id) => Some(id),
            Destination::Receive(_) => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Destination {
    Receive(RequestId),
    RecvDescriptor(MessageId),
}
