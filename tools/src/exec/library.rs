//! Finds rucx's `libucp`, and checks that it can be preloaded. The loader only warns about one that
//! cannot, and then runs the program on UCX.
#![allow(unsafe_code)]

use std::env;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;

const REMEDY: &str = "Install the wheel or, in rucx's source, run `cargo xtask dist --prefix DIR` \
                      and use DIR/bin/rucx. `cargo build -p rucx-capi` adds it to a build folder, \
                      and `--library FILE` names one that is elsewhere";

/// The absolute path of the library: `named`, or else the one that came with this executable.
pub(super) fn find(named: Option<&Path>) -> Result<PathBuf> {
    let library = match named {
        Some(named) => path::absolute(named)?,
        None => beside(&env::current_exe().context("cannot find this command's own file")?)?,
    };
    ensure!(
        !library.as_os_str().as_encoded_bytes().iter().any(|byte| b" :".contains(byte)),
        "cannot preload {library:?}, because LD_PRELOAD allows no space or colon in a path. Install \
         rucx elsewhere, or make a link to the library and name that with `--library`"
    );
    // SAFETY: loading runs only the library's initialisers, as the command's start is about to.
    let loaded = unsafe { Library::new(&library) };
    let loaded = loaded.with_context(|| format!("cannot load {}", library.display()))?;
    // SAFETY: the symbol is not used.
    let is_ours = unsafe { loaded.get::<*const ()>(b"rucx_version") }.is_ok();
    // UCX's own library may have started threads.
    std::mem::forget(loaded);
    ensure!(is_ours, "{} is not rucx's libucp. {REMEDY}", library.display());
    Ok(library)
}

fn beside(executable: &Path) -> Result<PathBuf> {
    let folder = executable.parent().unwrap_or(executable);
    let built = folder.join("libucp.so");
    let installed = folder.parent().unwrap_or(folder).join("lib/libucp.so.0");
    match [&built, &installed].into_iter().find(|path| path.is_file()) {
        Some(found) => Ok(found.clone()),
        None => {
            bail!("libucp is at neither {} nor {}. {REMEDY}", installed.display(), built.display())
        }
    }
}
