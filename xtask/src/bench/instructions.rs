//! `cargo xtask bench instructions`: what each hot path costs under callgrind, against a record.
//!
//! Callgrind shows programs a CPU of its own, so the counts depend on the compiler and the C
//! library, but not on the machine or its load. `bench/src/paths/counter.rs` has the protocol.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::programs;
use crate::isolated::{self, Running};
use crate::paths;

/// The Debian packages that counting needs.
pub(crate) const PACKAGES: &[&str] = &["gcc", "valgrind"];
const RECORD: &str = "bench/instructions.txt";
const RECORD_HEADER: &str = "\
# Instructions for each operation on x86-64: rucx's, and for the C API then UCX 1.22's.
# `cargo xtask bench instructions --update` writes this.\n";
const MOST_GROWTH: f64 = 0.1;
/// The targets of the C API, beside UCX's counts: the most for delivering an active message, and
/// what another posted receive or more peers may add to a path.
const DELIVERY: (&str, u64) = ("libucp/shm/am/8/deliver", 250);
const MOST_SURCHARGE_PERCENT: u64 = 15;
const PATIENCE: Duration = Duration::from_secs(600);

/// Count the instructions of each hot path, and fail if one has grown by a tenth
///
/// It also says which paths of the C API meet their targets. Each path's profile is left in
/// target/bench/instructions, for callgrind_annotate.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Count only the paths whose names contain one of these
    filters: Vec<String>,
    /// Count the C API's paths on UCX too, and write all counts to bench/instructions.txt
    #[arg(long)]
    update: bool,
    /// Use the programs in target/release as they are
    #[arg(long)]
    no_build: bool,
}

type Counts = BTreeMap<String, u64>;

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    ensure!(cfg!(target_arch = "x86_64"), "the recorded counts are those of x86-64");
    let is_chosen =
        |name: &str| args.filters.is_empty() || args.filters.iter().any(|it| name.contains(it));
    if !args.no_build {
        crate::shell::build_release(&["rucx-paths"])?;
    }
    let (folder, c_paths) = (programs::folder()?.join("instructions"), programs::ucp_paths()?);
    let mut counts = count(&programs::built("rucx-paths"), &args.filters, None, &folder)?;
    counts.extend(count(&c_paths, &args.filters, Some(programs::libucp()?), &folder)?);
    ensure!(!counts.is_empty(), "no path matches; {RECORD} names them");

    let path = paths::root().join(RECORD);
    let [all, mut ucx] = parse(&fs::read_to_string(&path).unwrap_or_default()).context(RECORD)?;
    if args.update {
        ucx.extend(count(&c_paths, &args.filters, None, &folder.join("ucx"))?);
    }
    let (recorded, mut others): (Counts, Counts) = all.into_iter().partition(|it| is_chosen(&it.0));
    let (report, has_passed) = compare(&counts, &recorded);
    others.extend(counts.clone());
    for (name, count) in &counts {
        if let Some(most) = target(name, &others, &ucx) {
            let verdict = if *count <= most { "met" } else { "NOT MET" };
            println!("target {name:44} {count:6}, at most {most:6}: {verdict}");
        }
    }
    print!("{report}");
    if args.update {
        fs::write(path, RECORD_HEADER.to_owned() + &format(&others, &ucx)).context(RECORD)?;
    } else if !has_passed {
        eprintln!("see the profiles in {}; --update accepts the counts", folder.display());
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs `program` under callgrind, and keeps the profile of each path's chosen round in `folder`.
fn count(
    program: &Path,
    arguments: &[String],
    preload: Option<PathBuf>,
    folder: &Path,
) -> Result<Counts> {
    let dumps = folder.join("dumps");
    let _ = fs::remove_dir_all(&dumps);
    fs::create_dir_all(&dumps)?;
    let mut valgrind = isolated::command("valgrind");
    valgrind.args(["--quiet", "--tool=callgrind", "--dump-instr=yes", "--collect-atstart=no"]);
    valgrind.args(["--toggle-collect=*count_instructions", "--dump-before=*dump_instructions"]);
    // Valgrind runs one thread at a time, and by default one that polls can keep out the thread
    // that answers handshakes.
    valgrind.arg("--fair-sched=yes");
    valgrind.arg(format!("--callgrind-out-file={}/round", dumps.display()));
    valgrind.envs([("UCX_TLS", "sm,tcp"), ("UCX_NET_DEVICES", "lo")]).envs(programs::QUICK_START);
    // How often an idle `libucp` yields depends on the clock and on the machine's load.
    valgrind.env("RUCX_IDLE_YIELD", "no");
    valgrind.envs(preload.map(|library| ("LD_PRELOAD", library)));
    let output = Running::start(valgrind.arg(program).args(arguments), PATIENCE)?.finish()?;

    let mut rounds = BTreeMap::<&str, Vec<(u64, PathBuf)>>::new();
    for (number, line) in (1..).zip(output.lines()) {
        let (name, operations) = line.split_once(' ').with_context(|| format!("{line:?}"))?;
        let dump = dumps.join(format!("round.{number}"));
        let profile = fs::read_to_string(&dump).with_context(|| format!("no dump of {name}"))?;
        let total = profile.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
        let total: u64 = total.filter(|&it| it > 0).context(format!("{name} was not counted"))?;
        rounds.entry(name).or_default().push((total.div_ceil(operations.parse()?), dump));
    }
    let mut counts = Counts::new();
    for (name, mut rounds) in rounds {
        // Take the lower quartile: warming up and timers add to some rounds, and the minimum could
        // be a round that missed periodic work.
        rounds.sort();
        let (count, dump) = &rounds[rounds.len() / 4];
        // `callgrind_annotate` takes a call that began before the dump for the caller's own cost.
        let profile = fs::read_to_string(dump)?.replace("\ncalls=0 ", "\ncalls=1 ");
        fs::write(folder.join(name.replace('/', "-")), profile)?;
        counts.insert(name.into(), *count);
    }
    fs::remove_dir_all(dumps)?;
    Ok(counts)
}

/// The most instructions that a path of the C API should take. A path `NAME+SITUATION` is `NAME` in
/// a harder situation.
fn target(name: &str, ours: &Counts, ucx: &Counts) -> Option<u64> {
    match name.split_once('+') {
        Some((plain, _)) => Some(ours.get(plain)? * (100 + MOST_SURCHARGE_PERCENT) / 100),
        None if name == DELIVERY.0 => Some(DELIVERY.1),
        None => ucx.get(name).copied(),
    }
}

fn format(ours: &Counts, ucx: &Counts) -> String {
    let theirs = |name| ucx.get(name).map(|count| format!("{count:7}")).unwrap_or_default();
    ours.iter().map(|(name, count)| format!("{name:44}{count:6}{}\n", theirs(name))).collect()
}

/// The two columns: rucx's counts and UCX's.
fn parse(text: &str) -> Result<[Counts; 2]> {
    let mut columns = [Counts::new(), Counts::new()];
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        let mut words = line.split_whitespace();
        let Some(name) = words.next() else { continue };
        for (column, word) in columns.iter_mut().zip(words) {
            column.insert(
                name.into(),
                word.parse().with_context(|| format!("cannot read {line:?}"))?,
            );
        }
    }
    Ok(columns)
}

