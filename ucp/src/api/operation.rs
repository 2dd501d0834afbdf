//! An operation that has been described, and the four ways to run it.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use maybe_dangling::MaybeDangling;
use rucx_ucs::mode::{Mode, Storable};
use rucx_ucs::{Deadline, Error, Result, Status};
use rucx_uct::{Operand, RecvBuffer, SendBuffer};

use super::held::HeldMessage;
use super::request::{Request, dispose, finish_with};
use super::scope::{Scope, Scoped};
use super::worker::{State, Worker};
use crate::raw::{Core, Data, Outcome, Posted};

mod sealed {
    use super::*;

    /// How one kind of operation is posted.
    pub trait Post {
        /// # Safety
        ///
        /// `data` must stay valid until the request completes, and be writable if the operation writes.
        unsafe fn post(
            &self,
            core: &mut Core,
            held: &mut HeldMessage,
            data: Data,
        ) -> Result<Posted>;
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

    /// The output for the word and the length of a successful [`Outcome`].
    fn output(word: u64, len: usize) -> Self::Output;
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
/// # Cancel safety
///
/// Receives and reads are cancel-safe, so they can be branches of `select!` or run under a timeout.
/// If one is dropped before it has given its result, or its deadline passes, the message stays first
/// in line. Any other operation that is dropped goes on in the background.
///
/// # Buffers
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

impl<K, B> Operation<K, B> {
    pub(super) fn map_kind<L>(self, map: impl FnOnce(K) -> L) -> Operation<L, B> {
        Operation { kind: map(self.kind), buffer: self.buffer, lend: self.lend }
    }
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
        Self { kind, buffer, lend: source }
    }
}

impl<K: Kind, B: RecvBuffer> Operation<K, B> {
    #[inline(always)]
    pub(super) fn writing(kind: K, buffer: B) -> Self {
        Self { kind, buffer, lend: destination }
    }
}

#[inline(always)]
fn source(buffer: &mut impl SendBuffer) -> Data {
    buffer.source().into()
}

#[inline(always)]
fn destination(buffer: &mut impl RecvBuffer) -> Data {
    buffer.destination().into()
}

impl<K: Kind, B: Operand> Operation<K, B> {
    /// Runs the operation to its end, and drives the worker meanwhile.
    ///
    /// At the deadline the operation is given up, without help from the peer, and the error says
    /// whether it may have had an effect. A receive or a read has had none: even if its message had
    /// begun to arrive, that stays first in line. Only the end of a message that was too long for the
    /// buffer may be gone, and the next receive then reports the truncation. A receive first
    /// lets the RDMA reads end that it has begun, so an outage of the network can make it late.
    #[inline(always)]
    pub fn wait(self, deadline: impl Into<Deadline>) -> Result<K::Output> {
        // The conversion is the user's code, which must not unwind while the core has the buffer.
        let (Self { kind, mut buffer, lend }, deadline) = (self, deadline.into());
        let conclude =
            |outcome: Outcome| outcome.into_result().map(|(word, len)| K::output(word, len));
        // SAFETY: `finish` ends the request before it returns or unwinds, and so before `buffer` drops.
        unsafe {
            post(
                &kind,
                lend(&mut buffer),
                #[inline(always)]
                |posted| match posted {
                    Posted::Done(outcome) => conclude(outcome),
                    Posted::Pending(id) => {
                        conclude(finish_with(kind.worker(), id, deadline, (&raw mut buffer, lend)))
                    }
                },
            )
        }
    }

    /// Starts the operation. The request has the buffer until it hands it back with the result.
    #[inline(always)]
    pub fn start(self) -> Request<K::Output, B, K::Mode>
    where
        B: Storable<K::Mode>,
    {
        let (kind, lend, mut buffer) =
            (self.kind, self.lend, ManuallyDrop::new(MaybeDangling::new(self.buffer)));
        // SAFETY: the request keeps the buffer, leaks it with itself, or leaves it to the worker.
        unsafe {
            post(
                &kind,
                lend(&mut buffer),
                #[inline(always)]
                |posted| {
                    Request::new(kind.worker(), posted, buffer, lend, K::output, Some(dispose))
                },
            )
        }
    }

