//! Emulated atomics at a target that makes no progress.
//!
//! An atomic travels as a message, which the target's worker applies. If that does not happen soon,
//! the initiator repeats it out of band, and the target's async thread applies it. Both count the
//! connection's atomics, so each takes effect once and in its turn. From then on, atomics go out of
//! band alone until the worker polls again. Either thread uses the CPU's atomic instructions, so
//! a word stays atomic across transports.

mod initiator;
mod target;
mod unconfirmed;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use self::target::AtomicResponder;
pub(crate) use self::unconfirmed::{AtomicRepeats, Unconfirmed};
use crate::wire;

/// The most items in a request, which has at most 4 KiB.
const MAX_ITEMS: usize = 60;

/// A request is a list of these.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Item {
    /// Its place among the connection's atomic messages, from 1. Zero if it was sent as none.
    number: u64,
    /// The initiator's request.
    word: u64,
    atomic: wire::Atomic,
}

/// An answer is this, and an [`Applied`] for each item that the async thread has dealt with.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Summary {
    /// The atomic messages up to this one have taken effect.
    applied: u64,
    /// The worker has taken those up to this one from the connection.
    received: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Applied {
    number: u64,
    word: u64,
    flags: u64,
    reply: wire::Reply,
}
