//! What the core reports to its user.

use rucx_ucs::Error;

use crate::ids::{EndpointId, MessageId, RequestId};
use crate::wireup::connection_request::ConnectionRequest;

/// Something for the core's user to act on.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A [watched](crate::raw::Core::watch) request is over, and its outcome can be taken.
    Completed {
        /// The request.
        request: RequestId,
        /// What it was watched with.
        token: u64,
    },
    /// An active message has arrived, in full or as an RTS. It must be received or released.
    Message {
        /// The id that it was sent to.
        id: u16,
        /// The message.
        message: MessageId,
    },
    /// The active messages of an endpoint are no longer wanted; see
    /// [`discard_unread`](crate::raw::Core::discard_unread).
    Discarded {
        /// The endpoint.
        endpoint: EndpointId,
    },
    /// A client has dialled a listener.
    ConnectionRequest(ConnectionRequest),
    /// A connection has ended, or could not be made, and all its operations have completed. This
    /// comes once for every endpoint that was not closed or aborted here, peers' own included.
    Disconnected {
        /// The endpoint. One that was made here stays, refusing all, until it is closed.
        endpoint: EndpointId,
        /// Why: [`NotConnected`](rucx_ucs::Status::NotConnected) if the peer closed.
        error: Error,
    },
}
