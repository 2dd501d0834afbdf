//! A transfer engine: moves thousands of cache blocks at a time between processes that come and go.
//!
//! An [`Engine`] is named `host:port`. It [registers](Engine::register) memory, which its peers
//! then read and write with no help from the program. There is no metadata server.
//!
//! ```
//! use std::time::Duration;
//! use rucx_xfer::{Engine, MemoryOptions, Piece};
//!
//! let (prefill, decode) = (Engine::new("127.0.0.1:0")?, Engine::new("127.0.0.1:0")?);
//! let cache = prefill.register((0..=255).collect::<Vec<u8>>(), MemoryOptions::named("cache"))?;
//! let rows = decode.register(vec![0; 4], MemoryOptions::private())?;
//!
//! let (peer, timeout) = (prefill.name(), Duration::from_secs(10));
//! decode.connect(peer, timeout)?;
//! let remote = decode.find_memory(peer, "cache", timeout)?;
//! let pieces = [Piece::new(rows.at(0), remote.at(200), 2), Piece::new(rows.at(2), remote.at(10), 2)];
//! decode.read(peer, pieces).notify("done").wait(timeout)?;
//!
//! assert_eq!(rows.to_vec()?, [200, 201, 10, 11]);
//! assert_eq!(prefill.wait_notification(timeout)?.bytes, b"done");
//! # drop(cache);
//! # Ok::<(), rucx_xfer::Error>(())
//! ```
//!
//! A server learns of its callers, their notifications and their deaths from one queue of
//! [`Event`]s, which it can wait for or await, and [replies](Engine::reply) over the caller's connection.
//!
//! An engine talks only to the same user on this host, and to peers that prove the secret:
//! `RUCX_SECRET`, or else the key file `~/.rucx/key`. Transfers are never encrypted.

mod driver;
mod engine;
mod event;
#[cfg(fuzzing)]
pub mod fuzzing;
mod identity;
mod inbox;
mod lookup;
mod memory;
mod names;
mod options;
mod outcome;
mod peer;
mod plan;
mod prepared;
mod registration;
mod remote;
mod request;
mod slice;
mod state;
mod transfer;
mod wire;

pub use rucx_ucp::{
    Access, Buffer, Config, Deadline, Error, Failed, MemoryKind, RegionSlice, Result, Status,
    Waitable, device,
};

pub use self::engine::Engine;
pub use self::event::{Completion, Event, Notification};
pub use self::identity::{Caller, EngineId};
pub use self::inbox::Next;
pub use self::lookup::Lookup;
pub use self::memory::{Memory, Storage};
pub use self::options::{EngineOptions, MemoryOptions, Protocol};
pub use self::peer::{ConnectionState, Statistics};
pub use self::plan::Piece;
pub use self::prepared::Prepared;
pub use self::registration::LocalPlace;
pub use self::remote::{RemoteMemory, RemotePlace};
pub use self::request::{Request, RequestState};
pub use self::slice::{MemoryMut, MemoryRef};
pub use self::transfer::Transfer;
pub use self::wire::MAX_NOTIFICATION;
