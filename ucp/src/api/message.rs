//! An active message that has arrived.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{fmt, slice};

use rucx_ucs::mode::{Local, Mode};
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{RecvBuffer, Span, SpanMut};

use super::endpoint::Endpoint;
use super::held::{HeldMessage, MessageCell, Storage, StoredMessage};
use super::operation::{Operation, kind};
use super::worker::{State, Worker};
use crate::raw::{Core, Data, MessageId, MessageInfo, Outcome, Posted};

/// An active message that has arrived. One that is kept counts against the worker's budget until it
/// is dropped.
pub struct Message<M: Mode = Local> {
    endpoint: Endpoint<M>,
    storage: ManuallyDrop<Storage>,
    info: MessageInfo,
}

impl<M: Mode> Message<M> {
    #[inline(always)]
    pub(super) fn new(worker: &Worker<M>, storage: Storage, info: MessageInfo) -> Self {
        Self {
            endpoint: Endpoint::lent(worker, info.endpoint),
            storage: ManuallyDrop::new(storage),
            info,
        }
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        // SAFETY: the core, or the cell, keeps these bytes unchanged until `drop`.
        unsafe { slice::from_raw_parts(self.info.header.as_ptr(), self.info.header_len) }
    }

    /// The data, unless it is still with the sender, where [`recv`](Self::recv) gets it.
    ///
    /// In a handler this may first copy the data out of memory that the sender could change, while
    /// [`read`](Self::read) and `recv` copy from there directly. If there is no memory for the copy,
    /// the connection ends, this returns `None`, and those two give the error.
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        let data = match (self.info.data, &*self.storage) {
            (None, Storage::InPlace(cell)) => store(self.worker(), cell).as_ref().ok()?.1.data,
            (data, _) => data,
        };
        // SAFETY: as for the header.
        data.map(|data| unsafe { slice::from_raw_parts(data.as_ptr(), self.info.len) })
    }

    /// Whether the data has come with the header. If not, [`recv`](Self::recv) gets it.
    #[inline]
    pub fn has_data(&self) -> bool {
        self.info.data.is_some() || matches!(*self.storage, Storage::InPlace(_))
    }

    /// The length of the data, wherever it is.
    #[inline]
    pub fn data_len(&self) -> usize {
        self.info.len
    }

    /// Fills `destination` from the data, starting at `offset`. The message must
    /// [have its data](Self::has_data).
    #[inline(always)]
    pub fn read<'a>(&self, offset: usize, destination: impl Into<SpanMut<'a>>) -> Result<()> {
        let mut destination = destination.into();
        if let (None, Storage::InPlace(cell)) = (self.info.data, &*self.storage) {
            if let Some(data) = self.worker().lock().held.data(cell) {
                return destination.copy_from(data.slice(offset, destination.len())?);
            }
            store(self.worker(), cell).clone()?;
        }
        let data = Span::from(self.data().ok_or_else(still_with_sender)?);
        destination.copy_from(data.slice(offset, destination.len())?)
    }

    #[inline(always)]
    fn worker(&self) -> &Worker<M> {
        &self.endpoint.worker
    }

    /// The endpoint that the message arrived on, for replies. It does not keep the connection open.
    #[inline]
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// Gets the data into `buffer`, and yields its length. Data that was still with the sender lands
    /// there directly, and can be got once. A receive that is dropped or times out does not count.
    pub fn recv<B: RecvBuffer>(&self, buffer: B) -> Operation<MessageRecv<'_, M>, B> {
        Operation::writing(MessageRecv { message: self }, buffer)
    }

    /// # Safety
    ///
    /// As for [`Core::copy_message`].
    #[inline(always)]
    unsafe fn post_recv(
        &self,
        core: &mut Core,
        held: &mut HeldMessage,
        mut data: Data,
    ) -> Result<Posted> {
        let id = match &*self.storage {
            Storage::Stored(id) => *id,
            Storage::InPlace(cell) => {
                // SAFETY: the caller has lent `data` for writing.
                if held.data(cell).is_some_and(|source| unsafe { data.try_write(0, source) }) {
                    return Ok(Posted::Done(Outcome { len: self.info.len, ..Outcome::default() }));
                }
                held.stored(core, cell).clone()?.0
            }
        };
        // SAFETY: passed on to the caller.
        unsafe { core.copy_message(id, data) }
    }
}

/// Stores a message that is in place, unless that has been done.
#[inline(never)]
fn store<'a, M: Mode>(worker: &Worker<M>, cell: &'a Arc<MessageCell>) -> &'a Result<StoredMessage> {
    cell.stored
        .get()
        .unwrap_or_else(|| worker.change(|state| state.held.stored(&mut state.core, cell)))
}

#[cold]
fn still_with_sender() -> Error {
    Error::new(Status::Unsupported, "the data is still with the sender: use `recv`")
}

kind! {
    /// See [`Message::recv`].
    MessageRecv<'a> { message: &'a Message<M> } on message.endpoint.worker;
    post(this, core, data, held) => this.message.post_recv(core, held, data);
    output (_, len) -> usize => len
}

impl<M: Mode> Drop for Message<M> {
    #[inline(always)]
    fn drop(&mut self) {
        let worker = &self.endpoint.worker;
        if worker.is_inherited() {
            return;
        }
        // SAFETY: it is not used again.
        match unsafe { ManuallyDrop::take(&mut self.storage) } {
            Storage::Stored(id) => release(worker, id),
            Storage::InPlace(cell) => {
                let mut state = worker.lock();
                let State { core, held, .. } = &mut *state;
                if let Some(cell) = held.release(core, cell) {
                    drop(state);
                    release_stored(worker, cell);
                }
            }
        }
    }
}

#[inline(never)]
fn release<M: Mode>(worker: &Worker<M>, id: MessageId) {
    worker.change(|state| state.core.release_message(id));
}

#[inline(never)]
fn release_stored<M: Mode>(worker: &Worker<M>, cell: Arc<MessageCell>) {
    if let Some(Ok((id, _))) = cell.stored.get() {
        release(worker, *id);
    }
}

impl<M: Mode> fmt::Debug for Message<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Message").field("header", &self.header()))
            .field("data_len", &self.info.len)
            .finish_non_exhaustive()
    }
}
