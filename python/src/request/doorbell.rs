//! One descriptor for an event loop, which is readable when a request may have ended or a worker
//! needs progress. `rucx._asyncio` is the other half.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use pyo3::prelude::*;
use rucx_ucs::{Error, Result};

use super::bell::Bell;
use super::{Host, Progress, Request};
use crate::error::OrRaise;
use crate::fork::ProcessLocal;
use crate::lock;

/// The rounds of progress after which the loop's other work gets a turn.
const ROUNDS_PER_TURN: usize = 16;

/// Wakes the task that waits under this number.
struct Token(Weak<Bell>, u64);

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        if let Some(bell) = self.0.upgrade() {
            lock(&bell.tokens).push(self.1);
            bell.ring();
        }
    }
}

/// Rings a bell without keeping it, so that a worker can tell when its loop has gone.
struct Rearm(Weak<Bell>);

impl Wake for Rearm {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|bell| bell.ring());
    }
}

/// A worker that the loop drives.
struct Driven {
    host: Weak<Host>,
    /// A copy of its descriptor, which can be taken out of the set after the worker has gone.
    descriptor: OwnedFd,
}

struct Inner {
    epoll: Epoll,
    bell: Arc<Bell>,
    rearm: Waker,
    workers: Mutex<Vec<Driven>>,
}

/// What an event loop watches for rucx.
#[pyclass(frozen, module = "rucx._native")]
pub(super) struct Doorbell(ProcessLocal<Inner>);

impl Inner {
    fn new() -> Result<Self> {
        let failed = |errno| Error::os("make a descriptor for the event loop", errno);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        let event =
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map_err(failed)?;
        epoll.add(&event, EpollEvent::new(EpollFlags::EPOLLIN, 0)).map_err(failed)?;
        let (is_due, is_event_set, tokens) = Default::default();
        let bell = Arc::new(Bell { event, is_due, is_event_set, tokens });
        let rearm = Arc::new(Rearm(Arc::downgrade(&bell))).into();
        Ok(Self { epoll, bell, rearm, workers: Mutex::default() })
    }

    fn drive(&self, host: &Arc<Host>) -> Result<()> {
        host.hand_to_loop(&self.bell, || {
            let failed = |error| Error::os("watch a worker from the event loop", error);
            let descriptor = host.worker.as_fd().try_clone_to_owned().map_err(failed)?;
            let readable = EpollEvent::new(EpollFlags::EPOLLIN, 0);
            self.epoll.add(&descriptor, readable).map_err(|errno| failed(errno.into()))?;
            lock(&self.workers).push(Driven { host: Arc::downgrade(host), descriptor });
            self.bell.ring();
            Ok(())
        })
    }

    /// The workers to drive. Those that have gone, or have a thread now, are forgotten.
    fn hosts(&self) -> smallvec::SmallVec<[Arc<Host>; 2]> {
        let mut hosts = smallvec::SmallVec::new();
        lock(&self.workers).retain(|driven| {
            let host = driven.host.upgrade();
            let is_driven = host.as_ref().is_some_and(|host| !host.has_thread());
            if !is_driven {
                let _ = self.epoll.delete(&driven.descriptor);
            }
            hosts.extend(host.filter(|_| is_driven));
            is_driven
        });
        hosts
    }

    fn poll(&self) -> Result<(Vec<u64>, bool)> {
        let bell = &*self.bell;
        bell.is_due.store(true, SeqCst);
        if bell.is_event_set.swap(false, SeqCst) {
            let _ = bell.event.read();
        }
        for _ in 0..ROUNDS_PER_TURN {
            let work: usize = self.hosts().iter().map(|host| host.worker.progress()).sum();
            // Arming may watch for a reply, so the tasks that can go on run first.
            let tokens = std::mem::take(&mut *lock(&bell.tokens));
            if !tokens.is_empty() {
                return Ok((tokens, true));
            }
            if work == 0 && self.arm()? {
                return Ok((tokens, false));
            }
        }
        Ok((Vec::new(), true))
    }

    /// Whether the loop may sleep. From here on, a ring makes the descriptor readable.
    fn arm(&self) -> Result<bool> {
        self.bell.is_due.store(false, SeqCst);
        let mut is_idle = lock(&self.bell.tokens).is_empty();
        for host in self.hosts() {
            is_idle = is_idle && host.worker.arm_task(&self.rearm)?;
        }
        self.bell.is_due.fetch_or(!is_idle, SeqCst);
        Ok(is_idle)
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(ProcessLocal::new(Inner::new().or_raise()?)))
    }

    /// The descriptor, which is readable when `poll` should be called.
    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.0.get()?.epoll.0.as_raw_fd())
    }

    /// Whether the request has ended. If not, `poll` gives `token` when it may have.
    fn watch(&self, request: &Request, token: u64) -> PyResult<bool> {
        let (inner, request) = (self.0.get()?, request.0.get()?);
        if let Progress::Worker(host) = &request.progress {
            inner.drive(host).or_raise()?;
        }
        Ok(request.poll(&Arc::new(Token(Arc::downgrade(&inner.bell), token)).into()))
    }

    /// Drives the workers. Returns the tokens to wake, and whether to call again without waiting
    /// for the descriptor.
    fn poll(&self) -> PyResult<(Vec<u64>, bool)> {
        self.0.get()?.poll().or_raise()
    }
}
