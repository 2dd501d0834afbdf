//! Where everything that the transports report comes in.

use rucx_ucs::table::Id;
use rucx_ucs::{Result, Status};
use rucx_uct::{Envelope, Event, Sink, Span, Uptake};

use super::data::unbound;
use super::endpoint::Lane;
use super::request::{Loan, Purpose, Role, Stage};
use super::{EndpointId, Net, State, wire};
use crate::credit::{Grant, Pressure};

impl Sink for State {
    #[inline(always)]
    fn offer(&mut self, envelope: Envelope, payload: Span<'_>) -> Uptake {
        let Some(&Lane { id: lane, endpoint, .. }) = self.lanes.get(envelope.endpoint) else {
            return Uptake::Declined;
        };
        match envelope.id {
            wire::TAG => {
                self.last_sender = Some((lane, endpoint));
                self.on_expected_tag(endpoint, envelope.header, payload)
            }
            wire::ACTIVE => self.on_whole_active(endpoint, envelope.header, payload),
            _ => Uptake::Declined,
        }
    }

    #[inline]
    fn message(&mut self, net: &mut Net, envelope: Envelope) {
        let Some(id) = self.lanes.get(envelope.endpoint).map(|lane| lane.endpoint) else { return };
        // SAFETY: handlers read the payload before anything that could close its connection.
        let payload = unsafe { unbound(net.payload()) };
        let is_whole = envelope.resident == envelope.len;
        match if is_whole { self.offer(envelope, payload) } else { Uptake::Declined } {
            Uptake::Taken => {}
            Uptake::Last => net.pause(),
            _ => self.on_message(net, id, envelope),
        }
    }

    #[inline(never)]
    fn event(&mut self, net: &mut Net, event: Event) {
        match event {
            Event::Accepted { endpoint } => self.on_accepted(net, endpoint),
            Event::Connected { endpoint } => self.on_connected(net, endpoint),
            Event::Writable { endpoint } => self
                .schedule(self.lanes.get(endpoint).map_or(EndpointId::NONE, |lane| lane.endpoint)),
            Event::Sent { endpoint, count } => self.on_sent(endpoint, count),
            Event::Completed { token, result } => self.on_completed(net, token, result),
            Event::Disconnected { endpoint, error } => self.on_disconnected(net, endpoint, error),
            _ => {}
        }
    }
}

impl State {
    #[inline(never)]
    fn on_message(&mut self, net: &mut Net, id: EndpointId, envelope: Envelope) {
        // SAFETY: handlers read the payload before anything that could close its connection.
        let payload = unsafe { unbound(net.payload()) };
        if let Err(error) = self.dispatch(net, id, envelope, payload) {
            self.end(net, id, error);
        }
    }

    /// An error from here ends the connection.
    #[inline(always)]
    fn dispatch(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        envelope: Envelope,
        payload: Span<'_>,
    ) -> Result<()> {
        let Envelope { endpoint: lane, id: kind, header: word, .. } = envelope;
        if envelope.resident < envelope.len && kind != wire::DATA {
            return Err(wire::violation("a streamed message that is not data"));
        }
        match kind {
            wire::TAG => self.on_tag(net, id, word, payload)?,
            wire::ACTIVE | wire::TAG_START | wire::ACTIVE_START => {
                self.on_start(net, id, kind, word, payload)?
            }
            wire::MORE => self.on_more(net, id, payload)?,
            wire::ABORT => {
                self.abort_assembly(net, id, &wire::refusal(Status::Canceled.code().into()))
            }
            wire::STREAM => self.on_stream(net, id, payload)?,
            wire::PULL => self.on_pull(net, id, word, wire::split(payload)?.0)?,
            wire::DATA => self.on_data(net, id, envelope, payload)?,
            wire::REPLY => self.on_reply(net, id, word, wire::split(payload)?.0),
            wire::WITHDRAW => self.on_withdraw(net, id, word, wire::split(payload)?.0),
            wire::CREDIT => self.on_credit(id, word as u32, wire::split(payload)?.0)?,
            wire::RELEASE => self.on_release(net, id),
            wire::PUT => self.on_put(net, id, lane, word, payload)?,
            wire::GET => self.on_get(net, id, word, payload)?,
            wire::ATOMIC => self.on_atomic(net, id, lane, word, wire::split(payload)?.0)?,
            wire::SYNC => self.on_sync(net, id, lane, word, wire::split(payload)?.0),
            wire::SYNCED => self.on_synced(id, lane, word, wire::split(payload)?.0),
            wire::FAULT => self.on_fault(net, id, word, wire::refusal(wire::split(payload)?.0)),
            wire::STANDOFF => self.on_standoff(id, word),
            wire::FETCH_UNMATCHED => self.on_fetch_unmatched(id),
            wire::KEPT => self.on_kept(id, word),
            wire::WAKE => {}
            _ => return Err(wire::violation("an unknown kind of message")),
        }
        Ok(())
    }

    fn on_reply(&mut self, net: &mut Net, endpoint: EndpointId, word: u64, reply: wire::Reply) {
        let Some((id, request)) = self.requests.refusable_by(endpoint, word) else { return };
        if reply.status != 0 {
            return self.terminate(net, id, wire::refusal(reply.status));
        }
        if request.role == Role::Atomic {
            request.word = reply.value;
        }
        request.awaited = request.awaited.saturating_sub(1);
        self.review(id);
    }

    fn on_credit(&mut self, id: EndpointId, bytes: u32, pressure: u8) -> Result<()> {
        let levels = [Pressure::Low, Pressure::High, Pressure::Full];
        let pressure = *levels
            .get(usize::from(pressure))
            .ok_or_else(|| wire::violation("an unknown pressure"))?;
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            endpoint.allowance.accept(Grant { bytes, pressure });
            self.schedule(id);
        }
        Ok(())
    }

    fn on_completed(&mut self, net: &mut Net, token: u64, result: Result<u64>) {
        let Some(Loan { request: id, lane, purpose }) = self.loans.remove(Id::from_bits(token))
        else {
            return;
        };
        if let Some(lane) = self.lanes.get_mut(lane) {
            let owner = lane.endpoint;
            match (purpose, self.endpoints.get_mut(owner.0)) {
                (Purpose::Send, _) => lane.zcopies -= 1,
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
            // The endpoint is about to end, and knows best what that means for each request.
            Err(_) if net.check_connected(lane).is_err() => return,
            Err(error) => return self.terminate(net, id, error),
        }
        if request.stage == Stage::Fetched && request.holds == 1 {
            request.holds = 0;
            return self.pull_rest(net, id);
        }
        self.drop_hold(id);
    }
}
