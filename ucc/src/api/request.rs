//! An operation that has been issued: testing it, waiting for it, awaiting it, and its callbacks.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};

use maybe_dangling::MaybeDangling;
use rucx_ucp::Operand;
use rucx_ucs::{Deadline, Result};

use crate::Received;
use crate::engine::{Handle, Sequencer, TaggedState, Watchers, Withdrawal};
use crate::error::canceled;

/// An operation or a group that has been issued, and has the buffers `B` until it ends. Its result is
/// an `R`.
///
/// Test it, wait for it, await it on any executor, or give it a callback, like
/// [every request](crate::Waitable). A thread that waits does the work itself, and the progress thread
/// does it while none does.
///
/// Dropping a request never waits for it. The operation goes on, and the communicator frees the buffers
/// afterwards.
///
/// # Cancel safety
///
/// Dropping a [receive](crate::Communicator::recv), tagged or not, loses no message. If its buffer is a
/// clone of an [`Array`](crate::Array) or a [`ViewMut`](crate::ViewMut), the message arrives there. If
/// the request was the only way to its buffer, as with a `Vec`, the receive is withdrawn, and the
/// message stays first in line for the next receive that accepts it. So to give up on a receive and
/// carry on, call [`test_until`](Self::test_until) and then drop it, or drop the future that awaits it.
/// A deadline that passes in [`wait`](Self::wait) fails the communicator instead, on every rank.
#[must_use = "dropping a request loses its result and its buffers"]
pub struct Request<B: Send + 'static = (), R = ()> {
    issued: Arc<Issued>,
    /// `None` once they have been handed back.
    buffers: Option<MaybeDangling<B>>,
    /// A group's buffers, which are not handed back. The mutex only makes the request `Sync`.
    kept: Mutex<Vec<Box<dyn Send>>>,
    receive: Option<Withdrawal>,
    result: fn(Option<Received>) -> R,
    /// The waker of the last poll. A callback has the other reference.
    waker: Option<Arc<Mutex<Waker>>>,
}

/// Each part of a request with its communicator, or why it was not issued.
pub(super) type Handles = Vec<(Arc<Sequencer>, Result<Handle>)>;

/// What a request shares with its callbacks.
pub(super) struct Issued {
    handles: Handles,
    /// Set if the request is one tagged message.
    tagged: Option<Arc<TaggedState>>,
    is_withdrawn: AtomicBool,
}

impl Issued {
    pub(super) fn new(handles: Handles, tagged: Option<Arc<TaggedState>>) -> Self {
        Self { handles, tagged, is_withdrawn: AtomicBool::new(false) }
    }

    fn running(&self) -> impl Iterator<Item = (&Arc<Sequencer>, &Handle)> {
        let issued = self
            .handles
            .iter()
            .filter_map(|(sequencer, handle)| Some((sequencer, handle.as_ref().ok()?)));
        issued.filter(|(sequencer, handle)| sequencer.outcome(handle).is_none())
    }

    /// Every part has ended when this returns the first error.
    pub(super) fn wait(&self, deadline: Deadline) -> Result<Option<Received>> {
        // One part starts the clock itself, and only if it has to.
        let deadline = if self.handles.len() > 1 { deadline.start() } else { deadline };
        let outcomes = self.handles.iter().map(|(sequencer, handle)| {
            sequencer.wait(handle.as_ref().map_err(Clone::clone)?, deadline)
        });
        outcomes.reduce(Result::and).unwrap_or(Ok(()))?;
        if self.is_withdrawn.load(Acquire) {
            return Err(canceled());
        }
        Ok(self.tagged.as_ref().and_then(|state| state.received()))
    }

    /// Calls `callback` once every part has ended.
    fn on_completion<F>(self: &Arc<Self>, callback: F)
    where
        F: FnOnce(Result<Option<Received>>) + Send + 'static,
    {
        // Each part that is running has a reference, and so has this call. The last one calls back.
        let shared = Arc::new((self.clone(), Mutex::new(callback)));
        let release = |shared: Arc<(Arc<Self>, Mutex<F>)>| {
            if let Some((issued, callback)) = Arc::into_inner(shared) {
                let callback = callback.into_inner().unwrap_or_else(PoisonError::into_inner);
                callback(issued.wait(Deadline::NEVER));
            }
        };
        for (sequencer, handle) in self.running() {
            let shared = shared.clone();
            sequencer.watch(handle, Watchers::of_callback(Box::new(move || release(shared))));
        }
        release(shared);
    }
}

