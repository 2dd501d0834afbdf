//! Feeding an endpoint's queues to its connections.
//!
//! Control messages go first. Messages, remote accesses and bulk transfers then take turns, a
//! fragment at a time, so that none waits for another to finish.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::Handoff;
use zerocopy::{Immutable, IntoBytes};

use super::connect::STRIPE_FROM;
use super::{EndpointId, LaneId, Net, RequestId, State, wire};

/// The most turns in one call, so that `progress` and every post return soon.
const TURNS: usize = 64;
/// A peer that keeps asking and never reads the answers is cut off here.
const MAX_CONTROL: usize = 1 << 20;

/// A small message that needs no credit.
#[derive(Clone, Copy)]
pub(super) struct Control {
    kind: u8,
    len: u8,
    word: u64,
    body: [u8; size_of::<wire::Pull>()],
    /// The connection that it must take, if not the main one.
    lane: Option<LaneId>,
    holder: RequestId,
}

impl Control {
    pub(super) fn new<T: IntoBytes + Immutable>(kind: u8, word: u64, body: &T) -> Self {
        let mut control = Self {
            kind,
            len: size_of::<T>() as u8,
            word,
            body: [0; _],
            lane: None,
            holder: RequestId::NONE,
        };
        control.body[..size_of::<T>()].copy_from_slice(body.as_bytes());
        control
    }

    pub(super) fn reply(request: u64, status: Status, value: u64) -> Self {
        Self::new(wire::REPLY, request, &wire::Reply { status: status.code().into(), value })
    }

    pub(super) fn on(self, lane: LaneId) -> Self {
        Self { lane: Some(lane), ..self }
    }

    /// Keeps `holder` from completing until this has been handed off.
    pub(super) fn holding(self, holder: RequestId) -> Self {
        Self { holder, ..self }
    }
}

impl State {
    /// Has the endpoint serviced at the end of this round of progress, or in the next.
    #[inline]
    pub(super) fn schedule(&mut self, id: EndpointId) {
        if self
            .endpoints
            .get_mut(id.0)
            .is_some_and(|endpoint| !std::mem::replace(&mut endpoint.is_scheduled, true))
        {
            self.runnable.push_back(id);
            (self.has_chores, self.activity) = (true, true);
        }
    }

    #[inline(never)]
    pub(super) fn do_chores(&mut self, net: &mut Net) {
        self.read_socket_mail(net);
        if std::mem::take(&mut self.has_room) {
            self.review_throttled(net);
        }
        for _ in 0..self.runnable.len() {
            let Some(id) = self.runnable.pop_front() else { break };
            if let Some(endpoint) = self.endpoints.get_mut(id.0) {
                endpoint.is_scheduled = false;
                self.service(net, id);
            }
        }
        self.has_chores = self.has_room || !self.runnable.is_empty();
    }

    /// Does all that an endpoint can do now.
    pub(super) fn service(&mut self, net: &mut Net, id: EndpointId) {
        self.pump(net, id);
        self.retire_accesses(net, id);
        self.tend(net, id);
    }

