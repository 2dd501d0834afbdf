//! A connection's send queue: copied frames, with zero-copy streams between them.
//!
//! A position counts the copied bytes ever queued, and one for each stream. A mark says what to
//! report once the kernel has everything before a position.

use std::collections::VecDeque;
use std::net::TcpStream;

use rucx_ucs::Status;

use super::bulk::Bulk;
use super::frame::{ByteRange, Head};
use super::pool::Pool;
use super::sys::{self, Gather, Written};
use crate::Span;

/// The queue is written once it holds this much. Each write ends in a short segment, which costs
/// the kernel nearly as much as a full one, and far more than copying a frame here.
pub(super) const COALESCE_BYTES: usize = 512 << 10;
/// New operations are refused beyond `COALESCE_BYTES` or any of these limits. Replies are bounded
/// by the peer's requests.
const MAX_STALLED_BYTES: usize = 128 << 10;
const MAX_STREAMS: usize = 256;
const MAX_MARKS: usize = 8192;
/// The most system calls in one `write`, so that it returns even if the peer keeps up.
const MAX_WRITES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    /// A message that `Event::Sent` is to count.
    Message,
    Token(u64),
    Reply,
}

#[derive(Default)]
pub(super) struct Queues {
    bytes: Vec<u8>,
    streams: VecDeque<(u64, Bulk)>,
    marks: VecDeque<(u64, Mark)>,
}

#[derive(Default)]
pub(super) struct Outbox {
    queues: Queues,
    /// How much of `queues.bytes` has been written.
    start: usize,
    queued: u64,
    written: u64,
    /// The bytes that the kernel has taken, those of streams included.
    sent_bytes: u64,
    /// Whether the kernel had no room at the last try.
    is_stalled: bool,
}

