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

use super::{programs, ucx};
use crate::isolated::{self, Running};
use crate::paths;

/// The Debian packages that counting needs.
pub(crate) const PACKAGES: &[&str] = &["gcc", "valgrind"];
const RECORD: &str = "bench/instructions.txt";
const RECORD_HEADER: &str = "\
# Instructions for each operation on x86-64. `cargo xtask bench instructions --update` writes this.\n";
const MOST_GROWTH: f64 = 0.1;
const PATIENCE: Duration = Duration::from_secs(600);

/// Count the instructions of each hot path, and fail if one has grown by a tenth
///
/// Each path's profile is left in target/bench/instructions, for callgrind_annotate.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Count only the paths whose names contain one of these
    filters: Vec<String>,
    /// Write the counts to bench/instructions.txt
    #[arg(long)]
    update: bool,
    /// Count the paths of libucp on UCX, for comparison
    #[arg(long, conflicts_with = "update")]
    ucx: bool,
    /// Use the programs in target/release as they are
    #[arg(long)]
    no_build: bool,
}

type Counts = BTreeMap<String, u64>;

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    ensure!(cfg!(target_arch = "x86_64"), "the recorded counts are those of x86-64");
    let is_chosen =
        |name: &str| args.filters.is_empty() || args.filters.iter().any(|it| name.contains(it));
    let folder =
        programs::folder()?.join(if args.ucx { "instructions-ucx" } else { "instructions" });
    let mut counts = Counts::new();
    if !args.ucx {
        if !args.no_build {
            crate::shell::build_release(&["rucx-paths"])?;
        }
        counts = count(&programs::built("rucx-paths"), &args.filters, None, &folder)?;
    }
    let library = (!args.ucx).then(programs::libucp).transpose()?;
    counts.extend(count(&programs::on_ucx("ucp_paths")?, &[], library, &folder)?);
    counts.retain(|name, _| is_chosen(name));
    ensure!(!counts.is_empty(), "no path matches; {RECORD} names them");
    if args.ucx {
        print!("{}", format(&counts));
        return Ok(ExitCode::SUCCESS);
    }

    let path = paths::root().join(RECORD);
    let all = parse(&fs::read_to_string(&path).unwrap_or_default()).context(RECORD)?;
    let (recorded, mut others): (Counts, Counts) = all.into_iter().partition(|it| is_chosen(&it.0));
    let (report, has_passed) = compare(&counts, &recorded);
    print!("{report}");
    if args.update {
        others.extend(counts);
        fs::write(path, RECORD_HEADER.to_owned() + &format(&others)).context(RECORD)?;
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
    valgrind.envs([("UCX_TLS", "sm,tcp"), ("UCX_NET_DEVICES", "lo")]).envs(ucx::QUICK_START);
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
        // The lower quartile: warming up and timers add to some rounds, and luck could spare one.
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

fn format(counts: &Counts) -> String {
    counts.iter().map(|(name, count)| format!("{name:40}{count:6}\n")).collect()
}

fn parse(text: &str) -> Result<Counts> {
    let entry = |line: &str| {
        let (name, count) = line.split_once(' ')?;
        Some((name.to_owned(), count.trim().parse().ok()?))
    };
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| entry(line).with_context(|| format!("cannot read {line:?}"))).collect()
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
        report += &format!("test {name:40} {remark} ... {}\n", if is_ok { "ok" } else { "FAILED" });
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
        let recorded = parse("# a comment\na/b   100\n").unwrap();
        assert_eq!(parse(&format(&recorded)).unwrap(), recorded);
        for (counts, passes) in [
            ("a/b 109", true),
            ("a/b 50", true),
            ("a/b 110", false),
            ("a/b 9\nc 1", false),
            ("", false),
        ] {
            assert_eq!(compare(&parse(counts).unwrap(), &recorded).1, passes, "{counts}");
        }
    }
}
