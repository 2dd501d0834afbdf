//! The state of an endpoint's accesses, and of each access.

use std::collections::VecDeque;

use rucx_ucs::Error;
use rucx_uct::{MemoryKind, RegionBound, RemoteKey};

use crate::collections::queue::Queue;
use crate::ids::RequestId;

/// Below this, bcopy is faster than zcopy, which must wait for a completion.
pub(crate) const ZCOPY_FROM: usize = 512;
/// The most weight that an endpoint's gets may have at the target: see [`weight_of`].
pub(crate) const GET_WINDOW: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Begin,
    Data(Method),
    Atomic,
    End,
}

/// How far an access has got.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub(crate) phase: Phase,
    /// The paths that it has used.
    pub(crate) paths: Paths,
    /// The bytes that have been put, or asked for.
    pub(crate) issued: usize,
    /// Its share of the endpoint's `GET_WINDOW`.
    pub(crate) weight: usize,
    /// A put is acknowledged, or an atomic fetches.
    pub(crate) wants_answer: bool,
    /// A put by IPC waits for an answer though its user did not ask, so a flush reports its refusal too.
    pub(crate) is_answer_forced: bool,
    /// The transport has failed to reach the key.
    pub(crate) must_emulate: bool,
    /// One of a receive's reads has failed, so its RTR asks for the whole message.
    pub(crate) has_failed_read: bool,
    /// The adapter cannot use the buffer where it lies.
    pub(crate) must_copy: bool,
    /// How many of a send's holds are windows.
    pub(crate) windows: u32,
    /// A receive has read its message with a key that the sender invalidates before reusing the
    /// buffer, so it needs no reply.
    pub(crate) is_confirmed: bool,
    /// A device copies from the peer's memory to the buffer, and holds the request meanwhile.
    pub(crate) is_read_by_device: bool,
}

impl Plan {
    pub(crate) fn has_begun(&self) -> bool {
        self.issued > 0 || matches!(self.phase, Phase::Atomic | Phase::End)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    Mapped,
    Native,
    Emulated,
    /// CUDA IPC: the side that owns the destination has its GPU copy from the other's memory.
    Ipc,
}

/// A set of the paths by which accesses reach the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Paths(pub(crate) u8);

impl Paths {
    /// The transport's own operations, which its fence orders.
    pub(crate) const NATIVE: Self = Self(1);
    /// Messages on the main connection that the target acts on as they arrive.
    pub(crate) const ORDERED: Self = Self(2);
    /// Puts that are striped or that a device carries out, and gets that the target answers from
    /// its bulk queue.
    pub(crate) const UNORDERED: Self = Self(4);
    /// The transport's own operations, on several connections.
    pub(crate) const STRIPED: Self = Self(Self::NATIVE.0 | Self::UNORDERED.0);
    pub(crate) const ALL: Self = Self(7);

    /// The path of a put that is one message on the main connection.
    #[inline(always)]
    pub(crate) fn of_put(key: &RemoteKey) -> Self {
        if key.kind() == MemoryKind::Host { Self::ORDERED } else { Self::UNORDERED }
    }

    #[inline(always)]
    pub(crate) fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// What the list of extents in a peer's put or get amounts to.
#[derive(Clone, Copy)]
pub(crate) struct ExtentSummary {
    pub(crate) bound: RegionBound,
    pub(crate) len: usize,
    pub(crate) flags: u32,
}

/// What a target spends on one request for `count` extents, in units of an extent.
pub(crate) const fn weight_of(count: usize) -> usize {
    count + 64
}

/// An endpoint's remote accesses.
#[derive(Default)]
pub(crate) struct Accesses {
    /// Those that have not been issued whole. `None` is a fence.
    pub(crate) queue: Queue<Option<RequestId>>,
    /// Those that have, oldest first. Some behind the first may have completed.
    pub(crate) in_flight: VecDeque<RequestId>,
    /// The paths in use since the last fence, and those before it that may not have drained.
    pub(super) used: Paths,
    pub(super) fenced: Paths,
    pub(crate) native_writes: u64,
    pub(super) native_confirmed: u64,
    /// The weight of the gets that this side has asked for, and of those that it is answering.
    pub(crate) asked: usize,
    pub(crate) serving: usize,
    /// The first refusal that no request or flush has reported.
    pub(crate) fault: Option<Error>,
    /// The connection ended with writes unconfirmed.
    pub(crate) has_lost_writes: bool,
    /// The connection failed with writes or messages that the peer may not have, and no flush has
    /// said so.
    pub(crate) has_lost_data: bool,
    /// Whether a close has queued its second flush.
    pub(super) has_final_flush: bool,
}

impl Accesses {
    #[inline(always)]
    pub(crate) fn is_busy(&self) -> bool {
        !self.in_flight.is_empty() || !self.queue.is_empty()
    }

    #[inline(always)]
    pub(crate) fn is_clear_for_native(&self) -> bool {
        self.queue.is_empty() && self.fenced.0 <= Paths::NATIVE.0
    }

    /// Whether an emulated access may take `path` now.
    #[inline(always)]
    pub(crate) fn is_clear_for(&self, path: Paths) -> bool {
        self.queue.is_empty() && self.fenced.0 & !(path.0 & Paths::ORDERED.0) == 0
    }

    /// Notes an access that was loads and stores.
    #[inline(always)]
    pub(crate) fn note_native(&mut self, is_write: bool) {
        self.used.add(Paths::NATIVE);
        self.native_writes += u64::from(is_write);
    }

    /// Makes the next access wait until all earlier ones are confirmed.
    pub(crate) fn fence_unordered(&mut self) {
        self.fenced.add(Paths::UNORDERED);
    }

    pub(crate) fn confirm_native(&mut self, count: u64) {
        self.native_confirmed = self.native_confirmed.max(count);
    }

    /// Takes off the weight of a completed get: a peer's that this side `has_served`, or its own.
    pub(crate) fn forget(&mut self, has_served: bool, plan: &Plan) {
        *(if has_served { &mut self.serving } else { &mut self.asked }) -= plan.weight;
    }
}
