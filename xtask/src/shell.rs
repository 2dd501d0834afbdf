//! Running other programs, with errors that say which one failed and how.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Ways to run a [`Command`] that treat a non-zero exit as an error.
pub(crate) trait Run {
    /// Prints the command, then runs it with our standard output and error.
    fn run(&mut self) -> Result<()>;

    /// Runs the command silently and returns its standard output, trimmed.
    fn read(&mut self) -> Result<String>;

    /// The program and its arguments, for people to read.
    fn describe(&self) -> String;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let command = self.describe();
        eprintln!("$ {command}");
        let status = self.status().with_context(|| format!("cannot start `{command}`"))?;
        ensure!(status.success(), "`{command}` failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let command = self.describe();
        let output = self
            .stdin(Stdio::null())
            .output()
            .with_context(|| format!("cannot start `{command}`"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{command}` failed ({}): {complaint}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    fn describe(&self) -> String {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
    }
}

/// The Cargo that started us, to be run in the workspace's top folder.
pub(crate) fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(crate::paths::root());
    cargo
}

/// Runs `task` in an xtask that is built with the feature of the same name.
#[cfg(not(all(feature = "api", feature = "bindgen")))]
pub(crate) fn rerun_with_feature(task: &str, check: bool) -> Result<std::process::ExitCode> {
    let mut cargo = cargo();
    cargo.args(["run", "--quiet", "--package", "xtask", "--features", task, "--", task]);
    let status = cargo.args(check.then_some("--check")).status()?;
    Ok(u8::from(!status.success()).into())
}

/// Builds the binaries of these names, and the examples, in the dev profile.
pub(crate) fn build_debug(binaries: &[&str]) -> Result<()> {
    // With the whole workspace and its examples, every crate gets the features that it has in
    // `cargo test --workspace`, and is not compiled again.
    let mut cargo = cargo();
    cargo.args(["build", "--workspace", "--examples"]);
    cargo.args(binaries.iter().flat_map(|name| ["--bin", name])).run()
}

/// Builds `libucp` and the binaries of these names, in the release profile.
pub(crate) fn build_release(binaries: &[&str]) -> Result<()> {
    let mut cargo = cargo();
    // The same packages each time, so that their dependencies get the same features.
    cargo.args("build --release -p rucx -p rucx-bench -p rucx-capi --lib".split(' '));
    cargo.args(binaries.iter().flat_map(|name| ["--bin", name])).run()
}

/// Builds the Python package's extension module, as `target/release/librucx_python.so`.
pub(crate) fn build_python_extension() -> Result<()> {
    cargo().args("build --release -p rucx-python --features extension".split(' ')).run()
}
