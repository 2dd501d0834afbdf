//! Closing a data socket without losing what was sent on it.
//!
//! Data that reaches a closed socket makes the kernel reset the connection and drop the unsent
//! bytes. So does a peer whose receive window stays closed for minutes. A socket with undelivered
//! data therefore stays open on the async context, which writes the rest and discards input, until
//! all is delivered or the connection ends. A slow reader is alive, so only the silence of its host
//! ends this early.

use std::net::Shutdown;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rucx_ucs::net::Watchdog;
use rucx_ucs::{AsyncContext, Interest, Result, Timer, Watch, spawn_without_signals};

use super::data_socket::DataSocket;
use super::socket::MAX_PAUSE;
use super::sys;
use crate::sync::lock;

/// The first interval between checks. No event reports that the kernel's send queue has emptied.
const CHECK_PAUSE: Duration = Duration::from_millis(1);
/// An interface or a context that ends waits for the delivery, unless the peer reads nothing for
/// this long, as when it is stopped. The socket then lingers on, if need be on a thread of its own.
const STALL_TIME: Duration = Duration::from_millis(200);

/// Notices the loss of a peer's host while a socket lingers. The kernel would go on trying for a
/// quarter of an hour.
pub(super) struct HostWatch {
    /// It starts only if the delivery stalls.
    watchdog: Option<Watchdog>,
    since: Instant,
}

impl HostWatch {
    pub(super) fn new() -> Self {
        Self { watchdog: None, since: Instant::now() }
    }

    pub(super) fn is_lost(&mut self, socket: &DataSocket, stalled_for: Duration) -> bool {
        let stream = &socket.stream;
        if self.watchdog.is_none() && stalled_for >= STALL_TIME {
            self.watchdog = Watchdog::start(stream, socket.failure_timeout).ok();
        }
        self.watchdog.as_mut().is_some_and(|watchdog| {
            // The peer's window may be full. The socket was not probed before.
            watchdog.note_write(stream, usize::MAX);
            watchdog.check(stream, self.since.elapsed()).is_err()
        })
    }
}

struct Lingering {
    socket: Arc<DataSocket>,
    host: HostWatch,
    delivered_bytes: u64,
    last_delivery: Instant,
}

/// A lingering socket on an async context.
struct Registered {
    lingering: Option<Lingering>,
    /// The handlers own this state, so dropping them ends it.
    handlers: Option<(Watch, Timer)>,
}

/// The sockets that an interface has closed. Dropping this waits until they are delivered.
pub(super) struct LingeringSockets {
    events: AsyncContext,
    sockets: Vec<Weak<Mutex<Registered>>>,
}

impl LingeringSockets {
    pub(super) fn new(events: AsyncContext) -> Self {
        Self { events, sockets: Vec::new() }
    }

    /// The socket's outbox must refer to no user buffer.
    pub(super) fn add(&mut self, socket: Arc<DataSocket>) {
        let mut lingering = Lingering {
            socket,
            host: HostWatch::new(),
            delivered_bytes: 0,
            last_delivery: Instant::now(),
        };
        if !lingering.advance() {
            return;
        }
        if self.sockets.len() == self.sockets.capacity() {
            self.sockets.retain(|socket| socket.strong_count() > 0);
        }
        match register(&self.events, lingering) {
            Ok(socket) => self.sockets.push(socket),
            Err(error) => rucx_ucs::log!(debug, %error, "cannot watch a closing tcp connection"),
        }
    }
}

impl Drop for LingeringSockets {
    fn drop(&mut self) {
        let is_moving = |socket: Arc<Mutex<Registered>>| {
            let mut registered = lock(&socket);
            registered.step();
            registered.lingering.as_ref().is_some_and(|lingering| !lingering.is_stalled())
        };
        loop {
            self.sockets.retain(|socket| socket.upgrade().is_some_and(is_moving));
            if self.sockets.is_empty() {
                return;
            }
            std::thread::sleep(CHECK_PAUSE / 4);
        }
    }
}

fn register(events: &AsyncContext, lingering: Lingering) -> Result<Weak<Mutex<Registered>>> {
    let (socket, interest) = (Arc::clone(&lingering.socket), lingering.interest());
    let state = Arc::new(Mutex::new(Registered { lingering: Some(lingering), handlers: None }));
    let handler = || {
        let state = Arc::clone(&state);
        move || lock(&state).step()
    };
    let mut locked = lock(&state);
    let watch = events.watch(socket, interest, handler())?;
    let timer = events.timer(handler());
    timer.fire_at(Instant::now() + CHECK_PAUSE);
    locked.handlers = Some((watch, timer));
    Ok(Arc::downgrade(&state))
}

impl Registered {
    fn step(&mut self) {
        let Some((watch, timer)) = self.handlers.take() else { return };
        self.lingering.take_if(|lingering| !lingering.advance());
        if let Some(lingering) = &self.lingering
            && watch.set_interest(lingering.interest()).is_ok()
        {
            timer.fire_at(Instant::now() + lingering.pause());
            self.handlers = Some((watch, timer));
        }
    }
}

impl Drop for Registered {
    /// The socket is still here only if the context is ending, or could not watch it.
    fn drop(&mut self) {
        let Some(mut lingering) = self.lingering.take() else { return };
        while lingering.advance() {
            if lingering.is_stalled() {
                return lingering.continue_on_thread();
            }
            std::thread::sleep(CHECK_PAUSE / 4);
        }
    }
}

impl Lingering {
    fn interest(&self) -> Interest {
        let is_written = self.socket.sender().outbox.is_written();
        if is_written { Interest::Read } else { Interest::ReadOrWrite }
    }

    fn is_stalled(&self) -> bool {
        self.last_delivery.elapsed() > STALL_TIME
    }

    fn pause(&self) -> Duration {
        self.last_delivery.elapsed().clamp(CHECK_PAUSE, MAX_PAUSE)
    }

    /// Advances the delivery, and returns whether to keep lingering.
    fn advance(&mut self) -> bool {
        let mut sender = self.socket.sender();
        sender.write(&self.socket);
        let delivered = sender.delivered_bytes(&self.socket);
        if std::mem::replace(&mut self.delivered_bytes, delivered) != delivered {
            self.last_delivery = Instant::now();
        }
        let is_undelivered = sys::discard_input(&self.socket.stream)
            && sender.can_write(&self.socket)
            && !sender.is_delivered(&self.socket);
        drop(sender);
        is_undelivered && !self.host.is_lost(&self.socket, self.last_delivery.elapsed())
    }

    fn continue_on_thread(mut self) {
        let wait = move || {
            while self.advance() {
                std::thread::sleep(self.pause());
            }
        };
        if let Err(error) = spawn_without_signals("rucx-linger", wait) {
            rucx_ucs::log!(warn, %error, "closed a tcp connection before all was delivered");
        }
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        self.socket.sender().has_stopped = true;
        // A forked child may hold a copy. This fails only if the connection is gone already.
        _ = self.socket.stream.shutdown(Shutdown::Write);
    }
}
