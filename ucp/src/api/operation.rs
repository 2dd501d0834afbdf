//! An operation that has been described, and the four ways to run it.
#![allow(unsafe_code)]

use rucx_ucs::mode::{Mode, Storable};
use rucx_ucs::{Deadline, Error, Result, Status};

use super::buffer::{Operand, RecvBuffer, SendBuffer};
use super::request::Request;
use super::scope::{Scope, Scoped};
use super::worker::Worker;
use crate::raw::{Core, Data, Outcome, Posted, RequestId};

mod sealed {
    use super::*;

    /// How one kind of operation is posted.
    pub trait Post {
        /// # Safety
        ///
        /// `data` must stay valid until the request completes, and be writable if the operation writes.
        unsafe fn post(&self, core: &mut Core, data: Data) -> Result<Posted>;
    }
}
pub(super) use sealed::Post;

/// What an [`Operation`] does. The types that implement it are in [`kind`](crate::kind).
pub trait Kind: Post {
    /// The thread mode of the worker.
    type Mode: Mode;
    /// What the operation yields when it succeeds.
    type Output;

    /// The worker that runs the operation.
    fn worker(&self) -> &Worker<Self::Mode>;

    #[doc(hidden)]
    fn output(outcome: Outcome) -> Result<Self::Output>;
}

/// An operation of kind `K` on the buffer `B`, which has not started yet.
///
/// | To run it | The buffer is | It gives |
/// |---|---|---|
/// | [`wait`](Self::wait) | anything | the result |
/// | [`start`](Self::start) | owned | a [`Request`] |
/// | [`start_in`](Self::start_in) | borrowed for the scope | a [`Scoped`] request |
/// | `.await` | owned | the result and the buffer |
///
/// A request can be leaked, so it cannot borrow its buffer:
///
/// ```compile_fail,E0597
/// # let worker = rucx_ucp::Context::from_env().unwrap().worker().unwrap();
/// let mut buffer = [0_u8; 8];
/// std::mem::forget(worker.recv(7, &mut buffer).start());
/// ```
///
/// Nor can the buffer be used while the operation has it:
///
/// ```compile_fail,E0382
/// # let worker = rucx_ucp::Context::from_env().unwrap().worker().unwrap();
/// let buffer = vec![0_u8; 8];
/// let request = worker.recv(7, buffer).start();
/// println!("{}", buffer[0]);
/// ```
///
/// A shared worker may drop a buffer on any thread:
///
/// ```compile_fail,E0277
/// # let worker = rucx_ucp::Context::from_env().unwrap().shared_worker().unwrap();
/// # let endpoint = worker.connect(&worker.address()).unwrap();
/// let buffer: std::rc::Rc<[u8]> = vec![0; 8].into();
/// let request = endpoint.send(7, buffer).start();
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until `wait`, `start`, `start_in` or `.await`"]
pub struct Operation<K, B = ()> {
    pub(super) kind: K,
    buffer: B,
    lend: fn(&mut B) -> Data,
}

impl<K: Kind> Operation<K> {
    #[inline(always)]
    pub(super) fn bare(kind: K) -> Self {
        Self { kind, buffer: (), lend: |()| Data::empty() }
    }
}

impl<K: Kind, B: SendBuffer> Operation<K, B> {
    /// An operation that does not write to its buffer.
    #[inline(always)]
    pub(super) fn reading(kind: K, buffer: B) -> Self {
        Self { kind, buffer, lend: B::source }
    }
}

impl<K: Kind, B: RecvBuffer> Operation<K, B> {
    #[inline(always)]
    pub(super) fn writing(kind: K, buffer: B) -> Self {
        Self { kind, buffer, lend: B::destination }
    }
}

impl<K: Kind, B: Operand> Operation<K, B> {
    /// # Safety
    ///
    /// The buffer must be kept, and not used, until the request has completed.
    #[inline(always)]
    unsafe fn post(&mut self) -> Result<Posted> {
        let data = (self.lend)(&mut self.buffer);
        // SAFETY: the buffer's traits promise that `data` is valid while the caller keeps it.
        self.kind.worker().change(|state| unsafe { self.kind.post(&mut state.core, data) })
    }

    /// Runs the operation to its end, and drives the worker meanwhile.
    ///
    /// At the deadline the operation is given up, without help from the peer, and the error says
    /// whether it may have had an effect.
    #[inline(always)]
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> Result<K::Output> {
        // SAFETY: `finish` ends the request before it returns or unwinds, and so before `self` drops.
        match unsafe { self.post() }? {
            Posted::Done(outcome) => K::output(outcome),
            Posted::Pending(id) => K::output(finish(self.kind.worker(), id, deadline.into())),
        }
    }

