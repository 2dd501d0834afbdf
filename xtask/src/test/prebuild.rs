//! `cargo xtask prebuild`: makes the builds that share nothing with `cargo test --workspace`.
//!
//! None of them takes Cargo's lock on `target/debug`, so CI makes them while the first stages run.

use std::process::ExitCode;

use anyhow::Result;

use super::{cargo, sanitizer};
use crate::{gpu_kit, shell};

/// Builds them in the order of the stages that need them.
pub(crate) fn run() -> Result<ExitCode> {
    shell::build_release(&["rucx-paths"])?;
    gpu_kit::build_release()?;
    cargo::build_loom()?;
    if cargo::missing_for_link().is_empty() {
        cargo::build_link()?;
    }
    sanitizer::prebuild()?;
    Ok(ExitCode::SUCCESS)
}
