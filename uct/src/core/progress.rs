//! Progress: a round of I/O on the interfaces, then the delivery of what it found.
//!
//! This is the thorough round. Most rounds are [quick](super::quick), and need none of it.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};

use super::{Core, Interface};
use crate::transport::{Arrival, Events, Pieces, Report};
use crate::{Directions, EndpointId, Envelope, Event, MemoryKind, Posted, Span, SpanMut, Uptake};

/// The most messages that one interface delivers in a round, so that `progress` always returns.
pub(crate) const ROUND_BUDGET: u32 = 128;
/// The quick rounds between two that attend to everything, and in poll mode to the async context.
const QUICK_ROUNDS: u32 = 63;
/// As a set of interfaces: all of them, and the core's own affairs.
pub(super) const EVERYTHING: u64 = u64::MAX;

/// Receives what [`Core::progress`] finds. Messages and events come with the core, to post on.
pub trait Sink {
    /// A first look at a whole message that lies in shared memory, where the peer can change it.
    /// Taking it here is quickest. One that is declined comes to [`message`](Self::message).
    #[inline(always)]
    fn offer(&mut self, envelope: Envelope, payload: Span<'_>) -> Uptake {
        let _ = (envelope, payload);
        Uptake::Declined
    }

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
    /// The interfaces, by index, that quick rounds ask besides the one with shortcuts.
    pub(super) others: u64,
    pub(super) quick_rounds_left: u32,
    /// The interfaces, by index, that may still have a message.
    pub(super) ready: u64,
    /// What the first of them may still deliver.
    budget: u32,
    /// The message being delivered.
    pub(super) current: Option<Current>,
    /// Its envelope, while it waits behind events that came before it.
    held_back: Option<Envelope>,
}

/// A message whose transport keeps its resident bytes in place until this is cleared.
#[derive(Clone, Copy)]
pub(super) struct Current {
    endpoint: EndpointId,
    len: usize,
    start: *const u8,
    resident: usize,
}

// SAFETY: `start` points into memory of a transport, which is `Send` and moves with it in the core.
unsafe impl Send for Current {}

impl Current {
    #[inline(always)]
    pub(super) fn of(Arrival { endpoint, len, resident, .. }: Arrival<'_>) -> Self {
        Self { endpoint, len, start: resident.as_ptr(), resident: resident.len() }
    }
}

impl Default for Round {
    fn default() -> Self {
        Self {
            others: 0,
            quick_rounds_left: 0,
            ready: 0,
            budget: ROUND_BUDGET,
            current: None,
            held_back: None,
        }
    }
}

impl Round {
    pub(super) fn is_over(&self) -> bool {
        self.ready == 0 && self.current.is_none()
    }

    /// Has the next round attend to everything.
    pub(super) fn end_quick_rounds(&mut self) {
        self.quick_rounds_left = 0;
    }

    /// Drops the current message if it came on `endpoint`, whose memory is about to be freed.
    pub(super) fn forget(&mut self, endpoint: EndpointId) {
        if self.current.take_if(|current| current.endpoint == endpoint).is_some() {
            self.held_back = None;
        }
    }

    #[inline(always)]
    fn begin_message(&mut self, arrival: Arrival<'_>) -> Envelope {
        self.budget -= 1;
        self.current = Some(Current::of(arrival));
        arrival.envelope()
    }

    #[inline(always)]
    fn next_interface(&mut self) {
        self.ready &= self.ready - 1;
        (self.budget, self.current) = (ROUND_BUDGET, None);
    }
}

impl Interface {
    /// Does a round of I/O, and says whether a message may be waiting for delivery.
    #[inline]
    fn progress(&mut self, events: &mut Events) -> bool {
        !self.directions.is_empty()
            && self.backend.get().progress(self.directions, events)
            && self.directions.contains(Directions::RECEIVE)
    }
}

impl Core {
    /// Does the work that is waiting, and hands messages and events to `sink`, in order for each
    /// endpoint. Returns zero if nothing happened.
    #[inline(always)]
    pub fn progress(&mut self, sink: &mut impl Sink) -> usize {
        match self.quick_round() {
            (None, 0) => 0,
            (None, rest) => self.thorough_round(rest, sink),
            (Some((endpoint, is_alone)), rest) => {
                self.offer_messages(endpoint, is_alone, rest, sink)
            }
        }
    }

    #[inline(never)]
    pub(super) fn thorough_round(&mut self, interfaces: u64, sink: &mut impl Sink) -> usize {
        if !self.begin_round(interfaces) {
            return 0;
        }
        let mut count = 0;
        while let Some(delivery) = self.next_delivery() {
            match delivery {
                Delivery::Message(envelope) => sink.message(self, envelope),
                Delivery::Event(event) => sink.event(self, event),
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
        // SAFETY: a transport keeps an arrival in place until its next `next_message`, `quick_progress` or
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

    /// Moves a [`receive_payload`](Self::receive_payload) that is in progress to other memory, and
    /// frees its old destination. The payload's last byte goes to the last byte of `destination`,
    /// which must be at least as long. The bytes that have already arrived are not copied.
    ///
    /// # Safety
    ///
    /// As for `receive_payload`.
    pub unsafe fn redirect_payload(
        &mut self,
        endpoint: EndpointId,
        token: u64,
        mut destination: SpanMut<'_>,
    ) {
        if let Ok(interface) = self.interface_of(endpoint)
            && let Some(interface) = self.interfaces.get_mut(interface.0)
        {
            // SAFETY: the caller keeps the memory until the transport has let go of it.
            interface.backend.get().redirect_rest(endpoint, token, unsafe { destination.detach() });
        }
    }

    /// Polls these interfaces, and says whether anything happened.
    pub(crate) fn begin_round(&mut self, interfaces: u64) -> bool {
        if self.round.held_back.is_some() {
            return true;
        }
        if interfaces == EVERYTHING && !self.attend() {
            return false;
        }
        self.round.current = None;
        self.round.ready = 0;
        for (id, interface) in self.interfaces.iter_mut() {
            if interfaces >> id.index() & 1 != 0 && interface.progress(&mut self.events) {
                self.round.ready |= 1 << id.index();
            }
        }
        self.round.ready != 0 || !self.events.0.is_empty()
    }

    /// Does what few rounds need, and says whether the round goes on.
    fn attend(&mut self) -> bool {
        if self.armed && self.events.0.is_empty() && self.sleepers.skip_round() {
            return false;
        }
        self.resume();
        if self.round.quick_rounds_left == 0 && self.polls_async_context {
            self.context.async_context().poll();
        }
        self.round.quick_rounds_left =
            self.round.quick_rounds_left.checked_sub(1).unwrap_or(QUICK_ROUNDS);
        if self.mailbox.has_mail() {
            self.read_mail();
        }
        true
    }

    /// The next message or event of this round.
    #[inline]
    pub(crate) fn next_delivery(&mut self) -> Option<Delivery> {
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
