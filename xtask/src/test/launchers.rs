//! The stage that runs the example `collectives` on four ranks under each launcher.

use anyhow::Result;

use super::Run;
use super::job::{Job, Kind};
use crate::install::Peer;
use crate::{isolated, paths, shell};

const EXAMPLE: &str = "collectives";

/// Each launcher, the peer that it comes with, and its arguments.
const LAUNCHERS: [(&str, Option<Peer>, &str); 4] = [
    ("rucx", None, "run -n 4"),
    ("mpirun", Some(Peer::Ompi), "--allow-run-as-root --oversubscribe -n 4"),
    ("mpiexec", Some(Peer::Mpich), "-n 4"),
    ("torchrun", Some(Peer::Torch), "--nproc-per-node 4 --master-addr 127.0.0.1 --no-python"),
];

pub(super) fn run(run: &mut Run) -> Result<()> {
    if !(run.covers("rucx-ucc") || run.covers("rucx-examples"))
        || !EXAMPLE.contains(&run.args.filter)
    {
        return Ok(());
    }
    shell::build_debug(&["rucx"])?;
    let built = paths::target().join("debug");
    for (launcher, peer, arguments) in LAUNCHERS {
        let name = format!("example {EXAMPLE} under {launcher}");
        let folder = match peer {
            None => built.clone(),
            Some(peer) if run.all => peer.install()?.join("bin"),
            Some(peer) => match peer.find() {
                Some(prefix) => prefix.join("bin"),
                None => {
                    let reason = format!(
                        "{launcher} is not installed; `cargo xtask install {}`",
                        peer.name()
                    );
                    run.report.skip(name, &reason);
                    continue;
                }
            },
        };
        let job = Job::new(name, Kind::Program, "unshare").args(isolated::unshare_arguments()?);
        let job = job.args([folder.join(launcher).to_string_lossy()]).args(arguments.split(' '));
        let job = job.args([built.join("examples").join(EXAMPLE).to_string_lossy()]);
        let mut output = job.run();
        // Ranks that did not recognise the launcher would each start a job of their own, and pass.
        if output.stdout.matches(" 4 ranks").count() != 1 {
            output.failure.get_or_insert("the ranks did not form one job of four".into());
        }
        run.report.record(&job, &output, |_| false);
    }
    Ok(())
}
