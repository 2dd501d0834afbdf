//! The entry points by which the worker drives remote accesses.

use rucx_ucs::{Result, Status};
use rucx_uct::Core as Uct;

use crate::endpoint::control::Control;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{Request, Role, Stage};
use crate::wire;
use crate::worker::protocol::{Incoming, Protocol};
use crate::worker::state::State;

pub(crate) struct Rma;

impl Protocol for Rma {
    #[inline(always)]
    fn on_message(state: &mut State, uct: &mut Uct, message: Incoming<'_>) -> Result<()> {
        let Incoming { endpoint, lane, kind, word, payload, .. } = message;
        match kind {
            wire::PUT => state.on_put(uct, endpoint, lane, word, payload)?,
            wire::GET => state.on_get(uct, endpoint, word, payload)?,
            wire::ATOMIC => state.on_atomic(uct, endpoint, lane, word, wire::split(payload)?.0)?,
            wire::SYNC => state.on_sync(uct, endpoint, lane, word, wire::split(payload)?.0),
            wire::SYNCED => state.on_synced(endpoint, lane, word, wire::split(payload)?.0),
            wire::FAULT => {
                // An atomic's number follows if the refusal was also sent out of band.
                let (status, number) = wire::split(payload)?;
                if number.is_empty() || state.claim_refusal(lane, wire::split(number)?.0) {
                    state.on_fault(uct, endpoint, word, wire::refusal(status))
                }
            }
            // `WAKE` needs no handling: its arrival has woken the worker.
            _ => {}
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
        match state.requests.get(id).map(|request| request.role) {
            Some(Role::Flush) => state.start_flush(uct, endpoint, id),
            Some(Role::Parent) => state.lower_barrier(endpoint, id),
            Some(Role::Serve) => state.step_push(uct, endpoint, id, State::serve_fragment),
            _ => state.advance_access(uct, endpoint, id),
        }
    }

    fn abort(request: &Request, _: RequestId, status: Status) -> Option<Control> {
        (request.stage == Stage::Pushing).then(|| Control::reply(request.peer, status, 0))
    }
}
