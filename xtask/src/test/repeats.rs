//! The tests that the guest runs only with `--full`, because they repeat others in a second setting.

use super::job::{Job, Kind};
use super::profiles::SUITE;

/// The case whose setting changes only the interface's attributes, and so how it signals.
const WITHOUT_ATOMICS: &str = "rc_without_atomics::";
/// The names of the tests that the setting affects contain one of these. The others repeat `rc`'s.
const ABOUT_ATOMICS: &[&str] = &["capabilit", "it_lacks", "signal", "flag", "immediate"];

/// ucp's modules that test its own bookkeeping. They run on four transports besides `ud`, whose
/// protocols the other modules cover.
const BOOKKEEPING: &[&str] = &["cancel::", "connections::", "costs::", "flood::", "futures::"];

fn is_repeat(job: &str, test: &str) -> bool {
    match job {
        SUITE => test
            .strip_prefix(WITHOUT_ATOMICS)
            .is_some_and(|name| !ABOUT_ATOMICS.iter().any(|word| name.contains(word))),
        "ucp/ucp" => test.contains("::ud::") && BOOKKEEPING.iter().any(|it| test.starts_with(it)),
        _ => false,
    }
}

/// `job`, less its repeats.
pub(super) fn without_repeats(job: Job) -> Job {
    let Kind::Named(tests) = &job.kind else { return job };
    let kept = Vec::from_iter(tests.iter().filter(|test| !is_repeat(&job.name, test)).cloned());
    // With no names, a harness would run all its tests.
    if kept.is_empty() { job } else { job.only(kept) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(job: &str, tests: &[&str]) -> Vec<String> {
        let tests = tests.iter().map(|&test| test.into()).collect();
        without_repeats(Job::new(job, Kind::Harness, "suite").only(tests)).arguments.split_off(1)
    }

    #[test]
    fn only_the_repeats_of_the_suite_itself_are_left_out() {
        let tests = ["rc::closes", "rc_without_atomics::closes", "rc_without_atomics::signals"];
        assert_eq!(kept(SUITE, &tests), [tests[0], tests[2]]);
        assert_eq!(kept("uct/conformance as no-srq", &tests), tests);
    }

    #[test]
    fn ucp_keeps_its_protocols_on_ud_and_whatever_is_asked_for_alone() {
        let tests = ["cancel::rc::drops", "cancel::ud::drops", "tags::ud::matches"];
        assert_eq!(kept("ucp/ucp", &tests), [tests[0], tests[2]]);
        assert_eq!(kept("ucp/ucp", &tests[1..2]), [tests[1]]);
    }
}
