//! Runs the conformance suite again under each of the verbs shim's imitations of an adapter.

use anyhow::Result;

use super::job::{Job, Kind};
use crate::vm;

const SUITE: &str = "uct/conformance";

/// Each profile, and the lines of the suite that its adapter can run.
const PROFILES: [(&str, &[&str]); 5] = [
    ("connectx-ib", &["rc", "ud"]),
    ("connectx-roce", &["rc", "ud"]),
    ("broadcom", &["rc", "ud"]),
    ("no-srq", &["rc_without_atomics", "ud"]),
    ("efa", &["ud"]),
];

/// The tests that run without `--full`. They reach the limits on sizes, pieces and queues.
const REPRESENTATIVE: &[&str] = &[
    "every_form_carries_every_size_up_to_its_limit",
    "a_full_queue_pushes_back_and_loses_nothing",
    "a_killed_peer_fails_all_that_is_pending_and_harms_no_other",
    "pieces_are_gathered_and_scattered",
    "an_immediate_follows_its_bytes",
];

/// The case whose setting changes only the interface's attributes, and so how it signals.
const WITHOUT_ATOMICS: &str = "rc_without_atomics::";
/// The names of the tests that the setting affects contain one of these. The others repeat `rc`'s.
const ABOUT_ATOMICS: &[&str] = &["capabilit", "it_lacks", "signal", "flag", "immediate"];

/// `job`, less the tests of the suite that only `--full` repeats without atomics.
pub(super) fn without_repeats(job: Job) -> Job {
    let Kind::Named(tests) = &job.kind else { return job };
    let is_repeat = |test: &str| {
        let name = test.strip_prefix(WITHOUT_ATOMICS);
        name.is_some_and(|name| !ABOUT_ATOMICS.iter().any(|word| name.contains(word)))
    };
    let kept = Vec::from_iter(tests.iter().filter(|test| !is_repeat(test)).cloned());
    // With no names, a harness would run all its tests.
    if job.name == SUITE && !kept.is_empty() { job.only(kept) } else { job }
}

/// The suite's job among `jobs`, once for each profile.
pub(super) fn jobs(jobs: &[Job], full: bool) -> Result<Vec<Job>> {
    let Some(suite @ Job { kind: Kind::Named(tests), .. }) =
        jobs.iter().find(|it| it.name == SUITE)
    else {
        return Ok(Vec::new());
    };
    let shim = vm::build_shim()?;
    let under = |(profile, lines): (&str, &[&str])| {
        let is_chosen = |test: &&String| {
            test.split_once("::").is_some_and(|(line, name)| {
                lines.contains(&line) && (full || REPRESENTATIVE.contains(&name))
            })
        };
        let chosen: Vec<_> = tests.iter().filter(is_chosen).cloned().collect();
        let job = (!chosen.is_empty()).then(|| suite.only(chosen))?;
        let job = job.env("LD_LIBRARY_PATH", &shim).env("VERBS_SHIM_PROFILE", profile);
        Some(Job { name: format!("{SUITE} as {profile}"), ..job })
    };
    Ok(PROFILES.into_iter().filter_map(under).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_repeats_of_the_suite_itself_are_left_out() {
        let tests = ["rc::closes", "rc_without_atomics::closes", "rc_without_atomics::signals"];
        let arguments = |name| {
            let job = Job::new(name, Kind::Harness, "suite").only(tests.map(Into::into).into());
            without_repeats(job).arguments
        };
        assert_eq!(arguments(SUITE), ["--exact", tests[0], tests[2]]);
        assert_eq!(arguments("uct/conformance as no-srq")[1..], tests);
    }
}
