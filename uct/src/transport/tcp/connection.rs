//! One peer: the operations posted to it, and when they complete.

use std::collections::VecDeque;
use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};

use super::common::{Awaits, Common, Request};
use super::data_socket::DataSocket;
use super::frame::{Head, MAX_REQUESTS, Operation};
use super::inbox::{Destination, Inbox};
use super::outbox::{Mark, Outbox};
use super::sender::{Awaited, Sender};
use crate::link::Link;
use crate::transport::Events;
use crate::{EndpointId, Event, Handoff, Posted, Span};

/// Completes once this much has been written, this many replies have come, and the peer's host has
/// this many messages.
struct Flush {
    token: u64,
    position: u64,
    replies: u64,
    messages: u64,
    confirmation: Confirmation,
}

/// How a flush learns that its messages have arrived.
#[derive(Clone, Copy)]
enum Confirmation {
    /// The reply to its own frame, which follows them.
    Reply,
    /// TCP's acknowledgement.
    Acknowledgement(Awaited),
}

/// Which of the interface's lists a connection is on.
#[derive(Default)]
pub(super) struct Listing {
    pub(super) as_readable: bool,
    pub(super) as_sending: bool,
    pub(super) watched: Watched,
}

/// What epoll watches a connection's socket for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Watched {
    #[default]
    Not,
    Input,
    InputAndRoom,
}

/// The state of a connection's receiving half.
#[derive(Default)]
pub(super) struct Reading {
    /// How many more reads this turn may take. Zero once the socket seems empty.
    pub(super) reads_left: u8,
    /// Whether nothing more will be read.
    pub(super) has_ended: bool,
    /// Whether the async thread may have buffered data, which epoll does not report.
    pub(super) has_backlog: bool,
    /// Why the control connection ended, if it has.
    pub(super) link_error: Option<Error>,
    /// Whether there are replies that no write has been tried for.
    pub(super) has_new_replies: bool,
    /// The first put or atomic that this side has refused since the peer's last flush.
    pub(super) refusal: Option<Status>,
}

pub(super) struct Connection {
    pub(super) endpoint: EndpointId,
    pub(super) socket: Arc<DataSocket>,
    pub(super) link: Link,
    pub(super) listing: Listing,

    /// Whether the outbox had anything to write or to report when the worker last used it.
    pub(super) has_output: bool,
    was_refused: bool,
    /// The messages that were posted, and of those the ones that a flush has seen delivered.
    messages: u64,
    delivered_messages: u64,

    pub(super) requests: VecDeque<Request>,
    requests_sent: u64,
    pub(super) replies_received: u64,
    /// The number of the latest get among the requests, counting from one.
    latest_get: u64,
    /// Nothing may be posted until this many replies have come.
    fence: u64,
    /// Whether a put or an atomic has gone out since the last flush.
    is_unflushed: bool,
    flushes: VecDeque<Flush>,
    /// The peer's refusal of a put or an atomic, for the next flush to complete.
    pub(super) flush_error: Option<Error>,

    pub(super) inbox: Inbox,
    pub(super) reading: Reading,
    pub(super) unsent_replies: usize,
}

impl Connection {
    pub(super) fn new(endpoint: EndpointId, socket: Arc<DataSocket>, link: Link) -> Self {
        Self {
            endpoint,
            socket,
            link,
            listing: Listing::default(),
            has_output: false,
            was_refused: false,
            messages: 0,
            delivered_messages: 0,
            requests: VecDeque::new(),
            requests_sent: 0,
            replies_received: 0,
            latest_get: 0,
            fence: 0,
            is_unflushed: false,
            flushes: VecDeque::new(),
            flush_error: None,
            inbox: Inbox::default(),
            reading: Default::default(),
            unsent_replies: 0,
        }
    }

