//! Where a received message came from, so that it can be put back.

use crate::ids::{EndpointId, MessageId};

/// The low bits of a receipt's `place` say what it is for.
pub(crate) const KIND_BITS: u32 = 3;
pub(crate) const TAGGED: u64 = 1;
pub(crate) const STREAM: u64 = 2;
pub(crate) const ACTIVE: u64 = 3;
/// The connection came from a listener, so closing it discards its messages.
pub(crate) const DIALLED: u64 = 4;

/// Where a received message came from, for [`Core::put_back`](crate::raw::Core::put_back).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The endpoint, or the active message whose data was received.
    pub(crate) source: u64,
    /// The number of a tagged message's arrival or a position in a stream, and then the kind.
    pub(crate) place: u64,
}

impl Receipt {
    /// The receipt of an operation that has consumed nothing.
    pub const NONE: Self = Self { source: 0, place: 0 };

    /// Whether the operation has consumed a message, or bytes of a stream.
    #[inline(always)]
    pub fn is_some(self) -> bool {
        self.place != 0
    }

    /// Counts the arrival of a tagged message.
    #[inline(always)]
    pub(crate) fn tagged(id: EndpointId, is_dialled: bool, arrivals: &mut u64) -> Self {
        *arrivals += 1 << KIND_BITS;
        let dialled = if is_dialled { DIALLED } else { 0 };
        Self { source: id.to_bits(), place: *arrivals | dialled | TAGGED }
    }

    pub(crate) fn stream(id: EndpointId, position: u64) -> Self {
        Self { source: id.to_bits(), place: position << KIND_BITS | STREAM }
    }

    pub(crate) fn active(message: MessageId) -> Self {
        Self { source: message.to_bits(), place: ACTIVE }
    }

    /// The receipt for the bytes of a stream that lie `count` further on.
    pub(crate) fn advanced(self, count: usize) -> Self {
        Self { place: self.place + ((count as u64) << KIND_BITS), ..self }
    }

    /// The bytes of a stream from here to the place whose [order](Self::order) is `later`.
    pub(crate) fn distance_to(self, later: u64) -> usize {
        ((later - self.place) >> KIND_BITS) as usize
    }

    /// Sorts the messages of a worker, or the pieces of a stream, by their arrival.
    #[inline(always)]
    pub(crate) fn order(self) -> u64 {
        self.place
    }

    pub(crate) fn kind(self) -> u64 {
        self.place & (DIALLED - 1)
    }
}
