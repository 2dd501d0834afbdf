//! Control messages: small, and sent without credit.

use rucx_ucs::Status;
use rucx_uct::EndpointId as LaneId;
use zerocopy::{Immutable, IntoBytes};

use crate::ids::RequestId;
use crate::wire;

/// A small message that needs no credit.
#[derive(Clone, Copy)]
pub(crate) struct Control {
    pub(super) kind: u8,
    pub(super) len: u8,
    pub(super) word: u64,
    pub(super) body: [u8; size_of::<wire::Rtr>()],
    /// The connection that it must take, if not the main one.
    pub(super) lane: Option<LaneId>,
    pub(super) holder: RequestId,
}

impl Control {
    pub(crate) fn new<T: IntoBytes + Immutable>(kind: u8, word: u64, body: &T) -> Self {
        let mut control = Self {
            kind,
            len: size_of::<T>() as u8,
            word,
            body: [0; _],
            lane: None,
            holder: RequestId::NONE,
        };
        control.body[..size_of::<T>()].copy_from_slice(body.as_bytes());
        control
    }

    pub(crate) fn reply(request: u64, status: Status, value: u64) -> Self {
        Self::new(wire::REPLY, request, &wire::Reply { status: status.code().into(), value })
    }

    pub(crate) fn on(self, lane: LaneId) -> Self {
        Self { lane: Some(lane), ..self }
    }

    /// Whether it is the `SYNC` of the request `word` on `lane`.
    pub(crate) fn is_sync(&self, word: u64, lane: LaneId) -> bool {
        (self.kind, self.word, self.lane) == (wire::SYNC, word, Some(lane))
    }

    /// Keeps `holder` from completing until this has been handed off.
    pub(crate) fn holding(self, holder: RequestId) -> Self {
        Self { holder, ..self }
    }
}
