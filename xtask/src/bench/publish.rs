//! `cargo xtask bench --publish`: writes the kept samples into the manual and the README.
//!
//! A section `NAME` of a page is what lies between `<!-- bench: NAME -->` and `<!-- end -->`.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::plot;
use super::row::{Heat, OURS, Role};
use super::rows::SWEEP;
use super::samples::{Results, median};
use super::standing::{self, Standing, figure, ratio};
use super::summary::{self, Tally};
use super::table::{self, Style};
use crate::paths;

const PLOTS: &str = "docs/plots";
const OVERVIEW: &str = "overview.svg";

/// The README's rows, whatever their figures.
const HEADLINES: [(&str, &str); 9] = [
    ("ucp/shm/tag_lat/8", "Latency of 8 B, shared memory"),
    ("ucp/shm/tag_bw/8", "Rate of 8 B messages, shared memory"),
    ("ucp/shm/tag_bw/1M", "Bandwidth at 1 MiB, shared memory"),
    ("ucp/tcp/tag_lat/8", "Latency of 8 B, TCP"),
    ("ucp/tcp/tag_bw/8", "Rate of 8 B messages, TCP"),
    ("ucp/tcp/tag_bw/1M", "Bandwidth at 1 MiB, TCP"),
    ("ucc/2_ranks/heap/allreduce/1M", "All-reduce of 1 MiB, 2 ranks"),
    ("xfer/tcp/rows", "Reading 2,048 cache rows, TCP"),
    ("indexer/decode/from_fp8", "Indexer, decode from 131,072 FP8 keys"),
];

pub(super) fn run(heats: &[Heat], results: &Results) -> Result<()> {
    let standings = standing::all(heats, results);
    ensure!(!standings.is_empty(), "there are no samples; `cargo xtask bench` takes them");
    // The README shows the placement that was seen most.
    let seen = |cores: &&str| standings.iter().filter(|it| it.cores() == *cores).count();
    let usual = ["far", "near"].into_iter().max_by_key(seen).unwrap_or_default();

    let (folder, pictures) = (paths::root().join(PLOTS), plot::all(&standings));
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).context(PLOTS)?;
    let overview = overview(&standings, usual).map(|picture| (OVERVIEW.to_owned(), picture));
    for (name, picture) in pictures.iter().chain(&overview) {
        fs::write(folder.join(name), picture).context(PLOTS)?;
    }
    let image = |(name, _): &(String, _)| {
        format!("![Sweeps: {}](plots/{name})\n\n", name.trim_end_matches(".svg").replace('-', ", "))
    };
    let rows = standings.iter().filter(|it| !it.row.name.starts_with(SWEEP));
    let sections = [
        ("summary", summary::render(&standings, Style::Document) + &distances(&standings)),
        (
            "table",
            table::rows(rows, Style::Document) + &table::gaps(heats, results, Style::Document),
        ),
        (
            "sweeps",
            table::sweeps(&standings, Style::Document)
                + &String::from_iter(pictures.iter().map(image)),
        ),
    ];
    rewrite("docs/performance.md", &sections)?;
    let picture = overview.map(|_| format!("\n![Tagged messages by size]({PLOTS}/{OVERVIEW})"));
    rewrite(
        "README.md",
        &[("headlines", headlines(&standings, usual) + &picture.unwrap_or_default())],
    )
}

fn overview(standings: &[Standing<'_>], cores: &str) -> Option<String> {
    let choices = [
        ("shm/heap/tag_bw", "Shared memory, bandwidth", usize::MAX),
        ("tcp/heap/tag_bw", "TCP, bandwidth", usize::MAX),
        ("shm/heap/tag_lat", "Shared memory, latency", 64 << 10),
        ("tcp/heap/tag_lat", "TCP, latency", 64 << 10),
    ];
    let choices =
        choices.map(|(series, title, most)| (format!("{SWEEP}{series}"), title.into(), most));
    plot::picture(standings, &choices, cores)
}

fn distances(standings: &[Standing<'_>]) -> String {
    let phrases = ["near", "far"].into_iter().filter_map(|cores| {
        let there = standings.iter().filter(|it| it.cores() == cores);
        let line_ns = median(there.map(|it| it.at.line_ns).collect())?;
        Some(format!("{line_ns:.0} ns between {cores} cores"))
    });
    format!("A cache line took {}.\n", Vec::from_iter(phrases).join(", and "))
}

fn headlines(standings: &[Standing<'_>], usual: &str) -> String {
    let mut lines = vec![["Case", "rucx", "Best peer", "Speed-up"].map(String::from).to_vec()];
    lines.extend(HEADLINES.iter().filter_map(|&(name, case)| {
        let placements = standings.iter().filter(|it| it.row.name == name);
        let standing = placements.max_by_key(|it| it.cores() == usual)?;
        let (ours, (peer, theirs)) = (standing.at.median(OURS)?, standing.best(Role::Peer)?);
        let (unit, times) = (standing.row.unit.symbol, standing.over(OURS, Role::Peer)?);
        let theirs = format!("{} {unit}, {peer}", figure(theirs));
        let is_usual = ["", usual].contains(&standing.cores());
        let case =
            if is_usual { case.into() } else { format!("{case} (cores {})", standing.cores()) };
        Some(vec![case, format!("{} {unit}", figure(ours)), theirs, ratio(times) + "×"])
    }));
    let tally = Tally::of(standings);
    format!(
        "{}Unless a row says otherwise, the cores were {usual}: they {} a cache.\n\
         Over all {} comparisons, at every size and placement, the\n\
         geometric mean is {}× where the peer is not at the machine's limit. rucx is slower in {}, at worst {}×.\n",
        Style::Document.table(&lines),
        if usual == "near" { "shared" } else { "did not share" },
        tally.comparisons,
        tally.geometric_mean().map_or("?".into(), ratio),
        tally.slower,
        tally.worst.as_ref().map_or("?".into(), |worst| ratio(worst.0)),
    )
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
        for section in ["summary", "table", "sweeps"] {
            assert!(replace(&page("docs/performance.md"), section, "").is_some(), "{section}");
        }
        assert!(replace(&page("README.md"), "headlines", "").is_some());
        let heats = super::super::rows::all();
        for (name, _) in HEADLINES {
            assert!(heats.iter().flat_map(|it| &it.rows).any(|row| row.name == name), "{name}");
        }
    }
}
