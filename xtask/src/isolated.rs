//! Running other people's programs: in a network namespace that leads nowhere, with a time limit.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::paths;
use crate::shell::Run;

const TAIL_LINES: usize = 120;

/// Peers listen on every interface, and MPI launchers want one besides loopback. Some list them
/// from sysfs, which must be mounted afresh.
const NAMESPACE_SETUP: &str = "mount -t sysfs sysfs /sys
ip link set lo up
ip link add test0 type veth peer name test1
ip address add 10.77.0.1/24 dev test0
ip link set test0 up
ip link set test1 up
exec \"$@\"";

/// Runs this same command again, with `--isolated`, in a network namespace of its own.
pub(crate) fn rerun() -> Result<ExitCode> {
    let mut unshare = Command::new("unshare");
    unshare.args(unshare_arguments()?).arg(std::env::current_exe()?);
    let error = unshare.args(std::env::args_os().skip(1)).arg("--isolated").exec();
    Err(error).context("a network namespace needs `unshare`, from util-linux")
}

/// With these, `unshare` runs the command that follows them in a network namespace of its own.
pub(crate) fn unshare_arguments() -> Result<Vec<String>> {
    let ip = paths::program("ip").context("a network namespace needs `ip`; install iproute2")?;
    let as_root = (!nix::unistd::geteuid().is_root()).then_some("--map-root-user");
    let (setup, ip) = (NAMESPACE_SETUP.replace("\nip ", "\n\"$0\" "), ip.to_string_lossy());
    let flags = ["--net", "--mount"].into_iter().chain(as_root);
    Ok(flags.chain(["sh", "-ec", &setup, &ip]).map(String::from).collect())
}

/// Any program, without the settings of rucx and UCX that the environment may hold.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if ["RUCX_", "UCX_"].iter().any(|it| name.to_string_lossy().starts_with(it)) {
            command.env_remove(name);
        }
    }
    command
}

/// A program with a time limit. It ends, with all that it has started, when this is dropped.
pub(crate) struct Running {
    child: Child,
    name: String,
    patience: Duration,
    is_reaped: bool,
    /// Whether the time starts again if the program has printed something.
    is_output_progress: bool,
    has_printed: Arc<AtomicBool>,
    /// They read its standard output and error as it runs, or a full pipe would stop it.
    readers: Option<[JoinHandle<String>; 2]>,
}

