//! Rendezvous: a large message is announced by an RTS, and moves once a receive has matched it.
//!
//! The receiver first reads what it can straight from the sender's memory, and then asks for the rest
//! with an RTR. The sender answers with data, or with a reply that confirms that it did not take its
//! buffer back in the meantime. An adapter's read needs no reply, since it would have failed then.

pub(crate) mod protocol;
mod recv;
mod send;
pub(crate) mod source;
mod windows;
