//! Control messages between the clients of two workers. They travel as active messages, in order
//! with the tagged ones.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucp::raw::{ActiveHeader, Core, Data, MessageId, Posted, RequestId, SendMode};
use rucx_ucp::{EndpointId, Span};
use rucx_ucs::wire::Reader;
use rucx_ucs::{Result, Status};

/// A communicator's number on one worker. It has 40 bits, and is never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CommunicatorId(pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// The sender is about to use the receiver, and must be told if that fails or leaves.
    Hello,
    /// The body counts the bytes of the user's messages that the sender has received so far.
    Credit,
    /// The sender's communicator has failed, and the body says why. No tagged message follows.
    Notice,
    /// The sender has dropped its communicator. No tagged message follows.
    Leave,
    /// The answer to `Leave`. No tagged message follows.
    LeaveAck,
    /// A message of a shrink. An empty one asks to be told when the receiver has left, and an empty
    /// answer says that it has.
    Shrink,
    /// As `Credit`, for the user's tagged messages.
    TaggedCredit,
    /// One of the user's tagged messages, with an [`Envelope`](super::Envelope) for its header.
    Tagged,
}

/// The kinds of control messages, by their number.
const KINDS: [Kind; 7] = [
    Kind::Hello,
    Kind::Credit,
    Kind::Notice,
    Kind::Leave,
    Kind::LeaveAck,
    Kind::Shrink,
    Kind::TaggedCredit,
];

/// Both ends of a message, each a client and its rank. So a client that has left can still answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) from: (CommunicatorId, usize),
    pub(crate) to: (CommunicatorId, usize),
}

/// A message that has arrived.
pub(crate) struct Control {
    pub(crate) endpoint: EndpointId,
    pub(crate) kind: Kind,
    pub(crate) route: Route,
    pub(crate) body: Vec<u8>,
}

/// The control messages that are waiting to leave. It must outlive the core that it is used with.
#[derive(Default)]
pub(crate) struct Outbox(Vec<Unsent>);

struct Unsent {
    request: RequestId,
    endpoint: EndpointId,
    kind: Kind,
    _body: Option<Arc<[u8]>>,
}

impl Route {
    pub(super) fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }

    pub(super) fn to_bytes(self) -> [[u8; 8]; 2] {
        [self.from, self.to].map(|(id, rank)| (id.0 << 16 | rank as u64).to_le_bytes())
    }

    pub(super) fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let mut end =
            || reader.u64().map(|end| (CommunicatorId(end >> 16), usize::from(end as u16)));
        Ok(Self { from: end()?, to: end()? })
    }
}

impl Control {
    /// Copies an active message and releases it. `None` if it is no control message.
    pub(crate) fn take(core: &mut Core, id: u16, message: MessageId) -> Option<Self> {
        let read = || {
            let info = core.message(message).ok()?;
            // SAFETY: the core holds both ranges, unchanged, until the message is released below.
            let (header, body) = unsafe {
                (
                    std::slice::from_raw_parts(info.header.as_ptr(), info.header_len),
                    std::slice::from_raw_parts(info.data?.as_ptr(), info.len),
                )
            };
            let kind = *KINDS.get(usize::from(id))?;
            let route = Route::read(&mut Reader::new(header, "control message")).ok()?;
            Some(Self { endpoint: info.endpoint, kind, route, body: body.to_vec() })
        };
        let control = read();
        core.release_message(message);
        control
    }
}

impl Outbox {
    /// Starts a message. It fails only with its endpoint, which the core reports.
    pub(crate) fn send(
        &mut self,
        core: &mut Core,
        endpoint: EndpointId,
        (kind, route): (Kind, Route),
        body: Option<Arc<[u8]>>,
    ) {
        let route = route.to_bytes();
        let header = ActiveHeader::new(kind as u16, 0, route.as_flattened());
        let data = Data::contiguous(Span::from(body.as_deref().unwrap_or_default()));
        // SAFETY: the outbox keeps the body until the request has been taken, or the core is gone.
        let posted = unsafe { core.am_send(endpoint, header, data, SendMode::Eager) };
        if let Ok(Posted::Pending(request)) = posted {
            self.0.push(Unsent { request, endpoint, kind, _body: body });
        }
    }

    /// Forgets the messages that have left or failed.
    #[inline]
    pub(crate) fn reap(&mut self, core: &mut Core) {
        self.0.retain(|unsent| core.take(unsent.request).is_none());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a message is waiting to leave on `endpoint`.
    pub(crate) fn has_any_for(&self, endpoint: EndpointId) -> bool {
        self.0.iter().any(|unsent| unsent.endpoint == endpoint)
    }

    /// For a worker that is ending: withdraws the messages that a closed connection makes needless.
    pub(super) fn withdraw_needless(&mut self, core: &mut Core) {
        let is_needless = |unsent: &mut Unsent| !matches!(unsent.kind, Kind::Notice | Kind::Shrink);
        for unsent in self.0.extract_if(.., is_needless) {
            core.abandon(unsent.request, Status::Canceled.into());
        }
    }

    /// Resets the connections whose messages have not left, so that no peer sees a clean end.
    pub(super) fn abort(&self, core: &mut Core) {
        self.0.iter().for_each(|unsent| core.abort(unsent.endpoint));
    }
}
