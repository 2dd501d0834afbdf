//! `cargo xtask wheel`: builds the Python packages, and uses them in each way that a user gets them.
//!
//! Every build shares the workspace's target folder, so that it is compiled as seldom as can be.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::install::Peer;
use crate::isolated::{self, Running};
use crate::shell::Run;
use crate::{package, paths};

const PATIENCE: Duration = Duration::from_secs(300);

/// What building and testing the package need, beside PyTorch and NumPy.
const TOOLS: &[&str] =
    &["build", "expecttest", "maturin>=1.9,<2", "ml_dtypes", "mypy", "pytest>=8.3"];

/// Fails unless the package is whole, and the `libucp` in this process is the one in it.
const CHECK_INSTALLATION: &str = r#"
import ctypes, importlib.metadata, pathlib, sys, rucx
package = pathlib.Path(rucx.__file__).parent.resolve()
assert package.is_relative_to(pathlib.Path(sys.prefix).resolve()), package
assert (package / "py.typed").is_file() and (package / "_native.pyi").is_file()
assert ctypes.CDLL(None).ucp_init_version
assert str(package / "lib/libucp.so.0") in open("/proc/self/maps").read()
[back_end] = importlib.metadata.entry_points(group="torch.distributed.backends", name="rucx")
assert callable(back_end.load())
"#;

/// Build the Python wheel and source package, in target/wheels
#[derive(Debug, clap::Args)]
#[command(after_help = "Example: cargo xtask wheel --verify")]
pub(crate) struct Args {
    /// Cargo's profile, such as dev
    #[arg(long, default_value = "release")]
    profile: String,
    /// Install each of them, and a git URL, in a fresh environment, and train a model there
    #[arg(long)]
    verify: bool,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    Peer::Torch.install()?;
    let (tools, folder) = (Environment::with_tools()?, paths::target().join("wheels"));
    let wheel = tools.build_wheel(&args.profile, &folder)?;
    let source = tools.build("--sdist", &args.profile, &folder, "gz")?;
    if args.verify {
        let scratch = nix::unistd::mkdtemp(&std::env::temp_dir().join("rucx-wheel-XXXXXX"))?;
        let outcome = verify(&args.profile, [&wheel, &source], &scratch);
        fs::remove_dir_all(&scratch)?;
        outcome?;
    }
    println!("{}\n{}", wheel.display(), source.display());
    Ok(ExitCode::SUCCESS)
}

fn verify(profile: &str, [wheel, source]: [&Path; 2], scratch: &Path) -> Result<()> {
    let url = format!("git+file://{}", package::commit_a_copy(scratch)?.display());
    for (name, origin) in
        [("wheel", wheel.as_os_str()), ("source", source.as_os_str()), ("git", url.as_ref())]
    {
        let environment = Environment::create(scratch.join(name))?;
        environment.install(origin, profile)?;
        environment.check_installation().with_context(|| format!("from the {name} package"))?;
    }
    Ok(())
}

/// A virtual environment that sees the PyTorch and the NumPy of the peer `torch`.
pub(crate) struct Environment(PathBuf);

impl Environment {
    fn create(folder: PathBuf) -> Result<Self> {
        let mut python = Command::new(Peer::Torch.prefix()?.join("bin/python"));
        python.args(["-m", "venv", "--clear", "--system-site-packages"]).arg(&folder).run()?;
        Ok(Self(folder))
    }

    /// The one in the target folder, which has the tools. It is made if need be.
    pub(crate) fn with_tools() -> Result<Self> {
        let folder = paths::target().join("python");
        let (list, wanted) = (folder.join("tools.txt"), TOOLS.join("\n"));
        if fs::read_to_string(&list).is_ok_and(|has| has == wanted)
            && folder.join("bin/python").exists()
        {
            return Ok(Self(folder));
        }
        let environment = Self::create(folder)?;
        environment.module("pip").args(["install", "--quiet"]).args(TOOLS).run()?;
        fs::write(list, wanted)?;
        Ok(environment)
    }

    pub(crate) fn python(&self) -> PathBuf {
        self.0.join("bin/python")
    }

    /// `python -m NAME`, outside the checkout's sources.
    fn module(&self, name: &str) -> Command {
        let mut python = Command::new(self.python());
        python.args(["-m", name]).current_dir(&self.0).env_remove("PYTHONPATH");
        python.env("CARGO_TARGET_DIR", paths::target()).env("PIP_DISABLE_PIP_VERSION_CHECK", "1");
        python
    }

    /// Builds the checkout's wheel in `folder`, which it empties first.
    pub(crate) fn build_wheel(&self, profile: &str, folder: &Path) -> Result<PathBuf> {
        let _ = fs::remove_dir_all(folder);
        self.build("--wheel", profile, folder, "whl")
    }

    fn build(&self, kind: &str, profile: &str, folder: &Path, extension: &str) -> Result<PathBuf> {
        let mut build = self.module("build");
        // The oldest glibc that the binaries allow goes in the wheel's name, as a registry requires.
        let arguments = format!("-Cbuild-args={} --compatibility pypi", maturin_arguments(profile));
        build.args([kind, "--no-isolation", &arguments, "--outdir"]).arg(folder);
        build.arg(paths::root()).run()?;
        let mut files = fs::read_dir(folder)?.flatten().map(|file| file.path());
        files.find(|path| path.extension() == Some(extension.as_ref())).context("nothing was built")
    }

    /// Installs rucx from a file or a URL, in place of any earlier installation.
    pub(crate) fn install(&self, origin: &OsStr, profile: &str) -> Result<()> {
        let mut pip = self.module("pip");
        pip.args(["install", "--force-reinstall", "--no-cache-dir"]);
        pip.arg(format!("--config-settings=build-args={}", maturin_arguments(profile)));
        pip.arg(origin).run()
    }

    /// Uses the installed command and library, and trains a model on two ranks.
    pub(crate) fn check_installation(&self) -> Result<()> {
        let run = |program: PathBuf, arguments: &[&str]| {
            let mut command = isolated::command("unshare");
            command.args(isolated::unshare_arguments()?).arg(program).args(arguments);
            Running::start(command.current_dir(&self.0).env_remove("PYTHONPATH"), PATIENCE)?
                .finish()
        };
        let (rucx, python) = (self.0.join("bin/rucx"), self.python().display().to_string());
        let version = run(rucx.clone(), &["--version"])?;
        ensure!(version.contains(env!("CARGO_PKG_VERSION")), "`rucx --version` printed {version}");
        run(rucx, &["exec", "--", &python, "-c", CHECK_INSTALLATION])?;

        // It is what `torchrun` runs, which would itself start the peer's Python and not this one.
        let torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1";
        fs::copy(paths::root().join("python/examples/train_ddp.py"), self.0.join("train_ddp.py"))?;
        let arguments = Vec::from_iter(torchrun.split(' ').chain(["train_ddp.py"]));
        print!("{}", run(self.python(), &arguments)?);
        Ok(())
    }
}

fn maturin_arguments(profile: &str) -> String {
    // Compressing unoptimised binaries would take longer than building them.
    let compression = if profile == "dev" { " --compression-method stored" } else { "" };
    format!("--profile {profile}{compression}")
}
