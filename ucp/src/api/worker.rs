//! The worker's handle: progress, and the waiting that every blocking call and future is built on.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::pin::pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, ThreadId};

use rucx_ucs::mode::{Local, Mode, Stored};
use rucx_ucs::{Callback, Deadline, Error, Result, Status, WaitStep, Waiter};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::held::{Arrived, HeldMessage, MAX_HELD_HEADER};
use super::inbox::Inbox;
use crate::raw::{self, Core, Event, ListenerId, RequestId};
use crate::wireup::listen::BACKLOG;
use crate::{Address, Context, Signaller, WorkerOptions};

/// A progress engine: it owns endpoints and matches messages to receives.
///
/// Nothing moves unless something drives the worker. Blocking calls drive it while they wait. For
/// requests and futures, call [`progress`](Self::progress), or leave it to
/// [`block_on`](Self::block_on) or a [progress thread](Worker::spawn_progress_thread).
///
/// Clones are the same worker. A `Worker<Local>` takes no lock and stays on its thread:
///
/// ```compile_fail,E0277
/// let worker = rucx_ucp::Context::from_env().unwrap().worker().unwrap();
/// std::thread::spawn(move || worker.progress());
/// ```
///
/// A `Worker<Shared>` is `Send + Sync`:
///
/// ```
/// let worker = rucx_ucp::Context::from_env().unwrap().shared_worker().unwrap();
/// std::thread::spawn(move || worker.progress());
/// ```
pub struct Worker<M: Mode = Local> {
    state: M::Handle<State<M>>,
}

/// What happens when a request completes.
pub(super) enum OnCompletion<M: Mode> {
    Task(Waker),
    /// The request is gone, and this has its buffer. It takes the outcome's word and length.
    Call(Callback<(u64, usize), M>),
}

/// A handler of active messages.
pub(super) type Handler<M> = Stored<M, HandlerFn<M>>;
type HandlerFn<M> = dyn FnMut(&Worker<M>, Arrived<'_>);

/// Ends the call of a handler that panics.
struct Running<'a, M: Mode>(&'a Worker<M>);

impl<M: Mode> Drop for Running<'_, M> {
    fn drop(&mut self) {
        drop(self.0.end_call());
    }
}

pub(super) struct State<M: Mode> {
    // Dropped first, which ends every operation before its callback frees its buffer.
    pub(super) core: Core,
    pub(super) on_completion: FxHashMap<RequestId, OnCompletion<M>>,
    pub(super) inbox: Inbox<Handler<M>>,
    pub(super) held: HeldMessage,
    pub(super) callers: FxHashMap<ListenerId, VecDeque<raw::ConnectionRequest>>,
    pub(super) spare_scope_list: Vec<RequestId>,
    /// The wakers of the conditions, which are checked again after any activity.
    watchers: Vec<Waker>,
    /// A task that sleeps on the descriptor, and must arm it again after anyone else's progress.
    pub(super) driver: Option<Waker>,
}

impl<M: Mode> State<M> {
    pub(super) fn watch(&mut self, waker: &Waker) {
        if !self.watchers.iter().any(|watcher| watcher.will_wake(waker)) {
            self.watchers.push(waker.clone());
        }
    }

    /// Has `action` taken when the request completes. The caller drops the result once it has unlocked.
    #[must_use]
    pub(super) fn notify(
        &mut self,
        id: RequestId,
        action: OnCompletion<M>,
    ) -> Option<OnCompletion<M>> {
        self.core.watch(id, 0);
        self.on_completion.insert(id, action)
    }

    /// Moves the active messages at the head of the core's events to the inbox, which wakes nobody.
    #[inline(always)]
    fn take_messages(&mut self) {
        while let Some((id, message)) = self.core.next_message() {
            self.inbox.push(id, message);
        }
    }

    /// Copies the message that a handler has in place, if any, to the worker's memory. That frees
    /// its sender, and keeps its endpoint open for a reply whatever progress follows.
    #[inline(always)]
    fn store_held(&mut self) {
        self.held.store(&mut self.core);
    }

    /// Whether a handler should run, or has a message in place that may keep its sender waiting.
    #[inline(always)]
    fn needs_progress(&self) -> bool {
        self.inbox.is_due() || self.held.is_some()
    }

