//! The frame format of a data socket.
//!
//! ```text
//! header   kind: u8, tag: u8, has_stream: u8, zero: u8, body length: u32, word: u64
//! body     [stream length: u64], the kind's fixed fields, inline bytes
//! stream   status, chunk, status, chunk, …, status
//! ```
//!
//! A payload too long for a body follows it as a stream. A status other than zero ends the stream
//! early, so a sender that cancels has to send no more than the rest of one chunk.

use rucx_ucs::wire::Reader;
use rucx_ucs::{Error, Result, Status};

use crate::transport::Remote;
use crate::{AtomicOp, RegionId, Span, SpanMut, Width};

/// The most inline bytes in a frame: 256 KiB, and room for the prefix of the layer above.
pub(super) const MAX_INLINE: usize = 257 << 10;
/// The most inline bytes that a sender puts in front of a stream.
pub(super) const MAX_PREFIX: usize = 1024;
pub(super) const MAX_FRAME: usize = MAX_HEAD + MAX_INLINE;
/// How many requests may await their reply on a connection, not counting one flush.
pub(super) const MAX_REQUESTS: usize = 256;
const HEADER: usize = 16;
/// The header and the longest fixed fields.
const MAX_HEAD: usize = 64;
const CHUNK: usize = 1 << 20;

const MESSAGE: u8 = 1;
const PUT: u8 = 2;
const GET: u8 = 3;
const ATOMIC: u8 = 4;
const FETCH: u8 = 5;
const FLUSH: u8 = 6;
const REPLY: u8 = 7;
const PING: u8 = 8;
const PONG: u8 = 9;

/// A position in one of the receiver's regions, as claimed by the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) region: RegionId,
    pub(super) offset: u64,
}

impl From<Remote<'_>> for Place {
    fn from(remote: Remote<'_>) -> Self {
        Self { region: remote.key.id(), offset: remote.offset }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Message {
        id: u8,
        header: u64,
    },
    Put {
        place: Place,
        immediate: Option<u32>,
    },
    Get {
        place: Place,
        len: usize,
    },
    Atomic {
        place: Place,
        op: AtomicOp,
        width: Width,
        fetch: bool,
    },
    Flush,
    /// Answers the oldest get, fetching atomic or flush that has had no reply.
    Reply {
        status: Status,
        value: u64,
    },
    /// Asks for a `Pong`, which carries TCP's acknowledgement of all before it, and wakes the worker.
    Ping,
    Pong,
}

/// A frame up to its inline bytes.
pub(super) struct Head {
    bytes: [u8; MAX_HEAD],
    len: usize,
}

impl Head {
    #[inline(always)]
    pub(super) fn new(operation: Operation, inline: usize, stream: Option<usize>) -> Self {
        let mut head = Self { bytes: [0; MAX_HEAD], len: HEADER };
        if let Some(len) = stream {
            head.put(&(len as u64).to_le_bytes());
        }
        let (kind, tag, word) = match operation {
            Operation::Message { id, header } => (MESSAGE, id, header),
            Operation::Put { place, immediate } => {
                head.put(&place.region.to_bytes());
                immediate.inspect(|value| head.put(&value.to_le_bytes()));
                (PUT, immediate.is_some().into(), place.offset)
            }
            Operation::Get { place, len } => {
                head.put(&place.region.to_bytes());
                head.put(&(len as u64).to_le_bytes());
                (GET, 0, place.offset)
            }
            Operation::Atomic { place, op, width, fetch } => {
                head.put(&place.region.to_bytes());
                head.put(&op.to_bytes());
                (if fetch { FETCH } else { ATOMIC }, width as u8, place.offset)
            }
            Operation::Flush => (FLUSH, 0, 0),
            Operation::Ping => (PING, 0, 0),
            Operation::Pong => (PONG, 0, 0),
            Operation::Reply { status, value } => (REPLY, status_byte(status), value),
        };
        let body = (head.len - HEADER + inline) as u32;
        head.bytes[..3].copy_from_slice(&[kind, tag, stream.is_some().into()]);
        head.bytes[4..8].copy_from_slice(&body.to_le_bytes());
        head.bytes[8..HEADER].copy_from_slice(&word.to_le_bytes());
        head
    }

