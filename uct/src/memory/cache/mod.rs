//! The registration cache: buffers stay registered with adapters until their pages are replaced.
//!
//! There is one for the process, since a mapping can have only one `userfaultfd`. Its registrations
//! give peers no access. A look-up first has the kernel confirm that every change so far has been
//! read, and then applies them all, so it never finds a stale registration. Without that check, one
//! thread could map and use an address before another's `munmap` had been reported.
#![allow(unsafe_code)]

mod entries;
mod mappings;
mod monitor;
#[cfg(test)]
mod tests;
mod userfault;
mod watches;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};
use rucx_ucs::{Error, Result, Status, spawn_without_signals};

use self::entries::Entries;
use self::mappings::Mappings;
use self::monitor::Monitor;
use self::userfault::WatchState;
pub use self::watches::PageWatch;
use self::watches::Watches;
use super::{MemoryKind, Pin, RegionSlice, Span, SpanMut};
use crate::per_process::PerProcess;
use crate::sync::lock;

/// How long a watch waits for a moment at which no thread is unmapping.
const SETTLING_TIME: Duration = Duration::from_secs(1);

static CURRENT: PerProcess<Mutex<Weak<Running>>> = PerProcess::new();

/// What the cache registers memory with.
pub(crate) trait Adapter {
    /// Whether `memory` is registered with this adapter.
    fn has_pinned(&self, memory: Span<'_>) -> bool;

    /// Registers `memory` with no access for peers, unless it is registered already.
    ///
    /// # Safety
    ///
    /// The registration may be used only for bytes that have been mapped ever since this call.
    unsafe fn pin_locally(&self, memory: Span<'_>) -> Result<Option<Pin>>;
}

/// One context's use of the process's cache.
pub(crate) struct Cache(Arc<Running>);

struct Running {
    shared: Arc<Shared>,
    page: usize,
    /// Applies changes as they come, so that freed pages do not stay pinned until the next look-up.
    evictor: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<Option<State>>,
    has_stopped: AtomicBool,
}

struct State {
    entries: Entries,
    watches: Watches,
    mappings: Mappings,
    monitor: Monitor,
}

impl Cache {
    /// Opens the cache. The error says why this process cannot have one.
    pub(crate) fn open() -> Result<Self> {
        let mut current = lock(CURRENT.get_or_default());
        let running = current.upgrade().map_or_else(|| Running::start().map(Arc::new), Ok)?;
        *current = Arc::downgrade(&running);
        Ok(Self(running))
    }

    /// Deregisters the idle entries, to free locked memory for another use. Returns whether there
    /// were any.
    pub(crate) fn evict_idle() -> bool {
        let running = CURRENT.get().and_then(|current| lock(current).upgrade());
        running.is_some_and(|running| {
            lock(&running.shared.state).as_mut().is_some_and(|state| state.entries.evict_idle())
        })
    }

    /// `memory`, registered with each of `adapters`, if it can be cached now.
    ///
    /// # Safety
    ///
    /// `memory` must be host memory, and stay mapped until the result is gone.
    pub(crate) unsafe fn register(
        &self,
        memory: Span<'_>,
        adapters: &[&impl Adapter],
    ) -> Option<RegionSlice> {
        let pages = self.pages_of(memory);
        let mut guard = lock(&self.0.shared.state);
        let state = guard.as_mut()?;
        (state.ensure_watched(&pages) == WatchState::Watched).then_some(())?;
        let found = state.entries.find(&pages);
        let is_new = found.is_none();
        let entry = found.unwrap_or_else(|| {
            let first = memory.as_ptr().with_addr(pages.start).cast_mut();
            // SAFETY: nothing is read or written through this span. Adapters get its addresses.
            RegionSlice::foreign(unsafe {
                SpanMut::from_raw_parts(first, pages.len(), MemoryKind::Host)
            })
        });
        let lacking = adapters.iter().filter(|it| !it.has_pinned(entry.span())).count();
        if lacking > 0 {
            let others = budget().checked_sub(entry.len().checked_mul(lacking)?)?;
            state.entries.shrink_to(others).then_some(())?;
            if is_new {
                state.entries.insert(entry.clone());
            }
            // Registration is slow, so unlock. The entry is already inserted, so a change meanwhile
            // removes it.
            drop(guard);
            for adapter in adapters {
                // SAFETY: the pin gives peers no access, and an operation uses only its own bytes.
                match unsafe { adapter.pin_locally(entry.span()) } {
                    Ok(pin) => pin.into_iter().for_each(|pin| entry.owner.pins.push(pin)),
                    Err(error) => {
                        rucx_ucs::log!(debug, %error, "a buffer's registration is not cached");
                        return None;
                    }
                }
            }
        }
        // SAFETY: the caller keeps the memory.
        Some(unsafe { entry.with_range(memory) })
    }

    /// Starts to watch the pages of `memory`, if they can be watched.
    pub(crate) fn watch(&self, memory: Span<'_>) -> Option<PageWatch> {
        let pages = self.pages_of(memory);
        self.when_watched(&pages, |state| state.watches.insert(pages.clone()))
    }

    /// Whether the watched range is known to have the same pages still.
    pub(crate) fn is_unchanged(&self, watch: &PageWatch) -> bool {
        self.when_watched(&watch.pages, |_| watch.is_live()) == Some(true)
    }

    /// Runs `then` once every change of `pages` so far has been applied.
    fn when_watched<T>(
        &self,
        pages: &Range<usize>,
        then: impl FnOnce(&mut State) -> T,
    ) -> Option<T> {
        let deadline = Instant::now() + SETTLING_TIME;
        loop {
            let mut guard = lock(&self.0.shared.state);
            let state = guard.as_mut()?;
            match state.ensure_watched(pages) {
                WatchState::Watched => return Some(then(state)),
                WatchState::Changing if Instant::now() < deadline => drop(guard),
                _ => return None,
            }
            std::thread::yield_now();
        }
    }

    fn pages_of(&self, memory: Span<'_>) -> Range<usize> {
        let (start, page) = (memory.as_ptr().addr(), self.0.page);
        start / page * page..(start + memory.len()).next_multiple_of(page)
    }
}

impl Drop for Cache {
    /// Empties the cache: entries keep their adapters open, and do not record which context made
    /// them.
    fn drop(&mut self) {
        lock(&self.0.shared.state).iter_mut().for_each(|it| it.entries = Entries::default());
    }
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cache").finish_non_exhaustive()
    }
}

impl Running {
    fn start() -> Result<Self> {
        let page = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().ok_or(Status::Unsupported)?;
        let shared = Arc::<Shared>::default();
        let its_shared = shared.clone();
        let evictor = spawn_without_signals("rucx-evict", move || {
            while !its_shared.has_stopped.load(Ordering::Acquire) {
                lock(&its_shared.state).iter_mut().for_each(State::apply_changes);
                std::thread::park();
            }
        })?;
        let listener = evictor.thread().clone();
        let running = Self { shared, page: page as usize, evictor: Some(evictor) };
        let monitor = Monitor::start(listener)?;
        // An emulated kernel may give the same answer to every probe, so probe this code, which is
        // not watched.
        let code = (Self::start as *const ()).addr() / running.page * running.page;
        if monitor.kernel().probe(&(code..code + running.page)) != WatchState::Unwatched {
            return Err(Error::new(Status::Unsupported, "userfaultfd does not behave as Linux's"));
        }
        let (entries, watches, mappings) = Default::default();
        *lock(&running.shared.state) = Some(State { entries, watches, mappings, monitor });
        Ok(running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut state) = lock(&self.shared.state).take() {
            state.apply_changes();
            state.mappings.unwatch_all(state.monitor.kernel());
        }
        self.shared.has_stopped.store(true, Ordering::Release);
        if let Some(evictor) = self.evictor.take() {
            evictor.thread().unpark();
            // Its panic has been printed.
            _ = evictor.join();
        }
    }
}

impl State {
    fn apply_changes(&mut self) {
        while let Some(change) = self.monitor.next_change() {
            self.entries.remove(&change.pages);
            self.watches.remove(&change.pages);
            if change.is_unmapped {
                self.mappings.forget(&change.pages);
            }
        }
    }

    /// `Watched` if the entries for `pages` are valid now, and their next change will be reported.
    fn ensure_watched(&mut self, pages: &Range<usize>) -> WatchState {
        let mut answer = self.probe(pages);
        if answer == WatchState::Unwatched {
            self.mappings.watch(self.monitor.kernel(), pages, |new| {
                self.entries.remove(new);
                self.watches.remove(new);
            });
            answer = self.probe(pages);
        }
        answer
    }

    fn probe(&mut self, pages: &Range<usize>) -> WatchState {
        let answer = self.mappings.probe(self.monitor.kernel(), pages);
        self.apply_changes();
        if self.mappings.covers(pages) { answer } else { WatchState::Unwatched }
    }
}

/// Half of the limit on locked memory. Queues, buffer pools and regions need the rest.
fn budget() -> usize {
    getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(limit, _)| (limit / 2) as usize)
}
