//! The results against the goal: never slower than the best peer, twice as fast in the geometric
//! mean, and within 20% of the limit.

use super::row::{LIBUCP, OURS, Role};
use super::standing::{Standing, ratio};
use super::table::Style;

/// Each part's name, and what its rows' names contain. A row is in the first part that it fits.
const PARTS: [(&str, &str); 5] = [
    ("Collectives", "ucc/"),
    ("Transfer engine", "xfer/"),
    ("Indexer", "indexer/"),
    ("Messages over tcp", "/tcp/"),
    ("Messages over shm", ""),
];

/// Comparisons with the best peer. A row has one for each placement and API.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) comparisons: usize,
    pub(super) slower: usize,
    slower_by_5_percent: usize,
    /// The ratios of those whose peer is not within 20% of the limit.
    in_the_mean: Vec<f64>,
    pub(super) worst: Option<(f64, String)>,
}

impl Tally {
    pub(super) fn of<'a>(standings: impl IntoIterator<Item = &'a Standing<'a>>) -> Self {
        let mut tally = Self::default();
        for standing in standings {
            for (ours, through) in [(OURS, ""), (LIBUCP, " through libucp")] {
                let Some(times) = standing.over(ours, Role::Peer) else { continue };
                tally.comparisons += 1;
                tally.slower += usize::from(times < 1.0);
                tally.slower_by_5_percent += usize::from(times < 0.95);
                tally.in_the_mean.extend((!standing.peer_is_near_the_limit()).then_some(times));
                if tally.worst.as_ref().is_none_or(|worst| times < worst.0) {
                    let place = format!("{}{through}, {}", standing.row.name, standing.cores());
                    tally.worst = Some((times, place.trim_end_matches(", ").into()));
                }
            }
        }
        tally
    }

    pub(super) fn geometric_mean(&self) -> Option<f64> {
        let logarithms: f64 = self.in_the_mean.iter().map(|times| times.ln()).sum();
        (!self.in_the_mean.is_empty()).then(|| (logarithms / self.in_the_mean.len() as f64).exp())
    }

    fn line(&self, name: &str) -> Option<Vec<String>> {
        let (worst, place) = self.worst.as_ref()?;
        Some(vec![
            name.into(),
            self.comparisons.to_string(),
            self.geometric_mean().map(ratio).unwrap_or_default(),
            self.in_the_mean.len().to_string(),
            self.slower.to_string(),
            self.slower_by_5_percent.to_string(),
            format!("{} ({place})", ratio(*worst)),
        ])
    }
}

pub(super) fn render(standings: &[Standing<'_>], style: Style) -> String {
    let headings =
        ["", "Comparisons", "Geometric mean", "Rows in it", "Slower", "By over 5%", "Worst ratio"];
    let mut lines = vec![headings.map(String::from).to_vec()];
    lines.extend(Tally::of(standings).line("**All**"));
    for (index, (name, _)) in PARTS.iter().enumerate().rev() {
        let is_in = |it: &&Standing<'_>| {
            PARTS.iter().position(|(_, mark)| it.row.name.contains(mark)) == Some(index)
        };
        lines.extend(Tally::of(standings.iter().filter(is_in)).line(name));
    }
    let judged = standings.iter().filter_map(|it| {
        let target = it.row.target.as_ref().filter(|target| it.describe(target).is_some())?;
        Some(it.meets(target) == Some(true) && !it.is_noisy)
    });
    let verdicts: Vec<_> = judged.collect();
    let met = verdicts.iter().filter(|&&is_met| is_met).count();
    let targets = format!("{met} of the table's {} targets are met.\n\n", verdicts.len());
    style.table(&lines) + if verdicts.is_empty() { "" } else { &targets }
}

#[cfg(test)]
mod tests {
    use super::super::standing::{self, tests::example};
    use super::*;

    #[test]
    fn a_peer_near_the_limit_is_out_of_the_mean_but_its_win_is_counted() {
        let rows = [
            example("a", [1.0, 9.0, 8.0, 0.5]),
            example("b", [1.0, 2.0, 3.0, 0.5]),
            example("c", [1.0, 0.59, 3.0, 0.5]),
            example("d", [1.0, 0.97, 3.0, 0.9]),
        ];
        let standings = rows.iter().flat_map(|(heat, it)| standing::of(heat, &heat.rows[0], it));
        let tally = Tally::of(&Vec::from_iter(standings));
        assert!((tally.geometric_mean().unwrap() - 4.0).abs() < 1e-9);
        assert_eq!([tally.comparisons, tally.slower, tally.slower_by_5_percent], [4, 2, 1]);
        assert_eq!(tally.worst, Some((0.59, "c, far".into())));
    }
}