    #[inline(always)]
    fn put(&mut self, field: &[u8]) {
        self.bytes[self.len..][..field.len()].copy_from_slice(field);
        self.len += field.len();
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// A frame that has been checked, as far as that is possible without the region table.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub(super) operation: Operation,
    /// Its length, without the stream.
    pub(super) len: usize,
    /// How many bytes at its end are inline.
    pub(super) inline: usize,
    /// The length of the stream that follows. With `inline`, it fits in an `isize`.
    pub(super) stream: Option<usize>,
}

impl Frame {
    /// The frame at the start of `bytes`, if all of it is there.
    #[inline(always)]
    pub(super) fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        let Some((header, rest)) = bytes.split_first_chunk::<HEADER>() else { return Ok(None) };
        let [kind, tag, has_stream, zero, a, b, c, d, word @ ..] = *header;
        let (body_len, word) =
            (u32::from_le_bytes([a, b, c, d]) as usize, u64::from_le_bytes(word));
        if !(MESSAGE..=PONG).contains(&kind)
            || has_stream > 1
            || zero != 0
            || body_len > MAX_FRAME - HEADER
        {
            return Err(violation("sent a malformed header"));
        }
        let Some(body) = rest.get(..body_len) else { return Ok(None) };
        let len = HEADER + body_len;
        if kind == MESSAGE && has_stream == 0 {
            let operation = Operation::Message { id: tag, header: word };
            return Ok(Some(Self { operation, len, inline: body_len, stream: None }));
        }
        let frame = Self::parse_body(kind, tag, has_stream == 1, word, body);
        frame.map(Some).map_err(|error| violation(&format!("sent a bad frame: {error}")))
    }

    fn parse_body(kind: u8, tag: u8, has_stream: bool, word: u64, body: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(body, "body");
        let length = |reader: &mut Reader<'_>| match usize::try_from(reader.u64()?) {
            Ok(len) if len <= isize::MAX as usize - MAX_FRAME => Ok(len),
            _ => Err(reader.malformed("has an impossible length")),
        };
        let place = |reader: &mut Reader<'_>| {
            reader.array().map(|id| Place { region: RegionId::from_bytes(id), offset: word })
        };
        let stream = has_stream.then(|| length(&mut reader)).transpose()?;
        let operation = match (kind, tag) {
            (MESSAGE, id) => Operation::Message { id, header: word },
            (PUT, 0 | 1) => Operation::Put {
                place: place(&mut reader)?,
                immediate: (tag == 1).then(|| reader.u32()).transpose()?,
            },
            (GET, 0) => Operation::Get { place: place(&mut reader)?, len: length(&mut reader)? },
            (ATOMIC | FETCH, 4 | 8) => Operation::Atomic {
                place: place(&mut reader)?,
                op: AtomicOp::from_bytes(reader.array()?)
                    .ok_or_else(|| reader.malformed("names no atomic operation"))?,
                width: if tag == 4 { Width::U32 } else { Width::U64 },
                fetch: kind == FETCH,
            },
            (FLUSH, 0) => Operation::Flush,
            (PING, 0) => Operation::Ping,
            (PONG, 0) => Operation::Pong,
            (REPLY, status) => Operation::Reply { status: parse_status(status)?, value: word },
            _ => return Err(reader.malformed("has a tag that its kind lacks")),
        };
        let inline = reader.rest().len();
        let fits = match operation {
            Operation::Message { .. } => true,
            Operation::Put { .. } | Operation::Reply { status: Status::Ok, .. } => {
                inline == 0 || stream.is_none()
            }
            _ => inline == 0 && stream.is_none(),
        };
        if !fits {
            return Err(reader.malformed("has a payload where none belongs"));
        }
        Ok(Self { operation, len: HEADER + body.len(), inline, stream })
    }
}

/// A position in a stream, which both ends advance by the same rule.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor {
    len: usize,
    /// How much of the payload has passed.
    pub(super) offset: usize,
    /// How much of the current chunk is left. At zero, a status comes next.
    pub(super) chunk_left: usize,
}

impl Cursor {
    pub(super) fn new(len: usize) -> Self {
        Self { len, offset: 0, chunk_left: 0 }
    }

    /// Passes up to `available` bytes of the current chunk, and says how many.
    pub(super) fn pass_payload(&mut self, available: usize) -> usize {
        let count = available.min(self.chunk_left);
        self.offset += count;
        self.chunk_left -= count;
        count
    }

    /// The bytes that are left on the wire, statuses included, if `status` is the next.
    pub(super) fn bytes_left(&self, status: u8) -> usize {
        let later = if status == 0 { self.len - self.offset - self.chunk_left } else { 0 };
        self.chunk_left + 1 + later + later.div_ceil(CHUNK)
    }

    /// Passes a status, and says whether the stream goes on.
    pub(super) fn pass_status(&mut self, status: u8) -> bool {
        self.chunk_left = if status == 0 { (self.len - self.offset).min(CHUNK) } else { 0 };
        self.chunk_left > 0
    }
}

