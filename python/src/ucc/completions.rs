//! Hands the ends of operations to Python's threads, since rucx's own never take the GIL.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use pyo3::prelude::*;

use super::request::GroupRequest;
use crate::fork::ProcessLocal;
use crate::lock;
use crate::wait::Seconds;

/// A queue of objects, each of which comes out once its request has ended or its time is up.
#[pyclass(frozen, module = "rucx._native")]
pub(super) struct CompletionQueue(ProcessLocal<Arc<Shared>>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    last_id: u64,
    waiting: HashMap<u64, (Py<PyAny>, Option<Instant>)>,
    deadlines: BTreeSet<(Instant, u64)>,
    ready: VecDeque<Py<PyAny>>,
    is_closed: bool,
}

impl State {
    fn make_ready(&mut self, id: u64) {
        if let Some((object, deadline)) = self.waiting.remove(&id) {
            if let Some(deadline) = deadline {
                self.deadlines.remove(&(deadline, id));
            }
            self.ready.push_back(object);
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn complete(&self, id: u64) {
        self.lock().make_ready(id);
        self.changed.notify_one();
    }

    fn take(&self) -> Option<Py<PyAny>> {
        let mut state = self.lock();
        loop {
            if let Some(object) = state.ready.pop_front() {
                // This thread may have been the one that was watching the deadlines.
                if !state.deadlines.is_empty() {
                    self.changed.notify_one();
                }
                return Some(object);
            }
            if state.is_closed {
                return None;
            }
            let now = Instant::now();
            match state.deadlines.first().copied() {
                Some((deadline, id)) if deadline <= now => state.make_ready(id),
                Some((deadline, _)) => {
                    let woken = self.changed.wait_timeout(state, deadline - now);
                    state = woken.unwrap_or_else(PoisonError::into_inner).0;
                }
                None => state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }
}

#[pymethods]
impl CompletionQueue {
    #[new]
    fn new() -> Self {
        Self(ProcessLocal::new(Arc::default()))
    }

    /// Adds an object. Without a request it is ready at once.
    fn add(
        &self,
        py: Python<'_>,
        object: Py<PyAny>,
        request: Option<&GroupRequest>,
        timeout: Option<Seconds>,
    ) -> PyResult<()> {
        let (shared, request) = (self.0.get()?.clone(), request.map(GroupRequest::request));
        let request = request.transpose()?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout.0));
        let mut state = shared.lock();
        state.last_id += 1;
        let id = state.last_id;
        state.waiting.insert(id, (object, deadline));
        state.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        let is_earliest = state.deadlines.first().is_some_and(|first| first.1 == id);
        drop(state);
        if is_earliest {
            shared.changed.notify_one();
        }
        match request {
            Some(request) => {
                py.detach(|| request.on_completion(Box::new(move || shared.complete(id))));
            }
            None => shared.complete(id),
        }
        Ok(())
    }

    /// Waits for the next object. `None` means that the queue is closed and has none ready.
    fn take(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let shared = self.0.get()?;
        Ok(py.detach(|| shared.take()))
    }

    /// Ends every wait in `take`.
    fn close(&self) -> PyResult<()> {
        let shared = self.0.get()?;
        shared.lock().is_closed = true;
        shared.changed.notify_all();
        Ok(())
    }
}
