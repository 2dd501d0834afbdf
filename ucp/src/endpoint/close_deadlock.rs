//! Detecting the deadlock of two closes that wait for each other.
//!
//! A close finishes its sends, and an RTS is finished only by a receive. If each side waits in its
//! close for a receive that the other would post only after its own, neither ever returns. So each
//! sends the other its `CloseFlags`. Once both are known to be stuck, they withdraw their unmatched sends.

use rucx_ucs::{Error, Status};
use rucx_uct::Core as Uct;

use super::close_state::CloseFlags;
use super::control::Control;
use crate::descriptor::record::Class;
use crate::ids::EndpointId;
use crate::request::record::{Request, Role, Stage};
use crate::wire;
use crate::wireup::pairing::Series;
use crate::worker::state::State;

impl State {
    /// Notes that the user is about to wait for the endpoint to close.
    pub(super) fn start_deadlock_detection(&mut self, uct: &Uct, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        // A loopback endpoint would receive its own flags, and has no peer to wait for.
        if endpoint.requests == 0 || endpoint.pairing.series == Series::Worker(uct.id()) {
            return;
        }
        endpoint.deadlock.is_closing = true;
    }

    pub(crate) fn on_close_flags(&mut self, id: EndpointId, word: u64) {
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            endpoint.deadlock.theirs = CloseFlags::from_bits_truncate(word as u8);
            self.schedule(id);
        }
    }

    /// For an endpoint that is closing: sends its flags if they changed, and withdraws in a deadlock.
    pub(super) fn review_deadlock(&mut self, uct: &mut Uct, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        let (deadlock, next) = (&mut endpoint.deadlock, endpoint.messages.front());
        if !deadlock.is_closing || deadlock.ours.contains(CloseFlags::WITHDRAWS) {
            return;
        }
        let rts = deadlock.rts.and_then(|rts| self.store.messages.get(rts.0));
        if deadlock.may_hold_rts && rts.is_none_or(|descriptor| descriptor.sender == 0) {
            deadlock.rts =
                self.store.awaiting_match(id, |descriptor| descriptor.class == Class::Tagged).pop();
            deadlock.may_hold_rts = deadlock.rts.is_some();
        }
        let next = next.and_then(|&(_, next)| self.requests.get(next));
        let is_stalled =
            endpoint.tx_credits.is_stalled() && next.is_some_and(|it| it.stage == Stage::Queued);
        let told = std::mem::replace(&mut deadlock.ours, CloseFlags::CLOSING);
        deadlock.ours.set(CloseFlags::HOLDS_RTS, deadlock.may_hold_rts);
        deadlock.ours.set(CloseFlags::STALLED, is_stalled);
        // Messages that can still leave go first, since a posted receive may be waiting for them.
        let withdraws = deadlock.is_deadlock() && (is_stalled || next.is_none());
        deadlock.ours.set(CloseFlags::WITHDRAWS, withdraws);
        let ours = deadlock.ours;
        if ours != told {
            self.send_control(uct, id, Control::new(wire::CLOSE_FLAGS, ours.bits().into(), &()));
        }
        if withdraws {
            self.take_back_unmatched(uct, id);
        }
    }

    fn take_back_unmatched(&mut self, uct: &mut Uct, id: EndpointId) {
        let cause = "both sides are closing, and the peer has no room for this message";
        let error = Error::new(Status::Canceled, cause);
        for request in self.requests.of(id, |request| request.stage == Stage::Queued) {
            self.terminate(uct, request, error.clone());
        }
        let awaits_match = |request: &Request| {
            matches!(request.role, Role::TagSend(_))
                && (request.stage == Stage::AwaitingRtr || request.awaited > 0)
        };
        for request in self.requests.of(id, awaits_match) {
            if let Some(tag) = self.requests.get(request).map(|request| request.word) {
                self.send_control(uct, id, Control::new(wire::WITHDRAW, request.to_bits(), &tag));
            }
        }
    }
}
