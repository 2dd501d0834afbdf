//! `rucx doctor`.

use std::process::Command;

use crate::{Outcome, RUCX, rucx};

/// The line about `subject`, with single spaces.
fn finding(report: &str, subject: &str) -> String {
    let words = report.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let mut about = words.filter(|words| words.get(1).is_some_and(|it| it.starts_with(subject)));
    about.next().unwrap_or_else(|| panic!("nothing on {subject} in {report}")).join(" ")
}

#[test]
fn it_tries_what_the_settings_allow() {
    let report = Outcome::of(rucx("doctor").env("UCX_TLS", "sm,tcp")).success();
    assert!(finding(&report, "shm/").starts_with("ok "), "{report}");
    assert!(finding(&report, "tcp/").starts_with("ok "), "{report}");
    assert!(finding(&report, "self/").contains("UCX_TLS leaves it out"), "{report}");
}

#[test]
fn settings_that_leave_nothing_fail_and_are_named() {
    let variables = [("RUCX_TLS", "tcp"), ("RUCX_NET_DEVICES", "absent7")];
    let Outcome { status, stdout, .. } = Outcome::of(rucx("doctor").envs(variables));
    assert_eq!(status, Some(1));
    assert!(finding(&stdout, "settings").contains("absent7"), "{stdout}");
    assert!(finding(&stdout, "transports").starts_with("FAILED"), "{stdout}");
}

#[test]
fn a_low_descriptor_limit_gets_its_remedy() {
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -Sn 12 && RUCX_TLS=shm exec \"$0\" doctor", RUCX]);
    let Outcome { status, stdout, .. } = Outcome::of(&mut shell);
    assert_eq!(status, Some(1));
    assert!(finding(&stdout, "shm/").starts_with("FAILED"), "{stdout}");
    assert!(finding(&stdout, "descriptors").contains("ulimit -n"), "{stdout}");
}
