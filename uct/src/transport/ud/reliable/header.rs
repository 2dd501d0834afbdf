//! The header of every datagram. With nothing after it, it only acknowledges.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(in super::super) const HEADER_LEN: usize = size_of::<Header>();

/// Identifies one transmission of a message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stamp {
    pub(super) sequence: u32,
    /// Counts transmissions, so that an acknowledgement says which copy of a message it answers.
    pub(super) serial: u32,
}

/// What a receiver has seen.
#[derive(Clone, Copy, Debug)]
pub(super) struct Acknowledgement {
    /// Every message before this one has been delivered.
    pub(super) next: u32,
    /// Bit `n` is set if message `next + n` has arrived and is being kept.
    pub(super) early: u64,
    /// The highest serial number that has arrived.
    pub(super) echo: u32,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(in super::super) struct Header {
    label: U64,
    early: U64,
    next: U32,
    echo: U32,
    sequence: U32,
    serial: U32,
}

impl Header {
    pub(super) fn new(label: u64, Acknowledgement { next, early, echo }: Acknowledgement) -> Self {
        let (label, early, next, echo) = (label.into(), early.into(), next.into(), echo.into());
        Self { label, early, next, echo, ..Self::default() }
    }

    /// Splits a datagram into its header and its message.
    pub(in super::super) fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        Self::read_from_prefix(datagram).ok()
    }

    /// The label of the channel that the datagram is for.
    pub(in super::super) fn label(&self) -> u64 {
        self.label.get()
    }

    pub(super) fn acknowledgement(&self) -> Acknowledgement {
        Acknowledgement { next: self.next.get(), early: self.early.get(), echo: self.echo.get() }
    }

    pub(super) fn stamp(&self) -> Stamp {
        Stamp { sequence: self.sequence.get(), serial: self.serial.get() }
    }

    pub(super) fn set_stamp(&mut self, stamp: Stamp) {
        (self.sequence, self.serial) = (stamp.sequence.into(), stamp.serial.into());
    }
}
