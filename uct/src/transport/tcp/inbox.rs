//! Reads a data socket: frames into a pooled buffer, and streams directly into their destination.

use rucx_ucs::{Error, Result, heap};

use super::data_socket::DataSocket;
use super::frame::{self, ByteRange, Cursor, Frame, MAX_FRAME};
use super::pool::Pool;
use super::sys::Scatter;
use crate::transport::Pieces;
use crate::{Span, SpanMut, Target};

const BUFFER_BYTES: usize = 2 * MAX_FRAME;
/// How many bytes a direct read also takes into the buffer. More would cost the next stream a
/// second copy.
const LOOKAHEAD: usize = 256;
/// With the lookahead, the most vectors that one system call takes.
const MAX_PIECES_PER_READ: usize = 1023;

#[derive(Default)]
pub(super) struct Inbox {
    /// Empty while the connection is idle.
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    pub(super) stream: Option<Stream>,
}

/// A stream that is arriving.
pub(super) struct Stream {
    cursor: Cursor,
    pub(super) destination: Destination,
    pub(super) purpose: Purpose,
    /// The operation that completes when it ends.
    pub(super) token: Option<u64>,
    /// Why this side has stopped storing it.
    pub(super) refusal: Option<Error>,
}

/// Where a stream's bytes go. Those that do not fit are discarded.
pub(super) enum Destination {
    Nowhere,
    User(Pieces),
    Region(Target),
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Message,
    Put { immediate: Option<u32> },
    Reply,
}

/// The outcome of one read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Read {
    Nothing,
    Some,
    /// The read filled the buffer, so there is probably more.
    Full,
    End,
}

impl Stream {
    pub(super) fn new(
        len: usize,
        purpose: Purpose,
        destination: Destination,
        token: Option<u64>,
    ) -> Self {
        Self { cursor: Cursor::new(len), destination, purpose, token, refusal: None }
    }

    /// Calls `access` with the destination's pieces, unless there are none or they are revoked.
    fn with_pieces<T>(
        &mut self,
        access: impl FnOnce(&mut [SpanMut<'_>]) -> Result<T>,
    ) -> Option<T> {
        let outcome = match &mut self.destination {
            Destination::Nowhere => return None,
            Destination::User(pieces) => access(pieces),
            Destination::Region(target) => target.with(|range| access(&mut [range])),
        };
        let refuse = |error| (self.destination, self.refusal) = (Destination::Nowhere, Some(error));
        outcome.map_err(refuse).ok()
    }

    /// Stores what belongs to the current chunk, and says how much that is.
    fn store(&mut self, mut bytes: &[u8]) -> usize {
        let offset = self.cursor.offset;
        let len = self.cursor.pass_payload(bytes.len());
        self.with_pieces(|pieces| {
            within(pieces, ByteRange { offset, len }).try_for_each(|mut piece| {
                let part;
                (part, bytes) = bytes.split_at(piece.len());
                piece.copy_from(part.into())
            })
        });
        len
    }
}

fn within<'a>(
    pieces: &'a mut [SpanMut<'_>],
    mut window: ByteRange,
) -> impl Iterator<Item = SpanMut<'a>> {
    pieces.iter_mut().map(move |piece| window.cut_mut(piece.reborrow()))
}

impl Inbox {
    /// Reads once. All complete frames, and all of a stream's bytes, must have been taken before.
    #[inline]
    pub(super) fn read(&mut self, pool: &mut Pool<Box<[u8]>>, socket: &DataSocket) -> Result<Read> {
        self.borrow_buffer(pool)?;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        } else if self.start + MAX_FRAME > BUFFER_BYTES {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if let Some(read) = self.stream.is_some().then(|| self.read_stream(socket)).flatten() {
            return Ok(read);
        }
        let room = &mut self.buffer[self.end..];
        let outcome = socket.receiver().read(socket, room);
        let read = classify(outcome, room.len());
        self.end += outcome.ok().flatten().unwrap_or(0);
        Ok(read)
    }

    #[inline(always)]
    fn borrow_buffer(&mut self, pool: &mut Pool<Box<[u8]>>) -> Result<()> {
        if self.buffer.is_empty() {
            self.buffer = pool.take();
            if self.buffer.is_empty() {
                self.buffer = heap::zeroed(BUFFER_BYTES)?.into();
            }
        }
        Ok(())
    }

