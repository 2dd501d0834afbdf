//! What workers say to each other. Each is one active message of uct: a kind, a 64-bit word, and a
//! payload that may start with one of the structures here. The version is in the connection's greeting.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{AtomicOp, RemoteKey, Span, SpanMut, Width};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")));

/// A whole tagged message. The word is the tag.
pub(super) const TAG: u8 = 0;
/// A whole active message: header, then data. The word is an [`ActiveWord`].
pub(super) const ACTIVE: u8 = 1;
/// Bytes of the stream.
pub(super) const STREAM: u8 = 2;
/// A [`Start`], a packed key if any, and the first bytes of a tagged message.
pub(super) const TAG_START: u8 = 3;
/// The same for an active message, whose bytes begin with its header.
pub(super) const ACTIVE_START: u8 = 4;
/// More bytes of the message that was started last.
pub(super) const MORE: u8 = 5;
/// The message that was started last will not be finished.
pub(super) const ABORT: u8 = 6;
/// A [`Pull`] for the rendezvous whose sender's request is the word.
pub(super) const PULL: u8 = 7;
/// An offset, and bytes for the receive or get whose request is the word.
pub(super) const DATA: u8 = 8;
/// A [`Reply`] to the request that is the word.
pub(super) const REPLY: u8 = 9;
/// A tag. Asks to take back the unmatched message whose sender's request is the word.
pub(super) const WITHDRAW: u8 = 10;
/// The word is credit, and the payload the pressure.
pub(super) const CREDIT: u8 = 11;
/// The sender has closed its endpoint, and from now on only answers.
pub(super) const RELEASE: u8 = 12;
/// A [`Vector`], its extents, and their bytes. The word names the operation.
pub(super) const PUT: u8 = 13;
/// A [`Vector`] and its extents, to be answered with [`DATA`] for the request that is the word.
pub(super) const GET: u8 = 14;
/// An [`Atomic`]. The word names the operation.
pub(super) const ATOMIC: u8 = 15;
/// A count, to be echoed in [`SYNCED`] once all that came before it is in memory.
pub(super) const SYNC: u8 = 16;
/// The answer to [`SYNC`], with the same word.
pub(super) const SYNCED: u8 = 17;
/// The status with which the operation that is the word was refused, if it waits for no answer.
pub(super) const FAULT: u8 = 18;
/// Nothing, but it ends the peer's sleep.
pub(super) const WAKE: u8 = 19;
/// The word says what keeps a close from finishing; see `standoff`.
pub(super) const STANDOFF: u8 = 20;
/// The sender is closing, and asks that its unmatched messages be fetched.
pub(super) const FETCH_UNMATCHED: u8 = 21;
/// The message whose sender's request is the word is kept, though no receive has matched it.
pub(super) const KEPT: u8 = 22;

/// The word of an active message.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ActiveWord {
    pub(super) id: u16,
    pub(super) flags: u16,
    pub(super) header_len: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Start {
    /// Of the data, without the header of an active message.
    pub(super) len: usize,
    /// The sender's request, if it waits for the match.
    pub(super) sender: u64,
    /// Where the data is in the region of the key that follows.
    pub(super) offset: u64,
    pub(super) key_len: u32,
    /// If not zero, the data stays with the sender until it is pulled.
    pub(super) is_offer: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Pull {
    /// The receiver's request. If the range is empty it gets a [`REPLY`], unless it is zero.
    pub(super) receiver: u64,
    pub(super) from: usize,
    pub(super) to: usize,
    /// If not zero, [`DATA`] may be streamed.
    pub(super) in_place: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Reply {
    pub(super) status: i64,
    pub(super) value: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Vector {
    pub(super) region: [u8; 16],
    /// How far into the whole operation these extents are.
    pub(super) position: usize,
    pub(super) count: u32,
    pub(super) flags: u32,
}

/// A [`Vector`] with its only extent.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Range {
    vector: Vector,
    offset: u64,
    len: usize,
}

impl Range {
    #[inline]
    pub(super) fn new(key: &RemoteKey, offset: u64, len: usize) -> Self {
        let vector = Vector { region: key.id().to_bytes(), position: 0, count: 1, flags: 0 };
        Self { vector, offset, len }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Atomic {
    pub(super) region: [u8; 16],
    pub(super) offset: u64,
    pub(super) flags: u32,
    pub(super) width: u8,
    pub(super) op: [u8; AtomicOp::PACKED_LEN],
    pub(super) padding: [u8; 2],
}

impl Atomic {
    #[inline]
    pub(super) fn new(
        key: &RemoteKey,
        offset: u64,
        op: AtomicOp,
        width: Width,
        flags: u32,
    ) -> Self {
        let (region, op) = (key.id().to_bytes(), op.to_bytes());
        Self { region, offset, flags, width: width as u8, op, padding: [0; 2] }
    }
}

/// In `flags`: a refusal goes to the operation's request, instead of to the next flush.
pub(super) const ANSWERED: u32 = 1;
/// In `flags`: the request wants the old value.
pub(super) const FETCH: u32 = 2;
/// In `flags`: the put is so large that it should be stored past the cache.
pub(super) const HUGE: u32 = 4;
/// In `flags`: the put has a signal, which its initiator may be holding back until it hears.
pub(super) const SIGNALLED: u32 = 8;

/// Copies a structure out of the front of `payload`, where a peer could still change it.
#[inline]
pub(super) fn split<T: FromBytes + IntoBytes>(payload: Span<'_>) -> Result<(T, Span<'_>)> {
    let mut value = T::new_zeroed();
    let rest = split_into(payload, value.as_mut_bytes())?;
    Ok((value, rest))
}

/// Fills `front` from the front of `payload`, and returns the rest.
#[inline]
pub(super) fn split_into<'a>(payload: Span<'a>, front: &mut [u8]) -> Result<Span<'a>> {
    let len = front.len();
    SpanMut::from(front)
        .copy_from(payload.slice(0, len).map_err(|_| violation("a truncated message"))?)?;
    payload.slice(len, payload.len() - len)
}

/// The error that ends a connection on which the peer sent `what`.
#[cold]
pub(super) fn violation(what: &str) -> Error {
    Error::new(Status::IoError, format!("the peer broke the protocol with {what}"))
}

/// The error for a status that the peer sent.
#[cold]
pub(super) fn refusal(code: i64) -> Error {
    let status =
        i8::try_from(code).ok().and_then(Status::from_code).filter(|status| status.is_error());
    // The deadline was the peer's. Here that status would say that the caller's own had passed.
    let status = status.map(|it| if it == Status::TimedOut { Status::Canceled } else { it });
    let cause = match status {
        Some(Status::Canceled) => "the sender took the message back".into(),
        Some(Status::NotConnected) => "the peer closed its endpoint without receiving this".into(),
        Some(Status::InvalidAddr) => {
            "the key names no region of its target: it was revoked, or is another process's".into()
        }
        Some(Status::OutOfRange) => {
            "the target refused an access beyond the end of its region".into()
        }
        Some(Status::Rejected) => {
            "the target refused an access that its region does not allow".into()
        }
        Some(status) => format!("the operation failed at the peer: {}", status.as_str()),
        None => format!("the operation failed at the peer with the unknown status {code}"),
    };
    Error::new(status.unwrap_or(Status::IoError), cause)
}
