//! Lanes: the uct endpoints of a ucp endpoint.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rucx_uct::EndpointId as LaneId;

use crate::ids::{EndpointId, RequestId};
use crate::rma::passive::{AtomicResponder, Unconfirmed};

/// Shorter transfers stay on the main connection.
pub(crate) const STRIPE_FROM: usize = 1 << 20;

/// One uct endpoint.
pub(crate) struct Lane {
    pub(crate) id: LaneId,
    pub(crate) endpoint: EndpointId,
    pub(crate) transport: usize,
    pub(crate) is_up: bool,
    pub(crate) is_stripe: bool,
    /// The messages that the transport has queued, and of those the ones that it has handed off.
    pub(crate) queued: u64,
    pub(crate) sent: u64,
    /// The requests that wait for a handoff, each with the count of `sent` that it needs.
    pub(crate) unsent: VecDeque<(u64, RequestId)>,
    /// The zcopy messages that the transport has.
    pub(crate) zcopies: u32,
    pub(crate) bulk_bytes: u64,
    /// The emulated writes that were sent, and of those the ones that the target has confirmed.
    pub(crate) written: u64,
    pub(crate) confirmed: u64,
    /// The same for native writes on a stripe. The endpoint counts those on its main connection.
    pub(crate) striped_writes: u64,
    pub(crate) striped_confirmed: u64,
    /// The emulated atomics that may have to be repeated out of band.
    pub(crate) unconfirmed: Option<Box<Unconfirmed>>,
    /// As a target: the last operation that was refused, and whether the next flush knows of one.
    pub(crate) refused: u64,
    pub(crate) has_reported_fault: bool,
    /// As a target: the batcher's tickets for its puts that no `SYNC` has seen end.
    pub(crate) device_writes: Range<u64>,
    /// As a target: what it shares with the async thread, from the first atomic on.
    pub(crate) responder: Option<Arc<AtomicResponder>>,
}

/// The lanes, by the index of their id.
#[derive(Default)]
pub(crate) struct Lanes {
    lanes: Vec<Option<Lane>>,
    /// Each lane's endpoint, which is all that a small message needs of it. A traced lane has `NONE`.
    untraced: Vec<EndpointId>,
}

impl Lanes {
    pub(crate) fn insert(
        &mut self,
        id: LaneId,
        endpoint: EndpointId,
        transport: usize,
        is_stripe: bool,
    ) {
        if id.index() >= self.lanes.len() {
            self.lanes.resize_with(id.index() + 1, || None);
            self.untraced.resize(id.index() + 1, EndpointId::NONE);
        }
        self.untraced[id.index()] = if crate::trace::is_on() { EndpointId::NONE } else { endpoint };
        self.lanes[id.index()] = Some(Lane {
            id,
            endpoint,
            transport,
            is_up: false,
            is_stripe,
            queued: 0,
            sent: 0,
            unsent: VecDeque::new(),
            zcopies: 0,
            bulk_bytes: 0,
            written: 0,
            confirmed: 0,
            striped_writes: 0,
            striped_confirmed: 0,
            unconfirmed: None,
            refused: 0,
            has_reported_fault: false,
            device_writes: 0..0,
            responder: None,
        });
    }

    /// The endpoint of a lane that is open in uct, or `NONE` if it is traced.
    #[inline(always)]
    pub(crate) fn untraced_endpoint(&self, id: LaneId) -> EndpointId {
        debug_assert!(
            self.lanes.get(id.index()).and_then(Option::as_ref).is_none_or(|it| it.id == id)
        );
        self.untraced.get(id.index()).copied().unwrap_or(EndpointId::NONE)
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: LaneId) -> Option<&Lane> {
        self.lanes.get(id.index())?.as_ref().filter(|lane| lane.id == id)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.lanes.get_mut(id.index())?.as_mut().filter(|lane| lane.id == id)
    }

    pub(crate) fn remove(&mut self, id: LaneId) {
        if self.get(id).is_some() {
            (self.lanes[id.index()], self.untraced[id.index()]) = (None, EndpointId::NONE);
        }
    }
}
