//! Posting active messages.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};
use rucx_uct::Span;

use super::header::{ActiveHeader, MAX_HEADER};
use crate::buffer::data::Data;
use crate::eager::mode::SendMode;
use crate::ids::{EndpointId, RequestId};
use crate::request::outcome::Posted;
use crate::request::record::Role;
use crate::wire;
use crate::worker::state::Core;

impl Core {
    /// As [`tag_send_inline`](Self::tag_send_inline), for [`am_send`](Self::am_send).
    #[inline(always)]
    pub fn am_send_inline(
        &mut self,
        endpoint: EndpointId,
        header: ActiveHeader<'_>,
        data: Span<'_>,
    ) -> Option<RequestId> {
        let is_allowed = header.bytes.len() <= MAX_HEADER;
        is_allowed.then(
            #[inline(always)]
            || self.send_inline(endpoint, wire::ACTIVE, header.word(), header.bytes, data),
        )?
    }

    /// Sends an active message, which the peer gets as an [`Event::Message`](crate::raw::Event::Message).
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    #[inline(always)]
    pub unsafe fn am_send(
        &mut self,
        endpoint: EndpointId,
        header: ActiveHeader<'_>,
        data: Data,
        mode: SendMode,
    ) -> Result<Posted> {
        let len = header.bytes.len();
        if len > MAX_HEADER {
            return Err(header_too_long(len));
        }
        let mode = if mode == SendMode::Synchronous { SendMode::Rendezvous } else { mode };
        self.send(
            endpoint,
            Role::ActiveSend(mode),
            (wire::ACTIVE, header.word()),
            header.bytes,
            data,
        )
    }
}

#[cold]
fn header_too_long(len: usize) -> Error {
    Error::new(
        Status::InvalidParam,
        format!("a header of {len} bytes is too long: the limit is {MAX_HEADER}"),
    )
}
