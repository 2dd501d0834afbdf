//! Collectives on one host, beside Open MPI (over its own shared memory, and over UCX) and MPICH.

use crate::bench::row::Target::Times;
use crate::bench::row::{Heat, Role, Unit, size_name};
use crate::bench::{programs, ucx};
use crate::install::Peer;
use crate::isolated;

const MEDIAN: Unit = Unit::cost("µs", "median_us");
const MIB: usize = 1 << 20;
/// Every peer's label contains this.
const MPI: &str = "MPI";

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

pub(super) fn heats() -> Vec<Heat> {
    let mut heats = vec![row("allreduce", 2, 8, false, 1.0)];
    heats.extend(
        [64 << 10, MIB, 8 * MIB, 64 * MIB].map(|bytes| row("allreduce", 2, bytes, false, 1.5)),
    );
    let others = ["allgather", "reduce_scatter", "alltoall", "broadcast"];
    heats.extend(others.map(|test| row(test, 2, MIB, false, 1.0)));
    heats.extend(["allreduce"].into_iter().chain(others).map(|test| row(test, 2, MIB, true, 1.7)));
    heats.extend([8, MIB].map(|bytes| row("allreduce", 8, bytes, false, 1.2)));
    heats
}

/// All ranks share the lab's two cores. MPI has no memory of its own to be given.
fn row(test: &'static str, ranks: usize, bytes: usize, is_allocated: bool, target: f64) -> Heat {
    let memory = if is_allocated { "allocated" } else { "heap" };
    let name = format!("ucc/{ranks}_ranks/{memory}/{test}/{}", size_name(bytes));
    let flags = format!("-t {test} -s {bytes} {}", if is_allocated { "--allocated" } else { "" });
    let heat = Heat::of(name, MEDIAN).target(Times(target, MPI)).perftest_on(ranks, flags);
    let heat = if bytes > 8 * MIB { heat.seldom() } else { heat };
    PEERS.into_iter().fold(heat, |heat, (label, peer, flags)| {
        heat.program((label, Role::Peer, Some(peer)), move |lab, _| {
            let [first, second] = lab.cpus;
            let mut command = isolated::command("taskset");
            command.args(["-c", &format!("{first},{second}")]);
            command.arg(peer.prefix()?.join("bin/mpiexec"));
            command.args(flags.split_whitespace()).args(placement(peer, ranks).split_whitespace());
            command.args(["-n", &ranks.to_string()]).arg(programs::on_mpi(peer)?);
            command.args([test, &bytes.to_string(), &lab.millis().to_string()]);
            command.envs(ucx::QUICK_START);
            Ok(command)
        })
    })
}

/// A core for each rank where there are enough, and polite waiting where there are not.
fn placement(peer: Peer, ranks: usize) -> &'static str {
    match (peer, ranks) {
        (Peer::Ompi, ..=2) => "--allow-run-as-root --use-hwthread-cpus --bind-to hwthread",
        (Peer::Ompi, _) => {
            "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
        }
        (_, ..=2) => "-bind-to hwthread",
        _ => "-genv MPIR_CVAR_ENABLE_HEAVY_YIELD 1",
    }
}
