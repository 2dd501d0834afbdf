//! The atomic operations that a peer can ask for, and their execution by the CPU.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// An atomic update of one word. A 32-bit operation uses the low half of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Adds, wrapping.
    Add(u64),
    /// Bitwise and.
    And(u64),
    /// Bitwise or.
    Or(u64),
    /// Bitwise exclusive or.
    Xor(u64),
    /// Replaces the word.
    Swap(u64),
    /// Replaces the word if it holds `expected`.
    CompareSwap {
        /// What the word must hold.
        expected: u64,
        /// What it holds afterwards.
        new: u64,
    },
}

/// The size of an atomic word, which is also its alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// Four bytes.
    U32 = 4,
    /// Eight bytes.
    U64 = 8,
}

bitflags::bitflags! {
    /// A set of atomic operations, each with and without fetching.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct AtomicOps: u8 {
        /// [`AtomicOp::Add`].
        const ADD = 1;
        /// [`AtomicOp::And`].
        const AND = 1 << 1;
        /// [`AtomicOp::Or`].
        const OR = 1 << 2;
        /// [`AtomicOp::Xor`].
        const XOR = 1 << 3;
        /// [`AtomicOp::Swap`].
        const SWAP = 1 << 4;
        /// [`AtomicOp::CompareSwap`].
        const COMPARE_SWAP = 1 << 5;
    }
}

impl Width {
    /// The size in bytes.
    #[inline]
    pub const fn bytes(self) -> usize {
        self as usize
    }
}

macro_rules! apply {
    ($op:expr, $word:expr, $int:ty) => {
        match $op {
            AtomicOp::Add(value) => $word.fetch_add(value as $int, SeqCst),
            AtomicOp::And(value) => $word.fetch_and(value as $int, SeqCst),
            AtomicOp::Or(value) => $word.fetch_or(value as $int, SeqCst),
            AtomicOp::Xor(value) => $word.fetch_xor(value as $int, SeqCst),
            AtomicOp::Swap(value) => $word.swap(value as $int, SeqCst),
            AtomicOp::CompareSwap { expected, new } => $word
                .compare_exchange(expected as $int, new as $int, SeqCst, SeqCst)
                .unwrap_or_else(|found| found),
        }
    };
}

impl AtomicOp {
    /// This operation as a member of a set.
    pub const fn kind(self) -> AtomicOps {
        match self {
            Self::Add(_) => AtomicOps::ADD,
            Self::And(_) => AtomicOps::AND,
            Self::Or(_) => AtomicOps::OR,
            Self::Xor(_) => AtomicOps::XOR,
            Self::Swap(_) => AtomicOps::SWAP,
            Self::CompareSwap { .. } => AtomicOps::COMPARE_SWAP,
        }
    }

    /// The length of [`to_bytes`](Self::to_bytes).
    #[doc(hidden)]
    pub const PACKED_LEN: usize = 17;

    /// The operation as it travels to a target.
    #[doc(hidden)]
    pub fn to_bytes(self) -> [u8; Self::PACKED_LEN] {
        let (value, expected) = match self {
            Self::Add(value)
            | Self::And(value)
            | Self::Or(value)
            | Self::Xor(value)
            | Self::Swap(value) => (value, 0),
            Self::CompareSwap { expected, new } => (new, expected),
        };
        let mut bytes = [self.kind().bits(); Self::PACKED_LEN];
        bytes[1..9].copy_from_slice(&value.to_le_bytes());
        bytes[9..].copy_from_slice(&expected.to_le_bytes());
        bytes
    }

    /// The operation that these bytes name, if any.
    #[doc(hidden)]
    pub fn from_bytes(bytes: [u8; Self::PACKED_LEN]) -> Option<Self> {
        let value = u64::from_le_bytes(*bytes[1..].first_chunk()?);
        let expected = u64::from_le_bytes(*bytes.last_chunk()?);
        [Self::Add, Self::And, Self::Or, Self::Xor, Self::Swap]
            .map(|op| op(value))
            .into_iter()
            .chain([Self::CompareSwap { expected, new: value }])
            .find(|op| op.kind().bits() == bytes[0])
    }

    #[inline]
    pub(super) fn apply_u32(self, word: &AtomicU32) -> u64 {
        apply!(self, word, u32).into()
    }

    #[inline]
    pub(super) fn apply_u64(self, word: &AtomicU64) -> u64 {
        apply!(self, word, u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operations_survive_the_wire_and_return_the_old_value() {
        let cases = [
            (AtomicOp::Add(u64::MAX), 11),
            (AtomicOp::And(6), 4),
            (AtomicOp::Or(3), 15),
            (AtomicOp::Xor(5), 9),
            (AtomicOp::Swap(7), 7),
            (AtomicOp::CompareSwap { expected: 12, new: 1 }, 1),
            (AtomicOp::CompareSwap { expected: 13, new: 1 }, 12),
        ];
        for (op, after) in cases {
            assert_eq!(AtomicOp::from_bytes(op.to_bytes()), Some(op));
            let (narrow, wide) = (AtomicU32::new(12), AtomicU64::new(12));
            assert_eq!((op.apply_u32(&narrow), op.apply_u64(&wide)), (12, 12));
            assert_eq!((u64::from(narrow.into_inner()), wide.into_inner()), (after, after));
        }
        assert_eq!(AtomicOp::from_bytes([3; AtomicOp::PACKED_LEN]), None);
    }
}
