//! Byte streams: each endpoint has one in each direction.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_ucs::mode::Mode;
use rucx_uct::{RecvBuffer, SendBuffer};

use super::endpoint::Endpoint;
use super::operation::{Operation, kind};
use super::worker::Worker;
use crate::raw::Fill;

kind! {
    /// See [`Endpoint::write`].
    StreamWrite<'a> { endpoint: &'a Endpoint<M> } on endpoint.worker;
    post(this, core, data) => core.stream_send(this.endpoint.id, data)
}

kind! {
    /// See [`Endpoint::read`].
    StreamRead<'a> { endpoint: &'a Endpoint<M> } on endpoint.worker;
    post(this, core, data) => core.stream_recv(this.endpoint.id, data, Fill::Any);
    output (_, len) -> usize => len
}

kind! {
    /// See [`Endpoint::read_exact`].
    StreamReadExact<'a> { endpoint: &'a Endpoint<M> } on endpoint.worker;
    post(this, core, data) => core.stream_recv(this.endpoint.id, data, Fill::All)
}

impl<M: Mode> Endpoint<M> {
    /// Appends all of `buffer` to the stream that the peer's endpoint reads.
    pub fn write<B: SendBuffer>(&self, buffer: B) -> Operation<StreamWrite<'_, M>, B> {
        Operation::reading(StreamWrite { endpoint: self }, buffer)
    }

    /// Reads some bytes from the peer's stream, and yields how many. Zero means that it has closed.
    ///
    /// It is [cancel-safe](Operation#cancel-safety).
    pub fn read<B: RecvBuffer>(&self, buffer: B) -> Operation<StreamRead<'_, M>, B> {
        Operation::writing(StreamRead { endpoint: self }, buffer)
    }

    /// Fills `buffer` from the peer's stream. If that fails, the bytes stay in the stream.
    ///
    /// It is [cancel-safe](Operation#cancel-safety).
    pub fn read_exact<B: RecvBuffer>(&self, buffer: B) -> Operation<StreamReadExact<'_, M>, B> {
        Operation::writing(StreamReadExact { endpoint: self }, buffer)
    }
}
