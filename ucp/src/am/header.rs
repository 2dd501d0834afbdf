//! The header of an active message.

use zerocopy::transmute;

use crate::wire;

/// The longest header of an active message.
pub const MAX_HEADER: usize = 32 << 10;
/// An active message this long ends the progress round, so that its handler finds it in the CPU's
/// cache and the next message reuses the same block.
pub(crate) const HANDLE_AT_ONCE_FROM: usize = 4096;

/// An active message's id, flags and header.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ActiveHeader<'a> {
    /// Chooses the receiver's handler.
    pub id: u16,
    /// Carried to the receiver, for a layer above to use.
    pub flags: u16,
    /// At most [`MAX_HEADER`] bytes, which are copied.
    pub bytes: &'a [u8],
}

impl<'a> ActiveHeader<'a> {
    /// The header `bytes` for the handler `id`.
    #[inline(always)]
    pub fn new(id: u16, flags: u16, bytes: &'a [u8]) -> Self {
        Self { id, flags, bytes }
    }
}

impl ActiveHeader<'_> {
    #[inline(always)]
    pub(super) fn word(self) -> u64 {
        transmute!(wire::ActiveWord {
            id: self.id,
            flags: self.flags,
            header_len: self.bytes.len() as u32
        })
    }
}
