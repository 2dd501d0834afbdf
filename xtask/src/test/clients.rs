//! The stage that runs programs which were built for UCX on our `libucp`.

use anyhow::Result;

use super::Run;
use super::job::{Job, Kind};
use crate::clients::{self, PACKAGES, PEERS};
use crate::install::{self, Peer};
use crate::shell;

/// Each has a time limit of its own. Together they match every case.
const GROUPS: [&[&str]; 6] = [
    &["exports", "api/", "loading/", "perftest/"],
    &["hello_world/", "client_server/", "mixed/"],
    &["gpu/"],
    &["mpi/ompi/"],
    &["mpi/mpich/"],
    &["hosts/", "python/"],
];

pub(super) fn run(run: &mut Run) -> Result<()> {
    if !run.covers("rucx-capi") || !run.args.filter.is_empty() {
        return Ok(());
    }
    let lacks_peer =
        PEERS.iter().chain(&[Peer::Xfer, Peer::Ucxx]).any(|peer| peer.find().is_none());
    if !run.all && (lacks_peer || !install::missing_debian(PACKAGES).is_empty()) {
        let reason = "UCX and its clients are not installed; `cargo xtask clients` installs them";
        run.report.skip("clients".into(), reason);
        return Ok(());
    }
    clients::install_peers()?;
    Peer::Ucxx.install()?;
    let library = clients::build_library()?.display().to_string();
    for filters in GROUPS {
        let job = Job::new("clients", Kind::Harness, shell::cargo().get_program());
        run.execute(
            &job.args(["xtask", "clients", "--library", &library]).args(filters.iter().copied()),
        );
    }
    // `libucp` is the same on both, and ucp's own tests cover `ud`.
    for transport in ["rc"].into_iter().chain(run.args.full.then_some("ud")) {
        let name = format!("libucp's C tests over {transport}");
        let job = Job::new(name, Kind::Harness, clients::api_tests()?).env("LD_PRELOAD", &library);
        run.for_guest.push(job.env("UCX_TLS", format!("{transport},self")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_case_is_in_one_group() {
        for name in crate::clients::names() {
            let matches = |group: &&[&str]| group.iter().any(|filter| name.contains(filter));
            assert_eq!(super::GROUPS.into_iter().filter(matches).count(), 1, "{name}");
        }
    }
}
