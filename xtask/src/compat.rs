//! `cargo xtask compat`: builds and runs an earlier commit's examples, and the Rust in its manual,
//! unchanged against the libraries in this tree.
//!
//! The old `examples` crate replaces today's in a scratch workspace, whose other members are links
//! to this tree's, so their builds are shared. It needs the history, which a shallow clone lacks.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, cargo};
use crate::{isolated, paths};

/// Build and run an earlier commit's examples and doc snippets against this tree
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The commit or tag of a release
    #[arg(default_value = "e1f939a")]
    release: String,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let scratch = paths::target().join("compat");
    let _ = fs::remove_dir_all(&scratch);
    fs::create_dir_all(&scratch)?;
    lay_out(&args.release, &scratch)?;

    let test = |flags: &[&str]| {
        let mut cargo = cargo();
        cargo.args(["test", "--package", "rucx-examples"]).args(flags);
        cargo
    };
    test(&["--no-run"]).current_dir(&scratch).env("CARGO_TARGET_DIR", paths::target()).run()?;
    in_namespace(&test(&["--offline", "--doc"]), &scratch)?;
    let mut count = 0;
    for source in fs::read_dir(scratch.join("release/examples/examples"))? {
        let source = source?.path();
        let name = source.file_stem().context("an example has no name")?;
        in_namespace(&Command::new(paths::target().join("debug/examples").join(name)), &scratch)?;
        count += 1;
    }
    println!("The doc snippets and {count} examples of {} pass unchanged.", args.release);
    Ok(ExitCode::SUCCESS)
}

fn lay_out(release: &str, scratch: &Path) -> Result<()> {
    let archive = scratch.join("release.tar");
    let mut git = Command::new("git");
    git.current_dir(paths::root()).args(["archive", "--prefix=release/", "--output"]).arg(&archive);
    git.args(["--end-of-options", release, "README.md", "docs", "examples"]).read()?;
    // `-m` dates the files today, so that Cargo does not reuse its build of another release.
    Command::new("tar").arg("-xmf").arg(archive).current_dir(scratch).read()?;
    // Cargo tells packages apart by their paths in the workspace, so the old crate needs its own.
    let manifest = fs::read_to_string(paths::root().join("Cargo.toml"))?;
    fs::write(
        scratch.join("Cargo.toml"),
        manifest.replace("\"examples\"", "\"release/examples\""),
    )?;
    // Cargo may rewrite the lock file, so it gets a copy.
    fs::copy(paths::root().join("Cargo.lock"), scratch.join("Cargo.lock"))?;
    for entry in fs::read_dir(paths::root())? {
        let entry = entry?;
        let (name, link) = (entry.file_name(), scratch.join(entry.file_name()));
        if !link.exists() && ![".git", "examples", "target"].iter().any(|it| name == *it) {
            symlink(entry.path(), link)?;
        }
    }
    Ok(())
}

/// Runs `command` in a network namespace of its own.
fn in_namespace(command: &Command, folder: &Path) -> Result<()> {
    let mut unshare = Command::new("unshare");
    unshare.args(isolated::unshare_arguments()?).arg(command.get_program());
    unshare.args(command.get_args()).env("CARGO_TARGET_DIR", paths::target());
    eprintln!("$ {}", command.describe());
    let status = unshare.current_dir(folder).status().context("cannot start `unshare`")?;
    ensure!(status.success(), "`{}` failed ({status})", command.describe());
    Ok(())
}
