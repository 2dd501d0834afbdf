//! Send completions: returning buffers to the pools, and reporting operations to the caller.
//!
//! Success is reported at once. Failure is reported when the connection closes, after all that had
//! arrived has been delivered.

use std::collections::VecDeque;

use rucx_ucs::{Error, Status};

use super::{Connection, TxPools};
use crate::transport::ib::{Completion, Slot, Work};
use crate::transport::rc::outstanding::Urgency;
use crate::transport::{Events, Pieces};
use crate::{Event, SpanMut};

/// The pool buffer that a request holds.
pub(crate) enum HeldSlot {
    Nothing,
    Buffer(Slot),
    /// Where an atomic's old value lands.
    Word(Slot),
}

/// How the caller learns that a request has ended.
pub(crate) enum Reply {
    None,
    /// An `Event::Sent` counts it.
    Sent,
    Token(u64),
    /// The held buffer is copied to the pieces first.
    Scatter(u64, Pieces),
    /// It closes the window with this token.
    Window(u64),
}

pub(crate) struct Request {
    held: HeldSlot,
    pub(super) reply: Reply,
    /// Whether the adapter uses the caller's memory.
    is_zcopy: bool,
    pub(super) takes_receive: bool,
    /// Whether it is a read or an atomic, which completes only when its response has arrived.
    has_answer: bool,
}

/// Which requests have failed, and which operations have yet to be reported.
pub(super) struct Outcomes {
    /// Requests from this number on were cut off by a failure.
    failed_from: u64,
    /// The peer's close notice confirmed all requests before this number.
    confirmed_until: u64,
    /// How many of the requests that ended took a receive buffer at the peer.
    receives_taken: u64,
    any_failed: bool,
    /// Each flush: the number of requests that it waits for, and its token.
    flushes: VecDeque<(u64, u64)>,
    failed_tokens: Vec<u64>,
}

impl Reply {
    #[inline]
    pub(crate) fn of(token: Option<u64>) -> Self {
        token.map_or(Self::None, Self::Token)
    }

    #[inline]
    pub(super) fn token(&self) -> Option<u64> {
        match self {
            Self::Token(token) | Self::Scatter(token, _) => Some(*token),
            Self::None | Self::Sent | Self::Window(_) => None,
        }
    }
}

impl Request {
    #[inline(always)]
    pub(super) fn new(work: &Work<'_>, held: HeldSlot, is_zcopy: bool, reply: Reply) -> Self {
        let takes_receive = matches!(work, Work::Send | Work::WriteWithImmediate(..));
        let has_answer = !takes_receive && !matches!(work, Work::Write(_));
        Self { held, reply, is_zcopy, takes_receive, has_answer }
    }

    /// A send that holds no buffer and reports no completion. It needs no record.
    const PLAIN_SEND: Self = Self {
        held: HeldSlot::Nothing,
        reply: Reply::None,
        is_zcopy: false,
        takes_receive: true,
        has_answer: false,
    };

    #[inline(always)]
    pub(super) fn into_record(self) -> Option<Self> {
        match self {
            Self {
                held: HeldSlot::Nothing,
                reply: Reply::None,
                is_zcopy: false,
                takes_receive: true,
                ..
            } => None,
            _ => Some(self),
        }
    }

    #[inline(always)]
    pub(super) fn urgency(&self, pools: &TxPools) -> Urgency {
        match (&self.reply, &self.held) {
            (Reply::None, HeldSlot::Nothing) => Urgency::Never,
            (Reply::None, HeldSlot::Buffer(_)) if !pools.wants_buffers_back() => Urgency::Never,
            (Reply::None | Reply::Sent, _) => Urgency::Soon,
            _ => Urgency::Now,
        }
    }
}

impl Default for Outcomes {
    fn default() -> Self {
        Self {
            failed_from: u64::MAX,
            confirmed_until: 0,
            receives_taken: 0,
            any_failed: false,
            flushes: VecDeque::new(),
            failed_tokens: Vec::new(),
        }
    }
}

impl Outcomes {
    pub(super) fn fail_from(&mut self, number: u64) {
        self.failed_from = self.failed_from.min(number);
    }

    pub(super) fn add_failed(&mut self, tokens: Vec<u64>) {
        self.failed_tokens.extend(tokens);
    }

    pub(super) fn add_flush(&mut self, until: u64, token: u64) {
        self.flushes.push_back((until, token));
    }
}

impl Connection {
    /// Ends the request that `completion` names, and those before it.
    #[inline]
    pub(crate) fn complete(
        &mut self,
        pools: &mut TxPools,
        completion: &Completion,
        events: &mut Events,
    ) {
        let Some(number) = self.outstanding.find(completion.id() as u32) else { return };
        if let Some(failure) = completion.failure() {
            self.outcomes.fail_from(number);
            self.fail(pools, failure.own_cause());
        }
        self.end_before(number + 1, pools, events);
        if let Some(guard) = self.exit_guard.as_ref().filter(|_| number + 1 >= self.messages_until)
        {
            guard.set(false);
        }
        if self.outstanding.lacks_signal() {
            self.list(pools);
        }
    }

    /// Ends every request, once the queue pair has been destroyed.
    pub(crate) fn abandon_requests(&mut self, pools: &mut TxPools, events: &mut Events) {
        self.outcomes.fail_from(self.outstanding.ended());
        self.end_before(u64::MAX, pools, events);
    }

