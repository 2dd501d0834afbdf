//! What an MPI job on one host costs as it grows: Open MPI on `libucp`, beside the same on UCX.

use std::process::Command;

use anyhow::Result;

use super::ucc::placement;
use crate::bench::programs;
use crate::bench::row::{LIBUCP, Role, Runs, Target, Unit};
use crate::bench::runner::Runner;
use crate::install::Peer;
use crate::isolated;

/// Every message goes through the UCP library, which chooses its own transports.
const FLAGS: &str = "--mca pml ucx --mca btl self --mca coll ^ucc --mca pml_ucx_tls any \
                     --mca pml_ucx_devices any";

pub(super) fn rows() -> Vec<Runs> {
    [8, 32, 128].map(rows_of).into()
}

/// One run gives all the figures, and is too slow to repeat.
fn rows_of(ranks: usize) -> Runs {
    let name = |quantity: &str| format!("{ranks}_ranks/{quantity}");
    Runs::of(name("start_up"), Unit::cost("s", "start_up_s"))
        .and(name("shared_memory"), Unit::cost("MiB", "shared_mib"))
        .target(Target::AtMost(8.0))
        .and(name("private_memory"), Unit::cost("MiB", "private_mib"))
        .and(name("descriptors"), Unit::cost("open", "descriptors"))
        .command((LIBUCP, Role::Ours, Some(Peer::Ompi)), move |runner| job(runner, ranks, true))
        .command(("UCX", Role::Peer, Some(Peer::Ompi)), move |runner| job(runner, ranks, false))
        .once()
}

fn job(runner: &Runner, ranks: usize, preloads: bool) -> Result<Command> {
    let ([first, second], mut command) = (runner.cpus, isolated::command("taskset"));
    command.args(["-c", &format!("{first},{second}")]);
    command.arg(Peer::Ompi.prefix()?.join("bin/mpiexec"));
    command.args(FLAGS.split_whitespace()).args(placement(Peer::Ompi, ranks).split_whitespace());
    if preloads {
        command.arg("-x").arg(format!("LD_PRELOAD={}", programs::libucp()?.display()));
    }
    command.args(["-n", &ranks.to_string()]).arg(programs::mpi_scale()?);
    command.envs(programs::QUICK_START);
    Ok(command)
}
