//! What launchers tell a process through its environment: its rank, the number of ranks, and
//! enough to agree on where rank 0 listens.

use std::ops::RangeInclusive;

use super::discovery::{RootEndpoint, RootLocation};
use super::join::Member;
use crate::config::clean;
use crate::net::digest;
use crate::{Config, Error, Result, Status};

/// Ports derived from a job's name lie in this range, below Linux's ephemeral ports.
const DERIVED_PORTS: RangeInclusive<u16> = 20_000..=29_999;
/// How many ports rank 0 may try, if none was named.
const SERIES_LEN: usize = 8;
/// How many it may try within `TCP_PORT_RANGE`, where the host's workers take their ports too.
const SERIES_LEN_IN_RANGE: usize = 32;

/// The variables that one launcher sets.
struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// The number of ranks on this host.
    local_size: &'static str,
    /// Variables that together distinguish the job from others on the same hosts.
    job: &'static [&'static str],
}

/// Innermost first: `srun` may start `mpirun`, and either may start `torchrun`.
const LAUNCHERS: [Launcher; 5] = [
    TORCHRUN,
    Launcher {
        name: "Open MPI's mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    HYDRA,
    HYDRA_BY_PORT,
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    rank: "RANK",
    size: "WORLD_SIZE",
    local_size: "LOCAL_WORLD_SIZE",
    job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
};

const HYDRA: Launcher = Launcher {
    name: "MPICH's mpiexec",
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_size: "MPI_LOCALNRANKS",
    // MPICH sets no job id, but the batch scheduler may.
    job: &["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"],
};

/// `mpiexec -pmi-port` leaves the size out, so its user has to give it.
const HYDRA_BY_PORT: Launcher = Launcher { rank: "PMI_ID", ..HYDRA };

/// This process's rank, and the size of the job that a launcher started it in.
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
        let is_srun_with_pmi = |launcher: &Launcher| {
            launcher.name == HYDRA.name
                && text(HYDRA.local_size).is_none()
                && text("SLURM_STEP_NUM_TASKS").is_some()
        };
        let is_present = |it: &&Launcher| {
            let marker = if it.rank == HYDRA_BY_PORT.rank { "PMI_PORT" } else { it.size };
            text(it.rank).and(text(marker)).is_some() && !is_srun_with_pmi(it)
        };
        // Without torchrun's own variable, RANK and WORLD_SIZE may be left over from a pod or
        // script that started another launcher, which then wins. It does not win if its processes
        // have in turn started the ranks.
        let is_inner = |it: &&Launcher| {
            let [size, world] = [it.size, TORCHRUN.size].map(|it| text(it)?.parse::<usize>().ok());
            size != Some(1) && !(size < world && text("LOCAL_RANK").is_some())
        };
        let mut present = LAUNCHERS.iter().filter(is_present);
        let launcher = match present.next() {
            Some(first) if first.name == TORCHRUN.name && text(TORCHRUN.job[0]).is_none() => {
                present.find(is_inner).unwrap_or(first)
            }
            Some(first) => first,
            None => return Ok(None),
        };
        if text(launcher.size).is_none() {
            let cause =
                "`mpiexec -pmi-port` does not tell the number of ranks; add `-genv PMI_SIZE N`";
            return Err(invalid(cause.into()));
        }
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
        let master = text("MASTER_ADDR").map(|host| host.trim_matches(['[', ']']).to_owned());
        let root = match launcher.name {
            // torchrun's own store listens on MASTER_PORT.
            "torchrun" => (
                master,
                number("MASTER_PORT").ok().and_then(|port| u16::try_from(port).ok()).map(next_port),
            ),
            "srun" => (text("SLURM_STEP_NODELIST").map(|list| first_slurm_host(&list)), None),
            _ => (master, None),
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

    pub(super) fn root_location(&self, config: &Config) -> Result<RootLocation> {
        let job = config.job().unwrap_or(&self.job).to_owned();
        let hash = digest(format!("job {job}"));
        let (host, port) = match (config.root(), &self.root.0) {
            (Some(root), _) => root,
            (None, _) if self.is_local => {
                // A job of one rank gets a random name, so that several such jobs do not collide.
                let salt = if self.size() == 1 { crate::wire::random()? } else { [0; 8] };
                let name = hash ^ u64::from_le_bytes(salt);
                return Ok(RootLocation { place: RootEndpoint::Unix(name), job });
            }
            (None, Some(host)) => (host.as_str(), None),
            (None, None) => {
                let launcher = self.launcher;
                let cause =
                    format!("{launcher} does not say where rank 0 runs; set RUCX_ROOT to its host");
                return Err(Error::new(Status::InvalidParam, cause));
            }
        };
        let ports = match (port, config.tcp_port_range(), self.root.1) {
            (Some(named), ..) => vec![named],
            (None, Some(range), _) => series(range, hash, SERIES_LEN_IN_RANGE),
            (None, None, Some(first)) => (first..=u16::MAX).take(SERIES_LEN).collect(),
            (None, None, None) => series(DERIVED_PORTS, hash, SERIES_LEN),
        };
        Ok(RootLocation { place: RootEndpoint::Host { name: host.to_owned(), ports }, job })
    }
}

/// Up to `len` ports of `range`, from the one that `hash` picks.
fn series(range: RangeInclusive<u16>, hash: u64, len: usize) -> Vec<u16> {
    let (start, len) = ((hash % range.len() as u64) as usize, len.min(range.len()));
    range.cycle().skip(start).take(len).collect()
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

/// The pid of MPICH's proxy, the common ancestor of a job's ranks on one host. It serves as a job
/// id.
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
