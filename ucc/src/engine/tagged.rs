//! The user's tagged sends and receives. They have no ticket, and each ends when it can.
//!
//! A peer that has left in good order fails only the messages that need it. Any other error fails
//! the communicator.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem::take;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rucx_ucp::Span;
use rucx_ucp::raw::RequestId;
use rucx_ucs::{Error, Result, Status};

use super::matcher::Matcher;
use super::{Engine, Watchers};
use crate::call::Buffer;
use crate::device::{StreamExclusion, read_back, upload};
use crate::error::{canceled, lost, nobody_left};
use crate::local::check_message;
use crate::memory::{Part, WritableSpan, is_on_host};
use crate::worker::{Envelope, TaggedEvent};
use crate::{DataType, Received};

/// A send or a receive. Its memory stays valid until it has ended.
pub(crate) struct TaggedMessage {
    pub(crate) data_type: DataType,
    pub(crate) buffer: Buffer<'static>,
    pub(crate) state: Arc<TaggedState>,
    /// Set if it has device memory and is on no CUDA stream.
    pub(crate) exclusion: Option<StreamExclusion>,
}

/// What the engine shares with the request of a tagged message. It changes only under the engine's lock.
pub(crate) struct TaggedState {
    /// `None` for a receive from any rank.
    peer: Option<usize>,
    tag: u64,
    /// The envelope of the message that a receive has matched.
    envelope: OnceLock<Envelope>,
    /// It stays empty if the communicator fails first.
    outcome: OnceLock<Result<()>>,
    watchers: Mutex<Watchers>,
    /// A receive into device memory was dropped while its message was on the way.
    needs_host_copy: AtomicBool,
    /// That message, once it is whole.
    host_copy: OnceLock<Vec<u8>>,
}

/// The message of a receive that was dropped. It is in that receive's buffer, or on its way there.
struct Requeued {
    receive: Arc<TaggedState>,
    /// The buffer with what keeps it. `None` if the receive makes a host copy when it ends.
    buffer: Option<(Span<'static>, Box<dyn Any + Send>)>,
}

impl Requeued {
    fn into_owner(self) -> Option<Box<dyn Any + Send>> {
        self.buffer.map(|(_, owner)| owner)
    }

    /// The message, which must have arrived whole.
    fn data(&self) -> Span<'_> {
        let len = self.receive.envelope.get().map_or(0, |envelope| envelope.len);
        let copy = || Span::from(self.receive.host_copy.get().map_or(&[][..], Vec::as_slice));
        self.buffer.as_ref().map_or_else(copy, |(buffer, _)| *buffer).part(0..len)
    }
}

/// Every message that has not ended is in one of these collections.
#[derive(Default)]
pub(super) struct Tagged {
    /// ucp holds the data of a message unless it has been requeued.
    matcher: Matcher<TaggedMessage, Option<Requeued>>,
    transfers: BTreeMap<RequestId, TaggedMessage>,
    /// The receives that have matched a requeued message, oldest first.
    copies: Vec<(TaggedMessage, Requeued)>,
    /// The messages that wait for the communicator to fail: it has, or a peer's notice is on the way.
    stalled: Vec<TaggedMessage>,
    /// How many have not ended.
    pub(super) pending: usize,
    /// One has ended since the sequencer last woke the threads that wait.
    pub(super) has_ended_any: bool,
    /// How many ranks had left when the posted receives were last checked for that.
    departures: usize,
}

impl TaggedState {
    pub(crate) fn new(peer: Option<usize>, tag: u64) -> Arc<Self> {
        let (envelope, outcome, watchers, needs_host_copy, host_copy) = Default::default();
        Arc::new(Self { peer, tag, envelope, outcome, watchers, needs_host_copy, host_copy })
    }

    #[inline]
    pub(super) fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    /// What a receive has matched.
    pub(crate) fn received(&self) -> Option<Received> {
        let envelope = self.envelope.get()?;
        Some(Received { rank: envelope.sender, count: envelope.len / envelope.data_type.bytes() })
    }

    /// The other rank, once it is known.
    fn peer(&self) -> Option<usize> {
        self.peer.or(self.envelope.get().map(|envelope| envelope.sender))
    }

    /// The ranks that could end it, on `rank` of `size`.
    pub(super) fn awaited(&self, rank: usize, size: usize) -> Vec<usize> {
        let others = || Vec::from_iter((0..size).filter(|&other| other != rank));
        self.peer().map_or_else(others, |peer| vec![peer])
    }

    pub(super) fn watchers(&self) -> MutexGuard<'_, Watchers> {
        self.watchers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for TaggedMessage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "TaggedMessage(tag {}, {:?})", self.state.tag, self.buffer)
    }
}

