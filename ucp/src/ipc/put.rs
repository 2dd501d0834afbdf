//! Puts from device memory: the initiator says where the bytes are, and the target reads them.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::{Access, Core as Uct, EndpointId as LaneId, Span};
use zerocopy::IntoBytes;

use crate::buffer::pieces::{Extent, Piece};
use crate::device::{CopyRange, Direction, Export};
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::rma::state::ExtentSummary;
use crate::wire;
use crate::worker::state::State;

/// What one piece takes in a message: its extent, and the address of its source.
const PIECE_LEN: usize = size_of::<Extent>() + size_of::<u64>();

impl State {
    /// Sends the next pieces that lie in one allocation, and returns their length. If that
    /// allocation cannot be exported, it sends bytes instead.
    pub(crate) fn put_by_ipc(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<usize> {
        let route = self.endpoint(endpoint)?.route.ok_or_else(blocked)?;
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let (position, end, kind) = (request.extra().plan.issued, request.end, request.data.kind());
        let first = request.data.piece_at(position).filter(|piece| piece.kind() == kind);
        let Some((first, export)) = first.and_then(|it| Some((it, self.export(it).ok()?))) else {
            return self.put_fragment(uct, route.lane, id);
        };
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let extra = request.extra.as_mut().ok_or_else(blocked)?;
        let most = (self.transports[route.transport].fragment - Export::LEN) / PIECE_LEN;
        let (extents, mut sources, mut len) = (&mut self.extents, Vec::new(), 0);
        extents.clear();
        for extent in extra.extents.walk(position..end) {
            let start = len;
            request.data.walk(position + start..position + start + extent.len, |piece| {
                let address = piece.as_ptr().addr() as u64;
                let goes = sources.len() < most && export.contains(address, piece.len());
                if goes {
                    extents.push(extent.part(len - start, piece.len()));
                    sources.push(address);
                    len += piece.len();
                }
                Ok(goes)
            })?;
            if len < start + extent.len {
                break;
            }
        }
        let region = extra.key.as_ref().ok_or_else(blocked)?.id().to_bytes();
        let flags = wire::ANSWERED
            | wire::flag(wire::FROM_REGION, first.is_in_region())
            | wire::flag(wire::CONTINUED, position > 0);
        let vector = wire::Vector { region, count: extents.len() as u32, flags };
        let handle = export.to_bytes();
        let body = [vector.as_bytes(), Extent::bytes(extents), &handle, sources.as_bytes()];
        let handoff =
            uct.am_bcopy(route.lane, wire::IPC_PUT, id.to_bits(), &body.map(Span::from))?;
        self.note_handoff(route.lane, handoff, id);
        self.lanes.get_mut(route.lane).ok_or_else(blocked)?.written += 1;
        if first.is_in_region() {
            self.note_peer_mapping(endpoint, export.addresses());
        }
        Ok(len)
    }

    /// Keeps the target from starting to read the source of a put that is given up. A read that it has
    /// started cannot be stopped, so later accesses wait for its end. Otherwise it could overwrite them.
    #[cold]
    pub(crate) fn withdraw_put(&mut self, endpoint: EndpointId, id: RequestId) {
        let Some(owner) = self.endpoints.get_mut(endpoint.0) else { return };
        if let Some(withdrawals) = owner.ipc.as_ref().and_then(|ipc| ipc.withdrawals.as_ref()) {
            withdrawals.withdraw(id);
            owner.rma.fence_unordered();
        }
    }

    pub(super) fn on_ipc_put(
        &mut self,
        uct: &mut Uct,
        (endpoint, lane): (EndpointId, LaneId),
        word: u64,
        payload: Span<'_>,
    ) -> Result<()> {
        let (ExtentSummary { bound, len, flags }, rest) = self.read_extents(payload)?;
        let (export, rest) = wire::split(rest)?;
        let (export, mut sources) = (Export::from_bytes(export), vec![0_u64; self.extents.len()]);
        wire::split_into(rest, sources.as_mut_bytes())?;
        let withdrawals = self.ipc(endpoint).and_then(|ipc| ipc.peers_withdrawals.as_ref());
        let withdrawals =
            withdrawals.ok_or_else(|| wire::violation("a put by IPC with no query"))?;
        if withdrawals.has(RequestId::from_bits(word)) {
            // Its signal, if that has left, must not be applied either.
            self.lanes.get_mut(lane).into_iter().for_each(|lane| lane.refused = word);
            return Ok(());
        }
        if self.continues_refused_put(lane, word, flags) {
            return Ok(());
        }
        let started = self.resolve(bound, Access::WRITE).and_then(|target| {
            target.write(|region| {
                let (region, is_kept) = (region.as_span(), flags & wire::FROM_REGION != 0);
                let ordinal = self.device_for_span(region)?;
                let import = self.import(uct, endpoint, (&export, ordinal), is_kept)?;
                let copy = |(&Extent { offset, len }, &source): (&Extent, &u64)| {
                    Ok(CopyRange::new(
                        region.slice(offset as usize, len)?,
                        import.span(source, len)?,
                    ))
                };
                let copies: Vec<_> =
                    self.extents.iter().zip(&sources).map(copy).collect::<Result<_>>()?;
                let direction = Direction::from_device_to(region.kind());
                // SAFETY: the region is writable, and revoking it waits for the batcher.
                self.write_behind(lane, |batcher| unsafe {
                    batcher.copy(ordinal, &copies, direction, Some(&import))
                })
            })
        });
        if let Err(error) = started {
            rucx_ucs::log!(debug, %error, "cannot read the source of a peer's put");
            self.refuse(uct, endpoint, lane, word, flags, error.status());
        } else {
            self.count(endpoint, |counters| counters.peer_bytes_put += len as u64);
        }
        Ok(())
    }
}
