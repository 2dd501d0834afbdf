//! The sending half of a data socket: when queued bytes go to the kernel, and whether the peer's
//! host has acknowledged them.
//!
//! A timer is set while bytes are queued or a flush waits. It writes for a worker that has not
//! tried for a millisecond, and asks a peer that is behind to drain its socket.

use std::time::{Duration, Instant};

use super::bulk::Bulk;
use super::coalescing::Coalescing;
use super::common::Common;
use super::control::Control;
use super::frame::{Head, Operation};
use super::outbox::{COALESCE_BYTES, Outbox};
use super::socket::{MAX_PAUSE, Socket, TAKEOVER_DELAY};
use super::sys;
use crate::Span;

/// From this size on, a frame that is written at once is not copied first.
const WRITE_THROUGH_BYTES: usize = 4 << 10;
/// Beyond this size, a zcopy operation goes as a stream, which spares the receiver a copy.
const UNSTREAMED_BYTES: usize = 64 << 10;
/// The longest timer interval while the worker itself keeps retrying a full socket.
const MAX_STANDBY_PAUSE: Duration = Duration::from_millis(8);

pub(super) struct Sender {
    pub(super) outbox: Outbox,
    pub(super) coalescing: Coalescing,
    pub(super) is_batching: bool,
    /// Whether nothing more is to be written.
    pub(super) has_stopped: bool,
    /// What the oldest flush waits for the peer's host to acknowledge.
    pub(super) awaited: Option<Awaited>,
    /// Whether a `Drain` is unanswered. Only one is outstanding, so they do not pile up at a
    /// stopped peer.
    is_asking: bool,
    /// The pause that the timer is set for, if it is set.
    pause: Option<Duration>,
}

#[derive(Clone, Copy)]
pub(super) enum Awaited {
    /// Bytes that are still in the outbox.
    Unwritten,
    /// The first this many bytes of the socket.
    Bytes(u64),
}

impl Sender {
    pub(super) fn new() -> Self {
        Self {
            outbox: Outbox::default(),
            coalescing: Coalescing::new(Instant::now()),
            is_batching: false,
            has_stopped: false,
            awaited: None,
            is_asking: false,
            pause: None,
        }
    }

    /// Whether anything may be written. A write to a socket that the peer has closed would make its
    /// kernel drop what it has yet to send us.
    #[inline]
    pub(super) fn can_write(&self, socket: &Socket) -> bool {
        !self.has_stopped && !socket.is_peer_gone()
    }

    /// Whether bytes are queued that can still be written.
    #[inline]
    pub(super) fn has_more(&self, socket: &Socket) -> bool {
        !self.outbox.is_written() && self.can_write(socket)
    }

    /// Writes what is queued, and says whether the kernel took anything.
    pub(super) fn write(&mut self, socket: &Socket) -> bool {
        if !self.has_more(socket) {
            return false;
        }
        let outcome = self.outbox.write(&socket.stream);
        self.note_write(socket, outcome.map(drop));
        outcome == Ok(true)
    }

    /// How many of the bytes ever written the peer's host has acknowledged.
    pub(super) fn delivered_bytes(&self, socket: &Socket) -> u64 {
        self.outbox.sent_bytes().saturating_sub(sys::unacknowledged_bytes(&socket.stream))
    }

    /// Whether the peer's host has all that was ever queued.
    pub(super) fn is_delivered(&self, socket: &Socket) -> bool {
        self.outbox.is_written() && sys::unacknowledged_bytes(&socket.stream) == 0
    }

    /// Whether this `progress` is to leave what is queued for a later one.
    pub(super) fn is_coalescing(&mut self, common: &Common) -> bool {
        if common.is_armed {
            self.coalescing.note_pause();
        }
        self.coalescing.holds_through(common.round, Instant::now)
            && !self.outbox.is_written()
            && !self.outbox.is_stalled()
            && !self.outbox.has_streams()
    }

    /// Sends a frame with `len` inline bytes, now or soon.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        socket: &Socket,
        common: &mut Common,
        operation: Operation,
        inline: &[Span<'_>],
        len: usize,
    ) {
        let head = Head::new(operation, len, None);
        if self.should_wait(common, len) {
            self.outbox.push(&mut common.queues, &head, inline);
        } else {
            self.send_now(socket, common, &head, inline, len);
        }
    }

