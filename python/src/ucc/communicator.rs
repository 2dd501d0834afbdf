//! Issuing collectives, sends and receives on tensors.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyString;
use rucx_ucc::{Context, DataType, Error, Operation, Status};

use super::request::{GroupRequest, Tensors, raise_with_ranks};
use super::tensor::{self, Tensor};
use crate::error::{invalid, raise};
use crate::fork::ProcessLocal;
use crate::lock;

/// How long a blocking call drives its operation before it returns a request to wait for.
const FIRST_WAIT: Duration = Duration::from_millis(50);

/// One rank of a process group.
#[pyclass(frozen, module = "rucx._native")]
pub(super) struct Communicator(ProcessLocal<Mutex<Option<Arc<rucx_ucc::Communicator>>>>);

impl Communicator {
    pub(super) fn new(communicator: rucx_ucc::Communicator) -> Self {
        Self(ProcessLocal::new(Mutex::new(Some(Arc::new(communicator)))))
    }

    /// Its context, unless it has been closed or belongs to a parent process.
    pub(super) fn context(&self) -> Option<Context> {
        Some(self.get().ok()?.context().clone())
    }

    fn get(&self) -> PyResult<Arc<rucx_ucc::Communicator>> {
        let communicator = lock(self.0.get()?).clone();
        communicator.ok_or_else(|| {
            raise(Error::new(Status::Canceled, "the process group has been destroyed"))
        })
    }
}

#[pymethods]
impl Communicator {
    /// Issues the collective `name`. A tensor that this rank does not use may be empty.
    ///
    /// `reduction` has torch's names of the type and the operation. Without it, elements are bytes.
    /// `counts` has the elements for each rank of an uneven collective: for an all-to-all, those sent
    /// and then those received. If `blocks` and the collective succeeds soon, the result is `None`.
    #[expect(clippy::too_many_arguments, reason = "positional arguments are the quickest to pass")]
    fn collective(
        &self,
        py: Python<'_>,
        name: &str,
        input: Tensor,
        output: Option<Tensor>,
        reduction: Option<(Bound<'_, PyString>, Bound<'_, PyString>)>,
        root: usize,
        counts: Option<Vec<usize>>,
        blocks: bool,
        stream: Option<usize>,
    ) -> PyResult<Option<GroupRequest>> {
        let (data_type, op) = match &reduction {
            Some((dtype, op)) => {
                (tensor::data_type(dtype.to_str()?)?, tensor::reduce_op(op.to_str()?)?)
            }
            None => (DataType::U8, rucx_ucc::ReduceOp::Sum),
        };
        let world = self.get()?;
        // SAFETY: `issue` keeps the tensors until the operation has ended.
        let (from, to) = unsafe {
            (input.view(data_type), output.as_ref().unwrap_or(&input).view_mut(data_type))
        };
        let operation = match (name, counts.as_deref()) {
            ("all_reduce", None) => world.all_reduce(from, to, op),
            ("broadcast", None) => world.broadcast(from, to, root),
            ("reduce", None) => world.reduce(from, to, op, root),
            ("gather", None) => world.gather(from, to, root),
            ("scatter", None) => world.scatter(from, to, root),
            ("all_gather", None) => world.all_gather(from, to),
            ("all_gather", Some(counts)) => world.all_gather_v(from, to, counts),
            ("reduce_scatter", None) => world.reduce_scatter(from, to, op),
            ("reduce_scatter", Some(counts)) => world.reduce_scatter_v(from, to, counts, op),
            ("all_to_all", Some(counts)) => {
                let (sent, received) = counts.split_at(counts.len() / 2);
                world.all_to_all_v(from, &ranges(sent), to, &ranges(received))
            }
            ("all_to_all", None) => world.all_to_all(from, to),
            _ => return Err(invalid(format!("there is no such collective as {name}"))),
        };
        let operation = match stream.map(std::ptr::with_exposed_provenance_mut) {
            // SAFETY: it is the handle of one of torch's streams, which are never destroyed.
            Some(stream) => unsafe { operation.on_stream(stream) },
            None => operation,
        };
        issue(py, &world, operation, [Some(input), output], blocks)
    }

    /// Issues a barrier, as `collective` does.
    fn barrier(&self, py: Python<'_>, blocks: bool) -> PyResult<Option<GroupRequest>> {
        let world = self.get()?;
        issue(py, &world, world.barrier(), [None, None], blocks)
    }

    /// Starts to send the tensor's bytes.
    fn send(&self, py: Python<'_>, tensor: Tensor, to: usize, tag: u64) -> PyResult<GroupRequest> {
        let world = self.get()?;
        // SAFETY: the request keeps the tensor until the operation has ended.
        let operation = world.send_tagged(unsafe { tensor.view(DataType::U8) }, to, tag);
        Ok(GroupRequest::new(py.detach(|| operation.start()), [Some(tensor), None]))
    }

    /// Starts to receive into the tensor, from any rank if `source` is `None`.
    fn recv(
        &self,
        py: Python<'_>,
        tensor: Tensor,
        source: Option<usize>,
        tag: u64,
    ) -> PyResult<GroupRequest> {
        let world = self.get()?;
        // SAFETY: the request keeps the tensor until the operation has ended.
        let operation = world.recv_tagged(unsafe { tensor.view_mut(DataType::U8) }, source, tag);
        Ok(GroupRequest::new(py.detach(|| operation.start()), [None, Some(tensor)]))
    }

    /// Fails the communicator on every rank. Its tensors are free on return.
    fn abort(&self, py: Python<'_>) {
        if let Ok(world) = self.get() {
            py.detach(move || world.abort());
        }
    }

    /// Leaves the group, after aborting what is still running. A forked child leaves nothing.
    fn close(&self, py: Python<'_>) {
        if let Ok(world) = self.0.get() {
            let world = lock(world).take();
            py.detach(move || drop(world));
        }
    }
}

fn issue<B: Send + Sync + 'static>(
    py: Python<'_>,
    world: &rucx_ucc::Communicator,
    operation: Operation<'_, B>,
    tensors: Tensors,
    blocks: bool,
) -> PyResult<Option<GroupRequest>> {
    let request =
        py.detach(|| if blocks { operation.start_and_test(FIRST_WAIT) } else { operation.start() });
    match request.result() {
        Some(Ok(())) if blocks => Ok(None),
        // A wrong argument is raised by the call. Any other failure is raised by the wait.
        Some(Err(error)) if error.status() == Status::InvalidParam => {
            Err(raise_with_ranks(py, error))
        }
        result => {
            let request = GroupRequest::new(request, tensors);
            // Python would raise a pending Ctrl-C on return, before the caller has the request.
            if blocks && result.is_none() {
                py.check_signals().inspect_err(|_| py.detach(|| world.abort()))?;
            }
            Ok(Some(request))
        }
    }
}

/// Blocks of these lengths, back to back.
fn ranges(counts: &[usize]) -> Vec<Range<usize>> {
    let next = |end: &mut usize, &count: &usize| {
        let start = std::mem::replace(end, end.saturating_add(count));
        Some(start..*end)
    };
    counts.iter().scan(0, next).collect()
}
