//! A communicator's worker, addressed by rank, and how failure spreads through it.
//!
//! Each connection has a receive posted for a notice, which also ends if the peer dies or leaves.
//! A rank that fails sends its first cause to every rank that it is connected to, and so do they.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::Duration;

use rucx_ucp::raw::{Core, Data, Event, Outcome, Posted, RequestId, SendMode};
use rucx_ucp::{Address, EndpointId, RegionSlice, RemoteKey, Selector, Truncated};
use rucx_ucs::{Error, Result, Status, WaitStep, Waiter};

use super::{Board, Inbox};
use crate::DataType;
use crate::call::{Buffer, Message};
use crate::error::{disagreement, lost, notice};

/// More than a card needs, with all that travels beside it.
pub(crate) const MAX_RECORD: usize = 16 << 10;

/// How long a failing rank waits for room to send its notices.
const NOTICE_PATIENCE: Duration = Duration::from_millis(100);

/// What a message is for. Within a lane, messages between two ranks match in order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    /// Its length is not checked, because its header is.
    Opening,
    Collective,
    /// The user's sends and receives.
    Direct,
}

/// A tag's top byte is its lane, or one of these. Its low byte is the type of the elements.
const NOTICE: u64 = 0x10 << 56;
pub(crate) const SHRINK: u64 = 0x11 << 56;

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

struct Peer {
    address: Address,
    /// It runs on this kernel and in this network namespace, so no cut can hide it.
    is_near: bool,
    endpoint: Option<EndpointId>,
    notice: Vec<u8>,
}

struct Flight {
    posted: Posted,
    peer: usize,
    /// For a receive, the type and the length that it must get.
    expected: Option<(DataType, usize)>,
}

pub(crate) struct Fabric {
    // Dropped first, which ends every operation on the buffers below.
    core: Core,
    board: Board,
    rank: usize,
    peers: Vec<Peer>,
    flights: [Vec<Flight>; 3],
    /// The ranks that have destroyed their communicators in good order.
    left: Vec<usize>,
    expects_traffic: bool,
    first_notice: Option<Error>,
    first_loss: Option<Error>,
    failure: Option<Error>,
    own_notice: Vec<u8>,
    inbox: Inbox,
    /// What a [retired](Self::retire) fabric answers to the messages of shrinks.
    answer: Vec<u8>,
}

impl Fabric {
    pub(crate) fn new(
        core: Core,
        board: Board,
        rank: usize,
        peers: impl ExactSizeIterator<Item = (Address, bool)>,
    ) -> Self {
        Self {
            core,
            board,
            rank,
            inbox: Inbox::new(peers.len()),
            peers: peers
                .map(|(address, is_near)| Peer {
                    address,
                    is_near,
                    endpoint: None,
                    notice: Vec::new(),
                })
                .collect(),
            flights: Default::default(),
            left: Vec::new(),
            expects_traffic: false,
            first_notice: None,
            first_loss: None,
            failure: None,
            own_notice: Vec::new(),
            answer: Vec::new(),
        }
    }

    pub(crate) fn core(&mut self) -> &mut Core {
        &mut self.core
    }

    pub(crate) fn address(&self, rank: usize) -> &Address {
        &self.peers[rank].address
    }

    pub(crate) fn is_near(&self, rank: usize) -> bool {
        self.peers[rank].is_near
    }