impl TaggedMessage {
    fn sink(&self) -> WritableSpan<'static> {
        let Buffer::Receive(sink) = self.buffer else { unreachable!("only receives are matched") };
        sink
    }
}

impl Engine {
    /// Starts `message`. `advance` finds any error as the stored failure.
    pub(super) fn begin_tagged(&mut self, message: TaggedMessage) {
        self.tagged.pending += 1;
        // Also for a receive, so that this rank is told if the sender fails or leaves.
        let connected = message.state.peer.map(|peer| self.local.p2p().connect(peer));
        if let Some(Err(error)) = connected {
            self.local.p2p().fail(error);
        }
        self.advance_tagged();
        if self.failure().is_some() {
            return self.tagged.stalled.push(message);
        }
        let TaggedState { peer, tag, .. } = *message.state;
        if let (Buffer::Send(data), Some(peer)) = (message.buffer, peer) {
            // SAFETY: the memory is valid until the message ends, which takes the outcome or a failure.
            let transfer =
                unsafe { self.local.p2p().send_tagged(peer, (tag, message.data_type), data) };
            return self.track(message, transfer);
        }
        match self.tagged.matcher.take_message(tag, peer) {
            Some((envelope, requeued)) => self.receive(message, envelope, requeued),
            None if self.local.p2p().have_left(peer) => self.end_for_departure(message),
            None => self.tagged.matcher.post(tag, peer, message),
        }
    }

    /// Handles the events that have been fetched from the worker.
    #[inline(never)]
    pub(super) fn advance_tagged(&mut self) {
        let events = self.local.p2p().take_tagged_events();
        for event in events {
            self.local.was_active.set(true);
            self.handle_tagged(event);
        }
        self.copy_requeued();
        // The events and the reports were fetched together, so these ranks have no message to come.
        let departures = self.local.p2p().departures();
        if std::mem::replace(&mut self.tagged.departures, departures) != departures {
            let is_gone = |from| self.local.p2p().have_left(from);
            let mut orphaned = self.tagged.matcher.cancel_from(is_gone);
            orphaned.extend(self.tagged.stalled.extract_if(.., |it| is_gone(it.state.peer())));
            orphaned.into_iter().for_each(|message| self.end_for_departure(message));
        }
    }

    fn handle_tagged(&mut self, event: TaggedEvent) {
        match event {
            _ if self.failure().is_some() => {}
            TaggedEvent::Arrived(envelope) => self.deliver(envelope, None),
            TaggedEvent::Completed(request) => {
                let Some(message) = self.tagged.transfers.remove(&request) else { return };
                let outcome = self.local.p2p().take_tagged_outcome(request);
                self.track(message, outcome.map(|()| None));
            }
        }
    }

    /// Cancels a receive, and says whether it could: no message had matched.
    pub(super) fn cancel_tagged(&mut self, state: &Arc<TaggedState>) -> bool {
        let receive = self.tagged.matcher.cancel(state.tag, |it| Arc::ptr_eq(&it.state, state));
        receive.map(|receive| self.end(receive, Err(canceled()))).is_some()
    }

    /// Cancels every receive that no message has matched.
    pub(super) fn cancel_all_tagged(&mut self) {
        for receive in self.tagged.matcher.cancel_from(|_| true) {
            self.end(receive, Err(canceled()));
        }
    }

    /// Takes back a receive into `buffer`, so that its message goes to the next one. If the receive
    /// has ended, that is host memory.
    pub(super) fn requeue_tagged(
        &mut self,
        receive: &Arc<TaggedState>,
        buffer: Span<'static>,
        owner: Box<dyn Any + Send>,
    ) {
        self.cancel_tagged(receive);
        let has_failed = self.protocols.is_none() || receive.outcome().is_some_and(Result::is_err);
        match receive.envelope.get().filter(|_| !has_failed) {
            Some(&envelope) => {
                let buffer = if is_on_host(buffer) {
                    Some((buffer, owner))
                } else {
                    receive.needs_host_copy.store(true, Relaxed);
                    receive.watchers().append(Watchers::of_buffers(owner));
                    None
                };
                self.deliver(envelope, Some(Requeued { receive: receive.clone(), buffer }));
            }
            None => self.due.buffers.push(owner),
        }
    }

    pub(super) fn pending_tagged(&self) -> Vec<Arc<TaggedState>> {
        let Tagged { matcher, transfers, copies, stalled, .. } = &self.tagged;
        let matched = transfers.values().chain(copies.iter().map(|(it, _)| it)).chain(stalled);
        matcher.posted().chain(matched).map(|message| message.state.clone()).collect()
    }

