//! The receiving half of a data socket. It also reads on behalf of a busy worker, and distinguishes
//! a complete stream from a truncated one.
//!
//! A peer that flushes, closes or exits waits until this host has its bytes, and the kernel's buffer
//! may not hold them all. So while a peer waits and the worker does not read, a timer moves them to
//! the [spill](super::spill), which the worker's reads empty first.

use std::time::{Duration, Instant};

use rucx_ucs::net::{keep_alive, reset_on_close};
use rucx_ucs::{Error, Status};

use super::control::Control;
use super::socket::{MAX_PAUSE, Socket, TAKEOVER_DELAY};
use super::spill::{Budget, Spill};
use super::sys::{self, Scatter};

/// The least wait for a peer's last bytes, since the control connection may have overtaken them.
const MIN_WAIT: Duration = Duration::from_millis(500);
/// A peer that sent no `Closing` has been killed or has timed out. Its last bytes get time for one
/// retransmission, and each that comes extends the wait.
const ABRUPT_END_WAIT: Duration = Duration::from_millis(250);
/// An outage may start up to a second after one keepalive reply, and end up to a second before the
/// next.
const PROBE_SLACK: Duration = Duration::from_millis(2100);
/// The most chunks that one run of the timer reads, so that other handlers get their turn.
const MAX_CHUNKS: usize = 16;

pub(super) struct Receiver {
    spill: Spill,
    /// The bytes that have been read from the kernel, by anyone.
    read_bytes: u64,
    /// That count at the timer's last run. If it has moved since, the worker is reading.
    checked_bytes: u64,
    /// What the peer's `Drain` asks for.
    wanted_bytes: Option<u64>,
    /// The byte count in the peer's `Closing`. It stays zero for a peer that closed without having
    /// sent data.
    final_bytes: u64,
    peer_silence: Option<Duration>,
    last_wait: Option<LastWait>,
    /// Whether the stream counts as ended once it is empty.
    has_timed_out: bool,
    is_closed: bool,
    /// Whether bytes have been dropped, so that nothing after them may be read.
    has_gap: bool,
    pause: Duration,
}

/// The wait for the last bytes of a peer whose control connection has ended.
struct LastWait {
    /// `None` if the failure timeout is beyond the clock.
    deadline: Option<Instant>,
    signs_of_life: u64,
}

impl Receiver {
    pub(super) fn new(budget: Budget) -> Self {
        Self {
            spill: Spill::new(budget),
            read_bytes: 0,
            checked_bytes: 0,
            wanted_bytes: None,
            final_bytes: 0,
            peer_silence: None,
            last_wait: None,
            has_timed_out: false,
            is_closed: false,
            has_gap: false,
            pause: TAKEOVER_DELAY,
        }
    }

    /// `None` if there is nothing yet, and zero at the end of the stream.
    #[inline]
    pub(super) fn read(
        &mut self,
        socket: &Socket,
        buffer: &mut [u8],
    ) -> nix::Result<Option<usize>> {
        if self.spill.is_empty() && !self.has_gap {
            return Ok(self.note_read(socket, sys::read(&socket.stream, buffer)?));
        }
        let mut scatter = Scatter::default();
        scatter.push(buffer.into());
        self.read_scattered(socket, &mut scatter)
    }

    /// As [`read`](Self::read).
    pub(super) fn read_scattered(
        &mut self,
        socket: &Socket,
        scatter: &mut Scatter<'_>,
    ) -> nix::Result<Option<usize>> {
        if self.has_gap {
            return Ok(None);
        }
        if self.spill.is_empty() {
            return Ok(self.note_read(socket, scatter.read(&socket.stream)?));
        }
        Ok(Some(self.spill.take(|bytes| scatter.copy_from(bytes))))
    }

    #[inline(always)]
    fn note_read(&mut self, socket: &Socket, bytes: Option<usize>) -> Option<usize> {
        if let Some(len) = bytes {
            self.read_bytes += len as u64;
            socket.note_traffic();
        }
        bytes.or(self.has_timed_out.then_some(0))
    }

    /// Whether a read has something to report that epoll does not know of.
    pub(super) fn has_backlog(&self) -> bool {
        !self.spill.is_empty() || self.has_timed_out
    }

    /// The error for a stream that has ended, given why the control connection did. A goodbye
    /// counts as an orderly close only if every byte arrived.
    pub(super) fn final_status(&self, error: Error) -> Error {
        let (read, sent) = (self.read_bytes, self.final_bytes);
        if error.status() != Status::NotConnected || read == sent {
            return error;
        }
        let cause = format!(
            "the peer closed the connection, but {read} of its {sent} bytes arrived; check the network"
        );
        Error::new(Status::ConnectionReset, cause)
    }

    /// Stops reading for the worker, which has closed the connection.
    pub(super) fn close(&mut self) {
        self.spill.clear();
        self.is_closed = true;
    }

    /// Drops what has come, for a process that exits. Its other threads find nothing more to read.
    pub(super) fn discard(&mut self, socket: &Socket) {
        self.close();
        self.has_gap = true;
        sys::discard_input(&socket.stream);
    }

