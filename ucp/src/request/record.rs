//! The state of an operation in flight.

use rucx_ucs::Error;
use rucx_uct::{AtomicOp, EndpointId as LaneId, Region, RegionSlice, RemoteKey, Target, Width};

use super::completion::CompletionPtr;
use super::receipt::Receipt;
use crate::buffer::data::Data;
use crate::buffer::pieces::{Extent, Pieces};
use crate::device::Export;
use crate::eager::mode::SendMode;
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::rma::state::Plan;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    TagSend(SendMode),
    ActiveSend(SendMode),
    StreamSend,
    Recv,
    /// With `true`, the end of the stream is a read of nothing instead of an error.
    StreamRecv(bool),
    Put,
    Get,
    Atomic,
    Flush,
    /// The answer to a peer's get.
    Serve,
    /// Closing an endpoint, flushing them all, or a fence's barrier: waits for its children.
    Parent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// A receive in the matcher, or a read in its stream's queue.
    Posted,
    /// In the queue of messages, with nothing sent.
    Queued,
    /// At the head of that queue, partly sent.
    Sending,
    /// Its RTS has been sent.
    AwaitingRtr,
    /// In the bulk queue, sending what an RTR or a get asked for.
    Pushing,
    /// In the bulk queue, reading the sender's memory.
    Fetching,
    /// Waiting for those reads.
    Fetched,
    /// Matched with an eager message that is still arriving.
    Assembling,
    /// Waiting for data that it has asked for.
    Receiving,
    /// In the queue of remote accesses.
    Accessing,
    /// Waiting for other requests on its endpoint.
    Waiting,
    /// Completes once `holds` and `awaited` are both zero.
    Finishing,
    Done,
}

/// Who learns of the completion.
#[derive(Clone, Copy, Debug)]
pub(crate) enum CompletionTarget {
    Kept,
    Watched(u64),
    /// The outcome goes into a record of the caller's.
    Recorded(CompletionPtr),
    Detached,
    Child(RequestId),
    /// It is the worker's own receive for this kept message.
    Fills(MessageId),
}

pub(crate) struct Request {
    pub(crate) data: Data,
    /// `NONE` for a receive from any peer that has not matched, and for a parent request.
    pub(crate) endpoint: EndpointId,
    pub(crate) role: Role,
    pub(crate) stage: Stage,
    pub(crate) target: CompletionTarget,
    /// The message goes by rendezvous.
    pub(crate) is_rndv: bool,
    /// The peer keeps this message, though no receive has matched it.
    pub(crate) is_unmatched: bool,
    /// Both buffers of a transfer are ones that a transport can stream between.
    pub(crate) may_stream: bool,
    /// An internal flush does not consume the pending remote error; the next user flush reports it.
    pub(crate) is_internal: bool,
    /// How many uct operations, child requests and unsent messages keep it from completing.
    pub(crate) holds: u32,
    /// How many replies the peer owes. They are counted apart from `holds`, which a peer's message
    /// must not change.
    pub(crate) awaited: u32,
    pub(crate) word: u64,
    /// The true length of a message that is received.
    pub(crate) len: usize,
    /// How far the transfer is, and where it ends.
    pub(crate) moved: usize,
    pub(crate) end: usize,
    /// The request at the other end of a transfer, the kept message that a receive waits for, or the
    /// endpoint that a parent closes.
    pub(crate) peer: u64,
    pub(crate) receipt: Receipt,
    pub(crate) error: Option<Error>,
    pub(crate) extra: Option<Box<Extra>>,
}

/// What only some requests need.
#[derive(Default)]
pub(crate) struct Extra {
    pub(crate) header: Vec<u8>,
    /// A registration of the buffer for this operation alone.
    pub(crate) registration: Option<Region>,
    /// The cached registrations that it uses.
    pub(crate) cached: Vec<RegionSlice>,
    pub(crate) key: Option<RemoteKey>,
    /// What a receive reads in place of a key's region.
    pub(crate) export: Option<Box<Export>>,
    pub(crate) extents: Pieces<Extent>,
    /// The gets that a batch stands for, one for each of its extents.
    pub(crate) members: Vec<RequestId>,
    pub(crate) atomic: Option<(RemoteKey, u64, AtomicOp, Width)>,
    pub(crate) target: Option<Target>,
    pub(crate) plan: Plan,
}

/// An operation of uct that has a request's buffer, or that the request waits for.
pub(crate) struct UctOp {
    pub(crate) request: RequestId,
    pub(crate) lane: LaneId,
    pub(crate) purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Send,
    Move,
    /// The peer may read the buffer.
    Window,
    /// A streamed fragment that ends at this offset of the buffer.
    Receive {
        end: usize,
    },
    Fetch,
    /// Confirms this many of the endpoint's native writes.
    Flush(u64),
    /// The same for the writes on a stripe.
    FlushStripe(u64),
}

impl Default for Request {
    fn default() -> Self {
        Self::new(EndpointId::NONE, Role::Parent, Stage::Done, Data::empty())
    }
}

impl Request {
    #[inline(always)]
    pub(crate) fn new(endpoint: EndpointId, role: Role, stage: Stage, data: Data) -> Self {
        let (end, target) = (data.len(), CompletionTarget::Kept);
        let (is_rndv, may_stream, holds, awaited, word, len, moved, peer) = Default::default();
        Self {
            data,
            endpoint,
            role,
            stage,
            target,
            is_rndv,
            is_unmatched: false,
            may_stream,
            is_internal: false,
            holds,
            awaited,
            word,
            len,
            moved,
            end,
            peer,
            receipt: Receipt::NONE,
            error: None,
            extra: None,
        }
    }

    /// Whether it is the internal get that several were coalesced into.
    #[inline(always)]
    pub(crate) fn is_batch(&self) -> bool {
        self.is_internal && self.role == Role::Get
    }

    pub(crate) fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    /// Whether it can still be dropped with no effect on anything.
    pub(super) fn is_untouched(&self) -> bool {
        match self.stage {
            // A stream read counts as untouched, since it puts back the bytes that it has.
            Stage::Posted => true,
            Stage::Queued => self.moved == 0,
            Stage::Accessing => self.extra.as_ref().is_none_or(|extra| !extra.plan.has_begun()),
            _ => false,
        }
    }
}