    pub(super) fn pump(&mut self, net: &mut Net, id: EndpointId) {
        let (mut messages, mut accesses, mut bulk) = (true, true, true);
        for _ in 0..TURNS {
            if !self.pump_control(net, id) {
                return;
            }
            messages = messages && self.step(net, id, Self::step_message);
            // A flush may have been waiting for the message that has just left.
            accesses = (accesses || messages) && self.step(net, id, Self::step_access);
            bulk = bulk && self.step(net, id, Self::step_bulk);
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
        net: &mut Net,
        id: EndpointId,
        advance: impl FnOnce(&mut Self, &mut Net, EndpointId) -> Option<Step>,
    ) -> bool {
        let Some((request, result)) = advance(self, net, id) else { return false };
        match result {
            Ok(()) => true,
            Err(error) if error.is_no_resource() || self.is_draining(net, id) => false,
            Err(error) => {
                self.terminate(net, request, error);
                true
            }
        }
    }

    /// Whether a connection has lost its peer. That is reported once what had arrived is delivered.
    #[cold]
    fn is_draining(&self, net: &Net, id: EndpointId) -> bool {
        let lanes = self
            .endpoints
            .get(id.0)
            .into_iter()
            .flat_map(|endpoint| endpoint.main.iter().chain(&endpoint.stripes));
        lanes.into_iter().any(|&lane| net.check_connected(lane).is_err())
    }

    /// Sends a control message, now if the connection has room.
    pub(super) fn tell(&mut self, net: &mut Net, id: EndpointId, control: Control) {
        let Some(endpoint) = self.endpoints.get_mut(id.0).filter(|endpoint| !endpoint.has_ended)
        else {
            return;
        };
        if let Some(holder) = self.requests.live(control.holder) {
            holder.holds += 1;
        }
        endpoint.control.push_back(control);
        self.activity = true;
        match endpoint.control.len() {
            1 => drop(self.pump_control(net, id)),
            MAX_CONTROL => {
                self.doom(id, wire::violation("more requests than it reads answers"), Some(0))
            }
            _ => {}
        }
    }

    /// Says whether the endpoint is up and has no control message left.
    #[inline]
    fn pump_control(&mut self, net: &mut Net, id: EndpointId) -> bool {
        loop {
            let Some(endpoint) = self.endpoints.get_mut(id.0) else { return false };
            let Some(route) = &endpoint.route else { return false };
            let Some(&control) = endpoint.control.front() else { return true };
            let lane = control.lane.unwrap_or(route.lane);
            match send_short(
                net,
                lane,
                control.kind,
                control.word,
                &control.body[..control.len.into()],
            ) {
                Ok(handoff) => {
                    endpoint.control.pop_front();
                    self.note_handoff(lane, handoff, control.holder);
                    self.drop_hold(control.holder);
                }
                Err(error) => {
                    if !error.is_no_resource() && net.check_connected(lane).is_ok() {
                        self.doom(id, error, Some(0));
                    }
                    return false;
                }
            }
        }
    }

    /// Sends `mover.spans` from `first` on, as a fragment of `holder`.
    #[inline]
    pub(super) fn transmit(
        &mut self,
        net: &mut Net,
        lane: LaneId,
        (kind, word): (u8, u64),
        first: usize,
        holder: RequestId,
    ) -> Result<()> {
        let handoff = net.am_bcopy(lane, kind, word, &self.mover.spans[first..])?;
        self.note_handoff(lane, handoff, holder);
        Ok(())
    }

    /// Holds a request until its message has left the transport's own queue.
    #[inline]
    pub(super) fn note_handoff(&mut self, lane: LaneId, handoff: Handoff, holder: RequestId) {
        let Some(lane) = self.lanes.get_mut(lane).filter(|_| handoff == Handoff::Queued) else {
            return;
        };
        lane.queued += 1;
        self.activity = true;
        if let Some(request) = self.requests.live(holder) {
            request.holds += 1;
            lane.unsent.push_back((lane.queued, holder));
        }
    }

    pub(super) fn on_sent(&mut self, id: LaneId, count: usize) {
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

    /// Offers the next fragment of a transfer of `len` bytes to each connection that may carry it,
    /// the one that has carried least first, until `send` finds room and says how many bytes it sent.
    pub(super) fn send_bulk(
        &mut self,
        id: EndpointId,
        len: usize,
        mut send: impl FnMut(&mut Self, LaneId) -> Result<usize>,
    ) -> Result<usize> {
        let endpoint = self.endpoint(id)?;
        let mut lanes = smallvec::SmallVec::<[LaneId; 8]>::new();
        if len >= STRIPE_FROM && endpoint.stripes.len() > 1 {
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

/// Sends a message of a few words.
#[inline(never)]
pub(super) fn send_short(
    net: &mut Net,
    lane: LaneId,
    kind: u8,
    word: u64,
    body: &[u8],
) -> Result<Handoff> {
    if net.try_am_bcopy(lane, kind, word, body.into()) {
        return Ok(Handoff::Done);
    }
    net.am_bcopy(lane, kind, word, &[body.into()])
}

/// The request at the head of a queue, and how its next step went.
pub(super) type Step = (RequestId, Result<()>);

/// The result of a step that has to wait for news.
#[inline]
pub(super) fn blocked() -> Error {
    Status::NoResource.into()
}
