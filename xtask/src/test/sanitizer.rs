//! The stage that runs tests under AddressSanitizer.
//!
//! The build has `--cfg fuzzing`, which brings the fuzz targets in, shows the sanitizer the copies
//! that are written in assembly, and frees the buffers that would be recycled. Every process writes
//! its reports to one folder, so a fault counts even in a child whose death a test expects.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Run;
use super::cargo::{Artifact, build};
use super::job::{Job, Kind};
use crate::install::Peer;
use crate::paths;
use crate::shell::{self, Run as _};

/// The quick part: a package, one of its test targets, and what the names of the tests contain.
const QUICK: &[(&str, &str, &str)] = &[
    ("rucx-ucp", "ucp", "futures::"),
    ("rucx-ucc", "jobs", "dropped"),
    ("rucx-xfer", "engine", "drop"),
];

/// With `--full`, all the tests of these.
const FULL: &[&str] =
    &["rucx-ucs", "rucx-sys", "rucx-uct", "rucx-ucp", "rucx-ucc", "rucx-xfer", "rucx-indexer"];

/// Tests that are left out, because they count what this build changes: allocations, resident
/// memory and system calls.
const LEFT_OUT: &[&str] = &["costs::", "pool::tests::blocks_are_reused"];

/// Tests leak and fault on purpose, and ask for more memory than there is.
const OPTIONS: &str = "detect_leaks=0:handle_segv=0:handle_sigbus=0:handle_sigfpe=0:\
                       allocator_may_return_null=1:detect_stack_use_after_return=1";

struct Sanitizer {
    host: String,
    runtime: PathBuf,
    folder: PathBuf,
    reports: PathBuf,
}

pub(super) fn run(run: &mut Run) -> Result<()> {
    let Some(sanitizer) = Sanitizer::find()? else {
        let reason = "this Rust has no runtime for it; install a toolchain with rustup";
        run.report.skip("the tests under AddressSanitizer".into(), reason);
        return Ok(());
    };
    fs::create_dir_all(&sanitizer.reports)?;
    sanitizer.take_reports()?;
    for artifact in sanitizer.build_fuzz_targets()? {
        sanitizer.prove(&artifact)?;
        if run.covers("rucx-fuzz") {
            sanitizer.test(run, &artifact, |test| test != "canary")?;
        }
    }
    if run.args.full { sanitizer.everything(run) } else { sanitizer.quick_part(run) }
}

/// Builds what [`run`] needs without `--full`.
pub(super) fn prebuild() -> Result<()> {
    if let Some(sanitizer) = Sanitizer::find()? {
        sanitizer.build_fuzz_targets()?;
        sanitizer.build_quick_part(QUICK)?;
    }
    Ok(())
}

impl Sanitizer {
    fn find() -> Result<Option<Self>> {
        let ask = |what| Command::new("rustc").args(["--print", what]).read();
        let mut libraries = fs::read_dir(ask("target-libdir")?)?.flatten().map(|file| file.path());
        let Some(runtime) = libraries.find(|file| file.to_string_lossy().ends_with("_rt.asan.a"))
        else {
            return Ok(None);
        };
        let folder = paths::target().join("sanitizer");
        let reports = folder.join("reports");
        Ok(Some(Self { host: ask("host-tuple")?, runtime, folder, reports }))
    }

    fn cargo(&self, verb: &str, packages: &[&str]) -> Command {
        let mut cargo = shell::cargo();
        // Naming the target keeps the sanitizer out of build scripts and macros.
        cargo.args([verb, "--target", &self.host]);
        cargo.args(packages.iter().flat_map(|package| ["--package", package]));
        cargo.env("RUSTFLAGS", "-Zsanitizer=address --cfg fuzzing").env("RUSTC_BOOTSTRAP", "1");
        cargo.env("CARGO_TARGET_DIR", &self.folder);
        cargo
    }

    fn build_fuzz_targets(&self) -> Result<Vec<Artifact>> {
        build(self.cargo("test", &["rucx-fuzz"]).args(["--lib", "--no-default-features"]))
    }

    fn build_quick_part(&self, rows: &[(&str, &str, &str)]) -> Result<Vec<Artifact>> {
        let mut cargo = self.cargo("test", &Vec::from_iter(rows.iter().map(|row| row.0)));
        build(cargo.args(rows.iter().flat_map(|row| ["--test", row.1])))
    }

