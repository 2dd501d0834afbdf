//! An active message that has arrived.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{fmt, ptr, slice};

use rucx_ucs::mode::{Local, Mode};
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{RecvBuffer, Span, SpanMut};

use super::endpoint::Endpoint;
use super::held::{HeldMessage, MessageCell, StoredMessage};
use super::operation::{Operation, kind};
use super::worker::{State, Worker};
use crate::raw::{Core, Data, MessageId, MessageInfo, Outcome, Posted};

/// An active message that has arrived. One that is kept counts against the worker's budget until it
/// is dropped.
pub struct Message<M: Mode = Local> {
    /// Only its worker needs dropping.
    endpoint: ManuallyDrop<Endpoint<M>>,
    storage: ManuallyDrop<Storage>,
}

/// Who has a message's bytes.
enum Storage {
    Stored(StoredMessage),
    /// It was in its transport when its handler began.
    InPlace(Arc<MessageCell>),
}

impl<M: Mode> Message<M> {
    #[inline(always)]
    pub(super) fn in_place(worker: &Worker<M>, cell: Arc<MessageCell>) -> Self {
        let endpoint = ManuallyDrop::new(Endpoint::lent(worker, cell.message().endpoint));
        Self { endpoint, storage: ManuallyDrop::new(Storage::InPlace(cell)) }
    }

    pub(super) fn stored(worker: &Worker<M>, message: StoredMessage) -> Self {
        let endpoint = ManuallyDrop::new(Endpoint::lent(worker, message.1.endpoint));
        Self { endpoint, storage: ManuallyDrop::new(Storage::Stored(message)) }
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        match &*self.storage {
            // SAFETY: the core keeps these bytes unchanged until `drop`.
            Storage::Stored((_, info)) => unsafe {
                slice::from_raw_parts(info.header.as_ptr(), info.header_len)
            },
            Storage::InPlace(cell) => cell.header(),
        }
    }

    /// The data, unless it is still with the sender, where [`recv`](Self::recv) gets it.
    ///
    /// In a handler this may first copy the data out of memory that the sender could change, while
    /// [`read`](Self::read) and `recv` copy from there directly. If there is no memory for the copy,
    /// the connection ends, this returns `None`, and those two give the error.
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        let (_, info) = match &*self.storage {
            Storage::Stored(stored) => stored,
            Storage::InPlace(cell) => match cell.data() {
                Some(data) => return Some(data),
                None => store(self.worker(), cell).as_ref().ok()?,
            },
        };
        // SAFETY: as for the header.
        info.data.map(|data| unsafe { slice::from_raw_parts(data.as_ptr(), info.len) })
    }

    /// Whether the data has come with the header. If not, [`recv`](Self::recv) gets it.
    #[inline]
    pub fn has_data(&self) -> bool {
        !matches!(*self.storage, Storage::Stored((_, MessageInfo { data: None, .. })))
    }

    /// The length of the data, wherever it is.
    #[inline]
    pub fn data_len(&self) -> usize {
        match &*self.storage {
            Storage::Stored((_, info)) => info.len,
            Storage::InPlace(cell) => cell.message().len,
        }
    }

    /// Fills `destination` from the data, starting at `offset`. The message must
    /// [have its data](Self::has_data).
    #[inline(always)]
    pub fn read<'a>(&self, offset: usize, destination: impl Into<SpanMut<'a>>) -> Result<()> {
        let mut destination = destination.into();
        let len = destination.len();
        if let Storage::InPlace(cell) = &*self.storage {
            if let Some(data) = cell.data() {
                return destination.copy_from(Span::from(data).slice(offset, len)?);
            }
            if let Some(data) = self.worker().lock().held.data(cell) {
                return destination.copy_from(data.slice(offset, len)?);
            }
        }
        destination.copy_from(Span::from(self.stored_data()?).slice(offset, len)?)
    }

    #[inline(never)]
    fn stored_data(&self) -> Result<&[u8]> {
        if let Storage::InPlace(cell) = &*self.storage {
            store(self.worker(), cell).clone()?;
        }
        self.data().ok_or_else(still_with_sender)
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
            Storage::Stored((id, _)) => *id,
            Storage::InPlace(cell) => {
                // SAFETY: the caller has lent `data` for writing.
                if held.data(cell).is_some_and(|source| unsafe { data.try_write(0, source) }) {
                    return Ok(Posted::Done(Outcome {
                        len: self.data_len(),
                        ..Outcome::default()
                    }));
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
        // SAFETY: neither is used again. Unwinding leaks the worker, and so needs no code here.
        let (worker, storage) = unsafe {
            (ManuallyDrop::new(ptr::read(&self.endpoint.worker)), ptr::read(&self.storage))
        };
        if !worker.is_inherited() {
            match ManuallyDrop::into_inner(storage) {
                Storage::Stored((id, _)) => return release(ManuallyDrop::into_inner(worker), id),
                Storage::InPlace(cell) => {
                    let (cell, mut state) = (ManuallyDrop::new(cell), worker.lock());
                    let State { core, held, .. } = &mut *state;
                    if let Some(cell) = held.release(core, ManuallyDrop::into_inner(cell)) {
                        drop(state);
                        return release_stored(ManuallyDrop::into_inner(worker), cell);
                    }
                }
            }
        }
        drop(ManuallyDrop::into_inner(worker));
    }
}

#[inline(never)]
fn release<M: Mode>(worker: Worker<M>, id: MessageId) {
    worker.change(|state| state.core.release_message(id));
}

#[inline(never)]
fn release_stored<M: Mode>(worker: Worker<M>, cell: Arc<MessageCell>) {
    if let Some(Ok((id, _))) = cell.stored.get() {
        release(worker, *id);
    }
}

impl<M: Mode> fmt::Debug for Message<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Message").field("header", &self.header()))
            .field("data_len", &self.data_len())
            .finish_non_exhaustive()
    }
}
