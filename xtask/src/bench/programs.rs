//! The programs that benchmarks run: ours, from Cargo, and the C programs in `bench/peers`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::install::Peer;
use crate::paths;
use crate::shell::Run;

pub(super) fn built(name: &str) -> PathBuf {
    paths::target().join("release").join(name)
}

/// For `LD_PRELOAD`. Without the file the loader would only warn, and run UCX.
pub(super) fn libucp() -> Result<PathBuf> {
    let library = built("libucp.so");
    ensure!(library.is_file(), "{} has not been built", library.display());
    Ok(library)
}

/// Where samples, profiles and compiled peers are kept.
pub(super) fn folder() -> Result<PathBuf> {
    let folder = paths::target().join("bench");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// `bench/peers/NAME.c`, built against UCX.
pub(super) fn on_ucx(name: &str) -> Result<PathBuf> {
    compiled(name, Peer::Ompi, &["-lucp", "-lucs", "-pthread"])
}

/// `bench/peers/mpi_peer.c`, built against one of the MPIs.
pub(super) fn on_mpi(peer: Peer) -> Result<PathBuf> {
    compiled("mpi_peer", peer, &["-lmpi"])
}

/// `bench/peers/NAME.c`, built against `peer`'s headers and libraries unless that has been done.
fn compiled(name: &str, peer: Peer, libraries: &[&str]) -> Result<PathBuf> {
    let sources = paths::root().join("bench/peers");
    let program = folder()?.join(format!("{name}_{}", peer.name()));
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if fs::read_dir(&sources)?.flatten().any(|file| modified(&file.path()) > modified(&program)) {
        let (prefix, mut cc) = (peer.prefix()?, Command::new("cc"));
        cc.args(["-O3", "-Wall", "-Werror", "-isystem"]).arg(prefix.join("include"));
        cc.arg(sources.join(format!("{name}.c"))).arg("-o").arg(&program);
        let folder = prefix.join("lib").display().to_string();
        cc.args([format!("-L{folder}"), format!("-Wl,-rpath,{folder}")]).args(libraries).read()?;
    }
    Ok(program)
}
