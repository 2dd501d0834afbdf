//! An active message that is handled where it arrived.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::{MemoryKind, Span};
use zerocopy::transmute;

use crate::descriptor::record::Class;
use crate::ids::{EndpointId, MessageId};
use crate::wire;
use crate::worker::state::Core;

/// An active message whose bytes are still in its transport, where the peer could change them.
/// They stay there until the message is [released](Core::release_in_place).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct InPlace {
    /// The endpoint that it arrived on.
    pub endpoint: EndpointId,
    /// What the sender passed.
    pub flags: u16,
    /// The header, which the data follows.
    pub header: *const u8,
    /// The length of the header.
    pub header_len: usize,
    /// The length of the data.
    pub len: usize,
}

// SAFETY: this is only an address; using it is `unsafe` on any thread.
unsafe impl Send for InPlace {}

impl InPlace {
    /// The header and the data.
    ///
    /// # Safety
    ///
    /// The message must stay in place while they are used.
    #[inline(always)]
    pub(crate) unsafe fn parts<'a>(self) -> (Span<'a>, Span<'a>) {
        let Self { header, header_len, len, .. } = self;
        // SAFETY: both lie in the payload, which the transport holds.
        unsafe {
            (
                Span::from_raw_parts(header, header_len, MemoryKind::Host),
                Span::from_raw_parts(header.add(header_len), len, MemoryKind::Host),
            )
        }
    }
}

impl Core {
    /// Lets the sender reuse the memory of the message that was left [in place](Self::deliver).
    #[inline(always)]
    pub fn release_in_place(&mut self) {
        self.uct.release_payload();
    }

    /// Copies the message that was left in place to the worker's memory, and releases the original.
    /// If there is no memory for it, its connection ends.
    ///
    /// # Safety
    ///
    /// `message` must be the one that is in place.
    pub(crate) unsafe fn store_in_place(&mut self, message: InPlace) -> Result<MessageId> {
        let (InPlace { endpoint, flags, .. }, state) = (message, &mut self.state);
        // SAFETY: it is released only below.
        let (header, data) = unsafe { message.parts() };
        let word = transmute!(wire::ActiveWord { id: 0, flags, header_len: header.len() as u32 });
        let stored = state.add_copy(endpoint, Class::Active, word, header, data);
        self.uct.release_payload();
        stored.inspect_err(|error| state.end_endpoint(&mut self.uct, endpoint, error.clone()))
    }
}
