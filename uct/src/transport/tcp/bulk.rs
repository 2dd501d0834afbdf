//! A stream that is being sent zero-copy, from the user's buffer or from a region.

use std::net::TcpStream;

use rucx_ucs::Status;
use smallvec::SmallVec;

use super::frame::{ByteRange, Cursor, status_byte};
use super::sys::{self, Gather, Written};
use crate::{Span, Target};

pub(super) struct Bulk {
    source: Source,
    cursor: Cursor,
    /// The next status to send.
    status: [u8; 1],
}

enum Source {
    User(SmallVec<[Span<'static>; 2]>),
    /// The answer to a get.
    Region(Target),
    /// After a cancellation or revocation: a copy of the stream's bytes from this offset to the end
    /// of the current chunk.
    ChunkTail(usize, Vec<u8>),
}

impl Bulk {
    pub(super) fn of_user(pieces: &[Span<'static>], len: usize) -> Self {
        Self { source: Source::User(pieces.into()), cursor: Cursor::new(len), status: [0] }
    }

    pub(super) fn of_region(target: Target) -> Self {
        Self { cursor: Cursor::new(target.len()), source: Source::Region(target), status: [0] }
    }

    /// Adds what is unsent to `gather`. Returns false for a region, which may be read only under
    /// its lock, in `write_region`.
    pub(super) fn add_to<'a>(&'a self, gather: &mut Gather<'a>) -> bool {
        match &self.source {
            Source::User(pieces) => self.add_pieces(gather, 0, pieces),
            Source::ChunkTail(start, bytes) => self.add_pieces(gather, *start, &[bytes.into()]),
            Source::Region(_) => return false,
        }
        true
    }

    /// Writes `gather` and then this stream, whose source is a region. `None` if the region has
    /// been revoked.
    pub(super) fn write_region(
        &self,
        gather: Gather<'_>,
        socket: &TcpStream,
    ) -> Option<nix::Result<Written>> {
        let Source::Region(target) = &self.source else { return None };
        let write = target.with(|range| {
            let mut gather: Gather<'_> = gather;
            self.add_pieces(&mut gather, 0, &[range.as_span()]);
            Ok(gather.write(socket))
        });
        write.ok()
    }

    /// `pieces` hold the stream from the offset `start` on.
    fn add_pieces<'a>(&'a self, gather: &mut Gather<'a>, start: usize, pieces: &[Span<'a>]) {
        let mut cursor = self.cursor;
        while !gather.is_full() {
            rest_of_chunk(cursor, start, pieces).for_each(|piece| gather.push(piece));
            cursor.pass_payload(usize::MAX);
            gather.push((&self.status).into());
            if !cursor.pass_status(self.status[0]) {
                break;
            }
        }
    }

    /// The bytes that are left to write.
    pub(super) fn bytes_left(&self) -> usize {
        self.cursor.bytes_left(self.status[0])
    }

    /// Whether it reads a user's buffer or a region, and not its own copy.
    pub(super) fn is_borrowed(&self) -> bool {
        !matches!(self.source, Source::ChunkTail(..))
    }

    /// Consumes its part of the `bytes` that were written, and returns whether the stream has
    /// ended.
    pub(super) fn advance(&mut self, bytes: &mut usize) -> bool {
        loop {
            *bytes -= self.cursor.pass_payload(*bytes);
            let Some(rest) = bytes.checked_sub(1) else { return false };
            *bytes = rest;
            if !self.cursor.pass_status(self.status[0]) {
                return true;
            }
        }
    }

    /// Releases the source, and ends the stream after the current chunk.
    pub(super) fn withdraw(&mut self, why: Status) {
        let mut owed = Vec::new();
        match &self.source {
            Source::User(pieces) => {
                rest_of_chunk(self.cursor, 0, pieces)
                    .for_each(|piece| sys::append(&mut owed, piece));
            }
            // The status tells the peer to disregard the zeros.
            Source::Region(_) => owed.resize(self.cursor.chunk_left, 0),
            Source::ChunkTail(..) => return,
        }
        self.source = Source::ChunkTail(self.cursor.offset, owed);
        self.status = [status_byte(why)];
    }
}

fn rest_of_chunk<'a>(
    cursor: Cursor,
    start: usize,
    pieces: &[Span<'a>],
) -> impl Iterator<Item = Span<'a>> {
    let mut window = ByteRange { offset: cursor.offset - start, len: cursor.chunk_left };
    pieces.iter().map(move |&piece| window.cut(piece))
}
