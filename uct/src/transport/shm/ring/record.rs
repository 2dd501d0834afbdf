//! The format of a record, and the rule by which both ends find its place.

use crate::transport::shm::layout::{
    BULK_BYTES, LINE, MAX_INLINE, MAX_MESSAGE, RECORD_HEADER, RingLayout,
};
use crate::transport::shm::words::Words;

// A descriptor holds, from its low end: the stamp, the id, the size and the kind.
pub(super) const ID_SHIFT: u32 = 32;
pub(super) const SIZE_SHIFT: u32 = 40;
pub(super) const KIND_SHIFT: u32 = 62;
/// The difference between the stamps of two neighbouring lines.
pub(crate) const STAMP_STEP: u32 = 2;
/// A size is the payload's length and these flags. The first says that it lies in the bulk ring, and
/// the second that it starts that ring's next lap.
pub(super) const IN_BULK: usize = (MAX_MESSAGE + 1).next_power_of_two();
pub(super) const NEW_LAP: usize = 2 * IN_BULK;
/// Bulk credits are returned in batches, since each return needs a fence that waits for the
/// preceding copy.
pub(super) const BULK_CREDIT_BATCH: u64 = 128 << 10;

/// The peer has written an invalid descriptor or credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Corrupt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Message = 0,
    /// The header is the value of a put with immediate.
    Immediate = 1,
    /// A message whose payload lies in the sender's pool. The record carries only its offset and
    /// length.
    Pooled = 2,
}

impl Kind {
    /// The kind with this code, unless that is a message's.
    #[cold]
    pub(super) fn of_rare(code: u64) -> Result<Self, Corrupt> {
        [Self::Immediate, Self::Pooled].into_iter().find(|&kind| kind as u64 == code).ok_or(Corrupt)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) kind: Kind,
    pub(crate) id: u8,
    pub(crate) header: u64,
    pub(crate) len: usize,
}

impl Record {
    /// The descriptor of this record, if it starts at `line`.
    #[inline(always)]
    pub(crate) fn descriptor(self, line: u64) -> u64 {
        (self.kind as u64) << KIND_SHIFT
            | (self.len as u64) << SIZE_SHIFT
            | u64::from(self.id) << ID_SHIFT
            | u64::from(stamp(line))
    }
}

/// What marks the descriptor of a record that starts at `line`. It is odd, so never zero.
#[inline(always)]
pub(super) fn stamp(line: u64) -> u32 {
    (line as u32).wrapping_mul(STAMP_STEP) + 1
}

/// A position in both rings, in lines and in bulk bytes. Sender and receiver advance by the same
/// rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) line: u64,
    pub(super) bulk: u64,
}

/// The place of one record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    /// The offset of the payload in the segment.
    pub(crate) payload: usize,
    pub(super) len: usize,
    /// The length as the descriptor has it.
    pub(super) size: usize,
    pub(super) next: Position,
}

/// The first two words of a record that the receiver cannot see yet, and their offset.
pub(crate) struct Claimed {
    pub(crate) offset: usize,
    pub(super) descriptor: u64,
    pub(super) header: u64,
}

impl Position {
    #[inline(always)]
    pub(super) fn claim<W: Words>(self, layout: RingLayout, record: Record) -> Claimed {
        let (offset, descriptor) = (self.descriptor::<W>(layout), record.descriptor(self.line));
        Claimed { offset, descriptor, header: record.header }
    }

    #[inline(always)]
    pub(super) fn descriptor<W: Words>(self, layout: RingLayout) -> usize {
        layout.ring + self.line as usize % W::RING_LINES * LINE
    }

    #[inline(always)]
    pub(super) fn slot<W: Words>(self, layout: RingLayout, size: usize) -> Slot {
        if size <= MAX_INLINE {
            let payload = self.descriptor::<W>(layout) + RECORD_HEADER;
            let line = self.line + (RECORD_HEADER + size).div_ceil(LINE) as u64;
            return Slot { payload, len: size, size, next: Self { line, ..self } };
        }
        let (len, lap_end) = (size % IN_BULK, self.bulk | (BULK_BYTES as u64 - 1));
        let start = if size & NEW_LAP == 0 { self.bulk } else { lap_end + 1 };
        let next = Self { line: self.line + 1, bulk: start + len.next_multiple_of(LINE) as u64 };
        Slot { payload: layout.bulk + start as usize % BULK_BYTES, len, size, next }
    }
}

impl Slot {
    #[inline(always)]
    pub(crate) fn is_in_bulk(self) -> bool {
        self.size > MAX_INLINE
    }
}
