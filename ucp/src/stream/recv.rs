//! Reading a stream. Bytes go straight to a waiting read, or else into receive descriptors.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Core as Uct, Span};

use super::state::Fill;
use crate::buffer::data::{Data, unbound};
use crate::descriptor::record::{Arrival, Class};
use crate::endpoint::state::{Claim, blocked};
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::request::outcome::{Outcome, Posted};
use crate::request::receipt::Receipt;
use crate::request::record::{Request, Role, Stage};
use crate::worker::state::{Core, State};

/// How many reads in a row can span bytes that another read has, and still be put back in order.
const MAX_GAPS: usize = 1024;
impl Core {
    /// Reads from the peer's stream. The outcome has the number of bytes. A read that fails or is
    /// cancelled leaves its bytes in the stream.
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    pub unsafe fn stream_recv(
        &mut self,
        endpoint: EndpointId,
        data: Data,
        fill: Fill,
    ) -> Result<Posted> {
        let (state, uct) = (&mut self.state, &mut self.uct);
        if state.endpoint(endpoint)?.is_idle {
            // A lazy endpoint must connect now, or the reader would never learn that the peer has gone.
            state.dial_if_idle(uct, endpoint);
        }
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
            state.terminate(uct, id, error);
        }
        Ok(self.take(id).map_or(Posted::Pending(id), Posted::Done))
    }

    /// Takes the next piece of the peer's stream where it lies; see [`message`](Self::message). It
    /// must be released. Fails if there is none and none can come.
    pub fn stream_take(&mut self, endpoint: EndpointId) -> Result<Option<MessageId>> {
        match self.state.pop_piece(endpoint) {
            None => {
                self.dial_now(endpoint);
                self.state.endpoint(endpoint)?.check_receiving().map(|()| None)
            }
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
    pub(crate) fn on_stream(
        &mut self,
        uct: &mut Uct,
        id: EndpointId,
        mut bytes: Span<'_>,
    ) -> Result<()> {
        let len = bytes.len();
        let Some(mut receipt) = self.charge(uct, id, (len, len), |endpoint| {
            endpoint.stream.position += len as u64;
            Receipt::stream(id, endpoint.stream.position - len as u64)
        }) else {
            return Ok(());
        };
        while let Some(&reader) =
            self.endpoint(id)?.stream.readers.front().filter(|_| !bytes.is_empty())
        {
            let taken = self.feed_reader(reader, bytes, receipt);
            (bytes, receipt) = (bytes.slice(taken, bytes.len() - taken)?, receipt.advanced(taken));
            if self.finish_reader(id) && self.endpoint(id)?.stream.readers.is_empty() {
                uct.pause();
            }
        }
        if bytes.is_empty() || matches!(self.endpoint(id)?.claim, Claim::Closing | Claim::Released)
        {
            return Ok(());
        }
        let (piece, descriptor) =
            self.add_descriptor(Arrival::whole(id, Class::Stream, 0, bytes.len()))?;
        descriptor.receipt = receipt;
        descriptor.data().copy_from(bytes)?;
        self.endpoints.get_mut(id.0).ok_or(Status::NotConnected)?.stream.pieces.push_back(piece);
        self.readable_streams.insert(id);
        Ok(())
    }

    /// Whether a read of `len` bytes would complete with what has arrived.
    fn can_fill(&self, id: EndpointId, len: usize, fill: Fill) -> Result<bool> {
        let pieces = self.endpoint(id)?.stream.pieces.iter();
        let descriptor: usize = pieces
            .filter_map(|piece| self.store.messages.get(piece.0))
            .map(|descriptor| descriptor.len)
            .sum();
        Ok(descriptor >= len || descriptor > 0 && (descriptor as u64).is_multiple_of(fill.unit()))
    }

    /// Gives the pieces that are held to the reads that wait, until either run out.
    pub(crate) fn feed_readers(&mut self, id: EndpointId) {
        while let Some(stream) = self.endpoints.get(id.0).map(|endpoint| &endpoint.stream)
            && let (Some(&reader), Some(&piece)) = (stream.readers.front(), stream.pieces.front())
            && let Some(descriptor) = self.store.messages.get_mut(piece.0)
        {
            // SAFETY: the piece stays in the store until the copy is over.
            let (receipt, bytes) =
                (descriptor.receipt, unsafe { unbound(descriptor.data().as_span()) });
            let taken = self.feed_reader(reader, bytes, receipt);
            if taken == bytes.len() {
                self.pop_piece(id);
                self.free_message(piece);
            } else if let Some(descriptor) = self.store.messages.get_mut(piece.0) {
                descriptor.consume(taken);
            }
            // A read takes all the bytes that have arrived before it completes with a partly filled buffer.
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
        if let Err(error) = unsafe { request.data.write(&mut self.scratch, offset, bytes) } {
            (request.error, request.receipt, request.end) =
                (Some(error), Receipt::NONE, offset + len);
        }
        len
    }

    /// Fails the reads that wait, oldest first, so that the next can take what one puts back.
    pub(crate) fn fail_readers(&mut self, uct: &mut Uct, id: EndpointId, error: &Error) {
        while let Some(&reader) = self.endpoints.get(id.0).and_then(|it| it.stream.readers.front())
        {
            self.terminate(uct, reader, error.clone());
        }
    }

    /// Completes the oldest read if it has enough. Such a request keeps its element size in `peer`.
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

    pub(crate) fn discard_stream(&mut self, id: EndpointId) {
        while let Some(piece) = self.pop_piece(id) {
            self.free_message(piece);
        }
    }
}
