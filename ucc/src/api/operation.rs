//! An operation that has been described but not issued.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use maybe_dangling::MaybeDangling;
use rucx_ucp::Operand;
use rucx_ucs::{Deadline, Result};

use super::request::Issued;
use super::{Communicator, Request, View, ViewMut};
use crate::Received;
use crate::call::{Call, Layout, Signature};
use crate::device::CudaStream;
use crate::engine::{TaggedMessage, TaggedState, Task, Withdrawal};
use crate::memory::{WritableSpan, unbind};

/// An operation, apart from its buffers.
#[derive(Debug)]
pub(super) enum Kind {
    Collective(Signature),
    /// The ranges count elements.
    AllToAllV(Box<Layout>),
    /// An all-gather-v or a reduce-scatter-v, with each rank's count.
    Uneven(Signature, Box<[usize]>),
    /// A send to, or a receive from, this rank.
    Message(usize),
    /// The same with a tag. A receive may name no rank.
    Tagged(Option<usize>, u64),
}

pub(super) type Operands<'a> = (Option<View<'a>>, Option<ViewMut<'a>>);

/// A collective, a send or a receive on the buffers `B`. Nothing has happened yet: [wait](Self::wait)
/// for it, [start](Self::start) it, or add it to a [`Group`](crate::Group). Its result is an `R`.
#[must_use = "an operation does nothing until `wait`, `start` or `Group::add`"]
pub struct Operation<'c, B, R = ()> {
    pub(super) communicator: &'c Communicator,
    pub(super) kind: Kind,
    pub(super) buffers: B,
    pub(super) operands: fn(&mut B) -> Operands<'_>,
    /// Whether it is a receive whose message would be lost with its buffer.
    pub(super) is_private_receive: fn(&B) -> bool,
    pub(super) stream: Option<CudaStream>,
    /// Makes the result of an operation that has succeeded.
    pub(super) result: fn(Option<Received>) -> R,
}

impl<'c, B> Operation<'c, B> {
    #[inline]
    pub(super) fn new(
        communicator: &'c Communicator,
        kind: Kind,
        buffers: B,
        operands: fn(&mut B) -> Operands<'_>,
    ) -> Self {
        Self {
            communicator,
            kind,
            buffers,
            operands,
            is_private_receive: |_| false,
            stream: None,
            result: drop,
        }
    }
}

impl<B, R> Operation<'_, B, R> {
    /// Gives the operation a place in a CUDA stream, as NCCL's calls have.
    ///
    /// It begins after the work that is in `stream` when it is issued, and later work there sees its
    /// result. [`start`](Self::start) waits for neither. A failure releases the stream too, so look
    /// at the request or at [`Communicator::async_error`] before trusting the output.
    ///
    /// All streams of one communicator must be on one GPU, which also has the device buffers. The
    /// operation is refused in a stream that is capturing a graph, and while any communicator with
    /// the same progress thread runs an operation on device memory that is on no stream. Such
    /// operations are refused in turn until this one has ended. A receive on a stream is never withdrawn,
    /// and a tagged message on one takes its turn in the order of issue.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` or a `cudaStream_t` that exists until the operation is issued.
    #[cfg(feature = "cuda")]
    pub unsafe fn on_stream(self, stream: *mut std::ffi::c_void) -> Self {
        Self { stream: Some(CudaStream(stream.expose_provenance())), ..self }
    }

    /// Runs the operation, after all that were issued before it unless it is a tagged message.
    ///
    /// At the deadline the communicator fails, with an error that names the ranks it waited for.
    #[inline]
    pub fn wait(self, deadline: impl Into<Deadline>) -> Result<R> {
        let (communicator, stream, result) = (self.communicator, self.stream, self.result);
        // SAFETY: the buffers are kept to the end of this call, and `run` is done with them by then.
        let (task, _buffers) = unsafe { self.into_task() };
        let tagged = tagged_state(&task);
        communicator.note(task.and_then(|task| match stream {
            None => communicator.sequencer.run([task], deadline.into()),
            Some(stream) => communicator.sequencer.run_on(stream, vec![task], deadline.into()),
        }))?;
        Ok(result(tagged.and_then(|state| state.received())))
    }

    /// Issues the operation and returns at once. It proceeds in the background, and owns its buffers.
    ///
    /// ```compile_fail,E0597
    /// # fn borrowed(communicator: rucx_ucc::Communicator) {
    /// let mut numbers = [0_i32; 4];
    /// std::mem::forget(communicator.recv(&mut numbers, 1).start());
    /// # }
    /// ```
    pub fn start(self) -> Request<B, R>
    where
        B: Send + 'static,
    {
        self.issue(None)
    }

    /// [`start`](Self::start) and [`Request::test_until`] in one step.
    ///
    /// The calling thread does the work, and the progress thread is woken only if the deadline passes.
    /// So it is as quick as [`wait`](Self::wait), for a caller that must look at something else now and
    /// then, such as a signal.
    #[inline]
    pub fn start_and_test(self, deadline: impl Into<Deadline>) -> Request<B, R>
    where
        B: Send + 'static,
    {
        self.issue(Some(deadline.into()))
    }

    #[inline]
    fn issue(self, test_until: Option<Deadline>) -> Request<B, R>
    where
        B: Send + 'static,
    {
        let (communicator, sequencer) = (self.communicator, &self.communicator.sequencer);
        let (stream, result) = (self.stream, self.result);
        let is_private_receive = stream.is_none() && (self.is_private_receive)(&self.buffers);
        // SAFETY: the request keeps the buffers until the operation has ended.
        let (task, buffers) = unsafe { self.into_task() };
        let tagged = tagged_state(&task);
        let receive = match &task {
            Ok(Task::Message(receive)) if is_private_receive => {
                Some(Withdrawal::Untagged(*receive))
            }
            Ok(Task::Tagged(receive)) if is_private_receive => {
                Some(Withdrawal::Tagged(receive.buffer.span()))
            }
            _ => None,
        };
        let handle = communicator.note(task.and_then(|task| match stream {
            None => sequencer.start([task], test_until),
            Some(stream) => sequencer.start_on(stream, vec![task]),
        }));
        let issued = Issued::new(vec![(sequencer.clone(), handle)], tagged);
        let request = Request::new(issued, buffers, result).withdrawing(receive);
        if let (Some(_), Some(deadline)) = (stream, test_until) {
            request.test_until(deadline);
        }
        request
    }

    /// The task, and the buffers that it points into. Moving those does not move their memory.
    ///
    /// # Safety
    ///
    /// The buffers must stay alive and unused for as long as a sequencer has the task.
    #[inline(always)]
    pub(super) unsafe fn into_task(self) -> (Result<Task>, MaybeDangling<B>) {
        let mut buffers = MaybeDangling::new(self.buffers);
        // SAFETY: passed on to the caller.
        let task = unsafe { self.kind.task(self.communicator, (self.operands)(&mut buffers)) };
        (task, buffers)
    }
}

