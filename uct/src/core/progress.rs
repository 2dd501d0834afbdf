//! Progress: a round of polling on the interfaces, then the delivery of what it found.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};

use super::Core;
use super::backends::MAX_INTERFACES;
use crate::memory::copy::prefetch_for_write;
use crate::transport::{Current, Phase, Pieces, Report};
use crate::{
    Directions, EndpointId, Envelope, Event, InterfaceId, MemoryKind, Posted, Span, SpanMut,
};

/// The most messages that one interface delivers in a round, so that `progress` always returns.
const ROUND_BUDGET: i32 = 128;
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

/// One thing that a round of progress has found.
#[derive(Debug)]
pub enum Delivery {
    /// An active message. Its [payload](Core::payload) can be read until the next delivery.
    Message(Envelope),
    /// Anything else.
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
    /// Those that can hold a payload in place.
    holding: u64,
    /// Those that the present round has yet to poll.
    unpolled: u64,
    /// The interface that is delivering, and how many more messages it may deliver in this round.
    interface: usize,
    budget: i32,
    /// The rounds until the next full one.
    rounds_left: i32,
}

impl Default for Round {
    fn default() -> Self {
        let directions = [Directions::empty(); MAX_INTERFACES];
        let [enabled, used, polled, holding, unpolled] = [0; _];
        let (interface, budget, rounds_left) = (0, 0, 0);
        Self {
            enabled,
            used,
            polled,
            directions,
            holding,
            unpolled,
            interface,
            budget,
            rounds_left,
        }
    }
}

impl Round {
    /// Makes the next round a full one.
    pub(super) fn make_next_full(&mut self) {
        self.rounds_left = 0;
    }

    pub(super) fn add(&mut self, interface: InterfaceId, can_hold: bool) {
        assign(&mut self.holding, interface, can_hold);
        self.enable(interface, Directions::all());
    }

    pub(super) fn enable(&mut self, interface: InterfaceId, directions: Directions) {
        let index = interface.0.index();
        assign(&mut self.enabled, interface, !directions.is_empty());
        (self.directions[index], self.polled, self.budget) =
            (directions, self.used & self.enabled, 0);
    }

    pub(super) fn note_use(&mut self, interface: InterfaceId) {
        self.used |= 1 << interface.0.index();
        self.polled = self.used & self.enabled;
    }
}

fn assign(set: &mut u64, interface: InterfaceId, is_member: bool) {
    let index = interface.0.index();
    *set = *set & !(1 << index) | u64::from(is_member) << index;
}

impl Core {
    /// Does the work that is waiting, and hands messages and events to `sink`, in order for each
    /// endpoint. Returns zero if nothing happened.
    pub fn progress(&mut self, sink: &mut impl EventSink) -> usize {
        if !self.poll() {
            return 0;
        }
        let mut count = 0;
        while let Some(delivery) = self.next_delivery() {
            match delivery {
                Delivery::Message(envelope) => {
                    self.prepare_reply();
                    sink.message(self, envelope);
                }
                Delivery::Event(event) => sink.event(self, event),
            }
            count += 1;
        }
        count.max(1)
    }

