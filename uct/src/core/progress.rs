//! Progress: a round of polling on the interfaces, then the delivery of what it found.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};

use super::Core;
use super::backends::MAX_INTERFACES;
use crate::transport::{Current, Phase, Pieces, Report};
use crate::{
    Directions, EndpointId, Envelope, Event, InterfaceId, MemoryKind, Posted, Span, SpanMut,
};

/// The most messages that one interface delivers in a round, so that `progress` always returns.
const ROUND_BUDGET: u32 = 128;
/// The number of rounds between two full ones, which also poll the unused interfaces and, in poll
/// mode, the async context.
const FULL_ROUND_PERIOD: i32 = 63;

/// Receives what [`Core::progress`] finds. Messages and events come with the core, to post on.
pub trait EventSink {
    /// An active message. Its [payload](Core::payload) can be read until this returns.
    fn message(&mut self, core: &mut Core, envelope: Envelope);

    /// Anything else.
    fn event(&mut self, core: &mut Core, event: Event);
}

pub(crate) enum Delivery {
    Message(Envelope),
    Event(Event),
}

/// The state of polling. Each set of interfaces is a bit mask by interface index.
pub(super) struct Round {
    /// Those that make progress.
    enabled: u64,
    /// Those that have had an endpoint.
    used: u64,
    /// Those that are in both sets. Every round polls them.
    polled: u64,
    directions: [Directions; MAX_INTERFACES],
    /// The messages that the interface which was polled last may still deliver.
    budget: u32,
    /// The rounds until the next full one.
    rounds_left: i32,
}

impl Default for Round {
    fn default() -> Self {
        let directions = [Directions::empty(); MAX_INTERFACES];
        Self { enabled: 0, used: 0, polled: 0, directions, budget: 0, rounds_left: 0 }
    }
}

impl Round {
    /// Makes the next round a full one.
    pub(super) fn make_next_full(&mut self) {
        self.rounds_left = 0;
    }

    pub(super) fn enable(&mut self, interface: InterfaceId, directions: Directions) {
        let index = interface.0.index();
        self.enabled = self.enabled & !(1 << index) | u64::from(!directions.is_empty()) << index;
        (self.directions[index], self.polled, self.budget) =
            (directions, self.used & self.enabled, 0);
    }

    pub(super) fn note_use(&mut self, interface: InterfaceId) {
        self.used |= 1 << interface.0.index();
        self.polled = self.used & self.enabled;
    }
}

impl Core {
    /// Does the work that is waiting, and hands messages and events to `sink`, in order for each
    /// endpoint. Returns zero if nothing happened.
    #[inline(always)]
    pub fn progress(&mut self, sink: &mut impl EventSink) -> usize {
        let (mut unpolled, mut count) = (self.begin_round(), 0);
        while let Some(interface) = self.poll(&mut unpolled) {
            count += self.deliver(interface, sink);
        }
        count
    }

