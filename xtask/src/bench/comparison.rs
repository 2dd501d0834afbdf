//! From a row's rounds to its results. A ratio above 1 means that rucx is better.
//!
//! A ratio is taken within each round, and a result is the median and quartiles of those. Which
//! rounds count depends only on the cache line that was timed in them, never on their figures.

use serde::{Deserialize, Serialize};

use super::row::{Identity, Role, Row, Target};

/// While the cache line's times in a round are within this factor, the cores have not moved.
const SAME_PLACEMENT: f64 = 1.5;
/// A cache line that crosses faster than this stays within one last-level cache.
const NEAR_NS: f64 = 100.0;
/// A placement with fewer rounds gives no result.
const LEAST_ROUNDS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Cores {
    Near,
    Far,
}

impl Cores {
    pub(super) const BOTH: [Self; 2] = [Self::Near, Self::Far];

    pub(super) fn name(self) -> &'static str {
        if self == Self::Near { "near" } else { "far" }
    }
}

/// One figure from each contender.
pub(super) struct Round {
    /// The cache line's least and greatest time. Separate runs have none.
    pub(super) line_ns: Option<[f64; 2]>,
    pub(super) figures: Vec<f64>,
}

impl Round {
    fn is_at(&self, cores: Option<Cores>) -> bool {
        self.line_ns.map_or(cores.is_none(), |[least, most]| {
            let seen = if least < NEAR_NS { Cores::Near } else { Cores::Far };
            most <= least * SAME_PLACEMENT && cores == Some(seen)
        })
    }
}

/// Whether these rounds are too few for a result at one of the placements.
pub(super) fn lacks_a_placement(rounds: &[Round]) -> bool {
    let count = |cores| rounds.iter().filter(|round| round.is_at(Some(cores))).count();
    Cores::BOTH.into_iter().any(|cores| count(cores) < LEAST_ROUNDS)
}

/// A peer's or a limit's figure, and rucx's ratio to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Baseline {
    pub(super) label: String,
    pub(super) figure: f64,
    /// The lower quartile, the median and the upper quartile.
    pub(super) ratios: [f64; 3],
}

/// One contender of ours, in one row, at one placement.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Comparison {
    pub(super) row: String,
    pub(super) bytes: usize,
    pub(super) unit: String,
    pub(super) cores: Option<Cores>,
    pub(super) line_ns: Option<f64>,
    pub(super) rounds: usize,
    pub(super) label: String,
    pub(super) figure: f64,
    /// The best of the peers.
    pub(super) peer: Option<Baseline>,
    /// The best of the limits.
    pub(super) limit: Option<Baseline>,
    pub(super) target: Option<Target>,
    /// `None` where there is no target, a figure is missing, or other programs disturbed the row.
    pub(super) is_met: Option<bool>,
    pub(super) is_noisy: bool,
}

impl Comparison {
    pub(super) fn ratio(&self) -> Option<f64> {
        Some(self.peer.as_ref()?.ratios[1])
    }

    /// The row's name without its size, and the size.
    pub(super) fn series_and_size(&self) -> (&str, &str) {
        self.row.rsplit_once('/').unwrap_or(("", &self.row))
    }

    pub(super) fn is_control(&self) -> bool {
        self.target == Some(Target::Control)
    }
}

/// The results of `row`. `contenders` are those that have figures in `rounds`, and `has_peers` says
/// whether the row is meant to have a peer among them.
pub(super) fn compare(
    row: &Row,
    contenders: &[Identity],
    has_peers: bool,
    rounds: &[Round],
    is_noisy: bool,
) -> Vec<Comparison> {
    let in_role = |role| (0..contenders.len()).filter(move |&index| contenders[index].1 == role);
    let mut comparisons = Vec::new();
    for cores in [None, Some(Cores::Near), Some(Cores::Far)] {
        let rounds: Vec<_> = rounds.iter().filter(|round| round.is_at(cores)).collect();
        if rounds.len() < cores.map_or(1, |_| LEAST_ROUNDS) {
            continue;
        }
        let median = |index: usize| quartiles(rounds.iter().map(|it| it.figures[index]))[1];
        for ours in in_role(Role::Ours) {
            let baseline = |theirs: usize| {
                let ratio = |it: &&Round| row.unit.advantage(it.figures[ours], it.figures[theirs]);
                let ratios = quartiles(rounds.iter().map(ratio));
                Baseline { label: contenders[theirs].0.into(), figure: median(theirs), ratios }
            };
            let best = |role| {
                in_role(role).map(baseline).min_by(|a, b| a.ratios[1].total_cmp(&b.ratios[1]))
            };
            let (figure, peer, limit) = (median(ours), best(Role::Peer), best(Role::Limit));
            let ratio = if has_peers { &peer } else { &limit }.as_ref().map(|it| it.ratios[1]);
            let is_met = row.target.filter(|_| !is_noisy).and_then(|target| {
                Some(match target {
                    Target::NearAndFar(near, _) if cores == Some(Cores::Near) => ratio? >= near,
                    Target::Times(times) | Target::NearAndFar(_, times) => ratio? >= times,
                    Target::AtMost(bound) => figure <= bound,
                    Target::Control => (ratio? - 1.0).abs() <= 0.05,
                })
            });
            let lines = rounds.iter().filter_map(|round| Some(round.line_ns?[0]));
            comparisons.push(Comparison {
                row: row.name.clone(),
                bytes: row.bytes,
                unit: row.unit.symbol.into(),
                cores,
                line_ns: cores.map(|_| quartiles(lines)[1]),
                rounds: rounds.len(),
                label: contenders[ours].0.into(),
                figure,
                peer,
                limit,
                target: row.target,
                is_met,
                is_noisy,
            });
        }
    }
    comparisons
}

