//! The sizes of payloads, and the check that nothing touches a buffer after its operation has
//! completed.

use std::collections::VecDeque;
use std::time::Duration;

use rucx_testkit::{Rng, pattern};

/// Enough for every protocol, and for a stream of two chunks over tcp.
pub(super) const MAX_LEN: usize = 1280 << 10;
/// The pattern of a buffer that nothing may touch.
pub(super) const POISON: u64 = u64::MAX;
const QUARANTINED: usize = 16;

/// The length of the payload with this seed. Most are small.
pub(super) fn len(seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let most = match rng.u8(..100) {
        0..55 => 200,
        55..80 => 16 << 10,
        80..96 => 300 << 10,
        _ => MAX_LEN,
    };
    rng.usize(..=most)
}

pub(super) fn bytes(seed: u64) -> Vec<u8> {
    pattern::bytes(seed, len(seed))
}

/// Panics unless `bytes` are the whole payload with this seed.
#[track_caller]
pub(super) fn check(bytes: &[u8], seed: u64) {
    assert_eq!(bytes.len(), len(seed), "a payload has the wrong length");
    pattern::check(bytes, seed);
}

/// A pause between rounds, which keeps the soak's use of the processor modest.
pub(super) fn pause(rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(..100))
}

/// A deadline that passes before a large operation is over, or in the middle of it.
pub(super) fn short_deadline(rng: &mut Rng) -> Duration {
    Duration::from_micros(rng.u64(..400))
}

/// Holds buffers after their operations have completed, and overwrites them. A late read then
/// delivers wrong bytes, and a late write shows when the buffer is let go.
#[derive(Default)]
pub(super) struct Quarantine(VecDeque<Vec<u8>>);

impl Quarantine {
    pub(super) fn keep(&mut self, mut buffer: Vec<u8>) {
        pattern::fill(&mut buffer, POISON);
        self.0.push_back(buffer);
        self.release(QUARANTINED);
    }

    fn release(&mut self, keep: usize) {
        let surplus = self.0.len().saturating_sub(keep);
        self.0.drain(..surplus).for_each(|buffer| pattern::check(&buffer, POISON));
    }
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        self.release(0);
    }
}
