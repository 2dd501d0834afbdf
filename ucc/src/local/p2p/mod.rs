//! A communicator's messages, addressed by rank, on the worker that it shares with others.
//!
//! A rank that fails sends its first cause to every rank that it has talked to, and so do they. It
//! takes back only its own messages, so the connections and the other communicators are unharmed.
//!
//! The user's messages have credits for each communicator and pair of ranks. A rank that does not
//! receive thus holds up only the senders in that communicator.
#![allow(unsafe_code)]

mod tagged;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rucx_ucp::raw::{Core, Data, Outcome, Posted, RequestId, SendMode};
use rucx_ucp::{Address, EndpointId, RegionSlice, RemoteKey, Selector, Truncated};
use rucx_ucs::{Error, Result, Status, WaitStep, Waiter};

use super::ControlBlock;
use crate::DataType;
use crate::call::{Buffer, Message};
use crate::error::{disagreement, lost, notice};
use crate::worker::{Client, CommunicatorId, Kind, PeerReports, Route, Tag, TaggedEvent};

/// More than an address needs, with all that travels beside it.
pub(crate) const MAX_RECORD: usize = 16 << 10;

/// What a waiting message costs its receiver beyond its bytes.
const DESCRIPTOR_COST: u64 = 256;
/// The credit of a sender, however low the receiver's limit and however large the job.
const MIN_WINDOW: u64 = 256 << 10;

/// Taking a buffer away from an adapter can cost the connection, which other communicators use. So a
/// failing rank gives its transfers this long to end, or to be withdrawn.
const ADAPTER_TIMEOUT: Duration = Duration::from_millis(250);
/// No shorter message is read by an adapter from where it lies.
const ADAPTER_READS_FROM: usize = 4 << 10;

/// The bits of a tag that hold the type of the elements. The two above them hold its class.
const TYPE_BITS: u64 = 0x3f;

/// What a message is for. Within a class, messages between two ranks match in order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TagClass {
    /// A signature exchange. Its length is not checked, because its header is.
    Signature,
    Collective,
    /// The user's untagged sends and receives.
    User,
}

/// What has become of the connection to a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Connection {
    Open,
    /// The rank, or its host's kernel, has ended it.
    ClosedByPeer,
    /// The rank's host has stopped answering.
    TimedOut,
    /// There has been none, or this side has ended it.
    None,
}

pub(crate) struct Peer {
    address: Address,
    id: CommunicatorId,
    /// It runs on this kernel and in this network namespace, so no network partition can hide it.
    is_near: bool,
    endpoint: Option<EndpointId>,
    /// The most bytes of the user's messages that may wait for it to receive them.
    window: u64,
    /// Untagged and tagged messages have a window each, so that neither kind holds up the other.
    untagged: Credits,
    tagged: Credits,
    /// The sends that wait for credit.
    deferred: VecDeque<(DataType, Data)>,
}

/// The bytes of the user's messages of one kind between this rank and a peer.
#[derive(Default)]
struct Credits {
    sent: u64,
    received: u64,
    /// How many of those received the peer has been told of.
    credited: u64,
}

impl Credits {
    /// Counts a message into this rank's `window`. Returns the total, if the sender is due to be told.
    fn receive(&mut self, len: usize, window: u64) -> Option<u64> {
        self.received += len as u64 + DESCRIPTOR_COST;
        (self.received - self.credited >= window / 4).then(|| {
            self.credited = self.received;
            self.credited
        })
    }
}

struct Transfer {
    posted: Posted,
    peer: usize,
    /// For a receive, the type and the length that it must get.
    expected: Option<(DataType, usize)>,
}

pub(crate) struct PointToPoint {
    client: Client,
    control: ControlBlock,
    rank: usize,
    peers: Vec<Peer>,
    transfers: [Vec<Transfer>; 3],
    /// The peers that have deferred sends.
    throttled: Vec<usize>,
    /// The transfers of the user's tagged messages.
    tagged: BTreeSet<RequestId>,
    events: Vec<TaggedEvent>,
    reports: PeerReports,
    expects_traffic: bool,
    failure: Option<Error>,
}

