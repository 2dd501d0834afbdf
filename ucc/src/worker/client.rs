//! A worker's record of one communicator: the peers that it has used, and their state.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rucx_ucp::raw::MessageId;
use rucx_ucp::{EndpointId, Selector};
use rucx_ucs::bootstrap::MAX_RANKS;
use rucx_ucs::{Error, Status};

use super::{CommunicatorId, Kind, Route, TaggedEvent};
use crate::error::lost;

/// More than any rank sends in a round. Beyond it the oldest go, which are of rounds that are over.
const SHRINK_MESSAGES_PER_RANK: usize = 8;

/// The tags of the messages from one rank to one client. The low byte is the communicator's to use.
///
/// Receives name the sender by its rank and not by its endpoint. Once a connection has been lost and
/// dialled again, two workers may each send on a different one.
#[derive(Clone, Copy)]
pub(crate) struct Tag(pub(crate) u64);

impl Tag {
    #[inline]
    pub(crate) fn new(receiver: CommunicatorId, sender: usize) -> Self {
        const { assert!(MAX_RANKS <= 1 << 16) };
        Self(receiver.0 << 24 | (sender as u64) << 8)
    }

    pub(super) fn any_from(receiver: CommunicatorId, sender: usize) -> Selector {
        Selector::masked(Self::new(receiver, sender).0, !0xff)
    }

    pub(super) fn any_to(receiver: CommunicatorId) -> Selector {
        Selector::masked(Self::new(receiver, 0).0, !0xff_ffff)
    }
}

/// What the other ranks of a communicator have reported.
#[derive(Clone, Default)]
pub(crate) struct PeerReports {
    /// The first rank that has failed, and its notice.
    pub(crate) notice: Option<(usize, Arc<[u8]>)>,
    /// The first connection that was lost.
    pub(crate) loss: Option<Error>,
    /// The ranks that have dropped their communicators.
    pub(crate) left: BTreeSet<usize>,
    /// By kind of credit and by rank: the bytes of this rank's messages that it has received.
    pub(crate) credits: BTreeMap<(Kind, usize), u64>,
    /// The worker's generation when this was last changed, or copied.
    pub(super) generation: u64,
}

#[derive(Default)]
pub(super) struct ClientState {
    /// Zero until the ranks are known.
    pub(super) size: usize,
    /// By rank: those that this one has used, or that have used it.
    pub(super) peers: BTreeMap<usize, Peer>,
    pub(super) reports: PeerReports,
    /// The events that the communicator has not fetched yet, oldest first.
    pub(super) events: Vec<TaggedEvent>,
    /// The user's tagged messages that ucp holds, by sender and serial.
    pub(super) unreceived: BTreeMap<(usize, u64), MessageId>,
    /// The serial of the last of those.
    pub(super) arrivals: u64,
    /// Why the communicator has failed, if it has.
    pub(super) notice: Option<Arc<[u8]>>,
    /// The record then stays until every peer is done, so that their last messages are discarded.
    pub(super) has_left: bool,
    pub(super) shrink_messages: VecDeque<Vec<u8>>,
    /// The connections of shrinks that are waiting for this client.
    pub(super) shrink_callers: BTreeSet<EndpointId>,
}

pub(super) struct Peer {
    /// From this client to the peer.
    pub(super) route: Route,
    /// The connection that this side sends on, and the one that the peer does. They are normally one.
    pub(super) outbound: Option<EndpointId>,
    pub(super) inbound: Option<EndpointId>,
    /// Why `outbound` has ended.
    pub(super) error: Option<Error>,
    /// No more tagged messages will come from it.
    pub(super) is_done: bool,
}

impl Peer {
    /// A connection for control messages.
    pub(super) fn endpoint(&self) -> Option<EndpointId> {
        self.outbound.filter(|_| self.error.is_none()).or(self.inbound)
    }
}

impl ClientState {
    /// The peer that `route` leads to.
    pub(super) fn peer(&mut self, route: Route) -> &mut Peer {
        let new = Peer { route, outbound: None, inbound: None, error: None, is_done: false };
        self.peers.entry(route.to.1).or_insert(new)
    }

    /// Notes the end of a connection, and says whether the reports have changed.
    pub(super) fn handle_disconnect(&mut self, endpoint: EndpointId, error: &Error) -> bool {
        if self.shrink_callers.remove(&endpoint) && self.size > 0 {
            // A rank that never shrinks would otherwise keep all that others sent about theirs.
            let kept = SHRINK_MESSAGES_PER_RANK * self.size;
            self.shrink_messages.drain(..self.shrink_messages.len().saturating_sub(kept));
        }
        let mut has_changed = false;
        for (&rank, peer) in &mut self.peers {
            if peer.outbound == Some(endpoint) {
                peer.error = Some(error.clone());
            } else if peer.inbound != Some(endpoint) {
                continue;
            }
            peer.inbound.take_if(|inbound| *inbound == endpoint);
            let is_clean = error.status() == Status::NotConnected;
            // The peer's last messages may still be coming on its own connection.
            if peer.is_done || is_clean && peer.inbound.is_some() {
                continue;
            }
            (peer.is_done, has_changed) = (true, true);
            if is_clean {
                self.reports.left.insert(rank);
            } else {
                self.reports.loss.get_or_insert_with(|| lost(rank, error.clone()));
            }
        }
        has_changed
    }

    /// Whether the communicator has failed or left, and so receives nothing more.
    pub(super) fn has_ended(&self) -> bool {
        self.has_left || self.notice.is_some()
    }

    /// Whether the client has left and every peer is done, so that the record can go.
    pub(super) fn is_finished(&self) -> bool {
        self.has_left && self.peers.values().all(|peer| peer.is_done)
    }
}
