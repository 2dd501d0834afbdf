//! Operations in flight. Each completes exactly once, and can be made to at any moment.

use rucx_ucs::{Error, Status};
use rucx_uct::{AtomicOp, MemoryKind, Region, RemoteKey, Target, Width};

use super::pieces::Pieces;
use super::plan::Plan;
use super::pump::Control;
use super::{
    Core, Data, EndpointId, Event, Extent, LaneId, MessageId, Net, Outcome, Receipt, RequestId,
    SendMode, State, wire,
};
use crate::Truncated;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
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
pub(super) enum Stage {
    /// A receive in the matcher, or a read in its stream's queue.
    Posted,
    /// In the queue of messages, with nothing sent.
    Queued,
    /// At the head of that queue, partly sent.
    Sending,
    /// Announced, and waiting to be pulled.
    Offered,
    /// In the bulk queue, sending what was pulled or asked for.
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
    /// Done as soon as nothing holds it and no answer is awaited.
    Finishing,
    Done,
}

/// Who learns of the completion.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fate {
    Kept,
    Watched(u64),
    Detached,
    Child(RequestId),
    /// It is the worker's own receive for this held message.
    Fills(MessageId),
}

pub(super) struct Request {
    pub(super) data: Data,
    /// `NONE` for a receive from anyone that has not matched, and for a parent.
    pub(super) endpoint: EndpointId,
    pub(super) role: Role,
    pub(super) stage: Stage,
    pub(super) fate: Fate,
    /// A message's data waits to be pulled.
    pub(super) is_offer: bool,
    /// The peer keeps this message, though no receive has matched it.
    pub(super) is_unmatched: bool,
    /// Both buffers of a transfer are ones that a transport can stream between.
    pub(super) may_stream: bool,
    /// A flush that is not the user's leaves a refusal for one that is.
    pub(super) leaves_refusal: bool,
    /// Loans, children, and messages that are not handed off yet.
    pub(super) holds: u32,
    /// Answers that the peer owes. They are apart from `holds`, which no peer may undo.
    pub(super) awaited: u32,
    pub(super) word: u64,
    /// The true length of a message that is received.
    pub(super) len: usize,
    /// How far the transfer is, and where it ends.
    pub(super) moved: usize,
    pub(super) end: usize,
    /// The request at the other end of a transfer, the held message that a receive waits for, or the
    /// endpoint that a parent closes.
    pub(super) peer: u64,
    pub(super) receipt: Receipt,
    pub(super) error: Option<Error>,
    pub(super) extra: Option<Box<Extra>>,
}

/// What only some requests need.
#[derive(Default)]
pub(super) struct Extra {
    pub(super) header: Vec<u8>,
    /// A registration of the buffer for this operation alone.
    pub(super) registration: Option<Region>,
    pub(super) key: Option<RemoteKey>,
    pub(super) extents: Pieces<Extent>,
    pub(super) atomic: Option<(RemoteKey, u64, AtomicOp, Width)>,
    pub(super) target: Option<Target>,
    pub(super) plan: Plan,
}

/// An operation of the layer below that has a request's buffer, or that the request waits for.
pub(super) struct Loan {
    pub(super) request: RequestId,
    pub(super) lane: LaneId,
    pub(super) purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Send,
    Move,
    /// A streamed fragment that ends at this offset of the buffer.
    Receive {
        end: usize,
    },
    Fetch,
    /// Confirms this many of the endpoint's native writes.
    Flush(u64),
}

