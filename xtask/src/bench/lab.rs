//! Where contenders run: two cores, a network namespace that leads nowhere, and a time limit.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::paths;
use crate::shell::Run;

/// A run that takes this much longer than it is timed for has hung.
const PATIENCE: Duration = Duration::from_secs(120);

/// Peers listen on every interface, and MPI launchers want one besides loopback. Some list them
/// from sysfs, which must be mounted afresh.
const NAMESPACE_SETUP: &str = "mount -t sysfs sysfs /sys
ip link set lo up
ip link add bench0 type veth peer name bench1
ip address add 10.77.0.1/24 dev bench0
ip link set bench0 up
ip link set bench1 up
exec \"$@\"";

/// Runs this same command again, in a network namespace of its own.
pub(super) fn rerun_isolated() -> Result<ExitCode> {
    let ip = paths::program("ip").context("benchmarks need `ip`; install iproute2")?;
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount"]);
    unshare.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user"));
    let setup = NAMESPACE_SETUP.replace("\nip ", "\n\"$0\" ");
    unshare.args(["sh", "-ec", &setup]).arg(ip).arg(std::env::current_exe()?);
    let error = unshare.args(std::env::args_os().skip(1)).arg("--isolated").exec();
    Err(error).context("benchmarks need `unshare`, from util-linux")
}

pub(super) struct Lab {
    /// The server's CPU and the client's.
    pub(super) cpus: [usize; 2],
    /// About how long a run should be timed.
    pub(super) time: Duration,
}

impl Lab {
    pub(super) fn new(time: Duration) -> Result<Self> {
        let mut lab = Self { cpus: [0; 2], time };
        let placement = lab.output(lab.program("rucx-probe").arg("placement"))?;
        lab.cpus = [field(&placement, "first_cpu")?, field(&placement, "second_cpu")?]
            .map(|cpu| cpu as usize);
        Ok(lab)
    }

    /// One of the workspace's programs, with its default settings.
    pub(super) fn program(&self, name: &str) -> Command {
        self.command(paths::target().join("release").join(name))
    }

    /// Any program, without the settings of rucx and UCX that the environment may hold.
    pub(super) fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            if ["RUCX_", "UCX_"].iter().any(|it| name.to_string_lossy().starts_with(it)) {
                command.env_remove(name);
            }
        }
        command
    }

    /// Flags that `rucx perftest` and `rucx-probe` share.
    pub(super) fn cpus_and_time(&self) -> [String; 2] {
        let [first, second] = self.cpus;
        [format!("-c{first},{second}"), format!("--time={}ms", self.time.as_millis())]
    }

    /// How long a cache line takes from one of the two cores to the other, right now.
    pub(super) fn line_ns(&self) -> Result<f64> {
        let [cpus, _] = self.cpus_and_time();
        field(&self.output(self.program("rucx-probe").args([&cpus, "placement"]))?, "line_ns")
    }

    /// Starts `command`. It ends, with all that it has started, when the result is dropped.
    pub(super) fn start(&self, command: &mut Command) -> Result<Running> {
        let name = command.describe();
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.process_group(0).spawn();
        let child = child.with_context(|| format!("cannot start `{name}`"))?;
        Ok(Running { child, name, patience: PATIENCE + self.time, is_reaped: false })
    }

    /// The standard output of `command`, which must succeed in time.
    pub(super) fn output(&self, command: &mut Command) -> Result<String> {
        self.start(command)?.finish()
    }
}

pub(super) struct Running {
    child: Child,
    name: String,
    patience: Duration,
    is_reaped: bool,
}

impl Running {
    fn group(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub(super) fn has_ended(&self) -> bool {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG;
        !waitid(Id::Pid(self.group()), flags).is_ok_and(|status| status.pid().is_none())
    }

    pub(super) fn finish(mut self) -> Result<String> {
        fn read(pipe: Option<impl Read>) -> String {
            pipe.and_then(|pipe| std::io::read_to_string(pipe).ok()).unwrap_or_default()
        }
        let (group, patience) = (self.group(), self.patience);
        let (stdout, stderr) = (self.child.stdout.take(), self.child.stderr.take());
        let (done, waiting) = mpsc::channel::<()>();
        let (stdout, stderr, has_hung) = thread::scope(|scope| {
            let has_hung = scope.spawn(move || {
                waiting.recv_timeout(patience) == Err(RecvTimeoutError::Timeout)
                    && killpg(group, Signal::SIGKILL).is_ok()
            });
            let stderr = scope.spawn(|| read(stderr));
            let (stdout, stderr) = (read(stdout), stderr.join().unwrap_or_default());
            let _ = waitid(Id::Pid(group), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
            drop(done);
            (stdout, stderr, has_hung.join().unwrap_or(false))
        });
        let (status, name) = (self.end()?, &self.name);
        ensure!(!has_hung, "`{name}` had not ended after {} s", patience.as_secs());
        let complaint = if stderr.trim().is_empty() { &stdout } else { &stderr };
        ensure!(status.success(), "`{name}` failed ({status}): {}", complaint.trim());
        Ok(stdout)
    }

    fn end(&mut self) -> std::io::Result<std::process::ExitStatus> {
        // Until its leader is reaped, the group's id cannot be anybody else's.
        if !std::mem::replace(&mut self.is_reaped, true) {
            let _ = killpg(self.group(), Signal::SIGKILL);
        }
        self.child.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// The number called `name` in the last line of JSON in `output` that has one.
pub(super) fn field(output: &str, name: &str) -> Result<f64> {
    let number = |line| serde_json::from_str::<serde_json::Value>(line).ok()?[name].as_f64();
    output.lines().rev().find_map(number).with_context(|| format!("no {name} in {output:?}"))
}
