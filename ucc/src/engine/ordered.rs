//! Tickets that have a place in a stream of the program. Their tasks begin once the stream has got
//! there, and the stream goes on once they have ended.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use rucx_ucs::Result;

use super::{Engine, TaggedState};
use crate::call::{Ordered, Task};
use crate::device::Mirrors;

type Step<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

/// Where the running ticket is.
pub(super) enum Phase {
    Entering(Step<(Vec<Task>, Mirrors)>),
    /// With the ticket's tagged messages.
    Running(Mirrors, Vec<Arc<TaggedState>>),
    Leaving(Step<()>),
}

impl Engine {
    #[cold]
    pub(super) fn begin_ordered(&mut self, Ordered { session, mut tasks }: Ordered) {
        let local = self.local.clone();
        let begun = local.accelerator.begin_session(&local.context, session);
        self.ordered = Some(Phase::Entering(Box::pin(async move {
            begun?;
            let mirrors = Mirrors::enter(&local, &mut tasks).await?;
            Ok((tasks, mirrors))
        })));
    }

    /// Goes on to the next phase, and says whether it could. Of the ticket's tasks, only tagged
    /// messages may be running.
    #[cold]
    pub(super) fn advance_ordered(&mut self) -> Result<bool> {
        let context = &mut task::Context::from_waker(Waker::noop());
        match &mut self.ordered {
            Some(Phase::Entering(step)) => {
                let Poll::Ready((tasks, mirrors)) = step.as_mut().poll(context)? else {
                    return Ok(false);
                };
                let tagged = tasks.iter().filter_map(|task| match task {
                    Task::Tagged(message) => Some(message.state.clone()),
                    _ => None,
                });
                self.ordered = Some(Phase::Running(mirrors, tagged.collect()));
                tasks.into_iter().for_each(|task| self.begin(task));
                self.failure().map_or(Ok(()), Err)?;
            }
            Some(Phase::Leaving(step)) => {
                if step.as_mut().poll(context)?.is_pending() {
                    return Ok(false);
                }
                self.ordered = None;
            }
            Some(Phase::Running(_, tagged)) if !tagged.is_empty() => {
                let Some(outcome) = tagged.last().and_then(|state| state.outcome()) else {
                    return Ok(false);
                };
                outcome.clone()?;
                tagged.pop();
            }
            phase => {
                if let (Some(Phase::Running(mirrors, _)), local) =
                    (phase.take(), self.local.clone())
                {
                    *phase =
                        Some(Phase::Leaving(Box::pin(async move { mirrors.leave(&local).await })));
                }
            }
        }
        Ok(true)
    }

    /// The running ticket's tagged messages that have not ended.
    pub(super) fn tagged_on_stream(&self) -> impl Iterator<Item = &Arc<TaggedState>> {
        let tagged = match &self.ordered {
            Some(Phase::Running(_, tagged)) => &tagged[..],
            _ => &[],
        };
        tagged.iter().filter(|state| state.outcome().is_none())
    }

    /// Ends the device's work after a failure, and releases every stream.
    pub(super) fn abort_device(&mut self) {
        self.ordered = None;
        let later = self.queue.iter().filter_map(|(_, task)| match task {
            Task::Ordered(ordered) => Some(&ordered.session),
            _ => None,
        });
        self.local.accelerator.abort(&self.local.context, later);
    }
}
