//! `rucx exec`. `cargo xtask clients` runs the MPIs, NIXL and other real clients under it.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use rucx_testkit::{Errno, TempDir, libc};

use crate::{Outcome, RUCX};

const WARNING: &str = "none of its processes on this host used rucx's libucp";

/// Makes a worker with whichever `libucp` is preloaded, and fails if none is.
const CLIENT: &str = "
int ucp_init_version(unsigned, unsigned, void *, void *, void **) __attribute__((weak));
int ucp_worker_create(void *, void *, void **) __attribute__((weak));
int main(void) {
    static long params[64];
    void *context, *worker;
    return !ucp_init_version || ucp_init_version(1, 22, params, 0, &context)
        || ucp_worker_create(context, params, &worker);
}";

/// Cargo builds it as a dependency of the tests.
fn library() -> PathBuf {
    Path::new(RUCX).with_file_name("deps/libucp.so")
}

/// A folder for a test's programs, which is also the command's folder for temporary files.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(TempDir::new())
    }

    fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    /// Another thread's child could inherit a descriptor that we wrote with, and make the copy busy.
    fn install_rucx(&self, name: &str) -> PathBuf {
        Outcome::of(Command::new("cp").arg(RUCX).arg(self.path(name))).success();
        self.path(name)
    }

    fn compile(&self, name: &str, source: &str, flags: &[&str]) {
        fs::write(self.path("source.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.arg("-fPIC").args(flags).arg(self.path("source.c")).arg("-o").arg(self.path(name));
        Outcome::of(&mut cc).success();
    }

    fn command(&self, rucx: impl AsRef<Path>) -> Command {
        let mut command = Command::new(rucx.as_ref());
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.stderr(Stdio::piped());
        command.env("TMPDIR", self.0.path()).env("UCX_TLS", "self").current_dir(self.0.path());
        command.arg("exec");
        command
    }

    fn exec(&self, words: &[&str]) -> Command {
        let mut command = self.command(RUCX);
        command.arg("--library").arg(library()).arg("--").args(words);
        command
    }

    fn shell(&self, script: &str) -> Command {
        self.exec(&["sh", "-c", script])
    }

    fn has_usage_file(&self) -> bool {
        let mut files = fs::read_dir(self.0.path()).unwrap();
        files.any(|file| file.unwrap().file_name().to_string_lossy().starts_with("rucx-exec"))
    }
}

/// The variables that a command gets when the user has set these.
fn environment(given: &[(&str, &str)]) -> HashMap<String, String> {
    let scratch = Scratch::new();
    let output = Outcome::of(scratch.exec(&["env"]).envs(given.iter().copied())).success();
    let pairs = output.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Starts a command, and waits for its first line.
fn started(command: &mut Command) -> (Child, Pid) {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(next_line(&mut child), "up");
    let pid = Pid::from_raw(child.id() as i32);
    (child, pid)
}

fn next_line(child: &mut Child) -> String {
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
}

#[test]
fn the_library_is_found_in_a_build_folder_and_in_an_installation() {
    let scratch = Scratch::new();
    let preloaded =
        |rucx: &Path| Outcome::of(scratch.command(rucx).args(["printenv", "LD_PRELOAD"])).success();
    for (rucx, place) in [("debug/rucx", "debug/libucp.so"), ("bin/rucx", "lib/libucp.so.0")] {
        let rucx = scratch.install_rucx(rucx);
        Outcome::of(scratch.command(&rucx).arg("true")).assert_fails(1, "cargo xtask dist");
        symlink(library(), scratch.path(place)).unwrap();
        assert!(preloaded(&rucx).ends_with(&format!("/{place}\n")));
    }
    symlink(scratch.path("bin/rucx"), scratch.path("home/bin/rucx")).unwrap();
    assert_eq!(preloaded(&scratch.path("home/bin/rucx")), preloaded(&scratch.path("bin/rucx")));
}

#[test]
fn a_library_that_would_leave_the_program_on_ucx_is_refused() {
    let scratch = Scratch::new();
    scratch.compile("ucx.so", "void ucp_init_version(void) {}", &["-shared"]);
    symlink(library(), scratch.path("my files/libucp.so")).unwrap();
    for (file, cause) in [
        ("ucx.so", "is not rucx's libucp"),
        ("source.c", "cannot load"),
        ("missing.so", "cannot load"),
        ("my files/libucp.so", "no space or colon"),
    ] {
        let outcome = Outcome::of(scratch.command(RUCX).args(["--library", file, "echo", "ran"]));
        outcome.assert_fails(1, cause);
        assert_eq!(outcome.stdout, "");
    }
}

#[test]
fn what_the_user_has_set_is_kept() {
    let ours = library().display().to_string();
    let plain = environment(&[("OMPI_MCA_pml", "")]);
    assert_eq!([&plain["LD_PRELOAD"], &plain["OMPI_MCA_pml"]], [&ours, "ucx"]);
    assert_eq!([&plain["MPIR_CVAR_CH4_NETMOD"], &plain["FI_MLX_DEVICES"]], ["ucx", "all"]);
    // It would make `MPI_Comm_split_type` put each rank on a host of its own.
    assert_eq!(plain.get("MPIR_CVAR_NOLOCAL"), None);

    let kept = environment(&[
        ("LD_PRELOAD", &format!("{ours} libm.so.6")),
        ("OMPI_MCA_pml", "ob1"),
        ("MPICH_CH4_NETMOD", "ofi"),
        ("FI_UCX_DEVICES", "mlx5_0:1"),
        ("UCX_NET_DEVICES", "lo"),
    ]);
    assert_eq!(kept["LD_PRELOAD"], format!("libm.so.6:{ours}"));
    assert_eq!((&kept["OMPI_MCA_pml"][..], kept.get("MPIR_CVAR_CH4_NETMOD")), ("ob1", None));
    assert_eq!([&kept["FI_UCX_DEVICES"], &kept["FI_MLX_DEVICES"]], ["mlx5_0:1", "lo"]);
}

#[test]
fn open_mpi_is_told_to_export_the_preload_and_the_settings_but_not_the_secret() {
    let [list, internal] = ["", "_internal"].map(|end| format!("OMPI_MCA_mca_base_env_list{end}"));
    let plain = environment(&[("RUCX_SECRET", "sesame")]);
    assert_eq!(plain["PMIX_MCA_pmdl_ompi_include_envars"], "OMPI_*,OPAL_*,LD_PRELOAD,UCX_TLS");
    assert_eq!((&plain[&internal][..], plain.get(&list)), ("LD_PRELOAD;UCX_TLS", None));

    let listed = environment(&[(&list, "PATH;UCX_TLS=tcp")]);
    assert_eq!((&listed[&list][..], listed.get(&internal)), ("PATH;UCX_TLS=tcp;LD_PRELOAD", None));
    assert_eq!(listed["PMIX_MCA_pmdl_ompi_include_envars"], "OMPI_*,OPAL_*,LD_PRELOAD");

    let scratch = Scratch::new();
    let mut echo = scratch.exec(&["echo", "--mca", "mca_base_env_list", "A=b", "app"]);
    assert_eq!(
        Outcome::of(&mut echo).success(),
        "--mca mca_base_env_list A=b;LD_PRELOAD;UCX_TLS app\n"
    );
}

#[test]
fn a_preload_in_a_launchers_options_does_not_replace_the_library() {
    let (scratch, merged) = (Scratch::new(), format!("profiler.so:{}", library().display()));
    for (options, is_merged) in [
        ("-x LD_PRELOAD=profiler.so app", true),
        ("-genv LD_PRELOAD profiler.so app", true),
        ("-env LD_PRELOAD=profiler.so app", true),
        ("-x LD_PRELOAD profiler.so", false),
        ("app LD_PRELOAD=profiler.so -genv LD_PRELOAD", false),
    ] {
        let output = Outcome::of(scratch.exec(&["echo"]).args(options.split(' '))).success();
        let preload = if is_merged { &merged } else { "profiler.so" };
        assert_eq!(output.trim_end(), options.replace("profiler.so", preload));
    }
}

#[test]
fn arguments_and_standard_input_reach_the_command_unchanged() {
    let scratch = Scratch::new();
    let words = ["sh", "-c", r#"cat; printf '<%s>' "$@""#, "sh", "--help", "--", "a  b;$X", ""];
    let mut command = scratch.exec(&words);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input").unwrap();
    let output = Outcome::from(child.wait_with_output().unwrap()).success();
    assert_eq!(output, "input<--help><--><a  b;$X><>");
}

#[test]
fn it_ends_as_the_command_does() {
    let scratch = Scratch::new();
    Outcome::of(&mut scratch.shell("exit 7")).assert_fails(7, "");
    Outcome::of(&mut scratch.exec(&["./missing"])).assert_fails(127, "\"./missing\"");
    Outcome::of(&mut scratch.exec(&["/"])).assert_fails(126, "cannot start");
    Outcome::of(&mut scratch.exec(&[])).assert_fails(2, "<COMMAND>");
    for signal in [libc::SIGKILL, libc::SIGPIPE, libc::SIGRTMIN() + 1] {
        let status = scratch.shell(&format!("kill -{signal} $$")).status().unwrap();
        assert_eq!(status.signal(), Some(signal));
    }
    assert!(!scratch.has_usage_file());
}

#[test]
fn a_value_for_ucx_that_rucx_cannot_use_stops_nothing() {
    let scratch = Scratch::new();
    Outcome::of(scratch.exec(&["true"]).env("UCX_RNDV_THRESH", "lots")).success();
    Outcome::of(scratch.exec(&["true"]).env("RUCX_RNDV_THRESH", "lots")).assert_fails(1, "lots");
}

/// Prints the number of each signal that it gets, and ends at SIGTERM.
const SIGNAL_PRINTER: &str = r#"
#include <signal.h>
#include <stdio.h>
int main(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, 0);
    setlinebuf(stdout);
    puts("up");
    for (int number = 0; number != SIGTERM; printf("%d\n", number)) sigwait(&all, &number);
    return 3;
}"#;

#[test]
fn signals_are_passed_on() {
    let (_watchdog, scratch) = (rucx_testkit::watchdog(), Scratch::new());
    scratch.compile("printer", SIGNAL_PRINTER, &[]);
    let mut command = scratch.exec(&["./printer"]);
    // The kernel discards SIGTSTP in a group that has no parent outside it.
    command.process_group(0);
    let (mut child, pid) = started(&mut command);
    use Signal::*;
    for signal in [SIGHUP, SIGINT, SIGUSR1, SIGTSTP, SIGCONT, SIGTERM] {
        kill(pid, signal).unwrap();
        assert_eq!(next_line(&mut child), (signal as i32).to_string());
        if signal == SIGTSTP {
            let state = waitpid(pid, Some(WaitPidFlag::WUNTRACED));
            assert_eq!(state, Ok(WaitStatus::Stopped(pid, SIGTSTP)));
        }
    }
    assert_eq!(child.wait().unwrap().code(), Some(3));
}

/// A pseudo-terminal's two ends.
#[allow(unsafe_code)]
fn open_terminal() -> (fs::File, OwnedFd) {
    let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
    let master = fs::File::options().read(true).write(true).custom_flags(flags).open("/dev/ptmx");
    let master = master.unwrap();
    // SAFETY: `master` is open, and nothing else owns the descriptor that the `ioctl` returns.
    unsafe {
        assert_eq!(libc::unlockpt(master.as_raw_fd()), 0);
        let slave = Errno::result(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags));
        (master, OwnedFd::from_raw_fd(slave.unwrap()))
    }
}

#[test]
fn ctrl_c_arrives_once() {
    let (_watchdog, scratch) = (rucx_testkit::watchdog(), Scratch::new());
    scratch.compile("printer", SIGNAL_PRINTER, &[]);
    let (mut keyboard, terminal) = open_terminal();
    let mut session = Command::new("setsid");
    session.args(["--ctty", RUCX, "exec", "--library"]).arg(library()).arg(scratch.path("printer"));
    let mut child =
        session.stderr(Stdio::null()).stdin(terminal).stdout(Stdio::piped()).spawn().unwrap();
    let pid = Pid::from_raw(child.id() as i32);
    assert_eq!(next_line(&mut child), "up");

    // While it is stopped it passes nothing on, so a second signal could not merge with the first.
    kill(pid, Signal::SIGSTOP).unwrap();
    waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(next_line(&mut child), (Signal::SIGINT as i32).to_string());
    kill(pid, Signal::SIGCONT).unwrap();
    assert_eq!(next_line(&mut child), (Signal::SIGCONT as i32).to_string());
    kill(pid, Signal::SIGTERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(3));
}

#[test]
fn a_killed_job_leaves_no_process_and_no_file() {
    let (_watchdog, scratch) = (rucx_testkit::watchdog(), Scratch::new());
    scratch.compile("client", CLIENT, &[]);
    let (mut child, _) = started(&mut scratch.shell("./client && echo up; exec sleep 9999"));
    child.kill().unwrap();
    // The output ends only when `sleep`, which holds the pipe, has gone.
    assert_eq!(child.wait_with_output().unwrap().status.code(), None);
    assert!(!scratch.has_usage_file());
}

#[test]
fn it_warns_only_if_it_knows_that_the_library_went_unused() {
    let scratch = Scratch::new();
    scratch.compile("client", CLIENT, &[]);
    symlink("/bin/sh", scratch.path("mpiexec.hydra")).unwrap();
    let nested = format!("'{RUCX}' exec --library '{}'", library().display());
    for (script, warnings) in [
        ("true", 1),
        ("./client", 0),
        ("cd / && TMPDIR=/ \"$OLDPWD/client\"", 0),
        // The ranks are on other hosts, or here.
        ("./mpiexec.hydra -c true", 0),
        ("./mpiexec.hydra -c 'PMI_RANK=0 env'", 1),
        ("./mpiexec.hydra -c 'PMI_RANK=0 ./client'", 0),
        (&format!("{nested} ./client"), 0),
        (&format!("{nested} true"), 1),
        ("rm \"$TMPDIR\"/rucx-exec-*; ./client", 0),
    ] {
        let outcome = Outcome::of(&mut scratch.shell(script));
        assert_eq!(outcome.stderr.matches(WARNING).count(), warnings, "{script}");
        outcome.success();
    }
    for (name, value) in [("RUCX_LOG_LEVEL", "error"), ("TMPDIR", "/no/such/folder")] {
        let outcome = Outcome::of(scratch.exec(&["true"]).env(name, value));
        assert_eq!((outcome.status, &outcome.stderr[..]), (Some(0), ""));
    }
}

#[test]
fn a_server_in_the_background_gets_no_warning_and_goes_on() {
    let (_watchdog, scratch) = (rucx_testkit::watchdog(), Scratch::new());
    scratch.compile("client", CLIENT, &[]);
    let mut command = scratch.shell("exec 3<&0; (read line <&3; ./client && echo ran) & echo up");
    let (mut child, _) = started(&mut command);
    let input = child.stdin.take();
    assert!(child.wait().unwrap().success());
    drop(input);
    assert_eq!(next_line(&mut child), "ran");
    let mut warnings = String::new();
    child.stderr.unwrap().read_to_string(&mut warnings).unwrap();
    assert_eq!(warnings, "");
}
