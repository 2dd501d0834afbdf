//! `rucx-probe`: the figures that neither `rucx-turns` nor `rucx perftest` takes.
//!
//! Each probe prints a line of JSON, with `rucx perftest`'s field names where they apply.

mod engine;
mod failure;
mod footprint;

use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use rucx_bench::IdlePeers;
use rucx_bench::protocol::{Matching, Queue};
use rucx_ucs::config::parse_duration;
use serde_json::{Value, json};

/// Measure scaling, memory, the time to notice a failure, or one core's copy
#[derive(Debug, Parser)]
struct Args {
    /// About how long to measure
    #[arg(long, value_parser = parse_duration, default_value = "200ms")]
    time: Duration,

    #[command(subcommand)]
    probe: Probe,
}

#[derive(Debug, clap::Subcommand)]
enum Probe {
    /// The two CPUs that the benchmarks run on
    Cpus,
    /// One core's copy of scattered pieces
    MemcpyPieces(engine::Pieces),
    /// The cost of uct's progress with this many idle peers on shm
    IdleProgress { peers: usize },
    /// The cost of a tagged message on one core, with a queue of this depth
    Matching { queue: Queue, depth: NonZero<u64> },
    /// The memory that an idle endpoint of ucp keeps resident
    IdleEndpoint { transport: String },
    /// Time from SIGKILL of a peer to the error callback
    KilledPeer { transport: String },
    #[command(hide = true)]
    Victim,
    /// Time from SIGKILL of a transfer's target to the transfer's failure
    KilledTarget { transport: String },
    #[command(hide = true)]
    Target { transport: String, name: String },
}

fn main() -> Result<()> {
    let figures = run(Args::parse())?;
    if !figures.is_null() {
        println!("{figures}");
    }
    Ok(())
}

fn run(Args { time, probe }: Args) -> Result<Value> {
    Ok(match probe {
        Probe::Cpus => json!(rucx_ucs::cpus::two_separate_cores()?),
        Probe::MemcpyPieces(pieces) => {
            json!({ "median_us": engine::memcpy_pieces(time, pieces)? / 1e3 })
        }
        Probe::IdleProgress { peers } => {
            const BATCH: u64 = 10_000;
            let peers = IdlePeers::connect("shm", peers)?;
            let ns = median_ns(time, || {
                let start = Instant::now();
                (0..BATCH).for_each(|_| _ = peers.worker().progress());
                Ok(start.elapsed())
            })?;
            json!({ "ns": ns / BATCH as f64 })
        }
        Probe::Matching { queue, depth } => {
            let (mut matching, rounds) =
                (Matching::new(depth.get() as usize)?, 1000_u64.div_ceil(depth.get()));
            let ns = median_ns(time, || {
                let start = Instant::now();
                (0..rounds).try_for_each(|_| matching.fill_and_match(queue))?;
                Ok(start.elapsed())
            })?;
            json!({ "ns": ns / (rounds * depth.get()) as f64 })
        }
        Probe::IdleEndpoint { transport } => {
            json!({ "kib": footprint::idle_endpoint(&transport)? })
        }
        Probe::KilledPeer { transport } => delays(&failure::killed_peer(&transport)?),
        Probe::KilledTarget { transport } => delays(&engine::killed_target(&transport)?),
        Probe::Target { transport, name } => {
            engine::target(&transport, &name).map(|()| Value::Null)?
        }
        Probe::Victim => failure::victim().map(|()| Value::Null)?,
    })
}

/// The median of the times that `batch` reports, on one core, for about `time`. The first is left out.
fn median_ns(time: Duration, mut batch: impl FnMut() -> Result<Duration>) -> Result<f64> {
    rucx_ucs::cpus::pin(&rucx_ucs::cpus::two_separate_cores()?[1..])?;
    batch()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 2 || start.elapsed() < time {
        times.push(batch()?);
    }
    times.sort();
    Ok(times[times.len() / 2].as_nanos() as f64)
}

/// The figures of times that are in ascending order.
fn delays(times: &[Duration]) -> Value {
    let millis = |index: usize| times[index].as_secs_f64() * 1e3;
    json!({ "median_ms": millis(times.len() / 2), "worst_ms": millis(times.len() - 1) })
}
