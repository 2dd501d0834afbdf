//! The layout of a connection's segment. Pages that are never touched take no memory.

pub(super) const LINE: usize = 64;
pub(super) const RING_LINES: usize = 256;
/// A record's two words: its descriptor, and the message's header.
pub(super) const RECORD_HEADER: usize = 16;
/// The longest payload of a record that is one line.
pub(super) const MAX_ONE_LINE: usize = LINE - RECORD_HEADER;
/// The longest payload inside a record. Longer ones lie in the bulk ring.
pub(super) const MAX_INLINE: usize = 2048 - RECORD_HEADER;
/// 64 KiB, and room for the prefix of the layer above.
pub(super) const MAX_MESSAGE: usize = 65 << 10;
pub(super) const BULK_BYTES: usize = 1 << 20;
/// The size of an interface's pool, which is a segment of its own.
pub(super) const POOL_BYTES: usize = 2 << 20;

/// Words with different writers lie this far apart, since CPUs fetch lines in pairs.
const WRITER_SPACING: usize = 128;
const CONTROL_BYTES: usize = 4 * WRITER_SPACING;
/// A record that starts near the ring's end runs on into the spill area, so that none wraps.
const RING_AND_SPILL: usize = RING_LINES * LINE + RECORD_HEADER + MAX_INLINE;
/// Aligned for any page size, so that a bulk ring's pages can be freed.
const BULK_START: usize = 64 << 10;

/// A connection's segment. Its control words and both rings lie in the masked part.
pub(super) type Rings = crate::memory::MaskedSegment<BULK_START>;

pub(super) const SEGMENT_BYTES: usize = BULK_START + 2 * BULK_BYTES;

const _: () = assert!(2 * (CONTROL_BYTES + RING_AND_SPILL) <= BULK_START);

/// The offsets of one direction's control words, ring and bulk ring.
#[derive(Clone, Copy, Debug)]
pub(super) struct RingLayout {
    pub(super) control: usize,
    pub(super) ring: usize,
    pub(super) bulk: usize,
}

impl RingLayout {
    pub(super) const fn new(from_dialler: bool) -> Self {
        let index = from_dialler as usize;
        Self {
            control: index * CONTROL_BYTES,
            ring: 2 * CONTROL_BYTES + index * RING_AND_SPILL,
            bulk: BULK_START + index * BULK_BYTES,
        }
    }

    /// Written by the receiver: zero while it polls the ring, and otherwise its hint bit plus one.
    pub(super) const fn hint_request(self) -> usize {
        self.control
    }

    /// Written by the receiver: how many lines it has consumed.
    pub(super) const fn lines_freed(self) -> usize {
        self.control + WRITER_SPACING
    }

    /// Written by the receiver: how many bulk bytes it has consumed.
    pub(super) const fn bulk_freed(self) -> usize {
        self.control + WRITER_SPACING + 8
    }

    /// Written by the sender: nonzero while it sends with no fence.
    pub(super) const fn unfenced(self) -> usize {
        self.control + 2 * WRITER_SPACING
    }

    /// Written by the sender: nonzero while it waits for space.
    pub(super) const fn wants_space(self) -> usize {
        self.control + 2 * WRITER_SPACING + 8
    }
}
