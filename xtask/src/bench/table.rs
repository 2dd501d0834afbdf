//! The table of ratios beside their targets, in Markdown. A ratio above 1 means that rucx is better.

use super::row::{OURS, Row, Target};
use super::samples::{Placement, Results};

const TOLERABLE_DISTURBANCE: f64 = 0.08;
const HEADINGS: [&str; 9] =
    ["Row", "Cores", "rucx", "Best peer", "Ratio", "Baseline", "Ratio", "Target", "Met"];

/// One table for each layer, and then what failed.
pub(super) fn render(rows: &[Row], results: &Results) -> String {
    let (mut text, mut failures) = (String::new(), String::new());
    for layer in rows.chunk_by(|a, b| a.name.split('/').next() == b.name.split('/').next()) {
        let mut lines = vec![HEADINGS.map(String::from)];
        for (row, record) in layer.iter().filter_map(|row| Some((row, results.get(&row.name)?))) {
            let is_noisy = record.disturbance > TOLERABLE_DISTURBANCE;
            let placements = record.placements();
            lines.extend(placements.iter().map(|placement| line(row, placement, is_noisy)));
            if placements.is_empty() && !record.samples.is_empty() {
                failures += &format!("{}: the cores moved too often to compare\n", row.name);
            }
            if is_noisy {
                let percent = record.disturbance * 100.0;
                failures +=
                    &format!("{}: noisy; others had {percent:.0}% of the cores\n", row.name);
            }
            for (label, cause) in &record.failures {
                failures += &format!("{}: {label} failed: {cause}\n", row.name);
            }
        }
        if lines.len() > 1 {
            text += &markdown(&lines);
        }
    }
    text + &failures
}

fn markdown(lines: &[[String; 9]]) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: [usize; 9] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let format = |cells: &[String; 9]| {
        let padded = cells.iter().zip(widths).map(|(cell, width)| format!(" {cell:width$} |"));
        format!("|{}\n", padded.collect::<String>())
    };
    let rule = widths.map(|width| "-".repeat(width));
    [&lines[0], &rule].into_iter().chain(&lines[1..]).map(format).collect::<String>() + "\n"
}

fn line(row: &Row, at: &Placement<'_>, is_noisy: bool) -> [String; 9] {
    let ours = at.median(OURS);
    let rival = |is_peer: bool| {
        let others = row.contenders.iter().filter(|it| it.needs.is_some() == is_peer);
        let Some((label, theirs)) = best(row, at, others.map(|it| it.label.as_str())) else {
            return Default::default();
        };
        let advantage = ours.map(|ours| ratio(row.unit.advantage(ours, theirs)));
        [format!("{} {label}", figure(theirs)), advantage.unwrap_or_default()]
    };
    let ([peer, over_peer], [baseline, over_baseline]) = (rival(true), rival(false));
    let distance = if at.is_near() { "near" } else { "far" };
    let cores = row.depends_on_placement.then(|| format!("{distance} {:.0} ns", at.line_ns));
    let ours = ours.map(|ours| format!("{} {}", figure(ours), row.unit.symbol));
    let (target, met) = match &row.target {
        Some(target) => (describe(target, row, at), is_met(target, row, at).filter(|_| !is_noisy)),
        None => (None, None),
    };
    let met = target.as_ref().map_or("", |_| met.map_or("?", |met| if met { "yes" } else { "NO" }));
    let (cores, ours) = (cores.unwrap_or_default(), ours.unwrap_or("failed".into()));
    let target = target.unwrap_or_default();
    [row.name.clone(), cores, ours, peer, over_peer, baseline, over_baseline, target, met.into()]
}

/// The label and figure of the best of `labels`, other than rucx.
fn best<'a>(
    row: &Row,
    at: &Placement<'_>,
    labels: impl Iterator<Item = &'a str>,
) -> Option<(&'a str, f64)> {
    let figures = labels.filter(|&it| it != OURS).filter_map(|it| Some((it, at.median(it)?)));
    figures.max_by(|a, b| row.unit.advantage(a.1, b.1).total_cmp(&1.0))
}