impl Running {
    pub(crate) fn start(command: &mut Command, patience: Duration) -> Result<Self> {
        let name = command.describe();
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own it would outlive our Ctrl-C, and some servers spin for ever.
        #[allow(unsafe_code)]
        // SAFETY: the closure makes one system call.
        unsafe {
            command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?));
        }
        let child = command.process_group(0).spawn();
        let mut child = child.with_context(|| format!("cannot start `{name}`"))?;
        let has_printed = Arc::default();
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let readers = Some([read_all(stdout, &has_printed), read_all(stderr, &has_printed)]);
        let (is_reaped, is_output_progress) = (false, false);
        Ok(Self { child, name, patience, is_reaped, is_output_progress, has_printed, readers })
    }

    /// Gives a program that reports each step more time for as long as it does.
    pub(crate) fn while_it_prints(mut self) -> Self {
        self.is_output_progress = true;
        self
    }

    /// Waits until something in this namespace listens on the TCP port.
    pub(crate) fn listening_on(self, port: u16) -> Result<Self> {
        let started = Instant::now();
        let has_listener = |table| {
            let sockets = std::fs::read_to_string(table).unwrap_or_default();
            sockets.lines().any(|line| {
                line.contains(&format!(":{port:04X} 0000")) && line.contains(":0000 0A")
            })
        };
        while !["/proc/net/tcp", "/proc/net/tcp6"].into_iter().any(has_listener) {
            if self.has_ended() {
                return Err(self.finish().err().context("a server ended without a client")?);
            }
            ensure!(started.elapsed() < self.patience, "`{}` does not listen on {port}", self.name);
            thread::sleep(Duration::from_millis(1));
        }
        Ok(self)
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    fn group(&self) -> Pid {
        Pid::from_raw(self.id() as i32)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        let _ = killpg(self.group(), signal);
    }

    fn has_ended(&self) -> bool {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG;
        !waitid(Id::Pid(self.group()), flags).is_ok_and(|status| status.pid().is_none())
    }

    /// The standard output of the program, which must succeed in time.
    pub(crate) fn finish(self) -> Result<String> {
        Ok(self.wait()?.succeeded()?.stdout)
    }

    /// Waits for the program to end, in whichever way, and in time.
    pub(crate) fn wait(self) -> Result<Ended> {
        let ended = self.wait_or_kill()?;
        if ended.hung_for.is_some() { ended.succeeded() } else { Ok(ended) }
    }

    /// Waits for the program to end, and kills it when its time is up.
    pub(crate) fn wait_or_kill(mut self) -> Result<Ended> {
        let (group, patience) = (self.group(), self.patience);
        let readers = self.readers.take().expect("only this takes them");
        let gets_on = || self.is_output_progress && self.has_printed.swap(false, Ordering::Relaxed);
        let (done, waiting) = mpsc::channel::<()>();
        let (stdout, stderr, has_hung) = thread::scope(|scope| {
            let has_hung = scope.spawn(move || {
                while waiting.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                    if !gets_on() {
                        return killpg(group, Signal::SIGKILL).is_ok();
                    }
                }
                false
            });
            let [stdout, stderr] = readers.map(|reader| reader.join().unwrap_or_default());
            let _ = waitid(Id::Pid(group), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
            drop(done);
            (stdout, stderr, has_hung.join().unwrap_or(false))
        });
        let (status, name, hung_for) =
            (self.end()?, self.name.clone(), has_hung.then_some(patience));
        Ok(Ended { name, hung_for, status, stdout, stderr })
    }

    fn end(&mut self) -> std::io::Result<ExitStatus> {
        // Until its leader is reaped, the group's id cannot be anybody else's.
        if !std::mem::replace(&mut self.is_reaped, true) {
            let _ = killpg(self.group(), Signal::SIGKILL);
        }
        self.child.wait()
    }
}

fn read_all(
    pipe: Option<impl Read + Send + 'static>,
    seen: &Arc<AtomicBool>,
) -> JoinHandle<String> {
    let (mut pipe, seen) = (BufReader::new(pipe.expect("it is piped")), seen.clone());
    thread::spawn(move || {
        let mut bytes = Vec::new();
        while pipe.read_until(b'\n', &mut bytes).is_ok_and(|len| len > 0) {
            seen.store(true, Ordering::Relaxed);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

/// As much of the end of some output as a person will read.
pub(crate) fn tail(output: &str) -> &str {
    output.rmatch_indices('\n').nth(TAIL_LINES).map_or(output, |(start, _)| &output[start..])
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

pub(crate) struct Ended {
    name: String,
    hung_for: Option<Duration>,
    pub(crate) status: ExitStatus,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ended {
    /// Fails, with what the program printed last, unless it exited with 0.
    pub(crate) fn succeeded(self) -> Result<Self> {
        let Self { name, hung_for, status, stdout, stderr } = &self;
        if let Some(limit) = hung_for.map(|limit| limit.as_secs()) {
            bail!("`{name}` did not get on for {limit} s: {}{}", tail(stdout), tail(stderr));
        }
        ensure!(
            status.success(),
            "`{name}` failed ({status}): {}",
            [tail(stderr).trim(), tail(stdout).trim()].join("\n")
        );
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_falls_silent_is_ended_and_its_last_words_are_kept() {
        let mut talker = Command::new("sh");
        talker.args(["-c", "seq 1000; exec sleep 1000"]);
        let mut running = Running::start(&mut talker, Duration::from_millis(200)).unwrap();
        running = running.while_it_prints();
        while !running.has_printed.load(Ordering::Relaxed) {
            thread::yield_now();
        }
        let started = Instant::now();
        let error = running.wait().err().unwrap().to_string();
        assert!(started.elapsed() >= Duration::from_millis(400), "its output did not count");
        assert!(error.contains("\n999\n") && !error.contains("\n1\n"), "{error}");
    }
}
