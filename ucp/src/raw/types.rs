//! The ids, arguments and results of the core's calls.

use std::ptr::NonNull;

use rucx_ucs::table::Id;
use rucx_ucs::{Error, Result};
use rucx_uct::{AtomicOp, RemoteKey, Width};

use super::{ConnectionRequest, Extent, Receipt};

/// The longest header of an active message.
pub const MAX_HEADER: usize = 32 << 10;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// An id is never reused, and one that is out of date is harmless.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub(super) Id);

        impl $name {
            /// Names nothing.
            pub const NONE: Self = Self::from_bits(0);

            /// A small number that no other live id of this type has, for side tables.
            #[inline]
            pub const fn index(self) -> usize {
                self.0.index()
            }

            /// The id as a number, which is zero only for `NONE`.
            #[inline]
            pub const fn to_bits(self) -> u64 {
                self.0.to_bits()
            }

            /// The id with this number.
            #[inline]
            pub const fn from_bits(bits: u64) -> Self {
                Self(Id::from_bits(bits))
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::NONE
            }
        }
    )*};
}

ids! {
    /// Names an endpoint of a worker.
    EndpointId;
    /// Names an operation whose outcome has not been taken.
    RequestId;
    /// Names a message that the worker holds.
    MessageId;
    /// Names a listener of a worker.
    ListenerId;
}

/// The state of an operation when the call that posted it returns.
#[derive(Debug)]
#[must_use = "a request that is never taken or detached stays in the worker"]
pub enum Posted {
    /// It is over, for better or worse.
    Done(Outcome),
    /// It goes on.
    Pending(RequestId),
}

impl Posted {
    /// Of an operation that has been issued whole, and has a request only if it waits for something.
    #[inline(always)]
    pub(super) fn of(request: RequestId) -> Self {
        match request {
            RequestId::NONE => Self::Done(Outcome::default()),
            id => Self::Pending(id),
        }
    }
}

/// Takes apart what a call has returned and puts it together again, so that a quicker path beside
/// that call does not have to return through memory too.
#[inline(always)]
pub(super) fn rebuilt(posted: Result<Posted>) -> Result<Posted> {
    match posted {
        Ok(Posted::Pending(id)) => Ok(Posted::Pending(id)),
        Ok(Posted::Done(Outcome { word, len, receipt, error: None })) => {
            Ok(Posted::Done(Outcome { word, len, receipt, error: None }))
        }
        failed => failed,
    }
}

/// How an operation ended.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The tag of a message that was received, or the value that an atomic fetched.
    pub word: u64,
    /// The true length of a message that was received, or the bytes read from a stream.
    pub len: usize,
    /// What a receive or a read has consumed, for [`put_back`](super::Core::put_back).
    pub receipt: Receipt,
    /// Why it failed. After a truncation, the other fields hold too.
    pub error: Option<Error>,
}

impl Outcome {
    /// The word and the length, or the error.
    #[inline(always)]
    pub fn into_result(self) -> Result<(u64, usize)> {
        self.error.map_or(Ok((self.word, self.len)), Err)
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}

/// Something for the core's user to act on.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A [watched](super::Core::watch) request is over, and its outcome can be taken.
    Completed {
        /// The request.
        request: RequestId,
        /// What it was watched with.
        token: u64,
    },
    /// An active message has arrived, or been announced. It must be received or released.
    Message {
        /// The id that it was sent to.
        id: u16,
        /// The message.
        message: MessageId,
    },
    /// The active messages of an endpoint are no longer wanted; see
    /// [`discard_unread`](super::Core::discard_unread).
    Discarded {
        /// The endpoint.
        endpoint: EndpointId,
    },
    /// Somebody has dialled a listener.
    ConnectionRequest(ConnectionRequest),
    /// A connection has ended, or could not be made, and all its operations have completed. This
    /// comes once for every endpoint that was not closed or aborted here, peers' own included.
    Disconnected {
        /// The endpoint. One that was made here stays, refusing all, until it is closed.
        endpoint: EndpointId,
        /// Why: [`NotConnected`](rucx_ucs::Status::NotConnected) if the peer closed.
        error: Error,
    },
}

/// How a message travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendMode {
    /// As suits its size and the receiver's budget.
    #[default]
    Auto,
    /// With its envelope.
    Eager,
    /// Only once the receiver has a buffer for it.
    Rendezvous,
    /// As `Auto`, but the send completes only after a receive has matched it.
    Synchronous,
}

/// All of an active message but its data.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ActiveHeader<'a> {
    /// Chooses the receiver's handler.
    pub id: u16,
    /// Carried to the receiver, for a layer above to use.
    pub flags: u16,
    /// At most [`MAX_HEADER`] bytes, which are copied.
    pub bytes: &'a [u8],
}

impl<'a> ActiveHeader<'a> {
    /// The header `bytes` for the handler `id`.
    #[inline(always)]
    pub fn new(id: u16, flags: u16, bytes: &'a [u8]) -> Self {
        Self { id, flags, bytes }
    }
}

/// A message that the worker holds. The pointers are valid until it is released.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MessageInfo {
    /// The endpoint that it arrived on, which may be one that only the peer made.
    pub endpoint: EndpointId,
    /// The flags of an active message.
    pub flags: u16,
    /// The header of an active message.
    pub header: NonNull<u8>,
    /// Its length.
    pub header_len: usize,
    /// The data of an eager active message, or of a piece of a stream.
    pub data: Option<NonNull<u8>>,
    /// The length of the data, wherever it is.
    pub len: usize,
    /// Where the [headroom](crate::WorkerOptions::headroom) ends: at `data`, if that is here. For a
    /// piece of a stream it may be unaligned, and for a tagged message there is none.
    pub headroom_end: NonNull<u8>,
}

// SAFETY: these are only addresses; using them is `unsafe` on any thread.
unsafe impl Send for MessageInfo {}
// SAFETY: as above.
unsafe impl Sync for MessageInfo {}

/// When a read from a stream is complete, besides when its buffer is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fill {
    /// Not before.
    All,
    /// Once it has any bytes. The end of the stream is then a read of nothing, and no error.
    Any,
    /// Once it has some whole elements of this many bytes.
    Multiple(usize),
}

/// Where in a peer's region a put or a get goes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Place<'a> {
    /// One range that starts at this offset.
    At(u64),
    /// These ranges, one after the other. Together they are as long as the local data.
    Extents(&'a [Extent]),
}

/// An update of one word of a peer's region.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Atomic<'a> {
    /// The region.
    pub key: &'a RemoteKey,
    /// Where the word is in it. It must be aligned to its size.
    pub offset: u64,
    /// The update.
    pub op: AtomicOp,
    /// The size of the word.
    pub width: Width,
}

impl<'a> Atomic<'a> {
    /// Applies `op` to the word at `offset` of the region that `key` names.
    #[inline(always)]
    pub fn new(key: &'a RemoteKey, offset: u64, op: AtomicOp, width: Width) -> Self {
        Self { key, offset, op, width }
    }
}

/// What a put does besides writing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PutOptions<'a> {
    /// It completes only when the bytes are in the target's memory, and reports a refusal itself.
    pub acknowledged: bool,
    /// Once the bytes are there, and never if they are refused, this is applied and the target woken.
    pub signal: Option<Atomic<'a>>,
}

impl PutOptions<'_> {
    /// [Acknowledged](Self::acknowledged), and nothing else.
    pub const ACKNOWLEDGED: Self = Self { acknowledged: true, signal: None };
}
