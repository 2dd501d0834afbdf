//! Asking the target, once for each region, whether accesses to it can go by IPC.
//!
//! An access waits at the head of its queue for the answer. So one that cannot go by IPC is staged
//! in its proper order, and none has to be taken back.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Access, Core as Uct, EndpointId as LaneId, MemoryKind, RemoteKey, Span};
use zerocopy::IntoBytes;

use super::state::{PutSource, Reachability};
use super::warning::warn_of_staging;
use super::withdrawals::{MappedWithdrawals, Withdrawals};
use crate::device::Export;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::Role;
use crate::wire;
use crate::worker::state::State;

/// A shorter put is staged, and so completes without its target's progress.
const PUT_FROM: usize = 4 << 10;
/// An endpoint forgets its answers at this count, since a refused region is never announced as revoked.
const MAX_ANSWERS: usize = 16 << 10;

/// The verdicts of an answer.
const REFUSED: u64 = 0;
const GRANTED: u64 = 1;
const UNKNOWN_KEY: u64 = 2;

impl State {
    /// Whether a put or a get goes by IPC. It finds no resource until the target has answered the query.
    pub(crate) fn goes_by_ipc(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<bool> {
        let Some((query, source)) = self.query_for(uct, endpoint, id) else { return Ok(false) };
        let route = self.endpoint(endpoint)?.route.ok_or_else(blocked)?;
        let answers = &mut self.ipc(endpoint).ok_or_else(blocked)?.answers;
        match answers.get(&query) {
            Some(Reachability::Asked) => return Err(blocked()),
            Some(Reachability::UnknownKey) => {
                answers.remove(&query);
                return Ok(false);
            }
            Some(answer) => return Ok(!matches!(answer, Reachability::Refused)),
            None if answers.len() >= MAX_ANSWERS => answers.clear(),
            None => {}
        }
        let mut details = Vec::new();
        if let Some(source) = source {
            let (Ok(export), Some(key)) = (self.export(source), self.withdrawals_key(endpoint))
            else {
                return Ok(false);
            };
            details = [&export.to_bytes()[..], &key.to_bytes()].concat();
        }
        self.send_query(uct, route.lane, (wire::IPC_QUERY, 0), query, &details)?;
        self.ipc(endpoint).map(|ipc| ipc.answers.insert(query, Reachability::Asked));
        Err(blocked())
    }

    /// The query that an access needs, and the start of its source if it is a put.
    pub(super) fn query_for(
        &mut self,
        uct: &Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Option<(wire::Query, Option<Span<'static>>)> {
        let request = self.requests.live(id)?;
        let (is_put, extra) = (request.role == Role::Put, request.extra.as_ref()?);
        let key = extra.key.as_ref().filter(|_| !extra.plan.must_emulate)?;
        let (region, kind) = (key.id(), if is_put { request.data.kind() } else { key.kind() });
        let is_worth_it = !is_put || request.end >= PUT_FROM || extra.plan.wants_answer;
        let (MemoryKind::Device(ordinal), true) = (kind, is_worth_it) else { return None };
        let source = if is_put { Some(request.data.piece_at(0)?) } else { None };
        self.allows_ipc(uct, endpoint).then_some(())?;
        let ordinal = if is_put { ordinal } else { self.device_for_request(id)? };
        Some((wire::Query::new(region, is_put, ordinal), source))
    }

    /// The handle of the allocation that holds all of `memory`.
    pub(crate) fn export(&self, memory: Span<'_>) -> Result<Export> {
        let device = self.context.device()?;
        crate::device::check_owner(&**device, memory)?;
        let export = device.export(memory.as_ptr()).inspect_err(warn_of_staging)?;
        let is_whole = export.contains(memory.as_ptr().addr() as u64, memory.len());
        is_whole.then_some(export).ok_or_else(|| Status::Unsupported.into())
    }

    fn withdrawals_key(&mut self, endpoint: EndpointId) -> Option<RemoteKey> {
        let context = self.context.clone();
        let withdrawals = &mut self.ipc(endpoint)?.withdrawals;
        if withdrawals.is_none() {
            *withdrawals = Withdrawals::new(&context).inspect_err(warn_of_staging).ok();
        }
        withdrawals.as_ref().map(Withdrawals::key)
    }

    fn send_query(
        &mut self,
        uct: &mut Uct,
        lane: LaneId,
        (kind, word): (u8, u64),
        query: wire::Query,
        details: &[u8],
    ) -> Result<()> {
        let body = [query.as_bytes().into(), details.into()];
        let handoff = uct.am_bcopy(lane, kind, word, &body)?;
        self.note_handoff(lane, handoff, RequestId::NONE);
        Ok(())
    }

    pub(super) fn on_query(
        &mut self,
        endpoint: EndpointId,
        query: wire::Query,
        source: Option<PutSource>,
    ) -> Result<()> {
        let unanswered = &mut self.ipc(endpoint).ok_or(Status::NotConnected)?.unanswered;
        if unanswered.len() >= MAX_ANSWERS {
            return Err(wire::violation("more queries than can be answered"));
        }
        unanswered.push_back((query, source));
        self.schedule(endpoint);
        Ok(())
    }

    /// Each answer is computed just before it is sent, so that it never contradicts an earlier
    /// notice of a revocation.
    #[cold]
    pub(crate) fn answer_queries(&mut self, uct: &mut Uct, id: EndpointId) {
        while let Some(route) = self.endpoints.get(id.0).and_then(|endpoint| endpoint.route)
            && let Some((query, source)) =
                self.ipc(id).and_then(|it| it.unanswered.front().cloned())
        {
            let answer = self.try_query(uct, (id, route.lane), query, source);
            // The endpoint is scheduled again once the withdrawals are mapped.
            if answer.as_ref().is_err_and(Error::is_no_resource) {
                return;
            }
            let verdict = match &answer {
                Ok(_) => GRANTED,
                Err(error) if error.status() == Status::InvalidAddr => UNKNOWN_KEY,
                Err(_) => REFUSED,
            };
            let header = (wire::IPC_ANSWER, verdict);
            let export = answer.ok().flatten().map(|export| export.to_bytes());
            if self
                .send_query(uct, route.lane, header, query, export.as_slice().as_flattened())
                .is_err()
            {
                return;
            }
            self.ipc(id).map(|ipc| ipc.unanswered.pop_front());
        }
    }

    /// Opens the source of a put, or exports the region for gets.
    fn try_query(
        &mut self,
        uct: &mut Uct,
        (endpoint, lane): (EndpointId, LaneId),
        query: wire::Query,
        source: Option<PutSource>,
    ) -> Result<Option<Export>> {
        self.allows_ipc(uct, endpoint).then_some(()).ok_or(Status::Rejected)?;
        self.watch_revocations();
        let rights = if source.is_some() { Access::WRITE } else { Access::READ };
        let region = self.context.uct().resolve_whole(query.region(), rights)?;
        let Some(PutSource { export, withdrawals }) = source else {
            // A revocation waits for this closure, and so sees that the peer has mapped the region.
            return region.read(|region| {
                let export = self.export(region)?;
                self.note_peer_mapping(endpoint, export.addresses());
                Ok(Some(export))
            });
        };
        let ordinal = region.read(|region| self.device_for_span(region))?;
        self.import(uct, endpoint, (&export, ordinal), false)?;
        let withdrawals = MappedWithdrawals::new(uct.map(lane, &withdrawals)?);
        self.ipc(endpoint).ok_or(Status::NotConnected)?.peers_withdrawals = Some(withdrawals);
        Ok(None)
    }

    pub(super) fn on_answer_to_query(
        &mut self,
        endpoint: EndpointId,
        verdict: u64,
        query: wire::Query,
        region: Option<Export>,
    ) {
        let reachability = match (verdict, region) {
            (GRANTED, _) if query.is_put() => Reachability::Put,
            (GRANTED, Some(export)) => Reachability::Get(export),
            (UNKNOWN_KEY, _) => Reachability::UnknownKey,
            _ => Reachability::Refused,
        };
        if let Some(answer) = self.ipc(endpoint).and_then(|ipc| ipc.answers.get_mut(&query)) {
            *answer = reachability;
        }
        self.schedule(endpoint);
    }
}
