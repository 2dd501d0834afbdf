//! The stage that installs the Python package from an unoptimised wheel, and tests that.

use anyhow::Result;

use super::Run;
use super::job::{Job, Kind, Output};
use crate::install::Peer;
use crate::wheel::Environment;
use crate::{isolated, paths};

pub(super) fn run(run: &mut Run) -> Result<()> {
    if !run.covers("rucx-python") {
        return Ok(());
    }
    if run.all {
        Peer::Torch.install()?;
    } else if Peer::Torch.find().is_none() {
        run.report.skip("python".into(), "PyTorch is not installed; `cargo xtask install torch`");
        return Ok(());
    }
    let environment = Environment::with_tools()?;
    let wheel = environment.build_wheel("dev", &paths::target().join("debug/wheels"))?;
    environment.install(wheel.as_os_str(), "dev")?;
    let python = environment.python().display().to_string();

    let job = Job::new("pytest", Kind::Harness, "unshare").args(isolated::unshare_arguments()?);
    let job = job.args([&python, "-m", "pytest", "-q", "-rfEs", "--no-fold-skipped", "--tb=short"]);
    let job = job.args(["-k", &run.args.filter]).args(run.args.full.then_some("--full"));
    let job = job.env("PYTHONPATH", "");
    run.report.record(&job, &as_harness(job.run()), |_| false);
    if !run.args.filter.is_empty() {
        return Ok(());
    }

    let stubs = Job::new("the Python stubs", Kind::Program, python).env("PYTHONPATH", "");
    let stubs = Job { folder: paths::target(), ..stubs };
    run.execute(&stubs.args(["-m", "mypy.stubtest", "rucx._native"]));
    let failure = environment.check_installation().err().map(|error| format!("{error:#}"));
    let installed = Job::new("the installed wheel", Kind::Program, "rucx");
    run.report.record(&installed, &Output { failure, ..Output::default() }, |_| false);
    Ok(())
}

/// Adds pytest's summary again, in the words of Rust's test harness, which the report reads.
fn as_harness(mut output: Output) -> Output {
    let mut added = String::new();
    for line in output.stdout.lines() {
        let (verdict, rest) = line.split_once(' ').unwrap_or_default();
        let (test, why) = rest.split_once(" - ").unwrap_or((rest, ""));
        match verdict {
            "FAILED" | "ERROR" if test.starts_with("python/") => {
                added += &format!("test {test} ... FAILED\n")
            }
            "SKIPPED" if test.starts_with("python/") => {
                added +=
                    &format!("test {test} ... ignored, {}\n", why.trim_start_matches("Skipped: "));
            }
            _ => {}
        }
    }
    let totals = Vec::from_iter(output.stdout.lines().last().unwrap_or("").split([' ', ',']));
    let passed = totals.windows(2).find(|pair| pair[1] == "passed").map_or("0", |pair| pair[0]);
    added += &format!("test result: ok. {passed} passed; \n");
    output.stdout += &added;
    // pytest's code for a filter that leaves no test.
    output.failure.take_if(|failure| failure == "exit status: 5");
    output
}

#[cfg(test)]
mod tests {
    use super::super::report::Report;
    use super::*;

    #[test]
    fn each_of_pytests_results_is_counted() {
        let stdout = "..Fs\n\
            FAILED python/tests/a.py::fails[a b] - assert 1 == 2\n\
            SKIPPED python/tests/a.py::skips - Skipped: no GPU; needs hardware: one\n\
            1 failed, 2 passed, 1 skipped in 0.1s\n";
        let failure = Some("exit status: 1".into());
        let output = as_harness(Output { stdout: stdout.into(), failure, ..Output::default() });
        let mut report = Report::default();
        report.record(&Job::new("pytest", Kind::Harness, "python"), &output, |_| false);
        let summary = report.summary(true);
        assert!(summary.ends_with("2 passed, 1 failed, 1 skipped\n"), "{summary}");
        assert!(summary.contains("pytest: python/tests/a.py::fails[a b]\n"), "{summary}");
    }
}
