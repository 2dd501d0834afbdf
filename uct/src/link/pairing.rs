//! Resolves simultaneous dials, so that each peer and pairing key gets one connection.
//!
//! A request that has been sent is never withdrawn, because the peer may have answered it and begun
//! to send. A side that has sent its own request, or whose link is up, answers the peer's with
//! `Crossed`. The side with the lower id then dials again at once, and the other waits, so that it
//! is free to accept.

use std::collections::HashMap;
use std::time::Duration;

use rucx_ucs::net::TaskRef;

use super::Peer;
use super::established::Liveness;

pub(super) type Pair = (Peer, u128);

pub(super) enum PairingState {
    /// The dial can still be dropped in favour of the peer's.
    Dialling(TaskRef),
    /// The request has been sent.
    Requested,
    /// The peer's request was accepted. `dialled` says whether it replaces a local dial.
    Answered {
        dialled: bool,
    },
    Linked(Liveness),
}

#[derive(Default)]
pub(super) struct Pairings {
    pairs: HashMap<Pair, PairingState>,
    /// Ended links are swept out when the map has grown to this size.
    sweep_at: usize,
}

impl Pairings {
    pub(super) fn get(&self, pair: &Pair) -> Option<&PairingState> {
        self.pairs.get(pair).filter(|progress| progress.is_current())
    }

    pub(super) fn replace(&mut self, pair: Pair, progress: PairingState) {
        if self.pairs.len() >= self.sweep_at {
            self.pairs.retain(|_, progress| progress.is_current());
            self.sweep_at = 2 * self.pairs.len() + 16;
        }
        self.pairs.insert(pair, progress);
    }

    pub(super) fn remove(&mut self, pair: &Pair) -> Option<PairingState> {
        self.pairs.remove(pair)
    }

    /// Notes that the peer's request was accepted, and gives the dial that this supersedes.
    pub(super) fn answered(&mut self, pair: Pair) -> Option<TaskRef> {
        let dial = match self.remove(&pair) {
            Some(PairingState::Dialling(dial)) => Some(dial),
            _ => None,
        };
        self.replace(pair, PairingState::Answered { dialled: dial.is_some() });
        dial
    }

    /// Whether a request from the peer must be answered with `Crossed`.
    pub(super) fn is_taken(&self, pair: &Pair) -> bool {
        !matches!(self.get(pair), None | Some(PairingState::Dialling(_)))
    }
}

impl PairingState {
    fn is_current(&self) -> bool {
        !matches!(self, Self::Linked(link) if !link.is_up())
    }
}

/// How long to wait before dialling again, after `earlier` other collisions.
pub(super) fn pause_after_crossing(own: Peer, peer: Peer, earlier: u32) -> Duration {
    let growth = 1 << earlier.min(6);
    Duration::from_millis(if own < peer { growth - 1 } else { 50 * growth })
}
