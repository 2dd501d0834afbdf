//! What becomes of an endpoint's unmatched messages when either side closes it.
//!
//! They normally wait for a receive, and so does the close of a sender that has sent an RTS. A
//! receiver that closes a dialled connection discards them instead, as closing a socket does. A
//! sender that must not wait asks the receiver to fetch them into its own memory.

use std::time::Duration;

use rucx_ucs::{Error, Status};
use rucx_uct::Core as Uct;

use super::close_state::{FetchRequest, Unmatched};
use super::control::Control;
use crate::descriptor::record::{Class, DataState};
use crate::eager::mode::SendMode;
use crate::ids::{EndpointId, MessageId};
use crate::request::record::{Request, Role, Stage};
use crate::tag::matcher::Pattern;
use crate::wire;
use crate::wireup::pairing::Series;
use crate::worker::event::Event;
use crate::worker::state::{Core, State};

/// How long a peer that has closed its own endpoint may leave the unmatched messages of a closing
/// sender untouched. An MPI rank makes no more progress once its endpoints are closed.
const CLOSED_PEER_TIMEOUT: Duration = Duration::from_secs(1);
impl Core {
    /// If a listener introduced the endpoint, drops the messages from it that have not been received,
    /// now and from now on. Their sends fail if they were waiting for a match. Active messages that
    /// have been reported are the caller's to refuse, on [`Event::Discarded`].
    pub fn discard_unread(&mut self, id: EndpointId) {
        let endpoint = self.state.endpoints.get_mut(id.0);
        if let Some(endpoint) = endpoint.filter(|it| it.pairing.series == Series::Socket) {
            endpoint.unmatched = Unmatched::Discard;
            self.state.review_unmatched(&mut self.uct, id);
        }
    }

    /// Asks the peer to take the endpoint's unmatched messages into its own memory, so that a
    /// [close](Self::close) which follows waits for no receive.
    ///
    /// A synchronous send that ends this way fails with [`Canceled`](Status::Canceled), though the
    /// peer can still receive it. So does any unmatched send, for good, if the peer has closed its
    /// own endpoint and takes nothing for a second.
    pub fn hand_over_unmatched(&mut self, id: EndpointId) {
        let endpoint = self.state.endpoints.get_mut(id.0);
        if let Some(endpoint) = endpoint.filter(|endpoint| endpoint.requests > 0) {
            endpoint.fetch_request = Some(Box::default());
            self.state.send_control(&mut self.uct, id, Control::new(wire::FETCH_UNMATCHED, 0, &()));
        }
    }
}

impl State {
    pub(crate) fn on_fetch_unmatched(&mut self, id: EndpointId) {
        let endpoint = self.endpoints.get_mut(id.0);
        if let Some(endpoint) = endpoint.filter(|endpoint| endpoint.unmatched == Unmatched::Keep) {
            endpoint.unmatched = Unmatched::Fetch;
            self.schedule(id);
        }
    }

    /// The peer keeps a message that no receive has matched, and sends an RTR next if it is a rendezvous.
    pub(crate) fn on_kept(&mut self, endpoint: EndpointId, word: u64) {
        let Some((id, request)) = self.requests.refusable_by(endpoint, word) else { return };
        request.is_unmatched = true;
        if request.role == Role::TagSend(SendMode::Synchronous) {
            let cause = "the endpoint was closed before a receive matched the message";
            (request.error, request.awaited) = (Some(Error::new(Status::Canceled, cause)), 0);
            self.advance_request(id);
        }
    }