impl Peer {
    /// A rank that keeps at most `unexpected_limit` bytes for the `size` ranks of a communicator.
    pub(crate) fn new(
        (address, id): (Address, CommunicatorId),
        is_near: bool,
        unexpected_limit: u64,
        size: usize,
    ) -> Self {
        Self {
            address,
            id,
            is_near,
            endpoint: None,
            window: (unexpected_limit / 2 / size as u64).max(MIN_WINDOW),
            untagged: Credits::default(),
            tagged: Credits::default(),
            deferred: VecDeque::new(),
        }
    }
}

impl PointToPoint {
    pub(crate) fn new(
        client: Client,
        control: ControlBlock,
        rank: usize,
        peers: Vec<Peer>,
    ) -> Self {
        client.worker().lock().set_size(client.id(), peers.len());
        Self {
            client,
            control,
            rank,
            peers,
            transfers: Default::default(),
            throttled: Vec::new(),
            tagged: BTreeSet::new(),
            events: Vec::new(),
            reports: PeerReports::default(),
            expects_traffic: false,
            failure: None,
        }
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    /// The worker of `rank`, and this communicator's id there.
    pub(crate) fn address(&self, rank: usize) -> (&Address, CommunicatorId) {
        (&self.peers[rank].address, self.peers[rank].id)
    }

    pub(crate) fn is_near(&self, rank: usize) -> bool {
        self.peers[rank].is_near
    }

    pub(crate) fn connection(&self, rank: usize) -> Connection {
        let Some(endpoint) = self.peers[rank].endpoint else { return Connection::None };
        let is_connected = self.on_endpoint(rank, |core| core.is_connected(endpoint));
        match is_connected.map_err(|error| error.status()) {
            Ok(true) => Connection::Open,
            Err(Status::ConnectionReset | Status::NotConnected) => Connection::ClosedByPeer,
            Err(status) if status.is_peer_failure() => Connection::TimedOut,
            _ => Connection::None,
        }
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Whether `rank` has dropped its communicator.
    pub(crate) fn has_left(&self, rank: usize) -> bool {
        self.reports.left.contains(&rank)
    }

    /// How many ranks have dropped their communicators.
    pub(crate) fn departures(&self) -> usize {
        self.reports.left.len()
    }

    /// Whether any rank has failed, died or left.
    #[inline]
    pub(crate) fn has_any_peer_ended(&self) -> bool {
        self.reports.notice.is_some()
            || self.reports.loss.is_some()
            || !self.reports.left.is_empty()
    }

    /// The endpoint to `rank`. Its worker is dialled unless another communicator has done so.
    #[inline]
    pub(crate) fn connect(&mut self, rank: usize) -> Result<EndpointId> {
        let peer = &mut self.peers[rank];
        if let Some(endpoint) = peer.endpoint {
            return Ok(endpoint);
        }
        let route = Route { from: (self.client.id(), self.rank), to: (peer.id, rank) };
        let endpoint = self.client.worker().lock().connect(route, &peer.address);
        Ok(*peer.endpoint.insert(endpoint.map_err(|error| lost(rank, error))?))
    }

    pub(crate) fn is_connected(&mut self, rank: usize) -> Result<bool> {
        let endpoint = self.connect(rank)?;
        let is_connected = self.on_endpoint(rank, |core| core.is_connected(endpoint));
        is_connected.map_err(|error| lost(rank, error))
    }

    /// Whether `rank`, which is connected, is this user on this host.
    pub(crate) fn is_same_user(&self, rank: usize) -> bool {
        self.peers[rank].endpoint.is_some_and(|endpoint| {
            let info = self.client.worker().lock().core.endpoint_info(endpoint);
            info.is_ok_and(|info| info.is_same_user)
        })
    }

    /// An allocation of `rank`, or `None` while that is being asked for.
    pub(crate) fn map(&mut self, rank: usize, key: &RemoteKey) -> Result<Option<RegionSlice>> {
        let endpoint = self.connect(rank)?;
        self.on_endpoint(rank, |core| core.map(endpoint, key))
    }

    /// Wakes `rank`, so that it sees what this one has stored in shared memory.
    #[cold]
    pub(crate) fn wake(&self, rank: usize) {
        if let Some(endpoint) = self.peers[rank].endpoint {
            // A peer that has gone shows in the reports.
            let _ = self.client.worker().lock().core.wake_peer(endpoint);
        }
    }

    /// Starts a message. An error means that the communicator has failed.
    ///
    /// # Safety
    ///
    /// The buffer must stay valid until the class has been reaped, or the communicator has failed.
    pub(crate) unsafe fn post(&mut self, class: TagClass, message: Message<'_>) -> Result<()> {
        let Message { peer, data_type, buffer } = message;
        // Also for a receive, so that this rank is told if the sender fails or leaves.
        self.connect(peer).map_err(|error| self.fail(error))?;
        let sink = match buffer {
            Buffer::Receive(sink) => sink,
            Buffer::Send(span) if class == TagClass::User && !self.may_send(peer) => {
                if self.peers[peer].deferred.is_empty() {
                    self.throttled.push(peer);
                }
                self.peers[peer].deferred.push_back((data_type, Data::contiguous(span)));
                return Ok(());
            }
            Buffer::Send(span) => {
                // SAFETY: passed on to the caller.
                return unsafe { self.send(class, peer, data_type, Data::contiguous(span)) };
            }
        };
        let tag = Tag::new(self.client.id(), peer).0 | (class as u64) << 6;
        let (worker, selector) = (self.client.worker(), Selector::masked(tag, !TYPE_BITS));
        let mut state = worker.lock();
        if worker.has_adapter() && sink.len() >= ADAPTER_READS_FROM {
            // Reading a buffer that a failed sender has withdrawn would cost the connection.
            state.progress();
        }
        // SAFETY: passed on to the caller; `fail` abandons every transfer.
        let posted = unsafe { state.core.tag_recv(selector, Data::contiguous(sink.span())) };
        drop(state);
        let posted = posted.map_err(|error| self.fail(lost(peer, error)))?;
        let expected = Some((data_type, sink.len()));
        self.transfers[class as usize].push(Transfer { posted, peer, expected });
        Ok(())
    }

    /// Whether all messages of `class` have completed. An error means that the communicator has failed.
    #[inline]
    pub(crate) fn reap(&mut self, class: TagClass) -> Result<bool> {
        if self.is_empty(class) {
            return Ok(true);
        }
        self.reap_transfers(class).map_err(|error| self.fail(error))?;
        Ok(self.is_empty(class))
    }

    /// Cancels the user's one receive in flight, and says whether it could: no message had matched.
    pub(crate) fn cancel_receive(&mut self) -> bool {
        let transfers = &mut self.transfers[TagClass::User as usize];
        let [Transfer { posted: Posted::Pending(request), .. }] = transfers[..] else {
            return false;
        };
        let core = &mut self.client.worker().lock().core;
        if core.is_done(request) {
            return false;
        }
        core.cancel_receive(request);
        if core.take(request).is_some() {
            transfers.clear();
        }
        transfers.is_empty()
    }

    /// The ranks that messages in flight are waiting for.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = usize> {
        let transfers = self.transfers.iter().flatten().map(|transfer| transfer.peer);
        transfers.chain(self.throttled.iter().copied())
    }

    /// Says that something other than a message is waiting for [`progress`](Self::progress).
    pub(crate) fn expect_traffic(&mut self) {
        self.expects_traffic = true;
    }

    #[inline]
    pub(crate) fn needs_progress(&self) -> bool {
        self.expects_traffic || self.awaited().next().is_some()
    }

    /// Drives the worker, and says whether anything happened.
    pub(crate) fn progress(&mut self) -> bool {
        self.expects_traffic = false;
        let mut state = self.client.worker().lock();
        let active = state.progress();
        state.update(self.client.id(), &mut self.reports, &mut self.events);
        active
    }

    /// Fetches the reports and events that other threads' progress has brought.
    pub(crate) fn update(&mut self) {
        let mut state = self.client.worker().lock();
        state.read_events();
        state.update(self.client.id(), &mut self.reports, &mut self.events);
    }

    /// The failure of another rank, if one is known. A notice takes precedence over a lost
    /// connection, which may only be its consequence.
    pub(crate) fn peer_failure(&self) -> Option<Error> {
        let notice = self.reports.notice.as_ref();
        let notice = notice.map(|(rank, bytes)| notice::decode(bytes, *rank, self.peers.len()));
        notice.or_else(|| self.reports.loss.clone())
    }

    /// Fails the communicator unless it has failed already, tells the other ranks, and lets go of every
    /// buffer. Returns the first cause.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        let is_first = self.failure.is_none();
        if is_first {
            self.update();
            // A peer that has disconnected may have sent a notice with the cause.
            let has_hung_up =
                error.status().is_peer_failure() || error.status() == Status::NotConnected;
            self.failure = self.peer_failure().filter(|_| has_hung_up);
        }
        let error = self.failure.get_or_insert(error).clone();
        let worker = self.client.worker();
        if is_first {
            self.control.abandon();
            worker.lock().send_notice(self.client.id(), notice::encode(&error, self.rank));
            rucx_ucs::log!(info, rank = self.rank, %error, "the communicator has failed");
            if worker.has_adapter() {
                self.withdraw();
            }
        }
        // This runs on every call, in case a panic interrupted the first.
        self.throttled.drain(..).for_each(|rank| self.peers[rank].deferred.clear());
        for request in self.requests() {
            worker.lock().core.abandon(request, Status::Canceled.into());
        }
        self.transfers.iter_mut().for_each(Vec::clear);
        self.tagged.clear();
        if is_first {
            // The notices may have been queued behind those messages.
            worker.lock().progress();
            worker.request_progress();
        }
        error
    }

