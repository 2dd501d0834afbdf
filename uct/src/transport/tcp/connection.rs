//! One peer: the operations posted to it, and when their bytes go to the kernel.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::fork::CloseOnFork;
use rucx_ucs::{Error, Result, Status};

use super::bulk::Bulk;
use super::frame::{Head, MAX_REQUESTS, Operation};
use super::inbox::{Destination, Inbox};
use super::outbox::{COALESCE_BYTES, Mark, Outbox, Queues};
use super::pace::Pace;
use super::pool::Pool;
use crate::link::Link;
use crate::memory::Registry;
use crate::transport::{Events, Pieces};
use crate::{EndpointId, Event, Handoff, Posted, Span};

/// From this size on, a frame that is written at once is not copied first.
const WRITE_THROUGH_BYTES: usize = 4 << 10;
/// Beyond this size, a zcopy operation goes as a stream, which spares the receiver a copy.
const UNSTREAMED_BYTES: usize = 64 << 10;

/// What the connections of an interface have in common.
pub(super) struct Common {
    pub(super) regions: Arc<Registry>,
    pub(super) buffers: Pool<Box<[u8]>>,
    pub(super) queues: Pool<Queues>,
    pub(super) requests: Pool<VecDeque<Request>>,
    /// Counts the calls of `progress`.
    pub(super) round: u64,
    /// Whether the worker may be asleep, so that no `progress` is coming.
    pub(super) is_armed: bool,
}

/// A get, a fetching atomic or a flush that awaits its reply.
pub(super) struct Request {
    /// `None` once it is cancelled, and for a flush.
    pub(super) token: Option<u64>,
    pub(super) awaits: Awaits,
}

pub(super) enum Awaits {
    Bytes { len: usize, destination: Pieces },
    Value,
    Acknowledgement,
}

/// Completes once this much has been written and this many replies have come.
struct Flush {
    token: u64,
    position: u64,
    replies: u64,
}

/// What the interface has noted about a connection.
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
    /// Why the control connection ended, if it has.
    pub(super) farewell: Option<Error>,
    /// Whether there are replies that no write has been tried for.
    pub(super) has_new_replies: bool,
    /// The first put or atomic that this side has refused since the peer's last flush.
    pub(super) refusal: Option<Status>,
}

pub(super) struct Connection {
    pub(super) endpoint: EndpointId,
    pub(super) socket: CloseOnFork<TcpStream>,
    pub(super) link: Link,
    pub(super) listing: Listing,

