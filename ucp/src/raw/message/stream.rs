//! Byte streams. Bytes go straight to a waiting read, and are otherwise held like messages.

use std::collections::VecDeque;
use std::ops::Range;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::Span;

use super::data::{unbound, writable};
use super::endpoint::Claim;
use super::held::{Class, Held};
use super::pump::blocked;
use super::queue::Queue;
use super::request::{Request, Role, Stage};
use super::{
    Core, Data, EndpointId, Fill, MessageId, Net, Outcome, Posted, Receipt, RequestId, State, wire,
};

/// How many reads in a row can span bytes that another read has, and still be put back in order.
const MAX_GAPS: usize = 1024;

/// The receiving half. It has pieces or readers, never both.
#[derive(Default)]
pub(super) struct Stream {
    pieces: VecDeque<MessageId>,
    pub(super) readers: Queue<RequestId>,
    /// The bytes that have arrived.
    position: u64,
    /// Where a read went on beyond bytes that another read had, and to where. Putting bytes back
    /// around those of a read that is not cancelled leaves such a gap.
    gaps: VecDeque<(u64, Receipt)>,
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

    /// Reads from the peer's stream. The outcome has the number of bytes. A read that fails or is
    /// cancelled leaves its bytes in the stream.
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
        state.feed_readers(endpoint);
        if let Err(error) = is_open {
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
        let stream = &mut self.endpoints.get_mut(id.0).ok_or(Status::NotConnected)?.stream;
        let mut receipt = Receipt::stream(id, stream.position);
        stream.position += bytes.len() as u64;
        while let Some(&reader) =
            self.endpoint(id)?.stream.readers.front().filter(|_| !bytes.is_empty())
        {
            let taken = self.feed_reader(reader, bytes, receipt);
            (bytes, receipt) = (bytes.slice(taken, bytes.len() - taken)?, receipt.advanced(taken));
            if self.finish_reader(id) && self.endpoint(id)?.stream.readers.is_empty() {
                net.pause();
            }
        }
        if bytes.is_empty() || matches!(self.endpoint(id)?.claim, Claim::Closing | Claim::Released)
        {
            return Ok(());
        }
        let (piece, held) = self.hold(Held::new(id, Class::Stream, 0, bytes.len()))?;
        held.receipt = receipt;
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

    /// Gives the pieces that are held to the reads that wait, until either run out.
    pub(super) fn feed_readers(&mut self, id: EndpointId) {
        while let Some(stream) = self.endpoints.get(id.0).map(|endpoint| &endpoint.stream)
            && let (Some(&reader), Some(&piece)) = (stream.readers.front(), stream.pieces.front())
            && let Some(held) = self.store.messages.get_mut(piece.0)
        {
            // SAFETY: the piece stays in the store until the copy is over.
            let (receipt, bytes) = (held.receipt, unsafe { unbound(held.data().as_span()) });
            let taken = self.feed_reader(reader, bytes, receipt);
            if taken == bytes.len() {
                self.pop_piece(id);
                self.free_message(piece);
            } else if let Some(held) = self.store.messages.get_mut(piece.0) {
                held.consume(taken);
            }
            // A read takes all that is here before it settles for less than a full buffer.
            let has_more = self.endpoint(id).is_ok_and(|it| !it.stream.pieces.is_empty());
            if !has_more || self.requests.live(reader).is_some_and(|it| it.moved == it.end) {
                self.finish_reader(id);
            }
        }
    }

    /// Gives a read as many of `bytes` as it has room for, and returns how many.
    fn feed_reader(&mut self, id: RequestId, bytes: Span<'_>, receipt: Receipt) -> usize {
        let Some(request) = self.requests.live(id) else { return 0 };
        let (offset, len) = (request.moved, bytes.len().min(request.end - request.moved));
        (request.moved, request.len) = (offset + len, offset + len);
        // A read's `word` is the place of the byte that would follow its last.
        let next = std::mem::replace(&mut request.word, receipt.advanced(len).order());
        if offset == 0 {
            request.receipt = receipt;
        } else if next != receipt.order()
            && let Some(endpoint) = self.endpoints.get_mut(request.endpoint.0)
        {
            let gaps = &mut endpoint.stream.gaps;
            gaps.drain(..(gaps.len() + 1).saturating_sub(MAX_GAPS));
            gaps.push_back((next, receipt));
        }
        // SAFETY: the request is a read that has not completed.
        if let Err(error) = unsafe { request.data.write(&mut self.mover, offset, bytes) } {
            (request.error, request.receipt, request.end) =
                (Some(error), Receipt::NONE, offset + len);
        }
        len
    }

    /// Puts the first `len` bytes of a read's buffer back where they were in the stream.
    pub(super) fn unread(
        &mut self,
        id: EndpointId,
        mut receipt: Receipt,
        data: &mut Data,
        len: usize,
    ) {
        let mut done = 0;
        while let Some(endpoint) = self.endpoints.get_mut(id.0).filter(|_| done < len)
            && !matches!(endpoint.claim, Claim::Closing | Claim::Released)
        {
            let (gaps, run) = (
                &mut endpoint.stream.gaps,
                receipt.order() + 1..receipt.advanced(len - done).order(),
            );
            let first = (0..gaps.len())
                .filter(|&it| run.contains(&gaps[it].0))
                .min_by_key(|&it| gaps[it].0);
            let gap = first.and_then(|first| gaps.remove(first));
            let count = gap.map_or(len - done, |(start, _)| receipt.distance_to(start));
            if let Err(error) = self.unread_piece(id, receipt, data, done..done + count) {
                self.discard_stream(id);
                let error = error.context("cannot put back the bytes of a cancelled read");
                return self.doom(id, error, Some(0));
            }
            (done, receipt) = (done + count, gap.map_or(receipt, |(_, next)| next));
        }
    }

    fn unread_piece(
        &mut self,
        id: EndpointId,
        receipt: Receipt,
        data: &mut Data,
        range: Range<usize>,
    ) -> Result<()> {
        let (piece, held) = self.hold(Held::new(id, Class::Stream, 0, range.len()))?;
        held.receipt = receipt;
        // SAFETY: the piece's block is its own, and stays in the store until the copy is over.
        let room = unsafe { writable(unbound(held.data().as_span())) };
        self.read_back_into(data, range.start, room).inspect_err(|_| self.free_message(piece))?;
        let pieces = &mut self.endpoints.get_mut(id.0).ok_or(Status::NotConnected)?.stream.pieces;
        let order =
            |piece: &MessageId| self.store.messages.get(piece.0).map(|it| it.receipt.order());
        pieces.insert(pieces.partition_point(|other| order(other) < order(&piece)), piece);
        self.readable_streams.insert(id);
        self.activity = true;
        Ok(())
    }

    /// Empties the read that is partly filled, since older bytes are about to be put back.
    pub(super) fn rewind_reader(&mut self, id: EndpointId) {
        let front = self.endpoints.get(id.0).and_then(|it| it.stream.readers.front().copied());
        let reader = front.unwrap_or_default();
        let Some(request) = self.requests.live(reader).filter(|it| it.len > 0) else { return };
        let mut data = std::mem::replace(&mut request.data, Data::empty());
        let (receipt, len) = (std::mem::take(&mut request.receipt), request.len);
        (request.moved, request.len) = (0, 0);
        self.unread(id, receipt, &mut data, len);
        if let Some(request) = self.requests.live(reader) {
            request.data = data;
        }
    }

    /// Fails the reads that wait, oldest first, so that the next can take what one puts back.
    pub(super) fn fail_readers(&mut self, net: &mut Net, id: EndpointId, error: &Error) {
        while let Some(&reader) = self.endpoints.get(id.0).and_then(|it| it.stream.readers.front())
        {
            self.terminate(net, reader, error.clone());
        }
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
