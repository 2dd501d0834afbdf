//! Opens the IPC handles of other ranks.
//!
//! While a stream waits for a collective, any call of the driver may block until that has ended: the
//! program may be in `cudaFree`, for one. So in a session another thread makes the calls, and the
//! collective is staged if that takes too long. Closing a handle is such a call too, so an answer that
//! nobody takes is never dropped on the progress thread.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use rucx_ucp::device::{Device, Export, Import};
use rucx_ucs::spawn_without_signals;
use rucx_ucs::{Deadline, Error, Result, Status};

use super::deferred;
use super::job::Executor;

/// The time allowed for each handle. Opening one takes milliseconds.
const PATIENCE: Duration = Duration::from_millis(500);

/// The handles of one collective.
pub(super) struct Handles {
    pub(super) device: Arc<dyn Device>,
    pub(super) executor: Arc<dyn Executor>,
    pub(super) exports: Vec<Export>,
}

impl Handles {
    pub(super) fn open(&self) -> Result<Vec<Import>> {
        let open = |export: &Export| {
            // SAFETY: only ranks of the same user send exports, and `Queue::start_on_imports` keeps a local one
            // from being freed under a job.
            let import = unsafe { self.device.import(export, self.executor.ordinal()) }?;
            let whole = import.span(export.start, export.len as usize)?;
            if import.is_local() && !self.executor.can_access(whole) {
                let cause = "another rank of this process has its buffer on another GPU";
                return Err(Error::new(Status::Unsupported, cause));
            }
            Ok(import)
        };
        self.exports.iter().map(open).collect()
    }
}

/// The thread, which ends when this is dropped. That may close handles, and so is [deferred].
pub(super) struct Importer {
    requests: Sender<(Handles, Deadline)>,
    answers: Receiver<Result<Vec<Import>>>,
    /// The deadline of the request that has not been answered.
    deadline: Option<Deadline>,
}

impl Importer {
    pub(super) fn spawn() -> Result<Self> {
        let ((requests, inbox), (outbox, answers)) = (mpsc::channel(), mpsc::channel());
        let open = |(handles, deadline): (Handles, Deadline)| {
            handles
                .open()
                .and_then(|imports| (!deadline.has_passed()).then_some(imports).ok_or_else(blocked))
        };
        spawn_without_signals("rucx-ucc-import", move || {
            inbox.into_iter().for_each(|request| drop(outbox.send(open(request))));
        })?;
        Ok(Self { requests, answers, deadline: None })
    }

    /// Fails while the thread is still blocked in an earlier request.
    pub(super) fn start(&mut self, handles: Handles) -> Result<()> {
        if self.deadline.is_some() {
            deferred::free(self.answers.try_recv().map_err(|_| blocked())?);
        }
        let deadline = Deadline::from(PATIENCE * handles.exports.len() as u32).start();
        self.deadline = Some(deadline);
        self.requests.send((handles, deadline)).map_err(|_| blocked())
    }

    pub(super) fn poll(&mut self) -> Option<Result<Vec<Import>>> {
        let is_late = self.deadline.is_none_or(Deadline::has_passed);
        let Ok(answer) = self.answers.try_recv() else { return is_late.then(|| Err(blocked())) };
        self.deadline = None;
        Some(answer)
    }
}

fn blocked() -> Error {
    Error::new(Status::Busy, "the driver is blocked, and has not opened an IPC handle in time")
}
