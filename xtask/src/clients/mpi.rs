//! Open MPI and MPICH, under mpi4py's own test suite, and Open MPI's OpenSHMEM.

use std::num::NonZero;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::libc;

use super::{Case, Library, PATIENCE, PEERS, Release, TRANSPORTS, Transport, start};
use crate::install::Peer;
use crate::isolated::Running;
use crate::shell::Run;
use crate::{isolated, paths};

const MPI4PY: &str = "4.1.2";
/// The shortest time slice that Linux grants.
const SLICE_NS: u64 = 100_000;
/// How long one test of the whole suite may take. With 8 ranks on one core, over tcp, Open MPI's
/// `testAccumulate` takes 5 minutes on rucx and several times that on UCX.
const LONGEST_TEST: Duration = Duration::from_secs(30 * 60);

/// For each number of ranks, the modules that are quick enough for every run.
const QUICK: [(usize, &str); 3] = [
    (2, r"test_(p2p_\w+|request|rma|rma_nb|threads|dynproc|spawn)\.py"),
    (3, r"test_(p2p_buf|cco_buf|cco_obj|rma_nb|win)\.py"),
    (8, r"test_(p2p_obj|p2p_obj_matched|cco_obj|msgzero)\.py"),
];

/// These only repeat other tests, on another communicator or with more processes.
const REPEATS: [&str; 4] = ["*Self*", "*Dup.*", "*Many.*", "*SpawnMultiple*"];

/// They wait for a window to change, and meanwhile call only `MPI_Win_flush`. On UCX that hangs. On
/// rucx it works, unless Open MPI uses threads, and so flushes another worker than its peers reach.
const POLLING: [&str; 3] = ["*Condition*World.*", "*Mutex*World.*", "*Semaphore*World.*"];

