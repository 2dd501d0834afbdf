//! How the root of a large broadcast writes to its staging memory: through the cache, or past it.
//!
//! A cached store must first take its line back from the readers. Between cores that share a cache
//! that is quickest, and between others it takes more than twice as long as a trip through memory.
//! A virtual machine cannot see which it has, and its cores move, so the root measures.

use std::time::Duration;

/// A shorter broadcast is over too soon to be timed.
const TIMED_FROM: usize = 256 << 10;
/// One broadcast in this many tries the slower way again.
const PROBE_EVERY: u32 = 32;
/// The most that an estimate grows at a time, since a sample may include a preemption.
const MOST_GROWTH: f64 = 1.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stores {
    Cached,
    NonTemporal,
}

#[derive(Default)]
pub(super) struct StorePolicy {
    /// By [`Stores`]: the seconds that a byte has lately taken.
    costs: [Option<f64>; 2],
    broadcasts: u32,
}

impl StorePolicy {
    /// The way for a broadcast of `len` bytes, or `None` if it is too short to matter.
    pub(super) fn choose(&mut self, len: usize) -> Option<Stores> {
        if len < TIMED_FROM {
            return None;
        }
        self.broadcasts = self.broadcasts.wrapping_add(1);
        // A way that has not been measured counts as the quicker.
        let [cached, non_temporal] = self.costs;
        let is_probe = self.broadcasts.is_multiple_of(PROBE_EVERY);
        Some(if (non_temporal < cached) != is_probe { Stores::NonTemporal } else { Stores::Cached })
    }

    pub(super) fn record(&mut self, stores: Stores, len: usize, time: Duration) {
        let (sample, cost) = (time.as_secs_f64() / len as f64, &mut self.costs[stores as usize]);
        *cost = Some(cost.map_or(sample, |cost| sample.min(cost * MOST_GROWTH)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 64 broadcasts use non-temporal stores, given each way's microseconds.
    fn non_temporal(policy: &mut StorePolicy, micros: [u64; 2]) -> usize {
        let mut broadcast = || {
            let stores = policy.choose(1 << 20).unwrap();
            policy.record(stores, 1 << 20, Duration::from_micros(micros[stores as usize]));
            stores
        };
        (0..64).filter(|_| broadcast() == Stores::NonTemporal).count()
    }

    #[test]
    fn it_follows_the_cores_as_they_move_and_ignores_a_preemption() {
        let (mut policy, near, far) = (StorePolicy::default(), [50, 75], [170, 75]);
        assert_eq!(non_temporal(&mut policy, near), 3);
        policy.record(Stores::Cached, 1 << 20, Duration::from_millis(4));
        assert_eq!(non_temporal(&mut policy, near), 2);
        assert_eq!(non_temporal(&mut policy, far), 60);
        non_temporal(&mut policy, near);
        assert_eq!(non_temporal(&mut policy, near), 2);
        assert_eq!(policy.choose(64 << 10), None);
    }
}
