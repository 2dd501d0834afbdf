//! Open MPI and MPICH, under mpi4py's own test suite.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::{Case, Library, PEERS, TRANSPORTS, Transport, prefix};
use crate::install::Peer;
use crate::isolated::{self, Running};
use crate::paths;
use crate::shell::Run;

const MPI4PY: &str = "4.1.2";
const ALL: &str = "test_";
const FULL_PATIENCE: Duration = Duration::from_secs(4 * 3600);

/// For each number of ranks, the modules that are quick enough for every run.
const QUICK: [(usize, &str); 3] = [
    (2, r"test_(p2p_\w+|request|rma|rma_nb|threads|dynproc|util_pkl5)\.py"),
    (3, r"test_(p2p_buf|cco_buf|cco_obj|rma_nb|win)\.py"),
    (8, r"test_(p2p_obj|p2p_obj_matched|cco_obj|msgzero)\.py"),
];

/// The tests that fail on UCX too.
fn broken(peer: Peer) -> &'static [&'static str] {
    match peer {
        // `pml ucx` does not support them.
        Peer::Ompi => &["*.TestIntercommCreateFromGroups.*"],
        // It hangs.
        _ => &["*.testDistgraphcomm"],
    }
}

fn suite() -> Result<PathBuf> {
    Ok(paths::cache("sources")?.join(format!("mpi4py-{MPI4PY}/test/main.py")))
}

/// The tests come only with mpi4py's source package.
pub(super) fn download_suite() -> Result<()> {
    if suite()?.is_file() {
        return Ok(());
    }
    let (tools, folder) = (prefix(Peer::Ompi)?.join("bin"), paths::cache("sources")?);
    let mut pip = Command::new(tools.join("python"));
    pip.args([
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-binary=mpi4py",
    ]);
    pip.arg(format!("mpi4py=={MPI4PY}")).current_dir(&folder).run()?;
    Command::new("tar").args(["xf", &format!("mpi4py-{MPI4PY}.tar.gz")]).current_dir(&folder).run()
}

pub(super) fn cases(full: bool) -> Vec<Case> {
    let mut cases = Vec::new();
    for (ranks, quick) in QUICK {
        for (peer, transport) in PEERS.into_iter().flat_map(|peer| TRANSPORTS.map(|it| (peer, it)))
        {
            let modules = if full { ALL } else { quick };
            cases.push(Case::new(
                format!("mpi/{}/{transport}/{ranks}", peer.name()),
                move |library| run(library, transport, peer, ranks, modules),
            ));
        }
    }
    cases
}

fn run(
    library: &Library,
    transport: Transport,
    peer: Peer,
    ranks: usize,
    modules: &str,
) -> Result<()> {
    let tools = prefix(peer)?.join("bin");
    let mut launcher = isolated::command(tools.join("mpiexec"));
    launcher.envs(library.variables(transport)).args(["-n", &ranks.to_string()]);
    if peer == Peer::Ompi {
        let options = "--allow-run-as-root --map-by :OVERSUBSCRIBE --bind-to none --mca mpi_yield_when_idle 1 \
                       --mca pml ucx --mca osc ucx --mca btl self --mca coll ^ucc \
                       --mca pml_ucx_tls any --mca pml_ucx_devices any";
        launcher.args(options.split_whitespace());
    } else {
        launcher.envs([("MPIR_CVAR_CH4_NETMOD", "ucx"), ("MPIR_CVAR_NOLOCAL", "1")]);
    }
    launcher.arg(tools.join("python")).arg(suite()?).args(["--quiet", "--failfast", "-i", modules]);
    let is_full = modules == ALL;
    // These only repeat each test, on other arrays and on a duplicate communicator.
    launcher.args(if is_full { &[][..] } else { &["--no-numpy", "-x", "*Dup.*"] });
    let patience = if is_full { FULL_PATIENCE } else { super::PATIENCE };
    launcher.args(broken(peer).iter().flat_map(|pattern| ["-x", pattern]));
    library.check(Running::start(&mut launcher, patience)?.wait()?, transport, ranks)
}
