//! What an RTS offers its receiver, so that it can read the data itself.

use rucx_ucs::Result;
use rucx_uct::RemoteKey;

use crate::device::Export;
use crate::wire;

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// A region, and the data's offset in it.
    Region(RemoteKey, u64),
    /// An allocation of device memory, and the data's address in its own process.
    Device(Export, u64),
}

impl Source {
    /// Fills in `start`, and returns the bytes that follow it.
    pub(crate) fn pack(&self, start: &mut wire::Start) -> Vec<u8> {
        let (bytes, offset) = match self {
            Self::Region(key, offset) => (key.to_bytes(), *offset),
            Self::Device(export, address) => (export.to_bytes().to_vec(), *address),
        };
        (start.offset, start.key_len) = (offset, bytes.len() as u16);
        start.is_export = matches!(self, Self::Device(..)).into();
        bytes
    }

    pub(crate) fn unpack(start: &wire::Start, bytes: &[u8]) -> Result<Self> {
        if start.is_export == 0 {
            return Ok(Self::Region(RemoteKey::from_bytes(bytes)?, start.offset));
        }
        let bytes = bytes.try_into().map_err(|_| wire::violation("a malformed device handle"))?;
        Ok(Self::Device(Export::from_bytes(bytes), start.offset))
    }
}
