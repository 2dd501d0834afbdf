//! Running tests as users run their jobs: not as root, and under the usual limits.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::geteuid;

use super::job::Job;
use super::{Run, guest};

const NOBODY: u32 = 65534;
/// The soft limit on descriptors, and the limit on locked memory, that Linux starts with.
const DESCRIPTORS: u64 = 1024;
const LOCKED_BYTES: u64 = 8 << 20;

/// How the remedy of a skip ends if root could run the test, and if this machine allows only root to.
const NEEDS_ROOT: &str = "run the test as root";
const NEEDS_NAMESPACES: &str = "allow user namespaces, or be root";

/// Runs `job` under the usual limits and, if this is root, as nobody. What that user cannot run is
/// then run in the ordinary way.
pub(super) fn execute(run: &mut Run, job: &Job) -> Result<()> {
    let home = Home::new()?;
    // The checkout may be closed to other users.
    let program = home.0.join(job.program.file_name().unwrap_or_default());
    fs::copy(&job.program, &program)?;
    fs::set_permissions(&program, Permissions::from_mode(0o755))?;

    let descriptors = getrlimit(Resource::RLIMIT_NOFILE)?.1.min(DESCRIPTORS);
    let locked = getrlimit(Resource::RLIMIT_MEMLOCK)?.1.min(LOCKED_BYTES);
    let mut wrapper = vec![format!("--nofile={descriptors}:"), format!("--memlock={locked}")];
    if geteuid().is_root() {
        chown(&home.0, Some(NOBODY), Some(NOBODY))?;
        let ids = ["reuid", "regid"].map(|id| format!("--{id}={NOBODY}"));
        wrapper.extend(["setpriv".into()].into_iter().chain(ids).chain(["--clear-groups".into()]));
    }
    let folder = home.0.display().to_string();
    let wrapped = Job {
        name: format!("{} (unprivileged)", job.name),
        program: "prlimit".into(),
        arguments: [wrapper, vec![program.display().to_string()], job.arguments.clone()].concat(),
        folder: home.0.clone(),
        ..job.clone().env("HOME", &folder).env("TMPDIR", &folder)
    };
    let output = wrapped.run();
    if output.stderr.contains(NEEDS_NAMESPACES) {
        run.report.skip(wrapped.name.clone(), "users cannot make namespaces; allow them to");
    }
    let deferred = run.report.record(&wrapped, &output, |reason| {
        guest::can_help(reason)
            || reason.ends_with(NEEDS_ROOT)
            || reason.ends_with(NEEDS_NAMESPACES)
    });
    if !deferred.is_empty() {
        run.execute(&job.only(deferred));
    }
    Ok(())
}

/// A new folder, which is removed when this is dropped.
struct Home(PathBuf);

impl Home {
    fn new() -> Result<Self> {
        let path = std::env::temp_dir().join(format!("rucx-unprivileged-{}", std::process::id()));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}
