//! Non-blocking operations on borrowed buffers.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use rucx_ucs::mode::{Local, Mode};
use rucx_ucs::{Deadline, Error, Result, Status};
use rucx_uct::Operand;
use rustc_hash::FxHashMap;

use super::request::{DroppedRequest, Request, finish, give_up, put_back};
use super::worker::Worker;
use crate::raw::{Data, Outcome, RequestId};

/// A block of code in which operations may borrow their buffers. See [`Worker::scope`].
pub struct Scope<'scope, 'env: 'scope, M: Mode = Local> {
    pending: &'scope ScopeRequests<'env, M>,
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// A list with room for this many is kept for the worker's next scope, which then allocates nothing.
const USUAL_REQUESTS: usize = 64;

/// The requests that were started in a scope. Those that are left when it drops are given up.
struct ScopeRequests<'env, M: Mode> {
    worker: &'env Worker<M>,
    requests: RefCell<Vec<RequestId>>,
    /// How many of those have not given their results.
    unclaimed: Cell<usize>,
    /// The first error among the requests that had ended when they were dropped.
    first_error: RefCell<Option<Error>>,
    /// The buffers of the dropped requests that were still in flight. They are freed after those
    /// have been given up.
    buffers: RefCell<Vec<Box<dyn ErasedBuffer + 'env>>>,
    /// The receives that were dropped. If the scope fails, their messages go back to the unexpected queue.
    receives: RefCell<Vec<DroppedReceive<'env>>>,
    /// What the scope's own waits have received.
    received: RefCell<Vec<(RequestId, Outcome)>>,
}

struct DroppedReceive<'env> {
    /// `NONE` if it was over at once, with `outcome`.
    id: RequestId,
    outcome: Outcome,
    /// Describes the buffer, which the closure owns.
    lend: Box<dyn FnMut() -> Data + 'env>,
}

trait ErasedBuffer {}
impl<T> ErasedBuffer for T {}

impl<M: Mode> Drop for ScopeRequests<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.unclaimed.get() > 0 || !self.receives.get_mut().is_empty() {
            self.give_up_all();
        } else if self.requests.get_mut().capacity() == USUAL_REQUESTS {
            self.requests.get_mut().clear();
            self.worker.lock().spare_scope_list = self.requests.take();
        }
    }
}

impl<M: Mode> ScopeRequests<'_, M> {
    /// Waits for the requests that have not given their results, up to the first error.
    #[inline(never)]
    fn finish_all(&self, mut deadline: Deadline) -> Result<()> {
        for &id in self.requests.borrow().iter() {
            if self.worker.lock().core.has_request(id) {
                deadline = deadline.start();
                let mut keep = |outcome: Outcome| {
                    if outcome.receipt.is_some() {
                        self.received.borrow_mut().push((id, outcome));
                    }
                };
                let mut outcome = finish(self.worker, id, deadline, &mut keep);
                outcome.error.take().map_or(Ok(()), Err)?;
                keep(outcome);
            }
        }
        self.unclaimed.set(0);
        Ok(())
    }

    #[cold]
    fn give_up_all(&mut self) {
        let mut outcomes = FxHashMap::from_iter(self.received.take());
        for id in self.requests.take() {
            let outcome = give_up(self.worker, id, Status::Canceled.into());
            outcomes.entry(id).or_insert(outcome);
        }
        for DroppedReceive { id, outcome, lend } in self.receives.get_mut() {
            let outcome = outcomes.get(id).unwrap_or(outcome);
            // SAFETY: `lend` owns the receive's buffer.
            unsafe { put_back(self.worker, outcome, lend) };
        }
    }
}

impl<M: Mode> Worker<M> {
    /// Runs `body`, in which operations can be [started](crate::Operation::start_in) on borrowed
    /// buffers, and then waits for those that it did not wait for itself.
    ///
    /// The result is the first error among them. At the deadline, on an error, and if `body` panics,
    /// the rest are given up. Every receive whose result `body` has not taken then leaves its message
    /// first in line, even if it had completed.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let worker = rucx_ucp::Context::from_env()?.worker()?;
    /// # let endpoint = worker.connect(&worker.address())?;
    /// let (outgoing, mut incoming) = ([1.5_f32; 4], [0.0_f32; 4]);
    /// worker.scope(Duration::from_secs(30), |scope| {
    ///     worker.recv(7, &mut incoming).start_in(scope);
    ///     endpoint.send(7, &outgoing).start_in(scope);
    ///     Ok(())
    /// })?;
    /// assert_eq!(incoming, outgoing);
    /// # Ok::<(), rucx_ucp::Error>(())
    /// ```
    ///
    /// A buffer must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let worker = rucx_ucp::Context::from_env().unwrap().worker().unwrap();
    /// worker.scope(rucx_ucp::Deadline::NEVER, |scope| {
    ///     let mut buffer = [0_u8; 8];
    ///     worker.recv(7, &mut buffer).start_in(scope);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// And it stays lent until the scope ends:
    ///
    /// ```compile_fail,E0506
    /// # let worker = rucx_ucp::Context::from_env().unwrap().worker().unwrap();
    /// let mut buffer = [0_u8; 8];
    /// worker.scope(rucx_ucp::Deadline::NEVER, |scope| {
    ///     drop(worker.recv(7, &mut buffer).start_in(scope));
    ///     buffer[0] = 1;
    ///     Ok(())
    /// });
    /// ```
    pub fn scope<'env, T>(
        &'env self,
        deadline: impl Into<Deadline>,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env, M>) -> Result<T>,
    ) -> Result<T> {
        let deadline = deadline.into();
        let mut pending = ScopeRequests {
            worker: self,
            requests: RefCell::default(),
            unclaimed: Cell::new(0),
            first_error: RefCell::default(),
            buffers: RefCell::default(),
            receives: RefCell::default(),
            received: RefCell::default(),
        };
        let value = body(&Scope { pending: &pending, invariant: PhantomData })?;
        pending.first_error.take().map_or(Ok(()), Err)?;
        if pending.unclaimed.get() > 0 {
            pending.finish_all(deadline)?;
        }
        pending.receives.get_mut().clear();
        Ok(value)
    }
}

