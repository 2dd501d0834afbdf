//! What a connection does with the frames that arrive. Each access is checked against the region
//! table before any memory is touched.

use rucx_ucs::{Error, Result, Status};

use super::bulk::Bulk;
use super::common::{Awaits, Common, Request};
use super::connection::Connection;
use super::control::Control;
use super::frame::{self, Frame, Head, MAX_REQUESTS, Operation, Place, violation};
use super::inbox::{Destination, Purpose, Read, Stream};
use super::outbox::Mark;
use crate::transport::{Events, Pieces};
use crate::{Access, Event, Posted, SpanMut, Target};

/// The most reads in one turn of a connection.
const MAX_READS: u8 = 8;
/// A get up to this size is copied, so that many replies share a system call.
const COPIED_GET_BYTES: usize = 16 << 10;

/// A message whose `resident` bytes end the frame that was taken last.
pub(super) struct Message {
    pub(super) id: u8,
    pub(super) header: u64,
    pub(super) len: usize,
    pub(super) resident: usize,
}

impl Connection {
    /// Lets the next `next_message` read.
    pub(super) fn expect_bytes(&mut self) {
        self.reading.reads_left = MAX_READS;
    }

    /// Reads once, and says whether `next_message` now has something to do.
    #[inline]
    pub(super) fn poll(&mut self, common: &mut Common) -> bool {
        self.expect_bytes();
        // If this allocation failed, it fails again in `next_message`, which reports it.
        let found = !self.reading.has_ended && self.read(common).unwrap_or(true);
        if !found {
            self.inbox.release(&mut common.buffers);
        }
        found
    }

    /// Notes that the control connection has ended. Data that the peer had sent is still delivered.
    pub(super) fn note_link_end(&mut self, error: Error) {
        self.reading.link_error = Some(error);
        self.expect_bytes();
    }

    /// Whether the connection is to end as soon as its socket is empty. After a timeout no FIN will
    /// come; it comes only from a peer that closed or died.
    fn is_abandoned(&self) -> bool {
        let ends_itself = |status| matches!(status, Status::NotConnected | Status::ConnectionReset);
        self.reading.link_error.as_ref().is_some_and(|error| !ends_itself(error.status()))
    }

    /// Whether the next read has something to report, that epoll does not know of.
    pub(super) fn needs_reading(&mut self) -> bool {
        let reading = &mut self.reading;
        reading.has_backlog = reading.has_backlog && self.socket.receiver().has_backlog();
        reading.has_backlog || self.is_abandoned()
    }

    /// Acts on what has arrived, up to the next message. `None` ends this connection's turn.
    #[inline(always)]
    pub(super) fn next_message(
        &mut self,
        common: &mut Common,
        events: &mut Events,
    ) -> Option<Message> {
        let message = self.advance(common, events).unwrap_or_else(|error| {
            self.give_up(error, events);
            None
        });
        if std::mem::take(&mut self.reading.has_new_replies) {
            self.with_sender(common, |sender, socket, common| {
                if !sender.outbox.is_stalled() {
                    sender.write(socket);
                    sender.outbox.release(&mut common.queues);
                }
            });
        }
        if message.is_none() {
            self.end_turn(common, events);
        }
        message
    }

    /// Sets the destination of the current message's stream.
    pub(super) fn receive_rest(&mut self, destination: Pieces, token: u64) -> Result<Posted> {
        let stream = self.inbox.stream.as_mut().ok_or(Status::NoMessage)?;
        (stream.destination, stream.token) = (Destination::User(destination), Some(token));
        // Its bytes were probably sent along with the frame.
        self.reading.reads_left = self.reading.reads_left.max(1);
        Ok(Posted::InProgress)
    }

    /// Moves the inbox to another buffer, and returns the one with the latest message.
    pub(super) fn swap_buffer(&mut self, common: &mut Common, events: &mut Events) -> Box<[u8]> {
        let (buffer, outcome) = self.inbox.swap_buffer(&mut common.buffers);
        outcome.unwrap_or_else(|error| self.give_up(error, events));
        buffer
    }

    #[cold]
    fn give_up(&mut self, error: Error, events: &mut Events) {
        self.reading.has_ended = true;
        self.reading.link_error = None;
        self.inbox.discard();
        events.down(self.endpoint, error);
    }

    fn end_turn(&mut self, common: &mut Common, events: &mut Events) {
        self.inbox.release(&mut common.buffers);
        self.report(common, events);
        if self.reading.has_ended
            && let Some(error) = self.reading.link_error.take()
        {
            events.down(self.endpoint, self.socket.receiver().final_status(error));
        }
    }

