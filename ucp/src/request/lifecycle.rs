//! Adding a request, completing it exactly once, and reporting its outcome.
#![allow(unsafe_code)]

use rucx_ucs::table::Id;
use rucx_ucs::{Result, Status};
use rucx_uct::{Core as Uct, MemoryKind, Span};

use super::completion::{Completion, CompletionPtr};
use super::outcome::{Outcome, Posted};
use super::record::{CompletionTarget, Purpose, Request, Role, Stage, UctOp};
use crate::buffer::data::Data;
use crate::endpoint::state::{Claim, blocked};
use crate::ids::{EndpointId, RequestId};
use crate::info::Truncated;
use crate::wire;
use crate::worker::event::Event;
use crate::worker::state::{Core, State};

impl Core {
    /// While this is on, a send, receive or remote access that would keep its buffer beyond the call
    /// fails with [`NoResource`](rucx_ucs::Status::NoResource) instead, and has no effect.
    #[inline]
    pub fn refuse_to_queue(&mut self, refuse: bool) {
        self.state.refuses_to_queue = refuse;
    }

    /// Turns a request id, or `NONE`, into the result of a post. A request that is over already is freed.
    #[inline(always)]
    pub(crate) fn posted(&mut self, id: RequestId) -> Posted {
        if id == RequestId::NONE {
            return Posted::Done(Outcome::default());
        }
        self.state.activity = true;
        match self.take(id) {
            Some(outcome) => Posted::Done(outcome),
            None => Posted::Pending(id),
        }
    }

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

    /// Whether the request is a receive or a read of a stream.
    pub(crate) fn is_receive(&self, id: RequestId) -> bool {
        let request = self.state.requests.get(id);
        request.is_some_and(|request| matches!(request.role, Role::Recv | Role::StreamRecv(_)))
    }

    /// Whether any request is in flight, or has an outcome that has not been taken. It walks their table.
    pub fn has_requests(&self) -> bool {
        !self.state.expected.is_empty() || self.state.requests.len() > 0
    }

    /// Whether the request exists: it is in flight, or its outcome has not been taken.
    pub(crate) fn has_request(&self, id: RequestId) -> bool {
        self.state
            .requests
            .get(id)
            .is_some_and(|request| !matches!(request.target, CompletionTarget::Fills(_)))
    }

    /// Asks for an [`Event::Completed`] with `token` when the request is over, or now if it is.
    #[inline(always)]
    pub fn watch(&mut self, id: RequestId, token: u64) {
        match self.state.requests.get_mut(id) {
            Some(request) if request.stage != Stage::Done => {
                request.target = CompletionTarget::Watched(token)
            }
            Some(_) => self.state.events.push_back(Event::Completed { request: id, token }),
            None => {}
        }
    }

    /// Has the outcome of a request written into `record` when it is over, or now if it is. The record
    /// then comes out of [`next_completion`](Self::next_completion), and the id means nothing.
    ///
    /// # Safety
    ///
    /// `record` must be valid for writing, and unused by anything else, until it has come out or the
    /// core is dropped. It need not be initialised.
    #[inline(always)]
    pub unsafe fn complete_into(&mut self, id: RequestId, record: std::ptr::NonNull<Completion>) {
        // SAFETY: passed on to the caller. A request completes once.
        let record = unsafe { CompletionPtr::new(record) };
        record.set_request(id);
        let target = CompletionTarget::Recorded(record);
        match self.state.requests.live(id) {
            Some(request) => request.target = target,
            None => self.state.notify(id, target),
        }
    }

    /// One request in place of several, whose ids then mean nothing. It is over once they all are, and
    /// fails as the first of them did. Abandoning it does not end them.
    pub fn join(&mut self, ids: impl IntoIterator<Item = RequestId>) -> Posted {
        let state = &mut self.state;
        let parent = Request::new(EndpointId::NONE, Role::Parent, Stage::Waiting, Data::empty());
        let parent = state.add_request(parent);
        for id in ids {
            state.requests.live(parent).into_iter().for_each(|parent| parent.holds += 1);
            match state.requests.live(id) {
                Some(request) => request.target = CompletionTarget::Child(parent),
                None => state.notify(id, CompletionTarget::Child(parent)),
            }
        }
        state.finish(parent);
        self.posted(parent)
    }

