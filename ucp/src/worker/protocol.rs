//! What a protocol implements. The table in `dispatch` says which protocol handles each kind of
//! message and request.

use rucx_ucs::{Result, Status};
use rucx_uct::{Core as Uct, EndpointId as LaneId, Span};

use super::state::State;
use crate::endpoint::control::Control;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::Request;

/// A message from a peer, while its transport delivers it.
#[derive(Clone, Copy)]
pub(crate) struct Incoming<'a> {
    pub(crate) endpoint: EndpointId,
    pub(crate) lane: LaneId,
    pub(crate) kind: u8,
    pub(crate) word: u64,
    /// The length of the payload. It exceeds that of `payload` only for streamed data.
    pub(crate) len: usize,
    /// It must be read before any call that could close the lane.
    pub(crate) payload: Span<'a>,
}

pub(crate) trait Protocol {
    /// Handles one of the protocol's messages. An error ends the endpoint.
    fn on_message(state: &mut State, uct: &mut Uct, message: Incoming<'_>) -> Result<()>;

    /// Advances a request that is at the head of a send queue by one fragment. `NoResource` makes it
    /// wait for the next event on the endpoint, and any other error fails it.
    fn progress(
        state: &mut State,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()>;

    /// What the peer must be told when a request fails early with `status`, so that it does not wait.
    fn abort(request: &Request, id: RequestId, status: Status) -> Option<Control>;
}
