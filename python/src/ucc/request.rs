//! An operation that is running, with the tensors that it uses.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use rucx_ucc::{Deadline, Received, Request, Result, ranks_to_blame};

use super::tensor::Tensor;
use crate::error::raise;
use crate::fork::ProcessLocal;
use crate::lock;
use crate::wait::{Timeout, block};

/// The input and the output of an operation, as far as it has them.
pub(super) type Tensors = [Option<Tensor>; 2];

/// What an operation gives: for a receive, the rank that sent the message.
pub(super) trait Outcome: Copy + Send + Sync + 'static {
    fn source(self) -> Option<usize>;
}

impl Outcome for () {
    fn source(self) -> Option<usize> {
        None
    }
}

impl Outcome for Received {
    fn source(self) -> Option<usize> {
        Some(self.rank)
    }
}

/// ucc's [`Request`], whatever its buffers and its outcome.
pub(super) trait AnyRequest: Send + Sync {
    fn test(&self) -> bool;
    fn test_until(&self, deadline: Deadline) -> bool;
    fn cancel(&self) -> bool;
    /// Fails the communicator unless the operation has ended.
    fn finish_now(&self) -> Result<Option<usize>>;
    fn on_completion(&self, callback: Box<dyn FnOnce() + Send>);
}

impl<B: Send + Sync + 'static, T: Outcome> AnyRequest for Request<B, T> {
    fn test(&self) -> bool {
        Request::test(self)
    }

    fn test_until(&self, deadline: Deadline) -> bool {
        Request::test_until(self, deadline)
    }

    fn cancel(&self) -> bool {
        Request::cancel(self)
    }

    fn finish_now(&self) -> Result<Option<usize>> {
        self.finish(Duration::ZERO).map(T::source)
    }

    fn on_completion(&self, callback: Box<dyn FnOnce() + Send>) {
        Request::on_completion(self, move |_| callback());
    }
}

/// An operation of a communicator. It goes on, and keeps its tensors, if this is dropped.
#[pyclass(frozen, module = "rucx._native")]
pub(super) struct GroupRequest(ProcessLocal<Running>);

struct Running {
    request: Box<dyn AnyRequest>,
    tensors: Mutex<Tensors>,
}

impl GroupRequest {
    pub(super) fn new(request: impl AnyRequest + 'static, tensors: Tensors) -> Self {
        Self(ProcessLocal::new(Running { request: Box::new(request), tensors: tensors.into() }))
    }

    pub(super) fn request(&self) -> PyResult<&dyn AnyRequest> {
        Ok(&*self.0.get()?.request)
    }
}

#[pymethods]
impl GroupRequest {
    /// Whether it has ended.
    fn test(&self) -> PyResult<bool> {
        Ok(self.request()?.test())
    }

    /// Waits for it to end, and says whether it has. It goes on if not.
    fn wait(&self, py: Python<'_>, timeout: Timeout) -> PyResult<bool> {
        let request = self.request()?;
        Ok(request.test()
            || block(py, timeout.0, |slice| request.test_until(slice).then_some(()))?.is_some())
    }

    /// Cancels a receive that has matched no message, and says whether it has.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let request = self.request()?;
        Ok(py.detach(|| request.cancel()))
    }

    /// Raises its error, or gives the sender's rank if it is a receive.
    ///
    /// If it has not ended, it times out now, which fails the communicator.
    fn finish(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let Running { request, tensors } = self.0.get()?;
        let outcome =
            if request.test() { request.finish_now() } else { py.detach(|| request.finish_now()) };
        let freed = std::mem::take(&mut *lock(tensors));
        drop(freed);
        outcome.map_err(|error| raise_with_ranks(py, error))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.request.test() {
            let tensors = self.tensors.get_mut().unwrap_or_else(PoisonError::into_inner);
            let tensors = std::mem::take(tensors);
            self.request.on_completion(Box::new(move || drop(tensors)));
        }
    }
}

/// The exception for `error`. Its attribute `ranks` has those that are to blame.
#[cold]
pub(super) fn raise_with_ranks(py: Python<'_>, error: rucx_ucc::Error) -> PyErr {
    let ranks = ranks_to_blame(&error).to_vec();
    let exception = raise(error);
    exception.value(py).setattr("ranks", ranks).err().unwrap_or(exception)
}
