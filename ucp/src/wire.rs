//! The messages of ucp's wire protocol. Each is one active message of uct: a kind, a 64-bit word, and a
//! payload that may start with one of the structures here. The version is in the connection's greeting.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{AtomicOp, RegionId, RemoteKey, Span, SpanMut, Width};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")));

/// A whole tagged message. The word is the tag.
pub(crate) const TAG: u8 = 0;
/// A whole active message: header, then data. The word is an [`ActiveWord`].
pub(crate) const ACTIVE: u8 = 1;
/// Bytes of the stream.
pub(crate) const STREAM: u8 = 2;
/// A [`Start`], a packed key if any, and the first bytes of a tagged message.
pub(crate) const TAG_START: u8 = 3;
/// The same for an active message, whose bytes begin with its header.
pub(crate) const ACTIVE_START: u8 = 4;
/// More bytes of the message that was started last.
pub(crate) const MORE: u8 = 5;
/// The message that was started last will not be finished.
pub(crate) const ABORT: u8 = 6;
/// An [`Rtr`] for the rendezvous whose sender's request is the word.
pub(crate) const RTR: u8 = 7;
/// An offset, and bytes for the receive or get whose request is the word.
pub(crate) const DATA: u8 = 8;
/// A [`Reply`] to the request that is the word.
pub(crate) const REPLY: u8 = 9;
/// A tag. Asks to take back the unmatched message whose sender's request is the word.
pub(crate) const WITHDRAW: u8 = 10;
/// The word is credit, and the payload the pressure.
pub(crate) const CREDIT: u8 = 11;
/// The sender has closed its endpoint, and from now on only answers.
pub(crate) const RELEASE: u8 = 12;
/// A [`Vector`], its extents, and their bytes. The word names the operation.
pub(crate) const PUT: u8 = 13;
/// A [`Vector`], its extents, and how far into the whole get they are. It is answered with [`DATA`]
/// for the request that is the word.
pub(crate) const GET: u8 = 14;
/// An [`Atomic`]. The word names the operation.
pub(crate) const ATOMIC: u8 = 15;
/// A count, to be echoed in [`SYNCED`] once all that came before it is in memory.
pub(crate) const SYNC: u8 = 16;
/// The answer to [`SYNC`], with the same word.
pub(crate) const SYNCED: u8 = 17;
/// The status with which the operation that is the word was refused, if it waits for no answer.
/// For an atomic whose refusal also goes out of band, its number follows.
pub(crate) const FAULT: u8 = 18;
/// An empty message that wakes the peer.
pub(crate) const WAKE: u8 = 19;
/// The word is the sender's `CloseFlags`; see `close_deadlock`.
pub(crate) const CLOSE_FLAGS: u8 = 20;
/// The sender is closing, and asks that its unmatched messages be fetched.
pub(crate) const FETCH_UNMATCHED: u8 = 21;
/// The message whose sender's request is the word is kept, though no receive has matched it.
pub(crate) const KEPT: u8 = 22;
/// A [`Query`], and for puts the export of a source and the key of the initiator's withdrawals.
pub(crate) const IPC_QUERY: u8 = 23;
/// The same `Query`, and for gets the export of its region. The word is the verdict.
pub(crate) const IPC_ANSWER: u8 = 24;
/// As [`PUT`], with an export and the address of each extent's source in place of the bytes.
pub(crate) const IPC_PUT: u8 = 25;
/// The id of a region that the request which is the word has read. A [`REPLY`] says if it still exists.
pub(crate) const IPC_CHECK: u8 = 26;
/// A range of addresses, from the word to the payload, in which the sender has revoked a region.
pub(crate) const IPC_CLOSE: u8 = 27;
/// The range of an allocation of the receiver's that the sender pins. It asks for an [`IPC_CLOSE`].
pub(crate) const IPC_PINNED: u8 = 28;
/// How many kinds there are.
#[cfg(any(test, fuzzing))]
pub(crate) const KINDS: u8 = 29;

