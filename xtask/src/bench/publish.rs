//! `cargo xtask bench --publish`: writes a part's results into the manual and the README.
//!
//! A section `NAME` of a page is what lies between `<!-- bench: NAME -->` and `<!-- end -->`. Each
//! part has sections of its own, which name their machine, so the other's stay as they are.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::comparison::Comparison;
use super::measure::Results;
use super::row::{LIBUCP, Target};
use super::rows::Part;
use super::summary::Typical;
use super::table::{self, Style, figure, ratio};
use super::{plot, summary};
use crate::paths;

const PAGE: &str = "docs/performance.md";
const README: &str = "README.md";
const PLOTS: &str = "docs/plots";

// The rows that are shown, whatever their figures. The plots and the losses cover the others.
const MESSAGE_ROWS: [&str; 8] = [
    "shm/tag_lat/8",
    "shm/tag_bw/8",
    "shm/tag_bw/1M",
    "shm/am_lat/8",
    "shm/put_allocated/8",
    "tcp/tag_lat/8",
    "tcp/tag_bw/8",
    "tcp/tag_bw/1M",
];
const MESSAGE_HEADLINES: [(&str, &str); 6] = [
    ("shm/tag_lat/8", "Latency of 8 B, shared memory"),
    ("shm/tag_bw/8", "Rate of 8 B messages, shared memory"),
    ("shm/tag_bw/1M", "Bandwidth at 1 MiB, shared memory"),
    ("tcp/tag_lat/8", "Latency of 8 B, TCP"),
    ("tcp/tag_bw/8", "Rate of 8 B messages, TCP"),
    ("tcp/tag_bw/1M", "Bandwidth at 1 MiB, TCP"),
];
/// How the names of a headline's rows start, and what it compares. A row counts for the first match.
const OTHER_HEADLINES: [(&str, &str); 6] = [
    ("xfer/nixl_on_libucp/", "NIXL on rucx, against NIXL on UCX"),
    ("xfer/", "Transfer engine, against NIXL and Mooncake"),
    ("ucc/", "Collectives, against Open MPI and MPICH"),
    ("torch/", "`torch.distributed`, against Gloo"),
    ("python/", "Python, against UCXX and NIXL"),
    ("indexer/", "Indexer, against PyTorch"),
];

pub(super) fn run(part: Part, results: &Results) -> Result<()> {
    let (all, name) = (&results.comparisons, part.name());
    ensure!(
        !results.has_failed,
        "a program failed in the last run of `{name}`; mend it and measure again"
    );
    let (verdict, losses) = (summary::verdict(results), summary::losses(results));
    let losses = if losses.is_empty() { "None.".into() } else { losses };
    let (body, headlines) = match part {
        Part::Messages => {
            let tables =
                summary::messages(all, Style::Document) + &table::messages(all, &MESSAGE_ROWS);
            (tables + &draw(all)?, Some(message_headlines(results)))
        }
        Part::Others => {
            let is_bounded = |it: &&Comparison| matches!(it.target, Some(Target::AtMost(_)));
            let bounded = table::full(all.iter().filter(is_bounded), Style::Document);
            (summary::others(all, Style::Document) + &bounded, Some(other_headlines(results)))
        }
        Part::Scale => (table::scale(all), None),
    };
    rewrite(PAGE, &[(name, verdict + &body), (&format!("losses of {name}"), losses)])?;
    headlines.map_or(Ok(()), |headlines| rewrite(README, &[(name, headlines)]))
}

/// Replaces the plots, and returns the Markdown that shows them.
fn draw(results: &[Comparison]) -> Result<String> {
    let folder = paths::root().join(PLOTS);
    let pictures = plot::all(results)?;
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).context(PLOTS)?;
    let image = |(name, picture): (String, String)| {
        fs::write(folder.join(&name), picture).context(PLOTS)?;
        Ok(format!("![Ratios by size over {}](plots/{name})\n\n", name.trim_end_matches(".svg")))
    };
    pictures.into_iter().map(image).collect()
}

fn times(result: &Comparison) -> Option<String> {
    Some(format!("{}×{}", ratio(result.ratio()?), if result.is_noisy { "?" } else { "" }))
}

