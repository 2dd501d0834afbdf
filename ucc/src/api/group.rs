//! Operations that are issued at once and progress together.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{fmt, mem};

use rucx_ucs::{Deadline, Error, Result};

use super::operation::{Tickets, wait_for_all};
use super::{Operation, Request};
use crate::call::Task;
use crate::device::CudaStream;
use crate::engine::{Sequencer, failing_on_panic};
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
    batches: Vec<Batch>,
    /// For the batches that have none of their own.
    stream: Option<CudaStream>,
    buffers: Vec<Box<dyn Send + 'a>>,
    /// The first wrong argument. With one, nothing is issued.
    error: Option<(Arc<Sequencer>, Error)>,
}

/// The operations of one communicator.
struct Batch {
    sequencer: Arc<Sequencer>,
    tasks: Vec<Task>,
    stream: Option<CudaStream>,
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
        self.stream = Some(CudaStream(stream.expose_provenance()));
        self
    }

    /// Adds an operation. A wrong argument is reported when the group ends.
    pub fn add<B: Send + 'a>(&mut self, operation: Operation<'_, B>) -> &mut Self {
        let (communicator, stream) = (operation.communicator, operation.stream);
        // SAFETY: the group keeps the buffers. A sequencer has the task only during `wait`, or while
        // the request from `start` has the buffers.
        let (task, buffers) = unsafe { operation.into_task() };
        match communicator.note(task) {
            Ok(task) => self.tasks_of(&communicator.sequencer, stream).push(task),
            Err(error) => drop(self.error.get_or_insert((communicator.sequencer.clone(), error))),
        }
        self.buffers.push(Box::new(buffers));
        self
    }

    /// Adds all of another group, as an inner group start and end would.
    pub fn nest(&mut self, inner: Group<'a>) -> &mut Self {
        for Batch { sequencer, tasks, stream } in inner.batches {
            self.tasks_of(&sequencer, stream.or(inner.stream)).extend(tasks);
        }
        self.buffers.extend(inner.buffers);
        self.error = self.error.take().or(inner.error);
        self
    }

    /// Runs the group to its end. At the deadline, each communicator that has not finished fails.
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into();
        if let ([Batch { sequencer, tasks, stream: None }], None, None) =
            (&mut self.batches[..], self.stream, &self.error)
        {
            return sequencer.run(tasks.drain(..), deadline);
        }
        let sequencers = self.sequencers();
        failing_on_panic(sequencers.iter().map(Arc::as_ref), || {
            wait_for_all(&self.issue(), deadline)
        })
    }

    fn sequencers(&self) -> Vec<Arc<Sequencer>> {
        self.batches.iter().map(|batch| batch.sequencer.clone()).collect()
    }

    fn issue(&mut self) -> Tickets {
        if let Some((sequencer, error)) = self.error.take() {
            return vec![(sequencer, Err(error))];
        }
        // Preparing can wait for the GPU, so it comes before any launch. It takes a lock, and so goes
        // in the same order in every thread.
        let mut by_address = Vec::from_iter(self.batches.iter_mut().enumerate());
        by_address.sort_unstable_by_key(|(_, batch)| Arc::as_ptr(&batch.sequencer));
        let prepare = by_address.into_iter().map(|(index, Batch { sequencer, tasks, stream })| {
            let sequencer = &*sequencer;
            let prepared =
                stream.or(self.stream).map(|stream| sequencer.prepare_on(stream, mem::take(tasks)));
            (index, sequencer, tasks, prepared)
        });
        let mut prepared = Vec::from_iter(prepare);
        prepared.sort_unstable_by_key(|&(index, ..)| index);
        let tickets = prepared.into_iter().map(|(_, sequencer, tasks, prepared)| {
            let ticket = match prepared {
                None => sequencer.start(mem::take(tasks)),
                Some(prepared) => prepared.and_then(|prepared| prepared.start()),
            };
            (sequencer.clone(), ticket)
        });
        tickets.collect()
    }

    fn tasks_of(
        &mut self,
        sequencer: &Arc<Sequencer>,
        stream: Option<CudaStream>,
    ) -> &mut Vec<Task> {
        let known = self.batches.iter().position(|batch| Arc::ptr_eq(&batch.sequencer, sequencer));
        let index = known.unwrap_or_else(|| {
            self.batches.push(Batch { sequencer: sequencer.clone(), tasks: Vec::new(), stream });
            self.batches.len() - 1
        });
        let batch = &mut self.batches[index];
        if stream.is_some_and(|stream| *batch.stream.get_or_insert(stream) != stream) {
            let cause = "a group has operations of one communicator on two streams".to_owned();
            self.error.get_or_insert((sequencer.clone(), invalid_argument(cause)));
        }
        &mut batch.tasks
    }
}

impl Group<'static> {
    /// Issues the group and returns at once. Its buffers are dropped when the request has ended,
    /// so give it clones of [`Array`](crate::Array)s for its outputs.
    pub fn start(mut self) -> Request {
        let sequencers = self.sequencers();
        let tickets = failing_on_panic(sequencers.iter().map(Arc::as_ref), || self.issue());
        Request::new(tickets, (), self.buffers)
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("operations", &self.buffers.len()).finish_non_exhaustive()
    }
}
