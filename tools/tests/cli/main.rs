//! The `rucx` command, run as its users run it.

mod collectives;
mod doctor;
mod exec;
mod gpus;
mod indexer;
mod info;
mod perftest;
mod perftest_flags;
mod run;
mod traffic;

use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Command, Output};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};

const RUCX: &str = env!("CARGO_BIN_EXE_rucx");

/// The command with `arguments`, which are split at spaces.
fn rucx(arguments: &str) -> Command {
    let mut command = Command::new(RUCX);
    command.args(arguments.split_whitespace());
    command
}

/// A port for a server. While the socket is open, no other test gets it as a free port.
fn reserve_port() -> (OwnedFd, u16) {
    let holder =
        socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)
            .unwrap();
    socket::bind(holder.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, 0)).unwrap();
    // The holder does not listen, so with this the server can bind the port too.
    socket::setsockopt(&holder, sockopt::ReuseAddr, &true).unwrap();
    let port = socket::getsockname::<SockaddrIn>(holder.as_raw_fd()).unwrap().port();
    (holder, port)
}

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// The standard output of a command that must have succeeded.
    #[track_caller]
    fn success(self) -> String {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    fn assert_fails(&self, status: i32, cause: &str) {
        assert!(self.stderr.contains(cause), "no {cause:?} in: {}", self.stderr);
        assert_eq!(self.status, Some(status), "{}", self.stderr);
    }
}

#[test]
fn every_subcommand_has_help_with_an_example() {
    let overview = Outcome::of(&mut rucx("--help")).success();
    let listed = overview.lines().skip_while(|&line| line != "Commands:").skip(1);
    let names: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"run"), "{overview}");
    for name in names.into_iter().filter(|&name| name != "help") {
        let help = Outcome::of(&mut rucx(&format!("{name} --help"))).success();
        assert!(help.contains("Example"), "{help}");
    }
}

#[test]
fn settings_are_checked_and_misspellings_noticed() {
    let bad = Outcome::of(rucx("run -n 1 true").env("UCX_RNDV_THRESH", "lots"));
    bad.assert_fails(1, "UCX_RNDV_THRESH=\"lots\"");
    assert_eq!(bad.stderr.lines().count(), 1);
    Outcome::of(rucx("run -n 1 true").env("RUCX_TSL", "tcp")).assert_fails(0, "mean RUCX_TLS?");
}

#[test]
fn bash_completes_subcommands_and_flags() {
    let script = Outcome::of(&mut rucx("completions bash")).success();
    let complete = |words: &str| {
        let ask = r#"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _rucx rucx "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        let mut bash = Command::new("bash");
        bash.args(["-c", &(script.trim_end().to_owned() + ask), "bash"]).args(words.split(' '));
        Outcome::of(&mut bash).success()
    };
    assert_eq!(complete("rucx perf"), "perftest\n");
    assert_eq!(complete("rucx exec --lib"), "--library\n");
    assert_eq!(complete("rucx perftest --pai"), "--pair\n");
}
