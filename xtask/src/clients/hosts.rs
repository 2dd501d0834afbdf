//! MPI jobs on two hosts under `rucx exec`. The second host is a set of namespaces, and the
//! launcher reaches it through an agent that clears the environment, as `ssh` does.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Case, Library, PEERS, Transport, UNUSED, folder, mpi, start};
use crate::install::Peer;
use crate::isolated::{Running, tail};
use crate::paths;
use crate::shell::Run;

const HERE: &str = "10.78.0.1";
const THERE: &str = "10.78.0.2";

/// Makes the host `$1`, which has the address `$3` and its own `$4` for temporary files, and links
/// it to this one, whose address is `$2`. `$0` is `ip`.
const SETUP: &str = r#"
until [ "$(readlink /proc/$1/ns/net)" != "$(readlink /proc/self/ns/net)" ] &&
    [ "$(cat /proc/$1/comm)" = sleep ]; do sleep 0.01; done
"$0" link add link0 type veth peer name link1 netns $1
"$0" address add $2/24 dev link0
"$0" link set link0 up
exec nsenter --target $1 --net --mount --uts sh -ec '
    echo there >/proc/sys/kernel/hostname
    mount -t sysfs sysfs /sys
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs tmpfs "$4"
    "$0" link set lo up
    "$0" address add $3/24 dev link1
    "$0" link set link1 up
    "$0" route add default via $2' "$0" "$@"
"#;

/// Takes `ssh`'s arguments: options, a host, and the words of a command for the shell.
const AGENT: &str = r#"#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
shift
exec env -i PATH=/usr/bin:/bin HOME="$HOME" nsenter --target PID --net --mount --uts sh -c "$*"
"#;

struct SecondHost {
    /// The namespaces last as long as it does.
    _holder: Running,
    ip: PathBuf,
    folder: PathBuf,
}

impl SecondHost {
    fn new() -> Result<Self> {
        let folder = folder().join(format!("hosts-{}", std::process::id()));
        fs::create_dir_all(folder.join("tmp"))?;
        let holder =
            start(Command::new("unshare").args("--net --mount --uts sleep 1h".split(' ')))?;
        let (pid, ip) = (holder.id().to_string(), paths::program("ip").context("no `ip`")?);
        let this = Self { _holder: holder, ip, folder };
        fs::write(this.agent(), AGENT.replace("PID", &pid))?;
        fs::set_permissions(this.agent(), fs::Permissions::from_mode(0o755))?;
        let mut setup = Command::new("sh");
        setup
            .args(["-ec", SETUP])
            .arg(&this.ip)
            .args([&pid, HERE, THERE])
            .arg(this.temporary_files());
        start(&mut setup)?.finish()?;
        Ok(this)
    }

    fn agent(&self) -> PathBuf {
        self.folder.join("agent")
    }

    /// Each host has its own folder of this name.
    fn temporary_files(&self) -> PathBuf {
        self.folder.join("tmp")
    }
}

impl Drop for SecondHost {
    fn drop(&mut self) {
        // The kernel would remove the link too, but only after the next case has begun.
        let _ = Command::new(&self.ip).args(["link", "delete", "link0"]).read();
        let _ = fs::remove_dir_all(&self.folder);
    }
}

pub(super) fn cases(full: bool) -> Vec<Case> {
    let more = [Peer::Ompi4, Peer::Impi].into_iter().filter(|_| full);
    let mut cases = Vec::new();
    for peer in PEERS.into_iter().chain(more) {
        for (name, hosts) in [("both", [HERE, THERE]), ("remote_only", [THERE, THERE])] {
            let name = format!("hosts/{}/{name}", peer.name());
            cases.push(Case::new(name, move |library| run(library, peer, hosts)).needing(peer));
        }
    }
    cases
}

fn run(library: &Library, peer: Peer, hosts: [&str; 2]) -> Result<()> {
    let second = SecondHost::new()?;
    let mut launcher = mpi::launcher(library, peer, Transport::Tcp, hosts.len())?;
    if matches!(peer, Peer::Ompi | Peer::Ompi4) {
        // Open MPI 4 would refuse the user's `-x` beside `mca_base_env_list`.
        launcher.args([
            "-x",
            "OPENBLAS_NUM_THREADS",
            "--host",
            &hosts.join(","),
            "--mca",
            "plm_rsh_agent",
        ]);
    } else {
        launcher.args(["-hosts", &hosts.join(","), "-ppn", "1", "-iface", "link0"]);
        launcher.args(["-launcher", "ssh", "-launcher-exec"]);
        if hosts[0] == hosts[1] {
            launcher.envs(mpi::ALL_THROUGH_UCX);
        }
    }
    launcher.arg(second.agent()).env("TMPDIR", second.temporary_files());
    launcher.args(["-n", &hosts.len().to_string()]).args(mpi::collectives(peer)?);
    let ended = start(&mut launcher)?.wait()?;
    ensure!(
        matches!(library, Library::Ucx) || !ended.stderr.contains(UNUSED),
        "the warning is wrong: {}",
        tail(&ended.stderr)
    );
    library.check(ended, Transport::Tcp, hosts.len())
}
