//! An operation that has been described, and one that is running.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use maybe_dangling::MaybeDangling;
use rucx_ucs::{Deadline, Result};

use super::{Buffers, Communicator, View, ViewMut};
use crate::call::{Call, Layout, Message, Signature, Task};
use crate::device::CudaStream;
use crate::engine::{Sequencer, Ticket};
use crate::memory::{Sink, unbind};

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
}

pub(super) type Operands<'a> = (Option<View<'a>>, Option<ViewMut<'a>>);

/// A collective, a send or a receive on the buffers `B`. Nothing has happened yet: [wait](Self::wait)
/// for it, [start](Self::start) it, or add it to a [`Group`](crate::Group).
#[must_use = "an operation does nothing until `wait`, `start` or `Group::add`"]
pub struct Operation<'c, B> {
    pub(super) communicator: &'c Communicator,
    pub(super) kind: Kind,
    pub(super) buffers: B,
    pub(super) operands: fn(&mut B) -> Operands<'_>,
    /// Whether it is a receive whose message would be lost with its buffer.
    pub(super) is_private_receive: fn(&B) -> bool,
    pub(super) stream: Option<CudaStream>,
}

impl<B> Operation<'_, B> {
    /// Gives the operation a place in a CUDA stream, as NCCL's calls have.
    ///
    /// It begins after the work that is in `stream` when it is issued, and later work there sees its
    /// result. [`start`](Self::start) waits for neither. A failure releases the stream too, so look
    /// at the request or at [`Communicator::async_error`] before trusting the output.
    ///
    /// All streams of one communicator must be on one GPU, which also has the device buffers. The
    /// operation is refused in a stream that is capturing a graph, and while any communicator with
    /// the same progress thread runs an operation on device memory that is on no stream. Such
    /// operations are refused in turn until this one has ended. A receive on a stream is never withdrawn.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` or a `cudaStream_t` that exists until the operation is issued.
    #[cfg(feature = "cuda")]
    pub unsafe fn on_stream(self, stream: *mut std::ffi::c_void) -> Self {
        Self { stream: Some(CudaStream(stream.expose_provenance())), ..self }
    }

    /// Runs the operation, after all that were issued before it.
    ///
    /// At the deadline the communicator fails, with an error that names the ranks it waited for.
    #[inline]
    pub fn wait(self, deadline: impl Into<Deadline>) -> Result<()> {
        let (communicator, stream) = (self.communicator, self.stream);
        // SAFETY: the buffers are kept to the end of this call, and `run` is done with them by then.
        let (task, _buffers) = unsafe { self.into_task() };
        communicator.note(task.and_then(|task| match stream {
            None => communicator.sequencer.run([task], deadline.into()),
            Some(stream) => communicator.sequencer.run_on(stream, vec![task], deadline.into()),
        }))
    }

    /// Issues the operation and returns at once. It proceeds in the background, and owns its buffers.
    ///
    /// ```compile_fail,E0597
    /// # fn borrowed(communicator: rucx_ucc::Communicator) {
    /// let mut numbers = [0_i32; 4];
    /// std::mem::forget(communicator.recv(&mut numbers, 1).start());
    /// # }
    /// ```
    pub fn start(self) -> Request<B>
    where
        B: Send + 'static,
    {
        let (communicator, sequencer) = (self.communicator, &self.communicator.sequencer);
        let stream = self.stream;
        let is_private_receive = stream.is_none() && (self.is_private_receive)(&self.buffers);
        // SAFETY: the request keeps the buffers until the ticket has ended.
        let (task, buffers) = unsafe { self.into_task() };
        let receive = match task {
            Ok(Task::Message(receive)) if is_private_receive => Some(receive),
            _ => None,
        };
        let ticket = communicator.note(task.and_then(|task| match stream {
            None => sequencer.start([task]),
            Some(stream) => sequencer.start_on(stream, vec![task]),
        }));
        Request {
            tickets: vec![(sequencer.clone(), ticket)],
            buffers: Some(buffers),
            kept: Vec::new(),
            receive,
        }
    }

    /// The task, and the buffers that it points into. Moving those does not move their memory.
    ///
    /// # Safety
    ///
    /// The buffers must stay alive and unused for as long as a sequencer has the task.
    #[inline]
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
    #[inline]
    unsafe fn task(
        &self,
        communicator: &Communicator,
        (input, output): Operands<'_>,
    ) -> Result<Task> {
        // SAFETY: passed on to the caller.
        let (input, output) = unsafe {
            let input = input.map(|view| View { span: unbind(view.span), ..view });
            (input, output.map(|view| ViewMut { sink: view.sink.unbind(), ..view }))
        };
        Ok(match (self, output) {
            (Kind::Message(peer), output) => {
                Task::Message(communicator.shape_message(*peer, input, output)?)
            }
            (Kind::Collective(signature), Some(output)) => {
                Task::Collective(communicator.shape(*signature, input, output)?, None)
            }
            (Kind::Collective(signature), None) => Task::Collective(
                Call { signature: *signature, input: Sink::empty().span(), output: Sink::empty() },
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

impl<B> fmt::Debug for Operation<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operation").field(&self.kind).finish()
    }
}

/// An operation or a group that has been issued, and has the buffers `B` until it ends.
///
/// Dropping a request never blocks. The operation goes on, and the communicator frees the buffers
/// afterwards.
///
/// # Cancel safety
///
/// Dropping a [receive](Communicator::recv) loses no message. If its buffer is a clone of an
/// [`Array`](crate::Array) or a [`ViewMut`], the message arrives there. If the request was the only
/// way to its buffer, as with a `Vec`, the receive is withdrawn, and the message stays first in line
/// for the next receive from that rank. So to give up on a receive and carry on, call
/// [`test_until`](Self::test_until) and then drop it. A deadline that passes in
/// [`wait`](Self::wait) fails the communicator instead, on every rank.
#[must_use = "dropping a request loses its result and its buffers"]
pub struct Request<B: Send + 'static = ()> {
    tickets: Tickets,
    buffers: Option<MaybeDangling<B>>,
    /// A group's buffers, which are not handed back.
    kept: Vec<Box<dyn Send>>,
    /// The receive to withdraw if the request is dropped.
    receive: Option<Message<'static>>,
}

/// For each communicator, the ticket, or why nothing was issued.
pub(super) type Tickets = Vec<(Arc<Sequencer>, Result<Ticket>)>;

impl<B: Send + 'static> Request<B> {
    pub(super) fn new(tickets: Tickets, buffers: B, kept: Vec<Box<dyn Send>>) -> Self {
        Self { tickets, buffers: Some(MaybeDangling::new(buffers)), kept, receive: None }
    }

    /// Whether it has ended, so that [`wait`](Self::wait) would not block.
    pub fn test(&self) -> bool {
        self.running().next().is_none()
    }

    /// Waits for it to end, and says whether it has. It goes on if not.
    pub fn test_until(&self, deadline: impl Into<Deadline>) -> bool {
        let deadline = deadline.into().start();
        self.running().all(|(sequencer, ticket)| sequencer.test_until(ticket, deadline))
    }

    /// Waits for it to end, and hands the [buffers](Buffers) back with the result.
    ///
    /// At the deadline the communicator fails, as in [`Operation::wait`].
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> B::With
    where
        B: Buffers,
    {
        let outcome = wait_for_all(&self.tickets, deadline.into());
        let buffers = self.buffers.take().expect("only this call and `drop` take them");
        MaybeDangling::into_inner(buffers).with(outcome)
    }

    fn running(&self) -> impl Iterator<Item = (&Arc<Sequencer>, Ticket)> {
        let issued = self
            .tickets
            .iter()
            .filter_map(|(sequencer, ticket)| Some((sequencer, *ticket.as_ref().ok()?)));
        issued.filter(|(sequencer, ticket)| sequencer.outcome(*ticket).is_none())
    }
}

/// Every ticket has ended when this returns the first error.
pub(super) fn wait_for_all(tickets: &Tickets, deadline: Deadline) -> Result<()> {
    let deadline = deadline.start();
    let outcomes =
        tickets.iter().map(|(sequencer, ticket)| sequencer.wait(ticket.clone()?, deadline));
    outcomes.reduce(Result::and).unwrap_or(Ok(()))
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        let Some(buffers) = self.buffers.take() else { return };
        if let (Some(receive), [(sequencer, Ok(ticket))]) = (self.receive, &self.tickets[..]) {
            return sequencer.requeue(*ticket, receive, Box::new(buffers));
        }
        let buffers = Arc::new(std::sync::Mutex::new((buffers, std::mem::take(&mut self.kept))));
        self.running()
            .for_each(|(sequencer, ticket)| sequencer.adopt(ticket, Box::new(buffers.clone())));
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("has_ended", &self.test()).finish_non_exhaustive()
    }
}