impl Outbox {
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.unsent_bytes() < if self.is_stalled { MAX_STALLED_BYTES } else { COALESCE_BYTES }
            && self.queues.marks.len() < MAX_MARKS
            && self.queues.streams.len() < MAX_STREAMS
    }

    /// Not counting streams.
    #[inline]
    pub(super) fn unsent_bytes(&self) -> usize {
        self.queues.bytes.len() - self.start
    }

    pub(super) fn has_streams(&self) -> bool {
        !self.queues.streams.is_empty()
    }

    #[inline]
    pub(super) fn is_written(&self) -> bool {
        self.written == self.queued
    }

    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Whether nothing is left to write or to report.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.is_written() && self.queues.marks.is_empty()
    }

    /// The position after all that is queued.
    pub(super) fn end(&self) -> u64 {
        self.queued
    }

    pub(super) fn has_written(&self, position: u64) -> bool {
        self.written >= position
    }

    pub(super) fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    /// What `sent_bytes` will be once all is written.
    pub(super) fn total_bytes(&self) -> u64 {
        let streamed: usize = self.queues.streams.iter().map(|(_, it)| it.bytes_left()).sum();
        self.sent_bytes + (self.unsent_bytes() + streamed) as u64
    }

    pub(super) fn has_user_buffers(&self) -> bool {
        self.queues.streams.iter().any(|(_, stream)| stream.is_borrowed())
    }

    /// Drops all that has not been written.
    pub(super) fn discard(&mut self) {
        *self = Self { sent_bytes: self.sent_bytes, ..Self::default() };
    }

    /// Queues a copy of a frame.
    #[inline(always)]
    pub(super) fn push(&mut self, pool: &mut Pool<Queues>, head: &Head, inline: &[Span<'_>]) {
        self.borrow(pool);
        let bytes = &mut self.queues.bytes;
        let before = bytes.len();
        bytes.extend_from_slice(head.bytes());
        inline.iter().for_each(|&piece| sys::append(bytes, piece));
        self.queued += (bytes.len() - before) as u64;
    }

    /// Writes a frame from where it lies, and queues a copy of what does not fit. Nothing may be
    /// waiting ahead of it.
    pub(super) fn write_through(
        &mut self,
        pool: &mut Pool<Queues>,
        socket: &TcpStream,
        head: &Head,
        inline: &[Span<'_>],
    ) -> nix::Result<()> {
        let mut gather = Gather::default();
        gather.push(head.bytes().into());
        inline.iter().for_each(|&piece| gather.push(piece));
        let outcome = gather.write(socket);
        let bytes = outcome.as_ref().map_or(0, |written| written.bytes);
        self.sent_bytes += bytes as u64;
        let mut unsent = ByteRange { offset: bytes, len: usize::MAX };
        let frame = [head.bytes().into()].into_iter().chain(inline.iter().copied());
        for rest in frame.map(|piece| unsent.cut(piece)).filter(|rest| !rest.is_empty()) {
            self.borrow(pool);
            sys::append(&mut self.queues.bytes, rest);
            self.queued += rest.len() as u64;
        }
        outcome.map(|written| self.is_stalled = written.is_short)
    }

    /// Queues the stream of the frame that was just pushed.
    pub(super) fn push_stream(&mut self, stream: Bulk) {
        self.queues.streams.push_back((self.queued, stream));
        self.queued += 1;
    }

    /// Marks the end of what is queued, of which some must be unwritten.
    #[inline]
    pub(super) fn mark(&mut self, mark: Mark) {
        self.queues.marks.push_back((self.queued, mark));
    }

    /// Takes the oldest mark, if all data before it has been written.
    #[inline]
    pub(super) fn pop_passed(&mut self) -> Option<Mark> {
        let written = self.written;
        self.queues.marks.pop_front_if(|(position, _)| *position <= written).map(|(_, mark)| mark)
    }

    /// Releases the operation's buffer, and returns whether it was still queued.
    pub(super) fn cancel(&mut self, token: u64) -> bool {
        let Queues { marks, streams, .. } = &mut self.queues;
        let is_it = |&(position, mark): &_| mark == Mark::Token(token) && position > self.written;
        let Some((end, _)) = marks.iter().position(is_it).and_then(|index| marks.remove(index))
        else {
            return false;
        };
        if let Some((_, stream)) = streams.iter_mut().find(|(position, _)| position + 1 == end) {
            stream.withdraw(Status::Canceled);
        }
        true
    }

    /// Removes every mark, and gives the tokens among them.
    pub(super) fn drain_tokens(&mut self) -> impl Iterator<Item = u64> {
        self.queues.marks.drain(..).filter_map(|(_, mark)| match mark {
            Mark::Token(token) => Some(token),
            _ => None,
        })
    }

    /// Releases every user buffer and region that a stream refers to.
    pub(super) fn withdraw_streams(&mut self) {
        self.queues.streams.iter_mut().for_each(|(_, stream)| stream.withdraw(Status::Canceled));
    }

    #[inline(always)]
    fn borrow(&mut self, pool: &mut Pool<Queues>) {
        if self.queues.bytes.capacity() == 0 {
            self.queues = pool.take();
        }
    }

    /// Returns its buffers to the pool if it is idle.
    #[inline]
    pub(super) fn release(&mut self, pool: &mut Pool<Queues>) {
        if self.is_idle() && self.queues.bytes.capacity() > 0 {
            pool.reclaim(&mut self.queues);
        }
    }

    /// Writes what the kernel takes, and says whether it took anything.
    pub(super) fn write(&mut self, socket: &TcpStream) -> nix::Result<bool> {
        let mut moved = false;
        for _ in 0..MAX_WRITES {
            if self.is_written() {
                break;
            }
            match self.write_once(socket) {
                Ok(written) => {
                    let Written { bytes, is_short } = written?;
                    self.advance(bytes);
                    moved |= bytes > 0;
                    self.is_stalled = is_short;
                    if is_short {
                        break;
                    }
                }
                Err(Revoked(index)) => self.queues.streams[index].1.withdraw(Status::InvalidAddr),
            }
        }
        Ok(moved)
    }

    fn write_once(&self, socket: &TcpStream) -> Result<nix::Result<Written>, Revoked> {
        let mut gather = Gather::default();
        let (mut position, mut bytes) = (self.written, &self.queues.bytes[self.start..]);
        for (index, (stream_position, stream)) in self.queues.streams.iter().enumerate() {
            let before;
            (before, bytes) = bytes.split_at((stream_position - position) as usize);
            position = stream_position + 1;
            gather.push(before.into());
            if gather.is_full() {
                break;
            }
            if !stream.add_to(&mut gather) {
                return stream.write_region(gather, socket).ok_or(Revoked(index));
            }
        }
        gather.push(bytes.into());
        Ok(gather.write(socket))
    }

    fn advance(&mut self, mut bytes: usize) {
        self.sent_bytes += bytes as u64;
        while bytes > 0 {
            let next_stream = self.queues.streams.front_mut();
            let ahead = next_stream.as_ref().map_or(self.queued, |(at, _)| *at) - self.written;
            let copied = bytes.min(ahead as usize);
            bytes -= copied;
            self.start += copied;
            self.written += copied as u64;
            if next_stream.is_some_and(|(_, stream)| stream.advance(&mut bytes)) {
                self.queues.streams.pop_front();
                self.written += 1;
            }
        }
        // Moving no more than has been written keeps the cost linear.
        if self.start >= self.unsent_bytes() {
            self.queues.bytes.drain(..std::mem::take(&mut self.start));
        }
    }
}

/// The stream at this index is of a region that has been revoked.
struct Revoked(usize);
