//! `cargo xtask bench`: rucx, its peers and the machine's limits, side by side.
//!
//! A virtual machine's cores move closer and further apart from second to second, which changes
//! every figure severalfold. So the contenders of a row take turns, the cores' distance is probed
//! between any two runs, and only runs at the same distance are compared.

pub(crate) mod instructions;
mod lab;
mod measure;
mod plot;
mod programs;
mod publish;
mod row;
mod rows;
mod samples;
mod standing;
mod summary;
mod table;
mod ucx;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{ValueEnum, value_parser};

use crate::install::{self, Peer};
use crate::shell::{Run, cargo};
use lab::Lab;
use row::{Heat, LIBUCP, OURS, Row};
use samples::{Record, Results};
use table::Style;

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

    /// How often each contender runs. Slow rows take a third of this
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,

    /// About how long one run is timed, in milliseconds. A size of a sweep takes a quarter of this
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=30_000))]
    millis: u32,

    /// The seconds after which a run counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    patience: u32,

    /// Begin no more rows after this many seconds
    #[arg(long, value_name = "SECONDS")]
    stop_after: Option<u64>,

    /// Keep the rows' samples unless noisy, and add the runs that they lack at this placement
    #[arg(long)]
    top_up: bool,

    /// The file that keeps each row's latest samples [default: target/bench/results.json]
    #[arg(long, value_name = "FILE")]
    samples: Option<PathBuf>,

    /// Name the rows and stop
    #[arg(long)]
    list: bool,

    /// Print the kept results of the rows, and measure nothing
    #[arg(long)]
    show: bool,

    /// Write the kept results into docs/performance.md, docs/plots and README.md
    #[arg(long, conflicts_with_all = ["filters", "skip", "list", "show"])]
    publish: bool,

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
    crate::shell::build_release(&["rucx", "rucx-probe"])?;
    for peer in [Peer::Ompi, Peer::Mpich].into_iter().filter(|peer| peer.find().is_some()) {
        programs::on_mpi(peer)?;
    }
    Peer::Ompi.find().map_or(Ok(()), |_| programs::on_ucx("ucp_peer").map(drop))
}

fn compare(args: &Args) -> Result<ExitCode> {
    let matches = |row: &Row, filter: &String| format!("{}$", row.name).contains(filter);
    let mut heats = rows::all();
    let is_known = |filter| heats.iter().flat_map(|it| &it.rows).any(|row| matches(row, filter));
    if let Some(filter) = args.filters.iter().find(|filter| !is_known(filter)) {
        eprintln!("error: no row matches {filter:?}; `cargo xtask bench --list` names them");
        return Ok(ExitCode::from(2));
    }
    heats.retain_mut(|Heat { rows, .. }| {
        rows.retain(|row| {
            args.filters.is_empty() || args.filters.iter().any(|it| matches(row, it))
        });
        rows.retain(|row| !args.skip.iter().any(|filter| matches(row, filter)));
        !rows.is_empty()
    });
    if args.list {
        heats.iter().flat_map(|it| &it.rows).for_each(|row| println!("{}", row.name));
        return Ok(ExitCode::SUCCESS);
    }
    if !args.isolated && !args.show && !args.publish {
        provide_peers(&heats, args.install_peers)?;
        if !args.no_build {
            build()?;
        }
        return crate::isolated::rerun();
    }

    let folder = programs::folder()?;
    let mut results = Results::load(args.samples.clone().unwrap_or(folder.join("results.json")))?;
    if args.publish {
        return publish::run(&heats, &results).map(|()| ExitCode::SUCCESS);
    }
    if !args.show {
        measure_all(args, &mut heats, &mut results)?;
    }
    let standings = standing::all(&heats, &results);
    print!("{}", table::rows(standings.iter(), Style::Terminal));
    print!("{}", summary::render(&standings, Style::Terminal));
    print!("{}", table::gaps(&heats, &results, Style::Terminal));
    for (name, picture) in plot::all(&standings) {
        let path = folder.join(name);
        fs::write(&path, picture).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("drew {}", path.display());
    }
    let mut records = heats.iter().flat_map(|it| &it.rows).filter_map(|row| results.get(&row.name));
    let has_failed =
        records.any(|it| [OURS, LIBUCP].iter().any(|&us| it.failures.contains_key(us)));
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn provide_peers(heats: &[Heat], install: bool) -> Result<()> {
    if install {
        install::debian(&["gcc", "iproute2"])?;
    }
    let needed: Vec<_> =
        heats.iter().flat_map(|heat| &heat.contenders).filter_map(|it| it.needs).collect();
    for peer in Peer::value_variants().iter().filter(|peer| needed.contains(peer)) {
        if install {
            peer.install()?;
        } else if peer.find().is_none() {
            eprintln!("the peer `{}` is not installed; --install-peers gets it", peer.name());
        }
    }
    Ok(())
}

fn measure_all(args: &Args, heats: &mut [Heat], results: &mut Results) -> Result<()> {
    let time = Duration::from_millis(args.millis.into());
    let (lab, began) = (Lab::new(time, Duration::from_secs(args.patience.into()))?, Instant::now());
    for heat in heats {
        if args.stop_after.is_some_and(|seconds| began.elapsed().as_secs() >= seconds) {
            eprintln!("stopped before {}; the rest keep their samples", heat.rows[0].name);
            break;
        }
        heat.contenders.retain(|it| it.needs.is_none_or(|peer| peer.find().is_some()));
        let earlier = |row: &Row| {
            results.take(&row.name).filter(|it| args.top_up && !it.is_noisy()).unwrap_or_default()
        };
        let mut records: Vec<Record> = heat.rows.iter().map(earlier).collect();
        let rounds = (f64::from(args.rounds) * heat.rounds_share).ceil() as usize;
        let (lab, probes) =
            (Lab { time: time.mul_f64(heat.time_share), ..lab }, heat.depends_on_placement);
        let (started, lost) = (Instant::now(), lab.seconds_lost()?);
        measure::run(heat, &lab, rounds, &mut records, || {
            if probes { lab.line_ns() } else { Ok(0.0) }
        })?;

        // The kernel counts in hundredths of a second, which is too coarse for a very short heat.
        let seconds = started.elapsed().as_secs_f64();
        let share = (lab.seconds_lost()? - lost) / seconds.max(0.5) / 2.0;
        records.iter_mut().for_each(|record| record.disturbance = record.disturbance.max(share));
        results.store(heat.rows.iter().map(|row| row.name.clone()).zip(records))?;
        let more = if heat.rows.len() > 1 { " and others" } else { "" };
        let (so_far, name) = (began.elapsed().as_secs(), &heat.rows[0].name);
        eprintln!("{so_far:4} s in all; {seconds:4.1} s for {name}{more}");
    }
    Ok(())
}
