//! From the receive queue, through the channels, to the backlog of messages to deliver.

use std::time::Instant;

use rucx_ucs::{Error, Status};

use super::control::Control;
use super::reliable::{HEADER_LEN, Header, Violation, WINDOW};
use super::{PREAMBLE_LEN, Ud};
use crate::transport::ib::{self, Contents, GRH_BYTES};
use crate::transport::{Arrival, Events};
use crate::{Directions, EndpointId};

/// Polling stops while this many messages wait to be delivered, which bounds the backlog.
const BACKLOG: usize = WINDOW;
/// How many messages with unknown labels are kept.
const MAX_UNMATCHED: usize = 32;

/// An entry of the backlog.
pub(super) enum Item {
    /// A message in the buffer that the adapter wrote it to.
    InPlace(ib::Arrival),
    /// A message in a buffer of the pool.
    Copied(Vec<u8>),
    /// Nothing more will arrive, for this reason.
    End(Error),
}

impl Ud {
    /// Processes what the adapter has received, and says whether there was anything.
    #[inline]
    pub(super) fn receive(&mut self, events: &mut Events) -> bool {
        self.receive_at_most(BACKLOG.saturating_sub(self.backlog.len()), events)
    }

    fn receive_at_most(&mut self, count: usize, events: &mut Events) -> bool {
        let mut clock = None;
        for _ in 0..count {
            match self.receiver.next() {
                // The queue pair has stopped, as Soft-RoCE's does when its link goes down.
                Ok(Some(arrival))
                    if let Contents::Failed(failure) = arrival.contents
                        && failure.was_flushed() =>
                {
                    let cause = failure.error();
                    self.receiver.recycle(arrival);
                    if let Err(error) = self.send_queue.restart(&mut self.receiver, &cause) {
                        return self.fail_interface(error, events);
                    }
                }
                Ok(Some(arrival)) => self.handle_datagram(
                    *clock.get_or_insert_with(Instant::now),
                    Item::InPlace(arrival),
                    events,
                ),
                Ok(None) => break,
                Err(error) => return self.fail_interface(error, events),
            }
        }
        clock.is_some()
    }

    /// Hands a datagram to its channel. `item` holds all of it, header included.
    #[inline]
    fn handle_datagram(&mut self, now: Instant, item: Item, events: &mut Events) {
        let datagram = match &item {
            Item::InPlace(arrival) => {
                self.receiver.bytes(arrival).get(GRH_BYTES..).unwrap_or_default()
            }
            Item::Copied(datagram) => datagram,
            Item::End(_) => &[],
        };
        let Some((header, mut message)) = Header::parse(datagram) else {
            return self.release(item);
        };
        let known = self.by_label.get(&header.label()).copied();
        let Some((endpoint, connection)) =
            known.and_then(|id| Some((id, self.connections.get_mut(id)?)))
        else {
            if !message.is_empty() {
                if self.unmatched.len() == MAX_UNMATCHED {
                    self.unmatched
                        .pop_front()
                        .into_iter()
                        .for_each(|oldest| self.pool.give_back(oldest));
                }
                self.unmatched.push_back(self.pool.copy(datagram));
            }
            return self.release(item);
        };
        // With receiving disabled only the acknowledgement counts. The message will come again.
        if !self.directions.contains(Directions::RECEIVE) {
            message = &[];
        }
        connection.schedule(endpoint, &mut self.due);
        match connection.channel.handle_datagram(now, &header, message, &mut self.pool) {
            Ok(true) => self.enqueue(endpoint, item),
            Ok(false) => self.release(item),
            Err(Violation) => {
                self.release(item);
                self.end(endpoint, broken_protocol(), events);
            }
        }
    }

    /// Queues the next message of a connection, and those that were waiting for it.
    #[inline]
    fn enqueue(&mut self, endpoint: EndpointId, mut item: Item) {
        if let Item::Copied(datagram) = &mut item {
            datagram.drain(..HEADER_LEN);
        }
        self.backlog.push_back((endpoint, item));
        self.enqueue_early(endpoint);
    }

    #[inline]
    fn enqueue_early(&mut self, endpoint: EndpointId) {
        let Some(connection) = self.connections.get_mut(endpoint) else { return };
        while let Some(message) = connection.channel.poll_early(&mut self.pool) {
            self.backlog.push_back((endpoint, Item::Copied(message)));
        }
    }

