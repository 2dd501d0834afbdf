//! `rucx completions`: prints the script with which a shell completes this command.

use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;

/// Print the script that completes rucx's commands and flags in a shell
#[derive(Debug, clap::Args)]
#[command(after_help = "Example: source <(rucx completions bash)")]
pub(crate) struct Args {
    /// The shell
    shell: Shell,
}

pub(crate) fn run(args: &Args, mut command: clap::Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "rucx", &mut script);
    say!("{}", String::from_utf8(script)?.trim_end());
    Ok(ExitCode::SUCCESS)
}
