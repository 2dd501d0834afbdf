//! Progress for handles: takes each delivery from the core, unlocks, and runs the user's callback.

use std::ops::ControlFlow;

use rucx_ucs::Error;
use rucx_ucs::mode::Mode;
use rucx_ucs::table::Id;

use super::state::{
    Callback, EndpointState, InterfaceState, Notice, ON_ACCEPT, ON_DISCONNECT, ON_IMMEDIATE,
    RequestState, State, thread_mark,
};
use super::{Endpoint, Message, Worker};
use crate::{Delivery, EndpointId, Envelope, Event, InterfaceId};

type Locked<'a, M> = <M as Mode>::Guard<'a, State<M>>;

/// Runs a clean-up if a callback panics. On the ordinary path it is forgotten, and costs nothing.
struct OnPanic<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnPanic<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl<M: Mode> Worker<M> {
    /// Does the work that is waiting, and runs handlers and callbacks. Returns zero if nothing
    /// happened, inside a handler, and while another thread is in here.
    ///
    /// A callback that panics is removed, and the panic passes on to the caller.
    #[inline]
    pub fn progress(&self) -> usize {
        self.try_progress().unwrap_or(0)
    }

    /// `None` inside a handler.
    #[inline(always)]
    pub(super) fn try_progress(&self) -> Option<usize> {
        let mut state = self.lock();
        if state.dispatcher != 0 {
            return (!state.is_dispatching_here()).then_some(0);
        }
        let has_work = state.core.poll() || !state.retry.is_empty();
        Some(if has_work { self.dispatch(state) } else { 0 })
    }

