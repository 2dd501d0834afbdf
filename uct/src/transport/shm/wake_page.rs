//! The page that an interface shares with all its peers: a hint bit for each unpolled ring that has
//! data, and a word that says whether the worker sleeps.
//!
//! Peers never clear the sleep word; each remembers the sleep for which it last rang the doorbell.
//! So a peer that dies or stops halfway through a wake-up cannot keep the others from waking the
//! worker.

use std::sync::atomic::Ordering::Relaxed;

use super::words::Words;

pub(super) const WAKE_PAGE_BYTES: usize = 4096;
pub(super) const HINT_BITS: usize = 64 * 64;

pub(super) type WakePage = crate::memory::MaskedSegment<WAKE_PAGE_BYTES>;

/// Odd while the worker sleeps, and different for each sleep.
pub(super) const SLEEP: usize = 0;
/// A bit for each word of hints that is not zero.
const SUMMARY: usize = 128;
const HINTS: usize = 256;
/// The worker's CPU; see `placement`.
pub(super) const PLACEMENT: usize = 1024;

/// The owner's side.
#[derive(Default)]
pub(super) struct OwnerSide {
    sleep: u64,
}

impl OwnerSide {
    #[inline(always)]
    pub(super) fn has_hints(&self, wake_page: &impl Words) -> bool {
        wake_page.load(SUMMARY, Relaxed) != 0
    }

    /// Clears the hints, and passes each to `hinted`.
    pub(super) fn take_hints(&self, wake_page: &impl Words, mut hinted: impl FnMut(usize)) {
        for word in ones(wake_page.swap(SUMMARY, 0)) {
            ones(wake_page.swap(HINTS + 8 * word, 0)).for_each(|bit| hinted(64 * word + bit));
        }
    }

    /// Marks the worker as asleep, so that peers ring its doorbell. What they stored before seeing
    /// the mark is visible after this.
    pub(super) fn fall_asleep(&mut self, wake_page: &impl Words) {
        self.sleep = (self.sleep + 1) | 1;
        wake_page.store(SLEEP, self.sleep, Relaxed);
        wake_page.fence();
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.sleep % 2 == 1
    }

    pub(super) fn wake_up(&mut self, wake_page: &impl Words) {
        if self.is_asleep() {
            self.sleep += 1;
            wake_page.store(SLEEP, self.sleep, Relaxed);
        }
    }
}

/// A peer's side.
#[derive(Default)]
pub(super) struct PeerSide {
    rung_for: u64,
}

impl PeerSide {
    pub(super) fn hint(&self, wake_page: &impl Words, bit: u64) {
        let bit = bit as usize % HINT_BITS;
        wake_page.set_bits(HINTS + 8 * (bit / 64), 1 << (bit % 64));
        wake_page.set_bits(SUMMARY, 1 << (bit / 64));
    }

    /// Whether the owner's doorbell must be rung for it to see this thread's stores.
    #[inline]
    pub(super) fn must_ring(&mut self, wake_page: &impl Words) -> bool {
        wake_page.fence();
        let sleep = wake_page.load(SLEEP, Relaxed);
        sleep % 2 == 1 && std::mem::replace(&mut self.rung_for, sleep) != sleep
    }
}

fn ones(word: u64) -> impl Iterator<Item = usize> {
    let nonzero = |word: u64| (word != 0).then_some(word);
    std::iter::successors(nonzero(word), move |word| nonzero(word & (word - 1)))
        .map(|word| word.trailing_zeros() as usize)
}
