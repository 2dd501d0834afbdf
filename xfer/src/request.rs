//! The handle of an operation that has been started.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use rucx_ucp::{Deadline, Error, Result, Status};
use rucx_ucs::table::Id;

use crate::RemoteMemory;
use crate::driver::Driver;
use crate::outcome::{Outcome, lock};
use crate::state::{Command, State};

/// How far a [`Request`] has come. After any state but `Waiting`, the engine no longer touches the
/// request's local memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RequestState {
    /// It is in progress.
    Waiting,
    /// The bytes are in their destination, and the notification is queued at the peer.
    Completed,
    /// It failed. Any part of it may have taken effect.
    Failed(Error),
    /// Its time ran out. The part of a write that was already sent still arrives, before any later transfer on its
    /// connection. A [fence](crate::Engine::fence) waits for that.
    TimedOut,
    /// It was cancelled. The part of a write that was already sent still arrives, before any later transfer on its
    /// connection. A [fence](crate::Engine::fence) waits for that.
    Canceled,
}

/// A transfer, a notification, or a request to connect or disconnect. Each has its own time limit.
///
/// Test it, wait for it, await it on any executor or give it a callback, like
/// [every request](crate::Waitable). It can also be cancelled. Dropping it lets it go on.
///
/// # Cancel safety
///
/// Awaiting it is cancel-safe. If `&mut request` loses a `select!` or times out, the request goes on
/// and keeps its result, and its notification keeps its place.
pub struct Request {
    driver: Weak<Driver>,
    pub(crate) outcome: Arc<Outcome>,
}

impl Request {
    pub(crate) fn submit(driver: &Arc<Driver>, command: Command) -> Result<Self> {
        let outcome = command.outcome.clone();
        driver.submit(command)?;
        Ok(Self { driver: Arc::downgrade(driver), outcome })
    }

    /// Its state. Asking costs one load, and a final state can be read any number of times.
    pub fn state(&self) -> RequestState {
        match self.outcome.result.get() {
            None => RequestState::Waiting,
            Some(Ok(())) => RequestState::Completed,
            Some(Err(error)) if error.status() == Status::TimedOut => RequestState::TimedOut,
            Some(Err(error)) if error.status() == Status::Canceled => RequestState::Canceled,
            Some(Err(error)) => RequestState::Failed(error.clone()),
        }
    }

    /// Whether it has ended, so that [`wait`](Self::wait) would not block.
    pub fn test(&self) -> bool {
        self.outcome.result.get().is_some()
    }

    /// Does the engine's work on this thread until it ends, and says whether it has. It goes on if not.
    pub fn test_until(&self, deadline: impl Into<Deadline>) -> bool {
        if let Some(driver) = self.driver.upgrade() {
            driver.wait(deadline.into(), |_| self.test().then_some(()));
        }
        self.test()
    }

    /// Does the engine's work on this thread until it ends. At the deadline it times out, as it
    /// does at its own timeout.
    pub fn wait(self, deadline: impl Into<Deadline>) -> Result<()> {
        self.wait_in_place(deadline.into())
    }

    /// Calls `callback` [once](crate::Waitable::then) with the result: now, or else on the engine's
    /// thread or on one that is in a call of the engine.
    pub fn then(self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        self.outcome.clone().then(move || callback(self.outcome.result.wait().clone()));
    }

    /// Ends it now, with no help from the peer, and returns how it ended: with [`Status::Canceled`],
    /// unless it was over already. On an RDMA adapter this ends the connection.
    pub fn cancel(&self) -> Result<()> {
        self.end(State::cancel)
    }

    /// As [`cancel`](Self::cancel), but it ends as at its deadline, with [`Status::TimedOut`].
    pub fn time_out(&self) -> Result<()> {
        self.end(State::time_out)
    }

    pub(crate) fn wait_in_place(&self, deadline: Deadline) -> Result<()> {
        self.test_until(deadline);
        self.time_out()
    }

    /// The memory of a look-up that has succeeded.
    pub(crate) fn found(&self) -> RemoteMemory {
        self.outcome.found.get().expect("a look-up sets its memory before its result").clone()
    }

    fn end(&self, force: fn(&mut State, Id)) -> Result<()> {
        self.force_end(force);
        // This does not block for long: an engine that shuts down ends all its requests first.
        self.outcome.result.wait().clone()
    }

    pub(crate) fn force_end(&self, force: fn(&mut State, Id)) {
        if !self.test()
            && let Some(driver) = self.driver.upgrade()
        {
            driver.update_if_running(|state| {
                self.outcome.job.get().into_iter().for_each(|&job| force(state, job))
            });
        }
    }
}

rucx_ucs::impl_waitable!([] Request);

impl Future for Request {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let waker = context.waker().clone();
        let _previous = lock(&self.outcome.waker).replace(waker);
        self.outcome.result.get().map_or(Poll::Pending, |result| Poll::Ready(result.clone()))
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.state()).finish()
    }
}
