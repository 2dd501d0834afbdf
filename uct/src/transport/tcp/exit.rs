//! Delivering completed sends when the process exits with connections still open.
//!
//! The kernel drops the unsent bytes of a process that has gone as soon as the peer writes to it. So
//! `exit` asks each peer that is behind to drain its socket, and waits until its host has them all.
//! A peer that is stopped is alive, so only its end or the silence of its host ends this early.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rucx_ucs::fork::Origin;

use super::control::Control;
use super::linger::HostWatch;
use super::socket::DataSocket;
use super::sys;
use crate::sync::lock;

const CHECK_PAUSE: Duration = Duration::from_micros(250);
/// How long a peer may take nothing before the log says why the process is still there.
const WARN_AFTER: Duration = Duration::from_secs(10);
/// How long a peer may take nothing before this process drops what comes in.
const DISCARD_AFTER: Duration = Duration::from_secs(1);
const MAX_CHECK_PAUSE: Duration = Duration::from_millis(10);
/// How long to try for the list's lock. A signal handler that exits may have interrupted its holder.
const LOCK_TIME: Duration = Duration::from_secs(1);

/// The data sockets of one process. A forked child makes its own, since the lock may be held.
struct Sockets {
    origin: Origin,
    open: Mutex<BTreeMap<RawFd, Weak<DataSocket>>>,
}

static SOCKETS: AtomicPtr<Sockets> = AtomicPtr::new(std::ptr::null_mut());

/// Unlike an `atexit` handler, this runs after all of the program's own, which may still send.
#[used]
// SAFETY: the section holds pointers to C functions that take no arguments.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    if let Some(sockets) = of_this_process(SOCKETS.load(Ordering::Acquire)) {
        rucx_ucs::unwind::contain(|| deliver_all(sockets));
    }
}

fn of_this_process(sockets: *mut Sockets) -> Option<&'static Sockets> {
    // SAFETY: callers pass a value of `SOCKETS`, which is null or a box that is never freed.
    unsafe { sockets.as_ref() }.filter(|sockets| !sockets.origin.is_inherited())
}

pub(super) fn register(socket: &Arc<DataSocket>) {
    let sockets = loop {
        let current = SOCKETS.load(Ordering::Acquire);
        if let Some(sockets) = of_this_process(current) {
            break sockets;
        }
        // The loser of a race leaks an empty list, and uses the winner's.
        let new =
            Box::into_raw(Box::new(Sockets { origin: Origin::here(), open: Mutex::default() }));
        _ = SOCKETS.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire);
    };
    lock(&sockets.open).insert(socket.stream.as_raw_fd(), Arc::downgrade(socket));
}

pub(super) fn unregister(socket: &DataSocket) {
    if let Some(sockets) = of_this_process(SOCKETS.load(Ordering::Acquire)) {
        lock(&sockets.open).remove(&socket.stream.as_raw_fd());
    }
}

fn deliver_all(sockets: &Sockets) {
    let start = Instant::now();
    let open: Vec<_> = loop {
        match sockets.open.try_lock() {
            Ok(open) => break open.values().filter_map(Weak::upgrade).collect(),
            Err(_) if start.elapsed() > LOCK_TIME => return,
            Err(_) => std::thread::sleep(CHECK_PAUSE),
        }
    };
    // A peer's flush may be waiting for an acknowledgement that the kernel has delayed.
    open.iter().for_each(|socket| sys::acknowledge_now(&socket.stream));
    let begin = |socket| Delivery {
        socket,
        len: None,
        delivered: 0,
        last_delivery: start,
        host: HostWatch::new(),
        has_warned: false,
    };
    let mut deliveries: Vec<_> = open.iter().cloned().map(begin).collect();
    loop {
        deliveries.retain_mut(Delivery::attend);
        if deliveries.is_empty() {
            return;
        }
        // The peers may be exiting too, and waiting for this process to take what they have sent.
        if deliveries.iter().any(|it| it.last_delivery.elapsed() > DISCARD_AFTER) {
            for socket in &open {
                socket.try_receiver().iter_mut().for_each(|receiver| receiver.discard(socket));
            }
        }
        std::thread::sleep((start.elapsed() / 8).clamp(CHECK_PAUSE, MAX_CHECK_PAUSE));
    }
}

struct Delivery {
    socket: Arc<DataSocket>,
    /// What is to be delivered. It is fixed once, since other threads may go on sending.
    len: Option<u64>,
    delivered: u64,
    last_delivery: Instant,
    host: HostWatch,
    has_warned: bool,
}

impl Delivery {
    /// Says whether there is a reason to wait.
    fn attend(&mut self) -> bool {
        let socket = &*self.socket;
        let info = sys::Info::of(&socket.stream);
        if socket.is_peer_gone() || !info.is_open() {
            return false;
        }
        let Some(mut sender) = socket.try_sender() else {
            return self.last_delivery.elapsed() < LOCK_TIME;
        };
        // The memory of an unfinished send may have gone with `main`.
        sender.has_stopped |= sender.outbox.has_loans();
        let is_first = self.len.is_none();
        let len = *self.len.get_or_insert_with(|| match sender.has_stopped {
            true => sender.outbox.sent_bytes(),
            false => sender.outbox.total_bytes(),
        });
        sender.write(socket);
        let delivered = sender.delivered_bytes(socket);
        if std::mem::replace(&mut self.delivered, delivered) != delivered {
            self.last_delivery = Instant::now();
        }
        if delivered >= len {
            return false;
        }
        if is_first {
            socket.tell_peer(Control::Drain { len });
        }
        drop(sender);
        let stalled_for = self.last_delivery.elapsed();
        if stalled_for > WARN_AFTER && !std::mem::replace(&mut self.has_warned, true) {
            let bytes = len - delivered;
            rucx_ucs::log!(
                warn,
                "waiting to exit until a tcp peer takes the last {bytes} bytes; it may be stopped"
            );
        }
        !self.host.is_lost(socket, stalled_for)
    }
}
