//! A data socket, which the worker shares with the async thread.
//!
//! The worker does all I/O while it makes progress. When it does not, a timer for each direction
//! takes over: one [writes](super::sender) what is queued, and one [reads](super::receiver) what a
//! peer waits to see delivered. Neither timer is set on an idle connection.

use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::time::{Duration, Instant};

use rucx_ucs::fork::CloseOnFork;
use rucx_ucs::{AsyncContext, Error, Result, Status, Timer};

use super::control::Control;
use super::frame::violation;
use super::receiver::Receiver;
use super::sender::Sender;
use super::spill::Budget;
use super::{exit, sys};
use crate::link::{LinkHandler, Packet, Reaction, WeakLink};
use crate::sync::lock;

/// How long the async thread leaves work to the worker.
pub(super) const TAKEOVER_DELAY: Duration = Duration::from_millis(1);
/// A timer that finds nothing to do doubles its pause, up to this.
pub(super) const MAX_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct DataSocket {
    pub(super) stream: CloseOnFork<TcpStream>,
    pub(super) link: WeakLink,
    pub(super) failure_timeout: Duration,
    pub(super) send_timer: Timer,
    pub(super) receive_timer: Timer,
    sender: Mutex<Sender>,
    receiver: Mutex<Receiver>,
    /// Whether the control connection has ended, other than by this side's close.
    is_peer_gone: AtomicBool,
    /// Whether the worker has a notice that it has not read.
    has_notice: AtomicBool,
    /// Whether the link's watchdog counts this socket's traffic as a sign of life.
    is_watched: AtomicBool,
}

impl DataSocket {
    pub(super) fn new(
        events: &AsyncContext,
        stream: CloseOnFork<TcpStream>,
        link: WeakLink,
        failure_timeout: Duration,
        budget: Budget,
    ) -> Arc<Self> {
        let timer = |socket: Weak<Self>, handler: fn(&Self)| {
            events.timer(move || drop(socket.upgrade().inspect(|socket| handler(socket))))
        };
        let socket = Arc::new_cyclic(|socket| Self {
            stream,
            link,
            failure_timeout,
            send_timer: timer(socket.clone(), Self::on_send_timer),
            receive_timer: timer(socket.clone(), |socket| socket.receiver().on_timer(socket)),
            sender: Mutex::new(Sender::new()),
            receiver: Mutex::new(Receiver::new(budget)),
            is_peer_gone: AtomicBool::new(false),
            has_notice: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
        });
        exit::register(&socket);
        socket
    }

    #[inline(always)]
    pub(super) fn sender(&self) -> MutexGuard<'_, Sender> {
        lock(&self.sender)
    }

    /// The sender, unless another thread is using it.
    pub(super) fn try_sender(&self) -> Option<MutexGuard<'_, Sender>> {
        try_lock(&self.sender)
    }

    /// The receiver, unless another thread is using it.
    pub(super) fn try_receiver(&self) -> Option<MutexGuard<'_, Receiver>> {
        try_lock(&self.receiver)
    }

    #[inline(always)]
    pub(super) fn receiver(&self) -> MutexGuard<'_, Receiver> {
        lock(&self.receiver)
    }

    #[inline]
    pub(super) fn is_peer_gone(&self) -> bool {
        self.is_peer_gone.load(Ordering::Relaxed)
    }

    /// Call it after a system call that moved bytes.
    #[inline(always)]
    pub(super) fn note_traffic(&self) {
        if !self.is_watched.load(Ordering::Relaxed) {
            self.start_watching();
        }
    }

    #[cold]
    fn start_watching(&self) {
        self.is_watched.store(true, Ordering::Relaxed);
        self.link.note_traffic();
    }

    /// How long the peer's host has been silent on both connections.
    pub(super) fn total_silence(&self) -> Duration {
        self.link.silence().min(self.silence())
    }

    /// Sends a packet on the control connection, if that is still up.
    pub(super) fn tell_peer(&self, control: Control) {
        if let Err(error) = self.link.send(control.pack()) {
            rucx_ucs::log!(debug, %error, ?control, "cannot send a control packet to a tcp peer");
        }
    }

    /// Has the worker look at this connection, and wakes it if it sleeps.
    pub(super) fn notify_worker(&self) {
        if !self.has_notice.swap(true, Ordering::SeqCst) {
            self.link.notify(Box::new(()));
        }
    }

    /// The worker calls this before it looks.
    pub(super) fn take_notice(&self) {
        self.has_notice.store(false, Ordering::SeqCst);
    }

    /// The async thread must not wait for a worker that holds the lock through a long write.
    fn on_send_timer(&self) {
        match self.try_sender() {
            Some(mut sender) => sender.on_timer(self),
            None => self.send_timer.fire_at(Instant::now() + TAKEOVER_DELAY),
        }
    }
}

fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

impl LinkHandler for DataSocket {
    fn control(&self, packet: Packet) -> Result<Reaction> {
        let control = Control::parse(&packet);
        match control.map_err(|error| violation(&format!("sent a bad packet: {error}")))? {
            Control::Lost => {
                let cause = "the data connection was lost on the way";
                return Err(Error::new(Status::ConnectionReset, cause));
            }
            Control::Drain { len } => self.receiver().on_drain(self, len),
            Control::Drained => self.sender().on_drained(self),
            Control::Closing { len, silence } => self.receiver().on_closing(len, silence),
        }
        Ok(Reaction::default())
    }

    fn ended(&self, error: Option<&Error>, silence: Duration) {
        self.is_peer_gone.store(true, Ordering::Relaxed);
        self.receiver().on_link_ended(self, error, silence.min(self.silence()));
    }

    fn silence(&self) -> Duration {
        sys::Info::of(&self.stream).silence()
    }

    fn became_idle(&self) {
        self.is_watched.store(false, Ordering::Relaxed);
    }
}

impl AsFd for DataSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl Drop for DataSocket {
    fn drop(&mut self) {
        exit::unregister(self);
    }
}
