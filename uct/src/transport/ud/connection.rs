//! One ud endpoint: its reliable channel, and the events that it still has to report.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Status};

use super::control::{Control, Session};
use super::reliable::{Pool, ReliableChannel, WINDOW};
use super::send_queue::{Destination, SendQueue};
use crate::link::Link;
use crate::transport::Events;
use crate::{EndpointId, Event};

/// The most unacknowledged bytes that a closing side resends over the control connection.
const MAX_UNACKED_BYTES: usize = 16 << 10;

pub(super) struct Connection {
    pub(super) channel: ReliableChannel,
    pub(super) label: u64,
    peer_label: u64,
    destination: Destination,
    link: Link,
    cumulative_ack: Arc<AtomicU32>,
    /// How many messages have been reported as sent.
    reported: u64,
    /// Each flush in progress: how many messages must have been sent, and its token.
    flushes: VecDeque<(u64, u64)>,
    /// Whether a send found no resource since the last `Writable`.
    pub(super) blocked: bool,
    pub(super) batching: bool,
    /// Whether it is in the interface's list of those that are due.
    is_due: bool,
}

impl Connection {
    pub(super) fn new(link: Link, session: Session, failure_timeout: Duration) -> Self {
        Self {
            channel: ReliableChannel::new(session.ours, session.theirs, failure_timeout),
            label: session.ours.label,
            peer_label: session.theirs.label,
            destination: session.destination,
            link,
            cumulative_ack: session.cumulative_ack,
            reported: 0,
            flushes: VecDeque::new(),
            blocked: false,
            batching: false,
            is_due: false,
        }
    }

    /// Puts the connection on the list for the next round of service, unless it is there.
    #[inline]
    pub(super) fn schedule(&mut self, endpoint: EndpointId, due: &mut Vec<EndpointId>) {
        if !mem::replace(&mut self.is_due, true) {
            due.push(endpoint);
        }
    }

    /// Stages what the channel has to transmit, as far as the send queue has room.
    #[inline]
    pub(super) fn transmit(&mut self, now: Instant, send_queue: &mut SendQueue) {
        while send_queue.has_room()
            && let Some(datagram) = self.channel.poll_transmit(now)
        {
            send_queue.stage(&mut self.destination, datagram);
        }
    }

    /// Transmits, and with `events` reports. Says whether the connection stays on the list.
    #[inline]
    pub(super) fn serve(
        &mut self,
        endpoint: EndpointId,
        now: Instant,
        send_queue: &mut SendQueue,
        events: Option<&mut Events>,
    ) -> bool {
        self.cumulative_ack.store(self.channel.cumulative_ack(), Relaxed);
        self.transmit(now, send_queue);
        self.is_due = self.channel.wants_to_transmit() || events.is_none();
        if let Some(events) = events {
            self.report(endpoint, events);
        }
        self.is_due
    }

    /// Tells the caller what has been acknowledged.
    pub(super) fn report(&mut self, endpoint: EndpointId, events: &mut Events) {
        let count = self.channel.poll_acknowledged();
        if count > 0 {
            self.reported += count as u64;
            events.push(Event::Sent { endpoint, count });
        }
        while let Some((_, token)) = self.flushes.pop_front_if(|flush| flush.0 <= self.reported) {
            events.complete(token, Ok(0));
        }
        if self.channel.unacknowledged() < WINDOW && mem::take(&mut self.blocked) {
            events.push(Event::Writable { endpoint });
        }
    }

    /// Starts a flush, unless nothing is unacknowledged.
    pub(super) fn flush(&mut self, token: u64) -> bool {
        let waiting = self.channel.unreported() as u64;
        if waiting > 0 {
            self.flushes.push_back((self.reported + waiting, token));
        }
        waiting > 0
    }

    pub(super) fn cancel(&mut self, token: u64, events: &mut Events) {
        if let Some(index) = self.flushes.iter().position(|flush| flush.1 == token) {
            self.flushes.remove(index);
            let cause = "the flush was cancelled; delivery is unknown";
            events.complete(token, Err(Error::new(Status::Canceled, cause)));
        }
    }

    /// Asks the peer for its cumulative acknowledgement, and whether it is polling.
    pub(super) fn request_status(&self) {
        self.send_control(&Control::StatusRequest(self.peer_label));
    }

    pub(super) fn send_control(&self, control: &Control) {
        // A link that refuses is down, which its `Down` event reports.
        let _ = self.link.send(control.pack());
    }

    pub(super) fn close(
        mut self,
        cause: &Error,
        send_queue: &mut SendQueue,
        pool: &mut Pool,
        events: &mut Events,
    ) {
        if cause.status() == Status::Canceled {
            // The goodbye could overtake datagrams, so send the acknowledgement and the
            // unacknowledged messages ahead of it on the control connection.
            self.send_control(&Control::Ack(self.channel.cumulative_ack()));
            let mut bytes = 0;
            for (sequence, message) in self.channel.unacked_messages() {
                bytes += message.len();
                if bytes <= MAX_UNACKED_BYTES {
                    self.send_control(&Control::Unacked(sequence, message.to_vec()));
                }
            }
        } else {
            self.link.abort();
        }
        self.flushes.drain(..).for_each(|(_, token)| events.complete(token, Err(cause.clone())));
        send_queue.retire(self.destination);
        self.channel.close(pool);
    }
}
