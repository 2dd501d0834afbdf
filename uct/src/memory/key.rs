//! Remote keys: what a peer needs to reach a region, over any transport.

use rucx_ucs::wire::{Reader, put_block};
use rucx_ucs::{Error, Result, Status};
use smallvec::SmallVec;

use super::span::{misaligned, out_of_range};
use super::{MemoryKind, Span, Width};

const MARK: u8 = b'K';
const VERSION: u8 = 1;
const MAPPABLE: u8 = 1;
const DEVICE: u8 = 2;

bitflags::bitflags! {
    /// What peers may do to a region. Its owner may always do everything.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Get.
        const READ = 1;
        /// Put.
        const WRITE = 1 << 1;
        /// Atomics.
        const ATOMIC = 1 << 2;
        /// Every right. Only with all of them may a peer map an allocation.
        const ALL = Self::READ.bits() | Self::WRITE.bits() | Self::ATOMIC.bits();
        /// Not a right: it declares that only one adapter's atomics touch the region, never the
        /// CPU's. The layer above may then use them even where the two are not coherent.
        const ADAPTER_ATOMICS = 1 << 3;
    }
}

/// Whether the key of foreign memory outlives its region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KeyKind {
    /// It is refused permanently once the region is revoked.
    Unique,
    /// It is refused once the region is revoked, and works again while the context exposes the same
    /// range with the same rights. Of two such regions at once, the second has another key. An
    /// adapter's part of a key is new for each region.
    Stable {
        /// Distinguishes successive allocations at this address, of which a peer may keep one open.
        allocation: u64,
    },
}

/// Names a region to its owner. It cannot be guessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionId {
    pub(super) slot: u64,
    pub(super) secret: u64,
}

impl RegionId {
    /// The id as it travels with an access.
    #[inline]
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.secret) << 64 | u128::from(self.slot)).to_le_bytes()
    }

    /// The id that these bytes encode. Any bytes are harmless: the owner checks them.
    #[inline]
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let bits = u128::from_le_bytes(bytes);
        Self { slot: bits as u64, secret: (bits >> 64) as u64 }
    }
}

/// A peer's region. An access names a key, an offset and a length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    pub(super) id: RegionId,
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) access: Access,
    pub(super) kind: MemoryKind,
    pub(super) mappable: bool,
    /// Each adapter that the region is registered with, and its key there.
    pub(super) adapters: SmallVec<[(u64, u32); 2]>,
}

impl RemoteKey {
    /// The packed length of a key whose region no adapter has registered.
    pub(crate) const BASE_LEN: usize = 40;
    /// What each adapter adds to that.
    pub(crate) const ADAPTER_LEN: usize = 12;

    /// A key that names no region, for reading `memory` through the windows that will be added.
    pub(crate) fn of_windows(memory: Span<'_>) -> Self {
        Self {
            id: RegionId { slot: u64::MAX, secret: 0 },
            address: memory.as_ptr().addr() as u64,
            len: memory.len() as u64,
            access: Access::READ,
            kind: memory.kind(),
            mappable: false,
            adapters: SmallVec::new(),
        }
    }

    /// `connection` takes the place of an adapter's id, since a window is valid on one connection
    /// only.
    pub(crate) fn add_window(&mut self, connection: u64, key: u32) {
        self.adapters.push((connection, key));
    }

