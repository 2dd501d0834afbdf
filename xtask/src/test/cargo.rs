//! The stages that run what Cargo builds: tests, doc tests, examples and loom's models.

use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::job::{Job, Kind};
use super::{Run, guest, unprivileged};
use crate::{install, paths, shell};

/// The examples that are run again, and on which transports.
const ON_OTHER_TRANSPORTS: &[(&str, &[&str])] = &[
    ("tag_hello", &["tcp", "rc", "ud"]),
    ("rma_counter", &["tcp", "rc"]),
    ("tokio_echo", &["tcp", "rc"]),
    ("am_pingpong", &["tcp", "rc", "ud"]),
    ("uct_hello", &["tcp", "rc", "ud"]),
    ("rdma_signal", &["tcp", "rc"]),
    ("collectives", &["tcp"]),
    ("parameter_server", &["tcp"]),
    ("training_step", &["tcp"]),
    ("engine_pair", &["shm", "tcp", "roce:host"]),
];

/// The suites that have tests with `heavy` in their names, and their packages.
const WITH_HEAVY_TESTS: &[(&str, &str)] = &[("scenarios", "rucx-scenarios"), ("ucp", "rucx-ucp")];

pub(super) fn tests(run: &mut Run) -> Result<()> {
    for artifact in build(shell::cargo().args(selection(run)))? {
        let job = artifact.harness().args([&run.args.filter]);
        if artifact.name() == "scenarios" {
            unprivileged::execute(run, &job)?;
        } else if artifact.profile.test {
            run.execute(&job);
        }
    }
    Ok(())
}

/// Runs the tests that have `heavy` in their names again: optimised, at full size, one at a time.
pub(super) fn heavy(run: &mut Run) -> Result<()> {
    let suites: Vec<_> = WITH_HEAVY_TESTS.iter().filter(|suite| run.covers(suite.1)).collect();
    if suites.is_empty() {
        return Ok(());
    }
    let mut cargo = shell::cargo();
    cargo.args(["test", "--profile", "heavy"]);
    cargo.args(suites.iter().flat_map(|(suite, package)| ["--test", suite, "--package", package]));
    for artifact in build(&mut cargo)? {
        let is_chosen = |test: &String| test.contains("heavy") && test.contains(&run.args.filter);
        let tests: Vec<_> = artifact.tests()?.into_iter().filter(is_chosen).collect();
        if tests.is_empty() {
            continue;
        }
        let job = artifact.harness().env("TESTKIT_HEAVY", "1").env("RUST_TEST_THREADS", "1");
        let job = Job { name: format!("{} (heavy)", job.name), ..job.only(tests) };
        // The guest is too slow for full sizes, and runs the small ones.
        for test in run.report.record(&job, &job.run(), guest::can_help) {
            let reason = "the full size needs a real adapter; needs hardware: two RDMA ports";
            run.report.skip(format!("{}: {test}", job.name), reason);
        }
    }
    Ok(())
}

pub(super) fn doc_tests(run: &mut Run) -> Result<()> {
    let job = Job::new("doc tests", Kind::Harness, shell::cargo().get_program());
    run.execute(&job.args(selection(run)).args(["--doc", "--", &run.args.filter]));
    Ok(())
}

pub(super) fn examples(run: &mut Run) -> Result<()> {
    for artifact in build(shell::cargo().args(selection(run)))? {
        let name = &artifact.target.name;
        if !artifact.is_example() || !name.contains(&run.args.filter) {
            continue;
        }
        run.execute(&artifact.example(&[]));
        let rows = ON_OTHER_TRANSPORTS.iter().filter(|row| row.0 == name);
        for &transport in rows.flat_map(|row| row.1) {
            let job = artifact.example(&["--transport", transport]);
            match transport {
                "rc" | "ud" | "roce:host" => run.for_guest.push(job),
                _ => run.execute(&job),
            }
        }
    }
    Ok(())
}

/// Runs uct's unit tests that have `loom` in their names, with loom's atomics in place of std's.
pub(super) fn loom(run: &mut Run) -> Result<()> {
    if !run.covers("rucx-uct") || !run.args.filter.is_empty() {
        return Ok(());
    }
    for artifact in build_loom()? {
        let job = artifact.harness().args(["loom"]);
        let output = job.run();
        ensure!(!output.stdout.contains("running 0 tests"), "no test has `loom` in its name");
        run.report.record(&job, &output, |_| false);
    }
    Ok(())
}

