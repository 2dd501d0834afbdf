//! Results in brief: the typical ratio, the targets that are met, the losses and the gaps.

use std::collections::BTreeMap;

use super::comparison::{Baseline, Comparison, Cores, quartiles};
use super::measure::Results;
use super::table::{self, Style, figure, ratio};

/// The message rows, by transport, API and placement.
pub(super) fn messages(results: &[Comparison], style: Style) -> String {
    let mut sets = BTreeMap::<_, Vec<f64>>::new();
    for it in results.iter().filter(|it| !it.is_control()) {
        if let Some((cores, ratio)) = it.cores.zip(it.ratio()) {
            let transport = it.row.split('/').next().unwrap_or_default();
            sets.entry((transport, it.label.as_str(), cores)).or_default().push(ratio);
        }
    }
    let headings = ["Over", "Through", "Cores", "Rows", "Median ratio", "Worst", "Slower"];
    let line = |((transport, label, cores), ratios): ((&str, &str, Cores), Vec<f64>)| {
        vec![
            transport.into(),
            label.into(),
            cores.name().into(),
            ratios.len().to_string(),
            ratio(quartiles(ratios.iter().copied())[1]),
            ratio(ratios.iter().copied().fold(f64::INFINITY, f64::min)),
            ratios.iter().filter(|&&ratio| ratio < 1.0).count().to_string(),
        ]
    };
    style.table(&headings, sets.into_iter().map(line))
}

/// The rows of separate runs that have a peer, in sets that share the first two parts of their names.
pub(super) fn others(results: &[Comparison], style: Style) -> String {
    let mut sets = BTreeMap::<_, Vec<&Comparison>>::new();
    for it in results.iter().filter(|it| it.cores.is_none()) {
        let mut parts = it.row.splitn(3, '/');
        if let (Some(layer), Some(case), Some(_)) = (parts.next(), parts.next(), parts.next()) {
            sets.entry(format!("{layer}/{case}/")).or_default().push(it);
        }
    }
    let headings = ["Rows", "Count", "Ratios", "Typical row", "rucx", "Best peer", "Ratio"];
    let line = |(prefix, set): (String, Vec<&Comparison>)| {
        let Typical { result, peer, count, range } = Typical::of(set)?;
        Some(vec![
            prefix.trim_end_matches('/').into(),
            count.to_string(),
            range,
            result.row[prefix.len()..].into(),
            format!("{} {}", figure(result.figure), result.unit),
            format!("{} {}", figure(peer.figure), peer.label),
            table::spread(result, peer),
        ])
    };
    style.table(&headings, sets.into_iter().filter_map(line))
}

/// The result with the median ratio to its peer, among several. Of two in the middle it is the lower.
pub(super) struct Typical<'a> {
    pub(super) result: &'a Comparison,
    pub(super) peer: &'a Baseline,
    /// How many results have a peer.
    pub(super) count: usize,
    /// Their worst and best ratio.
    pub(super) range: String,
}

impl<'a> Typical<'a> {
    pub(super) fn of(results: impl IntoIterator<Item = &'a Comparison>) -> Option<Self> {
        let with_peer = |it: &'a Comparison| Some((it, it.peer.as_ref()?));
        let mut all = Vec::from_iter(results.into_iter().filter_map(with_peer));
        all.sort_by(|a, b| a.1.ratios[1].total_cmp(&b.1.ratios[1]));
        let range = [all.first()?, all.last()?].map(|it| ratio(it.1.ratios[1])).join("–");
        let (result, peer) = all[(all.len() - 1) / 2];
        Some(Self { result, peer, count: all.len(), range })
    }
}

