//! Pairing the endpoints at the two ends of a connection.
//!
//! The n-th endpoint that A makes to B and the n-th that B makes to A are a pair, and share one
//! connection. Whichever side is second finds its endpoint there already, unclaimed, with whatever
//! has arrived on it.

use std::collections::BTreeSet;

use rucx_ucs::Result;
use rucx_ucs::wire::Reader;
use rustc_hash::FxHashMap;

use crate::ids::EndpointId;

const GREETING: u8 = b'P';
const PROTOCOL_VERSION: u8 = 2;
/// A peer that has no endpoint may be alive and come back, so its count is kept until this many new
/// peers have come. If it returns later, only which endpoints make a pair can differ.
const REMEMBERED_PEERS: u32 = 4096;

/// The series that an endpoint is numbered in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Series {
    /// Those to the worker with this id.
    Worker(u64),
    /// Those of a worker to itself that pair up with each other: 0 with 1, 2 with 3.
    SelfPairs,
    /// Those that a listener introduced, under a random number and its twin.
    Socket,
}

/// The series and ordinal by which an endpoint is matched with the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Pairing {
    pub(crate) series: Series,
    pub(crate) ordinal: u64,
}

impl Pairing {
    /// The private data of a connection, which names the endpoint that it is for at the other end.
    pub(super) fn greeting(self, is_stripe: bool) -> Vec<u8> {
        let (series, ordinal) = match self.series {
            Series::Worker(_) => (0, self.peer_ordinal()),
            Series::SelfPairs => (1, self.peer_ordinal()),
            Series::Socket => (2, self.peer_ordinal()),
        };
        [&[GREETING, PROTOCOL_VERSION, series, is_stripe.into()][..], &ordinal.to_le_bytes()]
            .concat()
    }

    pub(super) fn from_greeting(peer_worker: u64, greeting: &[u8]) -> Result<(Self, bool)> {
        let mut reader = Reader::new(greeting, "peer's greeting");
        reader.expect_format(GREETING, PROTOCOL_VERSION)?;
        let all = [Series::Worker(peer_worker), Series::SelfPairs, Series::Socket];
        let series = *all
            .get(usize::from(reader.u8()?))
            .ok_or_else(|| reader.malformed("names no endpoint"))?;
        let is_stripe = reader.u8()? != 0;
        Ok((Self { series, ordinal: reader.u64()? }, is_stripe))
    }

    /// The ordinal of the endpoint at the other end.
    pub(crate) fn peer_ordinal(self) -> u64 {
        self.ordinal ^ u64::from(!matches!(self.series, Series::Worker(_)))
    }

    /// Whether a listener introduced the two sides.
    #[inline(always)]
    pub(crate) fn is_dialled(self) -> bool {
        self.series == Series::Socket
    }

    /// Whether this is the listener's side of a client-server connection.
    pub(super) fn is_accepted(self) -> bool {
        self.series == Series::Socket && self.ordinal % 2 == 1
    }

    /// The key under which the two sides' dials become one connection.
    pub(super) fn key(self, is_same_worker: bool) -> u128 {
        let (series, ordinal) = match self.series {
            Series::Worker(_) => (0, self.ordinal),
            Series::SelfPairs => (1, self.ordinal),
            Series::Socket => (2, if is_same_worker { self.ordinal } else { self.ordinal & !1 }),
        };
        series << 64 | u128::from(ordinal)
    }
}

#[derive(Default)]
pub(crate) struct Pairings {
    pub(super) endpoints: FxHashMap<Pairing, EndpointId>,
    counts: FxHashMap<Series, Count>,
    unclaimed: BTreeSet<Pairing>,
    /// How many series there have been, which is the clock by which idle counts age. It wraps.
    series_seen: u32,
}

#[derive(Default)]
struct Count {
    next: u64,
    /// `series_seen` when it was last used.
    used_at: u32,
    /// Whether an endpoint was closed before it had a connection on which to tell the peer.
    has_idle_close: bool,
}

