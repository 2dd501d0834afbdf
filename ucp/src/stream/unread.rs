//! Putting back the bytes of a read that is cancelled.
#![allow(unsafe_code)]

use std::ops::Range;

use rucx_ucs::{Result, Status};

use crate::buffer::data::{Data, unbound, writable};
use crate::descriptor::record::{Arrival, Class};
use crate::endpoint::state::Claim;
use crate::ids::{EndpointId, MessageId};
use crate::request::receipt::Receipt;
use crate::worker::state::State;

impl State {
    /// Puts the first `len` bytes of a read's buffer back where they were in the stream.
    pub(crate) fn unread(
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
                return self.fail_endpoint(id, error, Some(0));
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
        let (piece, descriptor) =
            self.add_descriptor(Arrival::whole(id, Class::Stream, 0, range.len()))?;
        descriptor.receipt = receipt;
        // SAFETY: the piece's block is its own, and stays in the store until the copy is over.
        let room = unsafe { writable(unbound(descriptor.data().as_span())) };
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
    pub(crate) fn rewind_reader(&mut self, id: EndpointId) {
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
}
