//! The parts of a data socket that its sender and its receiver both use, with no lock.

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rucx_ucs::Timer;
use rucx_ucs::fork::CloseOnFork;

use super::control::Control;
use super::sys;
use crate::link::WeakLink;

/// How long the async thread leaves work to the worker.
pub(super) const TAKEOVER_DELAY: Duration = Duration::from_millis(1);
/// A timer that finds nothing to do doubles its pause, up to this.
pub(super) const MAX_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Socket {
    pub(super) stream: CloseOnFork<TcpStream>,
    pub(super) link: WeakLink,
    pub(super) failure_timeout: Duration,
    pub(super) send_timer: Timer,
    pub(super) receive_timer: Timer,
    /// Whether the control connection has ended, other than by this side's close.
    is_peer_gone: AtomicBool,
    /// Whether the worker has a notice that it has not read.
    has_notice: AtomicBool,
    /// Whether the link's watchdog counts this socket's traffic as a sign of life.
    is_watched: AtomicBool,
}

impl Socket {
    pub(super) fn new(
        stream: CloseOnFork<TcpStream>,
        link: WeakLink,
        failure_timeout: Duration,
        [send_timer, receive_timer]: [Timer; 2],
    ) -> Self {
        let (is_peer_gone, has_notice, is_watched) = Default::default();
        Self {
            stream,
            link,
            failure_timeout,
            send_timer,
            receive_timer,
            is_peer_gone,
            has_notice,
            is_watched,
        }
    }

    pub(super) fn note_peer_gone(&self) {
        self.is_peer_gone.store(true, Ordering::Relaxed);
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

    pub(super) fn stop_watching(&self) {
        self.is_watched.store(false, Ordering::Relaxed);
    }

    /// How long the peer's host has been silent on this socket.
    pub(super) fn silence(&self) -> Duration {
        sys::Info::of(&self.stream).silence()
    }

    /// How long the peer's host has been silent on both connections.
    pub(super) fn total_silence(&self) -> Duration {
        self.link.silence().min(self.silence())
    }

    /// Sends a packet on the control connection, if that is still up.
    pub(super) fn send_control(&self, control: Control) {
        if let Err(error) = self.link.send(control.pack()) {
            rucx_ucs::log!(debug, %error, ?control, "cannot send a control packet to a tcp peer");
        }
    }

    /// Makes the worker check this connection, and wakes it if it sleeps.
    pub(super) fn notify_worker(&self) {
        if !self.has_notice.swap(true, Ordering::SeqCst) {
            self.link.notify(Box::new(()));
        }
    }

    /// The worker calls this before it checks the connection.
    pub(super) fn take_notice(&self) {
        self.has_notice.store(false, Ordering::SeqCst);
    }
}
