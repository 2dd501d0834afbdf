//! Whether a peer may map this side's memory, and telling it when that memory is revoked.

use std::ops::Range;

use rucx_uct::Core as Uct;

use super::state::{Ipc, Reachability};
use crate::collections::range::overlap;
use crate::endpoint::control::Control;
use crate::ids::EndpointId;
use crate::wire;
use crate::worker::state::{Core, State};

impl Core {
    /// Whether device memory may move between this process and the endpoint's peer with no copy
    /// through the host. It is false until the endpoint is connected.
    pub fn allows_device_ipc(&self, endpoint: EndpointId) -> bool {
        self.state.allows_ipc(&self.uct, endpoint)
    }
}

impl State {
    /// Whether handles may pass on this endpoint. Each opens a whole allocation, for writing too.
    pub(crate) fn allows_ipc(&self, uct: &Uct, id: EndpointId) -> bool {
        let route = self.endpoints.get(id.0).and_then(|endpoint| endpoint.route);
        self.context.config().transports().allows_cuda_ipc()
            && route.and_then(|route| uct.peer(route.lane)).is_some_and(|peer| peer.is_same_user)
    }

    pub(crate) fn ipc(&mut self, id: EndpointId) -> Option<&mut Ipc> {
        let endpoint = self.endpoints.get_mut(id.0).filter(|endpoint| !endpoint.has_ended)?;
        Some(endpoint.ipc.get_or_insert_default())
    }

    /// Notes that the peer must hear when a region at these addresses is revoked.
    pub(super) fn note_peer_mapping(&mut self, id: EndpointId, addresses: Range<u64>) {
        if self.ipc(id).is_some_and(|ipc| ipc.mapped_by_peer.insert(addresses.clone())) {
            self.watch_revocations().report(addresses);
        }
    }

    /// Tells the peers that hold memory at these addresses to close their handles, so that it can
    /// be freed.
    pub(crate) fn announce_revocation(&mut self, uct: &mut Uct, revoked: &Range<u64>) {
        let mut notices = Vec::new();
        for (id, endpoint) in self.endpoints.iter_mut() {
            let Some(ipc) = &mut endpoint.ipc else { continue };
            notices.extend(
                ipc.mapped_by_peer.extract_if(|it| overlap(it, revoked)).map(|it| (id, it)),
            );
        }
        for (id, Range { start, end }) in notices {
            self.send_control(uct, EndpointId(id), Control::new(wire::IPC_CLOSE, start, &end));
        }
    }

    /// The allocation may have been revoked before this notice arrived.
    pub(super) fn on_pinned(&mut self, uct: &mut Uct, id: EndpointId, addresses: Range<u64>) {
        let Range { start, end } = addresses;
        let (first, len) = (std::ptr::without_provenance(start as usize), end.wrapping_sub(start));
        let find = |state: &Self| state.context.uct().find_allocation(first, len as usize);
        if let Some((_, key, _)) = find(self) {
            self.note_peer_mapping(id, key.address()..key.address() + key.len());
        }
        if find(self).is_none() {
            self.send_control(uct, id, Control::new(wire::IPC_CLOSE, start, &end));
        }
    }

    pub(super) fn on_ipc_close(&mut self, id: EndpointId, addresses: &Range<u64>) {
        let Some(ipc) = self.ipc(id) else { return };
        ipc.imports.retain(|_, (held, _)| !overlap(held, addresses));
        ipc.answers.retain(
            |_, answer| !matches!(answer, Reachability::Get(it) if overlap(&it.addresses(), addresses)),
        );
        ipc.pinned.remove(addresses);
    }
}