    /// Starts the operation. The request has the buffer until it hands it back with the result.
    #[inline(always)]
    pub fn start(mut self) -> Request<K::Output, B, K::Mode>
    where
        B: Storable<K::Mode>,
    {
        // SAFETY: the request keeps the buffer, leaks it with itself, or leaves it to the worker.
        let posted = unsafe { self.post() };
        Request::owning(self.kind.worker(), posted, self.buffer, K::output)
    }

    /// Starts the operation on a borrowed buffer. It ends, at the latest, with `scope`.
    #[inline]
    pub fn start_in<'scope, 'env>(
        mut self,
        scope: &'scope Scope<'scope, 'env, K::Mode>,
    ) -> Scoped<'scope, 'env, K::Output, B, K::Mode>
    where
        B: 'env,
    {
        let posted = if scope.worker().is(self.kind.worker()) {
            // SAFETY: borrowed memory outlives the scope, which ends all its requests. A buffer
            // that owns its memory stays with its request, or with the scope, until then.
            unsafe { self.post() }
        } else {
            Err(Error::new(Status::InvalidParam, "the scope belongs to another worker"))
        };
        scope.adopt(Request::borrowing(self.kind.worker(), posted, self.buffer, K::output))
    }
}

impl<K: Kind, B: Operand + Storable<K::Mode>> IntoFuture for Operation<K, B> {
    type Output = B::With<K::Output>;
    type IntoFuture = Request<K::Output, B, K::Mode>;

    fn into_future(self) -> Self::IntoFuture {
        self.start()
    }
}

/// Waits for a request, and gives it up at the deadline or if a handler panics.
#[inline]
pub(super) fn finish<M: Mode>(worker: &Worker<M>, id: RequestId, deadline: Deadline) -> Outcome {
    struct Unfinished<'a, M: Mode>(&'a Worker<M>, RequestId);

    impl<M: Mode> Drop for Unfinished<'_, M> {
        fn drop(&mut self) {
            give_up(self.0, self.1, Status::Canceled.into());
        }
    }

    let unfinished = Unfinished(worker, id);
    let mut outcome = None;
    let waited = worker.wait_until(deadline, || {
        outcome = worker.lock().core.take(id);
        outcome.is_some()
    });
    std::mem::forget(unfinished);
    outcome.unwrap_or_else(|| give_up(worker, id, waited.err().unwrap_or(Status::TimedOut.into())))
}

#[cold]
pub(super) fn give_up<M: Mode>(worker: &Worker<M>, id: RequestId, reason: Error) -> Outcome {
    worker.change(|state| state.core.abandon(id, reason))
}

/// Defines a [`Kind`]: its fields, the path to its worker, how it is posted, and what it yields.
macro_rules! kind {
    (
        $(#[$doc:meta])*
        $name:ident<$life:lifetime> { $($field:ident: $type:ty),* } on $($worker:ident).+;
        post($this:ident, $core:ident, $data:pat) => $post:expr
        $(; output($outcome:ident) -> $output:ty => $make:expr)?
    ) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name<$life, M: Mode> { $($field: $type),* }

        impl<M: Mode> $crate::api::operation::Post for $name<'_, M> {
            #[inline(always)]
            #[allow(unused_unsafe)]
            unsafe fn post(
                &self,
                $core: &mut $crate::raw::Core,
                $data: $crate::raw::Data,
            ) -> Result<$crate::raw::Posted> {
                let $this = self;
                // SAFETY: the core asks of `data` what this function's caller has promised.
                unsafe { $post }
            }
        }

        impl<M: Mode> $crate::api::operation::Kind for $name<'_, M> {
            type Mode = M;
            #[allow(unused_parens)]
            type Output = ($($output)?);

            #[inline(always)]
            fn worker(&self) -> &Worker<M> {
                &self.$($worker).+
            }

            #[inline(always)]
            fn output(outcome: $crate::raw::Outcome) -> Result<Self::Output> {
                kind!(@output outcome $($outcome => $make)?)
            }
        }
    };
    (@output $given:ident) => { $given.into_result().map(drop) };
    (@output $given:ident $outcome:ident => $make:expr) => {{
        let $outcome = $given;
        $make
    }};
}
pub(super) use kind;
