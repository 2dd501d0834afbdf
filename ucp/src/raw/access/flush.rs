//! Ordering and completing remote accesses: fences and flushes.
//!
//! An endpoint counts its writes, and how many the target has confirmed. A fence costs nothing
//! while accesses keep to one path that is ordered by itself; where the path changes, the later
//! access waits until all before it is confirmed. Messages have a queue of their own, in which a
//! fence puts a barrier if they could overtake an access.

use std::collections::VecDeque;

use rucx_ucs::{Error, Result, Status};

use super::endpoint::{Claim, Endpoint, Lanes, closed};
use super::plan::{Paths, Plan};
use super::pump::{Control, blocked};
use super::queue::Queue;
use super::request::{Fate, Loan, Purpose, Request, Role, Stage};
use super::{Core, Data, EndpointId, LaneId, Net, Outcome, Posted, RequestId, State, wire};
use crate::Counters;

/// An endpoint's remote accesses.
#[derive(Default)]
pub(super) struct Accesses {
    /// Those that have not been issued whole. `None` is a fence.
    pub(super) queue: Queue<Option<RequestId>>,
    /// Those that have, oldest first. Some behind the first may have completed.
    pub(super) in_flight: VecDeque<RequestId>,
    /// The paths in use since the last fence, and those before it that may not have drained.
    used: Paths,
    fenced: Paths,
    pub(super) native_writes: u64,
    native_confirmed: u64,
    /// The weight of the gets that this side has asked for, and of those that it is answering.
    pub(super) asked: usize,
    pub(super) serving: usize,
    /// The first refusal that no request or flush has reported.
    pub(super) fault: Option<Error>,
    /// The connection ended with writes unconfirmed.
    pub(super) has_lost_writes: bool,
    /// The connection failed with writes or messages that the peer may not have, and no flush has
    /// said so.
    pub(super) has_lost_data: bool,
    /// Whether a close has queued its second flush.
    has_final_flush: bool,
}

impl Accesses {
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        !self.in_flight.is_empty() || !self.queue.is_empty()
    }

    #[inline(always)]
    pub(super) fn is_clear_for_native(&self) -> bool {
        self.queue.is_empty() && self.fenced.0 <= Paths::NATIVE.0
    }

    /// Whether an emulated access may take `path` now.
    #[inline(always)]
    pub(super) fn is_clear_for(&self, path: Paths) -> bool {
        self.queue.is_empty() && self.fenced.0 & !(path.0 & Paths::ORDERED.0) == 0
    }

    /// Notes an access that was loads and stores.
    #[inline(always)]
    pub(super) fn note_native(&mut self, is_write: bool) {
        self.used.add(Paths::NATIVE);
        self.native_writes += u64::from(is_write);
    }

    pub(super) fn confirm_native(&mut self, count: u64) {
        self.native_confirmed = self.native_confirmed.max(count);
    }

    /// Takes a completed request's weight off.
    pub(super) fn forget(&mut self, role: Role, plan: &Plan) {
        *(if role == Role::Serve { &mut self.serving } else { &mut self.asked }) -= plan.weight;
    }
}

impl Endpoint {
    /// Whether any write has not been confirmed.
    pub(super) fn is_dirty(&self, lanes: &Lanes) -> bool {
        let mut lanes = self.lanes.iter().filter_map(|&lane| lanes.get(lane));
        self.rma.native_writes > self.rma.native_confirmed
            || lanes.any(|lane| lane.written > lane.confirmed)
    }

    /// Whether the peer's host lacks something that a connection has been handed.
    fn has_undelivered(&self, net: &mut Net) -> bool {
        self.lanes.iter().any(|&lane| awaits_delivery(net, lane))
    }

    /// Notes whether a connection that ends with `error` loses what its user has sent.
    pub(super) fn note_losses(&mut self, net: &mut Net, lanes: &Lanes, error: &Error) {
        self.rma.has_lost_writes = self.is_dirty(lanes);
        let has_lost_messages = self.counters.messages_sent > 0 && self.has_undelivered(net);
        // A peer that closed in good order has taken all that it wanted.
        self.rma.has_lost_data = error.status() != Status::NotConnected
            && (self.rma.has_lost_writes || has_lost_messages);
    }