impl<B: Send + 'static, R> Request<B, R> {
    #[inline]
    pub(super) fn new(
        issued: Issued,
        buffers: MaybeDangling<B>,
        result: fn(Option<Received>) -> R,
    ) -> Self {
        let (issued, buffers) = (Arc::new(issued), Some(buffers));
        Self { issued, buffers, kept: Mutex::default(), receive: None, result, waker: None }
    }

    /// Has `receive` withdrawn if the request is dropped.
    #[inline]
    pub(super) fn withdrawing(mut self, receive: Option<Withdrawal>) -> Self {
        self.receive = receive;
        self
    }

    /// Has `buffers` kept until the request has ended.
    pub(super) fn keeping(mut self, buffers: Vec<Box<dyn Send>>) -> Self {
        self.kept = Mutex::new(buffers);
        self
    }

    /// Whether it has ended, so that [`wait`](Self::wait) would not block.
    pub fn test(&self) -> bool {
        self.issued.running().next().is_none()
    }

    /// Waits for it to end, and says whether it has. It goes on if not.
    pub fn test_until(&self, deadline: impl Into<Deadline>) -> bool {
        self.test() || {
            let deadline = deadline.into().start();
            self.issued.running().all(|(sequencer, handle)| sequencer.test_until(handle, deadline))
        }
    }

    /// Its result, if it has ended.
    pub fn result(&self) -> Option<Result<R>> {
        self.test().then(|| self.finish(Deadline::NEVER))
    }

    /// Waits for it to end, and hands the [buffers](Operand) back with the result.
    ///
    /// At the deadline the communicator fails, as in [`Operation::wait`](crate::Operation::wait).
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> B::With<R>
    where
        B: Operand,
    {
        let result = self.finish(deadline);
        MaybeDangling::into_inner(self.take_buffers()).with(result)
    }

    /// As [`wait`](Self::wait), but the request keeps its buffers. Any number of threads may call it.
    pub fn finish(&self, deadline: impl Into<Deadline>) -> Result<R> {
        self.issued.wait(deadline.into()).map(self.result)
    }

    /// Cancels a tagged receive that has matched no message, and says whether it has. Its result is then
    /// [`Canceled`](crate::Status::Canceled). Any other request goes on, as does one on a CUDA stream.
    pub fn cancel(&self) -> bool {
        match (&self.issued.handles[..], &self.issued.tagged) {
            // A group has no `tagged`, even if it is one message.
            ([(sequencer, Ok(Handle::Tagged(receive)))], Some(_)) => sequencer.cancel(receive),
            _ => false,
        }
    }

    /// Calls `callback` exactly once with the result, also if the request is dropped.
    ///
    /// If the request has ended, that happens now. Otherwise it happens on the progress thread, on a
    /// thread that waits on the communicator, or in the communicator's drop, and perhaps just after a
    /// wait for this request has returned on another thread. No lock of rucx is held, so the callback may
    /// issue operations. It should not block, since other requests need the thread. If it panics, no
    /// operation fails.
    pub fn on_completion(&self, callback: impl FnOnce(Result<R>) + Send + 'static)
    where
        R: 'static,
    {
        let result = self.result;
        self.issued.on_completion(move |outcome| callback(outcome.map(result)));
    }

    /// As [`on_completion`](Self::on_completion), but `callback` gets the [buffers](Operand) too.
    pub fn then(mut self, callback: impl FnOnce(B::With<R>) + Send + 'static)
    where
        B: Operand,
        R: 'static,
    {
        let (buffers, kept) = (self.take_buffers(), std::mem::take(&mut self.kept));
        self.on_completion(move |result| {
            drop(kept);
            callback(MaybeDangling::into_inner(buffers).with(result));
        });
    }

    fn take_buffers(&mut self) -> MaybeDangling<B> {
        self.buffers.take().expect("the request was polled after it had completed")
    }
}

/// Nothing points into a request, and moving its buffers does not move their memory.
impl<B: Send + 'static, R> Unpin for Request<B, R> {}

rucx_ucs::impl_waitable!([B: Operand + Send + 'static, R: 'static] Request<B, R>);

/// There is no deadline. Use the executor's timer, and then drop the request or abort the communicator.
impl<B: Operand + Send + 'static, R> Future for Request<B, R> {
    type Output = B::With<R>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<B::With<R>> {
        let replace = |waker: &Mutex<Waker>, new: Waker| {
            std::mem::replace(&mut *waker.lock().unwrap_or_else(PoisonError::into_inner), new)
        };
        if let Some(waker) = &self.waker {
            replace(waker, context.waker().clone());
        } else if !self.test() {
            let waker = self.waker.insert(Arc::new(Mutex::new(context.waker().clone()))).clone();
            self.issued.on_completion(move |_| replace(&waker, Waker::noop().clone()).wake());
        }
        let Some(result) = self.result() else { return Poll::Pending };
        Poll::Ready(MaybeDangling::into_inner(self.take_buffers()).with(result))
    }
}

impl<B: Send + 'static, R> Drop for Request<B, R> {
    fn drop(&mut self) {
        let Some(buffers) = self.buffers.take() else { return };
        if let (Some(receive), [(sequencer, Ok(handle))]) = (self.receive, &self.issued.handles[..])
        {
            self.issued.is_withdrawn.store(true, Release);
            return sequencer.requeue(handle, receive, Box::new(buffers));
        }
        if self.test() {
            return;
        }
        let buffers = Arc::new((Mutex::new(buffers), std::mem::take(&mut self.kept)));
        for (sequencer, handle) in self.issued.running() {
            sequencer.watch(handle, Watchers::of_buffers(Box::new(buffers.clone())));
        }
    }
}

impl<B: Send + 'static, R> fmt::Debug for Request<B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("has_ended", &self.test()).finish_non_exhaustive()
    }
}
