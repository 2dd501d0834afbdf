//! The soak: six processes on three hosts run checked traffic, while a supervisor injects faults.
//!
//! The hosts are network namespaces that the soak makes, so nodes use shm within a host and tcp
//! between hosts. A [node] checks every byte that it receives. The [supervisor] checks what no
//! single process can see: losses, failures with no cause, hangs and leaks.

mod node;
mod protocol;
mod supervisor;

use std::time::Duration;

use clap::Parser;
use rucx_testkit::{CountingAllocator, patience, sandbox_for};
use serde::{Deserialize, Serialize};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Run checked traffic on every layer, while peers are killed, stopped and cut off
#[derive(Clone, Debug, Parser, Serialize, Deserialize)]
#[command(bin_name = "cargo xtask soak")]
struct Options {
    /// Chooses the traffic and the faults. Their timing still differs from run to run
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// For how long new traffic starts
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// Also fail if a failure surfaces late. This needs an idle machine
    #[arg(long)]
    check_times: bool,
    /// Only lose packets and have outages shorter than the failure timeout. No operation may fail
    #[arg(long)]
    survivable: bool,
}

fn main() {
    let options = Options::parse();
    rucx_testkit::require_nft!();
    let limit = Duration::from_secs(options.seconds) + 10 * patience();
    sandbox_for(limit, options, |options| supervisor::run(&options));
}
