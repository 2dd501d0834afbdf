//! `cargo xtask bench`: rucx, its peers and the machine's limits, side by side.
//!
//! A virtual machine's cores move closer and further apart from second to second, which changes
//! every figure severalfold. So the contenders of a row take turns, the cores' distance is probed
//! between any two runs, and only runs at the same distance are compared.

pub(crate) mod instructions;
mod lab;
mod plot;
mod programs;
mod row;
mod rows;
mod samples;
mod table;
mod ucx;

use std::fs;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::install::{self, Peer};
use crate::paths;
use crate::shell::{Run, cargo};
use lab::Lab;
use row::Row;
use samples::{Record, Results, Sample};

/// Measure rucx beside its peers and the machine's limits
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "Example:\n  cargo xtask bench uct/shm tcp/tag_lat")]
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

    /// How often each contender runs. Where the cores moved too much to compare, up to twice this
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,

    /// About how long one run is timed, in milliseconds
    #[arg(long, default_value_t = 150, value_parser = clap::value_parser!(u32).range(1..=30_000))]
    millis: u32,

    /// Add to the samples that the rows have, instead of replacing them
    #[arg(long)]
    append: bool,

    /// Name the rows and stop
    #[arg(long)]
    list: bool,

    /// Print the last results of the rows again, and measure nothing
    #[arg(long)]
    show: bool,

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
        Some(Task::Build) => build()?,
        Some(Task::Instructions(args)) => return instructions::run(args),
        None => return compare(args),
    }
    Ok(ExitCode::SUCCESS)
}

fn build() -> Result<()> {
    programs::build(&["rucx", "rucx-probe"])
}

fn compare(args: &Args) -> Result<ExitCode> {
    let matches = |row: &Row, filter: &String| format!("{}$", row.name).contains(filter);
    let mut rows = rows::all();
    if let Some(filter) = args.filters.iter().find(|it| !rows.iter().any(|row| matches(row, it))) {
        eprintln!("error: no row matches {filter:?}; `cargo xtask bench --list` names them");
        return Ok(ExitCode::from(2));
    }
    rows.retain(|row| args.filters.is_empty() || args.filters.iter().any(|it| matches(row, it)));
    rows.retain(|row| !args.skip.iter().any(|filter| matches(row, filter)));
    if args.list {
        rows.iter().for_each(|row| println!("{}", row.name));
        return Ok(ExitCode::SUCCESS);
    }
    if !args.isolated && !args.show {
        provide_peers(&rows, args.install_peers)?;
        if !args.no_build {
            build()?;
        }
        return crate::isolated::rerun();
    }

    let folder = paths::target().join("bench");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let mut results = Results::load(&folder)?;
    if !args.show {
        let lab = Lab::new(Duration::from_millis(args.millis.into()))?;
        for row in &mut rows {
            eprintln!("measuring {}", row.name);
            let earlier = results.take(&row.name).filter(|_| args.append).unwrap_or_default();
            let record = measure(row, &lab, args.rounds, earlier)?;
            results.store(&row.name, record)?;
        }
    }
    print!("{}", table::render(&rows, &results));
    for path in plot::draw(&rows, &results, &folder)? {
        eprintln!("drew {}", path.display());
    }
    let failed = rows.iter().filter_map(|row| results.get(&row.name)).any(Record::has_our_failure);
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn provide_peers(rows: &[Row], install: bool) -> Result<()> {
    if install {
        install::debian(&["iproute2"])?;
    }
    let needed: Vec<_> =
        rows.iter().flat_map(|row| &row.contenders).filter_map(|it| it.needs).collect();
    for peer in Peer::value_variants().iter().filter(|peer| needed.contains(peer)) {
        if install {
            peer.install()?;
        } else if peer.find().is_none() {
            eprintln!("the peer `{}` is not installed; --install-peers gets it", peer.name());
        }
    }
    Ok(())
}

/// Runs the row's contenders in turn, with a probe of the cores' distance between any two runs.
fn measure(row: &mut Row, lab: &Lab, rounds: u16, mut record: Record) -> Result<Record> {
    row.contenders.retain(|it| it.needs.is_none_or(|peer| peer.find().is_some()));
    let probe = || if row.depends_on_placement { lab.line_ns() } else { Ok(0.0) };
    let rounds = row.rounds.unwrap_or(rounds);
    let (started, lost) = (Instant::now(), lab.seconds_lost()?);
    let mut before = probe()?;
    record.failures.clear();
    for round in 0..rounds.saturating_mul(2) {
        if round >= rounds && record.is_comparable(&row.contenders) {
            break;
        }
        for contender in &mut row.contenders {
            let label = contender.label.clone();
            if record.failures.contains_key(&label) {
                continue;
            }
            let outcome = (contender.measure)(lab);
            let after = probe()?;
            match outcome {
                Ok(value) => record.samples.push(Sample { label, value, line_ns: [before, after] }),
                Err(error) => _ = record.failures.insert(label, format!("{error:#}")),
            }
            before = after;
        }
    }
    // The kernel counts in hundredths of a second, which is too coarse for a very short row.
    let share = (lab.seconds_lost()? - lost) / started.elapsed().as_secs_f64().max(0.5) / 2.0;
    record.disturbance = record.disturbance.max(share);
    Ok(record)
}
