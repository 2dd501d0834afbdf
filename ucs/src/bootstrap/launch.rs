//! What launchers tell a process through its environment: its rank, the number of ranks, and
//! enough to agree on where rank 0 listens.

use std::net::ToSocketAddrs;

use super::join::Member;
use crate::config::clean;
use crate::net::{Credentials, ListenSocket, Target, digest};
use crate::{Config, Error, Result, Status};

/// Ports made from a job's name lie here, below those that Linux hands out.
const DERIVED_PORTS: std::ops::Range<u16> = 20_000..30_000;

/// The variables that one launcher sets.
struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// The number of ranks on this host.
    local_size: &'static str,
    /// Together these tell the job from others on the same hosts.
    job: &'static [&'static str],
}

/// Innermost first: `srun` may start `mpirun`, and either may start `torchrun`.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: "LOCAL_WORLD_SIZE",
        job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    },
    Launcher {
        name: "Open MPI's mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    HYDRA,
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

const HYDRA: Launcher = Launcher {
    name: "MPICH's mpiexec",
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_size: "MPI_LOCALNRANKS",
    job: &[],
};

/// This process's place in a job that a launcher started.
#[derive(Clone, Debug)]
pub struct Launch {
    launcher: &'static str,
    member: Member,
    /// All ranks are on this host.
    is_local: bool,
    job: String,
    /// Rank 0's host and a port there, where the launcher gives them.
    root: (Option<String>, Option<u16>),
}

/// Where the ranks of a job meet.
#[derive(Debug)]
pub(super) struct Meeting {
    pub(super) targets: Vec<Target>,
    /// Rank 0 listens on every interface, since its name may mean loopback to itself alone.
    pub(super) everywhere: bool,
    pub(super) job: String,
}

impl Launch {
    /// What the environment says, or `None` if no launcher started this process.
    pub fn from_env(config: &Config) -> Result<Option<Self>> {
        Self::from_vars(config, |name| std::env::var(name).ok())
    }

    pub(super) fn from_vars(
        config: &Config,
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let text = |name: &str| {
            lookup(name).map(|value| clean(&value).to_owned()).filter(|value| !value.is_empty())
        };
        let invalid = |cause: String| Error::new(Status::InvalidParam, cause);
        match (config.rank(), config.size()) {
            (Some(rank), Some(size)) => {
                let (member, job) = (Member::new(rank, size)?, String::new());
                let is_local = size == 1 || config.job().is_some();
                return Ok(Some(Self {
                    launcher: "rucx run",
                    member,
                    is_local,
                    job,
                    root: (None, None),
                }));
            }
            (None, None) => {}
            _ => return Err(invalid("set both RUCX_RANK and RUCX_SIZE, or neither".into())),
        }
        // `srun` can set PMI_RANK too.
        let is_posing = |launcher: &Launcher| {
            launcher.name == HYDRA.name
                && text(HYDRA.local_size).is_none()
                && text("SLURM_STEP_NUM_TASKS").is_some()
        };
        let is_present =
            |it: &&Launcher| text(it.rank).and(text(it.size)).is_some() && !is_posing(it);
        let Some(launcher) = LAUNCHERS.iter().find(is_present) else { return Ok(None) };
        let number = |name: &str| {
            let value = text(name).unwrap_or_default();
            value.parse().map_err(|_| invalid(format!("{name}={value:?} is not a number")))
        };
        let member = Member::new(number(launcher.rank)?, number(launcher.size)?)?;
        let is_local =
            member.size == 1 || number(launcher.local_size).ok() == Some(member.size as usize);
        let mut job: Vec<_> = launcher.job.iter().filter_map(|name| text(name)).collect();
        if launcher.name == HYDRA.name && is_local && config.root().is_none() {
            job.push(hydra_proxy().to_string());
        }
        let root = match launcher.name {
            // torchrun's own store listens on MASTER_PORT.
            "torchrun" => (
                text("MASTER_ADDR").map(|host| host.trim_matches(['[', ']']).to_owned()),
                number("MASTER_PORT").ok().and_then(|port| u16::try_from(port).ok()).map(next_port),
            ),
            "srun" => (text("SLURM_STEP_NODELIST").map(|list| first_slurm_host(&list)), None),
            _ => (None, None),
        };
        Ok(Some(Self { launcher: launcher.name, member, is_local, job: job.join(" "), root }))
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.member.rank as usize
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.member.size as usize
    }

    pub(super) fn meeting(&self, config: &Config) -> Result<Meeting> {
        let job = config.job().unwrap_or(&self.job).to_owned();
        let hash = digest(format!("job {job}"));
        let (host, port) = match (config.root(), &self.root.0) {
            (Some(root), _) => root,
            (None, _) if self.is_local => {
                // A lone rank meets nobody, and others like it must not get in its way.
                let lone = if self.size() == 1 { crate::wire::random()? } else { [0; 8] };
                let name = hash ^ u64::from_le_bytes(lone);
                return Ok(Meeting { targets: vec![Target::Unix(name)], everywhere: false, job });
            }
            (None, Some(host)) => (host.as_str(), None),
            (None, None) => {
                let launcher = self.launcher;
                let cause = format!(
                    "nothing from {launcher} says where rank 0 runs; set RUCX_ROOT to its host"
                );
                return Err(Error::new(Status::InvalidParam, cause));
            }
        };
        let derived = DERIVED_PORTS.start + (hash % DERIVED_PORTS.len() as u64) as u16;
        let port = port.or(self.root.1).unwrap_or(derived);
        let addresses = (host, port).to_socket_addrs().map_err(|error| {
            let cause = format!("cannot resolve rank 0's host {host:?}: {error}");
            Error::new(Status::Unreachable, cause)
        })?;
        let is_loopback = host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
            || host.eq_ignore_ascii_case("localhost");
        Ok(Meeting {
            targets: addresses.map(Target::from).collect(),
            everywhere: !is_loopback,
            job,
        })
    }
}

impl Meeting {
    /// Rank 0's socket.
    pub(super) fn listen(&self, credentials: &Credentials) -> Result<ListenSocket> {
        let mut outcome = Err(Error::new(Status::InvalidParam, "the root has no address"));
        for &target in &self.targets {
            outcome = match target {
                Target::Tcp { remote, .. } if remote.port() == 0 => {
                    Err(Error::new(Status::InvalidParam, "the other ranks cannot guess port 0"))
                }
                Target::Tcp { remote, .. } if self.everywhere => {
                    ListenSocket::everywhere(remote.port(), credentials)
                }
                Target::Tcp { remote, .. } => ListenSocket::tcp(remote, credentials),
                Target::Unix(name) => ListenSocket::unix(name),
            };
            // `localhost` may stand for an address of a family that is switched off.
            match outcome.as_ref().map_err(Error::status) {
                Err(Status::InvalidAddr | Status::Unsupported) => {}
                _ => break,
            }
        }
        outcome
    }
}

fn next_port(port: u16) -> u16 {
    port.checked_add(1).unwrap_or(port - 1)
}

/// `node03` of `node[03-07,09],gpu1`.
fn first_slurm_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list.trim());
    while let Some((prefix, after)) = rest.split_once('[').filter(|(it, _)| !it.contains(',')) {
        let (range, after) = after.split_once(']').unwrap_or((after, ""));
        host.extend([prefix, range.split([',', '-']).next().unwrap_or("")]);
        rest = after;
    }
    host + rest.split(',').next().unwrap_or("")
}

/// MPICH names no job, but its ranks on one host descend from one proxy process.
fn hydra_proxy() -> u32 {
    let parent = std::os::unix::process::parent_id();
    let describe = |pid: u32| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, fields) = stat.rsplit_once(')')?;
        Some((pid, name.contains("pmi_proxy"), fields.split_whitespace().nth(1)?.parse().ok()?))
    };
    let mut ancestors = std::iter::successors(describe(parent), |&(.., parent)| describe(parent));
    ancestors.find(|&(_, is_proxy, _)| is_proxy).map_or(parent, |(pid, ..)| pid)
}