    #[inline(never)]
    fn deliver(&mut self, interface: usize, sink: &mut impl EventSink) -> usize {
        let mut count = 0;
        while let Some(delivery) = self.next_delivery(interface) {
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
    #[inline(always)]
    pub fn pause(&mut self) {
        self.round.budget = 0;
    }

    /// Drops the current message if it came on `endpoint`, whose memory is about to be freed.
    pub(super) fn forget_message_of(&mut self, endpoint: EndpointId) {
        if self.events.current.envelope.endpoint == endpoint {
            self.events.current.phase = Phase::None;
        }
    }

    /// Keeps the current message's [payload](Self::payload) where it is until
    /// [`release_payload`](Self::release_payload), whatever is called meanwhile, and
    /// [pauses](Self::pause). Its sender can fill the rest of the ring, and must then wait. So do
    /// not wait for that peer before releasing it.
    ///
    /// The interface must have [`AM_HELD_IN_PLACE`](crate::Capabilities::AM_HELD_IN_PLACE). This
    /// returns false, and does nothing, while another payload is held.
    #[inline(always)]
    pub fn hold_payload(&mut self, endpoint: EndpointId) -> bool {
        let is_free = self.events.held.is_none();
        if is_free {
            self.events.held = Some(endpoint);
            self.pause();
        }
        is_free
    }

    /// Undoes [`hold_payload`](Self::hold_payload).
    #[inline(always)]
    pub fn release_payload(&mut self) {
        self.events.held = None;
    }

    /// The resident payload of the message that is being delivered. It may lie in memory that the
    /// peer can change, so copy a value out before checking it. Empty if there is no such message,
    /// or its endpoint has been closed.
    #[inline(always)]
    pub fn payload(&self) -> Span<'_> {
        let Current { phase, envelope, start } = self.events.current;
        let len = if phase == Phase::Delivered { envelope.resident } else { 0 };
        // SAFETY: a transport keeps an arrival in place until its next `next_message` or
        // `progress`, or the endpoint's `close`. Each needs `&mut self`, and ends that phase.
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
        if self.events.current.phase != Phase::Delivered {
            return Err(Error::new(Status::NoMessage, "no message is being delivered"));
        }
        let (message, resident) = (self.events.current.envelope, self.payload());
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
                // SAFETY: the caller keeps the memory until the transport has released it.
                rest.push(unsafe { piece.detach() }.slice(here, piece.len() - here)?);
            }
        }
        if rest.is_empty() {
            return Ok(Posted::Done(0));
        }
        // The transport may reuse the resident part from here on, and takes only one destination.
        self.events.current.phase = Phase::None;
        self.wake_sleepers();
        let interface = self.interface_of(message.endpoint)?;
        self.backends.of(interface).receive_rest(message.endpoint, rest, token)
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
        if let Ok(interface) = self.interface_of(endpoint) {
            // SAFETY: the caller keeps the memory until the transport has released it.
            self.backends
                .of(interface)
                .redirect_rest(endpoint, token, unsafe { destination.detach() });
        }
    }

    /// Starts a round, and returns the interfaces to [poll](Self::poll).
    #[inline(always)]
    pub(crate) fn begin_round(&mut self) -> u64 {
        self.round.rounds_left -= 1;
        if self.round.rounds_left < 0 || self.mailbox.has_mail() {
            return self.begin_full_round();
        }
        self.events.current.phase = Phase::None;
        self.round.polled
    }

    /// Does the infrequent work of a round, and returns the interfaces to poll.
    #[cold]
    #[inline(never)]
    fn begin_full_round(&mut self) -> u64 {
        // A message that waited behind an event whose handler panicked goes first.
        if self.events.current.phase == Phase::Waiting
            || self.armed && self.events.reports.is_empty() && self.skip_round()
        {
            self.round.make_next_full();
            return 0;
        }
        self.events.current.phase = Phase::None;
        self.resume();
        if self.round.rounds_left < 0 {
            self.round.rounds_left = FULL_ROUND_PERIOD;
            if self.polls_async_context {
                self.context.async_context().poll();
            }
        }
        if self.mailbox.has_mail() {
            self.drain_mailbox();
        }
        self.round.enabled
    }

    /// Polls the `unpolled` interfaces until one has work, and returns its index for
    /// [`next_delivery`](Self::next_delivery). After the last one, it returns once more if events
    /// remain.
    #[inline(always)]
    pub(crate) fn poll(&mut self, unpolled: &mut u64) -> Option<usize> {
        while *unpolled != 0 {
            let index = unpolled.trailing_zeros() as usize;
            *unpolled &= *unpolled - 1;
            let directions = self.round.directions[index];
            if self.backends.at(index).progress(directions, &mut self.events) {
                let receives = self.round.directions[index].contains(Directions::RECEIVE);
                self.round.budget = if receives { ROUND_BUDGET } else { 0 };
                return Some(index);
            }
        }
        if self.events.reports.is_empty() && self.events.current.phase != Phase::Waiting {
            return None;
        }
        self.pause();
        Some(0)
    }

    /// The next event, or message of the interface that was polled.
    #[inline(always)]
    pub(crate) fn next_delivery(&mut self, interface: usize) -> Option<Delivery> {
        if self.events.current.phase != Phase::Waiting {
            self.events.current.phase = Phase::None;
            if self.round.budget > 0 {
                self.backends.at(interface).next_message(&mut self.events);
            }
        }
        if !self.events.reports.is_empty()
            && let Some(event) = self.next_event()
        {
            return Some(Delivery::Event(event));
        }
        if self.events.current.phase != Phase::Waiting {
            return None;
        }
        self.events.current.phase = Phase::Delivered;
        self.round.budget = self.round.budget.saturating_sub(1);
        Some(Delivery::Message(self.events.current.envelope))
    }

    #[inline(never)]
    fn next_event(&mut self) -> Option<Event> {
        match self.events.current.phase {
            Phase::Waiting => self.round.make_next_full(),
            // The transport has said that it has no more.
            _ => self.pause(),
        }
        while let Some(report) = self.events.reports.pop_front() {
            if let Some(event) = self.handle_report(report) {
                return Some(event);
            }
        }
        None
    }

    /// Acts on a transport's report, and returns it if it is an event that is still of interest.
    fn handle_report(&mut self, report: Report) -> Option<Event> {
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
            | Event::Answered { endpoint, .. }
            | Event::Sent { endpoint, .. }
            | Event::Immediate { endpoint, .. }
            | Event::Disconnected { endpoint, .. } => self.endpoints.get(endpoint.0).is_some(),
        };
        wanted.then_some(event)
    }
}
