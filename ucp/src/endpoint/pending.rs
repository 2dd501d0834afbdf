//! Sending from an endpoint's pending queues.
//!
//! Control messages go first. Messages, remote accesses and bulk transfers then take turns, a
//! fragment at a time, so that none waits for another to finish.

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, EndpointId as LaneId, Handoff};

use super::control::Control;
use super::lane::STRIPE_FROM;
use super::state::{Endpoint, blocked};
use crate::buffer::data::Data;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{Request, Role, Stage};
use crate::wire;
use crate::worker::state::State;

/// The most turns in one call, so that `progress` and every post return soon.
const TURNS: usize = 64;
/// A peer that sends requests and never reads the replies is disconnected at this many queued
/// control messages.
const MAX_CONTROL: usize = 1 << 20;
impl State {
    /// The request for a message that a transport has copied: `NONE`, unless it is still queued there.
    #[inline(always)]
    pub(crate) fn await_handoff(
        &mut self,
        endpoint: EndpointId,
        lane: LaneId,
        handoff: Handoff,
    ) -> RequestId {
        match handoff {
            Handoff::Done => RequestId::NONE,
            Handoff::Queued => self.await_queued(endpoint, lane),
        }
    }

    #[inline(never)]
    fn await_queued(&mut self, endpoint: EndpointId, lane: LaneId) -> RequestId {
        let id = self.add_request(Request::new(
            endpoint,
            Role::StreamSend,
            Stage::Finishing,
            Data::empty(),
        ));
        self.note_handoff(lane, Handoff::Queued, id);
        id
    }

    pub(crate) fn send_pending(&mut self, uct: &mut Uct, id: EndpointId) {
        let (mut messages, mut accesses, mut bulk) = (true, true, true);
        for _ in 0..TURNS {
            if !self.send_pending_control(uct, id) {
                return;
            }
            messages = messages && self.step(uct, id, |it| Some(it.messages.front()?.1));
            // A flush may have been waiting for the message that has just left.
            accesses = (accesses || messages)
                && (self.apply_fence(uct, id) || self.step(uct, id, |it| *it.rma.queue.front()?));
            bulk = bulk && self.step(uct, id, |it| it.bulk.front().copied());
            if !(messages || accesses || bulk) {
                return;
            }
        }
        self.schedule(id);
    }

    /// Advances the head of one queue, and says whether that is worth doing again.
    #[inline(always)]
    fn step(
        &mut self,
        uct: &mut Uct,
        id: EndpointId,
        head: impl FnOnce(&Endpoint) -> Option<RequestId>,
    ) -> bool {
        let Some(request) = self.endpoints.get(id.0).and_then(head) else { return false };
        let Some(result) = self.progress_request(uct, id, request) else { return false };
        match result {
            Ok(()) => true,
            Err(error) if error.is_no_resource() || self.is_draining(uct, id) => false,
            Err(error) => {
                self.terminate(uct, request, error);
                true
            }
        }
    }

    /// Whether a connection has lost its peer. That is reported once what had arrived is delivered.
    #[cold]
    fn is_draining(&self, uct: &Uct, id: EndpointId) -> bool {
        let lanes = self
            .endpoints
            .get(id.0)
            .into_iter()
            .flat_map(|endpoint| endpoint.main.iter().chain(&*endpoint.stripes));
        lanes.into_iter().any(|&lane| uct.check_connected(lane).is_err())
    }

    /// Sends a control message, now if the connection has room.
    pub(crate) fn send_control(&mut self, uct: &mut Uct, id: EndpointId, control: Control) {
        let Some(endpoint) = self.endpoints.get(id.0).filter(|endpoint| !endpoint.has_ended) else {
            return;
        };
        self.activity = true;
        if let (Some(route), true) = (&endpoint.route, endpoint.control.is_empty())
            && self.try_send_control(uct, id, route.lane, &control)
        {
            return self.advance_request(control.holder);
        }
        if let Some(holder) = self.requests.live(control.holder) {
            holder.holds += 1;
        }
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        endpoint.control.push_back(control);
        endpoint.review_route();
        if endpoint.control.len() == MAX_CONTROL {
            self.fail_endpoint(
                id,
                wire::violation("too many requests whose replies it has not read"),
                Some(0),
            );
        }
    }

