//! `rucx doctor`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use rucx_testkit::{TempDir, require_rdma};

use crate::{Outcome, RUCX, reserve_port, rucx};

const NO_HOME: &str = "/nonexistent/home";

fn doctor() -> Command {
    let mut command = rucx("doctor");
    command.env("HOME", NO_HOME).env_remove("RUCX_SECRET");
    command
}

/// The line about `subject`, with single spaces.
fn finding(report: &str, subject: &str) -> String {
    let words = report.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let mut about = words.filter(|words| words.get(1).is_some_and(|it| it.starts_with(subject)));
    about.next().unwrap_or_else(|| panic!("nothing on {subject} in {report}")).join(" ")
}

#[test]
fn it_tries_what_the_settings_allow() {
    let report = Outcome::of(doctor().env("UCX_TLS", "sm,tcp")).success();
    assert!(finding(&report, "shm/").starts_with("ok "), "{report}");
    assert!(finding(&report, "tcp/").starts_with("ok "), "{report}");
    assert!(finding(&report, "self/").contains("UCX_TLS leaves it out"), "{report}");
}

#[test]
fn settings_that_leave_nothing_fail_and_are_named() {
    let variables = [("RUCX_TLS", "tcp"), ("RUCX_NET_DEVICES", "absent7")];
    let Outcome { status, stdout, .. } = Outcome::of(doctor().envs(variables));
    assert_eq!(status, Some(1));
    assert!(finding(&stdout, "settings").contains("absent7"), "{stdout}");
    assert!(finding(&stdout, "transports").starts_with("FAILED"), "{stdout}");
}

#[test]
fn a_low_descriptor_limit_gets_its_remedy() {
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -n 12 && RUCX_TLS=shm exec \"$0\" doctor", RUCX]);
    let Outcome { status, stdout, .. } = Outcome::of(shell.env("HOME", NO_HOME));
    assert_eq!(status, Some(1));
    assert!(finding(&stdout, "shm/").starts_with("FAILED"), "{stdout}");
    assert!(finding(&stdout, "descriptors").contains("ulimit -n"), "{stdout}");
}

#[test]
fn it_makes_the_key_file_and_reports_on_the_secret_without_showing_it() {
    let report = |name: &str, value: &std::ffi::OsStr| {
        Outcome::of(doctor().env("RUCX_TLS", "shm").env(name, value))
    };
    let homes = [TempDir::new(), TempDir::new()];
    let in_home = |index: usize| report("HOME", homes[index].path().as_os_str());
    let fingerprint = |index| {
        let line = finding(&in_home(index).success(), "secret");
        line.split_once("fingerprint").unwrap_or_else(|| panic!("{line}")).1.to_owned()
    };
    let first = fingerprint(0);
    assert_ne!(fingerprint(1), first);
    let files = homes.each_ref().map(|home| home.path().join(".rucx/key"));
    fs::copy(&files[0], &files[1]).unwrap();
    assert_eq!(fingerprint(1), first);

    fs::set_permissions(&files[0], Permissions::from_mode(0o640)).unwrap();
    let Outcome { status, stdout, .. } = in_home(0);
    let line = finding(&stdout, "secret");
    assert!(
        status == Some(1) && line.starts_with("FAILED") && line.contains("chmod 600"),
        "{line}"
    );

    let stdout = report("RUCX_ADMIT", "anyone".as_ref()).success();
    assert!(finding(&stdout, "access").starts_with("WARNING"), "{stdout}");
    assert!(finding(&stdout, "secret").contains("set RUCX_SECRET"), "{stdout}");
    let stdout = report("RUCX_SECRET", "hunter2".as_ref()).success();
    assert!(
        finding(&stdout, "secret").contains("short") && !stdout.contains("hunter2"),
        "{stdout}"
    );
}

/// The outcomes of a client and a server on this host, each with its own settings.
fn between_two(settings: [&[(&str, &str)]; 2]) -> [Outcome; 2] {
    let (_holder, port) = reserve_port();
    let start = |arguments: &str, settings: &[(&str, &str)]| {
        let mut command = doctor();
        command.args(arguments.split(' ')).arg(format!("--port={port}"));
        command.env("RUCX_CONNECT_TIMEOUT", "120s").envs(settings.iter().copied());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let server = start("--listen", settings[1]);
    [start("127.0.0.1 --size=20000", settings[0]), server]
        .map(|side| side.wait_with_output().unwrap().into())
}

#[test]
fn two_hosts_print_the_same_report() {
    let [client, server] = between_two([&[("RUCX_TLS", "shm,tcp")]; 2]).map(Outcome::success);
    let rows = Vec::from_iter(client.lines().filter(|line| line.contains(" µs | ")));
    assert!(matches!(rows[..], [row] if row.starts_with("| tcp | any | any | ")), "{client}");
    assert_eq!(client, server);

    for side in between_two([&[("RUCX_TLS", "tcp")], &[("RUCX_TLS", "shm")]]) {
        assert!(side.status == Some(1) && side.stdout.contains("no transport in common"));
    }
}

#[test]
fn two_hosts_try_each_adapter_and_show_its_rate() {
    let [near, far] = require_rdma!();
    let settings = [near, far].map(|port| [("RUCX_TLS", "rc,ud"), ("RUCX_NET_DEVICES", port)]);
    let [report, _] = between_two([&settings[0], &settings[1]]).map(Outcome::success);
    for transport in ["rc", "ud"] {
        let start = format!("| {transport} | {near} | {far} | ");
        let row = report.lines().find(|line| line.starts_with(&start));
        assert!(
            row.is_some_and(|it| it.matches("Gb/s").count() == 2 && it.ends_with("% |")),
            "{report}"
        );
    }
}

#[test]
fn an_adapter_that_cannot_be_used_or_only_in_part_is_named() {
    require_rdma!();
    for (profile, verdict, reason) in [("iwarp", "WARNING", "iWARP"), ("efa", "skipped", "not rc")]
    {
        let mut command = doctor();
        command.envs(rucx_testkit::verbs_shim::variables(profile)).env("RUCX_TLS", "self");
        let line = finding(&Outcome::of(&mut command).stdout, "adapter");
        assert!(line.starts_with(verdict) && line.contains(reason), "{line}");
    }
}
