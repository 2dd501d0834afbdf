//! Writing to a stream.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::Core as Uct;

use crate::buffer::data::Data;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::outcome::{Outcome, Posted};
use crate::request::record::{Role, Stage};
use crate::wire;
use crate::worker::state::{Core, State};

impl Core {
    /// Appends to the stream that the peer's endpoint reads.
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    #[inline]
    pub unsafe fn stream_send(&mut self, endpoint: EndpointId, data: Data) -> Result<Posted> {
        if data.is_empty() {
            return self.state.open_endpoint(endpoint).map(|_| Posted::Done(Outcome::default()));
        }
        self.send(endpoint, Role::StreamSend, (wire::STREAM, 0), &[], data)
    }
}

impl State {
    pub(crate) fn send_stream_fragment(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        let (Some(owner), Some(request)) = (self.endpoints.get(endpoint.0), self.requests.live(id))
        else {
            return Ok(());
        };
        let route = owner.route.filter(|_| owner.tx_credits.can_send()).ok_or_else(blocked)?;
        let most = self.transports[route.transport].fragment;
        self.scratch.spans.clear();
        let len =
            request.data.read(&mut self.scratch, id.to_bits(), request.moved..request.end, most)?;
        self.transmit(uct, route.lane, (wire::STREAM, 0), 0, id)?;

        let (Some(owner), Some(request)) =
            (self.endpoints.get_mut(endpoint.0), self.requests.live(id))
        else {
            return Ok(());
        };
        owner.count_sent(len, len);
        (request.stage, request.moved) = (Stage::Sending, request.moved + len);
        if request.moved == request.end {
            owner.messages.pop_front();
            self.finish(id);
        }
        Ok(())
    }
}