    /// Sends `prefix` and `payload` in one frame if they fit, and otherwise `payload` as a stream.
    pub(super) fn send_zcopy(
        &mut self,
        socket: &Socket,
        common: &mut Common,
        operation: Operation,
        prefix: &[u8],
        payload: &[Span<'static>],
    ) {
        let len = payload.iter().map(Span::len).sum::<usize>();
        if prefix.len() + len <= UNSTREAMED_BYTES {
            let mut pieces = smallvec::SmallVec::<[Span<'_>; 17]>::new();
            pieces.push(prefix.into());
            pieces.extend_from_slice(payload);
            return self.send(socket, common, operation, &pieces, prefix.len() + len);
        }
        let head = Head::new(operation, prefix.len(), Some(len));
        self.outbox.push(&mut common.queues, &head, &[prefix.into()]);
        self.outbox.push_stream(Bulk::of_user(payload, len));
        if !self.outbox.is_stalled() && !self.is_batching {
            self.write(socket);
            self.outbox.release(&mut common.queues);
        }
    }

    /// Sets the timer, if data is queued or a flush waits. Under load it is set already.
    #[inline(always)]
    pub(super) fn ensure_timer(&mut self, socket: &Socket, common: &mut Common) {
        if self.pause != Some(TAKEOVER_DELAY)
            && (!self.outbox.is_written() || self.awaited.is_some())
        {
            self.set_timer(socket, common);
        }
    }

    #[inline(never)]
    fn set_timer(&mut self, socket: &Socket, common: &mut Common) {
        // Keep a longer interval while only the peer can make progress.
        let waits_for_peer = self.outbox.is_stalled() || self.outbox.is_written();
        if (self.pause.is_none() || !waits_for_peer) && self.can_write(socket) {
            self.pause = Some(TAKEOVER_DELAY);
            socket.send_timer.fire_at(common.next_tick());
        }
    }

    /// Notes a new flush, and resets the timer to its shortest interval.
    pub(super) fn begin_flush(&mut self) {
        self.coalescing.note_pause();
        self.pause.take_if(|pause| *pause != TAKEOVER_DELAY);
    }

    pub(super) fn on_timer(&mut self, socket: &Socket) {
        let (now, pause) = (Instant::now(), self.pause.take().unwrap_or(TAKEOVER_DELAY));
        // Half the delay, since the timer was set soon after the worker's last write.
        let is_worker_away = now - self.coalescing.last_write() >= TAKEOVER_DELAY / 2;
        let moved = is_worker_away && self.write(socket);
        if moved {
            socket.notify_worker();
        }
        self.check_delivery(socket);
        if !self.can_write(socket) || self.outbox.is_written() && self.awaited.is_none() {
            return;
        }
        let is_coalescing = !self.outbox.is_written() && !self.outbox.is_stalled();
        let longest = if is_worker_away { MAX_PAUSE } else { MAX_STANDBY_PAUSE };
        let pause = if moved || is_coalescing { TAKEOVER_DELAY } else { longest.min(2 * pause) };
        self.pause = Some(pause);
        socket.send_timer.fire_at(now + pause);
    }

    /// Handles `Drained`: the peer has read the requested bytes, so there may be room, or a flush
    /// may be complete.
    pub(super) fn on_drained(&mut self, socket: &Socket) {
        self.is_asking = false;
        if self.awaited.is_some() {
            self.pause = Some(TAKEOVER_DELAY);
            socket.send_timer.fire_at(Instant::now() + TAKEOVER_DELAY);
            socket.notify_worker();
        }
    }

    fn check_delivery(&mut self, socket: &Socket) {
        let Some(awaited) = self.awaited else { return };
        let delivered = self.delivered_bytes(socket);
        if matches!(awaited, Awaited::Bytes(len) if len <= delivered)
            || delivered == self.outbox.sent_bytes() && self.outbox.is_written()
        {
            self.awaited = None;
            socket.notify_worker();
        } else if !std::mem::replace(&mut self.is_asking, true) {
            socket.send_control(Control::Drain { len: self.outbox.sent_bytes() });
        }
    }

    #[inline(always)]
    fn should_wait(&mut self, common: &Common, len: usize) -> bool {
        let is_holding = !self.outbox.is_written();
        let may_wait = self.coalescing.holds_operation(common.round, is_holding, Instant::now)
            && !common.is_armed;
        if self.outbox.is_stalled() {
            return true;
        }
        self.outbox.unsent_bytes() + 2 * len < COALESCE_BYTES && (self.is_batching || may_wait)
    }

    fn send_now(
        &mut self,
        socket: &Socket,
        common: &mut Common,
        head: &Head,
        inline: &[Span<'_>],
        len: usize,
    ) {
        if len > COALESCE_BYTES / 4 {
            self.write(socket);
        }
        if len >= WRITE_THROUGH_BYTES && self.outbox.is_written() && self.can_write(socket) {
            let outcome =
                self.outbox.write_through(&mut common.queues, &socket.stream, head, inline);
            self.note_write(socket, outcome);
        } else {
            self.outbox.push(&mut common.queues, head, inline);
            self.write(socket);
            self.outbox.release(&mut common.queues);
        }
    }

    fn note_write(&mut self, socket: &Socket, outcome: nix::Result<()>) {
        self.coalescing.note_write(Instant::now());
        socket.note_traffic();
        if let Err(errno) = outcome {
            rucx_ucs::log!(debug, %errno, "cannot write to a tcp peer");
            self.has_stopped = true;
            // If the peer closed the socket itself, its goodbye is on the way and takes precedence.
            socket.send_control(Control::Lost);
        }
    }
}
