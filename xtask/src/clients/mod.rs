//! `cargo xtask clients`: programs that were built for UCX, run as they are on our `libucp`.
//!
//! An MPI can fall back to its own transport in silence, so a case passes only if rucx's log shows
//! that each process sent its traffic over the transport under test.

mod api;
mod examples;
mod gpu;
mod hosts;
mod loading;
mod mixed;
mod mpi;
mod perftest;
mod python;
mod release;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub(crate) use self::api::program as api_tests;
pub(crate) use self::gpu::Driver;
use self::release::Release;
use crate::install::{self, Peer};
use crate::isolated::{self, Ended, Running};
use crate::shell::{build_debug, build_release};
use crate::{dist, paths};

/// The Debian packages that the cases need.
pub(crate) const PACKAGES: &[&str] = &["binutils", "gcc", "iproute2", "libucx-dev", "ucx-utils"];
pub(crate) const PEERS: [Peer; 2] = [Peer::Ompi, Peer::Mpich];
/// How long a program may print nothing.
const PATIENCE: Duration = Duration::from_secs(240);
/// What `rucx exec` warns of.
const UNUSED: &str = "none of its processes on this host used rucx's libucp";

/// Run UCX's tools and examples, the MPIs, UCC, NIXL, UCXX, Dask and the C tests on libucp
#[derive(Debug, clap::Args)]
#[command(after_help = "Example: cargo xtask clients --full mpich/shm")]
pub(crate) struct Args {
    /// Run only the cases whose names contain one of these
    filters: Vec<String>,
    /// Run all of mpi4py's suite in every combination, Open MPI 4, Intel MPI and vLLM, and the
    /// controls on UCX
    #[arg(long)]
    full: bool,
    /// Run the cases on UCX itself, for comparison
    #[arg(long)]
    ucx: bool,
    /// Use this build of libucp instead of making one, and the `rucx` beside it if there is one
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// Name the cases and stop
    #[arg(long)]
    list: bool,
    /// This process runs in the network namespace that its parent made
    #[arg(long, hide = true)]
    isolated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Transport {
    Shm,
    Tcp,
}

const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Shm { "shm" } else { "tcp" })
    }
}

type Body = Rc<dyn Fn(&Library) -> Result<()>>;

struct Case {
    name: String,
    run: Body,
    /// What it needs besides [`PEERS`].
    peer: Option<Peer>,
}

impl Case {
    fn new(name: impl Into<String>, run: impl Fn(&Library) -> Result<()> + 'static) -> Self {
        Self { name: name.into(), run: Rc::new(run), peer: None }
    }

    fn needing(self, peer: Peer) -> Self {
        Self { peer: Some(peer), ..self }
    }

    /// This case and, if `full`, the same on UCX, which shows whether a failure is rucx's.
    fn with_control(self, full: bool) -> impl Iterator<Item = Self> {
        let run = self.run.clone();
        let control = Self::new(format!("{}/on_ucx", self.name), move |_| run(&Library::Ucx));
        let control = Self { peer: self.peer, ..control };
        [self].into_iter().chain(full.then_some(control))
    }
}

/// The `libucp` that programs run on.
enum Library {
    Rucx(PathBuf),
    Ucx,
}

impl Library {
    /// The variables that make a program use this library and transport.
    fn variables(&self, transport: Transport) -> Vec<(&'static str, &OsStr)> {
        let variables: &[_] = match (self, transport) {
            (_, Transport::Tcp) => &[("UCX_TLS", "tcp,self")],
            (Self::Rucx(_), Transport::Shm) => &[("UCX_TLS", "sm,self")],
            // UCX needs tcp for its listeners, and leaves shared memory out if errors are handled.
            (Self::Ucx, Transport::Shm) => {
                &[("UCX_TLS", "sm,self,tcp"), ("UCX_MM_ERROR_HANDLING", "y")]
            }
        };
        let mut variables: Vec<_> =
            variables.iter().map(|&(name, value)| (name, value.as_ref())).collect();
        if let Self::Rucx(path) = self {
            variables
                .extend([("LD_PRELOAD", path.as_os_str()), ("RUCX_LOG_LEVEL", "info".as_ref())]);
        }
        variables
    }

    fn command(&self, program: impl AsRef<OsStr>, transport: Transport) -> Command {
        let mut command = isolated::command(program);
        // UCX's hooks on `mmap` and its search for GPUs and adapters only slow the start.
        command
            .envs(self.variables(transport))
            .envs([("UCX_MEM_EVENTS", "n"), ("UCX_MODULES", "cma")]);
        command
    }

    /// `rucx exec -- PROGRAM`. On rucx nothing else is set but the log's level and, for tcp, the
    /// transport. On UCX, the program gets the same settings without the preload.
    fn exec(&self, program: impl AsRef<OsStr>, transport: Transport) -> Command {
        let mut rucx = isolated::command(folder().join("bin/rucx"));
        rucx.arg("exec");
        match self {
            Self::Rucx(library) => {
                rucx.arg("--library").arg(library).arg("--").env("RUCX_LOG_LEVEL", "info");
                rucx.envs((transport == Transport::Tcp).then_some(("UCX_TLS", "tcp,self")));
            }
            Self::Ucx => {
                rucx.args(["--", "env", "LD_PRELOAD="]).env("RUCX_LOG_LEVEL", "error");
                rucx.envs(self.variables(transport)).env("UCX_MODULES", "cma");
            }
        }
        rucx.arg(program);
        rucx
    }