    /// Applies an endpoint's [`Unmatched`] to the messages that are held for it.
    pub(super) fn review_unmatched(&mut self, uct: &mut Uct, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get(id.0).filter(|it| it.rx_credits.holds_messages())
        else {
            return;
        };
        match endpoint.unmatched {
            Unmatched::Keep => {}
            Unmatched::Fetch => {
                // The RTR must wait until all of the header has arrived.
                let arriving = endpoint.assembly.and_then(|assembly| assembly.held());
                for message in self.store.awaiting_match(id, |_| true) {
                    if Some(message) != arriving {
                        self.fetch_unmatched(uct, message);
                    }
                }
            }
            Unmatched::Discard => {
                let pattern = Pattern { tag: 0, mask: 0, source: id.to_bits() };
                while let Some(message) = self.unexpected.find(pattern) {
                    self.refuse_message(uct, MessageId(message), Status::NotConnected);
                }
                self.discard_stream(id);
                if self.endpoints.get(id.0).is_some_and(|it| it.rx_credits.holds_messages()) {
                    self.events.push_back(Event::Discarded { endpoint: id });
                }
            }
        }
    }

    fn fetch_unmatched(&mut self, uct: &mut Uct, message: MessageId) {
        let Some(descriptor) = self.store.messages.get(message.0) else { return };
        let (endpoint, len, is_rndv) =
            (descriptor.endpoint, descriptor.len, descriptor.data_state == DataState::AtSender);
        // A message that has been claimed is about to be received.
        if descriptor.class == Class::Tagged && !self.unexpected.contains(message.0) {
            return;
        }
        let mut block = None;
        if is_rndv {
            let has_room = self.store.budget.has_room_for(len);
            block = has_room.then(|| self.store.pool.take(len).ok()).flatten();
        }
        let Some(descriptor) = self.store.messages.get_mut(message.0) else { return };
        let (sender, source) = (std::mem::take(&mut descriptor.sender), descriptor.source.take());
        if is_rndv && block.is_none() {
            descriptor.data_state = DataState::Requested;
            self.send_control(uct, endpoint, Control::reply(sender, Status::ExceedsLimit, 0));
            if self.unexpected.remove(message.0) {
                self.free_message(message);
            }
            return;
        }
        self.send_control(uct, endpoint, Control::new(wire::KEPT, sender, &()));
        if let Some(block) = block {
            self.fetch_unmatched_rndv(uct, message, block, (sender, source.map(|source| *source)));
        }
    }

    /// For an endpoint that is closing: starts to wait for a peer that has closed its own.
    pub(super) fn review_fetch_request(&mut self, id: EndpointId) {
        let sent = self.bulk_bytes(id);
        if let Some(endpoint) = self.endpoints.get_mut(id.0).filter(|it| it.peer_has_released)
            && let Some(FetchRequest { expiry: expiry @ None }) =
                endpoint.fetch_request.as_deref_mut()
        {
            *expiry =
                Some((self.sockets.expiry(&self.context, id, Some(CLOSED_PEER_TIMEOUT)), sent));
        }
    }

    pub(crate) fn on_fetch_request_expiry(&mut self, uct: &mut Uct, id: EndpointId) {
        let fetch_request =
            self.endpoints.get_mut(id.0).and_then(|it| it.fetch_request.as_deref_mut());
        let Some((_, sent)) = fetch_request.and_then(|fetch_request| fetch_request.expiry.take())
        else {
            return;
        };
        self.schedule(id);
        if self.bulk_bytes(id) != sent {
            return;
        }
        let is_unmatched = |request: &Request| {
            request.is_unmatched
                || request.stage == Stage::AwaitingRtr
                || matches!(request.role, Role::TagSend(_)) && request.awaited > 0
        };
        let cause = "both sides have closed, and no receive has matched the message";
        for request in self.requests.of(id, is_unmatched) {
            self.terminate(uct, request, Error::new(Status::Canceled, cause));
        }
    }

    fn bulk_bytes(&self, id: EndpointId) -> u64 {
        let lanes = self.endpoints.get(id.0).into_iter().flat_map(|endpoint| &endpoint.lanes);
        lanes.filter_map(|&lane| self.lanes.get(lane)).map(|lane| lane.bulk_bytes).sum()
    }
}