    /// Runs `action` on the sender, and then sets the timer, so that queued data is written with no
    /// further call.
    #[inline(always)]
    pub(super) fn with_sender<T>(
        &mut self,
        common: &mut Common,
        action: impl FnOnce(&mut Sender, &DataSocket, &mut Common) -> T,
    ) -> T {
        let mut sender = self.socket.sender();
        let outcome = action(&mut sender, &self.socket, common);
        sender.ensure_timer(&self.socket, common);
        self.has_output = !sender.outbox.is_idle();
        outcome
    }

    /// As `with_sender`, for an operation. It fails with `NoResource` unless it `is_allowed` and
    /// the outbox has room.
    #[inline(always)]
    fn admit<T>(
        &mut self,
        common: &mut Common,
        is_allowed: bool,
        operation: impl FnOnce(&mut Sender, &DataSocket, &mut Common) -> T,
    ) -> Result<T> {
        let outcome = self.with_sender(
            common,
            #[inline(always)]
            |sender, socket, common| {
                let has_room = is_allowed && sender.outbox.has_room();
                if has_room { Some(operation(sender, socket, common)) } else { None }
            },
        );
        outcome.ok_or_else(|| {
            self.was_refused = true;
            Status::NoResource.into()
        })
    }

    #[inline(always)]
    pub(super) fn message(
        &mut self,
        common: &mut Common,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff> {
        let handoff = self.admit(
            common,
            self.is_past_fence(),
            #[inline(always)]
            |sender, socket, common| {
                sender.send(socket, common, Operation::Message { id, header }, payload, len);
                if sender.outbox.is_written() {
                    return Handoff::Done;
                }
                sender.outbox.mark(Mark::Message);
                Handoff::Queued
            },
        )?;
        self.messages += 1;
        Ok(handoff)
    }

    pub(super) fn message_zcopy(
        &mut self,
        common: &mut Common,
        operation: Operation,
        prefix: &[u8],
        payload: &[Span<'static>],
        token: u64,
    ) -> Result<Posted> {
        let posted = self.admit(common, self.is_past_fence(), |sender, socket, common| {
            sender.send_zcopy(socket, common, operation, prefix, payload);
            once_written(&mut sender.outbox, Some(token))
        })?;
        self.messages += 1;
        Ok(posted)
    }

    /// A put or an atomic that has no reply.
    pub(super) fn update(
        &mut self,
        common: &mut Common,
        operation: Operation,
        source: &[Span<'_>],
        len: usize,
    ) -> Result<()> {
        self.admit(common, self.may_request(), |sender, socket, common| {
            sender.send(socket, common, operation, source, len)
        })?;
        self.is_unflushed = true;
        Ok(())
    }

    pub(super) fn put_zcopy(
        &mut self,
        common: &mut Common,
        operation: Operation,
        source: &[Span<'static>],
        token: Option<u64>,
    ) -> Result<Posted> {
        let posted = self.admit(common, self.may_request(), |sender, socket, common| {
            sender.send_zcopy(socket, common, operation, &[], source);
            // Even a put that was copied must wait for earlier streams: its completion releases the
            // buffers of unsignalled puts.
            let outbox = &mut sender.outbox;
            if outbox.has_streams() { once_written(outbox, token) } else { Posted::Done(0) }
        })?;
        self.is_unflushed = true;
        Ok(posted)
    }

    pub(super) fn request(
        &mut self,
        common: &mut Common,
        operation: Operation,
        request: Request,
    ) -> Result<Posted> {
        self.admit(common, self.may_request(), |sender, socket, common| {
            sender.send(socket, common, operation, &[], 0)
        })?;
        self.await_reply(common, request);
        Ok(Posted::InProgress)
    }

    pub(super) fn flush(&mut self, common: &mut Common, token: u64) -> Result<Posted> {
        let has_updates = std::mem::take(&mut self.is_unflushed);
        if has_updates {
            self.await_reply(common, Request { token: None, awaits: Awaits::Acknowledgement });
        }
        let has_messages = self.has_undelivered();
        let mut sender = self.socket.sender();
        sender.begin_flush();
        if has_updates || has_messages && sender.outbox.has_room() {
            let operation = if has_updates { Operation::Flush } else { Operation::Ping };
            sender.outbox.push(&mut common.queues, &Head::new(operation, 0, None), &[]);
        }
        sender.write(&self.socket);
        let is_done = sender.outbox.is_idle()
            && self.flushes.is_empty()
            && self.replies_received == self.requests_sent
            && !has_messages;
        if !is_done {
            let confirmation = if has_updates {
                Confirmation::Reply
            } else {
                Confirmation::Acknowledgement(Awaited::Unwritten)
            };
            let (position, replies) = (sender.outbox.end(), self.requests_sent);
            let mut flush =
                Flush { token, position, replies, messages: self.messages, confirmation };
            flush.note_written(&sender.outbox);
            if has_messages && let Confirmation::Acknowledgement(awaited) = flush.confirmation {
                sender.awaited.get_or_insert(awaited);
            }
            self.flushes.push_back(flush);
        }
        sender.outbox.release(&mut common.queues);
        sender.ensure_timer(&self.socket, common);
        self.has_output = !sender.outbox.is_idle();
        if is_done {
            return self.flush_error.take().map_or(Ok(Posted::Done(0)), Err);
        }
        Ok(Posted::InProgress)
    }

    /// Whether the peer's host may lack a message.
    pub(super) fn has_undelivered(&mut self) -> bool {
        if self.delivered_messages < self.messages
            && self.socket.sender().is_delivered(&self.socket)
        {
            self.delivered_messages = self.messages;
        }
        self.delivered_messages < self.messages
    }

    /// The target executes operations in order, except that it reads a long get's bytes only as it
    /// sends them. So a fence waits only for gets.
    pub(super) fn fence(&mut self) {
        self.fence = self.latest_get;
    }

    pub(super) fn batch(&mut self, common: &mut Common, open: bool) {
        self.with_sender(common, |sender, socket, _| {
            sender.is_batching = open;
            if !open {
                sender.write(socket);
            }
        });
    }

    pub(super) fn cancel(&mut self, token: u64, events: &mut Events) {
        let is_it = |held: Option<u64>| held == Some(token);
        if let Some(stream) = self.inbox.stream.as_mut().filter(|stream| is_it(stream.token)) {
            (stream.token, stream.destination) = (None, Destination::Nowhere);
        } else if let Some(request) = self.requests.iter_mut().find(|request| is_it(request.token))
        {
            request.token = None;
            if let Awaits::Bytes { destination, .. } = &mut request.awaits {
                destination.clear();
            }
        } else if let Some(index) = self.flushes.iter().position(|flush| flush.token == token) {
            self.flushes.remove(index);
            // The next `report` finds what the other flushes wait for.
            self.socket.sender().awaited = None;
            self.socket.notify_worker();
        } else if !self.socket.sender().outbox.cancel(token) {
            return;
        }
        let cause = "the operation was cancelled; delivery is unknown";
        events.complete(token, Err(Error::new(Status::Canceled, cause)));
    }

    /// Completes everything that is in progress with `cause`. The outbox may still refer to user
    /// buffers.
    pub(super) fn fail_operations(
        &mut self,
        common: &mut Common,
        cause: &Error,
        events: &mut Events,
    ) {
        self.was_refused = false;
        self.report(common, events);
        let mut sender = self.socket.sender();
        sender.awaited = None;
        let tokens = (self.inbox.stream.take().and_then(|stream| stream.token).into_iter())
            .chain(self.requests.drain(..).filter_map(|request| request.token))
            .chain(sender.outbox.drain_tokens())
            .chain(self.flushes.drain(..).map(|flush| flush.token));
        tokens.for_each(|token| events.complete(token, Err(cause.clone())));
    }

    /// Writes what is queued, and says whether the kernel took anything.
    pub(super) fn write(&mut self, common: &mut Common) -> bool {
        self.with_sender(common, |sender, socket, _| sender.write(socket))
    }

    /// Reports what has completed, and returns idle buffers to the pools.
    pub(super) fn report(&mut self, common: &mut Common, events: &mut Events) {
        if !self.has_output && !self.was_refused && self.flushes.is_empty() {
            return self.release_requests(common);
        }
        let mut sender = self.socket.sender();
        let (endpoint, mut count) = (self.endpoint, 0);
        let report_sent = |count: &mut usize, events: &mut Events| {
            if *count > 0 {
                events.push(Event::Sent { endpoint, count: std::mem::take(count) });
            }
        };
        while let Some(mark) = sender.outbox.pop_passed() {
            match mark {
                Mark::Message => count += 1,
                Mark::Reply => self.unsent_replies -= 1,
                Mark::Token(token) => {
                    report_sent(&mut count, events);
                    events.complete(token, Ok(0));
                }
            }
        }
        report_sent(&mut count, events);
        sender.awaited = None;
        while let Some(flush) = self.flushes.front() {
            if flush.messages > self.delivered_messages
                && let Confirmation::Acknowledgement(awaited) = flush.confirmation
            {
                match awaited {
                    Awaited::Bytes(len) if len <= sender.delivered_bytes(&self.socket) => {}
                    Awaited::Unwritten if sender.outbox.has_written(flush.position) => {
                        self.flushes.iter_mut().for_each(|it| it.note_written(&sender.outbox));
                        continue;
                    }
                    _ => {
                        sender.awaited = Some(awaited);
                        break;
                    }
                }
            }
            if !sender.outbox.has_written(flush.position) || self.replies_received < flush.replies {
                break;
            }
            self.delivered_messages = self.delivered_messages.max(flush.messages);
            events.complete(flush.token, self.flush_error.take().map_or(Ok(0), Err));
            self.flushes.pop_front();
        }
        if self.was_refused && self.may_request() && sender.outbox.has_room() {
            self.was_refused = false;
            events.push(Event::Writable { endpoint });
        }
        sender.outbox.release(&mut common.queues);
        sender.ensure_timer(&self.socket, common);
        self.has_output = !sender.outbox.is_idle();
        drop(sender);
        self.release_requests(common);
    }

    fn release_requests(&mut self, common: &mut Common) {
        if self.requests.is_empty() && self.requests.capacity() > 0 {
            common.requests.reclaim(&mut self.requests);
        }
    }

    #[inline(always)]
    fn is_past_fence(&self) -> bool {
        self.replies_received >= self.fence
    }

    /// Puts check this too, which bounds the flushes that can follow them.
    fn may_request(&self) -> bool {
        self.is_past_fence() && self.requests_sent - self.replies_received < MAX_REQUESTS as u64
    }

    fn await_reply(&mut self, common: &mut Common, request: Request) {
        if self.requests.capacity() == 0 {
            self.requests = common.requests.take();
        }
        self.requests_sent += 1;
        if matches!(request.awaits, Awaits::Bytes { .. }) {
            self.latest_get = self.requests_sent;
        }
        self.requests.push_back(request);
    }
}

impl Flush {
    /// Records the byte count to wait for, once the kernel has taken all of the flush's data.
    fn note_written(&mut self, outbox: &Outbox) {
        if let Confirmation::Acknowledgement(awaited @ Awaited::Unwritten) = &mut self.confirmation
            && outbox.has_written(self.position)
        {
            *awaited = Awaited::Bytes(outbox.sent_bytes());
        }
    }
}

fn once_written(outbox: &mut Outbox, token: Option<u64>) -> Posted {
    if outbox.is_written() {
        return Posted::Done(0);
    }
    token.inspect(|&token| outbox.mark(Mark::Token(token)));
    Posted::InProgress
}