    pub(crate) fn connection(&self, rank: usize) -> Connection {
        let Some(endpoint) = self.peers[rank].endpoint else { return Connection::None };
        match self.core.is_connected(endpoint).map_err(|error| error.status()) {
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

    pub(crate) fn left(&self) -> &[usize] {
        &self.left
    }

    /// The endpoint to `rank`, made on first use.
    pub(crate) fn connect(&mut self, rank: usize) -> Result<EndpointId> {
        let peer = &mut self.peers[rank];
        if let Some(endpoint) = peer.endpoint {
            return Ok(endpoint);
        }
        let endpoint = self
            .core
            .connect(&peer.address, &Default::default())
            .map_err(|error| lost(rank, error))?;
        peer.endpoint = Some(endpoint);
        peer.notice = vec![0; notice::MAX_LEN];
        // SAFETY: the buffer is never replaced, outlives the core, and is read only after the receive.
        let posted = unsafe {
            let buffer = Data::host(peer.notice.as_mut_ptr(), notice::MAX_LEN);
            self.core.tag_recv(Selector::from(NOTICE).tied_to(endpoint), buffer)
        };
        match posted.unwrap_or_else(|error| Posted::Done(error.into())) {
            Posted::Pending(request) => self.core.watch(request, rank as u64),
            Posted::Done(outcome) => self.read_notice(rank, outcome),
        }
        Ok(endpoint)
    }

    pub(crate) fn is_connected(&mut self, rank: usize) -> Result<bool> {
        let endpoint = self.connect(rank)?;
        self.core.is_connected(endpoint).map_err(|error| lost(rank, error))
    }

    /// An allocation of `rank`, or `None` while that is being asked for.
    pub(crate) fn map(&mut self, rank: usize, key: &RemoteKey) -> Result<Option<RegionSlice>> {
        let endpoint = self.connect(rank)?;
        self.core.map(endpoint, key)
    }

    /// Wakes `rank` if it sleeps, so that it sees what this one has stored in shared memory.
    #[inline]
    pub(crate) fn wake(&mut self, rank: usize) {
        if let Some(endpoint) = self.peers[rank].endpoint {
            // The receive for its notice reports a peer that has gone.
            let _ = self.core.wake_peer(endpoint);
        }
    }

    /// Starts a message. An error means that the fabric has failed.
    ///
    /// # Safety
    ///
    /// The buffer must stay valid until the lane has been reaped, or the fabric has failed.
    pub(crate) unsafe fn post(&mut self, lane: Lane, message: Message<'_>) -> Result<()> {
        let Message { peer, data_type, buffer } = message;
        let tag = (lane as u64) << 56 | data_type as u64;
        let endpoint = self.connect(peer).map_err(|error| self.fail(error))?;
        // SAFETY: passed on to the caller; `fail` abandons every flight.
        let (posted, expected) = unsafe {
            match buffer {
                Buffer::Send(span) => (
                    self.core.tag_send(endpoint, tag, Data::contiguous(span), SendMode::Auto),
                    None,
                ),
                Buffer::Receive(sink) => {
                    let selector = Selector::masked(tag, !0xff).tied_to(endpoint);
                    let expected = (lane != Lane::Opening).then_some((data_type, sink.len()));
                    (self.core.tag_recv(selector, Data::contiguous(sink.span())), expected)
                }
            }
        };
        let posted = posted.map_err(|error| self.fail(lost(peer, error)))?;
        self.flights[lane as usize].push(Flight { posted, peer, expected });
        Ok(())
    }

    /// Whether all messages of `lane` have completed. An error means that the fabric has failed.
    #[inline]
    pub(crate) fn reap(&mut self, lane: Lane) -> Result<bool> {
        let mut index = 0;
        while let Some(flight) = self.flights[lane as usize].get(index) {
            let Some(outcome) = outcome_of(&mut self.core, &flight.posted) else {
                index += 1;
                continue;
            };
            let flight = self.flights[lane as usize].swap_remove(index);
            flight.check(outcome, self.rank).map_err(|error| self.fail(error))?;
        }
        Ok(index == 0)
    }

    /// Cancels the user's one receive in flight, and says whether it could: no message had matched.
    pub(crate) fn cancel_receive(&mut self) -> bool {
        let flights = &mut self.flights[Lane::Direct as usize];
        let [Flight { posted: posted @ Posted::Pending(_), .. }] = &mut flights[..] else {
            return false;
        };
        if let Posted::Pending(request) = *posted {
            self.core.cancel_receive(request);
        }
        match outcome_of(&mut self.core, posted) {
            Some(Outcome { error: Some(error), .. }) if error.status() == Status::Canceled => {
                flights.clear();
            }
            Some(outcome) => *posted = Posted::Done(outcome),
            None => {}
        }
        flights.is_empty()
    }

    /// The ranks that messages in flight are waiting for.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = usize> {
        self.flights.iter().flatten().map(|flight| flight.peer)
    }

    /// Says that something other than a message is waiting for [`progress`](Self::progress).
    pub(crate) fn expect_traffic(&mut self) {
        self.expects_traffic = true;
    }

    #[inline]
    pub(crate) fn needs_progress(&self) -> bool {
        self.expects_traffic || self.flights.iter().any(|flights| !flights.is_empty())
    }

    /// Drives the worker, and says whether anything happened.
    pub(crate) fn progress(&mut self) -> bool {
        self.expects_traffic = false;
        let work = self.core.progress();
        self.read_events();
        work > 0
    }

    /// The failure of another rank, if one has been heard of. A notice goes before a lost
    /// connection, which may only be its consequence.
    pub(crate) fn bad_news(&self) -> Option<Error> {
        self.first_notice.as_ref().or(self.first_loss.as_ref()).cloned()
    }

    /// Fails the fabric unless it has failed already, tells the other ranks, and lets go of every
    /// buffer. Returns the first cause.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        let is_first = self.failure.is_none();
        if is_first {
            self.read_events();
            // A peer that hung up may have said why.
            let has_hung_up =
                error.status().is_peer_failure() || error.status() == Status::NotConnected;
            self.failure = self.bad_news().filter(|_| has_hung_up);
        }
        let error = self.failure.get_or_insert(error).clone();
        if is_first {
            self.board.abandon();
            self.send_notices(&error);
            rucx_ucs::log!(info, rank = self.rank, %error, "the communicator has failed");
        }
        // Each time, in case a panic cut the first one short.
        for flight in self.flights.iter_mut().flat_map(|flights| flights.drain(..)) {
            if let Posted::Pending(request) = flight.posted {
                self.core.abandon(request, Status::Canceled.into());
            }
        }
        error
    }