    /// Starts the operation on a borrowed buffer. It ends, at the latest, with `scope`.
    #[inline(always)]
    pub fn start_in<'scope, 'env>(
        self,
        scope: &'scope Scope<'scope, 'env, K::Mode>,
    ) -> Scoped<'scope, 'env, K::Output, B, K::Mode>
    where
        B: 'env,
    {
        let (kind, lend, mut buffer) =
            (self.kind, self.lend, ManuallyDrop::new(MaybeDangling::new(self.buffer)));
        if !scope.worker().is(kind.worker()) {
            let error = Error::new(Status::InvalidParam, "the scope belongs to another worker");
            let posted = Posted::Done(error.into());
            return scope.adopt(Request::new(kind.worker(), posted, buffer, lend, K::output, None));
        }
        // SAFETY: borrowed memory outlives the scope, which ends all its requests. A buffer that owns
        // its memory stays with its request, or with the scope, until then.
        unsafe {
            post(
                &kind,
                lend(&mut buffer),
                #[inline(always)]
                |posted| {
                    scope.adopt(Request::new(kind.worker(), posted, buffer, lend, K::output, None))
                },
            )
        }
    }
}

/// Posts an operation, unlocks the worker, and passes the result to `then`.
///
/// # Safety
///
/// The buffer that lent `data` must be kept, and not used, until the request has completed.
#[inline(always)]
unsafe fn post<K: Kind, T>(kind: &K, data: Data, then: impl FnOnce(Posted) -> T) -> T {
    // No value with a destructor is live across this call, since unwinding would force it out of
    // registers.
    let data = ManuallyDrop::new(data);
    let mut state = kind.worker().lock();
    let State { core, held, .. } = &mut *state;
    if data.is_packed() {
        // The packer runs with the worker locked, and may want a message's data.
        held.store(core);
    }
    // SAFETY: the buffer's traits promise that `data` is valid while the caller keeps it.
    let posted =
        ManuallyDrop::new(match unsafe { kind.post(core, held, ManuallyDrop::into_inner(data)) } {
            Ok(posted) => posted,
            Err(error) => Posted::Done(error.into()),
        });
    // Each usual result has its own copy of `then`, in which most of its fields are constants.
    let unlock = Worker::<K::Mode>::unlock;
    match *posted {
        Posted::Done(Outcome { word, len, receipt, error: None }) if !receipt.is_some() => {
            unlock(state);
            then(Posted::Done(Outcome { word, len, ..Outcome::default() }))
        }
        Posted::Pending(id) => {
            unlock(state);
            then(Posted::Pending(id))
        }
        Posted::Done(_) => {
            unlock(state);
            then(ManuallyDrop::into_inner(posted))
        }
    }
}

impl<K: Kind, B: Operand + Storable<K::Mode>> IntoFuture for Operation<K, B> {
    type Output = B::With<K::Output>;
    type IntoFuture = Request<K::Output, B, K::Mode>;

    fn into_future(self) -> Self::IntoFuture {
        self.start()
    }
}

/// Defines a [`Kind`]: its fields, the path to its worker, how it is posted, and what it yields.
macro_rules! kind {
    (
        $(#[$doc:meta])*
        $name:ident<$life:lifetime> { $($field:ident: $type:ty),* } on $($worker:ident).+;
        post($this:ident, $core:ident $(, $data:ident $(, $held:ident)?)?) => $post:expr
        $(; output $parts:tt -> $output:ty => $make:expr)?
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
                _held: &mut $crate::api::held::HeldMessage,
                data: $crate::raw::Data,
            ) -> Result<$crate::raw::Posted> {
                // An operation with no buffer gets empty data, which needs no drop.
                let ($this, _data) = (self, std::mem::ManuallyDrop::new(data));
                $(let $data = std::mem::ManuallyDrop::into_inner(_data); $(let $held = _held;)?)?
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
            #[allow(unused_variables)]
            fn output(word: u64, len: usize) -> Self::Output {
                $(let $parts = (word, len); $make)?
            }
        }
    };
}
pub(super) use kind;
