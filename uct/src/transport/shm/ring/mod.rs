//! One direction of a connection: a single-producer, single-consumer ring of records.
//!
//! A record fills whole cache lines and starts with a descriptor, which the receiver polls, so a
//! short message costs one line transfer. The descriptor carries its position. The sender remembers
//! which lines held payload, and zeroes such a line before the receiver can come to poll it. So the
//! polled word is zero, or the last lap's descriptor, or a new record; anything else is corruption.
//!
//! A receiver that stops polling asks the sender to set a hint bit on the wake page instead. The
//! sender must read that request after publishing, which needs a store-load fence. A streaming
//! sender omits the fence and sets a flag, and the receiver then issues a heavy fence
//! (`membarrier`) when it stops polling.

mod receiver;
mod record;
mod sender;
#[cfg(test)]
mod tests;

pub(super) use receiver::Receiver;
pub(super) use record::{Corrupt, Kind, Record, STAMP_STEP, Slot};
pub(super) use sender::{LOOKAHEAD, Sender};
