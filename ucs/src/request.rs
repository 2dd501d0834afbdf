//! The contract that the requests of every layer keep.
#![allow(unsafe_code)]

use std::fmt;

use crate::mode::{Mode, Stored};
use crate::{Deadline, Error, Result, Status};

/// An operation that has started: a `Request` of `uct`, `ucp`, `ucc` or `xfer`.
///
/// Each of them has these methods without an import, so the trait is needed only by code that takes
/// any layer's request. Waiting, awaiting and a callback all give the same `Output`: the result, with
/// the buffers that the request owned.
///
/// Dropping a request is safe, and never waits for the operation. In `uct` and `ucp`, futures and callbacks need
/// something to drive the worker. `ucc` and `xfer` have a progress thread.
pub trait Waitable: Future + Sized {
    /// Whether it has ended, so that [`wait`](Self::wait) would not block. It never blocks, and
    /// calling it again and again is enough to finish the operation.
    fn test(&self) -> bool;

    /// Makes progress until it ends, and says whether it has. At the deadline it goes on.
    fn test_until(&self, deadline: impl Into<Deadline>) -> bool;

    /// Makes progress until it ends. At the deadline it is ended, with [`Status::TimedOut`].
    fn wait(self, deadline: impl Into<Deadline>) -> Self::Output;

    /// Calls `callback` exactly once: now if the request has ended, and otherwise on the thread that
    /// sees it end. If its worker, communicator or engine is dropped first, it ends with
    /// [`Status::Canceled`]. A callback that captures one of those, or an endpoint, keeps it alive
    /// until the request ends, so dropping the other handles then cancels nothing.
    ///
    /// No lock of rucx is held, so the callback may start operations. It should not block, since
    /// others need the thread. If it panics on such a thread, no operation fails.
    fn then(self, callback: impl FnOnce(Self::Output) + Send + 'static);
}

/// Implements [`Waitable`] for a request by its own methods of the same names.
#[cfg(feature = "layers")]
#[macro_export]
macro_rules! impl_waitable {
    ([$($generics:tt)*] $request:ty) => {
        #[deny(unconditional_recursion)]
        impl<$($generics)*> $crate::Waitable for $request {
            fn test(&self) -> bool {
                Self::test(self)
            }

            fn test_until(&self, deadline: impl Into<$crate::Deadline>) -> bool {
                Self::test_until(self, deadline)
            }

            fn wait(self, deadline: impl Into<$crate::Deadline>) -> Self::Output {
                Self::wait(self, deadline)
            }

            fn then(self, callback: impl FnOnce(Self::Output) + Send + 'static) {
                Self::then(self, callback)
            }
        }
    };
}

/// A completion callback that a worker of mode `M` keeps, with the buffer of its operation. Dropping
/// it calls it with [`Status::Canceled`].
pub struct Callback<T, M: Mode>(Option<Stored<M, Call<T>>>);

type Call<T> = dyn FnOnce(Result<T>);

impl<T, M: Mode> Callback<T, M> {
    /// Wraps `callback`.
    ///
    /// # Safety
    ///
    /// All that it captures must be [`Storable<M>`](crate::mode::Storable).
    pub unsafe fn new(callback: impl FnOnce(Result<T>) + 'static) -> Self {
        // SAFETY: passed on to the caller.
        Self(Some(unsafe { Stored::new(Box::new(callback) as Box<Call<T>>) }))
    }

    /// Calls it. A panic stays here, since the caller is busy with unrelated operations.
    pub fn call(mut self, result: Result<T>) {
        self.call_once(|| result);
    }

    fn call_once(&mut self, result: impl FnOnce() -> Result<T>) {
        if let Some(callback) = self.0.take() {
            crate::unwind::contain(|| callback.into_inner()(result()));
        }
    }
}

impl<T, M: Mode> Drop for Callback<T, M> {
    fn drop(&mut self) {
        self.call_once(|| Err(Error::new(Status::Canceled, "the worker has been dropped")));
    }
}

impl<T, M: Mode> fmt::Debug for Callback<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Callback")
    }
}