fn advantage(row: &Row, at: &Placement<'_>, others: &str) -> Option<f64> {
    let labels = row.contenders.iter().map(|it| it.label.as_str());
    let (_, theirs) = best(row, at, labels.filter(|label| label.starts_with(others)))?;
    Some(row.unit.advantage(at.median(OURS)?, theirs))
}

/// `None` where a figure that would decide it is missing.
fn is_met(target: &Target, row: &Row, at: &Placement<'_>) -> Option<bool> {
    let decide = |parts: &[Target], decisive: bool| {
        let verdicts: Vec<_> = parts.iter().map(|part| is_met(part, row, at)).collect();
        let is_decided = verdicts.contains(&Some(decisive));
        (is_decided || !verdicts.contains(&None)).then_some(is_decided == decisive)
    };
    match target {
        Target::Times(times, others) => Some(advantage(row, at, others)? >= *times),
        Target::Costs(times, others) => Some(advantage(row, at, others)? * times >= 1.0),
        Target::Bound(bound) => Some(row.unit.advantage(at.median(OURS)?, *bound) >= 1.0),
        Target::Near(inner) if at.is_near() => is_met(inner, row, at),
        Target::Near(_) => Some(true),
        Target::All(parts) => decide(parts, false),
        Target::Any(parts) => decide(parts, true),
    }
}

/// `None` where it does not apply.
fn describe(target: &Target, row: &Row, at: &Placement<'_>) -> Option<String> {
    let join = |parts: &[Target], word| {
        parts.iter().filter_map(|it| describe(it, row, at)).collect::<Vec<_>>().join(word)
    };
    Some(match target {
        Target::Times(times, others) => format!("{times}× {others}"),
        Target::Costs(times, others) => format!("{}× {others}", ratio(1.0 / times + 0.005)),
        Target::Bound(bound) if row.unit.higher_is_better => format!("≥ {bound}"),
        Target::Bound(bound) => format!("≤ {bound}"),
        Target::Near(inner) => {
            let Target::Times(_, others) = **inner else {
                return describe(inner, row, at).filter(|_| at.is_near());
            };
            // Its rival need not be the best peer, so its ratio stands nowhere else.
            let reached = advantage(row, at, others).map_or("?".into(), ratio);
            format!("{} (is {reached})", describe(inner, row, at).filter(|_| at.is_near())?)
        }
        Target::All(parts) => join(parts, " and "),
        Target::Any(parts) => join(parts, " or "),
    })
}

/// Never rounded up.
fn ratio(value: f64) -> String {
    format!("{:.2}", (value * 100.0).floor() / 100.0)
}

/// Three significant digits, or all those before the point.
pub(super) fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::super::row::Unit;
    use super::super::samples::tests::record;
    use super::*;
    use crate::install::Peer;

    #[test]
    fn targets_are_judged_against_the_best_of_those_named() {
        use Target::*;
        let mut row = Row::new("a/b", Unit::MICROS);
        for (label, needs) in
            [(OURS, None), ("UCX a", Some(Peer::Ompi)), ("UCX b", Some(Peer::Ompi)), ("bare", None)]
        {
            row = row.contender(label, needs, |_| unreachable!());
        }
        let figures = [(OURS, 1.0), ("UCX a", 3.0), ("UCX b", 1.199), ("bare", 0.9)];
        let record = record(&figures.map(|(label, value)| (label, value, [300.0; 2])));
        let at = &record.placements()[0];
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
            assert_eq!(is_met(&target, &row, at), expected, "{target:?}");
        }
        let cells = line(&row.target(Costs(1.15, "bare")), at, false).join("|");
        assert_eq!(cells, "a/b|far 300 ns|1.00 µs|1.20 UCX b|1.19|0.900 bare|0.90|0.87× bare|yes");
    }
}
