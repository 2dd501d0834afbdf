//! The arguments of puts, gets and atomics.

use rucx_uct::{AtomicOp, RemoteKey, Width};

use crate::buffer::pieces::Extent;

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
