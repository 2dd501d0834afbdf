//! The stage that runs the tests of device memory again on CUDA: on a GPU if there is one, and
//! otherwise on the stand-in driver.

use anyhow::Result;

use super::cargo::{self, Artifact};
use super::job::Job;
use super::{Run, guest};
use crate::clients::Driver;
use crate::shell;

/// The folders of the packages whose tests of device memory have `device` in their names.
const WITH_DEVICE_TESTS: &[&str] = &["ucp", "ucc", "xfer"];
const EXAMPLE: &str = "engine_pair";

pub(super) fn run(run: &mut Run) -> Result<()> {
    let mut jobs = Vec::new();
    // The build of the stage `tests`.
    for artifact in cargo::build(shell::cargo().args(cargo::selection(run)))? {
        jobs.extend(job(&artifact, &run.args.filter)?);
    }
    if jobs.is_empty() {
        return Ok(());
    }
    if Driver::best() != Driver::Real {
        let reason = "they ran only on the stand-in driver; needs hardware: an NVIDIA GPU";
        run.report.skip("the device tests on a GPU".into(), reason);
    }
    for driver in [Driver::best(), Driver::OldStandIn] {
        let variables = driver.variables()?;
        for job in &jobs {
            let job = variables.iter().fold(job.clone(), |job, (name, value)| job.env(name, value));
            execute(run, &Job { name: format!("{} {driver}", job.name), ..job }, driver);
        }
    }
    Ok(())
}

/// What this executable has to run, if anything.
fn job(artifact: &Artifact, filter: &str) -> Result<Option<Job>> {
    if artifact.is_example() && artifact.name() == EXAMPLE {
        return Ok(EXAMPLE.contains(filter).then(|| artifact.example(&[])));
    }
    if !WITH_DEVICE_TESTS.contains(&artifact.package().as_str()) {
        return Ok(None);
    }
    let mut tests = artifact.tests()?;
    tests.retain(|test| {
        test.contains(filter) && (artifact.name() == "cuda" || test.contains("device"))
    });
    Ok((!tests.is_empty()).then(|| artifact.harness().only(tests)))
}

fn execute(run: &mut Run, job: &Job, driver: Driver) {
    let mut output = job.run();
    // Without a GPU the example takes host memory, and succeeds.
    if job.name.contains(EXAMPLE) && !output.stdout.contains("is on GPU") {
        output.failure.get_or_insert_with(|| "it used no GPU".into());
    }
    let need_rdma = run.report.record(job, &output, guest::can_help);
    // The guest is slow, so it runs them once. It has no GPU.
    if !need_rdma.is_empty() && driver == Driver::StandIn {
        run.for_guest.push(job.only(need_rdma));
    } else if driver == Driver::Real {
        for test in need_rdma {
            let reason = "a GPU needs a real adapter; needs hardware: two RDMA ports";
            run.report.skip(format!("{}: {test}", job.name), reason);
        }
    }
}
