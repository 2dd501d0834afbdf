//! A transfer that has been described and checked, and has not started.

use std::sync::Arc;
use std::time::Duration;

use rucx_ucp::device::{ContainedEvent, Event};
use rucx_ucp::{Deadline, Error, Result, Status};

use crate::Request;
use crate::driver::Driver;
use crate::plan::Plan;
use crate::state::{Command, Route, Work};
use crate::wire::MAX_NOTIFICATION;

/// A read, a write, a notification or a fence. Nothing moves until [`wait`](Self::wait) or
/// [`start`](Self::start). Transfers are not ordered among each other, nor are the pieces of one.
#[must_use = "nothing happens until `wait` or `start`"]
#[derive(Debug)]
pub struct Transfer<'a> {
    driver: &'a Arc<Driver>,
    peer: Arc<str>,
    pub(crate) route: Route,
    plan: Option<Result<Plan>>,
    pub(crate) is_fence: bool,
    notification: Option<Vec<u8>>,
    timeout: Option<Duration>,
    tag: Option<u64>,
    after: Option<ContainedEvent>,
}

impl<'a> Transfer<'a> {
    pub(crate) fn new(driver: &'a Arc<Driver>, peer: Arc<str>, plan: Option<Result<Plan>>) -> Self {
        let (is_fence, notification, timeout, tag, after) = Default::default();
        Self { driver, peer, route: Route::Peer, plan, is_fence, notification, timeout, tag, after }
    }

    /// Sends the peer up to [`MAX_NOTIFICATION`] bytes once the data is in its destination, and never if that fails.
    /// A timeout or a cancellation after that moment does not stop the notification.
    pub fn notify(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { notification: Some(bytes.into()), ..self }
    }

    /// Moves nothing until `event` has happened, such as the end of the kernel that fills its source.
    /// Other transfers go on meanwhile, and its timeout runs.
    pub fn after(self, event: Arc<dyn Event>) -> Self {
        Self { after: Some(ContainedEvent::new(event)), ..self }
    }

    /// How long it may take once [started](Self::start), instead of the [engine's timeout](crate::EngineOptions::timeout).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Reports its end through [`Engine::take_completions`](crate::Engine::take_completions) too, under this number.
    pub fn tag(self, tag: u64) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// Hands it to the engine's thread, and never blocks. Fails, with nothing moved, if a piece is wrong.
    pub fn start(self) -> Result<Request> {
        let driver = self.driver;
        let timeout = self.timeout.unwrap_or(driver.timeout);
        self.submit(timeout.into()).inspect(|_| driver.wake())
    }

    /// Does it on this thread, and returns when the bytes are there. At the deadline it times out.
    pub fn wait(self, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into().start();
        let own = self.timeout.map_or(deadline, Deadline::from);
        self.submit(own)?.wait(deadline)
    }

    fn submit(self, deadline: Deadline) -> Result<Request> {
        let Self { driver, peer, route, plan, is_fence, notification, tag, after, .. } = self;
        if let Some(len) = notification.as_ref().map(Vec::len).filter(|&len| len > MAX_NOTIFICATION)
        {
            let cause = format!(
                "a notification of {len} bytes is too long: the limit is {MAX_NOTIFICATION}"
            );
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let work = Work::Transfer { route, plan: plan.transpose()?, is_fence, notification, after };
        Request::submit(driver, Command::new(peer, work, deadline, tag))
    }
}