    /// The key as bytes, which carry their version and length.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (device, ordinal) = match self.kind {
            MemoryKind::Host => (0, 0),
            MemoryKind::Device(ordinal) => (DEVICE, ordinal),
        };
        let len = Self::BASE_LEN + self.adapters.len() * Self::ADAPTER_LEN;
        let (mut packed, mut body) = (Vec::with_capacity(len), SmallVec::<[u8; 64]>::new());
        body.extend_from_slice(&self.id.to_bytes());
        body.extend_from_slice(&self.address.to_le_bytes());
        body.extend_from_slice(&self.len.to_le_bytes());
        body.extend_from_slice(&[
            self.access.bits(),
            device | if self.mappable { MAPPABLE } else { 0 },
        ]);
        body.extend_from_slice(&ordinal.to_le_bytes());
        for (domain, key) in &self.adapters {
            body.extend_from_slice(&domain.to_le_bytes());
            body.extend_from_slice(&key.to_le_bytes());
        }
        packed.extend([MARK, VERSION]);
        put_block(&mut packed, &body);
        packed
    }

    /// The length of the packed key that starts with these four bytes.
    pub fn packed_len(start: [u8; 4]) -> Result<usize> {
        let mut reader = Reader::new(&start, "remote key");
        reader.expect_format(MARK, VERSION)?;
        Ok(start.len() + usize::from(reader.u16()?))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Bytes after its end are ignored.
    pub fn from_bytes(packed: &[u8]) -> Result<Self> {
        let mut outer = Reader::new(packed, "remote key");
        outer.expect_format(MARK, VERSION)?;
        let mut body = Reader::new(outer.block()?, "remote key");
        let (id, address, len) = (RegionId::from_bytes(body.array()?), body.u64()?, body.u64()?);
        let (access, flags, ordinal) =
            (Access::from_bits_truncate(body.u8()?), body.u8()?, body.u16()?);
        if address.checked_add(len).is_none() {
            return Err(body.malformed("covers more than an address space"));
        }
        let mut adapters = SmallVec::new();
        while !body.rest().is_empty() {
            adapters.push((body.u64()?, body.u32()?));
        }
        let kind = if flags & DEVICE == 0 { MemoryKind::Host } else { MemoryKind::Device(ordinal) };
        Ok(Self { id, address, len, access, kind, mappable: flags & MAPPABLE != 0, adapters })
    }

    /// The region's id.
    #[inline]
    pub fn id(&self) -> RegionId {
        self.id
    }

    /// Where the region starts in its owner, for turning that process's addresses into offsets.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The region's length in bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the region is empty.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the key allows.
    #[inline]
    pub fn access(&self) -> Access {
        self.access
    }

    /// Where the region's memory lives.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// Whether a peer on the same host can map the region.
    #[inline]
    pub fn is_mappable(&self) -> bool {
        self.mappable
    }

    /// Checks an access against the key: [`Status::Rejected`] or [`Status::OutOfRange`].
    #[inline]
    pub fn check(&self, offset: u64, len: usize, rights: Access) -> Result<()> {
        if !self.access.contains(rights) {
            return Err(denied(self.access, rights));
        }
        if offset > self.len || len as u64 > self.len - offset {
            return Err(out_of_range(offset, len, self.len));
        }
        Ok(())
    }

    /// Checks an atomic against the key, and its alignment.
    #[inline]
    pub fn check_atomic(&self, offset: u64, width: Width) -> Result<()> {
        self.check(offset, width.bytes(), Access::ATOMIC)?;
        if (self.address + offset).is_multiple_of(width.bytes() as u64) {
            Ok(())
        } else {
            Err(misaligned(width))
        }
    }

    /// The region's key on the peer's adapter `domain`, if it is registered there.
    pub(crate) fn adapter_key(&self, domain: u64) -> Option<u32> {
        self.adapters.iter().find(|adapter| adapter.0 == domain).map(|adapter| adapter.1)
    }
}

#[cold]
fn denied(granted: Access, wanted: Access) -> Error {
    let names =
        |access: Access| access.iter_names().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
    Error::new(
        Status::Rejected,
        format!("the access needs {}, but the key allows [{}]", names(wanted), names(granted)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> RemoteKey {
        RemoteKey {
            id: RegionId { slot: 1, secret: 2 },
            address: 4096,
            len: 64,
            access: Access::READ | Access::ATOMIC,
            kind: MemoryKind::Device(3),
            mappable: false,
            adapters: [(5, 6)].into_iter().collect(),
        }
    }

    #[test]
    fn a_key_survives_packing_and_no_truncation_does() {
        let packed = sample().to_bytes();
        assert_eq!(packed.len(), RemoteKey::BASE_LEN + RemoteKey::ADAPTER_LEN);
        assert_eq!(RemoteKey::packed_len(*packed.first_chunk().unwrap()).unwrap(), packed.len());
        assert_eq!(RemoteKey::from_bytes(&packed).unwrap(), sample());
        for len in 0..packed.len() {
            assert_eq!(
                RemoteKey::from_bytes(&packed[..len]).unwrap_err().status(),
                Status::InvalidAddr
            );
        }
    }

    #[test]
    fn accesses_outside_the_key_are_refused() {
        let status =
            |result: Result<()>| result.map_or_else(|error| error.status(), |()| Status::Ok);
        let key = sample();
        assert_eq!(status(key.check(64, 0, Access::READ)), Status::Ok);
        assert_eq!(status(key.check(1, 64, Access::READ)), Status::OutOfRange);
        assert_eq!(status(key.check(u64::MAX, 2, Access::READ)), Status::OutOfRange);
        assert_eq!(status(key.check(0, 1, Access::WRITE)), Status::Rejected);
        assert_eq!(status(key.check_atomic(4, Width::U32)), Status::Ok);
        assert_eq!(status(key.check_atomic(4, Width::U64)), Status::InvalidParam);
    }
}