/// The lower quartile, the median and the upper quartile of at least one value.
pub(super) fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [0.25, 0.5, 0.75].map(|share| {
        let place = share * (values.len() - 1) as f64;
        let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
        below + (above - below) * place.fract()
    })
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::row::{LIBUCP, Unit};
    use super::*;

    const CONTENDERS: [Identity; 4] = [
        (LIBUCP, Role::Ours, None),
        ("UCX a", Role::Peer, None),
        ("UCX b", Role::Peer, None),
        ("bare", Role::Limit, None),
    ];

    fn rounds(count: usize, line_ns: [f64; 2], figures: [f64; 4]) -> Vec<Round> {
        (0..count).map(|_| Round { line_ns: Some(line_ns), figures: figures.into() }).collect()
    }

    fn row(bytes: usize, target: Target) -> Row {
        Row { name: format!("shm/a/{bytes}"), unit: Unit::MICROS, bytes, target: Some(target) }
    }

    /// A result with the cores near, in which the best peer takes `ratio` times as long.
    pub(in crate::bench) fn example(bytes: usize, ratio: f64) -> Comparison {
        let rounds = rounds(10, [50.0; 2], [1.0, 99.0, ratio, 0.5]);
        compare(&row(bytes, Target::Times(1.0)), &CONTENDERS, true, &rounds, false).remove(0)
    }

    #[test]
    fn a_round_counts_where_its_line_held_and_a_placement_needs_ten() {
        let mut all = rounds(10, [40.0, 59.0], [1.0, 3.0, 2.0, 0.5]);
        all.extend(rounds(99, [40.0, 61.0], [1.0, 9.0, 9.0, 9.0]));
        all.extend(rounds(9, [200.0, 210.0], [4.0, 4.0, 5.0, 2.0]));
        let seen = |all: &[Round]| {
            let results =
                compare(&row(8, Target::NearAndFar(2.1, 1.0)), &CONTENDERS, true, all, false);
            Vec::from_iter(
                results.iter().map(|it| (it.cores.unwrap(), it.ratio().unwrap(), it.is_met)),
            )
        };
        assert_eq!(seen(&all), [(Cores::Near, 2.0, Some(false))]);
        assert!(lacks_a_placement(&all));
        all.extend(rounds(1, [200.0, 210.0], [4.0, 4.0, 5.0, 2.0]));
        assert_eq!(seen(&all)[1], (Cores::Far, 1.0, Some(true)));
        assert!(!lacks_a_placement(&all));
    }

    #[test]
    fn ratios_are_taken_within_rounds() {
        let figures = [[1.0, 2.0], [10.0, 30.0], [100.0, 400.0], [2.0, 10.0], [1000.0, 1000.0]];
        let rounds = figures.map(|figures| Round { line_ns: None, figures: figures.into() });
        let results = compare(&row(8, Target::Control), &CONTENDERS[..2], true, &rounds, false);
        assert_eq!(results[0].peer.as_ref().unwrap().ratios, [2.0, 3.0, 4.0]);
        assert_eq!(results[0].is_met, Some(false));
    }

    #[test]
    fn a_target_has_no_verdict_without_its_peer_or_on_a_busy_machine() {
        let (row, rounds) =
            (row(8, Target::Times(1.0)), rounds(10, [50.0; 2], [1.0, 2.0, 0.0, 0.0]));
        let verdict = |has_peers, is_noisy| {
            compare(&row, &[CONTENDERS[0], CONTENDERS[3]], has_peers, &rounds, is_noisy)[0].is_met
        };
        assert_eq!(verdict(false, false), Some(true));
        assert_eq!([verdict(true, false), verdict(false, true)], [None; 2]);
    }
}
