//! The programs that benchmarks run: ours, from Cargo, and the C programs in `bench/peers`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::install::Peer;
use crate::paths;
use crate::shell::Run;

/// Looking for GPUs and adapters, and hooking `mmap`, only slow UCX's start: by 0.4 s.
pub(super) const QUICK_START: [(&str, &str); 2] = [("UCX_MODULES", "cma"), ("UCX_MEM_EVENTS", "n")];

pub(super) fn built(name: &str) -> PathBuf {
    paths::target().join("release").join(name)
}

/// For `LD_PRELOAD`. Without the file the loader would only warn, and run UCX.
pub(super) fn libucp() -> Result<PathBuf> {
    let library = built("libucp.so");
    ensure!(library.is_file(), "{} has not been built", library.display());
    Ok(library)
}

/// For `PYTHONPATH`: a folder with the package `rucx`, and its extension module as it was last built.
pub(crate) fn python_package() -> Result<PathBuf> {
    let place = folder()?.join("python");
    let _ = fs::remove_dir_all(&place);
    fs::create_dir(&place).with_context(|| format!("cannot create {}", place.display()))?;
    Command::new("cp").arg("-R").arg(paths::root().join("python/rucx")).arg(&place).read()?;
    let mut copy = Command::new("cp");
    copy.arg("--remove-destination").arg(built("librucx_python.so"));
    copy.arg(place.join("rucx/_native.abi3.so")).read().map(|_| place)
}

/// Where results, profiles and compiled peers are kept.
pub(super) fn folder() -> Result<PathBuf> {
    let folder = paths::target().join("bench");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// The contenders in C, for `rucx-turns --plugin`.
pub(super) fn contenders() -> Result<PathBuf> {
    let flags = ["-shared", "-fPIC", "-luct", "-lucs", "-ldl"];
    compiled(&["ucp_contender", "uct_contender"], Peer::Ompi, &flags)
}

/// `bench/peers/ucp_paths.c`, built against UCX.
pub(super) fn ucp_paths() -> Result<PathBuf> {
    compiled(&["ucp_paths"], Peer::Ompi, &["-lucp", "-lucs"])
}

/// `bench/peers/ucp_gpu.c`, built against UCX's headers.
pub(crate) fn ucp_gpu() -> Result<PathBuf> {
    compiled(&["ucp_gpu"], Peer::Ompi, &["-ldl"])
}

/// `bench/peers/mpi_peer.c`, built against one of the MPIs.
pub(super) fn on_mpi(peer: Peer) -> Result<PathBuf> {
    compiled(&["mpi_peer"], peer, &["-lmpi"])
}

/// `bench/peers/mpi_scale.c`, built against Open MPI.
pub(super) fn mpi_scale() -> Result<PathBuf> {
    compiled(&["mpi_scale"], Peer::Ompi, &["-lmpi"])
}

/// Files of `bench/peers`, built against `peer`'s headers and libraries unless that has been done.
fn compiled(names: &[&str], peer: Peer, flags: &[&str]) -> Result<PathBuf> {
    let sources = paths::root().join("bench/peers");
    let program = folder()?.join(format!("{}_{}", names[0], peer.name()));
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if fs::read_dir(&sources)?.flatten().any(|file| modified(&file.path()) > modified(&program)) {
        let (prefix, mut cc) = (peer.prefix()?, Command::new("cc"));
        cc.args(["-O3", "-Wall", "-Werror", "-isystem"]).arg(prefix.join("include"));
        cc.args(names.iter().map(|name| sources.join(format!("{name}.c")))).arg("-o").arg(&program);
        let folder = prefix.join("lib").display().to_string();
        cc.args([format!("-L{folder}"), format!("-Wl,-rpath,{folder}")]).args(flags).read()?;
    }
    Ok(program)
}
