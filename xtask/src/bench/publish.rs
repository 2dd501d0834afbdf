//! `cargo xtask bench --publish`: writes a part's results into the manual and the README.
//!
//! A section `NAME` of a page is what lies between `<!-- bench: NAME -->` and `<!-- end -->`. Each
//! part has sections of its own, which name their machine, so the other's stay as they are.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::comparison::{Comparison, Cores};
use super::measure::Results;
use super::row::{LIBUCP, Target};
use super::rows::Part;
use super::table::{self, Style, figure, ratio};
use super::{plot, summary};
use crate::paths;

const PAGE: &str = "docs/performance.md";
const README: &str = "README.md";
const PLOTS: &str = "docs/plots";

// The rows that are shown, whatever their figures.
const MESSAGE_ROWS: [&str; 24] = [
    "shm/tag_lat/8",
    "shm/tag_lat/2K",
    "shm/tag_lat/256K",
    "shm/tag_lat/4M",
    "shm/tag_bw/8",
    "shm/tag_bw/1M",
    "shm/am_lat/8",
    "shm/am_lat/1K",
    "shm/am_bw/8",
    "shm/get_heap/8",
    "shm/put_allocated/8",
    "shm/fadd_allocated/8",
    "shm/uct_lat/8",
    "shm/uct_bw/8",
    "shm/busy/8",
    "shm/busy/2K",
    "shm/busy/64K",
    "shm/control_lat/8",
    "tcp/tag_lat/8",
    "tcp/tag_bw/8",
    "tcp/tag_bw/1M",
    "tcp/put_heap/1M",
    "tcp/get_heap/1M",
    "tcp/control_bw/1M",
];
const MESSAGE_HEADLINES: [(&str, &str); 6] = [
    ("shm/tag_lat/8", "Latency of 8 B, shared memory"),
    ("shm/tag_bw/8", "Rate of 8 B messages, shared memory"),
    ("shm/tag_bw/1M", "Bandwidth at 1 MiB, shared memory"),
    ("tcp/tag_lat/8", "Latency of 8 B, TCP"),
    ("tcp/tag_bw/8", "Rate of 8 B messages, TCP"),
    ("tcp/tag_bw/1M", "Bandwidth at 1 MiB, TCP"),
];
const OTHER_HEADLINES: [(&str, &str); 3] = [
    ("ucc/2_ranks/heap/allreduce/1M", "All-reduce of 1 MiB, 2 ranks"),
    ("xfer/tcp/rows", "Reading 2,048 cache rows, TCP"),
    ("indexer/decode/from_fp8", "Indexer, decode from 131,072 FP8 keys"),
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
            let is_shown = |it: &&Comparison| {
                it.peer.is_some() || matches!(it.target, Some(Target::AtMost(_)))
            };
            let table = table::full(all.iter().filter(is_shown), Style::Document);
            (table, Some(other_headlines(results)))
        }
        Part::Scale => (table::scale(all), None),
    };
    rewrite(PAGE, &[(name, verdict + &body), (&format!("losses of {name}"), losses)])?;
    headlines.map_or(Ok(()), |headlines| rewrite(README, &[(name, headlines)]))
}

/// Replaces the plots, and returns the Markdown that shows them.
fn draw(results: &[Comparison]) -> Result<String> {
    let folder = paths::root().join(PLOTS);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).context(PLOTS)?;
    let image = |(name, picture): (String, String)| {
        fs::write(folder.join(&name), picture).context(PLOTS)?;
        Ok(format!("![Ratios by size over {}](plots/{name})\n\n", name.trim_end_matches(".svg")))
    };
    plot::all(results).into_iter().map(image).collect()
}

fn times(result: &Comparison) -> Option<String> {
    Some(format!("{}×{}", ratio(result.ratio()?), if result.is_noisy { "?" } else { "" }))
}

fn message_headlines(Results { machine, comparisons, .. }: &Results) -> String {
    let line = |(name, case): (&str, &str)| {
        let cells = Cores::BOTH.map(|cores| {
            let mut row = comparisons.iter().filter(|it| it.row == name && it.label == LIBUCP);
            let it = row.find(|it| it.cores == Some(cores))?;
            Some(format!("{} {}, {}", figure(it.figure), it.unit, times(it)?))
        });
        [case.into()].into_iter().chain(cells.map(Option::unwrap_or_default)).collect()
    };
    let headings = ["Case", "Cores that share a cache", "Cores that do not"];
    let ratios = comparisons.iter().filter(|it| !it.is_control()).filter_map(Comparison::ratio);
    format!(
        "Tagged messages through `libucp`, and the speed-up over UCX 1.22 at its best, on {machine}:\n\n\
         {}Over all sizes and tests, rucx is slower in {} of {} comparisons, at worst {}×.",
        Style::Document.table(&headings, MESSAGE_HEADLINES.into_iter().map(line)),
        ratios.clone().filter(|&ratio| ratio < 1.0).count(),
        ratios.clone().count(),
        ratios.min_by(f64::total_cmp).map_or("?".into(), ratio),
    )
}

fn other_headlines(Results { machine, comparisons, .. }: &Results) -> String {
    let line = |(name, case): (&str, &str)| {
        let it = comparisons.iter().find(|it| it.row == name)?;
        let (peer, unit) = (it.peer.as_ref()?, &it.unit);
        let theirs = format!("{} {unit}, {}", figure(peer.figure), peer.label);
        Some(vec![case.into(), format!("{} {unit}", figure(it.figure)), theirs, times(it)?])
    };
    let lines = OTHER_HEADLINES.into_iter().filter_map(line);
    let table = Style::Document.table(&["Case", "rucx", "Best peer", "Speed-up"], lines);
    format!("From separate runs, which are less exact, on {machine}:\n\n{table}")
}

fn rewrite(page: &str, sections: &[(&str, String)]) -> Result<()> {
    let path = paths::root().join(page);
    let mut text = fs::read_to_string(&path).with_context(|| format!("cannot read {page}"))?;
    for (name, body) in sections {
        text =
            replace(&text, name, body).with_context(|| format!("{page} has no section {name}"))?;
    }
    eprintln!("rewrote {page}");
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
        let headlines = MESSAGE_HEADLINES.iter().chain(&OTHER_HEADLINES).map(|it| it.0);
        for name in headlines.chain(MESSAGE_ROWS) {
            assert!(
                groups.iter().flatten().flat_map(|it| &it.rows).any(|it| it.name == name),
                "{name}"
            );
        }
    }
}