impl Kind {
    /// # Safety
    ///
    /// The operands' memory must stay valid for as long as a sequencer has the task.
    #[inline(always)]
    unsafe fn task(
        self,
        communicator: &Communicator,
        (input, output): Operands<'_>,
    ) -> Result<Task> {
        // SAFETY: passed on to the caller.
        let (input, output) = unsafe {
            let input = input.map(|view| View { span: unbind(view.span), ..view });
            (input, output.map(|view| ViewMut { sink: view.sink.unbind(), ..view }))
        };
        // Inlined, so that the checks of a collective are specialised for the one that was called.
        match (self, output) {
            (Kind::Collective(signature), Some(output)) => {
                Ok(Task::Collective(communicator.shape(signature, input, output)?, None))
            }
            (kind, output) => kind.other_task(communicator, (input, output)),
        }
    }

    /// The task of anything but an even collective with buffers.
    #[inline(never)]
    fn other_task(
        self,
        communicator: &Communicator,
        (input, output): Operands<'static>,
    ) -> Result<Task> {
        Ok(match (&self, output) {
            (Kind::Message(peer), output) => {
                Task::Message(communicator.shape_message(*peer, input, output)?)
            }
            (&Kind::Tagged(peer, tag), output) => {
                let message = communicator.shape_message(peer.unwrap_or(0), input, output)?;
                Task::Tagged(Box::new(TaggedMessage {
                    data_type: message.data_type,
                    buffer: message.buffer,
                    state: TaggedState::new(peer, tag),
                    exclusion: None,
                }))
            }
            (Kind::Collective(signature), _) => Task::Collective(
                Call {
                    signature: *signature,
                    input: WritableSpan::empty().span(),
                    output: WritableSpan::empty(),
                },
                None,
            ),
            (Kind::Uneven(signature, counts), output) => {
                let output = output.expect("it has two buffers");
                let (call, layout) =
                    communicator.shape_uneven(*signature, counts, input, output)?;
                Task::Collective(call, Some(Box::new(layout)))
            }
            (Kind::AllToAllV(layout), output) => {
                let (call, layout) = communicator.shape_varying(
                    layout,
                    input,
                    output.expect("it has two buffers"),
                )?;
                Task::Collective(call, Some(Box::new(layout)))
            }
        })
    }
}

/// Awaiting an operation [starts](Operation::start) it.
impl<B: Operand + Send + 'static, R> IntoFuture for Operation<'_, B, R> {
    type Output = B::With<R>;
    type IntoFuture = Request<B, R>;

    fn into_future(self) -> Request<B, R> {
        self.start()
    }
}

impl<B, R> fmt::Debug for Operation<'_, B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operation").field(&self.kind).finish()
    }
}

#[inline]
fn tagged_state(task: &Result<Task>) -> Option<Arc<TaggedState>> {
    match task {
        Ok(Task::Tagged(message)) => Some(message.state.clone()),
        _ => None,
    }
}