pub(super) fn build_loom() -> Result<Vec<Artifact>> {
    let mut cargo = shell::cargo();
    cargo.args(["test", "--package", "rucx-uct", "--lib"]);
    // Other flags would make Cargo throw the ordinary build away.
    cargo.env("RUSTFLAGS", "--cfg loom").env("CARGO_TARGET_DIR", paths::target().join("loom"));
    build(&mut cargo)
}

/// Runs the tests of `sys` with libibverbs linked through `ibverbs-sys`.
pub(super) fn link(run: &mut Run) -> Result<()> {
    if !run.covers("rucx-sys") || !run.args.filter.is_empty() {
        return Ok(());
    }
    let missing = missing_for_link();
    if !missing.is_empty() {
        let reason = format!("ibverbs-sys cannot be built; `apt-get install {missing}`");
        run.report.skip("sys/linked".into(), &reason);
        return Ok(());
    }
    for artifact in build_link()? {
        run.execute(&artifact.harness());
    }
    Ok(())
}

/// The Debian packages that the feature `link` needs and this machine lacks.
pub(super) fn missing_for_link() -> String {
    install::missing_debian(install::LINK_PACKAGES).join(" ")
}

pub(super) fn build_link() -> Result<Vec<Artifact>> {
    let mut cargo = shell::cargo();
    cargo.args(["test", "--package", "rucx-sys", "--features", "link", "--test", "linked"]);
    // CI runs clippy on the feature in this folder too, so that rdma-core is built once.
    build(cargo.env("CARGO_TARGET_DIR", paths::target().join("link")))
}

/// `test`, for the packages that were asked for.
pub(super) fn selection(run: &Run) -> Vec<String> {
    let packages = run.args.package.iter().map(|name| format!("--package={name}"));
    let everything = run.args.package.is_empty().then(|| "--workspace".to_owned());
    ["test".to_owned()].into_iter().chain(packages).chain(everything).collect()
}

/// Builds what a `cargo test` command would run, and lists the executables.
pub(super) fn build(cargo_test: &mut Command) -> Result<Vec<Artifact>> {
    cargo_test.args(["--no-run", "--message-format=json-render-diagnostics"]);
    let mut cargo = cargo_test.stdout(Stdio::piped()).spawn()?;
    let lines = std::io::BufRead::lines(BufReader::new(cargo.stdout.take().expect("it is piped")));
    // Messages about anything but an executable lack a field.
    let mut artifacts: Vec<Artifact> =
        lines.map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok()).collect();
    ensure!(cargo.wait()?.success(), "the build failed");
    artifacts.sort_by_key(|each| (each.manifest_path.clone(), each.target.name.clone()));
    Ok(artifacts)
}

/// An executable, as Cargo describes it.
#[derive(Debug, Deserialize)]
pub(super) struct Artifact {
    executable: PathBuf,
    manifest_path: PathBuf,
    target: Target,
    profile: Profile,
}

#[derive(Debug, Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

#[derive(Debug, Deserialize)]
struct Profile {
    test: bool,
}

impl Artifact {
    /// The name of its target.
    pub(super) fn name(&self) -> &str {
        &self.target.name
    }

    fn folder(&self) -> &Path {
        self.manifest_path.parent().expect("a manifest is in a folder")
    }

    /// The name of its package's folder.
    pub(super) fn package(&self) -> String {
        self.folder().file_name().unwrap_or_default().display().to_string()
    }

    pub(super) fn is_example(&self) -> bool {
        self.target.kind == ["example"]
    }

    /// Runs it as an example.
    pub(super) fn example(&self, arguments: &[&str]) -> Job {
        let title = [&["example", self.name()], arguments].concat().join(" ");
        Job::new(title, Kind::Program, &self.executable).args(arguments.iter().copied())
    }

    /// The names of its tests.
    pub(super) fn tests(&self) -> Result<Vec<String>> {
        if !self.profile.test {
            return Ok(Vec::new());
        }
        let listing = Command::new(&self.executable).args(["--list", "--format=terse"]).output()?;
        ensure!(listing.status.success(), "{} cannot list its tests", self.target.name);
        let listing = String::from_utf8(listing.stdout)?;
        Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(Into::into).collect())
    }

    /// Runs a test binary as Cargo would: in its package's folder.
    pub(super) fn harness(&self) -> Job {
        let (folder, package) = (self.folder(), self.package());
        let job =
            Job::new(format!("{package}/{}", self.target.name), Kind::Harness, &self.executable);
        Job { folder: folder.into(), ..job.env("CARGO_MANIFEST_DIR", folder.to_string_lossy()) }
    }
}
