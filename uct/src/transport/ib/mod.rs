//! What `rc` and `ud` share: the `ib` memory domain, and an owning type for each verbs object.
//!
//! An object holds those that it was made from, so they are destroyed in the order that verbs
//! demand. Only registering foreign memory and posting are `unsafe`.

mod address_handle;
mod chain;
mod completion;
mod data_queue_pair;
mod device;
mod domain;
mod error;
mod events;
mod exit;
mod fork;
mod memory;
mod path;
mod pool;
mod port;
mod probe;
mod queue_pair;
mod queues;
mod receive;
mod receive_queue;
mod window;

pub(super) use self::address_handle::AddressHandle;
pub(super) use self::chain::{Chain, MAX_INLINE, MAX_PIECES, Piece, Remote, SendFlags, Work};
pub(super) use self::completion::{Completion, Completions};
pub(super) use self::data_queue_pair::DataQueuePair;
pub(super) use self::device::{Atomics, Device, DeviceEvent};
pub(super) use self::domain::{IbDomain, discover};
pub(super) use self::events::Inbox;
pub(super) use self::exit::ExitGuard;
pub(super) use self::memory::{MemoryRegion, Permissions};
pub(super) use self::path::{LocalPort, Path, PortAddress};
pub(super) use self::pool::{BufferPool, Chunk, PoolShape, Slot};
pub(super) use self::port::{Port, PortSettings};
pub(super) use self::probe::PathCache;
pub(super) use self::queue_pair::{LOW_24_BITS, QueuePair, RETRIES, RcParams, SendLimits};
pub(super) use self::queues::Queues;
pub(super) use self::receive::{Arrival, Contents, GRH_BYTES, Receiver};
pub(super) use self::window::MemoryWindow;
