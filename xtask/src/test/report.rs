//! Counts what passed, failed and was skipped.
//!
//! A harness calls a skipped test "ok", because it returned. The test's own line on standard
//! error, `SKIPPED <test>: <why>; <what would enable it>`, takes it out of that count.

use std::collections::BTreeMap;

use super::job::{Job, Kind, Output};

/// The prefix of a remedy that needs hardware, and not an installation.
const HARDWARE: &str = "; needs hardware:";
/// How much of each of a failed job's two streams the summary repeats.
const LAST_LINES: usize = 25;

#[derive(Debug, Default)]
pub(super) struct Report {
    passed: usize,
    failures: Vec<String>,
    /// What the failed jobs printed last, which is otherwise thousands of lines before the summary.
    last_words: String,
    /// The skipped tests, by reason and remedy.
    skips: BTreeMap<String, Vec<String>>,
}

impl Report {
    pub(super) fn fail(&mut self, what: String) {
        eprintln!("FAILED {what}");
        self.failures.push(what);
    }

    pub(super) fn skip(&mut self, test: String, reason: &str) {
        self.skips.entry(reason.to_owned()).or_default().push(test);
    }

    /// Counts a job's result. Tests whose reason for skipping `defer` accepts are returned instead.
    pub(super) fn record(
        &mut self,
        job: &Job,
        output: &Output,
        defer: fn(&str) -> bool,
    ) -> Vec<String> {
        let failed = results(&output.stdout, "FAILED");
        let mut skipped: BTreeMap<_, _> = output.stderr.lines().filter_map(parse_skip).collect();
        skipped.retain(|test, _| failed.iter().all(|(name, _)| name != test));

        let returned = match job.kind {
            Kind::Program => usize::from(output.failure.is_none()),
            _ => output.stdout.lines().filter_map(parse_passed).sum(),
        };
        self.passed += returned.saturating_sub(skipped.len());
        if !failed.is_empty() || output.failure.is_some() {
            self.last_words += &last_words(job, output);
        }
        for (test, _) in &failed {
            self.fail(format!("{}: {test}", job.name));
        }
        match (&output.failure, &job.kind) {
            _ if !failed.is_empty() => {}
            (Some(failure), _) => self.fail(format!("{}: {failure}", job.name)),
            (None, Kind::Named(tests)) if tests.len() != returned => {
                self.fail(format!("{}: ran {returned} of {} tests", job.name, tests.len()));
            }
            (None, _) => {}
        }
        for (test, why) in results(&output.stdout, "ignored") {
            let why = why.strip_prefix(", ").unwrap_or("ignored with no reason");
            self.skip(format!("{}: {test}", job.name), why);
        }
        let mut deferred = Vec::new();
        for (test, reason) in skipped {
            if defer(reason) {
                deferred.push(test.to_owned());
            } else {
                self.skip(format!("{}: {test}", job.name), reason);
            }
        }
        deferred
    }

    /// The numbers that failed and were skipped. If `strict`, avoidable skips are failures.
    fn counts(&self, strict: bool) -> (usize, usize) {
        let (mut failed, mut skipped) = (self.failures.len(), 0);
        for (reason, tests) in &self.skips {
            *if is_fatal(reason, strict) { &mut failed } else { &mut skipped } += tests.len();
        }
        (failed, skipped)
    }

    /// Whether something passed and nothing failed.
    pub(super) fn is_green(&self, strict: bool) -> bool {
        self.passed > 0 && self.counts(strict).0 == 0
    }

    pub(super) fn summary(&self, strict: bool) -> String {
        let mut text = String::new();
        for (reason, tests) in &self.skips {
            let verdict = if is_fatal(reason, strict) { "FAILED to run" } else { "Skipped" };
            text += &format!("\n{verdict}: {reason}\n    {}\n", tests.join("\n    "));
        }
        text += &self.last_words;
        if !self.failures.is_empty() {
            text += &format!("\nFAILED:\n    {}\n", self.failures.join("\n    "));
        }
        let (failed, skipped) = self.counts(strict);
        text + &format!("\n{} passed, {failed} failed, {skipped} skipped\n", self.passed)
    }
}

