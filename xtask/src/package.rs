//! `cargo xtask package`: uses rucx from outside the checkout, in each way that a user gets it.
//!
//! The builds are debug ones, and most share the workspace's target folder for its dependencies.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::paths;
use crate::shell::{Run, cargo};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LIBRARIES: &[&str] =
    &["rucx-sys", "rucx-ucs", "rucx-uct", "rucx-ucp", "rucx-ucc", "rucx-xfer", "rucx-indexer"];
/// The user id that Linux reserves for nobody in particular. It needs no account.
const NOBODY: &str = "65534";

const UCT_ALONE: &str = r#"fn main() -> rucx_uct::Result<()> {
    rucx_uct::Context::from_env()?.worker()?.open_interface("shm").map(drop)
}
"#;

/// Build the packages, and install and run them outside the checkout
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Also have Cargo build each package by itself, as before publishing, and compile the git
    /// checkout from scratch. This takes minutes
    #[arg(long)]
    verify: bool,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let scratch = nix::unistd::mkdtemp(&std::env::temp_dir().join("rucx-package-XXXXXX"))?;
    fs::set_permissions(&scratch, fs::Permissions::from_mode(0o755))?;
    let outcome = check(args, &scratch);
    fs::remove_dir_all(&scratch)?;
    outcome.map(|()| ExitCode::SUCCESS)
}

fn check(args: &Args, scratch: &Path) -> Result<()> {
    // The builds below are offline, so that they keep to the versions that are here.
    cargo().args(["fetch", "--locked", "--target", "host-tuple"]).run()?;
    let mut package = cargo();
    package.args(["package", "--workspace", "--locked", "--allow-dirty"]);
    package.args((!args.verify).then_some("--no-verify")).run()?;
    unpack(scratch)?;

    let folder = scratch.join("from-packages");
    let source = ["--offline", "--path", &format!("rucx-{VERSION}")];
    let from_packages = install(&mut cargo_in(&folder), &folder, &source)?;
    let from_git = install_from_git(scratch, args.verify)?;
    for rucx in [&from_packages, &from_git] {
        let report = unprivileged(rucx, scratch)
            .args(["perftest", "--pair", "-t", "tag_lat", "-n", "1000", "--json"])
            .read()?;
        ensure!(report.contains(r#""transport":"shm""#), "{} printed: {report}", rucx.display());
        println!("{}: {report}", rucx.display());
    }
    depend_on_uct_alone(scratch)?;
    run_the_readmes_program(scratch, &from_packages)?;

    cargo().args(["build", "--example", "am_pingpong"]).run()?;
    let example = scratch.join("am_pingpong");
    fs::copy(paths::target().join("debug/examples/am_pingpong"), &example)?;
    unprivileged(&example, scratch).run()
}

/// Unpacks what would be published, and has it stand in for the registry within `from-packages`.
fn unpack(scratch: &Path) -> Result<()> {
    let folder = scratch.join("from-packages");
    fs::create_dir_all(folder.join(".cargo"))?;
    for name in LIBRARIES.iter().chain(&["rucx", "rucx-capi"]) {
        let archive = paths::target().join(format!("package/{name}-{VERSION}.crate"));
        // `-m` dates the files today, so that Cargo does not reuse an earlier build.
        Command::new("tar").arg("-xmf").arg(archive).current_dir(&folder).read()?;
        for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
            let path = folder.join(format!("{name}-{VERSION}/{file}"));
            ensure!(path.is_file(), "the package {name} lacks {file}");
        }
    }
    let patches = LIBRARIES.iter().map(|name| format!("{name}.path = \"{name}-{VERSION}\"\n"));
    let config = format!("[patch.crates-io]\n{}", patches.collect::<String>());
    Ok(fs::write(folder.join(".cargo/config.toml"), config)?)
}

/// A repository with the working tree as it is, committed or not.
pub(crate) fn commit_a_copy(scratch: &Path) -> Result<PathBuf> {
    let repository = scratch.join("rucx.git");
    Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository).read()?;
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", ".").current_dir(paths::root());
        git.args(["-c", "user.name=xtask", "-c", "user.email=", "-c", "commit.gpgsign=false"]);
        git.args(arguments).read()
    };
    git(&["add", "--all"])?;
    git(&["commit", "--quiet", "--message", "The working tree"])?;
    Ok(repository)
}

