//! Failure detection for the host at the other end of a TCP connection.
//!
//! An outage shorter than the failure timeout must be survived, whenever it starts. It may start up
//! to one probe interval after the last sign of life, so a connection fails only when a probe that
//! left more than *timeout + interval* after that sign has had no answer.
//!
//! TCP keepalive monitors an idle connection, so the process needs no wake-up. Keepalive cannot
//! monitor a busy one: unacknowledged bytes suspend it, and it does not see traffic on the peer's
//! other sockets. A [`Watchdog`] takes over until the connection is idle again.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};

use super::sys;
use crate::{Error, Result, Status};

const SECOND: Duration = Duration::from_secs(1);
/// The most keepalive probes that the kernel counts.
const MAX_PROBES: u32 = 127;
/// With no failure timeout, probes last about as long as TCP's own retransmissions.
const UNLIMITED: Probes = Probes { interval_seconds: 60, count: 15 };
/// TCP's own maximum retransmission timeout.
const TCP_MAX_BACKOFF: Duration = Duration::from_secs(120);
/// How long a probe's answer may take, and the time between two checks near the end.
const ANSWER_TIME: Duration = Duration::from_millis(200);
/// How long extra probes are sent before the connection fails.
const LAST_PROBES_TIME: Duration = Duration::from_millis(700);
/// How soon after a write to see whether the kernel could send it.
const FIRST_CHECK: Duration = Duration::from_secs(3);
/// Fewer bytes than this never fill a peer's receive window.
const WITHIN_WINDOW: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Probes {
    interval_seconds: u32,
    count: u32,
}

impl Probes {
    /// One probe more than an outage shorter than `timeout` can lose, a second apart if possible.
    fn of(timeout: Duration) -> Self {
        let Ok(seconds) = u32::try_from(timeout.as_millis().div_ceil(1000)) else {
            return UNLIMITED;
        };
        let interval_seconds = seconds.div_ceil(MAX_PROBES - 1).max(1);
        Self { interval_seconds, count: seconds.div_ceil(interval_seconds) + 1 }
    }
}

/// Makes the kernel probe `socket` while it is idle, and fail it after an outage of `timeout`.
///
/// `Duration::MAX` stands for as long as TCP waits, which is about a quarter of an hour.
pub fn keep_alive(socket: &impl AsFd, timeout: Duration) -> Result<()> {
    let Probes { interval_seconds, count } = Probes::of(timeout);
    let set = || {
        setsockopt(socket, sockopt::TcpKeepIdle, &interval_seconds)?;
        setsockopt(socket, sockopt::TcpKeepInterval, &interval_seconds)?;
        setsockopt(socket, sockopt::TcpKeepCount, &count)?;
        setsockopt(socket, sockopt::KeepAlive, &true)
    };
    set().map_err(|errno| Error::os("turn on TCP keepalive", errno))
}

/// Monitors a TCP connection while it is in use.
///
/// Its owner reports each write, and calls [`check`](Self::check) when that is [due](Self::due).
#[derive(Debug)]
pub struct Watchdog {
    timeout: Duration,
    mode: WatchMode,
    /// The kernel's maximum retransmission timeout for the socket.
    max_backoff: Duration,
    /// The bytes written since all were last seen to be acknowledged.
    written: usize,
    due: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WatchMode {
    /// TCP keepalive monitors the connection.
    Idle,
    /// The kernel retransmits every second, and gives up only long after the watchdog would.
    Active,
    /// Data may be waiting for a slow reader, so no `TCP_USER_TIMEOUT` is set. The kernel gives up
    /// after a number of retries, which are spread over the failure timeout.
    Backlogged,
}

impl Watchdog {
    /// Turns on [keepalive](keep_alive) for `socket`.
    pub fn start(socket: &impl AsFd, timeout: Duration) -> Result<Self> {
        keep_alive(socket, timeout)?;
        let mut watchdog = Self {
            timeout,
            mode: WatchMode::Idle,
            max_backoff: TCP_MAX_BACKOFF,
            written: 0,
            due: None,
        };
        // Reset the socket options, which `DialTimeout` may have changed during a slow handshake.
        watchdog.configure(socket.as_fd());
        Ok(watchdog)
    }

    /// When to [check](Self::check) next. `None` while the connection is idle.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Notes traffic with the peer that has needed no write to `socket`.
    pub fn note_traffic(&mut self, socket: &impl AsFd) {
        if self.mode == WatchMode::Idle && self.timeout != Duration::MAX {
            self.enter(socket.as_fd(), WatchMode::Active);
            let silence = sys::TcpInfo::of(socket.as_fd()).silence();
            self.check_within(self.latest_recovery().saturating_sub(silence));
        }
    }

    /// Notes that `bytes` were written to `socket`.
    pub fn note_write(&mut self, socket: &impl AsFd, bytes: usize) {
        if self.timeout == Duration::MAX {
            return;
        }
        self.note_traffic(socket);
        self.written = self.written.saturating_add(bytes);
        if self.written > WITHIN_WINDOW {
            self.enter(socket.as_fd(), WatchMode::Backlogged);
        }
        self.check_within(FIRST_CHECK);
    }

