//! Delivering an active message that has arrived whole.

use rucx_uct::{Core as Uct, Span};
use zerocopy::transmute;

use super::header::{HANDLE_AT_ONCE_FROM, InPlace, MAX_HEADER};
use crate::descriptor::record::{Arrival, Class};
use crate::endpoint::close_state::Unmatched;
use crate::ids::EndpointId;
use crate::wire;
use crate::worker::event::Event;
use crate::worker::state::State;

impl State {
    /// Handles an unfragmented active message. `take_in_place` returns whether it has taken the
    /// message in place, in the transport's receive buffer.
    #[inline(always)]
    pub(crate) fn on_active(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        word: u64,
        payload: Span<'_>,
        take_in_place: impl FnOnce(&mut Uct, u16, InPlace) -> bool,
    ) {
        let wire::ActiveWord { id, flags, header_len } = transmute!(word);
        let header_len = header_len as usize;
        let Some(len) = payload.len().checked_sub(header_len).filter(|_| header_len <= MAX_HEADER)
        else {
            return self.end_endpoint(
                uct,
                endpoint,
                wire::violation("a message header whose lengths are invalid"),
            );
        };
        let Some(is_wanted) = self.charge(uct, endpoint, (payload.len(), len), |it, _| {
            it.unmatched != Unmatched::Discard
        }) else {
            return;
        };
        let message = InPlace { endpoint, flags, header: payload.as_ptr(), header_len, len };
        if !(is_wanted
            && self.events.is_empty() & self.completed.is_empty()
            && take_in_place(uct, id, message))
        {
            self.keep_active(uct, endpoint, word);
        }
    }

    /// Stores the active message that is being delivered.
    #[inline(never)]
    fn keep_active(&mut self, uct: &mut Uct, endpoint: EndpointId, word: u64) {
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