    /// The messages of shrinks that have come. This goes on working after a failure.
    pub(crate) fn take_shrink_messages(&mut self) -> Vec<Vec<u8>> {
        self.client.worker().lock().take_shrink_messages(self.client.id())
    }

    /// Runs `call` on the endpoint to `rank`. If that is gone, the error says why.
    fn on_endpoint<T>(&self, rank: usize, call: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        let mut state = self.client.worker().lock();
        call(&mut state.core)
            .map_err(|error| state.connection_error(self.client.id(), rank).unwrap_or(error))
    }

    #[inline]
    fn is_empty(&self, class: TagClass) -> bool {
        self.transfers[class as usize].is_empty()
            && (class != TagClass::User || self.throttled.is_empty())
    }

    #[inline]
    fn may_send(&self, rank: usize) -> bool {
        self.peers[rank].deferred.is_empty() && self.has_credit(rank)
    }

    /// A sender with any credit may overdraw by one message.
    #[inline]
    fn has_credit(&self, rank: usize) -> bool {
        let received = self.reports.credits.get(&(Kind::Credit, rank)).copied().unwrap_or(0);
        self.peers[rank].untagged.sent.saturating_sub(received) < self.peers[rank].window
    }

    /// # Safety
    ///
    /// As for [`post`](Self::post), which has connected to `rank`.
    unsafe fn send(
        &mut self,
        class: TagClass,
        rank: usize,
        data_type: DataType,
        data: Data,
    ) -> Result<()> {
        let (id, peer) = (self.client.id(), &mut self.peers[rank]);
        let tag = Tag::new(peer.id, self.rank).0 | (class as u64) << 6 | data_type as u64;
        if class == TagClass::User {
            peer.untagged.sent += data.len() as u64 + DESCRIPTOR_COST;
        }
        let mut state = self.client.worker().lock();
        // Under the same lock, since no message may follow the `LeaveAck`.
        state.update(id, &mut self.reports, &mut self.events);
        let posted = match peer.endpoint.filter(|_| !self.reports.left.contains(&rank)) {
            // SAFETY: passed on to the caller; `fail` abandons every transfer.
            Some(endpoint) => unsafe { state.core.tag_send(endpoint, tag, data, SendMode::Auto) },
            None => Err(Status::NotConnected.into()),
        };
        let posted = posted.map_err(|error| state.connection_error(id, rank).unwrap_or(error));
        drop(state);
        let posted = posted.map_err(|error| self.fail(lost(rank, error)))?;
        self.transfers[class as usize].push(Transfer { posted, peer: rank, expected: None });
        Ok(())
    }

