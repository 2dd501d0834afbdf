//! The initiator's side: when to repeat the atomics that may still be waiting.

use std::time::{Duration, Instant};

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, EndpointId as LaneId, MemoryKind};
use zerocopy::{FromBytes, IntoBytes};

use super::unconfirmed::{Sent, Unconfirmed};
use super::{Applied, Item, MAX_ITEMS, Summary};
use crate::endpoint::lane::Lane;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::wire;
use crate::wireup::sockets::SocketEvent;
use crate::worker::state::State;

/// An atomic is repeated once it has been the oldest for this long. That includes an update which a
/// polling target has applied, since only a `SYNC` would confirm it.
const PERIOD: Duration = Duration::from_millis(5);
/// Beyond this many, the oldest are forgotten, and none is repeated until the target's worker has
/// applied those.
const MAX_REMEMBERED: usize = 1024;
/// The most atomics that are out of band alone and unanswered.
const MAX_DIVERTED: usize = 256;

impl State {
    pub(crate) fn unconfirmed(&mut self, lane: LaneId) -> Option<&mut Unconfirmed> {
        self.lanes.get_mut(lane)?.unconfirmed.as_deref_mut()
    }

    /// Remembers an atomic that has left as a message, for the request `id`.
    pub(crate) fn note_atomic(&mut self, lane: LaneId, id: RequestId, atomic: wire::Atomic) {
        let (Some(_), Some(state)) = (&self.atomic_repeats, self.lanes.get_mut(lane)) else {
            return;
        };
        let (written, atomics) = (state.written, state.unconfirmed.get_or_insert_default());
        atomics.trim(&self.requests, state.confirmed);
        if atomics.sent.len() == MAX_REMEMBERED {
            atomics.sent.pop_front();
        }
        let written_before = written - u64::from(atomic.flags & wire::FETCH == 0);
        if written_before > std::mem::replace(&mut atomics.written, written) {
            atomics.last_put = written_before;
        }
        atomics.last_number += 1;
        let item = Item { number: atomics.last_number, word: id.to_bits(), atomic };
        atomics.sent.push_back(Sent { item, written, last_put: atomics.last_put });
        self.watch_atomics(lane);
    }

    fn watch_atomics(&mut self, lane: LaneId) {
        let atomics = self.lanes.get_mut(lane).and_then(|lane| lane.unconfirmed.as_mut());
        let (Some(atomic_repeats), Some(atomics)) = (&mut self.atomic_repeats, atomics) else {
            return;
        };
        if atomics.sent.is_empty() || std::mem::replace(&mut atomics.is_watched, true) {
            return;
        }
        atomic_repeats.lanes.push(lane);
        if atomic_repeats.lanes.len() == 1 {
            let timer = atomic_repeats.timer.get_or_insert_with(|| {
                let (inbox, events) =
                    (self.sockets.inbox.clone(), self.context.uct().async_context());
                events.timer(move || inbox.post(SocketEvent::AtomicsDue))
            });
            timer.fire_at(Instant::now() + PERIOD);
        }
    }

    /// Repeats the atomics of each lane that has made no progress since the last tick.
    pub(crate) fn on_atomics_due(&mut self, uct: &mut Uct) {
        let watched = self.atomic_repeats.as_mut().map(|it| std::mem::take(&mut it.lanes));
        for lane in watched.unwrap_or_default() {
            let Some(Lane { unconfirmed: Some(atomics), confirmed, .. }) = self.lanes.get_mut(lane)
            else {
                continue;
            };
            atomics.is_watched = false;
            atomics.trim(&self.requests, *confirmed);
            let oldest = atomics.sent.front().map_or(0, |sent| sent.item.number);
            if std::mem::replace(&mut atomics.oldest_seen, oldest) == oldest {
                self.repeat_atomics(uct, lane);
            } else {
                self.watch_atomics(lane);
            }
        }
    }

    /// Sends the oldest atomics out of band, once, as far as no emulated put is ahead of them.
    fn repeat_atomics(&mut self, uct: &mut Uct, lane: LaneId) -> Option<()> {
        let (confirmed, atomics) = (self.lanes.get(lane)?.confirmed, self.unconfirmed(lane)?);
        let ready = atomics.sent.iter().take_while(|sent| sent.last_put <= confirmed);
        let items = Vec::from_iter(ready.take(MAX_ITEMS).map(|sent| sent.item));
        let oldest =
            items.first().map(|it| it.number).filter(|&it| it > atomics.oldest_repeated)?;
        // Without a control socket, or room on it, the atomics wait for the target's worker.
        uct.request_out_of_band(lane, items.as_bytes()).ok()?;
        atomics.oldest_repeated = oldest;
        Some(())
    }

