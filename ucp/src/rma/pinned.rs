//! Copies between device memory and a peer's allocation, by the device itself.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, Mapping, MemoryKind};

use crate::buffer::pieces::Piece;
use crate::device::{CopyRange, Direction};
use crate::endpoint::control::Control;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::ipc::pinned::by_chunk;
use crate::request::record::Role;
use crate::wire;
use crate::worker::state::State;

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
        if !self.ipc(endpoint).ok_or_else(blocked)?.pinned.contains(key.id()) {
            let notice = Control::new(wire::IPC_PINNED, addresses.start, &addresses.end);
            self.send_control(uct, endpoint, notice);
        }
        let ipc = self.endpoints.get_mut(endpoint.0).and_then(|it| it.ipc.as_mut());
        let pinned = ipc.ok_or_else(blocked)?.pinned.get_or_insert(key.id(), mapping, addresses);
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