    /// Returns the buffer, and goes on in another. The bytes that have not been taken are lost if
    /// there is no memory for that.
    pub(super) fn swap_buffer(&mut self, pool: &mut Pool<Box<[u8]>>) -> (Box<[u8]>, Result<()>) {
        let (old, rest) = (std::mem::take(&mut self.buffer), self.start..self.end);
        (self.start, self.end) = (0, 0);
        let outcome = self.borrow_buffer(pool).map(|()| {
            self.end = rest.len();
            self.buffer[..self.end].copy_from_slice(&old[rest]);
        });
        (old, outcome)
    }

    /// Reads into the stream's destination. `None` if there is none, so that the bytes must go to
    /// the buffer.
    fn read_stream(&mut self, socket: &DataSocket) -> Option<Read> {
        let stream = self.stream.as_mut()?;
        let window = ByteRange { offset: stream.cursor.offset, len: stream.cursor.chunk_left };
        let (is_at_status, lookahead) = (window.len == 0, &mut self.buffer[..LOOKAHEAD]);
        let (outcome, direct, room) = stream.with_pieces(|pieces| {
            let mut scatter = Scatter::default();
            let mut pieces = within(pieces, window);
            pieces.by_ref().take(MAX_PIECES_PER_READ).for_each(|piece| scatter.push(piece));
            let direct = scatter.len();
            // If the list of pieces was truncated, the lookahead would receive bytes that belong to
            // the omitted pieces.
            if pieces.next().is_none() {
                scatter.push(lookahead.into());
            }
            let room = scatter.len();
            let read = || (socket.receiver().read_scattered(socket, &mut scatter), direct, room);
            Ok((direct > 0 || is_at_status).then(read))
        })??;
        let bytes = outcome.ok().flatten().unwrap_or(0);
        self.end = bytes - stream.cursor.pass_payload(bytes.min(direct));
        Some(classify(outcome, room))
    }

    /// Takes the next frame. No stream may be arriving.
    #[inline(always)]
    pub(super) fn take_frame(&mut self) -> Result<Option<Frame>> {
        let frame = Frame::parse(&self.buffer[self.start..self.end])?;
        Ok(frame.inspect(|frame| self.start += frame.len))
    }

    /// The last `len` bytes of the frame that was just taken. They stay until the next read.
    #[inline(always)]
    pub(super) fn inline(&self, len: usize) -> Span<'_> {
        (&self.buffer[self.start - len..self.start]).into()
    }

    /// Feeds the buffered bytes to the stream. If they end it, returns it with its sender's final
    /// status.
    pub(super) fn feed_stream(&mut self) -> Result<Option<(Stream, Result<()>)>> {
        while let Some(stream) = self.stream.as_mut().filter(|_| self.start < self.end) {
            if stream.cursor.chunk_left > 0 {
                self.start += stream.store(&self.buffer[self.start..self.end]);
                continue;
            }
            let status = self.buffer[self.start];
            self.start += 1;
            if !stream.cursor.pass_status(status) {
                let final_status = frame::outcome(frame::parse_status(status)?);
                return Ok(self.stream.take().map(|stream| (stream, final_status)));
            }
        }
        Ok(None)
    }

    /// Moves the stream that completes `token` to the end of `destination`.
    pub(super) fn redirect(&mut self, token: u64, destination: SpanMut<'static>) {
        if let Some(stream) = self.stream.as_mut().filter(|stream| stream.token == Some(token))
            && let Destination::User(pieces) = &mut stream.destination
        {
            let len: usize = pieces.drain(..).map(|piece| piece.len()).sum();
            let start = destination.len().checked_sub(len);
            pieces.extend(start.and_then(|start| destination.slice(start, len).ok()));
        }
    }

    /// Drops the bytes that have not been taken.
    pub(super) fn discard(&mut self) {
        self.start = self.end;
    }

    /// Returns the buffer to the pool if it is empty.
    #[inline]
    pub(super) fn release(&mut self, pool: &mut Pool<Box<[u8]>>) {
        if self.start == self.end && !self.buffer.is_empty() {
            pool.reclaim(&mut self.buffer);
            (self.start, self.end) = (0, 0);
        }
    }
}

/// An error ends the stream like a close. The control connection says which it was.
#[inline]
fn classify(outcome: nix::Result<Option<usize>>, wanted: usize) -> Read {
    match outcome {
        Ok(None) => Read::Nothing,
        Ok(Some(0)) | Err(_) => Read::End,
        Ok(Some(bytes)) if bytes == wanted => Read::Full,
        Ok(Some(_)) => Read::Some,
    }
}
