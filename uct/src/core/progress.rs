//! Progress: one round of I/O on every interface, then the delivery of what it found.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};

use super::{Core, Interface};
use crate::transport::{Arrival, Events, Pieces, Report, Short, Transport, dispatch};
use crate::{Directions, EndpointId, Envelope, Event, MemoryKind, Posted, Span, SpanMut};

/// The most messages that one interface delivers in a round, so that `progress` always returns.
const ROUND_BUDGET: u32 = 128;
/// In poll mode, the async context costs a system call once in this many rounds.
const ASYNC_POLL_PERIOD: u32 = 64;

/// Receives what [`Core::progress`] finds. Both methods get the core, and may post on it.
pub trait Sink {
    /// An active message. Its [payload](Core::payload) can be read until this returns.
    fn message(&mut self, core: &mut Core, envelope: Envelope);

    /// Anything else.
    fn event(&mut self, core: &mut Core, event: Event);
}

pub(crate) enum Delivery {
    Message(Envelope),
    Event(Event),
}

pub(super) struct Round {
    /// The interfaces, by index, that may still have a message.
    ready: u64,
    /// What the first of them may still deliver.
    budget: u32,
    /// The message being delivered.
    current: Option<Current>,
    /// Its envelope, while it waits behind events that came before it.
    held_back: Option<Envelope>,
}

/// A message whose transport keeps its resident bytes in place until this is cleared.
#[derive(Clone, Copy)]
struct Current {
    endpoint: EndpointId,
    len: usize,
    start: *const u8,
    resident: usize,
}

// SAFETY: `start` points into memory of a transport, which is `Send` and moves with it in the core.
unsafe impl Send for Current {}

impl Default for Round {
    fn default() -> Self {
        Self { ready: 0, budget: ROUND_BUDGET, current: None, held_back: None }
    }
}

impl Round {
    pub(super) fn is_over(&self) -> bool {
        self.ready == 0 && self.current.is_none()
    }

    /// Drops the current message if it came on `endpoint`, whose memory is about to be freed.
    pub(super) fn forget(&mut self, endpoint: EndpointId) {
        if self.current.take_if(|current| current.endpoint == endpoint).is_some() {
            self.held_back = None;
        }
    }

    #[inline(always)]
    fn begin_message(
        &mut self,
        Arrival { endpoint, id, header, len, resident }: Arrival<'_>,
    ) -> Envelope {
        self.budget -= 1;
        self.current =
            Some(Current { endpoint, len, start: resident.as_ptr(), resident: resident.len() });
        Envelope { endpoint, id, header, len, resident: resident.len() }
    }

    #[inline(always)]
    fn next_interface(&mut self) {
        self.ready &= self.ready - 1;
        (self.budget, self.current) = (ROUND_BUDGET, None);
    }
}

impl Interface {
    /// Does a round of I/O, and says whether a message may be waiting for delivery.
    #[inline(never)]
    fn progress(&mut self, events: &mut Events) -> bool {
        !self.directions.is_empty()
            && self.backend.get().progress(self.directions, events)
            && self.directions.contains(Directions::RECEIVE)
    }
}

impl Core {
    /// Does the work that is waiting, and hands messages and events to `sink`, in order for each
    /// endpoint. Returns zero if nothing happened.
    #[inline]
    pub fn progress(&mut self, sink: &mut impl Sink) -> usize {
        if !self.begin_round() {
            return 0;
        }
        let mut count = 0;
        loop {
            // Two calls of the sink, so that the common one keeps its envelope in registers.
            if let Some(envelope) = self.next_short() {
                sink.message(self, envelope);
            } else {
                match self.next_delivery() {
                    Some(Delivery::Message(envelope)) => sink.message(self, envelope),
                    Some(Delivery::Event(event)) => sink.event(self, event),
                    None => break,
                }
            }
            count += 1;
        }
        count.max(1)
    }

    /// Takes no more messages from the current one's interface in this call of `progress`. They stay
    /// with their transport, and other interfaces still get their turn.
    #[inline]
    pub fn pause(&mut self) {
        self.round.ready &= self.round.ready.wrapping_sub(1);
        self.round.budget = ROUND_BUDGET;
    }

