//! What a receive asks of a message.

/// The `source` of a [`Pattern`] that takes messages from anyone. No id is zero.
pub(crate) const ANY_SOURCE: u64 = 0;

/// What a receive asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) source: u64,
}

impl Pattern {
    #[inline]
    pub(crate) fn accepts(&self, tag: u64, source: u64) -> bool {
        (self.tag ^ tag) & self.mask == 0 && (self.source == ANY_SOURCE || self.source == source)
    }

    #[inline]
    pub(super) fn shape(&self) -> Shape {
        Shape { mask: self.mask, is_tied: self.source != ANY_SOURCE }
    }
}

/// The parts of a message that a pattern looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    mask: u64,
    is_tied: bool,
}

impl Shape {
    pub(super) const WHOLE_TAG: Self = Self { mask: u64::MAX, is_tied: false };

    /// The pattern of this shape that accepts a message.
    #[inline]
    pub(super) fn around(self, tag: u64, source: u64) -> Pattern {
        Pattern { tag, mask: self.mask, source: if self.is_tied { source } else { ANY_SOURCE } }
    }
}
