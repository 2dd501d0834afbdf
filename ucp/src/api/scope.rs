//! Non-blocking operations on borrowed buffers.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;

use rucx_ucs::mode::{Local, Mode};
use rucx_ucs::{Deadline, Error, Result, Status};
use smallvec::SmallVec;

use super::buffer::Operand;
use super::request::{Request, finish, give_up};
use super::worker::Worker;
use crate::raw::RequestId;

/// A stretch of code in which operations may borrow their buffers. See [`Worker::scope`].
pub struct Scope<'scope, 'env: 'scope, M: Mode = Local> {
    pending: &'scope Pending<'env, M>,
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// The requests that were started in a scope. Those that are left when it drops are given up.
struct Pending<'env, M: Mode> {
    worker: &'env Worker<M>,
    requests: RefCell<SmallVec<[RequestId; 16]>>,
    /// Of the requests that had ended when they were dropped.
    first_error: RefCell<Option<Error>>,
    /// Of those that had not. As a field, it is dropped after the requests have been given up.
    buffers: RefCell<Vec<Box<dyn Anything + 'env>>>,
}

trait Anything {}
impl<T> Anything for T {}

impl<M: Mode> Drop for Pending<'_, M> {
    fn drop(&mut self) {
        for id in self.requests.take() {
            give_up(self.worker, id, Status::Canceled.into());
        }
    }
}

impl<M: Mode> Worker<M> {
    /// Runs `body`, in which operations can be [started](crate::Operation::start_in) on borrowed
    /// buffers, and then waits for those that it did not wait for itself.
    ///
    /// The result is the first error among them. At the deadline, on an error, and if `body` panics,
    /// the rest are given up. A receive that is given up leaves its message first in line; one that had
    /// completed has its message in its buffer, which its [`Scoped`] request tells.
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
        let mut deadline = deadline.into();
        let pending = Pending {
            worker: self,
            requests: RefCell::default(),
            first_error: RefCell::default(),
            buffers: RefCell::default(),
        };
        let value = body(&Scope { pending: &pending, invariant: PhantomData })?;
        pending.first_error.take().map_or(Ok(()), Err)?;
        for &id in pending.requests.borrow().iter() {
            if self.lock().core.has_request(id) {
                deadline = deadline.start();
                finish(self, id, deadline).into_result()?;
            }
        }
        pending.requests.borrow_mut().clear();
        Ok(value)
    }
}

impl<'scope, 'env, M: Mode> Scope<'scope, 'env, M> {
    pub(super) fn worker(&self) -> &Worker<M> {
        self.pending.worker
    }

    pub(super) fn adopt<T, B: Operand>(
        &self,
        request: Request<T, B, M>,
    ) -> Scoped<'scope, 'env, T, B, M> {
        if let Some((_, id)) = request.in_core() {
            let mut requests = self.pending.requests.borrow_mut();
            if requests.len() == requests.capacity() {
                let state = self.worker().lock();
                requests.retain(|id| state.core.has_request(*id));
                let kept = requests.len();
                requests.reserve(kept);
            }
            requests.push(id);
        }
        Scoped { request, pending: self.pending }
    }
}

impl<M: Mode> fmt::Debug for Scope<'_, '_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

/// A [`Request`] within a [`Scope`]. If it is dropped, the scope waits for it and reports its error.
pub struct Scoped<'scope, 'env, T, B: Operand + 'env = (), M: Mode = Local> {
    request: Request<T, B, M>,
    pending: &'scope Pending<'env, M>,
}

impl<T, B: Operand, M: Mode> Scoped<'_, '_, T, B, M> {
    /// As [`Request::is_done`].
    pub fn is_done(&self) -> bool {
        self.request.is_done()
    }

    /// As [`Request::test`].
    pub fn test(&mut self) -> bool {
        self.request.test()
    }

    /// As [`Request::test_until`].
    pub fn test_until(&mut self, deadline: impl Into<Deadline>) -> bool {
        self.request.test_until(deadline)
    }

    /// As [`Request::wait`].
    #[inline]
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> B::With<T> {
        self.request.wait_in_place(deadline.into())
    }

    /// As [`Request::cancel`].
    pub fn cancel(&self) {
        self.request.cancel();
    }
}

impl<T, B: Operand, M: Mode> Drop for Scoped<'_, '_, T, B, M> {
    #[inline]
    fn drop(&mut self) {
        let (error, buffer) = self.request.surrender();
        if let Some(error) = error {
            self.pending.first_error.borrow_mut().get_or_insert(*error);
        }
        if let Some(buffer) = buffer.filter(|_| std::mem::needs_drop::<B>()) {
            self.pending.buffers.borrow_mut().push(Box::new(buffer));
        }
    }
}

impl<T, B: Operand, M: Mode> fmt::Debug for Scoped<'_, '_, T, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.request.fmt(f)
    }
}
