//! The receive descriptor: a message that the worker keeps until the application takes it.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{MemoryKind, Span, SpanMut};

use crate::buffer::pool::Block;
use crate::credit::balance::DESCRIPTOR_COST;
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::request::receipt::Receipt;
use crate::rndv::source::Source;

/// A tagged message up to this length lies in its record.
pub(super) const INLINE: usize = 24;

/// A message that the worker holds. The pointers are valid until it is released.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MessageInfo {
    /// The endpoint that it arrived on, which may be one that only the peer made.
    pub endpoint: EndpointId,
    /// The flags of an active message.
    pub flags: u16,
    /// The header of an active message.
    pub header: NonNull<u8>,
    /// Its length.
    pub header_len: usize,
    /// The data of an eager active message, or of a piece of a stream.
    pub data: Option<NonNull<u8>>,
    /// The length of the data, wherever it is.
    pub len: usize,
    /// Where the [headroom](crate::WorkerOptions::headroom) ends: at `data`, if that is here. For a
    /// piece of a stream it may be unaligned, and for a tagged message there is none.
    pub headroom_end: NonNull<u8>,
}

// SAFETY: these are only addresses; using them is `unsafe` on any thread.
unsafe impl Send for MessageInfo {}

// SAFETY: as above.
unsafe impl Sync for MessageInfo {}

impl RecvDescriptor {
    #[inline(always)]
    pub(crate) fn tag(&self) -> u64 {
        if self.class == Class::Tagged { self.word } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Tagged,
    Active,
    Stream,
}

/// Where a message's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DataState {
    Arriving,
    Complete,
    /// With the sender.
    AtSender,
    /// The data of a rendezvous, which a receive is fetching.
    Requested,
}

pub(super) enum Body {
    Inline([u8; INLINE]),
    /// The header, the headroom, and then the data at this offset.
    Block(Block, usize),
    /// An internal receive is filling a block of this size.
    Unfilled(usize),
}

/// What is known of a message when it begins to arrive.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) endpoint: EndpointId,
    pub(crate) class: Class,
    pub(crate) word: u64,
    pub(crate) header_len: u32,
    pub(crate) len: usize,
    pub(crate) data_state: DataState,
    pub(crate) sender: u64,
}

impl Arrival {
    /// A message with no header that has arrived whole.
    #[inline(always)]
    pub(crate) fn whole(endpoint: EndpointId, class: Class, word: u64, len: usize) -> Self {
        Self {
            endpoint,
            class,
            word,
            header_len: 0,
            len,
            data_state: DataState::Complete,
            sender: 0,
        }
    }
}

pub(crate) struct RecvDescriptor {
    pub(crate) endpoint: EndpointId,
    pub(crate) class: Class,
    pub(crate) data_state: DataState,
    pub(crate) header_len: u32,
    pub(crate) word: u64,
    pub(crate) len: usize,
    /// How many bytes at the message's end a cancelled receive had no room for.
    pub(crate) truncated_len: usize,
    pub(crate) receipt: Receipt,
    /// For an active message that came as an RTS: the descriptor that holds its data, once fetched.
    pub(crate) copy: MessageId,
    /// The sender's request, while that waits for the match.
    pub(crate) sender: u64,
    /// The receive that matched it while it was arriving.
    pub(crate) receiver: RequestId,
    /// Where the sender lets its data be read.
    pub(crate) source: Option<Box<Source>>,
    pub(super) body: Body,
}

impl Default for RecvDescriptor {
    fn default() -> Self {
        Self::new(EndpointId::NONE, Class::Tagged, 0, 0)
    }
}

impl RecvDescriptor {
    /// A record with no room for bytes yet; `add_descriptor` adds that.
    #[inline(always)]
    pub(crate) fn new(endpoint: EndpointId, class: Class, word: u64, len: usize) -> Self {
        let (data_state, receiver, body) =
            (DataState::Complete, RequestId::NONE, Body::Inline([0; INLINE]));
        Self {
            endpoint,
            class,
            data_state,
            header_len: 0,
            word,
            len,
            truncated_len: 0,
            receipt: Receipt::NONE,
            copy: MessageId::NONE,
            sender: 0,
            receiver,
            source: None,
            body,
        }
    }

    #[inline(always)]
    fn data_len(&self) -> usize {
        if matches!(self.data_state, DataState::Arriving | DataState::Complete) {
            self.len
        } else {
            0
        }
    }

    #[inline(always)]
    pub(super) fn cost(&self) -> usize {
        match &self.body {
            Body::Inline(_) => DESCRIPTOR_COST,
            Body::Block(block, _) => DESCRIPTOR_COST + block.capacity(),
            Body::Unfilled(capacity) => DESCRIPTOR_COST + capacity,
        }
    }

    /// The room for the data that came with the message. It is filled once the message is `Complete`.
    #[inline(always)]
    pub(crate) fn data(&mut self) -> SpanMut<'_> {
        let len = self.data_len();
        match &mut self.body {
            Body::Inline(bytes) => (&mut bytes[..len]).into(),
            // SAFETY: `add_descriptor` sized the block for this, and `consume` keeps the range within it.
            Body::Block(block, offset) => unsafe {
                SpanMut::from_raw_parts(block.as_ptr().add(*offset), len, MemoryKind::Host)
            },
            Body::Unfilled(_) => (&mut [][..]).into(),
        }
    }

    /// Stores the bytes at `position` of the header and the data, taken as one run.
    #[inline(always)]
    pub(crate) fn fill(&mut self, position: usize, bytes: Span<'_>) -> Result<()> {
        let header_len = self.header_len as usize;
        let in_header = header_len.saturating_sub(position).min(bytes.len());
        if let (Body::Block(block, _), 1..) = (&self.body, in_header) {
            // SAFETY: `add_descriptor` put room for the header at the start of the block.
            let header =
                unsafe { SpanMut::from_raw_parts(block.as_ptr(), header_len, MemoryKind::Host) };
            header.slice(position, in_header)?.copy_from(bytes.slice(0, in_header)?)?;
        }
        let rest = bytes.slice(in_header, bytes.len() - in_header)?;
        self.data().slice(position.saturating_sub(header_len), rest.len())?.copy_from(rest)
    }

    /// Drops the first `count` bytes of a piece of a stream.
    pub(crate) fn consume(&mut self, count: usize) {
        if let Body::Block(_, offset) = &mut self.body {
            *offset += count.min(self.len);
            self.len -= count.min(self.len);
            self.receipt = self.receipt.advanced(count);
        }
    }
}

#[cold]
pub(crate) fn gone() -> Error {
    Error::new(Status::NoElem, "the message has been received or released already")
}
