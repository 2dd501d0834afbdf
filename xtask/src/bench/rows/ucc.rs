//! Collectives on one host, beside Open MPI (over its own shared memory, and over UCX) and MPICH.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::bench::lab::{Lab, field};
use crate::bench::row::Target::Times;
use crate::bench::row::{OURS, Row, Unit, size_name};
use crate::install::Peer;
use crate::paths;

const MEDIAN: Unit = Unit::cost("µs", "median_us");
const MIB: usize = 1 << 20;
/// Every peer's label starts with this.
const MPI: &str = "MPI";

/// Each label, its package, and the flags of its launcher.
const PEERS: [(&str, Peer, &str); 3] = [
    ("MPI: Open MPI", Peer::Ompi, "--mca pml ob1 --mca btl self,sm --mca coll ^ucc"),
    (
        "MPI: Open MPI, UCX",
        Peer::Ompi,
        "--mca pml ucx --mca btl self --mca coll ^ucc --mca pml_ucx_tls any --mca pml_ucx_devices any \
         -x UCX_TLS=sm,self",
    ),
    ("MPI: MPICH", Peer::Mpich, ""),
];

pub(super) fn rows() -> Vec<Row> {
    let mut rows = vec![row("allreduce", 2, 8, false, 1.0)];
    rows.extend(
        [64 << 10, MIB, 8 * MIB, 64 * MIB].map(|bytes| row("allreduce", 2, bytes, false, 1.5)),
    );
    let others = ["allgather", "reduce_scatter", "alltoall", "broadcast"];
    rows.extend(others.map(|test| row(test, 2, MIB, false, 1.0)));
    rows.extend(["allreduce"].into_iter().chain(others).map(|test| row(test, 2, MIB, true, 1.7)));
    rows.extend([8, MIB].map(|bytes| row("allreduce", 8, bytes, false, 1.2)));
    rows
}

/// All ranks share the lab's two cores. MPI has no memory of its own to be given.
fn row(test: &'static str, ranks: usize, bytes: usize, is_allocated: bool, target: f64) -> Row {
    let memory = if is_allocated { "allocated" } else { "heap" };
    let name = format!("ucc/{ranks}_ranks/{memory}/{test}/{}", size_name(bytes));
    let row = Row::new(name, MEDIAN).target(Times(target, MPI)).contender(OURS, None, move |lab| {
        let mut command = lab.program("rucx");
        let rucx = command.get_program().to_owned();
        command.args(["run", "-n", &ranks.to_string()]).arg(rucx);
        command.args(["perftest", "--json", "-t", test, "-s", &bytes.to_string()]);
        command.args(lab.cpus_and_time()).args(is_allocated.then_some("--allocated"));
        field(&lab.output(&mut command)?, MEDIAN.field)
    });
    PEERS.into_iter().fold(row, |row, (label, peer, flags)| {
        row.contender(label, Some(peer), move |lab| {
            let prefix = peer.find().context("it is not installed")?;
            let [first, second] = lab.cpus;
            let mut command = lab.command("taskset");
            command.args(["-c", &format!("{first},{second}")]).arg(prefix.join("bin/mpiexec"));
            command.args(flags.split_whitespace()).args(placement(peer, ranks).split_whitespace());
            command.args(["-n", &ranks.to_string()]).arg(compiled(lab, peer, &prefix)?);
            command.args([test, &bytes.to_string(), &lab.time.as_millis().to_string()]);
            field(&lab.output(&mut command)?, MEDIAN.field)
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

/// `mpi_peer.c`, built against `peer`.
fn compiled(lab: &Lab, peer: Peer, prefix: &Path) -> Result<PathBuf> {
    let source = paths::root().join("bench/peers/mpi_peer.c");
    let program = paths::target().join("bench").join(format!("mpi_peer_{}", peer.name()));
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if modified(&program) < modified(&source) {
        let mut mpicc = lab.command(prefix.join("bin/mpicc"));
        // The wrappers name conda's compiler, which is not installed.
        mpicc
            .envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")])
            .arg("-O2")
            .arg(&source)
            .arg("-o")
            .arg(&program);
        lab.output(mpicc.arg(format!("-Wl,-rpath,{}", prefix.join("lib").display())))?;
    }
    Ok(program)
}
