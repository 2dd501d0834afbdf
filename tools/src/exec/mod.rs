//! `rucx exec`: runs a program that was built for UCX on rucx's `libucp`.

mod environment;
mod library;
mod process;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::ValueHint;
use rucx_ucs::Config;
use rucx_ucs::config::LogLevel;
use rucx_ucs::usage::{self, Usage, UsageFile};

use self::process::Supervisor;
use crate::child;

/// Run a program that was built for UCX on rucx
///
/// It preloads rucx's libucp, and sets what makes Open MPI, OpenSHMEM, MPICH, Intel MPI and NIXL
/// use it, also for the ranks that a launcher starts on other hosts. A variable that is set already
/// is kept. Signals are passed on, and the exit status is the command's.
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  rucx exec -- mpirun -n 4 ./app\n  rucx exec -- vllm serve MODEL"
)]
pub(crate) struct Args {
    /// The libucp to preload, instead of the one that was installed with this command
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: &Args, config: &Config) -> Result<ExitCode> {
    // If this runs under another `rucx exec`, the reports come here, and so the warning is ours.
    usage::report(Usage::Worker);
    let library = library::find(args.library.as_deref())?;
    let supervisor = Supervisor::new()?;
    // Without a folder for temporary files, only the warning is lost.
    let usage = UsageFile::create().ok();

    let program = &args.command[0];
    let mut command = child::command(program);
    environment::prepare(&mut command, &args.command[1..], &library, config);
    command.envs(usage.as_ref().map(|file| (usage::VARIABLE, file.path())));
    let ended = match command.spawn() {
        Ok(child) => supervisor.wait(child)?,
        Err(error) => {
            note!("rucx: cannot start {program:?}: {error}");
            // The statuses of a shell.
            return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
        }
    };

    // A process that is still running may yet use the library.
    let is_over = ended.status.code().is_some() && !ended.has_survivors;
    let wants_warnings = !matches!(config.log_level(), LogLevel::Off | LogLevel::Error);
    if usage.is_some_and(|file| went_unused(&file)) && is_over && wants_warnings {
        note!(
            "rucx: warning: {program:?} ended, and none of its processes on this host used rucx's \
             libucp. It may be built without UCX, link it statically, or be set to use another \
             transport."
        );
    }
    Ok(process::end_likewise(ended.status))
}

fn went_unused(file: &UsageFile) -> bool {
    let ran_elsewhere = file.has(Usage::Launcher) && !file.has(Usage::Rank);
    file.exists() && !file.has(Usage::Worker) && !ran_elsewhere
}