    /// Checks that a program succeeded, and that this many of its processes used the transport.
    fn check(&self, ended: Ended, transport: Transport, processes: usize) -> Result<()> {
        let log = ended.succeeded()?.stderr;
        let found = processes_with_traffic(&log, transport);
        ensure!(
            matches!(self, Self::Ucx) || found >= processes,
            "rucx carried traffic over {transport} in {found} of {processes} processes:\n{}",
            isolated::tail(&log)
        );
        Ok(())
    }
}

/// Reads lines such as `rucx[7] INFO: traffic over shm: sent=1 received=0`.
fn processes_with_traffic(log: &str, transport: Transport) -> usize {
    let marker = format!("] INFO: traffic over {transport}:");
    let lines = log.lines().filter_map(|line| line.split_once(&marker));
    let used = lines.filter(|(_, counters)| counters.contains(|c| matches!(c, '1'..='9')));
    used.filter_map(|(start, _)| Some(start.rsplit_once("rucx[")?.1)).collect::<BTreeSet<_>>().len()
}

fn start(command: &mut Command) -> Result<Running> {
    Running::start(command, PATIENCE).map(Running::while_it_prints)
}

/// A port that no earlier case has left in use.
fn new_port() -> u16 {
    static NEXT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(14_000);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

/// Installs what the cases need.
pub(crate) fn install_peers() -> Result<()> {
    install::debian(PACKAGES)?;
    PEERS.into_iter().try_for_each(|peer| peer.install().map(drop))?;
    mpi::download_suite()
}

fn folder() -> PathBuf {
    paths::target().join("clients")
}

/// Builds the library and the command, and installs them as `cargo xtask dist` does, out of a later build's way.
pub(crate) fn build_library() -> Result<PathBuf> {
    // The command only starts the programs, and optimising it would take minutes.
    build_debug(&["rucx"])?;
    build_release(&[])?;
    let target = paths::target();
    dist::install(&target.join("debug/rucx"), &target.join("release/libucp.so"), &folder())
}

/// Does what needs the network, which the cases have none of.
fn prepare(cases: &[Case], library: Option<&Path>) -> Result<()> {
    install_peers()?;
    cases.iter().filter_map(|case| case.peer).try_for_each(|peer| peer.install().map(drop))?;
    if cases.iter().any(|case| case.peer == Some(Peer::Vllm)) {
        python::download_model()?;
    }
    gpu::prepare(cases)?;
    let Some(library) = library else { return build_library().map(drop) };
    let built = library.parent().unwrap_or(library);
    let is_installed = folder().join("bin/rucx").is_file();
    if built.join("rucx").is_file() {
        dist::install(&built.join("rucx"), library, &folder())?;
    } else if !is_installed {
        build_library()?;
    }
    Ok(())
}

fn cases(full: bool, on_ucx: bool) -> Vec<Case> {
    let (mixed, gpu) = if on_ucx { Default::default() } else { (mixed::cases(), gpu::cases(full)) };
    let groups = [
        api::cases(),
        loading::cases(),
        perftest::cases(),
        examples::cases(),
        mixed,
        gpu,
        mpi::cases(full, on_ucx),
        hosts::cases(full),
        python::cases(full),
    ];
    let is_repeat = |case: &Case| on_ucx && case.name.ends_with("/on_ucx");
    groups.into_iter().flatten().filter(|case| !is_repeat(case)).collect()
}

#[cfg(test)]
pub(crate) fn names() -> impl Iterator<Item = String> {
    cases(false, false).into_iter().map(|case| case.name)
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let mut cases = cases(args.full, args.ucx);
    cases.retain(|case| {
        args.filters.is_empty() || args.filters.iter().any(|it| case.name.contains(it))
    });
    if args.list {
        cases.iter().for_each(|case| println!("{}", case.name));
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(!cases.is_empty(), "no case matches; `cargo xtask clients --list` names them");
    if !args.isolated {
        prepare(&cases, args.library.as_deref())?;
        return isolated::rerun();
    }
    let built = folder().join("lib/libucp.so.0");
    let library = if args.ucx {
        Library::Ucx
    } else {
        Library::Rucx(existing(args.library.as_ref().unwrap_or(&built))?)
    };

    // The form of Rust's test harness, which `cargo xtask test` reads.
    let mut failed = 0;
    for case in &cases {
        let started = Instant::now();
        let outcome = (case.run)(&library).inspect_err(|error| eprintln!("{error:#}"));
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        println!("test {} ... {verdict} ({:.1?})", case.name, started.elapsed());
        failed += usize::from(outcome.is_err());
    }
    let verdict = if failed == 0 { "ok" } else { "FAILED" };
    println!("test result: {verdict}. {} passed; {failed} failed", cases.len() - failed);
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn existing(path: &Path) -> Result<PathBuf> {
    path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_traffic_on_the_transport_counts_and_each_process_once() {
        let log = "..rucx[1] INFO: traffic over shm: sent=10 received=0\n\
                   rucx[1] INFO: traffic over shm: sent=1 received=0\n\
                   rucx[2] INFO: traffic over shm: sent=0 received=0\n\
                   rucx[3] INFO: traffic over self: sent=5 received=5";
        assert_eq!(TRANSPORTS.map(|transport| processes_with_traffic(log, transport)), [1, 0]);
    }
}