/// The end of a job's output, without the tests that passed or were skipped.
fn last_words(job: &Job, output: &Output) -> String {
    let is_news =
        |line: &&str| !line.is_empty() && !line.contains(" ... ok") && parse_skip(line).is_none();
    let mut text = format!("\nThe last lines of {}:\n", job.name);
    for stream in [&output.stderr, &output.stdout] {
        let lines: Vec<_> = stream.lines().rev().filter(is_news).take(LAST_LINES).collect();
        text.extend(lines.iter().rev().flat_map(|line| ["    ", line, "\n"]));
    }
    text
}

fn is_fatal(reason: &str, strict: bool) -> bool {
    strict && !reason.contains(HARDWARE)
}

/// The tests with a line `test <name> ... <verdict><rest>`, each with that rest.
fn results<'a>(stdout: &'a str, verdict: &str) -> Vec<(&'a str, &'a str)> {
    let parse = |line: &'a str| {
        let (test, result) = line.strip_prefix("test ")?.split_once(" ... ")?;
        Some((test.trim_end_matches(" - should panic"), result.strip_prefix(verdict)?))
    };
    stdout.lines().filter_map(parse).collect()
}

fn parse_passed(line: &str) -> Option<usize> {
    let (_, counts) = line.strip_prefix("test result: ")?.split_once(". ")?;
    counts.split_once(" passed")?.0.parse().ok()
}

fn parse_skip(line: &str) -> Option<(&str, &str)> {
    line.split_once("SKIPPED ")?.1.split_once(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: Kind, stdout: &str, stderr: &str, failure: Option<&str>) -> Report {
        let output = Output {
            stdout: stdout.into(),
            stderr: stderr.into(),
            failure: failure.map(Into::into),
        };
        let mut report = Report::default();
        report.record(&Job::new("suite", kind, "suite"), &output, |_| false);
        report
    }

    #[test]
    fn a_skip_is_no_pass_and_only_hardware_excuses_it_in_ci() {
        let stdout = "test d ... ignored, slow\ntest result: ok. 3 passed; 0 failed; 1 ignored";
        let stderr = "SKIPPED a::b: no nft; install it\nSKIPPED a::b: no nft; install it\n\
                      SKIPPED c: no GPU; needs hardware: a GPU";
        let report = record(Kind::Harness, stdout, stderr, None);
        assert!(report.summary(false).ends_with("\n1 passed, 0 failed, 3 skipped\n"));
        assert!(report.summary(true).ends_with("\n1 passed, 2 failed, 1 skipped\n"));
        assert!(report.is_green(false) && !report.is_green(true));
    }

    #[test]
    fn failures_are_named_and_a_crash_is_one() {
        let stdout = "test a ... FAILED\ntest result: FAILED. 2 passed; 1 failed";
        let failed = record(Kind::Harness, stdout, "", Some("exit status: 101"));
        assert!(failed.summary(false).ends_with("suite: a\n\n2 passed, 1 failed, 0 skipped\n"));
        let crashed = record(Kind::Harness, "test a ... ok", "", Some("signal: 11"));
        assert_eq!(crashed.failures, ["suite: signal: 11"]);
    }

    #[test]
    fn the_summary_repeats_the_cause_of_a_failure_and_nothing_of_a_success() {
        let stdout = "test a ... FAILED\n".to_owned() + &"test b ... ok\n".repeat(100);
        let stderr = "the cause\n".to_owned() + &"SKIPPED c: no nft; install it\n".repeat(100);
        let summary =
            record(Kind::Harness, &stdout, &stderr, Some("exit status: 101")).summary(true);
        assert!(
            summary.contains("of suite:\n    the cause\n    test a ... FAILED\n\n"),
            "{summary}"
        );
        assert!(!record(Kind::Program, "", &stderr, None).summary(true).contains("the cause"));
    }

    #[test]
    fn running_nothing_is_not_green() {
        let nothing = "test result: ok. 0 passed; 0 failed";
        assert!(!record(Kind::Harness, nothing, "", None).is_green(false));
        let named = record(Kind::Named(vec!["a".into()]), nothing, "", None);
        assert_eq!(named.failures, ["suite: ran 0 of 1 tests"]);
    }
}
