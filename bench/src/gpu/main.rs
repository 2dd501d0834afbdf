//! `rucx-bench-gpu`: transfers of GPU memory between two processes on one GPU, beside the driver's
//! own copies.
//!
//! This process only supervises. Its child, the origin, starts the transfers and times them, and
//! the origin's child is their target. A row that fails, crashes or hangs ends only those two
//! processes.

mod channel;
mod driver;
mod memory;
mod pair;
mod rows;
mod shape;
mod ucp;
mod xfer;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;

use self::channel::{Channel, Child};
use self::pair::Figures;
use self::rows::Row;

/// Starting CUDA in both processes is part of the first row.
const ROW_LIMIT: Duration = Duration::from_secs(30);

/// Measure transfers of GPU memory between two processes on GPU 0
#[derive(Debug, Parser)]
struct Args {
    /// Run only the rows whose names contain one of these
    filters: Vec<String>,
    /// Move and check a few small batches, and print no times
    #[arg(long)]
    quick: bool,
    #[arg(long, hide = true)]
    role: Option<Role>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Role {
    Origin,
    Target,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    match args.role {
        None => return supervise(&args),
        Some(Role::Origin) => pair::origin(Channel::to_parent()?),
        Some(Role::Target) => pair::target(Channel::to_parent()?),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn supervise(args: &Args) -> Result<ExitCode> {
    let mut rows = rows::all(args.quick);
    let names = rows.iter().map(|row| row.name.clone()).collect::<Vec<_>>().join(", ");
    if !args.filters.is_empty() {
        rows.retain(|row| args.filters.iter().any(|filter| row.name.contains(filter)));
    }
    ensure!(!rows.is_empty(), "no row has such a name; the rows are {names}");
    println!("{}", driver::gpu_name()?);
    if !args.quick {
        print_line(["row", "median us", "GB/s", "reference us", "ratio", "target"], "");
    }
    let (mut origin, mut failed, mut missed) = (None, 0, 0);
    for row in &rows {
        match run(&mut origin, row) {
            Ok(figures) if args.quick => println!("{:28} ok  {}", row.name, figures.note),
            Ok(figures) => missed += usize::from(!print_figures(row, &figures)),
            Err(error) => {
                println!("{:28} FAILED: {error:#}", row.name);
                failed += 1;
            }
        }
    }
    let targets = if args.quick { String::new() } else { format!(", {missed} below their target") };
    println!("{} rows verified, {failed} failed{targets}", rows.len() - failed);
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Has the origin run `row`. One that succeeds is kept for the next row, since CUDA starts slowly.
fn run(kept: &mut Option<Child>, row: &Row) -> Result<Figures> {
    let mut origin = kept.take().map_or_else(|| Child::spawn("origin"), Ok)?;
    origin.channel.set_timeout(ROW_LIMIT)?;
    let figures = origin.channel.exchange_for(row).map_err(|error| origin.explain(error))?;
    *kept = Some(origin);
    Ok(figures)
}

/// Prints the line of a row, and says whether it met its target, if it has one.
fn print_figures(row: &Row, Figures { seconds, reference_seconds, note }: &Figures) -> bool {
    let ratio = reference_seconds.map(|reference| reference / seconds);
    let is_met = ratio.zip(row.target_ratio).is_none_or(|(ratio, target)| ratio >= target);
    let number =
        |value: Option<f64>, digits| value.map_or("-".into(), |it| format!("{it:.digits$}"));
    let bytes = row.shape.item * row.shape.batch;
    let cells = [
        &*row.name,
        &number(Some(seconds * 1e6), if *seconds < 1e-6 { 3 } else { 1 }),
        &number(row.has_bandwidth().then(|| bytes as f64 / seconds / 1e9), 1),
        &number(reference_seconds.map(|it| it * 1e6), 1),
        &number(ratio, 2),
        &number(row.target_ratio, 1),
    ];
    let verdict = row.target_ratio.map_or("", |_| if is_met { "met" } else { "MISSED" });
    print_line(cells, &format!("{verdict:6}  {note}"));
    is_met
}

fn print_line([name, time, rate, reference, ratio, target]: [&str; 6], rest: &str) {
    let line =
        format!("{name:28} {time:>10} {rate:>7} {reference:>12} {ratio:>6} {target:>6} {rest}");
    println!("{}", line.trim_end());
}
