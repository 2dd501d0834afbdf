//! Operations that are issued at once and progress together.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{fmt, mem};

use maybe_dangling::MaybeDangling;
use rucx_ucs::{Deadline, Error, Result};

use super::request::{Handles, Issued};
use super::{Operation, Request};
use crate::device::CudaStream;
use crate::engine::{Sequencer, Task, failing_on_panic};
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

    /// Adds an operation. A wrong argument is reported when the group ends. A tagged message begins
    /// with the group, and does not wait for its turn unless it is on a CUDA stream.
    pub fn add<B: Send + 'a, R>(&mut self, operation: Operation<'_, B, R>) -> &mut Self {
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
        if let Some(Batch { sequencer, tasks, .. }) = self.only_ticket() {
            return sequencer.run(tasks.drain(..), deadline);
        }
        let sequencers = self.sequencers();
        failing_on_panic(sequencers.iter().map(Arc::as_ref), || {
            Issued::new(self.issue(), None).wait(deadline).map(drop)
        })
    }

    /// The group's only batch, if that is one ticket on no stream.
    fn only_ticket(&mut self) -> Option<&mut Batch> {
        match (&mut self.batches[..], self.stream, &self.error) {
            ([batch], None, None)
                if batch.stream.is_none() && !batch.tasks.iter().any(is_tagged) =>
            {
                Some(batch)
            }
            _ => None,
        }
    }

    fn sequencers(&self) -> Vec<Arc<Sequencer>> {
        self.batches.iter().map(|batch| batch.sequencer.clone()).collect()
    }

    fn issue(&mut self) -> Handles {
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
        let mut handles = Handles::new();
        for (_, sequencer, tasks, prepared) in prepared {
            let mut add = |handle| handles.push((sequencer.clone(), handle));
            if let Some(prepared) = prepared {
                add(prepared.and_then(|prepared| prepared.start()));
                continue;
            }
            for message in tasks.extract_if(.., |task| is_tagged(task)) {
                add(sequencer.start([message], None));
            }
            if !tasks.is_empty() {
                add(sequencer.start(mem::take(tasks), None));
            }
        }
        handles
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
        let handles = failing_on_panic(sequencers.iter().map(Arc::as_ref), || self.issue());
        self.into_request(handles)
    }

    /// [`start`](Self::start) and [`Request::test_until`] in one step; see [`Operation::start_and_test`].
    pub fn start_and_test(mut self, deadline: impl Into<Deadline>) -> Request {
        let Some(Batch { sequencer, tasks, .. }) = self.only_ticket() else {
            let request = self.start();
            request.test_until(deadline);
            return request;
        };
        let handle = sequencer.start(mem::take(tasks), Some(deadline.into()));
        let handles = vec![(sequencer.clone(), handle)];
        self.into_request(handles)
    }

    fn into_request(self, handles: Handles) -> Request {
        Request::new(Issued::new(handles, None), MaybeDangling::new(()), drop).keeping(self.buffers)
    }
}

fn is_tagged(task: &Task) -> bool {
    matches!(task, Task::Tagged(_))
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("operations", &self.buffers.len()).finish_non_exhaustive()
    }
}
