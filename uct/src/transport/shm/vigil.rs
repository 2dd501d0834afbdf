//! Watching the rings for a moment before a sleep, while news keeps coming within that moment.
//!
//! Between two event loops, a reply takes a fraction of the time that it takes to wake its receiver.

use std::time::{Duration, Instant};

/// Longer than a wake-up, or two peers that both sleep would never find out that watching pays.
const LENGTH: Duration = Duration::from_micros(20);
/// Where watching never pays, it costs a [`LENGTH`] in this many sleeps.
const MOST_SKIPS: u32 = 255;
/// The watches in a row that must pay to make up for one in vain.
const HITS_TO_FORGIVE: u32 = 8;

#[derive(Default)]
pub(super) struct Vigil {
    /// The sleeps that go without a watch after one that was in vain.
    penalty: u32,
    skips_left: u32,
    /// The watches that paid since the penalty last changed.
    hits: u32,
}

impl Vigil {
    /// Says whether `has_news` came true in time. Unless it is this sleep's turn, it is not asked.
    pub(super) fn keep(
        &mut self,
        mut now: impl FnMut() -> Instant,
        mut has_news: impl FnMut() -> bool,
    ) -> bool {
        if let Some(left) = self.skips_left.checked_sub(1) {
            self.skips_left = left;
            return false;
        }
        let end = now() + LENGTH;
        while !has_news() {
            if now() >= end {
                self.penalty = (2 * self.penalty + 1).min(MOST_SKIPS);
                (self.skips_left, self.hits) = (self.penalty, 0);
                return false;
            }
        }
        self.hits = (self.hits + 1) % HITS_TO_FORGIVE;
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

    /// For news that takes these microseconds: how often it was seen, and the microseconds watched.
    fn run(vigil: &mut Vigil, delays: impl IntoIterator<Item = u64>) -> (usize, u64) {
        let (start, micros) = (Instant::now(), Cell::new(0));
        let seen = delays.into_iter().filter(|delay| {
            let due = micros.get() + delay;
            let now = || start + Duration::from_micros(micros.get());
            vigil.keep(now, || micros.replace(micros.get() + 1) + 1 >= due)
        });
        (seen.count(), micros.get())
    }

    #[test]
    fn prompt_news_is_always_seen() {
        assert_eq!(run(&mut Vigil::default(), [PROMPT; 100]), (100, 100 * PROMPT));
    }

    #[test]
    fn late_news_costs_under_a_tenth_of_a_microsecond_for_each_sleep() {
        let mut vigil = Vigil::default();
        run(&mut vigil, [LATE; 1024]);
        assert_eq!(run(&mut vigil, [LATE; 1024]), (0, 4 * 20));
    }

    #[test]
    fn news_that_is_late_half_the_time_is_hardly_watched_for() {
        let delays = [PROMPT, PROMPT, LATE, LATE].into_iter().cycle().take(10_000);
        let (_, watched) = run(&mut Vigil::default(), delays);
        assert!(watched < 2000, "{watched} µs");
    }

    #[test]
    fn watching_resumes_when_news_turns_prompt_and_then_forgives_a_lapse() {
        let mut vigil = Vigil::default();
        run(&mut vigil, [LATE; 1000]);
        assert!(run(&mut vigil, [PROMPT; 1000]).0 >= 1000 - MOST_SKIPS as usize);
        run(&mut vigil, [LATE]);
        assert_eq!(run(&mut vigil, [PROMPT; 100]).0, 99);
    }
}
