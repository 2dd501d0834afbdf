//! The lines of a ring that last held payload and not a descriptor. The sender must zero such a line
//! before the receiver polls it.

use super::layout::{LINE, MAX_INLINE, RECORD_HEADER, RING_LINES};
use super::words::Words;

const GROUP: usize = u32::BITS as usize;
// So a record touches at most two groups.
const _: () = assert!(RECORD_HEADER + MAX_INLINE <= GROUP * LINE);

/// A bit for each line. Lines are numbered from the first lap on.
#[derive(Default)]
pub(super) struct DirtyLines([u32; RING_LINES / GROUP]);

/// The lines of one group. Only loom's ring has fewer than `GROUP`.
#[inline(always)]
fn group_len<W: Words>() -> usize {
    GROUP.min(W::RING_LINES)
}

/// A line's group, and its bit there.
#[inline(always)]
fn place<W: Words>(line: u64) -> (usize, usize) {
    (line as usize % W::RING_LINES / group_len::<W>(), line as usize % group_len::<W>())
}

impl DirtyLines {
    /// Marks the `count` lines of one record's payload.
    #[inline(always)]
    pub(super) fn mark<W: Words>(&mut self, first: u64, count: u64) {
        let ((group, bit), len) = (place::<W>(first), group_len::<W>());
        let bits = ((1_u64 << count) - 1) << bit;
        self.0[group] |= (bits % (1 << len)) as u32;
        self.0[place::<W>(first + len as u64).0] |= (bits >> len) as u32;
    }

    /// Says whether a line is dirty, and counts it as clean from now on.
    #[inline(always)]
    pub(super) fn take<W: Words>(&mut self, line: u64) -> bool {
        let (group, bit) = place::<W>(line);
        let is_dirty = self.0[group] >> bit & 1 == 1;
        self.0[group] &= !(1 << bit);
        is_dirty
    }

    /// How many lines from `first` on are clean at least.
    #[inline(always)]
    pub(super) fn clean_from<W: Words>(&self, first: u64) -> u64 {
        if self.0.iter().fold(0, |all, group| all | group) == 0 {
            return u64::MAX;
        }
        let (group, bit) = place::<W>(first);
        u64::from((self.0[group] >> bit).trailing_zeros()).min((group_len::<W>() - bit) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::super::layout::Rings;
    use super::*;

    #[test]
    fn it_behaves_like_an_array_of_flags() {
        rucx_testkit::for_seeds(20, |rng| {
            let (mut dirty, mut flags, mut line) = (DirtyLines::default(), [false; RING_LINES], 0);
            for step in 0..2000 {
                // Long runs of one-line records leave the whole ring clean.
                let count =
                    if step % 700 < 300 && rng.bool() { rng.u64(1..GROUP as u64) } else { 0 };
                dirty.mark::<Rings>(line + 1, count);
                (line + 1..=line + count).for_each(|it| flags[it as usize % RING_LINES] = true);
                line += count + 1;
                let expected = std::mem::take(&mut flags[line as usize % RING_LINES]);
                assert_eq!(dirty.take::<Rings>(line), expected);
                let ahead = (1..=RING_LINES).map(|it| flags[(line as usize + it) % RING_LINES]);
                let clean = ahead.take_while(|is_dirty| !is_dirty).count() as u64;
                let found = dirty.clean_from::<Rings>(line + 1).min(RING_LINES as u64);
                assert!(found <= clean && (found > 0) == (clean > 0), "{found} of {clean}");
            }
        });
    }
}
