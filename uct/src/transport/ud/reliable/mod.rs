//! Reliable, ordered delivery over datagrams that may be lost, repeated or reordered.
//!
//! No I/O happens here and there is no clock: the caller passes in datagrams and the time, and
//! collects what to transmit. Each message is delivered exactly once, in order.
//!
//! Silence alone never fails a channel, because a peer that does not call `progress` is alive.
//! A stalled sender asks over the control connection instead: see [`TimeoutAction`].

mod congestion;
mod header;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

pub(super) use self::header::{HEADER_LEN, Header};
use self::receiver::Receiver;
use self::sender::Sender;
pub(super) use self::sender::{TimeoutAction, Violation};

/// The most messages that may be unacknowledged: one for each bit of a selective acknowledgement.
pub(super) const WINDOW: usize = u64::BITS as usize;

/// What one side of a channel sends the other at wire-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ChannelParams {
    /// What datagrams for this side must carry. It is never reused, so those of an earlier
    /// connection or process match nothing.
    pub(super) label: u64,
    /// The sequence number of this side's first message.
    pub(super) first: u32,
}

/// Buffers that all of an interface's channels share, so that a steady stream allocates nothing.
#[derive(Debug)]
pub(super) struct Pool {
    spare: Vec<Vec<u8>>,
    buffer_len: usize,
    /// How many more messages that arrived early may be kept. Others are dropped and sent again.
    early_budget: usize,
}

impl Pool {
    const MAX_SPARE: usize = 16 * WINDOW;

    pub(super) fn new(buffer_len: usize, early_budget: usize) -> Self {
        Self { spare: Vec::with_capacity(Self::MAX_SPARE), buffer_len, early_budget }
    }

    /// A buffer that holds `bytes`.
    pub(super) fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut buffer = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(self.buffer_len));
        buffer.extend_from_slice(bytes);
        buffer
    }

    pub(super) fn give_back(&mut self, mut buffer: Vec<u8>) {
        if self.spare.len() < Self::MAX_SPARE {
            buffer.clear();
            self.spare.push(buffer);
        }
    }
}

/// Both directions between two endpoints.
#[derive(Debug)]
pub(super) struct ReliableChannel {
    label: u64,
    peer_label: u64,
    sender: Sender,
    receiver: Receiver,
    /// Room for a datagram that only acknowledges.
    bare: Header,
    /// How many more messages are accepted over the control connection, which has no other flow
    /// control.
    unacked_allowed: usize,
}

impl ReliableChannel {
    pub(super) fn new(
        ours: ChannelParams,
        theirs: ChannelParams,
        failure_timeout: Duration,
    ) -> Self {
        Self {
            label: ours.label,
            peer_label: theirs.label,
            sender: Sender::new(ours.first, failure_timeout),
            receiver: Receiver::new(theirs.first),
            bare: Header::default(),
            unacked_allowed: WINDOW,
        }
    }

    /// How many messages are queued or on their way. [`send`](Self::send) needs fewer than
    /// [`WINDOW`].
    pub(super) fn unacknowledged(&self) -> usize {
        self.sender.unacknowledged()
    }

    /// How many messages [`poll_acknowledged`](Self::poll_acknowledged) has yet to count.
    pub(super) fn unreported(&self) -> usize {
        self.sender.unreported()
    }

    /// Queues the message, of at least one byte, that `write` appends to its argument.
    pub(super) fn send(&mut self, pool: &mut Pool, write: impl FnOnce(&mut Vec<u8>)) {
        let mut datagram = pool.copy(&[0; HEADER_LEN]);
        write(&mut datagram);
        debug_assert!(datagram.len() > HEADER_LEN, "an empty message looks like no message");
        self.sender.push(datagram);
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) has something.
    pub(super) fn wants_to_transmit(&self) -> bool {
        self.sender.is_ready() || self.receiver.owes_acknowledgement()
    }

    /// The next datagram to transmit. Each one acknowledges all that has arrived.
    pub(super) fn poll_transmit(&mut self, now: Instant) -> Option<&[u8]> {
        if !self.wants_to_transmit() {
            return None;
        }
        let mut header = Header::new(self.peer_label, self.receiver.acknowledge());
        let Some((stamp, datagram)) = self.sender.transmit(now) else {
            self.bare = header;
            return Some(self.bare.as_bytes());
        };
        header.set_stamp(stamp);
        datagram[..HEADER_LEN].copy_from_slice(header.as_bytes());
        Some(datagram)
    }

    /// Handles a datagram. If this returns true, `message` is the next one in order, and those from
    /// [`poll_early`](Self::poll_early) follow it.
    pub(super) fn handle_datagram(
        &mut self,
        now: Instant,
        header: &Header,
        message: &[u8],
        pool: &mut Pool,
    ) -> Result<bool, Violation> {
        if header.label() != self.label {
            return Ok(false);
        }
        self.sender.handle_acknowledgement(now, header.acknowledgement(), pool)?;
        Ok(!message.is_empty() && self.receiver.handle_message(header.stamp(), message, pool))
    }

    /// A message that had arrived early and is now next. Its buffer goes back to the pool.
    pub(super) fn poll_early(&mut self, pool: &mut Pool) -> Option<Vec<u8>> {
        self.receiver.poll_early(pool)
    }

    /// How many messages, oldest first, have been acknowledged since the last call.
    pub(super) fn poll_acknowledged(&mut self) -> usize {
        self.sender.poll_acknowledged()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout). An idle channel has no deadline.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.sender.deadline()
    }

    /// Schedules a retransmission if the deadline has passed.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> Option<TimeoutAction> {
        self.sender.handle_timeout(now)
    }

    /// The sequence number of the next message to deliver, which acknowledges all before it.
    pub(super) fn cumulative_ack(&self) -> u32 {
        self.receiver.next()
    }

    /// Handles the peer's [`cumulative_ack`](Self::cumulative_ack), which came over the control connection.
    pub(super) fn handle_cumulative_ack(
        &mut self,
        now: Instant,
        cumulative_ack: u32,
        pool: &mut Pool,
    ) -> Result<(), Violation> {
        self.sender.handle_cumulative_ack(now, cumulative_ack, pool)
    }

    /// Notes that the peer's worker, asked after [`TimeoutAction::Stalled`], is polling for datagrams.
    pub(super) fn handle_peer_polling(&mut self) {
        self.sender.handle_peer_polling();
    }

    /// The unacknowledged messages with their sequence numbers, for a side that is closing to send
    /// in some other way.
    pub(super) fn unacked_messages(&self) -> impl Iterator<Item = (u32, &[u8])> {
        self.sender
            .unacked_messages()
            .map(|(sequence, datagram)| (sequence, &datagram[HEADER_LEN..]))
    }

    /// Handles one of the peer's [`unacked_messages`](Self::unacked_messages). The result is as for
    /// a datagram.
    pub(super) fn handle_unacked(
        &mut self,
        sequence: u32,
        message: &[u8],
        pool: &mut Pool,
    ) -> bool {
        let Some(left) = self.unacked_allowed.checked_sub(1) else { return false };
        self.unacked_allowed = left;
        self.receiver.handle_message(header::Stamp { sequence, serial: sequence }, message, pool)
    }

    /// Returns what the channel holds to the pool.
    pub(super) fn close(self, pool: &mut Pool) {
        self.receiver.close(pool);
    }
}

/// How far `later` is past `earlier`, negative if it is before. Sequence numbers wrap around.
fn distance(earlier: u32, later: u32) -> i32 {
    later.wrapping_sub(earlier).cast_signed()
}
