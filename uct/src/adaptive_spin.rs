//! A short spin on a transport before a sleep, with a back-off where it finds nothing.
//!
//! Between two event loops, a reply takes a fraction of the time that it takes to wake its receiver.

use std::time::{Duration, Instant};

/// Longer than a peer in Python takes to wake and reply. Otherwise two peers that both sleep would
/// never have a successful spin.
const LENGTH: Duration = Duration::from_micros(100);
/// The longest back-off: if every spin fails, only one sleep in this many is preceded by a spin.
const MOST_SKIPS: u32 = 255;
/// Successful spins needed to undo the back-off of one failed spin.
const HITS_TO_RECOVER: u32 = 8;

#[derive(Clone, Copy, Default)]
pub(crate) struct AdaptiveSpin {
    /// How many sleeps skip the spin after a failed one.
    penalty: u32,
    skips_left: u32,
    /// The successful spins since the penalty last changed.
    hits: u32,
}

impl AdaptiveSpin {
    /// Spins until `has_data` returns true, and returns whether it did in time. During the back-off
    /// it is not called.
    pub(crate) fn until(
        &mut self,
        mut now: impl FnMut() -> Instant,
        mut has_data: impl FnMut() -> bool,
    ) -> bool {
        if let Some(left) = self.skips_left.checked_sub(1) {
            self.skips_left = left;
            return false;
        }
        let end = now() + LENGTH;
        while !has_data() {
            if now() >= end {
                self.penalty = (2 * self.penalty + 1).min(MOST_SKIPS);
                (self.skips_left, self.hits) = (self.penalty, 0);
                return false;
            }
        }
        self.hits = (self.hits + 1) % HITS_TO_RECOVER;
        if self.hits == 0 {
            self.penalty /= 2;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const PROMPT: u64 = 2;
    const LATE: u64 = 1000;

    /// For messages with these delays in microseconds: how many a spin caught, and the microseconds
    /// spent spinning.
    fn run(spin: &mut AdaptiveSpin, delays: impl IntoIterator<Item = u64>) -> (usize, u64) {
        let (start, micros) = (Instant::now(), Cell::new(0));
        let seen = delays.into_iter().filter(|delay| {
            let due = micros.get() + delay;
            let now = || start + Duration::from_micros(micros.get());
            spin.until(now, || micros.replace(micros.get() + 1) + 1 >= due)
        });
        (seen.count(), micros.get())
    }

    #[test]
    fn a_prompt_message_is_always_caught() {
        assert_eq!(run(&mut AdaptiveSpin::default(), [PROMPT; 100]), (100, 100 * PROMPT));
    }

    #[test]
    fn late_messages_cost_under_half_a_microsecond_for_each_sleep() {
        let mut spin = AdaptiveSpin::default();
        run(&mut spin, [LATE; 1024]);
        assert_eq!(run(&mut spin, [LATE; 1024]), (0, 4 * 100));
    }

    #[test]
    fn little_is_spun_when_half_the_messages_are_late() {
        let delays = [PROMPT, PROMPT, LATE, LATE].into_iter().cycle().take(10_000);
        let (_, watched) = run(&mut AdaptiveSpin::default(), delays);
        assert!(watched < 10_000, "{watched} µs");
    }

    #[test]
    fn spinning_resumes_when_messages_turn_prompt_and_survives_one_miss() {
        let mut spin = AdaptiveSpin::default();
        run(&mut spin, [LATE; 1000]);
        assert!(run(&mut spin, [PROMPT; 1000]).0 >= 1000 - MOST_SKIPS as usize);
        run(&mut spin, [LATE]);
        assert_eq!(run(&mut spin, [PROMPT; 100]).0, 99);
    }
}
