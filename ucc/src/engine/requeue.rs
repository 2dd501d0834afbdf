//! Receives whose request was dropped. Their messages go to the next receives from the same ranks.
//!
//! A message in device memory is moved to the heap as soon as it is whole. The next receive may be on a
//! CUDA stream, where the engine must not call the driver.

use std::any::Any;

use rucx_ucp::{Context, Span};
use rucx_ucs::Result;

use super::{Engine, Handle, Task, Ticket, Watchers};
use crate::call::{Buffer, Message};
use crate::device::{read_back, upload};
use crate::local::check_message;
use crate::memory::{WritableSpan, is_on_host};

/// A receive that is taken back if its request is dropped.
#[derive(Clone, Copy)]
pub(crate) enum Withdrawal {
    Untagged(Message<'static>),
    /// With its buffer.
    Tagged(Span<'static>),
}

impl Withdrawal {
    pub(super) fn buffer(&self) -> Span<'static> {
        match self {
            Self::Untagged(receive) => receive.buffer.span(),
            Self::Tagged(buffer) => *buffer,
        }
    }

    /// Points a receive that has ended at a host copy of its buffer, which `owner` then keeps.
    /// Returns the previous owner.
    pub(super) fn move_to_host(
        &mut self,
        context: &Context,
        owner: &mut Box<dyn Any + Send>,
    ) -> Result<Box<dyn Any + Send>> {
        let mut copy = read_back(context, self.buffer())?;
        // SAFETY: the vector's memory does not move, and `owner` is kept as long as the receive.
        let sink = unsafe { WritableSpan::from(&mut copy[..]).unbind() };
        match self {
            Self::Untagged(receive) => receive.buffer = Buffer::Receive(sink),
            Self::Tagged(buffer) => *buffer = sink.span(),
        }
        Ok(std::mem::replace(owner, Box::new(copy)))
    }
}

/// A message that a dropped receive has, or is getting.
pub(super) struct Requeued {
    /// Its place in the order: it came after the messages of all earlier tickets.
    position: Ticket,
    receive: Message<'static>,
    /// Keeps the receive's buffer.
    owner: Box<dyn Any + Send>,
}

impl Engine {
    /// Takes back `ticket`, whose only task is `receive`. If that has ended, it is in host memory.
    #[cold]
    pub(super) fn requeue(
        &mut self,
        ticket: Ticket,
        receive: Message<'static>,
        owner: Box<dyn Any + Send>,
    ) {
        let has_no_message = match ticket.checked_sub(self.succeeded + 1) {
            _ if self.protocols.is_none() => true,
            None => false,
            Some(0) => self.local.p2p().cancel_receive(),
            Some(_) => {
                self.queue.retain(|(queued, _): &(Ticket, Task)| *queued != ticket);
                true
            }
        };
        if has_no_message {
            self.watch(&Handle::Ticket(ticket), Watchers::of_buffers(owner));
        } else {
            let index = self.requeued.iter().position(|other| other.position >= ticket);
            let requeued = Requeued { position: ticket, receive, owner };
            self.requeued.insert(index.unwrap_or(self.requeued.len()), requeued);
        }
        self.advance();
    }

    /// Moves the messages that have arrived whole out of device memory.
    #[cold]
    pub(super) fn move_requeued_to_host(&mut self) -> Result<()> {
        for Requeued { position, receive, owner } in &mut self.requeued {
            if *position <= self.succeeded && !is_on_host(receive.buffer.span()) {
                let mut moved = Withdrawal::Untagged(*receive);
                self.due.buffers.push(moved.move_to_host(&self.local.context, owner)?);
                if let Withdrawal::Untagged(moved) = moved {
                    *receive = moved;
                }
            }
        }
        Ok(())
    }

    /// Completes `message` if it is a receive for which a message has been requeued. Tickets run in
    /// order, so that message has arrived whole.
    #[cold]
    pub(super) fn receive_requeued(&mut self, message: Message<'static>) -> Option<Result<()>> {
        let Buffer::Receive(sink) = message.buffer else { return None };
        let is_from_peer = |requeued: &Requeued| requeued.receive.peer == message.peer;
        let index = self.requeued.iter().position(is_from_peer)?;
        let Requeued { receive, owner, .. } = self.requeued.remove(index);
        let Buffer::Receive(source) = receive.buffer else { unreachable!("it was a receive") };
        // If this receive is dropped too, its message is still ahead of the others.
        let ticket = self.succeeded + 1;
        self.requeued.iter_mut().filter(|it| is_from_peer(it)).for_each(|it| it.position = ticket);

        let (sent, expected) = ((receive.data_type, source.len()), (message.data_type, sink.len()));
        let copied = check_message(message.peer, sent, self.local.rank, expected)
            .and_then(|()| upload(&self.local.context, source.span(), sink));
        drop(owner);
        Some(copied)
    }
}
