//! Sending, the rounds of progress, and the timers.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rucx_ucs::{Error, Result, Status};

use super::Ud;
use super::connection::Connection;
use super::control::Control;
use super::reliable::{TimeoutAction, WINDOW};
use crate::link::{Link, Opaque};
use crate::transport::ib::DeviceEvent;
use crate::transport::{Events, Transport};
use crate::{Directions, EndpointId, Handoff, Posted, Span, SpanMut};

impl Ud {
    /// Transmits for one connection now. What the send queue has no room for is left to `progress`.
    #[inline]
    fn transmit_now(&mut self, endpoint: EndpointId) -> Result<()> {
        let connection = self.connections.require(endpoint)?;
        connection.transmit(Instant::now(), &mut self.send_queue);
        if connection.channel.wants_to_transmit() {
            connection.schedule(endpoint, &mut self.due);
        }
        self.deadline = earlier(self.deadline, connection.channel.deadline());
        self.send_queue.post(&mut self.receiver)
    }

    /// Transmits and reports for the connections that are due, and posts it all as one chain.
    #[inline]
    fn serve(&mut self, events: &mut Events) {
        if self.due.is_empty() && self.deadline.is_none() {
            return;
        }
        let now = Instant::now();
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.handle_timeouts(now, events);
        }
        let reclaimed = self.send_queue.reclaim(&mut self.receiver);
        let reports = self.directions.contains(Directions::SEND);
        self.due.retain(|&endpoint| {
            let Some(connection) = self.connections.get_mut(endpoint) else { return false };
            let stays =
                connection.serve(endpoint, now, &mut self.send_queue, reports.then_some(events));
            self.deadline = earlier(self.deadline, connection.channel.deadline());
            stays
        });
        if let Err(error) = reclaimed.and(self.send_queue.post(&mut self.receiver)) {
            self.fail_interface(error, events);
        }
    }

    /// Lets each connection whose deadline has passed retransmit, and finds the next deadline.
    #[cold]
    fn handle_timeouts(&mut self, now: Instant, events: &mut Events) {
        let mut silent = Vec::new();
        if self.port_deadline.take_if(|deadline| *deadline <= now).is_some()
            && let Err(error) = self.handshake.port()
        {
            self.end_all(&error.with_status(Status::LinkFailure), events);
        }
        self.deadline = self.port_deadline;
        for (endpoint, connection) in self.connections.iter_mut() {
            if connection.channel.deadline().is_some_and(|deadline| deadline <= now) {
                connection.schedule(endpoint, &mut self.due);
                match connection.channel.handle_timeout(now) {
                    Some(TimeoutAction::Stalled) => connection.request_status(),
                    Some(TimeoutAction::Broken) => silent.push(endpoint),
                    None => {}
                }
            }
            self.deadline = earlier(self.deadline, connection.channel.deadline());
        }
        for endpoint in silent {
            let cause = format!(
                "the peer is alive and polling, but no datagram has reached it for {:?}; check the fabric",
                self.failure_timeout
            );
            self.end(endpoint, Error::new(Status::EndpointTimeout, cause), events);
        }
    }

    #[cold]
    fn handle_device_events(&mut self, events: &mut Events) {
        if self.directions.contains(Directions::RECEIVE) {
            for endpoint in self.status_requests.drain(..) {
                self.connections
                    .get_mut(endpoint)
                    .into_iter()
                    .for_each(|connection| connection.send_control(&Control::Polling));
            }
        }
        for event in if self.inbox.has_events() { self.inbox.take() } else { Vec::new() } {
            let outcome = match event {
                DeviceEvent::QueuePairFailed(_, error) => {
                    self.send_queue.restart(&mut self.receiver, &error)
                }
                DeviceEvent::Broken(error) => Err(error),
                // For datagrams, a port that is down is only packet loss, and it may come back.
                DeviceEvent::PortChanged => {
                    let deadline =
                        self.port_deadline.or(Instant::now().checked_add(self.failure_timeout));
                    self.port_deadline = deadline.filter(|_| self.handshake.port().is_err());
                    self.deadline = earlier(self.deadline, self.port_deadline);
                    Ok(())
                }
                // Only a queue pair with a shared receive queue reports this.
                DeviceEvent::QueuePairDrained(_) => Ok(()),
            };
            if let Err(error) = outcome {
                self.fail_interface(error, events);
            }
        }
    }

    /// Ends every connection, because the device or the queues are unusable. Returns true.
    #[cold]
    pub(super) fn fail_interface(&mut self, error: Error, events: &mut Events) -> bool {
        let error = self.broken.get_or_insert(error.with_status(Status::LinkFailure)).clone();
        self.end_all(&error, events);
        true
    }

    fn end_all(&mut self, error: &Error, events: &mut Events) {
        let endpoints: Vec<_> = self.by_label.values().copied().collect();
        endpoints.into_iter().for_each(|endpoint| self.end(endpoint, error.clone(), events));
    }

    /// Sets the alarm to the exact next deadline, so that an idle worker is not woken.
    fn set_alarm(&mut self) {
        if self.deadline.is_some() {
            self.deadline = self
                .connections
                .iter_mut()
                .filter_map(|(_, connection)| connection.channel.deadline())
                .chain(self.port_deadline)
                .min();
        }
        let (timer, set_to) = &mut self.alarm;
        if std::mem::replace(set_to, self.deadline) != self.deadline {
            match self.deadline {
                Some(deadline) => timer.fire_at(deadline),
                None => timer.cancel(),
            }
        }
    }

    /// Asks the adapter for an event. False if there is work already.
    fn arm_queues(&mut self) -> Result<bool> {
        let waits_for_room = !self.due.is_empty() && !self.send_queue.has_room();
        Ok((!waits_for_room || self.send_queue.arm()?) && self.receiver.arm()?)
    }
}

fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}

impl Transport for Ud {
    fn attach(&mut self, endpoint: EndpointId, link: Link, session: Opaque) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err).inspect_err(|_| link.abort())?;
        let session = session.downcast().expect("the handshake made a session");
        let connection = Connection::new(link, *session, self.failure_timeout);
        self.by_label.insert(connection.label, endpoint);
        self.connections.insert(endpoint, connection);
        self.should_retry_unmatched = !self.unmatched.is_empty();
        Ok(())
    }

    fn notice(&mut self, endpoint: EndpointId, notice: Opaque, events: &mut Events) {
        let control = notice.downcast().expect("the handshake made a control packet");
        self.handle_control(endpoint, *control, events);
    }

    fn peer_gone(&mut self, endpoint: EndpointId, error: Error, events: &mut Events) {
        self.drain_and_end(endpoint, error, events);
    }

    fn close(&mut self, endpoint: EndpointId, cause: &Error, events: &mut Events) {
        if let Some(connection) = self.connections.remove(endpoint) {
            self.by_label.remove(&connection.label);
            connection.close(cause, &mut self.send_queue, &mut self.pool, events);
        }
    }

    #[inline]
    fn progress(&mut self, directions: Directions, events: &mut Events) -> bool {
        self.release_current();
        self.directions = directions;
        if std::mem::take(&mut self.should_retry_unmatched) {
            self.retry_unmatched(events);
        }
        if self.inbox.has_events() | !self.status_requests.is_empty() {
            self.handle_device_events(events);
        }
        let mut moved = false;
        if self.broken.is_none() {
            moved = self.receive(events);
            // Acknowledgements leave before delivery, since the caller may not call `progress`
            // again.
            self.serve(events);
        }
        moved || !self.backlog.is_empty()
    }

    #[inline]
    fn next_message(&mut self, events: &mut Events) {
        if let Some(arrival) = self.deliver(events) {
            events.present(arrival);
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queues.channel().as_fd())
    }

    fn arm(&mut self, events: &mut Events) -> Result<bool> {
        self.release_current();
        self.queues.channel().clear();
        if !self.backlog.is_empty() || !self.status_requests.is_empty() || self.inbox.has_events() {
            return Ok(false);
        }
        if self.broken.is_some() {
            return Ok(true);
        }
        self.serve(events);
        self.set_alarm();
        Ok(self.arm_queues().unwrap_or_else(|error| !self.fail_interface(error, events)))
    }

    #[inline]
    fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        len: usize,
    ) -> Result<Handoff> {
        let connection = self.connections.require(endpoint)?;
        if connection.channel.unacknowledged() == WINDOW {
            connection.blocked = true;
            return Err(Status::NoResource.into());
        }
        connection.channel.send(&mut self.pool, |message| {
            message.push(id);
            message.extend_from_slice(&header.to_le_bytes());
            let start = message.len();
            message.resize(start + len, 0);
            SpanMut::from(&mut message[start..])
                .gather(payload)
                .expect("the core checked the pieces");
        });
        if connection.batching {
            connection.schedule(endpoint, &mut self.due);
        } else {
            self.transmit_now(endpoint)?;
        }
        Ok(Handoff::Queued)
    }

    fn flush(&mut self, endpoint: EndpointId, token: u64) -> Result<Posted> {
        self.transmit_now(endpoint)?;
        let waits = self.connections.require(endpoint)?.flush(token);
        Ok(if waits { Posted::InProgress } else { Posted::Done(0) })
    }

    fn batch(&mut self, endpoint: EndpointId, open: bool) -> Result<()> {
        self.connections.require(endpoint)?.batching = open;
        if open { Ok(()) } else { self.transmit_now(endpoint) }
    }

    fn cancel(&mut self, endpoint: EndpointId, token: u64, events: &mut Events) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.cancel(token, events);
        }
    }
}
