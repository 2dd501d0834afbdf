//! Tickets that have a place in a stream of the program. Their tasks begin once the stream has got
//! there, and the stream goes on once they have ended.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use rucx_ucs::Result;

use super::host_copies::HostCopies;
use super::{Engine, OnStream, TaggedState, Task};
use crate::host::check_ipc;

type Step<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

/// Where the running ticket is.
pub(super) enum Phase {
    Entering(Step<(Vec<Task>, HostCopies)>),
    /// With the ticket's tagged messages.
    Running(HostCopies, Vec<Arc<TaggedState>>),
    Leaving(Step<()>),
}

impl Engine {
    /// Whether there are other ranks, and all of them may read this one's GPU memory.
    pub(super) fn may_use_ipc(&self) -> bool {
        let members = self.local.members.borrow();
        self.local.size > 1 && members.len() == self.local.size && check_ipc(&members).is_ok()
    }

    #[cold]
    pub(super) fn begin_on_stream(&mut self, OnStream { session, mut tasks }: OnStream) {
        let local = self.local.clone();
        let begun = local.accelerator.begin_session(&local.context, session);
        self.on_stream = Some(Phase::Entering(Box::pin(async move {
            begun?;
            let copies = HostCopies::enter(&local, &mut tasks).await?;
            Ok((tasks, copies))
        })));
    }

    /// Goes on to the next phase, and says whether it could. Of the ticket's tasks, only tagged
    /// messages may be running.
    #[cold]
    pub(super) fn advance_on_stream(&mut self) -> Result<bool> {
        let context = &mut task::Context::from_waker(Waker::noop());
        match &mut self.on_stream {
            Some(Phase::Entering(step)) => {
                let Poll::Ready((tasks, copies)) = step.as_mut().poll(context)? else {
                    return Ok(false);
                };
                let tagged = tasks.iter().filter_map(|task| match task {
                    Task::Tagged(message) => Some(message.state.clone()),
                    _ => None,
                });
                self.on_stream = Some(Phase::Running(copies, tagged.collect()));
                tasks.into_iter().for_each(|task| self.begin(task));
                self.failure().map_or(Ok(()), Err)?;
            }
            Some(Phase::Leaving(step)) => {
                if step.as_mut().poll(context)?.is_pending() {
                    return Ok(false);
                }
                self.on_stream = None;
            }
            Some(Phase::Running(_, tagged)) if !tagged.is_empty() => {
                let Some(outcome) = tagged.last().and_then(|state| state.outcome()) else {
                    return Ok(false);
                };
                outcome.clone()?;
                tagged.pop();
            }
            phase => {
                if let (Some(Phase::Running(copies, _)), local) = (phase.take(), self.local.clone())
                {
                    *phase =
                        Some(Phase::Leaving(Box::pin(async move { copies.leave(&local).await })));
                }
            }
        }
        Ok(true)
    }

    /// The running ticket's tagged messages that have not ended.
    pub(super) fn tagged_on_stream(&self) -> impl Iterator<Item = &Arc<TaggedState>> {
        let tagged = match &self.on_stream {
            Some(Phase::Running(_, tagged)) => &tagged[..],
            _ => &[],
        };
        tagged.iter().filter(|state| state.outcome().is_none())
    }

    /// Ends the device's work after a failure, and releases every stream.
    pub(super) fn abort_device(&mut self) {
        self.on_stream = None;
        let later = self.queue.iter().filter_map(|(_, task)| match task {
            Task::OnStream(on_stream) => Some(&on_stream.session),
            _ => None,
        });
        self.local.accelerator.abort(&self.local.context, later);
    }
}
