//! The results in Markdown: the table of rows, the grid of sweeps, and what went wrong.

use super::row::{Heat, LIBUCP, OURS, Role, Row, size_name};
use super::rows::SWEEP;
use super::samples::Results;
use super::standing::{Standing, figure, ratio};

const HEADINGS: [&str; 10] =
    ["Row", "Cores", "rucx", "Best peer", "Ratio", "libucp", "Limit", "Ratio", "Target", "Met"];

/// How a table is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    /// Columns line up.
    Terminal,
    /// Nothing is padded, so that a changed figure changes one line.
    Document,
}

impl Style {
    /// Nothing for a table with only its headings.
    pub(super) fn table(self, lines: &[Vec<String>]) -> String {
        let [headings, body @ ..] = lines else { return String::new() };
        let width = |column: usize| match self {
            Self::Terminal => lines.iter().map(|line| line[column].chars().count()).max(),
            Self::Document => None,
        };
        let widths: Vec<_> = (0..headings.len()).map(|it| width(it).unwrap_or(0)).collect();
        let format = |cells: &Vec<String>| {
            let padded =
                cells.iter().zip(&widths).map(|(cell, &width)| format!(" {cell:width$} |"));
            format!("|{}\n", padded.collect::<String>())
        };
        let rule = widths.iter().map(|&width| "-".repeat(width.max(3))).collect();
        let text: String = [headings, &rule].into_iter().chain(body).map(format).collect();
        if body.is_empty() { String::new() } else { text + "\n" }
    }
}

/// A loss is bold, and a figure from a disturbed run has a question mark.
fn over_the_peer(standing: &Standing<'_>, ours: &str) -> String {
    let doubt = if standing.is_noisy { "?" } else { "" };
    match standing.over(ours, Role::Peer) {
        Some(times) if times < 1.0 => format!("**{}**{doubt}", ratio(times)),
        Some(times) => format!("{}{doubt}", ratio(times)),
        None => String::new(),
    }
}

/// A line for each of `standings`.
pub(super) fn rows<'a>(standings: impl Iterator<Item = &'a Standing<'a>>, style: Style) -> String {
    let headings = HEADINGS.map(String::from).to_vec();
    style.table(&Vec::from_iter([headings].into_iter().chain(standings.map(line))))
}

fn line(standing: &Standing<'_>) -> Vec<String> {
    let Standing { row, at, is_noisy, .. } = standing;
    let named = |role| standing.best(role).map(|(label, it)| format!("{} {label}", figure(it)));
    let limit = if standing.best(Role::Limit).is_some() { Role::Limit } else { Role::Baseline };
    let ours = at.median(OURS).map(|ours| format!("{} {}", figure(ours), row.unit.symbol));
    let target = row.target.as_ref().and_then(|it| Some((standing.describe(it)?, it)));
    let met = target.as_ref().map(|(_, it)| match standing.meets(it).filter(|_| !is_noisy) {
        Some(true) => "yes",
        Some(false) => "**no**",
        None => "?",
    });
    vec![
        row.name.clone(),
        standing.cores().into(),
        ours.unwrap_or("failed".into()),
        named(Role::Peer).unwrap_or_default(),
        over_the_peer(standing, OURS),
        over_the_peer(standing, LIBUCP),
        named(limit).unwrap_or_default(),
        standing.over(OURS, limit).map(ratio).unwrap_or_default(),
        target.as_ref().map(|it| it.0.clone()).unwrap_or_default(),
        met.unwrap_or_default().into(),
    ]
}

/// The sweeps' ratios to the best peer: a line for each series, placement and API.
pub(super) fn sweeps(standings: &[Standing<'_>], style: Style) -> String {
    let points: Vec<_> = standings.iter().filter(|it| it.row.name.starts_with(SWEEP)).collect();
    let sizes = std::collections::BTreeSet::from_iter(points.iter().filter_map(|it| it.row.bytes));
    let headings = ["Sweep", "Cores", "API"].map(String::from).into_iter();
    let mut lines = vec![Vec::from_iter(headings.chain(sizes.iter().map(|&it| size_name(it))))];
    for series in points.chunk_by(|a, b| a.row.series() == b.row.series()) {
        for cores in
            ["near", "far"].into_iter().filter(|&at| series.iter().any(|it| it.cores() == at))
        {
            for (ours, api) in [(OURS, "Rust"), (LIBUCP, "libucp")] {
                let cell = |&bytes| {
                    let mut series = series.iter().filter(|it| it.cores() == cores);
                    let point = series.find(|it| it.row.bytes == Some(bytes));
                    point.map(|it| over_the_peer(it, ours)).unwrap_or_default()
                };
                let name = &series[0].row.series()[SWEEP.len()..];
                let start = [name, cores, api].map(String::from);
                lines.push(start.into_iter().chain(sizes.iter().map(cell)).collect());
            }
        }
    }
    style.table(&lines)
}

/// A list of the rows that lack a figure, each with the reason.
pub(super) fn gaps(heats: &[Heat], results: &Results, style: Style) -> String {
    let mut gaps: Vec<(String, Vec<&Row>)> = Vec::new();
    for (heat, row) in heats.iter().flat_map(|heat| heat.rows.iter().map(move |row| (heat, row))) {
        let mut note = |reason: String| match gaps.iter_mut().find(|gap| gap.0 == reason) {
            Some((_, rows)) => rows.push(row),
            None => gaps.push((reason, vec![row])),
        };
        let Some(record) = results.get(&row.name) else {
            note("Not measured".into());
            continue;
        };
        if record.placements().is_empty() && !record.samples.is_empty() {
            note("The cores moved too often to compare".into());
        }
        if record.is_noisy() && style == Style::Terminal {
            note("Other programs were using the cores".into());
        }
        for label in heat.contenders.iter().map(|it| it.label) {
            match record.failures.get(label) {
                // The cause has paths of this machine.
                Some(_) if style == Style::Document => note(format!("{label} failed or hung")),
                Some(cause) => note(format!("{label} failed ({cause})")),
                None if record.samples.iter().any(|it| it.label == label) => {}
                None => note(format!("{label} did not run")),
            }
        }
    }
    gaps.iter().map(|(reason, rows)| format!("- {reason}: {}\n", names(rows))).collect()
}

/// Such as `a/8, 64K; b/1M`.
fn names(rows: &[&Row]) -> String {
    let series = rows.chunk_by(|a, b| a.series() == b.series()).map(|rows| {
        let ends = Vec::from_iter(rows.iter().map(|row| &row.name[row.series().len() + 1..]));
        format!("{}/{}", rows[0].series(), ends.join(", "))
    });
    Vec::from_iter(series).join("; ")
}

#[cfg(test)]
mod tests {
    use super::super::row::Target::Costs;
    use super::super::standing::{self, tests::example};
    use super::*;

    #[test]
    fn a_ratio_is_never_rounded_up_and_a_loss_is_bold() {
        for (peer, shown) in [(1.199, "1.20 UCX b|1.19"), (0.9999, "1.000 UCX b|**0.99**")] {
            let (heat, record) = example("a/b", [1.0, 3.0, peer, 0.9]);
            let heat = heat.target(Costs(1.15, "bare"));
            let cells = line(&standing::of(&heat, &heat.rows[0], &record)[0]).join("|");
            assert_eq!(cells, format!("a/b|far|1.00 µs|{shown}||0.900 bare|0.90|0.87× bare|yes"));
        }
    }
}
