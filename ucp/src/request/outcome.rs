//! The results of posting an operation and of completing it.

use rucx_ucs::{Error, Result};

use super::receipt::Receipt;
use crate::ids::RequestId;

/// The state of an operation when the call that posted it returns.
#[derive(Debug)]
#[must_use = "a request that is never taken or detached stays in the worker"]
pub enum Posted {
    /// It has completed, with success or an error.
    Done(Outcome),
    /// It goes on.
    Pending(RequestId),
}

impl Posted {
    /// The state of an operation that has been issued whole. `request` is `NONE` unless it waits
    /// for something.
    #[inline(always)]
    pub(crate) fn of(request: RequestId) -> Self {
        match request {
            RequestId::NONE => Self::Done(Outcome::default()),
            id => Self::Pending(id),
        }
    }
}

/// How an operation ended.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The tag of a message that was received, or the value that an atomic fetched.
    pub word: u64,
    /// The true length of a message that was received, or the bytes read from a stream.
    pub len: usize,
    /// What a receive or a read has consumed, for [`put_back`](crate::raw::Core::put_back).
    pub receipt: Receipt,
    /// Why it failed. After a truncation, the other fields hold too.
    pub error: Option<Error>,
}

impl Outcome {
    /// The word and the length, or the error.
    #[inline(always)]
    pub fn into_result(self) -> Result<(u64, usize)> {
        self.error.map_or(Ok((self.word, self.len)), Err)
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}
