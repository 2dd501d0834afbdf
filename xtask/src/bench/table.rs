//! Results as tables of Markdown.

use super::comparison::{Baseline, Comparison, Cores};
use super::row::{RUST, Target};

/// How a table is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    /// Columns line up.
    Terminal,
    /// Nothing is padded, so that a changed figure changes one line.
    Document,
}

impl Style {
    /// Empty columns are left out, and so is an empty table.
    pub(super) fn table(
        self,
        headings: &[&str],
        body: impl Iterator<Item = Vec<String>>,
    ) -> String {
        let mut lines = vec![Vec::from_iter(headings.iter().map(|it| it.to_string()))];
        lines.extend(body);
        let is_used = |&column: &usize| lines[1..].iter().any(|line| !line[column].is_empty());
        let width = |column: usize| {
            let widest = lines.iter().map(|line| line[column].chars().count()).max();
            (column, widest.filter(|_| self == Self::Terminal).unwrap_or(0))
        };
        let columns: Vec<_> = (0..headings.len()).filter(is_used).map(width).collect();
        let format = |line: &Vec<String>| {
            let cells =
                columns.iter().map(|&(column, width)| format!(" {:width$} |", line[column]));
            format!("|{}\n", String::from_iter(cells))
        };
        let rule = columns.iter().map(|&(_, width)| "-".repeat((width + 2).max(3)) + "|");
        let rest = String::from_iter(lines[1..].iter().map(format));
        let text = format!("{}|{}\n{rest}\n", format(&lines[0]), String::from_iter(rule));
        if columns.is_empty() { String::new() } else { text }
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

/// The median and quartiles. A missed target is bold, and a disturbed row has a question mark.
pub(super) fn spread(result: &Comparison, baseline: &Baseline) -> String {
    let [lower, median, upper] = baseline.ratios.map(ratio);
    let bold = if result.is_met == Some(false) { "**" } else { "" };
    format!("{bold}{median}{bold}{} ({lower}–{upper})", if result.is_noisy { "?" } else { "" })
}

fn target(result: &Comparison) -> String {
    let times = |times: f64| format!("{}×", (times * 100.0).round() / 100.0);
    result.target.map_or(String::new(), |target| match target {
        Target::Times(ratio) => times(ratio),
        Target::NearAndFar(near, far) => format!("{} near, {} far", times(near), times(far)),
        Target::AtMost(bound) => format!("≤ {bound}"),
        Target::Control => "1× ± 5%".into(),
    })
}

/// A line for each result. The terminal has the rounds and the limit too.
pub(super) fn full<'a>(results: impl Iterator<Item = &'a Comparison>, style: Style) -> String {
    let headings =
        ["Row", "Cores", "Rounds", "Through", "rucx", "Against", "Ratio", "Limit", "Target", "Met"];
    let named = |baseline: &Baseline| format!("{} {}", figure(baseline.figure), baseline.label);
    let detail = |text: String| if style == Style::Terminal { text } else { String::new() };
    let line = |it: &Comparison| {
        let baseline = it.peer.as_ref().or(it.limit.as_ref());
        let verdict =
            it.target.map(|_| it.is_met.map_or("?", |is_met| ["no", "yes"][is_met as usize]));
        vec![
            it.row.clone(),
            it.cores.map_or("", Cores::name).into(),
            detail(it.rounds.to_string()),
            it.cores.map(|_| it.label.clone()).unwrap_or_default(),
            format!("{} {}", figure(it.figure), it.unit),
            baseline.map(named).unwrap_or_default(),
            baseline.map(|baseline| spread(it, baseline)).unwrap_or_default(),
            detail(it.peer.as_ref().and(it.limit.as_ref()).map(named).unwrap_or_default()),
            target(it),
            verdict.unwrap_or_default().into(),
        ]
    };
    style.table(&headings, results.map(line))
}

/// A line for each of the message rows `names`, with both APIs at both placements.
pub(super) fn messages(results: &[Comparison], names: &[&str]) -> String {
    let headings = [
        "Row",
        "UCX, near / far",
        "libucp, near",
        "libucp, far",
        "Rust, near",
        "Rust, far",
        "Target",
    ];
    let line = |name: &&str| {
        let row: Vec<_> = results.iter().filter(|it| it.row == *name).collect();
        let at = |cores| row.iter().filter(move |it| it.cores == Some(cores));
        let first = row.first()?;
        let peer = Cores::BOTH.map(|cores| {
            at(cores).find_map(|it| it.peer.as_ref()).map_or("–".into(), |it| figure(it.figure))
        });
        let mut cells = vec![name.to_string(), format!("{} {}", peer.join(" / "), first.unit)];
        for is_rust in [false, true] {
            cells.extend(Cores::BOTH.map(|cores| {
                let result = at(cores).find(|it| (it.label == RUST) == is_rust);
                result.and_then(|it| Some(spread(it, it.peer.as_ref()?))).unwrap_or_default()
            }));
        }
        Some([cells, vec![target(first)]].concat())
    };
    Style::Document.table(&headings, names.iter().filter_map(line))
}

/// A line for each size of job, and a column for each quantity: rucx's figure, and then its peer's.
pub(super) fn scale(results: &[Comparison]) -> String {
    let split = |it: &Comparison| {
        let (job, quantity) = it.row.split_once('/').unwrap_or_default();
        (job.replace('_', " "), format!("{} ({})", quantity.replace('_', " "), it.unit))
    };
    let cell = |it: &Comparison| {
        let bold = if it.is_met == Some(false) { "**" } else { "" };
        let peer = it.peer.as_ref().map_or("–".into(), |peer| figure(peer.figure));
        format!("{bold}{}{bold}{} / {peer}", figure(it.figure), if it.is_noisy { "?" } else { "" })
    };
    let jobs = || results.chunk_by(|a, b| split(a).0 == split(b).0);
    let quantities = Vec::from_iter(jobs().take(1).flatten().map(|it| split(it).1));
    let headings = ["rucx / UCX"].into_iter().chain(quantities.iter().map(String::as_str));
    let line =
        |job: &[Comparison]| [split(&job[0]).0].into_iter().chain(job.iter().map(cell)).collect();
    Style::Document.table(&Vec::from_iter(headings), jobs().map(line))
}

#[cfg(test)]
mod tests {
    use super::super::comparison::tests::example;
    use super::*;

    #[test]
    fn the_scale_table_has_a_line_for_each_size_of_job() {
        let rows = ["8_ranks/start_up", "8_ranks/size", "32_ranks/start_up", "32_ranks/size"];
        let results = rows.map(|row| Comparison { row: row.into(), ..example(8, 2.0) });
        let expected = "| rucx / UCX | start up (µs) | size (µs) |\n|---|---|---|\n\
                        | 8 ranks | 1.00 / 2.00 | 1.00 / 2.00 |\n\
                        | 32 ranks | 1.00 / 2.00 | 1.00 / 2.00 |\n\n";
        assert_eq!(scale(&results), expected);
    }

    #[test]
    fn a_ratio_is_never_rounded_up_and_a_missed_target_is_bold() {
        let table = messages(&[example(8, 0.9999), example(9, 1.199)], &["shm/a/8", "shm/a/9"]);
        let expected = "| Row | UCX, near / far | libucp, near | Target |\n|---|---|---|---|\n\
                        | shm/a/8 | 1.000 / – µs | **0.99** (0.99–0.99) | 1× |\n\
                        | shm/a/9 | 1.20 / – µs | 1.19 (1.19–1.19) | 1× |\n\n";
        assert_eq!(table, expected);
    }
}
