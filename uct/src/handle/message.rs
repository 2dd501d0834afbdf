//! An active message as its handler sees it, and one that the handler has kept.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::mode::Mode;
use rucx_ucs::{Error, Result, Status};

use super::Request;
use super::state::{Endpoint, Message, SHORT, Worker};
use crate::RecvBuffer;
use crate::memory::destinations;
use crate::{Core, Envelope, Failed, InterfaceId, SpanMut};

/// What a retained message costs besides its bytes.
const RETAINED_OVERHEAD: usize = 64;

/// A message that its handler has kept. It is a copy, so it occupies no receive buffer. Dropping it
/// releases it.
pub struct Retained {
    /// The headroom, then the payload.
    bytes: Vec<u8>,
    headroom: usize,
    header: u64,
    quota: Arc<AtomicUsize>,
}

impl<'a, M: Mode> Message<'a, M> {
    #[inline(always)]
    pub(super) fn new(worker: &'a Worker<M>, interface: InterfaceId, envelope: Envelope) -> Self {
        let Envelope { endpoint, id, header, len, resident } = envelope;
        Self { header, worker, len, interface, resident, id, endpoint, short: [0; SHORT] }
    }

    #[inline(always)]
    pub(super) fn copy_out(&mut self, core: &Core) {
        if self.resident <= SHORT {
            let copied = SpanMut::from(&mut self.short).try_copy_from(core.payload());
            assert!(copied, "it is host memory, and fits");
        }
    }

    /// The id that the sender gave.
    #[inline]
    pub fn id(&self) -> u8 {
        self.id
    }

    /// The header that the sender gave.
    #[inline]
    pub fn header(&self) -> u64 {
        self.header
    }

    /// The length of the payload.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the payload is empty.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How much of the payload has arrived. See [`Envelope::resident`].
    pub fn resident_len(&self) -> usize {
        self.resident
    }

    /// The payload, if it is at most 48 bytes long.
    #[inline]
    pub fn short(&self) -> Option<&[u8]> {
        self.short.get(..self.len()).filter(|_| self.resident == self.len())
    }

    /// Fills `destination` from the part of the payload that has arrived, starting at `offset`.
    #[inline]
    pub fn read<'b>(&self, offset: usize, destination: impl Into<SpanMut<'b>>) -> Result<()> {
        let destination = destination.into();
        self.worker.lock().core.read_payload(offset, destination)
    }

    /// A copy of a payload that has arrived whole.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        self.copy_behind(0)
    }

    /// Fills all of `buffer` from the payload, starting at `offset`. What has not arrived yet lands
    /// there directly. Nothing can be read from the message afterwards.
    pub fn receive_into<B: RecvBuffer<Element = u8> + Send + 'static>(
        &mut self,
        offset: usize,
        buffer: B,
    ) -> Result<Request<B, M>, Failed<B>> {
        Request::start(
            self.worker,
            self.endpoint,
            buffer,
            |_, _| {},
            |state, buffer, token| {
                // SAFETY: the request owns the buffer until the token completes or is cancelled.
                unsafe { state.core.receive_payload(offset, &mut destinations(buffer), token) }
            },
        )
    }

    /// Keeps a message that has arrived whole, with the interface's headroom in front of it. Fails
    /// with [`Status::ExceedsLimit`] while too much is [retained](crate::InterfaceOptions::retain_limit).
    pub fn retain(&self) -> Result<Retained> {
        let found = self
            .worker
            .lock()
            .interface(self.interface)
            .map(|interface| (interface.headroom, interface.quota.clone()));
        let (headroom, quota) = found
            .ok_or_else(|| Error::new(Status::NotConnected, "the interface has been closed"))?;
        let cost = headroom.saturating_add(self.len() + RETAINED_OVERHEAD);
        if let Err(left) = quota.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(cost)) {
            let cause = format!(
                "cannot retain {cost} bytes with {left} left: release messages, or raise the retain limit"
            );
            return Err(Error::new(Status::ExceedsLimit, cause));
        }
        let bytes =
            self.copy_behind(headroom).inspect_err(|_| _ = quota.fetch_add(cost, Relaxed))?;
        Ok(Retained { bytes, headroom, header: self.header(), quota })
    }

    /// Sends a short message back on the endpoint on which this one came.
    #[inline]
    pub fn reply_short(&self, id: u8, header: u64, payload: &[u8]) -> Result<()> {
        self.worker.lock().am_short(self.endpoint, id, header, payload)
    }

    /// The endpoint on which the message came.
    pub fn endpoint(&self) -> Endpoint<M> {
        Endpoint::counted(self.worker, &mut self.worker.lock(), self.interface, self.endpoint)
    }

    fn copy_behind(&self, headroom: usize) -> Result<Vec<u8>> {
        if self.resident_len() < self.len() {
            return Err(Error::new(
                Status::Unsupported,
                "the message is still arriving: use `receive_into`",
            ));
        }
        let (mut bytes, len) = (Vec::new(), headroom.saturating_add(self.len()));
        bytes.try_reserve_exact(len).map_err(|_| rucx_ucs::heap::out_of_memory(len))?;
        bytes.resize(len, 0);
        self.read(0, &mut bytes[headroom..])?;
        Ok(bytes)
    }
}

impl Retained {
    /// The header that the sender gave.
    pub fn header(&self) -> u64 {
        self.header
    }

    /// The payload.
    pub fn payload(&self) -> &[u8] {
        &self.bytes[self.headroom..]
    }

    /// The receiver's own bytes, just before the payload. They start as zeros.
    pub fn headroom(&self) -> &[u8] {
        &self.bytes[..self.headroom]
    }

    /// The receiver's own bytes, for writing.
    pub fn headroom_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.headroom]
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        self.quota.fetch_add(self.bytes.len() + RETAINED_OVERHEAD, Relaxed);
    }
}

impl<M: Mode> fmt::Debug for Message<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Message").field("id", &self.id).field("header", &self.header))
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Retained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retained")
            .field("header", &self.header)
            .field("len", &self.payload().len())
            .finish()
    }
}
