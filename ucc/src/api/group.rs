//! Operations that are issued at once and progress together.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use rucx_ucs::{Deadline, Error, Result};

use super::operation::{Tickets, wait_for_all};
use super::{Operation, Request};
use crate::call::Task;
use crate::engine::{Stream, failing_on_panic};

/// What lies between NCCL's group start and group end. It borrows its operations' buffers for `'a`.
///
/// All its sends and receives are in flight at once, so no order of them can deadlock, and its
/// collectives run meanwhile, in the order in which they were added. It may span communicators,
/// which lets one thread drive several ranks.
///
/// ```
/// # use std::time::Duration;
/// # use rucx_ucc::{Builder, Context, Group};
/// # let patience = Duration::from_secs(60);
/// let ranks = Builder::new(&Context::from_env()?).all_in_process(3, patience)?;
/// let mut received = [[0_u32]; 3];
/// let mut ring = Group::new();
/// for (communicator, place) in ranks.iter().zip(&mut received) {
///     let rank = communicator.rank();
///     ring.add(communicator.send(vec![rank as u32], (rank + 1) % 3));
///     ring.add(communicator.recv(place, (rank + 2) % 3));
/// }
/// ring.wait(patience)?;
/// assert_eq!(received, [[2], [0], [1]]);
/// # Ok::<(), rucx_ucc::Error>(())
/// ```
#[derive(Default)]
#[must_use = "a group does nothing until `wait` or `start`"]
pub struct Group<'a> {
    parts: Vec<(Arc<Stream>, Vec<Task>)>,
    buffers: Vec<Box<dyn Send + 'a>>,
    /// The first wrong argument. With one, nothing is issued.
    error: Option<(Arc<Stream>, Error)>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an operation. A wrong argument is reported when the group ends.
    pub fn add<B: Send + 'a>(&mut self, operation: Operation<'_, B>) -> &mut Self {
        let communicator = operation.communicator;
        // SAFETY: the group keeps the buffers. A stream has the task only during `wait`, or while
        // the request from `start` has the buffers.
        let (task, buffers) = unsafe { operation.into_task() };
        match communicator.note(task) {
            Ok(task) => self.tasks_of(&communicator.stream).push(task),
            Err(error) => drop(self.error.get_or_insert((communicator.stream.clone(), error))),
        }
        self.buffers.push(Box::new(buffers));
        self
    }

    /// Adds all of another group, as an inner group start and end would.
    pub fn nest(&mut self, inner: Group<'a>) -> &mut Self {
        inner.parts.into_iter().for_each(|(stream, tasks)| self.tasks_of(&stream).extend(tasks));
        self.buffers.extend(inner.buffers);
        self.error = self.error.take().or(inner.error);
        self
    }

    /// Runs the group to its end. At the deadline, each communicator that has not finished fails.
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into();
        if let ([(stream, tasks)], None) = (&mut self.parts[..], &self.error) {
            return stream.run(tasks.drain(..), deadline);
        }
        let streams = self.streams();
        failing_on_panic(streams.iter().map(Arc::as_ref), || wait_for_all(&self.issue(), deadline))
    }

    fn streams(&self) -> Vec<Arc<Stream>> {
        self.parts.iter().map(|(stream, _)| stream.clone()).collect()
    }

    fn issue(&mut self) -> Tickets {
        if let Some((stream, error)) = self.error.take() {
            return vec![(stream, Err(error))];
        }
        self.parts.drain(..).map(|(stream, tasks)| (stream.clone(), stream.start(tasks))).collect()
    }

    fn tasks_of(&mut self, stream: &Arc<Stream>) -> &mut Vec<Task> {
        let known = self.parts.iter().position(|(other, _)| Arc::ptr_eq(other, stream));
        let index = known.unwrap_or_else(|| {
            self.parts.push((stream.clone(), Vec::new()));
            self.parts.len() - 1
        });
        &mut self.parts[index].1
    }
}

impl Group<'static> {
    /// Issues the group and returns at once. Its buffers are dropped when the request has ended,
    /// so give it clones of [`Array`](crate::Array)s for its outputs.
    pub fn start(mut self) -> Request {
        let streams = self.streams();
        let tickets = failing_on_panic(streams.iter().map(Arc::as_ref), || self.issue());
        Request::new(tickets, (), self.buffers)
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("operations", &self.buffers.len()).finish_non_exhaustive()
    }
}