impl<'scope, 'env, M: Mode> Scope<'scope, 'env, M> {
    #[inline(always)]
    pub(super) fn worker(&self) -> &Worker<M> {
        self.pending.worker
    }

    #[inline(always)]
    pub(super) fn adopt<T, B: Operand>(
        &self,
        request: Request<T, B, M>,
    ) -> Scoped<'scope, 'env, T, B, M> {
        // Unwinding has nothing to drop, so the request can stay in registers.
        let request = ManuallyDrop::new(request);
        if let Some((_, id)) = request.in_core() {
            self.pending.add(id);
        }
        Scoped { request, pending: self.pending }
    }
}

impl<'env, M: Mode> ScopeRequests<'env, M> {
    #[inline(always)]
    fn add(&self, id: RequestId) {
        self.unclaimed.update(|count| count + 1);
        let mut requests = self.requests.borrow_mut();
        if requests.len() == requests.capacity() {
            self.make_room(&mut requests);
        }
        requests.push(id);
    }

    /// Forgets the requests that have given their results, and leaves as much room as the rest take.
    #[inline(never)]
    fn make_room(&self, requests: &mut Vec<RequestId>) {
        let mut state = self.worker.lock();
        if requests.capacity() == 0 {
            *requests = std::mem::take(&mut state.spare_scope_list);
        }
        requests.retain(|id| state.core.has_request(*id));
        requests.reserve(requests.len().max(USUAL_REQUESTS));
    }

    /// Takes over a request that was dropped before it gave its result.
    #[inline(never)]
    fn adopt_dropped<T, B: Operand + 'env>(&self, mut request: Request<T, B, M>) {
        let Some(dropped) = request.take_dropped() else { return };
        // `lock` panics if this runs inside a packer or a subscriber. The core then still has the
        // buffer, so it must leak.
        let dropped = ManuallyDrop::new(dropped);
        let is_in_core = dropped.id != RequestId::NONE;
        let is_receive = is_in_core && self.worker.lock().core.is_receive(dropped.id);
        let DroppedRequest { id, mut outcome, mut buffer, lend } =
            ManuallyDrop::into_inner(dropped);
        if outcome.error.is_some() && self.first_error.borrow().is_none() {
            *self.first_error.borrow_mut() = outcome.error.take();
        } else if outcome.receipt.is_some() || is_receive {
            let lend = Box::new(move || lend(&mut buffer));
            self.receives.borrow_mut().push(DroppedReceive { id, outcome, lend });
        } else if is_in_core && std::mem::needs_drop::<B>() {
            self.buffers.borrow_mut().push(Box::new(buffer));
        }
    }
}

impl<M: Mode> fmt::Debug for Scope<'_, '_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

/// A [`Request`] within a [`Scope`]. If it is dropped, the scope waits for it and reports its error.
pub struct Scoped<'scope, 'env, T, B: Operand + 'env = (), M: Mode = Local> {
    /// Dropping the `Scoped` hands what is left of it to the scope.
    request: ManuallyDrop<Request<T, B, M>>,
    pending: &'scope ScopeRequests<'env, M>,
}

impl<T, B: Operand, M: Mode> Scoped<'_, '_, T, B, M> {
    /// As [`Request::is_done`].
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.request.is_done()
    }

    /// As [`Request::test`].
    pub fn test(&self) -> bool {
        self.request.test()
    }

    /// As [`Request::test_until`].
    pub fn test_until(&self, deadline: impl Into<Deadline>) -> bool {
        self.request.test_until(deadline)
    }

    /// As [`Request::wait`].
    #[inline(always)]
    pub fn wait(self, deadline: impl Into<Deadline>) -> B::With<T> {
        let (deadline, mut this) = (deadline.into(), ManuallyDrop::new(self));
        let (was_listed, unclaimed) = (this.request.in_core().is_some(), &this.pending.unclaimed);
        let result = this.request.wait_in_place(deadline);
        unclaimed.update(|count| count - usize::from(was_listed));
        result
    }

    /// As [`Request::cancel`].
    pub fn cancel(&self) {
        self.request.cancel();
    }
}

impl<T, B: Operand, M: Mode> Drop for Scoped<'_, '_, T, B, M> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let request = unsafe { ManuallyDrop::take(&mut self.request) };
        if let Some(request) = request.unless_settled() {
            self.pending.adopt_dropped(request);
        }
    }
}

impl<T, B: Operand, M: Mode> fmt::Debug for Scoped<'_, '_, T, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.request.fmt(f)
    }
}
