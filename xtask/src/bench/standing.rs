//! How rucx stands in one row at one placement. A ratio above 1 means that rucx is better.

use super::row::{Heat, OURS, Role, Row, Target};
use super::samples::{Placement, Record, Results};

/// A peer that is this close to the limit leaves no room to be twice as fast.
const NEAR_THE_LIMIT: f64 = 1.2;

pub(super) struct Standing<'a> {
    pub(super) heat: &'a Heat,
    pub(super) row: &'a Row,
    pub(super) at: Placement<'a>,
    pub(super) is_noisy: bool,
}

/// Each row that has been measured, at each placement at which it can be compared.
pub(super) fn all<'a>(heats: &'a [Heat], results: &'a Results) -> Vec<Standing<'a>> {
    let rows = heats.iter().flat_map(|heat| heat.rows.iter().map(move |row| (heat, row)));
    let measured = rows.filter_map(|(heat, row)| Some(of(heat, row, results.get(&row.name)?)));
    measured.flatten().collect()
}

pub(super) fn of<'a>(heat: &'a Heat, row: &'a Row, record: &'a Record) -> Vec<Standing<'a>> {
    let is_noisy = record.is_noisy();
    record.placements().into_iter().map(|at| Standing { heat, row, at, is_noisy }).collect()
}

impl Standing<'_> {
    /// `near` or `far`, or nothing where that does not matter.
    pub(super) fn cores(&self) -> &'static str {
        match (self.heat.depends_on_placement, self.at.is_near()) {
            (false, _) => "",
            (true, true) => "near",
            (true, false) => "far",
        }
    }

    /// The label and figure of the best contender in a role.
    pub(super) fn best(&self, role: Role) -> Option<(&'static str, f64)> {
        self.best_of(|_, theirs| theirs == role)
    }

    fn best_of(&self, is_in: impl Fn(&str, Role) -> bool) -> Option<(&'static str, f64)> {
        let contenders = self.heat.contenders.iter().filter(|it| is_in(it.label, it.role));
        let figures = contenders.filter_map(|it| Some((it.label, self.at.median(it.label)?)));
        figures.max_by(|a, b| self.row.unit.advantage(a.1, b.1).total_cmp(&1.0))
    }

    /// How many times better the contender `ours` is than the best in `role`.
    pub(super) fn over(&self, ours: &str, role: Role) -> Option<f64> {
        Some(self.row.unit.advantage(self.at.median(ours)?, self.best(role)?.1))
    }

    pub(super) fn peer_is_near_the_limit(&self) -> bool {
        let figures = self.best(Role::Limit).zip(self.best(Role::Peer));
        figures
            .is_some_and(|(limit, peer)| self.row.unit.advantage(limit.1, peer.1) <= NEAR_THE_LIMIT)
    }

    fn over_named(&self, others: &str) -> Option<f64> {
        let theirs = self.best_of(|label, role| role != Role::Ours && label.contains(others))?;
        Some(self.row.unit.advantage(self.at.median(OURS)?, theirs.1))
    }

    /// `None` where a figure that would decide it is missing.
    pub(super) fn meets(&self, target: &Target) -> Option<bool> {
        let decide = |parts: &[Target], decisive: bool| {
            let verdicts: Vec<_> = parts.iter().map(|part| self.meets(part)).collect();
            let is_decided = verdicts.contains(&Some(decisive));
            (is_decided || !verdicts.contains(&None)).then_some(is_decided == decisive)
        };
        match target {
            Target::Times(times, others) => Some(self.over_named(others)? >= *times),
            Target::Costs(times, others) => Some(self.over_named(others)? * times >= 1.0),
            Target::Bound(bound) => {
                Some(self.row.unit.advantage(self.at.median(OURS)?, *bound) >= 1.0)
            }
            Target::Near(inner) if self.at.is_near() => self.meets(inner),
            Target::Near(_) => Some(true),
            Target::All(parts) => decide(parts, false),
            Target::Any(parts) => decide(parts, true),
        }
    }

    /// `None` where it does not apply.
    pub(super) fn describe(&self, target: &Target) -> Option<String> {
        let join = |parts: &[Target], word| {
            parts.iter().filter_map(|it| self.describe(it)).collect::<Vec<_>>().join(word)
        };
        Some(match target {
            Target::Times(times, others) => format!("{times}× {others}"),
            Target::Costs(times, others) => format!("{}× {others}", ratio(1.0 / times + 0.005)),
            Target::Bound(bound) if self.row.unit.higher_is_better => format!("≥ {bound}"),
            Target::Bound(bound) => format!("≤ {bound}"),
            Target::Near(_) if !self.at.is_near() => return None,
            Target::Near(inner) => match **inner {
                // Its rival need not be the best peer, so its ratio stands nowhere else.
                Target::Times(times, others) => {
                    let reached = self.over_named(others).map_or("?".into(), ratio);
                    format!("{times}× {others} (is {reached})")
                }
                _ => self.describe(inner)?,
            },
            Target::All(parts) => join(parts, " and "),
            Target::Any(parts) => join(parts, " or "),
        })
    }
}

/// Never rounded up.
pub(super) fn ratio(value: f64) -> String {
    let decimals = if value < 10.0 { 2 } else { 1 };
    let scale = 10_f64.powi(decimals as i32);
    format!("{:.decimals$}", (value * scale).floor() / scale)
}

/// Three significant digits, or all those before the point.
pub(super) fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::row::Unit;
    use super::super::samples::tests::record;
    use super::*;

    /// A row in microseconds, with the figures of rucx, two peers and a limit, far apart.
    pub(in crate::bench) fn example(name: &str, figures: [f64; 4]) -> (Heat, Record) {
        let who = [
            (OURS, Role::Ours),
            ("UCX a", Role::Peer),
            ("UCX b", Role::Peer),
            ("bare", Role::Limit),
        ];
        let heat = who.into_iter().fold(Heat::of(name, Unit::MICROS), |heat, (label, role)| {
            heat.contender((label, role, None), |_, _| unreachable!())
        });
        (heat, record(&[0, 1, 2, 3].map(|it| (who[it].0, figures[it], [300.0; 2]))))
    }

    #[test]
    fn targets_are_judged_against_the_best_of_those_named() {
        use Target::*;
        let (heat, record) = example("a/b", [1.0, 3.0, 1.199, 0.9]);
        let cases = [
            (Times(1.2, "UCX"), Some(false)),
            (Times(1.2, "UCX a"), Some(true)),
            (Costs(1.1, "bare"), Some(false)),
            (Any(vec![Times(1.2, "UCX"), Costs(1.15, "bare")]), Some(true)),
            (All(vec![Bound(1.0), Near(Times(9.0, "UCX").into())]), Some(true)),
            (All(vec![Bound(1.0), Times(1.0, "absent")]), None),
            (All(vec![Bound(0.9), Times(1.0, "absent")]), Some(false)),
        ];
        for (target, expected) in cases {
            assert_eq!(of(&heat, &heat.rows[0], &record)[0].meets(&target), expected, "{target:?}");
        }
    }
}
