//! Forming a communicator on a thread, so that the caller can serve torch's store and take Ctrl-C.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

use pyo3::prelude::*;
use rucx_ucc::{Builder, Context, Error, Result, Status, UniqueId};
use rucx_ucs::spawn_without_signals;

use super::communicator::Communicator;
use super::request::raise_with_ranks;
use crate::error::OrRaise;
use crate::fork::ProcessLocal;
use crate::lock;
use crate::wait::{Timeout, block};

/// One rank's attempt to join a job. If this is dropped, the attempt ends at its timeout.
#[pyclass(frozen, module = "rucx._native")]
pub(super) struct Join {
    id: UniqueId,
    outcome: ProcessLocal<Mutex<Receiver<Result<rucx_ucc::Communicator>>>>,
}

#[pymethods]
impl Join {
    /// Without an `id`, it starts the job. It shares the connections of one of `siblings`.
    #[new]
    fn new(
        id: Option<&[u8]>,
        rank: usize,
        size: usize,
        timeout: Timeout,
        siblings: Vec<Bound<'_, Communicator>>,
    ) -> PyResult<Self> {
        let shared = siblings.iter().find_map(|sibling| sibling.get().context());
        let context = shared.map_or_else(Context::from_env, Ok).or_raise()?;
        let id = id
            .map_or_else(|| UniqueId::create(context.config()), UniqueId::from_bytes)
            .or_raise()?;
        let ((sender, receiver), job) = (channel(), id.clone());
        let join =
            move || drop(sender.send(Builder::new(&context).join(&job, rank, size, timeout.0)));
        spawn_without_signals("rucx-join", join).or_raise()?;
        Ok(Self { id, outcome: ProcessLocal::new(Mutex::new(receiver)) })
    }

    /// What the other ranks join with.
    #[getter]
    fn id(&self) -> Vec<u8> {
        self.id.to_bytes().into()
    }

    /// The communicator, or `None` if the ranks have not met within `timeout`.
    fn wait(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Option<Communicator>> {
        let receiver = self.outcome.get()?;
        let outcome = block(py, timeout.0, |slice| {
            let receiver = lock(receiver);
            match receiver.recv_timeout(slice.remaining().unwrap_or_default()) {
                Ok(outcome) => Some(outcome),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => {
                    Some(Err(Error::new(Status::Canceled, "the attempt to join has ended")))
                }
            }
        })?;
        let joined = outcome.transpose().map_err(|error| raise_with_ranks(py, error))?;
        Ok(joined.map(Communicator::new))
    }
}
