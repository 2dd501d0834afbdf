//! Tells the target of a put, through shared memory, that the put has been given up.
//!
//! A message would wait behind the put. The target would then read a source that the program has
//! got back and refilled, and deliver bytes that were never put.

use std::sync::atomic::Ordering::SeqCst;

use rucx_ucs::Result;
use rucx_uct::{Access, Mapping, Region, RegionSlice, RemoteKey};

use crate::context::Context;
use crate::ids::RequestId;

/// Each slot holds the id of the last withdrawn request that has its index. Pages exist once written.
const SLOTS: usize = 1 << 17;

fn offset_of(id: RequestId) -> usize {
    id.index() % SLOTS * size_of::<u64>()
}

/// The initiator's side. Dropping it, as the end of its endpoint does, withdraws every put.
pub(super) struct Withdrawals(Region);

impl Withdrawals {
    pub(super) fn new(context: &Context) -> Result<Self> {
        // Not through ucp's context, which would register it with the adapters.
        let pages = context.uct().allocate(SLOTS * size_of::<u64>())?;
        Ok(Self(context.uct().expose(pages, Access::ALL)?))
    }

    pub(super) fn key(&self) -> RemoteKey {
        self.0.key()
    }

    pub(super) fn withdraw(&self, id: RequestId) {
        self.0.atomic_u64(offset_of(id)).expect("it has every slot").store(id.to_bits(), SeqCst);
    }
}

/// The target's mapping of an initiator's [`Withdrawals`].
pub(super) struct MappedWithdrawals(RegionSlice);

impl MappedWithdrawals {
    pub(super) fn new(mapping: Mapping) -> Self {
        Self(mapping.into())
    }

    pub(super) fn has(&self, id: RequestId) -> bool {
        let slot = self.0.atomic_u64(offset_of(id));
        slot.map_or(true, |slot| slot.load(SeqCst) == id.to_bits()) || self.0.is_revoked()
    }
}