/// A report in the form of Rust's test harness, which `cargo xtask test` reads, and whether each
/// path has both a count and a record, and has grown by less than a tenth.
fn compare(counts: &Counts, recorded: &Counts) -> (String, bool) {
    let names: std::collections::BTreeSet<_> = counts.keys().chain(recorded.keys()).collect();
    let (mut report, mut failed) = (String::new(), 0);
    for &name in &names {
        let (is_ok, remark) = match (counts.get(name), recorded.get(name)) {
            (Some(&now), Some(&then)) => {
                let growth = (now as f64 - then as f64) / then as f64;
                (growth < MOST_GROWTH, format!("{now:6} from {then:6} {:+6.1}%", 100.0 * growth))
            }
            (Some(now), None) => (false, format!("{now:6} has no record")),
            (None, _) => (false, "is recorded, but was not counted".into()),
        };
        report += &format!("test {name:44} {remark} ... {}\n", if is_ok { "ok" } else { "FAILED" });
        failed += usize::from(!is_ok);
    }
    let (verdict, passed) = (if failed == 0 { "ok" } else { "FAILED" }, names.len() - failed);
    (report + &format!("test result: {verdict}. {passed} passed; {failed} failed\n"), failed == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_by_a_tenth_fails_and_so_does_a_path_on_one_side_only() {
        let [recorded, _] = parse("# a comment\na/b   100\n").unwrap();
        for (counts, passes) in [
            ("a/b 109", true),
            ("a/b 50", true),
            ("a/b 110", false),
            ("a/b 9\nc 1", false),
            ("", false),
        ] {
            assert_eq!(compare(&parse(counts).unwrap()[0], &recorded).1, passes, "{counts}");
        }
    }

    #[test]
    fn a_path_is_held_to_ucx_and_a_harder_one_to_the_plain_one() {
        let [ours, ucx] = parse("a 200 150\na+b 300 999\nc 7\n").unwrap();
        assert_eq!(parse(&format(&ours, &ucx)).unwrap(), [ours.clone(), ucx.clone()]);
        assert_eq!(
            ["a", "a+b", "c"].map(|it| target(it, &ours, &ucx)),
            [Some(150), Some(230), None]
        );
    }
}
