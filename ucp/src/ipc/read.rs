//! Reading a peer's device memory, for a receive or a get.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Access, Core as Uct, MemoryKind, RegionId, Span};

use super::state::Reachability;
use super::warning::warn_of_staging;
use crate::buffer::pieces::{Extent, Piece};
use crate::device::{CopyRange, Direction, Export, Import, check_owner};
use crate::endpoint::control::Control;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{Role, Stage};
use crate::wire;
use crate::worker::device_work::CopyWaiter;
use crate::worker::state::State;

impl State {
    /// The accelerator whose copies reach `memory` where it lies.
    pub(super) fn device_for_span(&self, memory: Span<'_>) -> Result<u16> {
        let device = self.context.device()?;
        match memory.kind() {
            MemoryKind::Device(ordinal) => check_owner(&**device, memory).map(|()| ordinal),
            _ => device.pinned_for(memory).ok_or_else(|| {
                Error::new(
                    Status::Unsupported,
                    "a device cannot write to memory that is not pinned",
                )
            }),
        }
    }

    /// The accelerator whose copies reach all of a request's buffer.
    pub(crate) fn device_for_request(&self, id: RequestId) -> Option<u16> {
        let pieces = self.requests.get(id)?.data.pieces();
        self.scratch.stagers.prepare(pieces).ok()?;
        let mut pieces = pieces.iter().filter(|piece| !piece.is_empty());
        let &first = pieces.next()?;
        let ordinal = self.device_for_span(first).ok()?;
        let is_alike =
            |&piece: &Span<'_>| piece.kind() == first.kind() && self.device_for_span(piece).is_ok();
        pieces.all(is_alike).then_some(ordinal)
    }

    /// Opens an allocation of the peer's. That of a region is kept open.
    pub(super) fn import(
        &mut self,
        uct: &Uct,
        endpoint: EndpointId,
        (export, ordinal): (&Export, u16),
        is_region: bool,
    ) -> Result<Import> {
        self.allows_ipc(uct, endpoint).then_some(()).ok_or(Status::Rejected)?;
        // SAFETY: the peer is this user on this host.
        let import = unsafe { self.context.device()?.import(export, ordinal) }
            .inspect_err(warn_of_staging)?;
        if let Some(ipc) = self.ipc(endpoint).filter(|_| is_region && !import.is_local()) {
            ipc.imports.insert((export.id, ordinal), (export.addresses(), import.clone()));
        }
        Ok(import)
    }

    /// Starts to read what a matched RTS names.
    pub(crate) fn fetch_by_ipc(
        &mut self,
        uct: &Uct,
        endpoint: EndpointId,
        id: RequestId,
        export: &Export,
    ) -> Result<()> {
        let ordinal = self.device_for_request(id).ok_or(Status::Unsupported)?;
        let import = self.import(uct, endpoint, (export, ordinal), false)?;
        self.start_read(id, ordinal, &import, 0)
    }

    /// Starts a get from a region that the target has exported.
    pub(crate) fn get_by_ipc(
        &mut self,
        uct: &Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        let (query, _) = self.query_for(uct, endpoint, id).ok_or(Status::Unsupported)?;
        let Some(&Reachability::Get(export)) =
            self.ipc(endpoint).and_then(|it| it.answers.get(&query))
        else {
            return Err(Status::Unsupported.into());
        };
        let import =
            self.import(uct, endpoint, (&export, query.ordinal()), true).map_err(|error| {
                self.ipc(endpoint).map(|ipc| ipc.answers.insert(query, Reachability::Refused));
                error.with_status(Status::Unsupported)
            })?;
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let start = request.extra().key.as_ref().ok_or_else(blocked)?.address();
        self.start_read(id, query.ordinal(), &import, start)
    }

    /// Starts the copies from a request's extents, which are relative to the peer's address `start`.
    fn start_read(
        &mut self,
        id: RequestId,
        ordinal: u16,
        import: &Import,
        start: u64,
    ) -> Result<()> {
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let (end, extra) = (request.end, request.extra.as_mut().ok_or_else(blocked)?);
        let (mut copies, mut position) = (Vec::with_capacity(extra.extents.list.len()), 0);
        for Extent { offset, len } in extra.extents.walk(0..end) {
            let (source, first) = (import.span(start.wrapping_add(offset), len)?, position);
            request.data.walk(first..first + len, |piece| {
                copies.push(CopyRange::new(piece, source.part(position - first, piece.len())));
                position += piece.len();
                Ok(true)
            })?;
        }
        let direction = Direction::from_device_to(request.data.kind());
        let mut batcher = self.scratch.stagers.batcher().lock();
        let ticket = batcher.next_ticket();
        // SAFETY: the poster lent the buffer for writing, and the request waits for the ticket, even
        // if it is ended early. `device_for_request` has found the buffer within this accelerator's reach.
        unsafe { batcher.copy(ordinal, &copies, direction, Some(import)) }?;
        batcher.start();
        drop(batcher);
        (request.holds, request.moved) = (request.holds + 1, end);
        (extra.plan.issued, extra.plan.is_read_by_device) = (end, true);
        self.await_copies(ticket..ticket + 1, CopyWaiter::Read(id));
        Ok(())
    }

    /// A device's read has ended. The data is valid only if the peer confirms that the source was
    /// still lent.
    pub(crate) fn on_read(&mut self, uct: &mut Uct, id: RequestId, result: Result<()>) {
        let Some(request) = self.requests.live(id) else { return };
        let (endpoint, region) = (request.endpoint, request.extra().key.as_ref().map(|it| it.id()));
        match (request.role, request.stage, region, result) {
            (_, Stage::Fetched, _, result) => {
                // After a failure the sender can still push it, or say why not.
                (request.holds, request.moved) = (0, if result.is_ok() { request.end } else { 0 });
                request.extra().plan.is_read_by_device = result.is_ok();
                return self.send_rtr(uct, id);
            }
            (Role::Get, _, _, Err(error)) => return self.terminate(uct, id, error),
            (Role::Get, _, Some(region), Ok(())) => {
                request.awaited += 1;
                let check = Control::new(wire::IPC_CHECK, id.to_bits(), &region.to_bytes());
                self.send_control(uct, endpoint, check);
            }
            _ => {}
        }
        self.drop_hold(id);
    }

    pub(super) fn on_check(&mut self, uct: &mut Uct, id: EndpointId, word: u64, region: [u8; 16]) {
        let resolved = self.context.uct().resolve(RegionId::from_bytes(region), 0, 0, Access::READ);
        let status = resolved.map_or_else(|error| error.status(), |_| Status::Ok);
        self.send_control(uct, id, Control::reply(word, status, 0));
    }
}