    #[inline]
    fn end_before(&mut self, until: u64, pools: &mut TxPools, events: &mut Events) {
        let (endpoint, outcomes) = (self.endpoint, &mut self.outcomes);
        let mut sent = 0;
        let report_sent = |sent: &mut usize, events: &mut Events| {
            if *sent > 0 {
                events.push(Event::Sent { endpoint, count: std::mem::take(sent) });
            }
        };
        // A run of plain sends must lie on one side of the first that has failed.
        let split = outcomes.failed_from.max(outcomes.confirmed_until).min(until);
        while let Some((numbers, record)) =
            self.outstanding.pop_before(split).or_else(|| self.outstanding.pop_before(until))
        {
            let (number, count) = (numbers.start, numbers.end - numbers.start);
            let request = record.unwrap_or(Request::PLAIN_SEND);
            pools.outstanding -= count as usize;
            outcomes.receives_taken += count * u64::from(request.takes_receive);
            let succeeded = number < outcomes.failed_from
                || (number < outcomes.confirmed_until && !request.has_answer);
            outcomes.any_failed |= !succeeded;
            match (request.reply, &request.held) {
                (reply, _) if !succeeded => outcomes.failed_tokens.extend(reply.token()),
                (Reply::None, _) => {}
                (Reply::Sent, _) => sent += 1,
                (Reply::Window(token), _) => self.windows.recycle(token, pools, events),
                (Reply::Scatter(token, mut pieces), HeldSlot::Buffer(slot)) => {
                    report_sent(&mut sent, events);
                    let copied = SpanMut::scatter(&mut pieces, pools.buffers.bytes(slot).into());
                    events.complete(token, copied.map(|()| 0));
                }
                (Reply::Token(token) | Reply::Scatter(token, _), held) => {
                    report_sent(&mut sent, events);
                    let old = if let HeldSlot::Word(slot) = held {
                        pools.words.bytes(slot).first_chunk()
                    } else {
                        None
                    };
                    events.complete(token, Ok(old.map_or(0, |bytes| u64::from_ne_bytes(*bytes))));
                }
            }
            match request.held {
                HeldSlot::Nothing => {}
                HeldSlot::Buffer(slot) => pools.buffers.give_back(slot),
                HeldSlot::Word(slot) => pools.words.give_back(slot),
            }
            while let Some((_, token)) = outcomes
                .flushes
                .pop_front_if(|flush| flush.0 <= numbers.end && !outcomes.any_failed)
            {
                report_sent(&mut sent, events);
                events.complete(token, Ok(0));
            }
        }
        report_sent(&mut sent, events);
    }

    /// Applies the count of received sends and immediates from the peer's close notice.
    pub(crate) fn confirm(&mut self, received: u64) {
        let Some(skipped) = received.checked_sub(self.outcomes.receives_taken + 1) else { return };
        let mut receives =
            self.outstanding.iter().filter(|(_, it)| it.is_none_or(|it| it.takes_receive));
        if let Some((number, _)) = receives.nth(skipped as usize) {
            self.outcomes.confirmed_until = number + 1;
        }
    }

    /// Whether the peer's adapter may lack a message whose send has completed.
    pub(crate) fn has_undelivered(&self) -> bool {
        let acknowledged = self.outstanding.ended().min(self.outcomes.failed_from);
        self.messages_until > acknowledged.max(self.outcomes.confirmed_until)
    }

    /// Whether the adapter may be using any of the caller's memory.
    pub(crate) fn has_user_buffers(&mut self) -> bool {
        self.outstanding.records_mut().any(|request| request.is_zcopy)
    }

    /// Lets the requests continue with no caller waiting for them. Their operations count as
    /// failed.
    pub(crate) fn detach_requests(&mut self) {
        for request in self.outstanding.records_mut() {
            let reply = std::mem::replace(&mut request.reply, Reply::None);
            self.outcomes.failed_tokens.extend(reply.token());
        }
        // It no longer has an endpoint, so keep it off the service list.
        self.listed = true;
    }

    /// How many work requests have ended so far.
    pub(crate) fn requests_ended(&self) -> u64 {
        self.outstanding.ended()
    }

    /// Whether the adapter may be using the memory of the operation with this token.
    pub(crate) fn uses_user_buffer(&mut self, token: u64) -> bool {
        self.outstanding
            .records_mut()
            .any(|request| request.is_zcopy && request.reply.token() == Some(token))
    }

    /// Completes an operation as cancelled, once the adapter no longer uses its memory.
    pub(crate) fn cancel(&mut self, pools: &mut TxPools, token: u64, events: &mut Events) {
        self.destroy_window(token, events);
        self.cancel_two_sided(pools, token, events);
        let count = |this: &Self| {
            this.unposted_flushes.len()
                + this.outcomes.flushes.len()
                + this.outcomes.failed_tokens.len()
        };
        let before = count(self);
        self.unposted_flushes.retain(|&flush| flush != token);
        self.outcomes.flushes.retain(|flush| flush.1 != token);
        self.outcomes.failed_tokens.retain(|&failed| failed != token);
        let mut found = count(self) < before;
        if let Some(request) =
            self.outstanding.records_mut().find(|it| it.reply.token() == Some(token))
        {
            (request.reply, found) = (Reply::None, true);
        }
        if found {
            let error =
                Error::new(Status::Canceled, "the operation was cancelled; delivery is unknown");
            events.complete(token, Err(error));
        }
    }

    /// Completes, with `cause`, all that a stopped connection has left.
    pub(crate) fn report_failures(&mut self, cause: &Error, events: &mut Events) {
        let flushes = self
            .outcomes
            .flushes
            .drain(..)
            .map(|flush| flush.1)
            .chain(self.unposted_flushes.drain(..));
        for token in self.outcomes.failed_tokens.drain(..).chain(flushes) {
            events.complete(token, Err(cause.clone()));
        }
    }
}
