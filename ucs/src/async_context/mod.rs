//! The async context: file descriptor handlers and timers that run whether or not a worker makes
//! progress.
//!
//! Handlers run one at a time, with no lock of the context held, so they may add and remove
//! handlers, themselves included. An idle context never wakes.

mod reactor;
#[cfg(test)]
mod tests;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use nix::sys::signal::Signal::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
use nix::sys::signal::{SigSet, SigmaskHow};

use self::reactor::Reactor;
use crate::table::Id;
use crate::{Error, Result};

/// Who runs the handlers of an [`AsyncContext`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsyncMode {
    /// A thread of the context's own, with every signal blocked except synchronous faults.
    #[default]
    Thread,
    /// Whoever calls [`AsyncContext::poll`].
    Poll,
}

/// What a descriptor's handler waits for. It also runs when the descriptor has failed or hung up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interest {
    /// Only failure and hang-up.
    Nothing,
    /// Something to read.
    Read,
    /// Room to write.
    Write,
    /// Either.
    ReadOrWrite,
}

/// Runs descriptor handlers and timers. Clones share one context, which ends with the last of them.
///
/// A handler that panics is removed, and the others go on.
///
/// ```
/// use std::sync::mpsc;
/// use std::time::Instant;
///
/// use rucx_ucs::{AsyncContext, AsyncMode};
///
/// let events = AsyncContext::new(AsyncMode::Thread)?;
/// let (ring, rung) = mpsc::channel();
/// let timer = events.timer(move || ring.send("due").unwrap());
/// timer.fire_at(Instant::now());
/// assert_eq!(rung.recv(), Ok("due"));
/// # Ok::<(), rucx_ucs::Error>(())
/// ```
#[derive(Clone)]
pub struct AsyncContext(Arc<Owner>);

struct Owner {
    reactor: Arc<Reactor>,
    thread: Option<JoinHandle<()>>,
}

impl AsyncContext {
    /// Makes a context. It takes two descriptors and, in thread mode, one thread. It also
    /// raises the soft `RLIMIT_NOFILE` to the hard limit.
    pub fn new(mode: AsyncMode) -> Result<Self> {
        crate::descriptors::raise_limit();
        crate::descriptors::occupy_closed_streams();
        let reactor = Arc::new(Reactor::new()?);
        let thread = match mode {
            AsyncMode::Poll => None,
            AsyncMode::Thread => {
                let reactor = Arc::clone(&reactor);
                Some(spawn_without_signals("rucx-async", move || reactor.run())?)
            }
        };
        Ok(Self(Arc::new(Owner { reactor, thread })))
    }

    /// Who runs the handlers.
    pub fn mode(&self) -> AsyncMode {
        if self.0.thread.is_some() { AsyncMode::Thread } else { AsyncMode::Poll }
    }

    /// Runs the handlers that are due, without blocking, and counts them.
    ///
    /// It does nothing in thread mode, or while another call is running handlers.
    pub fn poll(&self) -> usize {
        if self.0.thread.is_some() { 0 } else { self.0.reactor.poll() }
    }

    /// Calls `handler` for as long as `source` is ready for `interest`, until the watch is dropped.
    ///
    /// The context keeps `source` open meanwhile. The handler may run before this call returns, and
    /// may find nothing to do, so the descriptor should be non-blocking.
    pub fn watch(
        &self,
        source: Arc<impl AsFd + Send + Sync + 'static>,
        interest: Interest,
        handler: impl FnMut() + Send + 'static,
    ) -> Result<Watch> {
        let id = self.0.reactor.add_watch(source, interest, Box::new(handler))?;
        Ok(Watch(self.registration(id)))
    }

    /// Makes a timer that is not yet set.
    pub fn timer(&self, handler: impl FnMut() + Send + 'static) -> Timer {
        Timer(self.registration(self.0.reactor.add_timer(Box::new(handler))))
    }

    fn registration(&self, id: Id) -> Registration {
        Registration { reactor: Arc::clone(&self.0.reactor), id }
    }
}

/// In poll mode, the descriptor is readable while [`AsyncContext::poll`] has something to do.
impl AsFd for AsyncContext {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.reactor.as_fd()
    }
}

impl fmt::Debug for AsyncContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncContext").field("mode", &self.mode()).finish_non_exhaustive()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.reactor.is_inherited() {
            // The thread does not exist in a forked child, and the parent still uses the rest.
            return std::mem::forget((thread, Arc::clone(&self.reactor)));
        }
        self.reactor.stop();
        if let Some(thread) = thread.filter(|it| it.thread().id() != thread::current().id())
            && thread.join().is_err()
        {
            crate::log!(error, "the async thread panicked");
        }
    }
}

/// A descriptor's handler.
///
/// Dropping it never blocks: the handler is not started again, but a call that another thread has
/// begun runs to its end.
#[derive(Debug)]
#[must_use = "dropping a watch removes its handler"]
pub struct Watch(Registration);

impl Watch {
    /// Changes what the handler waits for.
    pub fn set_interest(&self, interest: Interest) -> Result<()> {
        self.0.reactor.set_interest(self.0.id, interest)
    }
}

/// A timer's handler. Dropping it behaves as for a [`Watch`].
#[derive(Debug)]
#[must_use = "dropping a timer removes its handler"]
pub struct Timer(Registration);

impl Timer {
    /// Runs the handler once, at `due` or soon after. This replaces any earlier setting.
    pub fn fire_at(&self, due: Instant) {
        self.0.reactor.schedule(self.0.id, Some(due));
    }

    /// Unsets the timer. It can be set again.
    pub fn cancel(&self) {
        self.0.reactor.schedule(self.0.id, None);
    }
}

struct Registration {
    reactor: Arc<Reactor>,
    id: Id,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.reactor.remove(self.id);
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

/// Starts a thread with every signal blocked except synchronous faults, so that it never handles
/// the application's signals.
pub fn spawn_without_signals<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    // A blocked fault signal would kill the process even if the application has a handler for it.
    let mut blocked = SigSet::all();
    [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS]
        .into_iter()
        .for_each(|it| blocked.remove(it));
    // The thread inherits the mask. If it set the mask itself, a signal could arrive first.
    let callers = blocked
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .map_err(|errno| Error::os("block signals", errno))?;
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    callers.thread_set_mask().map_err(|errno| Error::os("restore the signal mask", errno))?;
    thread.map_err(|error| Error::os(format_args!("start the thread {name}"), error))
}