    /// Whether a send is still waiting to be handed off.
    pub(super) fn has_unsent(&self, lanes: &Lanes) -> bool {
        let mut lanes = self.lanes.iter().filter_map(|&lane| lanes.get(lane));
        !self.messages.is_empty() || lanes.any(|lane| !lane.unsent.is_empty())
    }

    fn is_quiescent(&self, lanes: &Lanes) -> bool {
        self.rma.in_flight.is_empty() && !self.is_dirty(lanes)
    }
}

/// A peer that has closed in good order wants nothing more.
fn awaits_delivery(net: &mut Net, lane: LaneId) -> bool {
    net.has_undelivered(lane)
        && !net.check_connected(lane).is_err_and(|error| error.status() == Status::NotConnected)
}

impl Core {
    /// Makes the endpoint's earlier puts, gets and atomics take effect before its later ones, and
    /// before its later messages arrive.
    pub fn fence(&mut self, endpoint: EndpointId) -> Result<()> {
        let (state, net) = (&mut self.state, &mut self.net);
        if state.open_endpoint(endpoint)?.rma.queue.back() == Some(&None) {
            return Ok(());
        }
        if state.could_message_overtake(endpoint) {
            state.raise_barrier(net, endpoint);
        }
        let rma = &mut state.open_endpoint(endpoint)?.rma;
        rma.queue.push_back(None);
        if rma.queue.len() == 1 {
            state.apply_fence(net, endpoint);
        }
        Ok(())
    }

    /// A [fence](Self::fence) on every endpoint.
    pub fn fence_all(&mut self) {
        let is_in_use = |endpoint: &Endpoint| {
            endpoint.rma.used != Paths::default() || !endpoint.rma.queue.is_empty()
        };
        for id in self
            .state
            .endpoints_where(|endpoint| is_in_use(endpoint) && endpoint.check_open().is_ok())
        {
            // An endpoint that has failed in the meantime has nothing left to order.
            let _ = self.fence(id);
        }
    }

    /// Completes once the connection is up, the earlier puts and atomics are in the target's memory,
    /// the earlier gets are done, and the peer's host has the earlier messages or their
    /// announcements, even if its program is busy. It fails if the target refused an access. Sends
    /// that wait for a receiver whose budget is full stay pending, and it does not wait for those.
    pub fn flush(&mut self, endpoint: EndpointId) -> Result<Posted> {
        let owner = self.state.endpoints.get_mut(endpoint.0).ok_or_else(closed)?;
        owner.rma.has_lost_data = false;
        if owner.has_ended
            && !owner.rma.has_lost_writes
            && owner.error.as_ref().is_some_and(|error| error.status() == Status::NotConnected)
        {
            return Ok(Posted::Done(Outcome::default()));
        }
        owner.check_open()?;
        let id = self.state.enqueue_flush(endpoint, Fate::Kept);
        self.state.service(&mut self.net, endpoint);
        Ok(self.posted(id))
    }

    /// A [flush](Self::flush) of every endpoint. One that has ended counts only if it lost data.
    pub fn flush_all(&mut self) -> Result<Posted> {
        let state = &mut self.state;
        let mut parent =
            Request::new(EndpointId::NONE, Role::Parent, Stage::Waiting, Data::empty());
        for (_, endpoint) in state.endpoints.iter_mut() {
            let rma = &mut endpoint.rma;
            if std::mem::take(&mut rma.has_lost_writes) | std::mem::take(&mut rma.has_lost_data) {
                parent.error = endpoint.error.clone();
            }
        }
        let parent = state.add_request(parent);
        let has_work = |endpoint: &Endpoint| {
            let is_sending = endpoint
                .route
                .and_then(|route| state.lanes.get(route.lane))
                .is_none_or(|lane| lane.queued > lane.sent);
            is_sending
                || !endpoint.messages.is_empty()
                || endpoint.rma.is_busy()
                || endpoint.rma.fault.is_some()
                || endpoint.is_dirty(&state.lanes)
        };
        let needs_flush = |endpoint: &Endpoint| match endpoint.check_open() {
            Ok(()) => has_work(endpoint) || endpoint.has_undelivered(&mut self.net),
            // One that is closing, or about to fail, may still have accesses under way.
            Err(_) => {
                !endpoint.has_ended && (endpoint.rma.is_busy() || endpoint.is_dirty(&state.lanes))
            }
        };
        for id in state.endpoints_where(needs_flush) {
            state.enqueue_flush(id, Fate::Child(parent));
            state.service(&mut self.net, id);
        }
        state.finish(parent);
        Ok(self.posted(parent))
    }
}

