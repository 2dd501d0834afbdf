//! `cargo xtask soak`: builds the program in `testing/soak`, and runs it.

use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::paths;
use crate::shell::{self, Run};

/// Run checked traffic on every layer, while peers are killed, stopped and cut off
#[derive(Debug, clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    /// The soak's own options, which `--help` lists
    #[arg(allow_hyphen_values = true)]
    options: Vec<String>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    shell::cargo().args(["build", "--profile", "heavy", "--package", "rucx-soak"]).run()?;
    Command::new(paths::target().join("heavy/rucx-soak")).args(&args.options).run()?;
    Ok(ExitCode::SUCCESS)
}
