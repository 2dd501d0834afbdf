//! The atomic operations that a peer can ask for, and their execution by the CPU.
#![allow(unsafe_code)]

use std::arch::asm;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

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

/// A sequentially consistent compare-and-swap, which returns what the word held.
///
/// The peer chooses the width of an atomic, and Rust forbids races between atomics of different
/// sizes. The hardware allows them, so 32-bit atomics are written in assembly.
///
/// # Safety
///
/// The word must be aligned and writable, and covered by no reference other than an atomic.
#[inline]
unsafe fn compare_swap_u32(word: *mut u32, expected: u32, new: u32) -> u32 {
    let found: u32;
    // SAFETY: the instructions touch only the word.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "lock cmpxchg dword ptr [{word}], {new:e}",
            word = in(reg) word,
            new = in(reg) new,
            inout("eax") expected => found,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "2: ldaxr {found:w}, [{word}]",
            "cmp {found:w}, {expected:w}",
            "b.ne 3f",
            "stlxr {failed:w}, {new:w}, [{word}]",
            "cbnz {failed:w}, 2b",
            "3: clrex",
            word = in(reg) word,
            expected = in(reg) expected,
            new = in(reg) new,
            found = out(reg) found,
            failed = out(reg) _,
            options(nostack),
        );
    }
    found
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
    pub const PACKED_LEN: usize = 17;

    /// The operation as it travels to a target.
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
    #[inline]
    pub fn from_bytes(bytes: [u8; Self::PACKED_LEN]) -> Option<Self> {
        let value = u64::from_le_bytes(*bytes[1..].first_chunk()?);
        let expected = u64::from_le_bytes(*bytes.last_chunk()?);
        [Self::Add, Self::And, Self::Or, Self::Xor, Self::Swap]
            .map(|op| op(value))
            .into_iter()
            .chain([Self::CompareSwap { expected, new: value }])
            .find(|op| op.kind().bits() == bytes[0])
    }

    /// # Safety
    ///
    /// As for [`compare_swap_u32`].
    #[inline]
    pub(super) unsafe fn apply_u32(self, word: *mut u32) -> u64 {
        let mut old = 0_u32;
        // SAFETY: passed on to the caller; `old` is a local of the same length.
        unsafe { super::copy::racy(word.cast(), (&raw mut old).cast(), size_of::<u32>()) };
        loop {
            let new = match self {
                Self::Add(value) => old.wrapping_add(value as u32),
                Self::And(value) => old & value as u32,
                Self::Or(value) => old | value as u32,
                Self::Xor(value) => old ^ value as u32,
                Self::Swap(value) => value as u32,
                Self::CompareSwap { expected, new } if old == expected as u32 => new as u32,
                Self::CompareSwap { .. } => old,
            };
            // SAFETY: passed on to the caller.
            match unsafe { compare_swap_u32(word, old, new) } {
                found if found == old => return old.into(),
                found => old = found,
            }
        }
    }

    #[inline]
    pub(super) fn apply_u64(self, word: &AtomicU64) -> u64 {
        match self {
            Self::Add(value) => word.fetch_add(value, SeqCst),
            Self::And(value) => word.fetch_and(value, SeqCst),
            Self::Or(value) => word.fetch_or(value, SeqCst),
            Self::Xor(value) => word.fetch_xor(value, SeqCst),
            Self::Swap(value) => word.swap(value, SeqCst),
            Self::CompareSwap { expected, new } => {
                word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|found| found)
            }
        }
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
            let (mut narrow, wide) = (12_u32, AtomicU64::new(12));
            // SAFETY: the word is a local.
            assert_eq!((unsafe { op.apply_u32(&raw mut narrow) }, op.apply_u64(&wide)), (12, 12));
            assert_eq!((u64::from(narrow), wide.into_inner()), (after, after));
        }
        assert_eq!(AtomicOp::from_bytes([3; AtomicOp::PACKED_LEN]), None);
    }

    #[test]
    fn atomics_of_both_sizes_on_one_word_lose_no_update() {
        const ROUNDS: u64 = 50_000;
        let word = AtomicU64::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..ROUNDS).for_each(|_| _ = AtomicOp::Add(1 << 32 | 1).apply_u64(&word))
            });
            for _ in 0..ROUNDS {
                // SAFETY: the low half of an atomic word is aligned and writable.
                unsafe { AtomicOp::Add(1).apply_u32(word.as_ptr().cast()) };
            }
        });
        assert_eq!(word.into_inner(), (ROUNDS << 32) + 2 * ROUNDS);
    }
}
