//! `cargo xtask soak`: builds the program in `testing/soak`, and runs it.

use std::path::PathBuf;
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
    Command::new(build("heavy")?).args(&args.options).run()?;
    Ok(ExitCode::SUCCESS)
}

/// Builds the soak in one of Cargo's profiles, and says where it is.
pub(crate) fn build(profile: &str) -> Result<PathBuf> {
    shell::cargo().args(["build", "--profile", profile, "--package", "rucx-soak"]).run()?;
    Ok(paths::target().join(if profile == "dev" { "debug" } else { profile }).join("rucx-soak"))
}
