//! Collectives on one host, beside Open MPI (over its own shared memory, and over UCX) and MPICH.

use crate::bench::programs;
use crate::bench::row::Target::Times;
use crate::bench::row::{Role, Runs, Unit, size_name};
use crate::install::Peer;
use crate::isolated;

const MIB: usize = 1 << 20;

/// Each label, its package, and the flags of its launcher.
const PEERS: [(&str, Peer, &str); 3] = [
    ("Open MPI", Peer::Ompi, "--mca pml ob1 --mca btl self,sm --mca coll ^ucc"),
    (
        "Open MPI on UCX",
        Peer::Ompi,
        "--mca pml ucx --mca btl self --mca coll ^ucc --mca pml_ucx_tls any --mca pml_ucx_devices any \
         -x UCX_TLS=sm,self",
    ),
    ("MPICH", Peer::Mpich, ""),
];

pub(super) fn rows() -> Vec<Runs> {
    let mut rows = vec![row("allreduce", 2, 8, false, 1.2)];
    rows.extend(
        [64 << 10, MIB, 8 * MIB, 64 * MIB].map(|bytes| row("allreduce", 2, bytes, false, 1.5)),
    );
    let others = ["allgather", "reduce_scatter", "alltoall", "broadcast"];
    rows.extend(others.map(|test| row(test, 2, MIB, false, 1.0)));
    rows.extend(["allreduce"].into_iter().chain(others).map(|test| row(test, 2, MIB, true, 1.7)));
    rows.extend([8, MIB].map(|bytes| row("allreduce", 8, bytes, false, 1.2)));
    rows
}

/// All ranks share the runner's two cores. MPI has no memory of its own to be given.
fn row(test: &'static str, ranks: usize, bytes: usize, is_allocated: bool, target: f64) -> Runs {
    let memory = if is_allocated { "allocated" } else { "heap" };
    let name = format!("ucc/{ranks}_ranks/{memory}/{test}/{}", size_name(bytes));
    let flags = format!("-t {test} -s {bytes} {}", if is_allocated { "--allocated" } else { "" });
    let row = Runs::of(name, Unit::MICROS).target(Times(target)).perftest(ranks, flags);
    let row = if bytes > 8 * MIB { row.seldom() } else { row };
    PEERS.into_iter().fold(row, |row, (label, peer, flags)| {
        row.command((label, Role::Peer, Some(peer)), move |runner| {
            let [first, second] = runner.cpus;
            let mut command = isolated::command("taskset");
            command.args(["-c", &format!("{first},{second}")]);
            command.arg(peer.prefix()?.join("bin/mpiexec"));
            command.args(flags.split_whitespace()).args(placement(peer, ranks).split_whitespace());
            command.args(["-n", &ranks.to_string()]).arg(programs::on_mpi(peer)?);
            command.args([test, &bytes.to_string(), &runner.millis().to_string()]);
            command.envs(programs::QUICK_START);
            Ok(command)
        })
    })
}

/// A core for each rank where there are enough, and otherwise ranks that yield while they wait.
pub(super) fn placement(peer: Peer, ranks: usize) -> &'static str {
    match (peer, ranks) {
        (Peer::Ompi, ..=2) => "--allow-run-as-root --use-hwthread-cpus --bind-to hwthread",
        (Peer::Ompi, _) => {
            "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
        }
        (_, ..=2) => "-bind-to hwthread",
        _ => "-genv MPIR_CVAR_ENABLE_HEAVY_YIELD 1",
    }
}
