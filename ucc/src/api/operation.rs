//! An operation that has been described, and one that is running.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use rucx_ucs::{Deadline, Result};

use super::{Buffers, Communicator, View, ViewMut};
use crate::call::{Call, Layout, Signature, Task};
use crate::engine::{Stream, Ticket};
use crate::memory::{Sink, unbind};

/// An operation, apart from its buffers.
#[derive(Debug)]
pub(super) enum Kind {
    Collective(Signature),
    /// The ranges count elements.
    AllToAllV(Box<Layout>),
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
}

impl<B> Operation<'_, B> {
    /// Runs the operation, after all that were issued before it.
    ///
    /// At the deadline the communicator fails, with an error that names the ranks it waited for.
    #[inline]
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> Result<()> {
        // SAFETY: `self` keeps the buffers, and `run` is done with them when it returns.
        let ran = unsafe { self.task() }
            .and_then(|task| self.communicator.stream.run([task], deadline.into()));
        self.communicator.note(ran)
    }

    /// Issues the operation and returns at once. It proceeds in the background, and owns its buffers.
    ///
    /// ```compile_fail,E0597
    /// # fn borrowed(communicator: rucx_ucc::Communicator) {
    /// let mut numbers = [0_i32; 4];
    /// std::mem::forget(communicator.recv(&mut numbers, 1).start());
    /// # }
    /// ```
    pub fn start(mut self) -> Request<B>
    where
        B: Send + 'static,
    {
        let stream = &self.communicator.stream;
        // SAFETY: the request keeps the buffers until the ticket has ended, and moving them there
        // does not move their memory.
        let ticket = unsafe { self.task() }.and_then(|task| stream.start([task]));
        Request::new(
            vec![(stream.clone(), self.communicator.note(ticket))],
            self.buffers,
            Vec::new(),
        )
    }

    /// # Safety
    ///
    /// The buffers must stay alive and unused for as long as a stream has the task.
    #[inline]
    pub(super) unsafe fn task(&mut self) -> Result<Task> {
        let (communicator, (input, output)) =
            (self.communicator, (self.operands)(&mut self.buffers));
        // SAFETY: passed on to the caller.
        let (input, output) = unsafe {
            let input = input.map(|view| View { span: unbind(view.span), ..view });
            (input, output.map(|view| ViewMut { sink: view.sink.unbind(), ..view }))
        };
        Ok(match (&self.kind, output) {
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
/// Dropping a request neither blocks nor cancels: the communicator frees the buffers afterwards.
#[must_use = "dropping a request loses its result and its buffers"]
pub struct Request<B: Send + 'static = ()> {
    tickets: Tickets,
    buffers: Option<B>,
    /// A group's buffers, which are not handed back.
    kept: Vec<Box<dyn Send>>,
}

/// For each communicator, the ticket, or why nothing was issued.
pub(super) type Tickets = Vec<(Arc<Stream>, Result<Ticket>)>;

impl<B: Send + 'static> Request<B> {
    pub(super) fn new(tickets: Tickets, buffers: B, kept: Vec<Box<dyn Send>>) -> Self {
        Self { tickets, buffers: Some(buffers), kept }
    }

    /// Whether it has ended, so that [`wait`](Self::wait) would not block.
    pub fn test(&self) -> bool {
        self.running().next().is_none()
    }

    /// Waits for it to end, and says whether it has. It goes on if not.
    pub fn test_until(&self, deadline: impl Into<Deadline>) -> bool {
        let deadline = deadline.into().start();
        self.running().all(|(stream, ticket)| stream.test_until(ticket, deadline))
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
        buffers.with(outcome)
    }

    fn running(&self) -> impl Iterator<Item = (&Arc<Stream>, Ticket)> {
        let issued = self
            .tickets
            .iter()
            .filter_map(|(stream, ticket)| Some((stream, *ticket.as_ref().ok()?)));
        issued.filter(|(stream, ticket)| stream.outcome(*ticket).is_none())
    }
}

/// Every ticket has ended when this returns the first error.
pub(super) fn wait_for_all(tickets: &Tickets, deadline: Deadline) -> Result<()> {
    let deadline = deadline.start();
    let outcomes = tickets.iter().map(|(stream, ticket)| stream.wait(ticket.clone()?, deadline));
    outcomes.reduce(Result::and).unwrap_or(Ok(()))
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take() {
            let buffers =
                Arc::new(std::sync::Mutex::new((buffers, std::mem::take(&mut self.kept))));
            self.running()
                .for_each(|(stream, ticket)| stream.adopt(ticket, Box::new(buffers.clone())));
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("has_ended", &self.test()).finish_non_exhaustive()
    }
}
