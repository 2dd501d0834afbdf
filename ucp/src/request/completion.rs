//! Completion records: outcomes that the core writes straight into its caller's request objects.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use rucx_ucs::Error;

use crate::ids::RequestId;

/// The part of a caller's own request object that receives an outcome. See
/// [`Core::complete_into`](crate::raw::Core::complete_into).
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Completion {
    /// As [`Outcome::word`](crate::raw::Outcome::word).
    pub word: u64,
    /// As [`Outcome::len`](crate::raw::Outcome::len).
    pub len: usize,
    /// As [`Outcome::error`](crate::raw::Outcome::error).
    pub error: Option<Error>,
    next: Option<CompletionPtr>,
    /// The core's request for the operation, if it has one. It is stale once the operation is over.
    request: RequestId,
}

/// A record that its owner has lent to the core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CompletionPtr(NonNull<Completion>);

// SAFETY: only the core uses the record while it is lent, and a `Completion` is `Send`.
unsafe impl Send for CompletionPtr {}

// SAFETY: nothing is reached through a shared reference to the pointer.
unsafe impl Sync for CompletionPtr {}

impl CompletionPtr {
    /// # Safety
    ///
    /// The record must stay valid, and unused by anything else, until [`Completed::pop`] has returned
    /// it or the list is dropped. It may be pushed once, after [`set_request`](Self::set_request).
    #[inline(always)]
    pub(crate) unsafe fn new(record: NonNull<Completion>) -> Self {
        Self(record)
    }

    #[inline(always)]
    pub(crate) fn set_request(self, id: RequestId) {
        // SAFETY: the record is lent to the core.
        unsafe { (&raw mut (*self.0.as_ptr()).request).write(id) }
    }

    /// # Safety
    ///
    /// [`set_request`](Self::set_request) must have been called.
    pub(crate) unsafe fn request(self) -> RequestId {
        // SAFETY: the record is lent to the core, and the field has been written.
        unsafe { (*self.0.as_ptr()).request }
    }
}

/// The records whose outcomes have been written, oldest first.
#[derive(Default)]
pub(crate) struct Completed {
    oldest: Option<CompletionPtr>,
    /// Stale while the list is empty.
    newest: Option<CompletionPtr>,
}

impl Completed {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.oldest.is_none()
    }

    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        record: CompletionPtr,
        word: u64,
        len: usize,
        error: Option<Error>,
    ) {
        // SAFETY: `CompletionPtr::new`'s caller keeps the record for the core, as it does those in the list.
        unsafe {
            let place = record.0.as_ptr();
            ((*place).word, (*place).len, (*place).next) = (word, len, None);
            (&raw mut (*place).error).write(error);
            match (self.oldest, self.newest) {
                (Some(_), Some(newest)) => (*newest.0.as_ptr()).next = Some(record),
                _ => self.oldest = Some(record),
            }
        }
        self.newest = Some(record);
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<NonNull<Completion>> {
        let record = self.oldest?.0;
        // SAFETY: a record in the list is still lent.
        self.oldest = unsafe { (*record.as_ptr()).next };
        Some(record)
    }
}
