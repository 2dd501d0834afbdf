//! What the engine is given to run.

use rucx_ucp::Span;

use super::TaggedMessage;
use crate::call::{Call, Collective, Layout, Message};
use crate::device::Session;
use crate::memory::is_on_host;

/// Anything that a communicator can be asked to do. The memory stays valid until it has ended.
#[derive(Debug)]
pub(crate) enum Task {
    Collective(Call<'static>, Option<Box<Layout>>),
    Message(Message<'static>),
    /// A tagged message has no ticket, unless it is on a stream.
    Tagged(Box<TaggedMessage>),
    /// It is the only task of its ticket.
    OnStream(Box<OnStream>),
}

/// Collectives and messages that have a place in a stream of the program.
#[derive(Debug)]
pub(crate) struct OnStream {
    pub(crate) session: Session,
    pub(crate) tasks: Vec<Task>,
}

impl Task {
    #[inline]
    pub(crate) fn collectives(&self) -> u64 {
        match self {
            Self::Collective(..) => 1,
            Self::Message(_) | Self::Tagged(_) => 0,
            Self::OnStream(on_stream) => {
                on_stream.tasks.iter().filter(|task| matches!(task, Self::Collective(..))).count()
                    as u64
            }
        }
    }

    /// Whether it has any [`device_buffers`](Self::device_buffers).
    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        !matches!(self, Self::Collective(call, _) if call.is_on_host())
            && self.device_buffers().next().is_some()
    }

    /// Whether other ranks may read its device buffers where they lie.
    pub(super) fn exports_buffers(&self) -> bool {
        matches!(self, Self::Collective(call, _) if call.signature.collective != Collective::AllToAllV)
    }

    /// The buffers in device memory of a collective or a message.
    pub(crate) fn device_buffers(&self) -> impl Iterator<Item = Span<'static>> + use<> {
        let buffers = match self {
            Self::Collective(call, _) => [Some(call.input), Some(call.output.span())],
            Self::Message(message) => [Some(message.buffer.span()), None],
            Self::Tagged(message) => [Some(message.buffer.span()), None],
            Self::OnStream(_) => [None; 2],
        };
        buffers.into_iter().flatten().filter(|&span| !is_on_host(span) && !span.is_empty())
    }
}
