//! Copies between device memory and a peer's allocation, by the device itself.
//!
//! That needs the mapping pinned, which costs about as much as staging its bytes a few times, and
//! commits its pages. So it is pinned a chunk at a time, where enough has been staged.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, Mapping, MemoryKind, RegionId};
use rustc_hash::FxHashMap;

use crate::buffer::pieces::{Extent, Piece};
use crate::device::{CopyRange, Device, Direction};
use crate::endpoint::control::Control;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::ipc::state::{overlap, warn_of_staging};
use crate::request::record::Role;
use crate::wire;
use crate::worker::state::State;

const CHUNK: usize = 16 << 20;
/// A chunk is pinned once this share of it has moved.
const SHARE: usize = 8;

#[derive(Default)]
pub(crate) struct PinnedMappings(FxHashMap<RegionId, PinnedMapping>);

struct PinnedMapping {
    // Before the mapping, which must outlast them.
    chunks: FxHashMap<usize, Chunk>,
    mapping: Mapping,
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
    /// Pinned pages stay in memory even after their owner has freed them.
    pub(crate) fn remove(&mut self, addresses: &Range<u64>) {
        self.0.retain(|_, it| !overlap(&it.addresses, addresses) && !it.mapping.is_revoked());
    }
}

impl PinnedMapping {
    /// Counts `extent`, which lies in one chunk, and says whether that is pinned.
    fn pin(&mut self, device: &dyn Device, ordinal: u16, extent: Extent) -> bool {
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
fn by_chunk(mut extent: Extent) -> impl Iterator<Item = Extent> {
    std::iter::from_fn(move || {
        let len = extent.len.min(CHUNK - extent.offset as usize % CHUNK);
        let part = extent.part(0, len);
        extent = extent.part(len, extent.len - len);
        (len > 0).then_some(part)
    })
}

impl State {
    /// Has a device copy between its memory and `mapping`, and says whether it could.
    pub(super) fn copy_pinned(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
        mapping: &Mapping,
    ) -> Result<bool> {
        let Some(ordinal) = self.device_for_request(id) else { return Ok(false) };
        let key =
            self.requests.live(id).and_then(|it| it.extra().key.clone()).ok_or_else(blocked)?;
        let addresses = key.address()..key.address() + key.len();
        if !self.ipc(endpoint).ok_or_else(blocked)?.pinned.0.contains_key(&key.id()) {
            let notice = Control::new(wire::IPC_PINNED, addresses.start, &addresses.end);
            self.send_control(uct, endpoint, notice);
        }
        let ipc = self.endpoints.get_mut(endpoint.0).and_then(|it| it.ipc.as_mut());
        let pinned = ipc.ok_or_else(blocked)?.pinned.0.entry(key.id()).or_insert_with(|| {
            PinnedMapping { chunks: FxHashMap::default(), mapping: mapping.clone(), addresses }
        });
        let (device, request) =
            (self.context.device()?, self.requests.live(id).ok_or_else(blocked)?);
        debug_assert_ne!(request.data.kind(), MemoryKind::Host);
        let (is_put, extra) =
            (request.role == Role::Put, request.extra.as_mut().ok_or_else(blocked)?);
        let (mut copies, mut position, mut is_pinned) = (Vec::new(), 0, true);
        for extent in extra.extents.walk(0..request.end).flat_map(by_chunk) {
            let all = pinned.mapping.span().as_span();
            let (remote, first) = (all.slice(extent.offset as usize, extent.len)?, position);
            request.data.walk(first..first + extent.len, |local| {
                let remote = remote.part(position - first, local.len());
                let (to, from) = if is_put { (remote, local) } else { (local, remote) };
                copies.push(CopyRange::new(to, from));
                position += local.len();
                Ok(true)
            })?;
            is_pinned &= pinned.pin(&**device, ordinal, extent);
        }
        if !is_pinned {
            return Ok(false);
        }
        let direction = if is_put { Direction::ToHost } else { Direction::ToDevice };
        // SAFETY: the poster lent the buffer, the chunks are pinned, and this waits for the copies.
        let started = unsafe {
            self.scratch.stagers.batcher().lock().copy(ordinal, &copies, direction, None)
        };
        extra.plan.issued = request.end;
        started.and(self.scratch.stagers.settle()).map(|()| true)
    }
}
