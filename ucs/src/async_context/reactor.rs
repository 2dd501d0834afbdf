//! The epoll set and timer queue behind an async context.
//!
//! Handlers are neither run nor dropped under the lock, since either may call back in.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::Interest;
use crate::descriptors::move_timer_high;
use crate::fork::Origin;
use crate::table::{Id, Table};
use crate::{Error, Result};

/// The clock's epoll token. No table id is zero.
const CLOCK: u64 = 0;
/// Longer timeouts are split into steps of this length, so that the kernel's arithmetic cannot
/// overflow.
const LONGEST_SLEEP: Duration = Duration::from_secs(365 * 24 * 3600);

type Handler = Box<dyn FnMut() + Send>;
type Source = Arc<dyn AsFd + Send + Sync>;

pub(super) struct Reactor {
    epoll: Epoll,
    /// Set for the earliest timer. It also wakes the thread to stop.
    clock: TimerFd,
    origin: Origin,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: Table<Entry>,
    queue: BTreeSet<(Instant, Id)>,
    clock_set_for: Option<Instant>,
    is_dispatching: bool,
    stopped: bool,
}

#[derive(Default)]
struct Entry {
    /// Absent while it runs.
    handler: Option<Handler>,
    source: Option<Source>,
    due: Option<Instant>,
}

impl Reactor {
    pub(super) fn new() -> Result<Self> {
        let failed = |errno| Error::os("make an async context", errno);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let clock = move_timer_high(TimerFd::new(ClockId::CLOCK_MONOTONIC, flags).map_err(failed)?);
        epoll.add(&clock, EpollEvent::new(EpollFlags::EPOLLIN, CLOCK)).map_err(failed)?;
        Ok(Self { epoll, clock, origin: Origin::here(), state: Mutex::default() })
    }

    /// Whether this is a forked child's copy, whose descriptors are shared with the parent.
    pub(super) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    pub(super) fn add_watch(
        &self,
        source: Source,
        interest: Interest,
        handler: Handler,
    ) -> Result<Id> {
        let mut state = self.lock();
        let (handler, kept) = (Some(handler), Some(Arc::clone(&source)));
        let id = state.entries.insert(Entry { handler, source: kept, ..Entry::default() });
        if let Err(errno) = self.epoll.add(source.as_fd(), epoll_event(id, interest)) {
            let _entry = state.entries.remove(id);
            drop(state);
            return Err(Error::os("watch a descriptor", errno));
        }
        Ok(id)
    }

    pub(super) fn set_interest(&self, id: Id, interest: Interest) -> Result<()> {
        let state = self.lock();
        let Some(Entry { source: Some(source), .. }) = state.entries.get(id) else { return Ok(()) };
        self.epoll
            .modify(source.as_fd(), &mut epoll_event(id, interest))
            .map_err(|errno| Error::os("watch a descriptor", errno))
    }

    pub(super) fn add_timer(&self, handler: Handler) -> Id {
        self.lock().entries.insert(Entry { handler: Some(handler), ..Entry::default() })
    }

    pub(super) fn schedule(&self, id: Id, due: Option<Instant>) {
        let mut state = self.lock();
        state.schedule(id, due);
        self.set_clock(&mut state);
    }

    pub(super) fn remove(&self, id: Id) {
        if self.is_inherited() {
            return;
        }
        let mut state = self.lock();
        state.schedule(id, None);
        self.set_clock(&mut state);
        let entry = state.entries.remove(id);
        if let Some(Entry { source: Some(source), .. }) = &entry
            && let Err(errno) = self.epoll.delete(source.as_fd())
        {
            crate::log!(warn, "cannot stop watching a descriptor: {errno}");
        }
        drop(state);
    }

    /// Ends the thread and drops every handler, which may hold its own registration.
    pub(super) fn stop(&self) {
        let mut state = self.lock();
        state.stopped = true;
        let _entries = std::mem::take(&mut state.entries);
        state.queue.clear();
        self.set_clock(&mut state);
        drop(state);
    }