    pub(super) fn on_drain(&mut self, socket: &Socket, len: u64) {
        self.wanted_bytes = self.wanted_bytes.max(Some(len));
        self.answer_drain(socket);
        if self.wanted_bytes.is_some() {
            self.start_timer(socket);
        }
    }

    pub(super) fn on_closing(&mut self, len: u64, silence: Duration) {
        (self.final_bytes, self.peer_silence) = (len, Some(silence));
    }

    /// Starts the wait for the last bytes. They can come only from a peer that closed or died, and
    /// not after a timeout.
    pub(super) fn on_link_ended(
        &mut self,
        socket: &Socket,
        error: Option<&Error>,
        silence: Duration,
    ) {
        self.wanted_bytes = None;
        if error.is_some_and(|error| error.status() == Status::EndpointTimeout) {
            reset_on_close(&socket.stream);
        }
        if error.is_some_and(|error| error.status() != Status::ConnectionReset) {
            return;
        }
        sys::acknowledge_now(&socket.stream);
        // The answers to probes show that the peer's host is still there.
        match keep_alive(&socket.stream, socket.failure_timeout) {
            Ok(()) => sys::probe_every_second(&socket.stream),
            Err(error) => rucx_ucs::log!(debug, %error, "cannot probe a closing tcp connection"),
        }
        // The failure timeout continues from the longer of the two sides' silences.
        let left = match self.peer_silence {
            Some(theirs) => max_silence(socket).saturating_sub(silence.max(theirs)).max(MIN_WAIT),
            None => ABRUPT_END_WAIT,
        };
        self.last_wait = Some(LastWait {
            deadline: Instant::now().checked_add(left),
            signs_of_life: sys::Info::of(&socket.stream).signs_of_life(),
        });
        self.start_timer(socket);
    }

    fn start_timer(&mut self, socket: &Socket) {
        (self.checked_bytes, self.pause) = (self.read_bytes, TAKEOVER_DELAY);
        socket.receive_timer.fire_at(Instant::now() + TAKEOVER_DELAY);
    }

    pub(super) fn on_timer(&mut self, socket: &Socket) {
        if self.is_closed {
            return;
        }
        self.answer_drain(socket);
        if self.read_bytes == self.checked_bytes && self.is_awaited() {
            self.drain(socket);
            self.answer_drain(socket);
        }
        let moved = std::mem::replace(&mut self.checked_bytes, self.read_bytes) != self.read_bytes;
        self.review_last_wait(socket, moved);
        if self.is_awaited() {
            self.pause = if moved { TAKEOVER_DELAY } else { MAX_PAUSE.min(2 * self.pause) };
            let due = Instant::now() + self.pause;
            let deadline = self.last_wait.as_ref().and_then(|wait| wait.deadline);
            socket.receive_timer.fire_at(deadline.map_or(due, |deadline| due.min(deadline)));
        }
    }

    fn is_awaited(&self) -> bool {
        self.wanted_bytes.is_some() || self.last_wait.is_some()
    }

    fn drain(&mut self, socket: &Socket) {
        for _ in 0..MAX_CHUNKS {
            // The kernel has all that will come once the peer's end is closed.
            if !sys::Info::of(&socket.stream).is_open() {
                break;
            }
            match self.spill.fill(&socket.stream, sys::unread_bytes(&socket.stream)) {
                0 => break,
                len => self.read_bytes += len as u64,
            }
            socket.notify_worker();
        }
    }

    fn answer_drain(&mut self, socket: &Socket) {
        let has_come =
            |&mut len: &mut u64| self.read_bytes + sys::unread_bytes(&socket.stream) as u64 >= len;
        if self.wanted_bytes.take_if(has_come).is_some() {
            sys::acknowledge_now(&socket.stream);
            socket.send_control(Control::Drained);
        }
    }

    fn review_last_wait(&mut self, socket: &Socket, has_read: bool) {
        let Some(wait) = &mut self.last_wait else { return };
        let (now, info) = (Instant::now(), sys::Info::of(&socket.stream));
        let signs_of_life = info.signs_of_life();
        if std::mem::replace(&mut wait.signs_of_life, signs_of_life) != signs_of_life {
            wait.deadline = now.checked_add(max_silence(socket));
            sys::acknowledge_now(&socket.stream);
        } else if has_read || sys::unread_bytes(&socket.stream) > 0 {
            // This side's full buffer may be what kept the peer silent.
            let later = now.checked_add(socket.failure_timeout / 2);
            wait.deadline = wait.deadline.zip(later).map(|(deadline, later)| deadline.max(later));
        }
        if !info.is_open() {
            self.last_wait = None;
        } else if wait.deadline.is_some_and(|deadline| deadline <= now) {
            (self.last_wait, self.has_timed_out) = (None, true);
            socket.notify_worker();
        }
    }
}

fn max_silence(socket: &Socket) -> Duration {
    socket.failure_timeout.saturating_add(PROBE_SLACK)
}
