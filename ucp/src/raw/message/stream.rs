//! Byte streams. Bytes go straight to a waiting read, and are otherwise held like messages.

use std::collections::VecDeque;

use rucx_ucs::{Result, Status};
use rucx_uct::Span;

use super::data::unbound;
use super::endpoint::Claim;
use super::held::{Class, Held};
use super::pump::blocked;
use super::queue::Queue;
use super::request::{Request, Role, Stage};
use super::{
    Core, Data, EndpointId, Fill, MessageId, Net, Outcome, Posted, RequestId, State, wire,
};

/// The receiving half. It has pieces or readers, never both.
#[derive(Default)]
pub(super) struct Stream {
    pieces: VecDeque<MessageId>,
    pub(super) readers: Queue<RequestId>,
}

impl Fill {
    /// A read that is not full is complete with a multiple of this many bytes.
    fn unit(self) -> u64 {
        match self {
            Self::All => u64::MAX,
            Self::Any => 1,
            Self::Multiple(element) => element.max(1) as u64,
        }
    }
}

impl Core {
    /// Appends to the stream that the peer's endpoint reads.
    ///
    /// # Safety
    ///
    /// See the [module](super).
    #[inline]
    pub unsafe fn stream_send(&mut self, endpoint: EndpointId, data: Data) -> Result<Posted> {
        if data.is_empty() {
            return self.state.open_endpoint(endpoint).map(|_| Posted::Done(Outcome::default()));
        }
        self.send(endpoint, Role::StreamSend, (wire::STREAM, 0), &[], data)
    }

    /// Reads from the peer's stream. The outcome has the number of bytes, also when it is an error.
    ///
    /// # Safety
    ///
    /// See the [module](super).
    pub unsafe fn stream_recv(
        &mut self,
        endpoint: EndpointId,
        data: Data,
        fill: Fill,
    ) -> Result<Posted> {
        let (state, net) = (&mut self.state, &mut self.net);
        let is_open = state.endpoint(endpoint)?.check_receiving();
        if data.is_empty() {
            return Ok(Posted::Done(Outcome::default()));
        }
        if state.refuses_to_queue
            && is_open.is_ok()
            && !state.can_fill(endpoint, data.len(), fill)?
        {
            return Err(blocked());
        }
        let mut request =
            Request::new(endpoint, Role::StreamRecv(fill == Fill::Any), Stage::Posted, data);
        request.peer = fill.unit();
        let id = state.add_request(request);
        state
            .endpoints
            .get_mut(endpoint.0)
            .ok_or(Status::NotConnected)?
            .stream
            .readers
            .push_back(id);
        while let Some(&piece) = state.endpoint(endpoint)?.stream.pieces.front() {
            let held = state.store.messages.get_mut(piece.0).ok_or(Status::NoElem)?;
            let bytes = unbound(held.data().as_span());
            let taken = state.feed_reader(net, id, bytes);
            if taken < bytes.len() {
                state
                    .store
                    .messages
                    .get_mut(piece.0)
                    .into_iter()
                    .for_each(|held| held.consume(taken));
                break;
            }
            state.pop_piece(endpoint);
            state.free_message(piece);
        }
        if let (false, Err(error)) = (state.finish_reader(endpoint), is_open) {
            state.terminate(net, id, error);
        }
        Ok(self.take(id).map_or(Posted::Pending(id), Posted::Done))
    }

    /// Takes the next piece of the peer's stream where it lies; see [`message`](Self::message). It
    /// must be released. Fails if there is none and none can come.
    pub fn stream_take(&mut self, endpoint: EndpointId) -> Result<Option<MessageId>> {
        match self.state.pop_piece(endpoint) {
            None => self.state.endpoint(endpoint)?.check_receiving().map(|()| None),
            piece => Ok(piece),
        }
    }

    /// A claimed endpoint on which unread bytes have arrived since this last named it.
    pub fn next_readable_stream(&mut self) -> Option<EndpointId> {
        let state = &mut self.state;
        let is_claimed = |id: &EndpointId| {
            state.endpoints.get(id.0).is_some_and(|endpoint| endpoint.claim == Claim::Claimed)
        };
        state.readable_streams.extract_if(is_claimed).next()
    }
}

