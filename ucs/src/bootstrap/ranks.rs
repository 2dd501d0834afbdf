//! Lists of ranks in error messages.

use std::fmt;

/// Ascending ranks, which print as `rank 3` or `ranks 1, 4-7`.
#[derive(Clone, Debug)]
pub struct Ranks(Vec<usize>);

impl Ranks {
    /// These ranks, to print.
    pub fn new(ranks: impl IntoIterator<Item = usize>) -> Self {
        Self(ranks.into_iter().collect())
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let noun = if self.0.len() == 1 { "rank" } else { "ranks" };
        write!(f, "{noun} {}", runs.collect::<Vec<_>>().join(", "))
    }
}
