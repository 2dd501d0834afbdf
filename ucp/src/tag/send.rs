//! Posting tagged messages.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::Span;

use crate::buffer::data::Data;
use crate::eager::mode::SendMode;
use crate::ids::{EndpointId, RequestId};
use crate::request::outcome::Posted;
use crate::request::record::Role;
use crate::wire;
use crate::worker::state::Core;

impl Core {
    /// Sends a tagged message. Once it has completed, the message arrives with no further call.
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    #[inline(always)]
    pub unsafe fn tag_send(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        data: Data,
        mode: SendMode,
    ) -> Result<Posted> {
        self.send(endpoint, Role::TagSend(mode), (wire::TAG, tag), &[], data)
    }

    /// The first step of [`tag_send`](Self::tag_send) in the modes `Auto` and `Eager`: sends a copy
    /// within the call, unless the message must queue. After `None` nothing has changed. The request
    /// is `NONE` unless the transport has yet to hand the copy on.
    #[inline(always)]
    pub fn tag_send_inline(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        data: Span<'_>,
    ) -> Option<RequestId> {
        self.send_inline(endpoint, wire::TAG, tag, &[], data)
    }
}