/// The word of an active message.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ActiveWord {
    pub(crate) id: u16,
    pub(crate) flags: u16,
    pub(crate) header_len: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Start {
    /// Of the data, without the header of an active message.
    pub(crate) len: usize,
    /// The sender's request, if it waits for the match.
    pub(crate) sender: u64,
    /// Where the data is in the region of the key that follows.
    pub(crate) offset: u64,
    pub(crate) key_len: u16,
    /// If not zero, the key is an export of device memory, and the offset an address.
    pub(crate) is_export: u16,
    /// If not zero, this is an RTS: the data stays with the sender until the RTR.
    pub(crate) is_rndv: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Rtr {
    /// The receiver's request. If the range is empty it gets a [`REPLY`], unless it is zero.
    pub(crate) receiver: u64,
    pub(crate) from: usize,
    pub(crate) to: usize,
    /// If not zero, [`DATA`] may be streamed.
    pub(crate) in_place: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Reply {
    pub(crate) status: i64,
    pub(crate) value: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Vector {
    pub(crate) region: [u8; 16],
    pub(crate) count: u32,
    pub(crate) flags: u32,
}

/// A region, and what is to reach it by IPC.
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Query {
    region: [u8; 16],
    is_put: u16,
    /// The initiator's accelerator, since only some pairs of them reach each other.
    ordinal: u16,
}

impl Query {
    pub(crate) fn new(region: RegionId, is_put: bool, ordinal: u16) -> Self {
        Self { region: region.to_bytes(), is_put: is_put.into(), ordinal }
    }

    pub(crate) fn region(&self) -> RegionId {
        RegionId::from_bytes(self.region)
    }

    pub(crate) fn is_put(&self) -> bool {
        self.is_put != 0
    }

    pub(crate) fn ordinal(&self) -> u16 {
        self.ordinal
    }
}

/// A [`Vector`] with its first extent. With a word of data, it fits in one cache line of `shm`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Range {
    pub(crate) vector: Vector,
    pub(crate) offset: u64,
    pub(crate) len: usize,
}

impl Range {
    /// A vector with no other extent.
    #[inline]
    pub(crate) fn new(key: &RemoteKey, offset: u64, len: usize) -> Self {
        Self { vector: Vector { region: key.id().to_bytes(), count: 1, flags: 0 }, offset, len }
    }
}

/// A whole [`GET`] of one extent.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Get {
    pub(crate) range: Range,
    pub(crate) position: usize,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Atomic {
    pub(crate) region: [u8; 16],
    pub(crate) offset: u64,
    pub(crate) flags: u32,
    pub(crate) width: u8,
    pub(crate) op: [u8; AtomicOp::PACKED_LEN],
    pub(crate) padding: [u8; 2],
}

impl Atomic {
    #[inline]
    pub(crate) fn new(
        key: &RemoteKey,
        offset: u64,
        op: AtomicOp,
        width: Width,
        flags: u32,
    ) -> Self {
        let (region, op) = (key.id().to_bytes(), op.to_bytes());
        Self { region, offset, flags, width: width as u8, op, padding: [0; 2] }
    }

    #[inline]
    pub(crate) fn operation(&self) -> Result<(AtomicOp, Width)> {
        let width = [Width::U32, Width::U64].into_iter().find(|&width| width as u8 == self.width);
        AtomicOp::from_bytes(self.op).zip(width).ok_or_else(|| violation("an unknown atomic"))
    }
}

/// In `flags`: a refusal goes to the operation's request, instead of to the next flush.
pub(crate) const ANSWERED: u32 = 1;
/// In `flags`: the request wants the old value.
pub(crate) const FETCH: u32 = 2;
/// In `flags`: the put is so large that it should be stored past the cache.
pub(crate) const HUGE: u32 = 4;
/// In `flags`: the put has a signal, which its initiator may be holding back until the target replies.
pub(crate) const SIGNALLED: u32 = 8;
/// In `flags`: the source lies in a region, whose end the initiator will announce.
pub(crate) const FROM_REGION: u32 = 16;
/// In `flags`: this is not the put's first fragment.
pub(crate) const CONTINUED: u32 = 32;

/// `bit` if it `is_set`, and otherwise zero.
pub(crate) fn flag(bit: u32, is_set: bool) -> u32 {
    if is_set { bit } else { 0 }
}

/// Copies a structure out of the front of `payload`, where a peer could still change it.
#[inline(always)]
pub(crate) fn split<T: FromBytes + IntoBytes>(payload: Span<'_>) -> Result<(T, Span<'_>)> {
    let mut value = T::new_zeroed();
    let rest = payload.split_into(value.as_mut_bytes()).ok_or_else(truncated)?;
    Ok((value, rest))
}

/// Fills `front` from the front of `payload`, and returns the rest.
pub(crate) fn split_into<'a>(payload: Span<'a>, front: &mut [u8]) -> Result<Span<'a>> {
    let len = front.len();
    SpanMut::from(front).copy_from(payload.get(0, len).ok_or_else(truncated)?)?;
    payload.slice(len, payload.len() - len)
}

#[cold]
fn truncated() -> Error {
    violation("a truncated message")
}

/// The error that ends a connection on which the peer sent `what`.
#[cold]
pub(crate) fn violation(what: &str) -> Error {
    Error::new(Status::IoError, format!("the peer broke the protocol with {what}"))
}

/// The error for a status that the peer sent.
#[cold]
pub(crate) fn refusal(code: i64) -> Error {
    let status =
        i8::try_from(code).ok().and_then(Status::from_code).filter(|status| status.is_error());
    // The deadline was the peer's. Here that status would say that the caller's own had passed.
    let status = status.map(|it| if it == Status::TimedOut { Status::Canceled } else { it });
    let cause = match status {
        Some(Status::Canceled) => "the sender cancelled the message".into(),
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