    /// Lets a request run to its end and be forgotten. Its buffer must last as long as that takes.
    pub fn detach(&mut self, id: RequestId) {
        match self.state.requests.live(id) {
            Some(request) => request.target = CompletionTarget::Detached,
            None => drop(self.take(id)),
        }
    }
}

impl State {
    #[inline(always)]
    pub(crate) fn check_queueing(&self) -> Result<()> {
        if self.refuses_to_queue { Err(blocked()) } else { Ok(()) }
    }

    pub(crate) fn on_reply(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        word: u64,
        reply: wire::Reply,
    ) {
        let Some((id, request)) = self.requests.refusable_by(endpoint, word) else { return };
        if reply.status != 0 {
            let error = wire::refusal(reply.status);
            if request.extra.as_ref().is_some_and(|extra| extra.plan.is_answer_forced)
                && let Some(owner) = self.endpoints.get_mut(endpoint.0)
            {
                owner.rma.fault.get_or_insert(error.clone());
            }
            return self.terminate(uct, id, error);
        }
        if request.role == Role::Atomic {
            request.word = reply.value;
        }
        request.awaited = request.awaited.saturating_sub(1);
        self.advance_request(id);
    }

    pub(crate) fn on_completed(&mut self, uct: &mut Uct, token: u64, result: Result<u64>) {
        let Some(UctOp { request: id, lane, purpose }) = self.uct_ops.remove(Id::from_bits(token))
        else {
            return;
        };
        if let Some(lane) = self.lanes.get_mut(lane) {
            let owner = lane.endpoint;
            match (purpose, self.endpoints.get_mut(owner.0)) {
                (Purpose::Send, _) => lane.zcopies -= 1,
                (Purpose::FlushStripe(count), _) if result.is_ok() => {
                    lane.striped_confirmed = lane.striped_confirmed.max(count)
                }
                (Purpose::Flush(count), Some(endpoint)) if result.is_ok() => {
                    endpoint.rma.confirm_native(count)
                }
                _ => {}
            }
            self.schedule(owner);
        }
        let Some(request) = self.requests.live(id) else { return };
        match result {
            Ok(value) if purpose == Purpose::Fetch => request.word = value,
            Ok(_) => {}
            // A flush of messages alone has nothing to wait for once the peer has closed in good order.
            Err(error)
                if purpose == Purpose::Flush(0) && error.status() == Status::NotConnected => {}
            // The endpoint is about to end, which fails each request with the right cause.
            Err(_) if uct.check_connected(lane).is_err() => return,
            // The sender can still push the message, or say why not.
            Err(_) if purpose == Purpose::Move && request.role == Role::Recv => {
                request.extra().plan.has_failed_read = true
            }
            Err(error) => return self.terminate(uct, id, error),
        }
        if request.stage == Stage::Fetched && request.holds == 1 {
            request.holds = 0;
            return self.send_rtr(uct, id);
        }
        self.drop_hold(id);
    }

    #[inline(always)]
    pub(crate) fn add_request(&mut self, request: Request) -> RequestId {
        self.add_request_with(request.endpoint, || request)
    }

    /// Adds a request on `endpoint`, which `make` builds in its place.
    #[inline(always)]
    pub(crate) fn add_request_with(
        &mut self,
        endpoint: EndpointId,
        make: impl FnOnce() -> Request,
    ) -> RequestId {
        let id = self.requests.insert_with(make);
        if endpoint != EndpointId::NONE
            && let Some(owner) = self.endpoints.get_mut(endpoint.0)
        {
            owner.requests += 1;
            self.requests.list_under(endpoint, id);
        }
        id
    }

