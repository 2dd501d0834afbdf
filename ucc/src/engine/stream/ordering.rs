//! Issues a ticket into a CUDA stream.

use std::sync::PoisonError;

use rucx_ucs::{Deadline, Result};

use super::{Stream, Ticket, ended, failing_on_panic};
use crate::call::{Ordered, Task};
use crate::device::RawStream;
use crate::error::invalid_usage;

impl Stream {
    /// [`run`](Self::run), in `stream`.
    #[cold]
    pub(crate) fn run_on(
        &self,
        stream: RawStream,
        tasks: Vec<Task>,
        deadline: Deadline,
    ) -> Result<()> {
        let deadline = deadline.start();
        self.wait(self.start_on(stream, tasks)?, deadline)
    }

    /// [`start`](Self::start), after the work that is in `stream` and before all that follows there.
    #[cold]
    pub(crate) fn start_on(&self, stream: RawStream, tasks: Vec<Task>) -> Result<Ticket> {
        // Not the engine's lock: the driver may block until earlier tickets have ended.
        let mut launcher = self.launcher.lock().unwrap_or_else(PoisonError::into_inner);
        let state = self.lock();
        let engine = state.engine.as_ref().ok_or_else(ended)?;
        let (context, is_clear) =
            (engine.local.context.clone(), engine.succeeded >= state.last_unordered);
        self.unlock(state);
        self.failure().cloned().map_or(Ok(()), Err)?;
        if !is_clear {
            // Its copies could queue behind the stream, which would wait for it in turn.
            return Err(invalid_usage(
                "a request on device memory that is on no stream is still running; wait for it \
                 first, or put it on a stream too",
            ));
        }
        let session = launcher.prepare(&context, stream, &tasks)?;
        let ticket = self.start([Task::Ordered(Box::new(Ordered { session, tasks }))])?;
        if let Err(error) = failing_on_panic([self], || launcher.launch(stream)) {
            self.fail(error);
        }
        Ok(ticket)
    }
}
