//! A node's part in one activity: its line to the supervisor, and its random numbers.

use std::sync::Mutex;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

use rucx_testkit::Rng;
use rucx_ucp::{Error, Result, Status};

use super::Node;
use crate::protocol::{News, Note, Part, Report, Work, now};

/// How long a wait that only the supervisor can call off goes without looking for that.
pub(super) const SLICE: Duration = Duration::from_millis(50);

/// What a seed is for, so that no two purposes share one.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Plan,
    Speaking,
    Listening,
    Message,
    Put,
    Collective,
    Write,
}

pub(super) struct Task<'a> {
    pub(super) node: &'a Node,
    pub(super) part: Part,
    inbox: Mutex<Receiver<Note>>,
}

impl<'a> Task<'a> {
    pub(super) fn new(node: &'a Node, part: Part, inbox: Receiver<Note>) -> Self {
        Self { node, part, inbox: inbox.into() }
    }

    /// A seed that every member can work out.
    pub(super) fn seed(&self, purpose: Purpose, rank: usize, number: u64) -> u64 {
        let stir = |seed, word| Rng::with_seed(seed ^ word).u64(..);
        [purpose as u64, rank as u64, number].into_iter().fold(self.part.seed, stir)
    }

    /// The other member of two.
    pub(super) fn peer(&self) -> usize {
        1 - self.part.rank
    }

    pub(super) fn tell(&self, news: News) {
        self.node.report(&Report::News(self.part.activity, news));
    }

    pub(super) fn did(&self, work: Work, count: usize, bytes: usize, transport: &str) {
        self.tell(News::Did { work, count, bytes, transport: transport.into() });
    }

    /// Makes a call that blocks, under a name that shows if it hangs or fails.
    pub(super) fn call<T>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let thread = thread::current().id();
        self.node.calls.lock().unwrap().insert(thread, (self.part.activity, name));
        let result = call();
        self.node.calls.lock().unwrap().remove(&thread);
        result.map_err(|error| error.context(name))
    }

    /// Reports an error, if that is what `result` is.
    pub(super) fn check<T>(&self, result: Result<T>) -> Option<T> {
        let report = |error: Error| {
            let is_clean_end = error.status() == Status::NotConnected;
            self.tell(News::Failed { at: now(), error: error.to_string(), is_clean_end })
        };
        result.map_err(report).ok()
    }

    pub(super) fn invitation(&self) -> Result<Vec<u8>> {
        match self.inbox.lock().unwrap().recv() {
            Ok(Note::Invitation(bytes)) => Ok(bytes),
            _ => Err(called_off()),
        }
    }

    pub(super) fn is_called_off(&self) -> bool {
        self.inbox.lock().unwrap().try_iter().any(|note| matches!(note, Note::CalledOff))
    }

    /// Sleeps until the activity is called off.
    pub(super) fn await_call_off(&self) {
        self.inbox.lock().unwrap().iter().find(|note| matches!(note, Note::CalledOff));
    }

    /// Repeats a wait of one [`SLICE`] while it times out, unless the activity is called off.
    pub(super) fn until_called_off<T>(&self, mut wait: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match wait() {
                Err(error) if error.status() == Status::TimedOut => {}
                result => return result,
            }
            if self.is_called_off() {
                return Err(called_off());
            }
        }
    }
}

fn called_off() -> Error {
    Error::new(Status::Canceled, "another member has failed before all had met")
}
