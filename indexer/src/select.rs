//! Keeps the best `topk` of a stream of scores, in bounded memory.
//!
//! A candidate is one integer that orders as the contract does: by bf16 score, NaN lowest, and then
//! by earlier position. No two are equal, so the best `topk` do not depend on the order of arrival.

use half::bf16;

use crate::kernel::MAX_TILE_KEYS;

const SIGN: u16 = 0x8000;
const NAN: u16 = 0x7FC0;
/// Up to this many scores of a tile are picked out one by one. For more, ranking the whole tile is
/// faster.
const FEW: u32 = 12;

/// A scored key. Less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Candidate(u64);

impl Candidate {
    /// Worse than every real candidate.
    const WORST: Self = Self(u64::MAX);

    #[inline]
    fn new(rank: u16, position: usize) -> Self {
        Self(u64::from(rank) << 32 | position as u64)
    }

    #[inline]
    pub(crate) fn position(self) -> i32 {
        self.0 as i32
    }

    #[inline]
    pub(crate) fn score(self) -> bf16 {
        let rank = (self.0 >> 32) as u16;
        bf16::from_bits(if rank == u16::MAX { NAN } else { reverse_if_positive(rank) })
    }
}

/// Maps bf16 bits to integers that rise as the number falls, and back.
#[inline]
fn reverse_if_positive(bits: u16) -> u16 {
    if bits & SIGN == 0 { bits ^ !SIGN } else { bits }
}

/// Rounds an f32 to bf16, ties to even, and ranks it. The zeros share a rank, and so do all NaNs.
#[inline]
fn rank(bits: u32) -> u16 {
    let rounded = (bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) >> 16) as u16;
    let rounded = if rounded == SIGN { 0 } else { rounded };
    if f32::from_bits(bits).is_nan() { u16::MAX } else { reverse_if_positive(rounded) }
}

/// The best candidates of one query so far.
///
/// It appends whatever beats the last known `topk`-th best, and prunes when full. That is constant
/// work for each score, even if every score is the best yet.
pub(crate) struct Selector {
    candidates: Box<[Candidate]>,
    len: usize,
    topk: usize,
    /// At least `topk` candidates are as good as this, unless it is the worst.
    threshold: Candidate,
}

impl Selector {
    /// The number of candidates at which a selector prunes.
    fn limit(topk: usize) -> usize {
        topk + topk.max(256)
    }

    fn capacity(topk: usize) -> usize {
        Self::limit(topk) + MAX_TILE_KEYS
    }

    pub(crate) fn bytes(topk: usize) -> usize {
        size_of::<Self>() + Self::capacity(topk) * size_of::<Candidate>()
    }

    /// A selector for up to `topk` keys.
    pub(crate) fn new(topk: usize) -> Self {
        let candidates = vec![Candidate::WORST; Self::capacity(topk)].into();
        Self { candidates, len: 0, topk, threshold: Candidate::WORST }
    }

    pub(crate) fn reset(&mut self, topk: usize) {
        (self.len, self.topk, self.threshold) = (0, topk, Candidate::WORST);
    }

    /// Offers up to a tile of scores, as f32 bits, of the keys from position `first` on.
    #[inline]
    pub(crate) fn offer(&mut self, scores: &[u32], first: usize) {
        let mut hopefuls = self.hopefuls(scores);
        if hopefuls.count_ones() <= FEW {
            return self.append(std::iter::from_fn(|| {
                let key = hopefuls.trailing_zeros() as usize;
                hopefuls &= hopefuls.checked_sub(1)?;
                Some(Candidate::new(rank(scores[key]), first + key))
            }));
        }
        // As a separate loop, this is vectorised.
        let mut ranks = [0; MAX_TILE_KEYS];
        for (slot, score) in ranks.iter_mut().zip(scores) {
            *slot = rank(*score);
        }
        let ranks = ranks[..scores.len()].iter().enumerate();
        self.append(ranks.map(|(key, rank)| Candidate::new(*rank, first + key)));
    }

    /// A mask with a bit set for each score that may reach the threshold. It may have false
    /// positives.
    #[inline]
    fn hopefuls(&self, scores: &[u32]) -> u64 {
        let threshold = self.threshold.score().to_f32();
        // A score that is a whole bf16 step below the threshold cannot round up to it.
        let floor = threshold - threshold.abs() / 128.0 - f32::MIN_POSITIVE;
        let mut is_below = [1_u8; MAX_TILE_KEYS];
        for (slot, score) in is_below.iter_mut().zip(scores) {
            *slot = u8::from(f32::from_bits(*score) < floor);
        }
        is_below.as_chunks().0.iter().rev().fold(0, |bits, bytes| {
            // The product has the lowest bit of each byte in its top byte.
            let below = u64::from_le_bytes(*bytes).wrapping_mul(0x0102_0408_1020_4080);
            bits << 8 | !below >> 56
        })
    }

    /// Offers what `other` kept of other keys of the same query.
    pub(crate) fn absorb(&mut self, other: &Self) {
        self.threshold = self.threshold.min(other.threshold);
        for candidates in other.candidates[..other.len].chunks(MAX_TILE_KEYS) {
            self.append(candidates.iter().copied());
        }
    }

    /// The best `topk`, or all if there were fewer, best first.
    pub(crate) fn finish(&mut self) -> &[Candidate] {
        self.prune();
        let best = &mut self.candidates[..self.len];
        best.sort_unstable();
        best
    }

    /// Takes up to a tile of candidates, with no branch on their scores.
    #[inline]
    fn append(&mut self, candidates: impl Iterator<Item = Candidate>) {
        let (mut len, threshold) = (self.len, self.threshold);
        for candidate in candidates {
            self.candidates[len] = candidate;
            len += usize::from(candidate <= threshold);
        }
        self.len = len;
        if len >= Self::limit(self.topk) {
            self.prune();
        }
    }

    fn prune(&mut self) {
        if self.len > self.topk {
            let (_, last, _) = self.candidates[..self.len].select_nth_unstable(self.topk - 1);
            (self.len, self.threshold) = (self.topk, self.threshold.min(*last));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_key_that_only_rounds_up_to_the_bar_takes_its_place() {
        for threshold in (0..=u16::MAX).map(|bits| u32::from(bits) << 16) {
            let offsets = [-0x8001, -0x8000, -0x7FFF, 0, 0x7FFF, 0x8000, 0x8001];
            for score in offsets.map(|offset| threshold.wrapping_add_signed(offset)) {
                let mut selector = Selector::new(1);
                selector.offer(&[threshold; 2], 5);
                selector.prune();
                selector.offer(&[score], 0);
                let expected = if rank(score) <= rank(threshold) { 0 } else { 5 };
                assert_eq!(selector.finish()[0].position(), expected, "{score:#x}, {threshold:#x}");
            }
        }
    }
}