impl Request {
    #[inline(always)]
    pub(super) fn new(endpoint: EndpointId, role: Role, stage: Stage, data: Data) -> Self {
        let (end, fate) = (data.len(), Fate::Kept);
        let (is_offer, may_stream, holds, awaited, word, len, moved, peer) = Default::default();
        Self {
            data,
            endpoint,
            role,
            stage,
            fate,
            is_offer,
            is_unmatched: false,
            may_stream,
            leaves_refusal: false,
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

    pub(super) fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    /// Whether it can still be dropped with no effect on anything.
    fn is_untouched(&self) -> bool {
        match self.stage {
            // A read puts back the bytes that it has.
            Stage::Posted => true,
            Stage::Queued => self.moved == 0,
            Stage::Accessing => self.extra.as_ref().is_none_or(|extra| !extra.plan.has_begun()),
            _ => false,
        }
    }
}

impl Core {
    /// The outcome of a request that is over, after which its id means nothing.
    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<Outcome> {
        self.state.requests.take(id)
    }

    /// Whether the request is not in flight.
    #[inline(always)]
    pub fn is_done(&self, id: RequestId) -> bool {
        self.state.requests.get(id).is_none_or(|request| request.stage == Stage::Done)
    }

    /// Whether the request exists: it is in flight, or its outcome has not been taken.
    pub(crate) fn has_request(&self, id: RequestId) -> bool {
        self.state.requests.get(id).is_some_and(|request| !matches!(request.fate, Fate::Fills(_)))
    }

    /// Asks for an [`Event::Completed`] with `token` when the request is over, or now if it is.
    #[inline]
    pub fn watch(&mut self, id: RequestId, token: u64) {
        match self.state.requests.get_mut(id) {
            Some(request) if request.stage != Stage::Done => request.fate = Fate::Watched(token),
            Some(_) => self.state.events.push_back(Event::Completed { request: id, token }),
            None => {}
        }
    }

    /// Lets a request run to its end and be forgotten. Its buffer must last as long as that takes.
    pub fn detach(&mut self, id: RequestId) {
        match self.state.requests.live(id) {
            Some(request) => request.fate = Fate::Detached,
            None => drop(self.take(id)),
        }
    }

    /// Asks for an operation to be cancelled. It then either fails with
    /// [`Canceled`](Status::Canceled) and has had no effect, or takes its normal course. Taking
    /// back a message that has been announced needs the peer's progress.
    pub fn cancel(&mut self, id: RequestId) {
        let (state, net) = (&mut self.state, &mut self.net);
        let Some(request) = state.requests.live(id) else { return };
        if request.is_untouched() {
            state.terminate(net, id, Status::Canceled.into());
        } else if matches!(request.role, Role::TagSend(_))
            && (request.stage == Stage::Offered || request.awaited > 0)
        {
            let (endpoint, control) =
                (request.endpoint, Control::new(wire::WITHDRAW, id.to_bits(), &request.word));
            state.tell(net, endpoint, control);
        }
    }

    /// As [`cancel`](Self::cancel), if the request is a receive or a read.
    pub fn cancel_receive(&mut self, id: RequestId) {
        if self.state.requests.live(id).is_some_and(|request| request.stage == Stage::Posted) {
            self.cancel(id);
        }
    }

    /// Takes the outcome now. An operation that is not over fails with `reason`, which is extended
    /// to say whether it may have had an effect, and its buffer is free on return.
    ///
    /// This needs nothing from the peer. On an adapter it may cost the connection. A message that is
    /// arriving is dropped, unless its receive is [requeued](Self::requeue) first.
    pub fn abandon(&mut self, id: RequestId, reason: Error) -> Outcome {
        if let Some(request) = self.state.requests.live(id) {
            let effect = match request.role {
                Role::Recv if request.is_untouched() => "no message has matched",
                _ if request.is_untouched() => "the operation has had no effect",
                Role::Recv | Role::Get => "what was arriving is lost",
                _ => "delivery is unknown",
            };
            let error = Error::new(reason.status(), format!("{reason}; {effect}"));
            self.state.terminate(&mut self.net, id, error);
            self.state.abort_if_closed_by(&mut self.net, id);
        }
        self.take(id).unwrap_or_else(|| reason.into())
    }
}

impl State {
    #[inline(always)]
    pub(super) fn add_request(&mut self, request: Request) -> RequestId {
        if let Some(endpoint) = self.endpoints.get_mut(request.endpoint.0) {
            endpoint.requests += 1;
        }
        self.requests.insert(request)
    }

    /// Notes that a request has nothing more to do itself.
    #[inline]
    pub(super) fn finish(&mut self, id: RequestId) {
        if let Some(request) = self.requests.live(id) {
            request.stage = Stage::Finishing;
            self.review(id);
        }
    }

    #[inline]
    pub(super) fn drop_hold(&mut self, id: RequestId) {
        if let Some(request) = self.requests.live(id) {
            request.holds -= 1;
            self.review(id);
        }
    }

    /// Moves a request on after something that it waited for.
    #[inline]
    pub(super) fn review(&mut self, id: RequestId) {
        let Some(request) =
            self.requests.live(id).filter(|request| request.holds == 0 && request.awaited == 0)
        else {
            return;
        };
        match (request.stage, request.endpoint) {
            (Stage::Finishing, _) => self.complete(id),
            (Stage::Accessing | Stage::Queued, endpoint) => self.schedule(endpoint),
            _ => {}
        }
    }

    /// Ends a request that no queue and no transport refers to any more.
    pub(super) fn complete(&mut self, id: RequestId) {
        let Some(request) = self.requests.live(id) else { return };
        request.stage = Stage::Done;
        let (endpoint, fate) = (request.endpoint, request.fate);
        let is_plain = request.data.as_host().is_some_and(|span| request.len <= span.len())
            && request.extra.is_none();
        if !is_plain || request.role == Role::Flush {
            self.wind_up(id);
        }
        self.report(id, endpoint, fate);
    }

    /// Tells whoever waits for a request that has just become `Done`.
    #[inline(always)]
    pub(super) fn report(&mut self, id: RequestId, endpoint: EndpointId, fate: Fate) {
        if endpoint != EndpointId::NONE
            && let Some(owner) = self.endpoints.get_mut(endpoint.0)
        {
            owner.requests -= 1;
            if owner.waits_for_requests() {
                self.move_past(endpoint, id);
            }
        }
        self.activity = true;
        match fate {
            Fate::Kept => {}
            Fate::Watched(token) => self.events.push_back(Event::Completed { request: id, token }),
            Fate::Detached | Fate::Child(_) | Fate::Fills(_) => self.forget(id, fate),
        }
    }

    /// Lets go of all that a completed request owns, and adds the errors that only show now.
    fn wind_up(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(id) else { return };
        let data = std::mem::replace(&mut request.data, Data::empty());
        let mut error = None;
        if data.kind() != MemoryKind::Host {
            error = self.mover.stagers.settle().err();
        }
        if request.role == Role::Recv && request.len > data.len() {
            error = error.or(Some(
                Truncated { tag: request.word, len: request.len, capacity: data.len() }.into(),
            ));
        }
        let extra = request.extra.take();
        if let Some(endpoint) = self.endpoints.get_mut(request.endpoint.0) {
            if request.role == Role::Flush && request.error.is_none() && !request.leaves_refusal {
                error = endpoint.rma.fault.take();
            }
            extra.iter().for_each(|extra| endpoint.rma.forget(request.role, &extra.plan));
        }
        request.error = request.error.take().or(error);
        extra.into_iter().for_each(|extra| self.requests.recycle(extra));
    }

    fn forget(&mut self, id: RequestId, fate: Fate) {
        let error = self.requests.take(id).and_then(|outcome| outcome.error);
        if let Fate::Fills(message) = fate {
            self.on_filled(id, message, error);
        } else if let Fate::Child(parent) = fate
            && let Some(request) = self.requests.live(parent)
        {
            request.error = request.error.take().or(error);
            self.drop_hold(parent);
        }
    }

    /// Fails a request now, wherever it is, and tells the peer whatever it would otherwise wait for.
    #[cold]
    pub(super) fn terminate(&mut self, net: &mut Net, id: RequestId, error: Error) {
        let Some(request) = self.requests.live(id) else { return };
        let (endpoint, word) = (request.endpoint, id.to_bits());
        let tears_stream = (request.stage, request.role) == (Stage::Sending, Role::StreamSend);
        let notice = match (request.stage, request.role) {
            (Stage::Sending, Role::TagSend(_) | Role::ActiveSend(_)) => {
                Some(Control::new(wire::ABORT, 0, &()))
            }
            (Stage::Offered, Role::TagSend(_)) => {
                Some(Control::new(wire::WITHDRAW, word, &request.word))
            }
            (Stage::Pushing, _) => Some(Control::reply(request.peer, error.status(), 0)),
            // The transport drops the streamed fragments that it still has.
            (Stage::Finishing, _) if request.may_stream => {
                Some(Control::reply(request.peer, error.status(), 0))
            }
            (Stage::Fetching | Stage::Fetched, _) => {
                Some(Control::new(wire::PULL, request.peer, &wire::Pull::default()))
            }
            _ => None,
        };
        let is_end_of_stream =
            request.role == Role::StreamRecv(true) && error.status() == Status::NotConnected;
        request.error = Some(error).filter(|_| !is_end_of_stream);
        let (stage, role, is_held) = (request.stage, request.role, request.holds > 0);
        let receipt = std::mem::take(&mut request.receipt);
        let has_read = matches!(role, Role::StreamRecv(_)) && request.len > 0;
        let read = has_read.then(|| {
            (std::mem::replace(&mut request.data, Data::empty()), std::mem::take(&mut request.len))
        });
        if is_held {
            let its_own = |index| self.loans.at(index).filter(|(_, loan)| loan.request == id);
            for (token, loan) in self.loans_by_request.collect(id.index(), its_own) {
                if matches!(loan.purpose, Purpose::Send | Purpose::Move | Purpose::Receive { .. }) {
                    net.cancel(loan.lane, token.to_bits());
                }
            }
        }
        if stage == Stage::Posted {
            self.expected.remove(id.0);
        }
        if let Some(owner) = self.endpoints.get_mut(endpoint.0) {
            owner.dequeue(id, stage, role);
            self.schedule(endpoint);
        }
        if let Some((mut data, len)) = read {
            self.unread(endpoint, receipt, &mut data, len);
        }
        self.complete(id);
        if has_read {
            self.feed_readers(endpoint);
        }
        if tears_stream {
            let cause = "a write was given up partway, after which the stream cannot go on";
            self.doom(endpoint, Error::new(Status::IoError, cause), Some(0));
        }
        if let Some(control) = notice {
            self.tell(net, endpoint, control);
        }
    }

    /// Posts an operation of the layer below under a new token, and holds the request until it is over.
    pub(super) fn lend(
        &mut self,
        loan: Loan,
        post: impl FnOnce(&mut Self, u64) -> rucx_ucs::Result<rucx_uct::Posted>,
    ) -> rucx_ucs::Result<rucx_uct::Posted> {
        let id = loan.request;
        let token = self.loans.insert(loan);
        let posted = post(self, token.to_bits());
        match (&posted, self.requests.live(id)) {
            (Ok(rucx_uct::Posted::InProgress), Some(request)) => {
                request.holds += 1;
                self.loans_by_request.assign(token.index(), id.index());
            }
            _ => drop(self.loans.remove(token)),
        }
        posted
    }
}
