//! Receiving a tagged message whose length is not known in advance.

use std::pin::Pin;
use std::task::{self, Poll, ready};

use rucx_ucs::mode::{Mode, Storable};
use rucx_ucs::{Deadline, Error, Result, Status};

use super::condition::Condition;
use super::endpoint::Endpoint;
use super::request::Request;
use super::tag::Matched;
use super::worker::Worker;
use crate::{Selector, TagInfo, Truncated};

/// A receive into a vector of just the message's length. Wait for it or await it; it yields the envelope
/// and the bytes.
///
/// It is cancel-safe: if it is dropped or times out, the message stays first in line.
#[derive(Debug)]
#[must_use = "a receive does nothing until `wait` or `.await`"]
pub struct RecvVec<'a, M: Mode> {
    claim: Condition<'a, Matched<M>, M>,
    limit: usize,
    receive: Option<Request<TagInfo, Vec<u8>, M>>,
}

impl<M: Mode> Worker<M> {
    /// Receives a message of up to `limit` bytes from any peer, into a new vector.
    ///
    /// A longer one is discarded, and the error is [`Truncated`]. As with [`claim`](Self::claim),
    /// receives that have been posted get a message first.
    pub fn recv_vec(&self, selector: impl Into<Selector>, limit: usize) -> RecvVec<'_, M> {
        RecvVec { claim: self.claim(selector), limit, receive: None }
    }
}

impl<M: Mode> Endpoint<M> {
    /// As [`Worker::recv_vec`], from this peer only. It fails if the peer closes or dies first.
    pub fn recv_vec(&self, selector: impl Into<Selector>, limit: usize) -> RecvVec<'_, M> {
        RecvVec { claim: self.claim(selector), limit, receive: None }
    }
}

impl<M: Mode> RecvVec<'_, M>
where
    Vec<u8>: Storable<M>,
{
    /// Drives the worker until the whole message is here.
    pub fn wait(self, deadline: impl Into<Deadline>) -> Result<(TagInfo, Vec<u8>)> {
        let deadline = deadline.into().start();
        let receive = match self.receive {
            Some(receive) => receive,
            None => self.claim.wait(deadline)?.recv_vec(self.limit)?,
        };
        let (result, bytes) = receive.wait(deadline);
        Ok((result?, bytes))
    }
}

impl<M: Mode> Future for RecvVec<'_, M>
where
    Vec<u8>: Storable<M>,
{
    type Output = Result<(TagInfo, Vec<u8>)>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let Self { claim, limit, receive } = self.get_mut();
        let receive = match receive {
            Some(receive) => receive,
            None => receive.insert(ready!(Pin::new(claim).poll(context))?.recv_vec(*limit)?),
        };
        let (result, bytes) = ready!(Pin::new(receive).poll(context));
        Poll::Ready(Ok((result?, bytes)))
    }
}

impl<M: Mode> Matched<M>
where
    Vec<u8>: Storable<M>,
{
    /// Starts to receive it into a new vector. If it is longer than `limit`, the error is [`Truncated`].
    pub fn recv_vec(self, limit: usize) -> Result<Request<TagInfo, Vec<u8>, M>> {
        let TagInfo { tag, len } = self.info();
        if len > limit {
            return Err(Truncated { tag, len, capacity: limit }.into());
        }
        // The peer chose the length, so a failed allocation must not abort the process.
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| {
            Error::new(Status::NoMemory, format!("cannot allocate {len} bytes for a message"))
        })?;
        bytes.resize(len, 0);
        Ok(self.recv(bytes).start())
    }
}
