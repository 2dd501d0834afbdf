//! `rucx run`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Outcome, rucx};

fn shell(ranks: u32, script: &str) -> Command {
    let mut command = rucx(&format!("run -n {ranks} -- sh -c"));
    command.arg(script);
    command
}

#[test]
fn each_rank_knows_its_place() {
    let output = Outcome::of(&mut shell(3, "echo $RUCX_RANK/$RUCX_SIZE")).success();
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort();
    assert_eq!(lines, ["0/3", "1/3", "2/3"]);
}

// In these tests the output ends only when every `sleep`, which holds the pipe, has gone.

#[test]
fn a_failure_ends_the_others_and_gives_the_status() {
    let _watchdog = rucx_testkit::watchdog();
    let stubborn = "trap '' TERM; [ $RUCX_RANK = 1 ] && exit 7; sleep 9999; true";
    Outcome::of(&mut shell(3, stubborn)).assert_fails(7, "rank 1 exited with status 7");
    let killed = "[ $RUCX_RANK = 0 ] && kill -KILL $$; sleep 9999; true";
    Outcome::of(&mut shell(2, killed)).assert_fails(137, "rank 0 was killed by SIGKILL");
}

fn sleeping_job(script: &str) -> Child {
    let mut job = shell(2, script).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(job.stdout.as_mut().unwrap()).lines();
    assert_eq!(lines.take(2).count(), 2);
    job
}

#[test]
fn no_rank_outlives_the_launcher() {
    let _watchdog = rucx_testkit::watchdog();
    let job = sleeping_job("echo up; sleep 9999; true");
    kill(Pid::from_raw(job.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(job.wait_with_output().unwrap().status.code(), Some(130));

    let mut job = sleeping_job("echo up; exec sleep 9999");
    job.kill().unwrap();
    assert_eq!(job.wait_with_output().unwrap().status.code(), None);
}

#[test]
fn wrong_usage_and_a_missing_program_are_told_apart() {
    Outcome::of(&mut rucx("run -n 0 true")).assert_fails(2, "--ranks");
    Outcome::of(&mut rucx("run -n 2 ./no-such-program")).assert_fails(1, "no-such-program");
}
