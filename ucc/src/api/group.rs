//! Operations that are issued at once and progress together.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{fmt, mem};

use rucx_ucs::{Deadline, Error, Result};

use super::operation::{Tickets, wait_for_all};
use super::{Operation, Request};
use crate::call::Task;
use crate::device::RawStream;
use crate::engine::{Stream, failing_on_panic};
use crate::error::invalid_argument;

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
    parts: Vec<Part>,
    /// For the parts that have none of their own.
    on: Option<RawStream>,
    buffers: Vec<Box<dyn Send + 'a>>,
    /// The first wrong argument. With one, nothing is issued.
    error: Option<(Arc<Stream>, Error)>,
}

/// The operations of one communicator.
struct Part {
    stream: Arc<Stream>,
    tasks: Vec<Task>,
    on: Option<RawStream>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the group a place in a CUDA stream; see [`Operation::on_stream`].
    ///
    /// The operations of one communicator have one place between them: in the stream that any of
    /// them names, or else in this one. Communicators that share a stream run one after the other,
    /// in the order of their first operations, so ranks that depend on each other need one each.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` or a `cudaStream_t` that exists until the group is issued.
    #[cfg(feature = "cuda")]
    pub unsafe fn on_stream(&mut self, stream: *mut std::ffi::c_void) -> &mut Self {
        self.on = Some(RawStream(stream.expose_provenance()));
        self
    }

    /// Adds an operation. A wrong argument is reported when the group ends.
    pub fn add<B: Send + 'a>(&mut self, operation: Operation<'_, B>) -> &mut Self {
        let (communicator, on) = (operation.communicator, operation.stream);
        // SAFETY: the group keeps the buffers. A stream has the task only during `wait`, or while
        // the request from `start` has the buffers.
        let (task, buffers) = unsafe { operation.into_task() };
        match communicator.note(task) {
            Ok(task) => self.tasks_of(&communicator.stream, on).push(task),
            Err(error) => drop(self.error.get_or_insert((communicator.stream.clone(), error))),
        }
        self.buffers.push(Box::new(buffers));
        self
    }

    /// Adds all of another group, as an inner group start and end would.
    pub fn nest(&mut self, inner: Group<'a>) -> &mut Self {
        for Part { stream, tasks, on } in inner.parts {
            self.tasks_of(&stream, on.or(inner.on)).extend(tasks);
        }
        self.buffers.extend(inner.buffers);
        self.error = self.error.take().or(inner.error);
        self
    }

    /// Runs the group to its end. At the deadline, each communicator that has not finished fails.
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into();
        if let ([Part { stream, tasks, on: None }], None, None) =
            (&mut self.parts[..], self.on, &self.error)
        {
            return stream.run(tasks.drain(..), deadline);
        }
        let streams = self.streams();
        failing_on_panic(streams.iter().map(Arc::as_ref), || wait_for_all(&self.issue(), deadline))
    }

    fn streams(&self) -> Vec<Arc<Stream>> {
        self.parts.iter().map(|part| part.stream.clone()).collect()
    }

    fn issue(&mut self) -> Tickets {
        if let Some((stream, error)) = self.error.take() {
            return vec![(stream, Err(error))];
        }
        // Preparing can wait for the GPU, so it comes before any launch. It takes a lock, and so goes
        // in the same order in every thread.
        let mut by_address = Vec::from_iter(self.parts.iter_mut().enumerate());
        by_address.sort_unstable_by_key(|(_, part)| Arc::as_ptr(&part.stream));
        let prepare = by_address.into_iter().map(|(index, Part { stream, tasks, on })| {
            let stream = &*stream;
            let prepared = on.or(self.on).map(|on| stream.prepare_on(on, mem::take(tasks)));
            (index, stream, tasks, prepared)
        });
        let mut prepared = Vec::from_iter(prepare);
        prepared.sort_unstable_by_key(|&(index, ..)| index);
        let tickets = prepared.into_iter().map(|(_, stream, tasks, prepared)| {
            let ticket = match prepared {
                None => stream.start(mem::take(tasks)),
                Some(prepared) => prepared.and_then(|prepared| prepared.start()),
            };
            (stream.clone(), ticket)
        });
        tickets.collect()
    }

    fn tasks_of(&mut self, stream: &Arc<Stream>, on: Option<RawStream>) -> &mut Vec<Task> {
        let known = self.parts.iter().position(|part| Arc::ptr_eq(&part.stream, stream));
        let index = known.unwrap_or_else(|| {
            self.parts.push(Part { stream: stream.clone(), tasks: Vec::new(), on });
            self.parts.len() - 1
        });
        let part = &mut self.parts[index];
        if on.is_some_and(|on| *part.on.get_or_insert(on) != on) {
            let cause = "a group has operations of one communicator on two streams".to_owned();
            self.error.get_or_insert((stream.clone(), invalid_argument(cause)));
        }
        &mut part.tasks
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
