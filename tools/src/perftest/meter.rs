//! Timing. As in `ucx_perftest`, an iteration costs one read of the CPU's counter and one store.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::clock::{TICKS_PER_SECOND, ticks};

/// Percentiles come from this many of the latest iterations.
const SAMPLES: usize = 1 << 14;

/// What one iteration is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    /// A message there and one back. Its latency is half its time.
    PingPong,
    /// One operation.
    Stream,
}

/// The result of one test at one size. Times are per message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Measurement {
    pub(super) transport: String,
    pub(super) bytes: usize,
    pub(super) iterations: u64,
    pub(super) median_us: f64,
    pub(super) p99_us: f64,
    /// The samples that percentiles come from, in rising order.
    pub(super) sorted_us: Vec<f64>,
    /// The whole run's time over its messages, from which bandwidth and rate follow.
    pub(super) mean_us: f64,
    /// The same since the last progress report.
    pub(super) recent_us: f64,
    /// More fields for `--json`.
    pub(super) extra: serde_json::Map<String, serde_json::Value>,
}

impl Measurement {
    /// For a test that has timed each of its iterations, of which there is at least one.
    pub(super) fn from_times(transport: &str, bytes: usize, times: &[Duration]) -> Self {
        Self::from_samples(transport, bytes, times.iter().map(|t| t.as_secs_f64() * 1e6).collect())
    }

    fn from_samples(transport: &str, bytes: usize, mut micros: Vec<f64>) -> Self {
        micros.sort_by(f64::total_cmp);
        let mean_us = micros.iter().sum::<f64>() / micros.len() as f64;
        Self {
            transport: transport.into(),
            bytes,
            iterations: micros.len() as u64,
            median_us: percentile(&micros, 50.0),
            p99_us: percentile(&micros, 99.0),
            sorted_us: micros,
            mean_us,
            recent_us: mean_us,
            extra: serde_json::Map::new(),
        }
    }

    /// The time that `rank` percent of the samples do not exceed.
    pub(super) fn percentile(&self, rank: f64) -> f64 {
        percentile(&self.sorted_us, rank)
    }

    /// Adds a field to the line of JSON.
    pub(super) fn with(mut self, name: &str, value: impl Into<serde_json::Value>) -> Self {
        self.extra.insert(name.into(), value.into());
        self
    }
}

fn percentile(sorted: &[f64], rank: f64) -> f64 {
    let index = (sorted.len() as f64 * rank / 100.0) as usize;
    sorted.get(index).or(sorted.last()).copied().unwrap_or(0.0)
}

/// Is called with the figures so far, about once a second.
pub(super) type Observer<'a> = &'a mut dyn FnMut(&Measurement);

/// Times one run of a known number of iterations.
pub(super) struct Meter<'a> {
    samples: Box<[u64; SAMPLES]>,
    done: u64,
    last_tick: u64,
    next_report: u64,
    iterations: u64,
    shape: Shape,
    bytes: usize,
    started: (Instant, u64),
    /// When the last progress report was made, and after how many iterations.
    reported: (Instant, u64),
    observer: Option<Observer<'a>>,
}

impl<'a> Meter<'a> {
    pub(super) fn new(
        iterations: u64,
        shape: Shape,
        bytes: usize,
        observer: Option<Observer<'a>>,
    ) -> Self {
        // A value other than zero faults the pages in before the clock starts.
        let samples = Box::new([1; SAMPLES]);
        let now = (Instant::now(), 0);
        let mut meter = Self {
            samples,
            done: 0,
            last_tick: 0,
            next_report: 0,
            iterations,
            shape,
            bytes,
            started: now,
            reported: now,
            observer,
        };
        meter.start();
        meter
    }

    /// Starts the clock afresh.
    pub(super) fn start(&mut self) {
        let interval = *TICKS_PER_SECOND;
        self.started = (Instant::now(), ticks());
        self.reported = (self.started.0, 0);
        self.last_tick = self.started.1;
        self.next_report = self.last_tick.saturating_add(interval);
    }

    /// How many iterations to run. Both sides get the same number.
    pub(super) fn iterations(&self) -> u64 {
        self.iterations
    }

    /// Counts an iteration.
    #[inline(always)]
    pub(super) fn tick(&mut self) {
        let now = ticks();
        self.samples[self.done as usize % SAMPLES] = now.wrapping_sub(self.last_tick);
        self.last_tick = now;
        self.done += 1;
        if now >= self.next_report {
            self.report();
        }
    }

    #[cold]
    fn report(&mut self) {
        self.next_report = self.last_tick.saturating_add(*TICKS_PER_SECOND);
        if let Some(observer) = self.observer.take_if(|_| self.done < self.iterations) {
            observer(&self.measurement());
            self.observer = Some(observer);
            self.reported = (Instant::now(), self.done);
        }
    }

    /// The figures from the start until now.
    pub(super) fn measurement(&self) -> Measurement {
        let (now, tick) = (Instant::now(), ticks());
        let messages = if self.shape == Shape::PingPong { 2.0 } else { 1.0 };
        let micros_since = |then: Instant| (now - then).as_secs_f64() * 1e6 / messages;
        let per_tick = micros_since(self.started.0) / tick.wrapping_sub(self.started.1) as f64;
        let samples = &self.samples[..SAMPLES.min(self.done as usize)];
        let micros = samples.iter().map(|&ticks| ticks as f64 * per_tick).collect();
        Measurement {
            iterations: self.done,
            mean_us: micros_since(self.started.0) / self.done as f64,
            recent_us: micros_since(self.reported.0) / (self.done - self.reported.1) as f64,
            ..Measurement::from_samples("", self.bytes, micros)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_and_the_mean_come_from_all_times() {
        let times: Vec<_> = (0..200).rev().map(Duration::from_micros).collect();
        let result = Measurement::from_times("shm", 8, &times);
        let figures = [result.median_us, result.p99_us, result.mean_us];
        assert_eq!(figures.map(|us| (us * 10.0).round()), [1000.0, 1980.0, 995.0]);
        assert_eq!(
            [0.0, 12.5, 100.0].map(|rank| result.percentile(rank).round()),
            [0.0, 25.0, 199.0]
        );
    }
}
