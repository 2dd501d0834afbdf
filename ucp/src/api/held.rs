//! The message that a handler reads in its transport's buffer. It is copied to the worker's memory
//! only if the handler borrows long data, keeps the message or drives the worker.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::{Arc, OnceLock};

use rucx_ucs::Result;
use rucx_uct::{Span, SpanMut};

use crate::raw::{Core, EndpointId, InPlace, MessageId, MessageInfo};

/// The longest header of a message that is held in place.
pub(super) const MAX_HELD_HEADER: usize = 256;
/// Data up to this length is copied with the header.
const SHORT_DATA: usize = 128;

/// A message in the worker's memory.
pub(super) type StoredMessage = (MessageId, MessageInfo);

/// A message on the way to its handler. It fits in two registers.
pub(super) enum Arrived<'a> {
    Stored(&'a StoredMessage),
    InPlace(Arc<MessageCell>),
}

/// What the worker shares with the handle of a message that it holds in place.
#[derive(Debug, Default)]
pub(super) struct MessageCell {
    /// Until this is set, the message is still in place.
    pub(super) stored: OnceLock<Result<StoredMessage>>,
    copies: UnsafeCell<Copies>,
}

// SAFETY: only `HeldMessage::hold` writes the copies, while no message has the cell.
unsafe impl Sync for MessageCell {}

impl MessageCell {
    #[inline(always)]
    fn copies(&self) -> &Copies {
        // SAFETY: see the implementation of `Sync`.
        unsafe { &*self.copies.get() }
    }

    /// The message as it arrived.
    #[inline(always)]
    pub(super) fn message(&self) -> &InPlace {
        &self.copies().message
    }

    #[inline(always)]
    pub(super) fn header(&self) -> &[u8] {
        &self.copies().header[..self.message().header_len]
    }

    /// The data, if it was short enough to be copied.
    #[inline(always)]
    pub(super) fn data(&self) -> Option<&[u8]> {
        self.copies().data.get(..self.copies().copied)
    }
}

#[derive(Debug)]
#[repr(C, align(64))]
struct Copies {
    data: [u8; SHORT_DATA],
    header: [u8; MAX_HELD_HEADER],
    message: InPlace,
    /// The length of `data`, or else more than fits there.
    copied: usize,
}

impl Default for Copies {
    fn default() -> Self {
        let (endpoint, header) = (EndpointId::NONE, std::ptr::dangling());
        let message = InPlace { endpoint, flags: 0, header, header_len: 0, len: 0 };
        Self { data: [0; _], header: [0; _], message, copied: 0 }
    }
}

/// The message that the worker holds in place, if any.
#[derive(Debug)]
pub struct HeldMessage {
    /// Whether the message of `cell` is in place.
    is_held: bool,
    cell: Arc<MessageCell>,
    /// A clone of `cell` from the last message. Reusing it spares atomic operations, which would
    /// wait for the stores of a reply.
    spare: Option<Arc<MessageCell>>,
    /// All ones if the cell is not aligned as the worker promises for data, and otherwise zero.
    never_copied: usize,
}

impl HeldMessage {
    /// `alignment` is what the worker promises for data.
    pub(super) fn new(alignment: usize) -> Self {
        let never_copied = if alignment <= align_of::<Copies>() { 0 } else { usize::MAX };
        Self { is_held: false, cell: Arc::default(), spare: None, never_copied }
    }

    #[inline(always)]
    pub(super) fn is_some(&self) -> bool {
        self.is_held
    }

    /// Holds `message` in place.
    ///
    /// # Safety
    ///
    /// The core must have left `message` in place, and nothing else may release it. Its header must
    /// be at most [`MAX_HELD_HEADER`] bytes long.
    #[inline(always)]
    pub(super) unsafe fn hold(&mut self, message: InPlace) -> Arc<MessageCell> {
        self.is_held = true;
        let cell = self.spare.take().unwrap_or_else(|| self.cell.clone());
        // SAFETY: the message is in place. The last one to have this cell is gone, since storing
        // a message replaces the cell.
        let ((header, data), copies) = unsafe { (message.parts(), &mut *cell.copies.get()) };
        (copies.message, copies.copied) = (message, data.len() | self.never_copied);
        if !header.is_empty() {
            _ = SpanMut::from(&mut copies.header).try_copy_from(header);
        }
        if let Some(room) = copies.data.get_mut(..copies.copied) {
            // SAFETY: as above.
            _ = SpanMut::from(room).try_copy_from(unsafe { copies.message.parts() }.1);
        }
        cell
    }

    /// The data of the cell's message, if that is still in place.
    #[inline(always)]
    pub(super) fn data(&self, cell: &Arc<MessageCell>) -> Option<Span<'_>> {
        // SAFETY: storing a message replaces the cell, and releasing it takes the handle's. Both
        // need `&mut self`.
        Arc::ptr_eq(cell, &self.cell).then(|| unsafe { cell.message().parts() }.1)
    }

    /// Releases the cell's message, whose handle is gone. If that has been stored, this returns
    /// the cell.
    #[inline(always)]
    pub(super) fn release(
        &mut self,
        core: &mut Core,
        cell: Arc<MessageCell>,
    ) -> Option<Arc<MessageCell>> {
        if !Arc::ptr_eq(&cell, &self.cell) {
            return Some(cell);
        }
        self.is_held = false;
        // This only spares the drop code: `hold` has taken the spare.
        std::mem::forget(self.spare.replace(cell));
        core.release_in_place();
        None
    }

    /// The cell's message, which is copied to the worker's memory if it is still in place.
    pub(super) fn stored<'a>(
        &mut self,
        core: &mut Core,
        cell: &'a Arc<MessageCell>,
    ) -> &'a Result<StoredMessage> {
        if Arc::ptr_eq(cell, &self.cell) {
            self.store(core);
        }
        cell.stored.get().expect("a message that is not in place has been stored")
    }

    /// Copies the message, if there is one, to the worker's memory.
    #[inline(always)]
    pub(super) fn store(&mut self, core: &mut Core) {
        if self.is_some() {
            self.store_now(core);
        }
    }

    #[cold]
    #[inline(never)]
    fn store_now(&mut self, core: &mut Core) {
        self.is_held = false;
        // SAFETY: `hold`'s caller has promised that it is in place.
        let stored = unsafe { core.store_in_place(*self.cell.message()) };
        let stored = stored.and_then(|id| Ok((id, core.message(id)?)));
        std::mem::take(&mut self.cell).stored.get_or_init(|| stored);
    }
}
