//! What a worker knows about one peer, and about each connection to it.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rucx_ucs::{Error, Result, Status};
use smallvec::SmallVec;

use super::arrival::Assembly;
use super::connect::{Dialling, Pairing};
use super::flush::Accesses;
use super::pump::Control;
use super::queue::Queue;
use super::request::{Role, Stage};
use super::standoff::Standoff;
use super::stream::Stream;
use super::unmatched::{Handover, Unmatched};
use super::{Core, EndpointId, LaneId, RequestId, State};
use crate::credit::{Account, Allowance};
use crate::{Address, Counters, EndpointInfo, PathInfo};

/// The most operations that wait on one endpoint for their turn.
const MAX_QUEUED: usize = 1 << 18;

/// The interest that this worker's user has in an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    /// Only the peer has made it.
    Unclaimed,
    Claimed,
    /// It is finishing its work, for the request that closes it.
    Closing,
    /// The peer has been told that nothing more will start here.
    Released,
}

/// The main connection, once it can send, with what the fast paths ask of its transport.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) lane: LaneId,
    pub(super) transport: usize,
    /// Messages under this length go at once, as one message.
    pub(super) whole_below: usize,
}

pub(super) struct Endpoint {
    pub(super) route: Option<Route>,
    pub(super) claim: Claim,
    pub(super) allowance: Allowance,
    pub(super) account: Account,
    pub(super) counters: Counters,
    /// Its live requests.
    pub(super) requests: usize,
    /// Answers and notices, which need no credit and go first.
    pub(super) control: VecDeque<Control>,
    /// Tagged, active and stream messages, in order, each with its serial number.
    pub(super) messages: Queue<(u64, RequestId)>,
    pub(super) last_serial: u64,
    /// Transfers that the other side is ready for.
    pub(super) bulk: Queue<RequestId>,
    pub(super) rma: Accesses,
    pub(super) stream: Stream,
    /// The message that is arriving in fragments.
    pub(super) assembly: Option<Assembly>,
    pub(super) is_scheduled: bool,
    pub(super) peer_has_released: bool,
    /// Why it is ending, or has ended.
    pub(super) error: Option<Error>,
    pub(super) has_ended: bool,
    /// While it is ending: how many more rounds its other connections get to deliver what they have.
    pub(super) grace: Option<u32>,
    pub(super) closer: RequestId,
    pub(super) standoff: Standoff,
    pub(super) unmatched: Unmatched,
    pub(super) handover: Option<Box<Handover>>,
    pub(super) main: Option<LaneId>,
    /// The transport of `main`, which is remembered after the end.
    pub(super) transport: Option<usize>,
    pub(super) lanes: SmallVec<[LaneId; 2]>,
    /// The connections that are up and carry large transfers.
    pub(super) stripes: Vec<LaneId>,
    pub(super) has_tried_stripes: bool,
    pub(super) pairing: Pairing,
    pub(super) peer_worker: u64,
    pub(super) address: Option<Address>,
    pub(super) dialling: Option<Box<Dialling>>,
    pub(super) ruled_out: Vec<(String, Error)>,
    pub(super) sockets: Option<Box<(SocketAddr, SocketAddr)>>,
}

impl Endpoint {
    pub(super) fn new(pairing: Pairing, claim: Claim) -> Self {
        Self {
            route: None,
            claim,
            allowance: Allowance::default(),
            account: Account::default(),
            counters: Counters::default(),
            requests: 0,
            control: VecDeque::new(),
            messages: Queue::default(),
            last_serial: 0,
            bulk: Queue::default(),
            rma: Accesses::default(),
            stream: Stream::default(),
            assembly: None,
            is_scheduled: false,
            peer_has_released: false,
            error: None,
            has_ended: false,
            grace: None,
            closer: RequestId::NONE,
            standoff: Standoff::default(),
            unmatched: Unmatched::Keep,
            handover: None,
            main: None,
            transport: None,
            lanes: SmallVec::new(),
            stripes: Vec::new(),
            has_tried_stripes: false,
            pairing,
            peer_worker: 0,
            address: None,
            dialling: None,
            ruled_out: Vec::new(),
            sockets: None,
        }
    }

