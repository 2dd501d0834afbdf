//! `rucx-probe`: the machine's limits, and the figures of rucx that `rucx perftest` does not take.
//!
//! Each probe prints a line of JSON for each size, with `rucx perftest`'s field names where they apply.

mod cores;
mod engine;
mod failure;
mod footprint;
mod memory;
mod socket;

use std::num::NonZero;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Parser;
use rucx_bench::IdlePeers;
use rucx_bench::protocol::{Matching, Queue};
use rucx_ucs::config::{parse_duration, parse_size};
use serde_json::{Value, json};

use cores::Bench;

/// Long enough to outvote a few interrupted batches, and short beside a run.
const PLACEMENT_TIME: Duration = Duration::from_millis(3);

/// Probe the machine's limits
#[derive(Debug, Parser)]
struct Args {
    /// The two CPUs to use
    #[arg(short, value_name = "FIRST,SECOND", value_delimiter = ',')]
    cpus: Vec<usize>,

    /// About how long to measure
    #[arg(long, value_parser = parse_duration, default_value = "200ms")]
    time: Duration,

    #[command(subcommand)]
    probe: Probe,
}

#[derive(Debug, clap::Args)]
struct Sizes {
    #[arg(value_parser = parse_size, required = true)]
    bytes: Vec<usize>,
}

#[derive(Debug, clap::Subcommand)]
enum Probe {
    /// How far apart the two cores are right now
    Placement,
    /// One-way time through a polled ring in memory
    Latency(Sizes),
    /// Two cores copying into and out of such a ring at once
    Stream(Sizes),
    /// One core's copy
    Memcpy(Sizes),
    /// One core's copy of scattered pieces
    MemcpyPieces(engine::Pieces),
    /// One-way time through a polled loopback socket
    TcpLatency(Sizes),
    /// Bandwidth of a polled loopback socket
    TcpStream(Sizes),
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

fn main() {
    match run(Args::parse()) {
        Ok(Value::Null) => {}
        Ok(figures) => println!("{figures}"),
        Err(error) => fail(&error),
    }
}

fn fail(error: &anyhow::Error) -> ! {
    eprintln!("rucx-probe: {error:#}");
    std::process::exit(1)
}

fn run(Args { cpus, time, probe }: Args) -> Result<Value> {
    let cpus = match cpus[..] {
        [] => rucx_ucs::cpus::two_apart()?,
        [first, second] => [first, second],
        _ => bail!("-c takes two CPUs"),
    };
    let bench = Bench { cpus, time };
    Ok(match probe {
        Probe::Placement => {
            let batches = memory::line(Bench { cpus, time: PLACEMENT_TIME })?;
            let line_ns = batches.median_ns(memory::LINE_BATCH);
            json!({ "first_cpu": cpus[0], "second_cpu": cpus[1], "line_ns": line_ns })
        }
        Probe::Latency(sizes) => sweep(bench, sizes, memory::latency)?,
        Probe::Stream(sizes) => sweep(bench, sizes, memory::stream)?,
        Probe::Memcpy(sizes) => sweep(bench, sizes, memory::memcpy)?,
        Probe::MemcpyPieces(pieces) => {
            let ns = engine::memcpy_pieces(bench, pieces)?;
            json!({ "bytes": pieces.bytes * pieces.count, "median_us": ns / 1e3 })
        }
        Probe::TcpLatency(sizes) => sweep(bench, sizes, socket::latency)?,
        Probe::TcpStream(sizes) => sweep(bench, sizes, socket::stream)?,
        Probe::IdleProgress { peers } => {
            const BATCH: u64 = 10_000;
            let peers = IdlePeers::connect("shm", peers)?;
            let batches = bench.alone(|_| {
                (0..BATCH).for_each(|_| _ = peers.worker().progress());
                Ok(())
            })?;
            json!({ "ns": batches.median_ns(BATCH) })
        }
        Probe::Matching { queue, depth } => {
            let (mut matching, rounds) =
                (Matching::new(depth.get() as usize)?, 1000_u64.div_ceil(depth.get()));
            let batches = bench
                .alone(|_| Ok((0..rounds).try_for_each(|_| matching.fill_and_match(queue))?))?;
            json!({ "ns": batches.median_ns(rounds * depth.get()) })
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

/// Prints the figures of each size, from the nanoseconds that `probe` takes for a message.
fn sweep(bench: Bench, sizes: Sizes, probe: fn(Bench, usize) -> Result<f64>) -> Result<Value> {
    for bytes in sizes.bytes {
        let ns = probe(bench, bytes)?;
        let (mean_us, gb_per_s, million_per_s) = (ns / 1e3, bytes as f64 / ns, 1e3 / ns);
        let figures = json!({
            "bytes": bytes, "mean_us": mean_us, "gb_per_s": gb_per_s, "million_per_s": million_per_s
        });
        println!("{figures}");
    }
    Ok(Value::Null)
}

/// The figures of times that are in ascending order.
fn delays(times: &[Duration]) -> Value {
    let millis = |index: usize| times[index].as_secs_f64() * 1e3;
    json!({ "median_ms": millis(times.len() / 2), "worst_ms": millis(times.len() - 1) })
}
