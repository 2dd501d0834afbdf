//! How `rucx exec` learns whether the processes of its command have used `libucp`.
//!
//! It names a file in their environment, and they set one byte of it for each kind of [`Usage`].
//! Unlike a socket or a descriptor, a file reaches processes in other network namespaces, and those
//! whose launcher closes descriptors. A process on another host finds no such file and says nothing.

use std::fs::{self, File, OpenOptions, Permissions};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

/// The environment variable that holds the file's path.
pub const VARIABLE: &str = "LIBUCP_USAGE_FILE";
/// No file of another name is written or removed, whatever the variable says.
const NAME_PREFIX: &str = "rucx-exec-";

/// What a process that has loaded `libucp` can report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Usage {
    /// It has made a worker.
    Worker,
    /// It is a program that starts processes on other hosts.
    Launcher,
    /// It is a rank of an MPI job.
    Rank,
}

/// Reports to the `rucx exec` above this process, if there is one on this host.
pub fn report(usage: Usage) {
    if let Some(path) = env::var_os(VARIABLE) {
        report_to(path.as_ref(), usage);
    }
}

fn report_to(path: &Path, usage: Usage) {
    let name = path.file_name().unwrap_or_default();
    if !name.as_encoded_bytes().starts_with(NAME_PREFIX.as_bytes()) {
        return;
    }
    let file = OpenOptions::new().write(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path);
    let written = file.and_then(|file| file.write_all_at(&[1], usage as u64));
    // No further report is needed. Removing the file now means that a server that is killed later
    // leaves none behind.
    if written.is_ok() && usage == Usage::Worker {
        let _ = fs::remove_file(path);
    }
}

/// The file that collects the reports. It is removed when this is dropped.
#[derive(Debug)]
pub struct UsageFile {
    path: PathBuf,
    file: File,
}

impl UsageFile {
    /// Makes one in the folder for temporary files.
    pub fn create() -> io::Result<Self> {
        let id = u128::from_le_bytes(crate::wire::random().map_err(io::Error::other)?);
        let path = std::path::absolute(env::temp_dir())?.join(format!("{NAME_PREFIX}{id:032x}"));
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        let this = Self { path, file };
        // Root's command may go on as another user, as a container's entry point often does.
        if nix::unistd::geteuid().is_root() {
            this.file.set_permissions(Permissions::from_mode(0o622))?;
        }
        Ok(this)
    }

    /// The value for [`VARIABLE`].
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether any process has reported this.
    pub fn has(&self, usage: Usage) -> bool {
        let mut byte = [0];
        self.file.read_exact_at(&mut byte, usage as u64).is_ok() && byte != [0]
    }

    /// Whether processes can still report. Temporary files of a long job may be cleaned away.
    pub fn exists(&self) -> bool {
        self.path.exists()
    }
}

impl Drop for UsageFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_add_up_and_the_first_worker_removes_the_file() {
        let file = UsageFile::create().unwrap();
        let seen = || [Usage::Worker, Usage::Launcher, Usage::Rank].map(|usage| file.has(usage));
        report_to(file.path(), Usage::Rank);
        assert_eq!((seen(), file.exists()), ([false, false, true], true));
        report_to(file.path(), Usage::Worker);
        assert_eq!((seen(), file.exists()), ([true, false, true], false));
    }

    #[test]
    fn no_other_file_is_touched() {
        let folder = rucx_testkit::TempDir::new();
        let [notes, link] = ["notes", "rucx-exec-0"].map(|name| folder.path().join(name));
        fs::write(&notes, "text").unwrap();
        std::os::unix::fs::symlink(&notes, &link).unwrap();
        [&notes, &link].into_iter().for_each(|path| report_to(path, Usage::Worker));
        assert_eq!(fs::read_to_string(link).unwrap(), "text");
    }
}