    /// The route, if the user may start something on it now.
    #[inline(always)]
    pub(super) fn open_route(&self) -> Option<&Route> {
        self.route.as_ref().filter(|_| matches!(self.claim, Claim::Claimed | Claim::Unclaimed))
    }

    /// The route, if a message of `len` bytes can leave now, eagerly and ahead of nothing.
    #[inline(always)]
    pub(super) fn clear_route(&self, len: usize) -> Option<&Route> {
        let is_clear = self.messages.len() | self.control.len() == 0
            && self.allowance.can_send()
            && self.allowance.allows_eager(len);
        self.open_route().filter(|_| is_clear)
    }

    /// Accounts for a message that costs credit for `cost` bytes and has `len` bytes of data.
    #[inline(always)]
    pub(super) fn count_sent(&mut self, cost: usize, len: usize) {
        self.allowance.spend(cost);
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += len as u64;
    }

    /// Whether the user may post on it.
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        match (&self.error, self.claim) {
            (Some(error), _) => Err(error.clone()),
            (None, Claim::Closing | Claim::Released) => Err(closed()),
            (None, _) => Ok(()),
        }
    }

    /// Whether more messages can come.
    #[inline]
    pub(super) fn check_receiving(&self) -> Result<()> {
        match &self.error {
            Some(error) if self.has_ended => Err(error.clone()),
            _ if self.peer_has_released => Err(peer_closed()),
            _ if matches!(self.claim, Claim::Closing | Claim::Released) => Err(closed()),
            _ => Ok(()),
        }
    }

    /// Whether the end of a request may let something else go on.
    #[inline(always)]
    pub(super) fn waits_for_requests(&self) -> bool {
        self.rma.is_busy()
            || self.requests == 0 && (self.claim == Claim::Closing || self.peer_has_released)
    }

    pub(super) fn clear_queues(&mut self) {
        (self.control, self.messages, self.bulk) = Default::default();
        (self.rma.queue, self.rma.in_flight) = Default::default();
    }

    /// Takes a request out of the queue that its stage puts it in.
    pub(super) fn dequeue(&mut self, id: RequestId, stage: Stage, role: Role) {
        match stage {
            Stage::Posted if role != Role::Recv => self.stream.readers.remove(id),
            Stage::Queued | Stage::Sending => self.messages.remove(id),
            Stage::Pushing | Stage::Fetching => self.bulk.remove(id),
            Stage::Accessing => self.rma.queue.remove(id),
            _ => {}
        }
    }
}

#[cold]
pub(super) fn closed() -> Error {
    Error::new(Status::NotConnected, "the endpoint has been closed")
}

#[cold]
pub(super) fn peer_closed() -> Error {
    Error::new(Status::NotConnected, "the peer has closed its endpoint")
}

/// One connection of the layer below.
pub(super) struct Lane {
    pub(super) id: LaneId,
    pub(super) endpoint: EndpointId,
    pub(super) transport: usize,
    pub(super) is_up: bool,
    pub(super) is_stripe: bool,
    /// The messages that the transport has queued, and of those the ones that it has handed off.
    pub(super) queued: u64,
    pub(super) sent: u64,
    /// The requests that wait for a handoff, each with the count of `sent` that it needs.
    pub(super) unsent: VecDeque<(u64, RequestId)>,
    /// The zcopy messages that the transport has.
    pub(super) zcopies: u32,
    pub(super) bulk_bytes: u64,
    /// The emulated writes that were sent, and of those the ones that the target has confirmed.
    pub(super) written: u64,
    pub(super) confirmed: u64,
    /// As a target: the last operation that was refused, and whether the next flush knows of one.
    pub(super) refused: u64,
    pub(super) has_reported_fault: bool,
}

