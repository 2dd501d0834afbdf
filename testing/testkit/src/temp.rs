//! Folders that last as long as a test.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// A new, empty folder, which is removed with its contents when this is dropped.
#[derive(Debug)]
pub struct TempDir(PathBuf);

impl TempDir {
    /// Makes one in the system's folder for temporary files.
    #[allow(clippy::new_without_default, reason = "making a folder is no default value")]
    pub fn new() -> Self {
        let name = format!("rucx-test-{}-{:016x}", std::process::id(), fastrand::u64(..));
        let path = env::temp_dir().join(name);
        fs::create_dir(&path).expect("a temporary folder can be made");
        Self(path)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempDir {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}