    /// Lets go of every message, after the communicator has failed.
    pub(super) fn abort_tagged(&mut self) {
        for state in self.pending_tagged() {
            self.due.append(take(&mut state.watchers()));
        }
        let Tagged { mut matcher, copies, .. } = take(&mut self.tagged);
        let requeued =
            matcher.take_messages().flatten().chain(copies.into_iter().map(|(_, it)| it));
        self.due.buffers.extend(requeued.filter_map(Requeued::into_owner));
    }

    fn deliver(&mut self, envelope: Envelope, requeued: Option<Requeued>) {
        match self.tagged.matcher.take_receive(&envelope) {
            Some(receive) => self.receive(receive, envelope, requeued),
            None => self.tagged.matcher.keep(envelope, requeued),
        }
    }

    fn receive(&mut self, receive: TaggedMessage, envelope: Envelope, requeued: Option<Requeued>) {
        let (sent, sink) = ((envelope.data_type, envelope.len), receive.sink());
        let fits = envelope.data_type == receive.data_type && envelope.len <= sink.len();
        let expected = (receive.data_type, sink.len());
        if !fits && let Err(error) = check_message(envelope.sender, sent, self.local.rank, expected)
        {
            self.local.p2p().fail(error);
            self.due.buffers.extend(requeued.and_then(Requeued::into_owner));
            return self.tagged.stalled.push(receive);
        }
        receive.state.envelope.get_or_init(|| envelope);
        if let Some(requeued) = requeued {
            self.tagged.copies.push((receive, requeued));
            return self.copy_requeued();
        }
        // SAFETY: the memory is valid until the receive ends, which takes the outcome or a failure.
        let transfer = unsafe { self.local.p2p().receive_tagged(&envelope, sink) };
        self.track(receive, transfer);
    }

    /// Completes the receives whose requeued messages have arrived whole.
    fn copy_requeued(&mut self) {
        let has_arrived = |(_, requeued): &(_, Requeued)| requeued.receive.outcome().is_some();
        while let Some(index) = self.tagged.copies.iter().position(has_arrived) {
            let (receive, requeued) = self.tagged.copies.remove(index);
            let (context, sink) = (&self.local.context, receive.sink());
            let copy = |data: Span<'_>| upload(context, data, sink.part(0..data.len()));
            if let Some(Err(error)) = requeued.receive.outcome() {
                self.end(receive, Err(error.clone()));
            } else if let Err(error) = copy(requeued.data()) {
                self.local.p2p().fail(error);
                self.tagged.stalled.push(receive);
            } else {
                self.end(receive, Ok(()));
            }
            self.due.buffers.extend(requeued.into_owner());
        }
    }

    /// Files `message` by what has become of its `transfer`. `None` is one that has completed.
    fn track(&mut self, message: TaggedMessage, transfer: Result<Option<RequestId>>) {
        let peer = message.state.peer().expect("a transfer has a peer");
        match transfer {
            Ok(None) => self.end(message, Ok(())),
            Ok(Some(request)) => drop(self.tagged.transfers.insert(request, message)),
            Err(error) if error.status() == Status::NotConnected => self.end_for_departure(message),
            Err(error) if error.status() != Status::Canceled => {
                self.local.p2p().fail(lost(peer, error));
                self.tagged.stalled.push(message);
            }
            Err(_) if self.local.p2p().has_left(peer) => self.end_for_departure(message),
            Err(_) => self.tagged.stalled.push(message),
        }
    }

    /// Fails a message whose peer has left. If a rank has failed, that is the cause instead.
    fn end_for_departure(&mut self, message: TaggedMessage) {
        let mut p2p = self.local.p2p();
        if let Some(error) = p2p.failure().cloned().or_else(|| p2p.peer_failure()) {
            p2p.fail(error);
            return self.tagged.stalled.push(message);
        }
        drop(p2p);
        let has_left = |peer| lost(peer, Error::from(Status::NotConnected));
        let error = message.state.peer().map_or_else(nobody_left, has_left);
        self.end(message, Err(error));
    }

    fn end(&mut self, message: TaggedMessage, mut outcome: Result<()>) {
        let TaggedMessage { state, buffer, exclusion, .. } = message;
        if state.needs_host_copy.load(Relaxed) && outcome.is_ok() {
            let len = state.envelope.get().map_or(0, |envelope| envelope.len);
            let copy = read_back(&self.local.context, buffer.span().part(0..len));
            outcome = copy.map(|copy| _ = state.host_copy.set(copy));
        }
        // Before the outcome, so that whoever sees that can put an operation on a stream.
        drop(exclusion);
        state.outcome.get_or_init(|| outcome);
        self.due.append(take(&mut state.watchers()));
        self.tagged.pending -= 1;
        self.tagged.has_ended_any = true;
        self.local.was_active.set(true);
    }
}