/// Each case is shown at the placement of the cores in which rucx does worse.
fn message_headlines(Results { machine, comparisons, .. }: &Results) -> String {
    let line = |(name, case): (&str, &str)| {
        let row = comparisons.iter().filter(|it| it.row == name && it.label == LIBUCP);
        let (it, _) =
            row.filter_map(|it| Some((it, it.ratio()?))).min_by(|a, b| a.1.total_cmp(&b.1))?;
        let figures = [it.figure, it.peer.as_ref()?.figure];
        let [ours, theirs] = figures.map(|value| format!("{} {}", figure(value), it.unit));
        Some(vec![case.into(), it.cores?.name().into(), ours, theirs, times(it)?])
    };
    let lines = MESSAGE_HEADLINES.into_iter().filter_map(line);
    let table = Style::Document.table(&["Case", "Cores", "rucx", "UCX", "Speed-up"], lines);
    let all = || comparisons.iter().filter(|it| !it.is_control());
    let overall = Typical::of(all()).map(|Typical { peer, count, range, .. }| {
        format!(
            "Over all sizes and tests the median speed-up is {}×, in a range of {range}×. \
             rucx is slower in {} of {count} comparisons.",
            ratio(peer.ratios[1]),
            all().filter_map(Comparison::ratio).filter(|&ratio| ratio < 1.0).count(),
        )
    });
    format!(
        "Tagged messages through `libucp`, against UCX 1.22 at its best, on {machine}:\n\n{table}{}",
        overall.unwrap_or_default()
    )
}

fn other_headlines(Results { machine, comparisons, .. }: &Results) -> String {
    let line = |headline: &(&str, &str)| {
        let is_in = |it: &&Comparison| {
            OTHER_HEADLINES.iter().find(|(start, _)| it.row.starts_with(start)) == Some(headline)
        };
        let Typical { result, count, range, .. } = Typical::of(comparisons.iter().filter(is_in))?;
        Some(vec![headline.1.into(), count.to_string(), times(result)?, range + "×"])
    };
    let lines = OTHER_HEADLINES.iter().filter_map(line);
    let table = Style::Document.table(&["What", "Cases", "Median speed-up", "Range"], lines);
    format!("From separate runs, which are less exact, on {machine}:\n\n{table}")
}

fn rewrite(page: &str, sections: &[(&str, String)]) -> Result<()> {
    let path = paths::root().join(page);
    let mut text = fs::read_to_string(&path).with_context(|| format!("cannot read {page}"))?;
    for (name, body) in sections {
        text =
            replace(&text, name, body).with_context(|| format!("{page} has no section {name}"))?;
    }
    eprintln!("rewrote {page}, which has {} bytes", text.len());
    fs::write(path, text).with_context(|| format!("cannot write {page}"))
}

fn replace(text: &str, name: &str, body: &str) -> Option<String> {
    let (start, end) = (format!("<!-- bench: {name} -->\n"), "<!-- end -->");
    let (before, rest) = text.split_once(&start)?;
    Some(format!("{before}{start}\n{}\n\n{end}{}", body.trim(), rest.split_once(end)?.1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_section_is_replaced() {
        let page =
            "a\n<!-- bench: x -->\nold\n<!-- end -->\nb\n<!-- bench: y -->\nkept\n<!-- end -->\n";
        assert_eq!(replace(page, "x", "new\n"), Some(page.replace("old\n", "\nnew\n\n")));
        assert_eq!(replace(page, "z", "new"), None);
    }

    #[test]
    fn the_pages_have_their_sections_and_the_headlines_their_rows() {
        let page = |name| fs::read_to_string(paths::root().join(name)).unwrap();
        for name in Part::ALL.map(Part::name) {
            let losses = format!("losses of {name}");
            let headlines = (name != Part::Scale.name()).then_some((README, name));
            for (file, section) in [(PAGE, name), (PAGE, &losses)].into_iter().chain(headlines) {
                assert!(replace(&page(file), section, "").is_some(), "{file}: {section}");
            }
        }
        let groups = Part::ALL.map(Part::groups);
        let rows = || groups.iter().flatten().flat_map(|it| &it.rows);
        for name in MESSAGE_HEADLINES.map(|it| it.0).into_iter().chain(MESSAGE_ROWS) {
            assert!(rows().any(|it| it.name == name), "{name}");
        }
        for (start, _) in OTHER_HEADLINES {
            assert!(rows().any(|it| it.name.starts_with(start)), "{start}");
        }
    }
}
