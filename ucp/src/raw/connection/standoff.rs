//! Two closes that wait for each other.
//!
//! A close finishes its sends, and an offer is finished only by a receive. If each side waits in its
//! close for a receive that the other would post only after its own, neither ever returns. So each
//! tells the other what it knows. Once both are known to be stuck, they take back what is unmatched.

use bitflags::bitflags;
use rucx_ucs::{Error, Status};

use super::connect::Series;
use super::held::Class;
use super::pump::Control;
use super::request::{Request, Role, Stage};
use super::{EndpointId, Net, State, wire};

bitflags! {
    /// What one side knows. A fact is never taken back.
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    struct Facts: u8 {
        /// Its user waits for a close that has operations to finish.
        const CLOSING = 1;
        /// It holds a message of the other side's whose send waits for the match.
        const HOLDS_OFFER = 2;
        /// It has messages that the other side's full budget keeps from leaving.
        const STALLED = 4;
    }
}

#[derive(Default)]
pub(super) struct Standoff {
    ours: Facts,
    told: Facts,
    theirs: Facts,
    has_given_way: bool,
}

impl Standoff {
    /// Notes the arrival of an offer that no receive has matched, and says whether that matters.
    pub(super) fn note_offer(&mut self) -> bool {
        let is_closing = self.ours.contains(Facts::CLOSING);
        self.ours.set(Facts::HOLDS_OFFER, is_closing);
        is_closing
    }

    fn is_deadlock(&self) -> bool {
        let is_stuck = |side: Facts, other: Facts| {
            side.contains(Facts::CLOSING)
                && (side.contains(Facts::STALLED) || other.contains(Facts::HOLDS_OFFER))
        };
        is_stuck(self.ours, self.theirs) && is_stuck(self.theirs, self.ours)
    }
}

impl State {
    /// Notes that the user is about to wait for the endpoint to close.
    pub(super) fn expect_standoff(&mut self, net: &Net, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        // Such an endpoint may hear its own words, and has no other side to wait for.
        if endpoint.requests == 0 || endpoint.pairing.series == Series::Worker(net.id()) {
            return;
        }
        endpoint.standoff.ours |= Facts::CLOSING;
        if !self.store.awaiting_match(id, |held| held.class == Class::Tagged).is_empty() {
            endpoint.standoff.note_offer();
        }
    }

    pub(super) fn on_standoff(&mut self, id: EndpointId, word: u64) {
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            endpoint.standoff.theirs |= Facts::from_bits_truncate(word as u8);
            self.schedule(id);
        }
    }

    /// For an endpoint that is closing: tells the peer any news, and gives way in a deadlock.
    pub(super) fn review_standoff(&mut self, net: &mut Net, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        let (standoff, next) = (&mut endpoint.standoff, endpoint.messages.front());
        if !standoff.ours.contains(Facts::CLOSING) || standoff.has_given_way {
            return;
        }
        let next = next.and_then(|&(_, next)| self.requests.get(next));
        let is_stalled =
            endpoint.allowance.is_stalled() && next.is_some_and(|it| it.stage == Stage::Queued);
        if is_stalled {
            standoff.ours |= Facts::STALLED;
        }
        // Messages that can still leave go first, since a posted receive may be waiting for them.
        standoff.has_given_way = standoff.is_deadlock() && (is_stalled || next.is_none());
        let (ours, gives_way) = (standoff.ours, standoff.has_given_way);
        if std::mem::replace(&mut standoff.told, ours) != ours {
            self.tell(net, id, Control::new(wire::STANDOFF, ours.bits().into(), &()));
        }
        if gives_way {
            self.take_back_unmatched(net, id);
        }
    }

    fn take_back_unmatched(&mut self, net: &mut Net, id: EndpointId) {
        let cause = "both sides are closing, and the peer has no room for this message";
        let error = Error::new(Status::Canceled, cause);
        for request in self.requests.of(id, |request| request.stage == Stage::Queued) {
            self.terminate(net, request, error.clone());
        }
        let awaits_match = |request: &Request| {
            matches!(request.role, Role::TagSend(_))
                && (request.stage == Stage::Offered || request.awaited > 0)
        };
        for request in self.requests.of(id, awaits_match) {
            if let Some(tag) = self.requests.get(request).map(|request| request.word) {
                self.tell(net, id, Control::new(wire::WITHDRAW, request.to_bits(), &tag));
            }
        }
    }
}
