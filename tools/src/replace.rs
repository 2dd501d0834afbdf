//! Writing a file so that a failure leaves what was there before.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use nix::fcntl::posix_fallocate;

/// The most symbolic links to follow, which is the kernel's limit.
const MAX_LINKS: usize = 40;

/// Gives `path` these contents. It may also be a pipe or a device, or a link, which is followed.
pub(crate) fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // Opening it also shows that this user may change it, which a rename would not ask.
    let mut earlier = match File::options().write(true).open(path) {
        Ok(file) => file,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return write_and_rename(&follow_links(path).ok_or(error)?, bytes, None);
        }
        Err(error) => return Err(error),
    };
    let metadata = earlier.metadata()?;
    if !metadata.is_file() {
        return earlier.write_all(bytes);
    }
    // A file can be writable though its folder is not, or be a mount point, as in a container.
    let forbids_renaming = |error: &io::Error| {
        use ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
        matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | ResourceBusy)
    };
    let renamed =
        follow_links(path).map(|path| write_and_rename(&path, bytes, Some(metadata.permissions())));
    match renamed {
        Some(outcome) if !outcome.as_ref().is_err_and(forbids_renaming) => outcome,
        _ => write_in_place(earlier, metadata.len(), bytes),
    }
}

/// The name of the file itself. `None` for an open descriptor, such as `/dev/stdout`.
fn follow_links(path: &Path) -> Option<PathBuf> {
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Some(path) };
        let folder = path.parent()?.canonicalize().ok()?;
        if folder.starts_with("/proc") {
            break;
        }
        path = folder.join(target);
    }
    None
}

fn write_and_rename(path: &Path, bytes: &[u8], mode: Option<fs::Permissions>) -> io::Result<()> {
    let temporary = path.with_file_name(format!(".rucx-{:016x}.tmp", fastrand::u64(..)));
    let mut file = File::create_new(&temporary)?;
    if let Some(mode) = mode {
        // Some file systems have no modes.
        let _ = file.set_permissions(mode);
    }
    file.write_all(bytes)
        .and_then(|()| file.sync_data())
        .and_then(|()| fs::rename(&temporary, path))
        .inspect_err(|_| _ = fs::remove_file(&temporary))
}

/// Reserves the room first, so that a full disk shows before anything is overwritten.
fn write_in_place(mut file: File, earlier_len: u64, bytes: &[u8]) -> io::Result<()> {
    if let Err(errno) = posix_fallocate(&file, 0, bytes.len() as i64) {
        file.set_len(earlier_len)?;
        return Err(errno.into());
    }
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)
}
