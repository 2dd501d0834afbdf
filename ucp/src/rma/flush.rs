//! Flushes. An endpoint counts its writes, and how many of them the target has confirmed.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Capabilities, Core as Uct, EndpointId as LaneId};

use super::state::Paths;
use crate::buffer::data::Data;
use crate::endpoint::control::Control;
use crate::endpoint::lane::Lanes;
use crate::endpoint::state::{Claim, Endpoint, blocked, closed};
use crate::ids::{EndpointId, RequestId};
use crate::request::outcome::{Outcome, Posted};
use crate::request::record::{CompletionTarget, Purpose, Request, Role, Stage, UctOp};
use crate::wire;
use crate::worker::state::{Core, State};

impl Endpoint {
    /// Whether any write has not been confirmed.
    pub(crate) fn is_dirty(&self, lanes: &Lanes) -> bool {
        let mut lanes = self.lanes.iter().filter_map(|&lane| lanes.get(lane));
        self.rma.native_writes > self.rma.native_confirmed
            || lanes.any(|it| it.written > it.confirmed || it.striped_writes > it.striped_confirmed)
    }

    /// Whether the peer's host lacks something that a connection has been handed.
    fn has_undelivered(&self, uct: &mut Uct) -> bool {
        self.lanes.iter().any(|&lane| awaits_delivery(uct, lane))
    }

    /// Notes whether a connection that ends with `error` loses what its user has sent.
    pub(crate) fn note_losses(&mut self, uct: &mut Uct, lanes: &Lanes, error: &Error) {
        self.rma.has_lost_writes = self.is_dirty(lanes);
        let has_lost_messages = self.counters.messages_sent > 0 && self.has_undelivered(uct);
        // After a peer's orderly close, undelivered messages are not a loss.
        self.rma.has_lost_data = error.status() != Status::NotConnected
            && (self.rma.has_lost_writes || has_lost_messages);
    }

    /// Whether a send is still waiting to be handed off.
    pub(crate) fn has_unsent(&self, lanes: &Lanes) -> bool {
        let mut lanes = self.lanes.iter().filter_map(|&lane| lanes.get(lane));
        !self.messages.is_empty() || lanes.any(|lane| !lane.unsent.is_empty())
    }

    pub(super) fn is_quiescent(&self, lanes: &Lanes) -> bool {
        self.rma.in_flight.is_empty() && !self.is_dirty(lanes)
    }
}

impl Core {
    /// Completes once the connection is up, the earlier puts and atomics are in the target's
    /// memory, the earlier gets are done, and the peer's host has the earlier messages, or the RTS
    /// of each that goes by rendezvous, even if its program is busy. It fails if the target refused
    /// an access. Sends that wait for a receiver whose budget is full stay pending, and it does not
    /// wait for those.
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
        if self.flush_inline(endpoint).is_some() {
            return Ok(Posted::Done(Outcome::default()));
        }
        let id = self.state.enqueue_flush(endpoint, CompletionTarget::Kept);
        self.state.progress_endpoint(&mut self.uct, endpoint);
        Ok(self.posted(id))
    }

    /// Flushes with no request, if all that is left are stores through a mapping. Those need only
    /// the transport's fence. After `None` the flush must queue.
    fn flush_inline(&mut self, id: EndpointId) -> Option<()> {
        let endpoint = self.state.endpoints.get_mut(id.0)?;
        let route = *endpoint.open_route()?;
        let lane = self.state.lanes.get(route.lane)?;
        let is_idle = !endpoint.is_traced
            && endpoint.lanes.len() == 1
            && endpoint.messages.is_empty()
            && endpoint.control.is_empty()
            && !endpoint.rma.is_busy()
            && endpoint.rma.fault.is_none()
            && (lane.queued, lane.written) == (lane.sent, lane.confirmed);
        if !is_idle || !self.state.transports[route.transport].has(Capabilities::RMA_NEEDS_MAPPING)
        {
            return None;
        }
        let posted = self.uct.flush(route.lane, RequestId::NONE.to_bits());
        matches!(posted, Ok(rucx_uct::Posted::Done(_)))
            .then(|| endpoint.rma.confirm_native(endpoint.rma.native_writes))
    }

    /// A [flush](Self::flush) of every endpoint that is in use. One that has ended counts only if it
    /// lost data.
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
            Ok(()) if endpoint.is_idle => false,
            Ok(()) => has_work(endpoint) || endpoint.has_undelivered(&mut self.uct),
            // One that is closing, or about to fail, may still have accesses under way.
            Err(_) => {
                !endpoint.has_ended && (endpoint.rma.is_busy() || endpoint.is_dirty(&state.lanes))
            }
        };
        for id in state.endpoints_where(needs_flush) {
            state.enqueue_flush(id, CompletionTarget::Child(parent));
            state.progress_endpoint(&mut self.uct, id);
        }
        state.finish(parent);
        Ok(self.posted(parent))
    }
}

