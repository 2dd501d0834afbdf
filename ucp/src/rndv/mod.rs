//! Rendezvous: a large message is announced by an RTS, and moves once a receive has matched it.
//!
//! The receiver first reads what it can straight from the sender's memory, and then asks for the rest
//! with an RTR. The sender answers every RTR, with data or with a reply. So a receive succeeds only if
//! the sender has confirmed that it did not take its buffer back in the meantime.

pub(crate) mod protocol;
mod recv;
mod send;
pub(crate) mod source;
