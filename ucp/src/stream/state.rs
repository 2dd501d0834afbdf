//! An endpoint's side of a stream.

use std::collections::VecDeque;

use crate::collections::lazy_box::Empty;
use crate::collections::queue::Queue;
use crate::ids::{MessageId, RequestId};
use crate::request::receipt::Receipt;

/// When a read from a stream is complete, besides when its buffer is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fill {
    /// Not before.
    All,
    /// Once it has any bytes. The end of the stream is then a read of nothing, and no error.
    Any,
    /// Once it has some whole elements of this many bytes.
    Multiple(usize),
}

/// The receiving half. It has pieces or readers, never both.
#[derive(Default)]
pub(crate) struct Stream {
    pub(super) pieces: VecDeque<MessageId>,
    pub(crate) readers: Queue<RequestId>,
    /// The bytes that have arrived.
    pub(super) position: u64,
    /// Where a read went on beyond bytes that another read had, and to where. Putting bytes back
    /// around those of a read that is not cancelled leaves such a gap.
    pub(super) gaps: VecDeque<(u64, Receipt)>,
}

impl Empty for Stream {
    const EMPTY: &'static Self = &Self {
        pieces: VecDeque::new(),
        readers: Queue::new(),
        position: 0,
        gaps: VecDeque::new(),
    };
}

impl Fill {
    /// A read that is not full is complete with a multiple of this many bytes.
    pub(super) fn unit(self) -> u64 {
        match self {
            Self::All => u64::MAX,
            Self::Any => 1,
            Self::Multiple(element) => element.max(1) as u64,
        }
    }
}
