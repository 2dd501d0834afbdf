//! A peer's registered memory, and places in it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucp::{Access, EndpointId, Error, MemoryKind, RemoteKey, Result, Status};

use crate::EngineId;

/// Registered memory of a peer. It is valid for one connection, so a restarted peer never gets
/// what was meant for its predecessor. Clones are cheap.
#[derive(Clone, Debug)]
pub struct RemoteMemory(pub(crate) Arc<Published>);

#[derive(Debug)]
pub(crate) struct Published {
    pub(crate) key: RemoteKey,
    pub(crate) name: Option<String>,
    pub(crate) peer: Arc<str>,
    pub(crate) engine: EngineId,
    pub(crate) connection: EndpointId,
    /// Newer memory has taken its name.
    pub(crate) is_replaced: AtomicBool,
    pub(crate) is_withdrawn: AtomicBool,
    /// It is device memory that a device of this process may reach directly.
    pub(crate) has_ipc: bool,
}

/// A place in [`RemoteMemory`].
#[derive(Clone, Copy, Debug)]
pub struct RemotePlace<'a> {
    pub(crate) memory: &'a RemoteMemory,
    pub(crate) offset: u64,
}

impl RemoteMemory {
    /// The place `offset` bytes in. It is checked when a transfer uses it.
    #[inline]
    pub fn at(&self, offset: u64) -> RemotePlace<'_> {
        RemotePlace { memory: self, offset }
    }

    /// The place that has this address in the peer's process.
    pub fn at_address(&self, address: u64) -> Result<RemotePlace<'_>> {
        let offset = address.checked_sub(self.address()).filter(|&offset| offset <= self.len());
        offset.map(|offset| self.at(offset)).ok_or_else(|| {
            let cause =
                format!("{address:#x} is not in the {} bytes at {:#x}", self.len(), self.address());
            Error::new(Status::OutOfRange, cause)
        })
    }

    /// The name that it was registered under, until other memory [replaces](crate::MemoryOptions::replace) it.
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref().filter(|_| !self.0.is_replaced.load(Relaxed))
    }

    /// Whether the peer has neither replaced nor deregistered it, as far as this engine has heard.
    pub fn is_current(&self) -> bool {
        !self.0.is_replaced.load(Relaxed) && !self.0.is_withdrawn.load(Relaxed)
    }

    /// Where it starts in the peer's process.
    pub fn address(&self) -> u64 {
        self.0.key.address()
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.0.key.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.0.key.is_empty()
    }

    /// Whether it is host or device memory.
    pub fn kind(&self) -> MemoryKind {
        self.0.key.kind()
    }

    /// What this engine may do to it.
    pub fn access(&self) -> Access {
        self.0.key.access()
    }
}

impl<'a> RemotePlace<'a> {
    /// `count` blocks of `len` bytes from here on, `stride` apart: a list to [prepare](crate::Engine::prepare).
    pub fn blocks(
        self,
        len: usize,
        stride: u64,
        count: usize,
    ) -> impl Iterator<Item = (Self, usize)> + use<'a> {
        (0..count as u64).map(move |index| {
            (Self { offset: self.offset.saturating_add(index.saturating_mul(stride)), ..self }, len)
        })
    }
}
