//! Ending an endpoint: by an orderly close, by force, or because the peer has gone.
//!
//! Closing finishes the endpoint's work and then sends `RELEASE`. The connection stays, because the
//! peer may still use its own endpoint. A side closes the connection once it has received `RELEASE`
//! and its own user holds no endpoint on it. A client-server endpoint ends as soon as either side
//! releases it.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Capabilities, Core as Uct, EndpointId as LaneId};

use super::close_state::Unmatched;
use super::control::Control;
use super::state::{Claim, Endpoint, closed, peer_closed};
use crate::buffer::data::Data;
use crate::ids::{EndpointId, RequestId};
use crate::request::outcome::{Outcome, Posted};
use crate::request::record::{CompletionTarget, Request, Role, Stage};
use crate::wire;
use crate::wireup::pairing::Series;
use crate::worker::event::Event;
use crate::worker::state::{Core, State};

/// After one connection of an endpoint has failed, the most rounds in which the others deliver.
const GRACE_ROUNDS: u32 = 4096;
impl Core {
    /// Gives up the claim on an endpoint. The request finishes the sends, flushes, and sends `RELEASE`;
    /// it succeeds once the peer's host has everything, or if the peer has closed. It fails if the
    /// connection loses something, unless a flush has reported that. Abandoning it
    /// [aborts](Self::abort) the endpoint.
    ///
    /// Receives that are tied to the endpoint and have not matched are cancelled. So are the sends
    /// that no receive has matched, if the peer's close waits for this side in the same way.
    pub fn close(&mut self, id: EndpointId) -> Result<Posted> {
        self.begin_close(id, true)
    }

    fn begin_close(&mut self, id: EndpointId, is_awaited: bool) -> Result<Posted> {
        let (state, uct) = (&mut self.state, &mut self.uct);
        if state.endpoints.get(id.0).is_some_and(|endpoint| endpoint.is_idle) {
            self.abort(id);
            return Ok(Posted::Done(Outcome::default()));
        }
        match state.endpoints.get(id.0).map(|endpoint| (endpoint.claim, endpoint.error.is_some())) {
            Some((Claim::Claimed | Claim::Unclaimed, false)) => {}
            Some((Claim::Closing, _)) => {
                return Err(Error::new(Status::Busy, "the endpoint is being closed already"));
            }
            Some((_, true)) => {
                let error = state.loss_of(uct, id);
                self.abort(id);
                return Ok(Posted::Done(Outcome { error, ..Outcome::default() }));
            }
            _ => return Ok(Posted::Done(Outcome::default())),
        }
        state.fail_receives(uct, id, &Error::new(Status::Canceled, "the endpoint was closed"));
        if is_awaited {
            state.start_deadlock_detection(uct, id);
        }
        let parent = Request::new(EndpointId::NONE, Role::Parent, Stage::Waiting, Data::empty());
        let closer = state.add_request(Request { peer: id.to_bits(), ..parent });
        state.enqueue_flush(id, CompletionTarget::Child(closer));
        if let Some(endpoint) = state.endpoints.get_mut(id.0) {
            if endpoint.claim == Claim::Unclaimed {
                state.pairings.remove(endpoint.pairing, id);
            }
            endpoint.closer = closer;
            endpoint.set_claim(Claim::Closing);
        }
        state.discard_stream(id);
        state.progress_endpoint(uct, id);
        Ok(self.posted(closer))
    }

    /// [Closes](Self::close) an endpoint in the background, where its sends wait for any late receive.
    pub fn release(&mut self, id: EndpointId) {
        if let Ok(Posted::Pending(request)) = self.begin_close(id, false) {
            self.detach(request);
        }
    }

    /// Gives up the claim on an endpoint and ends its connection now, in both directions. Its
    /// operations fail with [`Canceled`](Status::Canceled) before this returns.
    pub fn abort(&mut self, id: EndpointId) {
        self.state.abort(&mut self.uct, id);
    }
}

impl State {
    fn abort(&mut self, uct: &mut Uct, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        if std::mem::take(&mut endpoint.is_idle) {
            self.pairings.note_idle_close(endpoint.pairing);
        }
        endpoint.set_claim(Claim::Released);
        let closer = std::mem::take(&mut endpoint.closer);
        let error = Error::new(Status::Canceled, "the endpoint was aborted; delivery is unknown");
        self.terminate(uct, closer, error.clone());
        self.end_endpoint(uct, id, error);
    }

