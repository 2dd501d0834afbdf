//! Whether two processes are on one host.

use std::os::unix::fs::MetadataExt;

/// A running kernel and a network namespace in it.
///
/// Processes with one id share loopback and the names of abstract Unix sockets. The id is only a
/// hint for choosing a route, and grants nothing: a peer can claim any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HostId {
    /// Each is zero where `/proc` is not available.
    boot: u64,
    namespace: u64,
}

impl HostId {
    /// The id of the calling thread's host.
    pub fn current() -> Self {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").map_or(0, super::digest);
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
        Self { boot, namespace }
    }

    /// How `other` is known to differ: "on another host" or "in another network namespace".
    ///
    /// Without `/proc`, two ids are neither known to differ nor [the same](Self::is_same).
    pub fn difference(self, other: Self) -> Option<&'static str> {
        let differ = |ours, theirs| ours != 0 && theirs != 0 && ours != theirs;
        if differ(self.boot, other.boot) {
            Some("on another host")
        } else {
            differ(self.namespace, other.namespace).then_some("in another network namespace")
        }
    }

    /// Whether `other` is known to be this host and network namespace.
    pub fn is_same(self, other: Self) -> bool {
        self == other && self.boot != 0 && self.namespace != 0
    }

    /// The id as bytes, for a peer.
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.namespace) << 64 | u128::from(self.boot)).to_le_bytes()
    }

    /// The id that [`to_bytes`](Self::to_bytes) made `bytes` from.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let bits = u128::from_le_bytes(bytes);
        Self { boot: bits as u64, namespace: (bits >> 64) as u64 }
    }
}
