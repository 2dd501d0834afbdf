//! A tcp interface: its connections, and the lists of those that have something to read or to
//! write.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use nix::sys::epoll::{EpollEvent, EpollFlags};
use rucx_ucs::{Error, Result, Status};

use super::common::{Awaits, Common, Request};
use super::connection::{Connection, Watched};
use super::control::Control;
use super::data_socket::DataSocket;
use super::frame::Operation;
use super::linger::LingeringSockets;
use super::poller::Poller;
use super::sys;
use crate::adaptive_spin::AdaptiveSpin;
use crate::link::{Link, Opaque};
use crate::services::Services;
use crate::transport::{Arrival, Events, PerEndpoint, Pieces, Remote, Transport};
use crate::{
    AtomicOp, Directions, EndpointId, Handoff, MemoryKind, Posted, RemoteKey, Span, SpanMut, Width,
};

/// Up to this many full sockets are simply tried again. With more, epoll says which has room.
const MAX_RETRIED: usize = 2;

pub(crate) struct Tcp {
    connections: PerEndpoint<Connection>,
    common: Common,
    poller: Poller,
    /// The connections that have frames to act on, or bytes to read.
    readable: VecDeque<EndpointId>,
    /// The connections whose outbox is not idle.
    sending: Vec<EndpointId>,
    closing: LingeringSockets,
    spin: AdaptiveSpin,
    /// Whether a message was sent since the last spin. Only then is a reply likely.
    has_sent: bool,
    /// The buffer with the payload that is held, once its connection has moved on, and the number of
    /// that hold.
    retired: Option<(Box<[u8]>, u64)>,
}

impl Tcp {
    pub(super) fn new(services: &Services) -> Result<Self> {
        let (buffers, queues, requests) = Default::default();
        let (regions, tick) = (services.regions.clone(), Instant::now());
        Ok(Self {
            connections: PerEndpoint::default(),
            common: Common { regions, buffers, queues, requests, round: 1, is_armed: false, tick },
            poller: Poller::new()?,
            readable: VecDeque::new(),
            sending: Vec::new(),
            closing: LingeringSockets::new(services.async_context.clone()),
            spin: AdaptiveSpin::default(),
            has_sent: false,
            retired: None,
        })
    }

    /// Runs an operation, and lists the connection if it has left data queued.
    #[inline(always)]
    fn post<T>(
        &mut self,
        endpoint: EndpointId,
        operation: impl FnOnce(&mut Connection, &mut Common) -> Result<T>,
    ) -> Result<T> {
        let connection = self.connections.require(endpoint)?;
        let outcome = operation(connection, &mut self.common);
        self.has_sent = true;
        if connection.has_output {
            list_as_sending(connection, &mut self.sending);
            if self.common.is_armed {
                self.poller.watch_room(connection, true);
            }
        }
        outcome
    }

    /// Writes and reports for every connection that has something queued. With `use_epoll`, a full
    /// socket is left alone until epoll has seen room.
    fn send_queued(&mut self, use_epoll: bool, events: &mut Events) -> bool {
        let mut moved = false;
        self.sending.retain(|&endpoint| {
            let Some(connection) = self.connections.get_mut(endpoint) else { return false };
            let awaits_epoll = use_epoll && connection.listing.watched == Watched::InputAndRoom;
            let has_more = connection.with_sender(&mut self.common, |sender, socket, common| {
                if sender.is_coalescing(common) {
                    return None;
                }
                if !(awaits_epoll && sender.outbox.is_stalled()) {
                    moved |= sender.write(socket);
                }
                Some(sender.has_more(socket))
            });
            connection.report(&mut self.common, events);
            let Some(has_more) = has_more else {
                // Report work, so that the caller calls `progress` again.
                moved = true;
                return true;
            };
            if use_epoll || !has_more {
                self.poller.watch_room(connection, has_more);
            }
            connection.listing.as_sending = has_more;
            has_more
        });
        moved
    }

    fn ask_epoll(&mut self, may_send: bool) -> bool {
        let mut ready = [EpollEvent::empty(); 64];
        let mut moved = false;
        // The last round ended during the first connection's turn, so move it to the back.
        self.readable.rotate_left(self.readable.len().min(1));
        for event in self.poller.ready(&mut ready) {
            let Some((_, connection)) = self.connections.at_mut(event.data() as usize) else {
                continue;
            };
            if may_send && event.events().contains(EpollFlags::EPOLLOUT) {
                moved |= connection.write(&mut self.common);
            }
            if event.events() != EpollFlags::EPOLLOUT {
                connection.expect_bytes();
                list_as_readable(connection, &mut self.readable);
                self.poller.note_input(connection);
            }
        }
        moved
    }

    #[inline]
    fn find_input(&mut self, may_send: bool) -> bool {
        if let Some(connection) = self.poller.direct().and_then(|it| self.connections.get_mut(it))
            && !connection.listing.as_readable
        {
            let found = connection.poll(&mut self.common);
            if found {
                list_as_readable(connection, &mut self.readable);
            }
            self.poller.note_direct_read(connection, found);
        }
        self.poller.watches_any() && self.ask_epoll(may_send)
    }