    /// Marks a request as fully issued. It completes once its uct operations and replies are in.
    #[inline]
    pub(crate) fn finish(&mut self, id: RequestId) {
        if let Some(request) = self.requests.live(id) {
            request.stage = Stage::Finishing;
            self.advance_request(id);
        }
    }

    #[inline]
    pub(crate) fn drop_hold(&mut self, id: RequestId) {
        if let Some(request) = self.requests.live(id) {
            request.holds -= 1;
            self.advance_request(id);
        }
    }

    /// Completes or reschedules a request after an operation or a reply that it waited for.
    #[inline]
    pub(crate) fn advance_request(&mut self, id: RequestId) {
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
    pub(crate) fn complete(&mut self, id: RequestId) {
        let Some(request) = self.requests.live(id) else { return };
        request.stage = Stage::Done;
        let is_plain = request.data.as_host().is_some_and(|span| request.len <= span.len())
            && request.extra.is_none()
            && request.error.is_none()
            && request.role != Role::Flush;
        if !is_plain || self.traces.follows_requests() {
            return self.complete_with_resources(id);
        }
        let &mut Request { endpoint, target, word, len, .. } = request;
        self.report(id, endpoint, target, Some((word, len)));
    }

    #[inline(never)]
    fn complete_with_resources(&mut self, id: RequestId) {
        self.release_resources(id);
        let Some(&Request { endpoint, role, target, word, len, ref error, .. }) =
            self.requests.get(id)
        else {
            return;
        };
        if self.traces.follows_requests() {
            self.traces.complete(id, role, error.as_ref());
        }
        self.report(id, endpoint, target, error.is_none().then_some((word, len)));
    }

    /// Reports the completion of a request that has just become `Done` and has no resources left to
    /// free. `success` is its word and length, if it has no error.
    #[inline(always)]
    pub(crate) fn report(
        &mut self,
        id: RequestId,
        endpoint: EndpointId,
        target: CompletionTarget,
        success: Option<(u64, usize)>,
    ) {
        self.activity = true;
        if endpoint != EndpointId::NONE {
            self.leave_endpoint(endpoint, id);
        }
        match (target, success) {
            (CompletionTarget::Recorded(record), Some((word, len))) => {
                self.completed.push(record, word, len, None);
                self.requests.free(id);
            }
            (CompletionTarget::Kept, _) => {}
            _ => self.notify(id, target),
        }
    }

    /// Takes a request that has ended off its endpoint, which is serviced if anything waits for that.
    #[inline(never)]
    fn leave_endpoint(&mut self, endpoint: EndpointId, id: RequestId) {
        let Some(owner) = self.endpoints.get_mut(endpoint.0) else { return };
        owner.requests -= 1;
        let is_ending = owner.claim == Claim::Closing || owner.peer_has_released;
        let is_awaited = if owner.rma.is_busy() {
            owner.rma.in_flight.pop_front_if(|oldest| *oldest == id);
            let must_retire = owner.rma.in_flight.front().is_some_and(|&oldest| {
                self.requests.live(oldest).is_none_or(|oldest| oldest.stage == Stage::Waiting)
            });
            must_retire || is_ending || !owner.rma.queue.is_empty()
        } else {
            is_ending && owner.requests == 0
        };
        if is_awaited {
            self.schedule(endpoint);
        }
    }

    /// Frees all that a completed request owns, and records the errors that this reveals.
    fn release_resources(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(id) else { return };
        let data = std::mem::replace(&mut request.data, Data::empty());
        let (stagers, mut error) = (&mut self.scratch.stagers, None);
        let is_read_by_device = request.extra.as_ref().is_some_and(|it| it.plan.is_read_by_device);
        match request.role {
            // Waiting for later copies too would keep them from being batched.
            _ if is_read_by_device && request.holds == 0 => {}
            _ if !is_read_by_device && data.kind() == MemoryKind::Host => {}
            Role::Recv | Role::StreamRecv(_) | Role::Get => error = stagers.settle().err(),
            _ => stagers.settle_reads(),
        }
        if request.role == Role::Recv && request.len > data.len() {
            error = error.or(Some(
                Truncated { tag: request.word, len: request.len, capacity: data.len() }.into(),
            ));
        }
        let extra = request.extra.take();
        if let Some(endpoint) = self.endpoints.get_mut(request.endpoint.0) {
            if request.role == Role::Flush && request.error.is_none() && !request.is_internal {
                error = endpoint.rma.fault.take();
            }
            extra
                .iter()
                .for_each(|extra| endpoint.rma.forget(request.role == Role::Serve, &extra.plan));
        }
        request.error = request.error.take().or(error);
        if let Some(extra) = extra {
            if request.is_batch() {
                let (endpoint, error) = (request.endpoint, request.error.clone());
                self.end_members(endpoint, &extra.members, error.as_ref());
            }
            self.requests.recycle(extra);
        }
        self.spread_device_failure();
    }

    /// After a failed copy to a device, fails the operations that have written to device memory so far.
    pub(crate) fn spread_device_failure(&mut self) {
        let Some(error) = self.scratch.stagers.take_failure() else { return };
        let may_have_written = |it: &&mut Request| {
            // Requests that a device reads for learn of a failure by their ticket.
            let is_staged = it.extra.as_ref().is_none_or(|extra| !extra.plan.is_read_by_device);
            is_staged && it.data.kind() != MemoryKind::Host && (it.len > 0 || !it.is_untouched())
        };
        for request in self.requests.all_live().filter(may_have_written) {
            request.error.get_or_insert_with(|| error.clone());
        }
    }

    /// Delivers the outcome of a request that is `Done` to its completion target.
    #[inline(never)]
    fn notify(&mut self, id: RequestId, target: CompletionTarget) {
        if let CompletionTarget::Watched(token) = target {
            return self.events.push_back(Event::Completed { request: id, token });
        }
        let Some(Outcome { word, len, error, .. }) = self.requests.take(id) else { return };
        if let CompletionTarget::Recorded(record) = target {
            self.completed.push(record, word, len, error);
        } else if let CompletionTarget::Fills(message) = target {
            self.on_filled(id, message, error);
        } else if let CompletionTarget::Child(parent) = target
            && let Some(request) = self.requests.live(parent)
        {
            request.error = request.error.take().or(error);
            self.drop_hold(parent);
        }
    }

    /// Posts an operation of uct under a new token, and holds the request until it is over.
    pub(crate) fn post_uct_op(
        &mut self,
        uct_op: UctOp,
        post: impl FnOnce(&mut Self, u64) -> rucx_ucs::Result<rucx_uct::Posted>,
    ) -> rucx_ucs::Result<rucx_uct::Posted> {
        let id = uct_op.request;
        let token = self.uct_ops.insert(uct_op);
        let posted = post(self, token.to_bits());
        match (&posted, self.requests.live(id)) {
            (Ok(rucx_uct::Posted::InProgress), Some(request)) => {
                request.holds += 1;
                self.uct_ops_by_request.assign(token.index(), id.index());
            }
            _ => drop(self.uct_ops.remove(token)),
        }
        posted
    }

    /// Stores bytes in a request's buffer, unless it has been given up.
    ///
    /// # Safety
    ///
    /// The request must be a receive, a read or a get, whose buffer was lent for writing.
    #[inline(always)]
    pub(crate) unsafe fn unpack(
        &mut self,
        uct: &mut Uct,
        id: RequestId,
        offset: usize,
        bytes: Span<'_>,
    ) {
        let Some(request) = self.requests.live(id) else { return };
        // SAFETY: the caller vouches for the role, and a live request has not completed.
        if let Err(error) = unsafe { request.data.write(&mut self.scratch, offset, bytes) } {
            self.terminate(uct, id, error);
        }
    }
}
