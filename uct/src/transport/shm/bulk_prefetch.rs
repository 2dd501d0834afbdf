//! Which part of its bulk ring an idle sender prefetches for writing.
//!
//! The receiver's cache has those lines from the last lap. Taking them back is most of the cost of
//! copying a payload in, and can be done while the sender waits.

use std::ops::Range;

use super::layout::BULK_BYTES;
use crate::memory::Cpu;

/// The most that is prefetched. The misses of a longer message overlap with its receiver's copy.
const MAX_BYTES: u64 = 64 << 10;
/// From Zen 5 on, prefetching slows longer payloads than this, in either placement of the cores.
const MAX_PAYLOAD_FROM_ZEN_5: usize = 5 << 10;
/// The bytes of one step. A message that arrives meanwhile waits for it.
const STEP_BYTES: u64 = 1 << 10;

/// Positions count the bytes that have passed through the ring.
pub(super) struct BulkPrefetch {
    /// The sender's position at the last step.
    head: u64,
    left: Range<u64>,
    max_payload: usize,
}

impl BulkPrefetch {
    pub(super) fn new(cpu: Cpu) -> Self {
        let max_payload = if cpu == Cpu::AmdFromZen5 { MAX_PAYLOAD_FROM_ZEN_5 } else { usize::MAX };
        Self { head: 0, left: 0..0, max_payload }
    }

    /// Whether to prefetch after a payload of `len` bytes.
    #[inline(always)]
    pub(super) fn is_useful_after(&self, len: usize) -> bool {
        len <= self.max_payload
    }

    /// The positions to prefetch now, which are none once it is done. It expects as many bytes as
    /// were sent since the last step.
    pub(super) fn next_step(&mut self, head: u64) -> Range<u64> {
        // What a new lap has skipped was not sent.
        let lap_start = head.saturating_sub(1) / BULK_BYTES as u64 * BULK_BYTES as u64;
        let sent = head - std::mem::replace(&mut self.head, head).max(lap_start);
        if sent > 0 {
            self.left = head..head + sent.min(MAX_BYTES);
        }
        let start = self.left.start;
        self.left.start = self.left.end.min(start + STEP_BYTES);
        start..self.left.start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All that is prefetched while the sender stays at `head`.
    fn covered(prefetch: &mut BulkPrefetch, head: u64) -> Option<Range<u64>> {
        let steps = std::iter::repeat_with(|| prefetch.next_step(head));
        steps.take_while(|step| !step.is_empty()).reduce(|all, step| {
            assert!(step.start == all.end && step.end - step.start <= STEP_BYTES);
            all.start..step.end
        })
    }

    #[test]
    fn as_much_is_prefetched_as_was_sent_up_to_a_limit_and_only_once() {
        let mut prefetch = BulkPrefetch::new(Cpu::Other);
        assert_eq!(covered(&mut prefetch, 0), None);
        assert_eq!(covered(&mut prefetch, 4160), Some(4160..8320));
        assert_eq!(covered(&mut prefetch, 4160), None);
        assert_eq!(covered(&mut prefetch, 1 << 20), Some(1 << 20..(1 << 20) + MAX_BYTES));
        // A payload that starts a lap follows a gap.
        let head = 2 * BULK_BYTES as u64 + 4096;
        assert_eq!(covered(&mut prefetch, head), Some(head..head + 4096));
    }
}
