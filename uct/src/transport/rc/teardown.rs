//! The end of a connection, which never needs the peer: the queue pair goes into the error state
//! and is drained, after which the adapter has released every buffer.

use std::time::{Duration, Instant};

use rucx_ucs::{Error, Status};

use super::Rc;
use super::connection::Connection;
use super::tx_pools::TxPools;
use crate::EndpointId;
use crate::transport::Events;
use crate::transport::ib::{DeviceEvent, QueuePair};

/// An adapter drains a queue pair in microseconds. After this long, it is destroyed instead.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);
/// How long a close waits for the peer's adapter to acknowledge the last messages. After
/// that, the connection lingers.
const LINGER: Duration = Duration::from_millis(200);
/// A send queue that completes nothing for this long is taken to have lost its network.
const STALL_LIMIT: Duration = Duration::from_secs(2);
/// How long a stopped queue pair is kept if its device reports no "last WQE reached" event.
const RETIREMENT: Duration = Duration::from_millis(500);

/// A stopped queue pair. Destroying it now could lose a receive buffer that it has half filled.
pub(super) struct Retired {
    queue_pair: QueuePair,
    until: Instant,
}

impl Rc {
    /// Stops the connection's queue pair, if it runs, and takes in all that it had received.
    #[cold]
    pub(super) fn stop(&mut self, endpoint: EndpointId, events: &mut Events) {
        let Some(connection) = self.connections.get_mut(endpoint).filter(|it| !it.is_stopped())
        else {
            return;
        };
        let drained = connection.begin_drain(&mut self.pools)
            && self.complete_sends_until(endpoint, DRAIN_LIMIT, events, |connection, _| {
                connection.is_drained()
            });
        if self.broken.is_none() {
            self.take_arrivals();
        }
        let Some(connection) = self.connections.get_mut(endpoint) else { return };
        self.by_number.remove(&connection.number);
        connection.destroy_windows(events);
        let queue_pair = connection.take_queue_pair().filter(|_| drained);
        connection.abandon_requests(&mut self.pools, events);
        connection.fail(&mut self.pools, None);
        self.retire_queue_pair(queue_pair);
    }

    pub(super) fn retire_queue_pair(&mut self, queue_pair: Option<QueuePair>) {
        let until = Instant::now() + RETIREMENT;
        self.retired.extend(queue_pair.map(|queue_pair| Retired { queue_pair, until }));
    }

    /// Polls until `done` holds, for at most `limit`.
    fn complete_sends_until(
        &mut self,
        endpoint: EndpointId,
        limit: Duration,
        events: &mut Events,
        done: impl Fn(&mut Connection, &mut TxPools) -> bool,
    ) -> bool {
        let started = Instant::now();
        while self.broken.is_none() {
            let waited = started.elapsed();
            self.complete_sends(events);
            if self
                .connections
                .get_mut(endpoint)
                .is_none_or(|connection| done(connection, &mut self.pools))
            {
                return true;
            }
            if waited > limit {
                break;
            }
            // A software device, such as Soft-RoCE, needs this CPU.
            std::thread::sleep(waited / 4);
        }
        false
    }

    pub(super) fn close_connection(
        &mut self,
        endpoint: EndpointId,
        cause: &Error,
        events: &mut Events,
    ) {
        if self.queues.device().is_inherited() {
            return drop(self.connections.remove(endpoint));
        }
        let orderly = cause.status() == Status::Canceled;
        let limit = if self.has_just_timed_out() { LINGER / 100 } else { LINGER };
        if orderly && !self.await_copies(endpoint, limit, events) {
            self.last_linger_timeout = Some(Instant::now());
            if self.connections.get_mut(endpoint).is_some_and(|it| !it.has_user_buffers())
                && let Some(connection) = self.connections.remove(endpoint)
            {
                return self.linger(connection, cause, events);
            }
        }
        self.stop(endpoint, events);
        let Some(mut connection) = self.connections.remove(endpoint) else { return };
        connection.report_failures(cause, events);
        if orderly { connection.close_link() } else { connection.link.abort() }
    }

    pub(super) fn lose_peer(&mut self, endpoint: EndpointId, error: Error, events: &mut Events) {
        self.stop(endpoint, events);
        if let Some(connection) = self.connections.get_mut(endpoint) {
            // Prefer the link's error to a retry timeout, but keep any other error from the
            // adapter.
            connection.failure.take_if(|failure| failure.status() == Status::EndpointTimeout);
            connection.fail(&mut self.pools, Some(error));
        }
        self.service(events);
    }

