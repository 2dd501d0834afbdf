//! The entry points by which the worker drives a rendezvous.

use rucx_ucs::{Result, Status};
use rucx_uct::Core as Uct;

use crate::endpoint::control::Control;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{Request, Role, Stage};
use crate::wire;
use crate::worker::protocol::{Incoming, Protocol};
use crate::worker::state::State;

pub(crate) struct Rendezvous;

impl Protocol for Rendezvous {
    #[inline(always)]
    fn on_message(state: &mut State, uct: &mut Uct, message: Incoming<'_>) -> Result<()> {
        let Incoming { endpoint, lane, kind, word, len, payload } = message;
        match kind {
            wire::DATA => state.on_data(uct, endpoint, lane, word, len, payload)?,
            wire::RTR => state.on_rtr(uct, endpoint, word, wire::split(payload)?.0)?,
            _ => state.on_withdraw(uct, endpoint, word, wire::split(payload)?.0),
        }
        Ok(())
    }

    #[inline]
    fn progress(
        state: &mut State,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        match state.requests.get(id).map(|request| request.stage) {
            Some(Stage::Fetching) => state.step_fetch(uct, endpoint, id),
            _ => state.step_push(uct, endpoint, id, State::push_fragment),
        }
    }

    fn abort(request: &Request, id: RequestId, status: Status) -> Option<Control> {
        match (request.stage, request.role) {
            (Stage::AwaitingRtr, Role::TagSend(_)) => {
                Some(Control::new(wire::WITHDRAW, id.to_bits(), &request.word))
            }
            (Stage::Pushing, _) => Some(Control::reply(request.peer, status, 0)),
            // The transport drops the streamed fragments that it still has.
            (Stage::Finishing, _) if request.may_stream => {
                Some(Control::reply(request.peer, status, 0))
            }
            (Stage::Fetching | Stage::Fetched, _) => {
                Some(Control::new(wire::RTR, request.peer, &wire::Rtr::default()))
            }
            _ => None,
        }
    }
}