    /// The first half of [`progress`](Self::progress), for a caller that unlocks the core between
    /// deliveries. It starts a round, and says whether anything has happened. If so, call
    /// [`next_delivery`](Self::next_delivery) until that has none, or a message may be lost.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.round.rounds_left -= 1;
        if self.round.rounds_left < 0 || self.mailbox.has_mail() {
            return self.begin_full_round();
        }
        self.events.current.phase = Phase::None;
        self.round.unpolled = self.round.polled;
        self.poll_interfaces()
    }

    /// The round's next message or event. A handler may start a round of its own, which ends this one.
    #[inline(always)]
    pub fn next_delivery(&mut self) -> Option<Delivery> {
        loop {
            if self.events.current.phase != Phase::Waiting {
                self.events.current.phase = Phase::None;
                if self.round.budget > 0 {
                    self.backends.at(self.round.interface).next_message(&mut self.events);
                }
            }
            if !self.events.reports.is_empty()
                && let Some(event) = self.next_event()
            {
                return Some(Delivery::Event(event));
            }
            if self.events.current.phase == Phase::Waiting {
                self.events.current.phase = Phase::Delivered;
                self.round.budget -= 1;
                return Some(Delivery::Message(self.events.current.envelope));
            }
            self.pause();
            if self.round.unpolled == 0 || !self.poll_other_interfaces() {
                return None;
            }
        }
    }

    /// Starts to fetch the memory that an [expected](Self::expects_reply) reply would be written to.
    ///
    /// Call it shortly before the code that may reply, and at the end of a round. The peer polls that
    /// memory, so it takes back what was fetched too early. Only the first call for a message counts.
    #[inline(always)]
    pub fn prepare_reply(&mut self) {
        if let Some(line) = self.events.reply_line {
            self.events.reply_line = None;
            prefetch_for_write(std::ptr::with_exposed_provenance(line.get()));
        }
    }

    /// Whether a reply to the latest message is likely, as it is if this side has sent since the
    /// message before.
    #[inline(always)]
    pub fn expects_reply(&self) -> bool {
        self.events.reply_line.is_some()
    }

    /// Takes no more messages from the current one's interface in this call of `progress`. They stay
    /// with their transport, and other interfaces still get their turn.
    #[inline(always)]
    pub fn pause(&mut self) {
        self.round.budget = 0;
    }

    /// The index of the current message's interface.
    #[inline(always)]
    pub(crate) fn delivering_interface(&self) -> usize {
        self.round.interface
    }

    /// Drops the current message if it came on `endpoint`, whose memory is about to be freed.
    pub(super) fn forget_message_of(&mut self, endpoint: EndpointId) {
        if self.events.current.envelope.endpoint == endpoint {
            self.events.current.phase = Phase::None;
        }
    }

    /// Keeps the current message's [payload](Self::payload) where it is until
    /// [`release_payload`](Self::release_payload), whatever is called meanwhile. On `shm` its sender
    /// can fill the rest of the ring, and must then wait. So do not wait for that peer before
    /// releasing it.
    ///
    /// This returns false, and does nothing, if no message is being delivered, while another payload is
    /// held, or if the interface lacks [`AM_HELD_IN_PLACE`](crate::Capabilities::AM_HELD_IN_PLACE).
    #[inline(always)]
    pub fn hold_payload(&mut self) -> bool {
        let is_possible = self.round.holding >> self.round.interface & 1 == 1
            && self.events.held.is_none()
            && self.events.current.phase == Phase::Delivered;
        if is_possible {
            self.events.held = Some(self.events.current.envelope.endpoint);
            self.events.holds += 1;
        }
        is_possible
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

    /// [`poll`](Self::poll), with the infrequent work of a round.
    #[cold]
    #[inline(never)]
    fn begin_full_round(&mut self) -> bool {
        // A message that waited behind an event whose handler panicked goes first.
        let is_waiting = self.events.current.phase == Phase::Waiting;
        if is_waiting || self.armed && self.events.reports.is_empty() && self.skip_round() {
            self.round.make_next_full();
            (self.round.unpolled, self.round.budget) = (0, 0);
            return is_waiting;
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
        self.round.unpolled = self.round.enabled;
        self.poll_interfaces()
    }

    /// Polls the round's remaining interfaces until one has work. Says whether one has, or there are
    /// events.
    #[inline(always)]
    fn poll_interfaces(&mut self) -> bool {
        while let unpolled @ 1.. = self.round.unpolled {
            let index = unpolled.trailing_zeros() as usize;
            self.round.unpolled = unpolled & (unpolled - 1);
            let directions = self.round.directions[index];
            if self.backends.at(index).progress(directions, &mut self.events) {
                let receives = self.round.directions[index].contains(Directions::RECEIVE);
                self.round.interface = index;
                self.round.budget = if receives { ROUND_BUDGET } else { 0 };
                return true;
            }
        }
        self.pause();
        !self.events.reports.is_empty()
    }

    #[inline(never)]
    fn poll_other_interfaces(&mut self) -> bool {
        self.poll_interfaces()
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