    pub(super) fn cancel_operation(
        &mut self,
        endpoint: EndpointId,
        token: u64,
        events: &mut Events,
    ) {
        // Binding or invalidating a window needs only the local adapter, unless it is queued behind
        // other requests.
        self.complete_sends_until(endpoint, LINGER, events, |it, pools| {
            !it.is_window_busy(pools, token)
        });
        if self.has_buffer_of(endpoint, token) {
            self.deliver_copies(endpoint, events);
        }
        if self.has_buffer_of(endpoint, token)
            && let Some(connection) = self.connections.get_mut(endpoint)
        {
            let cause = "an operation was cancelled while the adapter had its buffer, which ends the connection";
            connection.fail(&mut self.pools, Some(Error::new(Status::EndpointFailure, cause)));
            self.stop(endpoint, events);
        }
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.cancel(&mut self.pools, token, events);
        }
    }

    /// Whether only the end of the connection can take an operation's buffer from the adapter.
    fn has_buffer_of(&mut self, endpoint: EndpointId, token: u64) -> bool {
        let connection = self.connections.get_mut(endpoint);
        connection.is_some_and(|it| {
            it.is_window_busy(&mut self.pools, token) || it.uses_user_buffer(token)
        })
    }

    /// Waits for the peer's adapter to acknowledge the copied operations, which their callers take
    /// for done. It gives up once the queue has stalled.
    fn deliver_copies(&mut self, endpoint: EndpointId, events: &mut Events) {
        let ended =
            |this: &mut Self| this.connections.get_mut(endpoint).map(|it| it.requests_ended());
        let limit = if self.has_just_timed_out() { LINGER } else { STALL_LIMIT };
        loop {
            let before = ended(self);
            if self.await_copies(endpoint, limit, events) {
                return;
            }
            if ended(self) == before {
                self.last_linger_timeout = Some(Instant::now());
                return;
            }
        }
    }

    /// Waits up to `limit` for the acknowledgement of the copied operations, and says whether it came.
    fn await_copies(&mut self, endpoint: EndpointId, limit: Duration, events: &mut Events) -> bool {
        self.complete_sends_until(endpoint, limit, events, |it, pools| !it.flush_copies(pools))
    }

    /// Whether such a wait has just been in vain. Ending many connections to silent peers must not
    /// take the whole wait for each.
    fn has_just_timed_out(&self) -> bool {
        self.last_linger_timeout.is_some_and(|then| then.elapsed() <= LINGER)
    }

    /// Fails every connection, and those to come.
    #[cold]
    pub(super) fn fail_interface(&mut self, error: Error) {
        let error = self.broken.get_or_insert(error.with_status(Status::LinkFailure));
        for (_, connection) in self.connections.iter_mut() {
            connection.fail(&mut self.pools, Some(error.clone()));
        }
    }

    /// Acts on the device's events, and destroys the stopped queue pairs that are due.
    #[cold]
    pub(super) fn housekeeping(&mut self, events: &mut Events) {
        for event in if self.inbox.has_events() { self.inbox.take() } else { Vec::new() } {
            match event {
                // An idle queue pair would not notice a dead path, so probe it. A busy one may
                // survive the change.
                DeviceEvent::PortChanged => {
                    self.connections
                        .iter_mut()
                        .for_each(|(_, connection)| connection.probe(&mut self.pools));
                }
                DeviceEvent::QueuePairFailed(number, error) => {
                    self.stop_numbered(number, Some(error), events)
                }
                DeviceEvent::QueuePairDrained(number) => {
                    self.stop_numbered(number, None, events);
                    let retired =
                        self.retired.iter_mut().filter(|it| it.queue_pair.number() == number);
                    retired.for_each(|retired| retired.until = Instant::now());
                }
                DeviceEvent::Broken(error) => self.fail_interface(error),
            }
        }
        if !self.lingering.is_empty() {
            self.review_lingering(events);
        }
        let now = Instant::now();
        if self.retired.iter().any(|retired| retired.until <= now) {
            self.take_arrivals();
            self.retired.retain(|retired| retired.until > now);
        }
    }

    fn stop_numbered(&mut self, number: u32, error: Option<Error>, events: &mut Events) {
        let Some(&endpoint) = self.by_number.get(&number) else { return };
        // Drain first: a completion's error is more specific than the event's.
        self.stop(endpoint, events);
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.fail(&mut self.pools, error);
        }
    }
}
