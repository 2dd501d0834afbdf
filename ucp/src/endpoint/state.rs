//! The state of an endpoint.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use rucx_ucs::{Error, Result, Status, Timer};
use rucx_uct::EndpointId as LaneId;
use smallvec::SmallVec;

use super::close_state::{DeadlockDetector, FetchRequest, Unmatched};
use super::control::Control;
use super::route::Route;
use crate::address::Address;
use crate::collections::lazy_box::LazyBox;
use crate::collections::queue::Queue;
use crate::credit::balance::{RxCredits, TxCredits};
use crate::eager::assembly::Assembly;
use crate::ids::RequestId;
use crate::info::Counters;
use crate::ipc::state::Ipc;
use crate::request::record::{Role, Stage};
use crate::rma::state::Accesses;
use crate::stream::state::Stream;
use crate::wireup::pairing::Pairing;
use crate::worker::transports::Candidate;

/// Whether this worker's user holds the endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Claim {
    /// Only the peer has made it.
    Unclaimed,
    Claimed,
    /// It is finishing its work, for the request that closes it.
    Closing,
    /// The peer has been told that nothing more will start here.
    Released,
}

/// MPI makes one for every rank, so what few endpoints need is boxed.
pub(crate) struct Endpoint {
    pub(crate) route: Option<Route>,
    pub(crate) claim: Claim,
    pub(crate) tx_credits: TxCredits,
    pub(crate) rx_credits: RxCredits,
    pub(crate) counters: Counters,
    /// Its live requests.
    pub(crate) requests: usize,
    /// Control messages, which need no credit and go first.
    pub(crate) control: LazyBox<VecDeque<Control>>,
    /// Tagged, active and stream messages, in order, each with its serial number.
    pub(crate) messages: Queue<(u64, RequestId)>,
    pub(crate) last_serial: u64,
    /// Rendezvous transfers that have matched, and replies to gets.
    pub(crate) bulk: LazyBox<Queue<RequestId>>,
    pub(crate) rma: Accesses,
    pub(crate) ipc: Option<Box<Ipc>>,
    pub(crate) stream: LazyBox<Stream>,
    /// The message that is arriving in fragments.
    pub(crate) assembly: Option<Assembly>,
    pub(crate) is_scheduled: bool,
    /// Whether its messages get trace events; see `trace`.
    pub(crate) is_traced: bool,
    pub(crate) peer_has_released: bool,
    /// Why it is ending, or has ended.
    pub(crate) error: Option<Error>,
    pub(crate) has_ended: bool,
    /// While it is ending: how many more rounds its other connections get to deliver what they have.
    pub(crate) grace: Option<u32>,
    pub(crate) closer: RequestId,
    pub(crate) deadlock: DeadlockDetector,
    pub(crate) unmatched: Unmatched,
    pub(crate) fetch_request: Option<Box<FetchRequest>>,
    pub(crate) main: Option<LaneId>,
    /// The transport of `main`, which is remembered after the end.
    pub(crate) transport: Option<usize>,
    pub(crate) lanes: SmallVec<[LaneId; 2]>,
    /// The connections that are up and carry large transfers.
    pub(crate) stripes: LazyBox<Vec<LaneId>>,
    pub(crate) has_tried_stripes: bool,
    /// See [`ConnectOptions::outlast_outages`](crate::ConnectOptions::outlast_outages).
    pub(crate) outlasts_outages: bool,
    pub(crate) pairing: Pairing,
    pub(crate) peer_worker: u64,
    /// The peer's address as bytes, which take less room than the parsed one.
    pub(crate) address: Option<Box<[u8]>>,
    /// It is [lazy](crate::raw::Core::connect_lazily), and neither side has used it yet.
    pub(crate) is_idle: bool,
    pub(crate) dialling: Option<Box<Dialling>>,
    pub(crate) ruled_out: LazyBox<Vec<(String, Error)>>,
    pub(crate) sockets: Option<Box<(SocketAddr, SocketAddr)>>,
}

impl Endpoint {
    pub(crate) fn new(pairing: Pairing, claim: Claim) -> Self {
        Self {
            route: None,
            claim,
            tx_credits: TxCredits::default(),
            rx_credits: RxCredits::default(),
            counters: Counters::default(),
            requests: 0,
            control: LazyBox::default(),
            messages: Queue::default(),
            last_serial: 0,
            bulk: LazyBox::default(),
            rma: Accesses::default(),
            ipc: None,
            stream: LazyBox::default(),
            assembly: None,
            is_scheduled: false,
            is_traced: crate::trace::is_on(),
            peer_has_released: false,
            error: None,
            has_ended: false,
            grace: None,
            closer: RequestId::NONE,
            deadlock: DeadlockDetector::default(),
            unmatched: Unmatched::Keep,
            fetch_request: None,
            main: None,
            transport: None,
            lanes: SmallVec::new(),
            stripes: LazyBox::default(),
            has_tried_stripes: false,
            outlasts_outages: false,
            pairing,
            peer_worker: 0,
            address: None,
            is_idle: false,
            dialling: None,
            ruled_out: LazyBox::default(),
            sockets: None,
        }
    }

