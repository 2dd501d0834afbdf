//! Authenticated control connections: the one connection stack under every layer.
//!
//! The bootstrap, `uct`'s links and the listeners on named ports all connect through this module.
//! An [`Acceptor`] serves a [`ListenSocket`], a dialler [races](race) the peer's addresses, both
//! run one handshake over their [`Credentials`], and each is left with a [`Channel`] of frames.
//!
//! | To change | Go to |
//! |---|---|
//! | Which port a socket gets | `socket.rs`, where every socket is opened and bound |
//! | Which devices and addresses are used | `devices.rs` |
//! | When a silent host has failed | `liveness.rs`, and for a dial `timeout.rs` |
//! | How addresses are tried, and how many at once | `dial.rs`, through which every dial goes |
//! | What unauthenticated clients may cost | `acceptor.rs` |
//! | Who is admitted | `credentials.rs` |
//! | The bytes on the wire | `frame.rs`, `handshake.rs` and `cipher.rs` |
//!
//! ```
//! use std::time::Duration;
//!
//! use rucx_ucs::net::{self, Acceptor, Credentials, Kind, ListenSocket, Service};
//! use rucx_ucs::{AsyncContext, AsyncMode, Config};
//!
//! let (events, config) = (AsyncContext::new(AsyncMode::Thread)?, Config::default());
//! let credentials = Credentials::user(Service::Engine, &config);
//! let socket = ListenSocket::tcp(([127, 0, 0, 1], 0).into(), &credentials, &config)?;
//! let target = socket.target();
//! let _acceptor = Acceptor::builder(credentials.clone(), &config).start(&events, socket, |_, mut client| {
//!     let reply = client.request.bytes.to_ascii_uppercase();
//!     client.channel.send_last(Kind::Answer, &[&reply]);
//! })?;
//!
//! let deadline = net::after(Duration::from_secs(30));
//! let (_channel, reply) = net::block_on(move |io| async move {
//!     net::Call::new(&[target], &credentials, deadline).send(&io, b"hello", |_| ()).await
//! })?;
//! assert_eq!(reply, b"HELLO");
//! # Ok::<(), rucx_ucs::Error>(())
//! ```

mod acceptor;
mod address;
mod channel;
mod cipher;
mod credentials;
mod devices;
mod dial;
mod frame;
mod handshake;
mod host;
pub mod key_file;
mod liveness;
mod socket;
mod sys;
mod task;
#[cfg(test)]
mod tests;
mod timeout;

use std::sync::{Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};

pub use self::acceptor::{Acceptor, AcceptorBuilder, Client, MAX_UNAUTHENTICATED};
pub use self::address::DialTarget;
pub use self::channel::Channel;
pub(crate) use self::channel::Outbox;
pub use self::credentials::{Credentials, Service};
pub use self::devices::{Device, DeviceChoice, Subnet, network_devices};
pub use self::dial::{Authenticated, Call, Failures, race, race_with_fallbacks};
pub(crate) use self::frame::Encoded;
pub use self::frame::{Frame, Kind, MAX_BODY_BYTES, MAX_PACKET_BYTES, MAX_PACKET_FDS, Packet};
pub use self::host::HostId;
pub use self::liveness::{Watchdog, keep_alive};
pub(crate) use self::socket::loopback;
pub use self::socket::{ListenSocket, reset_on_close};
pub use self::task::{Io, TaskRef, Tasks, after, block_on};
pub use self::timeout::DialTimeout;

/// Locks without regard to poison: clean-up must go on after a handler has panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A 64-bit hash of `text` that is the same in every process.
pub(crate) fn digest(text: impl AsRef<[u8]>) -> u64 {
    let hash = Sha256::digest(text);
    u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
}