    pub(super) fn run(&self) {
        self.lock().is_dispatching = true;
        while !self.lock().stopped {
            if let Err(errno) = self.dispatch(EpollTimeout::NONE) {
                return crate::log!(error, "the async thread cannot wait for events: {errno}");
            }
        }
    }

    pub(super) fn poll(&self) -> usize {
        if std::mem::replace(&mut self.lock().is_dispatching, true) {
            return 0;
        }
        let count = self.dispatch(EpollTimeout::ZERO);
        self.lock().is_dispatching = false;
        let log_error = |errno: &_| crate::log!(error, "cannot poll for events: {errno}");
        count.inspect_err(log_error).unwrap_or(0)
    }

    fn dispatch(&self, timeout: EpollTimeout) -> nix::Result<usize> {
        let mut events = [EpollEvent::empty(); 64];
        let ready = match self.epoll.wait(&mut events, timeout) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        let count = |event: &EpollEvent| match event.data() {
            CLOCK => self.fire_timers(),
            id => self.call(self.lock(), Id::from_bits(id)).into(),
        };
        Ok(events[..ready].iter().map(count).sum())
    }

    fn fire_timers(&self) -> usize {
        let now = Instant::now();
        // Timers that these handlers set wait for the next round, so descriptors are not starved.
        let due: Vec<_> = self.lock().queue.iter().copied().take_while(|it| it.0 <= now).collect();
        let mut count = 0;
        for (at, id) in due {
            let mut state = self.lock();
            if state.entries.get(id).is_none_or(|it| it.due != Some(at)) {
                continue;
            }
            state.schedule(id, None);
            count += usize::from(self.call(state, id));
        }
        self.reset_clock(&mut self.lock());
        count
    }

    fn call(&self, mut state: MutexGuard<'_, State>, id: Id) -> bool {
        let Some(mut handler) = state.entries.get_mut(id).and_then(|entry| entry.handler.take())
        else {
            return false;
        };
        drop(state);
        let outcome = crate::unwind::contain(|| {
            handler();
            // A handler that was removed meanwhile is dropped here, where a panic in its destructor
            // is caught too.
            if let Some(entry) = self.lock().entries.get_mut(id) {
                entry.handler = Some(handler);
            }
        });
        if outcome.is_none() {
            crate::log!(error, "an async handler panicked and was removed");
            self.remove(id);
        }
        true
    }

    fn set_clock(&self, state: &mut State) {
        if state.stopped || state.next_due() != state.clock_set_for {
            self.reset_clock(state);
        }
    }

    /// Setting the timerfd also clears its readiness, so it never needs to be read.
    fn reset_clock(&self, state: &mut State) {
        let now = Instant::now();
        state.clock_set_for = if state.stopped { Some(now) } else { state.next_due() };
        let outcome = match state.clock_set_for {
            None => self.clock.unset(),
            Some(due) => {
                // A zero timeout would disarm the timerfd.
                let wait = (due - now).clamp(Duration::from_nanos(1), LONGEST_SLEEP);
                self.clock.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())
            }
        };
        if let Err(errno) = outcome {
            crate::log!(error, "cannot set the async context's clock: {errno}");
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl State {
    fn next_due(&self) -> Option<Instant> {
        self.queue.first().map(|&(due, _)| due)
    }

    fn schedule(&mut self, id: Id, due: Option<Instant>) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        if let Some(old) = std::mem::replace(&mut entry.due, due) {
            self.queue.remove(&(old, id));
        }
        self.queue.extend(due.map(|due| (due, id)));
    }
}

fn epoll_event(id: Id, interest: Interest) -> EpollEvent {
    let flags = match interest {
        Interest::Nothing => EpollFlags::empty(),
        Interest::Read => EpollFlags::EPOLLIN,
        Interest::Write => EpollFlags::EPOLLOUT,
        Interest::ReadOrWrite => EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT,
    };
    EpollEvent::new(flags, id.to_bits())
}