    /// The messages of shrinks that have come. This goes on working after a failure.
    pub(crate) fn take_shrink_messages(&mut self) -> VecDeque<(EndpointId, Vec<u8>)> {
        self.inbox.take(&mut self.core)
    }

    /// Says goodbye to every rank, and keeps the worker only to give `answer` to later shrinks.
    pub(crate) fn retire(&mut self, answer: Vec<u8>) {
        self.answer = answer;
        for endpoint in self.peers.iter_mut().filter_map(|peer| peer.endpoint.take()) {
            match self.failure {
                Some(_) => self.core.abort(endpoint),
                None => self.core.release(endpoint),
            }
        }
    }

    /// For a retired fabric. Says whether there were any.
    pub(crate) fn answer_shrink_messages(&mut self) -> bool {
        let messages = self.take_shrink_messages();
        for &(sender, _) in &messages {
            let data = Data::contiguous((&self.answer).into());
            // SAFETY: the answer is set once, and outlives the core.
            let sent = unsafe { self.core.tag_send(sender, SHRINK, data, SendMode::Eager) };
            if let Ok(Posted::Pending(request)) = sent {
                self.core.detach(request);
            }
        }
        !messages.is_empty()
    }

    #[inline]
    fn read_events(&mut self) {
        while let Some(event) = self.core.next_event() {
            match event {
                Event::Completed { request, token } => {
                    if let Some(outcome) = self.core.take(request) {
                        self.read_notice(token as usize, outcome);
                    }
                }
                // A rank that never shrinks would otherwise keep all that others sent about theirs.
                Event::Disconnected { .. } => self.inbox.collect(&mut self.core),
                _ => {}
            }
        }
    }

    #[cold]
    fn read_notice(&mut self, rank: usize, outcome: Outcome) {
        match outcome.into_result() {
            Ok((_, len)) => {
                let error = notice::decode(&self.peers[rank].notice[..len], rank, self.peers.len());
                self.first_notice.get_or_insert(error);
            }
            Err(error) if error.status() == Status::NotConnected => self.left.push(rank),
            Err(error) => drop(self.first_loss.get_or_insert(lost(rank, error))),
        }
    }

    fn send_notices(&mut self, error: &Error) {
        self.own_notice = notice::encode(error, self.rank);
        let mut unsent: Vec<(EndpointId, RequestId)> = Vec::new();
        for endpoint in self.peers.iter().filter_map(|peer| peer.endpoint) {
            let data = Data::contiguous((&self.own_notice).into());
            // SAFETY: the notice is made once, and outlives the core.
            let sent = unsafe { self.core.tag_send(endpoint, NOTICE, data, SendMode::Eager) };
            if let Ok(Posted::Pending(request)) = sent {
                unsent.push((endpoint, request));
            }
        }
        let mut waiter = Waiter::new(NOTICE_PATIENCE);
        while !unsent.is_empty() {
            match waiter.step(self.core.progress() > 0) {
                WaitStep::Poll => {}
                WaitStep::Sleep => std::thread::sleep(NOTICE_PATIENCE / 100),
                WaitStep::TimedOut => break,
            }
            unsent.retain(|&(_, request)| self.core.take(request).is_none());
        }
        // These peers must still learn that nothing more will come.
        unsent.into_iter().for_each(|(endpoint, _)| self.core.abort(endpoint));
    }
}

#[inline]
pub(super) fn outcome_of(core: &mut Core, posted: &Posted) -> Option<Outcome> {
    match posted {
        Posted::Done(outcome) => Some(outcome.clone()),
        Posted::Pending(request) => core.take(*request),
    }
}

impl Flight {
    fn check(&self, outcome: Outcome, rank: usize) -> Result<()> {
        let (tag, len) = match (outcome.into_result(), self.expected) {
            (Ok(envelope), _) => envelope,
            (Err(error), expected) => match expected.and(Truncated::of(&error)) {
                Some(truncated) => (truncated.tag, truncated.len),
                None => return Err(lost(self.peer, error)),
            },
        };
        let sent_type = DataType::ALL.get(usize::from(tag as u8)).copied().unwrap_or(DataType::U8);
        self.expected
            .map_or(Ok(()), |expected| check_message(self.peer, (sent_type, len), rank, expected))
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
