//! `cargo xtask bench`: rucx, its peers and the machine's limits, side by side.
//!
//! `rows` says what is measured, `measure` runs it, and `comparison` turns rounds into results.
//! Only a run of a whole part is kept for publishing, so that nobody can repeat a single row until
//! its figure looks good.

mod build;
mod comparison;
pub(crate) mod instructions;
mod measure;
mod plot;
pub(crate) mod programs;
mod publish;
mod row;
mod rows;
mod runner;
mod summary;
mod table;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};

use crate::install::{self, Peer};
use crate::shell::{Run, cargo};
use measure::{Effort, Results};
use row::{Group, Row};
use rows::Part;
use runner::Runner;
use table::Style;

/// Measure rucx beside its peers and the machine's limits
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(
    after_help = "Examples:\n  cargo xtask bench messages\n  cargo xtask bench 'shm/tag_lat/8$' tcp/am_bw"
)]
pub(crate) struct Args {
    #[command(subcommand)]
    task: Option<Task>,

    /// Run only the rows whose names contain one of these; a final $ matches the name's end
    filters: Vec<String>,

    /// Leave out the rows whose names contain this
    #[arg(long, value_name = "FILTER")]
    skip: Vec<String>,

    /// Install the peers that the rows need first
    #[arg(long)]
    install_peers: bool,

    /// How long the turns of each message row go on, in milliseconds. Large messages take longer
    #[arg(long, default_value_t = 900, value_parser = value_parser!(u32).range(1..=30_000))]
    millis: u32,

    /// How often each contender of the other rows runs. Slow rows take a third of this
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,

    /// The seconds after which a silent program counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    patience: u32,

    /// Name the rows and stop
    #[arg(long)]
    list: bool,

    /// Print the last whole run of these parts, and measure nothing
    #[arg(long, value_name = "PART", num_args = 1.., exclusive = true)]
    show: Vec<Part>,

    /// Write the last whole run of these parts into docs/performance.md, docs/plots and README.md
    #[arg(long, value_name = "PART", num_args = 1.., exclusive = true)]
    publish: Vec<Part>,

    /// Use the programs in target/release as they are
    #[arg(long)]
    no_build: bool,

    /// This process runs in the network namespace that its parent made
    #[arg(long, hide = true)]
    isolated: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Task {
    /// Run the criterion micro-benchmarks
    Micro {
        /// Passed on to criterion, such as a filter
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Build what the rows run, and measure nothing
    Build,
    Instructions(instructions::Args),
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    match &args.task {
        Some(Task::Micro { arguments }) => {
            let bench = ["bench", "--package", "rucx-bench", "--bench", "micro", "--"];
            cargo().args(bench).args(arguments).run()?;
        }
        Some(Task::Build) => build::run(&Part::ALL)?,
        Some(Task::Instructions(args)) => return instructions::run(args),
        None if args.show.is_empty() && args.publish.is_empty() => return measure(args),
        None => {
            args.show.iter().try_for_each(|&part| load(part).map(|results| print(&results)))?;
            args.publish.iter().try_for_each(|&part| publish::run(part, &load(part)?))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The rows of one part that the command line asks for.
struct Selection {
    part: Part,
    groups: Vec<Group>,
    is_whole: bool,
}

fn select(args: &Args) -> Result<Vec<Selection>> {
    let matches = |part: Part, row: &Row, filter: &String| {
        format!("{}/{}$", part.name(), row.name).contains(filter)
    };
    let mut unknown: Vec<_> = args.filters.iter().collect();
    let selections = Part::ALL.map(|part| {
        let (mut groups, mut is_whole) = (part.groups(), true);
        groups.retain_mut(|Group { rows, .. }| {
            rows.retain(|row| {
                unknown.retain(|filter| !matches(part, row, filter));
                let is_in = |filters: &[String]| filters.iter().any(|it| matches(part, row, it));
                let is_wanted =
                    (args.filters.is_empty() || is_in(&args.filters)) && !is_in(&args.skip);
                is_whole &= is_wanted;
                is_wanted
            });
            !rows.is_empty()
        });
        Selection { part, groups, is_whole }
    });
    ensure!(
        unknown.is_empty(),
        "no row matches {unknown:?}; `cargo xtask bench --list` names them"
    );
    Ok(selections.into_iter().filter(|it| !it.groups.is_empty()).collect())
}

fn measure(args: &Args) -> Result<ExitCode> {
    let selections = select(args)?;
    if args.list {
        for Selection { part, groups, .. } in &selections {
            groups
                .iter()
                .flat_map(|it| &it.rows)
                .for_each(|it| println!("{}/{}", part.name(), it.name));
        }
        return Ok(ExitCode::SUCCESS);
    }
    if !args.isolated {
        provide_peers(&selections, args.install_peers)?;
        if !args.no_build {
            build::run(&Vec::from_iter(selections.iter().map(|it| it.part)))?;
        }
        return crate::isolated::rerun();
    }

    let runner = Runner::new(Duration::from_secs(args.patience.into()))?;
    let effort = Effort { seconds: f64::from(args.millis) / 1e3, rounds: args.rounds };
    let (began, mut has_failed) = (Instant::now(), false);
    for Selection { part, groups, is_whole } in selections {
        let mut results = Results { machine: runner::machine(), ..Results::default() };
        for group in groups {
            eprintln!("{:4} s: {}", began.elapsed().as_secs(), group.rows[0].name);
            results.measure(group, &runner, effort)?;
        }
        print(&results);
        has_failed |= results.has_failed;
        if is_whole {
            let path = results_file(part)?;
            fs::write(&path, serde_json::to_vec(&results)?).context(path.display().to_string())?;
        }
        for (name, picture) in plot::all(&results.comparisons)? {
            let path = programs::folder()?.join(name);
            fs::write(&path, picture)
                .with_context(|| format!("cannot write {}", path.display()))?;
            eprintln!("drew {}", path.display());
        }
    }
    eprintln!("{:4} s in all", began.elapsed().as_secs());
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn provide_peers(selections: &[Selection], install: bool) -> Result<()> {
    if install {
        install::debian(&["gcc", "iproute2"])?;
    }
    let contenders = selections.iter().flat_map(|it| &it.groups).flat_map(Group::contenders);
    let needed: Vec<_> = contenders.filter_map(|(.., needs)| needs).collect();
    for peer in Peer::value_variants().iter().filter(|peer| needed.contains(peer)) {
        if install {
            peer.install()?;
        } else if peer.find().is_none() {
            eprintln!("the peer `{}` is not installed; --install-peers gets it", peer.name());
        }
    }
    Ok(())
}

fn results_file(part: Part) -> Result<PathBuf> {
    Ok(programs::folder()?.join(format!("{}.json", part.name())))
}

fn load(part: Part) -> Result<Results> {
    let remedy = || format!("there are no results; `cargo xtask bench {}` takes them", part.name());
    serde_json::from_slice(&fs::read(results_file(part)?).with_context(remedy)?)
        .with_context(remedy)
}

fn print(results: &Results) {
    print!("{}", table::full(results.comparisons.iter(), Style::Terminal));
    print!("{}", summary::messages(&results.comparisons, Style::Terminal));
    print!("{}", summary::others(&results.comparisons, Style::Terminal));
    print!("{}{}", summary::verdict(results), summary::losses(results));
}