impl State {
    pub(super) fn endpoints_where(
        &self,
        mut wanted: impl FnMut(&Endpoint) -> bool,
    ) -> smallvec::SmallVec<[EndpointId; 16]> {
        self.endpoints
            .iter()
            .filter(|(_, endpoint)| wanted(endpoint))
            .map(|(id, _)| EndpointId(id))
            .collect()
    }

    /// Blocks the access at the head of the queue until the writes on `paths` are confirmed.
    pub(super) fn await_confirmation(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
        paths: Paths,
    ) -> Result<()> {
        let is_waiting = |state: &mut Self| {
            state.requests.live(id).is_none_or(|request| request.holds + request.awaited > 0)
        };
        if !is_waiting(self) {
            self.confirm(uct, endpoint, id, paths)?;
        }
        if is_waiting(self) { Err(blocked()) } else { Ok(()) }
    }

    /// Makes a request wait until the endpoint's writes so far on `paths` are in the target's memory.
    pub(super) fn confirm(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
        paths: Paths,
    ) -> Result<()> {
        let owner = self.endpoint(endpoint)?;
        let (main, count, lanes) =
            (owner.route.ok_or_else(blocked)?.lane, owner.rma.native_writes, owner.lanes.clone());
        if paths.has(Paths::NATIVE) && count > owner.rma.native_confirmed {
            self.flush_lane(uct, endpoint, id, main)?;
        }
        for lane in lanes.into_iter().filter(|_| paths != Paths::NATIVE) {
            self.confirm_stripe(uct, id, lane)?;
            let Some(written) = self
                .lanes
                .get(lane)
                .filter(|lane| lane.written > lane.confirmed)
                .map(|lane| lane.written)
            else {
                continue;
            };
            self.requests.live(id).ok_or_else(blocked)?.awaited += 1;
            if let Some(atomics) = self.unconfirmed(lane) {
                atomics.note_sync(id.to_bits(), written);
            }
            self.send_control(
                uct,
                endpoint,
                Control::new(wire::SYNC, id.to_bits(), &written).on(lane),
            );
        }
        Ok(())
    }

    fn flush_lane(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
        lane: LaneId,
    ) -> Result<()> {
        let count = self.endpoint(endpoint)?.rma.native_writes;
        let posted = self.post_uct_op(
            UctOp { request: id, lane, purpose: Purpose::Flush(count) },
            |_, token| uct.flush(lane, token),
        );
        // A refusal that has been reported is not reported again.
        if !matches!(posted, Ok(rucx_uct::Posted::InProgress)) && uct.check_connected(lane).is_ok()
        {
            self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.rma.confirm_native(count);
        }
        posted.map(drop)
    }

    pub(crate) fn on_synced(
        &mut self,
        endpoint: EndpointId,
        lane: LaneId,
        word: u64,
        written: u64,
    ) {
        if let Some(lane) = self.lanes.get_mut(lane) {
            lane.confirmed = lane.confirmed.max(written.min(lane.written));
        }
        if self.claim_sync(lane, (word, written)) {
            self.end_sync(endpoint, word);
        }
    }

    /// Lets the request `word` go on after one of its `SYNC`s.
    pub(super) fn end_sync(&mut self, endpoint: EndpointId, word: u64) {
        if let Some((id, request)) = self.requests.named_by(endpoint, word) {
            request.awaited = request.awaited.saturating_sub(1);
            self.advance_request(id);
        }
    }

