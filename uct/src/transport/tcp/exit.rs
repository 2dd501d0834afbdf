//! Delivering completed sends when the process exits with connections still open.
//!
//! Once a process has exited, any data from the peer makes the kernel reset the connection and drop
//! the unsent bytes. So `exit` asks each peer that is behind to drain its socket, and waits until
//! its host has them all. A peer that is stopped is alive, so only its end or the silence of its
//! host ends this early.
#![allow(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::control::Control;
use super::data_socket::{DataSocket, OPEN, OpenSockets};
use super::linger::HostWatch;
use super::sys;

const CHECK_PAUSE: Duration = Duration::from_micros(250);
/// How long a peer may read nothing before a warning says why the process has not exited.
const WARN_AFTER: Duration = Duration::from_secs(10);
/// How long a peer may read nothing before this process starts to discard its own input.
const DISCARD_AFTER: Duration = Duration::from_secs(1);
const MAX_CHECK_PAUSE: Duration = Duration::from_millis(10);
/// How long to try for the list's lock. A signal handler that exits may have interrupted its holder.
const LOCK_TIME: Duration = Duration::from_secs(1);

/// Unlike an `atexit` handler, this runs after all of the program's own, which may still send.
#[used]
// SAFETY: the section holds pointers to C functions that take no arguments.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    if let Some(sockets) = OPEN.get() {
        rucx_ucs::unwind::contain(|| deliver_all(sockets));
    }
}

fn deliver_all(sockets: &OpenSockets) {
    let start = Instant::now();
    let open: Vec<_> = loop {
        match sockets.try_lock() {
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
        deliveries.retain_mut(Delivery::advance);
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
    /// Advances the delivery, and returns whether to keep waiting.
    fn advance(&mut self) -> bool {
        let socket = &*self.socket;
        let info = sys::Info::of(&socket.stream);
        if socket.is_peer_gone() || !info.is_open() {
            return false;
        }
        let Some(mut sender) = socket.try_sender() else {
            return self.last_delivery.elapsed() < LOCK_TIME;
        };
        // The buffer of an unfinished send may have been freed when `main` returned.
        sender.has_stopped |= sender.outbox.has_user_buffers();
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
            socket.send_control(Control::Drain { len });
        }
        drop(sender);
        let stalled_for = self.last_delivery.elapsed();
        if stalled_for > WARN_AFTER && !std::mem::replace(&mut self.has_warned, true) {
            let bytes = len - delivered;
            rucx_ucs::log!(
                warn,
                "waiting to exit until a tcp peer reads the last {bytes} bytes; it may be stopped"
            );
        }
        !self.host.is_lost(socket, stalled_for)
    }
}