    /// Spins for the reply to what was sent last, and returns whether any input came.
    fn spin_for_reply(&mut self) -> bool {
        if !std::mem::take(&mut self.has_sent) || !self.sending.is_empty() {
            return false;
        }
        let mut spin = self.spin;
        let has_input = spin.until(Instant::now, || {
            self.find_input(false);
            !self.readable.is_empty()
        });
        self.spin = spin;
        has_input
    }

    /// Keeps the payload that is held, if any, from the reads that follow.
    #[inline(always)]
    fn protect_held(&mut self, events: &mut Events) {
        if events.held.is_some() || self.retired.is_some() {
            self.review_held(events);
        }
    }

    #[cold]
    fn review_held(&mut self, events: &mut Events) {
        let hold = events.held.map(|_| events.holds);
        if let Some((mut buffer, _)) = self.retired.take_if(|retired| Some(retired.1) != hold) {
            self.common.buffers.reclaim(&mut buffer);
        }
        if self.retired.is_none()
            && let Some(connection) = events.held.and_then(|it| self.connections.get_mut(it))
        {
            self.retired = Some((connection.swap_buffer(&mut self.common, events), events.holds));
        }
    }

    /// Takes the connection whose turn is over off the front of `readable`.
    fn end_turn(&mut self) {
        let front = self.readable.pop_front();
        let Some(connection) = front.and_then(|endpoint| self.connections.get_mut(endpoint)) else {
            return;
        };
        connection.listing.as_readable = false;
        if connection.reading.has_ended {
            self.poller.forget(connection);
        } else if connection.needs_reading() {
            // No event will come, so it is read until it is empty.
            connection.expect_bytes();
            list_as_readable(connection, &mut self.readable);
        }
    }
}

#[inline(always)]
fn list_as_sending(connection: &mut Connection, sending: &mut Vec<EndpointId>) {
    if !std::mem::replace(&mut connection.listing.as_sending, true) {
        sending.push(connection.endpoint);
    }
}

fn list_as_readable(connection: &mut Connection, readable: &mut VecDeque<EndpointId>) {
    if !std::mem::replace(&mut connection.listing.as_readable, true) {
        readable.push_back(connection.endpoint);
    }
}

impl Transport for Tcp {
    fn attach(&mut self, endpoint: EndpointId, link: Link, _: Opaque) -> Result<()> {
        let socket = link.handler::<DataSocket>().ok_or(Status::NotConnected)?;
        sys::tune(&socket.stream);
        let mut connection = Connection::new(endpoint, socket, link);
        self.poller.watch(&mut connection).inspect_err(|_| connection.link.abort())?;
        self.connections.insert(endpoint, connection);
        Ok(())
    }

    /// The async thread has written or read for the worker, or has seen a flush delivered.
    fn notice(&mut self, endpoint: EndpointId, _: Opaque, events: &mut Events) {
        let Some(connection) = self.connections.get_mut(endpoint) else { return };
        connection.socket.take_notice();
        connection.report(&mut self.common, events);
        connection.reading.has_backlog = true;
        if connection.needs_reading() {
            connection.expect_bytes();
            list_as_readable(connection, &mut self.readable);
        }
    }

    fn has_undelivered(&mut self, endpoint: EndpointId) -> bool {
        self.connections.get_mut(endpoint).is_some_and(Connection::has_undelivered)
    }

    fn peer_gone(&mut self, endpoint: EndpointId, error: Error, events: &mut Events) {
        let Some(connection) = self.connections.get_mut(endpoint) else {
            return events.down(endpoint, error);
        };
        connection.note_link_end(error);
        list_as_readable(connection, &mut self.readable);
    }

    fn close(&mut self, endpoint: EndpointId, cause: &Error, events: &mut Events) {
        self.protect_held(events);
        let Some(mut connection) = self.connections.remove(endpoint) else { return };
        self.poller.forget(&mut connection);
        let is_orderly = cause.status() == Status::Canceled;
        if is_orderly {
            connection.write(&mut self.common);
        }
        connection.fail_operations(&mut self.common, cause, events);
        let Connection { socket, link, reading, .. } = connection;
        socket.receiver().close();
        // Send the delayed ACK now, since the peer's flush may be waiting for it.
        sys::acknowledge_now(&socket.stream);

        let mut sender = socket.sender();
        // Completed sends are still delivered after an abort, unless the peer has broken the
        // protocol or gone.
        let lingers = sender.can_write(&socket) && (is_orderly || !reading.has_ended);
        sender.outbox.withdraw_streams();
        let closing =
            Control::Closing { len: sender.outbox.total_bytes(), silence: socket.total_silence() };
        if !(lingers && is_orderly) {
            sender.outbox.discard();
        }
        sender.has_stopped = !lingers;
        drop(sender);

        // The goodbye goes first, so that the peer stops writing and takes in the rest.
        socket.send_control(closing);
        if !is_orderly {
            link.abort();
        }
        drop(link);
        if lingers {
            self.closing.add(socket);
        } else {
            // A forked child may hold a copy. This fails only if the connection is gone already.
            _ = socket.stream.shutdown(Shutdown::Write);
        }
    }