impl Pairings {
    fn count(&mut self, series: Series) -> &mut Count {
        if !self.counts.contains_key(&series) {
            self.series_seen = self.series_seen.wrapping_add(1);
            if self.series_seen.is_multiple_of(REMEMBERED_PEERS) {
                self.forget_idle_peers();
            }
        }
        let count = self.counts.entry(series).or_default();
        count.used_at = self.series_seen;
        count
    }

    fn forget_idle_peers(&mut self) {
        for pairing in self.endpoints.keys() {
            self.counts.entry(pairing.series).and_modify(|count| count.used_at = self.series_seen);
        }
        self.counts
            .retain(|_, count| self.series_seen.wrapping_sub(count.used_at) < REMEMBERED_PEERS);
    }

    /// Notes an endpoint that only the peer has made, for the user's next one to take over.
    pub(super) fn add_unclaimed(&mut self, pairing: Pairing) {
        self.count(pairing.series);
        self.unclaimed.insert(pairing);
    }

    /// Notes the close of an endpoint that the peer has not heard of, and may yet dial.
    pub(crate) fn note_idle_close(&mut self, pairing: Pairing) {
        self.count(pairing.series).has_idle_close = true;
    }

    /// For a pairing with no endpoint: whether the user has made one for it, and closed it unused.
    pub(super) fn was_closed_idle(&self, pairing: Pairing) -> bool {
        let count = self.counts.get(&pairing.series);
        count.is_some_and(|count| count.has_idle_close && pairing.ordinal < count.next)
    }

    /// The pairing of the next endpoint that the user makes in a series.
    pub(super) fn next(&mut self, series: Series) -> Pairing {
        let oldest = self.unclaimed.range(Pairing { series, ordinal: 0 }..).next();
        let oldest = oldest.filter(|it| it.series == series).map_or(u64::MAX, |it| it.ordinal);
        let count = self.count(series);
        let ordinal = oldest.min(count.next);
        count.next = count.next.max(ordinal.saturating_add(1));
        self.unclaimed.remove(&Pairing { series, ordinal });
        Pairing { series, ordinal }
    }

    /// Undoes `next` for an endpoint that its peer never saw, so that both sides' ordinals stay in step.
    pub(super) fn take_back(&mut self, pairing: Pairing) {
        if let Some(count) =
            self.counts.get_mut(&pairing.series).filter(|count| count.next - 1 == pairing.ordinal)
        {
            count.next = pairing.ordinal;
        }
    }

    /// Forgets an endpoint. One that was never claimed uses up its number all the same.
    pub(crate) fn remove(&mut self, pairing: Pairing, id: EndpointId) {
        if self.endpoints.get(&pairing) != Some(&id) {
            return;
        }
        self.endpoints.remove(&pairing);
        let was_unclaimed = self.unclaimed.remove(&pairing);
        let Some(count) = self.counts.get_mut(&pairing.series) else { return };
        count.used_at = self.series_seen;
        if was_unclaimed {
            count.next = count.next.max(pairing.ordinal.saturating_add(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_peers_that_have_long_had_no_endpoint_are_forgotten() {
        let (mut pairings, [connected, regular]) =
            (Pairings::default(), [0, 1].map(Series::Worker));
        let pairing = pairings.next(connected);
        pairings.endpoints.insert(pairing, EndpointId::NONE);
        for visit in 0..25 {
            assert_eq!(pairings.next(regular).ordinal, visit);
            for stranger in 0..u64::from(REMEMBERED_PEERS) - 1 {
                pairings.next(Series::Worker((visit + 1) << 32 | stranger));
            }
            assert!(pairings.counts.len() <= 2 * REMEMBERED_PEERS as usize + 2);
        }
        assert_eq!(pairings.next(connected).ordinal, 1);
    }
}