/// Selects the `len` bytes at `offset` from a list of pieces that are passed to it in order.
pub(super) struct ByteRange {
    pub(super) offset: usize,
    pub(super) len: usize,
}

impl ByteRange {
    /// The part of the next piece that lies in the range.
    pub(super) fn cut<'a>(&mut self, piece: Span<'a>) -> Span<'a> {
        let (offset, len) = self.pass(piece.len());
        piece.slice(offset, len).expect("`pass` stays within the piece")
    }

    pub(super) fn cut_mut<'a>(&mut self, piece: SpanMut<'a>) -> SpanMut<'a> {
        let (offset, len) = self.pass(piece.len());
        piece.slice(offset, len).expect("`pass` stays within the piece")
    }

    fn pass(&mut self, piece_len: usize) -> (usize, usize) {
        let start = self.offset.min(piece_len);
        let len = self.len.min(piece_len - start);
        self.offset -= start;
        self.len -= len;
        (start, len)
    }
}

pub(super) fn status_byte(status: Status) -> u8 {
    status.code().cast_unsigned()
}

pub(super) fn parse_status(byte: u8) -> Result<Status> {
    let status = Status::from_code(byte.cast_signed());
    let known = status.filter(|&status| status == Status::Ok || explain(status).is_some());
    known.ok_or_else(|| violation("sent an unknown status"))
}

/// The outcome that a status from the peer stands for.
pub(super) fn outcome(status: Status) -> Result<()> {
    explain(status).map_or(Ok(()), |cause| Err(Error::new(status, cause)))
}

fn explain(status: Status) -> Option<&'static str> {
    Some(match status {
        Status::InvalidAddr => {
            "the key names no region of its target: it was revoked, or is another process's"
        }
        Status::OutOfRange => "the target refused an access outside the key's region",
        Status::Rejected => "the target refused an access that the key does not allow",
        Status::InvalidParam => "the target refused an atomic operation on a misaligned word",
        Status::Unsupported => "the target's CPU cannot touch the region's kind of memory",
        Status::Canceled => "the sender withdrew the rest of the payload",
        _ => return None,
    })
}

#[cold]
pub(super) fn violation(what: &str) -> Error {
    Error::new(Status::IoError, format!("the tcp peer {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> Vec<(Operation, usize, Option<usize>)> {
        let place = Place { region: RegionId::from_bytes([7; 16]), offset: u64::MAX };
        let op = AtomicOp::CompareSwap { expected: 1, new: 2 };
        vec![
            (Operation::Message { id: 255, header: 3 }, 5, None),
            (Operation::Message { id: 0, header: 3 }, 5, Some(1 << 40)),
            (Operation::Put { place, immediate: None }, 9, None),
            (Operation::Put { place, immediate: Some(4) }, 0, Some(70_000)),
            (Operation::Get { place, len: 1 << 33 }, 0, None),
            (Operation::Atomic { place, op, width: Width::U32, fetch: true }, 0, None),
            (Operation::Flush, 0, None),
            (Operation::Ping, 0, None),
            (Operation::Pong, 0, None),
            (Operation::Reply { status: Status::OutOfRange, value: 6 }, 0, None),
        ]
    }

    fn bytes_of((operation, inline, stream): (Operation, usize, Option<usize>)) -> Vec<u8> {
        [Head::new(operation, inline, stream).bytes(), &vec![1; inline]].concat()
    }

    #[test]
    fn a_frame_is_parsed_once_its_last_byte_is_there() {
        for sample @ (operation, inline, stream) in samples() {
            let bytes = bytes_of(sample);
            assert!((0..bytes.len()).all(|len| Frame::parse(&bytes[..len]).unwrap().is_none()));
            let expected = Frame { operation, len: bytes.len(), inline, stream };
            assert_eq!(Frame::parse(&bytes).unwrap(), Some(expected));
        }
    }

    #[test]
    fn a_damaged_frame_is_refused_or_stays_within_its_bytes() {
        rucx_testkit::for_seeds(2000, |rng| {
            let mut bytes = bytes_of(rng.choice(samples()).unwrap());
            for _ in 0..rng.usize(1..4) {
                let index = rng.usize(..bytes.len());
                bytes[index] = if rng.bool() { rng.u8(..11) } else { rng.u8(..) };
            }
            match Frame::parse(&bytes) {
                Ok(Some(frame)) => {
                    assert!(HEADER + frame.inline <= frame.len && frame.len <= bytes.len())
                }
                Ok(None) => {}
                Err(error) => assert_eq!(error.status(), Status::IoError),
            }
        });
    }
}
