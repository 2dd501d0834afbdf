//! Randomness that can be replayed: set `TESTKIT_SEED` to the seed that a failure printed.

use std::{env, thread};

use fastrand::Rng;

const SEED: &str = "TESTKIT_SEED";

fn chosen() -> Option<u64> {
    env::var(SEED).ok().map(|seed| seed.parse().expect("TESTKIT_SEED is a number"))
}

/// A generator that gives the same numbers in every run, unless `TESTKIT_SEED` is set.
pub fn rng() -> Rng {
    Rng::with_seed(chosen().unwrap_or(0))
}

/// Runs `trial` with generators of the seeds `0..count`, or of `TESTKIT_SEED` alone.
pub fn for_seeds(count: u64, mut trial: impl FnMut(&mut Rng)) {
    struct Replay(u64);

    impl Drop for Replay {
        fn drop(&mut self) {
            if thread::panicking() {
                eprintln!("to replay this failure, set {SEED}={}", self.0);
            }
        }
    }

    for seed in chosen().map_or(0..count, |seed| seed..seed + 1) {
        let _replay = Replay(seed);
        trial(&mut Rng::with_seed(seed));
    }
}