    /// Finishes a round that has found something.
    #[inline(never)]
    fn dispatch<'a>(&'a self, state: Locked<'a, M>) -> usize {
        let recovery = OnPanic(|| {
            let mut state = self.lock();
            state.dispatcher = 0;
            let interrupted = state.retrying.take();
            state.retry.extend(interrupted);
        });
        // Declared again, so that unwinding unlocks it before the recovery.
        let mut state = state;
        let mut count = 0;
        state.dispatcher = thread_mark::<M>();
        while let Some(delivery) = state.core.next_delivery() {
            state = match delivery {
                Delivery::Message(envelope) => self.deliver(state, envelope),
                Delivery::Event(event) => self.handle_event(state, event),
            };
            count += 1;
        }
        let retries = state.retry.len();
        for _ in 0..retries {
            let Some(endpoint) = state.retry.pop_front() else { break };
            state = self.run_pending(state, endpoint);
        }
        state.dispatcher = 0;
        std::mem::forget(recovery);
        count.max(1)
    }

    #[inline(always)]
    fn deliver<'a>(&'a self, mut state: Locked<'a, M>, envelope: Envelope) -> Locked<'a, M> {
        let index = state.core.delivering_interface();
        let Some(Some(entry)) = state.interfaces.get_mut(index) else { return state };
        let interface = entry.id;
        let Some(mut handler) =
            entry.handlers.get_mut(usize::from(envelope.id)).and_then(Callback::start)
        else {
            count_unhandled(entry, envelope.id);
            return state;
        };
        let mut message = Message::new(self, interface, envelope);
        message.copy_out(&state.core);
        if state.core.expects_reply() {
            // Looking for another message may miss the cache, which would delay the reply.
            state.core.pause();
            state.core.prepare_reply();
        }
        drop(state);
        handler(&mut message);
        self.put_back(handler, interface, |entry| entry.handlers.get_mut(usize::from(envelope.id)))
    }

    /// Puts a callback back in its slot or, if the slot has gone, drops it with the state unlocked.
    #[inline(always)]
    fn put_back<T>(
        &self,
        callback: T,
        interface: InterfaceId,
        place: impl FnOnce(&mut InterfaceState<M>) -> Option<&mut Callback<T>>,
    ) -> Locked<'_, M> {
        let mut state = self.lock();
        let removed = match state.interface(interface).and_then(place) {
            Some(place) => place.finish(callback),
            None => Some(callback),
        };
        match removed {
            None => state,
            Some(callback) => self.unlocked(state, || drop(callback)),
        }
    }

    fn unlocked<'a>(&'a self, state: Locked<'a, M>, action: impl FnOnce()) -> Locked<'a, M> {
        drop(state);
        action();
        self.lock()
    }

    #[inline(never)]
    fn handle_event<'a>(&'a self, mut state: Locked<'a, M>, event: Event) -> Locked<'a, M> {
        match event {
            Event::Accepted { endpoint } => {
                state
                    .endpoints
                    .entry(endpoint)
                    .or_insert(EndpointState { accepted: true, ..Default::default() });
                self.notify(state, endpoint, ON_ACCEPT, Notice::Accepted)
            }
            Event::Connected { endpoint } | Event::Writable { endpoint } => {
                self.run_pending(state, endpoint)
            }
            Event::Sent { .. } | Event::Answered { .. } | Event::Notified => state,
            Event::Completed { token, result } => {
                let Some(request) = state.requests.get_mut(Id::from_bits(token)) else {
                    return state;
                };
                match std::mem::replace(request, RequestState::Done(result)) {
                    RequestState::Running(Some(waker)) => self.unlocked(state, || waker.wake()),
                    RequestState::Detached(callback) => {
                        let done = state.requests.remove(Id::from_bits(token));
                        let Some(RequestState::Done(result)) = done else { unreachable!() };
                        self.unlocked(state, || callback.call(result))
                    }
                    _ => state,
                }
            }
            Event::Immediate { endpoint, value } => {
                self.notify(state, endpoint, ON_IMMEDIATE, Notice::Immediate(value))
            }
            Event::Disconnected { endpoint, error } => {
                state = self.run_pending(state, endpoint);
                // The handle that `notify` makes is then the last, and closes an accepted endpoint.
                if let Some(entry) = state.endpoints.get_mut(&endpoint) {
                    entry.accepted = false;
                }
                self.notify(state, endpoint, ON_DISCONNECT, Notice::Disconnected(error))
            }
        }
    }

    fn notify<'a>(
        &'a self,
        mut state: Locked<'a, M>,
        id: EndpointId,
        which: usize,
        notice: Notice,
    ) -> Locked<'a, M> {
        let Ok(interface) = state.core.interface_of(id) else { return state };
        let callback = state.interface(interface).and_then(|entry| entry.callbacks[which].start());
        let endpoint = Endpoint::counted(self, &mut state, interface, id);
        let Some(mut callback) = callback else { return self.unlocked(state, || drop(endpoint)) };
        drop(state);
        callback(&endpoint, &notice);
        drop(endpoint);
        self.put_back(callback, interface, |entry| entry.callbacks.get_mut(which))
    }

    /// Tries an endpoint's pending operations in order, until one finds no resource.
    fn run_pending<'a>(&'a self, mut state: Locked<'a, M>, id: EndpointId) -> Locked<'a, M> {
        let (Some(queue), Ok(interface)) = (state.pending.get(&id), state.core.interface_of(id))
        else {
            return state;
        };
        let queued = queue.len();
        let endpoint = Endpoint::counted(self, &mut state, interface, id);
        state.retrying = Some(id);
        drop(state);
        let blocked = (0..queued).try_for_each(|_| self.try_oldest(&endpoint)).is_break();
        let mut state = self.lock();
        state.retrying = None;
        match state.pending.get(&id) {
            Some(queue) if queue.is_empty() => drop(state.pending.remove(&id)),
            // Operations that the callbacks added wait for the next round, so that this one ends.
            Some(_) if !blocked => state.retry.push_back(id),
            _ => {}
        }
        self.unlocked(state, || drop(endpoint))
    }

    fn try_oldest(&self, endpoint: &Endpoint<M>) -> ControlFlow<()> {
        let oldest = self.lock().pending.get_mut(&endpoint.id).and_then(|queue| queue.pop_front());
        let Some(mut operation) = oldest else { return ControlFlow::Break(()) };
        if !operation(endpoint).as_ref().is_err_and(Error::is_no_resource) {
            return ControlFlow::Continue(());
        }
        let mut state = self.lock();
        if let Some(queue) = state.pending.get_mut(&endpoint.id) {
            queue.push_front(operation);
        }
        ControlFlow::Break(())
    }
}

#[cold]
fn count_unhandled<M: Mode>(interface: &mut InterfaceState<M>, id: u8) {
    interface.unhandled += 1;
    // Logs at powers of two, so that a peer cannot flood the log.
    if interface.unhandled.is_power_of_two() {
        rucx_ucs::log!(
            warn,
            id,
            so_far = interface.unhandled,
            "dropped an active message whose id has no handler"
        );
    }
}
