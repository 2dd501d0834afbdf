//! `cargo xtask gpu-kit`: packs the device tests and the GPU benchmarks for a host that has a GPU,
//! but no Rust and no network.
//!
//! Tests are found by the rules in [`test_filter`]. Any other program is a line in [`assemble`] and
//! a step in `run.sh`.

#[cfg(test)]
mod tests;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::bench::programs;
use crate::install::Peer;
use crate::shell::{self, Run};
use crate::{clients, paths};

const NAME: &str = "gpu-kit";
const SCRIPT: &str = include_str!("run.sh");
const RELEASE_PROGRAMS: &[&str] = &["rucx-bench-gpu", "rucx-gpu-all-reduce"];
/// What UCX needs to move GPU memory on one host.
const UCX_LIBRARIES: &[&str] = &[
    "libucp",
    "libuct",
    "libucs",
    "libucm",
    "ucx/libuct_cma",
    "ucx/libuct_cuda",
    "ucx/libucm_cuda",
];
const MOST_BYTES: u64 = 50 << 20;

/// Pack the device tests and the GPU benchmarks into target/gpu-kit.tar.gz
#[derive(Debug, clap::Args)]
#[command(after_help = "Example: cargo xtask gpu-kit --run -- --stand-in ucp")]
pub(crate) struct Args {
    /// Then unpack it outside the checkout, and run it
    #[arg(long)]
    run: bool,
    /// The arguments of the kit's script
    #[arg(last = true, requires = "run")]
    arguments: Vec<String>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let (folder, archive) = (paths::target().join(NAME), paths::target().join("gpu-kit.tar.gz"));
    let _ = fs::remove_dir_all(&folder);
    assemble(&folder)?;
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "-czf"]).arg(&archive).arg("-C").arg(paths::target());
    tar.arg(NAME).read()?;
    let bytes = fs::metadata(&archive)?.len();
    let size = format!("{} has {:.1} MiB", archive.display(), bytes as f64 / f64::from(1 << 20));
    ensure!(bytes < MOST_BYTES, "{size}, and the limit is {} MiB", MOST_BYTES >> 20);
    println!("{size}");
    if args.run {
        unpack_and_run(&archive, &args.arguments)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Which tests of a test executable the kit runs: `all`, or those with this word in their names.
fn test_filter(package: &str, target: &Target) -> Option<&'static str> {
    match (package, target.kind[0].as_str()) {
        (_, "test") if target.name == "cuda" => Some("all"),
        ("ucp" | "ucc" | "xfer", "test" | "lib") => Some("device"),
        ("indexer", "lib") => Some("cuda"),
        _ => None,
    }
}

fn assemble(kit: &Path) -> Result<()> {
    let add = |program: &Path, name: &str| add_stripped(program, &kit.join(name));
    // The same build as that of the stage `tests`, so that nothing is compiled twice.
    for built in build(&[])? {
        let (package, target) = (built.package(), &built.target);
        let filter = test_filter(&package, target).filter(|_| built.profile.test);
        match (filter, target.name.as_str()) {
            (Some(filter), name) if filter == "all" || built.has_tests(filter)? => {
                let name = if target.kind == ["lib"] { "lib" } else { name };
                add(&built.executable, &format!("tests/{filter}/{package}-{name}"))?;
            }
            (_, name @ ("rucx" | "engine_pair")) if !built.profile.test => {
                add(&built.executable, &format!("bin/{name}"))?;
            }
            _ => {}
        }
    }
    for built in build(&["--bench", "gpu"])?.iter().filter(|it| it.target.kind == ["bench"]) {
        add(&built.executable, "bin/indexer-bench")?;
    }

    build_release()?;
    let release = paths::target().join("release");
    for name in RELEASE_PROGRAMS {
        add(&release.join(name), &format!("bin/{name}"))?;
    }
    add(&release.join("libucp.so"), "lib/libucp.so.0")?;
    // The C tests are compiled against UCX's headers.
    let ucx = Peer::Ompi.install()?.join("lib");
    let c_tests = clients::api_tests()?;
    add(&c_tests, "bin/libucp-tests")?;
    fs::write(kit.join("libucp-tests.txt"), c_tests_on_gpus(&c_tests)?)?;
    add(&paths::target().join("debug/deps/libcuda_stand_in.so"), "stand-in/libcuda.so.1")?;

    add(&programs::ucp_gpu()?, "bin/ucp-gpu")?;
    for name in UCX_LIBRARIES {
        add(&ucx.join(format!("{name}.so.0")), &format!("ucx/{name}.so.0"))?;
    }
    add_python(&kit.join("python"))?;
    fs::copy(paths::root().join("bench/peers/indexer_peer.py"), kit.join("bin/indexer_peer.py"))?;
    let mut git = Command::new("git");
    let commit = git.current_dir(paths::root()).args(["describe", "--always", "--dirty"]).read();
    fs::write(kit.join("commit"), commit.unwrap_or_else(|_| "unknown".into()))?;
    fs::write(kit.join("run"), SCRIPT)?;
    Ok(fs::set_permissions(kit.join("run"), fs::Permissions::from_mode(0o755))?)
}