impl State {
    fn endpoints_where(
        &self,
        mut wanted: impl FnMut(&Endpoint) -> bool,
    ) -> smallvec::SmallVec<[EndpointId; 16]> {
        self.endpoints
            .iter()
            .filter(|(_, endpoint)| wanted(endpoint))
            .map(|(id, _)| EndpointId(id))
            .collect()
    }

    /// Accounts for an access that needed no request, and lends the counters.
    #[inline(always)]
    pub(super) fn note_immediate(&mut self, id: EndpointId, is_write: bool) -> &mut Counters {
        let endpoint = self.endpoints.get_mut(id.0).expect("the access has just used it");
        endpoint.rma.note_native(is_write);
        &mut endpoint.counters
    }

    /// The same for one that has left as a message.
    #[inline(always)]
    pub(super) fn note_emulated(&mut self, id: EndpointId, path: Paths) -> &mut Counters {
        let endpoint = self.endpoints.get_mut(id.0).expect("the access has just used it");
        endpoint.rma.used.add(path);
        endpoint.counters.emulated += 1;
        &mut endpoint.counters
    }

    /// Has the endpoint serviced after the end of a request, unless that was its only access.
    pub(super) fn move_past(&mut self, id: EndpointId, request: RequestId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        endpoint.rma.in_flight.pop_front_if(|oldest| *oldest == request);
        if endpoint.rma.is_busy() || endpoint.claim == Claim::Closing || endpoint.peer_has_released
        {
            self.schedule(id);
        }
    }

    /// Whether an access has not been issued, or is not a write that later messages follow.
    fn could_message_overtake(&self, id: EndpointId) -> bool {
        let Some(Endpoint { rma, .. }) = self.endpoints.get(id.0) else { return false };
        let is_get = |&id: &RequestId| self.requests.get(id).is_some_and(|it| it.role == Role::Get);
        !rma.queue.is_empty() || rma.used.has(Paths::UNORDERED) || rma.in_flight.iter().any(is_get)
    }

