//! Binding a key: asking the target, once, whether accesses to its region can go by IPC.
//!
//! An access waits at the head of its queue for the answer. So one that cannot go by IPC is staged
//! in its proper order, and none has to be taken back.
#![allow(unsafe_code)]

use rucx_ucs::{Result, Status};
use rucx_uct::{Access, Core as Uct, MemoryKind, Span};
use zerocopy::IntoBytes;

use super::state::Binding;
use crate::device::Export;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::Role;
use crate::wire;
use crate::worker::state::State;

/// A shorter put is staged, and so completes without its target's progress.
const PUT_FROM: usize = 4 << 10;
/// An endpoint forgets its bindings at this count, since a refused region is never recalled.
const MAX_BINDINGS: usize = 16 << 10;

impl State {
    /// Whether a put or a get goes by IPC. It blocks until the target has said.
    pub(crate) fn goes_by_ipc(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<bool> {
        let Some((bind, source)) = self.bind_for(uct, endpoint, id) else { return Ok(false) };
        let route = self.endpoint(endpoint)?.route.ok_or_else(blocked)?;
        let bindings = &mut self.ipc(endpoint).ok_or_else(blocked)?.bindings;
        match bindings.get(&bind) {
            Some(Binding::Asked) => return Err(blocked()),
            Some(binding) => return Ok(!matches!(binding, Binding::Refused)),
            None if bindings.len() >= MAX_BINDINGS => bindings.clear(),
            None => {}
        }
        let export = match source.map(|source| self.export(source)) {
            Some(Err(_)) => return Ok(false),
            export => export.and_then(Result::ok),
        };
        self.send_binding(uct, route.lane, (wire::IPC_BIND, 0), bind, export)?;
        self.ipc(endpoint).map(|ipc| ipc.bindings.insert(bind, Binding::Asked));
        Err(blocked())
    }

    /// The binding that an access needs, and the start of its source if it is a put.
    pub(super) fn bind_for(
        &mut self,
        uct: &Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Option<(wire::Bind, Option<Span<'static>>)> {
        let request = self.requests.live(id)?;
        let (is_put, extra) = (request.role == Role::Put, request.extra.as_ref()?);
        let key = extra.key.as_ref().filter(|_| !extra.plan.must_emulate)?;
        let (region, kind) = (key.id(), if is_put { request.data.kind() } else { key.kind() });
        let is_worth_it = !is_put || request.end >= PUT_FROM || extra.plan.wants_answer;
        let (MemoryKind::Device(ordinal), true) = (kind, is_worth_it) else { return None };
        let source = if is_put { Some(request.data.piece_at(0)?) } else { None };
        self.allows_ipc(uct, endpoint).then_some(())?;
        let ordinal = if is_put { ordinal } else { self.reader_for(id)? };
        Some((wire::Bind::new(region, is_put, ordinal), source))
    }

    /// The handle of the allocation that holds all of `memory`.
    pub(crate) fn export(&self, memory: Span<'_>) -> Result<Export> {
        let device = self.context.device()?;
        crate::device::check_owner(&**device, memory)?;
        let export = device.export(memory.as_ptr())?;
        let is_whole = export.contains(memory.as_ptr().addr() as u64, memory.len());
        is_whole.then_some(export).ok_or_else(|| Status::Unsupported.into())
    }

    fn send_binding(
        &mut self,
        uct: &mut Uct,
        lane: rucx_uct::EndpointId,
        (kind, word): (u8, u64),
        bind: wire::Bind,
        export: Option<Export>,
    ) -> Result<()> {
        let export = export.map(|export| export.to_bytes());
        let body = [bind.as_bytes().into(), export.as_slice().as_flattened().into()];
        let handoff = uct.am_bcopy(lane, kind, word, &body)?;
        self.note_handoff(lane, handoff, RequestId::NONE);
        Ok(())
    }

    pub(super) fn on_bind(
        &mut self,
        endpoint: EndpointId,
        bind: wire::Bind,
        source: Option<Export>,
    ) -> Result<()> {
        let unanswered = &mut self.ipc(endpoint).ok_or(Status::NotConnected)?.unanswered;
        if unanswered.len() >= MAX_BINDINGS {
            return Err(wire::violation("more bindings than can be answered"));
        }
        unanswered.push_back((bind, source));
        self.schedule(endpoint);
        Ok(())
    }

    /// Each answer is worked out as it leaves, so that it is never older than a recall.
    #[cold]
    pub(crate) fn answer_binds(&mut self, uct: &mut Uct, id: EndpointId) {
        while let Some(route) = self.endpoints.get(id.0).and_then(|endpoint| endpoint.route)
            && let Some(&(bind, source)) = self.ipc(id).and_then(|ipc| ipc.unanswered.front())
        {
            let answer = self.try_bind(uct, id, bind, source).inspect_err(|error| {
                rucx_ucs::log!(info, %error, "a peer's accesses to a region are staged on the host");
            });
            let header = (wire::IPC_BOUND, answer.is_ok().into());
            if self.send_binding(uct, route.lane, header, bind, answer.ok().flatten()).is_err() {
                return;
            }
            self.ipc(id).map(|ipc| ipc.unanswered.pop_front());
        }
    }

    /// Opens the source of a put, or exports the region for gets.
    fn try_bind(
        &mut self,
        uct: &Uct,
        endpoint: EndpointId,
        bind: wire::Bind,
        source: Option<Export>,
    ) -> Result<Option<Export>> {
        self.allows_ipc(uct, endpoint).then_some(()).ok_or(Status::Rejected)?;
        self.watch_revocations();
        let rights = if source.is_some() { Access::WRITE } else { Access::READ };
        let region = self.context.uct().resolve_whole(bind.region(), rights)?;
        if let Some(source) = source {
            let ordinal = region.read(|region| self.writer_of(region))?;
            // SAFETY: the peer is this user on this host, as checked above.
            return unsafe { self.context.device()?.import(&source, ordinal) }.map(|_| None);
        }
        let export = region.read(|region| self.export(region))?;
        self.lend(endpoint, export.addresses());
        Ok(Some(export))
    }

    pub(super) fn on_bound(
        &mut self,
        endpoint: EndpointId,
        is_granted: bool,
        bind: wire::Bind,
        region: Option<Export>,
    ) {
        let granted = if bind.is_put() { Some(Binding::Put) } else { region.map(Binding::Get) };
        if let Some(binding) = self.ipc(endpoint).and_then(|ipc| ipc.bindings.get_mut(&bind)) {
            *binding = granted.filter(|_| is_granted).unwrap_or(Binding::Refused);
        }
        self.schedule(endpoint);
    }
}
