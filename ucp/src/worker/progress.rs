//! The progress loop, the work that it defers, and sleeping.

use std::os::fd::{AsFd, BorrowedFd};

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, Delivery, Signaller, Sleep};

use super::event::Event;
use super::state::{Core, State};
use crate::am::in_place::InPlace;
use crate::ids::{EndpointId, MessageId};
use crate::request::completion::Completion;

impl AsFd for Core {
    /// Readable, after a successful [`arm`](Core::arm), once `progress` has something to do.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.uct.as_fd()
    }
}

impl Core {
    /// Does the work that is waiting, and disarms. Zero means that nothing happened.
    #[inline]
    pub fn progress(&mut self) -> usize {
        if self.poll() { self.finish_round() } else { 0 }
    }

    #[inline(never)]
    fn finish_round(&mut self) -> usize {
        let mut work = 0;
        self.deliver(&mut work, |_, _| None::<()>);
        work
    }

    /// The first half of [`progress`](Self::progress): starts a round, and says whether it has work.
    /// If so, call [`deliver`](Self::deliver) until that returns `None`.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.state.is_quiet = !self.uct.poll();
        !self.state.is_quiet || self.state.has_deferred_work
    }

    /// Goes on with the round, and counts its steps in `work`.
    ///
    /// It stops early at an active message that can be left where it arrived, if `handler_for` gives
    /// a handler for its id and the length of its header. A handler that is given is always returned.
    /// That message is older than every event.
    /// Handle it, with the core free for any call, and then [release](Self::release_in_place) it.
    #[inline(always)]
    pub fn deliver<H>(
        &mut self,
        work: &mut usize,
        mut handler_for: impl FnMut(u16, usize) -> Option<H>,
    ) -> Option<(H, InPlace)> {
        let Self { uct, state } = self;
        while let Some(delivery) = uct.next_delivery() {
            *work += 1;
            match delivery {
                Delivery::Message(envelope) => {
                    if let Some(in_place) = state.on_envelope(uct, envelope, &mut handler_for) {
                        state.activity = true;
                        return Some(in_place);
                    }
                }
                Delivery::Event(event) => state.on_event(uct, event),
            }
        }
        if state.has_deferred_work {
            state.do_deferred_work(uct);
        }
        uct.prepare_reply();
        state.activity = true;
        *work = (*work).max(1);
        None
    }

    /// Prepares for a reply to the message that was left in place. Call it just before a handler
    /// that takes little time. Otherwise the end of the round does it.
    #[inline(always)]
    pub fn prepare_reply(&mut self) {
        self.uct.prepare_reply();
    }

    /// The oldest event. Any call that takes `&mut self` may add some; take them all regularly.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.state.events.pop_front()
    }

    /// The oldest event's id and message, if it is an [`Event::Message`].
    #[inline(always)]
    pub(crate) fn next_message(&mut self) -> Option<(u16, MessageId)> {
        let &Event::Message { id, message } = self.state.events.front()? else { return None };
        // It owns nothing.
        std::mem::forget(self.state.events.pop_front());
        Some((id, message))
    }

    /// The oldest record that an outcome has been [written into](Self::complete_into). Take these
    /// before the events, which may refer to the end of their operations.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<std::ptr::NonNull<Completion>> {
        self.state.completed.pop()
    }

    /// Whether [`next_event`](Self::next_event) or [`next_completion`](Self::next_completion) has one.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.state.events.is_empty() | !self.state.completed.is_empty()
    }

    /// Whether, since this was last asked, anything has happened or been posted that a thread which
    /// sleeps on the worker should wake up for. See [`wake_sleepers`](Self::wake_sleepers).
    #[inline]
    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.state.activity)
    }

    /// Prepares the [descriptor](AsFd) to become readable at the next event. `false` means that
    /// there is work already. After any other call on the core, arm again before sleeping.
    pub fn arm(&mut self) -> Result<bool> {
        Ok(self.is_idle() && self.uct.arm()?)
    }

    /// As [`arm`](Self::arm), for one of several threads, which can unlock the core before it sleeps.
    pub fn prepare_sleep(&mut self) -> Result<Option<Sleep>> {
        if self.is_idle() { self.uct.prepare_sleep() } else { Ok(None) }
    }

    /// Wakes the threads that [sleep](Self::prepare_sleep) on the worker. It is one branch if none does.
    #[inline]
    pub fn wake_sleepers(&mut self) {
        self.uct.wake_sleepers();
    }

    /// Whether a thread may be asleep on the worker.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.uct.is_armed()
    }

    /// A handle with which any thread wakes the worker.
    pub fn signaller(&self) -> Signaller {
        self.uct.signaller()
    }

    fn is_idle(&self) -> bool {
        !self.state.has_deferred_work && !self.has_events()
    }
}

impl State {
    /// Has the endpoint serviced at the end of this round of progress, or in the next.
    #[inline]
    pub(crate) fn schedule(&mut self, id: EndpointId) {
        if self
            .endpoints
            .get_mut(id.0)
            .is_some_and(|endpoint| !std::mem::replace(&mut endpoint.is_scheduled, true))
        {
            self.runnable.push_back(id);
            (self.has_deferred_work, self.activity) = (true, true);
        }
    }

    #[inline(never)]
    fn do_deferred_work(&mut self, uct: &mut Uct) {
        if std::mem::take(&mut self.has_socket_events) {
            self.handle_socket_events(uct);
        }
        if std::mem::take(&mut self.has_room) {
            self.review_throttled(uct);
        }
        if self.devices.is_active {
            self.progress_devices(uct);
        }
        for _ in 0..self.runnable.len() {
            let Some(id) = self.runnable.pop_front() else { break };
            if let Some(endpoint) = self.endpoints.get_mut(id.0) {
                endpoint.is_scheduled = false;
                self.progress_endpoint(uct, id);
            }
        }
        if self.dial_queue.has_waiting() {
            self.start_waiting_dials(uct);
        }
        self.review_admission(uct);
        self.has_deferred_work =
            self.has_room || self.devices.is_active || !self.runnable.is_empty();
    }

    /// Does all that an endpoint can do now.
    pub(crate) fn progress_endpoint(&mut self, uct: &mut Uct, id: EndpointId) {
        if self.endpoints.get(id.0).is_some_and(|endpoint| endpoint.ipc.is_some()) {
            self.answer_queries(uct, id);
        }
        self.send_pending(uct, id);
        self.retire_accesses(uct, id);
        self.advance_close(uct, id);
    }
}