    /// Says whether the message has left.
    #[inline(always)]
    fn try_send_control(
        &mut self,
        uct: &mut Uct,
        id: EndpointId,
        main: LaneId,
        control: &Control,
    ) -> bool {
        let (lane, body) = (control.lane.unwrap_or(main), &control.body[..control.len.into()]);
        let sent = uct.try_am_bcopy(lane, control.kind, control.word, body.into());
        match sent
            .map_or_else(|| uct.am_bcopy(lane, control.kind, control.word, &[body.into()]), Ok)
        {
            Ok(handoff) => self.note_handoff(lane, handoff, control.holder),
            Err(error) => {
                if !error.is_no_resource() && uct.check_connected(lane).is_ok() {
                    self.fail_endpoint(id, error, Some(0));
                }
                return false;
            }
        }
        true
    }

    /// Says whether the endpoint is up and has no control message left.
    #[inline]
    fn send_pending_control(&mut self, uct: &mut Uct, id: EndpointId) -> bool {
        loop {
            let Some(endpoint) = self.endpoints.get_mut(id.0) else { return false };
            let Some(main) = endpoint.route.map(|route| route.lane) else {
                self.dial_if_idle(uct, id);
                return false;
            };
            let Some(&control) = endpoint.control.front() else {
                endpoint.review_route();
                return true;
            };
            if !self.try_send_control(uct, id, main, &control) {
                return false;
            }
            self.endpoints.get_mut(id.0).and_then(|endpoint| endpoint.control.pop_front());
            self.drop_hold(control.holder);
        }
    }

    /// Sends `scratch.spans` from `first` on, as a fragment of `holder`.
    #[inline]
    pub(crate) fn transmit(
        &mut self,
        uct: &mut Uct,
        lane: LaneId,
        (kind, word): (u8, u64),
        first: usize,
        holder: RequestId,
    ) -> Result<()> {
        let handoff = uct.am_bcopy(lane, kind, word, &self.scratch.spans[first..])?;
        self.note_handoff(lane, handoff, holder);
        Ok(())
    }

    /// Delays a request's completion until its message has left the transport's own queue.
    #[inline(always)]
    pub(crate) fn note_handoff(&mut self, lane: LaneId, handoff: Handoff, holder: RequestId) {
        if handoff == Handoff::Queued {
            self.note_queued(lane, holder);
        }
    }

    fn note_queued(&mut self, lane: LaneId, holder: RequestId) {
        let Some(lane) = self.lanes.get_mut(lane) else { return };
        lane.queued += 1;
        self.activity = true;
        if let Some(request) = self.requests.live(holder) {
            request.holds += 1;
            lane.unsent.push_back((lane.queued, holder));
        }
    }

    pub(crate) fn on_sent(&mut self, id: LaneId, count: usize) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        lane.sent += count as u64;
        while let Some((_, holder)) = self
            .lanes
            .get_mut(id)
            .and_then(|lane| lane.unsent.pop_front_if(|(needed, _)| *needed <= lane.sent))
        {
            self.drop_hold(holder);
        }
    }

    /// How many lanes stay out of striped transfers: the main one, except on an adapter, where it is a rail.
    pub(crate) fn spare_lanes(&self, endpoint: &Endpoint) -> usize {
        endpoint.transport.is_none_or(|main| !self.transports[main].has_adapter).into()
    }

    /// Offers the next fragment of a transfer of `len` bytes to each connection that may carry it,
    /// the one that has carried least first, until `send` finds room and says how many bytes it sent.
    pub(crate) fn send_bulk(
        &mut self,
        id: EndpointId,
        len: usize,
        mut send: impl FnMut(&mut Self, LaneId) -> Result<usize>,
    ) -> Result<usize> {
        let endpoint = self.endpoint(id)?;
        let mut lanes = smallvec::SmallVec::<[LaneId; 8]>::new();
        let spare = self.spare_lanes(endpoint);
        if len >= STRIPE_FROM && endpoint.stripes.len() > spare {
            lanes.extend(endpoint.main.filter(|_| spare == 0));
            lanes.extend_from_slice(&endpoint.stripes);
            lanes.sort_by_key(|&lane| self.lanes.get(lane).map(|lane| lane.bulk_bytes));
        } else {
            lanes.extend(endpoint.main);
        }
        for lane in lanes {
            match send(self, lane) {
                Err(error) if error.is_no_resource() => {}
                Err(error) => return Err(error),
                Ok(sent) => {
                    self.lanes
                        .get_mut(lane)
                        .into_iter()
                        .for_each(|lane| lane.bulk_bytes += sent as u64);
                    return Ok(sent);
                }
            }
        }
        Err(blocked())
    }
}
