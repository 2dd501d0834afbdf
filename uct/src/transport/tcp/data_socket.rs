//! A data socket, which the worker shares with the async thread.
//!
//! The worker does all I/O while it makes progress. When it does not, a timer for each direction
//! takes over: one [writes](super::sender) what is queued, and one [reads](super::receiver) what a
//! peer waits to see delivered. Neither timer is set on an idle connection.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::time::{Duration, Instant};

use rucx_ucs::fork::CloseOnFork;
use rucx_ucs::{AsyncContext, Error, Result, Status};

use super::control::Control;
use super::frame::violation;
use super::receiver::Receiver;
use super::sender::Sender;
use super::socket::{Socket, TAKEOVER_DELAY};
use super::spill::Budget;
use crate::link::{LinkHandler, Packet, Reaction, WeakLink};
use crate::per_process::PerProcess;
use crate::sync::lock;

pub(super) type OpenSockets = Mutex<BTreeMap<RawFd, Weak<DataSocket>>>;

/// This process's data sockets, for the [exit handler](super::exit).
pub(super) static OPEN: PerProcess<OpenSockets> = PerProcess::new();

pub(super) struct DataSocket {
    socket: Socket,
    sender: Mutex<Sender>,
    receiver: Mutex<Receiver>,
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
        let socket = Arc::new_cyclic(|socket| {
            let timers = [
                timer(socket.clone(), Self::on_send_timer),
                timer(socket.clone(), |socket| socket.receiver().on_timer(socket)),
            ];
            Self {
                socket: Socket::new(stream, link, failure_timeout, timers),
                sender: Mutex::new(Sender::new()),
                receiver: Mutex::new(Receiver::new(budget)),
            }
        });
        lock(OPEN.get_or_default()).insert(socket.stream.as_raw_fd(), Arc::downgrade(&socket));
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

    /// The async thread must not wait for a worker that holds the lock through a long write.
    fn on_send_timer(&self) {
        match self.try_sender() {
            Some(mut sender) => sender.on_timer(self),
            None => self.send_timer.fire_at(Instant::now() + TAKEOVER_DELAY),
        }
    }
}

impl Deref for DataSocket {
    type Target = Socket;

    #[inline(always)]
    fn deref(&self) -> &Socket {
        &self.socket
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
                let cause = "the TCP data connection was lost while the control connection is up";
                return Err(Error::new(Status::ConnectionReset, cause));
            }
            Control::Drain { len } => self.receiver().on_drain(self, len),
            Control::Drained => self.sender().on_drained(self),
            Control::Closing { len, silence } => self.receiver().on_closing(len, silence),
        }
        Ok(Reaction::default())
    }

    fn ended(&self, error: Option<&Error>, silence: Duration) {
        self.note_peer_gone();
        self.receiver().on_link_ended(self, error, silence.min(self.silence()));
    }

    fn silence(&self) -> Duration {
        self.socket.silence()
    }

    fn became_idle(&self) {
        self.stop_watching();
    }
}

impl AsFd for DataSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl Drop for DataSocket {
    fn drop(&mut self) {
        if let Some(open) = OPEN.get() {
            lock(open).remove(&self.stream.as_raw_fd());
        }
    }
}