    /// Sends the deferred messages that there is credit for.
    #[cold]
    fn send_deferred(&mut self) -> Result<()> {
        for index in 0..self.throttled.len() {
            let rank = self.throttled[index];
            while (self.has_credit(rank) || self.has_left(rank))
                && let Some((data_type, data)) = self.peers[rank].deferred.pop_front()
            {
                // SAFETY: the caller of `post` vouched for the buffer, and the class is not empty.
                unsafe { self.send(TagClass::User, rank, data_type, data) }?;
            }
        }
        self.throttled.retain(|&rank| !self.peers[rank].deferred.is_empty());
        Ok(())
    }

    #[inline(never)]
    fn reap_transfers(&mut self, class: TagClass) -> Result<()> {
        if class == TagClass::User && !self.throttled.is_empty() {
            self.send_deferred()?;
        }
        let (transfers, mut state) =
            (&mut self.transfers[class as usize], self.client.worker().lock());
        let window = self.peers[self.rank].window;
        let mut index = 0;
        while let Some(transfer) = transfers.get_mut(index) {
            let Some(outcome) =
                transfer.poll(&mut state.core, self.reports.left.contains(&transfer.peer))
            else {
                index += 1;
                continue;
            };
            let transfer = transfers.swap_remove(index);
            transfer.check(outcome, self.rank, class)?;
            if let (TagClass::User, Some((_, len))) = (class, transfer.expected)
                && let Some(total) = self.peers[transfer.peer].untagged.receive(len, window)
            {
                state.send_credit(self.client.id(), Kind::Credit, transfer.peer, total);
            }
        }
        Ok(())
    }

