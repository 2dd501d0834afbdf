//! The ways that an access can take, and how far it has got.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Begin,
    Data(Way),
    Atomic,
    End,
}

/// How far an access has got.
#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) phase: Phase,
    /// The paths that it has used.
    pub(super) paths: Paths,
    /// The bytes that have been put, or asked for.
    pub(super) issued: usize,
    /// What it counts for against the limit on extents that gets have asked for.
    pub(super) weight: usize,
    /// A put is acknowledged, or an atomic fetches.
    pub(super) wants_answer: bool,
    /// The transport has failed to reach the key.
    pub(super) must_emulate: bool,
    /// The adapter cannot use the buffer where it lies.
    pub(super) must_copy: bool,
}

impl Plan {
    pub(super) fn has_begun(&self) -> bool {
        self.issued > 0 || matches!(self.phase, Phase::Atomic | Phase::End)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Mapped,
    Native,
    Emulated,
}

/// A set of the ways in which accesses reach the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Paths(pub(super) u8);

impl Paths {
    /// The transport's own operations, which its fence orders.
    pub(super) const NATIVE: Self = Self(1);
    /// Messages on the main connection that the target acts on as they arrive.
    pub(super) const ORDERED: Self = Self(2);
    /// Striped puts, and gets that the target answers at its leisure.
    pub(super) const UNORDERED: Self = Self(4);
    pub(super) const ALL: Self = Self(7);

    #[inline(always)]
    pub(super) fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline(always)]
    pub(super) fn add(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
