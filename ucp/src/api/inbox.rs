//! Active messages that have arrived, and their handlers, which are of type `H`.

use std::collections::VecDeque;

use rucx_ucs::Status;
use rustc_hash::FxHashMap;

use crate::raw::{Core, EndpointId, MessageId};

enum Slot<H> {
    Unset,
    /// `None` while the handler runs.
    Set(Option<H>),
}

pub(super) struct Inbox<H> {
    /// By id.
    handlers: Vec<Slot<H>>,
    due: VecDeque<(u16, MessageId)>,
    unhandled: FxHashMap<u16, VecDeque<MessageId>>,
    is_running: bool,
}

impl<H> Default for Inbox<H> {
    fn default() -> Self {
        let (handlers, due, unhandled) = Default::default();
        Self { handlers, due, unhandled, is_running: false }
    }
}

impl<H> Inbox<H> {
    /// Whether a handler should be run. One runs at a time.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        !self.due.is_empty() && !self.is_running
    }

    #[inline(always)]
    pub(super) fn push(&mut self, id: u16, message: MessageId) {
        match self.handlers.get(usize::from(id)) {
            None | Some(Slot::Unset) => self.keep(id, message),
            Some(_) => self.due.push_back((id, message)),
        }
    }

    #[inline(never)]
    fn keep(&mut self, id: u16, message: MessageId) {
        self.unhandled.entry(id).or_default().push_back(message);
    }

    /// The oldest message for an `id` that has no handler.
    pub(super) fn take_unhandled(&mut self, id: u16) -> Option<MessageId> {
        self.unhandled.get_mut(&id)?.pop_front()
    }

    /// As [`begin_call`](Self::begin_call), if a message that arrives now can go straight to its handler.
    #[inline(always)]
    pub(super) fn begin_call_now(&mut self, id: u16) -> Option<H> {
        if self.due.is_empty() && !self.is_running { self.begin_call(id) } else { None }
    }

    /// The next message that is due, with its id, unless a handler is running.
    #[inline(always)]
    pub(super) fn next_due(&mut self) -> Option<(u16, MessageId)> {
        if self.is_running { None } else { self.due.pop_front() }
    }

    /// Takes out the handler for `id`, if it has one. It must be [put back](Self::end_call).
    #[inline(always)]
    pub(super) fn begin_call(&mut self, id: u16) -> Option<H> {
        let Slot::Set(handler) = self.handlers.get_mut(usize::from(id))? else { return None };
        let handler = handler.take()?;
        self.is_running = true;
        Some(handler)
    }

    /// Takes `handler` back, or returns it if it has been replaced or removed meanwhile.
    #[inline(always)]
    pub(super) fn end_call(&mut self, id: u16, handler: H) -> Option<H> {
        self.is_running = false;
        match self.handlers.get_mut(usize::from(id)) {
            Some(Slot::Set(slot @ None)) => slot.replace(handler),
            _ => Some(handler),
        }
    }

    /// Sets or removes the handler for `id`, and returns the previous one.
    pub(super) fn replace(&mut self, id: u16, handler: Option<H>) -> Option<H> {
        let index = usize::from(id);
        self.handlers.resize_with(self.handlers.len().max(index + 1), || Slot::Unset);
        let slot = handler.map_or(Slot::Unset, |handler| Slot::Set(Some(handler)));
        let previous = std::mem::replace(&mut self.handlers[index], slot);
        let waiting = self.unhandled.remove(&id).into_iter().flatten().map(|it| (id, it));
        for (id, message) in std::mem::take(&mut self.due).into_iter().chain(waiting) {
            self.push(id, message);
        }
        if let Slot::Set(previous) = previous { previous } else { None }
    }

    /// Refuses the messages from an endpoint that nobody has taken yet.
    pub(super) fn discard(&mut self, core: &mut Core, endpoint: EndpointId) {
        let mut stays = |message: MessageId| {
            let is_its = core.message(message).is_ok_and(|info| info.endpoint == endpoint);
            if is_its {
                core.refuse_message(message, Status::NotConnected);
            }
            !is_its
        };
        self.due.retain(|&(_, message)| stays(message));
        self.unhandled.values_mut().for_each(|queue| queue.retain(|&message| stays(message)));
    }
}
