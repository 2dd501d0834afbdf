//! A small executor on the async context, so that handshakes can be written as `async` functions.
//!
//! Tasks are polled only by the context's handlers, hence one at a time. A task may be polled
//! spuriously, so whatever it waits for is checked again afterwards.

use std::fmt;
use std::future::poll_fn;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, TryRecvError};

use super::lock;
use crate::fork::Origin;
use crate::table::{Id, Table};
use crate::{
    AsyncContext, AsyncMode, Deadline, Error, Interest, Result, Status, Timer, sleep_until_readable,
};

pub(super) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// A group of tasks. Dropping it cancels them.
pub struct Tasks(Arc<Group>, Origin);

struct Group {
    events: AsyncContext,
    /// `None` once the group is dropped.
    members: Mutex<Option<Table<Arc<Task>>>>,
}

struct Task {
    /// Absent while it is being polled, and after its end.
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    cancelled: AtomicBool,
    alarm: Timer,
    group: Weak<Group>,
    id: Mutex<Option<Id>>,
}

/// A task's handle for waiting on sockets and timers.
#[derive(Clone)]
pub struct Io {
    group: Arc<Group>,
    task: TaskRef,
}

/// A weak reference to a task.
#[derive(Clone, Debug)]
pub struct TaskRef(Weak<Task>);

impl Tasks {
    /// An empty group, whose tasks run on `events`.
    pub fn new(events: &AsyncContext) -> Self {
        Self(
            Arc::new(Group { events: events.clone(), members: Mutex::new(Some(Table::default())) }),
            Origin::here(),
        )
    }

    /// Makes a task, which first runs once it is woken.
    pub fn prepare<F>(&self, work: impl FnOnce(Io) -> F) -> TaskRef
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Group::prepare(&self.0, work)
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        if self.1.is_inherited() {
            return std::mem::forget(Arc::clone(&self.0));
        }
        let members = lock(&self.0.members).take().unwrap_or_default();
        members.iter().for_each(|(_, task)| task.cancel());
    }
}

impl Group {
    fn prepare<F>(self: &Arc<Self>, work: impl FnOnce(Io) -> F) -> TaskRef
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let task = Arc::new_cyclic(|task| {
            let task = TaskRef(task.clone());
            let future = work(Io { group: Arc::clone(self), task: task.clone() });
            Task {
                future: Mutex::new(Some(Box::pin(future))),
                cancelled: AtomicBool::new(false),
                alarm: self.events.timer(move || task.run()),
                group: Arc::downgrade(self),
                id: Mutex::default(),
            }
        });
        if let Some(members) = &mut *lock(&self.members) {
            *lock(&task.id) = Some(members.insert(Arc::clone(&task)));
        }
        TaskRef(Arc::downgrade(&task))
    }
}

impl Task {
    fn run(&self) {
        let Some(mut future) = lock(&self.future).take() else { return };
        let poll = || future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if let Some(Poll::Pending) = crate::unwind::contain(poll) {
            let mut slot = lock(&self.future);
            if !self.cancelled.load(SeqCst) {
                *slot = Some(future);
            }
        } else {
            self.cancel();
        }
    }

    fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
        let _future = lock(&self.future).take();
        let id = lock(&self.id).take();
        if let (Some(group), Some(id)) = (self.group.upgrade(), id) {
            lock(&group.members).as_mut().and_then(|members| members.remove(id));
        }
    }
}

impl TaskRef {
    /// Schedules the task. Any thread may call this.
    pub fn wake(&self) {
        if let Some(task) = self.0.upgrade() {
            task.alarm.fire_at(Instant::now());
        }
    }

    /// Polls the task now. Only handlers and other tasks may call this.
    pub fn run(&self) {
        if let Some(task) = self.0.upgrade() {
            task.run();
        }
    }

    /// Drops the task's future: at once, or after the poll in progress.
    pub fn cancel(&self) {
        if let Some(task) = self.0.upgrade() {
            task.cancel();
        }
    }
}

impl Io {
    /// The context that the task runs on.
    pub fn events(&self) -> &AsyncContext {
        &self.group.events
    }

    /// This task.
    pub fn task(&self) -> TaskRef {
        self.task.clone()
    }

    /// As [`Tasks::prepare`], in this task's group.
    pub fn prepare<F>(&self, work: impl FnOnce(Io) -> F) -> TaskRef
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.group.prepare(work)
    }

    /// Waits until `socket` may be ready. Only one wait per socket can be in progress.
    pub(super) async fn ready(&self, socket: &Arc<OwnedFd>, interest: Interest) -> Result<()> {
        let task = self.task();
        let _watch = self.events().watch(Arc::clone(socket), interest, move || task.run())?;
        next_poll().await;
        Ok(())
    }

    pub(super) async fn sleep_until(&self, end: Instant) {
        if Instant::now() < end {
            let task = self.task();
            let timer = self.events().timer(move || task.run());
            timer.fire_at(end);
            while Instant::now() < end {
                next_poll().await;
            }
        }
    }

    /// Waits until `wait` has passed.
    pub async fn sleep(&self, wait: Duration) {
        self.sleep_until(after(wait)).await;
    }

    /// Waits until `check` gives a value. Whoever changes its result [wakes](TaskRef::wake) the task.
    pub async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        poll_fn(|_| check().map_or(Poll::Pending, Poll::Ready)).await
    }

    /// The outcome of `work`, or `None` if it is still waiting at `deadline`.
    pub async fn within<T>(&self, deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
        let expiry = async {
            self.sleep_until(deadline).await;
            None
        };
        first(async { Some(work.await) }, expiry).await
    }
}

impl fmt::Debug for Tasks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tasks").finish_non_exhaustive()
    }
}

impl fmt::Debug for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Io").finish_non_exhaustive()
    }
}

/// Runs one task to its end on the calling thread. The task must enforce its own deadline.
pub fn block_on<T, F>(work: impl FnOnce(Io) -> F) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let events = AsyncContext::new(AsyncMode::Poll)?;
    let (tasks, (finish, outcome)) = (Tasks::new(&events), channel::bounded(1));
    let task = tasks.prepare(|io| {
        let work = work(io);
        async move { drop(finish.send(work.await)) }
    });
    task.run();
    loop {
        match outcome.try_recv() {
            Ok(outcome) => return outcome,
            Err(TryRecvError::Empty) => {
                sleep_until_readable(events.as_fd(), Deadline::NEVER)?;
                events.poll();
            }
            Err(_) => return Err(Error::new(Status::IoError, "a connection's task panicked")),
        }
    }
}

/// The outcome of whichever ends first. In a tie, `preferred`'s.
pub(super) async fn first<T>(
    preferred: impl Future<Output = T>,
    other: impl Future<Output = T>,
) -> T {
    let (mut preferred, mut other) = (pin!(preferred), pin!(other));
    poll_fn(|context| match preferred.as_mut().poll(context) {
        Poll::Pending => other.as_mut().poll(context),
        ready => ready,
    })
    .await
}

/// Waits until the task is polled again, for whatever reason.
async fn next_poll() {
    let mut polled = false;
    poll_fn(|_| if std::mem::replace(&mut polled, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

/// The instant `wait` from now. An endless wait is cut to a century, which the clock can hold.
pub fn after(wait: Duration) -> Instant {
    Instant::now() + wait.min(Duration::from_secs(100 * 365 * 24 * 3600))
}
