//! The receive path, from the completion queue to delivery. Returned credits are applied as soon as
//! they arrive.

use rucx_ucs::{Error, Result, Status};

use super::Rc;
use super::two_sided::Control;
use super::wire::{self, CONTROL};
use crate::transport::ib::{self, Contents};
use crate::transport::{Arrival, Events};
use crate::{EndpointId, Event};

impl Rc {
    /// Moves what has arrived to the backlog, and says whether there was anything.
    #[inline(always)]
    pub(super) fn take_arrivals(&mut self) -> bool {
        self.try_take_arrivals().unwrap_or_else(|error| {
            self.fail_interface(error);
            true
        })
    }

    #[inline(always)]
    fn try_take_arrivals(&mut self) -> Result<bool> {
        let mut taken = 0;
        loop {
            let is_last_batch = self.receiver.poll()?;
            while let Some(arrival) = self.receiver.pop() {
                self.take(arrival);
                taken += 1;
            }
            // Bounded by the number of buffers, so that a fast peer cannot keep this loop running.
            if is_last_batch || taken > self.receiver.capacity() {
                break;
            }
        }
        if taken > 0 { self.receiver.end_burst().map(|()| true) } else { Ok(false) }
    }

    /// Takes the early arrivals whose queue pairs have been attached or given up since.
    #[cold]
    pub(super) fn take_early_arrivals(&mut self) {
        std::mem::take(&mut self.early).into_iter().for_each(|arrival| self.take(arrival));
    }

    #[inline(always)]
    fn take(&mut self, arrival: ib::Arrival) {
        let endpoint = self.by_number.get(&arrival.queue_pair);
        let Some(connection) = endpoint.and_then(|&endpoint| self.connections.get_mut(endpoint))
        else {
            return self.take_unknown(arrival);
        };
        let endpoint = connection.endpoint;
        let credits = match (arrival.contents, wire::parse(self.receiver.bytes(&arrival))) {
            (_, Some((credits, Some(_)))) => credits,
            (Contents::Immediate(_), _) => 0,
            _ => return self.take_undeliverable(endpoint, arrival),
        };
        if !connection.peer_has_credit() || !connection.add_credits(credits) {
            return self.take_undeliverable(endpoint, arrival);
        }
        connection.received += 1;
        connection.undelivered += 1;
        self.backlog.push_back((endpoint, arrival));
    }

    #[cold]
    fn take_unknown(&mut self, arrival: ib::Arrival) {
        if self.handshake.is_unattached(arrival.queue_pair) {
            self.early.push(arrival);
        } else {
            self.receiver.recycle(arrival);
        }
    }

    /// Takes credits, a control message, a failed receive, or a protocol violation.
    #[cold]
    fn take_undeliverable(&mut self, endpoint: EndpointId, arrival: ib::Arrival) {
        let (connection, pools) = (self.connections.get_mut(endpoint), &mut self.pools);
        let connection = connection.expect("the caller found the connection");
        if let Contents::Failed(failure) = arrival.contents {
            connection.fail(pools, failure.own_cause());
            return self.receiver.recycle(arrival);
        }
        connection.received += 1;
        let bytes = self.receiver.bytes(&arrival);
        let violation = match (wire::parse(bytes), Control::parse(bytes)) {
            (Some((credits, None)), _) if connection.add_credits(credits) => None,
            (Some((_, None)), _) => Some("returned credits that it never had"),
            _ if !connection.peer_has_credit() => Some("sent without a credit"),
            (_, Some(control)) => {
                connection.take_control(pools, control);
                None
            }
            (None | Some((CONTROL, _)), _) => Some("sent a malformed message"),
            (Some(_), _) => Some("returned credits that it never had"),
        };
        if let Some(violation) = violation {
            let error = Error::new(Status::IoError, format!("the peer {violation}"));
            connection.fail(pools, Some(error));
            self.by_number.remove(&arrival.queue_pair);
        }
        self.receiver.recycle(arrival);
    }

    /// Presents the next message, once the last is released. The immediates before it become events.
    #[inline(always)]
    pub(super) fn present_next(&mut self, events: &mut Events) {
        while let Some((endpoint, arrival)) = self.backlog.pop_front() {
            if let Some(connection) = self.connections.get_mut(endpoint) {
                connection.delivered(&mut self.pools);
                if let Some((_, Some(message))) = wire::parse(self.receiver.bytes(&arrival)) {
                    let wire::Message { id, header, payload } = message;
                    let (len, resident) = (payload.len(), payload.into());
                    events.present(Arrival { endpoint, id, header, len, resident });
                    self.current = Some(arrival);
                    return;
                }
                if let Contents::Immediate(value) = arrival.contents {
                    events.push(Event::Immediate { endpoint, value });
                }
            }
            self.receiver.recycle(arrival);
        }
        // Return credits now, since the next `progress` call may be far off.
        self.service(events);
    }

    #[inline(always)]
    pub(super) fn release_current(&mut self) {
        if let Some(arrival) = self.current.take() {
            self.receiver.recycle(arrival);
        }
    }
}