    /// Where the peer is, if the user has said so and the endpoint has not ended.
    pub(crate) fn peer_address(&self) -> Option<Address> {
        Address::from_body(self.address.as_deref()?).ok()
    }

    /// The route, if the user may start something on it now.
    #[inline(always)]
    pub(crate) fn open_route(&self) -> Option<&Route> {
        self.route.as_ref().filter(|_| matches!(self.claim, Claim::Claimed | Claim::Unclaimed))
    }

    /// What [`Route::inline_below`] is at most.
    #[inline(always)]
    pub(crate) fn inline_limit(&self) -> usize {
        let is_clear = self.messages.is_empty() && self.control.is_empty();
        let route = self.open_route().filter(|_| is_clear);
        route.map_or(0, |route| route.whole_below.min(self.tx_credits.eager_below()))
    }

    /// Brings [`Route::inline_below`] up to date, after a change of the queues, the credit or the claim.
    #[inline(always)]
    pub(crate) fn review_route(&mut self) {
        let limit = if self.is_traced { 0 } else { self.inline_limit() };
        self.route.iter_mut().for_each(|route| route.inline_below = limit);
    }

    /// Accounts for a message that costs credit for `cost` bytes and has `len` bytes of data.
    #[inline(always)]
    pub(crate) fn count_sent(&mut self, cost: usize, len: usize) {
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += len as u64;
        self.tx_credits.spend(cost);
        if !self.tx_credits.can_send() {
            self.route.iter_mut().for_each(|route| route.inline_below = 0);
        }
    }

    /// Accounts for the arrival of a message that costs credit for `cost` bytes and has `len` bytes
    /// of data. Says whether the charge must be reviewed.
    #[inline(always)]
    #[must_use]
    pub(crate) fn charge(&mut self, cost: usize, len: usize) -> bool {
        self.counters.messages_received += 1;
        self.counters.bytes_received = self.counters.bytes_received.wrapping_add(len as u64);
        self.rx_credits.charge(cost) || self.assembly.is_some()
    }

    /// Puts a request at the end of the queue of messages.
    pub(crate) fn enqueue_message(&mut self, id: RequestId) {
        self.last_serial += 1;
        self.messages.push_back((self.last_serial, id));
        self.review_route();
    }

    /// Changes the claim.
    pub(crate) fn set_claim(&mut self, claim: Claim) {
        self.claim = claim;
        self.review_route();
    }

    /// Whether the user may post on it.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        match (&self.error, self.claim) {
            (Some(error), _) => Err(error.clone()),
            (None, Claim::Closing | Claim::Released) => Err(closed()),
            (None, _) => Ok(()),
        }
    }

    /// Whether more messages can come.
    #[inline]
    pub(crate) fn check_receiving(&self) -> Result<()> {
        match &self.error {
            Some(error) if self.has_ended => Err(error.clone()),
            _ if self.peer_has_released => Err(peer_closed()),
            _ if matches!(self.claim, Claim::Closing | Claim::Released) => Err(closed()),
            _ => Ok(()),
        }
    }

    pub(crate) fn clear_queues(&mut self) {
        (self.control, self.messages, self.bulk) = Default::default();
        (self.rma.queue, self.rma.in_flight) = Default::default();
    }

    /// Takes a request out of the queue that its stage puts it in.
    pub(crate) fn dequeue(&mut self, id: RequestId, stage: Stage, role: Role) {
        match stage {
            Stage::Posted if role != Role::Recv => self.stream.readers.remove(id),
            Stage::Queued | Stage::Sending => self.messages.remove(id),
            Stage::Pushing | Stage::Fetching => self.bulk.remove(id),
            Stage::Accessing => self.rma.queue.remove(id),
            _ => {}
        }
    }
}

/// The transports that are left to try.
pub(crate) struct Dialling {
    pub(crate) candidates: VecDeque<Candidate>,
    pub(crate) timeout: Option<Duration>,
    /// The best transport that was tried, and why it failed.
    pub(crate) first_failure: Option<(usize, Error)>,
    pub(crate) last_failure: Option<Status>,
    /// Whether this is a client-server connection to another host, which may be able to dial this
    /// one even if the reverse fails.
    pub(crate) is_introduced_across_hosts: bool,
    /// Set once no transport is left, to end the wait for the peer's own dial.
    pub(crate) expiry: Option<Timer>,
}

impl Dialling {
    pub(crate) fn note_failure(&mut self, transport: usize, error: &Error) {
        self.first_failure.get_or_insert_with(|| (transport, error.clone()));
        self.last_failure = Some(error.status());
    }
}

#[cold]
pub(crate) fn closed() -> Error {
    Error::new(Status::NotConnected, "the endpoint has been closed")
}

#[cold]
pub(crate) fn peer_closed() -> Error {
    Error::new(Status::NotConnected, "the peer has closed its endpoint")
}

/// The result of a step that must wait for the next event on its endpoint.
#[inline]
pub(crate) fn blocked() -> Error {
    Status::NoResource.into()
}
