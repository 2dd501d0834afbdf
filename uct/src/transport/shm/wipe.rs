//! Writing to the lines that have been read, which takes them out of the sender's cache.
//!
//! On AMD before Zen 5, a prefetch for writing does nothing to a line of which the sender still has
//! a copy. Each of its messages would then wait for a line of its own, one after the other.

use std::sync::atomic::Ordering::Relaxed;

use super::layout::{LINE, Rings};
use super::ring::Receiver;
use crate::memory::Cpu;

/// The stores of a payload this long overlap by themselves, and wiping only adds to them.
const LONG_PAYLOAD: usize = 48 << 10;
/// The messages among the answers of an exchange that are not answers, such as ucp's credits.
const STRAYS: usize = 2;

pub(super) struct Wiper {
    is_useful: bool,
    /// The messages since the last wipe that came after one of this side's.
    answers: usize,
}

impl Wiper {
    pub(super) fn new(cpu: Cpu) -> Self {
        Self { is_useful: cpu == Cpu::AmdBeforeZen5, answers: 0 }
    }

    #[inline(always)]
    pub(super) fn count_answer(&mut self) {
        self.answers += 1;
    }

    /// Wipes what `receiver` is about to free, where that pays.
    pub(super) fn wipe(&mut self, receiver: &Receiver, segment: &Rings) {
        let answers = std::mem::take(&mut self.answers);
        if !self.is_useful {
            return;
        }
        let (lines, bulk_lines) = (receiver.taken_lines::<Rings>(), receiver.taken_bulk_lines());
        let count = lines.size_hint().0;
        // In an exchange of short messages, each goes into the one line that its receiver polls.
        if count > answers + STRAYS {
            lines.for_each(|line| segment.word(line).store(0, Relaxed));
        }
        if bulk_lines.size_hint().0 * LINE < count * LONG_PAYLOAD {
            bulk_lines.for_each(|line| (**segment).word(line).store(0, Relaxed));
        }
    }
}