    fn progress(&mut self, directions: Directions, events: &mut Events) -> bool {
        if self.poller.is_empty() && self.readable.is_empty() && self.sending.is_empty() {
            return false;
        }
        self.protect_held(events);
        self.common.round += 1;
        let (may_send, may_receive) =
            (directions.contains(Directions::SEND), directions.contains(Directions::RECEIVE));
        let mut moved = false;
        if may_send && !self.sending.is_empty() {
            moved = self.send_queued(may_receive && self.sending.len() > MAX_RETRIED, events);
        }
        if may_receive {
            moved |= self.find_input(may_send);
        }
        moved || !self.readable.is_empty()
    }

    #[inline]
    fn next_message(&mut self, events: &mut Events) {
        self.protect_held(events);
        let (endpoint, message) = loop {
            let Some(&endpoint) = self.readable.front() else { return };
            if let Some(connection) = self.connections.get_mut(endpoint) {
                let message = connection.next_message(&mut self.common, events);
                if connection.has_output {
                    list_as_sending(connection, &mut self.sending);
                }
                if let Some(message) = message {
                    break (endpoint, message);
                }
            }
            self.end_turn();
        };
        let Some(connection) = self.connections.get_mut(endpoint) else { return };
        let resident = connection.inbox.inline(message.resident);
        events.present(Arrival {
            endpoint,
            id: message.id,
            header: message.header,
            len: message.len,
            resident,
        });
    }

    fn receive_rest(
        &mut self,
        endpoint: EndpointId,
        destination: Pieces,
        token: u64,
    ) -> Result<Posted> {
        self.connections.require(endpoint)?.receive_rest(destination, token)
    }

    fn redirect_rest(&mut self, endpoint: EndpointId, token: u64, destination: SpanMut<'static>) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.inbox.redirect(token, destination);
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn arm(&mut self, events: &mut Events) -> Result<bool> {
        self.protect_held(events);
        if self.spin_for_reply() {
            return Ok(false);
        }
        if let Some(connection) = self.poller.direct().and_then(|it| self.connections.get_mut(it)) {
            self.poller.watch(connection)?;
        }
        self.poller.note_sleep();
        self.common.is_armed = true;
        self.send_queued(true, events);
        Ok(self.readable.is_empty())
    }

    fn disarm(&mut self) {
        self.common.is_armed = false;
    }

    fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff> {
        self.post(endpoint, |it, common| it.message(common, id, header, payload, len))
    }

    fn am_zcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        prefix: &[u8],
        payload: &[Span<'static>],
        token: u64,
    ) -> Result<Posted> {
        let operation = Operation::Message { id, header };
        self.post(endpoint, |it, common| {
            it.message_zcopy(common, operation, prefix, payload, token)
        })
    }

    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'_>],
        remote: Remote<'_>,
    ) -> Result<()> {
        let operation = Operation::Put { place: remote.into(), immediate: None };
        self.post(endpoint, |it, common| it.update(common, operation, source, remote.len))
    }

    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'static>],
        remote: Remote<'_>,
        immediate: Option<u32>,
        token: Option<u64>,
    ) -> Result<Posted> {
        let operation = Operation::Put { place: remote.into(), immediate };
        self.post(endpoint, |it, common| it.put_zcopy(common, operation, source, token))
    }

    fn get(
        &mut self,
        endpoint: EndpointId,
        destination: Pieces,
        remote: Remote<'_>,
        _: bool,
        token: u64,
    ) -> Result<Posted> {
        let operation = Operation::Get { place: remote.into(), len: remote.len };
        let request =
            Request { token: Some(token), awaits: Awaits::Bytes { len: remote.len, destination } };
        self.post(endpoint, |it, common| it.request(common, operation, request))
    }

    fn atomic(
        &mut self,
        endpoint: EndpointId,
        op: AtomicOp,
        width: Width,
        remote: Remote<'_>,
        token: Option<u64>,
    ) -> Result<Posted> {
        let operation =
            Operation::Atomic { place: remote.into(), op, width, fetch: token.is_some() };
        self.post(endpoint, |it, common| match token {
            Some(_) => it.request(common, operation, Request { token, awaits: Awaits::Value }),
            None => it.update(common, operation, &[], 0).map(|()| Posted::Done(0)),
        })
    }

    fn reaches(&mut self, _: EndpointId, key: &RemoteKey) -> bool {
        key.kind() == MemoryKind::Host
    }

    fn flush(&mut self, endpoint: EndpointId, token: u64) -> Result<Posted> {
        self.post(endpoint, |it, common| it.flush(common, token))
    }

    fn fence(&mut self, endpoint: EndpointId) -> Result<()> {
        self.connections.require(endpoint).map(Connection::fence)
    }

    fn batch(&mut self, endpoint: EndpointId, open: bool) -> Result<()> {
        self.post(endpoint, |it, common| {
            it.batch(common, open);
            Ok(())
        })
    }

    fn cancel(&mut self, endpoint: EndpointId, token: u64, events: &mut Events) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.cancel(token, events);
        }
    }
}
