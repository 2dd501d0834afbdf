//! The retransmission timeout and the congestion window.

use std::time::Duration;

use super::WINDOW;

/// Jacobson's estimate of the round-trip time.
#[derive(Debug)]
pub(super) struct RoundTrip {
    /// The mean and the mean deviation, once there is a sample.
    estimate: Option<(Duration, Duration)>,
    max_timeout: Duration,
}

impl RoundTrip {
    /// Far above a fabric's round trip, because that includes the peer's time between polls.
    const MIN_TIMEOUT: Duration = Duration::from_millis(1);
    const FIRST_TIMEOUT: Duration = Duration::from_millis(10);

    pub(super) fn new(max_timeout: Duration) -> Self {
        Self { estimate: None, max_timeout: max_timeout.max(Self::MIN_TIMEOUT) }
    }

    pub(super) fn add_sample(&mut self, sample: Duration) {
        // A long pause in the peer's polling says nothing about the fabric.
        let sample = sample.min(self.max_timeout);
        self.estimate = Some(match self.estimate {
            None => (sample, sample / 2),
            Some((mean, deviation)) => {
                ((mean * 7 + sample) / 8, (deviation * 3 + mean.abs_diff(sample)) / 4)
            }
        });
    }

    /// The time to wait after `timeouts` in a row, which doubles with each.
    pub(super) fn timeout(&self, timeouts: u32) -> Duration {
        let base = self.estimate.map_or(Self::FIRST_TIMEOUT, |(mean, dev)| mean + dev * 4);
        (base.max(Self::MIN_TIMEOUT) * (1 << timeouts.min(16))).min(self.max_timeout)
    }
}

/// The number of datagrams that may be in flight: it doubles each round trip until the first
/// loss, halves on a loss, and otherwise grows by one each round trip.
#[derive(Debug)]
pub(super) struct CongestionWindow {
    size: usize,
    slow_start_until: usize,
    /// Arrivals since the last growth.
    credit: usize,
}

impl CongestionWindow {
    const MIN: usize = 2;
    const INITIAL: usize = 16;

    pub(super) fn new() -> Self {
        Self { size: Self::INITIAL, slow_start_until: WINDOW, credit: 0 }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn on_arrival(&mut self) {
        self.credit += 1;
        if self.size < self.slow_start_until || self.credit >= self.size {
            (self.size, self.credit) = ((self.size + 1).min(WINDOW), 0);
        }
    }

    pub(super) fn on_loss(&mut self) {
        self.size = (self.size / 2).max(Self::MIN);
        (self.slow_start_until, self.credit) = (self.size, 0);
    }
}
