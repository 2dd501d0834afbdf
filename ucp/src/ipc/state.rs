//! What an endpoint holds of its peer's memory, and what the peer holds of this side's.

use std::collections::VecDeque;
use std::ops::Range;

use rucx_uct::RemoteKey;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pinned::PinnedMappings;
use super::withdrawals::{MappedWithdrawals, Withdrawals};
use crate::device::{Export, Import};
use crate::wire;

#[derive(Default)]
pub(crate) struct Ipc {
    pub(super) answers: FxHashMap<wire::Query, Reachability>,
    /// The peer's queries, each with the source of its put if it is for one.
    pub(super) unanswered: VecDeque<(wire::Query, Option<PutSource>)>,
    pub(super) withdrawals: Option<Withdrawals>,
    pub(super) peers_withdrawals: Option<MappedWithdrawals>,
    /// The allocations of the peer's regions, by their id and the accelerator that reads them. They
    /// stay open until the peer says that it has revoked one. Other imports soon close by themselves.
    pub(super) imports: FxHashMap<(u64, u16), (Range<u64>, Import)>,
    pub(crate) pinned: PinnedMappings,
    /// The addresses here that the peer keeps open or pinned.
    pub(super) mapped_by_peer: FxHashSet<Range<u64>>,
}

/// Whether accesses to one of the peer's regions can go by IPC.
#[derive(Clone, Copy)]
pub(super) enum Reachability {
    Asked,
    Refused,
    /// It holds for one access only, since a stable key works again once its memory is exposed again.
    UnknownKey,
    Put,
    Get(Export),
}

/// What the target of a put must be able to open.
#[derive(Clone)]
pub(super) struct PutSource {
    pub(super) export: Export,
    pub(super) withdrawals: RemoteKey,
}
