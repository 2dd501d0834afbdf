//! `cargo xtask dist`: builds the command and the C library, and installs them under a prefix.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::paths;
use crate::shell::build_release;

/// Install bin/rucx and lib/libucp.so.0
#[derive(Debug, clap::Args)]
#[command(after_help = "Example: cargo xtask dist --prefix ~/rucx")]
pub(crate) struct Args {
    /// Where to install. Not UCX's own prefix, nor one that the loader searches
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    build_release(&["rucx"])?;
    let prefix = std::path::absolute(&args.prefix)?;
    let built = paths::target().join("release");
    install(&built.join("rucx"), &built.join("libucp.so"), &prefix)?;
    let rucx = prefix.join("bin/rucx");
    println!("To run a program that was built for UCX on rucx: {} exec -- PROGRAM", rucx.display());
    Ok(ExitCode::SUCCESS)
}

/// Returns the path of the installed library.
pub(crate) fn install(rucx: &Path, libucp: &Path, prefix: &Path) -> Result<PathBuf> {
    replace(&prefix.join("bin/rucx"), |new| fs::copy(rucx, new).map(drop))?;
    let library = prefix.join("lib/libucp.so.0");
    replace(&library, |new| fs::copy(libucp, new).map(drop))?;
    replace(&prefix.join("lib/libucp.so"), |new| symlink("libucp.so.0", new))?;
    Ok(library)
}

/// Renames a new file into place, since writing over one that is running would crash its users.
fn replace(path: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let new = path.with_added_extension("new");
    let _ = fs::remove_file(&new);
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| make(&new))
        .and_then(|()| fs::rename(&new, path))
        .with_context(|| format!("cannot install {}", path.display()))?;
    println!("installed {}", path.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn installing_again_leaves_the_file_in_use_alone() {
        let folder = std::env::temp_dir().join(format!("rucx-dist-{}", std::process::id()));
        let prefix = folder.join("prefix");
        let build_and_install = |contents| {
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("rucx"), contents).unwrap();
            fs::write(folder.join("libucp.so"), contents).unwrap();
            install(&folder.join("rucx"), &folder.join("libucp.so"), &prefix).unwrap()
        };
        let in_use = fs::File::open(build_and_install("old")).unwrap();
        build_and_install("new");
        assert_eq!(std::io::read_to_string(in_use).unwrap(), "old");
        for file in ["bin/rucx", "lib/libucp.so.0", "lib/libucp.so"] {
            assert_eq!(fs::read_to_string(prefix.join(file)).unwrap(), "new");
        }
        fs::remove_dir_all(folder).unwrap();
    }
}
