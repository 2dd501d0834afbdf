//! How a sender writes long payloads into the bulk ring.
//!
//! Ordinary stores are faster between cores that share a cache. Between others, reclaiming each
//! line from the receiver's cache costs more than non-temporal stores to memory. Threads migrate,
//! so the sender keeps timing both.

use std::time::{Duration, Instant};

use rucx_ucs::Result;

use crate::{Span, SpanMut};

/// Shorter payloads always take ordinary stores.
pub(super) const CHOOSE_FROM: usize = 16 << 10;
/// Of this many payloads, one is timed with each kind of store.
const PERIOD: u32 = 64;

pub(super) struct StoreChoice {
    payloads: u32,
    /// The last two timings of ordinary and of streaming stores, in picoseconds a byte.
    costs: [[u32; 2]; 2],
}

impl Default for StoreChoice {
    fn default() -> Self {
        // Starts mid-period, so that the first timings come after the first lap's page faults.
        Self { payloads: PERIOD / 2, costs: [[u32::MAX; 2]; 2] }
    }
}

impl StoreChoice {
    /// Copies `pieces` one after the other into `room`, which is as long as they are.
    pub(super) fn copy(&mut self, mut room: SpanMut<'_>, pieces: &[Span<'_>]) -> Result<()> {
        self.payloads = (self.payloads + 1) % PERIOD;
        let start = (self.payloads < 2).then(Instant::now);
        let streams = if start.is_some() { self.payloads == 1 } else { self.prefers_streaming() };
        if streams {
            let mut offset = 0;
            for piece in pieces {
                room.reborrow().slice(offset, piece.len())?.stream_from(*piece)?;
                offset += piece.len();
            }
        } else {
            room.gather(pieces)?;
        }
        if let Some(start) = start {
            self.record(streams, start.elapsed(), room.len());
        }
        Ok(())
    }

    fn record(&mut self, streamed: bool, time: Duration, len: usize) {
        let costs = &mut self.costs[usize::from(streamed)];
        *costs =
            [costs[1], u32::try_from(time.as_nanos() * 1000 / len as u128).unwrap_or(u32::MAX)];
    }

    /// Non-temporal stores must be much faster, since the receiver then reads from memory, which
    /// takes about 2.5 times as long as writing there. The better of two timings counts, so that
    /// one interruption changes nothing.
    pub(super) fn prefers_streaming(&self) -> bool {
        let [ordinary, streaming] = self.costs.map(|[older, newer]| u64::from(older.min(newer)));
        2 * ordinary > 5 * streaming
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_choice_follows_the_timings_and_ignores_one_outlier() {
        let mut choice = StoreChoice::default();
        let choices = [(3, 4), (90, 4), (3, 4), (16, 4), (16, 4), (16, 90), (8, 4)].map(
            |(ordinary, streaming)| {
                choice.record(false, Duration::from_micros(ordinary), 64 << 10);
                choice.record(true, Duration::from_micros(streaming), 64 << 10);
                choice.prefers_streaming()
            },
        );
        assert_eq!(choices, [false, false, false, false, true, true, false]);
    }

    #[test]
    fn every_way_copies_all_the_pieces() {
        let (mut choice, bytes) =
            (StoreChoice::default(), rucx_testkit::pattern::bytes(1, CHOOSE_FROM + 25));
        for _ in 0..PERIOD {
            let mut room = vec![0; bytes.len()];
            choice
                .copy((&mut room).into(), &[(&bytes[..25]).into(), (&bytes[25..]).into()])
                .unwrap();
            assert!(room == bytes);
        }
    }
}
