//! The entry points by which the worker drives streams.

use rucx_ucs::{Result, Status};
use rucx_uct::Core as Uct;

use crate::endpoint::control::Control;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::Request;
use crate::worker::protocol::{Incoming, Protocol};
use crate::worker::state::State;

pub(crate) struct Streams;

impl Protocol for Streams {
    #[inline(always)]
    fn on_message(state: &mut State, uct: &mut Uct, message: Incoming<'_>) -> Result<()> {
        state.on_stream(uct, message.endpoint, message.payload)
    }

    #[inline]
    fn progress(
        state: &mut State,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        state.send_stream_fragment(uct, endpoint, id)
    }

    fn abort(_: &Request, _: RequestId, _: Status) -> Option<Control> {
        None
    }
}