/// The machine, and how many targets are met.
pub(super) fn verdict(Results { machine, comparisons, .. }: &Results) -> String {
    let count = |is_in: fn(&&Comparison) -> bool| comparisons.iter().filter(is_in).count();
    let mut text = format!("Measured on {machine}.\n");
    for cores in Cores::BOTH {
        let mut lines = comparisons.iter().filter(|it| it.cores == Some(cores)).peekable();
        if lines.peek().is_some() {
            let line_ns = quartiles(lines.filter_map(|it| it.line_ns))[1];
            text += &format!("A cache line took {line_ns:.0} ns between {} cores.\n", cores.name());
        }
    }
    let (met, all) = (count(|it| it.is_met == Some(true)), count(|it| it.target.is_some()));
    text += &format!("{met} of {all} results with a target meet it.\n");
    match count(|it| it.is_noisy) {
        0 => text + "\n",
        noisy => text + &format!("Other programs were using the cores during {noisy} results.\n\n"),
    }
}

/// A list of the rows that miss their target or are slower than a peer, and of those that lack a figure.
pub(super) fn losses(Results { comparisons, gaps, .. }: &Results) -> String {
    let is_slower = |it: &Comparison| !it.is_control() && it.ratio().is_some_and(|it| it < 1.0);
    let lost: Vec<_> =
        comparisons.iter().filter(|it| it.is_met == Some(false) || is_slower(it)).collect();
    let mut text = String::new();
    for series in lost.chunk_by(|a, b| a.series_and_size().0 == b.series_and_size().0) {
        let ratios = series.iter().filter_map(|it| it.peer.as_ref().or(it.limit.as_ref()));
        let worst = ratios.map(|it| it.ratios[1]).min_by(f64::total_cmp);
        let worst = worst.map(|it| format!(": at worst {}", ratio(it))).unwrap_or_default();
        text += &format!("- {}{worst}\n", names(series.iter().map(|it| it.row.as_str())));
    }
    let mut reasons = BTreeMap::<_, Vec<&str>>::new();
    gaps.iter().for_each(|(reason, row)| reasons.entry(reason).or_default().push(row));
    for (reason, rows) in reasons {
        text += &format!("- {reason}: {}\n", names(rows.into_iter()));
    }
    text
}

/// Such as `a/8, 64K; b/1M`.
fn names<'a>(rows: impl Iterator<Item = &'a str>) -> String {
    let mut rows: Vec<_> = rows.filter_map(|row| row.rsplit_once('/')).collect();
    rows.dedup();
    let series = rows.chunk_by(|a, b| a.0 == b.0).map(|rows| {
        format!("{}/{}", rows[0].0, Vec::from_iter(rows.iter().map(|row| row.1)).join(", "))
    });
    Vec::from_iter(series).join("; ")
}

#[cfg(test)]
mod tests {
    use super::super::comparison::tests::example;
    use super::*;

    #[test]
    fn a_set_is_shown_by_its_median_row_and_not_by_its_best() {
        let result = |(row, ratio): (&str, f64)| Comparison {
            row: row.into(),
            cores: None,
            ..example(8, ratio)
        };
        let rows =
            [("a/b/1", 20.0), ("a/c/1", 3.0), ("a/b/2", 0.5), ("a/b/3", 2.0), ("a/b/4", 1.5)];
        let table = others(&rows.map(result), Style::Document);
        let line =
            "| a/b | 4 | 0.50–20.0 | 4 | 1.00 µs | 1.50 UCX b | 1.50 (1.50–1.50) |\n| a/c | 1 |";
        assert!(table.contains(line), "{table}");
    }

    #[test]
    fn every_loss_is_counted_and_named() {
        let comparisons = vec![example(1, 0.5), example(2, 9.0), example(3, 0.99), example(4, 1.0)];
        let results = Results { comparisons, ..Results::default() };
        let summary = messages(&results.comparisons, Style::Document);
        assert!(summary.contains("| shm | libucp | near | 4 | 0.99 | 0.50 | 2 |"), "{summary}");
        assert_eq!(losses(&results), "- shm/a/1, 3: at worst 0.50\n");
        assert!(verdict(&results).contains("2 of 4"));
    }
}
