//! Active messages that have arrived, and their handlers, which are of type `H`.

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::ptr::NonNull;

use maybe_dangling::MaybeDangling;
use rucx_ucs::Status;
use rustc_hash::FxHashMap;

use crate::raw::{Core, EndpointId, MessageId};

pub(super) struct Inbox<H> {
    /// By id. Moving a bare box would invalidate the pointer to a handler that runs.
    handlers: Vec<Option<MaybeDangling<H>>>,
    due: VecDeque<(u16, MessageId)>,
    unhandled: FxHashMap<u16, VecDeque<MessageId>>,
    /// The id of the handler that runs.
    running: Option<u16>,
    /// That handler, if it has been replaced or removed meanwhile.
    retired: Option<MaybeDangling<H>>,
}

impl<H> Default for Inbox<H> {
    fn default() -> Self {
        let (handlers, due, unhandled) = Default::default();
        Self { handlers, due, unhandled, running: None, retired: None }
    }
}

impl<H: DerefMut> Inbox<H> {
    /// Whether a handler should be run. One runs at a time.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        !self.due.is_empty() && self.running.is_none()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, id: u16, message: MessageId) {
        match self.handlers.get(usize::from(id)) {
            Some(Some(_)) => self.due.push_back((id, message)),
            _ => self.keep(id, message),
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
    pub(super) fn begin_call_now(&mut self, id: u16) -> Option<NonNull<H::Target>> {
        if self.due.is_empty() { self.begin_call(id) } else { None }
    }

    /// The next message that is due, with its id, unless a handler is running.
    #[inline(always)]
    pub(super) fn next_due(&mut self) -> Option<(u16, MessageId)> {
        if self.running.is_some() { None } else { self.due.pop_front() }
    }

    /// Lends the handler for `id`, if it has one and none is running. Until
    /// [`end_call`](Self::end_call), the inbox neither uses nor drops it, but may move it. So `H`
    /// must be a box, whose target stays where it is.
    #[inline(always)]
    pub(super) fn begin_call(&mut self, id: u16) -> Option<NonNull<H::Target>> {
        let handler =
            self.handlers.get_mut(usize::from(id))?.as_mut().filter(|_| self.running.is_none())?;
        self.running = Some(id);
        Some(NonNull::from(&mut ***handler))
    }

    /// Says whether the handler has been replaced meanwhile, and so is [retired](Self::take_retired).
    #[inline(always)]
    pub(super) fn end_call(&mut self) -> bool {
        self.running = None;
        self.retired.is_some()
    }

    pub(super) fn take_retired(&mut self) -> Option<H> {
        self.retired.take().map(MaybeDangling::into_inner)
    }

    /// Sets or removes the handler for `id`, and returns the previous one unless that is running.
    pub(super) fn replace(&mut self, id: u16, handler: Option<H>) -> Option<H> {
        let index = usize::from(id);
        self.handlers.resize_with(self.handlers.len().max(index + 1), || None);
        let previous =
            std::mem::replace(&mut self.handlers[index], handler.map(MaybeDangling::new));
        let waiting = self.unhandled.remove(&id).into_iter().flatten().map(|it| (id, it));
        for (id, message) in std::mem::take(&mut self.due).into_iter().chain(waiting) {
            self.push(id, message);
        }
        if self.running == Some(id) && self.retired.is_none() {
            self.retired = previous;
            return None;
        }
        previous.map(MaybeDangling::into_inner)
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
