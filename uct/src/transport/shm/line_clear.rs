//! The receiver zeroes the cache lines that it has read, which evicts them from the sender's cache.
//!
//! On AMD before Zen 5, `prefetchw` does nothing to a line that the sender still has in shared
//! state. Each message would then stall on its own cache miss, with no overlap.

use std::sync::atomic::Ordering::Relaxed;

use super::layout::{LINE, Rings};
use super::ring::Receiver;
use crate::memory::Cpu;

/// The cache misses of a payload this long overlap by themselves, and clearing only adds stores.
const LONG_PAYLOAD: usize = 48 << 10;
/// How many messages that are not replies, such as ucp's credits, may occur in what still counts as
/// a ping-pong.
const UNSOLICITED: usize = 2;

pub(super) struct LineClearer {
    is_useful: bool,
    /// The replies since the last clearing: messages that arrived after a send from this side.
    replies: usize,
}

impl LineClearer {
    pub(super) fn new(cpu: Cpu) -> Self {
        Self { is_useful: cpu == Cpu::AmdBeforeZen5, replies: 0 }
    }

    #[inline(always)]
    pub(super) fn count_reply(&mut self) {
        self.replies += 1;
    }

    /// Clears the lines that `receiver` is about to free, where that is faster.
    pub(super) fn clear(&mut self, receiver: &Receiver, segment: &Rings) {
        let replies = std::mem::take(&mut self.replies);
        if !self.is_useful {
            return;
        }
        let (lines, bulk_lines) = (receiver.taken_lines::<Rings>(), receiver.taken_bulk_lines());
        let count = lines.size_hint().0;
        // Skip a ping-pong of short messages: each is written to the line that its receiver polls,
        // so nothing is prefetched.
        if count > replies + UNSOLICITED {
            lines.for_each(|line| segment.word(line).store(0, Relaxed));
        }
        if bulk_lines.size_hint().0 * LINE < count * LONG_PAYLOAD {
            bulk_lines.for_each(|line| (**segment).word(line).store(0, Relaxed));
        }
    }
}
