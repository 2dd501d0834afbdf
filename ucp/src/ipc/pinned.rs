//! The mappings of a peer's allocations that are pinned for a device's copies.
//!
//! Pinning costs about as much as staging the bytes a few times, and commits the pages. So a mapping
//! is pinned a chunk at a time, where enough has been staged.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;

use rucx_uct::{Mapping, RegionId};
use rustc_hash::FxHashMap;

use super::warning::warn_of_staging;
use crate::buffer::pieces::{Extent, Piece};
use crate::collections::range::overlap;
use crate::device::Device;

const CHUNK: usize = 16 << 20;
/// A chunk is pinned once this share of it has moved.
const SHARE: usize = 8;

#[derive(Default)]
pub(crate) struct PinnedMappings(FxHashMap<RegionId, PinnedMapping>);

pub(crate) struct PinnedMapping {
    // Before the mapping, which must outlast them.
    chunks: FxHashMap<usize, Chunk>,
    pub(crate) mapping: Mapping,
    /// Where its owner has it.
    addresses: Range<u64>,
}

enum Chunk {
    /// With the bytes so far.
    Staged(usize),
    Pinned {
        _pin: Box<dyn Any + Send + Sync>,
    },
    Refused,
}

impl PinnedMappings {
    pub(crate) fn contains(&self, region: RegionId) -> bool {
        self.0.contains_key(&region)
    }

    pub(crate) fn get_or_insert(
        &mut self,
        region: RegionId,
        mapping: &Mapping,
        addresses: Range<u64>,
    ) -> &mut PinnedMapping {
        self.0.entry(region).or_insert_with(|| PinnedMapping {
            chunks: FxHashMap::default(),
            mapping: mapping.clone(),
            addresses,
        })
    }

    /// Pinned pages stay in memory even after their owner has freed them.
    pub(crate) fn remove(&mut self, addresses: &Range<u64>) {
        self.0.retain(|_, it| !overlap(&it.addresses, addresses) && !it.mapping.is_revoked());
    }
}

impl PinnedMapping {
    /// Counts `extent`, which lies in one chunk, and says whether that is pinned.
    pub(crate) fn pin(&mut self, device: &dyn Device, ordinal: u16, extent: Extent) -> bool {
        let (all, index) = (self.mapping.span().as_span(), extent.offset as usize / CHUNK);
        let memory = all.part(index * CHUNK, CHUNK.min(all.len() - index * CHUNK));
        let chunk = self.chunks.entry(index).or_insert(Chunk::Staged(0));
        if let Chunk::Staged(bytes) = chunk {
            *bytes += extent.len;
            if *bytes >= memory.len() / SHARE {
                // SAFETY: the mapping outlasts its chunks, and each copy is waited for at once.
                let pinned = unsafe { device.pin(memory, ordinal) };
                *chunk = pinned
                    .inspect_err(warn_of_staging)
                    .map_or(Chunk::Refused, |_pin| Chunk::Pinned { _pin });
            }
        }
        matches!(chunk, Chunk::Pinned { .. })
    }
}

/// The parts of `extent` in each chunk. A copy must not span two pins.
pub(crate) fn by_chunk(mut extent: Extent) -> impl Iterator<Item = Extent> {
    std::iter::from_fn(move || {
        let len = extent.len.min(CHUNK - extent.offset as usize % CHUNK);
        let part = extent.part(0, len);
        extent = extent.part(len, extent.len - len);
        (len > 0).then_some(part)
    })
}