    #[inline(always)]
    fn has_news(&self) -> bool {
        self.core.has_events() || !self.watchers.is_empty() || self.driver.is_some()
    }
}

impl<M: Mode> Worker<M> {
    /// Opens a worker with every transport that the context allows.
    pub fn new(context: &Context, options: &WorkerOptions) -> Result<Self> {
        let core = Core::new(context, options)?;
        let state = State {
            core,
            on_completion: FxHashMap::default(),
            inbox: Inbox::default(),
            held: HeldMessage::new(options.alignment),
            callers: FxHashMap::default(),
            spare_scope_list: Vec::new(),
            watchers: Vec::new(),
            driver: None,
        };
        Ok(Self { state: M::share(state) })
    }

    /// The context that this worker belongs to.
    pub fn context(&self) -> Context {
        self.lock().core.context().clone()
    }

    /// What another worker needs to [`connect`](Self::connect) to this one. Whoever has it can.
    pub fn address(&self) -> Address {
        self.lock().core.address().clone()
    }

    /// The memory that holds messages which the application has not received yet, in bytes.
    pub fn unexpected_bytes(&self) -> usize {
        self.lock().core.unexpected_bytes()
    }

    /// Moves data, completes requests and runs handlers. Never blocks. Zero means nothing happened.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        let mut state = self.lock();
        state.store_held();
        if state.core.poll() {
            return self.deliver(state);
        }
        if state.has_news() || state.inbox.is_due() {
            return self.follow_up(state, 0);
        }
        0
    }

    /// Finishes a round that has work.
    #[inline(never)]
    fn deliver<'a>(&'a self, mut state: M::Guard<'a, State<M>>) -> usize {
        let mut work = 0;
        loop {
            let State { core, inbox, held, .. } = &mut *state;
            let found = core.deliver(
                &mut work,
                #[inline(always)]
                |id, header_len| {
                    if header_len <= MAX_HELD_HEADER { inbox.begin_call_now(id) } else { None }
                },
            );
            let Some((handler, message)) = found else { break };
            core.prepare_reply();
            // SAFETY: the core has just left it in place, and its header is short enough.
            let cell = ManuallyDrop::new(unsafe { held.hold(message) });
            // Tasks are woken first, since the handler may wait for them, or panic.
            Self::unlock(state);
            // SAFETY: the inbox has just lent the handler.
            state = unsafe { self.call(handler, Arrived::InPlace(ManuallyDrop::into_inner(cell))) };
        }
        if state.has_news() || state.inbox.is_due() { self.follow_up(state, work) } else { work }
    }

    #[inline(never)]
    fn follow_up(&self, mut state: M::Guard<'_, State<M>>, work: usize) -> usize {
        let work = work + usize::from(state.core.has_events() || state.inbox.is_due());
        state.take_messages();
        if let Some(driver) = state.driver.take() {
            Self::dispatch_events(state);
            driver.wake();
        } else {
            Self::unlock(state);
        }
        self.run_handlers();
        work
    }

    #[inline(always)]
    fn run_handlers(&self) {
        let mut state = self.lock();
        while let Some((id, message)) = state.inbox.next_due() {
            let Ok(info) = state.core.message(message) else { continue };
            let handler = state.inbox.begin_call(id).expect("only a message with a handler is due");
            drop(state);
            // SAFETY: the inbox has just lent the handler.
            state = unsafe { self.call(handler, Arrived::Stored(&(message, info))) };
        }
    }

    /// Runs a handler, ends its call, and locks the state.
    ///
    /// # Safety
    ///
    /// The inbox must have lent `handler`, for a call that has not ended.
    #[inline(always)]
    unsafe fn call(
        &self,
        mut handler: NonNull<HandlerFn<M>>,
        message: Arrived<'_>,
    ) -> M::Guard<'_, State<M>> {
        let running = Running(self);
        // SAFETY: until `end_call` the inbox keeps the handler, and lends no other reference to it.
        unsafe { handler.as_mut()(self, message) };
        std::mem::forget(running);
        self.end_call()
    }

    #[inline(always)]
    fn end_call(&self) -> M::Guard<'_, State<M>> {
        let mut state = self.lock();
        state.store_held();
        if M::IS_SHARED {
            // A thread may sleep until the handler has changed something.
            state.core.wake_sleepers();
        }
        if state.inbox.end_call() { self.drop_retired(state) } else { state }
    }

    #[cold]
    #[inline(never)]
    fn drop_retired<'a>(&'a self, mut state: M::Guard<'a, State<M>>) -> M::Guard<'a, State<M>> {
        let retired = state.inbox.take_retired();
        drop(state);
        drop(retired);
        let mut state = self.lock();
        // Another thread may have begun the next handler.
        state.store_held();
        state
    }

    /// Prepares to sleep until the worker's descriptor ([`AsFd`]) is readable.
    ///
    /// `false` means that there is work to do: call [`progress`](Self::progress) and try again.
    /// After any other use of the worker, arm it again before sleeping. While replies have been
    /// prompt, this first spins for one, for up to 100 µs.
    pub fn arm(&self) -> Result<bool> {
        let mut state = self.lock();
        Ok(!state.needs_progress() && state.core.arm()?)
    }

    /// As [`arm`](Self::arm), for the one task of an event loop that drives the worker. `waker` is
    /// woken when another task or thread has used the worker in a way that calls for arming again.
    pub fn arm_task(&self, waker: &Waker) -> Result<bool> {
        let waker = waker.clone();
        let mut state = self.lock();
        if state.needs_progress() || !state.core.arm()? {
            return Ok(false);
        }
        state.core.take_activity();
        let _previous = state.driver.replace(waker);
        drop(state);
        Ok(true)
    }

    /// A handle with which any thread can wake this worker from its sleep.
    pub fn signaller(&self) -> Signaller {
        self.lock().core.signaller()
    }

    /// Drives the worker until `ready` says yes. It spins briefly, and then sleeps.
    ///
    /// The sleep ends on traffic, on a [`Signaller`], on a put with a signal, and when a peer calls
    /// [`Endpoint::wake_peer`](crate::Endpoint::wake_peer); so `ready` may watch a shared word.
    #[inline]
    pub fn wait_until(
        &self,
        deadline: impl Into<Deadline>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut waiter = Waiter::new(deadline);
        if ready() {
            return Ok(());
        }
        loop {
            let is_active = self.progress() > 0;
            if ready() {
                return Ok(());
            }
            match waiter.step(is_active) {
                WaitStep::Poll => {}
                WaitStep::Sleep if self.sleep(waiter.deadline(), &mut ready)? => return Ok(()),
                WaitStep::Sleep => {}
                WaitStep::TimedOut if ready() => return Ok(()),
                WaitStep::TimedOut => return Err(Error::from(Status::TimedOut)),
            }
        }
    }

    /// Runs a future to its end on this thread, and drives the worker meanwhile.
    pub fn block_on<F: IntoFuture>(
        &self,
        deadline: impl Into<Deadline>,
        future: F,
    ) -> Result<F::Output> {
        let deadline = deadline.into().start();
        let alarm = Arc::new(ThreadWaker {
            thread: thread::current().id(),
            signaller: self.signaller(),
            rung: false.into(),
        });
        let waker = Waker::from(alarm.clone());
        let mut future = pin!(future.into_future());
        loop {
            if let Poll::Ready(output) =
                future.as_mut().poll(&mut task::Context::from_waker(&waker))
            {
                return Ok(output);
            }
            // A task that only yields must neither starve the worker nor outlive the deadline.
            if alarm.rung.load(Ordering::Relaxed) && self.progress() == 0 && deadline.has_passed() {
                return Err(Status::TimedOut.into());
            }
            self.wait_until(deadline, || alarm.take())?;
        }
    }

    /// Sleeps until something may have changed, unless `ready` says yes at the last moment.
    #[cold]
    fn sleep(&self, deadline: Deadline, ready: &mut dyn FnMut() -> bool) -> Result<bool> {
        let Some(sleep) = self.prepare_sleep()? else { return Ok(false) };
        let done = ready();
        if !done {
            sleep.until(deadline)?;
        }
        Ok(done)
    }

    /// Permission to sleep, unless there is work.
    pub(super) fn prepare_sleep(&self) -> Result<Option<raw::Sleep>> {
        let mut state = self.lock();
        let sleep = if state.needs_progress() { None } else { state.core.prepare_sleep()? };
        Ok(sleep.inspect(|_| _ = state.core.take_activity()))
    }

    /// The state, for calls that change nothing that anyone waits for.
    #[inline(always)]
    pub(super) fn lock(&self) -> M::Guard<'_, State<M>> {
        M::lock(&self.state)
    }

    /// Changes the state, and then wakes the tasks and threads that wait for that change.
    #[inline(always)]
    pub(super) fn change<T>(&self, action: impl FnOnce(&mut State<M>) -> T) -> T {
        let mut state = self.lock();
        let result = action(&mut state);
        Self::unlock(state);
        result
    }

    /// Unlocks the state after a change. It does not unwind, since an operation may just have been
    /// lent a buffer.
    #[inline(always)]
    pub(super) fn unlock(mut state: M::Guard<'_, State<M>>) {
        if state.has_news() {
            Self::dispatch_events(state);
        } else if M::IS_SHARED && state.core.take_activity() {
            state.core.wake_sleepers();
        }
    }

    /// Dispatches the core's events. Wakers and callbacks are the user's code, and run unlocked.
    #[inline(never)]
    fn dispatch_events(mut guard: M::Guard<'_, State<M>>) {
        let state = &mut *guard;
        let mut on_completion = SmallVec::<[(OnCompletion<M>, Option<raw::Outcome>); 4]>::new();
        while let Some(event) = state.core.next_event() {
            match event {
                Event::Completed { request, .. } => {
                    let Some(action) = state.on_completion.remove(&request) else { continue };
                    let is_gone = matches!(action, OnCompletion::Call(_));
                    on_completion
                        .push((action, is_gone.then(|| state.core.take(request)).flatten()));
                }
                Event::Message { id, message } => state.inbox.push(id, message),
                Event::Discarded { endpoint } => state.inbox.discard(&mut state.core, endpoint),
                Event::ConnectionRequest(request) => {
                    match state.callers.get_mut(&request.listener()) {
                        Some(callers) if callers.len() < BACKLOG => callers.push_back(request),
                        Some(_) => request
                            .reject("too many connection requests are waiting to be accepted"),
                        None => {}
                    }
                }
                _ => {}
            }
        }
        if state.core.take_activity() {
            for waker in state.watchers.drain(..).chain(state.driver.take()) {
                on_completion.push((OnCompletion::Task(waker), None));
            }
            state.core.wake_sleepers();
        }
        // A thread may sleep until a callback has changed something.
        let has_callbacks = on_completion.iter().any(|it| matches!(it.0, OnCompletion::Call(_)));
        let sleepers = (M::IS_SHARED && has_callbacks).then(|| state.core.signaller());
        drop(guard);
        for (action, outcome) in on_completion {
            match action {
                // The panic hook has reported a waker's panic, which must not unwind into an
                // unrelated call.
                OnCompletion::Task(waker) => _ = rucx_ucs::unwind::contain(|| waker.wake()),
                OnCompletion::Call(callback) => {
                    callback.call(
                        outcome.map_or_else(
                            || Err(Status::Canceled.into()),
                            raw::Outcome::into_result,
                        ),
                    );
                }
            }
        }
        sleepers.inspect(Signaller::signal);
    }

    /// Whether this is a forked child's copy, whose handles leave the state alone when dropped.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        M::is_inherited(&self.state)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        M::same(&self.state, &other.state)
    }
}

/// Wakes the thread that is in `block_on`.
struct ThreadWaker {
    thread: ThreadId,
    signaller: Signaller,
    rung: AtomicBool,
}

impl ThreadWaker {
    fn take(&self) -> bool {
        self.rung.load(Ordering::Relaxed) && self.rung.swap(false, Ordering::Acquire)
    }
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        if !self.rung.swap(true, Ordering::SeqCst) && thread::current().id() != self.thread {
            self.signaller.signal();
        }
    }
}

impl<M: Mode> Clone for Worker<M> {
    #[inline]
    fn clone(&self) -> Self {
        Self { state: self.state.clone() }
    }
}

impl<M: Mode> AsFd for Worker<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the core owns the descriptor and never replaces it, and `self` keeps the core.
        unsafe { BorrowedFd::borrow_raw(self.lock().core.as_fd().as_raw_fd()) }
    }
}

impl<M: Mode> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}
