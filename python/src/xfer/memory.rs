//! The classes `Memory` and `RemoteMemory`.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use rucx_xfer::device::Event;
use rucx_xfer::{Access, Error, MemoryKind, MemoryOptions, Status};

use crate::buffer::{WriteBuffer, view};
use crate::error::{OrRaise, invalid, raise};
use crate::fork::ProcessLocal;
use crate::lock;

/// Registered memory with the Python buffer behind it. Each of its transfers keeps it.
pub(super) struct Registered(Mutex<Option<Open>>);

struct Open {
    // Dropped first, which shuts the peers out before the buffer is released.
    memory: Arc<rucx_xfer::Memory>,
    /// `None` for an allocation.
    buffer: Option<WriteBuffer>,
}

impl Registered {
    /// The caller must keep `self` until it has dropped this, and its transfers are over.
    pub(super) fn memory(&self) -> PyResult<Arc<rucx_xfer::Memory>> {
        let memory = lock(&self.0).as_ref().map(|open| open.memory.clone());
        memory.ok_or_else(|| invalid("the memory has been closed"))
    }
}

/// Memory that is registered with an engine, until it is closed or dropped.
///
/// Leaving a `with` block closes it.
#[pyclass(frozen, weakref, module = "rucx")]
pub(super) struct Memory {
    pub(super) registered: ProcessLocal<Arc<Registered>>,
    /// What was registered, if it is on a GPU.
    device_array: Option<Py<PyAny>>,
    /// The name by which peers find it, or None.
    #[pyo3(get)]
    name: Option<String>,
    /// Its length in bytes.
    #[pyo3(get)]
    nbytes: usize,
}

pub(super) fn options(name: Option<&str>, access: Access, replace: bool) -> MemoryOptions {
    let options = name.map_or_else(MemoryOptions::default, MemoryOptions::named).access(access);
    if replace { options.replace() } else { options }
}

impl Memory {
    pub(super) fn register(
        engine: &rucx_xfer::Engine,
        object: &Bound<'_, PyAny>,
        name: Option<String>,
        options: MemoryOptions,
    ) -> PyResult<Self> {
        let buffer: WriteBuffer = object.extract()?;
        let memory = object.py().detach(|| {
            // SAFETY: the memory is writable. `Registered` keeps the buffer until the memory has been
            // deregistered, or has been dropped and has no transfers left.
            unsafe { engine.register_raw(buffer.as_ptr(), buffer.len(), buffer.kind(), options) }
        });
        let can_ask = buffer.kind() != MemoryKind::Host && !object.is_instance_of::<PyCapsule>();
        let device_array = can_ask.then(|| object.clone().unbind());
        Ok(Self { device_array, ..Self::new(memory.or_raise()?, Some(buffer), name) })
    }

    pub(super) fn new(
        memory: rucx_xfer::Memory,
        buffer: Option<WriteBuffer>,
        name: Option<String>,
    ) -> Self {
        let (nbytes, memory) = (memory.len(), Arc::new(memory));
        let registered = Arc::new(Registered(Mutex::new(Some(Open { memory, buffer }))));
        Self { registered: ProcessLocal::new(registered), device_array: None, name, nbytes }
    }

    /// For a GPU's memory, the end of the work that its library has queued by now.
    pub(super) fn queued_work(&self, py: Python<'_>) -> PyResult<Option<Arc<dyn Event>>> {
        let Some(array) = &self.device_array else { return Ok(None) };
        array.extract::<WriteBuffer>(py)?.queued_work()
    }
}

#[pymethods]
impl Memory {
    /// The bytes of allocated memory, for `numpy.frombuffer` or `torch.frombuffer`. The view stays
    /// valid after the memory is closed.
    fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let slice = self.registered.get()?.memory()?.shared_slice();
        let cause = "only allocated memory has a view; use the buffer that was registered";
        view(py, slice.ok_or_else(|| invalid(cause))?)
    }

    /// Deregisters it. Once this returns, no peer touches a buffer that was registered.
    ///
    /// While one of this engine's own transfers uses that buffer, it raises `ResourceError`.
    fn close(&self) -> PyResult<()> {
        // In a forked child the memory is the parent's.
        let Ok(registered) = self.registered.get() else { return Ok(()) };
        let mut open = lock(&registered.0);
        let Some(Open { memory, buffer: Some(buffer) }) = open.take() else { return Ok(()) };
        let (error, memory) = match Arc::try_unwrap(memory).map(rucx_xfer::Memory::deregister) {
            Ok(Ok(_)) => {
                // Releasing the buffer may run Python code.
                drop(open);
                return Ok(());
            }
            Ok(Err(failed)) => {
                let (error, memory) = failed.into_parts();
                (error, Arc::new(memory))
            }
            Err(memory) => {
                (Error::new(Status::Busy, "a transfer is starting on the memory"), memory)
            }
        };
        *open = Some(Open { memory, buffer: Some(buffer) });
        Err(raise(error))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close()
    }

    fn __repr__(&self) -> String {
        format!("<rucx.Memory {}>", describe(self.name.as_deref(), self.nbytes as u64))
    }
}

fn describe(name: Option<&str>, len: u64) -> String {
    name.map_or_else(|| format!("of {len} bytes"), |name| format!("{name:?} of {len} bytes"))
}

/// A peer's registered memory. It is valid for one connection, so a restarted peer never gets what
/// was meant for its predecessor.
#[pyclass(frozen, module = "rucx")]
#[derive(Clone)]
pub(super) struct RemoteMemory {
    pub(super) memory: rucx_xfer::RemoteMemory,
    /// The name of the engine that has it.
    #[pyo3(get)]
    pub(super) peer: String,
}

#[pymethods]
impl RemoteMemory {
    /// The name that it was registered under, or None.
    #[getter]
    fn name(&self) -> Option<&str> {
        self.memory.name()
    }

    /// Its length in bytes.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.memory.len()
    }

    /// Where it starts in the peer's process.
    #[getter]
    fn address(&self) -> u64 {
        self.memory.address()
    }

    /// False once this engine has heard that the peer closed or replaced it.
    #[getter]
    fn is_current(&self) -> bool {
        self.memory.is_current()
    }

    fn __repr__(&self) -> String {
        format!("<rucx.RemoteMemory {} at {}>", describe(self.name(), self.nbytes()), self.peer)
    }
}
