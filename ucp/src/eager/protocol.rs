//! The entry points by which the worker drives the eager protocol.

use rucx_ucs::{Result, Status};
use rucx_uct::Core as Uct;

use crate::endpoint::control::Control;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{Request, Stage};
use crate::wire;
use crate::worker::protocol::{Incoming, Protocol};
use crate::worker::state::State;

pub(crate) struct Eager;

impl Protocol for Eager {
    #[inline(always)]
    fn on_message(state: &mut State, uct: &mut Uct, message: Incoming<'_>) -> Result<()> {
        let Incoming { endpoint, kind, word, payload, .. } = message;
        match kind {
            wire::MORE => state.on_more(uct, endpoint, payload),
            wire::ABORT => {
                state.abort_assembly(uct, endpoint, &wire::refusal(Status::Canceled.code().into()));
                Ok(())
            }
            _ => state.on_start(uct, endpoint, kind, word, payload),
        }
    }

    #[inline]
    fn progress(
        state: &mut State,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        state.send_fragment(uct, endpoint, id)
    }

    fn abort(request: &Request, _: RequestId, _: Status) -> Option<Control> {
        (request.stage == Stage::Sending).then(|| Control::new(wire::ABORT, 0, &()))
    }
}