    #[inline(always)]
    fn advance(&mut self, common: &mut Common, events: &mut Events) -> Result<Option<Message>> {
        loop {
            if self.inbox.stream.is_some() {
                if let Some((stream, final_status)) = self.inbox.feed_stream()? {
                    self.end_stream(stream, final_status, events);
                    continue;
                }
            } else if let Some(frame) = self.inbox.take_frame()? {
                let Operation::Message { id, header } = frame.operation else {
                    self.serve(frame, common, events)?;
                    continue;
                };
                if let Some(len) = frame.stream {
                    self.inbox.stream =
                        Some(Stream::new(len, Purpose::Message, Destination::Nowhere, None));
                }
                let len = frame.inline + frame.stream.unwrap_or(0);
                return Ok(Some(Message { id, header, len, resident: frame.inline }));
            }
            if self.reading.reads_left == 0 || self.reading.has_ended || !self.read(common)? {
                return Ok(None);
            }
        }
    }

    /// Says whether anything came, the end included.
    #[inline]
    fn read(&mut self, common: &mut Common) -> Result<bool> {
        let read = match self.inbox.read(&mut common.buffers, &self.socket)? {
            Read::Nothing if self.is_abandoned() => Read::End,
            read => read,
        };
        self.reading.reads_left = if read == Read::Full { self.reading.reads_left - 1 } else { 0 };
        if read == Read::End {
            self.reading.has_ended = true;
            // The peer may not have noticed. If it closed the socket itself, its goodbye takes
            // precedence.
            self.socket.send_control(Control::Lost);
        }
        Ok(read != Read::Nothing)
    }

    fn serve(&mut self, frame: Frame, common: &mut Common, events: &mut Events) -> Result<()> {
        match frame.operation {
            Operation::Put { place, immediate } => {
                let target =
                    resolve(common, place, frame.stream.unwrap_or(frame.inline), Access::WRITE);
                let Some(len) = frame.stream else {
                    let bytes = self.inbox.inline(frame.inline);
                    let outcome = target.and_then(|it| it.with(|mut range| range.copy_from(bytes)));
                    self.end_put(outcome, immediate, events);
                    return Ok(());
                };
                let mut stream =
                    Stream::new(len, Purpose::Put { immediate }, Destination::Nowhere, None);
                match target.and_then(in_host_memory) {
                    Ok(target) => stream.destination = Destination::Region(target),
                    Err(error) => stream.refusal = Some(error),
                }
                self.inbox.stream = Some(stream);
                Ok(())
            }
            Operation::Get { place, len } => {
                self.make_room_for_reply(common, events)?;
                let target = resolve(common, place, len, Access::READ).and_then(in_host_memory);
                if let Err(error) = target.and_then(|target| self.reply_with_bytes(common, target))
                {
                    self.reply(common, Err(error.status()));
                }
                Ok(())
            }
            Operation::Atomic { place, op, width, fetch } => {
                let target = resolve(common, place, width.bytes(), Access::ATOMIC);
                let old = target.and_then(|target| target.with(|mut word| word.apply(op, width)));
                if fetch {
                    self.make_room_for_reply(common, events)?;
                    self.reply(common, old.map_err(|error| error.status()));
                } else {
                    self.end_put(old.map(drop), None, events);
                }
                Ok(())
            }
            Operation::Flush => {
                self.make_room_for_reply(common, events)?;
                let outcome = self.reading.refusal.take().map_or(Ok(0), Err);
                self.reply(common, outcome);
                Ok(())
            }
            Operation::Reply { status, value } => {
                self.take_reply(&frame, frame::outcome(status).map(|()| value), events)
            }
            Operation::Ping => {
                let outbox = &mut self.socket.sender().outbox;
                // With a full outbox no pong is needed: that data carries the ACK too.
                if outbox.has_room() {
                    outbox.push(&mut common.queues, &Head::new(Operation::Pong, 0, None), &[]);
                    self.reading.has_new_replies = true;
                }
                Ok(())
            }
            // The flushes are checked at the end of this connection's turn.
            Operation::Pong => Ok(()),
            Operation::Message { .. } => unreachable!("messages go to the caller"),
        }
    }