fn cargo_in(folder: &Path) -> Command {
    let mut cargo = cargo();
    cargo.current_dir(folder).env("CARGO_TARGET_DIR", paths::target());
    // Packages lose the workspace's profile. With these, their dependencies need no second build.
    cargo.args(["--config", "profile.dev.debug=false"]);
    cargo.args(["--config", "profile.dev.package.'*'.debug=false"]);
    cargo.env("CARGO_INCREMENTAL", "0");
    cargo
}

/// Returns the path of the installed command.
fn install(cargo: &mut Command, root: &Path, source: &[&str]) -> Result<PathBuf> {
    cargo.args(["install", "--debug", "--root"]).arg(root).args(source).run()?;
    Ok(root.join("bin/rucx"))
}

fn install_from_git(scratch: &Path, from_scratch: bool) -> Result<PathBuf> {
    let url = format!("file://{}", commit_a_copy(scratch)?.display());
    let target = if from_scratch {
        scratch.join("target")
    } else {
        // Cargo takes the workspace's build for that of the git checkout, so it must be up to date.
        cargo().args(["build", "--locked", "--package", "rucx"]).run()?;
        paths::target()
    };
    let mut cargo = cargo();
    cargo.current_dir(scratch).env("CARGO_TARGET_DIR", target);
    install(&mut cargo, &scratch.join("from-git"), &["--locked", "--git", &url, "rucx"])
}

/// Builds a new project that depends on one package. Returns its folder, which has the program too.
fn build_project(scratch: &Path, name: &str, package: &str, source: &str) -> Result<PathBuf> {
    let project = scratch.join("from-packages").join(name);
    fs::create_dir_all(project.join("src"))?;
    fs::write(project.join("src/main.rs"), source)?;
    let manifest = format!(
        "[package]\nname = \"{name}\"\nedition = \"2024\"\n[dependencies]\n{package} = \"{VERSION}\"\n"
    );
    fs::write(project.join("Cargo.toml"), manifest)?;
    fs::copy(paths::root().join("Cargo.lock"), project.join("Cargo.lock"))?;
    cargo_in(&project).args(["build", "--offline"]).run()?;
    fs::copy(paths::target().join("debug").join(name), project.join(name))?;
    Ok(project)
}

fn run_the_readmes_program(scratch: &Path, rucx: &Path) -> Result<()> {
    let readme = fs::read_to_string(paths::root().join("README.md"))?;
    let block = readme.split("```").find_map(|block| block.strip_prefix("rust,no_run\n"));
    let project =
        build_project(scratch, "hello", "rucx-ucp", block.context("the README has no program")?)?;
    let output = unprivileged(rucx, &project).args(["run", "-n", "2", "./hello"]).read()?;
    ensure!(
        output.matches("hello from rank").count() == 2,
        "the README's program printed: {output}"
    );
    println!("{output}");
    Ok(())
}

fn depend_on_uct_alone(scratch: &Path) -> Result<()> {
    let project = build_project(scratch, "uct-alone", "rucx-uct", UCT_ALONE)?;
    unprivileged(&project.join("uct-alone"), scratch).run()?;
    let tree = cargo_in(&project).args(["tree", "--offline", "--prefix", "none"]).read()?;
    let names = tree.lines().filter_map(|line| line.split(' ').next());
    let ours: std::collections::BTreeSet<_> =
        names.filter(|name| name.starts_with("rucx")).collect();
    ensure!(ours == ["rucx-sys", "rucx-ucs", "rucx-uct"].into(), "rucx-uct brings in {ours:?}");
    Ok(())
}

/// `program`, run by a user who is not root and has no home.
fn unprivileged(program: &Path, folder: &Path) -> Command {
    let mut command = Command::new("setpriv");
    if nix::unistd::geteuid().is_root() {
        command.args(["--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"]);
    }
    command.arg("--no-new-privs").arg(program).current_dir(folder).env_remove("HOME");
    command
}
