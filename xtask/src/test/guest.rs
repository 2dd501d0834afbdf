//! The stage that boots the Soft-RoCE guest, once, for all the work that needs RDMA devices.

use std::time::Duration;
use std::{fs, mem};

use anyhow::Result;

use super::job::{Job, Kind, Output};
use super::{Run, profiles, repeats};
use crate::{paths, shell, vm};

/// The reason that the test kit's `require_rdma!` gives.
const NO_DEVICE: &str = "no RDMA device";
/// Follows each job's output on both streams, with its exit status.
const END_OF_JOB: &str = "---- exit status ";
/// For a guest that has frozen. Each test has a limit of its own, and together they take 15 minutes.
const TIME_LIMIT: Duration = Duration::from_secs(60 * 60);

/// Whether a test that was skipped for `reason` can run in the guest.
pub(super) fn can_help(reason: &str) -> bool {
    reason.starts_with(NO_DEVICE)
}

pub(super) fn run(run: &mut Run) -> Result<()> {
    if let Err(error) = vm::check_host() {
        let hardware = if cfg!(target_arch = "x86_64") { "" } else { "needs hardware: " };
        give_up(run, &format!("{hardware}{error}"));
    }
    let mut jobs = mem::take(&mut run.for_guest);
    jobs.extend(profiles::jobs(&jobs, run.args.full)?);
    if !run.args.full {
        jobs = jobs.into_iter().map(repeats::without_repeats).collect();
    }
    if jobs.is_empty() {
        return Ok(());
    }
    let script = paths::target().join("guest-tests.sh");
    fs::write(&script, jobs.iter().map(as_shell).collect::<String>())?;
    let mut vm = shell::cargo();
    vm.args([
        "xtask",
        "vm",
        "--env",
        "TESTKIT_SEED",
        "--timeout",
        &TIME_LIMIT.as_secs().to_string(),
    ]);
    let whole = Output::of(vm.args(["--", "sh"]).arg(script), 2 * TIME_LIMIT);

    let mut outputs = split(&whole.stdout).zip(split(&whole.stderr));
    for job in jobs {
        let output = match outputs.next() {
            Some(((stdout, status), (stderr, _))) => {
                let failure = (status != "0").then(|| format!("exit status {status}"));
                Output { stdout: stdout.into(), stderr: stderr.into(), failure }
            }
            None => Output { failure: Some("the guest ended first".into()), ..Output::default() },
        };
        let job = Job { name: format!("{} (guest)", job.name), ..job };
        run.report.record(&job, &output, |_| false);
    }
    Ok(())
}

/// Counts the work that was left for the guest as skipped.
pub(super) fn give_up(run: &mut Run, remedy: &str) {
    let reason = format!("{NO_DEVICE}, and no guest; {remedy}");
    for job in mem::take(&mut run.for_guest) {
        match job.kind {
            Kind::Named(tests) => {
                for test in tests {
                    run.report.skip(format!("{}: {test}", job.name), &reason);
                }
            }
            _ => run.report.skip(job.name, &reason),
        }
    }
}

/// Each job's output and exit status.
fn split(mut text: &str) -> impl Iterator<Item = (&str, &str)> {
    std::iter::from_fn(move || {
        let (output, rest) = text.split_once(END_OF_JOB)?;
        let (status, rest) = rest.split_once('\n')?;
        text = rest;
        Some((output, status))
    })
}

fn as_shell(job: &Job) -> String {
    let quote = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let mut words = vec!["env".into(), "-C".into(), job.folder.display().to_string()];
    // Tests share the two devices and the cable, which some of them cut.
    words.push("RUST_TEST_THREADS=1".into());
    words.extend(job.variables.iter().map(|(name, value)| format!("{name}={value}")));
    words.push(job.program.display().to_string());
    words.extend(job.arguments.iter().cloned());
    let command = words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ");
    let title = quote(&format!("---- {}", job.name));
    format!("echo {title}\n{command}\nend=\"{END_OF_JOB}$?\"; echo \"$end\"; echo \"$end\" >&2\n")
}