    /// The requests of ucp that have a buffer of this communicator.
    fn requests(&self) -> impl Iterator<Item = RequestId> {
        let untagged =
            self.transfers.iter().flatten().filter_map(|transfer| match transfer.posted {
                Posted::Pending(request) => Some(request),
                Posted::Done(_) => None,
            });
        untagged.chain(self.tagged.iter().copied())
    }

    /// Cancels every transfer, and gives those that have begun a moment to end.
    fn withdraw(&self) {
        let (worker, mut waiter) = (self.client.worker(), Waiter::new(ADAPTER_TIMEOUT));
        self.requests().for_each(|request| worker.lock().core.cancel(request));
        while !self.requests().all(|request| worker.lock().core.is_done(request)) {
            let active = worker.lock().progress();
            match waiter.step(active) {
                WaitStep::Poll => {}
                WaitStep::Sleep => std::thread::sleep(ADAPTER_TIMEOUT / 1000),
                WaitStep::TimedOut => break,
            }
        }
    }
}

impl Transfer {
    /// The outcome, once there is one. `has_left` says that the peer will send no more.
    #[inline]
    fn poll(&mut self, core: &mut Core, has_left: bool) -> Option<Outcome> {
        let outcome = match &self.posted {
            Posted::Done(outcome) => outcome.clone(),
            &Posted::Pending(request) => {
                if has_left {
                    core.cancel_receive(request);
                }
                core.take(request)?
            }
        };
        match &outcome.error {
            Some(error) if error.status() == Status::Canceled && has_left => {
                Some(Error::from(Status::NotConnected).into())
            }
            // The peer has failed and taken its message back. Its notice follows, with the cause.
            Some(error) if error.status() == Status::Canceled => {
                self.posted = Posted::Done(outcome);
                None
            }
            _ => Some(outcome),
        }
    }

    fn check(&self, outcome: Outcome, rank: usize, class: TagClass) -> Result<()> {
        let expected = self.expected.filter(|_| class != TagClass::Signature);
        let (tag, len) = match outcome.into_result() {
            Ok(envelope) => envelope,
            Err(error) => match expected.and(Truncated::of(&error)) {
                Some(truncated) => (truncated.tag, truncated.len),
                None => return Err(lost(self.peer, error)),
            },
        };
        let sent_type = DataType::ALL.get((tag & TYPE_BITS) as usize).copied();
        let sent = (sent_type.unwrap_or(DataType::U8), len);
        expected.map_or(Ok(()), |expected| check_message(self.peer, sent, rank, expected))
    }
}

/// Checks the type and the bytes that `peer` has sent against those that `rank` expects.
#[inline]
pub(crate) fn check_message(
    peer: usize,
    sent: (DataType, usize),
    rank: usize,
    expected: (DataType, usize),
) -> Result<()> {
    if sent == expected {
        return Ok(());
    }
    let amount =
        |(data_type, len): (DataType, usize)| format!("{} of {data_type}", len / data_type.bytes());
    let (theirs, ours) =
        (format!("sent {}", amount(sent)), format!("expected {}", amount(expected)));
    Err(disagreement(peer, &theirs, rank, &ours))
}
