//! A node's state in one activity: its channel to the supervisor, and its seeds.

use std::sync::Mutex;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

use rucx_testkit::Rng;
use rucx_ucp::{Error, Result, Status};

use super::Node;
use crate::protocol::{Assignment, Event, Notice, Report, Work, now};

/// How often a wait checks whether the supervisor has cancelled the activity.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What a seed is for, so that no two purposes share one.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Plan,
    Sending,
    Receiving,
    Message,
    Put,
    Collective,
    Write,
}

pub(super) struct Task<'a> {
    pub(super) node: &'a Node,
    pub(super) assignment: Assignment,
    inbox: Mutex<Receiver<Notice>>,
}

impl<'a> Task<'a> {
    pub(super) fn new(node: &'a Node, assignment: Assignment, inbox: Receiver<Notice>) -> Self {
        Self { node, assignment, inbox: inbox.into() }
    }

    /// A seed that every member can work out.
    pub(super) fn seed(&self, purpose: Purpose, rank: usize, number: u64) -> u64 {
        let mix = |seed, word| Rng::with_seed(seed ^ word).u64(..);
        [purpose as u64, rank as u64, number].into_iter().fold(self.assignment.seed, mix)
    }

    /// The other member of two.
    pub(super) fn peer(&self) -> usize {
        1 - self.assignment.rank
    }

    pub(super) fn report(&self, event: Event) {
        self.node.report(&Report::Event(self.assignment.activity, event));
    }

    pub(super) fn count_work(&self, work: Work, count: usize, bytes: usize, transport: &str) {
        self.report(Event::Succeeded { work, count, bytes, transport: transport.into() });
    }

    /// Makes a call that blocks, under a name that shows if it hangs or fails.
    pub(super) fn call<T>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let thread = thread::current().id();
        self.node.calls.lock().unwrap().insert(thread, (self.assignment.activity, name));
        let result = call();
        self.node.calls.lock().unwrap().remove(&thread);
        result.map_err(|error| error.context(name))
    }

    /// Reports an error, if that is what `result` is.
    pub(super) fn check<T>(&self, result: Result<T>) -> Option<T> {
        let report = |error: Error| {
            let is_clean_end = error.status() == Status::NotConnected;
            self.report(Event::Failed { at: now(), error: error.to_string(), is_clean_end })
        };
        result.map_err(report).ok()
    }

    pub(super) fn first_members_address(&self) -> Result<Vec<u8>> {
        match self.inbox.lock().unwrap().recv() {
            Ok(Notice::Address(bytes)) => Ok(bytes),
            _ => Err(cancelled_error()),
        }
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.inbox.lock().unwrap().try_iter().any(|notice| matches!(notice, Notice::Cancel))
    }

    /// Sleeps until the activity is cancelled.
    pub(super) fn await_cancel(&self) {
        self.inbox.lock().unwrap().iter().find(|notice| matches!(notice, Notice::Cancel));
    }

    /// Repeats a wait of one [`POLL_INTERVAL`] while it times out, unless the activity is
    /// cancelled.
    pub(super) fn until_cancelled<T>(&self, mut wait: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match wait() {
                Err(error) if error.status() == Status::TimedOut => {}
                result => return result,
            }
            if self.is_cancelled() {
                return Err(cancelled_error());
            }
        }
    }
}

fn cancelled_error() -> Error {
    Error::new(Status::Canceled, "another member has failed before all had connected")
}