/// Builds the kit's optimised programs.
pub(crate) fn build_release() -> Result<()> {
    shell::build_release(RELEASE_PROGRAMS).and_then(|()| shell::build_python_extension())
}

/// The package, its tests and pytest's settings.
fn add_python(folder: &Path) -> Result<()> {
    let (root, package) = (paths::root(), programs::python_package()?.join("rucx"));
    fs::create_dir_all(folder)?;
    let sources = [package.clone(), root.join("python/tests"), root.join("pyproject.toml")];
    Command::new("cp").arg("-R").args(sources).arg(folder).read()?;
    // A build of the wheel leaves these in the sources, unoptimised.
    for built in ["rucx/bin", "rucx/lib"] {
        let _ = fs::remove_dir_all(folder.join(built));
    }
    add_stripped(&package.join("_native.abi3.so"), &folder.join("rucx/_native.abi3.so"))
}

/// The names of the C tests on GPU pointers, a line each. The macro that defines a test also defines
/// a function `add_NAME`.
fn c_tests_on_gpus(program: &Path) -> Result<String> {
    let symbols = Command::new("nm").arg("--format=just-symbols").arg(program).read()?;
    let names = symbols.lines().filter_map(|symbol| symbol.strip_prefix("add_gpu_"));
    Ok(names.map(|name| format!("gpu_{name}\n")).collect())
}

fn add_stripped(program: &Path, copy: &Path) -> Result<()> {
    fs::create_dir_all(copy.parent().context("the kit is a folder")?)?;
    Command::new("strip").arg("-o").arg(copy).arg(program).read().map(drop)
}

fn unpack_and_run(archive: &Path, arguments: &[String]) -> Result<()> {
    let folder = std::env::temp_dir().join(format!("rucx-gpu-kit-{}", std::process::id()));
    fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let mut script = Command::new(folder.join(NAME).join("run"));
    script.arg("--report").arg(paths::target().join("gpu-kit-report.txt")).args(arguments);
    let unpacked = Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(&folder).read();
    let outcome = unpacked.and_then(|_| script.run());
    fs::remove_dir_all(&folder)?;
    outcome
}

/// An executable, as Cargo describes it.
#[derive(Deserialize)]
struct Built {
    executable: PathBuf,
    manifest_path: PathBuf,
    target: Target,
    profile: Profile,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

#[derive(Deserialize)]
struct Profile {
    test: bool,
}

/// Builds what `cargo test` would run of these `targets`, in the whole workspace.
fn build(targets: &[&str]) -> Result<Vec<Built>> {
    let mut cargo = shell::cargo();
    cargo.args(["test", "--workspace", "--no-run", "--message-format=json-render-diagnostics"]);
    let messages = cargo.args(targets).stderr(Stdio::inherit()).read()?;
    // Messages about anything but an executable lack a field.
    Ok(messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

impl Built {
    /// The name of its package's folder.
    fn package(&self) -> String {
        let folder = self.manifest_path.parent().and_then(Path::file_name);
        folder.unwrap_or_default().to_string_lossy().into_owned()
    }

    fn has_tests(&self, filter: &str) -> Result<bool> {
        let mut listing = Command::new(&self.executable);
        Ok(listing.args(["--list", "--format=terse", filter]).read()?.contains(": test"))
    }
}
