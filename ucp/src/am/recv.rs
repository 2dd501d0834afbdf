//! Delivering an active message that has arrived whole.

use rucx_uct::{Core as Uct, Envelope};
use zerocopy::transmute;

use super::header::{HANDLE_AT_ONCE_FROM, MAX_HEADER};
use super::in_place::InPlace;
use crate::descriptor::record::{Arrival, Class};
use crate::endpoint::close_state::Unmatched;
use crate::ids::EndpointId;
use crate::wire;
use crate::worker::event::Event;
use crate::worker::state::State;

impl State {
    /// Handles an unfragmented active message. It stays in the transport's receive buffer, and is
    /// returned, if nothing older waits and `handler_for` gives a handler.
    #[inline(always)]
    pub(crate) fn on_active<H>(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        handler_for: impl FnOnce(u16, usize) -> Option<H>,
    ) -> Option<(H, InPlace)> {
        let Envelope { header: word, len: payload_len, .. } = uct.envelope();
        let wire::ActiveWord { header_len, .. } = transmute!(word);
        let header_len = header_len as usize;
        let Some(len) = payload_len.checked_sub(header_len).filter(|_| header_len <= MAX_HEADER)
        else {
            self.refuse_lengths(uct, endpoint);
            return None;
        };
        let is_wanted = self
            .charge(uct, endpoint, (payload_len, len), |it| it.unmatched != Unmatched::Discard)?;
        // Read again, so that nothing is kept in the stack across the review of a charge.
        let Envelope { header: word, len: payload_len, .. } = uct.envelope();
        let wire::ActiveWord { id, flags, header_len } = transmute!(word);
        let header_len = header_len as usize;
        if is_wanted && self.events.is_empty() && self.completed.is_empty() && uct.hold_payload() {
            let Some(handler) = handler_for(id, header_len) else {
                uct.release_payload();
                self.keep_active(uct, endpoint);
                return None;
            };
            // Looking for another message may miss the cache, which would delay the reply.
            if uct.expects_reply() {
                uct.pause();
            }
            let (header, len) = (uct.payload().as_ptr(), payload_len - header_len);
            return Some((handler, InPlace { endpoint, flags, header, header_len, len }));
        }
        self.keep_active(uct, endpoint);
        None
    }

    #[cold]
    fn refuse_lengths(&mut self, uct: &mut Uct, endpoint: EndpointId) {
        self.end_endpoint(
            uct,
            endpoint,
            wire::violation("a message header whose lengths are invalid"),
        );
    }

    /// Stores the active message that is being delivered.
    #[inline(never)]
    fn keep_active(&mut self, uct: &mut Uct, endpoint: EndpointId) {
        let word = uct.envelope().header;
        let (wire::ActiveWord { id, header_len, .. }, payload) = (transmute!(word), uct.payload());
        let whole =
            Arrival::whole(endpoint, Class::Active, word, payload.len() - header_len as usize);
        let kept = self
            .add_descriptor(Arrival { header_len, ..whole })
            .and_then(|(message, descriptor)| descriptor.fill(0, payload).map(|()| message));
        if payload.len() >= HANDLE_AT_ONCE_FROM {
            uct.pause();
        }
        match kept {
            Ok(message) => self.events.push_back(Event::Message { id, message }),
            Err(error) => self.end_endpoint(uct, endpoint, error),
        }
    }
}
