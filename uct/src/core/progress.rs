//! Progress: a round of polling on the interfaces, then the delivery of what it found.
#![allow(unsafe_code)]

use std::hint::cold_path;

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
    /// Those that have had an endpoint. Every round polls the enabled ones among them.
    used: u64,
    directions: [Directions; MAX_INTERFACES],
    /// Those that can hold a payload in place.
    holding: u64,
    /// The turn of the first interface that every round polls, if there is one.
    first: Turn,
    turn: Turn,
    /// The rounds until the next full one.
    rounds_left: i32,
}

/// One interface's part in a round.
#[derive(Clone, Copy, Default)]
struct Turn {
    /// The interfaces that the round has yet to poll after this one.
    unpolled: u64,
    /// How many more messages it may deliver.
    budget: i32,
    /// Its index, or `MAX_INTERFACES` if there is none.
    interface: u16,
    directions: Directions,
    can_hold: bool,
}

impl Default for Round {
    fn default() -> Self {
        let (directions, turn) = ([Directions::empty(); MAX_INTERFACES], Turn::default());
        let first = Turn { interface: MAX_INTERFACES as u16, ..turn };
        Self { enabled: 0, used: 0, directions, holding: 0, first, turn, rounds_left: 0 }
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
        assign(&mut self.enabled, interface, !directions.is_empty());
        (self.directions[interface.0.index()], self.turn.budget) = (directions, 0);
        self.first = self.first_of(self.used & self.enabled);
    }

    pub(super) fn note_use(&mut self, interface: InterfaceId) {
        assign(&mut self.used, interface, true);
        self.first = self.first_of(self.used & self.enabled);
    }

    /// The turn of the first interface in a set.
    #[inline(always)]
    fn first_of(&self, set: u64) -> Turn {
        let index = set.trailing_zeros() as usize;
        let directions = self.directions.get(index).copied().unwrap_or_default();
        Turn {
            unpolled: set & set.wrapping_sub(1),
            budget: if directions.contains(Directions::RECEIVE) { ROUND_BUDGET } else { 0 },
            interface: index as u16,
            directions,
            can_hold: self.holding.unbounded_shr(index as u32) & 1 == 1,
        }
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
        let Turn { interface, directions, .. } = self.round.first;
        if let Some(backend) = self.backends.get(interface.into())
            && backend.progress(directions, &mut self.events)
        {
            self.round.turn = self.round.first;
            return true;
        }
        self.poll_interfaces(self.round.first.unpolled)
    }

    /// The round's next message or event. A handler may start a round of its own, which ends this one.
    #[inline(always)]
    pub fn next_delivery(&mut self) -> Option<Delivery> {
        loop {
            if self.events.current.phase != Phase::Waiting {
                self.events.current.phase = Phase::None;
                if self.round.turn.budget > 0 {
                    self.backends.at(self.delivering_interface()).next_message(&mut self.events);
                }
            }
            if !self.events.reports.is_empty() {
                cold_path();
                if let Some(event) = self.next_event() {
                    return Some(Delivery::Event(event));
                }
            }
            if self.events.current.phase == Phase::Waiting {
                self.events.current.phase = Phase::Delivered;
                self.round.turn.budget -= 1;
                return Some(Delivery::Message(self.events.current.envelope));
            }
            self.pause();
            if self.round.turn.unpolled == 0 || !self.poll_each(self.round.turn.unpolled) {
                return None;
            }
        }
    }

    /// The envelope of the latest message. Reading it again is cheaper than keeping it across a call.
    #[inline(always)]
    pub fn envelope(&self) -> Envelope {
        self.events.current.envelope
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
        self.round.turn.budget = 0;
    }

    /// The index of the current message's interface.
    #[inline(always)]
    pub(crate) fn delivering_interface(&self) -> usize {
        self.round.turn.interface.into()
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
        let is_possible = self.round.turn.can_hold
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
        let len = if phase == Phase::Delivered {
            envelope.resident
        } else {
            cold_path();
            0
        };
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
            (self.round.turn.unpolled, self.round.turn.budget) = (0, 0);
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
            if self.mailbox.take_notification() {
                self.events.push(Event::Notified);
            }
        }
        self.poll_interfaces(self.round.enabled)
    }

    /// Polls a set of interfaces until one has work. Says whether one has, or there are events.
    #[inline(always)]
    fn poll_interfaces(&mut self, set: u64) -> bool {
        if set != 0 {
            return self.poll_each(set);
        }
        (self.round.turn.unpolled, self.round.turn.budget) = (0, 0);
        !self.events.reports.is_empty()
    }

    #[inline(never)]
    fn poll_each(&mut self, mut set: u64) -> bool {
        while set != 0 {
            let index = set.trailing_zeros() as usize;
            if self.backends.at(index).progress(self.round.directions[index], &mut self.events) {
                self.round.turn = self.round.first_of(set);
                return true;
            }
            set &= set - 1;
        }
        self.poll_interfaces(0)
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
            Event::Completed { .. } | Event::Notified => true,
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