    /// Retries the datagrams with unknown labels, because a connection has been attached.
    pub(super) fn retry_unmatched(&mut self, events: &mut Events) {
        let is_known = |datagram: &Vec<u8>| {
            Header::parse(datagram)
                .is_some_and(|(header, _)| self.by_label.contains_key(&header.label()))
        };
        let (known, unknown) = self.unmatched.drain(..).partition(is_known);
        self.unmatched = unknown;
        known.into_iter().for_each(|datagram| {
            self.handle_datagram(Instant::now(), Item::Copied(datagram), events)
        });
    }

    /// Acts on a packet from the control connection.
    pub(super) fn handle_control(
        &mut self,
        endpoint: EndpointId,
        control: Control,
        events: &mut Events,
    ) {
        let Some(connection) = self.connections.get_mut(endpoint) else { return };
        connection.schedule(endpoint, &mut self.due);
        match control {
            Control::StatusRequest(_) if self.status_requests.contains(&endpoint) => {}
            Control::StatusRequest(_) => self.status_requests.push(endpoint),
            Control::Polling => connection.channel.handle_peer_polling(),
            Control::Ack(next) => {
                if connection
                    .channel
                    .handle_cumulative_ack(Instant::now(), next, &mut self.pool)
                    .is_err()
                {
                    self.end(endpoint, broken_protocol(), events);
                }
            }
            Control::Unacked(sequence, message) => {
                if connection.channel.handle_unacked(sequence, &message, &mut self.pool) {
                    self.backlog.push_back((endpoint, Item::Copied(self.pool.copy(&message))));
                    self.enqueue_early(endpoint);
                }
            }
        }
    }

    /// Processes all received datagrams, and then [ends](Self::end) the connection.
    pub(super) fn drain_and_end(
        &mut self,
        endpoint: EndpointId,
        error: Error,
        events: &mut Events,
    ) {
        if self.broken.is_none() {
            self.receive_at_most(self.receiver.capacity(), events);
        }
        self.end(endpoint, error, events);
    }

    /// Stops receiving on a connection, and reports it down behind the messages that have arrived.
    #[cold]
    pub(super) fn end(&mut self, endpoint: EndpointId, error: Error, events: &mut Events) {
        let Some(connection) = self.connections.get_mut(endpoint) else { return };
        self.by_label.remove(&connection.label);
        connection.report(endpoint, events);
        if self.backlog.iter().any(|entry| entry.0 == endpoint) {
            self.backlog.push_back((endpoint, Item::End(error)));
        } else {
            events.down(endpoint, error);
        }
    }

    /// Releases the previous message, and returns the next.
    #[inline]
    pub(super) fn deliver(&mut self, events: &mut Events) -> Option<Arrival<'_>> {
        let endpoint = loop {
            self.release_current();
            let (endpoint, item) = self.backlog.pop_front()?;
            self.current = Some(item);
            match &self.current {
                _ if self.connections.get_mut(endpoint).is_none() => {}
                Some(Item::End(error)) => events.down(endpoint, error.clone()),
                _ if self.current_message().len() < PREAMBLE_LEN => {
                    events.down(endpoint, broken_protocol())
                }
                _ => break endpoint,
            }
        };
        let (&[id, header @ ..], payload) =
            self.current_message().split_first_chunk::<PREAMBLE_LEN>()?;
        let header = u64::from_le_bytes(header);
        Some(Arrival { endpoint, id, header, len: payload.len(), resident: payload.into() })
    }

    #[inline]
    fn current_message(&self) -> &[u8] {
        match &self.current {
            Some(Item::InPlace(arrival)) => &self.receiver.bytes(arrival)[GRH_BYTES + HEADER_LEN..],
            Some(Item::Copied(message)) => message,
            Some(Item::End(_)) | None => &[],
        }
    }

    #[inline]
    pub(super) fn release_current(&mut self) {
        if let Some(item) = self.current.take() {
            self.release(item);
        }
    }

    #[inline]
    fn release(&mut self, item: Item) {
        match item {
            Item::InPlace(arrival) => self.receiver.recycle(arrival),
            Item::Copied(buffer) => self.pool.give_back(buffer),
            Item::End(_) => {}
        }
    }
}

fn broken_protocol() -> Error {
    Error::new(Status::EndpointFailure, "the peer broke ud's protocol")
}