/// The lanes, by the index of their id.
#[derive(Default)]
pub(super) struct Lanes(Vec<Option<Lane>>);

impl Lanes {
    pub(super) fn insert(
        &mut self,
        id: LaneId,
        endpoint: EndpointId,
        transport: usize,
        is_stripe: bool,
    ) {
        if id.index() >= self.0.len() {
            self.0.resize_with(id.index() + 1, || None);
        }
        self.0[id.index()] = Some(Lane {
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
            refused: 0,
            has_reported_fault: false,
        });
    }

    #[inline(always)]
    pub(super) fn get(&self, id: LaneId) -> Option<&Lane> {
        self.0.get(id.index())?.as_ref().filter(|lane| lane.id == id)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.0.get_mut(id.index())?.as_mut().filter(|lane| lane.id == id)
    }

    pub(super) fn remove(&mut self, id: LaneId) -> Option<Lane> {
        self.0.get_mut(id.index())?.take_if(|lane| lane.id == id)
    }
}

impl State {
    #[inline]
    pub(super) fn endpoint(&self, id: EndpointId) -> Result<&Endpoint> {
        self.endpoints.get(id.0).ok_or_else(closed)
    }

    /// As [`open_endpoint`](Self::open_endpoint), for an operation that may have to queue.
    pub(super) fn endpoint_with_room(&mut self, id: EndpointId) -> Result<&mut Endpoint> {
        let most = if self.is_unbounded { usize::MAX } else { MAX_QUEUED };
        let endpoint = self.open_endpoint(id)?;
        if endpoint.messages.waiting() + endpoint.rma.queue.waiting() >= most {
            let cause =
                format!("{most} operations are waiting on this endpoint; let some complete first");
            return Err(Error::new(Status::NoResource, cause));
        }
        Ok(endpoint)
    }

    /// An endpoint that the user may post on.
    #[inline]
    pub(super) fn open_endpoint(&mut self, id: EndpointId) -> Result<&mut Endpoint> {
        let endpoint = self.endpoints.get_mut(id.0).ok_or_else(closed)?;
        endpoint.check_open().map(|()| endpoint)
    }
}

impl Core {
    /// Whether the connection is up yet, or why it has ended.
    pub fn is_connected(&self, endpoint: EndpointId) -> Result<bool> {
        let endpoint = self.state.endpoint(endpoint)?;
        // An endpoint that is ending still has messages to deliver.
        if endpoint.error.is_some() && !endpoint.has_ended {
            return Ok(true);
        }
        endpoint.check_open().map(|()| endpoint.route.is_some())
    }

    /// The endpoint's transport, why each better one is not in use, and its counters.
    pub fn endpoint_info(&self, endpoint: EndpointId) -> Result<EndpointInfo> {
        let (state, endpoint) = (&self.state, self.state.endpoint(endpoint)?);
        let lanes =
            endpoint.main.iter().chain(&endpoint.stripes).filter_map(|&lane| state.lanes.get(lane));
        let path = |lane: &Lane| PathInfo {
            resource: state.transports[lane.transport].resource.clone(),
            bulk_bytes: lane.bulk_bytes,
        };
        let main = endpoint.transport.map(|transport| &state.transports[transport]);
        Ok(EndpointInfo {
            transport: main.map(|main| main.resource.transport),
            paths: lanes.map(path).collect(),
            ruled_out: endpoint
                .ruled_out
                .iter()
                .chain(state.transports.unavailable())
                .cloned()
                .collect(),
            peer_worker: endpoint.peer_worker,
            sockets: endpoint.sockets.as_deref().copied(),
            rendezvous_threshold: main.map_or(usize::MAX, |main| main.rendezvous_from),
            counters: endpoint.counters,
            latency_ns: main
                .map_or(0.0, |main| main.attributes.latency_ns + main.attributes.overhead_ns),
            bandwidth: main.map_or(0.0, |main| main.attributes.bandwidth),
        })
    }
}