    /// A refusal is for the next flush to report. It also stops a put that is still being issued.
    pub(crate) fn on_fault(
        &mut self,
        uct: &mut Uct,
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
            self.terminate(uct, id, error);
        }
    }

    /// Queues a flush. Its word is the serial number of the last message that it covers.
    pub(crate) fn enqueue_flush(
        &mut self,
        endpoint: EndpointId,
        target: CompletionTarget,
    ) -> RequestId {
        let word = self.endpoints.get(endpoint.0).map_or(0, |owner| owner.last_serial);
        let id = self.add_request(Request {
            word,
            target,
            ..Request::new(endpoint, Role::Flush, Stage::Accessing, Data::empty())
        });
        if let Some(owner) = self.endpoints.get_mut(endpoint.0) {
            owner.rma.queue.push_back(Some(id));
            self.traces.begin_flush(id, owner.peer_worker);
        }
        if let CompletionTarget::Child(parent) = target {
            self.requests.live(parent).into_iter().for_each(|parent| parent.holds += 1);
        }
        id
    }

    pub(crate) fn start_flush(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        let (owner, request) = (
            self.endpoints.get(endpoint.0).ok_or_else(blocked)?,
            self.requests.live(id).ok_or_else(blocked)?,
        );
        if owner.messages.front().is_some_and(|&(serial, _)| serial <= request.word)
            && !owner.tx_credits.is_stalled()
        {
            return Err(blocked());
        }
        let main = owner.route.ok_or_else(blocked)?.lane;
        let mut paths = Paths::ALL;
        if self.lanes.get(main).is_some_and(|lane| lane.queued > lane.sent) {
            self.flush_lane(uct, endpoint, id, main)?;
            paths = Paths::ORDERED;
        }
        self.confirm(uct, endpoint, id, paths)?;
        // If accesses are in flight, their replies will probably confirm the messages, with no
        // `SYNC`.
        if self.endpoint(endpoint)?.rma.in_flight.is_empty() {
            self.confirm_delivery(uct, endpoint, id)?;
        }
        self.leave_queue(endpoint, id);
        self.retire_accesses(uct, endpoint);
        Ok(())
    }

    /// Makes a flush wait until the peer's host has all that the connections have been handed.
    fn confirm_delivery(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        let lanes = self.endpoint(endpoint)?.lanes.clone();
        let request = self.requests.live(id).ok_or_else(blocked)?;
        // On a single lane, the confirmation that the flush already awaits also covers the messages.
        let is_covered = lanes.len() == 1 && request.holds + request.awaited > 0;
        if is_covered || request.is_internal {
            return Ok(());
        }
        for lane in lanes {
            if awaits_delivery(uct, lane) {
                let uct_op = UctOp { request: id, lane, purpose: Purpose::Flush(0) };
                let _ = self.post_uct_op(uct_op, |_, token| uct.flush(lane, token))?;
            }
        }
        Ok(())
    }

    /// Queues a second flush for a close whose operations are over, and says whether it did. The data
    /// of a rendezvous leaves after the first.
    pub(crate) fn begin_final_flush(&mut self, uct: &mut Uct, id: EndpointId) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return false };
        if endpoint.claim != Claim::Closing
            || endpoint.rma.has_final_flush
            || !endpoint.has_undelivered(uct)
        {
            return false;
        }
        endpoint.rma.has_final_flush = true;
        let closer = endpoint.closer;
        self.enqueue_flush(id, CompletionTarget::Child(closer));
        self.schedule(id);
        true
    }

    /// Dequeues the access at the head of the queue, which has been fully issued.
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
    pub(crate) fn retire_accesses(&mut self, uct: &mut Uct, endpoint: EndpointId) {
        while let Some(in_flight) =
            self.endpoints.get_mut(endpoint.0).map(|owner| &mut owner.rma.in_flight)
            && let Some(&id) = in_flight.front()
        {
            match self.requests.live(id).map(|request| request.stage) {
                None => drop(in_flight.pop_front()),
                Some(Stage::Waiting) => match self.confirm_delivery(uct, endpoint, id) {
                    Ok(()) => self.finish(id),
                    // An error here means that the connection is about to end, which fails the flush.
                    Err(_) => return,
                },
                Some(_) => return,
            }
        }
    }
}

/// Whether a flush must wait for the lane's messages. After the peer's orderly close it need not.
fn awaits_delivery(uct: &mut Uct, lane: LaneId) -> bool {
    uct.has_undelivered(lane)
        && !uct.check_connected(lane).is_err_and(|error| error.status() == Status::NotConnected)
}
