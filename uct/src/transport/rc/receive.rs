//! Arrivals: from the completion queue, where their credits count at once, to their delivery.

use rucx_ucs::{Error, Status};

use super::Rc;
use super::wire::{self, CREDITS};
use crate::Event;
use crate::transport::{Arrival, Events, ib};

impl Rc {
    /// Moves what has arrived to the backlog, and says whether there was anything.
    #[inline]
    pub(super) fn take_arrivals(&mut self) -> bool {
        // No more can have been waiting, and a busy peer must not keep us here.
        for taken in 0..=self.receiver.capacity() {
            match self.receiver.next() {
                Ok(Some(arrival)) => self.take(arrival),
                Ok(None) => return taken > 0,
                Err(error) => {
                    self.break_down(error);
                    break;
                }
            }
        }
        true
    }

    /// Takes the early arrivals whose queue pairs have been attached or given up since.
    #[cold]
    pub(super) fn take_early_arrivals(&mut self) {
        std::mem::take(&mut self.early).into_iter().for_each(|arrival| self.take(arrival));
    }

    #[inline]
    fn take(&mut self, arrival: ib::Arrival) {
        let (completion, number) = (arrival.completion, arrival.completion.queue_pair());
        let endpoint = self.by_number.get(&number);
        let Some(connection) = endpoint.and_then(|&endpoint| self.connections.get_mut(endpoint))
        else {
            if self.handshake.is_unattached(number) {
                return self.early.push(arrival);
            }
            return self.receiver.recycle(arrival);
        };
        if !completion.succeeded() {
            connection
                .fail(&mut self.pools, (!completion.was_flushed()).then(|| completion.error()));
            return self.receiver.recycle(arrival);
        }
        connection.received += 1;
        let contents = match arrival.immediate() {
            Some(_) => Some((0, true)),
            None => wire::parse(self.receiver.bytes(&arrival))
                .map(|(credits, message)| (credits, message.is_some())),
        };
        let offence = match contents {
            None => "sent a malformed message",
            Some((credits, _)) if !connection.add_credits(credits) => {
                "returned credits that it never had"
            }
            Some((_, false)) => return self.receiver.recycle(arrival),
            Some(_) if connection.undelivered + connection.owed_credits >= CREDITS => {
                "sent without a credit"
            }
            Some(_) => {
                connection.undelivered += 1;
                return self.backlog.push_back((connection.endpoint, arrival));
            }
        };
        connection.fail(
            &mut self.pools,
            Some(Error::new(Status::IoError, format!("the peer {offence}"))),
        );
        self.by_number.remove(&number);
        self.receiver.recycle(arrival);
    }

    /// The next message. The immediates before it become events.
    #[inline]
    pub(super) fn deliver(&mut self, events: &mut Events) -> Option<Arrival<'_>> {
        loop {
            self.release_current();
            let Some(next) = self.backlog.pop_front() else {
                // The credits should not wait for a call that may be long in coming.
                self.attend(events);
                return None;
            };
            let (endpoint, immediate) = (next.0, next.1.immediate());
            self.current = Some(next);
            match immediate {
                Some(value) => events.push(Event::Immediate { endpoint, value }),
                None if self.connections.get_mut(endpoint).is_some() => break,
                None => {}
            }
        }
        let (endpoint, arrival) = self.current.as_ref()?;
        let message = wire::parse(self.receiver.bytes(arrival))?.1?;
        let (id, header, payload) = (message.id, message.header, message.payload);
        Some(Arrival {
            endpoint: *endpoint,
            id,
            header,
            len: payload.len(),
            resident: payload.into(),
        })
    }

    #[inline]
    pub(super) fn release_current(&mut self) {
        if let Some((endpoint, arrival)) = self.current.take() {
            self.receiver.recycle(arrival);
            if let Some(connection) = self.connections.get_mut(endpoint) {
                connection.delivered(&mut self.pools);
            }
        }
    }
}