    pub(super) outbox: Outbox,
    write_failed: bool,
    is_batching: bool,
    was_refused: bool,
    pace: Pace,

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
    pub(super) fn new(endpoint: EndpointId, socket: CloseOnFork<TcpStream>, link: Link) -> Self {
        Self {
            endpoint,
            socket,
            link,
            listing: Listing::default(),
            outbox: Outbox::default(),
            write_failed: false,
            is_batching: false,
            was_refused: false,
            pace: Pace::new(Instant::now()),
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

    #[inline(always)]
    pub(super) fn message(
        &mut self,
        common: &mut Common,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff> {
        self.admit(self.has_room())?;
        self.send(common, Operation::Message { id, header }, payload, len);
        if self.outbox.is_written() {
            return Ok(Handoff::Done);
        }
        self.outbox.mark(Mark::Message);
        Ok(Handoff::Queued)
    }

    pub(super) fn message_zcopy(
        &mut self,
        common: &mut Common,
        operation: Operation,
        prefix: &[u8],
        payload: &[Span<'static>],
        token: u64,
    ) -> Result<Posted> {
        self.admit(self.has_room())?;
        self.send_lent(common, operation, prefix, payload);
        Ok(self.once_written(Some(token)))
    }

    /// A put or an atomic that has no reply.
    pub(super) fn update(
        &mut self,
        common: &mut Common,
        operation: Operation,
        source: &[Span<'_>],
        len: usize,
    ) -> Result<()> {
        self.admit(self.may_request())?;
        self.is_unflushed = true;
        self.send(common, operation, source, len);
        Ok(())
    }

    pub(super) fn put_zcopy(
        &mut self,
        common: &mut Common,
        operation: Operation,
        source: &[Span<'static>],
        token: Option<u64>,
    ) -> Result<Posted> {
        self.admit(self.may_request())?;
        self.is_unflushed = true;
        self.send_lent(common, operation, &[], source);
        // Even a put that was copied must wait for earlier streams: its completion frees them.
        Ok(if self.outbox.has_streams() { self.once_written(token) } else { Posted::Done(0) })
    }

    pub(super) fn request(
        &mut self,
        common: &mut Common,
        operation: Operation,
        request: Request,
    ) -> Result<Posted> {
        self.admit(self.may_request())?;
        self.await_reply(common, request);
        self.send(common, operation, &[], 0);
        Ok(Posted::InProgress)
    }

    pub(super) fn flush(&mut self, common: &mut Common, token: u64) -> Result<Posted> {
        self.pace.note_pause();
        if std::mem::take(&mut self.is_unflushed) {
            self.await_reply(common, Request { token: None, awaits: Awaits::Acknowledgement });
            self.outbox.push(&mut common.queues, &Head::new(Operation::Flush, 0, None), &[]);
        }
        self.write();
        if self.outbox.is_idle()
            && self.flushes.is_empty()
            && self.replies_received == self.requests_sent
        {
            return self.flush_error.take().map_or(Ok(Posted::Done(0)), Err);
        }
        self.flushes.push_back(Flush {
            token,
            position: self.outbox.end(),
            replies: self.requests_sent,
        });
        Ok(Posted::InProgress)
    }

    /// The target does all in order, except that it reads a long get's bytes only as it sends them.
    pub(super) fn fence(&mut self) {
        self.fence = self.latest_get;
    }

    pub(super) fn batch(&mut self, open: bool) {
        self.is_batching = open;
        if !open {
            self.write();
        }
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
        } else if !self.outbox.cancel(token) {
            return;
        }
        let cause = "the operation was cancelled; delivery is unknown";
        events.complete(token, Err(Error::new(Status::Canceled, cause)));
    }

    /// Completes everything that is in progress with `cause`. The outbox may still hold loans.
    pub(super) fn fail_operations(
        &mut self,
        common: &mut Common,
        cause: &Error,
        events: &mut Events,
    ) {
        self.was_refused = false;
        self.report(common, events);
        let tokens = (self.inbox.stream.take().and_then(|stream| stream.token).into_iter())
            .chain(self.requests.drain(..).filter_map(|request| request.token))
            .chain(self.outbox.drain_tokens())
            .chain(self.flushes.drain(..).map(|flush| flush.token));
        tokens.for_each(|token| events.complete(token, Err(cause.clone())));
    }

    /// Whether anything may be written. A write to a socket that the peer has closed would have its
    /// kernel drop what it has yet to send us.
    #[inline]
    pub(super) fn can_write(&self) -> bool {
        !self.write_failed && !self.link.has_ended()
    }

    /// Writes what is queued, and says whether the kernel took anything.
    pub(super) fn write(&mut self) -> bool {
        if self.outbox.is_written() || !self.can_write() {
            return false;
        }
        let outcome = self.outbox.write(&self.socket);
        self.note_write(outcome.map(drop));
        outcome == Ok(true)
    }

    /// Whether this `progress` is to leave what is queued for a later one.
    pub(super) fn is_gathering(&mut self, common: &Common) -> bool {
        if common.is_armed {
            self.pace.note_pause();
        }
        self.pace.holds_through(common.round, Instant::now)
            && !self.outbox.is_written()
            && !self.outbox.is_stalled()
            && !self.outbox.has_streams()
    }

    /// Reports what has completed, and hands idle memory back.
    pub(super) fn report(&mut self, common: &mut Common, events: &mut Events) {
        let (endpoint, mut count) = (self.endpoint, 0);
        let report_sent = |count: &mut usize, events: &mut Events| {
            if *count > 0 {
                events.push(Event::Sent { endpoint, count: std::mem::take(count) });
            }
        };
        while let Some(mark) = self.outbox.pop_passed() {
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
        while let Some(flush) = self.flushes.pop_front_if(|flush| {
            self.outbox.has_written(flush.position) && self.replies_received >= flush.replies
        }) {
            events.complete(flush.token, self.flush_error.take().map_or(Ok(0), Err));
        }
        if self.was_refused && self.may_request() {
            self.was_refused = false;
            events.push(Event::Writable { endpoint });
        }
        self.outbox.release(&mut common.queues);
        if self.requests.is_empty() && self.requests.capacity() > 0 {
            common.requests.reclaim(&mut self.requests);
        }
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.outbox.has_room() && self.replies_received >= self.fence
    }

    /// Puts ask this too, which bounds the flushes that can follow them.
    fn may_request(&self) -> bool {
        self.has_room() && self.requests_sent - self.replies_received < MAX_REQUESTS as u64
    }

    #[inline(always)]
    fn admit(&mut self, has_room: bool) -> Result<()> {
        if has_room {
            return Ok(());
        }
        self.was_refused = true;
        Err(Status::NoResource.into())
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

    /// Sends a frame with `len` inline bytes, now or soon.
    #[inline(always)]
    fn send(&mut self, common: &mut Common, operation: Operation, inline: &[Span<'_>], len: usize) {
        let head = Head::new(operation, len, None);
        if self.should_wait(common, len) {
            self.outbox.push(&mut common.queues, &head, inline);
        } else {
            self.send_now(common, &head, inline, len);
        }
    }

    #[inline(always)]
    fn should_wait(&mut self, common: &Common, len: usize) -> bool {
        let may_wait = self.pace.holds_operation(common.round, Instant::now) && !common.is_armed;
        if self.outbox.is_stalled() {
            return true;
        }
        self.outbox.unsent_bytes() + 2 * len < COALESCE_BYTES && (self.is_batching || may_wait)
    }

    fn send_now(&mut self, common: &mut Common, head: &Head, inline: &[Span<'_>], len: usize) {
        if len > COALESCE_BYTES / 4 {
            self.write();
        }
        if len >= WRITE_THROUGH_BYTES && self.outbox.is_written() && self.can_write() {
            let outcome = self.outbox.write_through(&mut common.queues, &self.socket, head, inline);
            self.note_write(outcome);
        } else {
            self.outbox.push(&mut common.queues, head, inline);
            self.write();
            self.outbox.release(&mut common.queues);
        }
    }

    /// Sends `prefix` and `payload` in one frame if they fit, and otherwise `payload` as a stream.
    fn send_lent(
        &mut self,
        common: &mut Common,
        operation: Operation,
        prefix: &[u8],
        payload: &[Span<'static>],
    ) {
        let len = payload.iter().map(Span::len).sum::<usize>();
        if prefix.len() + len <= UNSTREAMED_BYTES {
            let mut pieces = smallvec::SmallVec::<[Span<'_>; 17]>::new();
            pieces.push(prefix.into());
            pieces.extend_from_slice(payload);
            return self.send(common, operation, &pieces, prefix.len() + len);
        }
        let head = Head::new(operation, prefix.len(), Some(len));
        self.outbox.push(&mut common.queues, &head, &[prefix.into()]);
        self.outbox.push_stream(Bulk::lent(payload, len));
        if !self.outbox.is_stalled() && !self.is_batching {
            self.write();
            self.outbox.release(&mut common.queues);
        }
    }

    fn once_written(&mut self, token: Option<u64>) -> Posted {
        if self.outbox.is_written() {
            return Posted::Done(0);
        }
        token.inspect(|&token| self.outbox.mark(Mark::Token(token)));
        Posted::InProgress
    }

    fn note_write(&mut self, outcome: nix::Result<()>) {
        self.pace.note_write(Instant::now());
        if let Err(errno) = outcome {
            rucx_ucs::log!(debug, %errno, "cannot write to a tcp peer");
            self.write_failed = true;
            self.report_loss();
        }
    }

    /// Has the peer fail the control connection, in case it does not know that the data socket is
    /// gone. If it closed the socket itself, its goodbye is on the way and settles the matter.
    pub(super) fn report_loss(&self) {
        if let Err(error) = self.link.send(Default::default()) {
            rucx_ucs::log!(debug, %error, "cannot tell a tcp peer of a lost connection");
        }
    }
}