    /// The error of an endpoint that has failed, if the peer may lack something that was sent.
    fn loss_of(&mut self, uct: &mut Uct, id: EndpointId) -> Option<Error> {
        let endpoint = self.endpoints.get_mut(id.0)?;
        let error = endpoint.error.clone()?;
        if !endpoint.has_ended {
            endpoint.note_losses(uct, &self.lanes, &error);
        }
        endpoint.rma.has_lost_data.then_some(error)
    }

    pub(crate) fn abort_if_closed_by(&mut self, uct: &mut Uct, request: RequestId) {
        let Some(closer) = self.requests.get(request) else { return };
        let id = EndpointId::from_bits(closer.peer);
        if self.endpoints.get(id.0).is_some_and(|endpoint| endpoint.closer == request) {
            self.abort(uct, id);
        }
    }

    /// Fails the receives and reads that wait for a message on this endpoint.
    fn fail_receives(&mut self, uct: &mut Uct, id: EndpointId, error: &Error) {
        self.fail_readers(uct, id, error);
        if self.endpoints.get(id.0).is_some_and(|endpoint| endpoint.requests > 0) {
            for request in self.requests.of(id, |request| request.stage == Stage::Posted) {
                self.terminate(uct, request, error.clone());
            }
        }
    }

    pub(crate) fn on_release(&mut self, uct: &mut Uct, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            endpoint.peer_has_released = true;
            self.store.budget.note_departure(&mut endpoint.rx_credits, size_of::<Endpoint>());
            let ends_now = endpoint.pairing.series == Series::Socket && endpoint.requests > 0;
            self.fail_receives(uct, id, &peer_closed());
            let awaits_match = |request: &Request| {
                request.stage == Stage::AwaitingRtr
                    || matches!(request.role, Role::TagSend(_)) && request.awaited > 0
            };
            for request in if ends_now { self.requests.of(id, awaits_match) } else { Vec::new() } {
                self.terminate(uct, request, peer_closed());
            }
            self.schedule(id);
        }
    }

    pub(crate) fn on_disconnected(&mut self, uct: &mut Uct, lane: LaneId, error: Error) {
        let Some((id, transport, was_up)) =
            self.lanes.get(lane).map(|lane| (lane.endpoint, lane.transport, lane.is_up))
        else {
            return uct.close(lane);
        };
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        if was_up && error.status() != Status::NotConnected && endpoint.main == Some(lane) {
            // A stripe's orderly close must not hide that the main connection has lost messages.
            endpoint.error.take_if(|earlier| earlier.status() == Status::NotConnected);
        }
        if !was_up {
            endpoint.lanes.retain(|other| *other != lane);
            self.lanes.remove(lane);
            uct.close(lane);
            return self.on_dial_failed(uct, id, lane, transport, error);
        }
        self.lanes.get_mut(lane).into_iter().for_each(|lane| lane.is_up = false);
        if !endpoint
            .lanes
            .iter()
            .any(|&other| self.lanes.get(other).is_some_and(|other| other.is_up))
        {
            return self.end_endpoint(uct, id, error);
        }
        // After one lane's orderly close, the other lanes close too, once they have delivered what
        // they carry.
        let grace = (error.status() != Status::NotConnected).then_some(GRACE_ROUNDS);
        self.fail_endpoint(id, error, grace);
    }

    /// Refuses new work on an endpoint, and ends it within `grace` rounds of progress, if given.
    #[cold]
    pub(crate) fn fail_endpoint(&mut self, id: EndpointId, error: Error, grace: Option<u32>) {
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            endpoint.error.get_or_insert(error);
            (endpoint.route, endpoint.grace) = (None, endpoint.grace.or(grace));
            self.is_quiet = false;
            self.schedule(id);
        }
    }

    /// Takes the next step towards the end of an endpoint, if one is due.
    pub(crate) fn advance_close(&mut self, uct: &mut Uct, id: EndpointId) {
        if self.endpoints.get(id.0).is_some_and(|it| it.unmatched != Unmatched::Keep) {
            self.review_unmatched(uct, id);
        }
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        if endpoint.has_ended {
            return self.free_if_unwanted(id);
        }
        if let Some(grace) = &mut endpoint.grace {
            if *grace == 0 || self.is_quiet {
                return self.end_endpoint(uct, id, closed());
            }
            *grace -= 1;
            return self.schedule(id);
        }
        if endpoint.requests > 0 || endpoint.route.is_none() {
            if endpoint.claim == Claim::Closing {
                self.review_deadlock(uct, id);
                self.review_fetch_request(id);
            }
            return;
        }
        if self.begin_final_flush(uct, id) {
            return;
        }
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        if endpoint.claim == Claim::Closing {
            endpoint.claim = Claim::Released;
            let closer = endpoint.closer;
            self.send_control(uct, id, Control::new(wire::RELEASE, 0, &()).holding(closer));
            self.finish(closer);
        }
        let Some(endpoint) = self.endpoints.get(id.0).filter(|endpoint| endpoint.peer_has_released)
        else {
            return;
        };
        let is_wanted = match endpoint.claim {
            _ if endpoint.pairing.series == Series::Socket => false,
            // The user may yet claim it, to receive what it holds.
            Claim::Unclaimed => endpoint.rx_credits.holds_messages(),
            claim => claim == Claim::Claimed,
        };
        if !is_wanted && endpoint.control.is_empty() {
            self.end_endpoint(uct, id, peer_closed());
        }
    }

    /// Closes an endpoint's connections and fails all its operations, with the error that it has
    /// or else with `error`.
    #[cold]
    pub(crate) fn end_endpoint(&mut self, uct: &mut Uct, id: EndpointId, error: Error) {
        let Some(endpoint) = self.endpoints.get(id.0) else { return };
        if endpoint.has_ended {
            return self.free_if_unwanted(id);
        }
        self.log_traffic(uct, endpoint);
        let counters = self.counters(uct, endpoint);
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        (endpoint.has_ended, endpoint.counters) = (true, counters);
        let error = endpoint.error.get_or_insert(error).clone();
        self.store.budget.note_departure(&mut endpoint.rx_credits, size_of::<Endpoint>());
        let is_direct = |lane: &LaneId| {
            self.lanes
                .get(*lane)
                .is_some_and(|lane| self.transports[lane.transport].has(Capabilities::GET_SHORT))
        };
        if error.status() == Status::NotConnected && endpoint.lanes.iter().all(is_direct) {
            // Stores through a mapping are complete, though no flush confirmed them before the peer left.
            endpoint.rma.confirm_native(endpoint.rma.native_writes);
        }
        endpoint.note_losses(uct, &self.lanes, &error);
        let has_unsent = error.status() != Status::NotConnected && endpoint.has_unsent(&self.lanes);
        let loss = (endpoint.rma.has_lost_data || has_unsent).then(|| error.clone());
        let is_cut_short = !endpoint.messages.is_empty();
        (endpoint.route, endpoint.dialling, endpoint.address) = (None, None, None);
        endpoint.ipc = None;
        endpoint.clear_queues();
        let (claim, closer, has_requests) =
            (endpoint.claim, endpoint.closer, endpoint.requests > 0);
        for lane in endpoint.lanes.drain(..) {
            match error.status() {
                // After an orderly close the peer would assume that it has received everything, so abort.
                Status::Canceled if is_cut_short => {
                    uct.abort(lane, &Status::ConnectionReset.into())
                }
                Status::NotConnected | Status::Canceled => uct.close(lane),
                _ => uct.abort(lane, &error),
            }
            self.lanes.remove(lane);
        }
        if claim != Claim::Unclaimed {
            self.pairings.remove(endpoint.pairing, id);
        }
        rucx_ucs::log!(debug, peer = endpoint.peer_worker, %error, "the endpoint has ended");
        self.traces.end_wireup(id, &error);
        self.sockets.cancel_dial(id);
        self.note_dial_end();
        self.throttled.remove(id);
        self.bound_keys.remove(id);
        self.activity = true;
        let refusal = self.requests.live(closer).and_then(|request| request.error.take()).or(loss);
        self.abort_assembly(uct, id, &error);
        self.fail_readers(uct, id, &error);
        for request in if has_requests { self.requests.of(id, |_| true) } else { Vec::new() } {
            self.terminate(uct, request, error.clone());
        }
        // The close completes last, since its caller may then free what the other operations refer to.
        if let Some(request) = self.requests.live(closer) {
            (request.stage, request.holds, request.error) = (Stage::Finishing, 0, refusal);
            self.complete(closer);
        }
        self.drop_unmatched_rts(id);
        self.review_unmatched(uct, id);
        if matches!(claim, Claim::Claimed | Claim::Unclaimed) {
            self.events.push_back(Event::Disconnected { endpoint: id, error });
        }
        self.free_if_unwanted(id);
        self.review_admission(uct);
    }

    fn free_if_unwanted(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get(id.0) else { return };
        if endpoint.claim == Claim::Claimed
            || endpoint.claim == Claim::Unclaimed && endpoint.rx_credits.holds_messages()
        {
            return;
        }
        self.discard_stream(id);
        if let Some(endpoint) = self.endpoints.remove(id.0) {
            self.store.budget.close(endpoint.rx_credits);
            self.pairings.remove(endpoint.pairing, id);
        }
    }
}
