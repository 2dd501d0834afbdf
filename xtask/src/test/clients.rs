//! The stage that runs programs which were built for UCX on our `libucp`.

use anyhow::Result;

use super::Run;
use super::job::{Job, Kind};
use crate::clients::PEERS;
use crate::shell;

pub(super) fn run(run: &mut Run) -> Result<()> {
    if !run.covers("rucx-capi") || !run.args.filter.is_empty() {
        return Ok(());
    }
    if !run.all && PEERS.iter().any(|peer| peer.find().is_none()) {
        let reason = "UCX and the MPIs are not installed; `cargo xtask install ompi mpich`";
        run.report.skip("clients".into(), reason);
        return Ok(());
    }
    let job = Job::new("clients", Kind::Harness, shell::cargo().get_program());
    run.execute(&job.args(["xtask", "clients"]));
    Ok(())
}
