//! Issues a ticket into a CUDA stream.

use std::sync::{MutexGuard, PoisonError};

use rucx_ucs::progress::SharedProgress;
use rucx_ucs::{Deadline, Result};

use super::{Handle, Sequencer, ended, failing_on_panic};
use crate::device::{CudaStream, Launcher};
use crate::engine::{OnStream, Task};

/// A ticket that lacks only its launch. Until then, its communicator puts no other on a CUDA stream.
pub(crate) struct Prepared<'a> {
    sequencer: &'a Sequencer,
    launcher: MutexGuard<'a, Launcher>,
    stream: CudaStream,
    on_stream: OnStream,
}

impl Sequencer {
    /// [`run`](Self::run), in `stream`.
    #[cold]
    pub(crate) fn run_on(
        &self,
        stream: CudaStream,
        tasks: Vec<Task>,
        deadline: Deadline,
    ) -> Result<()> {
        let deadline = deadline.start();
        self.wait(&self.start_on(stream, tasks)?, deadline)
    }

    /// [`start`](Self::start), after the work that is in `stream` and before all that follows there.
    #[cold]
    pub(crate) fn start_on(&self, stream: CudaStream, tasks: Vec<Task>) -> Result<Handle> {
        self.prepare_on(stream, tasks)?.start()
    }

    /// The half of [`start_on`](Self::start_on) that may wait for the GPU.
    #[cold]
    pub(crate) fn prepare_on(&self, stream: CudaStream, tasks: Vec<Task>) -> Result<Prepared<'_>> {
        // Not the engine's lock: the driver may block until earlier tickets have ended.
        let mut launcher = self.launcher.lock().unwrap_or_else(PoisonError::into_inner);
        let state = self.lock();
        let engine = state.engine.as_ref().ok_or_else(ended)?;
        let (worker, may_use_ipc) = (engine.worker(), engine.may_use_ipc());
        launcher.reuse(engine.local.accelerator.bounce());
        self.unlock(state);
        self.failure().cloned().map_or(Ok(()), Err)?;
        let exclusion = worker.exclusions.on_stream()?;
        let buffers = Vec::from_iter(tasks.iter().flat_map(Task::device_buffers));
        let exporting = tasks.iter().filter(|task| may_use_ipc && task.exports_buffers());
        let exported = exporting.flat_map(Task::device_buffers);
        let session = launcher.prepare(worker.context(), stream, &buffers, exported, exclusion)?;
        Ok(Prepared { sequencer: self, launcher, stream, on_stream: OnStream { session, tasks } })
    }
}

impl Prepared<'_> {
    pub(crate) fn start(self) -> Result<Handle> {
        let Self { sequencer, mut launcher, stream, on_stream } = self;
        let handle = sequencer.start([Task::OnStream(Box::new(on_stream))], None)?;
        if let Err(error) = failing_on_panic([sequencer], || launcher.launch(stream)) {
            sequencer.fail(error);
        }
        Ok(handle)
    }
}