    fn end_put(&mut self, outcome: Result<()>, immediate: Option<u32>, events: &mut Events) {
        match (outcome, immediate) {
            (Ok(()), None) => {}
            (Ok(()), Some(value)) => {
                events.push(Event::Immediate { endpoint: self.endpoint, value })
            }
            (Err(error), _) => {
                rucx_ucs::log!(debug, %error, "refused a tcp peer's access");
                self.reading.refusal.get_or_insert(error.status());
            }
        }
    }

    fn end_stream(&mut self, stream: Stream, final_status: Result<()>, events: &mut Events) {
        match (stream.purpose, stream.refusal) {
            (Purpose::Put { .. }, Some(error)) => self.end_put(Err(error), None, events),
            (Purpose::Put { immediate }, None) => {
                self.end_put(Ok(()), immediate.filter(|_| final_status.is_ok()), events);
            }
            (purpose, refusal) => {
                self.replies_received += u64::from(matches!(purpose, Purpose::Reply));
                if let Some(token) = stream.token {
                    events.complete(token, refusal.map_or(final_status, Err).map(|()| 0));
                }
            }
        }
    }

    /// The request stays queued if the reply does not fit it, so that `close` completes it.
    fn take_reply(
        &mut self,
        frame: &Frame,
        outcome: Result<u64>,
        events: &mut Events,
    ) -> Result<()> {
        let fits = |request: &mut Request| match request.awaits {
            Awaits::Bytes { len, .. } if outcome.is_ok() => {
                frame.stream.unwrap_or(frame.inline) == len
            }
            _ => frame.inline == 0 && frame.stream.is_none(),
        };
        let Request { token, awaits } = self
            .requests
            .pop_front_if(fits)
            .ok_or_else(|| violation("sent a reply that fits no request"))?;
        let outcome = match (awaits, frame.stream, outcome) {
            (Awaits::Bytes { destination, .. }, Some(len), _) => {
                let destination = Destination::User(destination);
                self.inbox.stream = Some(Stream::new(len, Purpose::Reply, destination, token));
                return Ok(());
            }
            (Awaits::Bytes { mut destination, .. }, None, Ok(_)) => {
                SpanMut::scatter(&mut destination, self.inbox.inline(frame.inline)).map(|()| 0)
            }
            (Awaits::Acknowledgement, _, Err(error)) => {
                Err(self.flush_error.get_or_insert(error).clone())
            }
            (_, _, outcome) => outcome,
        };
        self.replies_received += 1;
        token.inspect(|&token| events.complete(token, outcome));
        Ok(())
    }

    fn make_room_for_reply(&mut self, common: &mut Common, events: &mut Events) -> Result<()> {
        if self.unsent_replies > MAX_REQUESTS {
            self.report(common, events);
        }
        if self.unsent_replies > MAX_REQUESTS {
            return Err(violation("has more requests outstanding than it may"));
        }
        Ok(())
    }

    fn reply_with_bytes(&mut self, common: &mut Common, target: Target) -> Result<()> {
        let (reply, len) = (Operation::Reply { status: Status::Ok, value: 0 }, target.len());
        let mut sender = self.socket.sender();
        let outbox = &mut sender.outbox;
        if len <= COPIED_GET_BYTES && outbox.has_room() {
            target.with(|range| {
                outbox.push(&mut common.queues, &Head::new(reply, len, None), &[range.as_span()]);
                Ok(())
            })?;
        } else {
            outbox.push(&mut common.queues, &Head::new(reply, 0, Some(len)), &[]);
            outbox.push_stream(Bulk::of_region(target));
        }
        outbox.mark(Mark::Reply);
        drop(sender);
        self.count_reply();
        Ok(())
    }

    fn reply(&mut self, common: &mut Common, outcome: Result<u64, Status>) {
        let (status, value) =
            outcome.map_or_else(|status| (status, 0), |value| (Status::Ok, value));
        let head = Head::new(Operation::Reply { status, value }, 0, None);
        let mut sender = self.socket.sender();
        sender.outbox.push(&mut common.queues, &head, &[]);
        sender.outbox.mark(Mark::Reply);
        drop(sender);
        self.count_reply();
    }

    fn count_reply(&mut self) {
        self.unsent_replies += 1;
        (self.has_output, self.reading.has_new_replies) = (true, true);
    }
}

fn resolve(common: &Common, place: Place, len: usize, rights: Access) -> Result<Target> {
    common.regions.resolve(place.region, place.offset, len, rights)
}

/// Refuses device memory, which cannot be passed to a socket call.
fn in_host_memory(target: Target) -> Result<Target> {
    target.with(|range| range.as_span().require_host())?;
    Ok(target)
}
