//! Which tagged messages a receive takes.

use super::matcher::Pattern;
use crate::ids::EndpointId;

/// Which tagged messages a receive takes. A plain `u64` selects exactly that tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    tag: u64,
    mask: u64,
    pub(crate) source: EndpointId,
}

impl Selector {
    /// Every message.
    pub const ANY: Self = Self::masked(0, 0);

    /// The messages whose tag equals `tag` in the bits that are set in `mask`.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag, mask, source: EndpointId::NONE }
    }

    /// Only those that arrive on `endpoint`. The receive then fails if that peer closes or dies.
    #[inline]
    #[must_use]
    pub const fn tied_to(self, endpoint: EndpointId) -> Self {
        Self { source: endpoint, ..self }
    }

    #[inline]
    pub(crate) fn pattern(self) -> Pattern {
        Pattern { tag: self.tag, mask: self.mask, source: self.source.to_bits() }
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}
