//! What a [`Core`](crate::Core) reports, and the ids by which it names things.

use rucx_ucs::table::Id;
use rucx_ucs::{Error, Result};

/// Names an interface of a [`Core`](crate::Core).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InterfaceId(pub(crate) Id);

/// Names an endpoint of a [`Core`](crate::Core).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(pub(crate) Id);

impl EndpointId {
    /// A small number that no other open endpoint has, for side tables.
    #[inline]
    pub fn index(self) -> usize {
        self.0.index()
    }
}

/// An active message that has arrived. Its payload is read through the core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The endpoint on which it came, and on which a reply goes.
    pub endpoint: EndpointId,
    /// The id that the sender gave.
    pub id: u8,
    /// The header that the sender gave.
    pub header: u64,
    /// The length of the payload.
    pub len: usize,
    /// How much of the payload can be read now. That is all of it, except in a long `am_zcopy` on
    /// an [`AM_STREAMED`](crate::Capabilities::AM_STREAMED) interface, where it covers the prefix.
    pub resident: usize,
}

/// How far a message has got when its send call returns. The buffer may be reused either way.
// A whole word, because a result is copied in words. A load that is wider than the store before it
// waits until that has reached the cache, behind the send's own stores, which may miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Handoff {
    /// In the ring, the kernel or the adapter: it arrives with no further call by the sender, even if
    /// that exits.
    Done,
    /// In the transport's own queue, until an [`Event::Sent`] counts it.
    Queued,
}

/// The state of an operation when the call that posted it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// Complete; no event follows. Holds the old value for a fetching atomic, and otherwise zero.
    Done(u64),
    /// Exactly one [`Event::Completed`] follows, if the operation has a token.
    InProgress,
}

/// Everything but a message that `progress` reports.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A peer connected, and this new endpoint is the other end. The receiver must close it.
    Accepted {
        /// The new endpoint, ready to send.
        endpoint: EndpointId,
    },
    /// An endpoint that was made here is ready to send.
    Connected {
        /// The endpoint.
        endpoint: EndpointId,
    },
    /// The peer's async thread has answered an [out-of-band request](crate::Core::request_out_of_band).
    Answered {
        /// The endpoint that the request was sent on.
        endpoint: EndpointId,
        /// What the peer's responder returned.
        answer: Box<[u8]>,
    },
    /// An operation that failed with `NoResource` is worth retrying. Every such failure is followed
    /// by this event, `Connected` or `Disconnected`.
    Writable {
        /// The endpoint that refused.
        endpoint: EndpointId,
    },
    /// The oldest `count` [queued](Handoff::Queued) messages are in the kernel, or acknowledged.
    Sent {
        /// The endpoint that queued them.
        endpoint: EndpointId,
        /// How many.
        count: usize,
    },
    /// An operation is over, and its buffers are free. This comes even if its endpoint is closed.
    Completed {
        /// What the caller passed.
        token: u64,
        /// The old value for a fetching atomic, and otherwise zero.
        result: Result<u64>,
    },
    /// The bytes of a peer's `put_immediate` are in memory.
    Immediate {
        /// The endpoint on which it came.
        endpoint: EndpointId,
        /// What the peer passed.
        value: u32,
    },
    /// Some thread has called [`Signaller::notify`](crate::Signaller::notify), once or more.
    Notified,
    /// The connection has ended, or never came up. All that had arrived has been delivered, and
    /// every operation has completed. The endpoint remains, and refuses every operation, until it
    /// is closed.
    Disconnected {
        /// The endpoint.
        endpoint: EndpointId,
        /// Why: [`NotConnected`](rucx_ucs::Status::NotConnected) if the peer closed its end.
        error: Error,
    },
}