/// The tests that fail on UCX too.
fn broken(peer: Peer) -> Vec<&'static str> {
    match peer {
        // `pml ucx` supports neither.
        Peer::Ompi => {
            [&["*.TestIntercommCreateFromGroups.*", "test_ulfm.*.testRevoke"][..], &POLLING]
                .concat()
        }
        // With `MPIR_CVAR_NOLOCAL`, a rank's message to itself goes past libucp, while its probe
        // for any source asks libucp alone.
        _ => vec!["*World*.testDistgraphcomm"],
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
    let (tools, folder) = (Peer::Ompi.prefix()?.join("bin"), paths::cache("sources")?);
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

#[derive(Clone, Copy)]
enum Tests {
    All,
    Quick(&'static str),
    Polling,
}

pub(super) fn cases(full: bool, on_ucx: bool) -> Vec<Case> {
    let mut cases = Vec::new();
    for (ranks, quick) in QUICK {
        for (peer, transport) in PEERS.into_iter().flat_map(|peer| TRANSPORTS.map(|it| (peer, it)))
        {
            let name = format!("mpi/{}/{transport}/{ranks}", peer.name());
            let case = |name, tests| {
                Case::new(name, move |library| run(library, transport, peer, ranks, tests))
            };
            cases.push(case(name.clone(), if full { Tests::All } else { Tests::Quick(quick) }));
            if full && peer == Peer::Ompi && !on_ucx {
                cases.push(case(name + "/polling", Tests::Polling));
            }
        }
    }
    cases.extend(TRANSPORTS.map(|transport| {
        Case::new(format!("mpi/ompi/{transport}/openshmem"), move |library| {
            openshmem(library, transport)
        })
    }));
    cases
}

/// The launcher, with the options that send all traffic through `libucp`.
pub(super) fn launcher(peer: Peer, ranks: usize) -> Result<Command> {
    let mpiexec = peer.prefix()?.join("bin/mpiexec");
    // A waiting rank yields its core. That brings the awaited one on only if it shares the core.
    let mut launcher = isolated::command(if has_free_cores(ranks) { "env" } else { "taskset" });
    if launcher.get_program() == "taskset" {
        launcher.args(["--cpu-list", &nix::sched::sched_getcpu()?.to_string()]);
    }
    shorten_time_slices(&mut launcher);
    launcher.arg(mpiexec).envs([("OPENBLAS_NUM_THREADS", "1"), ("UCX_MODULES", "cma")]);
    if peer == Peer::Ompi {
        let options = "--allow-run-as-root --map-by :OVERSUBSCRIBE --bind-to none \
                       --mca pml ucx --mca osc ucx --mca btl self --mca coll ^ucc \
                       --mca pml_ucx_tls any --mca pml_ucx_devices any --mca mpi_yield_when_idle 1";
        launcher.args(options.split_whitespace());
    } else {
        launcher.envs([("MPIR_CVAR_CH4_NETMOD", "ucx"), ("MPIR_CVAR_NOLOCAL", "1")]);
    }
    Ok(launcher)
}

/// A yield forfeits the rest of a time slice, so beside busy programs a rank with long ones starves.
/// Linux before 6.12 ignores the request.
#[allow(unsafe_code)]
fn shorten_time_slices(command: &mut Command) {
    let request = || {
        // SAFETY: the structure is plain numbers, and the kernel is told its size.
        unsafe {
            let mut attributes: libc::sched_attr = std::mem::zeroed();
            attributes.size = size_of::<libc::sched_attr>() as u32;
            attributes.sched_nice = libc::getpriority(libc::PRIO_PROCESS, 0);
            attributes.sched_runtime = SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(request) };
}

fn has_free_cores(wanted: usize) -> bool {
    // The fourth field is `RUNNABLE/ALL`, and counts this thread.
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let runnable = load.split([' ', '/']).nth(3).and_then(|count| count.parse().ok()).unwrap_or(1);
    wanted + runnable <= std::thread::available_parallelism().map_or(1, NonZero::get) + 1
}

fn run(
    library: &Library,
    transport: Transport,
    peer: Peer,
    ranks: usize,
    tests: Tests,
) -> Result<()> {
    let mut launcher = launcher(peer, ranks)?;
    launcher.envs(library.variables(transport)).args(["-n", &ranks.to_string()]);
    launcher.arg(peer.prefix()?.join("bin/python")).arg(suite()?);
    launcher.args(["--verbose", "--failfast", "--no-builddir"]);
    let patterns = |flag, list: Vec<&'static str>| list.into_iter().flat_map(move |it| [flag, it]);
    match tests {
        Tests::All => launcher.args(patterns("-x", broken(peer))),
        Tests::Quick(modules) => {
            let mut left_out = [broken(peer), REPEATS.into()].concat();
            // To cancel a send, MPICH passes on a pointer that it never set. After some tests that
            // crashes, on UCX too.
            left_out.extend((peer == Peer::Mpich).then_some("test_p2p_obj.*.testCancel"));
            launcher.args(patterns("-x", left_out)).args(["-i", modules, "--no-numpy"])
        }
        Tests::Polling => launcher.args(patterns("-k", POLLING.into())).args([
            "-i",
            "test_util_sync",
            "--no-numpy",
            "--no-threads",
        ]),
    };
    if (peer, transport) == (Peer::Ompi, Transport::Shm) {
        // It reaches the processes that it spawns by their network addresses alone.
        launcher.env("UCX_TLS", "sm,self,tcp");
    }
    let patience = if matches!(tests, Tests::All) { LONGEST_TEST } else { PATIENCE };
    let ended = Running::start(&mut launcher, patience)?.while_it_prints().wait()?.succeeded()?;
    let last = |start| ended.stderr.lines().rfind(|line| line.starts_with(start));
    let count = last("Ran ").filter(|line| !line.starts_with("Ran 0")).context("no test ran")?;
    println!("{count}: {}", last("OK").unwrap_or_default());
    library.check(ended, transport, ranks)
}

fn openshmem(library: &Library, transport: Transport) -> Result<()> {
    const RANKS: usize = 3;
    let source = paths::root().join("capi/tests/shmem/ring.c");
    let flags = ["-Wl,--no-as-needed", "-loshmem", "-lmpi"];
    let program = Release::Current.compile("shmem_ring", &[source], &flags)?;
    let mut launcher = launcher(Peer::Ompi, RANKS)?;
    launcher.envs(library.variables(transport)).args(["-n", &RANKS.to_string()]).arg(program);
    library.check(start(&mut launcher)?.wait()?, transport, RANKS)
}
