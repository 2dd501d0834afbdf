//! Buffers that an interface's connections borrow while they are busy.

/// More than this many spares are freed.
const MAX_SPARES: usize = 16;

/// Empty collections that still have their memory.
pub(super) struct Pool<T>(Vec<T>);

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Default> Pool<T> {
    /// A spare, or else one without memory.
    #[inline]
    pub(super) fn take(&mut self) -> T {
        self.0.pop().unwrap_or_default()
    }

    /// Takes over what `slot` holds.
    #[inline]
    pub(super) fn reclaim(&mut self, slot: &mut T) {
        let spare = std::mem::take(slot);
        if self.0.len() < MAX_SPARES {
            self.0.push(spare);
        }
    }
}
