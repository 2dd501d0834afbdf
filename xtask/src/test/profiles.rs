//! Runs the conformance suite again under each of the verbs shim's imitations of an adapter.

use anyhow::Result;

use super::job::{Job, Kind};
use crate::vm;

pub(super) const SUITE: &str = "uct/conformance";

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
