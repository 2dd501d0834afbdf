//! Send coalescing: when small operations are delayed so that many share one system call. No I/O
//! happens here.
//!
//! The first operation after a `progress` call is written at once. Those that closely follow it are
//! queued until the next call. If bursts keep coming between calls, the sender counts as loaded,
//! and its operations stay queued until a call that follows no burst. No operation is delayed once
//! [`WINDOW`] has passed since the last write. If no further call comes, the
//! [sender's](super::sender) timer writes the queue.

use std::time::{Duration, Instant};

/// Operations may wait for this long after a write.
const WINDOW: Duration = Duration::from_micros(50);
/// This many operations between two calls of `progress` are a burst.
const BURST: u32 = 8;

/// A round is the time between two calls of `progress`.
pub(super) struct Coalescing {
    last_write: Instant,
    /// The round of the latest operation, and how many it has had.
    round: u64,
    operations: u32,
    /// Whether `progress` has written a burst, and no single operation has been written since.
    is_loaded: bool,
}

impl Coalescing {
    pub(super) fn new(now: Instant) -> Self {
        Self { last_write: now, round: 0, operations: 0, is_loaded: false }
    }

    /// Counts an operation, and returns whether it may be delayed. A single operation does not read
    /// the clock. In a burst with earlier ones queued (`is_holding`), only every eighth does.
    #[inline(always)]
    pub(super) fn holds_operation(
        &mut self,
        round: u64,
        is_holding: bool,
        now: impl FnOnce() -> Instant,
    ) -> bool {
        let is_first = std::mem::replace(&mut self.round, round) != round;
        self.operations = if is_first { 1 } else { self.operations.wrapping_add(1) };
        if is_holding && self.operations > BURST && !self.operations.is_multiple_of(BURST) {
            return true;
        }
        let may_wait = (self.is_loaded || !is_first) && now() - self.last_write < WINDOW;
        self.is_loaded &= may_wait || !is_first;
        may_wait
    }

    /// Returns whether the `progress` call that begins `round` leaves the operations queued.
    pub(super) fn holds_through(&mut self, round: u64, now: impl FnOnce() -> Instant) -> bool {
        let follows_burst = self.round + 1 == round && self.operations >= BURST;
        let was_loaded = self.is_loaded;
        // A sender that waits for its peer after a burst is still under load.
        self.is_loaded = follows_burst || (was_loaded && self.operations >= BURST);
        was_loaded && follows_burst && now() - self.last_write < WINDOW
    }

    pub(super) fn last_write(&self) -> Instant {
        self.last_write
    }

    pub(super) fn note_write(&mut self, now: Instant) {
        self.last_write = now;
    }

    /// A sender that flushes or sleeps has no more to add.
    pub(super) fn note_pause(&mut self) {
        (self.is_loaded, self.operations) = (false, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many operations of each round wait, and whether the `progress` after it holds them.
    fn run(rounds: &[u32], since_write: Duration) -> Vec<(usize, bool)> {
        let start = Instant::now();
        let (mut coalescing, now) = (Coalescing::new(start), || start + since_write);
        let outcome = |(round, &count)| {
            let held = (0..count).filter(|_| coalescing.holds_operation(round, false, now)).count();
            (held, coalescing.holds_through(round + 1, now))
        };
        (1..).zip(rounds).map(outcome).collect()
    }

    #[test]
    fn lone_operations_never_wait() {
        assert_eq!(run(&[1, 1, 0, 1], Duration::ZERO), [(0, false); 4]);
    }

    #[test]
    fn one_progress_writes_one_burst() {
        assert_eq!(run(&[1000], Duration::ZERO), [(999, false)]);
    }

    #[test]
    fn repeated_bursts_wait_until_a_progress_follows_none() {
        let expected = [(15, false), (16, true), (0, false), (16, true), (1, false), (0, false)];
        assert_eq!(run(&[16, 16, 0, 16, 1, 1], Duration::ZERO), expected);
    }

    #[test]
    fn a_burst_notices_within_eight_operations_that_the_last_write_is_old() {
        let start = Instant::now();
        let mut coalescing = Coalescing::new(start);
        (0..100).for_each(|_| _ = coalescing.holds_operation(1, true, || start));
        assert!((0..BURST).any(|_| !coalescing.holds_operation(1, true, || start + WINDOW)));
    }

    #[test]
    fn nothing_waits_once_the_last_write_is_old() {
        assert_eq!(run(&[16, 16, 16], WINDOW), [(0, false); 3]);
    }
}
