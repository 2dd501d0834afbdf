//! Quick rounds of progress, which do no I/O.
//!
//! They ask only the interfaces that have had an endpoint. The one with shortcuts offers its
//! messages where they lie, and any that has more to do gets a [thorough](super::progress) round.

use super::Core;
use super::progress::{Current, EVERYTHING, ROUND_BUDGET, Sink};
use crate::transport::{Arrival, Next, Quick, Transport, dispatch};
use crate::{Directions, EndpointId, Envelope, InterfaceId, Span, Uptake};

impl Core {
    /// The endpoint that has news, as in [`Quick::News`], and the interfaces that need a thorough round.
    #[inline(always)]
    pub(crate) fn quick_round(&mut self) -> (Option<(EndpointId, bool)>, u64) {
        if self.round.quick_rounds_left == 0 || self.mailbox.has_mail() || !self.is_settled() {
            return (None, EVERYTHING);
        }
        self.round.quick_rounds_left -= 1;
        let rest = if self.round.others == 0 { 0 } else { self.ask_others() };
        // Last, so that nothing stands between a message and its delivery.
        match self.ask_express() {
            Quick::Idle => (None, rest),
            Quick::News(endpoint, is_alone) => (Some((endpoint, is_alone)), rest),
            Quick::Busy => (None, rest | 1 << self.express),
        }
    }

    /// Returns those that are not idle.
    #[inline(never)]
    fn ask_others(&mut self) -> u64 {
        let (mut unasked, mut busy) = (self.round.others, 0);
        while unasked != 0 {
            let index = unasked.trailing_zeros() as usize;
            unasked &= unasked - 1;
            if let Some(interface) = self.interfaces.at_mut(index)
                && !dispatch!(&interface.backend, transport => transport.is_idle())
            {
                busy |= 1 << index;
            }
        }
        busy
    }

    #[inline(always)]
    fn ask_express(&mut self) -> Quick {
        match self.interfaces.at_mut(self.express) {
            Some(interface) if interface.directions == Directions::all() => {
                dispatch!(&mut interface.backend, transport => transport.quick_progress())
            }
            Some(_) => Quick::Busy,
            None => Quick::Idle,
        }
    }

    /// Has quick rounds ask this interface from now on.
    pub(super) fn watch(&mut self, interface: InterfaceId) {
        let mut in_use = self.round.others | 1 << interface.0.index();
        if self.interfaces.get_mut(interface.0).is_some_and(|it| it.backend.get().has_shortcuts()) {
            in_use |= 1_u64.unbounded_shl(self.express as u32);
            self.express = interface.0.index();
        }
        self.round.others = in_use & !1_u64.unbounded_shl(self.express as u32);
    }

    /// Whether nothing is being delivered, or must be before the next message.
    #[inline(always)]
    fn is_settled(&self) -> bool {
        self.round.current.is_none() && self.events.0.is_empty()
    }

    /// Makes the next message of an endpoint with news the current one, until
    /// [`end_message`](Self::end_message), and says whether anything follows it. `None` calls for a
    /// thorough round.
    #[inline(always)]
    pub(crate) fn begin_message(&mut self, endpoint: EndpointId) -> Option<(Envelope, bool)> {
        let (arrival, has_more) = self.ask_endpoint(endpoint, |_| true)?;
        let (current, envelope) = (Current::of(arrival), arrival.envelope());
        self.round.current = Some(current);
        Some((envelope, has_more))
    }

    /// Says whether another message may follow with no thorough round.
    #[inline(always)]
    pub(crate) fn end_message(&mut self) -> bool {
        self.round.current = None;
        self.is_settled()
    }

    /// Takes an endpoint's next message if it lies ready in shared memory and `accept` says so, and
    /// does nothing else: this is no substitute for `progress`. The peer can change the payload.
    #[inline(always)]
    #[doc(hidden)]
    pub fn take_next(
        &mut self,
        endpoint: EndpointId,
        accept: impl FnOnce(Envelope) -> bool,
    ) -> Option<(Envelope, Span<'_>)> {
        if !self.is_settled() {
            return None;
        }
        let (arrival, _) = self.ask_endpoint(
            endpoint,
            #[inline(always)]
            |arrival| accept(arrival.envelope()),
        )?;
        Some((arrival.envelope(), arrival.resident))
    }

    #[inline(always)]
    fn ask_endpoint(
        &mut self,
        endpoint: EndpointId,
        accept: impl FnOnce(Arrival<'_>) -> bool,
    ) -> Next<'_> {
        match self.interfaces.at_mut(self.express) {
            Some(home) if home.directions.contains(Directions::RECEIVE) => {
                dispatch!(&mut home.backend, transport => transport.take_next(endpoint, accept))
            }
            _ => None,
        }
    }

    /// Goes on from a quick round that has found news.
    #[inline(never)]
    pub(super) fn offer_messages(
        &mut self,
        mut endpoint: EndpointId,
        is_alone: bool,
        mut rest: u64,
        sink: &mut impl Sink,
    ) -> usize {
        let (mut count, mut uptake) = (0, Uptake::Taken);
        loop {
            let next = self.ask_endpoint(
                endpoint,
                #[inline(always)]
                |arrival| {
                    uptake = sink.offer(arrival.envelope(), arrival.resident);
                    true
                },
            );
            let Some((arrival, has_more)) = next else {
                rest |= 1 << self.express;
                break;
            };
            if uptake == Uptake::Declined {
                let (current, envelope) = (Current::of(arrival), arrival.envelope());
                uptake = self.deliver(current, envelope, sink);
                if !self.is_settled() {
                    (uptake, rest) = (Uptake::Last, rest | 1 << self.express);
                }
            }
            count += 1;
            if uptake == Uptake::Last || count == ROUND_BUDGET as usize || is_alone && !has_more {
                break;
            }
            if !has_more {
                let Quick::News(other, _) = self.ask_express() else { break };
                endpoint = other;
            }
        }
        if rest == 0 { count } else { count + self.thorough_round(rest, sink) }
    }

    /// Hands a message that the sink has declined in place to its ordinary method.
    #[inline(never)]
    fn deliver(&mut self, current: Current, envelope: Envelope, sink: &mut impl Sink) -> Uptake {
        (self.round.ready, self.round.current) = (1 << self.express, Some(current));
        sink.message(self, envelope);
        self.round.current = None;
        let has_paused = std::mem::take(&mut self.round.ready) == 0;
        if has_paused { Uptake::Last } else { Uptake::Taken }
    }
}
