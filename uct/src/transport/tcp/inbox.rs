//! Reading a data socket: frames into a borrowed buffer, streams straight to where they belong.

use rucx_ucs::{Error, Result, heap};

use super::frame::{self, Cursor, Frame, MAX_FRAME, Window};
use super::pool::Pool;
use super::socket::DataSocket;
use super::sys::Scatter;
use crate::transport::Pieces;
use crate::{Span, SpanMut, Target};

const BUFFER_BYTES: usize = 2 * MAX_FRAME;
/// How far a direct read goes on into the buffer. More would cost the next stream a second copy.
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

/// What a destination has no room for is discarded.
pub(super) enum Destination {
    Nowhere,
    Lent(Pieces),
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
    /// All that was asked for, so there is probably more.
    Plenty,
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
            Destination::Lent(pieces) => access(pieces),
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
            within(pieces, Window { offset, len }).try_for_each(|mut piece| {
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
    mut window: Window,
) -> impl Iterator<Item = SpanMut<'a>> {
    pieces.iter_mut().map(move |piece| window.cut_mut(piece.reborrow()))
}

impl Inbox {
    /// Reads once. All complete frames, and all of a stream's bytes, must have been taken before.
    #[inline]
    pub(super) fn read(&mut self, pool: &mut Pool<Box<[u8]>>, socket: &DataSocket) -> Result<Read> {
        if self.buffer.is_empty() {
            self.buffer = pool.take();
            if self.buffer.is_empty() {
                self.buffer = heap::zeroed(BUFFER_BYTES)?.into();
            }
        }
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

    /// `None` if the next bytes have nowhere to go but the buffer.
    fn read_stream(&mut self, socket: &DataSocket) -> Option<Read> {
        let stream = self.stream.as_mut()?;
        let window = Window { offset: stream.cursor.offset, len: stream.cursor.chunk_left };
        let (is_at_status, lookahead) = (window.len == 0, &mut self.buffer[..LOOKAHEAD]);
        let (outcome, direct, room) = stream.with_pieces(|pieces| {
            let mut scatter = Scatter::default();
            let mut pieces = within(pieces, window);
            pieces.by_ref().take(MAX_PIECES_PER_READ).for_each(|piece| scatter.push(piece));
            let direct = scatter.len();
            // Behind a list that was cut short, the lookahead would get bytes of the pieces left out.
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

    /// Feeds the buffered bytes to the stream. If they end it, gives it with its sender's verdict.
    pub(super) fn feed_stream(&mut self) -> Result<Option<(Stream, Result<()>)>> {
        while let Some(stream) = self.stream.as_mut().filter(|_| self.start < self.end) {
            if stream.cursor.chunk_left > 0 {
                self.start += stream.store(&self.buffer[self.start..self.end]);
                continue;
            }
            let status = self.buffer[self.start];
            self.start += 1;
            if !stream.cursor.pass_status(status) {
                let verdict = frame::outcome(frame::parse_status(status)?);
                return Ok(self.stream.take().map(|stream| (stream, verdict)));
            }
        }
        Ok(None)
    }

    /// Moves the stream that completes `token` to the end of `destination`.
    pub(super) fn redirect(&mut self, token: u64, destination: SpanMut<'static>) {
        if let Some(stream) = self.stream.as_mut().filter(|stream| stream.token == Some(token))
            && let Destination::Lent(pieces) = &mut stream.destination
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

    /// Hands the buffer back if nothing is left in it.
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
        Ok(Some(bytes)) if bytes == wanted => Read::Plenty,
        Ok(Some(_)) => Read::Some,
    }
}