    /// Whether an atomic on memory of this kind is to go out of band alone. It is blocked while it
    /// could overtake one that took the other way.
    pub(crate) fn should_divert(&mut self, lane: LaneId, kind: MemoryKind) -> Result<bool> {
        let Some(atomics) = self.unconfirmed(lane) else { return Ok(false) };
        let diverts = atomics.is_passive && atomics.sent.is_empty() && kind == MemoryKind::Host;
        let most = if diverts { MAX_DIVERTED } else { 1 };
        if atomics.diverted < most { Ok(diverts) } else { Err(blocked()) }
    }

    /// Sends an atomic out of band alone. Its request waits for the answer.
    pub(crate) fn divert_atomic(
        &mut self,
        uct: &mut Uct,
        (endpoint, lane): (EndpointId, LaneId),
        id: RequestId,
        atomic: wire::Atomic,
    ) -> Result<()> {
        uct.request_out_of_band(lane, Item { number: 0, word: id.to_bits(), atomic }.as_bytes())?;
        self.requests.live(id).ok_or_else(blocked)?.awaited += 1;
        self.unconfirmed(lane).ok_or_else(blocked)?.diverted += 1;
        self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.counters.emulated += 1;
        Ok(())
    }

    pub(crate) fn on_out_of_band_answer(&mut self, uct: &mut Uct, lane: LaneId, answer: &[u8]) {
        let Some(endpoint) = self.lanes.get(lane).map(|lane| lane.endpoint) else { return };
        if self.take_in_answer(uct, endpoint, lane, answer).is_none() {
            self.fail_endpoint(endpoint, wire::violation("an answer to no atomic"), Some(0));
        }
        self.schedule(endpoint);
    }

    fn take_in_answer(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        lane: LaneId,
        answer: &[u8],
    ) -> Option<()> {
        let (Summary { applied, received }, results) = Summary::read_from_prefix(answer).ok()?;
        for bytes in results.chunks(size_of::<Applied>()) {
            let Applied { number, word, flags, mut reply } =
                Applied::read_from_bytes(bytes).ok()?;
            let atomics = self.unconfirmed(lane)?;
            atomics.diverted = atomics.diverted.checked_sub(usize::from(number == 0))?;
            if reply.status != 0 && flags as u32 & wire::ANSWERED == 0 {
                let error = wire::refusal(std::mem::take(&mut reply.status));
                if number == 0 || self.claim_refusal(lane, number) {
                    self.endpoints.get_mut(endpoint.0)?.rma.fault.get_or_insert(error);
                }
            }
            if number == 0 || flags as u32 & wire::FETCH != 0 || reply.status != 0 {
                self.on_reply(uct, endpoint, word, reply);
            }
        }
        let (owner, state) = (self.endpoints.get_mut(endpoint.0)?, self.lanes.get_mut(lane)?);
        let atomics = state.unconfirmed.as_mut()?;
        atomics.is_passive = received < applied;
        // The answer says nothing about puts, which may be refused or still on their way to a GPU.
        while let Some(sent) = atomics
            .sent
            .pop_front_if(|sent| sent.item.number <= applied && sent.last_put <= state.confirmed)
        {
            state.confirmed = state.confirmed.max(sent.written);
        }
        let confirmed = state.confirmed;
        let syncs = Vec::from_iter(atomics.syncs.extract_if(.., |sync| sync.1 <= confirmed));
        for &(word, written) in &syncs {
            // A control message that has found no room would block the rest of the queue.
            let queued = owner.control.iter().position(|control| control.is_sync(word, lane));
            if queued.and_then(|index| owner.control.remove(index)).is_none() {
                atomics.settled_syncs.push((word, written));
            }
        }
        syncs.into_iter().for_each(|(word, _)| self.end_sync(endpoint, word));
        self.repeat_atomics(uct, lane);
        Some(())
    }

    /// Says whether this is the first report of the refusal of the atomic `number`. It comes both out
    /// of band and as a message, and each way in the order of the numbers.
    pub(crate) fn claim_refusal(&mut self, lane: LaneId, number: u64) -> bool {
        let Some(atomics) = self.unconfirmed(lane) else { return true };
        let is_new = number > atomics.last_refused;
        atomics.last_refused = atomics.last_refused.max(number);
        is_new
    }

    /// Notes the answer to a `SYNC`, and says whether its request still waits for it.
    pub(crate) fn claim_sync(&mut self, lane: LaneId, sync: (u64, u64)) -> bool {
        let Some(atomics) = self.unconfirmed(lane) else { return true };
        atomics.syncs.retain(|other| *other != sync);
        let is_settled = atomics.settled_syncs.extract_if(.., |other| *other == sync).count() > 0;
        // The puts that were ahead of some atomics may be confirmed now.
        self.watch_atomics(lane);
        !is_settled
    }
}