    /// Holds the endpoint's later messages back until a flush is over.
    fn raise_barrier(&mut self, net: &mut Net, id: EndpointId) {
        let barrier = Request::new(id, Role::Parent, Stage::Queued, Data::empty());
        let barrier = self.add_request(Request { fate: Fate::Detached, ..barrier });
        let flush = self.enqueue_flush(id, Fate::Child(barrier));
        self.requests.live(flush).into_iter().for_each(|flush| flush.leaves_refusal = true);
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            endpoint.last_serial += 1;
            endpoint.messages.push_back((endpoint.last_serial, barrier));
        }
        self.pump(net, id);
    }

    /// Lets the messages behind the barrier at the head of their queue go, once its flush is over.
    #[cold]
    pub(super) fn lower_barrier(&mut self, endpoint: EndpointId, id: RequestId) -> Result<()> {
        let barrier = self.requests.live(id).filter(|it| it.holds == 0).ok_or_else(blocked)?;
        let owner = self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?;
        // If its flush has failed, that is for the user's own to report.
        owner.rma.fault = owner.rma.fault.take().or(barrier.error.take());
        owner.messages.pop_front();
        self.finish(id);
        Ok(())
    }

    /// Applies the fence at the head of the queue.
    pub(super) fn apply_fence(&mut self, net: &mut Net, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        endpoint.rma.queue.pop_front();
        let used = std::mem::take(&mut endpoint.rma.used);
        endpoint.rma.fenced.add(used);
        if used.has(Paths::NATIVE)
            && endpoint.route.is_some_and(|route| net.fence(route.lane).is_err())
        {
            endpoint.rma.fenced.add(Paths::UNORDERED);
        }
    }

    /// Lets the access at the head of the queue take `path`, unless it could overtake one that is fenced.
    pub(super) fn pass_fence(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
        path: Paths,
    ) -> Result<()> {
        let fenced = self.endpoint(endpoint)?.rma.fenced;
        if fenced != Paths::default() && (fenced != path || path == Paths::UNORDERED) {
            self.retire_accesses(net, endpoint);
            self.await_confirmation(net, endpoint, id, Paths::ALL)?;
            let owner = self
                .endpoints
                .get_mut(endpoint.0)
                .filter(|owner| owner.is_quiescent(&self.lanes))
                .ok_or_else(blocked)?;
            (owner.rma.fenced, owner.rma.used) = Default::default();
        }
        self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.rma.used.add(path);
        self.requests.live(id).ok_or_else(blocked)?.extra().plan.paths.add(path);
        Ok(())
    }

    /// Blocks the access at the head of the queue until the writes on `paths` are confirmed.
    pub(super) fn await_confirmation(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
        paths: Paths,
    ) -> Result<()> {
        let is_waiting = |state: &mut Self| {
            state.requests.live(id).is_none_or(|request| request.holds + request.awaited > 0)
        };
        if !is_waiting(self) {
            self.confirm(net, endpoint, id, paths)?;
        }
        if is_waiting(self) { Err(blocked()) } else { Ok(()) }
    }

    /// Makes a request wait until the endpoint's writes so far on `paths` are in the target's memory.
    pub(super) fn confirm(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
        paths: Paths,
    ) -> Result<()> {
        let owner = self.endpoint(endpoint)?;
        let (main, count, lanes) =
            (owner.route.ok_or_else(blocked)?.lane, owner.rma.native_writes, owner.lanes.clone());
        if paths.has(Paths::NATIVE) && count > owner.rma.native_confirmed {
            self.flush_lane(net, endpoint, id, main)?;
        }
        for lane in lanes.into_iter().filter(|_| paths != Paths::NATIVE) {
            let Some(written) = self
                .lanes
                .get(lane)
                .filter(|lane| lane.written > lane.confirmed)
                .map(|lane| lane.written)
            else {
                continue;
            };
            self.requests.live(id).ok_or_else(blocked)?.awaited += 1;
            self.tell(net, endpoint, Control::new(wire::SYNC, id.to_bits(), &written).on(lane));
        }
        Ok(())
    }

    fn flush_lane(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
        lane: LaneId,
    ) -> Result<()> {
        let count = self.endpoint(endpoint)?.rma.native_writes;
        let posted = self
            .lend(Loan { request: id, lane, purpose: Purpose::Flush(count) }, |_, token| {
                net.flush(lane, token)
            });
        // A refusal that has been reported is not reported again.
        if !matches!(posted, Ok(rucx_uct::Posted::InProgress)) && net.check_connected(lane).is_ok()
        {
            self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.rma.confirm_native(count);
        }
        posted.map(drop)
    }

    pub(super) fn on_synced(
        &mut self,
        endpoint: EndpointId,
        lane: LaneId,
        word: u64,
        written: u64,
    ) {
        if let Some(lane) = self.lanes.get_mut(lane) {
            lane.confirmed = lane.confirmed.max(written.min(lane.written));
        }
        if let Some((id, request)) = self.requests.named_by(endpoint, word) {
            request.awaited = request.awaited.saturating_sub(1);
            self.review(id);
        }
    }

    /// A refusal is for the next flush to report. It also stops a put that is still being issued.
    pub(super) fn on_fault(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        word: u64,
        error: Error,
    ) {
        if let Some(owner) = self.endpoints.get_mut(endpoint.0) {
            owner.rma.fault.get_or_insert(error.clone());
        }
        if let Some((id, Request { stage: Stage::Accessing, .. })) =
            self.requests.refusable_by(endpoint, word)
        {
            self.terminate(net, id, error);
        }
    }

    /// Queues a flush. Its word is the serial number of the last message that it covers.
    pub(super) fn enqueue_flush(&mut self, endpoint: EndpointId, fate: Fate) -> RequestId {
        let word = self.endpoints.get(endpoint.0).map_or(0, |owner| owner.last_serial);
        let id = self.add_request(Request {
            word,
            fate,
            ..Request::new(endpoint, Role::Flush, Stage::Accessing, Data::empty())
        });
        self.endpoints
            .get_mut(endpoint.0)
            .into_iter()
            .for_each(|owner| owner.rma.queue.push_back(Some(id)));
        if let Fate::Child(parent) = fate {
            self.requests.live(parent).into_iter().for_each(|parent| parent.holds += 1);
        }
        id
    }

    pub(super) fn start_flush(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        let (owner, request) = (
            self.endpoints.get(endpoint.0).ok_or_else(blocked)?,
            self.requests.live(id).ok_or_else(blocked)?,
        );
        if owner.messages.front().is_some_and(|&(serial, _)| serial <= request.word)
            && !owner.allowance.is_stalled()
        {
            return Err(blocked());
        }
        let main = owner.route.ok_or_else(blocked)?.lane;
        let mut paths = Paths::ALL;
        if self.lanes.get(main).is_some_and(|lane| lane.queued > lane.sent) {
            self.flush_lane(net, endpoint, id, main)?;
            paths = Paths::ORDERED;
        }
        self.confirm(net, endpoint, id, paths)?;
        // Otherwise the answers to the accesses are likely to settle it.
        if self.endpoint(endpoint)?.rma.in_flight.is_empty() {
            self.confirm_delivery(net, endpoint, id)?;
        }
        self.leave_queue(endpoint, id);
        self.retire_accesses(net, endpoint);
        Ok(())
    }

    /// Makes a flush wait until the peer's host has all that the connections have been handed.
    fn confirm_delivery(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        let lanes = self.endpoint(endpoint)?.lanes.clone();
        let request = self.requests.live(id).ok_or_else(blocked)?;
        // What it already waits for on the only connection is behind the messages.
        let is_covered = lanes.len() == 1 && request.holds + request.awaited > 0;
        if is_covered || request.leaves_refusal {
            return Ok(());
        }
        for lane in lanes {
            if awaits_delivery(net, lane) {
                let loan = Loan { request: id, lane, purpose: Purpose::Flush(0) };
                let _ = self.lend(loan, |_, token| net.flush(lane, token))?;
            }
        }
        Ok(())
    }

    /// Queues a second flush for a close whose operations are over, and says whether it did. The data
    /// of a rendezvous leaves after the first.
    pub(super) fn begin_final_flush(&mut self, net: &mut Net, id: EndpointId) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return false };
        if endpoint.claim != Claim::Closing
            || endpoint.rma.has_final_flush
            || !endpoint.has_undelivered(net)
        {
            return false;
        }
        endpoint.rma.has_final_flush = true;
        let closer = endpoint.closer;
        self.enqueue_flush(id, Fate::Child(closer));
        self.schedule(id);
        true
    }

    /// Moves on from the head of the queue, which has been issued whole.
    pub(super) fn leave_queue(&mut self, endpoint: EndpointId, id: RequestId) {
        let (Some(owner), Some(request)) =
            (self.endpoints.get_mut(endpoint.0), self.requests.live(id))
        else {
            return;
        };
        owner.rma.queue.pop_front();
        request.stage = match request.role {
            Role::Flush if !owner.rma.in_flight.is_empty() => Stage::Waiting,
            Role::Get if request.moved < request.end => Stage::Receiving,
            _ => Stage::Finishing,
        };
        if request.stage == Stage::Finishing && request.holds + request.awaited == 0 {
            return self.complete(id);
        }
        owner.rma.in_flight.push_back(id);
    }

    /// Forgets the oldest accesses that have completed, and lets a flush that waited for them finish.
    pub(super) fn retire_accesses(&mut self, net: &mut Net, endpoint: EndpointId) {
        while let Some(in_flight) =
            self.endpoints.get_mut(endpoint.0).map(|owner| &mut owner.rma.in_flight)
            && let Some(&id) = in_flight.front()
        {
            match self.requests.live(id).map(|request| request.stage) {
                None => drop(in_flight.pop_front()),
                Some(Stage::Waiting) => match self.confirm_delivery(net, endpoint, id) {
                    Ok(()) => self.finish(id),
                    // Only a connection that is about to end refuses, and its end fails the flush.
                    Err(_) => return,
                },
                Some(_) => return,
            }
        }
    }
}
