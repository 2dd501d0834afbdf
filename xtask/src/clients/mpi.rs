//! The MPIs under `rucx exec`: Open MPI and MPICH with mpi4py's own test suite, Open MPI's OpenSHMEM
//! and UCC, and Intel MPI's benchmarks.

use std::ffi::OsString;
use std::num::NonZero;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::libc;

use super::{
    Case, Library, PATIENCE, PEERS, Release, TRANSPORTS, Transport, UNUSED, folder, start,
};
use crate::install::Peer;
use crate::isolated::{Running, tail};
use crate::paths;
use crate::shell::Run;

/// The size of the jobs besides mpi4py's.
const RANKS: usize = 3;
const OWN_TRANSPORTS: &str = "--mca pml ob1 --mca btl self,sm --mca osc sm";
/// Otherwise MPICH passes nothing to UCX within a host.
pub(super) const ALL_THROUGH_UCX: [(&str, &str); 1] = [("MPIR_CVAR_NOLOCAL", "1")];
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

/// Without these, each number of ranks still runs on both MPIs and on both transports.
const ONLY_IN_FULL: [(Peer, Transport, usize); 6] = [
    (Peer::Ompi, Transport::Tcp, 2),
    (Peer::Mpich, Transport::Shm, 2),
    (Peer::Ompi, Transport::Shm, 3),
    (Peer::Mpich, Transport::Tcp, 3),
    (Peer::Ompi, Transport::Tcp, 8),
    (Peer::Mpich, Transport::Shm, 8),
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
            if !full && ONLY_IN_FULL.contains(&(peer, transport, ranks)) {
                continue;
            }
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
    cases.extend(
        TRANSPORTS
            .map(|transport| {
                Case::new(format!("mpi/ompi/{transport}/ucc"), move |library| {
                    ucc(library, transport)
                })
            })
            .into_iter()
            .flat_map(|case| case.with_control(full)),
    );
    cases.push(Case::new("mpi/ompi/unused", unused));
    for transport in TRANSPORTS.into_iter().filter(|_| full) {
        let case = |peer: Peer| {
            let name = format!("mpi/{}/{transport}", peer.name());
            Case::new(name, move |library| {
                library.check(
                    start(&mut job(library, peer, transport, "")?)?.wait()?,
                    transport,
                    RANKS,
                )
            })
            .needing(peer)
        };
        cases.extend(
            [Peer::Ompi4, Peer::Impi].into_iter().flat_map(|it| case(it).with_control(full)),
        );
    }
    cases
}

/// `rucx exec -- mpiexec`, with options only for sharing this machine's cores.
pub(super) fn launcher(
    library: &Library,
    peer: Peer,
    transport: Transport,
    ranks: usize,
) -> Result<Command> {
    let prefix = peer.prefix()?;
    // A waiting rank yields its core. That brings the awaited one on only if it shares the core.
    let is_crowded = !has_free_cores(ranks);
    let mut launcher = library.exec(if is_crowded { "taskset" } else { "env" }, transport);
    if is_crowded {
        launcher.args(["--cpu-list", &nix::sched::sched_getcpu()?.to_string()]);
    }
    shorten_time_slices(&mut launcher);
    launcher.arg(prefix.join("bin/mpiexec")).env("OPENBLAS_NUM_THREADS", "1");
    if matches!(peer, Peer::Ompi | Peer::Ompi4) {
        let options =
            "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1";
        launcher.args(options.split(' '));
    } else if peer == Peer::Impi {
        // Activating its environment sets these.
        launcher.envs(["LD_LIBRARY_PATH", "FI_PROVIDER_PATH"].map(|it| (it, prefix.join("lib"))));
        launcher.env("I_MPI_ROOT", prefix);
    }
    Ok(launcher)
}

/// A program that runs collectives and fails if they do, with its arguments.
pub(super) fn collectives(peer: Peer) -> Result<Vec<OsString>> {
    let prefix = peer.prefix()?;
    if peer == Peer::Impi {
        // Its package has no headers.
        let arguments =
            "PingPong Allreduce Alltoall Bcast -msglog 19:20 -iter 5 -npmin 9".split(' ');
        let program = prefix.join("bin/IMB-MPI1").into_os_string();
        return Ok([program].into_iter().chain(arguments.map(OsString::from)).collect());
    }
    let program = folder().join(format!("collectives-{}", peer.name()));
    let (mut cc, libraries) = (Command::new("cc"), prefix.join("lib"));
    cc.args(["-Wall", "-Werror", "-isystem"]).arg(prefix.join("include"));
    cc.arg(paths::root().join("capi/tests/mpi/collectives.c")).arg("-o").arg(&program);
    cc.arg("-L").arg(&libraries).arg(format!("-Wl,-rpath,{}", libraries.display()));
    cc.arg("-lmpi").read()?;
    Ok(vec![program.into()])
}

/// Runs [`collectives`] on this host, with the launcher's `options`.
fn job(library: &Library, peer: Peer, transport: Transport, options: &str) -> Result<Command> {
    let mut launcher = launcher(library, peer, transport, RANKS)?;
    launcher.args(options.split_whitespace()).args(["-n", &RANKS.to_string()]);
    launcher.args(collectives(peer)?);
    Ok(launcher)
}

/// With Open MPI on its own transports, all traffic in the log is UCC's.
fn ucc(library: &Library, transport: Transport) -> Result<()> {
    let options = format!("{OWN_TRANSPORTS} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100");
    let ended = start(&mut job(library, Peer::Ompi, transport, &options)?)?.wait()?;
    library.check(ended, transport, RANKS)
}

/// The user's choice of transport is kept, and gets the warning.
fn unused(library: &Library) -> Result<()> {
    let mut job = job(library, Peer::Ompi, Transport::Shm, OWN_TRANSPORTS)?;
    let log = start(&mut job)?.wait()?.succeeded()?.stderr;
    ensure!(matches!(library, Library::Ucx) || log.contains(UNUSED), "no warning: {}", tail(&log));
    Ok(())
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
    let mut launcher = launcher(library, peer, transport, ranks)?;
    launcher.envs(ALL_THROUGH_UCX);
    if peer == Peer::Ompi && !matches!(tests, Tests::Quick(_)) {
        // Otherwise it serves allocated windows on one host itself.
        launcher.args(["--mca", "osc", "ucx"]);
    }
    launcher.args(["-n", &ranks.to_string()]);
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
    let patience = if matches!(tests, Tests::All) { LONGEST_TEST } else { PATIENCE };
    let ended = Running::start(&mut launcher, patience)?.while_it_prints().wait()?.succeeded()?;
    let last = |start| ended.stderr.lines().rfind(|line| line.starts_with(start));
    let count = last("Ran ").filter(|line| !line.starts_with("Ran 0")).context("no test ran")?;
    println!("{count}: {}", last("OK").unwrap_or_default());
    library.check(ended, transport, ranks)
}

fn openshmem(library: &Library, transport: Transport) -> Result<()> {
    let source = paths::root().join("capi/tests/shmem/ring.c");
    let flags = ["-Wl,--no-as-needed", "-loshmem", "-lmpi"];
    let program = Release::Current.compile("shmem_ring", &[source], &flags)?;
    let mut launcher = launcher(library, Peer::Ompi, transport, RANKS)?;
    launcher.args(["-n", &RANKS.to_string()]).arg(program);
    library.check(start(&mut launcher)?.wait()?, transport, RANKS)
}
