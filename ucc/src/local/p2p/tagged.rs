//! Moves the data of the user's tagged messages. The engine matches them.
//!
//! A sender that has no credit does not queue, since the receiver may want a later tag first. It
//! sends by rendezvous, which leaves only the envelope at the receiver.

use rucx_ucp::Span;
use rucx_ucp::raw::{ActiveHeader, Core, Data, Posted, RequestId, SendMode};
use rucx_ucs::{Result, Status};

use super::{ADAPTER_READS_FROM, DESCRIPTOR_COST, PointToPoint};
use crate::DataType;
use crate::memory::{Part, WritableSpan};
use crate::worker::{CommunicatorId, Envelope, Kind, Route, TaggedEvent};

/// A message of this length goes by rendezvous, and so leaves the credit to short ones.
const RENDEZVOUS_FROM: usize = 128 << 10;

impl PointToPoint {
    /// Starts a send. Returns its transfer, unless it has completed.
    ///
    /// # Safety
    ///
    /// `data` must stay valid until the transfer's outcome has been taken, or the communicator has failed.
    pub(crate) unsafe fn send_tagged(
        &mut self,
        rank: usize,
        (tag, data_type): (u64, DataType),
        data: Span<'_>,
    ) -> Result<Option<RequestId>> {
        let (id, peer) = (self.client.id(), &mut self.peers[rank]);
        let mut state = self.client.worker().lock();
        // Under the same lock as the send, since no message may follow the `LeaveAck`.
        state.update(id, &mut self.reports, &mut self.events);
        let endpoint = peer.endpoint.filter(|_| !self.reports.left.contains(&rank));
        let endpoint = endpoint.ok_or(Status::NotConnected)?;

        let received = self.reports.credits.get(&(Kind::TaggedCredit, rank)).copied().unwrap_or(0);
        let sent = peer.tagged.sent + data.len() as u64 + DESCRIPTOR_COST;
        let is_charged =
            data.len() < RENDEZVOUS_FROM && sent.saturating_sub(received) <= peer.window;
        if is_charged {
            peer.tagged.sent = sent;
        }
        let mode = if is_charged { SendMode::Auto } else { SendMode::Rendezvous };
        let route = Route { from: (id, self.rank), to: (peer.id, rank) };
        let header = Envelope::header(route, tag, data_type, is_charged);
        let header = ActiveHeader::new(Kind::Tagged as u16, 0, header.as_flattened());
        // SAFETY: passed on to the caller; `fail` abandons every transfer.
        let posted = unsafe { state.core.am_send(endpoint, header, Data::contiguous(data), mode) };
        let posted = posted.map_err(|error| state.connection_error(id, rank).unwrap_or(error))?;
        Ok(watch(&mut state.core, id, posted)?.inspect(|&request| _ = self.tagged.insert(request)))
    }

    /// Starts to receive a message that has arrived and fits into `buffer`. Returns its transfer,
    /// unless it has completed. [`Status::Canceled`] means that the sender has failed.
    ///
    /// # Safety
    ///
    /// As for [`send_tagged`](Self::send_tagged).
    pub(crate) unsafe fn receive_tagged(
        &mut self,
        envelope: &Envelope,
        buffer: WritableSpan<'_>,
    ) -> Result<Option<RequestId>> {
        let (id, worker, window) =
            (self.client.id(), self.client.worker(), self.peers[self.rank].window);
        let mut state = worker.lock();
        if worker.has_adapter() && envelope.len >= ADAPTER_READS_FROM {
            // Reading a buffer that a failed sender has withdrawn would cost the connection.
            state.progress();
        }
        let message = state.take_message(id, envelope).ok_or(Status::Canceled)?;
        let data = Data::contiguous(buffer.part(0..envelope.len).span());
        // SAFETY: passed on to the caller; `fail` abandons every transfer.
        let posted = unsafe { state.core.recv_message(message, data) };
        let posted =
            posted.inspect_err(|error| state.core.refuse_message(message, error.status()))?;
        let request = watch(&mut state.core, id, posted)?;
        self.tagged.extend(request);
        if envelope.is_charged
            && let Some(total) = self.peers[envelope.sender].tagged.receive(envelope.len, window)
        {
            state.send_credit(id, Kind::TaggedCredit, envelope.sender, total);
        }
        Ok(request)
    }

    /// What has happened since the last call. It includes all that came before the current reports.
    pub(crate) fn take_tagged_events(&mut self) -> Vec<TaggedEvent> {
        std::mem::take(&mut self.events)
    }

    /// Whether `rank` has left, or for `None` every other rank.
    pub(crate) fn have_left(&self, rank: Option<usize>) -> bool {
        let others = self.peers.len() - 1;
        rank.map_or(others > 0 && self.departures() >= others, |rank| self.has_left(rank))
    }

    /// The outcome of a transfer that an event has reported.
    pub(crate) fn take_tagged_outcome(&mut self, request: RequestId) -> Result<()> {
        let outcome = self.client.worker().lock().core.take(request);
        self.tagged.remove(&request);
        outcome.expect("the transfer has completed").into_result().map(drop)
    }
}

/// Has the end of a transfer reported to client `id`, unless it has ended already.
fn watch(core: &mut Core, id: CommunicatorId, posted: Posted) -> Result<Option<RequestId>> {
    match posted {
        Posted::Done(outcome) => outcome.into_result().map(|_| None),
        Posted::Pending(request) => {
            core.watch(request, id.0);
            Ok(Some(request))
        }
    }
}
