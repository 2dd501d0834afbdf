//! Finding out whether a peer runs on this thread's CPU, which decides whether waiting should yield.
//!
//! Each worker publishes its CPU on its wake page, and reads one peer's in each sweep. It also publishes
//! whether it shares that CPU, so that all of an oversubscribed job learns of it.

use std::sync::atomic::Ordering::Relaxed;

use super::wake_page::PLACEMENT;
use super::words::Words;

const SHARES_CPU: u64 = 1;

#[derive(Default)]
pub(super) struct Placement {
    published: u64,
    /// What the peers showed in this pass over them, and in the one before.
    passes: [Seen; 2],
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Seen {
    #[default]
    Apart,
    PeerShares,
    SameCpu,
}

impl Placement {
    pub(super) fn begin_pass(&mut self) {
        self.passes = [Seen::Apart, self.passes[0]];
    }

    /// Reads one peer's CPU, and returns whether any peer has recently shared a CPU with this
    /// worker or another.
    pub(super) fn review<W: Words>(&mut self, cpu: usize, own: &W, peer: Option<&W>) -> bool {
        let place = (cpu as u64 + 1) << 1;
        let seen = match peer.map_or(0, |peer| peer.load(PLACEMENT, Relaxed)) {
            word if word & !SHARES_CPU == place => Seen::SameCpu,
            word if word & SHARES_CPU != 0 => Seen::PeerShares,
            _ => Seen::Apart,
        };
        self.passes[0] = self.passes[0].max(seen);
        let seen = self.passes[0].max(self.passes[1]);
        let word = place | u64::from(seen == Seen::SameCpu);
        if std::mem::replace(&mut self.published, word) != word {
            own.store(PLACEMENT, word, Relaxed);
        }
        seen != Seen::Apart
    }
}

#[cfg(test)]
mod tests {
    use super::super::wake_page::{WAKE_PAGE_BYTES, WakePage};
    use super::*;
    use crate::memory::Segment;

    #[test]
    fn sharing_is_seen_one_peer_away_and_forgotten_after_a_move() {
        let wake_pages =
            [(); 3].map(|()| WakePage::new(Segment::create(c"test", WAKE_PAGE_BYTES).unwrap().0));
        let mut workers = [(); 3].map(|()| Placement::default());
        // Each has the next as its only peer, and the last has the one before.
        let mut forget_request = |cpus: [usize; 3]| {
            let mut pass = || {
                [(0, 1), (1, 2), (2, 1)].map(|(own, peer)| {
                    workers[own].begin_pass();
                    workers[own].review(cpus[own], &wake_pages[own], Some(&wake_pages[peer]))
                })
            };
            (0..8).map(|_| pass()).last().unwrap()
        };
        assert_eq!(forget_request([0, 1, 2]), [false; 3]);
        assert_eq!(forget_request([0, 1, 1]), [true; 3]);
        assert_eq!(forget_request([0, 1, 2]), [false; 3]);
    }
}
