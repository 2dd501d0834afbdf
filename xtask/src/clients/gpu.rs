//! The C tests and NIXL on GPU memory: a real GPU's if there is one, and otherwise the stand-in's.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{fmt, fs};

use anyhow::{Result, ensure};

use super::{Case, Library, TRANSPORTS, Transport, api, start};
use crate::install::Peer;
use crate::paths;
use crate::shell::{self, Run};

/// The stand-in's settings for a host on which every fallback is needed.
const FALLBACKS: &str = "old-driver,no-kernels,no-peer-access";

/// The CUDA driver that a program runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Driver {
    Real,
    StandIn,
    /// The stand-in with [`FALLBACKS`].
    OldStandIn,
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Real => "on a GPU",
            Self::StandIn => "on the stand-in",
            Self::OldStandIn => "on the old stand-in",
        })
    }
}

impl Driver {
    /// The real one if this host has a GPU.
    pub(crate) fn best() -> Self {
        if Path::new("/dev/nvidiactl").exists() { Self::Real } else { Self::StandIn }
    }

    /// The variables that make device tests use it. This builds the stand-in.
    pub(crate) fn variables(self) -> Result<Vec<(&'static str, String)>> {
        let mut variables = vec![("RUCX_TEST_DEVICE", "cuda".to_owned())];
        let settings = match self {
            Self::Real => return Ok(variables),
            Self::StandIn => "abort".to_owned(),
            Self::OldStandIn => format!("abort,{FALLBACKS}"),
        };
        variables.extend([
            ("LD_LIBRARY_PATH", build_stand_in()?),
            ("CUDA_STAND_IN", settings),
            ("CUDA_VISIBLE_DEVICES", "0,1".to_owned()),
        ]);
        Ok(variables)
    }
}

/// Returns a folder in which it is `libcuda.so.1`.
fn build_stand_in() -> Result<String> {
    // As a part of the workspace's tests, so that one build serves both.
    shell::cargo().args(["test", "--workspace", "--no-run", "--test", "rules"]).read()?;
    let folder = paths::target().join("cuda-stand-in");
    let link = folder.join("libcuda.so.1");
    fs::create_dir_all(&folder)?;
    if !link.is_symlink() {
        symlink("../debug/deps/libcuda_stand_in.so", link)?;
    }
    Ok(folder.display().to_string())
}

pub(super) fn cases(full: bool) -> Vec<Case> {
    let old = |library: &Library| c_tests(library, Transport::Shm, Driver::OldStandIn);
    let mut cases = Vec::from_iter(full.then(|| Case::new("gpu/c/shm/old_driver", old)));
    for transport in TRANSPORTS {
        cases.push(Case::new(format!("gpu/c/{transport}"), move |library| {
            c_tests(library, transport, Driver::best())
        }));
        cases.push(
            Case::new(format!("gpu/nixl/{transport}"), move |library| nixl(library, transport))
                .needing(Peer::Xfer),
        );
    }
    cases
}

/// Builds the stand-in while Cargo can still reach the network.
pub(super) fn prepare(cases: &[Case]) -> Result<()> {
    if cases.iter().any(|case| case.name.starts_with("gpu/")) {
        build_stand_in()?;
    }
    Ok(())
}

fn run(library: &Library, command: &mut Command, transport: Transport) -> Result<()> {
    let ended = start(command)?.wait()?;
    ended
        .stderr
        .lines()
        .filter(|line| line.starts_with("SKIPPED "))
        .for_each(|it| println!("{it}"));
    library.check(ended, transport, 2)
}

fn c_tests(library: &Library, transport: Transport, driver: Driver) -> Result<()> {
    let program = api::program()?;
    // The GPU kit runs it where `libucp` is all there is of UCX.
    let dynamic = Command::new("readelf").arg("--dynamic").arg(&program).read()?;
    ensure!(dynamic.matches("[libuc").count() == 1, "the tests need more than libucp:\n{dynamic}");
    run(
        library,
        library.command(program, transport).arg("gpu_").envs(driver.variables()?),
        transport,
    )
}

fn nixl(library: &Library, transport: Transport) -> Result<()> {
    let mut python = library.command(Peer::Xfer.prefix()?.join("bin/python"), transport);
    python.arg(paths::root().join("capi/tests/nixl/transfers.py")).args(["VRAM", "DRAM"]);
    python.envs(Driver::best().variables()?);
    // On a host with a GPU, NIXL refuses a list that lacks UCX's transport for one.
    let name = if transport == Transport::Shm { "sm" } else { "tcp" };
    run(library, python.env("UCX_TLS", format!("{name},self,cuda_copy")), transport)
}