    /// The resident payload of the message that is being delivered. It may lie in memory that the
    /// peer can change, so copy a value out before checking it. Empty if there is no such message,
    /// or its endpoint has been closed.
    #[inline]
    pub fn payload(&self) -> Span<'_> {
        let (start, len) = self
            .round
            .current
            .map_or((std::ptr::dangling(), 0), |current| (current.start, current.resident));
        // SAFETY: a transport keeps an arrival in place until its next `next_message`, `next_short` or
        // `progress`, or the endpoint's `close`. Each needs `&mut self`, and replaces or clears `current`.
        unsafe { Span::from_raw_parts(start, len, MemoryKind::Host) }
    }

    /// Fills `destination` from the resident payload, starting at `offset`.
    #[inline(always)]
    pub fn read_payload<'a>(
        &self,
        offset: usize,
        destination: impl Into<SpanMut<'a>>,
    ) -> Result<()> {
        let mut destination = destination.into();
        destination.copy_from(self.payload().slice(offset, destination.len())?)
    }

    /// Fills `destination`, piece after piece, from the payload, resident or not, starting at the
    /// resident `offset`. Call it at most once for a message; what it leaves is discarded.
    ///
    /// # Safety
    ///
    /// If this returns [`Posted::InProgress`], the memory must stay valid and untouched until the
    /// token completes, or is cancelled, or the endpoint is closed.
    pub unsafe fn receive_payload(
        &mut self,
        mut offset: usize,
        destination: &mut [SpanMut<'_>],
        token: u64,
    ) -> Result<Posted> {
        let (Some(message), resident) = (self.round.current, self.payload()) else {
            return Err(Error::new(Status::NoMessage, "no message is being delivered"));
        };
        let wanted = destination.iter().fold(0usize, |sum, piece| sum.saturating_add(piece.len()));
        if offset > resident.len() || wanted > message.len - offset {
            let cause = format!(
                "{wanted} bytes at offset {offset} are not in a message of {} bytes",
                message.len
            );
            return Err(Error::new(Status::OutOfRange, cause));
        }
        let mut rest = Pieces::new();
        for piece in destination {
            let here = piece.len().min(resident.len() - offset);
            piece.copy_from(resident.slice(offset, here)?)?;
            offset += here;
            if here < piece.len() {
                // SAFETY: the caller keeps the memory until the transport has let go of it.
                rest.push(unsafe { piece.detach() }.slice(here, piece.len() - here)?);
            }
        }
        if rest.is_empty() {
            return Ok(Posted::Done(0));
        }
        // The transport may reuse the resident part from here on, and takes only one destination.
        (self.round.current, self.round.held_back) = (None, None);
        self.wake_sleepers();
        let interface = self.interface_of(message.endpoint)?;
        let interface = self.interfaces.get_mut(interface.0).ok_or(Status::NotConnected)?;
        interface.backend.get().receive_rest(message.endpoint, rest, token)
    }

    /// Polls every interface, and says whether anything happened.
    #[inline]
    pub(crate) fn begin_round(&mut self) -> bool {
        if self.round.held_back.is_some() {
            return true;
        }
        if (self.armed || self.until_async_poll.is_some() || self.mailbox.has_mail())
            && !self.attend()
        {
            return false;
        }
        self.round.current = None;
        self.round.ready = 0;
        for (id, interface) in self.interfaces.iter_mut() {
            let quick = match interface.directions == Directions::all() {
                true => dispatch!(&mut interface.backend, transport => transport.quick_progress()),
                false => None,
            };
            if quick.unwrap_or_else(|| interface.progress(&mut self.events)) {
                self.round.ready |= 1 << id.index();
            }
        }
        self.round.ready != 0 || !self.events.0.is_empty()
    }

    /// Does what few rounds need, and says whether the round goes on.
    #[cold]
    fn attend(&mut self) -> bool {
        if self.armed && self.events.0.is_empty() && self.sleepers.skip_round() {
            return false;
        }
        self.resume();
        if let Some(rounds) = &mut self.until_async_poll {
            *rounds = rounds.checked_sub(1).unwrap_or_else(|| {
                self.context.async_context().poll();
                ASYNC_POLL_PERIOD
            });
        }
        if self.mailbox.has_mail() {
            self.read_mail();
        }
        true
    }

    /// The next delivery, if it is a message that its transport has a shortcut for.
    #[inline(always)]
    pub(crate) fn next_short(&mut self) -> Option<Envelope> {
        if self.has_queued() || self.round.budget == 0 {
            return None;
        }
        let interface = self.interfaces.at_mut(self.round.ready.trailing_zeros() as usize)?;
        match dispatch!(&mut interface.backend, transport => transport.next_short()) {
            Short::Found(arrival) => return Some(self.round.begin_message(arrival)),
            Short::NoMore => self.round.next_interface(),
            Short::Unsure => {}
        }
        None
    }

    /// The next message or event of this round.
    #[inline(always)]
    pub(crate) fn next_delivery(&mut self) -> Option<Delivery> {
        if self.round.ready == 0 && !self.has_queued() {
            self.round.current = None;
            return None;
        }
        self.next_of_any_kind()
    }

    #[inline(always)]
    fn has_queued(&self) -> bool {
        !self.events.0.is_empty() || self.round.held_back.is_some()
    }

    #[inline(never)]
    fn next_of_any_kind(&mut self) -> Option<Delivery> {
        loop {
            while let Some(report) = self.events.0.pop_front() {
                if let Some(event) = self.digest(report) {
                    return Some(Delivery::Event(event));
                }
            }
            if let Some(envelope) = self.round.held_back.take() {
                return Some(Delivery::Message(envelope));
            }
            self.round.current = None;
            if self.round.ready == 0 {
                return None;
            }
            let interface = self.interfaces.at_mut(self.round.ready.trailing_zeros() as usize);
            let interface = interface.filter(|_| self.round.budget > 0);
            match interface
                .and_then(|interface| interface.backend.get().next_message(&mut self.events))
            {
                // A transport may still hold messages of an endpoint that has been closed.
                Some(arrival)
                    if !self
                        .endpoints
                        .get(arrival.endpoint.0)
                        .is_some_and(|entry| entry.attached) => {}
                Some(arrival) => self.round.held_back = Some(self.round.begin_message(arrival)),
                None => self.round.next_interface(),
            }
        }
    }

    /// Acts on a transport's report, and returns it if it is an event that is still of interest.
    fn digest(&mut self, report: Report) -> Option<Event> {
        let event = match report {
            Report::Event(event) => event,
            Report::Down(endpoint, error) => {
                self.disconnect(endpoint, error);
                return None;
            }
        };
        let wanted = match event {
            Event::Completed { .. } => true,
            Event::Accepted { endpoint }
            | Event::Connected { endpoint }
            | Event::Writable { endpoint }
            | Event::Sent { endpoint, .. }
            | Event::Immediate { endpoint, .. }
            | Event::Disconnected { endpoint, .. } => self.endpoints.get(endpoint.0).is_some(),
        };
        wanted.then_some(event)
    }
}
