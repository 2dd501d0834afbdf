//! Writes the cpio archives that Linux unpacks as its first file system. It accepts several that
//! are joined end to end.

use std::io::{self, Cursor};

use cpio::newc::{Builder, ModeFileType};

/// An archive of empty `folders` and executable `files`, each with its name.
pub(super) fn archive(folders: &[&str], files: &[(String, Vec<u8>)]) -> io::Result<Vec<u8>> {
    let entry = |name: &str, kind, contents| {
        (Builder::new(name).mode(0o755).set_mode_file_type(kind), Cursor::new(contents))
    };
    let folders = folders.iter().map(|&name| entry(name, ModeFileType::Directory, &[][..]));
    let files = files.iter().map(|(name, contents)| entry(name, ModeFileType::Regular, contents));
    cpio::write_cpio(folders.chain(files), Vec::new())
}