    fn quick_part(&self, run: &mut Run) -> Result<()> {
        let rows: Vec<_> = QUICK.iter().copied().filter(|row| run.covers(row.0)).collect();
        if rows.is_empty() {
            return Ok(());
        }
        for artifact in self.build_quick_part(&rows)? {
            let row = rows
                .iter()
                .find(|row| row.1 == artifact.name())
                .context("Cargo built a test target that was not asked for")?;
            let needs_rdma = |test: &str| test.split("::").any(|part| part == "rc" || part == "ud");
            let count = self.test(run, &artifact, |it| it.contains(row.2) && !needs_rdma(it))?;
            ensure!(count > 0 || !run.args.filter.is_empty(), "{} has no test {}", row.0, row.2);
        }
        Ok(())
    }

    fn everything(&self, run: &mut Run) -> Result<()> {
        let packages: Vec<_> = FULL.iter().copied().filter(|package| run.covers(package)).collect();
        if !packages.is_empty() {
            let mut cargo = self.cargo("test", &packages);
            for artifact in build(cargo.args(["--tests", "--no-default-features"]))? {
                self.test(run, &artifact, |test| !LEFT_OUT.iter().any(|it| test.contains(it)))?;
            }
        }
        if run.covers("rucx-capi") { self.c_tests(run) } else { Ok(()) }
    }

    /// Runs those of a target's tests that are `wanted`, and counts them.
    fn test(
        &self,
        run: &mut Run,
        target: &Artifact,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<usize> {
        let mut tests = target.tests()?;
        tests.retain(|test| wanted(test) && test.contains(&run.args.filter));
        let count = tests.len();
        if count > 0 {
            self.execute(run, target.harness().only(tests))?;
        }
        Ok(count)
    }

    /// The C tests, themselves instrumented and linked to the runtime that `libucp` expects.
    fn c_tests(&self, run: &mut Run) -> Result<()> {
        let Some(ucx) = Peer::Ompi.find() else {
            let reason = "UCX's headers are not installed; `cargo xtask install ompi`";
            run.report.skip("the C tests under AddressSanitizer".into(), reason);
            return Ok(());
        };
        self.cargo("build", &["rucx-capi"]).run()?;
        let [object, program, library] =
            ["api_tests.o", "api_tests", "libucp.so.0"].map(|name| self.folder.join(name));
        fs::copy(self.folder.join(&self.host).join("debug/libucp.so"), &library)?;
        let files = fs::read_dir(paths::root().join("capi/tests/c"))?.flatten().map(|it| it.path());
        let mut compile = Command::new("cc");
        compile.args(["-g", "-fsanitize=address", "-r", "-isystem"]).arg(ucx.join("include"));
        compile.args(files.filter(|file| file.extension() == Some(OsStr::new("c"))));
        compile.arg("-o").arg(&object).read()?;
        let mut link = Command::new("cc");
        link.args(["-rdynamic", "-Wl,-rpath,$ORIGIN,--whole-archive"]).arg(&self.runtime);
        link.arg("-Wl,--no-whole-archive").args([&object, &library]).args(["-lm", "-lgcc_s"]);
        link.arg("-o").arg(&program).read()?;
        for transports in ["sm,self", "tcp,self"] {
            let job = Job::new(format!("C tests over {transports}"), Kind::Harness, &program);
            let job = job.args([&run.args.filter]).env("UCX_TLS", transports);
            self.execute(run, job.env("UCX_NET_DEVICES", "lo"))?;
        }
        Ok(())
    }

    /// Checks that a write to freed memory, through rucx's own copy, is reported.
    fn prove(&self, fuzz_targets: &Artifact) -> Result<()> {
        self.watched(fuzz_targets.harness().args(["--ignored", "--exact", "canary"])).run();
        let is_caught = self.take_reports()?.contains("heap-use-after-free");
        ensure!(is_caught, "the sanitizer has missed a write to freed memory");
        println!("The sanitizer has caught the canary.");
        Ok(())
    }

    fn execute(&self, run: &mut Run, job: Job) -> Result<()> {
        let job = self.watched(job);
        run.execute(&job);
        let reports = self.take_reports()?;
        if reports.contains("ERROR: AddressSanitizer") {
            eprintln!("{reports}");
            run.report.fail(format!("{}: the sanitizer has reported a fault", job.name));
        }
        Ok(())
    }

    fn watched(&self, job: Job) -> Job {
        let options = format!("{OPTIONS}:log_path='{}'", self.reports.join("process").display());
        Job { name: format!("{} (sanitized)", job.name), ..job.env("ASAN_OPTIONS", options) }
    }

    fn take_reports(&self) -> Result<String> {
        let take = |file: &Path| {
            fs::read_to_string(file).and_then(|it| fs::remove_file(file).map(|()| it))
        };
        fs::read_dir(&self.reports)?.map(|file| Ok(take(&file?.path())?)).collect()
    }
}
