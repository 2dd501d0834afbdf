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
use super::{EndpointId, MessageId, Net, State, wire};

bitflags! {
    /// What holds for one side now.
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    struct Facts: u8 {
        /// Its user waits for a close that has operations to finish.
        const CLOSING = 1;
        /// It holds a message of the other side's whose send waits for the match.
        const HOLDS_OFFER = 2;
        /// It has messages that the other side's full budget keeps from leaving.
        const STALLED = 4;
        /// It has found the deadlock. Its withdrawals will hide that from the other side.
        const GIVES_WAY = 8;
    }
}

#[derive(Default)]
pub(super) struct Standoff {
    /// As last told.
    ours: Facts,
    theirs: Facts,
    is_closing: bool,
    /// Whether an offer may be held, and the newest that was when last looked for.
    may_hold_offer: bool,
    offer: Option<MessageId>,
}

impl Standoff {
    /// Notes the arrival of an offer that no receive has matched, and says whether that matters.
    pub(super) fn note_offer(&mut self) -> bool {
        self.may_hold_offer = true;
        self.is_closing
    }

    fn is_deadlock(&self) -> bool {
        let is_stuck = |side: Facts, other: Facts| {
            side.contains(Facts::CLOSING)
                && (side.contains(Facts::STALLED) || other.contains(Facts::HOLDS_OFFER))
        };
        self.theirs.contains(Facts::GIVES_WAY)
            || is_stuck(self.ours, self.theirs) && is_stuck(self.theirs, self.ours)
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
        endpoint.standoff.is_closing = true;
    }

    pub(super) fn on_standoff(&mut self, id: EndpointId, word: u64) {
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            endpoint.standoff.theirs = Facts::from_bits_truncate(word as u8);
            self.schedule(id);
        }
    }

    /// For an endpoint that is closing: tells the peer any news, and gives way in a deadlock.
    pub(super) fn review_standoff(&mut self, net: &mut Net, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        let (standoff, next) = (&mut endpoint.standoff, endpoint.messages.front());
        if !standoff.is_closing || standoff.ours.contains(Facts::GIVES_WAY) {
            return;
        }
        let offer = standoff.offer.and_then(|offer| self.store.messages.get(offer.0));
        if standoff.may_hold_offer && offer.is_none_or(|held| held.sender == 0) {
            standoff.offer =
                self.store.awaiting_match(id, |held| held.class == Class::Tagged).pop();
            standoff.may_hold_offer = standoff.offer.is_some();
        }
        let next = next.and_then(|&(_, next)| self.requests.get(next));
        let is_stalled =
            endpoint.allowance.is_stalled() && next.is_some_and(|it| it.stage == Stage::Queued);
        let told = std::mem::replace(&mut standoff.ours, Facts::CLOSING);
        standoff.ours.set(Facts::HOLDS_OFFER, standoff.may_hold_offer);
        standoff.ours.set(Facts::STALLED, is_stalled);
        // Messages that can still leave go first, since a posted receive may be waiting for them.
        let gives_way = standoff.is_deadlock() && (is_stalled || next.is_none());
        standoff.ours.set(Facts::GIVES_WAY, gives_way);
        let ours = standoff.ours;
        if ours != told {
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