impl State {
    pub(super) fn send_stream_fragment(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        let (Some(owner), Some(request)) = (self.endpoints.get(endpoint.0), self.requests.live(id))
        else {
            return Ok(());
        };
        let route = owner.route.filter(|_| owner.allowance.can_send()).ok_or_else(blocked)?;
        let most = self.transports[route.transport].fragment;
        self.mover.spans.clear();
        let len =
            request.data.read(&mut self.mover, id.to_bits(), request.moved..request.end, most)?;
        self.transmit(net, route.lane, (wire::STREAM, 0), 0, id)?;

        let (Some(owner), Some(request)) =
            (self.endpoints.get_mut(endpoint.0), self.requests.live(id))
        else {
            return Ok(());
        };
        owner.count_sent(len, len);
        (request.stage, request.moved) = (Stage::Sending, request.moved + len);
        if request.moved == request.end {
            owner.messages.pop_front();
            self.finish(id);
        }
        Ok(())
    }

    pub(super) fn on_stream(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        mut bytes: Span<'_>,
    ) -> Result<()> {
        self.charge(net, id, bytes.len(), bytes.len())?;
        while let Some(&reader) =
            self.endpoint(id)?.stream.readers.front().filter(|_| !bytes.is_empty())
        {
            let taken = self.feed_reader(net, reader, bytes);
            bytes = bytes.slice(taken, bytes.len() - taken)?;
            if self.finish_reader(id) && self.endpoint(id)?.stream.readers.is_empty() {
                net.pause();
            }
        }
        if bytes.is_empty() || matches!(self.endpoint(id)?.claim, Claim::Closing | Claim::Released)
        {
            return Ok(());
        }
        let (piece, held) = self.hold(Held::new(id, Class::Stream, 0, bytes.len()))?;
        held.data().copy_from(bytes)?;
        self.endpoints.get_mut(id.0).ok_or(Status::NotConnected)?.stream.pieces.push_back(piece);
        self.readable_streams.insert(id);
        Ok(())
    }

    /// Whether a read of `len` bytes would complete with what has arrived.
    fn can_fill(&self, id: EndpointId, len: usize, fill: Fill) -> Result<bool> {
        let pieces = self.endpoint(id)?.stream.pieces.iter();
        let held: usize =
            pieces.filter_map(|piece| self.store.messages.get(piece.0)).map(|held| held.len).sum();
        Ok(held >= len || held > 0 && (held as u64).is_multiple_of(fill.unit()))
    }

    /// Gives a read as many of `bytes` as it has room for, and returns how many.
    fn feed_reader(&mut self, net: &mut Net, id: RequestId, bytes: Span<'_>) -> usize {
        let Some(request) = self.requests.live(id) else { return 0 };
        let (offset, len) = (request.moved, bytes.len().min(request.end - request.moved));
        (request.moved, request.len) = (offset + len, offset + len);
        self.land(net, id, offset, bytes);
        len
    }

    /// Completes the oldest read if it has enough. Its `peer` is the size of its elements.
    fn finish_reader(&mut self, id: EndpointId) -> bool {
        let Some(stream) = self.endpoints.get_mut(id.0).map(|endpoint| &mut endpoint.stream) else {
            return false;
        };
        let has_enough = |reader: &mut RequestId| {
            let request = self.requests.live(*reader);
            request.is_some_and(|it| {
                it.moved == it.end || it.moved > 0 && (it.moved as u64).is_multiple_of(it.peer)
            })
        };
        stream.readers.pop_front_if(has_enough).map(|reader| self.finish(reader)).is_some()
    }

    fn pop_piece(&mut self, id: EndpointId) -> Option<MessageId> {
        let pieces = &mut self.endpoints.get_mut(id.0)?.stream.pieces;
        if pieces.len() == 1 {
            self.readable_streams.remove(&id);
        }
        pieces.pop_front()
    }

    pub(super) fn discard_stream(&mut self, id: EndpointId) {
        while let Some(piece) = self.pop_piece(id) {
            self.free_message(piece);
        }
    }
}