    /// Fails if the peer's host has failed. `elsewhere` is how long its other sockets have been
    /// silent.
    pub fn check(&mut self, socket: &impl AsFd, elsewhere: Duration) -> Result<()> {
        let socket = socket.as_fd();
        if self.due.take().is_none() {
            return Ok(());
        }
        let (info, has_queue) = (sys::TcpInfo::of(socket), sys::has_unacknowledged(socket));
        let silence = info.silence().min(elsewhere);
        let has_failed = if !has_queue {
            self.written = 0;
            if info.silence() < self.interval() + ANSWER_TIME {
                self.enter(socket, WatchMode::Idle);
                return Ok(());
            }
            self.enter(socket, WatchMode::Active);
            if silence >= self.latest_recovery() {
                // Setting this anew sends a probe that is overdue.
                _ = setsockopt(&socket, sockopt::TcpKeepIdle, &self.probes().interval_seconds);
            }
            silence >= self.latest_recovery() + LAST_PROBES_TIME
        } else if info.is_awaiting_acknowledgement() {
            let (since_try, backoff) = (info.since_last_send(), info.retransmission_timeout());
            let was_tried = silence.saturating_sub(since_try) >= self.latest_recovery();
            // With no route, retransmissions do not show in `TCP_INFO`.
            was_tried && since_try >= ANSWER_TIME
                || silence >= self.latest_recovery() + backoff.max(SECOND) + ANSWER_TIME
        } else {
            // The window is full, or there is no route. Only the kernel's window probes go out.
            self.enter(socket, WatchMode::Backlogged);
            let backoff = info.probe_backoff().min(self.max_backoff).max(SECOND);
            info.unanswered_probes() > 1 && silence >= self.timeout + 2 * backoff + ANSWER_TIME
        };
        if has_failed {
            return Err(self.timed_out(silence));
        }
        let left = self.latest_recovery().saturating_sub(silence);
        let pause = if has_queue { left.min(FIRST_CHECK) } else { left };
        self.check_within(if pause.is_zero() { ANSWER_TIME / 2 } else { pause });
        Ok(())
    }

    /// Turns a reset that comes after more than the failure timeout of `silence` into a timeout.
    /// With loss in one direction only, the peer may time out first and send that reset.
    pub fn explain(&self, error: Error, silence: Duration) -> Error {
        let is_late_reset = error.status() == Status::ConnectionReset
            && silence.saturating_sub(SECOND / 2) > self.timeout;
        if is_late_reset { self.timed_out(silence) } else { error }
    }

    fn timed_out(&self, silence: Duration) -> Error {
        let cause = format!(
            "the peer's host has stopped answering: it has been silent for {silence:.1?}, and \
             RUCX_FAILURE_TIMEOUT is {:?}",
            self.timeout
        );
        Error::new(Status::EndpointTimeout, cause)
    }

    fn probes(&self) -> Probes {
        Probes::of(self.timeout)
    }

    /// The keepalive interval, plus the few percent by which the kernel rounds timers up.
    fn interval(&self) -> Duration {
        Duration::from_millis(1050) * self.probes().interval_seconds
    }

    /// The length of silence by which any outage that must be survived has ended.
    fn latest_recovery(&self) -> Duration {
        self.timeout + self.interval()
    }

    fn check_within(&mut self, pause: Duration) {
        let due = super::after(pause);
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    fn enter(&mut self, socket: BorrowedFd<'_>, mode: WatchMode) {
        if std::mem::replace(&mut self.mode, mode) != mode {
            self.configure(socket);
        }
    }

    /// A socket that refuses these options has failed already, which reading it reports.
    fn configure(&mut self, socket: BorrowedFd<'_>) {
        let (limit, backoff) = match self.mode {
            WatchMode::Idle => (Duration::ZERO, TCP_MAX_BACKOFF),
            WatchMode::Active => (2 * self.latest_recovery() + 10 * SECOND, SECOND),
            WatchMode::Backlogged => (Duration::ZERO, self.latest_recovery() / usable_tries()),
        };
        let backoff = backoff.clamp(SECOND, TCP_MAX_BACKOFF);
        let limit_ms = u32::try_from(limit.as_millis()).unwrap_or(0);
        _ = setsockopt(&socket, sockopt::TcpUserTimeout, &limit_ms);
        self.max_backoff =
            sys::limit_backoff(socket, backoff).map_or(TCP_MAX_BACKOFF, |()| backoff);
    }
}

/// `tcp_retries2`, less the first few retries, which follow each other quickly.
fn usable_tries() -> u32 {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_retries2").unwrap_or_default();
    text.trim().parse().unwrap_or(15_u32).saturating_sub(5).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    #[test]
    fn one_probe_outlasts_any_outage_within_the_timeout() {
        for millis in [1, 999, 1000, 2500, 20_000, 126_000, 126_001, 3_600_000, 86_400_000] {
            let Probes { interval_seconds, count } = Probes::of(Duration::from_millis(millis));
            assert!(count <= MAX_PROBES && (interval_seconds == 1 || millis > 126_000));
            let span = u64::from((count - 1) * interval_seconds) * 1000;
            assert!((millis..millis + u64::from(interval_seconds) * 1000).contains(&span));
        }
        assert_eq!(Probes::of(Duration::MAX), UNLIMITED);
    }

    /// The calculation in `docs/reliability.md`.
    #[test]
    fn a_thousand_connections_outlast_a_minute_of_heavy_loss_by_default() {
        let Probes { interval_seconds, count } = Probes::of(Config::default().failure_timeout());
        let answered: f64 = 0.8 * 0.8;
        let runs = 2.0 * 1000.0 * 60.0 / f64::from(interval_seconds) * answered;
        assert!(runs * (1.0 - answered).powf(count.into()) < 1e-4);
    }
}
