//! The stage that counts the instructions of the hot paths.

use anyhow::Result;

use super::Run;
use super::job::{Job, Kind};
pub(super) use crate::bench::instructions::PACKAGES;
use crate::install::Peer;
use crate::{paths, shell};

pub(super) fn run(run: &mut Run) -> Result<()> {
    if !run.covers("rucx-bench") || !run.args.filter.is_empty() {
        return Ok(());
    }
    if run.all {
        Peer::Ompi.install()?;
    }
    let obstacle = if !cfg!(target_arch = "x86_64") {
        "the recorded counts are those of another CPU; needs hardware: x86-64"
    } else if paths::program("valgrind").is_none() {
        "callgrind is not installed; install valgrind"
    } else if Peer::Ompi.find().is_none() {
        "UCX's headers are not installed; `cargo xtask install ompi`"
    } else {
        let job = Job::new("instructions", Kind::Harness, shell::cargo().get_program());
        run.execute(&job.args(["xtask", "bench", "instructions"]));
        return Ok(());
    };
    run.report.skip("instructions".into(), obstacle);
    Ok(())
}
